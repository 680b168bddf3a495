//! A connection: a handle that may outlive several links and sessions, and what its application
//! hears of them.

use super::dial::Dial;
use super::listeners::Listeners;
use super::paths::{ConnectionQuota, Paths};
use super::resources::{Env, Resources};
use super::watched_link::WatchedLink;
use crate::control::{Linked, Manner};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::info::ConnectionInfo;
use crate::layout::sqe_flags::{EVERY_FAILURE, RECONNECT};
use crate::layout::{Cqe, Header, HeaderView, Kind, Opcode, Record};
use crate::link::data::{LinkHandle, Signal};
use crate::protocol::{
    Arrivals, ClientState, ConnIndex, Endpoint, FrameWriter, Leftovers, OpIndex, Refusal, State,
};
use crate::stats::{ConnectionStats, Stall};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    Dialling,
    /// The link is up, and the application has yet to hear `Connected`.
    Greeting,
    /// The link is closed or closing, and what is left is being delivered.
    Ending,
    /// Until the connect operation's timer fires.
    BackingOff,
}

/// What a message touches comes first.
#[repr(C)]
pub(super) struct Connection {
    pub handle: u64,
    pub phase: Phase,
    /// Whether `leftovers` has any. Until it has none, the endpoint delivers nothing.
    pub has_leftovers: bool,
    /// Why it is ending, or what its device reported, until it is served.
    pub failure: Option<Box<Error>>,
    pub link: Option<WatchedLink>,
    pub endpoint: Option<Endpoint>,
    /// In the place of `link`, until all of their links are closed.
    pub paths: Option<Box<Paths>>,
    /// Of a dialler with several paths.
    pub places: Option<ConnectionQuota>,
    pub info: Option<ConnectionInfo>,
    dial: Option<Box<Dial>>,
    leftovers: Leftovers,
    /// The key of the listener that has yet to hear of it.
    pub listener: Option<u64>,
    /// The connect or accept, for as long as that goes on.
    opener: Option<OpIndex>,
    closer: Option<OpIndex>,
    receive: Option<OpIndex>,
    /// Whether it was ever open, and whether the application thinks that it is.
    has_opened: bool,
    seems_open: bool,
    /// This side has asked for its end.
    pub is_closing: bool,
    /// Its client is shutting down, which holds for its later sessions too.
    takes_no_calls: bool,
    /// It will not wait for its application to take what has arrived.
    is_cut: bool,
    /// Its device has yet to say that the link is closed.
    awaits_link_close: bool,
}

impl Connection {
    pub(super) fn new(handle: u64) -> Self {
        Self {
            handle,
            phase: Phase::Dialling,
            has_leftovers: false,
            leftovers: Leftovers::default(),
            failure: None,
            link: None,
            endpoint: None,
            paths: None,
            places: None,
            info: None,
            dial: None,
            listener: None,
            opener: None,
            closer: None,
            receive: None,
            has_opened: false,
            seems_open: false,
            is_closing: false,
            takes_no_calls: false,
            is_cut: false,
            awaits_link_close: false,
        }
    }

    pub(super) fn index(&self) -> ConnIndex {
        self.handle as ConnIndex
    }

    #[inline]
    pub(super) fn open_parts(&mut self) -> Option<(&mut Endpoint, &mut LinkHandle)> {
        let parts = (self.endpoint.as_mut()?, &mut self.link.as_mut()?.handle);
        (self.phase == Phase::Open).then_some(parts)
    }

    pub(super) fn open_endpoint(&mut self) -> Option<&mut Endpoint> {
        self.endpoint.as_mut().filter(|_| self.phase == Phase::Open)
    }

    /// Its paths, unless it has just one link or is ending.
    pub(super) fn live_paths(&mut self) -> Option<(&mut Endpoint, &mut Paths)> {
        let parts = (self.endpoint.as_mut()?, self.paths.as_deref_mut()?);
        (self.phase != Phase::Ending).then_some(parts)
    }

    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut WatchedLink> {
        self.link.iter_mut().chain(self.paths.iter_mut().flat_map(|paths| paths.links()))
    }

    /// Why it takes no transfers.
    pub(super) fn unavailability(&self) -> ErrorKind {
        match self
            .failure
            .as_ref()
            .filter(|_| self.phase == Phase::Ending)
            .map(|error| error.kind())
        {
            // The handshake or the parting timed out, and no deadline of the transfer.
            Some(ErrorKind::TimedOut) => ErrorKind::PeerLost,
            Some(kind) => kind,
            None if self.has_opened => ErrorKind::PeerLost,
            None => ErrorKind::UnknownConnection,
        }
    }

    /// Takes what a link of its own has; returns whether there was anything.
    #[inline(always)]
    pub(super) fn receive(&mut self, res: &mut Resources, env: &mut Env) -> bool {
        let conn = self.index();
        let (Some(endpoint), Some(link)) = (&mut self.endpoint, &mut self.link) else {
            return false;
        };
        let state = &mut res.state;
        match link.handle.get(&mut res.devices).receive(&mut Arrivals { endpoint, state }) {
            Ok(false) => return false,
            Ok(true) if endpoint.needs_advance(state) || link.signal == Signal::Fd => {
                state.schedule.due.push(conn)
            }
            Ok(true) => {}
            Err(error) => self.end(res, env, error),
        }
        true
    }

    /// As [`Self::receive`], for one of several paths.
    pub(super) fn receive_on(&mut self, res: &mut Resources, env: &mut Env, path: usize) {
        let is_sound = self.failure.is_none();
        let Some((endpoint, paths)) = self.live_paths().filter(|_| is_sound) else { return };
        let received = paths.receive(path, (endpoint, &mut res.state), |link, sink| {
            link.handle.get(&mut res.devices).receive(sink).map(drop)
        });
        if let Err(error) = received {
            self.end(res, env, error);
        }
    }

    /// Lets the endpoint do what it can, and sends what that made.
    #[inline(always)]
    pub(super) fn advance(&mut self, res: &mut Resources, env: &mut Env) -> Result<()> {
        let conn = self.index();
        let (Some(endpoint), Some(watched)) = (&mut self.endpoint, &mut self.link) else {
            return self.advance_paths(res, env);
        };
        if let Some(error) = self.failure.take() {
            return Err(*error);
        }
        let (state, link) = (&mut res.state, watched.handle.get(&mut res.devices));
        let advances = endpoint.needs_advance(state);
        if advances {
            endpoint.advance(state, &mut FrameWriter::new(link, conn))?;
        }
        if link.flush() {
            state.schedule.due.push(conn);
        }
        if advances {
            watched.forget_watch(env);
        }
        if endpoint.awaits_reply() {
            env.poll_set.expected = watched.key;
        }
        if watched.signal == Signal::Fd {
            watched.note_traffic(env, endpoint.activity());
            watched.watch(res, env, conn)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn advance_paths(&mut self, res: &mut Resources, env: &mut Env) -> Result<()> {
        if self.live_paths().is_some()
            && let Some(error) = self.failure.take()
        {
            return Err(*error);
        }
        let Some((endpoint, paths)) = self.live_paths() else { return Ok(()) };
        paths.advance(res, env, endpoint)?;
        if std::mem::take(&mut paths.has_changed) && self.phase == Phase::Open {
            self.publish_info(&mut res.state);
        }
        Ok(())
    }

    /// Makes its link the first path of those that were `started`.
    pub(super) fn start_paths(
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

    pub(super) fn connect(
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

    pub(super) fn dial(&mut self, res: &mut Resources, env: &Env) {
        let conn = self.index();
        self.phase = Phase::Dialling;
        self.dial.iter_mut().for_each(|dial| dial.start(res, env, conn));
    }

    /// The attempt that the control plane knows by `key`, if it is still wanted.
    pub(super) fn attempt(&mut self, key: u64) -> Option<&mut Dial> {
        self.dial.as_deref_mut().filter(|dial| self.phase == Phase::Dialling && dial.key == key)
    }

    pub(super) fn start_session(&mut self, res: &mut Resources, env: &mut Env, linked: Linked) {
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

    /// Tells the application how far the handshake has come.
    pub(super) fn continue_greeting(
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

    pub(super) fn dial_paths(&mut self, res: &mut Resources, env: &Env) {
        if let (Phase::Open, Some(paths)) = (self.phase, &mut self.paths) {
            paths.dial(res, env);
        }
    }

    /// Comes before its endpoint's tick.
    pub(super) fn tick_paths(&mut self, res: &mut Resources, env: &mut Env, elapsed: u64) {
        let Some((endpoint, paths)) = self.live_paths() else { return };
        // The peer's keepalives may be stuck on a path that is about to be given up.
        if paths.session.has_heard() {
            endpoint.hear_from_link();
        }
        match paths.session.tick(elapsed, endpoint.peer_keepalive()) {
            Ok(true) => res.state.schedule.due.push(self.index()),
            Ok(false) => {}
            Err(error) => self.end(res, env, error),
        }
        self.dial_paths(res, env);
    }

    fn event(&self, kind: Kind) -> Cqe {
        Cqe { connection: self.handle, ..Cqe::of(kind) }
    }

    fn open(&mut self, state: &mut ClientState, opener: OpIndex, header: HeaderView<'_>) {
        let is_multishot = state.ops[opener].flags & RECONNECT != 0;
        if is_multishot && !state.ops.can_emit(opener) {
            return state.await_application(self.index(), Some(opener));
        }
        self.publish_info(state);
        (self.phase, self.has_opened, self.seems_open) = (Phase::Open, true, true);
        if is_multishot {
            self.dial.iter_mut().for_each(|dial| dial.note_session((state.tell_time)()));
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

    pub(super) fn deliver_leftovers(&mut self, state: &mut ClientState) {
        if self.has_leftovers && !self.is_cut {
            self.leftovers.deliver(state, self.receive.or(state.receive));
            self.has_leftovers = self.leftovers.len() != 0;
            if !self.has_leftovers && self.seems_open {
                self.endpoint.iter_mut().for_each(Endpoint::start_delivering);
                state.schedule.due.push(self.index());
            }
        }
    }

    fn publish_info(&mut self, state: &mut ClientState) {
        let (Some(endpoint), Some(info)) = (&self.endpoint, &mut self.info) else { return };
        (info.max_message, info.max_header) = (endpoint.max_message(), endpoint.max_header());
        state.info.set_session(self.handle, endpoint.session_number());
        let paths = self.paths.as_ref().map_or(Vec::new(), |paths| paths.infos());
        state
            .post_record(self.handle, Record::Connection(ConnectionInfo { paths, ..info.clone() }));
    }

    /// An accept or a reject.
    pub(super) fn decide(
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

    /// Returns the receive that it had.
    pub(super) fn set_receive(&mut self, receive: Option<OpIndex>) -> Option<OpIndex> {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.set_receive(receive));
        std::mem::replace(&mut self.receive, receive)
    }

    pub(super) fn own_receive(&self) -> Option<OpIndex> {
        self.receive
    }

    /// Tells the caller of a call that was delivered in `session` that it gets no reply.
    pub(super) fn refuse(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        session: u64,
        refusal: Refusal,
    ) {
        self.with_open_endpoint(res, env, |endpoint, state| {
            endpoint.refuse(state, session, refusal)
        });
    }

    pub(super) fn drop_offer(&mut self, res: &mut Resources, env: &mut Env, name: u64) {
        self.with_open_endpoint(res, env, |endpoint, state| endpoint.drop_offer(state, name));
    }

    pub(super) fn with_open_endpoint(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        work: impl FnOnce(&mut Endpoint, &mut ClientState) -> Result<()>,
    ) {
        let Some(endpoint) = self.open_endpoint() else { return };
        if let Err(error) = work(endpoint, &mut res.state) {
            self.end(res, env, error);
        }
        res.state.schedule.due.push(self.index());
    }

    /// The first half of a shutdown, during which it can still serve calls that came by another.
    pub(super) fn stop_calls(&mut self, res: &mut Resources, env: &mut Env) {
        res.state.schedule.due.push(self.index());
        self.takes_no_calls = true;
        match self.open_endpoint() {
            Some(endpoint) => endpoint.stop_calls(),
            None => _ = self.close(res, env, None),
        }
    }

    pub(super) fn is_serving(&self) -> bool {
        self.phase == Phase::Open && self.endpoint.as_ref().is_some_and(Endpoint::is_serving)
    }

    /// Closes it in good order. Only one operation can wait for that.
    pub(super) fn close(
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
                endpoint.iter_mut().for_each(Endpoint::stop_calls);
                self.failure = Some(Box::new(ErrorKind::Closed.into()))
            }
            _ => self.end(res, env, ErrorKind::Closed.into()),
        }
        Ok(())
    }

    /// Best effort, for a connection that is about to be cut.
    pub(super) fn say_goodbye(&mut self, res: &mut Resources, env: &mut Env) {
        let conn = self.index();
        if let (Some(endpoint), Some(link)) = (&mut self.endpoint, &mut self.link) {
            let link = link.handle.get(&mut res.devices);
            endpoint.say_goodbye(&mut res.state, &mut FrameWriter::new(link, conn));
            link.flush();
        } else if let Some((endpoint, paths)) = self.live_paths() {
            endpoint.say_goodbye(&mut res.state, &mut FrameWriter::new(&mut paths.session, conn));
            _ = paths.send(res, env, endpoint);
        }
    }

    /// Ends it for good, without waiting for anything. `aborted` is an operation of its own that
    /// the caller is ending.
    pub(super) fn cut(&mut self, res: &mut Resources, env: &mut Env, aborted: Option<OpIndex>) {
        self.opener.take_if(|opener| Some(*opener) == aborted);
        self.closer.take_if(|closer| Some(*closer) == aborted);
        (self.is_closing, self.is_cut) = (true, true);
        self.say_goodbye(res, env);
        self.end(res, env, ErrorKind::Closed.into());
    }

    /// Closes the link and fails the transfers. [`Self::finish_ending`] does the rest.
    #[cold]
    pub(super) fn end(&mut self, res: &mut Resources, env: &mut Env, mut error: Error) {
        res.state.schedule.due.push(self.index());
        let is_parting =
            self.endpoint.as_ref().is_some_and(|endpoint| endpoint.state() == State::Parting);
        match (self.phase, &self.dial) {
            (Phase::Ending, _) => return,
            (Phase::Dialling, Some(dial)) => dial.cancel(res, env),
            // After a goodbye, hanging up is the answer.
            _ if is_parting && error.kind() == ErrorKind::PeerLost => {
                error = ErrorKind::Closed.into()
            }
            _ => {}
        }
        self.awaits_link_close = self.link.take().is_some_and(|link| link.close(res, env))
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
    pub(super) fn drained(&mut self, state: &mut ClientState) {
        let why = self.unavailability();
        self.awaits_link_close = false;
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.end(state, why, true));
        state.schedule.due.push(self.index());
    }

    /// Delivers what is left, tells the application, and waits for the device; each may take
    /// several polls. Returns whether the connection is over.
    #[cold]
    pub(super) fn finish_ending(&mut self, res: &mut Resources, env: &Env) -> bool {
        let (Some(error), state) = (self.failure.clone(), &mut res.state) else { return false };
        let reconnects = !self.is_closing
            && self.opener.is_some_and(|opener| self.dials_again(state, opener, &error));
        let has_receive = self.receive.or(state.receive).is_some()
            || (self.is_closing && state.subscriptions.has_server(&state.ops));
        if !self.is_cut && (has_receive || !self.is_closing) {
            let mut endpoint = self.endpoint.as_mut().filter(|_| self.seems_open);
            let has_more =
                endpoint.as_mut().is_some_and(|it| it.deliver_rest(state)) || self.has_leftovers;
            if has_more && (has_receive || !reconnects) {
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
        self.paths = None;
        self.endpoint.take().into_iter().for_each(|endpoint| endpoint.destroy(state));
        !(reconnects && self.back_off(res, env, *error))
    }

    /// Sets the time for the next dial. Returns whether there is to be one.
    fn back_off(&mut self, res: &mut Resources, env: &Env, error: Error) -> bool {
        let (Some(dial), Some(opener)) = (&mut self.dial, self.opener) else { return false };
        let state = &mut res.state;
        if state.ops[opener].flags & EVERY_FAILURE != 0 && state.ops.can_emit(opener) {
            let cqe = state.explain(self.handle, Kind::Disconnected, &error);
            state.ops.emit(opener, cqe, HeaderView::EMPTY);
        }
        if !self.has_opened {
            // The address has been read, and its buffer would split the arena meanwhile.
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
    fn dials_again(&self, state: &ClientState, opener: OpIndex, error: &Error) -> bool {
        let reconnects = self.dial.is_some() && state.ops[opener].flags & RECONNECT != 0;
        self.has_opened || (reconnects && error.kind().may_pass())
    }

    /// The timer of its connect has fired. Returns the error to end that with, if it is out of time.
    pub(super) fn on_connect_timer(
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

    /// For one whose link has joined another, and of which no application has heard.
    pub(super) fn destroy(self, state: &mut ClientState) {
        self.endpoint.into_iter().for_each(|endpoint| endpoint.destroy(state));
    }

    /// Ends the close that waited for a connection which is over.
    pub(super) fn complete_close(mut self, state: &mut ClientState) {
        self.leftovers.discard(state);
        let error = self.failure.map_or(ErrorKind::Closed.into(), |error| *error);
        let failure = state.explain(self.handle, Kind::Disconnected, &error);
        let cqe = match error.kind() {
            ErrorKind::Closed => Cqe::of(Kind::Done),
            _ => Cqe { kind: Kind::Failed, ..failure },
        };
        self.closer.inspect(|&closer| state.ops.conclude(closer, cqe, HeaderView::EMPTY));
    }

    pub(super) fn stall(&self, state: &ClientState) -> Option<Stall> {
        self.endpoint.as_ref().filter(|_| self.phase == Phase::Open)?.stall(state)
    }

    pub(super) fn log_stall(&self, res: &Resources) {
        if let (Some(stall), Some(info)) = (self.stall(&res.state), &self.info) {
            let (client, peer) = (res.member.params.id, printable(&info.peer));
            tracing::warn!(client, %peer, "stalled: {stall}");
        }
    }

    pub(super) fn stats(&self, state: &ClientState) -> Option<ConnectionStats> {
        let endpoint = self.endpoint.as_ref().filter(|_| self.phase == Phase::Open)?;
        let [queued, parked, credit_window] = endpoint.depths(state);
        let parked = parked + self.leftovers.len() as u64;
        let (handle, mut info, mut traffic) = (self.handle, self.info.clone()?, endpoint.traffic());
        if let Some(paths) = &self.paths {
            info.paths = paths.infos();
            // To the protocol, all that the session brings is read directly.
            traffic.direct_bytes = paths.session.direct_bytes;
            traffic.fragment_bytes += paths.session.fragment_bytes;
        }
        Some(ConnectionStats { handle, info, queued, parked, credit_window, traffic })
    }
}
