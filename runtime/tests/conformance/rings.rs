//! Rings, receives, and what happens when they are full.

use crate::support::{Bytes, End, Expect, KIB, MAX_MESSAGE, MOMENT, Net, Side, Ticket};
use std::time::Duration;
use verbring::{ErrorKind, Op, Outcome};

cases! {
    rings_share_a_connection,
    batch_that_takes_connections_in_turn_keeps_the_order_of_each,
    rings_have_a_limit,
    wake_ups_reach_their_ring_and_are_never_lost,
    dropped_ring_cancels_what_was_under_way,
    connection_may_have_its_own_receive,
    messages_wait_for_a_receive,
    unread_completions_are_never_lost,
    replies_cancels_and_closes_have_slots_of_their_own,
    hoarded_messages_hold_up_only_their_sender,
    floods_pass_at_any_credit,
    wake_up_is_not_lost_to_a_dropped_ring if |setup| setup.can_freeze(),
}

fn wake_ups_reach_their_ring_and_are_never_lost(net: &Net) {
    let (end, other);
    end = net.end();
    other = end.sibling();
    let waker = end.with_ring(|ring| ring.waker());
    // Far more than the release queue or the ring has room for, and before anybody listens.
    (0..100_000).for_each(|_| waker.wake());
    let [wakeups, others] = [&end, &other].map(|end| end.start_receive(Op::wakeups()));
    assert!(end.next(wakeups).more);
    end.refuses(Op::wakeups(), ErrorKind::InvalidInput);
    for _ in 0..300 {
        std::thread::scope(|scope| _ = scope.spawn(|| waker.wake()));
        end.next(wakeups).result.unwrap();
    }
    assert!(!other.has(others));
}

fn rings_share_a_connection(net: &Net) {
    let (a, b) = net.pair();
    let (callers, answerer) = ([a.end.clone(), a.sibling(), a.sibling()], b.sibling());
    let bytes = |nth: usize| Bytes::new(nth * 3 * KIB, nth);
    let call = |nth: usize| callers[nth % 3].submit(a.call().body(a.buf(bytes(nth))));
    let calls: Vec<_> = (0..12).map(call).collect();
    for _ in &calls {
        let request = b.receive();
        answerer.run(Op::reply(request.request()).body(request.body)).done();
    }
    for (nth, call) in calls.into_iter().enumerate() {
        callers[nth % 3].finish(call).carrying(bytes(nth));
    }
}

fn batch_that_takes_connections_in_turn_keeps_the_order_of_each(net: &Net) {
    let (a, b) = net.pair();
    let (second, accepted) = a.connect(&b, &b.listen());
    let inboxes = [b.connection, accepted].map(|it| b.start_receive(Op::receive_from(it)));
    for lens in [&[1, 40][..], &[300, 500, 7], &[100, 600, 5 * KIB, 64, 20 * KIB]].repeat(3) {
        let bytes = |nth: usize| Bytes::new(lens[nth % lens.len()], nth);
        let send = |nth| Op::send([a.connection, second][nth % 2]).body(a.buf(bytes(nth)));
        let sends = Vec::from_iter((0..30).map(|nth| a.push(send(nth))));
        // No later entry of the batch is for either link.
        a.run(Op::nop()).done();
        for (nth, send) in sends.into_iter().enumerate() {
            b.next(inboxes[nth % 2]).message().carrying(bytes(nth));
            a.finish(send).done();
        }
    }
}

fn rings_have_a_limit(net: &Net) {
    let end = net.end_with(|config| config.max_rings = 2);
    for _ in 0..3 {
        let second = end.sibling();
        assert_eq!(
            end.client.ring().err().map(|error| error.kind()),
            Some(ErrorKind::LimitReached)
        );
        second.run(Op::nop()).done();
        second.vanish();
    }
}

fn dropped_ring_cancels_what_was_under_way(net: &Net) {
    let (a, b) = net.pair_with(|config| config.max_rings = 2);
    let doomed = a.sibling();
    for len in [10, 100 * KIB] {
        doomed.submit(a.call().body(a.alloc(len)).destination(a.alloc(len)));
    }
    let requests = [b.receive().request(), b.receive().request()];
    doomed.vanish();

    // It has the same queues, and the ledger fails the case if an old completion reaches it.
    let heir = a.sibling();
    for request in requests {
        net.until("the peer hears of it", || b.client.is_cancelled(request));
        b.run(Op::reply(request).body(b.alloc(10)));
    }
    Side { end: heir, ..a.on(a.connection) }.ping(&b);
}

fn connection_may_have_its_own_receive(net: &Net) {
    let (a, b) = net.pair();
    let (second, accepted) = a.connect(&b, &b.listen());
    let other_ring = b.sibling();
    let own = other_ring.watch(Op::receive_from(accepted));
    other_ring.refuses(Op::receive_from(accepted), ErrorKind::InvalidInput);
    other_ring.refuses(Op::receive(), ErrorKind::InvalidInput);

    a.run(Op::send(second).header(b"own")).done();
    assert_eq!(&*other_ring.next(own).message().header, b"own");
    a.ping(&b);
    other_ring.cancel(own);
    a.on(second).ping(&b.on(accepted));

    let own = b.start_receive(Op::receive_from(accepted));
    a.run(Op::close(second)).done();
    assert_eq!(b.finish(own).disconnected().kind(), ErrorKind::Closed);
    a.ping(&b);
}

fn messages_wait_for_a_receive(net: &Net) {
    let (a, b) = (net.end(), net.end_with(|config| config.credits = 4));
    let (connection, _) = a.connect(&b, &b.listen());
    b.fails(Op::receive().timeout(MOMENT), ErrorKind::TimedOut);
    let bytes = |nth: usize| Bytes::new(nth * 500, nth);
    let sends: Vec<_> =
        (0..30).map(|nth| a.submit(Op::send(connection).body(a.buf(bytes(nth))))).collect();
    net.until("the sender stalls", || a.connection_stats(connection).traffic.credit_stalls > 0);
    net.pass(MOMENT);
    assert!(!a.has(sends[4]), "more messages left than the peer gave credit for");
    assert!(a.connection_stats(connection).queued >= 26);

    let inbox = b.watch(Op::receive());
    for (nth, send) in sends.into_iter().enumerate() {
        b.next(inbox).message().carrying(bytes(nth));
        a.finish(send).done();
    }
}

fn unread_completions_are_never_lost(net: &Net) {
    const MESSAGES: u32 = 1000;
    let (a, b) = Side::join(net.end_with(|config| config.ring_depth = 1024), net.end());
    // A ring of its own goes unread, so that an embedded reactor is still driven.
    let unread = b.sibling();
    let inbox = unread.start_receive(Op::receive_from(b.connection));
    unread.pause();
    let nops = fill(&unread, Op::nop);
    let sends: Vec<_> =
        (0..MESSAGES).map(|nth| a.push(a.send().header(&nth.to_le_bytes()))).collect();
    net.until("messages back up", || b.connection_stats(b.connection).parked > 0);
    net.pass(MOMENT);
    assert!(!a.has(sends[sends.len() - 1]), "nothing held the sender back");

    unread.resume();
    for nop in nops {
        unread.finish(nop).done();
    }
    for nth in 0..MESSAGES {
        assert_eq!(*unread.next(inbox).message().header, nth.to_le_bytes());
    }
}

/// Submits until the ring is full.
fn fill(end: &End<'_>, op: impl Fn() -> Op<'static>) -> Vec<Ticket> {
    let mut tickets = Vec::new();
    loop {
        match end.try_submit(op()) {
            Ok(ticket) => tickets.push(ticket),
            Err(refused) if refused.error.kind() == ErrorKind::RingFull => return tickets,
            Err(refused) => panic!("{refused}"),
        }
    }
}

fn replies_cancels_and_closes_have_slots_of_their_own(net: &Net) {
    let (a, b) = Side::join(net.end_with(|config| config.ring_depth = 8), net.end());
    let (spare, _) = a.connect(&b, &b.listen());
    let calls = fill(&a, || a.call());
    assert_eq!(calls.len(), 7, "the receive has the eighth slot");
    let refused = a.refuses(a.send().body(a.alloc(7)), ErrorKind::RingFull);
    assert_eq!(refused.sent.len(), 7);
    for _ in &calls {
        b.receive().request();
    }

    b.ping(&a);
    a.run(Op::close(spare)).done();
    assert_eq!(a.run(Op::cancel_all_on(a.connection)).value(), 7);
    for call in calls {
        a.finish(call).failed(ErrorKind::Cancelled, Outcome::Unknown);
    }
}

fn hoarded_messages_hold_up_only_their_sender(net: &Net) {
    let (greedy, server) = Side::join(net.end_with(|config| config.ring_depth = 512), net.end());
    let modest = net.end();
    let (dialled, accepted) = modest.connect(&server, &server.listen());
    let (modest, for_modest) = (Side::new(modest, dialled), server.sibling());
    let inbox = for_modest.start_receive(Op::receive_from(accepted));
    let for_modest = Side { end: for_modest, connection: accepted, inbox };

    for len in [100, MAX_MESSAGE / 4] {
        // The server leaves them unread, and so holds their buffers.
        let body = greedy.alloc(len).share();
        let count = if len == 100 { 400 } else { 14 };
        let sends: Vec<_> =
            (0..count).map(|_| greedy.push(greedy.send().body(body.clone()))).collect();
        net.until("the first has arrived", || server.has(server.inbox));
        net.pass(2 * MOMENT);
        assert!(!greedy.has(sends[count - 1]), "nothing held the sender back");
        modest.exchange(&for_modest, len, len);
        for send in sends {
            server.receive().message();
            greedy.finish(send).done();
        }
    }
}

/// Both sides keep `depth` calls and messages under way, and answer as they go.
fn flood(sides: [&Side<'_>; 2], depth: usize) {
    let bytes = |nth: usize| Bytes::new([0, 100, 8 * KIB, 20 * KIB, 1][nth % 5], nth);
    let op =
        |side: &Side<'_>, nth: usize| if nth.is_multiple_of(2) { side.call() } else { side.send() };
    let submit = |side: &Side<'_>, nth: usize| {
        side.push(op(side, nth).header(&[nth as u8]).body(side.buf(bytes(nth))))
    };
    let tickets = sides.map(|side| (0..depth).map(|nth| submit(side, nth)).collect::<Vec<_>>());
    for _ in 0..2 * depth {
        let reached = || sides.into_iter().find(|side| side.has(side.inbox));
        sides[0].net.until_completed(|| reached().is_some());
        let side = reached().unwrap();
        let arrived = side.receive();
        let nth = usize::from(arrived.header[0]);
        let arrived = arrived.carrying(bytes(nth));
        if nth.is_multiple_of(2) {
            side.answer(arrived.request(), bytes(nth + 1));
            let caller = usize::from(std::ptr::eq(side, sides[0]));
            sides[caller].finish(tickets[caller][nth]).carrying(bytes(nth + 1));
        }
    }
    for (side, tickets) in sides.into_iter().zip(tickets) {
        tickets.into_iter().skip(1).step_by(2).for_each(|send| drop(side.finish(send).done()));
    }
}

fn floods_pass_at_any_credit(net: &Net) {
    for (ours, theirs) in [(1, 1), (2, 4096), (4, 3)] {
        let end = |credits| net.end_with(|config| config.credits = credits);
        let (a, b) = Side::join(end(ours), end(theirs));
        flood([&a, &b], 30);
    }
}

fn wake_up_is_not_lost_to_a_dropped_ring(net: &Net) {
    let end = net.freezable_end(|config| config.max_rings = 2);
    for pause in [Duration::ZERO, MOMENT] {
        let doomed = end.sibling();
        doomed.start_receive(Op::wakeups());
        net.pass(pause);
        end.freeze();
        doomed.vanish();
        let heir = end.sibling();
        let wakeups = heir.watch(Op::wakeups());
        heir.with_ring(|ring| ring.waker()).wake();
        end.thaw();
        heir.next(wakeups).result.unwrap();
        heir.vanish();
    }
}
