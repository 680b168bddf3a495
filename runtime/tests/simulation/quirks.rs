//! Where particular devices depart from what the verbs seem to promise.

use crate::support::{Bytes, Expect, KIB, SMALL, Side};
use crate::{SECOND, on};
use verbring::sim::{Fault, Profile};
use verbring::{Bulk, ErrorKind, Op};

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
fn on_hns_small_messages_of_every_length_go_inline() {
    on(Profile::Hns, |net| {
        let (a, b) = net.pair();
        // A send buffer would not come back in time, and each connection has only so many.
        a.inject(Fault::LateCompletions(SECOND));
        let started = net.now();
        for len in (0..=184).step_by(8).chain([100; 16]) {
            a.submit(a.send().body(a.buf(Bytes::new(len, 1))));
            b.receive().message().carrying(Bytes::new(len, 1));
        }
        assert!(net.now() - started < SECOND);
    });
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
