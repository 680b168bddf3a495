//! The verbs link: rdma_cm and reliable-connected queue pairs.

pub(crate) mod device;

use super::setup::Connector;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::wire::Wire;
use std::os::fd::BorrowedFd;

/// Opens rdma-core. The error says what to install or load.
pub(crate) fn connector() -> Result<Box<dyn Connector>> {
    Err(ErrorKind::Unavailable.into())
}

/// The verbs link over any provider.
pub(crate) fn connector_over(_provider: Box<dyn device::Provider>) -> Box<dyn Connector> {
    unimplemented!("the link is not written yet")
}

/// The most memory that the verbs link takes for a client on one device.
pub(crate) fn footprint(_config: &Config) -> usize {
    0
}

/// Names a queue pair among all of one client's NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueuePairId {
    /// Matches [`Nic::index`].
    pub nic: u16,
    index: u16,
}

/// What a [`Nic`] tells the reactor about the connection that it adopted a queue pair for.
pub(crate) trait NicEvents {
    /// One whole frame, valid during this call only. After `false`, no more frames are wanted.
    fn frame(&mut self, connection: u32, frame: Span) -> bool;
    /// A read, write or withdrawal that was `Pending` has succeeded.
    fn finished(&mut self, connection: u32, tag: u64);
    /// The link has room again, or has something of its own to send: flush it.
    fn writable(&mut self, connection: u32);
    /// The link is broken, or the peer disconnected. Frames that had arrived came first.
    fn failed(&mut self, connection: u32, error: Error);
    /// After [`Nic::close`]: the NIC touches none of the client's memory for it any more.
    fn closed(&mut self, connection: u32);
}

/// One client's share of one device. Dropping it stops all DMA before the drop returns.
pub(crate) struct Nic {}

pub(crate) struct VerbsWire<'a>(&'a mut Nic);

impl Wire for VerbsWire<'_> {
    fn reserve(&mut self, _len: usize) -> Option<Span> {
        None
    }
    fn commit(&mut self, _len: usize) {}
}

impl Nic {
    /// 0, 1, 2, … in the order in which a client's NICs are announced; never reused.
    pub(crate) fn index(&self) -> u16 {
        0
    }
    /// Readable after [`Self::arm`] when there is work. A simulated NIC has none.
    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    /// Starts events for a queue pair; frames that came early are delivered by the next poll.
    pub(crate) fn adopt(&mut self, _pair: QueuePairId, _connection: u32) {}
    /// Valid from `adopt` until `close`.
    pub(crate) fn wire(&mut self, _pair: QueuePairId) -> VerbsWire<'_> {
        VerbsWire(self)
    }
    /// Posts what was queued, as one chain. A failure comes as an event.
    pub(crate) fn flush(&mut self, _pair: QueuePairId) {}
    /// Tears an adopted queue pair down; `closed` is its only further event, and always comes.
    pub(crate) fn close(&mut self, _pair: QueuePairId) {}
    /// Handles a bounded batch of completions and notices; returns whether there were any.
    pub(crate) fn poll(&mut self, _events: &mut impl NicEvents) -> bool {
        false
    }
    /// Asks for the fd to become readable on the next completion. The caller polls once more.
    pub(crate) fn arm(&mut self) {}
    /// Takes the events that made the fd readable.
    pub(crate) fn clear_fd(&mut self) {}
    /// Called a few times a second while the client has connections or is closing any.
    pub(crate) fn tick(&mut self, _now: u64) {}
}
