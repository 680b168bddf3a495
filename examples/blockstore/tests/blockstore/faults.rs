//! Nodes that are killed, frozen or emptied under a running gateway.

use crate::client::*;
use crate::cluster::{Cluster, Link, eventually};
use crate::{MIB, OBJECT, noise};
use rustix::process::Signal;
use std::collections::HashMap;
use std::fs;
use std::time::Duration;
use verbring_blockstore::disk::{Disk, Options, Piece};
use verbring_blockstore::protocol::{Fault, Verb};

const OBJECTS: u64 = 32;
const DISK: &str = "--size 128M --timeout 3s";

/// One block in each object, some small enough to travel in a frame and some not.
fn block(object: u64, version: u64) -> Vec<u8> {
    noise(object << 32 | version, [4096, 20_000][object as usize % 2])
}

/// Keeps what each block may hold: the last acknowledged version, or a later one that failed.
struct Load {
    nbd: Nbd,
    version: u64,
    possible: Vec<Vec<u64>>,
}

impl Load {
    fn start(nbd: Nbd) -> Self {
        let mut load = Self { nbd, version: 0, possible: vec![Vec::new(); OBJECTS as usize] };
        assert!(load.round(|| ()).is_empty());
        load
    }

    /// Writes and reads every block at once, with `fault` halfway. Every read must succeed.
    /// Returns the objects whose writes failed.
    fn round(&mut self, fault: impl FnOnce()) -> Vec<u64> {
        self.version += 1;
        let (mut fault, mut writes, mut failed) = (Some(fault), HashMap::new(), Vec::new());
        for object in 0..OBJECTS {
            fault.take_if(|_| object == OBJECTS / 2).into_iter().for_each(|fault| fault());
            let data = block(object, self.version);
            writes.insert(self.nbd.send_write(0, object * OBJECT, &data), object);
            self.nbd.send(READ, 0, object * OBJECT + MIB, 512);
        }
        for _ in 0..2 * OBJECTS {
            let (cookie, reply) = self.nbd.receive();
            let Some(&object) = writes.get(&cookie) else {
                assert_eq!(reply, Ok(vec![0; 512]));
                continue;
            };
            match reply {
                Ok(_) => self.possible[object as usize].clear(),
                Err(EIO) => failed.push(object),
                Err(error) => panic!("error {error}"),
            }
            self.possible[object as usize].push(self.version);
        }
        failed
    }

    fn verify(&mut self) {
        for (object, versions) in (0..).zip(&self.possible) {
            let found = self.nbd.read(object * OBJECT, block(object, 0).len() as u64).unwrap();
            assert!(versions.iter().any(|&it| found == block(object, it)), "object {object}");
        }
    }
}

fn survives(link: Link, signal: Signal) {
    let mut cluster = Cluster::in_memory(link, 3);
    let disk = format!("--copies 2 {DISK}");
    let mut load = Load::start(cluster.create(&disk));
    let on_node: Vec<u64> =
        (0..OBJECTS).filter(|&it| cluster.object_file(0, it).exists()).collect();

    let mut failed = load.round(|| cluster.signal(0, signal));
    assert!(failed.iter().all(|object| on_node.contains(object)));
    load.verify();
    failed = load.round(|| ());
    failed.sort_unstable();
    assert_eq!(failed, on_node, "just the writes that need the node fail");
    assert_eq!(load.nbd.flush(), Err(EIO));

    match signal {
        Signal::STOP => cluster.signal(0, Signal::CONT),
        _ => cluster.restart_node(0, &[]).unwrap(),
    }
    eventually("writes to work again", || load.round(|| ()).is_empty());
    load.nbd.flush().unwrap();

    assert!(load.round(|| ()).is_empty());
    cluster.kill_all();
    cluster.start_nodes();
    load.nbd = cluster.open(&disk);
    load.verify();
    // The node that was away has it all, too.
    cluster.nodes[1] = None;
    load.verify();
}

/// All at once, since each spends most of its time waiting for timeouts.
#[test]
fn a_node_is_killed_or_frozen_under_load() {
    std::thread::scope(|scope| {
        for link in [Link::Shm, Link::Tcp] {
            for signal in [Signal::KILL, Signal::STOP] {
                scope.spawn(move || survives(link, signal));
            }
        }
    });
}

/// The library is driven here, so that its first sweep cannot come to the object before the read.
#[test]
fn a_read_that_waits_behind_a_write_to_a_frozen_node_still_asks_the_others() {
    let mut cluster = Cluster::in_memory(Link::Tcp, 3);
    cluster.create("--size 4M").write(MIB, &noise(1, 4096)).unwrap();
    cluster.stop_gateway();
    let options = Options {
        name: "test".into(),
        size: None,
        nodes: cluster.addresses.clone(),
        copies: None,
        timeout: Duration::from_secs(3),
        create: false,
        take_over: false,
        trust_survivors: false,
        secret: None,
    };
    let mut disk = Disk::open(&options).unwrap();
    cluster.signal(0, Signal::STOP);
    let piece = |verb, offset| Piece { verb, offset, len: 4096, data: None, durable: false };
    disk.submit("write", piece(Verb::Zero, 0));
    disk.submit("read", piece(Verb::Read, MIB));
    let mut ended = HashMap::new();
    eventually("both to end", || {
        ended.extend(disk.complete().map(|(tag, done)| (tag, done.map(|it| it.map(Vec::from)))));
        ended.len() == 2
    });
    assert_eq!(ended["write"], Err(Fault::Unavailable));
    assert!(ended["read"] == Ok(Some(noise(1, 4096))), "{:?}", ended["read"].as_ref().err());
}

#[test]
fn a_write_that_was_frozen_in_flight_never_undoes_a_later_one() {
    for link in [Link::Shm, Link::Tcp] {
        let mut cluster = Cluster::in_memory(link, 3);
        let mut nbd = cluster.create("--size 8M --timeout 2s");
        cluster.signal(0, Signal::STOP);
        nbd.send_write(0, 0, &noise(1, MIB));
        nbd.send_write(0, OBJECT, b"old");
        nbd.send(READ, 0, 2 * MIB, 1);
        let mut replies = [(); 3].map(|()| nbd.receive());
        replies.sort();
        assert_eq!(replies.map(|(_, reply)| reply), [Err(EIO), Err(EIO), Ok(vec![0])]);

        // The node wakes to find the old and the new together.
        nbd.send_write(0, 0, b"new");
        cluster.signal(0, Signal::CONT);
        let _ = nbd.answer();
        for offset in [0, OBJECT] {
            eventually("a write to work", || nbd.write(offset, b"new").is_ok());
        }
        cluster.gateway.take().unwrap().stop_cleanly();
        for (node, object) in (0..3).flat_map(|node| [(node, 0), (node, 1)]) {
            cluster.nodes[node].take().into_iter().for_each(|node| node.stop_cleanly());
            assert!(fs::read(cluster.object_file(node, object)).unwrap().starts_with(b"new"));
        }
    }
}

#[test]
fn what_a_dead_client_had_sent_never_undoes_its_successors_write() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let (mut dead, far) = (cluster.create("--size 4G --timeout 60s"), 4095 * MIB);
    cluster.signal(0, Signal::STOP);
    (0..256).for_each(|nth| _ = dead.send_write(0, nth * 4096, b"old"));
    dead.send(TRIM, 0, 0, 4096 * MIB - 4096);
    drop(dead);
    let mut successor = cluster.client();
    successor.send_write(0, far, b"new");
    cluster.signal(0, Signal::CONT);
    successor.answer().unwrap();
    // This one is behind all that is left of the trim.
    successor.call(TRIM, 0, 0, far).unwrap();
    successor.assert_holds(far, b"new");
}

#[test]
fn a_dead_clients_write_that_waits_for_a_node_comes_before_its_successors_read() {
    for says_goodbye in [false, true] {
        let mut cluster = Cluster::in_memory(Link::Shm, 3);
        let mut dead = cluster.create("--size 8M --timeout 60s");
        dead.write(0, &[1; 4096]).unwrap();
        cluster.nodes[0] = None;
        cluster.await_log(&cluster.addresses[0]);
        dead.send_write(0, 0, &[2; 4096]);
        if says_goodbye {
            dead.send(DISC, 0, 0, 0);
        }
        drop(dead);
        let mut successor = cluster.client();
        successor.send(READ, 0, 0, 1);
        cluster.start_nodes();
        assert_eq!(successor.answer(), Ok(vec![2]));
    }
}

#[test]
fn dead_clients_whose_writes_wait_for_a_node_hold_up_no_other_read_and_no_stop() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let mut older = cluster.create("--size 8M --timeout 600s");
    older.write(OBJECT, b"elsewhere").unwrap();
    cluster.nodes[0] = None;
    cluster.await_log(&cluster.addresses[0]);
    for _ in 0..70 {
        cluster.client().send_write(0, 0, &[2; 4096]);
        cluster.client().assert_holds(OBJECT, b"elsewhere");
    }
    let mut successor = cluster.client();
    (0..256).for_each(|_| _ = successor.send(READ, 0, 0, 4096));
    (0..2).for_each(|_| older.assert_holds(OBJECT, b"elsewhere"));
    let gateway = cluster.gateway.as_mut().unwrap();
    eventually("a later signal ends the wait", || {
        gateway.signal(Signal::INT);
        gateway.has_ended()
    });
}

#[test]
fn what_a_dead_client_had_sent_is_given_up_after_the_timeout() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let mut dead = cluster.create("--size 8M --timeout 2s");
    dead.write(OBJECT, b"elsewhere").unwrap();
    cluster.nodes[0] = None;
    cluster.await_log(&cluster.addresses[0]);
    let mut crowd = Vec::from_iter((0..60).map(|_| cluster.client()));
    // They would take 47 timeouts.
    for client in &mut crowd {
        (0..200).for_each(|nth| _ = client.send(TRIM, 0, OBJECT + 4096 * (nth + 1), 4096));
    }
    drop((dead, crowd));
    cluster.client().assert_holds(OBJECT, b"elsewhere");
}

/// More is written than the gateway's pool holds, and none of it can leave.
#[test]
fn writes_that_fill_the_pool_behind_a_frozen_node_stop_no_reads_and_leak_nothing() {
    let mut cluster = Cluster::in_memory(Link::Shm, 2);
    let mut reader = cluster.create("--copies 2 --size 8M --timeout 6s");
    reader.write(OBJECT, b"still here").unwrap();
    let (mut writer, data) = (cluster.client(), noise(1, MIB));
    let mut flood = || -> Vec<Reply> {
        (0..80).for_each(|nth| _ = writer.send_write(0, nth % 4 * MIB, &data));
        (0..80).map(|_| writer.receive().1).collect()
    };
    cluster.signal(0, Signal::STOP);
    std::thread::scope(|scope| {
        let flooding = scope.spawn(&mut flood);
        while !flooding.is_finished() {
            reader.assert_holds(OBJECT, b"still here");
        }
        assert_eq!(flooding.join().unwrap(), vec![Err(EIO); 80]);
    });
    cluster.signal(0, Signal::CONT);
    cluster.await_log("is back");
    assert_eq!(flood(), vec![Ok(vec![]); 80]);
}

#[test]
fn writes_and_flushes_wait_for_a_node_that_restarts() {
    for (link, copies) in [(Link::Shm, 3), (Link::Tcp, 1)] {
        let mut cluster = Cluster::in_memory(link, copies);
        let mut load = Load::start(cluster.create(&format!("--size 128M --copies {copies}")));
        for signal in [Signal::TERM, Signal::KILL] {
            let failed = load.round(|| {
                cluster.signal(0, signal);
                eventually("its end", || cluster.nodes[0].as_mut().unwrap().has_ended());
                cluster.restart_node(0, &[]).unwrap();
            });
            assert!(failed.is_empty(), "{failed:?}");
            load.verify();
        }
        cluster.nodes[0] = None;
        load.nbd.send(FLUSH, 0, 0, 0);
        cluster.start_nodes();
        assert_eq!(load.nbd.answer(), Ok(vec![]));
    }
}
