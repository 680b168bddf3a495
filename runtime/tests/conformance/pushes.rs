//! Bodies that follow their RTS unasked where they travel as fragments. The other links must do the same
//! without that.

use crate::deadlines::{PHASES, give_up, settle, with_freezable_peer};
use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MIB, MOMENT, Net, SMALL, Setup, Side};
use verbring::{BulkPath, Event, Op, Rights};

cases! {
    pushed_and_pulled_bodies_mingle,
    held_calls_hold_up_no_others,
    receiver_without_room_gets_few_bytes_twice,
    pushed_messages_do_not_starve_an_earlier_call,
    pushed_body_can_still_be_placed,
    pushed_request_is_given_up_in_every_phase if Setup::can_freeze,
    invited_body_needs_no_word_from_its_receiver if can_push,
}

const BLOCK: usize = 64 * KIB;

fn can_push(setup: &Setup) -> bool {
    setup.can_freeze() && (setup.bulk_path() == BulkPath::Fragments || setup.all_paths)
}

/// After which both sides push.
fn invited<'net>((a, b): (Side<'net>, Side<'net>)) -> (Side<'net>, Side<'net>) {
    a.exchange(&b, 12 * KIB, 12 * KIB);
    (a, b)
}

fn body_bytes(side: &Side<'_>) -> usize {
    let traffic = side.connection_stats(side.connection).traffic;
    (traffic.direct_bytes + traffic.fragment_bytes) as usize
}

fn pushed_and_pulled_bodies_mingle(net: &Net) {
    let (a, b) = invited(net.pair_with(|config| config.receive_bytes = 4 * MIB));
    let lens = [SMALL + 1, 16 * KIB, 5, 16 * KIB + 3, 256 * KIB + 1, BLOCK, 256 * KIB, 0, 40_001];
    for first in 0..lens.len() {
        let bodies = Vec::from_iter(
            (first..first + lens.len()).map(|n| Bytes::new(lens[n % lens.len()], n)),
        );
        let sends = Vec::from_iter(bodies.iter().map(|&bytes| a.push(a.send().body(a.buf(bytes)))));
        bodies.iter().for_each(|&bytes| drop(b.receive().message().carrying(bytes)));
        sends.into_iter().for_each(|send| drop(a.finish(send).done()));

        let call = |(nth, &bytes)| a.push(a.call().header(&[nth as u8]).body(a.buf(bytes)));
        let calls = Vec::from_iter(bodies.iter().enumerate().map(call));
        let requests = Vec::from_iter(bodies.iter().map(|_| b.receive()));
        let replies = Vec::from_iter(requests.into_iter().map(|request| {
            let bytes = bodies[usize::from(request.header[0])];
            b.push(Op::reply(request.carrying(bytes).request()).body(b.buf(bytes)))
        }));
        calls
            .into_iter()
            .zip(&bodies)
            .for_each(|(call, &bytes)| drop(a.finish(call).carrying(bytes)));
        replies.into_iter().for_each(|reply| drop(b.finish(reply).done()));
    }
    let region = b.expose(&a, Bytes::new(BLOCK, 1), Rights::ALL);
    a.run(Op::write(a.connection, region.handle(), 0, a.buf(Bytes::new(BLOCK, 2)))).done();
    let read = a.run(Op::read(a.connection, region.handle(), 0, a.alloc(BLOCK))).done();
    Bytes::new(BLOCK, 2).check(read.destination_bytes());
}

/// More calls than may be unacknowledged.
fn held_calls_hold_up_no_others(net: &Net) {
    let (a, b) = invited(net.pair());
    let bytes = Bytes::new(SMALL + 1, 1);
    let start = || (a.submit(a.call().body(a.buf(bytes))), b.receive().carrying(bytes).request());
    let held = [(); 50].map(|()| start());
    let (in_use, (cancelled, _)) = (a.client.pool().in_use(), start());
    drop(a.cancel(cancelled));
    net.until("the buffer is free", || a.client.pool().in_use() == in_use);
    for (call, request) in held {
        b.run(Op::reply(request)).done();
        bytes.check(&a.finish(call).reply(0).sent_buf());
    }
}

/// The receiver holds all that it can get, and frees it in batches.
fn receiver_without_room_gets_few_bytes_twice(net: &Net) {
    const COUNT: usize = 400;
    const LEN: usize = 16 * KIB;
    let (a, b) = invited(net.pair_with(|config| {
        (config.max_message, config.receive_bytes) = (2 * BLOCK, 6 * BLOCK);
        config.ring_depth = COUNT + 8;
    }));
    let (before, started, bytes) = (body_bytes(&b), net.now(), Bytes::new(LEN, 1));
    let body = a.buf(bytes).share();
    let send = |nth: usize| a.push(a.send().header(&nth.to_le_bytes()).body(body.clone()));
    let sends = Vec::from_iter((0..COUNT).map(send));
    for first in (0..COUNT).step_by(8) {
        let batch = [(); 8].map(|()| b.receive().message().carrying(bytes));
        assert_eq!(*batch[0].header, first.to_le_bytes());
        net.pass(MOMENT / 15);
    }
    sends.into_iter().for_each(|send| drop(a.finish(send).done()));
    // After each tick the receiver may try again, with as many as can be unanswered.
    let tries = 1 + (net.now() - started).as_millis().div_ceil(250) as usize;
    let twice = (body_bytes(&b) - before) / LEN - COUNT;
    assert!(twice <= 32 * tries, "{twice} bodies came twice in {tries} tries");
}

/// The large call fits only while its connection holds nothing.
fn pushed_messages_do_not_starve_an_earlier_call(net: &Net) {
    let (a, b) = invited(net.pair());
    let body = a.alloc(BLOCK).share();
    let send = || a.submit(a.send().body(body.clone()));
    a.finish(send()).done();
    let held = b.receive().message();
    let call = a.submit(a.call().body(a.alloc(MAX_MESSAGE)));
    net.until("the call waits", || b.connection_stats(b.connection).parked == 1);
    let later = send();
    net.until("the message has come", || {
        b.has(b.inbox) || b.connection_stats(b.connection).parked == 2
    });
    net.pass(MOMENT);
    assert!(!b.has(b.inbox), "the message took room before the call");
    drop(held);
    for arrived in [(); 2].map(|()| b.receive().result) {
        if let Ok(Event::Request(request)) = arrived {
            b.run(Op::reply(request)).done();
        }
    }
    a.finish(call).reply(0);
    a.finish(later).done();
}

fn pushed_body_can_still_be_placed(net: &Net) {
    let (a, b) = invited(net.pair());
    b.cancel(b.inbox);
    let b = Side { inbox: b.start_receive(Op::receive().placing()), ..b };
    let (before, bytes) = (body_bytes(&b), Bytes::new(BLOCK, 1));
    let send = a.submit(a.send().body(a.buf(bytes)));
    bytes.check(b.run(Op::place(b.receive().offer(), b.alloc(BLOCK))).destination_bytes());
    a.finish(send).done();
    for _ in 0..3 {
        let send = a.submit(a.send().body(a.buf(bytes)));
        b.run(Op::decline(b.receive().offer())).done();
        assert!(a.finish(send).result.is_err());
    }
    assert!(body_bytes(&b) - before <= 2 * BLOCK, "the pushes went on");
}

fn pushed_request_is_given_up_in_every_phase(net: &Net) {
    let (a, b) = invited(with_freezable_peer(net));
    let in_use = a.client.pool().in_use();
    for (phase, is_call) in PHASES.into_iter().flat_map(|phase| [(phase, true), (phase, false)]) {
        let bytes = Bytes::new(256 * KIB, phase);
        let op = if is_call { a.call() } else { a.send() }.body(a.buf(bytes));
        let (_, refilled) = give_up(&a, &b, phase, |limit| a.submit(limit(op)));
        settle(&a, &b, refilled, in_use).into_iter().for_each(|it| drop(it.carrying(bytes)));
    }
}

fn invited_body_needs_no_word_from_its_receiver(net: &Net) {
    let (a, b) = invited(Side::join(net.freezable_end(|_| ()), net.end()));
    let bytes = Bytes::new(12 * KIB, 1);
    a.freeze();
    let call = a.submit(a.call().body(a.buf(bytes)));
    a.step();
    let request = b.receive().carrying(bytes).request();
    a.thaw();
    b.run(Op::reply(request)).done();
    a.finish(call).reply(0);
}
