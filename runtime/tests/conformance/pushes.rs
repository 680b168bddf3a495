//! Bodies that follow their RTS unasked where they travel as fragments. The other links must do the same
//! without that.

use crate::deadlines::{PHASES, give_up, settle, with_freezable_peer};
use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MIB, MOMENT, Net, SMALL, Setup, Side};
use verbring::{BulkPath, Op, Rights};

cases! {
    pushed_and_pulled_bodies_mingle,
    held_calls_hold_up_no_others,
    receiver_without_room_gets_few_bytes_twice,
    pushed_body_can_still_be_placed,
    pushed_request_is_given_up_in_every_phase if Setup::can_freeze,
    invited_body_needs_no_word_from_its_receiver if can_push,
}

const BLOCK: usize = 64 * KIB;

fn can_push(setup: &Setup) -> bool {
    setup.can_freeze() && setup.bulk_path() == BulkPath::Fragments && !setup.all_paths
}

/// After which both sides push.
fn invited<'net>((a, b): (Side<'net>, Side<'net>)) -> (Side<'net>, Side<'net>) {
    a.exchange(&b, BLOCK, BLOCK);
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

/// More calls than may be unacknowledged. The timers are too long to send a deferred answer.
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

fn receiver_without_room_gets_few_bytes_twice(net: &Net) {
    const COUNT: usize = 200;
    let (a, b) = invited(net.pair_with(|config| {
        (config.receive_bytes, config.ring_depth) =
            (MAX_MESSAGE + 3 * BLOCK + MAX_MESSAGE, COUNT + 8);
    }));
    let (before, bytes) = (body_bytes(&b), Bytes::new(BLOCK, 1));
    let body = a.buf(bytes).share();
    let send = |nth: usize| a.push(a.send().header(&nth.to_le_bytes()).body(body.clone()));
    let sends = Vec::from_iter((0..COUNT).map(send));
    net.pass(MOMENT);
    for nth in 0..COUNT {
        assert_eq!(*b.receive().message().carrying(bytes).header, nth.to_le_bytes());
    }
    sends.into_iter().for_each(|send| drop(a.finish(send).done()));
    let twice = body_bytes(&b) - before - COUNT * BLOCK;
    assert!(twice <= 4 * MIB, "{twice} bytes came twice");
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
