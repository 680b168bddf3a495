//! Peers that die, stall or drop off the network.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, Net, Side};
use crate::{SECOND, on_every_profile};
use std::time::Duration;
use verbring::sim::{Fault, RETRY_BUDGET};
use verbring::{Config, ErrorKind, Op, Outcome};

fn default_keepalive(config: &mut Config) {
    config.keepalive = Config::default().keepalive;
}

/// Each fault, and the time in which the default settings notice it.
fn deaths() -> [(Fault, Duration); 4] {
    let silent = 5 * SECOND;
    [
        (Fault::Kill, SECOND),
        (Fault::PowerOff, silent),
        (Fault::Freeze, silent),
        (Fault::LinkDown, silent),
    ]
}

#[test]
fn a_dead_peer_is_noticed_in_time_in_every_phase() {
    for (fault, limit) in deaths() {
        // Idle, then announcing, pulling, and waiting for the reply.
        for busy_for in [None, Some(0), Some(15), Some(5000)] {
            on_every_profile(|net| {
                let (a, b) = net.pair_with(default_keepalive);
                let calls = a.start_calls(busy_for.map_or(0, |_| 2), MAX_MESSAGE);
                net.pass(Duration::from_micros(busy_for.unwrap_or(0)));
                let died = net.now();
                b.inject(fault.clone());
                assert_eq!(a.await_loss().kind(), ErrorKind::PeerLost);
                for call in calls {
                    assert_eq!(a.finish(call).result.unwrap_err().kind(), ErrorKind::PeerLost);
                }
                assert!(net.now() - died <= limit, "{fault:?} took {:?}", net.now() - died);
                net.until("its buffers are home", || a.client.pool().in_use() == 0);
                b.end.vanish();
            });
        }
    }
}

/// The kernel takes a dying process's memory away while its queue pairs still answer.
#[test]
fn a_request_that_fails_at_the_far_end_means_that_the_peer_is_lost() {
    let far = [7, 9, 10, 11, 16, 20, 21].map(|status| (status, ErrorKind::PeerLost));
    let near = [2, 4, 6].map(|status| (status, ErrorKind::System));
    for (status, kind) in far.into_iter().chain(near) {
        on_every_profile(|net| {
            let (a, b) = net.pair();
            b.inject(Fault::LinkDown);
            let calls = a.start_calls(2, 40 * KIB);
            net.pass(SECOND / 1000);
            a.inject(Fault::FailRequest(status));
            let error = a.await_loss();
            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.to_string().contains(&format!("ibv_wc_status {status} ")), "{error}");
            for call in calls {
                assert_eq!(a.finish(call).result.unwrap_err().kind(), kind);
            }
            b.end.vanish();
        });
    }
}

#[test]
fn a_close_ends_in_time_though_its_peer_dies() {
    for (fault, limit) in deaths() {
        on_every_profile(|net| {
            let (a, b) = net.pair_with(default_keepalive);
            let died = net.now();
            b.inject(fault.clone());
            let closed = a.run(Op::close(a.connection)).result.map_err(|error| error.kind());
            assert!(matches!(closed, Ok(_) | Err(ErrorKind::PeerLost)), "{fault:?}: {closed:?}");
            assert!(net.now() - died <= limit, "{fault:?} took {:?}", net.now() - died);
            b.end.vanish();
        });
    }
}

#[test]
fn a_peer_that_dies_during_the_handshake_fails_the_connect() {
    for (fault, _) in deaths() {
        for moment in (0..200).step_by(40) {
            on_every_profile(|net| {
                let client = net.end_with(|config| config.handshake_timeout = SECOND);
                let server = net.end();
                let connect = client.submit(Op::connect(&server.listen().address));
                net.pass(Duration::from_micros(moment));
                let died = net.now();
                server.inject(fault.clone());
                client.finish(connect).result.unwrap_err();
                assert!(net.now() - died < 3 * SECOND);
                net.until("nothing is left of it", || client.objects().endpoints == 0);
                server.vanish();
            });
        }
    }
}

/// The virtual time that 200 calls take, eight at a time.
fn time_calls(net: &Net, caller: &Side<'_>, server: &Side<'_>) -> Duration {
    let started = net.now();
    for round in 0..25 {
        let len = [64, 4 * KIB, 30 * KIB][round % 3];
        let calls = caller.start_calls(8, len);
        server.echo(8, len);
        caller.check_echoes(calls, len);
    }
    net.now() - started
}

#[test]
fn a_frozen_peer_does_not_slow_its_neighbour() {
    on_every_profile(|net| {
        let (a, frozen) = net.pair();
        let healthy = net.end();
        let (dialled, accepted) = a.connect(&healthy, &healthy.listen());
        let (caller, healthy) = (a.on(dialled), Side::new(healthy, accepted));
        let alone = time_calls(net, &caller, &healthy);

        time_calls(net, &a, &frozen);
        frozen.freeze();
        let stuck = a.start_calls(40, 20 * KIB);
        let beside = time_calls(net, &caller, &healthy);
        assert!(beside < 2 * alone, "{beside:?}, against {alone:?}");
        frozen.thaw();
        frozen.echo(40, 20 * KIB);
        a.check_echoes(stuck, 20 * KIB);
    });
}

#[test]
fn peers_that_have_died_leave_their_neighbour_a_send_buffer() {
    for (dead, limit) in [(140, None), (50, Some(1 << 30))] {
        on_every_profile(|net| {
            let roomy = |it: &mut Config| {
                (it.max_connections, it.ring_depth, it.small_buffers) = (150, 2048, 2048)
            };
            let (client, doomed, healthy) = (net.end_with(roomy), net.end_with(roomy), net.end());
            limit.inspect(|&limit| client.inject(Fault::Memlock(limit)));
            let (listener, inbox) = (doomed.listen(), doomed.start_receive(Op::receive()));
            let connections =
                Vec::from_iter((0..dead).map(|_| client.connect(&doomed, &listener).0));
            let (caller, healthy) = Side::join(client, healthy);
            let body = caller.alloc(8 * KIB).share();
            let flood = || {
                let each = connections.iter().flat_map(|&to| [to; 8]);
                each.for_each(|to| _ = caller.submit(Op::send(to).body(body.clone())));
            };
            // So that they have credit.
            flood();
            (0..8 * dead).for_each(|_| drop(doomed.next(inbox).message()));
            net.pass(SECOND / 100);
            caller.discard_completions();
            doomed.inject(Fault::LinkDown);
            flood();
            assert!(time_calls(net, &caller, &healthy) < SECOND / 10);
        });
    }
}

#[test]
fn a_link_that_is_down_for_less_than_the_retry_budget_loses_nothing() {
    on_every_profile(|net| {
        let (a, b) = net.pair_with(default_keepalive);
        let calls = a.start_calls(20, 30 * KIB);
        for _ in 0..5 {
            net.pass(Duration::from_micros(7));
            b.inject(Fault::LinkDown);
            net.pass(RETRY_BUDGET * 9 / 10);
            b.inject(Fault::LinkUp);
            net.pass(RETRY_BUDGET / 100);
        }
        b.echo(20, 30 * KIB);
        a.check_echoes(calls, 30 * KIB);
    });
}

#[test]
fn a_link_that_is_down_for_longer_reconnects_to_whichever_address_returns() {
    on_every_profile(|net| {
        let (client, servers) = (net.end_with(default_keepalive), [net.end(), net.end()]);
        let listeners = servers.each_ref().map(|server| server.listen());
        let list = format!("{},{}", listeners[0].address, listeners[1].address);
        let connect = client.watch(Op::connect(&list).reconnect());
        let first = Side::new(servers[0].clone(), servers[0].accept(&listeners[0]));
        let a = Side::new(client.clone(), client.next(connect).connected().connection);
        a.ping(&first);

        servers.iter().for_each(|server| server.inject(Fault::LinkDown));
        let lost = a.submit(a.call().body(a.buf(Bytes::new(100, 0))));
        a.finish(lost).failed(ErrorKind::PeerLost, Outcome::Unknown);
        a.next(connect).disconnected();
        net.pass(2 * SECOND);
        assert_eq!(a.run(a.call()).result.unwrap_err().outcome(), Outcome::NotSent);

        servers[1].inject(Fault::LinkUp);
        let second = Side::new(servers[1].clone(), servers[1].accept(&listeners[1]));
        assert_eq!(a.next(connect).connected().connection, a.connection);
        servers[0].inject(Fault::LinkUp);
        // Nothing was replayed: this is the first that the second server hears.
        a.ping(&second);
        first.await_loss();
    });
}

#[test]
fn a_slow_accept_does_not_count_against_the_dialler() {
    for moment in (0..250).step_by(50) {
        on_every_profile(|net| {
            let client = net.end_with(|config| config.keepalive = Duration::from_millis(400));
            let server = net.end_with(|config| config.keepalive = Duration::from_millis(100));
            let listener = server.listen();
            let connect = client.submit(Op::connect(&listener.address));
            net.pass(SECOND + Duration::from_millis(moment));
            let b = Side::new(server.clone(), server.accept(&listener));
            let a = Side::new(client.clone(), client.finish(connect).connected().connection);
            net.pass(SECOND);
            a.ping(&b);
        });
    }
}

/// The quick side's keepalive is shorter than the two ticks that a pause may count for.
#[test]
fn a_reactor_that_wakes_first_spares_a_quick_peer() {
    for moment in (0..250).step_by(50) {
        on_every_profile(|net| {
            let quick = net.end_with(|config| config.keepalive = Duration::from_millis(400));
            let (slow, quick) = Side::join(net.end(), quick);
            net.pass(SECOND + Duration::from_millis(moment));
            [&slow, &quick].into_iter().for_each(|side| side.inject(Fault::Freeze));
            net.pass(2 * SECOND);
            for side in [&slow, &quick] {
                side.inject(Fault::Thaw);
                net.pass(Duration::from_millis(100));
            }
            quick.run(quick.send().receipt()).done();
            slow.receive().message();
        });
    }
}

/// A peer that has just given its link's credits back cannot ping until it is granted one.
#[test]
fn a_reactor_that_is_paused_twice_spares_a_peer_without_credit() {
    // The slow side ticks after the last ping, and the credits go back before the next.
    for (moment, idle) in [50, 75].into_iter().flat_map(|at| [200, 225, 250].map(|idle| (at, idle)))
    {
        on_every_profile(|net| {
            let quick = net.end_with(|config| config.keepalive = Duration::from_millis(400));
            let (slow, quick) = Side::join(net.end(), quick);
            net.pass(Duration::from_millis(moment));
            let calls = quick.start_calls(8, 4 * KIB);
            slow.echo(8, 4 * KIB);
            quick.check_echoes(calls, 4 * KIB);
            net.pass(Duration::from_millis(idle));
            [&slow, &quick].into_iter().for_each(|side| side.inject(Fault::Freeze));
            for _ in 0..2 {
                net.pass(Duration::from_millis(600));
                slow.inject(Fault::Thaw);
                net.pass(Duration::from_micros(1));
                slow.inject(Fault::Freeze);
                quick.inject(Fault::Thaw);
            }
            slow.inject(Fault::Thaw);
            quick.ping(&slow);
        });
    }
}

/// Some hours later, the caller's slot gives another call the same id.
#[test]
fn the_mark_of_a_cancel_lasts_five_minutes_and_not_ten() {
    crate::on(verbring::sim::Profile::Mlx5, |net| {
        let (a, b) = net.pair();
        net.pass(100 * SECOND);
        let (call, request) = (a.submit(a.call()), b.receive().request());
        a.cancel(call);
        for is_marked in [true, false] {
            net.pass(300 * SECOND);
            assert_eq!(b.client.is_cancelled(request), is_marked);
        }
        a.ping(&b);
    });
}

#[test]
fn a_peer_may_be_silent_for_all_its_keepalive_in_the_middle_of_a_body() {
    on_every_profile(|net| {
        let ends = [60, 4].map(|keepalive| {
            net.end_with(|it| {
                (it.keepalive, it.grace) = (keepalive * SECOND, 10 * SECOND);
                it.bulk = verbring::Bulk::Fragments;
            })
        });
        let ([sender, receiver], bytes) = (ends, Bytes::new(MAX_MESSAGE, 1));
        let (a, b) = Side::join(sender, receiver);
        a.inject(Fault::Bandwidth(1 << 20));
        let send = a.submit(a.send().body(a.buf(bytes)));
        net.pass(SECOND / 10);
        a.inject(Fault::Freeze);
        net.pass(15 * SECOND);
        a.inject(Fault::Thaw);
        b.receive().message().carrying(bytes);
        a.finish(send).done();
    });
}
