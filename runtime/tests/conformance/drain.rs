//! An orderly stop: what the application has, it may finish, and the rest is not sent.

use crate::support::{Bytes, End, Expect, KIB, MAX_MESSAGE, MOMENT, Net, Side};
use verbring::{ErrorKind, Event, Op, Outcome, Rights};

cases! {
    delivered_calls_may_finish,
    calls_that_were_not_delivered_are_not_sent,
    shutdown_lets_a_call_be_passed_on,
    shutdown_takes_no_call_on_a_connection_that_is_dialled_again,
    shutdown_closes_the_others_while_a_past_caller_is_frozen if crate::support::Setup::can_freeze,
    close_takes_what_is_sent_within_a_call,
    close_does_not_wait_for_a_call_that_was_given_up,
    close_outlives_the_ring_of_a_connect_that_reconnects,
    close_that_follows_a_request_outlives_its_ring_too,
    shutdown_that_times_out_ends_the_receive_too,
    close_loses_no_message_that_was_done,
    close_delivers_what_a_peer_has_left_behind,
    close_fails_if_the_peer_never_confirms_what_was_sent if crate::support::Setup::can_freeze,
    two_closes_with_no_receive_do_not_wait_for_each_other,
    shutdown_is_not_hurried_by_a_second_answer if crate::support::Setup::is_simulated,
    peer_can_use_a_region_for_a_call_under_way,
    restart_under_load_leaves_no_outcome_unknown,
}

fn delivered_calls_may_finish(net: &Net) {
    for shuts_down in [false, true] {
        let (a, b) = net.pair();
        let call = a.submit(a.call());
        let request = b.receive().request();
        let stop = b.submit(if shuts_down { Op::shutdown() } else { Op::close(b.connection) });
        b.run(Op::nop()).done();
        net.pass(MOMENT);
        assert!(!b.has(stop));
        a.refuses(a.call(), ErrorKind::Closed);
        let bytes = Bytes::new(100 * KIB, 0);
        b.answer(request, bytes);
        a.finish(call).carrying(bytes);
        b.finish(stop).done();
        assert_eq!(a.receive().disconnected().kind(), ErrorKind::Closed);
    }
}

fn calls_that_were_not_delivered_are_not_sent(net: &Net) {
    let (a, b) = net.pair();
    b.cancel(b.inbox);
    // In the server's hands, on their way, waiting for room there, and waiting here.
    let body = a.alloc(MAX_MESSAGE).share();
    let len = |nth: usize| [0, 100, 4 * KIB, 20 * KIB, MAX_MESSAGE][nth % 5];
    let calls: Vec<_> =
        (0..50).map(|nth| a.submit(a.call().body(body.slice(0..len(nth)).unwrap()))).collect();
    net.until("some have arrived", || b.connection_stats(b.connection).parked != 0);
    b.run(Op::close(b.connection)).done();
    for (nth, call) in calls.into_iter().enumerate() {
        assert_eq!(a.finish(call).failed(ErrorKind::Closed, Outcome::NotSent).sent.len(), len(nth));
    }
}

/// Returns the ring that has the connect, which reconnects, and both sides.
fn dial_from_sibling<'net>(a: End<'net>, b: End<'net>) -> (End<'net>, Side<'net>, Side<'net>) {
    let (sibling, listener) = (a.sibling(), b.listen());
    let connect = sibling.submit(Op::connect(&listener.address).reconnect());
    let accepted = b.accept(&listener);
    let dialled = sibling.next(connect).connected().connection;
    (sibling, Side::new(a, dialled), Side::new(b, accepted))
}

fn close_outlives_the_ring_of_a_connect_that_reconnects(net: &Net) {
    let (a, b) = (net.end_with(|config| config.max_rings = 2), net.end());
    let (doomed, a, b) = dial_from_sibling(a, b);
    let call = b.submit(b.call());
    let request = a.receive().request();
    let close = doomed.submit(Op::close(a.connection));
    doomed.vanish();
    assert_eq!(a.sibling().run(Op::cancel(close)).value(), 0);
    net.pass(MOMENT);
    a.answer(request, Bytes::new(7, 0));
    b.finish(call).reply(7);
    assert_eq!(b.receive().disconnected().kind(), ErrorKind::Closed);
}

fn shutdown_that_times_out_ends_the_receive_too(net: &Net) {
    let (a, b) = net.pair();
    let call = a.submit(a.call());
    b.receive().request();
    let own = b.start_receive(Op::receive_from(b.connection));
    b.fails(Op::shutdown().timeout(MOMENT), ErrorKind::TimedOut);
    assert_eq!(b.finish(own).disconnected().kind(), ErrorKind::Closed);
    b.finish(b.inbox).failed(ErrorKind::Cancelled, Outcome::NotSent);
    a.finish(call).result.unwrap_err();
}

fn shutdown_lets_a_call_be_passed_on(net: &Net) {
    let ((user, gateway), replica) = (net.pair(), net.end());
    let (dialled, accepted) = gateway.connect(&replica, &replica.listen());
    let (onward, replica) = (gateway.on(dialled), Side::new(replica, accepted));
    let call = user.submit(user.call());
    let request = gateway.receive().request();
    let shutdown = gateway.submit(Op::shutdown());
    net.pass(MOMENT);
    onward.exchange(&replica, 20 * KIB, 1);
    gateway.run(Op::reply(request)).done();
    user.finish(call).reply(0);
    gateway.finish(shutdown).done();
}

fn shutdown_takes_no_call_on_a_connection_that_is_dialled_again(net: &Net) {
    let ((user, gateway), replica) = (net.pair(), net.end());
    let listener = replica.listen();
    let connect = gateway.watch(Op::connect(&listener.address).reconnect());
    let first = replica.accept(&listener);
    gateway.next(connect).connected();
    let (call, request) = (user.submit(user.call()), gateway.receive().request());
    let shutdown = gateway.submit(Op::shutdown());
    gateway.run(Op::nop()).done();
    replica.run(Op::close(first)).done();
    replica.fails(Op::call(replica.accept(&listener)), ErrorKind::Closed);
    gateway.run(Op::reply(request)).done();
    user.finish(call).reply(0);
    gateway.finish(shutdown).done();
}

fn shutdown_closes_the_others_while_a_past_caller_is_frozen(net: &Net) {
    let ((healthy, server), frozen) = (net.pair(), net.freezable_end(|_| ()));
    let (dialled, accepted) = frozen.connect(&server, &server.listen());
    let frozen = Side::new(frozen, dialled);
    // The reactor refuses the first reply, and the ring the second.
    for (header, len) in [(&[][..], MAX_MESSAGE + 1), (&[0; 1000], 1)] {
        let call = frozen.submit(frozen.call());
        let reply = Op::reply(server.receive().request()).header(header).body(server.alloc(len));
        server.refuses(reply, ErrorKind::TooLarge);
        frozen.finish(call).failed(ErrorKind::TooLarge, Outcome::Unknown);
    }
    frozen.ping(&server.on(accepted));
    frozen.freeze();
    let shutdown = server.submit(Op::shutdown());
    healthy.receive().disconnected();
    assert!(!server.has(shutdown));
    frozen.thaw();
    server.finish(shutdown).done();
}

fn close_takes_what_is_sent_within_a_call(net: &Net) {
    let (a, b) = net.pair();
    let bytes = Bytes::new(20 * KIB, 0);
    let region = a.expose(&b, bytes, Rights::READ);
    let call = a.submit(a.call());
    let request = b.receive().request();
    let close = b.submit(Op::close(b.connection));
    b.refuses(b.send(), ErrorKind::Closed);
    let read = Op::read(b.connection, region.handle(), 0, b.alloc(bytes.len));
    bytes.check(&b.run(read.within(request)).done().destination_buf());
    b.run(Op::reply(request)).done();
    a.finish(call).reply(0);
    b.finish(close).done();
}

fn close_does_not_wait_for_a_call_that_was_given_up(net: &Net) {
    let (a, b) = net.pair();
    let call = a.submit(a.call());
    b.receive().request();
    let close = b.submit(Op::close(b.connection));
    a.cancel(call);
    b.finish(close).done();
}

fn close_loses_no_message_that_was_done(net: &Net) {
    let (a, b) = net.pair();
    let body = a.alloc(20 * KIB).share();
    let send = |nth: u8| {
        a.submit(a.send().header(&[nth]).body(body.slice(0..usize::from(nth) * 300).unwrap()))
    };
    let sends: Vec<_> = (0..60).map(send).collect();
    let close = b.submit(Op::close(b.connection));
    let mut delivered = 0;
    net.until("the close is done", || {
        while let Some(arrived) = b.try_next(b.inbox) {
            assert_eq!(*arrived.message().header, [delivered]);
            delivered += 1;
        }
        b.has(close)
    });
    b.finish(close).done();
    for (nth, send) in (0..).zip(sends) {
        let outcome = a.finish(send).result.map(drop).map_err(|error| error.outcome());
        assert_eq!(outcome, if nth < delivered { Ok(()) } else { Err(Outcome::NotSent) });
    }
}

fn close_delivers_what_a_peer_has_left_behind(net: &Net) {
    let (a, b) = net.pair();
    let slow = b.sibling();
    let inbox = slow.start_receive(Op::receive_from(b.connection));
    slow.pause();
    // One more than a ring has room for.
    (0..=256_u16).for_each(|nth| drop(a.run(a.send().header(&nth.to_le_bytes())).done()));
    a.run(Op::close(a.connection)).done();
    let close = b.submit(Op::close(b.connection));
    net.pass(MOMENT);
    slow.resume();
    (0..=256_u16).for_each(|nth| assert_eq!(*slow.next(inbox).message().header, nth.to_le_bytes()));
    b.finish(close).done();
    slow.finish(inbox).disconnected();
}

fn close_fails_if_the_peer_never_confirms_what_was_sent(net: &Net) {
    let silent = net.freezable_end(|config| config.keepalive = net.setup.shortest_safe_keepalive());
    let (a, b) = Side::join(net.end(), silent);
    a.ping(&b);
    b.freeze();
    a.run(a.send()).done();
    assert_eq!(a.run(Op::close(a.connection)).result.unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(a.stats().failed, 1);
    b.thaw();
}

fn two_closes_with_no_receive_do_not_wait_for_each_other(net: &Net) {
    let (a, b) = net.pair();
    let sides = [&a, &b];
    sides.iter().for_each(|side| _ = (side.run(Op::cancel(side.inbox)), side.finish(side.inbox)));
    let sends = sides.map(|side| side.submit(side.send().receipt()));
    let closes = sides.map(|side| side.submit(Op::close(side.connection)));
    for ((side, send), close) in sides.into_iter().zip(sends).zip(closes) {
        side.finish(send).failed(ErrorKind::Closed, Outcome::NotSent);
        side.finish(close).done();
    }
}

fn shutdown_is_not_hurried_by_a_second_answer(net: &Net) {
    let ((user, gateway), replica) = (net.pair(), net.end());
    let (dialled, accepted) = gateway.connect(&replica, &replica.listen());
    let (onward, replica) = (gateway.on(dialled), Side::new(replica, accepted));
    let calls = [(); 2].map(|()| user.submit(user.call()));
    let [first, second] = calls.map(|_| gateway.receive().request());
    gateway.refuses(Op::reply(first).body(gateway.alloc(MAX_MESSAGE + 1)), ErrorKind::TooLarge);
    gateway.run(Op::fail(first)).done();
    gateway.run(Op::reply(first)).done();
    user.finish(calls[0]).failed(ErrorKind::TooLarge, Outcome::Unknown);
    let shutdown = gateway.submit(Op::shutdown());
    net.pass(20 * MOMENT);
    onward.ping(&replica);
    gateway.run(Op::reply(second)).done();
    user.finish(calls[1]).reply(0);
    gateway.finish(shutdown).done();
}

fn peer_can_use_a_region_for_a_call_under_way(net: &Net) {
    let (a, b) = net.pair();
    let bytes = Bytes::new(20 * KIB, 0);
    let region = a.expose(&b, bytes, Rights::READ);
    let (call, close) = (a.submit(a.call()), a.submit(Op::close(a.connection)));
    let request = b.receive().request();
    net.pass(MOMENT);
    let read = Op::read(b.connection, region.handle(), 0, b.alloc(bytes.len));
    bytes.check(&b.run(read).done().destination_buf());
    b.run(Op::reply(request)).done();
    a.finish(call).reply(0);
    a.finish(close).done();
}

fn restart_under_load_leaves_no_outcome_unknown(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let address = server.private_address();
    let mut listener = server.listen_with(Op::listen(&address));
    let connect = client.watch(Op::connect(&listener.address).reconnect());
    let body = client.alloc(40 * KIB).share();
    for round in 0..3 {
        let inbox = server.start_receive(Op::receive());
        server.accept(&listener);
        let connection = client.next(connect).connected().connection;
        let call = |nth: usize| {
            client.submit(Op::call(connection).body(body.slice(0..nth % 3 * 4099 * round).unwrap()))
        };
        let (mut calls, mut seen, mut answered) = (Vec::from_iter((0..24).map(call)), 0, 0);
        let mut shutdown = None;
        net.until("the server has stopped", || {
            while let Some(arrived) = server.try_next(inbox) {
                if let Ok(Event::Request(request)) = arrived.result {
                    server.submit(Op::reply(request).body(arrived.body));
                    seen += 1;
                }
                shutdown = shutdown.or_else(|| (seen == 30).then(|| server.submit(Op::shutdown())));
            }
            for (nth, ticket) in calls
                .extract_if(.., |it| client.has(*it))
                .collect::<Vec<_>>()
                .into_iter()
                .enumerate()
            {
                match client.finish(ticket).result {
                    Ok(_) => {
                        answered += 1;
                        calls.push(call(nth));
                    }
                    Err(error) => assert_eq!(error.outcome(), Outcome::NotSent, "{error}"),
                }
            }
            calls.is_empty() && shutdown.is_some_and(|it| server.has(it))
        });
        assert_eq!(answered, seen);
        server.finish(shutdown.unwrap()).done();
        client.next(connect).disconnected();
        listener = server.listen_with(Op::listen(&listener.address));
    }
}

fn close_that_follows_a_request_outlives_its_ring_too(net: &Net) {
    let (a, b) = (net.end_with(|config| config.ring_depth = 4), net.end());
    let (doomed, a, b) = dial_from_sibling(a, b);
    let call = b.submit(b.call());
    let request = a.receive().request();
    // Its late call takes the other slots.
    let fan_out = doomed.submit(Op::fan_out(&[a.connection; 2], 1));
    let [early, _late] = [(); 2].map(|()| b.receive().request());
    b.run(Op::reply(early)).done();
    doomed.next(fan_out).reply(0);
    doomed.finish(fan_out).result.unwrap();
    doomed.submit(Op::fan_out(&[a.connection], 1));
    doomed.submit(Op::close(a.connection));
    doomed.vanish();
    net.pass(MOMENT);
    a.answer(request, Bytes::new(7, 0));
    b.finish(call).reply(7);
}
