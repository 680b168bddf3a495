//! Turning a disk's tasks into verbring calls, and their completions into results.

use super::peer::Standing;
use super::{CONNECT, Disk, REJOIN, open};
use crate::protocol::{Fault, Header, Step, Verb};
use crate::record::OBJECT;
use std::time::Instant;
use verbring::{Buf, Buffers, Completion, ErrorKind, Event, Op, Outcome};
use zerocopy::IntoBytes;

impl<T> Disk<T> {
    /// Sends a task, fails it, or leaves it among the unsent.
    pub(super) fn send(&mut self, sequence: u64) {
        let base = self.header(self.tasks[&sequence].piece.verb);
        let Self { tasks, peers, .. } = self;
        let task = tasks.get_mut(&sequence).expect("the task is under way");
        let piece = &task.piece;
        let is_up = |node: &usize| peers[*node].standing == Standing::Up;
        if piece.verb == Verb::Read {
            let last_read = self.doubtful.get(&(piece.offset / OBJECT)).copied().flatten();
            task.nodes.retain(is_up);
            task.nodes
                .sort_by_key(|&node| (peers[node].trouble.is_some(), Some(node) != last_read));
        } else if task.nodes.is_empty() {
            return self.finish(sequence, Ok(None));
        }
        let left = task.deadline.saturating_duration_since(Instant::now());
        // A write that cannot reach every replica goes to none, so that they stay alike.
        if left.is_zero() || task.nodes.is_empty() || !task.nodes.iter().all(is_up) {
            let fault = task.fault.unwrap_or(Fault::Unavailable);
            return self.finish(sequence, Err(fault));
        }
        if piece.verb.writes() && !self.order.may_send(sequence) {
            return self.unsent.push(sequence);
        }

        let (offset, len) = (piece.offset.into(), (piece.len as u32).into());
        let header =
            Header { durable: piece.durable, offset, len, sequence: sequence.into(), ..base };
        let connections: Vec<_> = task.nodes.iter().map(|&node| peers[node].connection).collect();
        let call = match piece.verb {
            // Each replica that is left gets an equal share of the time that is left.
            Verb::Read => Op::call(connections[0]).timeout(left / connections.len() as u32),
            _ => Op::fan_out(&connections, connections.len()).timeout(left),
        };
        let body = piece.data.clone().map_or(Buffers::None, Buffers::from);
        match self.ring.push(call.header(header.as_bytes()).body(body).user_data(sequence)) {
            Ok(()) => {}
            Err(refused) if refused.error.kind() == ErrorKind::RingFull => {
                self.unsent.push(sequence)
            }
            Err(_) => self.finish(sequence, Err(Fault::Invalid)),
        }
    }

    pub(super) fn ask_returned_nodes(&mut self) {
        let header = self.header(Verb::Control);
        for peer in self.peers.iter_mut().filter(|peer| peer.standing == Standing::Returned) {
            let step = Step::Rejoin(self.record.clone());
            let call = Op::call(peer.connection).header(header.as_bytes()).user_data(REJOIN);
            // With no buffer or slot to spare, it is asked after the next completion.
            if let Ok(body) = open::encode(self.ring.pool(), &self.options.name, step)
                && self.ring.push(call.body(body)).is_ok()
            {
                peer.standing = Standing::Rejoining;
            }
        }
    }

    pub(super) fn handle(&mut self, completion: Completion) {
        let node = self.peers.iter().position(|peer| peer.connection == completion.connection);
        match (completion.user_data, node) {
            (CONNECT | REJOIN, Some(node)) => self.handle_standing(node, &completion),
            (CONNECT | REJOIN, None) => {}
            (sequence, Some(node)) => self.handle_reply(sequence, node, completion),
            (sequence, None) => self.handle_verdict(sequence, &completion),
        }
    }

    fn handle_standing(&mut self, node: usize, completion: &Completion) {
        let peer = &mut self.peers[node];
        match (completion.user_data, &completion.result) {
            (CONNECT, Ok(Event::Disconnected(why)) | Err(why)) => {
                tracing::warn!("node {:?} is down: {why}", peer.address);
                peer.standing = Standing::Down;
            }
            (CONNECT, Ok(_)) => peer.standing = Standing::Returned,
            _ if peer.standing != Standing::Rejoining => {}
            (_, Ok(_)) => peer.rejoined(open::decode(completion)),
            (_, Err(_)) => peer.standing = Standing::Returned,
        }
    }

    /// One node's answer to a read, or to its part of a fan-out.
    fn handle_reply(&mut self, sequence: u64, node: usize, completion: Completion) {
        let task = self.tasks.get_mut(&sequence).expect("the task is under way");
        let (piece, peer) = (&task.piece, &mut self.peers[node]);
        let expected = if piece.verb == Verb::Read { piece.len as usize } else { 0 };
        let result = match completion.result {
            Ok(Event::Reply(len)) => Fault::check(&completion.header).and(if len == expected {
                Ok(())
            } else {
                Err(Fault::Invalid)
            }),
            _ => Err(Fault::Unavailable),
        };
        peer.observe(result);
        task.fault = task.fault.or(result.err());
        match (piece.verb, result) {
            (Verb::Read, Ok(())) => {
                self.doubtful.entry(piece.offset / OBJECT).and_modify(|last| *last = Some(node));
                self.finish(sequence, Ok(completion.body));
            }
            (Verb::Read, Err(_)) => {
                task.nodes.remove(0);
                self.unsent.push(sequence);
            }
            (Verb::Flush, Ok(())) => peer.flushed = peer.flushed.max(task.covers[node]),
            (_, Ok(())) => peer.written += u64::from(!piece.durable),
            (_, Err(_)) => {}
        }
    }

    /// The end of a fan-out. To verbring a refusal is a reply like any other, so a quorum is not
    /// yet a success.
    fn handle_verdict(&mut self, sequence: u64, completion: &Completion) {
        let task = &self.tasks[&sequence];
        let error = completion.result.as_ref().err();
        let Some(fault) = task.fault.or(error.map(|_| Fault::Unavailable)) else {
            return self.finish(sequence, Ok(None));
        };
        let was_sent = error.is_none_or(|error| error.outcome() == Outcome::Unknown);
        if task.piece.verb.writes() && was_sent {
            self.doubtful.entry(task.piece.offset / OBJECT).or_default();
            self.order.abandon(sequence);
        }
        self.finish(sequence, Err(fault));
    }

    fn finish(&mut self, sequence: u64, mut result: Result<Option<Buf>, Fault>) {
        let task = self.tasks.remove(&sequence).expect("the task is under way");
        self.order.settle(sequence);
        if task.piece.verb == Verb::Flush && self.peers.iter().any(|peer| peer.forgot_writes) {
            result = Err(Fault::Storage);
        }
        self.done.push_back((task.tag, result));
    }
}
