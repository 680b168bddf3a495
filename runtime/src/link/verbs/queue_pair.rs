//! One queue pair, as its reactor knows it.

use super::QpIndex;
use super::budget::SEND_DEPTH;
use super::credits::Credits;
use super::device::{Local, NewQp, Qp, Status};
use super::fence::Fence;
use crate::error::{Error, ErrorKind};
use crate::memory::Span;
use std::io;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

/// A registered link buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    pub span: Span,
    pub key: u32,
}

impl Buffer {
    #[inline]
    pub(super) fn local(self) -> Local {
        Local { address: self.span.as_ptr() as u64, len: self.span.len() as u32, key: self.key }
    }
}

/// A work request's id. It says all that is needed, since a failed completion says little else.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct WorkId {
    /// A place in the send queue, or a receive buffer.
    pub slot: u32,
    pub qp_index: QpIndex,
    /// Tells a QP index's pair from the ones before it, whose completions may outlive them.
    pub generation: u8,
    pub kind: u8,
}

impl WorkId {
    pub(super) const SEND: u8 = 1;
    pub(super) const OWN_RECEIVE: u8 = 2;
    pub(super) const SHARED_RECEIVE: u8 = 3;
    /// A buffer's first time in the SRQ, where the control thread put it.
    pub(super) const FIRST_SHARED_RECEIVE: u8 = 4;

    #[inline]
    pub(super) fn shared(kind: u8, slot: u32) -> u64 {
        transmute!(Self { slot, qp_index: 0, generation: 0, kind })
    }
}

/// The protocol's name for some work; packed, since every pair has room for many.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(2))]
pub(super) struct Tag(pub u64);

/// What a send queue's slot holds until its request is known to be over.
#[derive(Clone, Copy, Debug)]
pub(super) enum Entry {
    Nothing,
    Bind,
    Buffer(u16),
    Gather { buffer: u16, tag: Tag },
    Read { tag: Tag },
    Write { tag: Tag },
    Invalidate { window: u16, tag: Tag },
}

/// The requests that hold slots of a send queue. Only a polled completion frees one.
pub(super) struct SendQueue {
    entries: [Entry; SEND_DEPTH],
    head: u32,
    tail: u32,
    depth: u32,
    /// Requests since the last that was sure to be signalled.
    pub unsignalled: u32,
}

impl SendQueue {
    #[inline]
    pub(super) fn room(&self) -> u32 {
        self.depth - self.head.wrapping_sub(self.tail)
    }

    /// The slots that READs, WRITEs and binds leave to packets. It is also the longest run
    /// without a signal, so whoever finds no room can count on a completion.
    #[inline]
    pub(super) fn quarter(&self) -> u32 {
        self.depth / 4
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Entry> {
        let entry = |nth: u32| self.entries[self.tail.wrapping_add(nth) as usize % SEND_DEPTH];
        (0..self.head.wrapping_sub(self.tail)).map(entry)
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry) -> u32 {
        let slot = self.head;
        self.entries[slot as usize % SEND_DEPTH] = entry;
        self.head = slot.wrapping_add(1);
        slot
    }

    /// The oldest entry, unless it is later than `slot`.
    #[inline]
    pub(super) fn pop_through(&mut self, slot: u32) -> Option<Entry> {
        (slot.wrapping_sub(self.tail) < self.head.wrapping_sub(self.tail)).then(|| {
            let entry = self.entries[self.tail as usize % SEND_DEPTH];
            self.tail = self.tail.wrapping_add(1);
            entry
        })
    }

    pub(super) fn pop(&mut self) -> Option<Entry> {
        self.pop_through(self.tail)
    }
}

/// What the handshake settled.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Terms {
    pub credits: u16,
    pub peer_lends: bool,
    /// Whether memory is offered to the peer at all.
    pub offers: bool,
    pub needs_fence: bool,
    /// Whether a packet can end in a body that is sent from where it lies.
    pub gathers: bool,
    pub read_depth: u8,
    pub max_piece: u32,
}

/// Why a link broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Disconnected,
    Overspent,
    Malformed,
    Completion { status: Status, vendor_error: u32 },
    Post { errno: i32 },
    QueuePair,
    Device,
}

impl Fault {
    pub(super) fn post(cause: &io::Error) -> Self {
        Self::Post { errno: cause.raw_os_error().unwrap_or(libc::EIO) }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        use ErrorKind::{PeerLost, Protocol, System, Unavailable};
        match fault {
            Fault::Disconnected => Error::new(PeerLost, "the peer disconnected; connect again"),
            Fault::Overspent | Fault::Malformed => Protocol.into(),
            Fault::Completion { status, vendor_error } => match status {
                Status::FLUSHED | Status::RNR_RETRIES_EXCEEDED => PeerLost.into(),
                Status::RETRIES_EXCEEDED => Error::new(
                    PeerLost,
                    "the peer died or stopped answering; connect again, and if only large \
                     messages fail, check the MTU of every hop",
                ),
                Status::LOCAL_LENGTH => Protocol.into(),
                Status::LOCAL_OPERATION | Status::LOCAL_PROTECTION | Status::BIND => Error::new(
                    System,
                    format_args!(
                        "the NIC refused a request with ibv_wc_status {} (vendor error \
                         {vendor_error:#x}); see `dmesg`, then connect again",
                        status.0
                    ),
                ),
                // A dying process loses its regions and windows before its queue pairs, so even
                // a refused key does not show that the peer broke the protocol.
                Status(status) => Error::new(
                    PeerLost,
                    format_args!(
                        "the peer is going away, or its NIC failed: ibv_wc_status {status} (vendor \
                         error {vendor_error:#x}); connect again"
                    ),
                ),
            },
            Fault::Post { errno } => {
                let cause = io::Error::from_raw_os_error(errno);
                Error::new(
                    PeerLost,
                    format_args!("the queue pair takes no more work: {cause}; connect again"),
                )
            }
            Fault::QueuePair => {
                Error::new(PeerLost, "the NIC stopped the queue pair; connect again")
            }
            Fault::Device => Error::new(
                Unavailable,
                "the RDMA device failed or was removed; see `dmesg`, then connect again",
            ),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Not adopted yet.
    Joining,
    Open,
    /// Closed by the reactor, while its last packets get a moment to arrive.
    Lingering {
        until: Option<u64>,
    },
    /// In the control thread's hands.
    Stopping,
}

/// What becomes of the packets that arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Intake {
    Hold,
    Deliver,
    Drop,
}

pub(super) struct QueuePair {
    pub qp: Qp,
    pub number: u32,
    pub qp_index: QpIndex,
    generation: u8,
    pub uses_srq: bool,
    pub inline: u32,
    pub terms: Terms,
    /// The reactor's name for it, once adopted.
    pub connection: Option<u32>,
    pub stage: Stage,
    pub intake: Intake,
    /// Once set, nothing more is posted.
    pub fault: Option<Fault>,
    pub fault_reported: bool,
    pub credits: Credits,

    /// The buffer of the packet being filled, and the room left in it.
    pub packet: Option<u16>,
    pub room: Span,
    pub send_queue: SendQueue,
    pub fence: Fence,
    /// A READ whose success is not to be believed yet; see `fence`.
    pub unproven_read: Option<Tag>,
    pub buffers_held: u16,
    /// For bodies.
    pub windows_held: u16,
    /// For a region.
    pub awaits_windows: bool,
    pub reads: u8,
    /// The first window that waits for a slot to be invalidated in.
    pub withdrawals: Option<u16>,
    /// Was refused something, and is owed a `writable`.
    pub blocked: bool,
    pub queued_for_buffer: bool,
    /// Its turn for a send buffer has come.
    pub invited: bool,

    /// The poll at which it began to wait for an answer to carry the peer's credit.
    pub waiting_since: Option<u32>,
    /// The SRQ position of the last buffer that it filled.
    pub srq_position: u64,
}

impl QueuePair {
    pub(super) fn new(
        qp: NewQp,
        qp_index: QpIndex,
        generation: u8,
        send_depth: usize,
        uses_srq: bool,
        credits: Credits,
    ) -> Self {
        let entries = [Entry::Nothing; SEND_DEPTH];
        Self {
            qp: qp.qp,
            number: qp.number,
            qp_index,
            generation,
            uses_srq,
            inline: qp.inline,
            terms: Terms::default(),
            connection: None,
            stage: Stage::Joining,
            intake: Intake::Hold,
            fault: None,
            fault_reported: false,
            credits,
            packet: None,
            room: Span::EMPTY,
            send_queue: SendQueue {
                entries,
                head: 0,
                tail: 0,
                depth: send_depth as u32,
                unsignalled: 0,
            },
            fence: Fence::Down,
            unproven_read: None,
            buffers_held: 0,
            windows_held: 0,
            awaits_windows: false,
            reads: 0,
            withdrawals: None,
            blocked: false,
            queued_for_buffer: false,
            invited: false,
            waiting_since: None,
            srq_position: 0,
        }
    }

    #[inline]
    pub(super) fn work_id(&self, kind: u8, slot: u32) -> u64 {
        transmute!(WorkId { slot, qp_index: self.qp_index, generation: self.generation, kind })
    }

    #[inline]
    pub(super) fn posted(&self, id: WorkId) -> bool {
        id.generation == self.generation
    }

    /// Its connection, while that wants events.
    #[inline]
    pub(super) fn open_connection(&self) -> Option<u32> {
        self.connection.filter(|_| self.stage == Stage::Open && !self.fault_reported)
    }

    /// Free slots of the send queue; the packet being filled has one already.
    #[inline]
    pub(super) fn slots(&self) -> u32 {
        if self.fence == Fence::Closed {
            0
        } else {
            self.send_queue.room() - u32::from(self.packet.is_some())
        }
    }
}
