//! What devices differ in, several at once, and their removal.

use crate::support::{Expect, KIB, MAX_MESSAGE, Side};
use crate::{SECOND, on, on_every_profile};
use verbring::sim::{DeviceCall, Fault, Objects, Profile};
use verbring::{BulkPath, ErrorKind, Op};

#[test]
fn ece_is_agreed_where_both_have_it_and_absent_without_error_elsewhere() {
    use Profile::{Iwarp, Minimal, Mlx5};
    on(Mlx5, |net| {
        for (dialler, listener) in [(Mlx5, Mlx5), (Mlx5, Minimal), (Minimal, Mlx5), (Iwarp, Iwarp)]
        {
            let (a, b) = Side::join(net.end_on(dialler, |_| ()), net.end_on(listener, |_| ()));
            let (ours, theirs) = (a.info(a.connection).ece, b.info(b.connection).ece);
            assert_eq!((ours, ours.is_some()), (theirs, (dialler, listener) == (Mlx5, Mlx5)));
            a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE);
        }
    });
}

#[test]
fn one_context_serves_several_devices_and_outlives_one() {
    on(Profile::Mlx5, |net| {
        let server = net.end();
        let others =
            [Profile::Iwarp, Profile::Minimal].map(|it| net.world().add_device(server.host(), it));
        let addresses = [server.host(), others[0], others[1]];
        let listener = server.listen_with(Op::listen("rdma://0.0.0.0:7001"));
        let inbox = server.watch(Op::receive());
        let mut pairs = Vec::new();
        for (&profile, address) in Profile::ALL.iter().zip(addresses) {
            let client = net.end_on(profile, |_| ());
            let connect = client.submit(Op::connect(&format!("rdma://{address}:7001")));
            let served = Side { connection: server.accept(&listener), end: server.clone(), inbox };
            let dialled = client.finish(connect).connected().connection;
            pairs.push((Side::new(client, dialled), served));
        }
        let facts = pairs.iter().map(|(_, served)| served.info(served.connection));
        let facts: Vec<_> =
            facts.map(|it| (it.device, it.shared_receive_queue, it.bulk_path)).collect();
        let expected = [
            ("sim_mlx5_0".into(), true, BulkPath::Window),
            ("sim_iwarp_1".into(), false, BulkPath::Fragments),
            ("sim_minimal_2".into(), false, BulkPath::Fragments),
        ];
        assert_eq!(facts, expected);
        pairs.iter().for_each(|(a, b)| a.exchange(b, MAX_MESSAGE, MAX_MESSAGE));

        server.inject(Fault::RemoveDevice);
        let (cut_off, served) = pairs.remove(0);
        assert_eq!(served.await_loss().kind(), ErrorKind::Unavailable);
        cut_off.end.vanish();
        pairs.iter().for_each(|(a, b)| a.exchange(b, MAX_MESSAGE, MAX_MESSAGE));
    });
}

#[test]
fn a_device_removed_under_load_fails_its_work_is_let_go_and_can_come_back() {
    on_every_profile(|net| {
        let (a, b) = net.pair();
        let calls = [&a, &b].map(|side| side.start_calls(30, 40 * KIB));
        net.pass(SECOND / 50_000);
        b.inject(Fault::RemoveDevice);
        for (side, calls) in [&a, &b].iter().zip(calls) {
            // A side with nothing to send finds out at its next keepalive, or its next call.
            side.submit(Op::cancel_all_on(side.connection));
            calls.into_iter().for_each(|call| drop(side.finish(call).result.unwrap_err()));
        }
        // A post may fail before the event comes.
        assert!(matches!(b.await_loss().kind(), ErrorKind::Unavailable | ErrorKind::PeerLost));
        assert_eq!(a.await_loss().kind(), ErrorKind::PeerLost);
        net.until("the device is let go", || b.objects() == Objects::default());
        net.pass(SECOND);
        assert!((0..100).all(|_| !net.world().step()), "a reactor spins");

        b.inject(Fault::RestoreDevice);
        let (dialled, accepted) = a.connect(&b, &b.listen());
        a.on(dialled).exchange(&b.on(accepted), MAX_MESSAGE, MAX_MESSAGE);
    });
}

#[test]
fn a_broken_queue_costs_its_connections_and_no_more() {
    for fault in
        [Fault::BreakQueuePair, Fault::BreakCompletionQueue, Fault::BreakSharedReceiveQueue]
    {
        on(Profile::Mlx5, |net| {
            let (a, b) = net.pair();
            a.start_calls(10, 40 * KIB);
            net.pass(SECOND / 100_000);
            b.inject(fault.clone());
            [&a, &b].iter().for_each(|side| drop(side.await_loss()));
            let (dialled, accepted) = a.connect(&b, &b.listen());
            a.on(dialled).exchange(&b.on(accepted), MAX_MESSAGE, MAX_MESSAGE);
            net.until("one set of queues is left", || b.objects().domains == 1);
        });
    }
}

#[test]
fn a_large_cq_that_memlock_has_no_room_for_gives_way_to_small_ones() {
    on(Profile::Mlx5, |net| {
        let [client, server] = [(); 2].map(|()| net.end_with(|it| it.max_connections = 100));
        let listener = server.listen();
        client.connect(&server, &listener);
        client.inject(Fault::Fail { call: DeviceCall::CreateCq, after: 0 });
        (0..70).for_each(|_| _ = client.connect(&server, &listener));
        let last = client.connect(&server, &listener);
        assert_eq!([&client, &server].map(|it| it.objects().completion_queues), [3, 2]);
        Side::new(client, last.0).ping(&Side::new(server, last.1));
    });
}
