//! A [`Nic`] that polls only through its gate. It is a type of its own, so that the devices which
//! need no gate do not pay for one.

use super::Nic;
use crate::link::data::{Device, DeviceEvents, Link};
use crate::link::verbs::gate::Gate;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

struct Gated(Nic, Arc<Gate>);

impl Nic {
    pub(in crate::link::verbs) fn into_device(self, needs_gate: bool) -> Box<dyn Device> {
        let gate = Arc::clone(&self.mailbox.gate);
        if needs_gate { Box::new(Gated(self, gate)) } else { Box::new(self) }
    }

    /// A shut gate counts as work, since completions may wait behind it.
    pub(super) fn poll_through(&mut self, gate: &Gate, events: &mut dyn DeviceEvents) -> bool {
        gate.enter().is_none_or(|_pass| self.poll(events))
    }
}

impl Device for Gated {
    fn link(&mut self, number: u16) -> &mut dyn Link {
        self.0.link(number)
    }

    fn poll(&mut self, events: &mut dyn DeviceEvents) -> bool {
        self.0.poll_through(&self.1, events)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Device::fd(&self.0)
    }

    fn arm(&mut self) {
        self.0.arm();
    }

    fn clear_fd(&mut self) {
        Device::clear_fd(&mut self.0);
    }

    fn review(&mut self) {
        self.0.review();
    }

    fn tick(&mut self, now: u64) {
        self.0.tick(now);
    }
}
