//! Every call gets a reply or an error, with no timeout.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MOMENT, Net, Side};
use verbring::{ErrorKind, Event, MAX_HEADER, Op, Outcome};

cases! {
    server_can_fail_a_call,
    failed_reply_fails_its_caller_with_the_cause,
    reply_that_runs_out_of_time_fails_its_caller,
    failed_reply_ends_no_other_call,
    replies_are_never_refused_for_want_of_a_slot,
    reply_that_waits_for_a_slot_can_be_cancelled,
    calls_that_a_dropped_ring_never_saw_are_not_sent,
    connection_that_a_dropped_ring_never_saw_is_closed,
    peer_that_a_dropped_ring_never_saw_is_turned_away,
    receive_replaces_that_of_a_dropped_ring if crate::support::Setup::can_freeze,
    reply_that_its_own_application_blocks_fails_after_the_grace,
    replies_can_be_the_bodies_of_more_calls_than_have_buffers,
}

fn server_can_fail_a_call(net: &Net) {
    let (a, b) = net.pair();
    for bytes in [0, 4 * KIB, 100 * KIB].map(|len| Bytes::new(len, 0)) {
        let call = a.submit(a.call().body(a.buf(bytes)));
        b.run(Op::fail(b.receive().carrying(bytes).request()).header(b"no space")).done();
        let failed = a.finish(call).failed(ErrorKind::Rejected, Outcome::Unknown);
        assert_eq!(&*failed.header, b"no space");
    }
    a.ping(&b);
}

fn failed_reply_fails_its_caller_with_the_cause(net: &Net) {
    let (a, b) = net.pair();
    let (stranger, header) = (net.end(), [0; MAX_HEADER + 1]);
    for fault in 0..4 {
        let call = a.submit(a.call());
        let reply = Op::reply(b.receive().request());
        let (reply, kind) = match fault {
            0 => (reply.body(b.alloc(MAX_MESSAGE + 1)), ErrorKind::TooLarge),
            1 => (reply.header(&header), ErrorKind::TooLarge),
            2 => (reply.body(stranger.alloc(1)), ErrorKind::InvalidInput),
            _ => (reply.receipt(), ErrorKind::InvalidInput),
        };
        b.refuses(reply, kind);
        let error = a.finish(call).failed(kind, Outcome::Unknown).result.unwrap_err();
        assert!(error.to_string().starts_with("the server's reply failed: "), "{error}");
    }
    a.ping(&b);
}

/// Calls whose replies fill the caller's room, which has two of them.
fn fill_room<'net>(a: &Side<'net>, b: &Side<'net>) -> Vec<verbring::Completion> {
    let fetch = |_| {
        let call = a.submit(a.call());
        b.answer(b.receive().request(), Bytes::new(MAX_MESSAGE, 0));
        a.finish(call)
    };
    (0..2).map(fetch).collect()
}

fn reply_that_runs_out_of_time_fails_its_caller(net: &Net) {
    let (a, b) = net.pair();
    let _held = fill_room(&a, &b);
    // More than may wait at the caller, so that some never leave.
    let calls = [(); 40].map(|()| a.submit(a.call()));
    let (requests, body) = (calls.map(|_| b.receive().request()), b.alloc(MAX_MESSAGE).share());
    let replies = requests.map(|it| b.submit(Op::reply(it).body(body.clone()).timeout(MOMENT)));
    for (call, reply) in calls.into_iter().zip(replies) {
        assert_eq!(b.finish(reply).result.unwrap_err().kind(), ErrorKind::TimedOut);
        a.finish(call).failed(ErrorKind::TimedOut, Outcome::Unknown);
    }
}

/// Two clients that do the same have the same ids, and the server uses one slot for both.
fn failed_reply_ends_no_other_call(net: &Net) {
    let ((first, b), second) = (net.pair(), net.end());
    let (dialled, accepted) = second.connect(&b, &b.listen());
    let (second, to_second) = (Side::new(second, dialled), b.on(accepted));
    let _held = [fill_room(&first, &b), fill_room(&second, &to_second)];
    let call = first.submit(first.call());
    b.refuses(Op::reply(b.receive().request()).body(b.alloc(MAX_MESSAGE + 1)), ErrorKind::TooLarge);
    first.finish(call).failed(ErrorKind::TooLarge, Outcome::Unknown);

    let calls = [(); 2].map(|()| second.submit(second.call()));
    let [healthy, late] = calls.map(|_| to_second.receive().request());
    b.run(Op::reply(late).body(b.alloc(MAX_MESSAGE)).timeout(MOMENT)).result.unwrap_err();
    second.finish(calls[1]).failed(ErrorKind::TimedOut, Outcome::Unknown);
    b.run(Op::reply(healthy)).done();
    second.finish(calls[0]).reply(0);
}

/// A server with far more calls in its hands than its ring has slots.
fn swamped(net: &Net) -> (Side<'_>, Side<'_>, Vec<(u64, verbring::Request)>) {
    let ends = [500, 3].map(|depth| net.end_with(|config| config.ring_depth = depth));
    let [caller, server] = ends;
    let (a, b) = Side::join(caller, server);
    let calls: Vec<_> = (0..400).map(|_| a.push(a.call())).collect();
    let held = calls.into_iter().map(|call| (call, b.receive().request())).collect();
    (a, b, held)
}

fn replies_are_never_refused_for_want_of_a_slot(net: &Net) {
    let (a, b, held) = swamped(net);
    let bytes = |nth: usize| Bytes::new(nth % 2 * 100, nth);
    let reply = |(nth, it): (usize, &(u64, _))| b.submit(Op::reply(it.1).body(b.buf(bytes(nth))));
    let replies: Vec<_> = held.iter().enumerate().map(reply).collect();
    for (nth, ((call, _), reply)) in held.into_iter().zip(replies).enumerate() {
        a.finish(call).carrying(bytes(nth));
        b.finish(reply).done();
    }
}

fn reply_that_waits_for_a_slot_can_be_cancelled(net: &Net) {
    let (a, b, held) = swamped(net);
    let replies: Vec<_> =
        held.iter().map(|it| b.submit(Op::reply(it.1).body(b.alloc(7)))).collect();
    let cancel = b.submit(Op::cancel(replies[399]));
    assert_eq!(b.finish(cancel).value(), 1);
    assert_eq!(b.finish(replies[399]).failed(ErrorKind::Cancelled, Outcome::NotSent).sent.len(), 7);
    a.finish(held[399].0).failed(ErrorKind::Cancelled, Outcome::Unknown);
    held[..399].iter().for_each(|it| drop(a.finish(it.0).reply(7)));
}

fn calls_that_a_dropped_ring_never_saw_are_not_sent(net: &Net) {
    let (a, b) = net.pair();
    let unread = b.sibling();
    unread.start_receive(Op::receive_from(b.connection));
    unread.pause();
    let lens = [0, 4 * KIB, 100 * KIB];
    let calls = lens.map(|len| a.submit(a.call().body(a.alloc(len))));
    net.until("they are in the ring", || {
        let stats = b.connection_stats(b.connection);
        (stats.traffic.messages_received, stats.parked) == (3, 0)
    });
    unread.vanish();
    for (call, len) in calls.into_iter().zip(lens) {
        assert_eq!(a.finish(call).failed(ErrorKind::Cancelled, Outcome::NotSent).sent.len(), len);
    }
    a.ping(&b);
}

fn connection_that_a_dropped_ring_never_saw_is_closed(net: &Net) {
    let (a, b) = net.pair();
    let (listener, unread) = (b.listen(), a.sibling());
    unread.submit(Op::connect(&listener.address));
    unread.pause();
    let accepted = b.accept(&listener);
    net.until("it is open", || a.stats().connections.len() == 2);
    unread.vanish();
    let end = b.receive();
    assert!(
        matches!(end.result, Ok(Event::Disconnected(_))) && end.connection == accepted,
        "{end:?}"
    );
    a.ping(&b);
}

fn peer_that_a_dropped_ring_never_saw_is_turned_away(net: &Net) {
    let (a, b) = (net.end(), net.end());
    let unread = b.sibling();
    let listener = unread.listen();
    unread.pause();
    let connect = a.submit(Op::connect(&listener.address));
    net.until("it is in the ring", || unread.with_ring(|ring| ring.has_completion()));
    unread.vanish();
    assert_ne!(a.finish(connect).result.unwrap_err().kind(), ErrorKind::TimedOut);
}

fn receive_replaces_that_of_a_dropped_ring(net: &Net) {
    let (client, server) = (net.end(), net.freezable_end(|_| ()));
    let (connection, _) = client.connect(&server, &server.listen());
    let mut holder = server.sibling();
    holder.start_receive(Op::receive());
    for _ in 0..2 {
        let successor = server.sibling();
        // The reactor finds both rings' entries together, and looks at the busier first.
        (0..20).for_each(|_| _ = successor.run(Op::nop()));
        server.freeze();
        std::mem::replace(&mut holder, successor).vanish();
        let inbox = holder.watch(Op::receive());
        server.thaw();
        holder.run(Op::nop()).done();
        client.submit(Op::send(connection));
        holder.next(inbox).message();
    }
}

fn reply_that_its_own_application_blocks_fails_after_the_grace(net: &Net) {
    let grace = net.setup.shortest_safe_keepalive() / 4;
    let (a, b) = Side::join(net.end_with(|config| config.grace = grace), net.end());
    let held = fill_room(&a, &b);
    let (calls, body) = ([(); 40].map(|()| a.submit(a.call())), b.alloc(MAX_MESSAGE).share());
    let started = net.now();
    calls.iter().for_each(|_| _ = b.submit(Op::reply(b.receive().request()).body(body.clone())));
    for call in calls {
        let error =
            a.finish(call).failed(ErrorKind::Exhausted, Outcome::Unknown).result.unwrap_err();
        assert!(error.to_string().contains("`receive_bytes`"), "{error}");
    }
    assert!(net.now() - started > grace / 2);
    drop(held);
    fill_room(&a, &b);
}

fn replies_can_be_the_bodies_of_more_calls_than_have_buffers(net: &Net) {
    let (a, b) = Side::join(net.end_with(|config| config.small_buffers = 4), net.end());
    let (bytes, mut bodies) = (Bytes::new(100, 0), [const { None }; 40]);
    for _ in 0..2 {
        let calls = bodies.map(|body| a.submit(a.call().body(body)));
        let requests = calls.map(|_| b.receive().request());
        requests.into_iter().for_each(|it| _ = b.submit(Op::reply(it).body(b.buf(bytes))));
        bodies = calls.map(|call| a.finish(call).carrying(bytes).body);
    }
}
