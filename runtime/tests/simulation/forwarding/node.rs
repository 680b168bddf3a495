//! A node that does the plain thing with each job, on one ring.

use super::Tally;
use super::route::{Body, Route};
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use verbring::{Buf, Client, Completion, Connection, Event, Op, Request, Ring, SharedBuf};

/// The `user_data` of what goes on for ever, and of accepts. The connects' follow.
const STANDING: u64 = 1 << 60;

/// A job that has to be sent on, or whose call is under way.
struct Job {
    route: Route,
    /// The call that it came with, and the level of that call or message.
    request: Option<Request>,
    level: Option<u8>,
    received: Option<Buf>,
}

pub struct Node {
    ring: Ring,
    place: usize,
    /// To each node, while it is up.
    links: Vec<Option<Connection>>,
    /// What all bodies of its own are cut from.
    source: SharedBuf,
    /// Those that wait for a slot, by the messages that they have behind them.
    unsent: BTreeMap<u8, VecDeque<Job>>,
    /// `None` for a reply.
    open: BTreeMap<u64, Option<Job>>,
    last_id: u64,
    /// The last one-way message of each stream that came here at each hop.
    last_seen: BTreeMap<(u8, u8, u8), u16>,
}

impl Node {
    pub fn new(client: Client, place: usize, hosts: &[IpAddr]) -> Self {
        let (mut ring, address) = (client.ring().unwrap(), |host| format!("rdma://{host}:7000"));
        ring.submit(Op::listen(&address(hosts[place])).user_data(STANDING)).unwrap();
        ring.submit(Op::receive().user_data(STANDING)).unwrap();
        for (other, &host) in hosts.iter().enumerate().filter(|&(other, _)| other != place) {
            let address = address(host);
            ring.submit(Op::connect(&address).reconnect().user_data(STANDING + 1 + other as u64))
                .unwrap();
        }
        let mut source = client.pool().alloc(client.config().max_message).unwrap();
        Route::bytes(source.len()).fill(&mut source);
        let (links, source) = (vec![None; hosts.len()], source.share());
        let (unsent, open, last_seen) = Default::default();
        Self { ring, place, links, source, unsent, open, last_id: 0, last_seen }
    }

    pub fn is_connected(&self) -> bool {
        self.links.iter().flatten().count() == self.links.len() - 1
    }

    pub fn is_at_rest(&self) -> bool {
        let stats = || self.ring.client().stats().unwrap().reactors.remove(0).clients.remove(0);
        self.open.is_empty()
            && self.unsent.values().all(VecDeque::is_empty)
            && Some(stats()).is_some_and(|it| {
                it.receive_in_use == 0 && it.connections.iter().all(|it| it.parked == 0)
            })
    }

    pub fn forget_streams(&mut self) {
        self.last_seen.clear();
    }

    pub fn describe(&self) -> String {
        let stats = self.ring.client().stats().unwrap().reactors.remove(0).clients.remove(0);
        let stalls = stats.stalled.iter().map(|stall| format!("\n  {stall}"));
        format!(
            "\nnode {} has {} under way{}",
            self.place,
            self.open.len(),
            stalls.collect::<String>()
        )
    }

    pub fn start(&mut self, route: Route) {
        self.queue(Job { route, request: None, level: None, received: None });
    }

    fn queue(&mut self, job: Job) {
        self.unsent.entry(job.route.hop).or_default().push_back(job);
    }

    /// Returns whether anything completed.
    pub fn turn(&mut self, tally: &mut Tally) -> bool {
        let mut has_moved = false;
        while let Some(completion) = self.ring.complete() {
            self.on_completion(completion, tally);
            has_moved = true;
        }
        for hop in self.unsent.keys().copied().collect::<Vec<_>>() {
            while let Some(job) = self.unsent.get_mut(&hop).unwrap().pop_front() {
                if let Some(job) = self.send_on(job) {
                    self.unsent.get_mut(&hop).unwrap().push_front(job);
                    break;
                }
            }
        }
        has_moved
    }

    /// Returns the job if the ring is full.
    fn send_on(&mut self, mut job: Job) -> Option<Job> {
        let Job { route, level, .. } = job;
        let next =
            (self.place + usize::from(route.strides[usize::from(route.hop)])) % self.links.len();
        let to = self.links[next].unwrap_or(Connection::NONE);
        let header = Route { hop: route.hop + 1, ..route }.to_header();
        let op = if route.is_one_way { Op::send(to) } else { Op::call(to) }.header(&header);
        let op = match (route.request, level) {
            (Body::Passed, Some(_)) => op.body(job.received.take()),
            (_, None) => op.body(self.own(route.len)),
            (Body::Own, Some(level)) => op.body(self.own(route.len)).within_level(level),
        };
        if !self.ring.has_room(&op) {
            let refused = self.ring.submit(op).unwrap_err();
            job.received = job.received.or(refused.sent.into_buf());
            return Some(job);
        }
        self.submit(op, Some(job));
        None
    }

    fn own(&self, len: usize) -> SharedBuf {
        self.source.slice(0..len).unwrap()
    }

    fn submit(&mut self, op: Op<'_>, job: Option<Job>) {
        self.last_id += 1;
        self.ring.submit(op.user_data(self.last_id)).unwrap();
        self.open.insert(self.last_id, job);
    }

    fn on_completion(&mut self, done: Completion, tally: &mut Tally) {
        let dialled = done.user_data.checked_sub(STANDING + 1).map(|other| other as usize);
        match (&done.result, dialled) {
            (Ok(Event::Connected), Some(other)) => self.links[other] = Some(done.connection),
            (Ok(Event::Disconnected(_)), Some(other)) => self.links[other] = None,
            (Ok(Event::Incoming), _) => {
                self.ring.submit(Op::accept(done.connection).user_data(STANDING)).unwrap();
            }
            (Ok(Event::Request(_) | Event::Message), _) => self.on_arrival(done, tally),
            _ if done.user_data == STANDING => {}
            (result, _) => {
                assert!(result.is_ok() || tally.tolerates_faults, "{done:?}");
                let job = self.open.remove(&done.user_data).expect("it was under way");
                job.into_iter()
                    .zip([done])
                    .for_each(|(job, done)| self.on_outcome(job, done, tally));
            }
        }
    }

    fn on_arrival(&mut self, arrived: Completion, tally: &mut Tally) {
        let (route, level) = (Route::from_header(&arrived.header), arrived.level());
        assert_eq!(level, route.hop - 1);
        Route::bytes(route.len).check(arrived.body.as_deref().unwrap_or_default());
        let request =
            if let Ok(Event::Request(request)) = arrived.result { Some(request) } else { None };
        if route.is_one_way && !tally.tolerates_faults {
            let before =
                self.last_seen.insert((route.origin, route.stream, route.hop), route.number);
            assert_eq!(
                before.map_or(0, |before| before + 1),
                route.number,
                "out of order: {route:?}"
            );
        }
        match (route.is_at_end(), request) {
            (false, _) => {
                self.queue(Job { route, request, level: Some(level), received: arrived.body })
            }
            (true, None) => tally.succeeded += 1,
            (true, Some(request)) if route.reply_len == route.len => {
                self.submit(Op::reply(request).body(arrived.body), None);
            }
            (true, Some(request)) => {
                self.submit(Op::reply(request).body(self.own(route.reply_len)), None)
            }
        }
    }

    fn on_outcome(&mut self, job: Job, done: Completion, tally: &mut Tally) {
        let Job { route, request, .. } = job;
        if done.result.is_ok() && !route.is_one_way {
            Route::bytes(route.reply_len).check(done.body.as_deref().unwrap_or_default());
        }
        let answer = match (request, done.result, route.reply) {
            (None, result, _) => {
                return tally.succeeded += usize::from(result.is_ok() && !route.is_one_way);
            }
            (Some(request), Err(_), _) => Op::fail(request),
            (Some(request), Ok(_), Body::Passed) => Op::reply(request).body(done.body),
            (Some(request), Ok(_), Body::Own) => Op::reply(request).body(self.own(route.reply_len)),
        };
        self.submit(answer, None);
    }
}
