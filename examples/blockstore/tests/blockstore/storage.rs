//! What a node asks of its storage, and how it takes a refusal. strace watches and meddles.

use crate::client::*;
use crate::cluster::{Cluster, Link, PROGRAM, eventually};
use crate::{BLOCK, MIB, OBJECT, golden, noise};
use rustix::process::Signal;
use std::fs;
use std::process::Command;

/// Restarts a node under strace, which sees only the calls on `file`.
fn trace(cluster: &mut Cluster, node: usize, file: &str, rules: &[&str]) {
    let (log, file) = (cluster.path("strace.log"), cluster.file(node, file));
    let strace = ["strace", "-D", "-f", "-qq", "-o", log.to_str().unwrap(), "-P"];
    let file = file.to_str().unwrap().trim_end_matches('/');
    cluster.restart_node(node, &[&strace[..], &[file], rules].concat()).unwrap();
}

/// A one-node disk whose node is traced.
fn traced(file: &str, rules: &[&str], timeout: &str) -> (Cluster, Nbd) {
    let mut cluster = Cluster::on_disk(Link::Shm, 1);
    let disk = format!("--copies 1 --size 8M --timeout {timeout}");
    cluster.create("--copies 1 --size 8M").write(0, b"from an earlier process").unwrap();
    cluster.gateway = None;
    trace(&mut cluster, 0, file, rules);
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
fn a_trim_with_fua_fails_if_its_sync_finds_no_space() {
    let (_cluster, mut nbd) =
        traced("00000001", &["-e", "inject=fsync,fdatasync:error=ENOSPC"], "30s");
    nbd.write(OBJECT, &[1; 2 * BLOCK as usize]).unwrap();
    nbd.call(TRIM, FUA, OBJECT, BLOCK).unwrap_err();
}

#[test]
#[ignore = "needs strace"]
fn a_flush_covers_writes_from_before_a_restart() {
    assert_eq!(traced("00000000", &FAIL_SYNCS, "30s").1.flush(), Err(EIO));
}

#[test]
#[ignore = "needs strace"]
fn a_flush_that_found_no_fd_is_made_up_for_by_the_next() {
    let rules = ["-e", "trace=openat,fdatasync", "-e", "inject=openat:error=EMFILE:when=1"];
    let (cluster, mut nbd) = traced("00000000", &rules, "30s");
    nbd.flush().or_else(|_| nbd.flush()).unwrap();
    let log = fs::read_to_string(cluster.path("strace.log")).unwrap();
    assert!(log.split_once("EMFILE").unwrap().1.contains("fdatasync("), "{log}");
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
fn data_goes_direct_where_the_file_system_allows() {
    let (cluster, mut nbd) = traced("00000001", &["-e", "trace=openat"], "30s");
    nbd.write(OBJECT, &noise(1, 8192)).unwrap();
    nbd.read(OBJECT, 4096).unwrap();
    nbd.read(OBJECT + 1, 1).unwrap();
    let log = |name| fs::read_to_string(cluster.path(name)).unwrap();
    let allowed = !log("node0.log").contains("does not allow O_DIRECT");
    let direct: Vec<bool> = log("strace.log").lines().map(|it| it.contains("O_DIRECT")).collect();
    assert_eq!(direct, [allowed; 3]);
}

#[test]
#[ignore = "needs strace"]
fn a_full_file_system_is_enospc() {
    let (_cluster, mut nbd) = traced("00000001", &["-e", "inject=pwrite64:error=ENOSPC"], "30s");
    assert_eq!(nbd.write(OBJECT, b"no room"), Err(ENOSPC));
    nbd.assert_holds(OBJECT, &[0; 7]);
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
    let stored = fs::read(cluster.object_file(0, 1)).unwrap();
    assert!(stored.starts_with(b"new"));
    nbd.assert_holds(OBJECT, &stored);
}

#[test]
#[ignore = "needs strace"]
fn a_node_that_hangs_as_it_stores_the_record_holds_up_no_read_and_no_other_node() {
    let mut cluster = Cluster::on_disk(Link::Shm, 3);
    let mut nbd = cluster.create("--size 8M --timeout 3s");
    // So that the read has to settle the block, and to record that.
    cluster.signal(2, Signal::STOP);
    assert_eq!(nbd.write(0, b"on two of three"), Err(EIO));
    trace(&mut cluster, 2, "draft.json", &["-e", "inject=fsync:delay_enter=15s"]);
    eventually("the hang", || cluster.file(2, "draft.json").exists());

    nbd.assert_holds(0, b"on two of three");
    cluster.restart_node(1, &[]).unwrap();
    cluster.await_log("is back");
    let traced = fs::read_to_string(cluster.path("strace.log")).unwrap();
    assert!(!traced.contains("(DELAYED)"), "they have waited for the hang to end");
}

#[test]
#[ignore = "needs strace"]
fn a_node_that_hangs_as_it_is_repaired_is_not_asked_again_for_the_rest_of_the_object() {
    let mut cluster = Cluster::on_disk(Link::Shm, 3);
    let mut nbd = cluster.create("--size 8M");
    (0..4).for_each(|part| nbd.write(part * MIB, &noise(part, BLOCK)).unwrap());
    cluster.stop_gateway();
    fs::remove_file(cluster.object_file(2, 0)).unwrap();
    trace(&mut cluster, 2, "00000000", &["-e", "inject=pwrite64:delay_enter=3s"]);
    cluster.open("--timeout 2s").assert_holds(0, &noise(0, BLOCK));
    let stored = fs::metadata(cluster.object_file(2, 0)).unwrap().len();
    assert!(stored <= MIB, "the read has waited while {stored} bytes were repaired");
}

#[test]
#[ignore = "needs strace"]
fn reads_that_wait_to_settle_one_object_do_not_take_their_timeouts_in_turn() {
    let hang = ["-e", "inject=pwrite64:delay_enter=15s:when=1"];
    let (_cluster, mut nbd) = traced("00000001", &hang, "1s");
    assert_eq!(nbd.write(OBJECT, &[1; 4096]), Err(EIO));
    // In turn, the last would still be waiting when the hang ends.
    (0..30).for_each(|_| _ = nbd.send(READ, 0, OBJECT, 1));
    (0..30).for_each(|_| assert_eq!(nbd.receive().1, Err(EIO)));
}

#[test]
#[ignore = "needs strace"]
fn a_flush_syncs_the_tags_too() {
    assert_eq!(traced("tags", &FAIL_SYNCS, "30s").1.flush(), Err(EIO));
}

/// There is one copy, so only the node's own recovery can tell what it has.
#[test]
#[ignore = "needs strace"]
fn a_node_that_dies_at_any_step_of_a_write_has_the_old_block_or_the_new() {
    let (old, new) = (noise(1, BLOCK), noise(2, BLOCK));
    for (file, nth, expected) in [("tags", 1, &old), ("00000000", 1, &old), ("tags", 2, &new)] {
        let mut cluster = Cluster::on_disk(Link::Shm, 1);
        cluster.create("--copies 1 --size 1M").write(0, &old).unwrap();
        cluster.gateway = None;
        trace(&mut cluster, 0, file, &["-e", &format!("inject=pwrite64:signal=KILL:when={nth}")]);
        let mut nbd = cluster.open("");
        nbd.send_write(0, 0, &new);
        eventually("its death", || cluster.nodes[0].as_mut().unwrap().has_ended());
        cluster.kill_all();
        cluster.start_nodes();
        cluster.open("").assert_holds(0, expected);
    }
}

#[test]
#[ignore = "needs strace"]
fn a_failed_write_on_a_full_node_stays_as_it_was_first_read() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let mut nbd = cluster.create("--size 1M");
    nbd.write(0, b"old").unwrap();
    trace(&mut cluster, 0, "00000000", &["-e", "inject=pwrite64:error=ENOSPC"]);
    assert_eq!(nbd.write(0, b"new"), Err(ENOSPC));
    nbd.assert_holds(0, b"new");
    (cluster.gateway, cluster.nodes[1]) = (None, None);
    cluster.open("").assert_holds(0, b"new");
    cluster.restart_node(0, &[]).unwrap();
    eventually("a repair", || fs::read(cluster.object_file(0, 0)).unwrap().starts_with(b"new"));
}

/// Each has room for a little over 1 MiB of data.
fn small_nodes() -> Cluster {
    let mut cluster = Cluster::stopped("/dev/shm", Link::Shm, 3);
    for node in 0..3 {
        let dir = cluster.dir(node).display().to_string();
        fs::create_dir(&dir).unwrap();
        let mount =
            format!(r#"mount -t tmpfs -o size={}k small "$0" && exec "$@""#, 2600 + 100 * node);
        cluster.restart_node(node, &["unshare", "-rm", "sh", "-c", &mount, &dir]).unwrap();
    }
    cluster
}

#[test]
#[ignore = "needs unshare"]
fn a_trim_succeeds_on_full_nodes_however_many_writes_they_have_refused() {
    let mut cluster = small_nodes();
    let (mut nbd, data, far) = (cluster.create("--size 2G"), noise(1, MIB), 500 * OBJECT);
    nbd.write(far, &data).unwrap();
    assert_eq!(nbd.write(far + MIB, &data), Err(ENOSPC));
    (0..400).for_each(|object| assert_eq!(nbd.write(object * OBJECT, &data[..4096]), Err(ENOSPC)));
    nbd.call(TRIM, 0, 0, 512 * OBJECT).unwrap();
    let mut nbd = cluster.open("");
    [0, 399, 500].into_iter().for_each(|object| nbd.assert_holds(object * OBJECT, &[0; 4096]));
}

#[test]
#[ignore = "needs unshare"]
fn a_disk_whose_nodes_are_all_full_opens_reads_and_trims() {
    let mut cluster = small_nodes();
    let (mut nbd, data) = (cluster.create("--size 16M"), noise(1, MIB));
    nbd.write(0, &data).unwrap();
    assert_eq!(nbd.write(MIB, &data), Err(ENOSPC));
    assert_eq!(nbd.write(OBJECT, &data), Err(ENOSPC));

    let mut nbd = cluster.open("");
    nbd.assert_holds(0, &data);
    let partly = nbd.read(MIB, MIB).unwrap();
    let blocks = partly.chunks(BLOCK as usize).zip(data.chunks(BLOCK as usize));
    blocks.for_each(|(found, new)| assert!(found == new || found == [0; BLOCK as usize]));
    let mut nbd = cluster.open("");
    nbd.assert_holds(MIB, &partly);
    nbd.call(TRIM, 0, 0, 4 * OBJECT).unwrap();
    nbd.write(2 * OBJECT, &data).unwrap();
    nbd.flush().unwrap();
}

#[test]
#[ignore = "needs strace"]
fn a_migration_that_is_killed_at_any_step_is_done_again() {
    // An address that is taken ends the node just after its migration.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", taken.local_addr().unwrap());
    for call in ["write", "pwrite64", "/^rename"] {
        let mut kills = 0;
        loop {
            let mut cluster = golden::unpack("1", 3);
            let inject = format!("inject={call}:signal=KILL:when={}", kills + 1);
            let mut node = Command::new("strace");
            node.args(["-o", "/dev/null", "-e", &inject, PROGRAM]);
            node.args(["node", "--listen", &address, "--dir"]);
            let output = node.arg(cluster.dir(1)).output().unwrap();
            if output.status.code().is_some() || cluster.dir(1).join("reserve").exists() {
                break;
            }
            kills += 1;
            cluster.start_nodes();
            golden::assert_whole(&mut cluster.open(""));
        }
        assert!(kills > 0, "{call}");
    }
}

#[test]
#[ignore = "needs unshare"]
fn a_node_that_has_missed_many_writes_for_want_of_space_still_joins() {
    let mut cluster = Cluster::stopped("/dev/shm", Link::Shm, 3);
    let dir = cluster.dir(0).display().to_string();
    fs::create_dir(&dir).unwrap();
    let mount = r#"mount -t tmpfs -o size=2600k small "$0" && exec "$@""#;
    cluster.restart_node(0, &["unshare", "-rm", "sh", "-c", mount, &dir]).unwrap();
    cluster.start_nodes();
    let mut nbd = cluster.create("--size 256M --timeout 5s");
    nbd.write(0, &noise(1, MIB)).unwrap();
    assert_eq!(nbd.write(MIB, &noise(1, MIB)), Err(ENOSPC));
    for object in 1..50 {
        assert_eq!(nbd.write(object * OBJECT, &noise(object, BLOCK)), Err(ENOSPC));
        nbd.read(object * OBJECT, 1).unwrap();
    }
    let mut nbd = cluster.open("--timeout 5s");
    nbd.call(TRIM, 0, 0, OBJECT).unwrap();
    nbd.write(0, b"room again").unwrap();
}

#[test]
#[ignore = "needs strace"]
fn a_sector_that_cannot_be_read_costs_only_its_block() {
    let mut cluster = Cluster::on_disk(Link::Shm, 1);
    cluster.create("--copies 1 --size 8M").write(0, &noise(1, MIB)).unwrap();
    cluster.stop_gateway();
    cluster.nodes[0].take().unwrap().stop_cleanly();
    trace(&mut cluster, 0, "00000000", &["-e", "inject=pread64:error=ENODATA:when=1..2"]);
    let (_, said) = cluster.scrub();
    assert!(said.contains(" 1 blocks lost"), "{said}");
    cluster.nodes[0].take().unwrap().stop_cleanly();
    trace(&mut cluster, 0, "00000000", &["-e", "inject=pread64:error=ENOMEM:when=1"]);
    let (_, said) = cluster.scrub();
    assert!(said.contains(" 0 blocks lost, 1 objects unfinished"), "{said}");
}

#[test]
#[ignore = "needs strace"]
fn a_sector_that_cannot_be_read_after_a_power_cut_keeps_no_node_out() {
    let mut cluster = Cluster::on_disk(Link::Shm, 2);
    cluster.create("--copies 2 --size 8M").write(0, &noise(1, MIB)).unwrap();
    cluster.kill_all();
    let list = fs::read_to_string(cluster.file(0, "unflushed")).unwrap();
    fs::write(cluster.file(0, "unflushed"), format!("another{list}")).unwrap();
    trace(&mut cluster, 0, "00000000", &["-e", "inject=pread64:error=ENODATA"]);
    cluster.start_nodes();
    let mut nbd = cluster.open("");
    nbd.assert_holds(0, &noise(1, MIB));
    nbd.write(OBJECT, b"on both").unwrap();
}

#[test]
#[ignore = "needs strace"]
fn a_bad_sector_among_the_tags_keeps_no_node_from_working() {
    let mut cluster = Cluster::on_disk(Link::Shm, 2);
    cluster.create("--copies 2 --size 8M").write(0, &noise(1, MIB)).unwrap();
    cluster.stop_gateway();
    let rules =
        ["-e", "inject=pread64:error=EIO:when=1..2", "-e", "inject=pwrite64:error=EIO:when=1"];
    trace(&mut cluster, 0, "tags", &rules);
    let mut nbd = cluster.open("");
    nbd.write(OBJECT + BLOCK, &noise(2, BLOCK)).unwrap();
    nbd.assert_holds(0, &noise(1, MIB));
    cluster.stop_gateway();
    cluster.restart_node(0, &[]).unwrap();
    let (is_clean, said) = cluster.scrub();
    assert!(is_clean, "{said}");
}

#[test]
#[ignore = "needs strace"]
fn a_restored_node_does_not_outvote_tags_that_cannot_be_read() {
    let mut cluster = Cluster::on_disk(Link::Shm, 2);
    let mut nbd = cluster.create("--copies 2 --size 8M");
    nbd.write(0, b"old").unwrap();
    cluster.back_up(1);
    nbd.write(0, b"new").unwrap();
    cluster.restore(1);
    cluster.stop_gateway();
    trace(&mut cluster, 0, "tags", &["-e", "inject=pread64:error=EIO:when=1..2"]);
    cluster.start_nodes();
    assert_ne!(cluster.open("--timeout 2s").read(0, 3), Ok(b"old".into()));
    cluster.restart_node(0, &[]).unwrap();
    cluster.open("").assert_holds(0, b"new");
}
