//! What a node asks of its storage, and how it takes a refusal. strace watches and meddles.

use crate::client::*;
use crate::cluster::{Cluster, Link, eventually};
use crate::{OBJECT, noise};
use std::fs;

/// A one-node disk whose node runs under strace, which sees only the calls on `file`.
fn traced(file: &str, rules: &[&str], timeout: &str) -> (Cluster, Nbd) {
    let mut cluster = Cluster::on_disk(Link::Shm, 1);
    let disk = format!("--copies 1 --size 8M --timeout {timeout}");
    cluster.open("--copies 1 --size 8M").write(0, b"from an earlier process").unwrap();
    cluster.gateway = None;
    let (log, file) = (cluster.path("strace.log"), cluster.dir(0).join("disks/test").join(file));
    let strace = ["strace", "-D", "-f", "-qq", "-o", log.to_str().unwrap(), "-P"];
    let file = file.to_str().unwrap().trim_end_matches('/');
    cluster.restart_node(0, &[&strace[..], &[file], rules].concat()).unwrap();
    let nbd = cluster.open(&disk);
    (cluster, nbd)
}

const FAIL_SYNCS: [&str; 2] = ["-e", "inject=fsync,fdatasync:error=EIO"];

#[test]
#[ignore = "needs strace"]
fn fua_and_flush_wait_for_a_sync_and_a_plain_write_does_not() {
    for kind in [WRITE, WRITE_ZEROES, TRIM, FLUSH] {
        let (_cluster, mut nbd) = traced("00000001", &FAIL_SYNCS, "30s");
        nbd.flush().unwrap();
        nbd.write(OBJECT, b"plain").unwrap();
        match kind {
            WRITE => nbd.send_write(FUA, OBJECT, b"forced"),
            FLUSH => nbd.send(FLUSH, 0, 0, 0),
            _ => nbd.send(kind, FUA, OBJECT, 1),
        };
        assert_eq!(nbd.answer(), Err(EIO));
        assert_eq!(nbd.flush(), Err(EIO), "a failed sync is not forgotten");
    }
}

#[test]
#[ignore = "needs strace"]
fn a_flush_covers_writes_from_before_a_restart() {
    assert_eq!(traced("00000000", &FAIL_SYNCS, "30s").1.flush(), Err(EIO));
}

#[test]
#[ignore = "needs strace"]
fn the_name_of_a_new_object_is_synced_too() {
    let (cluster, mut nbd) = traced("", &["-e", "trace=fsync"], "30s");
    let syncs =
        || fs::read_to_string(cluster.path("strace.log")).unwrap().matches("fsync(").count();
    let before = syncs();
    nbd.send_write(FUA, OBJECT, b"new");
    nbd.answer().unwrap();
    assert_eq!(syncs(), before + 1);
    nbd.flush().unwrap();
    assert_eq!(syncs(), before + 2);
}

#[test]
#[ignore = "needs strace"]
fn whole_blocks_go_direct_where_the_file_system_allows() {
    let (cluster, mut nbd) = traced("00000001", &["-e", "trace=openat"], "30s");
    nbd.write(OBJECT, &noise(1, 8192)).unwrap();
    nbd.read(OBJECT, 4096).unwrap();
    nbd.write(OBJECT + 1, &noise(1, 4096)).unwrap();
    let log = |name| fs::read_to_string(cluster.path(name)).unwrap();
    let allowed = !log("node0.log").contains("does not allow O_DIRECT");
    let direct: Vec<bool> = log("strace.log").lines().map(|it| it.contains("O_DIRECT")).collect();
    assert_eq!(direct, [allowed, allowed, false]);
}

#[test]
#[ignore = "needs strace"]
fn a_full_file_system_is_enospc() {
    let (_cluster, mut nbd) = traced("00000001", &["-e", "inject=pwrite64:error=ENOSPC"], "30s");
    assert_eq!(nbd.write(OBJECT, b"no room"), Err(ENOSPC));
    nbd.write(0, b"room").unwrap();
}

#[test]
#[ignore = "needs strace"]
fn a_write_that_hangs_in_storage_blocks_no_other_object_and_undoes_no_later_write() {
    let hang = ["-e", "inject=pwrite64:delay_enter=5s:when=1"];
    let (cluster, mut nbd) = traced("00000001", &hang, "3s");
    nbd.send_write(0, OBJECT, b"old and long");
    nbd.assert_holds(0, b"from");
    assert_eq!(nbd.receive().1, Err(EIO));
    eventually("a write to work", || nbd.write(OBJECT, b"new").is_ok());
    assert_eq!(fs::read(cluster.object_file(0, 1)).unwrap(), b"new and long");
}
