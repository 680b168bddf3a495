//! What a reactor lends its clients, and what a client lends its connections.

use super::bulk_line::BulkLine;
use super::poll_set::PollSet;
use crate::control::{Control, Member};
use crate::link::data::Device;
use crate::protocol::{ClientState, ConnIndex};
use crate::sys::{Clock, Poller};
use std::sync::Arc;

/// Something of a client's that can have work.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    Ring(u8),
    Link(ConnIndex),
    /// The link of one of a connection's paths.
    Path(ConnIndex, u8),
    /// Its release queue, and whatever a poll left for the next.
    Client,
    Device(u16),
}

#[derive(Clone, Copy)]
pub(super) struct Source {
    /// Its place in the reactor.
    pub client: u32,
    pub queue: Queue,
}

impl Source {
    /// For its fd.
    pub(super) fn token(self) -> u64 {
        let (kind, index): (u64, u16) = match self.queue {
            Queue::Ring(ring) => (0, ring.into()),
            Queue::Link(conn) => (1, conn),
            Queue::Device(device) => (2, device),
            Queue::Client => (3, 0),
            Queue::Path(conn, path) => (4 + u64::from(path), conn),
        };
        u64::from(self.client) << 24 | kind << 16 | u64::from(index)
    }

    pub(super) fn from_token(token: u64) -> Self {
        let queue = match (token >> 16) as u8 {
            0 => Queue::Ring(token as u8),
            1 => Queue::Link(token as u16),
            2 => Queue::Device(token as u16),
            3 => Queue::Client,
            kind => Queue::Path(token as u16, kind - 4),
        };
        Self { client: (token >> 24) as u32, queue }
    }
}

/// The reactor's part.
pub(super) struct Env {
    pub poll_set: PollSet<Source>,
    pub poller: Arc<Poller>,
    pub control: Control,
    pub clock: Clock,
    /// A link that signals only by its fd has carried a message since this was cleared.
    pub has_fd_traffic: bool,
    pub bulk_line: BulkLine,
}

/// The client's part.
pub(super) struct Resources {
    pub state: ClientState,
    pub devices: Vec<Box<dyn Device>>,
    pub member: Arc<Member>,
    pub client: u32,
}

impl Resources {
    pub(super) fn source(&self, queue: Queue) -> Source {
        Source { client: self.client, queue }
    }
}
