//! What the server knows of each connection.

use super::regions;
use super::reply::{Content, Reply};
use crate::case::{BodyKind, Operation};
use crate::hello::{Hello, Tally, payload};
use crate::store::Store;
use crate::{pattern, touch};
use std::time::Duration;
use verbring::{Client, Completion, Connection, Region, Request};
use zerocopy::IntoBytes;

/// How a connection's calls are answered, where they are what is measured.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Plan {
    size: usize,
    reply_size: usize,
    echoes: bool,
    verify: bool,
    untouched: bool,
    body: BodyKind,
    /// The most replies that go out together.
    pub batch: usize,
    pub delay: Option<Duration>,
}

impl Plan {
    fn of(hello: &Hello) -> Self {
        Self {
            size: hello.size.get() as usize,
            reply_size: hello.reply_size.get() as usize,
            echoes: hello.header.get() != 0,
            body: hello.body(),
            verify: hello.verify != 0,
            untouched: hello.untouched != 0,
            batch: crate::case::batch(hello.depth.get() as usize),
            delay: (hello.delay_ns != 0).then(|| Duration::from_nanos(hello.delay_ns.get().into())),
        }
    }

    /// Reads the request.
    #[inline(always)]
    pub(super) fn reply(&self, request: Request, arrival: &Completion, store: &mut Store) -> Reply {
        let payload = payload(arrival, self.echoes);
        match self.body {
            BodyKind::Copied => store.read(self.body, payload, |own| self.reply_to(request, own)),
            _ => self.reply_to(request, payload),
        }
    }

    #[inline(always)]
    fn reply_to(&self, request: Request, payload: &[u8]) -> Reply {
        // Where a reply is as long as its request, shorter requests get shorter replies.
        let is_even = self.reply_size == self.size;
        let len = if is_even { self.size.min(payload.len()) } else { self.reply_size };
        let (len, content) = if self.untouched {
            (len, Content::Blank)
        } else if self.verify {
            let is_right = pattern::matches(payload, self.size, pattern::seed_of(payload));
            (if is_right { len } else { 0 }, Content::Patterned(pattern::reply_seed(payload)))
        } else {
            (len, Content::Fresh(touch::read(payload).wrapping_add(request.to_bits()[2])))
        };
        Reply { request, echoes: self.echoes, len, content, body: self.body }
    }
}

pub(super) struct Peer {
    hello: Hello,
    op: Operation,
    body: BodyKind,
    plan: Option<Plan>,
    tally: Tally,
    region: Option<Region>,
}

impl Peer {
    pub(super) fn body(&self) -> BodyKind {
        self.body
    }

    #[inline(always)]
    pub(super) fn count_message(&mut self, arrival: &Completion, store: &mut Store) {
        let payload = payload(arrival, false);
        match self.body {
            BodyKind::Copied => store.read(self.body, payload, |own| self.count(own)),
            _ => self.count(payload),
        }
    }

    #[inline(always)]
    fn count(&mut self, payload: &[u8]) {
        if self.hello.verify != 0 {
            let later_by = self.tally.received.get().wrapping_mul(self.hello.step.get().into());
            let seed = pattern::scramble(self.hello.first.get().wrapping_add(later_by));
            let is_right = pattern::matches(payload, self.hello.size.get() as usize, seed);
            self.tally.wrong += u64::from(!is_right);
        } else if self.hello.untouched == 0 {
            touch::read(payload);
        }
        self.tally.received += 1;
    }

    /// The answer to the case's question.
    pub(super) fn answer(&mut self, client: &Client, connection: Connection) -> Vec<u8> {
        if matches!(self.op, Operation::Send | Operation::Nop) {
            return self.tally.as_bytes().into();
        }
        match regions::expose(client, connection, &self.hello, self.op) {
            Ok(region) => self.region.insert(region).handle().to_bits().to_le_bytes().into(),
            Err(error) => regions::refusal(&error).into(),
        }
    }
}

/// Neither a lone peer nor the many callers of one case cost a search.
#[derive(Default)]
pub(super) struct Peers {
    /// In the order of their connections.
    all: Vec<(Connection, Box<Peer>)>,
    /// Where the last search ended.
    latest: usize,
    /// The plan, if all have the same.
    common: Option<Plan>,
}

impl Peers {
    pub(super) fn add(&mut self, connection: Connection, hello: Hello, op: Operation) {
        let plan = (op == Operation::Call).then(|| Plan::of(&hello));
        self.common = plan.filter(|_| self.is_empty() || self.common == plan);
        let peer =
            Peer { hello, op, body: hello.body(), plan, tally: Tally::default(), region: None };
        let place = self.all.partition_point(|other| other.0 < connection);
        self.all.insert(place, (connection, Box::new(peer)));
    }

    pub(super) fn remove(&mut self, connection: Connection) {
        let Some(place) = self.search(connection) else { return };
        self.all.remove(place);
        if self.common.is_none() {
            let mut plans = self.all.iter().map(|(_, peer)| peer.plan);
            self.common = plans.next().filter(|&first| plans.all(|plan| plan == first)).flatten();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[inline(always)]
    pub(super) fn plan(&mut self, connection: Connection) -> Option<&Plan> {
        match self.common {
            Some(_) => self.common.as_ref(),
            None => self.get(connection)?.plan.as_ref(),
        }
    }

    #[inline(always)]
    pub(super) fn get(&mut self, connection: Connection) -> Option<&mut Peer> {
        if self.all.get(self.latest).is_none_or(|latest| latest.0 != connection) {
            self.latest = self.search(connection)?;
        }
        Some(&mut self.all[self.latest].1)
    }

    #[inline(never)]
    fn search(&self, connection: Connection) -> Option<usize> {
        self.all.binary_search_by_key(&connection, |peer| peer.0).ok()
    }
}
