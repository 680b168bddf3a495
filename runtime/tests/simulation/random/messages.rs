//! Calls, replies, one-way messages and fan-outs.

use super::ledger::{Kind, header_for, id_in};
use super::peer::{Pending, Task};
use super::{Id, Mood, Run};
use crate::support::Bytes;
use verbring::{Buf, Completion, Connection, Event, MAX_HEADER, Op, Outcome, Request};

impl Run {
    /// Mostly one that is up.
    pub fn any_connection(&mut self, at: usize) -> Option<Connection> {
        if !self.is_calm && self.one_in(30) {
            return self.rng.choice(self.peers[at].routes.keys()).copied();
        }
        self.rng.choice(&self.peers[at].up).copied()
    }

    /// The largest body that the connection takes.
    pub fn limit(&self, at: usize, connection: Connection) -> usize {
        let client = &self.peers[at].client;
        client.connection_info(connection).map_or(client.config().max_message, |it| it.max_message)
    }

    pub fn send_anything(&mut self, at: usize) {
        let Some(connection) = self.any_connection(at) else { return };
        let limit = self.limit(at, connection);
        let len = if self.one_in(100) { limit + 1 } else { self.size_up_to(limit) };
        match self.rng.u8(..12) {
            0 => self.fan_out(at, len),
            1..=5 => _ = self.send(at, connection, len, None),
            _ => _ = self.call(at, connection, len),
        }
    }

    pub fn send(
        &mut self,
        at: usize,
        to: Connection,
        len: usize,
        announces: Option<Id>,
    ) -> Option<Id> {
        let receipt = self.one_in(3);
        let pending = self.on_data_ring(Pending::on(Task::Send { receipt }, to));
        let kind = Kind::OneWay { ring: self.peers[at].rings[pending.ring].0, announces };
        let op = if receipt { Op::send(to).receipt() } else { Op::send(to) };
        self.post(at, op, pending, kind, len, &[to])
    }

    pub fn call(&mut self, at: usize, to: Connection, len: usize) -> Option<Id> {
        let (mut op, mut pending) = (Op::call(to), self.on_data_ring(Pending::on(Task::Call, to)));
        if self.whim(3) {
            let room = self.size_up_to(self.limit(at, to)).max(1);
            let (destination, sink) = self.destination(at, room)?;
            (op, pending.sink) = (op.destination(destination), Some(sink));
        }
        let op = if pending.sink.is_none() { self.maybe_placing(op) } else { op };
        let kind = Kind::Call { room: pending.sink.as_ref().map(|sink| sink.len) };
        self.post(at, op, pending, kind, len, &[to])
    }

    fn fan_out(&mut self, at: usize, len: usize) {
        // The ledger cannot tell apart two sessions that one reconnecting dialler has made.
        let (peer, mut routes) = (&self.peers[at], std::collections::BTreeSet::new());
        let distinct = peer.up.iter().copied().filter(|up| routes.insert(peer.routes.get(up)));
        let replicas: Vec<_> = distinct.take(3).collect();
        let Some(needed) = self.rng.choice(1..replicas.len() + 1) else { return };
        let pending = self.on_data_ring(Pending::new(Task::FanOut { needed }));
        let op = Op::fan_out(&replicas, needed);
        self.post(at, op, pending, Kind::Call { room: None }, len, &replicas);
    }

    pub fn answer_requests(&mut self, at: usize) {
        while self.peers[at].habits.answers && !self.peers[at].requests.is_empty() && !self.whim(4)
        {
            let nth = self.rng.usize(..self.peers[at].requests.len());
            let (request, call) = self.peers[at].requests[nth];
            if self.reply(at, request, call).is_none() {
                return;
            }
            self.peers[at].requests.swap_remove(nth);
        }
    }

    fn reply(&mut self, at: usize, request: Request, call: Id) -> Option<Id> {
        let to = request.connection();
        let limit = match self.ledger.kind_of(call) {
            Kind::Call { room: Some(room) } if !self.whim(10) => room.min(self.limit(at, to)),
            _ => self.limit(at, to),
        };
        let len = if self.mood == Mood::Demanding { limit } else { self.size_up_to(limit) };
        let pending = self.on_data_ring(Pending::on(Task::Reply, to));
        self.post(at, Op::reply(request), pending, Kind::Reply { call }, len, &[to])
    }

    fn post(
        &mut self,
        at: usize,
        op: Op<'_>,
        mut pending: Pending,
        kind: Kind,
        len: usize,
        connections: &[Connection],
    ) -> Option<Id> {
        let held = self.peers[at].held.len();
        let (body, bytes) = self.body(at, len, matches!(kind, Kind::Reply { .. }))?;
        if self.peers[at].held.len() < held {
            // These buffers go round and round, beyond the deepest level.
            pending.timeout.get_or_insert(std::time::Duration::from_secs(1));
        }
        let info = self.peers[at].client.connection_info(connections[0]);
        let longest = info.map_or(0, |info| info.max_header).max(MAX_HEADER);
        let header = header_for(self.next_id(), self.rng.usize(..=longest - size_of::<Id>()));
        pending.body = Some(bytes);
        let cause = self.whim(4).then(|| self.rng.u8(..5));
        let op = if let Some(level) = cause { op.within_level(level) } else { op };
        let id = self.submit(at, op.header(&header).body(body), pending)?;
        let routes: Vec<_> = connections.iter().map(|it| self.peers[at].routes[it]).collect();
        self.ledger.record(kind, header, bytes, &routes);
        self.ledger.set_level(id, cause.map_or(0, |level| (level + 1).min(4)));
        Some(id)
    }

    /// A request or a one-way message has come.
    pub fn on_arrival(&mut self, at: usize, completion: &mut Completion) {
        let (connection, id) = (completion.connection, id_in(&completion.header));
        let peer = &mut self.peers[at];
        let (kind, bytes) = self.ledger.deliver(&completion.header, peer.routes[&connection]);
        match (kind, &completion.result) {
            (Kind::Call { .. }, Ok(Event::Request(request))) => peer.requests.push((*request, id)),
            (Kind::OneWay { announces, .. }, Ok(Event::Message)) => {
                peer.known.extend(announces.map(|exposure| (connection, exposure)));
            }
            _ => panic!("{kind:?} arrived as {completion:?}"),
        }
        self.check_order(at, kind, completion);
        self.check_body(at, completion.body.take(), bytes);
    }

    /// Only a deeper one-way message may overtake another, in a jam.
    pub fn check_order(&mut self, at: usize, kind: Kind, completion: &Completion) {
        let Kind::OneWay { ring, .. } = kind else { return };
        let (id, level) = (id_in(&completion.header), completion.level().into());
        self.ledger.set_level(id, completion.level());
        let seen = self.peers[at].last_seen.entry((completion.connection, ring)).or_default();
        assert!(seen[..=level].iter().all(|&it| it < id), "{id} was overtaken: {seen:?}");
        seen[level] = id;
    }

    fn check_body(&mut self, at: usize, body: Option<Buf>, bytes: Bytes) {
        bytes.check(body.as_deref().unwrap_or_default());
        if let Some(buf) = body {
            self.hold(at, buf, bytes);
        }
    }

    /// A completion of a message that this peer submitted, or of one replica's call.
    pub fn on_outcome(&mut self, at: usize, pending: &Pending, completion: &mut Completion) {
        let id = completion.user_data;
        let route = match pending.task {
            Task::FanOut { needed } if !completion.more => {
                if let Ok(Event::Quorum(tally)) = completion.result {
                    assert_eq!(tally.replied().count_ones() as usize, needed);
                }
                return;
            }
            Task::FanOut { .. } => self.peers[at].routes[&completion.connection],
            _ => self.peers[at].routes[&pending.connection],
        };
        match (&completion.result, pending.task) {
            (Ok(Event::Done), Task::Send { receipt }) => {
                let must_arrive = receipt || self.is_calm || self.mood == Mood::Demanding;
                self.ledger.succeeded(id, route, must_arrive);
            }
            (Ok(Event::Done), Task::Reply) => {}
            // Its place has checked it.
            (&Ok(Event::Reply(1..)), Task::Call)
                if completion.body.is_none() && pending.sink.is_none() =>
            {
                assert!(self.ledger.was_offered(id), "the reply to {id} went nowhere");
            }
            (&Ok(Event::Reply(len)), Task::Call | Task::FanOut { .. }) => {
                let (kind, bytes) = self.ledger.deliver(&completion.header, route);
                assert_eq!((kind, len), (Kind::Reply { call: id }, bytes.len), "a wrong reply");
                match &pending.sink {
                    Some(sink) => self.check_sink(sink, &completion.destination, bytes),
                    None => self.check_body(at, completion.body.take(), bytes),
                }
            }
            (Ok(_), _) => panic!("{pending:?} ended with {completion:?}"),
            (Err(error), _) if error.outcome() == Outcome::NotSent => {
                self.ledger.not_sent(id, route)
            }
            (Err(_), _) => {}
        }
    }
}
