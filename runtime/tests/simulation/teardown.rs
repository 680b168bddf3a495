//! Ending connections, clients and buffers while work is in flight.

use crate::bulk_turns::next;
use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MOMENT, Net, PAGE, SMALL, Side};
use crate::{SECOND, on, on_every_profile};
use std::time::Duration;
use verbring::sim::{Fault, Flushes, Objects, Profile, World};
use verbring::{Config, ErrorKind, Event, Op, Outcome, Rights, Ring};

const FLUSHES: [Flushes; 3] = [Flushes::Purged, Flushes::Kept, Flushes::Withheld];

fn microseconds(count: usize) -> Duration {
    Duration::from_micros(count as u64)
}

#[test]
fn a_shared_receive_queue_survives_a_thousand_connections_cut_under_load() {
    on(Profile::Mlx5, |net| {
        let (steady, server) = net.pair();
        let (visitor, listener) = (net.end(), server.listen());
        let (mut first, mut moments) = (None, fastrand::Rng::with_seed(1));
        for cycle in 0..500 {
            server.inject(Fault::Flushes(FLUSHES[cycle % 3]));
            let (dialled, accepted) = visitor.connect(&server, &listener);
            let inbox = server.watch(Op::receive_from(accepted));
            let body = || visitor.buf(Bytes::new([100, SMALL, 20 * KIB][cycle / 3 % 3], 0));
            let sends: Vec<_> =
                (0..8).map(|_| visitor.submit(Op::send(dialled).body(body()))).collect();
            net.pass(microseconds(moments.usize(..40)));
            server.run(Op::close(accepted).timeout(microseconds(1)));
            while server.next(inbox).more {}
            visitor.run(Op::receive_from(dialled));
            sends.into_iter().for_each(|send| drop(visitor.finish(send)));
            net.until("the queue pair is gone", || server.objects().queue_pairs == 1);
            assert_eq!(*first.get_or_insert(server.objects()), server.objects());
        }
        let calls = steady.start_calls(60, SMALL);
        server.echo(60, SMALL);
        steady.check_echoes(calls, SMALL);
    });
}

#[test]
fn a_connection_that_its_peer_ended_stops_counting_by_the_time_a_close_completes() {
    on_every_profile(|net| {
        let (full, server) = (net.end_with(|config| config.max_connections = 1), net.end());
        let (listener, inbox) = (server.listen(), full.watch(Op::receive()));
        let mut closes_that_waited = 0;
        for _ in 0..50 {
            let (dialled, accepted) = full.connect(&server, &listener);
            server.submit(Op::close(accepted));
            full.next(inbox).disconnected();
            closes_that_waited += usize::from(full.run(Op::close(dialled)).result.is_ok());
        }
        assert_ne!(closes_that_waited, 0, "no link outlasted the news of its end");
    });
}

#[test]
fn completion_queues_hold_every_flush_when_all_peers_die_at_once() {
    // More than the first completion queue serves.
    const PEERS: usize = 40;
    on_every_profile(|net| {
        let server =
            net.end_with(|config| (config.max_connections, config.ring_depth) = (PEERS, 1024));
        let crowd = net
            .end_with(|config| (config.max_connections, config.small_buffers) = (2 * PEERS, 1024));
        let (listener, inbox) = (server.listen(), server.watch(Op::receive()));
        let accepted: Vec<_> = (0..PEERS).map(|_| crowd.connect(&server, &listener).1).collect();
        crowd.fails(Op::connect(&listener.address), ErrorKind::LimitReached);

        // Every send queue fills with requests that are delivered, and do not complete.
        crowd.watch(Op::receive());
        server.inject(Fault::LateCompletions(60 * SECOND));
        let before = server.activity().send_requests;
        for _ in 0..70 {
            accepted.iter().for_each(|&connection| _ = server.submit(Op::send(connection)));
            net.pass(microseconds(300));
        }
        assert!(server.activity().send_requests - before >= 60 * PEERS as u64);

        server.freeze();
        crowd.inject(Fault::Kill);
        crowd.vanish();
        (0..10 * PEERS).for_each(|_| server.inject(Fault::BreakQueuePair));
        net.pass(SECOND);
        server.thaw();
        (0..PEERS).for_each(|_| {
            assert_eq!(server.next(inbox).disconnected().kind(), ErrorKind::PeerLost)
        });
    });
}

#[test]
fn each_error_names_its_own_operation_whatever_becomes_of_the_flushes() {
    for flushes in FLUSHES {
        on_every_profile(|net| {
            let (a, b) = net.pair();
            a.inject(Fault::Flushes(flushes));
            b.inject(Fault::LinkDown);
            let len = |nth: usize| [0, SMALL, 30 * KIB][nth % 3];
            let call = |nth| a.submit(a.call().body(a.buf(Bytes::new(len(nth), nth))));
            let calls: Vec<_> = (0..60).map(call).collect();
            for (nth, call) in calls.into_iter().enumerate() {
                let call = a.finish(call);
                let error = call.result.as_ref().unwrap_err();
                assert_eq!((error.kind(), call.connection), (ErrorKind::PeerLost, a.connection));
                if error.outcome() == Outcome::NotSent || !call.sent.is_empty() {
                    Bytes::new(len(nth), nth).check(&call.sent_buf());
                }
            }
            net.until("the queue pair is gone", || a.objects().queue_pairs == 0);
            b.inject(Fault::Kill);
            b.end.vanish();
        });
    }
}

#[test]
fn a_clean_close_is_no_error_whatever_becomes_of_the_flushes() {
    for flushes in FLUSHES {
        on_every_profile(|net| {
            let (a, b) = net.pair();
            [&a, &b].iter().for_each(|side| side.inject(Fault::Flushes(flushes)));
            let calls = a.start_calls(20, 30 * KIB);
            let close = a.submit(Op::close(a.connection));
            b.echo(20, 30 * KIB);
            a.check_echoes(calls, 30 * KIB);
            a.finish(close).done();
            assert_eq!(b.await_loss().kind(), ErrorKind::Closed);
            assert_eq!([a.stats().failed, b.stats().failed], [0, 0]);
        });
    }
}

#[test]
fn an_old_request_never_sees_a_reused_buffer_and_no_late_byte_lands() {
    for moment in (0..60).step_by(6) {
        on_every_profile(|net| {
            let (a, b) = net.pair();
            let bytes = Bytes::new(300 * KIB, 0);
            let call = a.submit(
                a.call().body(a.buf(bytes)).destination(a.alloc(bytes.len)).timeout(MOMENT),
            );
            net.pass(microseconds(moment));
            b.freeze();
            drop(a.finish(call).failed(ErrorKind::TimedOut, Outcome::Unknown));
            let refilled = a.refill(0xee);
            assert!(refilled.iter().all(|buf| !net.world().can_reach(buf)));
            b.thaw();
            net.pass(MOMENT);
            if let Some(request) = b.try_next(b.inbox) {
                b.answer(request.carrying(bytes).request(), bytes);
            }
            net.pass(MOMENT);
            assert!(refilled.iter().all(|buf| buf.chunks(PAGE).all(|page| page == [0xee; PAGE])));
        });
    }
}

#[test]
fn a_buffer_comes_back_only_once_its_window_is_closed() {
    on(Profile::Mlx5, |net| {
        let (a, b) = net.pair();
        for nth in 0..20 {
            let send = a.submit(a.send().body(a.buf(Bytes::new(40 * KIB, nth))));
            let buf = a.finish(send).done().sent_buf();
            assert!(!net.world().can_reach(&buf), "the window is still open");
            b.receive().message().carrying(Bytes::new(40 * KIB, nth));
        }
        assert_eq!(b.activity().reads, 20);
    });
}

/// Keeps reads, writes and large calls going both ways for `moment`.
fn in_mid_transfer(net: &Net, moment: usize) -> ([Side<'_>; 2], [verbring::Region; 2]) {
    let sides = <[_; 2]>::from(net.pair());
    let expose =
        |at: usize| sides[at].expose(&sides[1 - at], Bytes::new(200 * KIB, 0), Rights::ALL);
    let regions = [0, 1].map(expose);
    for (side, region) in sides.iter().zip(regions.iter().rev()) {
        let (connection, handle) = (side.connection, region.handle());
        side.submit(Op::read(connection, handle, 0, side.alloc(200 * KIB)));
        side.submit(Op::write(connection, handle, 0, side.alloc(200 * KIB)));
        side.submit(side.call().body(side.alloc(MAX_MESSAGE)).timeout(SECOND));
    }
    net.pass(microseconds(moment));
    (sides, regions)
}

#[test]
fn a_region_is_revoked_with_work_in_flight() {
    for moment in (0..40).step_by(8) {
        on_every_profile(|net| {
            let ([a, b], [_own, region]) = in_mid_transfer(net, moment);
            let mut buf = b.run(Op::revoke(region)).done().body.unwrap();
            assert!(!net.world().can_reach(&buf));
            Bytes::new(buf.len(), 9).fill(&mut buf);
            net.pass(2 * SECOND);
            Bytes::new(buf.len(), 9).check(&buf);
            assert_eq!([a.objects().queue_pairs, b.objects().queue_pairs], [1, 1]);
        });
    }
}

#[test]
fn either_side_exits_with_work_in_flight() {
    for moment in (0..40).step_by(5) {
        on_every_profile(|net| {
            let (mut sides, mut regions) = in_mid_transfer(net, moment);
            if moment % 2 == 1 {
                sides.reverse();
                regions.reverse();
            }
            let ([leaver, stayer], [region, _kept]) = (sides, regions);
            // The region outlives its client, or not.
            let (host, _region) = (leaver.host(), Some(region).filter(|_| moment % 3 == 0));
            leaver.end.vanish();
            stayer.await_loss();
            net.until("its objects are gone", || net.world().objects(host) == Objects::default());
        });
    }
}

#[test]
fn any_number_of_regions_can_be_dropped_after_their_connections() {
    on(Profile::Mlx5, |net| {
        let (a, b) =
            net.pair_with(|it| (it.max_regions, it.max_rings, it.ring_depth) = (128, 1, 256));
        let (first, listener) = (a.expose(&b, Bytes::new(8, 0), Rights::READ), b.listen());
        let mut dead = Vec::new();
        // More than the release queue has words.
        while dead.len() < 20_000 {
            let (to, _) = a.connect(&b, &listener);
            dead.extend(
                (0..128).map(|_| a.run(Op::expose_again(to, &first, Rights::READ)).exposed()),
            );
            a.run(Op::close(to)).done();
        }
        let wakeups = a.watch(Op::wakeups());
        drop(dead);
        net.pass(SECOND);
        a.with_ring(|ring| ring.waker()).wake();
        a.next(wakeups).done();
    });
}

/// The link is real, and the clock is the world's.
#[test]
fn sends_that_were_done_outlive_the_ring_of_a_connect_that_reconnects() {
    let mut world = World::steady();
    let hosts = [(); 2].map(|()| world.add_host(Profile::Mlx5).unwrap());
    let clients = hosts.map(|host| world.attach(host, Config::default()).unwrap());
    let [mut near, mut far] = clients.each_ref().map(|client| client.ring().unwrap());
    far.submit(Op::listen("tcp://127.0.0.1:0")).unwrap();
    let Ok(Event::Listening(address)) = next(&mut world, &mut far).result else { panic!() };
    near.submit(Op::connect(&address).reconnect()).unwrap();
    let incoming = next(&mut world, &mut far).connection;
    far.submit(Op::accept(incoming)).unwrap();
    next(&mut world, &mut far).result.unwrap();
    far.submit(Op::receive()).unwrap();
    let to = next(&mut world, &mut near).connection;
    let burst = |ring: &mut Ring, len| {
        (0..120).for_each(|_| ring.submit(Op::send(to).body(vec![0_u8; len])).unwrap())
    };
    // This earns it credit, and leaves the peer's socket buffer small.
    burst(&mut near, 1);
    (0..120).for_each(|_| drop((next(&mut world, &mut far), next(&mut world, &mut near))));

    world.inject(hosts[1], Fault::Freeze).unwrap();
    burst(&mut near, 8 * KIB);
    world.advance(Duration::from_millis(1));
    let done = std::iter::from_fn(|| near.complete()).filter(|it| it.result.is_ok()).count();
    assert!(done > 32, "only {done} have left");
    drop(near);
    world.advance(Duration::from_millis(1));
    world.inject(hosts[1], Fault::Thaw).unwrap();
    let arrivals = std::iter::repeat_with(|| next(&mut world, &mut far).result);
    let arrived = arrivals.take_while(|it| matches!(it, Ok(Event::Message))).count();
    assert!(arrived >= done, "{arrived} of {done} have arrived");
}
