//! The host's limits, memory and CPUs.

use super::{Finding, list, read};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::path::Path;
use verbring::{Config, allowed_cpus};
use verbring_cli::units;

/// `vm.nr_hugepages` counts those of the default size, which may be 1 GiB.
const HUGE_PAGES: &str = "sys/kernel/mm/hugepages/hugepages-2048kB";
const HUGE_PAGE: usize = 2 << 20;
/// Enough for a client with the default settings, and its application.
const ENOUGH_FDS: u64 = 1024;

pub(super) fn findings(root: &Path) -> Vec<Finding> {
    let (need, cpus) = (Config::default().footprint(), allowed_cpus());
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt);
    let mut findings = vec![memlock(limit, need), fds(), huge_pages(root, need)];
    findings.extend(overcommit(root));
    findings.push(cpuset(root, &cpus));
    findings.extend(numa(root, &cpus));
    findings
}

fn memlock(limit: Option<u64>, need: usize) -> Finding {
    let Some(limit) = limit else { return Finding::ok("memlock", "unlimited") };
    let (has, needs) = (units::bytes(limit as f64), units::bytes(need as f64));
    let text = format!("{has}; a default client on rdma:// locks up to {needs}");
    if limit >= need as u64 {
        return Finding::ok("memlock", text);
    }
    let text = format!("{text}, or else copies");
    Finding::warn("memlock", text, "sudo prlimit --memlock=unlimited --pid $$")
}

fn fds() -> Finding {
    let limits = getrlimit(Resource::Nofile);
    match limits.current {
        Some(limit @ ..ENOUGH_FDS) => {
            let remedy = match limits.maximum {
                Some(..ENOUGH_FDS) => format!("sudo prlimit --nofile={ENOUGH_FDS} --pid $$"),
                // This leaves the hard limit as high as it is.
                _ => format!("ulimit -Sn {ENOUGH_FDS}"),
            };
            Finding::warn("fds", format!("only {limit} may be open"), remedy)
        }
        Some(limit) => Finding::ok("fds", format!("{limit} may be open")),
        None => Finding::ok("fds", "unlimited"),
    }
}

fn huge_pages(root: &Path, need: usize) -> Finding {
    let pool = root.join(HUGE_PAGES);
    let count = |name| read(pool.join(name)).parse::<usize>().unwrap_or(0);
    let (free, need) = (count("free_hugepages"), need.div_ceil(HUGE_PAGE));
    let text = format!("{free} free; a default client that asks for them takes up to {need}");
    if free >= need {
        return Finding::ok("huge pages", text);
    }
    let total = count("nr_hugepages") + need - free;
    let remedy = format!("echo {total} | sudo tee /{HUGE_PAGES}/nr_hugepages");
    Finding::warn("huge pages", text, remedy)
}

/// Under strict accounting, touching a hole in a memfd can raise SIGBUS.
fn overcommit(root: &Path) -> Option<Finding> {
    (read(root.join("proc/sys/vm/overcommit_memory")) == "2").then(|| {
        let text = "strict, so a client that uses up the host's memory can kill a daemon";
        Finding::warn("overcommit", text, "sudo sysctl vm.overcommit_memory=0")
    })
}

fn cpuset(root: &Path, cpus: &[usize]) -> Finding {
    if let [only] = cpus {
        let text = format!("only CPU {only}, which an application and its reactor would share");
        let online = read(root.join("sys/devices/system/cpu/online"));
        if online == only.to_string() {
            return Finding::ok("cpuset", format!("{text}; the host has no other"));
        }
        return Finding::warn("cpuset", text, format!("taskset --cpu-list --pid {online} $$"));
    }
    let runs = cpus.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Finding::ok("cpuset", format!("CPUs {}", runs.collect::<Vec<_>>().join(",")))
}

/// A reactor takes the last CPU that has none, unless it is told otherwise.
fn numa(root: &Path, cpus: &[usize]) -> Vec<Finding> {
    let (devices, nodes) =
        (root.join("sys/class/infiniband"), root.join("sys/devices/system/node"));
    let of_device = |device: String| {
        let node: u32 = read(devices.join(&device).join("device/numa_node")).parse().ok()?;
        let near = read(nodes.join(format!("node{node}/cpulist")));
        let (cpu, text) = (cpus.last()?, format!("{device} is on node {node}, with CPUs {near}"));
        Some(match units::parse_cpus(&near).ok()?.contains(cpu) {
            true => Finding::ok("NUMA", text),
            false => Finding::warn(
                "NUMA",
                format!("{text}, but a reactor takes CPU {cpu} by default"),
                format!("taskset --cpu-list --pid {near} $$"),
            ),
        })
    };
    let online = Some(read(nodes.join("online"))).filter(|online| !online.is_empty());
    let summary = Finding::ok("NUMA", online.map_or("none".into(), |list| format!("nodes {list}")));
    [summary].into_iter().chain(list(&devices).into_iter().filter_map(of_device)).collect()
}

#[cfg(test)]
mod tests {
    use super::super::devices::tests::{remedies, tree};
    use super::*;

    #[test]
    fn each_shortage_has_its_remedy() {
        let root = tree(&[
            ("sys/class/infiniband/mlx5_0/device/numa_node", "1"),
            ("sys/devices/system/node/node1/cpulist", "4-7"),
            ("sys/devices/system/cpu/online", "0-7"),
            ("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "10"),
            ("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "2"),
        ]);
        let root = root.path();
        let check = |need: usize, cpus: &[usize]| {
            let mut all =
                vec![memlock(Some(4 << 20), need), huge_pages(root, need), cpuset(root, cpus)];
            all.extend(numa(root, cpus));
            all
        };
        let expected = [
            "sudo prlimit --memlock=unlimited --pid $$",
            "echo 13 | sudo tee /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
            "taskset --cpu-list --pid 0-7 $$",
            "taskset --cpu-list --pid 4-7 $$",
        ];
        assert_eq!(remedies(&check(10 << 20, &[0])), expected);
        assert!(remedies(&check(4 << 20, &[0, 5])).is_empty());
    }
}
