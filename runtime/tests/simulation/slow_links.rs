//! Transfers that take longer than `grace`, between peers that are both healthy.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MIB, Side};
use crate::{SECOND, on_every_profile};
use verbring::sim::Fault;
use verbring::{Bulk, Config, ErrorKind, Op, Outcome, Rights};

#[test]
fn a_reply_waits_for_the_room_that_earlier_ones_are_still_filling() {
    on_every_profile(|net| {
        let (a, b) = net.pair_with(|config| config.grace = SECOND);
        let (calls, body) = ([(); 4].map(|()| a.submit(a.call())), b.alloc(MAX_MESSAGE).share());
        let requests = calls.map(|_| b.receive().request());
        [&a, &b].into_iter().for_each(|side| side.inject(Fault::Bandwidth(100 << 10)));
        requests.into_iter().for_each(|it| _ = b.submit(Op::reply(it).body(body.clone())));
        calls.into_iter().for_each(|call| _ = a.finish(call).reply(MAX_MESSAGE));
    });
}

#[test]
fn an_offer_waits_for_the_destination_that_an_earlier_one_is_still_filling() {
    on_every_profile(|net| {
        let (a, b) = net.pair_with(|config| config.grace = SECOND);
        let (calls, body) =
            ([(); 2].map(|()| a.submit(a.call().placing())), b.alloc(MAX_MESSAGE).share());
        let requests = calls.map(|_| b.receive().request());
        [&a, &b].into_iter().for_each(|side| side.inject(Fault::Bandwidth(300 << 10)));
        requests.into_iter().for_each(|it| _ = b.submit(Op::reply(it).body(body.clone())));
        for call in calls {
            a.run(Op::place(a.next(call).offer(), a.alloc(MAX_MESSAGE))).reply(MAX_MESSAGE);
        }
    });
}

#[test]
fn requests_that_wait_for_a_slow_link_are_no_stall() {
    on_every_profile(|net| {
        let (a, b) = net.pair();
        let listener = b.listen();
        let others = [(); 6].map(|()| a.connect(&b, &listener).0);
        [&a, &b].into_iter().for_each(|side| side.inject(Fault::Bandwidth(2 * MAX_MESSAGE as u64)));
        let body = a.alloc(MAX_MESSAGE).share();
        others.into_iter().for_each(|to| _ = a.submit(Op::send(to).body(body.clone())));
        others.into_iter().for_each(|_| drop(b.next(b.inbox).message()));
        assert_eq!(b.stats().stalls, 0);

        [&a, &b].into_iter().for_each(|side| side.inject(Fault::Bandwidth(100 << 10)));
        (0..2).for_each(|_| _ = a.submit(a.send().body(body.clone())));
        (0..40).for_each(|_| _ = a.submit(a.send()));
        (0..42).for_each(|_| drop(b.receive().message()));
        assert_eq!(b.stats().stalls, 0);
    });
}

#[test]
fn bodies_that_a_nic_has_stopped_filling_leave_room_for_the_others() {
    on_every_profile(|net| {
        let patient = |config: &mut Config| config.ack_timeout = 24;
        let server = net.end_with(|config| {
            patient(config);
            config.receive_bytes = MAX_MESSAGE + 4 * MIB;
        });
        let (cut_off, listener) = (net.end_with(patient), server.listen());
        let connections = [(); 7].map(|()| cut_off.connect(&server, &listener).0);
        let (healthy, server) = Side::join(net.end(), server);
        cut_off.inject(Fault::Bandwidth(16 << 20));
        let body = cut_off.alloc(MAX_MESSAGE).share();
        connections.into_iter().for_each(|to| _ = cut_off.submit(Op::send(to).body(body.clone())));
        net.pass(SECOND / 20);
        cut_off.inject(Fault::LinkDown);
        let start = net.now();
        (0..20).for_each(|_| healthy.exchange(&server, MAX_MESSAGE, 0));
        assert!(net.now() - start < SECOND * 6 / 10, "{:?}", net.now() - start);
        cut_off.inject(Fault::LinkUp);
        connections.into_iter().for_each(|_| drop(server.receive().message()));
    });
}

#[test]
fn a_body_for_which_silent_peers_leave_too_little_keeps_no_other_out() {
    on_every_profile(|net| {
        let server = net.freezable_end(|config| config.receive_bytes = MAX_MESSAGE + 2 * MIB);
        let silent = net.freezable_end(|config| config.bulk = Bulk::Fragments);
        let (long, listener) = (net.end(), server.listen());
        let connections = [(); 6].map(|()| silent.connect(&server, &listener).0);
        let to = long.connect(&server, &listener).0;
        let (short, server) = Side::join(net.end(), server);
        server.freeze();
        let body = silent.alloc(256 * KIB).share();
        connections.into_iter().for_each(|to| _ = silent.submit(Op::send(to).body(body.clone())));
        net.pass(SECOND / 100);
        silent.freeze();
        server.thaw();
        net.pass(SECOND / 100);
        long.submit(Op::send(to).body(long.alloc(MAX_MESSAGE)));
        net.pass(SECOND);
        short.exchange(&server, 256 * KIB, 0);
        silent.thaw();
        (0..7).for_each(|_| drop(server.receive().message()));
    });
}

#[test]
fn a_body_is_not_starved_by_shorter_ones_that_are_always_landing() {
    on_every_profile(|net| {
        let server = net.end_with(|config| config.receive_bytes = MAX_MESSAGE + 4 * MIB);
        let (busy, listener) = (net.end(), server.listen());
        let connections = [(); 7].map(|()| busy.connect(&server, &listener));
        let (other, server) = Side::join(net.end(), server);
        busy.inject(Fault::Bandwidth(256 << 20));
        let body = busy.alloc(256 * KIB).share();
        let send = |to| _ = busy.submit(Op::send(to).body(body.clone()));
        connections.into_iter().cycle().take(28).for_each(|(to, _)| send(to));
        net.pass(SECOND / 1000);
        other.submit(other.send().body(other.alloc(MAX_MESSAGE)));
        let has_come = (0..30).any(|_| {
            let from = server.receive().connection;
            connections.iter().find(|it| it.1 == from).map(|it| send(it.0)).is_none()
        });
        assert!(has_come);
        (0..28).for_each(|_| drop(server.receive().message()));
    });
}

#[test]
fn slow_bodies_keep_no_fast_one_from_the_room_that_is_left() {
    on_every_profile(|net| {
        let server = net.end_with(|config| config.receive_bytes = MAX_MESSAGE + 4 * MIB);
        let (slow, listener) =
            ([(); 4].map(|()| net.end_with(|it| it.bulk = Bulk::Fragments)), server.listen());
        let connections = slow.each_ref().map(|end| end.connect(&server, &listener).0);
        let (fast, server) = Side::join(net.end(), server);
        for (end, to) in slow.iter().zip(connections) {
            // In fragments it is never silent for long.
            end.inject(Fault::Bandwidth(400 << 10));
            end.submit(Op::send(to).body(end.alloc(768 * KIB)));
        }
        net.pass(SECOND * 6 / 10);
        let start = net.now();
        (0..10).for_each(|_| fast.exchange(&server, 512 * KIB, 0));
        assert!(net.now() - start < SECOND / 10);
        (0..4).for_each(|_| drop(server.receive().message()));
    });
}

#[test]
fn a_revoke_ends_long_reads_and_not_their_connection() {
    on_every_profile(|net| {
        let tune = |grace| move |it: &mut Config| (it.grace, it.send_bytes) = (grace, 16 << 20);
        let (a, b) = Side::join(net.end_with(tune(60 * SECOND)), net.end_with(tune(6 * SECOND)));
        let region = b.expose(&a, Bytes::new(MAX_MESSAGE, 0), Rights::ALL);
        [&a, &b].into_iter().for_each(|side| side.inject(Fault::Bandwidth(1 << 20)));
        let read = || Op::read(a.connection, region.handle(), 0, a.alloc(MAX_MESSAGE));
        let reads = [(); 12].map(|()| a.submit(read()));
        net.pass(SECOND / 10);
        b.run(Op::revoke(region)).done();
        let outcomes = reads.map(|read| a.finish(read).result.map(drop).map_err(|it| it.kind()));
        assert_eq!((outcomes[0], outcomes[11]), (Ok(()), Err(ErrorKind::UnknownRegion)));
        a.ping(&b);
    });
}

#[test]
fn a_revoke_ends_the_writes_that_wait_to_be_pulled_and_not_their_connection() {
    on_every_profile(|net| {
        let (a, b) =
            net.pair_with(|config| (config.grace, config.bulk) = (6 * SECOND, Bulk::Fragments));
        let region = b.expose(&a, Bytes::new(MAX_MESSAGE, 0), Rights::ALL);
        [&a, &b].into_iter().for_each(|side| side.inject(Fault::Bandwidth(1 << 20)));
        let body = a.alloc(MAX_MESSAGE).share();
        let writes =
            [(); 12].map(|()| a.submit(Op::write(a.connection, region.handle(), 0, body.clone())));
        net.pass(SECOND);
        b.run(Op::revoke(region)).done();
        a.finish(writes[0]).done();
        a.finish(writes[11]).failed(ErrorKind::UnknownRegion, Outcome::NotSent);
        writes[1..11].iter().for_each(|&write| drop(a.finish(write)));
        a.ping(&b);
    });
}

#[test]
fn a_revoke_ends_a_write_that_has_partly_landed_with_its_outcome_unknown() {
    const LEN: usize = 8 << 20;
    on_every_profile(|net| {
        let (a, b) = net.pair_with(|config| {
            (config.grace, config.bulk) = (6 * SECOND, Bulk::Fragments);
            (config.max_message, config.send_bytes, config.receive_bytes) = (LEN, 3 * LEN, 3 * LEN);
        });
        let region = b.expose(&a, Bytes::new(LEN, 0), Rights::ALL);
        [&a, &b].into_iter().for_each(|side| side.inject(Fault::Bandwidth(1 << 20)));
        let write = a.submit(Op::write(a.connection, region.handle(), 0, a.alloc(LEN)));
        net.pass(SECOND / 10);
        b.run(Op::revoke(region)).done();
        a.finish(write).failed(ErrorKind::UnknownRegion, Outcome::Unknown);
        a.ping(&b);
    });
}
