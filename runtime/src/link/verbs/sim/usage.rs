//! What a host holds of its devices, and what it has asked of them.

use super::fabric::{Fabric, Owner};
use crate::link::verbs::device::Verb;

/// The objects that a host holds on its devices, as `rdma resource` would count them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Objects {
    /// Connection manager ids: listeners, and ends of connections.
    pub endpoints: usize,
    /// Protection domains.
    pub domains: usize,
    /// Memory registrations.
    pub registrations: usize,
    /// What those are charged to the memlock limit.
    pub registered_bytes: u64,
    /// The keys that let a peer in: registrations with a remote right, and windows that are open.
    pub remote_keys: usize,
    /// Memory windows.
    pub windows: usize,
    /// Completion channels.
    pub channels: usize,
    /// Completion queues.
    pub completion_queues: usize,
    /// Shared receive queues.
    pub shared_receive_queues: usize,
    /// Queue pairs.
    pub queue_pairs: usize,
}

/// What a host has asked of its devices since it was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// Work requests of any kind that were posted to send queues.
    pub send_requests: u64,
    /// The RDMA READs among them.
    pub reads: u64,
    /// The calls that posted them.
    pub doorbells: u64,
    /// The bytes that SENDs took from the link's own buffers, to which they had been copied.
    pub copied_bytes: u64,
    /// The bytes that SENDs took straight from the application's buffers.
    pub gathered_bytes: u64,
    /// The bytes that its devices wrote to its memory with relaxed ordering.
    pub relaxed_bytes: u64,
    /// Receives that were posted.
    pub receive_requests: u64,
    /// Calls that [`Fault::Fail`](super::Fault::Fail) has made fail.
    pub failed_device_calls: u64,
    /// Calls that Linux would have put to sleep until an iWARP dial was answered.
    pub blocking_calls: u64,
}

impl Activity {
    pub(super) fn count_bytes(&mut self, verb: Verb) {
        let (copied, gathered) = match verb {
            Verb::Send { from, .. } => (from.len, 0),
            Verb::Gather { from } => (from[0].len, from[1].len),
            _ => return,
        };
        self.copied_bytes += u64::from(copied);
        self.gathered_bytes += u64::from(gathered);
    }
}

impl Fabric {
    pub(crate) fn objects(&self, host: usize) -> Objects {
        let is_here = |owner: Owner| self.processes[owner.process].host == host;
        let regions = || self.regions.values().filter(|region| is_here(region.owner));
        Objects {
            endpoints: self.endpoints.count(|it| self.processes[it.process].host == host),
            domains: self.domains.count(|&owner| is_here(owner)),
            registrations: regions().count(),
            registered_bytes: regions().map(|region| region.memory.len() as u64).sum(),
            remote_keys: regions()
                .filter(|it| it.rights.remote_read || it.rights.remote_write)
                .count()
                + self.windows.count(|it| is_here(it.owner) && it.binding.is_some()),
            windows: self.windows.count(|window| is_here(window.owner)),
            channels: self.channels.count(|&owner| is_here(owner)),
            completion_queues: self.cqs.count(|cq| is_here(cq.owner)),
            shared_receive_queues: self.srqs.count(|srq| is_here(srq.owner)),
            queue_pairs: self.qps.count(|qp| is_here(qp.owner)),
        }
    }

    pub(crate) fn activity(&self, host: usize) -> Activity {
        self.hosts[host].activity
    }

    /// Whether a window is open over any of `bytes`, or a request that is not known to be over
    /// names them.
    pub(crate) fn can_reach(&self, bytes: &[u8]) -> bool {
        let start = bytes.as_ptr() as u64;
        let end = start + bytes.len() as u64;
        let overlaps = |at: u64, len: u32| at.max(start) < (at + u64::from(len)).min(end);
        let mut open = self.windows.values().filter_map(|window| window.binding);
        let mut posted = self.qps.values().flat_map(|qp| &qp.sends);
        open.any(|binding| overlaps(binding.range.address, binding.range.len))
            || posted.any(|request| match request.work.verb {
                Verb::Read { into: local, .. }
                | Verb::Write { from: local, .. }
                | Verb::Gather { from: [_, local] } => overlaps(local.address, local.len),
                Verb::Bind { range, .. } => {
                    !request.has_started && overlaps(range.address, range.len)
                }
                _ => false,
            })
    }
}
