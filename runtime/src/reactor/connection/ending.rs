//! How a session ends, in good order or not, and what the application then gets and hears.

use super::{Connection, Phase};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::info::ConnectionInfo;
use crate::layout::{Cqe, Header, HeaderView, Kind};
use crate::protocol::{ClientState, Endpoint, FrameWriter, OpIndex, State, Stopwatch};
use crate::reactor::resources::{Env, Resources};
use crate::reactor::watched_link::Close;
use crate::stats::{Stall, Waiter};

/// A link takes only a part of a session's window at one go.
const SENDS_A_WINDOW: usize = 8;

impl Connection {
    /// The first half of a shutdown, during which it can still serve calls that came by another.
    pub(crate) fn stop_calls(&mut self, res: &mut Resources, env: &mut Env) {
        res.state.schedule.due.push(self.index());
        self.takes_no_calls = true;
        let is_dialling = self.is_dialling();
        match self.open_endpoint() {
            Some(endpoint) => endpoint.stop_calls(),
            None if is_dialling => {}
            None => _ = self.close(res, env, None),
        }
    }

    /// Whether it is not open, and is still trying to be.
    pub(crate) fn is_dialling(&self) -> bool {
        self.dial.is_some() && self.phase != Phase::Open && !self.is_closing
    }

    /// Closes it in good order. Only one operation can wait for that.
    pub(crate) fn close(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        closer: Option<OpIndex>,
    ) -> Result<(), ErrorKind> {
        if closer.is_some() && self.closer.is_some() {
            return Err(ErrorKind::Closed);
        }
        self.closer = self.closer.or(closer);
        res.state.schedule.due.push(self.index());
        let was_closing = std::mem::replace(&mut self.is_closing, true);
        match (self.phase, &mut self.endpoint) {
            (Phase::Open, Some(endpoint)) => endpoint.close(),
            // There is nothing left to fail at.
            (Phase::Ending, endpoint) if !was_closing => {
                if let Some(endpoint) = endpoint {
                    endpoint.stop_calls();
                }
                self.failure = Some(Box::new(ErrorKind::Closed.into()))
            }
            _ => self.end(res, env, ErrorKind::Closed.into()),
        }
        Ok(())
    }

    /// Best effort, for a connection that is about to be cut.
    pub(crate) fn say_goodbye(&mut self, res: &mut Resources, env: &mut Env) {
        let conn = self.index();
        if let (Some(endpoint), Some(link)) = (&mut self.endpoint, &mut self.link) {
            let link = link.handle.get(&mut res.devices);
            endpoint.say_goodbye(&mut res.state, &mut FrameWriter::new(link, conn));
            link.flush();
        } else if let Some((endpoint, paths)) = self.live_paths() {
            endpoint.say_goodbye(&mut res.state, &mut FrameWriter::new(&mut paths.session, conn));
            (0..SENDS_A_WINDOW).all(|_| paths.send(res, env, endpoint) == Ok(true));
        }
    }

    /// Follows the goodbye of a client that is being dropped. Returns whether it has to be called again.
    pub(crate) fn send_rest(&mut self, res: &mut Resources) -> bool {
        self.live_paths().is_some_and(|(_, paths)| paths.send_rest(res))
    }

    /// As [`Self::cut`], but the link stays until the peer hangs up, so that what was sent can arrive.
    pub(crate) fn part(&mut self, res: &mut Resources, env: &mut Env) {
        _ = self.close(res, env, None);
        self.is_cut = true;
        self.say_goodbye(res, env);
    }

    /// Ends it for good, without waiting for anything. `aborted` is an operation of its own that
    /// the caller is ending.
    pub(crate) fn cut(&mut self, res: &mut Resources, env: &mut Env, aborted: Option<OpIndex>) {
        self.opener.take_if(|opener| Some(*opener) == aborted);
        self.closer.take_if(|closer| Some(*closer) == aborted);
        (self.is_closing, self.is_cut) = (true, true);
        self.say_goodbye(res, env);
        self.end(res, env, ErrorKind::Closed.into());
    }

    /// Closes the link and fails the transfers. [`Self::finish_ending`] does the rest.
    #[cold]
    pub(crate) fn end(&mut self, res: &mut Resources, env: &mut Env, mut error: Error) {
        res.state.schedule.due.push(self.index());
        let is_parting =
            self.endpoint.as_ref().is_some_and(|endpoint| endpoint.state() == State::Parting);
        match (self.phase, &self.dial) {
            (Phase::Ending, _) => return,
            (Phase::Dialling, Some(dial)) => dial.cancel(res, env),
            // The time for the next dial would cut it while it delivers its leftovers.
            (Phase::BackingOff, _) => {
                if let Some(opener) = self.opener {
                    res.state.ops.clear_deadline(opener);
                }
            }
            // After a goodbye, hanging up is the answer.
            _ if is_parting && error.kind() == ErrorKind::PeerLost => {
                error = ErrorKind::Closed.into()
            }
            _ => {}
        }
        self.awaits_link_close =
            self.link.take().is_some_and(|link| link.close(res, env, Close::Orderly))
                || self.paths.as_mut().is_some_and(|paths| paths.close(res, env));
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.end(&mut res.state, error.kind(), !self.awaits_link_close);
        }
        self.log_end(res.member.params.id, &error);
        (self.phase, self.failure) = (Phase::Ending, Some(Box::new(error)));
    }

    fn log_end(&self, client: u64, error: &Error) {
        match (error.kind(), self.info.as_ref().filter(|_| self.phase == Phase::Open)) {
            (ErrorKind::Closed | ErrorKind::Cancelled, _) => {}
            (_, Some(ConnectionInfo { peer, transport, .. })) => {
                tracing::warn!(client, %transport, peer = %printable(peer), "lost a peer: {error}")
            }
            _ => tracing::debug!(client, connection = self.handle, "no connection: {error}"),
        }
    }

    /// Its device touches none of the client's memory for it any more.
    pub(crate) fn drained(&mut self, state: &mut ClientState) {
        let why = self.unavailability();
        self.awaits_link_close = false;
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.end(state, why, true);
        }
        state.schedule.due.push(self.index());
    }

    /// Delivers what is left, tells the application, and waits for the device; each may take
    /// several polls. Returns whether the connection is over.
    #[cold]
    pub(crate) fn finish_ending(&mut self, res: &mut Resources, env: &Env) -> bool {
        let (Some(error), state) = (self.failure.clone(), &mut res.state) else { return false };
        let reconnects = !self.is_closing
            && self.opener.is_some_and(|opener| self.dials_again(state, opener, &error));
        let has_receive = self.receive.or(state.receive).is_some()
            || (self.is_closing && state.subscriptions.server(&state.ops).is_some());
        if !self.is_cut && (has_receive || !self.is_closing) {
            let passes_receive = reconnects && self.may_pass_receive(state);
            let mut endpoint = self.endpoint.as_mut().filter(|_| self.seems_open);
            let has_more =
                endpoint.as_mut().is_some_and(|it| it.deliver_rest(state)) || self.has_leftovers;
            if has_more && !passes_receive && (has_receive || !reconnects) {
                return false;
            }
            let left = endpoint.filter(|_| reconnects);
            if let Some(count @ 1..) = left.map(|it| it.leave_rest(state, &mut self.leftovers)) {
                let (client, connection) = (res.member.params.id, self.handle);
                tracing::warn!(
                    client,
                    connection,
                    "dropped {count} one-way messages, since earlier ones still wait; post a receive"
                );
            }
            self.has_leftovers = self.leftovers.len() != 0;
        }
        if !self.tell_of_end(state, &error, reconnects) || self.awaits_link_close {
            return false;
        }
        (self.paths, self.ending) = (None, Stopwatch::default());
        if let Some(endpoint) = self.endpoint.take() {
            endpoint.destroy(state);
        }
        !(reconnects && self.back_off(res, env, *error))
    }

    /// Whether to dial again although a receive has yet to take the rest: its ring is not being reaped, the
    /// connect's ring is, and nothing would be lost.
    fn may_pass_receive(&self, state: &mut ClientState) -> bool {
        (self.ending.is_stalled() || !self.seems_open)
            && self.opener.is_some_and(|opener| state.ops.can_emit(opener))
            && self.parked() <= self.leftovers.room(state)
    }

    fn parked(&self) -> usize {
        self.endpoint.as_ref().map_or(0, Endpoint::parked)
    }

    /// For each tick. Returns whether a stall has just begun.
    pub(crate) fn watch_ending(&mut self, state: &mut ClientState, elapsed: u64) -> bool {
        let waits = self.phase == Phase::Ending && !self.awaits_link_close;
        let left = waits.then(|| (self.parked() + self.leftovers.len()) as u64);
        let has_begun = self.ending.run(left, elapsed);
        if self.ending.is_stalled() {
            state.schedule.due.push(self.index());
            // Its calls have failed at their caller, so they alone must not keep its place for good.
            if self.receive.or(state.receive).is_none() {
                if let Some(endpoint) = &mut self.endpoint {
                    endpoint.stop_calls();
                }
                let is_over = self.parked() != 0 && !self.has_leftovers;
                if is_over && self.endpoint.as_mut().is_some_and(|it| !it.deliver_rest(state)) {
                    self.ending = Stopwatch::default();
                    return false;
                }
            }
        }
        has_begun
    }

    pub(super) fn stalled_ending(&self) -> Option<Stall> {
        self.ending.is_stalled().then(|| {
            let count = (self.parked() + self.leftovers.len()).max(1) as u64;
            let holder = "the connection has ended, and counts towards `max_connections` until the \
                          application has taken the rest";
            Stall::new(Waiter::Deliveries, self.handle, count, self.ending.nanos, holder.into())
        })
    }

    /// Returns `false` if that has to wait for room in a ring. Telling again does nothing.
    fn tell_of_end(&mut self, state: &mut ClientState, error: &Error, reconnects: bool) -> bool {
        let has_own_operation = self.receive.or(self.opener).is_some();
        let any_receive = state.receive.filter(|_| !has_own_operation && !self.is_closing);
        let hearer = if reconnects { self.opener } else { any_receive };
        if let Some(hearer) = hearer.filter(|_| self.seems_open) {
            if !state.ops.can_emit(hearer) {
                state.await_application(self.index(), Some(hearer));
                return false;
            }
            let cqe = state.explain(self.handle, Kind::Disconnected, error);
            state.ops.emit(hearer, cqe, HeaderView::EMPTY);
        }
        self.seems_open = false;
        if reconnects {
            return true;
        }
        let rejecter = self.endpoint.as_ref().filter(|_| error.kind() == ErrorKind::Rejected);
        let header = rejecter.map_or(Header::default(), Endpoint::greeting);
        let opener_hears = if self.has_opened { Kind::Disconnected } else { Kind::Failed };
        for (index, kind) in
            [(self.opener.take(), opener_hears), (self.set_receive(None), Kind::Disconnected)]
        {
            if let Some(index) = index {
                let cqe = state.explain(self.handle, kind, error);
                state.ops.conclude(index, cqe, header.view());
            }
        }
        true
    }

    pub(crate) fn deliver_leftovers(&mut self, state: &mut ClientState) {
        if self.has_leftovers && !self.is_cut {
            self.leftovers.deliver(state, self.receive.or(state.receive));
            self.has_leftovers = self.leftovers.len() != 0;
            if !self.has_leftovers && self.seems_open {
                if let Some(endpoint) = &mut self.endpoint {
                    endpoint.start_delivering();
                }
                state.schedule.due.push(self.index());
            }
        }
    }

    /// For one whose link has joined another, and of which no application has heard.
    pub(crate) fn destroy(self, state: &mut ClientState) {
        if let Some(endpoint) = self.endpoint {
            endpoint.destroy(state);
        }
    }

    /// Ends the close that waited for a connection which is over.
    pub(crate) fn complete_close(self, state: &mut ClientState) {
        self.leftovers.discard(state);
        let error = self.failure.map_or(ErrorKind::Closed.into(), |error| *error);
        let failure = state.explain(self.handle, Kind::Failed, &error);
        let cqe = if error.kind() == ErrorKind::Closed { Cqe::of(Kind::Done) } else { failure };
        if let Some(closer) = self.closer {
            state.ops.conclude(closer, cqe, HeaderView::EMPTY);
        }
    }
}
