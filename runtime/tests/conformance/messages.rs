//! Calls, replies and one-way messages.

use crate::support::{Bytes, Expect, KIB, Link, MAX_MESSAGE, MIB, MOMENT, Net, PAGE, SMALL, Side};
use std::time::Duration;
use verbring::{
    BulkPath, Config, Connection, ErrorKind, MAX_HEADER, Op, Outcome, Request, Transport,
};

cases! {
    nop_completes,
    timed_operation_reports_its_time,
    connection_reports_its_link,
    reported_bulk_path_is_used if |setup| !setup.all_paths,
    one_cautious_end_keeps_its_memory_closed,
    calls_of_every_size,
    messages_of_every_size,
    headers_of_every_length,
    sizes_over_the_limit_are_refused,
    ends_agree_on_the_lower_limit,
    sheepdog_inode_passes_on_defaults,
    replies_come_in_any_order,
    only_the_first_reply_counts,
    messages_keep_their_order,
    small_call_overtakes_a_large_one,
    receipt_waits_for_the_receive,
    received_buffer_is_sent_on,
    options_that_mean_nothing_are_refused,
}

/// Either side of each size at which a message takes another way.
fn sizes() -> impl Iterator<Item = usize> {
    let edges = [1, PAGE, SMALL, 256 * KIB].into_iter().flat_map(|at| [at - 1, at, at + 1]);
    edges.chain([MAX_MESSAGE - 1, MAX_MESSAGE])
}

fn nop_completes(net: &Net) {
    let end = net.end();
    assert_eq!(end.run(Op::nop()).done().connection, Connection::NONE);
    let batch: Vec<_> = (0..20).map(|_| end.push(Op::nop())).collect();
    for nop in batch {
        end.finish(nop).done();
    }
}

fn timed_operation_reports_its_time(net: &Net) {
    let (a, b) = net.pair();
    let call = a.submit(a.call().record_timing());
    let request = b.receive().request();
    net.pass(MOMENT);
    b.run(Op::reply(request)).done();
    a.finish(call).reply(0);
    let timing = a.with_ring(|ring| ring.timing());
    assert!(timing.in_flight >= MOMENT / 2, "{timing:?}");
    assert!(timing.in_flight < Duration::from_secs(600), "{timing:?}");
}

fn connection_reports_its_link(net: &Net) {
    net.both_ways(|side, _| {
        let info = side.info(side.connection);
        assert_eq!(info.transport, net.setup.transport());
        assert_eq!(info.bulk_path, net.setup.bulk_path());
        assert_eq!(info.shared_receive_queue, net.setup.has_shared_receive_queue());
        assert_eq!(info.device.is_empty(), info.transport != Transport::Rdma);
        assert_eq!((info.max_message, &*info.passed_over), (MAX_MESSAGE, ""));
        if !matches!(net.setup.link, Link::Rdma(_)) {
            assert_eq!(info.ece.is_some(), net.setup.has_ece());
        }
        assert_eq!(side.connection_stats(side.connection).info, info);
    });
}

/// Sends a large message, and checks that it went the way that the sender reports.
fn send_by(path: BulkPath, from: &Side<'_>, to: &Side<'_>) {
    assert_eq!(from.info(from.connection).bulk_path, path);
    let (bytes, before) = (Bytes::new(300 * KIB, 0), to.connection_stats(to.connection).traffic);
    from.run(from.send().body(from.buf(bytes))).done();
    to.receive().message().carrying(bytes);
    let (after, len) = (to.connection_stats(to.connection).traffic, bytes.len as u64);
    let direct = after.direct_bytes - before.direct_bytes;
    let fragments = after.fragment_bytes - before.fragment_bytes;
    assert_eq!((direct, fragments), if path == BulkPath::Fragments { (0, len) } else { (len, 0) });
    assert_eq!(after.messages_received - before.messages_received, 1);
    assert_eq!(after.bytes_received - before.bytes_received, len);
    assert_eq!(from.connection_stats(from.connection).traffic.bytes_sent, len);
}

fn reported_bulk_path_is_used(net: &Net) {
    net.both_ways(|from, to| send_by(net.setup.bulk_path(), from, to));
}

fn one_cautious_end_keeps_its_memory_closed(net: &Net) {
    let cautious = net.end_with(|config| config.bulk = verbring::Bulk::Fragments);
    let (cautious, other) = Side::join(cautious, net.end());
    send_by(BulkPath::Fragments, &cautious, &other);
    send_by(other.info(other.connection).bulk_path, &other, &cautious);
}

fn calls_of_every_size(net: &Net) {
    let (a, b) = net.pair();
    for size in sizes() {
        a.exchange(&b, size, size);
    }
    for (request, reply) in [(0, 300 * KIB), (300 * KIB, 0), (SMALL, SMALL + 1), (SMALL + 1, 1)] {
        b.exchange(&a, request, reply);
    }
}

fn messages_of_every_size(net: &Net) {
    let (a, b) = net.pair();
    for size in sizes() {
        let bytes = Bytes::new(size, size);
        let send = b.submit(b.send().body(b.buf(bytes)));
        assert_eq!(a.receive().message().carrying(bytes).connection, a.connection);
        bytes.check(&b.finish(send).done().sent_buf());
    }
}

fn headers_of_every_length(net: &Net) {
    let (a, b) = net.pair();
    let lengths = [0, 1, 7, 8, 9, 48, MAX_HEADER - 1, MAX_HEADER];
    for (len, body_len) in lengths.into_iter().flat_map(|len| [(len, 0), (len, SMALL), (len, 9000)])
    {
        let (there, back) = (Bytes::new(len, 1), Bytes::new(MAX_HEADER - len, 2));
        let body = Bytes::new(body_len, 3);
        let call = a.submit(a.call().header(&there.to_vec()).body(a.buf(body)));
        let request = b.receive().carrying(body);
        there.check(&request.header);
        b.run(Op::reply(request.request()).header(&back.to_vec()).body(request.body)).done();
        back.check(&a.finish(call).reply(body_len).carrying(body).header);
    }
    a.run(a.send().header(b"one way")).done();
    assert_eq!(&*b.receive().message().header, b"one way");
}

fn sizes_over_the_limit_are_refused(net: &Net) {
    let (a, b) = net.pair();
    let over = MAX_MESSAGE + 1;
    for op in [a.call(), a.send()] {
        assert_eq!(a.refuses(op.body(a.alloc(over)), ErrorKind::TooLarge).sent.len(), over);
    }
    let header = [0; MAX_HEADER + 1];
    let refused = a.refuses(a.call().header(&header).body(a.alloc(9)), ErrorKind::TooLarge);
    assert_eq!(refused.sent.len(), 9);

    let call = a.submit(a.call());
    let request = b.receive().request();
    b.refuses(Op::reply(request).body(b.alloc(over)), ErrorKind::TooLarge);
    a.finish(call).failed(ErrorKind::TooLarge, Outcome::Unknown);
}

fn ends_agree_on_the_lower_limit(net: &Net) {
    let lower = 100_000;
    let (a, b) = Side::join(net.end(), net.end_with(|config| config.max_message = lower));
    for (from, to) in [(&a, &b), (&b, &a)] {
        assert_eq!(from.info(from.connection).max_message, lower);
        from.refuses(from.call().body(from.alloc(lower + 1)), ErrorKind::TooLarge);
        from.exchange(to, lower, lower);
    }
}

fn sheepdog_inode_passes_on_defaults(net: &Net) {
    let (a, b) = net.pair_with(|config| {
        let mut defaults = Config::default();
        net.setup.choose_path(&mut defaults);
        // An emulated host may stall for longer than the default allows.
        defaults.keepalive = config.keepalive;
        *config = defaults;
    });
    assert_eq!(a.info(a.connection).max_message, 16 * MIB);
    a.exchange(&b, 12_587_576, 12_587_576);
}

fn replies_come_in_any_order(net: &Net) {
    let (a, b) = net.pair();
    let answer = |nth: u8| Bytes::new(usize::from(nth) * 1500, nth.into());
    let calls: Vec<_> = (0..12).map(|nth| a.submit(a.call().header(&[nth]))).collect();
    let requests: Vec<_> = calls.iter().map(|_| b.receive()).collect();
    for arrived in requests.iter().rev() {
        let nth = arrived.header[0];
        b.answer(Request::from_bits(arrived.request().to_bits()), answer(nth));
        a.finish(calls[usize::from(nth)]).carrying(answer(nth));
    }
}

fn only_the_first_reply_counts(net: &Net) {
    let (a, b) = net.pair();
    for len in [10, 100 * KIB] {
        let first = a.submit(a.call());
        let answered = b.receive().request();
        b.answer(answered, Bytes::new(len, 1));
        a.finish(first).carrying(Bytes::new(len, 1));

        // It takes the first call's slot.
        let second = a.submit(a.call());
        let request = b.receive().request();
        b.run(Op::reply(answered).body(b.buf(Bytes::new(len, 2))));
        b.answer(request, Bytes::new(len, 3));
        a.finish(second).carrying(Bytes::new(len, 3));
    }
}

fn messages_keep_their_order(net: &Net) {
    net.both_ways(|from, to| {
        let sizes = [300 * KIB, 1, 0, SMALL + 1, SMALL, 40 * KIB, 64, 64].into_iter().cycle();
        let all: Vec<_> = sizes.zip(0..24).map(|(len, nth)| Bytes::new(len, nth)).collect();
        for &bytes in &all {
            from.push(from.send().body(from.buf(bytes)));
        }
        for &bytes in &all {
            to.receive().message().carrying(bytes);
        }
        from.run(from.send().receipt()).done();
        to.receive().message();
        from.discard_completions();
    });
}

fn small_call_overtakes_a_large_one(net: &Net) {
    let (a, b) = net.pair_with(|config| config.receive_bytes = 2 * MAX_MESSAGE);
    // While this is held, the next large request finds no room.
    a.submit(a.send().body(a.alloc(MAX_MESSAGE)));
    let held = b.receive().message();
    let large = a.submit(a.call().body(a.buf(Bytes::new(MAX_MESSAGE, 0))));
    a.ping(&b);
    drop(held);
    b.run(Op::reply(b.receive().carrying(Bytes::new(MAX_MESSAGE, 0)).request())).done();
    a.finish(large).reply(0);
}

fn receipt_waits_for_the_receive(net: &Net) {
    let (a, b) = (net.end(), net.end());
    let (connection, _) = a.connect(&b, &b.listen());
    for bytes in [Bytes::new(0, 0), Bytes::new(100, 1), Bytes::new(100 * KIB, 2)] {
        let send = a.submit(Op::send(connection).body(a.buf(bytes)).receipt());
        net.pass(MOMENT);
        assert!(!a.has(send), "the receipt came while the peer had no receive");
        let inbox = b.watch(Op::receive());
        bytes.check(&a.finish(send).done().sent_buf());
        b.next(inbox).message().carrying(bytes);
        b.cancel(inbox);
    }
}

fn received_buffer_is_sent_on(net: &Net) {
    let (source, relay) = net.pair();
    let sink = net.end();
    let (onward, accepted) = relay.connect(&sink, &sink.listen());
    let sink = Side::new(sink, accepted);
    for bytes in [Bytes::new(100, 0), Bytes::new(300 * KIB, 1)] {
        source.run(source.send().body(source.buf(bytes))).done();
        let in_use = relay.client.pool().in_use();
        let send = relay.submit(Op::send(onward).body(relay.receive().body));
        assert_eq!(relay.client.pool().in_use(), in_use);
        sink.receive().message().carrying(bytes);
        bytes.check(&relay.finish(send).done().sent_buf());
    }
}

fn options_that_mean_nothing_are_refused(net: &Net) {
    let (a, b) = net.pair();
    let address = a.any_address();
    for op in [
        Op::nop().receipt(),
        Op::nop().header(b"x"),
        Op::nop().body(a.alloc(1)),
        a.call().receipt(),
        a.call().reconnect(),
        a.send().group(),
        a.send().destination(a.alloc(1)),
        Op::listen(&address).reconnect(),
        Op::connect(&address).group(),
        Op::connect(&address).body(a.alloc(1)),
        Op::close(a.connection).header(b"x"),
    ] {
        a.refuses(op, ErrorKind::InvalidInput);
    }
    a.ping(&b);
}
