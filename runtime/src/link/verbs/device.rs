//! Everything that the verbs link asks of a NIC. rdma-core is one [`Provider`]; a simulator can
//! be another, with no fds, threads or clock.
//!
//! Slow calls go through the `Provider`, one at a time. The calls of the data path go through a
//! [`DataPath`], on any thread, also during a slow call. Errors are errno values. Queue pairs are
//! reliable-connected, and every request but a gather has one scatter-gather element.

use super::rdma_core::RdmaQueues;
use crate::memory::{Mapping, Placement};
use crate::wire::{Access, Remote};
use std::io::Result;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) struct $name(pub usize);
    )*};
}

// A provider picks the numbers. None is 0, and one may be used again once it is destroyed.
handles! {
    /// An `rdma_cm_id`: a listener, or one end of a connection.
    Endpoint,
    /// An open device. One that is removed and comes back has a new handle.
    Device,
    /// A protection domain.
    Domain,
    /// A memory region.
    Region,
    /// A type 2 memory window.
    Window,
    /// A completion channel.
    Channel,
    /// A completion queue.
    Cq,
    /// A shared receive queue. It hands out its buffers in the order in which they were posted.
    Srq,
    /// A queue pair.
    Qp,
}

/// What a device, and the port that an endpoint uses, can do.
#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    pub name: String,
    /// No RNR, the dialler sends first, and a READ's sink must be remotely writable.
    pub iwarp: bool,
    /// The port's `max_msg_sz`.
    pub max_message: u32,
    /// The deepest send or receive queue of a queue pair.
    pub max_queue: u32,
    pub max_cq_entries: u32,
    /// 0 without shared receive queues.
    pub max_srq_entries: u32,
    /// 0 without type 2 windows.
    pub max_windows: u32,
    /// The scatter-gather elements of one request of a send queue.
    pub max_elements: u32,
    pub reads: ReadDepths,
    pub quirks: Quirks,
}

/// Where a device or its library departs from what the verbs promise.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks {
    /// Binds and READs go wrong behind a packet that is resent; see `fence`.
    pub needs_fence: bool,
    /// A retry count of 7 means for ever.
    pub seven_retries_never_end: bool,
    /// A CQ must not be polled while one of its queue pairs is destroyed; see `gate`.
    pub needs_gate: bool,
    /// Longer inline data may be corrupted, whatever inline size it reports.
    pub sound_inline: Option<u32>,
    /// Binding a window may corrupt the heap, so it counts as having none.
    pub has_broken_binds: bool,
    /// The library was told to take no locks, and aborts the process if two threads meet in it.
    pub is_single_threaded: bool,
}

/// RDMA READs in flight on one queue pair, always as seen from this side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ReadDepths {
    /// That this side starts: `initiator_depth`.
    pub outgoing: u8,
    /// That this side answers: `responder_resources`.
    pub incoming: u8,
}

/// What one end tells the other while connecting.
#[derive(Clone, Debug, Default)]
pub(crate) struct Proposal {
    /// At most 56 bytes. It may arrive padded with zeros.
    pub private_data: Vec<u8>,
    /// In an event, the peer's numbers, already swapped to be this side's upper bounds.
    pub reads: ReadDepths,
    /// How often a packet is sent again. The dialler's number holds for both ends.
    pub retries: u8,
}

/// Where an address of this host is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Location {
    /// The network interfaces that have it; none while it is away.
    pub interfaces: Vec<String>,
    /// The device and port that a new listener on it would be bound to.
    pub port: Option<(String, u8)>,
}

/// The bytes of payload in one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mtus {
    /// What the dialler chose for both directions. On RoCE it looks only at its own interface.
    pub path: u32,
    /// The most that the listener's port carries.
    pub port: u32,
}

/// Why a connection manager rejected a request, in InfiniBand's numbers. iWARP gives no reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RejectReason(pub u32);

impl RejectReason {
    pub(crate) const TIMEOUT: Self = Self(4);
    pub(crate) const NO_LISTENER: Self = Self(8);
    /// The peer still has a connection with this queue pair's number, from before a crash.
    pub(crate) const STALE: Self = Self(10);
    pub(crate) const INVALID_MTU: Self = Self(26);
    pub(crate) const CONSUMER: Self = Self(28);
}

/// News from the connection manager or a device, already acknowledged.
#[derive(Debug)]
pub(crate) enum Event {
    AddressResolved(Endpoint),
    RouteResolved(Endpoint),
    /// A new `endpoint`, bound to a device, which must be destroyed whatever becomes of it.
    Request {
        listener: Endpoint,
        endpoint: Endpoint,
        /// What the peer dialled, which need not be what the listener named.
        local: IpAddr,
        peer: SocketAddr,
        proposal: Proposal,
    },
    /// The queue pair can send. Only the dialler gets the peer's private data here.
    Established {
        endpoint: Endpoint,
        private_data: Vec<u8>,
    },
    /// Without private data, or with zeros, if nobody listens there.
    Rejected {
        endpoint: Endpoint,
        reason: RejectReason,
        private_data: Vec<u8>,
    },
    DeviceRemoved(Endpoint),
    /// Resolving or connecting failed.
    Failed {
        endpoint: Endpoint,
        errno: i32,
    },
    /// It may never come, and does not move the queue pair to the error state.
    Disconnected(Endpoint),
    /// Some address or interface of the host has changed. Its devices catch up a moment later.
    AddressesChanged,
    /// The bond under this endpoint has failed over.
    FailedOver(Endpoint),
    /// Data came before `Established`: answer with [`Provider::notify_established`].
    FirstData(Qp),
    /// A stopped queue pair takes no more buffers from its SRQ, and the completions of those that
    /// it took are in the CQ. It may never come.
    LastReceive(Qp),
    QpFailed(Qp),
    CqFailed(Cq),
    SrqFailed(Srq),
    /// From here on any call may fail, and no completion need come.
    DeviceFailed(Device),
}

/// What a region allows beyond local reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rights {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
    pub bind_windows: bool,
    /// Writes may land in any order until a completion. A device that cannot do this ignores it.
    pub relaxed_ordering: bool,
}

/// A registered mapping. Addresses in it are virtual addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    pub region: Region,
    pub local_key: u32,
    pub remote_key: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QpRequest {
    pub domain: Domain,
    /// For both sends and receives.
    pub cq: Cq,
    pub srq: Option<Srq>,
    pub send_depth: u32,
    /// 0 with an SRQ.
    pub receive_depth: u32,
    /// A packet is sent again after 4.096 µs times 2 to this power, which is not 0.
    pub ack_timeout: u8,
    /// Of a request of the send queue.
    pub elements: u32,
    /// A device refuses more than it can do, and does not say how much that is.
    pub inline: u32,
}

/// A queue pair that can take receives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NewQp {
    pub qp: Qp,
    /// Names it in completions; unique on its device until it is destroyed.
    pub number: u32,
    pub inline: u32,
}

/// The connection manager and the slow verbs of one host.
///
/// Destroying something that is still in use is the caller's bug. Otherwise it cannot fail in a
/// way that the caller could mend, so providers only log.
pub(crate) trait Provider: Send {
    /// Readable when [`Self::next_event`] has something, or the waker was called.
    fn fd(&self) -> Option<Arc<OwnedFd>>;
    /// Makes the fd readable until `next_event` has returned `None`, from any thread.
    fn waker(&self) -> Box<dyn Fn() + Send + Sync>;
    fn data_path(&self) -> DataPath;
    /// Never waits, and never names something that was destroyed.
    fn next_event(&mut self) -> Option<Event>;
    /// The bytes that this process may register, if there is a limit.
    fn memlock_limit(&self) -> Option<u64>;
    /// Memory for the link's own buffers.
    fn allocate(&self, len: usize, place: Placement) -> crate::error::Result<Mapping> {
        Ok(Mapping::create("verbring-link", len, place)?.0)
    }

    /// From the first call on, `AddressesChanged` says when the answer may differ.
    fn locate(&mut self, address: SocketAddr) -> Location;
    /// Returns what was bound. It stays with the device and interface that have the address now.
    /// On iWARP its connections send with `class`, and elsewhere with their diallers'.
    fn listen(&mut self, address: SocketAddr, class: Option<u8>) -> Result<(Endpoint, SocketAddr)>;
    /// `AddressResolved` or `Failed` follows.
    fn resolve_address(&mut self, from: Option<IpAddr>, to: SocketAddr) -> Result<Endpoint>;
    /// `RouteResolved` or `Failed` follows.
    fn resolve_route(&mut self, endpoint: Endpoint, type_of_service: Option<u8>) -> Result<()>;
    /// For an endpoint that is resolved or came with a request.
    fn device(&mut self, endpoint: Endpoint) -> Result<(Device, Capabilities)>;
    /// For an endpoint that came with a request; `None` on iWARP, where TCP finds the MTU.
    fn mtus(&mut self, endpoint: Endpoint) -> Option<Mtus>;
    /// Needs a queue pair. `Established`, `Rejected` or `Failed` follows.
    fn connect(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Result<()>;
    /// Needs a queue pair. `Established`, `Rejected` or `Failed` follows.
    fn accept(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Result<()>;
    fn reject(&mut self, endpoint: Endpoint, private_data: &[u8]);
    fn notify_established(&mut self, endpoint: Endpoint);
    /// Tells the peer, if there is one. Harmless in any state.
    fn disconnect(&mut self, endpoint: Endpoint);
    /// After its queue pair. A peer that is still connecting or connected is told.
    fn destroy_endpoint(&mut self, endpoint: Endpoint);

    fn create_domain(&mut self, device: Device) -> Result<Domain>;
    fn destroy_domain(&mut self, domain: Domain);
    /// Registers all of `memory`, and holds on to it. `ENOMEM` is the memlock limit.
    fn register(
        &mut self,
        domain: Domain,
        memory: &Arc<Mapping>,
        rights: Rights,
    ) -> Result<Registration>;
    /// No window may be bound to it.
    fn deregister(&mut self, region: Region);
    /// Returns the window's key, of which each bind chooses the low 8 bits anew.
    fn create_window(&mut self, domain: Domain) -> Result<(Window, u32)>;
    /// Also unbinds it.
    fn destroy_window(&mut self, window: Window);

    /// The fd, if any, is non-blocking and stays open until the channel is destroyed.
    fn create_channel(&mut self, device: Device) -> Result<(Channel, Option<RawFd>)>;
    fn destroy_channel(&mut self, channel: Channel);
    fn create_cq(&mut self, device: Device, channel: Channel, entries: u32) -> Result<Cq>;
    fn destroy_cq(&mut self, cq: Cq);
    fn create_srq(&mut self, domain: Domain, entries: u32) -> Result<Srq>;
    fn destroy_srq(&mut self, srq: Srq);

    fn create_qp(&mut self, endpoint: Endpoint, request: &QpRequest) -> Result<NewQp>;
    /// The enhanced connection establishment options of an established queue pair.
    fn ece(&mut self, qp: Qp) -> Option<u32>;
    /// Moves it to the error state. Flush completions may or may not follow.
    fn stop_qp(&mut self, qp: Qp);
    /// Ends the DMA of the endpoint's queue pair, to which no window may be bound. Completions
    /// that were not polled may be purged or kept. See [`Quirks::needs_gate`].
    fn destroy_qp(&mut self, endpoint: Endpoint);
}

/// Registered memory of this side, laid out as an `ibv_sge`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Local {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verb {
    /// Inline bytes are copied during the post.
    Send {
        from: Local,
        inline: bool,
    },
    /// A SEND of two elements, one after the other.
    Gather {
        from: [Local; 2],
    },
    Read {
        from: Remote,
        into: Local,
    },
    Write {
        from: Local,
        into: Remote,
    },
    /// A WRITE of no bytes, which needs no key and no receive: it is posted for its completion.
    Marker,
    /// Opens `range` of `region` to this queue pair's peer, under `range.key`, before any later
    /// request starts.
    Bind {
        window: Window,
        region: Region,
        range: Remote,
        access: Access,
    },
    /// Closes the window that is bound under `key`.
    Invalidate {
        key: u32,
    },
}

/// One request of a send queue. Its slot is free once its own completion, or a later one of that
/// queue, has been polled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub id: u64,
    /// Without this it completes only if it fails.
    pub signalled: bool,
    pub verb: Verb,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    pub id: u64,
    pub into: Local,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ReceiveQueue {
    Shared(Srq),
    Own(Qp),
}

/// An `ibv_wc_status`. Providers may use numbers that have no name here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Status(pub u32);

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
    pub(crate) const LOCAL_LENGTH: Self = Self(1);
    pub(crate) const LOCAL_OPERATION: Self = Self(2);
    pub(crate) const LOCAL_PROTECTION: Self = Self(4);
    pub(crate) const FLUSHED: Self = Self(5);
    pub(crate) const BIND: Self = Self(6);
    pub(crate) const RETRIES_EXCEEDED: Self = Self(12);
    pub(crate) const RNR_RETRIES_EXCEEDED: Self = Self(13);
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Completion {
    pub id: u64,
    pub status: Status,
    pub qp_number: u32,
    /// Valid only for a successful receive.
    pub len: u32,
    pub vendor_error: u32,
}

/// The most that one call posts or polls.
pub(crate) const MAX_BATCH: usize = 32;

/// The verbs of the data path. None of them waits.
///
/// Each is unsafe because its handles must be alive. Memory that is posted must also be the
/// NIC's to use until the request is known to be over, or its queue is destroyed.
pub(crate) trait Queues: Send + Sync {
    /// Posts a chain that is not empty. After an error, any part of it may have been posted.
    unsafe fn post_send(&self, qp: Qp, chain: &[Work]) -> Result<()>;
    /// As `post_send`.
    unsafe fn post_receive(&self, queue: ReceiveQueue, chain: &[Receive]) -> Result<()>;
    /// Returns how many it filled in; fewer than fit only if that emptied the queue.
    unsafe fn poll(&self, cq: Cq, into: &mut [Completion; MAX_BATCH]) -> Result<usize>;
    /// Asks for one event on the queue's channel, for the next completion that is added.
    unsafe fn arm(&self, cq: Cq) -> Result<()>;
    /// Takes and acknowledges the channel's events. After an error its fd stays quiet for ever.
    unsafe fn clear(&self, channel: Channel) -> Result<()>;
}

/// A provider's [`Queues`]. rdma-core's are called directly.
#[derive(Clone)]
pub(crate) enum DataPath {
    RdmaCore(RdmaQueues),
    #[cfg(feature = "sim")]
    Simulated(Arc<dyn Queues>),
}

macro_rules! dispatch {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        impl Queues for DataPath {$(
            #[inline]
            unsafe fn $name(&self, $($argument: $kind),*) -> Result<$result> {
                // SAFETY: the caller's promises are passed on.
                unsafe {
                    match self {
                        Self::RdmaCore(queues) => queues.$name($($argument),*),
                        #[cfg(feature = "sim")]
                        Self::Simulated(queues) => queues.$name($($argument),*),
                    }
                }
            }
        )*}
    };
}

dispatch! {
    post_send(qp: Qp, chain: &[Work]) -> ();
    post_receive(queue: ReceiveQueue, chain: &[Receive]) -> ();
    poll(cq: Cq, into: &mut [Completion; MAX_BATCH]) -> usize;
    arm(cq: Cq) -> ();
    clear(channel: Channel) -> ();
}
