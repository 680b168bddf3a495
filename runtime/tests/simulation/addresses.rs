//! Whom a listener answers, addresses that move, and paths that do not match.

use crate::support::{End, Expect, Listener, MAX_MESSAGE, Side};
use crate::{SECOND, on};
use verbring::sim::{DeviceCall, Fault, Profile};
use verbring::{ErrorKind, Op};

fn reaches(client: &End<'_>, server: &End<'_>, listener: &Listener, address: &str) {
    let connect = client.submit(Op::connect(address));
    server.accept(listener);
    client.finish(connect).connected();
}

#[test]
fn a_listener_answers_only_on_what_it_named() {
    on(Profile::Mlx5, |net| {
        let (client, server) = (net.end(), net.end());
        let first = server.host();
        let second = net.world().add_device(first, Profile::Mlx5);
        let cases = [
            ("127.0.0.1".into(), [false, false]),
            ("127.8.9.10".into(), [false, false]),
            ("[::1]".into(), [false, false]),
            ("[::ffff:127.0.0.1]".into(), [false, false]),
            ("[::]".into(), [false, false]),
            ("0.0.0.0".into(), [true, true]),
            (first.to_string(), [true, false]),
            (format!("[::ffff:{second}]"), [false, true]),
        ];
        for (named, answers) in cases {
            let listener = server.listen_with(Op::listen(&format!("rdma://{named}:7000")));
            for (host, answers) in [first, second].into_iter().zip(answers) {
                for address in
                    [format!("rdma://{host}:7000"), format!("rdma://[::ffff:{host}]:7000")]
                {
                    if answers {
                        reaches(&client, &server, &listener, &address);
                    } else {
                        client.refuses(Op::connect(&address), ErrorKind::Refused);
                    }
                }
            }
            server.cancel(listener.ticket);
        }
    });
}

#[test]
fn a_listener_follows_its_address_there_and_back_and_keeps_its_port() {
    on(Profile::Mlx5, |net| {
        let (client, server) = (net.end(), net.end());
        let other = net.world().add_device(server.host(), Profile::Minimal);
        let listener = server.listen();
        for device in ["sim_minimal_1", "sim_mlx5_0"] {
            server.inject(Fault::SwapAddresses(other));
            net.pass(SECOND / 100);
            let (_, accepted) = client.connect(&server, &listener);
            assert_eq!(server.info(accepted).device, device);
        }
    });
}

#[test]
fn a_listener_waits_a_moment_for_a_device_and_then_ends_with_an_error() {
    on(Profile::Mlx5, |net| {
        let (client, server) = (net.end(), net.end());
        let other = net.world().add_device(server.host(), Profile::Mlx5);
        let listener = server.listen();
        let move_to_no_device = || {
            net.world().inject(other, Fault::RemoveDevice).unwrap();
            server.inject(Fault::SwapAddresses(other));
        };
        move_to_no_device();
        net.pass(SECOND);
        server.inject(Fault::RestoreDevice);
        net.pass(SECOND);
        client.connect(&server, &listener);

        move_to_no_device();
        let error = server.finish(listener.ticket).result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains("moved to eth0"), "{error}");
    });
}

#[test]
fn a_listener_that_cannot_be_bound_again_ends_with_an_error() {
    on(Profile::Mlx5, |net| {
        let server = net.end();
        let other = net.world().add_device(server.host(), Profile::Mlx5);
        let listener = server.listen();
        server.inject(Fault::Fail { call: DeviceCall::Listen, after: 0 });
        server.inject(Fault::SwapAddresses(other));
        let error = server.finish(listener.ticket).result.unwrap_err().to_string();
        assert!(error.contains("moved") && server.objects().endpoints == 0, "{error}");
    });
}

#[test]
fn a_dialler_with_the_smaller_mtu_works_and_one_with_the_larger_is_told_both() {
    on(Profile::Mlx5, |net| {
        let (small, large) = (net.end(), net.end());
        small.inject(Fault::Mtu(1024));
        let listener = small.listen();
        let failure = large.refuses(Op::connect(&listener.address), ErrorKind::Unreachable);
        let text = failure.error.to_string();
        assert!(text.contains("MTU is 4096") && text.contains("1024"), "{text}");
        assert!(!small.has(listener.ticket), "the application was bothered");
        let (a, b) = Side::join(small, large);
        a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE);
    });
}

#[test]
fn a_path_that_drops_large_packets_is_named() {
    on(Profile::Mlx5, |net| {
        let (a, b) = net.pair();
        b.inject(Fault::Mtu(1024));
        a.exchange(&b, 64, 64);
        a.start_calls(1, 4096);
        let error = a.await_loss();
        assert!(
            error.kind() == ErrorKind::PeerLost && error.to_string().contains("MTU"),
            "{error}"
        );
    });
}

#[test]
fn a_dial_that_is_taken_for_a_stale_connection_starts_again_but_not_for_ever() {
    on(Profile::Mlx5, |net| {
        let (client, server) = (net.end(), net.end());
        let listener = server.listen();
        server.inject(Fault::StaleConnections(2));
        client.connect(&server, &listener);
        server.inject(Fault::StaleConnections(u32::MAX));
        let failure = client.refuses(Op::connect(&listener.address), ErrorKind::Unreachable);
        assert!(failure.error.to_string().contains("stale"), "{}", failure.error);
        net.until("one queue pair is left", || client.objects().queue_pairs == 1);
    });
}
