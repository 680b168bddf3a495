//! A connection: a handle that may outlive several links and sessions, and what its application
//! hears of them.

mod ending;
mod opening;

use super::dial::Dial;
use super::paths::{ConnectionQuota, Paths};
use super::resources::{Env, Resources};
use super::watched_link::WatchedLink;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::info::{BulkPath, ConnectionInfo};
use crate::layout::sqe_flags::RECONNECT;
use crate::layout::{Cqe, Kind, Record};
use crate::link::data::{LinkHandle, Signal};
use crate::protocol::{
    Arrivals, ClientState, ConnIndex, Endpoint, FrameWriter, Leftovers, OpIndex, Refusal, Stopwatch,
};
use crate::stats::{ConnectionStats, Stall};
use crate::wire::PIECE;

/// Enough for a piece in TLS records. A peer may send other frames without end.
const READS_A_TURN: usize = 16;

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
    pub takes_no_calls: bool,
    /// It will not wait for its application to take what has arrived.
    is_cut: bool,
    /// Its device has yet to say that the link is closed.
    awaits_link_close: bool,
    /// Its socket last brought a large body's bytes, and so is likely to bring more.
    has_read_bulk: bool,
    traffic_when_asked: u64,
    /// For how long the application has taken nothing of an ended session.
    ending: Stopwatch,
}

impl Connection {
    pub(super) fn new(handle: u64) -> Self {
        Self {
            has_read_bulk: false,
            traffic_when_asked: 0,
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
            ending: Stopwatch::default(),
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

    /// As [`Self::receive`], for a socket. It reads on while a large body comes, up to a piece, unless that is not its turn.
    #[inline]
    pub(super) fn read_socket(&mut self, res: &mut Resources, env: &mut Env) {
        let (conn, before) = (self.index(), res.state.schedule.bulk.moved);
        let is_streaming = |it: &Self| it.endpoint.as_ref().is_some_and(Endpoint::awaits_fragments);
        let turns = &mut res.state.schedule.bulk;
        let may_move = turns.may_move(conn);
        if !may_move && (is_streaming(self) || (self.has_read_bulk && turns.is_waiting(conn))) {
            return turns.wait(conn);
        }
        let moved = |res: &Resources| res.state.schedule.bulk.moved.wrapping_sub(before);
        for _ in 0..READS_A_TURN {
            if !(self.receive(res, env)
                && may_move
                && is_streaming(self)
                && (1..PIECE).contains(&moved(res)))
            {
                break;
            }
        }
        self.has_read_bulk = moved(res) != 0;
        // It would otherwise pass for a newcomer.
        if self.has_read_bulk && res.state.schedule.bulk.waiting() + env.bulk_line.len() != 0 {
            res.state.schedule.bulk.wait(conn);
        }
    }

    /// As [`Self::receive`], for one of several paths.
    pub(super) fn receive_on(&mut self, res: &mut Resources, env: &mut Env, path: usize) {
        let is_sound = self.failure.is_none();
        let Some((endpoint, paths)) = self.live_paths().filter(|_| is_sound) else { return };
        let received = paths.receive(path, endpoint, &mut res.state, |link, sink| {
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

    /// Whether it has carried messages or bytes since this was last asked.
    pub(super) fn has_new_traffic(&mut self) -> bool {
        let own = self.endpoint.as_ref().map_or(0, |it| it.activity() + it.direct_bytes());
        let traffic = own + self.paths.as_ref().map_or(0, |it| it.session.activity());
        std::mem::replace(&mut self.traffic_when_asked, traffic) != traffic
    }

    /// Whether it is closing, or has ended for good.
    pub(super) fn is_leaving(&self, state: &ClientState) -> bool {
        let redials = |opener: OpIndex| state.ops[opener].flags & RECONNECT != 0;
        self.is_closing || (self.phase == Phase::Ending && !self.opener.is_some_and(redials))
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
            // A path that is given up is fenced at once, and a ping waits its turn.
            Ok(true) if paths.session.has_output() => res.state.schedule.due.push(self.index()),
            Ok(true) => res.state.schedule.after_tick.push(self.index()),
            Ok(false) => {}
            Err(error) => self.end(res, env, error),
        }
        self.dial_paths(res, env);
    }

    fn event(&self, kind: Kind) -> Cqe {
        Cqe { connection: self.handle, ..Cqe::of(kind) }
    }

    fn publish_info(&mut self, state: &mut ClientState) {
        let (Some(endpoint), Some(info)) = (&self.endpoint, &mut self.info) else { return };
        (info.max_message, info.max_header) = (endpoint.max_message(), endpoint.max_header());
        if info.bulk_path == BulkPath::SharedPool
            && self.paths.is_none()
            && !endpoint.peer_reads_pool()
        {
            info.bulk_path = BulkPath::Fragments;
        }
        state.info.set_session(self.handle, endpoint.session_number());
        let paths = self.paths.as_ref().map_or(Vec::new(), |paths| paths.infos());
        state
            .post_record(self.handle, Record::Connection(ConnectionInfo { paths, ..info.clone() }));
    }

    /// Returns the receive that it had.
    pub(super) fn set_receive(&mut self, receive: Option<OpIndex>) -> Option<OpIndex> {
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.set_receive(receive);
        }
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

    pub(super) fn is_serving(&self) -> bool {
        self.phase == Phase::Open && self.endpoint.as_ref().is_some_and(Endpoint::is_serving)
    }

    pub(super) fn stall(&self, state: &ClientState) -> Option<Stall> {
        match self.phase {
            Phase::Open => self.endpoint.as_ref()?.stall(state),
            _ => self.stalled_ending(),
        }
    }

    pub(super) fn log_stall(&self, res: &Resources) {
        if let (Some(stall), Some(info)) = (self.stall(&res.state), &self.info) {
            let (client, peer) = (res.member.params.id, printable(&info.peer));
            tracing::warn!(client, %peer, "stalled: {stall}");
        }
    }

    pub(super) fn stats(&self, state: &ClientState) -> Option<ConnectionStats> {
        let endpoint = self.endpoint.as_ref().filter(|_| self.phase == Phase::Open)?;
        let (queued, credit_window) = (endpoint.queued() as u64, endpoint.credit_window(state));
        let parked = (endpoint.parked() + self.leftovers.len()) as u64;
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
