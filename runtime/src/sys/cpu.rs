//! CPUs: which are allowed, pinning to one, and its NUMA node.

use crate::error::{Error, ErrorKind, Result};
use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::sync::OnceLock;

/// What `taskset`, or the like, started the process with.
static AT_START: OnceLock<CpuSet> = OnceLock::new();

// SAFETY: the loader calls this before `main`, or in `dlopen`; it makes one system call.
#[unsafe(link_section = ".init_array")]
#[used]
static NOTE_AT_START: extern "C" fn() = {
    extern "C" fn note() {
        _ = AT_START.set(sched_getaffinity(None).unwrap_or_default());
    }
    note
};

fn list(set: &CpuSet) -> Vec<usize> {
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// Those of the main thread, and of the calling one.
pub(crate) fn in_use() -> CpuSet {
    let mut set = sched_getaffinity(Some(getpid())).unwrap_or_default();
    allowed_cpus().into_iter().for_each(|cpu| set.set(cpu));
    set
}

/// The process's CPUs. One alone, of several that it started with, is a thread's own pin: a
/// thread of ours would wait there behind one that polls.
fn given() -> CpuSet {
    match (in_use(), AT_START.get()) {
        (now, Some(&start)) if matches!(list(&now)[..], [only] if start.is_set(only)) => start,
        (now, _) => now,
    }
}

pub(crate) fn given_cpus() -> Vec<usize> {
    let given = given();
    if given == in_use() {
        return list(&given);
    }
    // The cpuset may have shrunk to that one CPU. Only asking for the others tells.
    let asked = super::spawn("verbring-cpus", || {
        unpin();
        allowed_cpus()
    });
    asked.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| list(&given))
}

/// Whether a reactor may be pinned there by name. The application may have pinned its own threads
/// since it started, and no process is given an isolated CPU unless it names one.
pub(crate) fn may_be_named(cpu: usize) -> bool {
    let isolated = || std::fs::read_to_string("/sys/devices/system/cpu/isolated");
    let is_in = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&cpu))
    };
    cpu < CpuSet::MAX_CPU
        && (given().is_set(cpu)
            || AT_START.get().is_some_and(|set| set.is_set(cpu))
            || isolated().is_ok_and(|ranges| ranges.trim().split(',').any(is_in)))
}

/// Lets the calling thread run on any of the process's CPUs, whatever pin it inherited.
pub(crate) fn unpin() {
    // If the kernel refuses, the thread keeps its pin.
    _ = sched_setaffinity(None, &given());
}

/// The CPUs that the calling thread may run on, in order.
pub fn allowed_cpus() -> Vec<usize> {
    list(&sched_getaffinity(None).unwrap_or_default())
}

/// Pins the calling thread to one CPU of the process's cpuset.
pub fn pin_to_cpu(cpu: usize) -> Result<()> {
    if cpu < CpuSet::MAX_CPU {
        let mut only = CpuSet::new();
        only.set(cpu);
        if sched_setaffinity(None, &only).is_ok() {
            return Ok(());
        }
    }
    let allowed = allowed_cpus();
    let detail = format!("CPU {cpu} is outside this process's cpuset; choose from {allowed:?}");
    Err(Error::new(ErrorKind::InvalidInput, detail))
}

/// `None` where there is no other node to choose: a policy makes every page dearer to allocate.
pub(crate) fn numa_node(cpu: usize) -> Option<u32> {
    let nodes = std::fs::read_to_string("/sys/devices/system/node/online").ok()?;
    if !nodes.contains(['-', ',']) {
        return None;
    }
    let entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
    entries
        .flatten()
        .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

/// The CPU that the calling thread is on. Through libc, for the same reason as the clock.
pub(crate) fn current() -> usize {
    // SAFETY: the call has no arguments and touches no memory of ours.
    usize::try_from(unsafe { libc::sched_getcpu() }).unwrap_or(0)
}
