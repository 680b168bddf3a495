//! Send queues, completion order, READ depths and shared receive queues.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, SMALL, Side};
use crate::{SECOND, on, on_every_profile};
use std::time::Duration;
use verbring::sim::{DeviceCall, Fault, Profile, World};
use verbring::{Bulk, Config, ErrorKind, Event, Op, Outcome, Part, Rights};

const LATE: Fault = Fault::LateCompletions(Duration::from_millis(20));

#[test]
fn a_reply_may_come_before_its_requests_send_completion() {
    on_every_profile(|net| {
        let (a, b) = net.pair();
        a.inject(Fault::LateCompletions(SECOND));
        let started = net.now();
        for len in [0, 40, 4 * KIB] {
            let calls = a.start_calls(1, len);
            b.echo(1, len);
            a.check_echoes(calls, len);
        }
        assert!(net.now() - started < SECOND, "a reply waited for a send completion");
    });
}

#[test]
fn late_completions_never_overflow_a_send_queue() {
    on_every_profile(|net| {
        let (a, b) = net.pair();
        [&a, &b].iter().for_each(|side| side.inject(LATE));
        // Far more rounds than a send queue has slots, at depths 2 to 4 both ways.
        for round in 0..120 {
            let (depth, len) = (2 + round % 3, [0, 0, 0, 2 * KIB][round / 30]);
            let calls = [&a, &b].map(|side| side.start_calls(depth, len));
            [&a, &b].iter().for_each(|side| side.echo(depth, len));
            [&a, &b].iter().zip(calls).for_each(|(side, calls)| side.check_echoes(calls, len));
        }
    });
}

#[test]
fn one_message_may_need_more_work_requests_than_the_queue_has_slots() {
    on_every_profile(|net| {
        let (a, b) = net.pair();
        [&a, &b].iter().for_each(|side| side.inject(LATE));
        let parts: Vec<Part> = (0..200).map(|_| a.alloc(4000).into()).collect();
        let before = [&a, &b].map(|side| side.activity().send_requests);
        let call = a.submit(a.call().destination(parts));
        b.answer(b.receive().request(), Bytes::new(200 * 4000, 1));
        let mut found = Vec::new();
        for part in a.finish(call).reply(200 * 4000).destination.parts() {
            let Part::Buf(buf) = part else { panic!("{part:?} is not what was given") };
            found.extend_from_slice(buf);
        }
        Bytes::new(200 * 4000, 1).check(&found);
        let posted =
            (a.activity().send_requests - before[0]).max(b.activity().send_requests - before[1]);
        assert!(posted > 64, "{posted}");
    });
}

#[test]
fn a_post_that_fails_part_way_sends_nothing_twice() {
    for after in 0..12 {
        on_every_profile(|net| {
            let (a, b) = net.pair();
            // Earns the credits for a long chain.
            let calls = a.start_calls(32, SMALL);
            b.echo(32, SMALL);
            a.check_echoes(calls, SMALL);

            a.inject(Fault::Fail { call: DeviceCall::PostSend, after });
            let send = |nth| a.push(a.send().receipt().body(a.buf(Bytes::new(SMALL, nth))));
            let sends: Vec<_> = (0..16).map(send).collect();
            let mut arrived = 0;
            while let message = b.receive()
                && !matches!(message.result, Ok(Event::Disconnected(_)))
            {
                message.message().carrying(Bytes::new(SMALL, arrived));
                arrived += 1;
            }
            assert_eq!(
                (a.await_loss().kind(), a.activity().failed_device_calls),
                (ErrorKind::PeerLost, 1)
            );
            for (nth, send) in sends.into_iter().enumerate() {
                match a.finish(send).result.map_err(|error| error.outcome()) {
                    Ok(_) => assert!(nth < arrived, "{nth} has a receipt, and never came"),
                    Err(Outcome::NotSent) => assert!(nth >= arrived, "{nth} came, though not sent"),
                    Err(Outcome::Unknown) => {}
                }
            }
        });
    }
}

#[test]
fn a_transfer_may_need_more_reads_than_either_side_allows() {
    on(Profile::Minimal, |net| {
        let end = |profile| net.end_on(profile, |config| config.bulk = Bulk::PoolKey);
        let (a, b) = Side::join(end(Profile::Mlx5), end(Profile::Minimal));
        for (caller, server) in [(&a, &b), (&b, &a)] {
            caller.exchange(server, MAX_MESSAGE, MAX_MESSAGE);
        }
        // Both keep to the minimal device's one READ of 64 KiB at a time.
        let pieces = 2 * MAX_MESSAGE.div_ceil(64 * KIB) as u64;
        assert_eq!([a.activity().reads, b.activity().reads], [pieces; 2]);
    });
}

#[test]
fn hoarding_what_it_receives_starves_nobody_else() {
    on_every_profile(|net| {
        let (flooder, server) = net.pair();
        let (other, listener) = (net.end(), server.listen());
        let (dialled, accepted) = other.connect(&server, &listener);
        let other = Side::new(other, dialled);
        let own_inbox = server.watch(Op::receive_from(accepted));
        let served = Side { inbox: own_inbox, ..server.on(accepted) };

        let send = || flooder.try_submit(flooder.send().body(flooder.buf(Bytes::new(SMALL, 0))));
        for _ in 0..10 {
            while send().is_ok() {}
            net.pass(SECOND / 100);
        }
        let hoard: Vec<_> = std::iter::from_fn(|| server.try_next(server.inbox)).collect();
        assert!(hoard.len() > 16 && send().is_err(), "the flood stalls, after {}", hoard.len());
        (0..100).for_each(|_| other.exchange(&served, SMALL, SMALL));

        flooder.run(Op::cancel_all_on(flooder.connection));
    });
}

#[test]
fn a_peer_that_was_refused_credit_has_it_as_soon_as_others_buffers_come_back() {
    on_every_profile(|net| {
        let (first, server) = net.pair();
        let (second, listener) = (net.end(), server.listen());
        let second = Side::new(second.clone(), second.connect(&server, &listener).0);
        let hoard = |side: &Side<'_>, count| {
            let send = |_| {
                side.run(side.send().body(side.alloc(100))).done();
                server.receive().message()
            };
            Vec::from_iter((0..count).map(send))
        };
        let (dropped, _kept) = (hoard(&first, 32), hoard(&second, 24));
        let large = second.submit(second.send().body(second.alloc(64 * KIB)));
        net.pass(SECOND / 100);
        assert!(!second.has(large));
        drop(dropped);
        net.pass(SECOND / 100);
        assert!(second.has(large));
        server.receive().message();
    });
}

#[test]
fn a_peer_that_only_answers_gives_its_credits_back() {
    on_every_profile(|net| {
        let (a, b) = net.pair_with(|config| config.keepalive = SECOND);
        let calls = a.start_calls(16, 0);
        b.echo(16, 0);
        a.check_echoes(calls, 0);
        let window = || b.connection_stats(b.connection).credit_window;
        assert!(window() > 8);
        for _ in 0..20 {
            b.ping(&a);
            net.pass(SECOND / 20);
        }
        assert_eq!(window(), 1);
    });
}

#[test]
fn a_reactor_that_is_seldom_polled_returns_a_peers_only_link_credit_soon() {
    let mut world = World::new(1);
    let [near, far] = [(); 2].map(|()| world.add_host(Profile::Mlx5).unwrap());
    let mut sender = world.attach(near, Config::small()).unwrap().ring().unwrap();
    let mut receiver = world.attach_embedded(far, Config::small()).unwrap().ring().unwrap();
    let address = format!("rdma://{far}:7000");
    receiver.submit(Op::listen(&address)).unwrap();
    world.wait(&mut receiver).result.unwrap();
    sender.submit(Op::connect(&address)).unwrap();
    let incoming = world.wait(&mut receiver).connection;
    receiver.submit(Op::accept(incoming)).unwrap();
    world.wait(&mut receiver).connected();
    let to = world.wait(&mut sender).connected().connection;
    receiver.submit(Op::receive()).unwrap();
    for _ in 0..3 {
        sender.submit(Op::send(to)).unwrap();
        let has_come = (0..10).any(|_| {
            world.advance(SECOND / 1000);
            receiver.complete().is_some()
        });
        assert!(has_come);
    }
}

#[test]
fn a_region_that_is_exposed_behind_a_full_queue_of_writes_gets_its_window() {
    on(Profile::Mlx5, |net| {
        let (a, b) = net.pair_with(|config| config.ring_depth = 256);
        let written = b.expose(&a, Bytes::new(4 * KIB, 0), Rights::ALL);
        a.inject(LATE);
        let body = a.alloc(4 * KIB).share();
        let write = || a.submit(Op::write(a.connection, written.handle(), 0, body.clone()));
        let writes = [(); 100].map(|()| write());
        let expose = |_| a.push(Op::expose(a.connection, a.alloc(32 * KIB), Rights::READ));
        let exposes = Vec::from_iter((0..24).map(expose));
        writes.into_iter().for_each(|write| drop(a.finish(write).done()));
        for region in exposes.into_iter().map(|expose| a.finish(expose).exposed()) {
            a.ping(&b);
            b.run(Op::read(b.connection, region.handle(), 0, b.alloc(32 * KIB))).done();
        }
        assert_eq!(b.connection_stats(b.connection).traffic.direct_bytes, 24 * (32 << 10));
    });
}
