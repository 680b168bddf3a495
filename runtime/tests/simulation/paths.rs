//! One connection over two devices at each end.

use crate::support::{Bytes, End, Expect, KIB, Listener, MAX_MESSAGE, Net, Side, anonymous};
use crate::{SECOND, on, on_every_profile};
use std::net::IpAddr;
use std::time::Duration;
use verbring::PathState::{Down, Up, WrongServer};
use verbring::sim::{Fault, Flushes, Profile};
use verbring::{Config, ErrorKind, Event, Op, PathCounters, Rights};

const GIGABYTE: u64 = 1_000_000_000;

fn usual_timers(config: &mut Config) {
    let usual = Config::default();
    (config.keepalive, config.grace) = (usual.keepalive, usual.grace);
    // The NIC would take half a minute to give up by itself.
    (config.handshake_timeout, config.ack_timeout) = (usual.handshake_timeout, 23);
}

/// With the addresses of its two devices.
fn end_with_two_devices(net: &Net) -> (End<'_>, [IpAddr; 2]) {
    let end = net.end_with(usual_timers);
    let crate::support::Link::Sim(profile) = net.setup.link else { unreachable!() };
    let second = net.world().add_device(end.host(), profile);
    let devices = [end.host(), second];
    (end, devices)
}

fn listen(server: &End<'_>, [first, second]: [IpAddr; 2]) -> Listener {
    server.listen_with(Op::listen(&format!("rdma://{first}:7000,rdma://{second}:7000")))
}

/// With the server's devices. `suffix` is for the second address.
fn pair<'net>(net: &'net Net, suffix: &str) -> (Side<'net>, Side<'net>, [IpAddr; 2]) {
    let ((client, _), (server, devices)) = (end_with_two_devices(net), end_with_two_devices(net));
    let listener = listen(&server, devices);
    devices.iter().for_each(|&it| net.world().inject(it, Fault::Bandwidth(GIGABYTE)).unwrap());
    let (dialled, accepted) =
        client.connect_all_paths(&server, &listener, &(listener.address.clone() + suffix));
    (Side::new(client, dialled), Side::new(server, accepted), devices)
}

impl Side<'_> {
    /// What each path sends and receives during `work`.
    fn carried(&self, work: impl FnOnce()) -> Vec<u64> {
        let both = |it: PathCounters| it.bytes_sent + it.bytes_received;
        let counts = || self.info(self.connection).paths.into_iter().map(|it| both(it.counters));
        let before = counts();
        work();
        counts().zip(before).map(|(after, before)| after - before).collect()
    }

    fn losses(&self) -> Vec<u64> {
        self.info(self.connection).paths.iter().map(|path| path.losses).collect()
    }
}

fn are_both_used(carried: &[u64]) -> bool {
    carried.iter().all(|&bytes| bytes > carried.iter().sum::<u64>() / 5)
}

#[test]
fn bodies_reads_and_writes_are_striped_and_small_messages_are_not() {
    on_every_profile(|net| {
        let (a, b, _) = pair(net, "");
        let (bytes, other) = (Bytes::new(MAX_MESSAGE, 3), Bytes::new(MAX_MESSAGE, 4));
        let region = b.expose(&a, bytes, Rights::ALL);
        let call = || a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE);
        let read = || {
            let read = Op::read(a.connection, region.handle(), 0, a.alloc(MAX_MESSAGE));
            bytes.check(&a.run(read).done().destination_buf());
        };
        let write = || _ = a.run(Op::write(a.connection, region.handle(), 0, a.buf(other))).done();
        for work in [&call as &dyn Fn(), &read, &write] {
            let carried = a.carried(|| (0..4).for_each(|_| work()));
            assert!(are_both_used(&carried), "{carried:?}");
        }
        let mut written = vec![0; MAX_MESSAGE];
        region.read_at(0, &mut written).unwrap();
        other.check(&written);
        assert_eq!(a.carried(|| a.exchange(&b, 8 * KIB, 4 * KIB))[1], 0);

        let traffic = b.connection_stats(b.connection).traffic;
        assert_eq!(traffic.direct_bytes > 4 * traffic.fragment_bytes, net.setup.has_windows());
        net.pass(SECOND);
        let paths = a.info(a.connection).paths;
        assert!(paths.iter().all(|it| it.counters.send_rate > 0 && it.counters.receive_rate > 0));
        assert_ne!(paths[0].device, paths[1].device);
    });
}

#[test]
fn bodies_in_added_memory_are_striped_however_many_regions_there_are() {
    on(Profile::Mlx5, |net| {
        let (a, b, _) = pair(net, "");
        let expose = |_| a.expose(&b, Bytes::new(KIB, 0), Rights::ALL);
        let _regions: Vec<_> = (0..a.client.config().max_regions).map(expose).collect();
        let bytes = Bytes::new(MAX_MESSAGE, 1);
        let memory = a.add(Op::add_mapping(anonymous(bytes)));
        let send = || {
            let sent = a.submit(a.send().body(memory.slice(0, MAX_MESSAGE).unwrap()));
            b.receive().message().carrying(bytes);
            a.finish(sent).done();
        };
        let carried = a.carried(|| (0..4).for_each(|_| send()));
        assert!(are_both_used(&carried), "{carried:?}");
    });
}

#[test]
fn paths_add_up_whatever_their_rates_and_a_slow_one_holds_nothing_up() {
    on_every_profile(|net| {
        let (a, b, [_, second]) = pair(net, "");
        for slowness in [2, 1000, 10, 1] {
            let rate = GIGABYTE / slowness;
            net.world().inject(second, Fault::Bandwidth(rate)).unwrap();
            net.pass(2 * SECOND);
            (0..20).for_each(|_| a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE));
            let since = net.now();
            (0..10).for_each(|_| a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE));
            let reached = (20 * MAX_MESSAGE) as f64 / (net.now() - since).as_secs_f64();
            let share = reached / (GIGABYTE + rate) as f64;
            assert!((0.7..=1.0).contains(&share), "{share} with a path {slowness} times as slow");
        }
        assert_eq!(a.losses(), [0, 0]);
    });
}

#[test]
fn a_pulled_cable_pauses_for_the_path_timeout_and_nothing_happens_twice_or_out_of_order() {
    on_every_profile(|net| {
        let (a, b, devices) = pair(net, "");
        let region = b.expose(&a, Bytes::new(8, 0), Rights::ALL);
        region.write_at(0, &[0; 8]).unwrap();
        for (round, device) in devices.into_iter().enumerate() {
            let body = |nth: usize| Bytes::new([50, 100 * KIB][nth % 2], nth);
            let sends = (0..16).map(|nth| a.submit(a.send().body(a.buf(body(nth)))));
            let add = || a.submit(Op::fetch_add(a.connection, region.handle(), 0, 1));
            let (sends, adds): (Vec<_>, Vec<_>) = sends.map(|send| (send, add())).unzip();
            net.pass(Duration::from_micros(40));
            net.world().inject(device, Fault::LinkDown).unwrap();
            let since = net.now();
            (0..16).for_each(|nth| _ = b.receive().message().carrying(body(nth)));
            sends.into_iter().for_each(|send| _ = a.finish(send).done());
            let found = adds.into_iter().map(|add| a.finish(add).value() as usize);
            assert!(found.eq(16 * round..16 * round + 16));
            let pause = net.now() - since;
            assert!(SECOND < pause && pause < SECOND * 3 / 2, "{pause:?}");

            let states = if round == 0 { [Down, Up] } else { [Up, Down] };
            [&a, &b].iter().for_each(|side| side.await_paths(side.connection, &states));
            assert!(!a.info(a.connection).paths[round].cause.is_empty());
            net.world().inject(device, Fault::LinkUp).unwrap();
            [&a, &b].iter().for_each(|side| side.await_paths(side.connection, &[Up, Up]));
            assert!(are_both_used(&a.carried(|| (0..4).for_each(|_| a.exchange(
                &b,
                MAX_MESSAGE,
                0
            )))));
        }
        assert_eq!((a.losses(), b.losses()), (vec![1, 1], vec![1, 1]));
    });
}

#[test]
fn a_path_that_turns_slow_holds_a_transfer_up_only_for_the_path_timeout() {
    on_every_profile(|net| {
        let (a, b, [_, second]) = pair(net, "");
        (0..4).for_each(|_| a.exchange(&b, MAX_MESSAGE, 0));
        // On a device that reads, a slow READ is silence; in frames the bytes trickle.
        net.world().inject(second, Fault::Bandwidth(40_000)).unwrap();
        let since = net.now();
        a.exchange(&b, MAX_MESSAGE, 0);
        assert!(net.now() - since < 2 * SECOND, "{:?}", net.now() - since);
    });
}

#[test]
fn a_steady_slow_path_is_kept_however_a_quick_one_comes_and_goes() {
    for outage in (2..12).map(|tenths| SECOND * tenths / 4) {
        on(Profile::Hns, |net| {
            let (a, b, [quick, slow]) = pair(net, "");
            net.world().inject(slow, Fault::Bandwidth(300_000)).unwrap();
            (0..8).for_each(|_| a.exchange(&b, MAX_MESSAGE, 0));
            let (body, lost) = (a.alloc(MAX_MESSAGE).share(), a.losses()[1]);
            net.world().inject(quick, Fault::LinkDown).unwrap();
            let sends = [(); 4].map(|()| a.submit(a.send().body(body.clone())));
            net.pass(SECOND + outage);
            net.world().inject(quick, Fault::LinkUp).unwrap();
            (0..4).for_each(|_| _ = b.receive().message());
            sends.into_iter().for_each(|send| _ = a.finish(send).done());
            assert_eq!(a.losses()[1], lost, "after an outage of {outage:?}");
        });
    }
}

#[test]
fn a_path_that_has_turned_slow_is_not_given_up_for_one_that_is_cut() {
    for delay in (0..6).map(|eighths| SECOND * eighths / 8) {
        on(Profile::Hns, |net| {
            let (a, b, [first, second]) = pair(net, "");
            (0..4).for_each(|_| a.exchange(&b, MAX_MESSAGE, 0));
            net.world().inject(second, Fault::Bandwidth(100_000)).unwrap();
            let send = a.submit(a.send().body(a.alloc(MAX_MESSAGE)));
            net.pass(delay);
            net.world().inject(first, Fault::LinkDown).unwrap();
            b.receive().message();
            a.finish(send).done();
        });
    }
}

#[test]
fn paths_too_slow_for_a_body_within_grace_outlive_its_cancel_or_revoke() {
    on_every_profile(|net| {
        let (a, b, devices) = pair(net, "");
        let region = b.expose(&a, Bytes::new(MAX_MESSAGE, 0), Rights::ALL);
        devices.iter().for_each(|&it| net.world().inject(it, Fault::Bandwidth(20_000)).unwrap());
        let send = a.submit(a.send().body(a.alloc(MAX_MESSAGE)));
        net.pass(5 * SECOND);
        assert_eq!(a.run(Op::cancel(send)).value(), 1);
        a.finish(send).failed(ErrorKind::Cancelled, verbring::Outcome::Unknown);
        net.pass(15 * SECOND);

        let read = a.submit(Op::read(a.connection, region.handle(), 0, a.alloc(MAX_MESSAGE)));
        net.pass(5 * SECOND);
        b.run(Op::revoke(region)).done();
        let error = a.finish(read).result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnknownRegion, "{error}");

        // So many parts come in frames, behind the slices.
        let list = Vec::from_iter((0..9).map(|_| verbring::Part::from(a.alloc(4 * KIB))));
        let calls =
            [a.call().body(a.alloc(MAX_MESSAGE)), a.call().body(list)].map(|it| a.submit(it));
        (0..2).for_each(|_| _ = b.run(Op::reply(b.receive().request())).done());
        calls.into_iter().for_each(|call| _ = a.finish(call).reply(0));
        a.ping(&b);
    });
}

#[test]
fn a_buffer_comes_back_only_once_its_lost_path_is_fenced() {
    on(Profile::Mlx5, |net| {
        let (a, b, [first, _]) = pair(net, "");
        b.inject(Fault::Flushes(Flushes::Withheld));
        for micros in [10, 20, 40] {
            a.exchange(&b, MAX_MESSAGE, 0);
            let send = a.submit(a.send().body(a.buf(Bytes::new(MAX_MESSAGE, 1))));
            net.pass(Duration::from_micros(micros));
            net.world().inject(first, Fault::LinkDown).unwrap();
            let arrived = b.receive().message().carrying(Bytes::new(MAX_MESSAGE, 1));
            assert!(!net.world().can_reach(arrived.body.as_ref().unwrap()));
            let sent = a.finish(send).done().sent_buf();
            assert!(!net.world().can_reach(&sent));
            net.world().inject(first, Fault::LinkUp).unwrap();
            [&a, &b].iter().for_each(|side| side.await_paths(side.connection, &[Up, Up]));
        }
    });
}

#[test]
fn a_listener_outlives_one_of_its_devices_and_the_path_returns_with_it() {
    on_every_profile(|net| {
        let (a, b, [first, _]) = pair(net, "");
        let calls = a.start_calls(10, 100 * KIB);
        net.pass(Duration::from_micros(20));
        net.world().inject(first, Fault::RemoveDevice).unwrap();
        b.echo(10, 100 * KIB);
        a.check_echoes(calls, 100 * KIB);
        a.await_paths(a.connection, &[Down, Up]);
        net.pass(3 * SECOND);
        net.world().inject(first, Fault::RestoreDevice).unwrap();
        a.await_paths(a.connection, &[Up, Up]);
        // A path that returns starts with a probe, and is trusted with more as that lands.
        (0..4).for_each(|_| a.exchange(&b, MAX_MESSAGE, 0));
        assert!(are_both_used(&a.carried(|| (0..4).for_each(|_| a.exchange(&b, MAX_MESSAGE, 0)))));
    });
}

#[test]
fn a_standby_carries_messages_only_while_it_has_to() {
    on(Profile::Mlx5, |net| {
        let (a, b, [first, _]) = pair(net, "+standby");
        let used = || {
            let carried = b.carried(|| a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE));
            carried.iter().map(|&bytes| bytes > 0).collect::<Vec<_>>()
        };
        assert!(b.info(b.connection).paths[1].standby);
        assert_eq!(used(), [true, false]);
        for (fault, state, expected) in
            [(Fault::LinkDown, Down, [false, true]), (Fault::LinkUp, Up, [true, false])]
        {
            net.world().inject(first, fault).unwrap();
            [&a, &b].iter().for_each(|side| side.await_paths(side.connection, &[state, Up]));
            assert_eq!(used(), expected);
        }
    });
}

#[test]
fn a_paused_peer_loses_no_path_and_only_the_last_loss_is_a_disconnection() {
    on(Profile::Mlx5, |net| {
        let (a, b, devices) = pair(net, "");
        b.freeze();
        net.pass(3 * SECOND);
        b.thaw();
        net.pass(3 * SECOND);
        assert_eq!((a.losses(), b.losses()), (vec![0, 0], vec![0, 0]));

        net.world().inject(devices[0], Fault::LinkDown).unwrap();
        net.pass(10 * SECOND);
        a.ping(&b);
        net.world().inject(devices[1], Fault::LinkDown).unwrap();
        [&a, &b].iter().for_each(|side| assert_eq!(side.await_loss().kind(), ErrorKind::PeerLost));
        net.until("the queue pairs are gone", || {
            a.objects().queue_pairs + b.objects().queue_pairs == 0
        });
    });
}

#[test]
fn a_first_address_that_is_silent_holds_a_connect_up_only_for_the_path_timeout() {
    on(Profile::Mlx5, |net| {
        let ((client, _), (server, devices)) =
            (end_with_two_devices(net), end_with_two_devices(net));
        let (listener, silent) = (listen(&server, devices), net.end());
        let unanswered = silent.listen();
        silent.freeze();
        let (list, since) = (format!("{},{}", unanswered.address, listener.address), net.now());
        let connect = client.submit(Op::connect(&list).all_paths());
        server.accept(&listener);
        let connection = client.finish(connect).connected().connection;
        assert!(net.now() - since < SECOND * 3 / 2);
        silent.thaw();
        client.await_paths(connection, &[WrongServer, Up, Up]);
    });
}

#[test]
fn another_server_is_found_out_and_hears_of_nothing() {
    on_every_profile(|net| {
        let (client, right, wrong) = (net.end(), net.end(), net.end());
        let (listener, other) = (right.listen(), wrong.listen());
        // It has a session of its own under the same index.
        let bystander = net.end();
        let (_, kept) = bystander.connect_all_paths(&wrong, &other, &other.address);
        let inbox = wrong.start_receive(Op::receive());

        let list = format!("{},{}", listener.address, other.address);
        let connect = client.submit(Op::connect(&list).all_paths());
        let accepted = right.accept(&listener);
        let dialled = client.finish(connect).connected().connection;
        let (a, b) = (Side::new(client, dialled), Side::new(right, accepted));
        a.await_paths(dialled, &[Up, WrongServer]);
        assert!(a.info(dialled).paths[1].cause.contains("another server"));
        assert_eq!(a.carried(|| a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE))[1], 0);

        a.run(Op::close(dialled)).done();
        assert!(
            matches!(b.receive().result, Ok(Event::Disconnected(why)) if why.kind() == ErrorKind::Closed)
        );
        assert!(!wrong.has(other.ticket) && !wrong.has(inbox));
        wrong.await_paths(kept, &[Up]);
    });
}

#[test]
fn paths_count_towards_max_connections_and_are_given_back() {
    on(Profile::Mlx5, |net| {
        let with_room = |room: usize| net.end_with(|config| config.max_connections = room);
        let (client, server) = (with_room(3), with_room(3));
        let listener = server.listen();
        let twice = format!("{0},{0}", listener.address);
        let error = client
            .refuses(Op::connect(&format!("{twice},{twice}")).all_paths(), ErrorKind::LimitReached)
            .error;
        assert!(error.to_string().contains("max_connections"), "{error}");
        for _ in 0..3 {
            let (dialled, _) = client.connect_all_paths(&server, &listener, &twice);
            client.refuses(Op::connect(&listener.address), ErrorKind::LimitReached);
            client.run(Op::close(dialled)).done();
            net.pass(SECOND);
        }
        let cramped = with_room(1);
        let error = client
            .fails(Op::connect(&cramped.listen().address).all_paths(), ErrorKind::LimitReached)
            .error;
        assert!(error.to_string().contains("several paths"), "{error}");
    });
}

#[test]
fn lists_that_make_no_sense_are_refused_with_the_remedy() {
    on(Profile::Mlx5, |net| {
        let (end, nine) = (net.end(), ["rdma://10.0.0.9:1"; 9].join(","));
        for (op, remedy) in [
            (Op::connect(&nine).all_paths(), "name fewer"),
            (Op::connect("rdma://10.0.0.9:1,shm://a").all_paths(), "leave this one out"),
            (Op::connect("rdma://10.0.0.9:1+standby"), "all paths"),
            (Op::connect("rdma://10.0.0.9:1+spare").all_paths(), "+standby and +from=IP"),
            (Op::connect("rdma://10.0.0.9:1+from=eth0"), "+from=IP"),
            (Op::listen("rdma://10.0.0.1:1+standby"), "the side that connects"),
        ] {
            let error = end.refuses(op, ErrorKind::InvalidInput).error;
            assert!(error.to_string().contains(remedy), "{error}");
        }
        // The two share a bit.
        let (a, _) = net.pair();
        a.refuses(a.send().all_paths(), ErrorKind::InvalidInput);
        a.refuses(Op::connect("rdma://10.0.0.9:1").receipt(), ErrorKind::InvalidInput);
    });
}

#[test]
fn small_messages_leave_a_short_link_room_for_slices() {
    on(Profile::Mlx5, |net| {
        let tune = |config: &mut Config| {
            usual_timers(config);
            (config.max_connections, config.ring_depth) = (256, 4096);
            (config.small_buffers, config.credits) = (8192, 64);
        };
        let (client, server) = (net.end_with(tune), net.end_with(tune));
        net.world().add_device(client.host(), Profile::Mlx5);
        let second = net.world().add_device(server.host(), Profile::Mlx5);
        let listener = listen(&server, [server.host(), second]);
        // So many share the carrier's device that each link has a few packets' credit.
        let connect = |_| client.connect_all_paths(&server, &listener, &listener.address).0;
        let connections = Vec::from_iter((0..64).map(connect));
        let (inbox, body) = (server.start_receive(Op::receive()), client.alloc(8 * KIB).share());
        let send = |to| (to, client.push(Op::send(to).body(body.clone())));
        let mut sends = Vec::from_iter(connections.repeat(32).into_iter().map(send));
        let (mut sent, mut delivered, mut call, mut request) = (sends.len(), 0, None, None);
        net.until_completed(|| {
            for it in sends.iter_mut().filter(|it| client.try_next(it.1).is_some()) {
                (*it, sent) = (send(it.0), sent + 1);
            }
            while let Some(arrival) = server.try_next(inbox) {
                match arrival.result {
                    Ok(Event::Request(it)) => request = Some(it),
                    _ => delivered += 1,
                }
            }
            if delivered > 5000 && call.is_none() {
                call =
                    Some(client.submit(Op::call(connections[0]).body(client.alloc(MAX_MESSAGE))));
            }
            request.is_some() || delivered > 50_000
        });
        server.run(Op::reply(request.expect("the large call is not starved"))).done();
        client.finish(call.unwrap()).reply(0);
        (delivered..sent).for_each(|_| _ = server.next(inbox).message());
        assert!(client.info(connections[0]).paths.iter().all(|path| path.losses == 0));
    });
}
