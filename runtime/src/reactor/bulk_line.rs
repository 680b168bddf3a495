//! The clients whose connections wait for turns to move large bodies, and how long a poll
//! may spend on them.

use crate::sys::Clock;
use std::collections::VecDeque;

/// About the least that moving a piece takes, in nanoseconds.
const PIECE_TIME: u64 = 5_000;

#[derive(Default)]
pub(super) struct BulkLine {
    /// By their places in the reactor. Each knows whether it is here.
    clients: VecDeque<u32>,
    /// When the last turn ended, or the first of them came.
    waits_since: u64,
}

impl BulkLine {
    /// Polling must not allocate.
    pub(super) fn make_room(&mut self, clients: usize) {
        self.clients.reserve(clients.saturating_sub(self.clients.len()));
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.clients.len()
    }

    pub(super) fn join(&mut self, client: u32, clock: &Clock) {
        if self.clients.is_empty() {
            self.waits_since = clock.now();
        }
        self.clients.push_back(client);
    }

    pub(super) fn leave(&mut self, client: u32) {
        self.clients.retain(|&other| other != client);
    }

    pub(super) fn next(&mut self) -> Option<u32> {
        self.clients.pop_front()
    }

    /// When turns that start `now` should end: after a piece, or after as long as they have waited for other
    /// work, so that neither kind starves the other.
    pub(super) fn end_of_turns(&self, now: u64) -> u64 {
        now + now.saturating_sub(self.waits_since + PIECE_TIME)
    }

    pub(super) fn wait_from(&mut self, now: u64) {
        self.waits_since = now;
    }
}
