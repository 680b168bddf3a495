//! Listening, dialling, accepting and closing.

use super::ledger::{Route, header_for, id_in};
use super::paths::MOST_CONNECTS;
use super::peer::{Pending, Task};
use super::{Id, Mood, Run};
use std::time::Duration;
use verbring::{Completion, Connection, ErrorKind, Event, Op};

const FIRST_PORT: usize = 7000;

impl Run {
    /// Listens, receives and accepts, as far as the peer's habits and its ring allow.
    pub fn keep_house(&mut self, at: usize) {
        let peer = &self.peers[at];
        if peer.habits.listens && peer.listener.is_none() {
            let address = format!("rdma://0.0.0.0:{}", FIRST_PORT + at);
            let listener = self.submit(at, Op::listen(&address), Pending::new(Task::Listen));
            self.peers[at].listener = listener;
        }
        if self.peers[at].habits.receives && self.peers[at].receive.is_none() {
            let receive = self.maybe_placing(Op::receive());
            self.peers[at].receive = self.submit(at, receive, Pending::new(Task::Receive));
        }
        if let Some(&connection) = self.peers[at].incoming.last() {
            let (op, task) = if self.whim(12) {
                (Op::reject(connection), Task::Reject)
            } else {
                (Op::accept(connection), Task::Accept)
            };
            if self.submit(at, op, Pending::on(task, connection)).is_some() {
                self.peers[at].incoming.pop();
            }
        }
    }

    pub fn receive_from_one(&mut self, at: usize) {
        let peer = &self.peers[at];
        let is_taken = peer
            .open
            .values()
            .any(|it| matches!(it.task, Task::Receive) && it.connection != Connection::NONE);
        let candidate = peer.up.iter().find(|it| !peer.routes[it].reconnects);
        if let (Some(&connection), false, 8..) =
            (candidate, is_taken, peer.client.config().ring_depth)
        {
            let receive = self.maybe_placing(Op::receive_from(connection));
            self.submit(at, receive, Pending::on(Task::Receive, connection));
        }
    }

    pub fn dial_anyone(&mut self, at: usize) {
        let target = self.rng.usize(..self.peers.len());
        let reconnects = self.one_in(3) && self.reconnecting(at).is_none();
        let connects =
            self.peers[at].open.values().filter(|it| matches!(it.task, Task::Connect { .. }));
        let dialled = self.peers[at].routes.values().filter(|route| route.is_dialler);
        if !(self.has_paths && self.is_calm && connects.count() + dialled.count() >= MOST_CONNECTS)
        {
            self.dial(at, target, reconnects);
        }
    }

    /// The peer's one connect that reconnects.
    pub fn reconnecting(&self, at: usize) -> Option<(Id, Connection)> {
        let mut open = self.peers[at].open.iter();
        let found = open.find(|(_, it)| matches!(it.task, Task::Connect { reconnects: true }));
        found.map(|(&id, pending)| (id, pending.connection))
    }

    pub fn dial(&mut self, at: usize, target: usize, reconnects: bool) -> Option<Id> {
        let mut devices = self.hosts[self.peers[target].host].clone();
        self.rng.shuffle(&mut devices);
        let mut list: Vec<_> =
            devices.iter().map(|ip| format!("rdma://{ip}:{}", FIRST_PORT + target)).collect();
        if self.has_paths && self.one_in(4) {
            list[self.rng.usize(..devices.len())] += "+standby";
        }
        let (list, header) = (list.join(","), header_for(self.next_id(), reconnects.into()));
        let op = Op::connect(&list).header(&header);
        let op = if self.has_paths { op.all_paths() } else { op };
        let is_hasty = self.mood == Mood::Stormy && self.one_in(4);
        let timeout = is_hasty.then(|| self.duration_up_to(Duration::from_millis(2)));
        let pending = Pending { timeout, ..Pending::new(Task::Connect { reconnects }) };
        self.submit(at, if reconnects { op.reconnect() } else { op }, pending)
    }

    pub fn close_any(&mut self, at: usize) {
        if let Some(connection) = self.any_connection(at) {
            self.close(at, connection);
        }
    }

    pub fn close(&mut self, at: usize, connection: Connection) {
        let timeout = self.whim(2).then(|| self.duration_up_to(Duration::from_millis(100)));
        let pending = Pending { timeout, ..Pending::on(Task::Close, connection) };
        if self.submit(at, Op::close(connection), pending).is_some() {
            self.peers[at].up.remove(&connection);
        }
    }

    pub fn on_connection_event(&mut self, at: usize, pending: &Pending, completion: &Completion) {
        let (peer, id, connection) =
            (&mut self.peers[at], completion.user_data, completion.connection);
        match (pending.task, &completion.result) {
            (Task::Listen, Ok(Event::Incoming)) => {
                let (dial, reconnects) = (id_in(&completion.header), completion.header.len() > 8);
                let before =
                    peer.routes.insert(connection, Route { dial, is_dialler: false, reconnects });
                assert!(before.is_none(), "the handle {connection:?} was used before");
                peer.incoming.push(connection);
            }
            (Task::Connect { reconnects }, Ok(Event::Connected)) => {
                let route = Route { dial: id, is_dialler: true, reconnects };
                assert_eq!(*peer.routes.entry(connection).or_insert(route), route);
                assert!(peer.up.insert(connection), "{connection:?} came up twice");
                if let Some(pending) = peer.open.get_mut(&id) {
                    (pending.connection, pending.timeout) = (connection, None);
                }
            }
            (Task::Accept, Ok(Event::Connected)) => _ = peer.up.insert(connection),
            (task, Ok(Event::Disconnected(why))) => {
                assert_ne!(why.kind(), ErrorKind::Protocol, "{why}");
                let may_be_lost = !self.is_calm && self.mood != Mood::Demanding;
                let is_orderly = why.kind() == ErrorKind::Closed && !self.is_random();
                assert!(may_be_lost || is_orderly, "a connection was lost for nothing: {why}");
                // A receive may hear of an old session after the connect has heard of a new one.
                let peer = &mut self.peers[at];
                let comes_back =
                    peer.routes.get(&connection).is_some_and(|it| it.is_dialler && it.reconnects);
                if !comes_back || matches!(task, Task::Connect { .. }) {
                    peer.up.remove(&connection);
                }
            }
            (Task::Connect { .. }, _) => _ = peer.up.remove(&pending.connection),
            (Task::Listen, Ok(Event::Listening(_))) | (_, Ok(Event::Done) | Err(_)) => {}
            _ => panic!("{pending:?} ended with {completion:?}"),
        }
    }
}
