//! The namespaces that decide whom this process can reach, and tell apart.

use super::{Finding, list, read};
use std::path::Path;

pub(super) fn findings(root: &Path, interfaces: &[&str]) -> Vec<Finding> {
    let user = rustix::process::geteuid().as_raw();
    [Some(users(root, user)), Some(network(root, interfaces)), device_files(root)]
        .into_iter()
        .flatten()
        .collect()
}

fn users(root: &Path, user: u32) -> Finding {
    let map = root.join("proc/self/uid_map");
    if !map.exists() || read(map).split_whitespace().eq(["0", "0", "4294967295"]) {
        return Finding::ok("namespaces", "users are the host's");
    }
    if read(root.join("proc/sys/kernel/overflowuid")) != user.to_string() {
        let text = "in a user namespace: shm and a daemon admit no user that it does not map";
        return Finding::ok("namespaces", text);
    }
    let text = format!(
        "this user namespace shows every outsider as user {user}, like this process; shm and a \
         daemon know their own user only within one PID namespace, from Linux 6.5 on"
    );
    Finding::warn("namespaces", text, "unshare --map-root-user")
}

fn network(root: &Path, interfaces: &[&str]) -> Finding {
    let name = std::fs::read_link(root.join("proc/self/ns/net")).unwrap_or_default();
    let text = format!(
        "shm://NAME reaches only the network namespace {}; shm:///DIRECTORY/FILE reaches others",
        name.display()
    );
    if interfaces.is_empty() {
        let text = format!("{text}. It has no address, so tcp and rdma cannot work");
        return Finding::warn("namespaces", text, "sudo ip link set lo up");
    }
    Finding::ok("namespaces", text)
}

/// A container sees the host's devices in /sys, whether or not it was given their files.
fn device_files(root: &Path) -> Option<Finding> {
    let has_devices = !list(root.join("sys/class/infiniband_verbs")).is_empty();
    (has_devices && list(root.join("dev/infiniband")).is_empty()).then(|| {
        let text = "the host has RDMA devices, and this mount namespace lacks /dev/infiniband";
        Finding::warn("namespaces", text, "docker run --device /dev/infiniband --network host …")
    })
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::super::devices::tests::tree;
    use super::*;

    #[test]
    fn nobody_is_a_trouble_only_where_others_are_shown_so() {
        let verdict = |map, user| {
            let root =
                tree(&[("proc/self/uid_map", map), ("proc/sys/kernel/overflowuid", "65534")]);
            users(root.path(), user).verdict
        };
        assert_eq!(verdict("  0  0  4294967295", 65_534), Verdict::Ok);
        assert_eq!(verdict("0 1000 1", 0), Verdict::Ok);
        assert_eq!(verdict("65534 1000 1", 65_534), Verdict::Warn);
        assert_eq!(verdict("", 65_534), Verdict::Warn);
    }

    #[test]
    fn devices_without_their_files_are_noticed() {
        let device = ("sys/class/infiniband_verbs/uverbs0/dev", "");
        assert!(device_files(tree(&[device]).path()).is_some());
        assert!(device_files(tree(&[device, ("dev/infiniband/uverbs0", "")]).path()).is_none());
    }
}
