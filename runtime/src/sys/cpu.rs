//! CPUs: which are allowed, pinning to one, and its NUMA node.

use crate::error::{Error, ErrorKind, Result};
use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Lets the calling thread run anywhere in the cpuset, whatever pin it inherited.
pub(crate) fn unpin() {
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    // The kernel cuts the set down to the cpuset. If it refuses, the thread keeps its pin.
    _ = sched_setaffinity(None, &all);
}

/// The CPUs that the calling thread may run on, in order.
pub fn allowed_cpus() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// Pins the calling thread to one CPU of the process's cpuset.
pub fn pin_to_cpu(cpu: usize) -> Result<()> {
    if cpu < CpuSet::MAX_CPU && core_affinity::set_for_current(CoreId { id: cpu }) {
        return Ok(());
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
