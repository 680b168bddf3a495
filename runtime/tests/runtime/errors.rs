//! Mistakes get one clear line that names the cause and the remedy.

use crate::echo::config;
use crate::support::{Bytes, Expect, Link, MAX_MESSAGE, MIB, Net, Place, Setup, unique_name};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::time::Duration;
use verbring::{
    Client, Config, Connection, Error, ErrorKind, Flush, Mode, Op, Rights, allowed_cpus,
};

tests! {
    bad_addresses,
    absent_device_or_library unless has_a_device,
    refused_connection,
    size_over_the_limit,
    limits_come_with_their_numbers,
    cpu_outside_the_cpuset,
    settings_out_of_range,
    too_few_file_descriptors,
}

/// A remedy follows a semicolon.
#[track_caller]
fn assert_clear(error: &Error, mentions: &[&str]) {
    let line = error.to_string();
    assert!(line.contains("; ") && !line.contains(char::is_control), "{line:?}");
    assert!(line.len() < 400, "{line}");
    for words in mentions {
        assert!(line.contains(words), "{line:?} does not mention {words:?}");
    }
}

fn on_shm(case: impl FnOnce(&Net)) {
    Net::run(Setup::new(Link::Shm, Place::Thread), case);
}

fn bad_addresses() {
    let long_name = format!("shm://{}", "n".repeat(500));
    let addresses = [
        "",
        ",",
        "127.0.0.1:1",
        "udp://127.0.0.1:1",
        "shm://",
        &long_name,
        "tcp://",
        "tcp://127.0.0.1",
        "tcp://127.0.0.1:65536",
        "tcp://127.0.0.1:-1",
        "tcp://:1",
        "tcp://::1:1",
        "rdma://[::1",
        "\u{1b}[2J\nshm://a",
    ];
    on_shm(|net| {
        let end = net.end();
        for (address, op) in addresses
            .into_iter()
            .flat_map(|text| [(text, Op::listen(text)), (text, Op::connect(text))])
        {
            let error = end.run(op).result.expect_err(address);
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{address:?}: {error}");
            assert_clear(&error, &[]);
        }
        let error = end.refuses(Op::connect(&"shm://a,".repeat(1000)), ErrorKind::TooLarge).error;
        assert_clear(&error, &["address"]);
    });
}

fn has_a_device() -> Option<&'static str> {
    let mut devices = std::fs::read_dir("/sys/class/infiniband").ok()?;
    devices.next().map(|_| "needs a host without an RDMA device")
}

fn absent_device_or_library() {
    on_shm(|net| {
        let (end, address) = (net.end(), "rdma://127.0.0.1:0");
        for op in [Op::listen(address), Op::connect(address)] {
            assert_clear(&end.refuses(op, ErrorKind::Unavailable).error, &[address]);
        }
    });
}

fn refused_connection() {
    on_shm(|net| {
        let address = format!("shm://{}", unique_name());
        let error = net.end().refuses(Op::connect(&address), ErrorKind::Refused).error;
        assert_clear(&error, &[&address, "start the server"]);
    });
}

fn size_over_the_limit() {
    on_shm(|net| {
        let (a, _b) = net.pair();
        let error = a.refuses(a.send().body(a.alloc(MAX_MESSAGE + 1)), ErrorKind::TooLarge).error;
        let sizes = format!("{} bytes is over the limit of {MAX_MESSAGE}", MAX_MESSAGE + 1);
        assert_clear(&error, &[&sizes, "max_message"]);
        assert_clear(&a.client.pool().alloc(100 * MIB).unwrap_err(), &["104857600", "send_bytes"]);
        assert_clear(
            &a.refuses(a.send().header(&[0; 65]), ErrorKind::TooLarge).error,
            &["65", "64"],
        );
    });
}

fn limits_come_with_their_numbers() {
    on_shm(|net| {
        let (a, b) = net.pair_with(|config| {
            (config.max_connections, config.max_regions, config.ring_depth) = (1, 1, 8);
            (config.max_message, config.send_bytes) = (MIB, 3 * MIB);
        });
        let line = |op: Op<'_>| a.run(op).result.unwrap_err();
        assert_clear(&line(Op::connect("shm://more")), &["all 1 connections", "max_connections"]);
        let nobody = [Connection::NONE; 3];
        let fan_out = a.submit(Op::fan_out(&nobody, 2));
        let verdict = std::iter::repeat_with(|| a.next(fan_out)).find(|it| !it.more).unwrap();
        assert_clear(&verdict.result.unwrap_err(), &["2 of 3 replicas failed, and 2 had to"]);

        let region = b.expose(&a, Bytes::new(100, 0), Rights::ALL);
        let past_the_end = Op::read(a.connection, region.handle(), 90, a.alloc(20));
        assert_clear(&line(past_the_end), &["ends at byte 110, and the region has 100"]);
        let long_flush = Op::flush(a.connection, region.handle(), 90, 50, Flush::Visible);
        assert_clear(&line(long_flush), &["ends at byte 140, and the region has 100"]);
        assert_clear(&region.read_at(99, &mut [0; 2]).unwrap_err(), &["101", "100"]);
        let second = b.run(Op::expose(b.connection, b.alloc(1), Rights::ALL));
        assert_clear(&second.result.unwrap_err(), &["all 1 regions", "max_regions"]);
        b.run(Op::revoke(region)).done();
        let local = || a.run(Op::expose(Connection::LOCAL, a.alloc(1), Rights::READ));
        let first = local().exposed();
        assert_clear(&local().result.unwrap_err(), &["all 1 regions", "max_regions"]);
        let flush = Op::flush(Connection::LOCAL, first.handle(), 0, 1, Flush::Persistent);
        assert!(!line(flush).to_string().contains("persisted"), "it is the right that is missing");
        assert_eq!(a.run(Op::cancel_all_on(Connection::LOCAL)).value(), 0);
        a.run(Op::revoke(first)).done();
        a.refuses(a.call().destination(a.alloc(10)).placing(), ErrorKind::InvalidInput);

        for len in [11, 20_000] {
            let call = a.submit(a.call().destination(a.alloc(10)));
            b.run(Op::reply(b.receive().request()).body(b.alloc(len))).done();
            let sizes = format!("a body of {len} bytes does not fit its destination of 10");
            assert_clear(&a.finish(call).result.unwrap_err(), &[&sizes]);
        }

        let held = a.alloc(MIB + 1);
        let error = a.client.pool().alloc(MIB).unwrap_err();
        assert_clear(&error, &["1048576 bytes", "1028 of the send arena's 2048 KiB", "send_bytes"]);
        drop(held);
        let mut ring = a.client.ring().unwrap();
        let error =
            std::iter::repeat_with(|| ring.push(Op::nop())).find_map(Result::err).unwrap().error;
        assert_clear(&error, &["8 taken and a depth of 8", "ring_depth"]);
    });
}

fn refusal(change: impl FnOnce(&mut Config)) -> Error {
    let mut config = config();
    change(&mut config);
    Client::attach(Mode::Thread, config).err().expect("the settings are refused")
}

fn cpu_outside_the_cpuset() {
    for cpu in [allowed_cpus().last().unwrap() + 1, 100_000, usize::MAX] {
        assert_clear(&refusal(|config| config.cpu = Some(cpu)), &[&cpu.to_string(), "CPU"]);
    }
}

fn settings_out_of_range() {
    type Change = fn(&mut Config);
    let changes: [(&str, Change); 10] = [
        ("max_message", |config| config.max_message = 8191),
        ("max_message", |config| config.max_message = usize::MAX),
        ("send_bytes", |config| config.send_bytes = 2 * MAX_MESSAGE - 1),
        ("receive_bytes", |config| config.receive_bytes = 2 * MAX_MESSAGE - 1),
        ("max_connections", |config| config.max_connections = 0),
        ("max_rings", |config| config.max_rings = 129),
        ("ring_depth", |config| config.ring_depth = 0),
        ("credits", |config| config.credits = 4097),
        ("keepalive", |config| config.keepalive = Duration::ZERO),
        ("name", |config| config.name = "n".repeat(256)),
    ];
    for (setting, change) in changes {
        let error = refusal(change);
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_clear(&error, &[setting]);
    }
}

fn too_few_file_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..limit }).unwrap();
    let mut config = config();
    config.max_connections = 1000;
    let attached = Client::attach(Mode::Thread, config);
    let now = getrlimit(Resource::Nofile).current;
    setrlimit(Resource::Nofile, limit).unwrap();
    match attached {
        Ok(_) => assert!(now > Some(1000), "the client may run out of fds later"),
        Err(error) => assert_clear(&error, &["max_connections", "ulimit -n"]),
    }
}
