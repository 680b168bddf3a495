//! Dropping a [`Nic`] that still has connections.

use super::{Nic, seated};
use crate::error::Error;
use crate::link::verbs::pair::Stage;
use crate::link::verbs::{Frames, NicEvents};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::time::{Duration, Instant};

/// The longest that a drop waits for the last packets, such as a goodbye, to be acknowledged.
const PARTING: Duration = Duration::from_millis(100);

impl Drop for Nic {
    fn drop(&mut self) {
        if !self.controller.is_ours() {
            return;
        }
        self.let_last_packets_arrive();
        let bound = self.sender.windows.surrender(|_| true);
        self.controller.lock().release(self.id, bound);
    }
}

impl Nic {
    /// A simulated NIC has no fd, and makes no progress while its caller waits.
    fn let_last_packets_arrive(&mut self) {
        if self.fd().is_none() || std::thread::panicking() {
            return;
        }
        for at in 0..self.by_number.len() {
            let seat = self.by_number[at].1;
            if seated(&mut self.pairs, seat).stage == Stage::Open {
                self.close_seat(seat);
            }
        }
        let deadline = Instant::now() + PARTING;
        while self.has_lingerers()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            self.arm();
            if !self.poll(&mut Nobody)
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

struct Nobody;

impl NicEvents for Nobody {
    fn frames(&mut self, _: u32, _: &mut Frames) -> bool {
        false
    }
    fn finished(&mut self, _: u32, _: u64) {}
    fn writable(&mut self, _: u32) {}
    fn failed(&mut self, _: u32, _: Error) {}
    fn closed(&mut self, _: u32) {}
}
