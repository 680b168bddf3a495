//! One call to many replicas.

use crate::support::{Bytes, End, Expect, KIB, MOMENT, Net, Setup, Side, file_on_disk};
use std::os::fd::AsFd;
use std::time::Duration;
use verbring::{
    Completion, Connection, ErrorKind, Event, Flush, MAX_REPLICAS, Op, Outcome, RegionHandle,
    Request, Tally,
};

cases! {
    every_replica_gets_the_one_buffer,
    quorum_does_not_wait_for_the_rest,
    quorum_is_given_up_once_it_cannot_be_had,
    deadline_and_cancel_cover_every_replica,
    replicas_have_a_limit,
    every_replica_is_reported_if_asked,
    ring_that_late_calls_fill_leaves_a_completion_to_wait_for,
    operations_wait_for_late_calls_in_order,
    close_follows_what_waits_for_late_calls,
    what_waits_for_late_calls_keeps_to_its_bounds,
    cancel_reaches_a_close_that_follows,
    file_whose_addition_ends_without_a_slot_is_unmapped,
    short_timeout_is_kept_behind_late_calls if Setup::is_simulated,
    close_passes_what_waits_after_half_its_time if Setup::is_simulated,
}

fn replicas<'net>(client: &End<'net>) -> ([Connection; 3], [Side<'net>; 3]) {
    let mut connections = [Connection::NONE; 3];
    let servers = connections.each_mut().map(|connection| {
        let server = client.net.end();
        let (dialled, accepted) = client.connect(&server, &server.listen());
        *connection = dialled;
        Side::new(server, accepted)
    });
    (connections, servers)
}

#[track_caller]
fn tally(completion: &Completion) -> Tally {
    let Ok(Event::Quorum(tally)) = completion.result else { panic!("no quorum: {completion:?}") };
    tally
}

fn every_replica_gets_the_one_buffer(net: &Net) {
    let client = net.end();
    let (connections, servers) = replicas(&client);
    for bytes in [Bytes::new(100, 0), Bytes::new(300 * KIB, 1)] {
        let body = client.buf(bytes);
        let in_use = client.client.pool().in_use();
        let call = client.submit(Op::fan_out(&connections, 3).header(b"put").body(body));
        assert_eq!(client.client.pool().in_use(), in_use);
        for (nth, server) in servers.iter().enumerate().rev() {
            let request = server.receive().carrying(bytes);
            assert_eq!(&*request.header, b"put");
            let answer = Bytes::new(nth * 5 * KIB, nth);
            server.answer(request.request(), answer);
            let reply = client.next(call).reply(answer.len).carrying(answer);
            assert_eq!((reply.connection, reply.more), (connections[nth], true));
        }
        let quorum = client.finish(call);
        assert_eq!((tally(&quorum).replied(), tally(&quorum).failed()), (0b111, 0));
        bytes.check(&quorum.sent_buf());
    }
}

fn quorum_does_not_wait_for_the_rest(net: &Net) {
    let client = net.end();
    let (connections, servers) = replicas(&client);
    servers[1].cancel(servers[1].inbox);
    let bytes = Bytes::new(300 * KIB, 0);
    let call = client.submit(Op::fan_out(&connections, 2).body(client.buf(bytes)));
    for server in [&servers[0], &servers[2]] {
        server.run(Op::reply(server.receive().request())).done();
        client.next(call).reply(0);
    }
    let quorum = client.finish(call);
    assert_eq!(tally(&quorum).replied(), 0b101);
    assert!(quorum.sent.is_empty(), "the buffer came back while a replica had not answered");

    let _refilled = client.refill(0xee);
    let laggard = Side::new(servers[1].end.clone(), servers[1].connection);
    laggard.answer(laggard.receive().carrying(bytes).request(), Bytes::new(9 * KIB, 1));
}

fn quorum_is_given_up_once_it_cannot_be_had(net: &Net) {
    let client = net.end();
    let (connections, servers) = replicas(&client);
    client.run(Op::close(connections[1])).done();

    let call = client.submit(Op::fan_out(&connections, 2));
    let gone = client.next(call).failed(ErrorKind::UnknownConnection, Outcome::NotSent);
    assert_eq!(gone.connection, connections[1]);
    for server in [&servers[0], &servers[2]] {
        server.run(Op::reply(server.receive().request())).done();
        client.next(call).reply(0);
    }
    let quorum = tally(&client.finish(call));
    assert_eq!((quorum.replied(), quorum.failed()), (0b101, 0b010));

    let call = client.submit(Op::fan_out(&connections[..2], 2));
    client.next(call).failed(ErrorKind::UnknownConnection, Outcome::NotSent);
    client.finish(call).failed(ErrorKind::NoQuorum, Outcome::Unknown);
    servers[0].run(Op::reply(servers[0].receive().request())).done();

    let call = client.submit(Op::fan_out(&connections[1..2], 1).body(client.alloc(7)));
    client.next(call);
    let none = client.finish(call).failed(ErrorKind::NoQuorum, Outcome::NotSent);
    assert_eq!(none.sent.len(), 7);
}

fn deadline_and_cancel_cover_every_replica(net: &Net) {
    let client = net.end();
    let (connections, servers) = replicas(&client);
    let expect_all = |call, kind| {
        for _ in connections {
            assert_eq!(client.next(call).result.unwrap_err().kind(), kind);
        }
        assert_eq!(client.finish(call).result.unwrap_err().kind(), ErrorKind::NoQuorum);
    };

    let call = client.submit(Op::fan_out(&connections, 1).body(client.alloc(20 * KIB)));
    let requests = servers.each_ref().map(|server| server.receive().request());
    assert_eq!(client.run(Op::cancel(call)).value(), 3);
    expect_all(call, ErrorKind::Cancelled);
    for (server, request) in servers.iter().zip(requests) {
        net.until("the replica hears of it", || server.client.is_cancelled(request));
    }
    expect_all(client.submit(Op::fan_out(&connections, 1).timeout(MOMENT)), ErrorKind::TimedOut);
}

fn every_replica_is_reported_if_asked(net: &Net) {
    let client = net.end();
    let (connections, servers) = replicas(&client);
    client.refuses(Op::call(connections[0]).every_replica(), ErrorKind::InvalidInput);
    let bytes = Bytes::new(30 * KIB, 0);
    for (needed, is_quorum) in [(1, true), (3, false)] {
        let call = client
            .submit(Op::fan_out(&connections, needed).every_replica().body(client.buf(bytes)));
        for (nth, server) in servers.iter().enumerate() {
            let request = server.receive().request();
            server.run(if nth == 1 { Op::fail(request) } else { Op::reply(request) }).done();
            let outcome = client.next(call);
            assert_eq!((outcome.connection, outcome.result.is_ok()), (connections[nth], nth != 1));
            if nth == usize::from(!is_quorum) {
                let verdict = client.next(call);
                assert_eq!((verdict.connection, verdict.more), (Connection::NONE, true));
                assert_eq!(verdict.result.is_ok(), is_quorum);
            }
        }
        let last = client.finish(call);
        match &last.result {
            Ok(_) => assert_eq!((tally(&last).replied(), tally(&last).failed()), (0b101, 0b010)),
            Err(error) => assert_eq!((error.kind(), is_quorum), (ErrorKind::NoQuorum, false)),
        }
        bytes.check(&last.sent_buf());
    }
}

fn replicas_have_a_limit(net: &Net) {
    let (a, b) = net.pair();
    let many = [a.connection; MAX_REPLICAS + 1];
    for (replicas, needed) in [(&many[..], 1), (&many[..2], 0), (&many[..2], 3), (&[], 0)] {
        let op = Op::fan_out(replicas, needed).body(a.alloc(7));
        assert_eq!(a.refuses(op, ErrorKind::InvalidInput).sent.len(), 7);
    }
    let call = a.submit(Op::fan_out(&many[1..], MAX_REPLICAS));
    for _ in 0..MAX_REPLICAS {
        b.run(Op::reply(b.receive().request())).done();
        a.next(call).reply(0);
    }
    assert_eq!(tally(&a.finish(call)).replied(), u32::MAX);
}

/// Leaves all but one of a ring's slots to calls that a laggard has yet to answer, and their fan-outs.
fn fill_with_late_calls(net: &Net) -> (End<'_>, [Connection; 3], [Side<'_>; 3], Vec<Request>) {
    let client = net.end_with(|config| config.ring_depth = 8);
    let (connections, servers) = replicas(&client);
    let mut late = Vec::new();
    for laggards in [1, 1, 2] {
        let to = [connections[0], connections[1], connections[1]];
        let call = client.submit(Op::fan_out(&to[..=laggards], 1));
        late.extend((0..laggards).map(|_| servers[1].receive().request()));
        servers[0].run(Op::reply(servers[0].receive().request())).done();
        client.next(call).reply(0);
        tally(&client.finish(call));
    }
    (client, connections, servers, late)
}

fn ring_that_late_calls_fill_leaves_a_completion_to_wait_for(net: &Net) {
    let (client, connections, servers, late) = fill_with_late_calls(net);
    let op = || Op::fan_out(&connections[..1], 1);
    assert!(client.with_ring(|ring| ring.has_room(&op())));
    let waiting = client.submit(op().timeout(MOMENT).body(client.alloc(7)));
    let expired = client.next(waiting).failed(ErrorKind::TimedOut, Outcome::NotSent);
    assert_eq!(expired.connection, connections[0]);
    assert_eq!(client.finish(waiting).failed(ErrorKind::NoQuorum, Outcome::NotSent).sent.len(), 7);

    let waiting = client.submit(Op::fan_out(&connections[..2], 1));
    assert_eq!(client.run(Op::cancel(waiting)).value(), 2);
    (0..2).for_each(|_| _ = client.next(waiting).failed(ErrorKind::Cancelled, Outcome::NotSent));
    client.finish(waiting).failed(ErrorKind::NoQuorum, Outcome::NotSent);

    let waiting = [(); 4].map(|()| client.submit(op()));
    assert!(!client.with_ring(|ring| ring.has_room(&Op::nop())));
    client.refuses(Op::nop(), ErrorKind::RingFull);
    answer(&servers[1], late);
    for waiting in waiting {
        servers[0].run(Op::reply(servers[0].receive().request())).done();
        client.next(waiting).reply(0);
        tally(&client.finish(waiting));
    }
}

fn answer(server: &Side, requests: Vec<Request>) {
    requests.into_iter().for_each(|request| _ = server.run(Op::reply(request)).done());
}

fn operations_wait_for_late_calls_in_order(net: &Net) {
    let (client, connections, servers, late) = fill_with_late_calls(net);
    let first = client.submit(Op::fan_out(&connections[2..], 1).header(b"first"));
    // The one slot that is free would do for this.
    let second = client.submit(Op::call(connections[2]).header(b"second"));
    net.pass(MOMENT);
    answer(&servers[1], late);
    for header in [&b"first"[..], b"second"] {
        let received = servers[2].receive();
        assert_eq!(&*received.header, header);
        servers[2].run(Op::reply(received.request())).done();
    }
    client.next(first).reply(0);
    tally(&client.finish(first));
    client.finish(second).reply(0);
}

fn close_follows_what_waits_for_late_calls(net: &Net) {
    for closes_all in [false, true] {
        let (client, connections, servers, mut late) = fill_with_late_calls(net);
        let last = client.submit(Op::call(connections[1]));
        late.push(servers[1].receive().request());
        let send = client.submit(Op::send(connections[2]).header(b"farewell"));
        let close =
            client.submit(if closes_all { Op::shutdown() } else { Op::close(connections[2]) });
        net.pass(MOMENT);
        answer(&servers[1], late);
        client.finish(last).reply(0);
        client.finish(send).done();
        assert_eq!(&*servers[2].receive().header, b"farewell");
        client.finish(close).done();
    }
}

fn close_passes_what_waits_after_half_its_time(net: &Net) {
    let (client, connections, servers, mut late) = fill_with_late_calls(net);
    let last = client.submit(Op::call(connections[1]));
    late.push(servers[1].receive().request());
    let send = client.submit(Op::send(connections[2]));
    client.run(Op::close(connections[2]).timeout(10 * MOMENT)).done();
    answer(&servers[1], late);
    client.finish(last).reply(0);
    client.finish(send).failed(ErrorKind::UnknownConnection, Outcome::NotSent);
}

fn cancel_reaches_a_close_that_follows(net: &Net) {
    let (client, connections, servers, _late) = fill_with_late_calls(net);
    let last = client.submit(Op::call(connections[1]));
    servers[1].receive().request();
    let call = client.submit(Op::call(connections[1]));
    let close = client.submit(Op::close(connections[1]));
    assert_eq!(client.run(Op::cancel(close)).value(), 1);
    assert_eq!(client.finish(close).result.unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(client.finish(last).result.is_err() && client.finish(call).result.is_err());
}

fn what_waits_for_late_calls_keeps_to_its_bounds(net: &Net) {
    let (client, connections, servers, mut late) = fill_with_late_calls(net);
    let last = client.submit(Op::call(connections[1]));
    late.push(servers[1].receive().request());
    let allocations = [(); 2].map(|()| client.submit(Op::alloc(1)));
    client.refuses(Op::alloc(1), ErrorKind::RingFull);
    let (to, region) = (connections[2], RegionHandle::from_bits(1));
    let write = client.submit(Op::write(to, region, 0, client.alloc(1)));
    let flush = || Op::flush(to, region, 0, 1, Flush::Visible).within_level(0);
    let flushes = Vec::from_iter((0..100).map_while(|_| client.try_submit(flush()).ok()));
    assert!((1..100).contains(&flushes.len()));
    answer(&servers[1], late);
    client.finish(last).reply(0);
    allocations.into_iter().for_each(|it| drop(client.finish(it).done()));
    for ticket in flushes.into_iter().chain([write]) {
        client.finish(ticket).failed(ErrorKind::UnknownRegion, Outcome::NotSent);
    }
}

fn file_whose_addition_ends_without_a_slot_is_unmapped(net: &Net) {
    let (client, connections, servers, late) = fill_with_late_calls(net);
    let first = client.submit(Op::fan_out(&connections[2..], 1));
    let file = file_on_disk(Bytes::new(4 * KIB, 0));
    // More often than there are ids for memory.
    for _ in 0..70 {
        let addition = Op::add_file(file.as_fd()).timeout(Duration::from_millis(1));
        client.fails(addition, ErrorKind::TimedOut);
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains(file.path().to_str().unwrap()));
    client.cancel(client.submit(Op::nop())).failed(ErrorKind::Cancelled, Outcome::NotSent);
    assert_eq!(client.stats().failed, 71);
    answer(&servers[1], late);
    answer(&servers[2], vec![servers[2].receive().request()]);
    client.next(first).reply(0);
    tally(&client.finish(first));
}

fn short_timeout_is_kept_behind_late_calls(net: &Net) {
    let (client, connections, servers, late) = fill_with_late_calls(net);
    let first = client.submit(Op::fan_out(&connections[2..], 1));
    let (start, timeout) = (net.now(), Duration::from_millis(1));
    client.run(Op::nop().timeout(timeout)).failed(ErrorKind::TimedOut, Outcome::NotSent);
    assert!(net.now() - start < 5 * timeout);
    answer(&servers[1], late);
    answer(&servers[2], vec![servers[2].receive().request()]);
    client.next(first).reply(0);
    tally(&client.finish(first));
}
