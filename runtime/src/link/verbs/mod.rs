//! The verbs link: rdma_cm and reliable-connected queue pairs.
//!
//! ```text
//!  control thread                            reactor
//!  control    handshakes, teardown           nic      polling, life cycle
//!  resources  a client's verbs objects  ◄──► send     frames into packets, READ, WRITE, windows
//!  memory     registration           mailbox receive  packets into frames, refills
//!            └─────────── device: rdma_core, or a simulator ───────────┘
//! ```
//!
//! A *packet* is one SEND: a credit header, then as many frames as were waiting.

mod budget;
mod control;
mod credits;
pub(crate) mod device;
mod fence;
mod gate;
pub(crate) mod greeting;
mod mailbox;
mod memory;
mod nic;
mod queue_pair;
mod rdma_core;
mod receive;
mod resources;
mod send;
#[cfg(feature = "sim")]
pub(crate) mod sim;
#[cfg(test)]
mod tests;
mod windows;
mod wire;

pub(crate) use budget::footprint;
pub(crate) use control::connector::connector;
#[cfg(any(test, feature = "sim"))]
pub(crate) use control::connector::connector_over;
use wire::VerbsWire;

use super::data::DeviceEvents;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A queue pair's place on its [`Nic`], with the buffers and CQ entries that go with it.
type QpIndex = u16;

/// Teardown must go on after a panic elsewhere, so poison is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
