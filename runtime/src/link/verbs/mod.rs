//! The verbs link: rdma_cm and reliable-connected queue pairs.
//!
//! ```text
//!  control thread                            reactor
//!  connector  handshakes, teardown           nic      polling, life cycle
//!  share      a client's verbs objects  ◄──► send     frames into packets, READ, WRITE, windows
//!  memory     registration           mailbox receive  packets into frames, refills
//!            └─────────── device: rdma_core, or a simulator ───────────┘
//! ```
//!
//! A *packet* is one SEND: a credit header, then as many frames as were waiting.

mod budget;
mod connector;
mod control;
mod credits;
pub(crate) mod device;
mod fence;
pub(crate) mod greeting;
mod mailbox;
mod memory;
mod nic;
mod pair;
mod rdma_core;
mod receive;
mod send;
mod share;
#[cfg(feature = "sim")]
pub(crate) mod sim;
#[cfg(test)]
mod tests;
mod windows;
mod wire;

pub(crate) use budget::footprint;
pub(crate) use connector::connector_over;
pub(crate) use nic::Nic;
pub(crate) use receive::Frames;
pub(crate) use wire::VerbsWire;

use super::setup::Connector;
use crate::error::{Error, Result};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Opens rdma-core. The error says what to install or load.
pub(crate) fn connector() -> Result<Box<dyn Connector>> {
    Ok(connector_over(Box::new(rdma_core::RdmaCore::open()?)))
}

/// Names a queue pair among all of one client's NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueuePairId {
    /// Matches [`Nic::index`].
    pub nic: u16,
    seat: Seat,
}

/// A queue pair's place on its [`Nic`], with the buffers and CQ entries that go with it.
type Seat = u16;

/// What a [`Nic`] tells the reactor about the connection that it adopted a queue pair for.
pub(crate) trait NicEvents {
    /// A packet's frames, valid during this call only. Returns whether all were taken; after
    /// `false`, no more are wanted.
    fn frames(&mut self, connection: u32, frames: &mut Frames) -> bool;
    /// A packet came that held only the link's credits. It may have taken the peer's last one, and
    /// so stands in for a keepalive.
    fn heard(&mut self, _connection: u32) {}
    /// A read, write or withdrawal that was `Pending` has succeeded.
    fn finished(&mut self, connection: u32, tag: u64);
    /// The link has room again, or has something of its own to send: flush it.
    fn writable(&mut self, connection: u32);
    /// The link is broken, or the peer disconnected. Frames that had arrived came first.
    fn failed(&mut self, connection: u32, error: Error);
    /// After [`Nic::close`]: the NIC touches none of the client's memory for it any more.
    fn closed(&mut self, connection: u32);
}

/// Teardown must go on after a panic elsewhere, so poison is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
