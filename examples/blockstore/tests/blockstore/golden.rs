//! `tests/golden` holds three nodes' directories in format 1. They must open for ever.

use crate::cluster::{Cluster, Link};
use crate::{MIB, OBJECT};
use std::fs;
use std::process::Command;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/.");
const DISK: &str = "--copies 2 --size 48M --existing";

#[test]
fn a_stored_disk_opens_reads_and_is_written_in_the_same_places() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    cluster.kill_all();
    assert!(
        Command::new("cp").args(["-R", GOLDEN]).arg(cluster.path("")).status().unwrap().success()
    );
    cluster.start_nodes();
    let holders = |cluster: &Cluster, object| -> Vec<_> {
        (0..3)
            .filter_map(|node| Some((node, fs::read(cluster.object_file(node, object)).ok()?)))
            .collect()
    };
    let record = |cluster: &Cluster| {
        let json = fs::read_to_string(cluster.dir(0).join("disks/test/disk.json")).unwrap();
        json.split_once(r#""epoch":"#).unwrap().0.to_owned()
    };
    let layout = record(&cluster);

    let mut nbd = cluster.open(DISK);
    assert_eq!(record(&cluster), layout);
    nbd.assert_holds(4 * MIB, &[0; 4096]);
    for object in [0, 2, 3, 5, 10, 11] {
        let text = format!("This is object {object}.\n");
        nbd.assert_holds(object * OBJECT, &[text.as_bytes(), &[0; 8192]].concat());
        let mut expected = holders(&cluster, object);
        expected.iter_mut().for_each(|(_, bytes)| bytes[..4].copy_from_slice(b"Here"));
        nbd.write(object * OBJECT, b"Here").unwrap();
        assert_eq!((expected.len(), holders(&cluster, object)), (2, expected));
    }
}
