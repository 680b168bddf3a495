//! What the commands refuse, and what they allow.

use crate::OBJECT;
use crate::client::{EIO, Nbd, WRITE_ZEROES};
use crate::cluster::{Cluster, Link, Process, assert_refused};
use std::fs;

#[test]
fn a_disk_opens_only_as_it_was_created() {
    let mut cluster = Cluster::in_memory(Link::Shm, 4);
    let [a, b, c, stranger] = cluster.addresses.clone().try_into().unwrap();
    let disk = |size, copies, nodes: &[&str]| {
        format!("--size {size} --copies {copies} --nodes {}", nodes.join(","))
    };
    let original = disk("8M", 2, &[&a, &b, &c]);
    assert_refused(cluster.try_gateway(&original), "--create");
    assert!(!cluster.dir(0).join("disks").exists());
    cluster.create(&original).write(0, b"kept").unwrap();
    cluster.gateway = None;
    for (flags, why) in [
        (disk("9M", 2, &[&a, &b, &c]), "pass --size 8388608"),
        (disk("8M", 3, &[&a, &b, &c]), "pass --copies 2"),
        (disk("8M", 2, &[&a, &b]), "lives on 3 nodes"),
        (disk("8M", 2, &[&a, &b, &c, &stranger]), "lives on 3 nodes"),
        (disk("8M", 2, &[&a, &b, &b]), "the same node"),
        (disk("8M", 2, &[&a, &b, "smh://c"]), "smh://c"),
        (disk("8M", 4, &[&a, &b, &c]), "between 1 and 3"),
        (disk("8M", 2, &[""]), "--nodes is empty"),
        (disk("0", 2, &[&a, &b, &c]), "cannot have 0 bytes"),
        (disk("8M", 2, &[&*a; 33]), "at most 32"),
    ] {
        assert_refused(cluster.try_gateway(&flags), why);
    }

    // Nodes are known by their directories, so they may move and be listed in any order.
    cluster.addresses[0] = "tcp://127.0.0.1:0".into();
    cluster.restart_node(0, &[]).unwrap();
    let moved = disk("8M", 2, &[&c, &cluster.addresses[0], &b]);
    cluster.open(&moved).assert_holds(0, b"kept");
    cluster.open(&format!("--create {moved}, --timeout 30S")).assert_holds(0, b"kept");
}

#[test]
fn a_gateway_starts_with_most_nodes_and_with_fewer_only_if_told_to() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    cluster.create("--size 8M").write(0, b"kept").unwrap();
    (cluster.gateway, cluster.nodes[0]) = (None, None);
    let mut nbd = cluster.open("");
    nbd.assert_holds(0, b"kept");
    nbd.flush().unwrap();
    nbd.send_write(0, 0, b"late");
    nbd.assert_holds(0, b"kept");
    cluster.start_nodes();
    assert_eq!(nbd.receive().1, Ok(vec![]));

    cluster.kill_all();
    cluster.restart_node(0, &[]).unwrap();
    assert_refused(cluster.try_gateway("--timeout 1s"), "--trust-survivors");
    cluster.open("--trust-survivors").assert_holds(0, b"late");
}

#[test]
fn a_disk_is_not_created_while_a_node_that_may_have_it_is_down() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    cluster.nodes[2] = None;
    assert_refused(cluster.try_gateway("--create --size 1M --timeout 1s"), &cluster.addresses[2]);
    assert!(!cluster.dir(0).join("disks").exists());
}

#[test]
fn a_creation_that_was_cut_short_is_done_again() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let folder = cluster.dir(1).join("disks/test");
    fs::create_dir_all(&folder).unwrap();
    let record = r#"{"size":1,"copies":1,"nodes":[1],"seed":1,"epoch":0}"#;
    fs::write(folder.join("disk.json"), record).unwrap();
    cluster.create("--size 1M").write(0, b"works").unwrap();
}

#[test]
fn a_name_is_one_plain_word() {
    let cluster = Cluster::in_memory(Link::Shm, 1);
    for name in ["../out", "/abs", "..", ".", "", "a/b", "\x1b[2J\n", &"n".repeat(129)] {
        let flags = format!("--copies 1 --size 1M --disk {name}");
        assert_refused(cluster.try_gateway(&flags), "cannot name a disk");
    }
    assert!(!cluster.dir(0).join("disks").exists());
}

#[test]
fn a_node_takes_only_a_directory_that_is_its_to_take() {
    let mut cluster = Cluster::in_memory(Link::Shm, 1);
    let dir = cluster.dir(0);
    let twin = format!("{}-twin", cluster.addresses[0]);
    let arguments = ["node", "--listen", &twin, "--dir", dir.to_str().unwrap()];
    assert_refused(Process::start(&[], &arguments, &cluster.path("twin.log")), "another node");
    for (identity, why) in [(r#"{"format":3}"#, "format 3"), ("{", "cannot be read")] {
        fs::write(dir.join("node.json"), identity).unwrap();
        assert_refused(cluster.restart_node(0, &[]), why);
    }
    fs::rename(dir.join("node.json"), dir.join("letter.txt")).unwrap();
    assert_refused(cluster.restart_node(0, &[]), "name an empty directory");
    fs::remove_dir_all(&dir).and_then(|()| fs::write(&dir, "")).unwrap();
    assert_refused(cluster.restart_node(0, &[]), "it is a file");
}

#[test]
fn a_second_gateway_deposes_the_first_unless_it_wants_the_same_socket() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    let mut first = cluster.create("--size 8M");
    let file = cluster.path("precious");
    fs::write(&file, "kept").unwrap();
    for path in [cluster.path("nbd"), file.clone()] {
        let flags = format!("--size 8M --socket {}", path.display());
        assert_refused(cluster.try_gateway(&flags), "in use");
    }
    assert_eq!(fs::read(file).unwrap(), b"kept");
    first.write(0, b"first").unwrap();

    let socket = cluster.path("other");
    let _gateway =
        cluster.try_gateway(&format!("--size 8M --socket {}", socket.display())).unwrap();
    assert_eq!(first.write(0, b"stale"), Err(EIO));
    assert_eq!(first.read(0, 5), Err(EIO));
    assert_eq!(first.call(WRITE_ZEROES, 0, OBJECT, 4096), Err(EIO));
    Nbd::open(&socket).assert_holds(0, b"first");
}

#[test]
fn a_gateway_leaves_its_successors_socket_alone() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    drop(cluster.create("--size 8M"));
    std::fs::remove_file(cluster.path("nbd")).unwrap();
    let _successor = cluster.try_gateway("").unwrap();
    cluster.stop_gateway();
    cluster.client().write(0, b"served").unwrap();
}

#[test]
fn a_log_that_cannot_be_written_costs_only_its_lines() {
    let mut cluster = Cluster::in_memory(Link::Shm, 3);
    std::os::unix::fs::symlink("/dev/full", cluster.path("gateway.log")).unwrap();
    let written = cluster.create("--size 8M").write(0, b"served");
    std::fs::remove_file(cluster.path("gateway.log")).unwrap();
    written.unwrap();
}
