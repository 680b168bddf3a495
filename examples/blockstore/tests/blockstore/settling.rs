//! A write that reached some replicas only, and gateways that each see different ones.

use crate::BLOCK;
use crate::client::EIO;
use crate::cluster::{Cluster, Link, eventually};
use rustix::process::Signal;
use std::fs;

/// Everything is stopped. Returns the replicas, of which only the first has the write.
fn interrupted(nodes: usize, copies: usize) -> (Cluster, Vec<usize>) {
    let mut cluster = Cluster::in_memory(Link::Shm, nodes);
    cluster.create(&format!("--size 1M --copies {copies}")).write(0, b"old").unwrap();
    // A sweep that met the frozen nodes would hold the write back.
    let mut nbd = cluster.open("");
    cluster.await_log("1 of 1 objects");
    nbd.write(0, b"old").unwrap();
    let replicas: Vec<usize> =
        (0..nodes).filter(|&it| cluster.object_file(it, 0).exists()).collect();
    let first_tag = |it: &Cluster| fs::read(it.file(replicas[0], "tags")).unwrap()[..32].to_vec();
    let old = first_tag(&cluster);
    replicas[1..].iter().for_each(|&node| cluster.signal(node, Signal::STOP));
    nbd.send_write(0, 0, &b"new ".repeat(BLOCK as usize / 4));
    eventually("the write", || first_tag(&cluster) != old);
    cluster.kill_all();
    (cluster, replicas)
}

fn read_without(cluster: &mut Cluster, missing: &[usize], flags: &str) -> Result<Vec<u8>, u32> {
    cluster.gateway = None;
    missing.iter().for_each(|&node| cluster.nodes[node] = None);
    for node in (0..cluster.nodes.len()).filter(|node| !missing.contains(node)) {
        cluster.restart_node(node, &[]).unwrap();
    }
    cluster.open(flags).read(0, 3)
}

#[test]
fn what_was_read_first_stays_whichever_node_is_missing_later() {
    for (order, expected) in [([0, 1, 2], b"old"), ([2, 0, 1], b"new")] {
        let (mut cluster, _) = interrupted(3, 3);
        for missing in order {
            assert_eq!(read_without(&mut cluster, &[missing], "").unwrap(), expected);
        }
        assert_eq!(read_without(&mut cluster, &[], "").unwrap(), expected);
    }
}

#[test]
fn a_replica_that_missed_the_decision_does_not_decide_alone() {
    let (mut cluster, replicas) = interrupted(3, 2);
    assert_eq!(read_without(&mut cluster, &replicas[..1], "").unwrap(), b"old");
    assert_eq!(read_without(&mut cluster, &replicas[1..], "--timeout 1s"), Err(EIO));
    assert_eq!(read_without(&mut cluster, &[], "").unwrap(), b"old");
    cluster.await_log("every node is up to date");
    assert_eq!(read_without(&mut cluster, &replicas[1..], "").unwrap(), b"old");
}

#[test]
fn a_failed_write_whose_only_copy_is_damaged_gives_way_to_the_old_data() {
    let (mut cluster, _) = interrupted(3, 3);
    fs::remove_file(cluster.object_file(0, 0)).unwrap();
    assert_eq!(read_without(&mut cluster, &[2], "--timeout 1s"), Err(EIO));
    assert_eq!(read_without(&mut cluster, &[], "").unwrap(), b"old");
}
