//! Opening and closing connections.

use crate::support::{Bytes, Expect, KIB, MOMENT, Net, Side};
use std::time::Duration;
use verbring::{Connection, ErrorKind, MAX_HEADER, Op, Rights};

cases! {
    headers_pass_in_the_handshake if |setup| !setup.all_paths,
    connect_takes_the_place_of_one_that_is_leaving if |setup| !setup.all_paths,
    rejection_carries_its_reason,
    unanswered_connect_times_out,
    connect_is_cancelled,
    accepting_side_may_speak_first,
    client_connects_to_itself,
    calls_keep_to_their_connections,
    connections_have_a_limit,
    stale_and_foreign_handles_are_unknown,
    request_dies_with_its_connection,
    close_delivers_what_was_sent,
    close_waits_for_calls_under_way,
    close_cuts_at_its_timeout,
    close_without_a_timeout_cuts_after_the_grace,
    both_ends_close_at_once,
    shutdown_closes_everything,
    vanished_peer_fails_what_was_under_way,
    idle_connection_outlasts_its_keepalive,
}

fn headers_pass_in_the_handshake(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let listener = server.listen();
    for len in [0, 1, MAX_HEADER] {
        let (hello, welcome) = (Bytes::new(len, 1), Bytes::new(len, 2));
        let connect = client.submit(Op::connect(&listener.address).header(&hello.to_vec()));
        let incoming = server.next(listener.ticket).incoming();
        hello.check(&incoming.header);
        assert_eq!(server.info(incoming.connection).transport, net.setup.transport());
        let welcome_bytes = welcome.to_vec();
        let accept = Op::accept(incoming.connection).header(&welcome_bytes);
        assert_eq!(server.run(accept).connected().connection, incoming.connection);
        let connected = client.finish(connect).connected();
        welcome.check(&connected.header);
        assert_eq!(client.info(connected.connection).peer, listener.address);
    }
}

fn rejection_carries_its_reason(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let listener = server.listen();
    let connect = client.submit(Op::connect(&listener.address));
    let knocking = server.next(listener.ticket).incoming().connection;
    server.run(Op::reject(knocking).header(b"read-only today")).done();
    let rejected = client.finish(connect);
    assert_eq!(&*rejected.header, b"read-only today");
    assert_eq!(rejected.result.unwrap_err().kind(), ErrorKind::Rejected);
    assert!(server.run(Op::accept(knocking)).result.is_err());
    client.connect(&server, &listener);
}

fn unanswered_connect_times_out(net: &Net) {
    let server = net.end();
    let listener = server.listen();
    net.end().fails(Op::connect(&listener.address).timeout(MOMENT), ErrorKind::TimedOut);
    let hasty = net.end_with(|config| config.handshake_timeout = MOMENT);
    hasty.fails(Op::connect(&listener.address), ErrorKind::TimedOut);
}

fn connect_is_cancelled(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let listener = server.listen();
    let connect = client.submit(Op::connect(&listener.address));
    let knocking = server.next(listener.ticket).incoming().connection;
    client.cancel(connect);
    net.until("the server forgets it", || server.client.connection_info(knocking).is_err());
    assert!(server.run(Op::accept(knocking)).result.is_err());
    client.cancel(client.push(Op::connect(&listener.address)));
}

fn accepting_side_may_speak_first(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let (listener, inbox) = (server.listen(), client.watch(Op::receive()));
    let connect = client.submit(Op::connect(&listener.address));
    let knocking = server.next(listener.ticket).incoming().connection;
    let bytes = Bytes::new(20 * KIB, 0);
    client.pause();
    server.run(Op::accept(knocking)).connected();
    server.submit(Op::send(knocking).body(server.buf(bytes)));
    client.resume();
    let greeting = client.next(inbox).message().carrying(bytes);
    assert!(client.has(connect), "a message came before its connection");
    assert_eq!(client.finish(connect).connected().connection, greeting.connection);
}

fn client_connects_to_itself(net: &Net) {
    let end = net.end();
    let (dialled, accepted) = end.connect(&end, &end.listen());
    let side = Side::new(end, dialled);
    side.exchange(&side.on(accepted), 300 * KIB, 300 * KIB);
}

/// A reactor polls one connection, a few, and many in different ways.
fn calls_keep_to_their_connections(net: &Net) {
    let (a, b) = net.pair();
    let listener = b.listen();
    let mut pairs = vec![(a.on(a.connection), b.on(b.connection))];
    for _ in 0..4 {
        let (dialled, accepted) = a.connect(&b, &listener);
        pairs.push((a.on(dialled), b.on(accepted)));
        pairs.iter().chain(&pairs).for_each(|(a, b)| a.ping(b));
    }
}

fn connections_have_a_limit(net: &Net) {
    let (roomy, narrow) = (net.end(), net.end_with(|config| config.max_connections = 2));
    let (roomy_listener, narrow_listener) = (roomy.listen(), narrow.listen());
    let (_, first) = roomy.connect(&narrow, &narrow_listener);
    narrow.connect(&roomy, &roomy_listener);
    for (end, listener) in [(&roomy, &narrow_listener), (&narrow, &roomy_listener)] {
        let error = end.refuses(Op::connect(&listener.address), ErrorKind::LimitReached).error;
        assert!(error.to_string().contains("max_connections"), "{error}");
    }
    narrow.run(Op::close(first)).done();
    roomy.connect(&narrow, &narrow_listener);
}

fn stale_and_foreign_handles_are_unknown(net: &Net) {
    let (a, b) = net.pair();
    let stale = a.connection;
    a.run(Op::close(stale)).done();
    b.receive().disconnected();
    let (dialled, accepted) = a.connect(&b, &b.listen());
    let (a, b) = (a.on(dialled), b.on(accepted));
    let handle = verbring::RegionHandle::from_bits(1);

    for wrong in [stale, b.connection, Connection::from_bits(a.connection.to_bits() + 1)] {
        let with_buffers = [
            Op::call(wrong).body(a.alloc(7)),
            Op::send(wrong).body(a.alloc(7)),
            Op::read(wrong, handle, 0, a.alloc(7)),
            Op::write(wrong, handle, 0, a.alloc(7)),
            Op::expose(wrong, a.alloc(7), Rights::ALL),
        ];
        for op in with_buffers {
            let refused = a.refuses(op, ErrorKind::UnknownConnection);
            assert_eq!(refused.sent.len() + refused.destination.len(), 7);
        }
        for op in [Op::close, Op::accept, Op::reject, Op::receive_from, Op::cancel_all_on] {
            a.refuses(op(wrong), ErrorKind::UnknownConnection);
        }
        a.refuses(Op::fetch_add(wrong, handle, 0, 1), ErrorKind::UnknownConnection);
        let unknown = a.client.connection_info(wrong).unwrap_err();
        assert_eq!(unknown.kind(), ErrorKind::UnknownConnection);
    }
    a.refuses(Op::call(Connection::NONE), ErrorKind::UnknownConnection);
    a.ping(&b);
}

fn request_dies_with_its_connection(net: &Net) {
    let (a, b) = net.pair();
    a.submit(a.call());
    let request = b.receive().request();
    a.refuses(Op::reply(request), ErrorKind::UnknownConnection);
    a.fails(Op::close(a.connection).timeout(MOMENT), ErrorKind::TimedOut);
    b.receive().disconnected();
    assert!(b.client.is_cancelled(request));

    let (dialled, accepted) = a.connect(&b, &b.listen());
    let call = a.submit(Op::call(dialled));
    let fresh = b.receive().request();
    assert_eq!(fresh.connection(), accepted);
    assert!(b.run(Op::reply(request).header(b"stale")).result.is_err());
    b.run(Op::reply(fresh).header(b"fresh")).done();
    assert_eq!(&*a.finish(call).header, b"fresh");
}

fn close_delivers_what_was_sent(net: &Net) {
    for dialler_closes in [true, false] {
        let (a, b) = net.pair_with(|config| config.credits = 2);
        let (closer, other) = if dialler_closes { (a, b) } else { (b, a) };
        let all = [1, 300 * KIB, 0, 9 * KIB, 100, 100, 100, 100].map(|len| Bytes::new(len, len));
        let sends = all.map(|bytes| closer.push(closer.send().body(closer.buf(bytes))));
        let close = closer.submit(Op::close(closer.connection));
        for (bytes, send) in all.into_iter().zip(sends) {
            other.receive().message().carrying(bytes);
            closer.finish(send).done();
        }
        let last = other.receive();
        assert_eq!(last.connection, other.connection);
        assert_eq!(last.disconnected().kind(), ErrorKind::Closed);
        closer.finish(close).done();
        assert!(!closer.has(closer.inbox), "this side's own close was reported as an event");
        other.finds_gone(other.connection);
    }
}

fn close_waits_for_calls_under_way(net: &Net) {
    let (a, b) = net.pair();
    let (outgoing, incoming) = (a.submit(a.call()), b.submit(b.call()));
    let (theirs, ours) = (b.receive().request(), a.receive().request());
    let close = a.submit(Op::close(a.connection));
    a.refuses(a.call(), ErrorKind::Closed);
    net.pass(MOMENT);
    assert!(!a.has(close));

    let answer = Bytes::new(100 * KIB, 0);
    a.answer(ours, answer);
    b.finish(incoming).carrying(answer);
    b.answer(theirs, answer);
    a.finish(outgoing).carrying(answer);
    a.finish(close).done();
    assert_eq!(b.receive().disconnected().kind(), ErrorKind::Closed);
}

fn cut_an_unanswered_call(a: &Side<'_>, b: &Side<'_>, close: Op<'_>) {
    let call = a.submit(a.call().body(a.alloc(20 * KIB)));
    b.receive().request();
    a.fails(close, ErrorKind::TimedOut);
    a.finish(call).cut_short();
    a.finds_gone(a.connection);
    b.receive().disconnected();
}

fn close_cuts_at_its_timeout(net: &Net) {
    let (a, b) = net.pair();
    cut_an_unanswered_call(&a, &b, Op::close(a.connection).timeout(MOMENT));
}

fn close_without_a_timeout_cuts_after_the_grace(net: &Net) {
    let (a, b) = Side::join(net.end_with(|config| config.grace = MOMENT), net.end());
    cut_an_unanswered_call(&a, &b, Op::close(a.connection));
}

fn both_ends_close_at_once(net: &Net) {
    let (a, b) = net.pair();
    let closes = [&a, &b].map(|side| (side, side.push(Op::close(side.connection))));
    for (side, close) in closes {
        // One close may be over before the other is taken.
        if let Err(error) = side.finish(close).result {
            assert_eq!(error.kind(), ErrorKind::UnknownConnection);
            assert_eq!(side.receive().disconnected().kind(), ErrorKind::Closed);
        }
    }
}

fn shutdown_closes_everything(net: &Net) {
    let (a, b) = net.pair();
    let other_ring = b.sibling();
    let listener = other_ring.listen();
    a.connect(&other_ring, &listener);
    let call = b.submit(b.call());
    let request = a.receive().request();

    let shutdown = b.submit(Op::shutdown());
    assert!(other_ring.finish(listener.ticket).result.is_err());
    assert_eq!(a.receive().disconnected().kind(), ErrorKind::Closed);
    assert!(!b.has(shutdown));
    a.answer(request, Bytes::new(9 * KIB, 0));
    b.finish(call).reply(9 * KIB);
    b.finish(shutdown).done();
    b.finish(b.inbox);
    assert_eq!(a.receive().disconnected().kind(), ErrorKind::Closed);
    assert_eq!(b.stats().connections, []);
}

fn vanished_peer_fails_what_was_under_way(net: &Net) {
    let (a, b) = net.pair();
    let call = a.submit(a.call().body(a.alloc(100 * KIB)).destination(a.alloc(100)));
    b.receive().request();
    b.end.vanish();
    let why = a.finish(call).cut_short();
    assert!(matches!(why, ErrorKind::Closed | ErrorKind::PeerLost), "{why:?}");
    assert_eq!(a.receive().disconnected().kind(), why);
}

fn idle_connection_outlasts_its_keepalive(net: &Net) {
    let keepalive = net.setup.shortest_safe_keepalive();
    let (a, b) = Side::join(net.end_with(|config| config.keepalive = keepalive), net.end());
    net.pass(keepalive * 3 / 2);
    b.ping(&a);
}

fn connect_takes_the_place_of_one_that_is_leaving(net: &Net) {
    let (client, server) = (net.end_with(|config| config.max_connections = 1), net.end());
    let (listener, inbox) = (server.listen(), server.start_receive(Op::receive()));
    let connect = || Op::connect(&listener.address);
    let (mut old, _) = client.connect(&server, &listener);
    for timeout in [None, Some(Duration::ZERO), None] {
        let close = client.push(Op::close(old).timeout(timeout));
        let next = client.submit(connect());
        server.accept(&listener);
        old = client.finish(next).connected().connection;
        client.finish(close);
        server.next(inbox).disconnected();
        client.refuses(connect(), ErrorKind::LimitReached);
    }
}
