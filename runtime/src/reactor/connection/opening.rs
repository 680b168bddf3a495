//! How a connection comes to be open: its dials, its handshake, and the application's decision.

use super::{Connection, Phase};
use crate::control::{Linked, Manner};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::sqe_flags::{EVERY_FAILURE, RECONNECT};
use crate::layout::{Cqe, HeaderView, Kind, Opcode};
use crate::protocol::{ClientState, Endpoint, OpIndex, State};
use crate::reactor::dial::Dial;
use crate::reactor::listeners::Listeners;
use crate::reactor::paths::Paths;
use crate::reactor::resources::{Env, Resources};
use crate::reactor::watched_link::WatchedLink;

impl Connection {
    pub(crate) fn connect(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        opener: OpIndex,
        dial: Result<Dial>,
    ) {
        (self.opener, res.state.ops[opener].connection) = (Some(opener), self.handle);
        match dial {
            Ok(dial) => self.dial = Some(Box::new(dial)),
            Err(error) => return self.end(res, env, error),
        }
        self.dial(res, env);
    }

    pub(crate) fn dial(&mut self, res: &mut Resources, env: &Env) {
        let conn = self.index();
        self.phase = Phase::Dialling;
        if let Some(dial) = &mut self.dial {
            dial.start(res, env, conn);
        }
    }

    /// The attempt that the control plane knows by `key`, if it is still wanted.
    pub(crate) fn attempt(&mut self, key: u64) -> Option<&mut Dial> {
        self.dial.as_deref_mut().filter(|dial| self.phase == Phase::Dialling && dial.key == key)
    }

    pub(crate) fn start_session(&mut self, res: &mut Resources, env: &mut Env, linked: Linked) {
        let (conn, hello) = (self.index(), self.dial.as_ref().map(|dial| dial.header));
        let link = self.link.insert(WatchedLink::adopt(res, env, linked.link, conn));
        (self.phase, self.info) = (Phase::Greeting, Some(linked.info));
        if let Err(error) = link.watch(res, env, conn) {
            if self.dial.is_none() {
                tracing::warn!(client = res.member.params.id, "turned a peer away: {error}");
            }
            return self.end(res, env, error);
        }
        let endpoint = Endpoint::new(&mut res.state, self.handle, hello);
        self.endpoint.insert(endpoint).set_receive(self.receive);
        if let Some(dial) = self.dial.as_deref().filter(|dial| dial.manner == Manner::Opening) {
            let started = Paths::open(res, env, self.handle, dial);
            self.start_paths(res, started).unwrap_or_else(|error| self.end(res, env, error));
        }
        res.state.schedule.due.push(conn);
    }

    /// Makes its link the first path of those that were `started`.
    pub(crate) fn start_paths(
        &mut self,
        res: &mut Resources,
        started: Result<(Box<Paths>, usize)>,
    ) -> Result<()> {
        let (mut paths, first) = started?;
        if let (Some(link), Some(info)) = (self.link.take(), &self.info) {
            paths.attach(res, first, link, info);
        }
        self.paths = Some(paths);
        Ok(())
    }

    /// Tells the application how far the handshake has come.
    pub(crate) fn continue_greeting(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        listeners: &mut Listeners,
    ) {
        let Some(endpoint) = &self.endpoint else { return };
        let (header, state) = (endpoint.greeting(), &mut res.state);
        match (endpoint.state(), self.listener, self.opener) {
            (State::Incoming, Some(listener), _) => match listeners.active(state, listener) {
                None => self.end(res, env, ErrorKind::Closed.into()),
                Some(listen) if state.ops.can_emit(listen) => {
                    self.listener = None;
                    self.publish_info(state);
                    state.ops.emit(listen, self.event(Kind::Incoming), header.view());
                }
                listen => state.await_application(self.index(), listen),
            },
            (State::Open | State::Draining, _, Some(opener)) => {
                self.open(state, opener, header.view());
                self.dial_paths(res, env);
            }
            _ => {}
        }
    }

    /// An accept or a reject.
    pub(crate) fn decide(
        &mut self,
        state: &mut ClientState,
        index: OpIndex,
    ) -> Result<(), ErrorKind> {
        if let Some(error) = self.failure.as_ref().filter(|_| self.phase == Phase::Ending) {
            return Err(error.kind());
        }
        let is_undecided = self.listener.is_none() && self.opener.is_none() && !self.is_closing;
        let endpoint = self
            .endpoint
            .as_mut()
            .filter(|endpoint| is_undecided && endpoint.state() == State::Incoming);
        let accepts = state.ops[index].opcode == Opcode::Accept;
        endpoint.ok_or(ErrorKind::InvalidInput)?.decide(accepts, state.ops.headers.get(index));
        if accepts {
            self.opener = Some(index);
        } else {
            self.is_closing = true;
            state.ops.succeed(index);
        }
        state.schedule.due.push(self.index());
        Ok(())
    }

    fn open(&mut self, state: &mut ClientState, opener: OpIndex, header: HeaderView<'_>) {
        let is_multishot = state.ops[opener].flags & RECONNECT != 0;
        if is_multishot && !state.ops.can_emit(opener) {
            return state.await_application(self.index(), Some(opener));
        }
        self.publish_info(state);
        (self.phase, self.has_opened, self.seems_open) = (Phase::Open, true, true);
        if is_multishot {
            if let Some(dial) = &mut self.dial {
                dial.note_session((state.tell_time)());
            }
            state.ops.clear_deadline(opener);
            state.ops.emit(opener, self.event(Kind::Connected), header);
        } else {
            (self.opener, self.dial) = (None, None);
            state.ops.conclude(opener, self.event(Kind::Connected), header);
        }
        self.endpoint.iter_mut().filter(|_| self.takes_no_calls).for_each(Endpoint::stop_calls);
        // What came with the handshake was kept back until now.
        self.endpoint
            .iter_mut()
            .filter(|_| !self.has_leftovers)
            .for_each(Endpoint::start_delivering);
        state.schedule.due.push(self.index());
    }

    /// Sets the time for the next dial. Returns whether there is to be one.
    pub(super) fn back_off(&mut self, res: &mut Resources, env: &Env, error: Error) -> bool {
        let (Some(dial), Some(opener)) = (&mut self.dial, self.opener) else { return false };
        let state = &mut res.state;
        if state.ops[opener].flags & EVERY_FAILURE != 0 && state.ops.can_emit(opener) {
            let cqe = state.explain(self.handle, Kind::Disconnected, &error);
            state.ops.emit(opener, cqe, HeaderView::EMPTY);
        }
        if !self.has_opened {
            // The address has been read, and would keep its room meanwhile.
            dial.has_released = dial.has_released
                || state.ops.emit(opener, Cqe::of(Kind::Released), HeaderView::EMPTY);
            dial.note_failure(error, state.ops.deadline(opener));
        }
        let due = dial.back_off(res, env);
        (self.phase, self.failure) = (Phase::BackingOff, None);
        res.state.ops.set_deadline(opener, due);
        true
    }

    /// A first connection is given up for whatever waiting will not mend.
    pub(super) fn dials_again(&self, state: &ClientState, opener: OpIndex, error: &Error) -> bool {
        let reconnects = self.dial.is_some() && state.ops[opener].flags & RECONNECT != 0;
        self.has_opened || (reconnects && error.kind().may_pass())
    }

    /// The timer of its connect has fired. Returns the error to end that with, if it is out of time.
    pub(crate) fn on_connect_timer(
        &mut self,
        res: &mut Resources,
        env: &Env,
        opener: OpIndex,
    ) -> Option<Error> {
        let Some(dial) = self.dial.as_deref() else { return Some(ErrorKind::TimedOut.into()) };
        if self.phase != Phase::BackingOff
            || dial.deadline.is_some_and(|due| due <= env.clock.now())
        {
            return Some(dial.timeout());
        }
        match dial.deadline {
            Some(due) => res.state.ops.set_deadline(opener, due),
            None => res.state.ops.clear_deadline(opener),
        }
        self.dial(res, env);
        None
    }
}
