//! A client's connections by their handles: making them, serving those that are due, and passing
//! their devices' events on.

use super::connection::{Connection, Phase};
use super::dial::Dial;
use super::listeners::Listeners;
use super::paths::{ConnectionQuota, Paths};
use super::resources::{Env, Resources};
use super::watched_link::{WatchedLink, path_of};
use crate::control::{Linked, Manner};
use crate::error::{Error, ErrorKind, Result};
use crate::excess::Measure;
use crate::layout::sqe_flags::ALL_PATHS;
use crate::link::address::{Address, Purpose};
use crate::link::data::{DeviceEvents, Signal};
use crate::memory::Span;
use crate::multipath::{Claim, Refusal, Request, Session};
use crate::protocol::{ClientState, ConnIndex, Endpoint, OpIndex};
use crate::wire::{PathRequest, Sink};
use std::collections::VecDeque;

/// In one tick. Many at once have one cause, and all are in the statistics.
const STALLS_LOGGED: u64 = 4;

pub(super) struct Connections {
    table: Box<[Option<Box<Connection>>]>,
    /// The longest vacant is used first, so that a record in the info table outlasts its connection.
    vacant: VecDeque<ConnIndex>,
    /// Whether any had several paths at the last tick.
    pub has_paths: bool,
    /// Raised when one is gone, and at every tick: a connect that waits for a place should look again.
    pub may_have_place: bool,
}

impl Connections {
    pub(super) fn new(len: usize) -> Self {
        let (table, vacant) = ((0..len).map(|_| None).collect(), (0..len as ConnIndex).collect());
        Self { table, vacant, has_paths: false, may_have_place: false }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.vacant.len() == self.table.len()
    }

    #[inline]
    pub(super) fn at(&mut self, conn: ConnIndex) -> Option<&mut Connection> {
        self.table.get_mut(usize::from(conn))?.as_deref_mut()
    }

    #[inline]
    pub(super) fn find(&mut self, handle: u64) -> Option<&mut Connection> {
        self.at(handle as ConnIndex).filter(|connection| connection.handle == handle)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.table.iter().flatten().map(Box::as_ref)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.table.iter_mut().flatten().map(Box::as_mut)
    }

    /// One whose calls the application may have to answer. The search goes round from `first`.
    pub(super) fn next_serving(&self, first: ConnIndex) -> Option<ConnIndex> {
        let (before, rest) = self.table.split_at(first.into());
        rest.iter().chain(before).flatten().find(|it| it.is_serving()).map(|it| it.index())
    }

    /// The caller has had the member count it.
    fn insert(&mut self, state: &mut ClientState) -> &mut Connection {
        let conn = self.vacant.pop_front().expect("the member counts the connections");
        let handle = state.next_serial() << 16 | u64::from(conn);
        self.table[usize::from(conn)].insert(Box::new(Connection::new(handle)))
    }

    /// Returns `false` if it `may_wait` for the place of a connection that is leaving, and has to.
    pub(super) fn connect(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        index: OpIndex,
        may_wait: bool,
        takes_no_calls: bool,
    ) -> Result<bool, ErrorKind> {
        if !res.member.may_dial() {
            return Err(ErrorKind::Exhausted);
        }
        let (purpose, manner) = match res.state.ops[index].flags & ALL_PATHS {
            0 => (Purpose::Connect, Manner::Alone),
            _ => (Purpose::AllPaths, Manner::Opening),
        };
        let list = Address::parse_for(purpose, &res.state.address(index));
        let more = list.as_ref().ok().filter(|_| purpose == Purpose::AllPaths).map_or(0, Vec::len);
        let places =
            ConnectionQuota::take(&res.member, more).filter(|_| res.member.add_connection());
        if places.is_none() {
            let limit = res.member.params.config.max_connections;
            if may_wait && more < limit && self.iter().any(|it| it.is_leaving(&res.state)) {
                return Ok(false);
            }
            return Err(res.state.ops.exceed(index, Measure::Connections, 1 + more, limit));
        }
        let dial = list.map(|list| Dial::new(list, res.state.ops.headers.get(index), manner));
        let connection = self.insert(&mut res.state);
        (connection.places, connection.takes_no_calls) = (places, takes_no_calls);
        connection.connect(res, env, index, dial);
        Ok(true)
    }

    pub(super) fn dialled(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        key: u64,
        result: Result<(Linked, usize)>,
    ) {
        let mut connection = self.table[usize::from(key as ConnIndex)].as_deref_mut();
        if let Some(Connection { paths: Some(paths), info: Some(info), .. }) = &mut connection
            && let Some(path) = paths.dialler_of(key)
        {
            return paths.dialled(res, env, path, result.map(|(linked, _)| linked), &info.identity);
        }
        let connection = connection
            .and_then(|connection| connection.attempt(key).is_some().then_some(connection));
        match (connection, result) {
            (Some(connection), Ok((linked, place))) => {
                if let Some(dial) = connection.attempt(key) {
                    dial.succeeded(place);
                }
                connection.start_session(res, env, linked);
            }
            (Some(connection), Err(error)) => connection.end(res, env, error),
            (None, Ok((linked, _))) => WatchedLink::discard(res, env, linked.link),
            (None, Err(_)) => {}
        }
    }

    /// The control plane has had the member count it.
    pub(super) fn accepted(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        listener: u64,
        linked: Linked,
    ) {
        let connection = self.insert(&mut res.state);
        connection.listener = Some(listener);
        connection.start_session(res, env, linked);
    }

    /// Serves each connection that is due now, once, and those that there is room for again.
    #[inline(always)]
    pub(super) fn serve_due(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        listeners: &mut Listeners,
    ) {
        let mut count = res.state.schedule.due.len();
        loop {
            let due = (count != 0).then(|| res.state.schedule.due.pop()).flatten();
            let Some(conn) = due.or_else(|| res.state.next_with_room()) else { return };
            count = count.saturating_sub(1);
            self.serve(res, env, listeners, conn);
        }
    }

    /// Has those that wait to move large bodies do so, for a piece's worth and then until `end`. There are no more
    /// turns than connections in line.
    pub(super) fn give_bulk_turns(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        listeners: &mut Listeners,
        end: u64,
    ) {
        res.state.schedule.bulk.renew();
        for _ in 0..res.state.schedule.bulk.waiting() {
            let Some(conn) = res.state.schedule.bulk.next() else { break };
            let has_socket =
                |it: &&mut Connection| it.link.as_ref().is_some_and(|it| it.signal == Signal::Fd);
            if let Some(connection) = self.at(conn).filter(has_socket) {
                connection.read_socket(res, env);
            }
            self.serve(res, env, listeners, conn);
            if res.state.schedule.bulk.is_spent() && env.clock.now() >= end {
                break;
            }
        }
        res.state.schedule.bulk.end_turn();
        // While other clients wait, a busy one gets nothing but its turns.
        if env.bulk_line.len() == 0 {
            res.state.schedule.bulk.renew();
        }
    }

    /// Gives the room that a ring has for events again to those that have waited longest for it. That
    /// cannot wait until they are due: a busy connection that is served before would take it all.
    #[inline(never)]
    pub(super) fn serve_waiting_for(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        listeners: &mut Listeners,
        ring: u8,
    ) {
        let mut passed = 0;
        while *res.state.ops.completions.event_room(ring) != 0
            && let Some(conn) = res.state.schedule.next_for_ring(ring, &mut passed)
        {
            self.serve(res, env, listeners, conn);
        }
    }

    #[inline(always)]
    fn serve(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        listeners: &mut Listeners,
        conn: ConnIndex,
    ) {
        let Some(connection) = self.at(conn) else { return };
        if let Err(error) = connection.advance(res, env) {
            connection.end(res, env, error);
        } else if connection.phase != Phase::Open || connection.has_leftovers {
            self.continue_life_cycle(res, env, listeners, conn);
        }
    }

    #[cold]
    fn continue_life_cycle(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        listeners: &mut Listeners,
        conn: ConnIndex,
    ) {
        if let Some(connection) = self.at(conn) {
            connection.deliver_leftovers(&mut res.state);
        }
        let greeter = self.at(conn).filter(|connection| connection.phase == Phase::Greeting);
        if let Some(request) = greeter.and_then(|it| it.endpoint.as_mut()?.take_path_request()) {
            return self.take_path(res, env, conn, request);
        }
        let place = &mut self.table[usize::from(conn)];
        if let Some(connection) =
            place.as_mut().filter(|connection| connection.phase == Phase::Greeting)
        {
            connection.continue_greeting(res, env, listeners);
        } else if let Some(over) =
            place.take_if(|it| it.phase == Phase::Ending && it.finish_ending(res, env))
        {
            self.vacant.push_back(conn);
            res.member.remove_connection();
            self.may_have_place = true;
            over.complete_close(&mut res.state);
        }
    }

    /// For a link that has asked to be a path, and so is no connection of its own, or not yet.
    fn take_path(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        conn: ConnIndex,
        request: PathRequest,
    ) {
        let mut asker = self.table[usize::from(conn)].take().expect("it has just asked");
        let is_network = asker.link.as_ref().is_some_and(|link| link.signal != Signal::Hint);
        let taken = match Request::parse(request).filter(|_| is_network) {
            None => Err(Refusal::Unknown),
            Some(Request::Open(opening)) => {
                let started = Paths::welcome(res, env, asker.handle, opening);
                asker.start_paths(res, started).map_err(|error| {
                    tracing::warn!(%error, "turned a peer away");
                    Refusal::Full
                })
            }
            Some(Request::Join(claim)) => match self.join(res, env, &mut asker, claim) {
                Ok(()) => {
                    asker.destroy(&mut res.state);
                    return self.vacant.push_back(conn);
                }
                refused => refused,
            },
        };
        if let Err(refusal) = taken {
            if let Some(link) = asker.link.as_mut().map(|link| link.handle.get(&mut res.devices)) {
                refusal.send(link);
                link.flush();
            }
            asker.end(res, env, refusal.into());
        }
        self.table[usize::from(conn)] = Some(asker);
    }

    /// Moves the asker's link to the session that it claims.
    fn join(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        asker: &mut Connection,
        claim: Claim,
    ) -> Result<(), Refusal> {
        let info = asker.info.as_ref().ok_or(Refusal::Unknown)?;
        // The application has judged the peer by its first certificate.
        let is_same =
            |it: &&mut Connection| it.info.as_ref().is_some_and(|it| it.identity == info.identity);
        let session = self.at(claim.index()).filter(is_same).and_then(Connection::live_paths);
        let (_, paths) = session.ok_or(Refusal::Unknown)?;
        paths.admit(res, env, claim)?;
        paths.attach(res, claim.path(), asker.link.take().expect("it has just asked"), info);
        Ok(())
    }

    /// Returns whether any had work.
    #[inline]
    pub(super) fn poll_devices(&mut self, res: &mut Resources) -> bool {
        let mut events = Events { connections: self, state: &mut res.state };
        res.devices.iter_mut().fold(false, |is_busy, device| device.poll(&mut events) | is_busy)
    }

    /// `elapsed` is the time since the last tick, or less if this reactor `was_paused`. Returns how
    /// many stalls have just begun.
    pub(super) fn tick(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        elapsed: u64,
        was_paused: bool,
    ) -> u64 {
        let mut stalls = 0;
        (self.has_paths, self.may_have_place) = (false, true);
        res.state.schedule.release(usize::MAX);
        for conn in 0..self.table.len() as ConnIndex {
            let is_overdue = |it: &&mut Connection| {
                it.endpoint.as_ref().is_some_and(|end| end.is_overdue(elapsed))
            };
            // A reactor that is behind may not have read the keepalive yet.
            if let Some(connection) = self.at(conn).filter(is_overdue) {
                connection.receive(res, env);
                if let Some(link) = &connection.link {
                    link.forget_watch(env);
                }
                let paths = connection.paths.as_ref().map_or(0, |paths| paths.count());
                (0..paths).for_each(|path| connection.receive_on(res, env, path));
                self.poll_devices(res);
            }
            let Some(connection) = self.table[usize::from(conn)].as_deref_mut() else { continue };
            self.has_paths |= connection.paths.is_some();
            connection.tick_paths(res, env, elapsed);
            if connection.watch_ending(&mut res.state, elapsed)
                || connection.open_endpoint().is_some_and(|it| it.watch(&mut res.state, elapsed))
            {
                stalls += 1;
                if stalls <= STALLS_LOGGED {
                    connection.log_stall(res);
                }
            }
            if connection.link.is_none() && connection.live_paths().is_none() {
                continue;
            }
            if connection.endpoint.as_ref().is_some_and(|it| it.is_neglected(elapsed)) {
                res.member.set_stalled(Some(env.clock.now()));
            }
            match connection
                .endpoint
                .as_mut()
                .map(|endpoint| endpoint.tick(&mut res.state, elapsed, was_paused))
            {
                Some(Ok(true)) => res.state.schedule.after_tick.push(conn),
                Some(Err(error)) => connection.end(res, env, error),
                _ => {}
            }
        }
        stalls
    }
}

/// A device is busy while it reports, so whatever needs its links waits until they are served.
struct Events<'a> {
    connections: &'a mut Connections,
    state: &'a mut ClientState,
}

impl Events<'_> {
    /// Returns whether the connection is still sound.
    #[inline]
    fn with_endpoint(
        &mut self,
        conn: u32,
        work: impl FnOnce(&mut Endpoint, &mut ClientState) -> Result<()>,
    ) -> bool {
        let connection = self.connections.at(conn as ConnIndex);
        let Some(Connection {
            endpoint: Some(endpoint),
            link: Some(_),
            failure: failure @ None,
            ..
        }) = connection
        else {
            return false;
        };
        let outcome = work(endpoint, self.state);
        if outcome.is_err() || endpoint.needs_advance(self.state) {
            self.state.schedule.due.push(conn as ConnIndex);
        }
        outcome.map_err(|error| *failure = Some(Box::new(error))).is_ok()
    }

    /// As [`Self::with_endpoint`], for one of several paths.
    #[inline(never)]
    fn on_path(
        &mut self,
        conn: u32,
        path: usize,
        work: impl FnOnce(&mut dyn Sink) -> Result<()>,
    ) -> bool {
        let Some(connection) = self.connections.at(conn as ConnIndex) else { return false };
        let is_sound = connection.failure.is_none();
        let Some((endpoint, paths)) = connection.live_paths().filter(|_| is_sound) else {
            return false;
        };
        let received = paths.receive(path, endpoint, self.state, |_, sink| work(sink));
        received.map_err(|error| connection.failure = Some(Box::new(error))).unwrap_or(false)
    }

    fn session(&mut self, conn: u32) -> Option<&mut Session> {
        Some(&mut self.connections.at(conn as ConnIndex)?.live_paths()?.1.session)
    }
}

// A link that was discarded has a number that is no connection's.
impl DeviceEvents for Events<'_> {
    fn frames(&mut self, conn: u32, frames: Span) -> bool {
        match path_of(conn) {
            None => self.with_endpoint(conn, |endpoint, state| {
                endpoint.on_frames(state, frames.into(), None)
            }),
            Some(path) => self.on_path(conn, path, |sink| sink.frames(frames.into(), None)),
        }
    }

    fn heard(&mut self, conn: u32) {
        if let Some(path) = path_of(conn) {
            if let Some(session) = self.session(conn) {
                session.hear_from_link(path);
            }
        } else if let Some(Connection { endpoint: Some(endpoint), .. }) =
            self.connections.at(conn as ConnIndex)
        {
            endpoint.hear_from_link();
        }
    }

    fn finished(&mut self, conn: u32, tag: u64) {
        if let Some(path) = path_of(conn) {
            if let Some(session) = self.session(conn) {
                session.on_finished(path, tag);
            }
            return self.writable(conn);
        }
        self.with_endpoint(conn, |endpoint, state| endpoint.on_finished(state, tag));
    }

    fn writable(&mut self, conn: u32) {
        self.state.schedule.due.push(conn as ConnIndex);
    }

    fn failed(&mut self, conn: u32, error: Error) {
        match path_of(conn) {
            None => self.with_endpoint(conn, |_, _| Err(error)),
            Some(path) => self.on_path(conn, path, |_| Err(error)),
        };
    }

    fn closed(&mut self, conn: u32) {
        let Some(connection) = self.connections.at(conn as ConnIndex) else { return };
        let path = path_of(conn).zip(connection.paths.as_mut());
        let is_last = path.is_none_or(|(path, paths)| paths.closed(path));
        if is_last && connection.phase == Phase::Ending {
            connection.drained(self.state);
        }
        self.writable(conn);
    }
}
