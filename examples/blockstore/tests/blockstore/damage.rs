//! Files that are deleted, cut short, changed or put back in time, and nodes that are emptied.

use crate::client::*;
use crate::cluster::{Cluster, Link, assert_refused, eventually, flip_bit, open_file};
use crate::{BLOCK, OBJECT, noise};
use rustix::process::Signal;
use std::fs;

const OBJECTS: u64 = 12;

fn data(object: u64, version: u64) -> Vec<u8> {
    noise(object << 32 | version, 3 * BLOCK)
}

fn fill(nbd: &mut Nbd, version: u64) {
    (0..OBJECTS).for_each(|object| nbd.write(object * OBJECT, &data(object, version)).unwrap());
}

fn verify(nbd: &mut Nbd, version: u64) {
    (0..OBJECTS).for_each(|object| nbd.assert_holds(object * OBJECT, &data(object, version)));
}

fn filled(nodes: usize, copies: usize) -> (Cluster, Nbd) {
    let mut cluster = Cluster::in_memory(Link::Shm, nodes);
    let mut nbd = cluster.create(&format!("--size 64M --copies {copies}"));
    fill(&mut nbd, 1);
    (cluster, nbd)
}

fn holds(cluster: &Cluster, node: usize, object: u64, version: u64) -> bool {
    fs::read(cluster.object_file(node, object)).is_ok_and(|it| it == data(object, version))
}

#[test]
fn a_read_is_put_together_from_the_good_blocks_of_all_copies_and_repairs_them() {
    let (cluster, mut nbd) = filled(3, 3);
    for (node, block) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        flip_bit(&cluster.object_file(node, 0), block * BLOCK + 7);
    }
    verify(&mut nbd, 1);
    assert!((0..3).all(|node| holds(&cluster, node, 0, 1)));
}

#[test]
fn a_file_that_cannot_be_made_is_no_reason_to_join_its_node_again_and_again() {
    let (mut cluster, _) = filled(3, 3);
    cluster.stop_gateway();
    fs::remove_file(cluster.object_file(2, 0)).unwrap();
    std::os::unix::fs::symlink(cluster.path("unmounted/file"), cluster.object_file(2, 0)).unwrap();
    let mut nbd = cluster.open("--timeout 2s");
    assert_eq!(nbd.write(0, &data(0, 1)), Err(EIO));
    verify(&mut nbd, 1);
    assert!(!cluster.log().contains("is back"), "{}", cluster.log());
}

#[test]
fn with_no_good_copy_a_read_gives_eio_until_the_block_is_written() {
    for copies in [1, 3] {
        let (mut cluster, _) = filled(copies, copies);
        cluster.kill_all();
        for node in 0..copies {
            fs::remove_file(cluster.object_file(node, 0)).unwrap();
            open_file(&cluster.object_file(node, 1)).set_len(100).unwrap();
            flip_bit(&cluster.object_file(node, 2), 9);
            flip_bit(&cluster.file(node, "tags"), 3 * 1024 * 32);
        }
        cluster.start_nodes();
        let mut nbd = cluster.open("");
        nbd.assert_holds(OBJECTS * OBJECT, &[0; 100]);
        nbd.assert_holds(2 * OBJECT + BLOCK, &data(2, 1)[BLOCK as usize..]);
        for object in 0..4 {
            assert_eq!(nbd.read(object * OBJECT, 1), Err(EIO));
            assert_eq!(nbd.write(object * OBJECT, b"part of a block"), Err(EIO));
        }
        cluster.stop_gateway();
        let (is_clean, said) = cluster.scrub();
        assert!(!is_clean && said.contains(" 8 blocks lost"), "{said}");
        let mut nbd = cluster.open("");
        fill(&mut nbd, 2);
        verify(&mut nbd, 2);
    }
}

#[test]
fn scrub_repairs_what_no_read_has_met() {
    let (mut cluster, _) = filled(3, 3);
    let damage = |cluster: &Cluster| {
        (0..3).for_each(|node| flip_bit(&cluster.object_file(node, node as u64), BLOCK));
    };
    let is_whole = |cluster: &Cluster| (0..3).all(|node| holds(cluster, node, node as u64, 1));
    damage(&cluster);
    let (is_clean, said) = cluster.scrub_with(&[]);
    assert!(!is_clean && said.contains("SIGUSR1"), "{said}");
    cluster.signal(0, Signal::USR1);
    cluster.gateway.as_ref().unwrap().signal(Signal::USR1);
    cluster.await_log("scrubbed: 12 objects, 3 blocks repaired, 0 blocks lost");
    assert!(is_whole(&cluster));

    cluster.stop_gateway();
    damage(&cluster);
    let (is_clean, said) = cluster.scrub_with(&[]);
    assert!(is_clean && said.contains("3 blocks repaired") && is_whole(&cluster), "{said}");
}

#[test]
fn scrub_leaves_the_disk_to_a_gateway_that_the_nodes_have_lost_sight_of() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let mut nbd = cluster.create("--size 8M");
    cluster.gateway.as_ref().unwrap().signal(Signal::STOP);
    (0..3).for_each(|node| cluster.restart_node(node, &[]).unwrap());
    let (is_clean, said) = cluster.scrub_with(&[]);
    assert!(!is_clean && said.contains("--take-over"), "{said}");
    cluster.gateway.as_ref().unwrap().signal(Signal::CONT);
    nbd.write(0, b"still mine").unwrap();

    cluster.gateway = None;
    assert!(cluster.scrub().0 && cluster.scrub_with(&[]).0);
}

#[test]
fn a_node_that_has_lost_the_disk_is_rebuilt() {
    let losses: [fn(&mut Cluster); 5] = [
        |cluster| cluster.empty(0),
        |cluster| cluster.restore(0),
        |cluster| fs::remove_file(cluster.file(0, "tags")).unwrap(),
        |cluster| open_file(&cluster.file(0, "tags")).set_len(4096).unwrap(),
        |cluster| fs::write(cluster.file(0, "disk.json"), "{").unwrap(),
    ];
    let (mut cluster, _) = filled(3, 2);
    let on_node: Vec<u64> = (0..OBJECTS).filter(|&it| holds(&cluster, 0, it, 1)).collect();
    for (version, lose) in (2..).zip(losses) {
        cluster.stop_gateway();
        cluster.back_up(0);
        let mut nbd = cluster.open("");
        fill(&mut nbd, version);
        let restarts_gateway = version % 2 == 1;
        cluster.gateway.take_if(|_| restarts_gateway);
        cluster.nodes[0] = None;
        lose(&mut cluster);
        cluster.start_nodes();
        if restarts_gateway {
            nbd = cluster.open("");
        }
        cluster.await_log("rebuilding");
        cluster.await_log("every node is up to date");
        assert!(cluster.log().contains("12 of 12 objects"));
        assert!(on_node.iter().all(|&object| holds(&cluster, 0, object, version)));
        verify(&mut nbd, version);
    }
}

#[test]
fn a_directory_that_is_emptied_under_its_node_is_never_read_as_zeros() {
    let (mut cluster, mut nbd) = filled(2, 2);
    cluster.empty(0);
    verify(&mut nbd, 1);
    cluster.restart_node(0, &[]).unwrap();
    cluster.await_log("every node is up to date");
    cluster.nodes[1] = None;
    verify(&mut nbd, 1);
}

#[test]
fn two_backups_do_not_outvote_the_copy_that_is_newer() {
    let (mut cluster, mut nbd) = filled(3, 3);
    (0..2).for_each(|node| cluster.back_up(node));
    fill(&mut nbd, 2);
    cluster.kill_all();
    (0..2).for_each(|node| cluster.restore(node));
    cluster.start_nodes();
    verify(&mut cluster.open(""), 2);
}

#[test]
fn the_only_copy_is_not_served_from_a_backup_or_an_empty_directory() {
    let (mut cluster, mut nbd) = filled(3, 1);
    let lost = (0..3).find(|&node| holds(&cluster, node, 0, 1)).unwrap();
    cluster.back_up(lost);
    fill(&mut nbd, 2);
    cluster.stop_gateway();
    cluster.restore(lost);
    cluster.start_nodes();
    assert_eq!(cluster.open("--timeout 1s").read(0, 1), Err(EIO));
    cluster.await_log("out of date");

    cluster.kill_all();
    cluster.empty(lost);
    cluster.start_nodes();
    assert_eq!(cluster.open("--timeout 1s").read(0, 1), Err(EIO));
    cluster.await_log("emptied");

    cluster.kill_all();
    (0..3).for_each(|node| cluster.empty(node));
    cluster.start_nodes();
    assert_refused(cluster.try_gateway(""), "--create");
}

/// The data has reached the medium and its tag has not, and the boot id is another.
#[test]
fn a_power_cut_leaves_unflushed_blocks_readable_and_hides_no_damage_elsewhere() {
    let (mut cluster, _) = filled(1, 1);
    cluster.stop_gateway();
    cluster.nodes[0].take().unwrap().stop_cleanly();
    let tags = fs::read(cluster.file(0, "tags")).unwrap();
    cluster.start_nodes();
    cluster.open("").write(0, &noise(9, 4 * BLOCK)).unwrap();
    cluster.kill_all();
    fs::write(cluster.file(0, "tags"), tags).unwrap();
    let list = fs::read_to_string(cluster.file(0, "unflushed")).unwrap();
    fs::write(cluster.file(0, "unflushed"), format!("another{list}")).unwrap();
    flip_bit(&cluster.object_file(0, 1), 0);

    cluster.start_nodes();
    let mut nbd = cluster.open("");
    nbd.assert_holds(0, &[&noise(9, 4 * BLOCK)[..3 * BLOCK as usize], &[0; 4096]].concat());
    assert_eq!(nbd.read(OBJECT, 1), Err(EIO));
}

#[test]
#[ignore = "needs unshare"]
fn after_a_power_cut_a_flush_waits_only_for_the_writes_that_were_lost() {
    let (mut cluster, mut nbd) = filled(2, 2);
    let boot = cluster.path("boot");
    fs::write(&boot, "another").unwrap();
    let script = r#"mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@""#;
    let rebooted = ["unshare", "-Urm", "sh", "-c", script, boot.to_str().unwrap()];
    nbd.flush().unwrap();
    let files = [cluster.file(0, "tags"), cluster.object_file(0, 0)];
    let flushed = files.clone().map(|file| fs::read(file).unwrap());
    nbd.write(0, &data(0, 2)).unwrap();
    nbd.write(5 * OBJECT + BLOCK, &[7; BLOCK as usize]).unwrap();
    cluster.nodes[0] = None;
    files.iter().zip(flushed).for_each(|(file, bytes)| fs::write(file, bytes).unwrap());
    // An older block of that object has no good copy.
    fs::remove_file(cluster.object_file(0, 5)).unwrap();
    flip_bit(&cluster.object_file(1, 5), 0);

    cluster.restart_node(0, &rebooted).unwrap();
    nbd.flush().unwrap();
    assert!(cluster.log().contains("rebooted") && holds(&cluster, 0, 0, 2));
}

#[test]
#[ignore = "needs unshare"]
fn a_flush_fails_if_a_power_cut_has_taken_every_copy_of_a_write() {
    for copies in [1, 2] {
        let (mut cluster, _) = filled(copies, copies);
        let (mut nbd, boot) = (cluster.open("--timeout 3s"), cluster.path("boot"));
        fs::write(&boot, "another").unwrap();
        nbd.flush().unwrap();
        let files =
            (0..copies).flat_map(|node| [cluster.file(node, "tags"), cluster.object_file(node, 0)]);
        let flushed = Vec::from_iter(files.map(|file| (fs::read(&file).unwrap(), file)));
        nbd.write(0, &data(0, 2)).unwrap();
        cluster.nodes.iter_mut().for_each(|node| *node = None);
        flushed.into_iter().for_each(|(bytes, file)| fs::write(file, bytes).unwrap());
        let script = r#"mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@""#;
        for node in 0..copies {
            let rebooted = ["unshare", "-Urm", "sh", "-c", script, boot.to_str().unwrap()];
            cluster.restart_node(node, &rebooted).unwrap();
            cluster.await_log("rebooted");
            assert_eq!(nbd.flush(), Err(EIO), "{copies} copies, {} back", node + 1);
        }
        if copies == 1 {
            // A try at repairing that nobody answers must not pass for a success.
            cluster.nodes[0].as_ref().unwrap().signal(Signal::STOP);
            std::thread::sleep(std::time::Duration::from_secs(3));
            cluster.nodes[0].as_ref().unwrap().signal(Signal::CONT);
            assert_eq!(nbd.flush(), Err(EIO));
        }
        nbd.write(0, &data(0, 3)).unwrap();
        eventually("a flush", || nbd.flush().is_ok());
    }
}

#[test]
fn a_node_that_lost_power_does_not_decide_alone_for_a_gateway_that_never_saw_that() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let mut nbd = cluster.create("--size 64M --copies 2");
    nbd.write(0, &data(0, 1)).and_then(|()| nbd.flush()).unwrap();
    let replicas = Vec::from_iter((0..3).filter(|&node| holds(&cluster, node, 0, 1)));
    let files = [cluster.file(replicas[0], "tags"), cluster.object_file(replicas[0], 0)];
    let flushed = files.clone().map(|file| fs::read(file).unwrap());
    nbd.write(0, &data(0, 2)).unwrap();
    cluster.kill_all();
    files.iter().zip(flushed).for_each(|(file, bytes)| fs::write(file, bytes).unwrap());
    let list = cluster.file(replicas[0], "unflushed");
    fs::write(&list, format!("another{}", fs::read_to_string(&list).unwrap())).unwrap();

    cluster.start_nodes();
    cluster.nodes[replicas[1]] = None;
    let mut nbd = cluster.open("--timeout 1s");
    assert_eq!(nbd.read(0, 1), Err(EIO));
    cluster.start_nodes();
    eventually("a read", || nbd.read(0, 1).is_ok());
    nbd.assert_holds(0, &data(0, 2));
}

#[test]
fn a_flush_fails_while_an_only_copy_may_have_an_earlier_gateways_writes() {
    let (mut cluster, _) = filled(3, 1);
    (cluster.gateway, cluster.nodes[2]) = (None, None);
    let mut nbd = cluster.open("--timeout 1s");
    assert_eq!(nbd.flush(), Err(EIO));
    cluster.start_nodes();
    eventually("a flush", || nbd.flush().is_ok());
}

#[test]
fn files_that_go_while_a_node_is_down_come_back_without_being_read() {
    let (mut cluster, _) = filled(3, 3);
    cluster.nodes[0] = None;
    fs::remove_file(cluster.object_file(0, 0)).unwrap();
    open_file(&cluster.object_file(0, 1)).set_len(BLOCK).unwrap();
    cluster.start_nodes();
    eventually("a repair", || holds(&cluster, 0, 0, 1) && holds(&cluster, 0, 1, 1));
}

#[test]
fn a_block_with_no_good_copy_does_not_keep_a_node_rebuilding() {
    let (mut cluster, _) = filled(2, 2);
    cluster.stop_gateway();
    crate::cluster::flip_bit(&cluster.object_file(1, 2), 9);
    for node in [0, 1] {
        cluster.nodes[node] = None;
        cluster.empty(node);
        cluster.start_nodes();
        let mut nbd = cluster.open("");
        cluster.await_log("every node is up to date");
        assert!(cluster.log().contains(&format!("1 block(s) in the bytes {}..", 2 * OBJECT)));
        assert_eq!(nbd.read(2 * OBJECT, 1), Err(EIO));
        nbd.assert_holds(2 * OBJECT + BLOCK, &data(2, 1)[BLOCK as usize..]);
        cluster.stop_gateway();
    }
}

#[test]
fn a_block_with_no_good_tag_does_not_keep_a_node_rebuilding() {
    let (mut cluster, _) = filled(2, 2);
    cluster.stop_gateway();
    flip_bit(&cluster.file(1, "tags"), 9);
    for node in [0, 1] {
        replace(&mut cluster, node);
        let mut nbd = cluster.client();
        assert_eq!(nbd.read(0, 1), Err(EIO));
        nbd.assert_holds(BLOCK, &data(0, 1)[BLOCK as usize..]);
        cluster.stop_gateway();
    }
    cluster.open("").write(0, &data(0, 1)).unwrap();
    cluster.stop_gateway();
    assert!(cluster.scrub().0);
}

/// Leaves a gateway running.
fn replace(cluster: &mut Cluster, node: usize) {
    cluster.nodes[node] = None;
    cluster.empty(node);
    cluster.start_nodes();
    cluster.open("");
    cluster.await_log("every node is up to date");
}

#[test]
fn zeros_that_a_new_node_had_anyway_outrank_a_backup_of_another() {
    let (mut cluster, mut nbd) = filled(2, 2);
    cluster.back_up(1);
    nbd.call(TRIM, FUA, 0, BLOCK).unwrap();
    cluster.stop_gateway();
    replace(&mut cluster, 0);
    cluster.stop_gateway();
    cluster.restore(1);
    cluster.start_nodes();
    cluster.open("").assert_holds(0, &[0; BLOCK as usize]);
}

#[test]
fn a_node_that_was_away_during_a_run_does_not_decide_alone_once_it_is_restored() {
    for returns_in_time in [false, true] {
        let (mut cluster, mut nbd) = filled(3, 2);
        let holders = |object| Vec::from_iter((0..3).filter(|&it| holds(&cluster, it, object, 1)));
        let [restored, other] = holders(0)[..] else { unreachable!() };
        cluster.back_up(restored);
        fill(&mut nbd, 2);
        nbd.flush().unwrap();
        cluster.restore(restored);
        if returns_in_time {
            cluster.nodes[other] = None;
            cluster.restart_node(restored, &[]).unwrap();
            cluster.await_log("is back");
        }
        cluster.stop_gateway();
        let record = fs::read_to_string(cluster.file(3 - restored - other, "disk.json")).unwrap();
        assert_eq!(record.contains("behind"), returns_in_time);
        cluster.nodes[other] = None;
        cluster.restart_node(restored, &[]).unwrap();
        assert_eq!(cluster.open("--timeout 1s").read(0, 1).map(drop), Err(EIO));
        cluster.start_nodes();
        verify(&mut cluster.open(""), 2);
    }
}

#[test]
fn nodes_that_only_restart_still_stand_in_for_a_dead_one() {
    let (mut cluster, _) = filled(3, 2);
    cluster.nodes[0] = None;
    for node in [1, 2] {
        cluster.restart_node(node, &[]).unwrap();
        cluster.await_log(&format!("{:?} is back", cluster.addresses[node]));
    }
    cluster.stop_gateway();
    verify(&mut cluster.open(""), 1);
}

#[test]
fn a_last_block_that_is_short_and_lost_can_be_written_again() {
    let mut cluster = Cluster::in_memory(Link::Shm, 1);
    let mut nbd = cluster.create("--copies 1 --size 6144");
    nbd.write(0, &[1; 6144]).unwrap();
    crate::cluster::flip_bit(&cluster.object_file(0, 0), 5000);
    assert_eq!(nbd.read(4096, 1), Err(EIO));
    nbd.write(4096, &[2; 2048]).unwrap();
    nbd.assert_holds(4096, &[2; 2048]);
}

#[test]
fn a_deleted_disk_is_let_go_of() {
    let (mut cluster, _) = filled(1, 1);
    cluster.stop_gateway();
    fs::remove_dir_all(cluster.file(0, "")).unwrap();
    let _other = cluster.try_gateway("--create --disk other --copies 1 --size 1M").unwrap();
    let fds = fs::read_dir(format!("/proc/{}/fd", cluster.nodes[0].as_ref().unwrap().id()));
    let files = Vec::from_iter(fds.unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()));
    assert!(!files.iter().any(|it| it.to_string_lossy().contains("disks/test")), "{files:?}");
}
