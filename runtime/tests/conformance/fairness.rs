//! Traffic that never lets up takes no more than its turn.

use crate::support::{
    Bytes, Expect, KIB, MAX_MESSAGE, MIB, MOMENT, Net, PAGE, SMALL, Side, Ticket,
};
use verbring::{Config, Event, Op, Region, Rights};

cases! {
    messages_that_fill_the_link_hold_up_nothing_else,
    calls_that_fill_the_link_hold_up_nothing_else,
    reads_and_writes_that_fill_the_link_hold_up_nothing_else,
    later_calls_do_not_keep_the_room_from_a_long_one,
    busy_peer_does_not_keep_a_slow_application_to_itself,
}

/// Messages that are kept under way: more than most links hold.
const DEPTH: usize = 1024;
const BLOCK: usize = 64 * KIB;
const REGION: usize = 512 * KIB;

fn deep(config: &mut Config) {
    (config.ring_depth, config.credits, config.small_buffers) = (2 * DEPTH, DEPTH, 4 * DEPTH);
    (config.send_bytes, config.receive_bytes) = (12 * MIB, 16 * MIB);
}

/// Operations of the first side, which go on while both answer calls with their bodies.
struct Flood<'a, 'net> {
    sides: [&'a Side<'net>; 2],
    make: &'a dyn Fn() -> Op<'static>,
    depth: usize,
    under_way: Vec<Ticket>,
    replies: Vec<(&'a Side<'net>, Ticket)>,
    completed: usize,
    /// The one-way messages that have come from the first side.
    delivered: usize,
}

impl<'a, 'net> Flood<'a, 'net> {
    fn new(sides: [&'a Side<'net>; 2], depth: usize, make: &'a dyn Fn() -> Op<'static>) -> Self {
        let (under_way, replies) = Default::default();
        let mut flood = Self { sides, make, depth, under_way, replies, completed: 0, delivered: 0 };
        flood.until(|flood| flood.completed >= 2 * depth);
        flood
    }

    fn until(&mut self, mut holds: impl FnMut(&Self) -> bool) {
        let [from, to] = self.sides;
        from.net.until_completed(|| {
            for ended in self.under_way.extract_if(.., |ticket| from.has(*ticket)) {
                from.finish(ended).result.unwrap();
                self.completed += 1;
            }
            while self.under_way.len() < self.depth {
                self.under_way.push(from.push((self.make)()));
            }
            self.replies.retain(|(side, reply)| side.try_next(*reply).is_none());
            for side in self.sides {
                while let Some(mut arrival) = side.try_next(side.inbox) {
                    match arrival.result {
                        Ok(Event::Request(request)) => {
                            let reply = side.submit(Op::reply(request).body(arrival.body.take()));
                            self.replies.push((side, reply));
                        }
                        _ => self.delivered += usize::from(std::ptr::eq(side, to)),
                    }
                }
            }
            holds(self)
        });
    }

    #[track_caller]
    fn lets_through(&mut self, what: &str, side: &Side<'_>, op: Op<'_>) {
        let (ticket, most) = (side.submit(op), self.completed + 30 * self.depth.max(64));
        self.until(|flood| side.has(ticket) || flood.completed > most);
        assert!(side.has(ticket), "{what} is starved");
        side.finish(ticket).result.expect(what);
    }

    /// Everything that either side can ask of the other, but for one-way messages of the first.
    #[track_caller]
    fn lets_all_through(&mut self, regions: [Region; 2]) {
        let [a, b] = self.sides;
        for ((side, owner), region) in [(a, b), (b, a)].into_iter().zip(regions) {
            let (to, handle) = (side.connection, region.handle());
            for len in [0, PAGE, 16 * KIB, 16 * KIB, MAX_MESSAGE] {
                self.lets_through("a call", side, side.call().body(side.alloc(len)));
            }
            self.lets_through("a read", side, Op::read(to, handle, 0, side.alloc(REGION)));
            self.lets_through("a write", side, Op::write(to, handle, 0, side.alloc(REGION)));
            self.lets_through("an atomic", side, Op::fetch_add(to, handle, 0, 1));
            self.lets_through("a revoke", owner, Op::revoke(region));
        }
        for len in [PAGE, 16 * KIB] {
            self.lets_through("a send", b, b.send().body(b.alloc(len)).receipt());
        }
    }

    fn end(mut self, was_one_way: bool) {
        self.depth = 0;
        self.until(|it| it.under_way.is_empty() && (!was_one_way || it.delivered == it.completed));
    }
}

/// For the first side to use, and for the second.
fn regions(a: &Side<'_>, b: &Side<'_>) -> [Region; 2] {
    [(b, a), (a, b)].map(|(owner, peer)| owner.expose(peer, Bytes::new(REGION, 0), Rights::ALL))
}

fn messages_that_fill_the_link_hold_up_nothing_else(net: &Net) {
    let (a, b) = net.pair_with(deep);
    for (len, depth) in [(512, DEPTH), (SMALL, DEPTH), (256 * KIB, 8)] {
        let (regions, body) = (regions(&a, &b), a.alloc(len).share());
        let send = || a.send().body(body.clone());
        let mut flood = Flood::new([&a, &b], depth, &send);
        flood.lets_all_through(regions);
        flood.end(true);
    }
}

fn calls_that_fill_the_link_hold_up_nothing_else(net: &Net) {
    let (a, b) = net.pair_with(deep);
    let (regions, body) = (regions(&a, &b), a.alloc(BLOCK).share());
    let call = || a.call().body(body.clone()).destination(a.alloc(BLOCK));
    let mut flood = Flood::new([&a, &b], 96, &call);
    flood.lets_all_through(regions);
    flood.end(false);
}

fn reads_and_writes_that_fill_the_link_hold_up_nothing_else(net: &Net) {
    // Direct reads would go on without an owner that has a thread of its own, and is descheduled.
    let owner = if net.setup.can_freeze() { net.freezable_end(deep) } else { net.end_with(deep) };
    let (a, b) = Side::join(net.end_with(deep), owner);
    let flooded = b.expose(&a, Bytes::new(REGION, 0), Rights::ALL);
    for (is_read, len, depth) in [(true, BLOCK, 96), (true, REGION, 12), (false, PAGE, 256)] {
        let (regions, handle) = (regions(&a, &b), flooded.handle());
        let make = || match is_read {
            true => Op::read(a.connection, handle, 0, a.alloc(len)),
            false => Op::write(a.connection, handle, 0, a.alloc(len)),
        };
        let mut flood = Flood::new([&a, &b], depth, &make);
        flood.lets_all_through(regions);
        flood.end(false);
    }
}

fn later_calls_do_not_keep_the_room_from_a_long_one(net: &Net) {
    let (a, b) = net.pair();
    let body = a.alloc(BLOCK).share();
    let call = || a.submit(a.call().body(body.clone()));
    call();
    let mut held = b.receive();
    let long = a.submit(a.call().body(a.alloc(MAX_MESSAGE)));
    net.until("the long call waits", || b.connection_stats(b.connection).parked == 1);
    // The server finishes each call once it has the next, or after a moment.
    for _ in 0..3 {
        call();
        net.pass(MOMENT);
        let (next, request) = (b.try_next(b.inbox), held.request());
        drop(held);
        b.run(Op::reply(request)).done();
        held = next.unwrap_or_else(|| b.receive());
        if held.body.as_ref().unwrap().len() == MAX_MESSAGE {
            b.run(Op::reply(held.request())).done();
            a.finish(long).reply(0);
            drop(held);
            b.run(Op::reply(b.receive().request())).done();
            return;
        }
    }
    panic!("the long call is starved");
}

fn busy_peer_does_not_keep_a_slow_application_to_itself(net: &Net) {
    let (a, b) = net.pair_with(deep);
    let (listener, other) = (b.listen(), net.end());
    let (dialled, accepted) = other.connect(&b, &listener);
    let parked = |connection| b.connection_stats(connection).parked;
    let send = || a.send();
    let mut flood = Flood::new([&a, &b], DEPTH, &send);
    b.pause();
    let mut back_up = || {
        net.until("the flood has backed up", || {
            flood.until(|_| true);
            parked(b.connection) > 100
        });
    };
    // The reactor may still have to hear of the last events that were reaped.
    for _ in 0..2 {
        back_up();
        net.pass(MOMENT);
    }
    let send = other.submit(Op::send(dialled));
    net.until("the other peer's message waits too", || parked(accepted) == 1);
    let mut before = 0;
    loop {
        let mut next = None;
        net.until("a message comes", || {
            next = b.with_ring(|ring| (ring.complete(), ring.flush()).0);
            next.is_some()
        });
        if next.unwrap().message().connection == accepted {
            break;
        }
        before += 1;
        assert!(before < DEPTH, "the other peer is starved");
        if before % 16 == 0 {
            back_up();
        }
    }
    b.resume();
    other.finish(send).done();
    flood.delivered += before;
    flood.end(true);
}
