//! Whom a node serves.

use crate::cluster::{Cluster, Link, Process, assert_refused};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

fn start_node(cluster: &Cluster, listen: &str, flags: &str) -> Result<Process, String> {
    let dir = cluster.dir(0);
    let mut arguments = vec!["node", "--listen", listen, "--dir", dir.to_str().unwrap()];
    arguments.extend(flags.split_whitespace());
    Process::start(&[], &arguments, &cluster.path("node0.log"))
}

fn secret_file(cluster: &Cluster, letter: &str) -> String {
    let path = cluster.path(letter);
    fs::write(&path, letter.repeat(64)).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    path.display().to_string()
}

#[test]
fn a_node_listens_beyond_this_host_only_with_a_secret_or_when_told_to() {
    let cluster = Cluster::stopped("/dev/shm", Link::Tcp, 1);
    // No host has this address, so a node that tries to listen there says that instead.
    let beyond = "tcp://127.0.0.1:0,tcp://203.0.113.77:0";
    for listen in [beyond, "rdma://203.0.113.77:0"] {
        assert_refused(start_node(&cluster, listen, ""), "--secret-file, or pass --trust-network");
    }
    assert!(!cluster.dir(0).exists());
    let secret = format!("--secret-file {}", secret_file(&cluster, "a"));
    for flags in [&secret, "--trust-network"] {
        assert_refused(start_node(&cluster, beyond, flags), "name an address of this host");
    }
}

#[test]
fn only_a_gateway_with_one_of_the_secrets_reaches_the_disk() {
    let mut cluster = Cluster::stopped("/dev/shm", Link::Tcp, 1);
    let [old, new, wrong] = ["a", "b", "c"].map(|letter| secret_file(&cluster, letter));
    let flags = format!("--secret-file {old} --second-secret-file {new}");
    let node = start_node(&cluster, &cluster.addresses[0], &flags).unwrap();
    cluster.addresses[0] = node.address.clone();
    let create = format!("--size 8M --copies 1 --secret-file {old}");
    cluster.create(&create).write(0, b"kept").unwrap();
    cluster.gateway = None;
    // Waiting would not help, so they do not.
    assert_refused(cluster.try_gateway("--timeout 1day"), "wants a secret");
    let flags = format!("--timeout 1day --secret-file {wrong}");
    assert_refused(cluster.try_gateway(&flags), "is not this side's");
    cluster.open(&format!("--secret-file {new}")).assert_holds(0, b"kept");
}
