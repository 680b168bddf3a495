//! A node against a gateway played by hand, which delivers calls in just the order that hurts.

use crate::cluster::{Cluster, Link, PATIENCE};
use crate::{BLOCK, OBJECT};
use std::fs;
use verbring::{Client, Config, Connection, ErrorKind, Mode, Op, Ring};
use verbring_blockstore::block;
use verbring_blockstore::protocol::{Control, Fault, HELLO, Header, Step, Verb};
use verbring_blockstore::record::{Held, Layout, Record};
use zerocopy::IntoBytes;

struct Gateway {
    ring: Ring,
    connection: Connection,
    epoch: u64,
}

fn held(epoch: u64) -> Held {
    let layout = Layout { size: 2 * OBJECT, copies: 1, nodes: vec![1], seed: 1 };
    Held { record: Record::new(layout, epoch), place: 0 }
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
        gateway.control("test", Step::Create(held(0))).unwrap();
        gateway.claim().unwrap();
        (cluster, gateway)
    }

    fn call(&mut self, header: &[u8], body: &[u8]) -> Result<(), Fault> {
        let body = self.ring.pool().copy(body).unwrap();
        let call = Op::call(self.connection).header(header).body(body).timeout(PATIENCE);
        self.ring.submit(call).unwrap();
        let reply = self.ring.wait().unwrap();
        reply.result.map(drop).map_err(|error| {
            assert_eq!(error.kind(), ErrorKind::Rejected);
            Fault::from_header(&reply.header)
        })
    }

    fn control(&mut self, disk: &str, step: Step) -> Result<(), Fault> {
        let json = serde_json::to_vec(&Control { disk: disk.into(), step }).unwrap();
        self.call(Header::new(Verb::Control, 0..0).as_bytes(), &json)
    }

    fn claim(&mut self) -> Result<(), Fault> {
        self.control("test", Step::Claim(held(self.epoch)))
    }

    fn header(&self, sequence: u64, offset: u64, data: &[u8]) -> Header {
        let digest = block::digest(&block::sums(data));
        let [epoch, sequence, digest] = [self.epoch, sequence, digest].map(Into::into);
        let write = Header::new(Verb::Write, 0..data.len() as u64);
        Header { offset: offset.into(), epoch, sequence, digest, ..write }
    }

    /// Writes a block for each letter.
    fn write(&mut self, sequence: u64, offset: u64, letters: &str) -> Result<(), Fault> {
        let data: Vec<u8> = letters.bytes().flat_map(|it| [it; BLOCK as usize]).collect();
        self.call(self.header(sequence, offset, &data).as_bytes(), &data)
    }
}

fn stored(cluster: &Cluster) -> String {
    let text = fs::read_to_string(cluster.object_file(0, 0)).unwrap();
    text.chars().step_by(BLOCK as usize).collect()
}

#[test]
fn a_write_may_be_overtaken_but_never_undoes_a_later_one_even_after_a_restart() {
    let (mut cluster, mut gateway) = Gateway::create();
    gateway.write(3, BLOCK, "b").unwrap();
    gateway.write(1, 0, "a").unwrap();
    assert_eq!(gateway.write(2, 0, "xx"), Err(Fault::Stale));

    cluster.restart_node(0, &[]).unwrap();
    let mut gateway = Gateway::connect(&cluster, 1);
    assert_eq!(gateway.write(4, 0, "xx"), Err(Fault::Lost));
    gateway.claim().unwrap();
    assert_eq!(gateway.write(2, 0, "xx"), Err(Fault::Stale));
    gateway.control("test", Step::Adopt(held(1))).unwrap();
    assert_eq!(gateway.write(2, 0, "xx"), Err(Fault::Stale), "a late adoption forgets nothing");
    assert_eq!(stored(&cluster), "ab");
}

#[test]
fn an_old_epoch_stays_shut_out_across_a_restart() {
    let (mut cluster, mut old) = Gateway::create();
    old.write(900, 0, "a").unwrap();
    let mut new = Gateway::connect(&cluster, 2);
    new.claim().unwrap();
    new.write(1, 0, "b").unwrap();
    assert_eq!(old.write(901, BLOCK, "x"), Err(Fault::Superseded));

    cluster.restart_node(0, &[]).unwrap();
    let mut old = Gateway::connect(&cluster, 1);
    assert_eq!(old.claim(), Err(Fault::Superseded));
    assert_eq!(old.control("test", Step::Create(held(0))), Err(Fault::Superseded));
    assert_eq!(stored(&cluster), "b");
}

#[test]
fn a_node_checks_what_a_gateway_says() {
    let (cluster, mut gateway) = Gateway::create();
    let outside = cluster.path("out");
    for name in ["../../out", outside.to_str().unwrap(), "..", "", "a\0b"] {
        assert_eq!(gateway.control(name, Step::Create(held(0))), Err(Fault::Invalid));
    }
    assert!(!outside.exists());
    let misplaced = Step::Claim(Held { place: 1, ..held(1) });
    assert_eq!(gateway.control("test", misplaced), Err(Fault::Invalid));
    for offset in [1, OBJECT - BLOCK, 2 * OBJECT, u64::MAX - BLOCK + 1] {
        assert_eq!(gateway.write(1, offset, "ab"), Err(Fault::Invalid));
    }
    let header = gateway.header(1, 0, &[1; BLOCK as usize]);
    assert_eq!(gateway.call(header.as_bytes(), &[2; BLOCK as usize]), Err(Fault::Garbled));
    assert!(!cluster.object_file(0, 0).exists());
    assert_eq!(gateway.call(b"short", b""), Err(Fault::Invalid));
    assert_eq!(
        gateway.call(Header::new(Verb::Control, 0..0).as_bytes(), b"{"),
        Err(Fault::Invalid)
    );

    gateway.ring.submit(Op::connect(&cluster.addresses[0]).header(b"version 9")).unwrap();
    assert_eq!(gateway.ring.wait().unwrap().result.unwrap_err().kind(), ErrorKind::Rejected);
}
