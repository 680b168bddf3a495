//! Handshakes, storms of them, and set-up that fails.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MIB, Side, anonymous, secret};
use crate::{SECOND, on, on_every_profile};
use std::time::Duration;
use verbring::sim::{DeviceCall, Fault, Profile};
use verbring::{BulkPath, ErrorKind, Op, Rights};

#[test]
fn a_storm_of_connects_half_abandoned_does_not_hold_up_an_old_connection() {
    const CONNECTS: usize = 500;
    on(Profile::Mlx5, |net| {
        let roomy = |config: &mut verbring::Config| {
            (config.max_connections, config.ring_depth) = (600, 1024)
        };
        let (old, server) = Side::join(net.end(), net.end_with(roomy));
        let server = Side { inbox: server.watch(Op::receive_from(server.connection)), ..server };
        let (crowd, listener) = (net.end_with(roomy), server.listen());
        let connect = |nth: usize| match Op::connect(&listener.address) {
            op if nth.is_multiple_of(2) => crowd.submit(op),
            op => crowd.submit(op.timeout(Duration::from_micros(nth as u64 / 8))),
        };
        let connects: Vec<_> = (0..CONNECTS).map(connect).collect();
        let mut slowest = Duration::ZERO;
        while !connects.iter().all(|&connect| crowd.has(connect)) {
            let started = net.now();
            let call = old.submit(old.call());
            server.submit(Op::reply(server.receive().request()));
            old.finish(call).reply(0);
            slowest = slowest.max(net.now() - started);
            while let Some(incoming) = server.try_next(listener.ticket) {
                server.submit(Op::accept(incoming.incoming().connection));
            }
            assert!(net.now() < SECOND, "the storm never ends");
        }
        assert!(slowest < Duration::from_millis(1), "{slowest:?}");
        let opened: Vec<_> = connects.iter().map(|&it| crowd.finish(it).result.is_ok()).collect();
        let open = opened.iter().filter(|&&is_open| is_open).count();
        assert!(opened.iter().step_by(2).all(|&is_open| is_open) && open < CONNECTS * 3 / 5);
        net.until("the abandoned ones are gone", || {
            [crowd.objects().queue_pairs, server.objects().queue_pairs] == [open, open + 1]
        });
    });
}

#[test]
fn empty_short_foreign_older_and_newer_handshakes_are_refused() {
    let handshakes: [&[u8]; 5] = [
        b"",
        b"vrbv\x02\x02",
        b"GET / HTTP/1.1\r\nHost: storage\r\n",
        b"vrbv\x01\x01\x15",
        b"vrbv\x03\x03\x15",
    ];
    on_every_profile(|net| {
        let (client, server) = (net.end(), net.end());
        let listener = server.listen();
        for handshake in handshakes {
            let is_other_version = handshake.ends_with(b"\x15");
            for (liar, kind) in [(&client, ErrorKind::System), (&server, ErrorKind::Protocol)] {
                liar.inject(Fault::ReplaceHandshake(handshake.to_vec()));
                let kind = if is_other_version { ErrorKind::VersionMismatch } else { kind };
                client.fails(Op::connect(&listener.address), kind);
            }
            // The same in place of the first packet, which holds the protocol's handshake.
            client.inject(Fault::ReplaceSend(handshake.to_vec()));
            client.run(Op::connect(&listener.address)).result.unwrap_err();
        }
        assert!(!server.has(listener.ticket), "the application was bothered");
        net.until("only the listener is left", || server.objects().endpoints == 1);
        let (a, b) = Side::join(client, server);
        a.ping(&b);
    });
}

#[test]
fn a_failure_at_any_step_of_set_up_costs_one_connect_at_most() {
    for &call in DeviceCall::ALL.iter().filter(|&&call| call != DeviceCall::Listen) {
        let struck = std::cell::Cell::new(0);
        for victim in 0..2 {
            on(Profile::Mlx5, |net| {
                let ends = [net.end(), net.end()];
                let ([client, server], listener) = (&ends, ends[1].listen());
                ends[victim].inject(Fault::Fail { call, after: 0 });
                let connect = client.submit(Op::connect(&listener.address));
                net.until("the connect ends", || {
                    if let Some(incoming) = server.try_next(listener.ticket) {
                        server.submit(Op::accept(incoming.connection));
                    }
                    client.has(connect)
                });
                struck.set(struck.get() + ends[victim].activity().failed_device_calls);
                ends[victim].inject(Fault::Heal);
                net.pass(SECOND);
                let [client, server] = ends.clone();
                let (dialled, accepted) = client.connect(&server, &server.listen());
                let inbox = server.watch(Op::receive_from(accepted));
                let served = Side { end: server, connection: accepted, inbox };
                Side::new(client, dialled).exchange(&served, MAX_MESSAGE, 64);
            });
        }
        assert!(struck.get() > 0, "{call:?} was never made");
    }
}

#[test]
fn a_failed_listen_can_be_tried_again() {
    on(Profile::Mlx5, |net| {
        let server = net.end();
        server.inject(Fault::Fail { call: DeviceCall::Listen, after: 0 });
        server.fails(Op::listen(&format!("rdma://{}:0", server.host())), ErrorKind::System);
        let (a, b) = Side::join(net.end(), server);
        a.ping(&b);
    });
}

#[test]
fn under_a_memlock_limit_of_8_mib_large_messages_are_copied() {
    on_every_profile(|net| {
        let ends = [0, 1].map(|_| net.end_with(|config| config.send_bytes = 8 * MIB));
        ends.iter().for_each(|end| end.inject(Fault::Memlock(8 << 20)));
        let [client, server] = ends;
        let (a, b) = Side::join(client, server);
        assert_eq!(a.info(a.connection).bulk_path, BulkPath::Fragments);
        a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE);
    });
}

#[test]
fn added_memory_is_read_directly_although_the_pool_is_over_the_memlock_limit() {
    on(Profile::Mlx5, |net| {
        let owner = net.end_with(|config| config.send_bytes = 8 * MIB);
        owner.inject(Fault::Memlock(8 << 20));
        let ((a, b), bytes) = (Side::join(net.end(), owner), Bytes::new(64 * KIB, 0));
        let memory = b.add(Op::add_mapping(anonymous(bytes)));
        let slice = memory.slice(0, bytes.len).unwrap();
        b.run(b.send().body(slice.clone())).done();
        bytes.check(&a.receive().message().body.unwrap());
        let region = b.announce(&a, Op::expose_memory(b.connection, slice, Rights::READ));
        let read = Op::read(a.connection, region.handle(), 0, a.alloc(bytes.len));
        bytes.check(&a.run(read).done().destination_buf());
        assert_eq!(a.connection_stats(a.connection).traffic.direct_bytes, 2 * bytes.len as u64);
    });
}

#[test]
fn added_memory_takes_no_memlock_that_connections_need() {
    for mebibytes in 1..8 {
        on(Profile::Mlx5, |net| {
            let [client, server] = [(); 2].map(|()| {
                net.end_with(|config| (config.send_bytes, config.max_connections) = (8 * MIB, 128))
            });
            server.inject(Fault::Memlock(8 << 20));
            let _memory = server.add(Op::add_mapping(anonymous(Bytes::new(mebibytes * MIB, 0))));
            let listener = server.listen();
            (0..128).for_each(|_| _ = client.connect(&server, &listener));
        });
    }
}

#[test]
fn a_dial_with_a_secret_does_not_wait_for_one_from_a_dead_address() {
    on(Profile::Mlx5, |net| {
        let [client, server] = [(); 2].map(|()| net.end_with(|it| it.secret = secret("ours")));
        let (listener, dead) =
            (server.listen(), net.world().add_device(client.host(), Profile::Mlx5));
        let from = |source| format!("{}+from={source}", listener.address);
        let stuck = client.submit(Op::connect(&from(dead)));
        net.until("its request leaves", || client.objects().queue_pairs != 0);
        net.world().inject(dead, Fault::LinkDown).unwrap();
        net.pass(Duration::from_millis(10));
        let connect = client.submit(Op::connect(&from(client.host())).timeout(SECOND / 10));
        server.accept(&listener);
        client.finish(connect).connected();
        client.cancel(stuck);
    });
}

#[test]
fn under_a_memlock_limit_of_64_kib_the_error_gives_the_limit_the_need_and_the_remedy() {
    on_every_profile(|net| {
        let (client, server) = (net.end(), net.end());
        client.inject(Fault::Memlock(64 * KIB as u64));
        let failure =
            client.refuses(Op::connect(&server.listen().address), ErrorKind::LimitReached);
        let text = failure.error.to_string();
        for part in ["limit is 64 KiB", "KiB must be locked", "ulimit -l"] {
            assert!(text.contains(part), "{text}");
        }
    });
}

#[test]
fn a_pool_that_the_memlock_limit_refused_is_registered_once_there_is_room() {
    on_every_profile(|net| {
        let (client, server) = (net.end_with(|config| config.send_bytes = 8 * MIB), net.end());
        let (listener, usual) = (server.listen(), net.setup.bulk_path());
        let connections =
            [(8 << 20, BulkPath::Fragments), (1 << 30, usual)].map(|(limit, path)| {
                client.inject(Fault::Memlock(limit));
                let (dialled, accepted) = client.connect(&server, &listener);
                assert_eq!(client.info(dialled).bulk_path, path);
                (dialled, accepted)
            });
        for (dialled, accepted) in connections {
            let (a, b) = (Side::new(client.clone(), dialled), Side::new(server.clone(), accepted));
            a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE);
            [a, b].iter().for_each(|side| _ = side.cancel(side.inbox));
        }
    });
}

#[test]
fn a_listener_at_its_memlock_limit_says_that_it_is_at_a_limit() {
    on_every_profile(|net| {
        let (client, server) = (net.end(), net.end());
        server.inject(Fault::Memlock(64 * KIB as u64));
        let listener = server.listen();
        let failure = client.refuses(Op::connect(&listener.address), ErrorKind::LimitReached);
        assert!(failure.error.to_string().contains("its log names it"), "{}", failure.error);
    });
}

#[test]
fn windows_that_the_device_refused_are_asked_for_again() {
    on(Profile::Mlx5, |net| {
        let roomy =
            |config: &mut verbring::Config| (config.max_regions, config.ring_depth) = (150, 256);
        let (a, b) = (net.end_with(roomy), net.end_with(roomy));
        let refuse = || a.inject(Fault::Fail { call: DeviceCall::CreateWindow, after: 0 });
        refuse();
        let listener = b.listen();
        let (first, _) = a.connect(&b, &listener);
        assert_eq!(a.info(first).bulk_path, BulkPath::Fragments);
        let (second, accepted) = a.connect(&b, &listener);
        assert_eq!(a.info(second).bulk_path, BulkPath::Window);

        refuse();
        let (a, b) = (Side::new(a, second), Side::new(b, accepted));
        let first = a.expose(&b, Bytes::new(16 * KIB, 0), Rights::READ);
        let again = || a.run(Op::expose_again(second, &first, Rights::READ)).exposed();
        let is_direct = |region: &verbring::Region| {
            let direct = || b.connection_stats(accepted).traffic.direct_bytes;
            a.exchange(&b, 0, 0);
            let before = direct();
            b.run(Op::read(accepted, region.handle(), 0, b.alloc(16 * KIB))).done();
            direct() != before
        };
        let regions = Vec::from_iter((0..70).map(|_| again()));
        assert!(!is_direct(&regions[69]));
        net.pass(SECOND);
        assert!(is_direct(&again()));
    });
}
