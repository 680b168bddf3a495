//! Who goes next when a shared ring is full.

use crate::{Op, Ring};
use std::collections::BTreeMap;
use std::task::Waker;

/// Ordinary operations go in the order that they came. Urgent ones wait only for their own room,
/// since they may be what unblocks the others.
#[derive(Default)]
pub(super) struct Line {
    ordinary: BTreeMap<u64, Waker>,
    urgent: BTreeMap<u64, Waker>,
    tickets: u64,
}

impl Line {
    /// Whether `op` may be submitted now. If not, it holds a ticket and will be woken.
    pub(super) fn admit(
        &mut self,
        ring: &Ring,
        op: &Op<'_>,
        ticket: &mut Option<u64>,
        waker: &Waker,
    ) -> bool {
        let is_next = self.ordinary.keys().next().is_none_or(|first| Some(*first) == *ticket);
        if (is_next || op.is_urgent()) && ring.has_room(op) {
            return true;
        }
        let ticket = *ticket.get_or_insert_with(|| {
            self.tickets += 1;
            self.tickets
        });
        let waiters = if op.is_urgent() { &mut self.urgent } else { &mut self.ordinary };
        waiters.insert(ticket, waker.clone());
        false
    }

    /// Hands a ticket in, used or not, and lets the next one try.
    pub(super) fn leave(&mut self, ticket: u64) {
        self.urgent.remove(&ticket);
        if self.ordinary.remove(&ticket).is_some() {
            self.ordinary.values().take(1).for_each(Waker::wake_by_ref);
        }
    }

    /// Wakes those that the ring may have room for.
    pub(super) fn advance(&self, ring: &Ring) {
        if !self.ordinary.is_empty() && ring.has_room(&Op::nop()) {
            self.ordinary.values().take(1).for_each(Waker::wake_by_ref);
        }
        if !self.urgent.is_empty() && ring.has_room(&Op::cancel(0)) {
            self.urgent.values().for_each(Waker::wake_by_ref);
        }
    }

    pub(super) fn wake_all(&self) {
        self.ordinary.values().chain(self.urgent.values()).for_each(Waker::wake_by_ref);
    }
}
