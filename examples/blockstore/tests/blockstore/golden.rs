//! `tests/golden/N` holds nodes' directories in format N. They must open for ever.

use crate::client::{EIO, Nbd};
use crate::cluster::{Cluster, Link, copy_folder, flip_bit};
use crate::{BLOCK, MIB, OBJECT, noise};
use std::fs;
use std::path::Path;

/// Those of the format 1 disk, which has two copies on three nodes.
const OBJECTS: [u64; 6] = [0, 2, 3, 5, 10, 11];

/// The nodes are not started.
pub fn unpack(format: &str, nodes: usize) -> Cluster {
    let cluster = Cluster::stopped("/dev/shm", Link::Shm, nodes);
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(format);
    copy_folder(&golden, &cluster.path(""));
    cluster
}

fn text(object: u64) -> Vec<u8> {
    [format!("This is object {object}.\n").as_bytes(), &[0; 8192]].concat()
}

pub fn assert_whole(nbd: &mut Nbd) {
    nbd.assert_holds(4 * MIB, &[0; 4096]);
    OBJECTS.into_iter().for_each(|object| nbd.assert_holds(object * OBJECT, &text(object)));
}

#[test]
fn a_format_1_disk_opens_reads_and_is_written_in_the_same_places() {
    let mut cluster = unpack("1", 3);
    let holders = |cluster: &Cluster, object, start: &[u8]| -> Vec<_> {
        let holds = |node| fs::read(cluster.object_file(node, object)).ok();
        (0..3).filter(|&node| holds(node).is_some_and(|it| it.starts_with(start))).collect()
    };
    let before = OBJECTS.map(|object| holders(&cluster, object, b"This is"));
    cluster.start_nodes();
    let mut nbd = cluster.open("--copies 2 --size 48M");
    assert_whole(&mut nbd);
    OBJECTS.into_iter().for_each(|object| nbd.write(object * OBJECT, b"Here").unwrap());
    assert_eq!(OBJECTS.map(|object| holders(&cluster, object, b"Here is")), before);
    assert!(before.iter().all(|nodes| nodes.len() == 2));
    assert!(fs::read_to_string(cluster.dir(0).join("node.json")).unwrap().contains(r#"format":2"#));
}

#[test]
fn where_format_1_copies_differ_the_majority_wins_and_with_none_the_store_says_so() {
    let mut cluster = unpack("1", 3);
    for (node, flipped) in OBJECTS.into_iter().enumerate().take(3) {
        let record = fs::read_to_string(cluster.file(node, "disk.json")).unwrap();
        let record = record.replace(r#""copies":2"#, r#""copies":3"#);
        fs::write(cluster.file(node, "disk.json"), record).unwrap();
        for object in OBJECTS {
            fs::write(cluster.object_file(node, object), text(object)).unwrap();
        }
        flip_bit(&cluster.object_file(node, flipped), 3);
        flip_bit(&cluster.object_file(node, 11), BLOCK + node as u64);
    }
    fs::remove_file(cluster.object_file(0, 5)).unwrap();
    cluster.start_nodes();
    let mut nbd = cluster.open("");
    for object in OBJECTS {
        nbd.assert_holds(object * OBJECT, &text(object)[..BLOCK as usize]);
    }
    assert_eq!(nbd.read(11 * OBJECT + BLOCK, 1), Err(EIO));
    cluster.await_log("no majority");
    cluster.stop_gateway();
    let (is_clean, said) = cluster.scrub();
    assert!(!is_clean && said.contains("no majority") && said.contains(" 1 blocks lost"), "{said}");

    cluster.open("").write(11 * OBJECT + BLOCK, &noise(1, BLOCK)).unwrap();
    cluster.stop_gateway();
    assert!(cluster.scrub().0);
    assert!(fs::read(cluster.object_file(0, 5)).unwrap().starts_with(b"This is object 5."));
}

#[test]
fn a_format_1_copy_does_not_outvote_one_whose_node_is_late() {
    for damage in [|it: &Path| flip_bit(it, 3), |it: &Path| fs::remove_file(it).unwrap()] {
        let mut cluster = unpack("1", 3);
        let holders = Vec::from_iter((0..3).filter(|&node| cluster.object_file(node, 0).exists()));
        damage(&cluster.object_file(holders[0], 0));
        (0..3).filter(|&it| it != holders[1]).for_each(|it| cluster.restart_node(it, &[]).unwrap());
        assert_eq!(cluster.open("--timeout 1s").read(0, 8), Err(EIO));
        cluster.start_nodes();
        assert_eq!(cluster.open("").read(0, 8), Err(EIO));
        cluster.nodes[holders[1]] = None;
        assert_eq!(cluster.open("--timeout 1s").read(0, 8), Err(EIO));
        assert!(fs::read(cluster.object_file(holders[1], 0)).unwrap().starts_with(b"This is"));
    }
}

#[test]
fn a_disputed_block_costs_no_other_its_reads_when_a_node_dies() {
    let mut cluster = unpack("1", 3);
    let holders = Vec::from_iter((0..3).filter(|&node| cluster.object_file(node, 0).exists()));
    flip_bit(&cluster.object_file(holders[0], 0), BLOCK);
    cluster.start_nodes();
    cluster.open("");
    cluster.await_log("every node is up to date");
    cluster.stop_gateway();
    cluster.nodes[holders[1]] = None;
    let mut nbd = cluster.open("--timeout 2s");
    nbd.assert_holds(0, &text(0)[..BLOCK as usize]);
    assert_eq!(nbd.read(BLOCK, 1), Err(EIO));
}

#[test]
fn a_format_2_disk_opens_and_its_checksums_are_checked() {
    let mut cluster = unpack("2", 1);
    flip_bit(&cluster.object_file(0, 0), BLOCK);
    cluster.start_nodes();
    let mut nbd = cluster.open("--copies 1 --size 12K");
    nbd.assert_holds(0, &[b'a'; BLOCK as usize]);
    assert_eq!(nbd.read(BLOCK, 1), Err(EIO));
    nbd.assert_holds(2 * BLOCK, &[0; BLOCK as usize]);
}
