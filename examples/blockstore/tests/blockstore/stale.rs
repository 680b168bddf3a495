//! A node against a gateway played by hand, which delivers calls in just the order that hurts.

use crate::OBJECT;
use crate::cluster::{Cluster, Link, PATIENCE};
use std::fs;
use verbring::{Client, Config, Connection, ErrorKind, Mode, Op, Ring};
use verbring_blockstore::protocol::{Control, Fault, HELLO, Header, Step, Verb};
use verbring_blockstore::record::{Layout, Record};
use zerocopy::IntoBytes;

struct Gateway {
    ring: Ring,
    connection: Connection,
    epoch: u64,
}

fn layout() -> Layout {
    Layout { size: 2 * OBJECT, copies: 1, nodes: vec![1], seed: 1 }
}

impl Gateway {
    fn connect(cluster: &Cluster, epoch: u64) -> Self {
        let mut config = Config::default();
        (config.max_message, config.send_bytes, config.receive_bytes) = (8192, 1 << 20, 1 << 20);
        (config.max_connections, config.small_buffers) = (2, 8);
        let mut ring = Client::attach(Mode::Thread, config).unwrap().ring().unwrap();
        ring.submit(Op::connect(&cluster.addresses[0]).header(HELLO)).unwrap();
        let connected = ring.wait().unwrap();
        connected.result.unwrap();
        Self { ring, connection: connected.connection, epoch }
    }

    fn create() -> (Cluster, Self) {
        let cluster = Cluster::in_memory(Link::Shm, 1);
        let mut gateway = Self::connect(&cluster, 1);
        gateway.control("test", Step::Create(layout()), 0).unwrap();
        gateway.enter(Step::Claim, 0).unwrap();
        (cluster, gateway)
    }

    fn call(&mut self, header: &[u8], body: &[u8]) -> Result<(), Fault> {
        let body = self.ring.pool().copy(body).unwrap();
        let call = Op::call(self.connection).header(header).body(body).timeout(PATIENCE);
        self.ring.submit(call).unwrap();
        let reply = self.ring.wait().unwrap();
        reply.result.unwrap();
        Fault::check(&reply.header)
    }

    fn control(&mut self, disk: &str, step: Step, floor: u64) -> Result<(), Fault> {
        let header = Header { floor: floor.into(), ..Header::new(Verb::Control) };
        let json = serde_json::to_vec(&Control { disk: disk.into(), step }).unwrap();
        self.call(header.as_bytes(), &json)
    }

    fn enter(&mut self, step: fn(Record) -> Step, floor: u64) -> Result<(), Fault> {
        self.control("test", step(Record { layout: layout(), epoch: self.epoch }), floor)
    }

    fn write(&mut self, sequence: u64, floor: u64, offset: u64, data: &[u8]) -> Result<(), Fault> {
        let [sequence, floor, offset, epoch] =
            [sequence, floor, offset, self.epoch].map(Into::into);
        let len = (data.len() as u32).into();
        let header = Header { sequence, floor, offset, epoch, len, ..Header::new(Verb::Write) };
        self.call(header.as_bytes(), data)
    }
}

fn stored(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.object_file(0, 0)).unwrap()
}

#[test]
fn a_write_may_be_overtaken_but_not_arrive_below_the_floor() {
    let (cluster, mut gateway) = Gateway::create();
    gateway.write(2, 1, 1, b"b").unwrap();
    gateway.write(1, 1, 0, b"a").unwrap();
    gateway.write(4, 4, 2, b"c").unwrap();
    assert_eq!(gateway.write(3, 3, 0, b"old"), Err(Fault::Stale));
    assert_eq!(stored(&cluster), "abc");
}

#[test]
fn the_floor_outlives_a_connection_and_a_node() {
    let (mut cluster, mut first) = Gateway::create();
    let mut second = Gateway::connect(&cluster, 1);
    second.enter(Step::Rejoin, 0).unwrap();
    second.write(2, 2, 0, b"new").unwrap();
    assert_eq!(first.write(1, 1, 0, b"old"), Err(Fault::Stale));

    cluster.restart_node(0, &[]).unwrap();
    let mut third = Gateway::connect(&cluster, 1);
    assert_eq!(third.write(1, 1, 0, b"old"), Err(Fault::Invalid));
    third.enter(Step::Rejoin, 3).unwrap();
    assert_eq!(third.write(1, 1, 0, b"old"), Err(Fault::Stale));
    assert_eq!(stored(&cluster), "new");
}

#[test]
fn an_old_epoch_stays_shut_out_across_a_restart() {
    let (mut cluster, mut old) = Gateway::create();
    old.write(900, 900, 0, b"one").unwrap();
    let mut new = Gateway::connect(&cluster, 2);
    new.enter(Step::Claim, 0).unwrap();
    new.write(0, 0, 0, b"two").unwrap();
    assert_eq!(old.write(901, 901, 0, b"old"), Err(Fault::Superseded));

    cluster.restart_node(0, &[]).unwrap();
    let mut old = Gateway::connect(&cluster, 1);
    assert_eq!(old.enter(Step::Rejoin, 901), Err(Fault::Superseded));
    assert_eq!(old.control("test", Step::Create(layout()), 0), Err(Fault::Superseded));
    assert_eq!(stored(&cluster), "two");
}

#[test]
fn a_node_checks_what_a_gateway_says() {
    let (cluster, mut gateway) = Gateway::create();
    let outside = cluster.path("out");
    for name in ["../../out", outside.to_str().unwrap(), "..", "", "a\0b"] {
        assert_eq!(gateway.control(name, Step::Create(layout()), 0), Err(Fault::Invalid));
    }
    assert!(!outside.exists());
    for offset in [OBJECT - 1, 2 * OBJECT, u64::MAX] {
        assert_eq!(gateway.write(1, 1, offset, b"ab"), Err(Fault::Invalid));
    }
    assert_eq!(gateway.call(b"short", b""), Err(Fault::Invalid));
    assert_eq!(gateway.call(Header::new(Verb::Control).as_bytes(), b"{"), Err(Fault::Invalid));

    gateway.ring.submit(Op::connect(&cluster.addresses[0]).header(b"version 9")).unwrap();
    assert_eq!(gateway.ring.wait().unwrap().result.unwrap_err().kind(), ErrorKind::Rejected);
}
