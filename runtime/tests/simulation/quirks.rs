//! Where particular devices depart from what the verbs seem to promise.

use crate::support::{Expect, KIB, SMALL, Side};
use crate::{SECOND, on};
use verbring::sim::{Fault, Profile, World};
use verbring::{Bulk, Config, ErrorKind, Op, Outcome};

#[test]
fn on_cxgb4_short_reads_in_one_chain_bring_the_right_bytes() {
    on(Profile::Cxgb4, |net| {
        let (a, b) = net.pair_with(|config| config.bulk = Bulk::PoolKey);
        for len in [SMALL + 1, 20 * KIB, 260 * KIB] {
            let count = (512 * KIB / len).min(12);
            let calls = a.start_calls(count, len);
            b.echo(count, len);
            a.check_echoes(calls, len);
        }
        assert!(b.activity().reads > 24, "the bodies were not read");
    });
}

#[test]
fn on_cxgb4_no_credit_counts_on_a_receive_that_was_put_off() {
    on(Profile::Cxgb4, |net| {
        let server = net.end_with(|config| (config.credits, config.small_buffers) = (64, 1024));
        let (listener, inbox) = (server.listen(), server.start_receive(Op::receive()));
        let dial = |_| {
            let client = net.end();
            let (dialled, accepted) = client.connect(&server, &listener);
            (Side::new(client, dialled), accepted)
        };
        let clients: Vec<_> = (0..6).map(dial).collect();
        for _ in 0..4 {
            for (client, _) in &clients {
                (0..60).for_each(|_| _ = client.push(client.send().body(client.alloc(SMALL))));
                client.with_ring(|ring| ring.flush());
            }
            (0..6 * 60).for_each(|_| drop(server.next(inbox).message()));
            net.pass(SECOND / 1000);
        }
        assert!(!server.info(clients[0].1).shared_receive_queue);
    });
}

#[test]
fn on_soft_roce_a_read_that_succeeds_without_its_data_is_not_believed() {
    // The first and the last piece, and those between.
    for after in 0..3 {
        on(Profile::SoftRoce, |net| {
            let (a, b) = net.pair();
            let call = a.submit(a.call());
            let request = b.receive().request();
            a.inject(Fault::FalseRead(after));
            b.submit(Op::reply(request).body(b.alloc(600 * KIB)));
            assert_eq!(a.finish(call).result.unwrap_err().kind(), ErrorKind::PeerLost);
        });
    }
}

#[test]
fn on_hns_and_bnxt_no_message_goes_inline_that_would_be_corrupted() {
    for profile in [Profile::Hns, Profile::Bnxt] {
        on(profile, |net| {
            let (a, b) = net.pair();
            (0..=256).step_by(8).chain([20 * KIB]).for_each(|len| a.exchange(&b, len, len));
            a.run(Op::close(a.connection)).done();
        });
    }
}

#[test]
fn on_iwarp_a_dial_that_is_given_up_never_blocks_the_control_thread() {
    on(Profile::Iwarp, |net| {
        let (client, server) = (net.end(), net.freezable_end(|_| ()));
        let (listener, before) = (server.listen(), client.objects().queue_pairs);
        let dial = || Op::connect(&listener.address).timeout(SECOND);
        server.freeze();
        for _ in 0..3 {
            [(); 8]
                .map(|()| client.submit(dial()))
                .into_iter()
                .for_each(|it| drop(client.finish(it)));
        }
        assert_eq!(
            (client.activity().blocking_calls, client.objects().queue_pairs),
            (0, before + 8)
        );

        server.thaw();
        net.until("the queue pair has gone", || client.objects().queue_pairs == before);
        net.pass(SECOND);
        server.discard_completions();
        client.connect(&server, &listener);

        server.freeze();
        client.fails(dial(), ErrorKind::TimedOut);
        let host = client.host();
        client.vanish();
        net.until("nothing is left", || net.world().objects(host).registrations == 0);
        assert_eq!(net.world().activity(host).blocking_calls, 0);
        server.thaw();
    });
}

#[test]
fn on_iwarp_an_unanswered_dial_keeps_no_pool_of_a_dropped_client_registered() {
    let mut world = World::new(1);
    let [near, far] = [(); 2].map(|()| world.add_host(Profile::Iwarp).unwrap());
    let [mut dialler, mut listener] =
        [near, far].map(|host| world.attach(host, Config::small()).unwrap().ring().unwrap());
    let address = format!("rdma://{far}:7000");
    listener.submit(Op::listen(&address)).unwrap();
    world.wait(&mut listener).result.unwrap();
    world.inject(far, Fault::Freeze).unwrap();
    dialler.submit(Op::connect(&address).timeout(SECOND)).unwrap();
    world.wait(&mut dialler).failed(ErrorKind::TimedOut, Outcome::NotSent);
    drop(dialler);
    world.advance(SECOND);
    let left = world.objects(near);
    assert_eq!((left.queue_pairs, left.registrations), (1, 1), "the dial and the link buffers");
}

#[test]
fn on_mlx5_a_library_without_locks_is_refused_by_name() {
    on(Profile::Mlx5, |net| {
        let (client, server) = (net.end(), net.end());
        let listener = server.listen();
        client.inject(Fault::SingleThreaded);
        let failure = client.refuses(Op::connect(&listener.address), ErrorKind::Unavailable);
        assert!(failure.error.to_string().contains("MLX5_SINGLE_THREADED"), "{}", failure.error);
        client.inject(Fault::Heal);
        client.connect(&server, &listener);
    });
}
