//! Traffic that never lets up takes no more than its turn.

use crate::support::{
    Bytes, Expect, KIB, MAX_MESSAGE, MIB, MOMENT, Net, PAGE, SMALL, Side, Ticket,
};
use std::collections::VecDeque;
use verbring::{Config, Event, Op, Rights, SharedBuf};

cases! {
    small_messages_that_fill_the_link_hold_up_nothing_else,
    bulk_that_fills_the_link_holds_up_no_small_calls,
    busy_peer_does_not_keep_a_slow_application_to_itself,
}

/// Messages that are kept under way: more than most links hold.
const DEPTH: usize = 1024;

fn deep(config: &mut Config) {
    (config.ring_depth, config.credits, config.small_buffers) = (2 * DEPTH, DEPTH, 4 * DEPTH);
    (config.send_bytes, config.receive_bytes) = (8 * MIB, 8 * MIB);
}

/// One-way messages from the first side, which go on while both answer calls with their bodies.
struct Flood<'a, 'net> {
    sides: [&'a Side<'net>; 2],
    body: SharedBuf,
    depth: usize,
    sends: VecDeque<Ticket>,
    in_flight: usize,
    delivered: usize,
}

impl<'a, 'net> Flood<'a, 'net> {
    fn new(sides: [&'a Side<'net>; 2], len: usize, depth: usize) -> Self {
        let (body, sends) = (sides[0].alloc(len).share(), VecDeque::new());
        let mut flood = Self { sides, body, depth, sends, in_flight: 0, delivered: 0 };
        flood.until(|flood| flood.delivered >= 2 * depth);
        flood
    }

    fn until(&mut self, mut holds: impl FnMut(&Self) -> bool) {
        let [from, to] = self.sides;
        from.net.until_completed(|| {
            while self.sends.pop_front_if(|send| from.try_next(*send).is_some()).is_some() {}
            while self.sends.len() < self.depth {
                self.sends.push_back(from.push(from.send().body(self.body.clone())));
                self.in_flight += 1;
            }
            for side in self.sides {
                while let Some(mut arrival) = side.try_next(side.inbox) {
                    if let Ok(Event::Request(request)) = arrival.result {
                        side.submit(Op::reply(request).body(arrival.body.take()));
                    } else if std::ptr::eq(side, to) {
                        (self.in_flight, self.delivered) = (self.in_flight - 1, self.delivered + 1);
                    }
                }
            }
            holds(self)
        });
    }

    #[track_caller]
    fn lets_through(&mut self, what: &str, side: &Side<'_>, op: Op<'_>) {
        let (ticket, most) = (side.submit(op), self.delivered + 30 * self.depth);
        self.until(|flood| side.has(ticket) || flood.delivered > most);
        assert!(side.has(ticket), "{what} is starved by bodies of {} bytes", self.body.len());
        assert!(side.finish(ticket).result.is_ok(), "{what} failed");
    }

    fn end(mut self) {
        self.depth = 0;
        self.until(|flood| flood.in_flight == 0 && flood.sends.is_empty());
    }
}

fn small_messages_that_fill_the_link_hold_up_nothing_else(net: &Net) {
    let (a, b) = net.pair_with(deep);
    for len in [512, SMALL] {
        let region =
            |owner: &Side<'_>, peer| owner.expose(peer, Bytes::new(MIB / 2, 0), Rights::ALL);
        let ways = [(&a, &b, region(&b, &a)), (&b, &a, region(&a, &b))];
        let mut flood = Flood::new([&a, &b], len, DEPTH);
        for (side, owner, region) in ways {
            let (to, handle) = (side.connection, region.handle());
            for len in [PAGE, 16 * KIB, 16 * KIB, MAX_MESSAGE] {
                flood.lets_through("a call", side, side.call().body(side.alloc(len)));
            }
            flood.lets_through("a read", side, Op::read(to, handle, 0, side.alloc(MIB / 2)));
            flood.lets_through("a write", side, Op::write(to, handle, 0, side.alloc(MIB / 2)));
            flood.lets_through("an atomic", side, Op::fetch_add(to, handle, 0, 1));
            flood.lets_through("a revoke", owner, Op::revoke(region));
        }
        flood.lets_through("a send", &b, b.send().body(b.alloc(PAGE)));
        flood.end();
    }
}

fn bulk_that_fills_the_link_holds_up_no_small_calls(net: &Net) {
    let (a, b) = net.pair_with(deep);
    let mut flood = Flood::new([&a, &b], 256 * KIB, 8);
    for side in [&a, &b] {
        for len in [0, SMALL] {
            flood.lets_through("a call", side, side.call().body(side.alloc(len)));
        }
    }
    flood.end();
}

fn busy_peer_does_not_keep_a_slow_application_to_itself(net: &Net) {
    let (a, b) = net.pair_with(deep);
    let (listener, other) = (b.listen(), net.end());
    let (dialled, accepted) = other.connect(&b, &listener);
    let parked = |connection| b.connection_stats(connection).parked;
    let mut flood = Flood::new([&a, &b], 0, DEPTH);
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
    flood.in_flight -= before;
    flood.end();
}
