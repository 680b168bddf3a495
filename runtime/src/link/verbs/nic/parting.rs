//! Dropping a [`Nic`] that still has connections.

use super::{Nic, placed};
use crate::link::data::{Device, Nobody, PARTING};
use crate::link::verbs::device::Window;
use crate::link::verbs::queue_pair::Stage;
use crate::link::verbs::resources::ResourcesId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::sync::Arc;
use std::time::Instant;

/// Keeps a [`Nic`]'s verbs objects and mappings alive.
pub(in crate::link::verbs) trait Owner: Send {
    /// False in a forked child, which shares the parent's verbs objects and must leave them be.
    fn is_ours(&self) -> bool;

    /// Stops all DMA for the `Nic`, which had these windows bound.
    fn release(&self, id: ResourcesId, bound: Vec<Window>);
}

impl Drop for Nic {
    fn drop(&mut self) {
        if !self.owner.is_ours() {
            return;
        }
        self.let_last_packets_arrive();
        let bound = self.sender.windows.surrender(|_| true);
        self.owner.release(self.id, bound);
    }
}

impl Nic {
    /// A simulated NIC has no fd, and makes no progress while its caller waits.
    fn let_last_packets_arrive(&mut self) {
        if self.fd().is_none() || std::thread::panicking() {
            return;
        }
        for at in 0..self.by_number.len() {
            let qp_index = self.by_number[at].1;
            if placed(&mut self.pairs, qp_index).stage == Stage::Open {
                self.close_qp(qp_index);
            }
        }
        let (deadline, gate) = (Instant::now() + PARTING, Arc::clone(&self.mailbox.gate));
        while self.has_lingerers()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            self.arm();
            if !self.poll_through(&gate, &mut Nobody)
                && let Some(fd) = self.fd()
            {
                let left = Timespec { tv_sec: 0, tv_nsec: left.subsec_nanos().into() };
                _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&left));
                self.clear_fd();
            }
        }
    }

    fn has_lingerers(&self) -> bool {
        self.pairs.iter().flatten().any(|pair| matches!(pair.stage, Stage::Lingering { .. }))
    }
}
