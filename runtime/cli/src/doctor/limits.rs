//! The limits that a container, a supervisor or a shell has set on this process.

use super::{Finding, read};
use rustix::process::{Resource, getrlimit};
use std::path::Path;
use verbring::{Config, memory_limit};
use verbring_cli::units;

/// A default client's threads, and a few for its application.
const ENOUGH_THREADS: u64 = 16;

pub(super) fn findings(root: &Path) -> Vec<Finding> {
    let need = Config::default().footprint() as u64;
    let mut findings = vec![cgroup(need)];
    findings.extend(rlimits(need, |resource| getrlimit(resource).current));
    findings.extend(cgroup_tasks(root));
    findings
}

fn size(bytes: u64) -> String {
    units::bytes(bytes as f64)
}

fn cgroup(need: u64) -> Finding {
    let Some(found) = memory_limit() else { return Finding::ok("cgroup", "no limit on memory") };
    let (limit, room) = (found.limit as u64, found.room as u64);
    let (has, free, needs) = (size(limit), size(room), size(need));
    let text = format!(
        "memory is limited to {has}, with {free} free; a default client takes up to {needs}"
    );
    if room >= need {
        return Finding::ok("cgroup", text);
    }
    let file = found.file.to_string_lossy().replace('\'', r"'\''");
    let mib = (limit - room + need).div_ceil(1 << 20) + 16;
    Finding::warn("cgroup", text, format!("echo {mib}M | sudo tee '{file}'"))
}

fn rlimits(need: u64, limit_of: impl Fn(Resource) -> Option<u64>) -> Vec<Finding> {
    let short = |resource, enough, flag: &str, text: &dyn Fn(u64) -> String| {
        let limit = limit_of(resource).filter(|&limit| limit < enough)?;
        Some(Finding::warn(
            "rlimits",
            text(limit),
            format!("sudo prlimit --{flag}=unlimited --pid $$"),
        ))
    };
    let of_bytes = |resource, enough, flag, what| {
        short(resource, enough, flag, &|limit| {
            format!(
                "{what} is limited to {}; a default client may need {}",
                size(limit),
                size(enough)
            )
        })
    };
    let findings = [
        of_bytes(Resource::Fsize, need, "fsize", "the size of a file, and so of a pool,"),
        // Its own pool, a peer's, and what libc reserves for each thread's heap.
        of_bytes(Resource::As, 3 * need, "as", "address space"),
        of_bytes(Resource::Data, need / 4, "data", "private memory"),
        short(Resource::Nproc, ENOUGH_THREADS, "nproc", &|limit| {
            format!("this user may have only {limit} threads")
        }),
        short(Resource::Cpu, u64::MAX, "cpu", &|limit| {
            format!("a process ends after {limit} s of CPU time, which polling uses up")
        }),
    ];
    let mut findings: Vec<_> = findings.into_iter().flatten().collect();
    if findings.is_empty() {
        let text = "enough file size, address space, data, threads and CPU time";
        findings.push(Finding::ok("rlimits", text));
    }
    findings
}

/// Where systemd and container engines mount it.
fn cgroup_tasks(root: &Path) -> Option<Finding> {
    let (cgroups, top) = (read(root.join("proc/self/cgroup")), root.join("sys/fs/cgroup"));
    let own = |marker, top: &Path| {
        let path = cgroups.lines().find_map(|line| line.split_once(marker))?.1;
        Some(top.join(path))
    };
    let own = own(":pids:/", &top.join("pids")).or_else(|| own("0::/", &top))?;
    own.ancestors().take_while(|level| level.starts_with(&top)).find_map(|level| {
        let number = |name| read(level.join(name)).parse::<u64>().ok();
        let room = number("pids.max")?.saturating_sub(number("pids.current")?);
        let file = level.join("pids.max").to_string_lossy().replace('\'', r"'\''");
        let text = format!("only {room} more threads may start");
        (room < ENOUGH_THREADS)
            .then(|| Finding::warn("cgroup", text, format!("echo max | sudo tee '{file}'")))
    })
}

#[cfg(test)]
mod tests {
    use super::super::devices::tests::{remedies, tree};
    use super::*;

    #[test]
    fn each_low_rlimit_has_its_remedy() {
        let flags = ["fsize", "as", "data", "nproc", "cpu"];
        let expected = flags.map(|flag| format!("sudo prlimit --{flag}=unlimited --pid $$"));
        assert_eq!(remedies(&rlimits(1000, |_| Some(10))), expected);
        assert_eq!(remedies(&rlimits(1000, |_| Some(3000))), expected[4..]);
        assert!(remedies(&rlimits(1000, |_| None)).is_empty());
    }

    #[test]
    fn an_ancestor_that_is_short_of_tasks_is_named() {
        let root = tree(&[
            ("proc/self/cgroup", "0::/pod/app"),
            ("sys/fs/cgroup/pod/app/pids.max", "max"),
            ("sys/fs/cgroup/pod/pids.max", "100"),
            ("sys/fs/cgroup/pod/pids.current", "97"),
        ]);
        let finding = cgroup_tasks(root.path()).unwrap();
        assert!(finding.text.contains(" 3 ") && finding.remedy.unwrap().ends_with("pod/pids.max'"));
    }
}
