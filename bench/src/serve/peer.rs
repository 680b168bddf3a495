//! What the server knows of each connection.

use super::{Task, regions};
use crate::case::Operation;
use crate::hello::{Hello, Tally};
use crate::pattern;
use std::collections::HashMap;
use verbring::{Client, Connection, Region, Request};
use zerocopy::IntoBytes;

pub(super) struct Peer {
    pub hello: Hello,
    pub op: Operation,
    tally: Tally,
    region: Option<Region>,
}

impl Peer {
    /// Where a reply is as long as its request, shorter requests get shorter replies.
    #[inline(always)]
    pub(super) fn blank_reply_len(&self, request_len: usize) -> usize {
        let len = self.hello.reply_size.get() as usize;
        if self.hello.reply_size == self.hello.size { len.min(request_len) } else { len }
    }

    #[inline(always)]
    pub(super) fn count_message(&mut self, payload: &[u8]) {
        if self.hello.verify != 0 {
            let later_by = self.tally.received.get().wrapping_mul(self.hello.step.get().into());
            let seed = pattern::scramble(self.hello.first.get().wrapping_add(later_by));
            let is_right = pattern::matches(payload, self.hello.size.get() as usize, seed);
            self.tally.wrong += u64::from(!is_right);
        }
        self.tally.received += 1;
    }

    /// For a verified call, or a question.
    #[inline(never)]
    pub(super) fn answer(&mut self, client: &Client, request: Request, payload: &[u8]) -> Task {
        match self.op {
            Operation::Call => {
                let size = self.hello.size.get() as usize;
                let is_right = pattern::matches(payload, size, pattern::seed_of(payload));
                let len = if is_right { self.hello.reply_size.get() as usize } else { 0 };
                Task::Patterned(request, len, pattern::reply_seed(payload))
            }
            Operation::Send | Operation::Nop => Task::Answer(request, self.tally.as_bytes().into()),
            _ => match regions::expose(client, request.connection(), &self.hello, self.op) {
                Ok(region) => {
                    let handle = self.region.insert(region).handle();
                    Task::Answer(request, handle.to_bits().to_le_bytes().into())
                }
                Err(error) => Task::Answer(request, regions::refusal(&error).into()),
            },
        }
    }
}

/// The peer that spoke last is kept out of the map, so that a lone one costs no look-up.
#[derive(Default)]
pub(super) struct Peers {
    latest: Option<(Connection, Box<Peer>)>,
    others: HashMap<Connection, Box<Peer>>,
}

impl Peers {
    pub(super) fn add(&mut self, connection: Connection, hello: Hello, op: Operation) {
        let peer = Peer { hello, op, tally: Tally::default(), region: None };
        self.others.insert(connection, Box::new(peer));
    }

    pub(super) fn remove(&mut self, connection: Connection) {
        self.latest.take_if(|latest| latest.0 == connection);
        self.others.remove(&connection);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.latest.is_none() && self.others.is_empty()
    }

    #[inline(always)]
    pub(super) fn get(&mut self, connection: Connection) -> Option<&mut Peer> {
        if self.latest.as_ref().is_none_or(|latest| latest.0 != connection) {
            self.turn_to(connection);
        }
        self.latest.as_mut().map(|latest| &mut *latest.1)
    }

    #[inline(never)]
    fn turn_to(&mut self, connection: Connection) {
        self.others.extend(self.latest.take());
        self.latest = self.others.remove_entry(&connection);
    }
}
