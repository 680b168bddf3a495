//! Calls to the nodes, with their outcomes noted in the roster.

use super::calls::Calls;
use super::peer::Peer;
use super::roster::Roster;
use super::{Data, Options};
use crate::block::{self, Sum};
use crate::protocol::{Control, Fault, Header, Report, Step, Verb};
use crate::record::{Layout, OBJECT, Record};
use futures::StreamExt;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::{Duration, Instant};
use verbring::{Buf, Buffers, Completion, Connection, ErrorKind, Event, Op, Ring};
use zerocopy::IntoBytes;

/// For a step of opening the disk at a node, which may have to sync files and recover, unless the timeout
/// is longer.
const CONTROL_TIME: Duration = Duration::from_secs(30);

pub(super) struct Nodes {
    pub calls: Calls,
    pub roster: RefCell<Roster>,
    pub timeout: Duration,
    disk: String,
    last_write: Cell<u64>,
}

impl Nodes {
    pub(super) fn new(ring: Ring, options: &Options) -> Self {
        let peer = |address: &String| Peer { address: address.clone(), ..Peer::default() };
        let roster = Roster {
            peers: options.nodes.iter().map(peer).collect(),
            record: Record::new(Layout { size: 0, copies: 0, nodes: Vec::new(), seed: 0 }, 0),
            trusts_survivors: options.trust_survivors,
            surveys: 0,
            joins: 0,
            round: 0,
            is_deposed: false,
        };
        Self {
            calls: Calls::new(ring),
            roster: roster.into(),
            timeout: options.timeout,
            disk: options.name.clone(),
            last_write: Cell::new(0),
        }
    }

    pub(super) fn copies(&self) -> usize {
        self.roster.borrow().record.layout.copies
    }

    pub(super) fn replicas(&self, object: u64) -> Vec<usize> {
        self.roster.borrow().replicas(object)
    }

    /// How long one replica gets when others could answer in its place.
    pub(super) fn patience(&self) -> Duration {
        self.timeout / self.copies().min(3) as u32
    }

    pub(super) fn header(&self, verb: Verb, range: Range<u64>) -> Header {
        Header { epoch: self.roster.borrow().record.epoch.into(), ..Header::new(verb, range) }
    }

    /// The header of a write, in a version above all before it. The caller has locked the range.
    pub(super) fn next_write(&self, verb: Verb, range: Range<u64>, sums: &[Sum]) -> Header {
        self.last_write.set(self.last_write.get() + 1);
        let (sequence, digest) = (self.last_write.get().into(), block::digest(sums).into());
        Header { sequence, digest, ..self.header(verb, range) }
    }

    /// Waits for a buffer of the gateway's own. It draws on the room for replies, so that reads and
    /// repairs go on while writes that wait for a node fill the rest.
    pub(super) async fn copy(&self, bytes: &[u8]) -> Result<Buf, Fault> {
        let allocated = self.calls.run(Op::alloc_reply(bytes.len()).timeout(self.timeout)).await;
        let mut buf = allocated.ok().and_then(|it| it.body).ok_or(Fault::Unavailable)?;
        buf.copy_from_slice(bytes);
        Ok(buf)
    }

    pub(super) async fn call(
        &self,
        peer: usize,
        header: Header,
        body: Option<Buf>,
        timeout: Duration,
    ) -> Result<Option<Buf>, Fault> {
        let (connection, session) = self.route(peer, header.verb)?;
        let call = Op::call(connection).header(header.as_bytes()).body(body).timeout(timeout);
        let reply = self.calls.run(call).await.map_err(|_| Fault::Invalid)?;
        self.observe(peer, session, &header, &reply).map(|()| reply.body)
    }

    /// Reads a range. With `to_heap` a long reply is placed straight there, and never touches the pool.
    pub(super) async fn read(
        &self,
        peer: usize,
        range: &Range<u64>,
        to_heap: bool,
        timeout: Duration,
    ) -> Result<Option<Data>, Fault> {
        let (header, len) =
            (self.header(Verb::Read, range.clone()), (range.end - range.start) as usize);
        let (connection, session) = self.route(peer, header.verb)?;
        let call = Op::call(connection).header(header.as_bytes()).timeout(timeout);
        let started = self.calls.start(if to_heap { call.placing() } else { call }).await;
        let (mut completions, mut placed) = (started.map_err(|_| Fault::Invalid)?, None);
        loop {
            let reply = completions.next().await.expect("every operation completes");
            let Ok(Event::Offer(offer)) = reply.result else {
                self.observe(peer, session, &header, &reply)?;
                return Ok(placed
                    .map(Data::Heap)
                    .or(reply.body.map(Data::Pool))
                    .filter(|data| data.len() == len));
            };
            let place = self.calls.run(Op::place(offer, vec![0_u8; offer.size()])).await;
            placed = place.ok().and_then(|place| place.destination.into_vec());
        }
    }

    /// Sends one buffer to all these peers, and waits for every one of them, since a replica that
    /// is still at work when another has failed could change under a later read.
    pub(super) async fn fan_out(
        &self,
        peers: &[usize],
        header: Header,
        body: Buffers,
        timeout: Duration,
    ) -> Vec<Result<(), Fault>> {
        let routes = peers.iter().map(|&peer| self.route(peer, header.verb));
        let (connections, sessions): (Vec<_>, Vec<_>) = match routes.collect() {
            Ok(routes) => routes,
            Err(fault) => return vec![Err(fault); peers.len()],
        };
        let mut results = vec![Err(Fault::Unavailable); peers.len()];
        let op = Op::fan_out(&connections, peers.len()).every_replica().timeout(timeout);
        let started = self.calls.start(op.header(header.as_bytes()).body(body)).await;
        let Ok(mut completions) = started else { return results };
        while let Some(reply) = completions.next().await {
            if let Some(nth) = connections.iter().position(|&it| it == reply.connection) {
                results[nth] = self.observe(peers[nth], sessions[nth], &header, &reply);
            }
        }
        results
    }

    pub(super) async fn control(&self, peer: usize, step: Step) -> Result<Report, Fault> {
        let json = serde_json::to_vec(&Control { disk: self.disk.clone(), step });
        let body = self.copy(&json.expect("plain data")).await?;
        let header = Header::new(Verb::Control, 0..0);
        let reply = self.call(peer, header, Some(body), CONTROL_TIME.max(self.timeout)).await?;
        let report = serde_json::from_slice::<Report>(reply.as_deref().unwrap_or_default()).ok();
        report.filter(|it| it.held.iter().all(|held| held.is_sound())).ok_or(Fault::Invalid)
    }

    /// Tries again each time that a node comes up, for as long as a missing node is the trouble.
    pub(super) async fn persist<T>(
        &self,
        deadline: Instant,
        attempt: impl AsyncFn() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        loop {
            let joins = self.roster.borrow().joins;
            let fault = match attempt().await {
                Err(fault @ (Fault::Unavailable | Fault::Lost)) => fault,
                result => return result,
            };
            let has_news = || self.roster.borrow().joins != joins || self.is_deposed();
            self.calls.until(Some(deadline), has_news).await;
            if self.is_deposed() || deadline <= Instant::now() {
                return Err(fault);
            }
        }
    }

    pub(super) fn is_deposed(&self) -> bool {
        self.roster.borrow().is_deposed
    }

    fn route(&self, peer: usize, verb: Verb) -> Result<(Connection, u64), Fault> {
        let roster = self.roster.borrow();
        let peer = &roster.peers[peer];
        match peer.connection {
            _ if roster.is_deposed => Err(Fault::Superseded),
            Some(it) if peer.is_up() || verb == Verb::Control => Ok((it, peer.session)),
            _ => Err(Fault::Unavailable),
        }
    }

    fn observe(
        &self,
        peer: usize,
        session: u64,
        header: &Header,
        reply: &Completion,
    ) -> Result<(), Fault> {
        let mut roster = self.roster.borrow_mut();
        let node = &mut roster.peers[peer];
        let result = match &reply.result {
            Ok(_) => Ok(()),
            // A call that met a node which had only just restarted was not refused on its merits.
            Err(error) if error.kind() == ErrorKind::Rejected && node.session == session => {
                Err(Fault::from_header(&reply.header))
            }
            Err(_) => Err(Fault::Unavailable),
        };
        if result.is_ok() && header.verb.writes() && !header.durable {
            node.note_write(header.offset.get() / OBJECT);
        }
        if node.session == session {
            node.observe(result.err());
            // The last, and not the newest: an overtaken write replaces that in the node's intent log.
            let is_logged = result.is_ok() && header.verb.writes() && header.verb != Verb::Stamp;
            if let Some(place) = node.place.filter(|_| is_logged) {
                roster.record.members[place].written = header.version();
            }
        }
        if let Err(fault @ (Fault::Lost | Fault::Superseded)) = result {
            roster.is_deposed |= fault == Fault::Superseded;
            self.calls.notify();
        }
        result
    }
}
