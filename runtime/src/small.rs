//! Settings for a program that makes a few calls and exits.

use crate::config::Config;

impl Config {
    /// For a command-line tool: 16 connections, two rings of 64 operations, no forwarding, and arenas
    /// that just fit `max_message`, which stays 16 MiB. Such a pool is not faulted in at the start.
    pub fn small() -> Self {
        let default = Self::default();
        Self {
            max_connections: 16,
            max_rings: 2,
            ring_depth: 64,
            send_bytes: 2 * default.max_message,
            receive_bytes: 2 * default.max_message,
            forwarding: false,
            small_buffers: 128,
            unpinned: true,
            ..default
        }
    }

    /// Whether its pool, and those of its shm peers, are faulted in before they are used. Arenas that
    /// are the least that `max_message` allows are sized for a rare large message, and not for a load.
    pub(crate) fn prefaults(&self) -> bool {
        let is_least = self.send_bytes.max(self.receive_bytes) <= 2 * self.max_message;
        !is_least || self.forwarding || self.huge_pages
    }
}
