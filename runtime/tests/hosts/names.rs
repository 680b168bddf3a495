//! Host names, address families and interfaces.

use crate::actor::Order;
use crate::stage::{Actor, assert_fails, cover, in_each_mode, run};
use std::collections::BTreeSet;
use std::net::{TcpListener, UdpSocket};
use std::time::Duration;

const HOSTS: &str =
    "127.0.0.1 near both\n::1 both\n192.0.2.99 both\n127.0.0.2 two\n127.0.0.3 two\n";

fn cover_names() {
    cover("/etc/hosts", HOSTS);
    cover("/etc/host.conf", "multi on\n");
    cover("/etc/nsswitch.conf", "hosts: files dns\n");
    cover("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
}

pub fn listeners_answer_only_where_they_were_told() {
    cover_names();
    let probes = ["127.0.0.1", "127.0.0.2", "[::1]"];
    let cases = [
        ("127.0.0.1", [true, false, false]),
        ("0.0.0.0", [true, true, false]),
        ("[::]", [false, false, true]),
        ("[::ffff:127.0.0.2]", [false, true, false]),
        ("127.2", [false, true, false]),
        ("both", [true, false, true]),
    ];
    in_each_mode("", |place| {
        let mut client = Actor::plain("");
        for (host, expected) in cases {
            let mut server = Actor::attached("", place, |_| ());
            let bound = server.listen(&format!("tcp://{host}:0,")).unwrap();
            let port = bound.rsplit_once(':').unwrap().1;
            let answers =
                probes.map(|probe| client.connect(&format!("tcp://{probe}:{port}")).is_ok());
            assert_eq!(answers, expected, "{bound}");
            // A daemon frees the port a moment after its client's death.
            drop(server);
            crate::stage::until(|| client.connect(&bound), Result::is_err).unwrap_err();
        }
    });
}

fn two_interfaces() {
    run("ip link add one type veth peer name two; ip link set one up; ip link set two up");
}

pub fn a_listener_follows_its_address() {
    two_interfaces();
    let change = |verb, interface| {
        run(&format!("ip address {verb} 192.0.2.5/24 dev {interface}"));
        run(&format!("ip address {verb} 2001:db8::5/64 dev {interface} nodad"));
    };
    change("add", "one");
    let (mut server, mut client) = (Actor::plain(""), Actor::plain(""));
    let bound = server.listen("tcp://192.0.2.5/24:0,tcp://[2001:db8::5/64]:0").unwrap();
    change("del", "one");
    change("add", "two");
    bound.split(',').for_each(|address| _ = client.connect(address).unwrap());
}

pub fn a_link_local_listener_ends_with_its_interface() {
    two_interfaces();
    run("ip address add fe80::5/64 dev one nodad");
    let (mut server, mut client) = (Actor::plain(""), Actor::plain(""));
    assert_fails(server.listen("tcp://[fe80::5]:7471"), &["InvalidInput", "%eth0"]);
    server.listen("tcp://[fe80::5%one]:7471").unwrap();
    run("ip link set one down; ip link set one up; ip address replace fe80::5/64 dev one nodad");
    client.connect("tcp://[fe80::5%one]:7471").unwrap();
    run("ip address del fe80::5/64 dev one; ip address add fe80::5/64 dev two nodad");
    assert_fails(server.ask::<()>(Order::AwaitEnd), &["moved"]);
    server.listen("tcp://[fe80::5%two]:7471").unwrap();
    run("ip link del two");
    assert_fails(server.ask::<()>(Order::AwaitEnd), &["lost its interface"]);
}

/// The name server never answers, and the resolver would wait for longer than the test may last.
pub fn a_slow_name_delays_only_what_needs_it() {
    cover_names();
    let name_server = UdpSocket::bind("127.0.0.1:53").unwrap();
    let mut server = Actor::plain("");
    server.listen("shm://a,tcp://near:7471").unwrap();
    in_each_mode("", |place| {
        let mut client = Actor::attached("", place, |config| config.max_connections = 128);
        assert_eq!(client.connect("shm://a,tcp://unneeded.test:1").unwrap().passed_over, "");
        let id = client.id();
        let slow =
            |range: std::ops::Range<u32>| range.map(|nth| format!("tcp://n{id}-{nth}.test:1"));
        let (mut asked, mut query) = (BTreeSet::new(), [0; 512]);
        let mut await_queries = |count: usize| {
            while asked.len() < count {
                let len = name_server.recv(&mut query).unwrap();
                let name =
                    String::from_utf8_lossy(&query[13..len][..query[12].into()]).into_owned();
                assert_ne!(name, "unneeded");
                asked.extend(name.starts_with(&format!("n{id}-")).then_some(name));
            }
        };
        client.ask::<()>(Order::Dial(slow(0..3).collect())).unwrap();
        await_queries(3);
        client.connect("tcp://near:7471").unwrap();
        client.listen("tcp://near:0").unwrap();

        // More than one client may have under way.
        client.ask::<()>(Order::Dial(slow(3..100).collect())).unwrap();
        await_queries(4);
        Actor::attached("", place, |_| ()).connect("tcp://near:7471").unwrap();
    });
    let brief = Duration::from_secs(2);
    let place = crate::actor::Place::Thread;
    let mut hasty = Actor::attached("", &place, |config| config.handshake_timeout = brief);
    let passed_over = hasty.connect("tcp://slow.test:1,shm://a").unwrap().passed_over;
    assert!(
        passed_over.contains("slow.test") && passed_over.contains("name server"),
        "{passed_over}"
    );
}

pub fn a_names_second_address_is_a_fallback() {
    cover_names();
    let (mut server, mut client) = (Actor::plain(""), Actor::plain(""));
    server.listen("tcp://127.0.0.2:2,tcp://127.0.0.3:3").unwrap();
    let mut patient = Actor::attached("", &crate::actor::Place::Thread, |config| {
        (config.path_timeout, config.grace) = (config.keepalive, config.keepalive)
    });
    // The resolver chooses the order.
    let notes =
        [2, 3].map(|port| patient.connect(&format!("tcp://two:{port}")).unwrap().passed_over);
    let [second, third] = &notes;
    let is_right = (second.is_empty() && third.contains("(127.0.0.2)"))
        || (third.is_empty() && second.contains("(127.0.0.3)"));
    assert!(is_right, "{notes:?}");

    let bound = server.listen("tcp://127.0.0.3:6,tcp://two:6,tcp://127.0.0.2:6").unwrap();
    assert_eq!(bound, "tcp://127.0.0.3:6,tcp://127.0.0.2:6");

    server.listen("tcp://127.0.0.1:8,tcp://[::1]:8,tcp://both:8").unwrap();

    // One that is silent does not get all of `handshake_timeout`, which is longer than the test may last.
    for (port, silent, served) in [(4, "127.0.0.2", "127.0.0.3"), (5, "127.0.0.3", "127.0.0.2")] {
        let _silent = TcpListener::bind((silent, port)).unwrap();
        server.listen(&format!("tcp://{served}:{port}")).unwrap();
        client.connect(&format!("tcp://two:{port}")).unwrap();
    }
}

pub fn routes_that_forbid_and_dials_that_meet_themselves_are_failures_that_may_pass() {
    let mut client = Actor::plain("");
    for kind in ["prohibit", "blackhole"] {
        run(&format!("ip route replace {kind} 192.0.2.0/24"));
        assert_fails(client.connect("tcp://192.0.2.1:1"), &["Unreachable", "firewall"]);
    }
    std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40000").unwrap();
    assert_fails(client.connect("tcp://127.0.0.1:40000"), &["Refused"]);
    crate::stage::until(
        || TcpListener::bind("127.0.0.1:40000"),
        |bound| {
            let waits = std::fs::read_to_string("/proc/net/tcp").unwrap().contains(":9C40 06 ");
            assert!(!waits, "the port is in TIME_WAIT");
            bound.is_ok()
        },
    )
    .unwrap();
}
