//! A client's connections by their handles: making them, serving those that are due, and passing
//! their devices' events on.

use super::connection::{Connection, Phase};
use super::dial::Dial;
use super::listeners::Listeners;
use super::resources::{Env, Resources};
use super::watched_link::WatchedLink;
use crate::control::Linked;
use crate::error::{Error, ErrorKind, Result};
use crate::excess::Measure;
use crate::link::address::Address;
use crate::link::data::DeviceEvents;
use crate::memory::Span;
use crate::protocol::{ClientState, ConnIndex, Endpoint, OpIndex};
use std::collections::VecDeque;

/// In one tick. Many at once have one cause, and all are in the statistics.
const STALLS_LOGGED: u64 = 4;

pub(super) struct Connections {
    table: Box<[Option<Box<Connection>>]>,
    /// The longest vacant is used first, so that a record in the info table outlasts its connection.
    vacant: VecDeque<ConnIndex>,
}

impl Connections {
    pub(super) fn new(len: usize) -> Self {
        Self { table: (0..len).map(|_| None).collect(), vacant: (0..len as ConnIndex).collect() }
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

    /// The caller has had the member count it.
    fn insert(&mut self, state: &mut ClientState) -> &mut Connection {
        let conn = self.vacant.pop_front().expect("the member counts the connections");
        let handle = state.next_serial() << 16 | u64::from(conn);
        self.table[usize::from(conn)].insert(Box::new(Connection::new(handle)))
    }

    pub(super) fn connect(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        index: OpIndex,
    ) -> Result<(), ErrorKind> {
        if !res.member.may_dial() {
            return Err(ErrorKind::Exhausted);
        }
        if !res.member.add_connection() {
            let limit = res.member.params.config.max_connections;
            return Err(res.state.ops.exceed(index, Measure::Connections, 1, limit));
        }
        let header = res.state.ops.headers.get(index);
        let dial =
            Address::parse_list(&res.state.address(index)).map(|list| Dial::new(list, header));
        self.insert(&mut res.state).connect(res, env, index, dial);
        Ok(())
    }

    pub(super) fn dialled(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        key: u64,
        result: Result<(Linked, usize)>,
    ) {
        let connection = self.table[usize::from(key as ConnIndex)].as_deref_mut();
        let connection = connection
            .and_then(|connection| connection.attempt(key).is_some().then_some(connection));
        match (connection, result) {
            (Some(connection), Ok((linked, place))) => {
                connection.attempt(key).into_iter().for_each(|dial| dial.succeeded(place));
                connection.start_session(res, env, linked);
            }
            (Some(connection), Err(error)) => connection.end(res, env, error),
            (None, Ok((linked, _))) => WatchedLink::discard(res, linked.link),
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
    #[inline(never)]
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
            let Some(connection) = self.at(conn) else { continue };
            if let Err(error) = connection.advance(res, env) {
                connection.end(res, env, error);
            } else if connection.phase != Phase::Open {
                self.continue_life_cycle(res, env, listeners, conn);
            }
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
            over.bury(&mut res.state);
        }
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
        for conn in 0..self.table.len() as ConnIndex {
            let is_overdue = |it: &&mut Connection| {
                it.endpoint.as_ref().is_some_and(|end| end.is_overdue(elapsed))
            };
            // A reactor that is behind may not have read the keepalive yet.
            if let Some(connection) = self.at(conn).filter(is_overdue) {
                connection.receive(res, env);
                self.poll_devices(res);
            }
            let Some(connection) = self.at(conn).filter(|connection| connection.link.is_some())
            else {
                continue;
            };
            if connection.open_parts().is_some_and(|(it, _)| it.watch(&mut res.state, elapsed)) {
                stalls += 1;
                if stalls <= STALLS_LOGGED {
                    connection.log_stall(res);
                }
            }
            match connection
                .endpoint
                .as_mut()
                .map(|endpoint| endpoint.tick(&mut res.state, elapsed, was_paused))
            {
                Some(Ok(true)) => res.state.schedule.due.push(conn),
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
}

// A link that was discarded has a number that is no connection's.
impl DeviceEvents for Events<'_> {
    fn frames(&mut self, conn: u32, frames: Span) -> bool {
        self.with_endpoint(conn, |endpoint, state| endpoint.on_frames(state, frames, None))
    }

    fn heard(&mut self, conn: u32) {
        let connection = self.connections.at(conn as ConnIndex);
        connection.into_iter().flat_map(|it| &mut it.endpoint).for_each(Endpoint::hear_from_link);
    }

    fn finished(&mut self, conn: u32, tag: u64) {
        self.with_endpoint(conn, |endpoint, state| endpoint.on_finished(state, tag));
    }

    fn writable(&mut self, conn: u32) {
        self.state.schedule.due.push(conn as ConnIndex);
    }

    fn failed(&mut self, conn: u32, error: Error) {
        self.with_endpoint(conn, |_, _| Err(error));
    }

    fn closed(&mut self, conn: u32) {
        self.connections.at(conn as ConnIndex).into_iter().for_each(|it| it.drained(self.state));
    }
}
