//! The entries of the submission and completion queues: eight words, then a header.

use crate::memory::MemoryId;

/// The fixed part of an entry. The low byte of the first word is the queue's stamp.
pub(crate) type Fields = [u64; 8];

numbered! {
    /// What a submission asks for.
    #[derive(Default)]
    enum Opcode {
        #[default]
        Nop = 1,
        Call = 2,
        Reply = 3,
        Send = 4,
        Read = 5,
        Write = 6,
        CompareSwap = 7,
        FetchAdd = 8,
        Expose = 9,
        Revoke = 10,
        Receive = 11,
        Listen = 12,
        Accept = 13,
        Reject = 14,
        Connect = 15,
        Close = 16,
        Cancel = 17,
        CancelAllOn = 18,
        /// Cancels everything on the ring: its `Ring` was dropped, and saw no completion from the
        /// place `argument` on.
        Abandon = 19,
        AddMemory = 20,
        RemoveMemory = 21,
        Shutdown = 22,
        /// Takes no slot and has no completion: `argument` events have been reaped.
        Reaped = 23,
        Fail = 24,
        /// Tells a caller that it gets no reply. The header is the error's kind and reason.
        Refuse = 25,
        /// Waits until the ticket in `argument` is granted.
        Alloc = 26,
        /// Completes at its deadline, for a ring with `argument` operations that wait for a slot.
        /// `operand` have had their turn.
        Timer = 27,
        /// These three answer the offer in `argument`. A place's destination stands as its body.
        Place = 28,
        Decline = 29,
        /// For an answer that ended before it had a slot.
        DropOffer = 30,
        /// The header is the length, and whether to persist it.
        Flush = 31,
        /// Succeeds at its deadline.
        Sleep = 36,
        /// Reports each request that its caller gives up.
        Cancels = 37,
        /// Reports each time that its ring is woken.
        Wakeups = 38,
    }
}

impl Opcode {
    /// Whether it goes to a connection's peer.
    #[inline]
    pub(crate) fn is_transfer(self) -> bool {
        (Self::Call as u8..=Self::Expose as u8).contains(&(self as u8))
            || matches!(self, Self::Fail | Self::Place | Self::Decline | Self::Flush)
    }

    #[inline]
    pub(crate) fn answers_offer(self) -> bool {
        matches!(self, Self::Place | Self::Decline)
    }

    #[inline]
    pub(crate) fn ends_call(self) -> bool {
        matches!(self, Self::Reply | Self::Fail)
    }
}

/// Set in a submission's opcode if its header is long. The code for the usual entries then never sees it.
pub(crate) const LONG_HEADER: u8 = 0x80;

/// The arguments of a close that is no ordinary one. The first two complete at once.
pub(crate) mod close_modes {
    pub(crate) const BEGIN_CLOSE: u64 = 1;
    pub(crate) const CUT: u64 = 2;
    pub(crate) const END_CLOSE: u64 = 3;
}

pub(crate) mod sqe_flags {
    /// `body` is a table of extents.
    pub(crate) const BODY_LIST: u8 = 1;
    /// The destination is a table of extents.
    pub(crate) const DESTINATION_LIST: u8 = 2;
    pub(crate) const RECEIPT: u8 = 4;
    /// The same bit, for a connect.
    pub(crate) const ALL_PATHS: u8 = 4;
    pub(crate) const RECONNECT: u8 = 8;
    pub(crate) const GROUP: u8 = 16;
    pub(crate) const TIMED: u8 = 32;
    /// For a connect that reconnects: each dial that fails is reported too.
    pub(crate) const EVERY_FAILURE: u8 = 64;
    /// For a send: it fails as not sent unless the session that its argument names is open.
    pub(crate) const IN_SESSION: u8 = 64;
    pub(crate) const PLACING: u8 = 128;
}

/// Bytes of one of the client's mappings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    /// The mapping in the top byte, and the offset below it.
    pub place: u64,
    pub len: u32,
}

impl Extent {
    /// In a table: the place, then the length, a word each.
    pub(crate) const SIZE: usize = 16;
    pub(crate) const MAX_OFFSET: usize = 1 << 56;

    #[inline]
    pub(crate) fn new(memory: MemoryId, offset: usize, len: usize) -> Self {
        Self { place: u64::from(memory) << 56 | offset as u64, len: len as u32 }
    }

    #[inline]
    pub(crate) fn memory(self) -> MemoryId {
        (self.place >> 56) as MemoryId
    }

    #[inline]
    pub(crate) fn offset(self) -> usize {
        (self.place << 8 >> 8) as usize
    }
}

/// One operation. docs/formats.md says what each opcode keeps in `argument` and `operand`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sqe {
    pub opcode: Opcode,
    pub flags: u8,
    pub slot: u16,
    /// In the low three bits. The rest must be zero: room for more flags.
    pub level: u16,
    pub user_data: u64,
    pub connection: u64,
    /// In nanoseconds; 0 for none.
    pub timeout: u64,
    pub body: Extent,
    /// The length of a call's destination, whose place is in `operand`.
    pub destination_len: u32,
    pub operand: u64,
    pub argument: u64,
}

/// Where an [`Sqe`]'s fields lie, for a reactor that reads only those that it needs.
pub(crate) mod sqe_word {
    pub(crate) const USER_DATA: usize = 1;
    pub(crate) const CONNECTION: usize = 2;
    pub(crate) const TIMEOUT: usize = 3;
    pub(crate) const BODY: usize = 4;
    /// Of the body, and above it of the destination.
    pub(crate) const LENGTHS: usize = 5;
    pub(crate) const OPERAND: usize = 6;
    pub(crate) const ARGUMENT: usize = 7;
}

impl Sqe {
    #[inline(always)]
    pub(crate) fn encode(&self) -> Fields {
        [
            first_word(self.opcode as u8, self.flags, self.slot) | u64::from(self.level) << 48,
            self.user_data,
            self.connection,
            self.timeout,
            self.body.place,
            u64::from(self.body.len) | u64::from(self.destination_len) << 32,
            self.operand,
            self.argument,
        ]
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn decode(fields: &Fields) -> Self {
        Self {
            opcode: SqeHead(fields[0]).opcode().unwrap_or_default(),
            flags: SqeHead(fields[0]).flags(),
            slot: SqeHead(fields[0]).slot(),
            level: (fields[0] >> 48) as u16,
            user_data: fields[1],
            connection: fields[2],
            timeout: fields[3],
            body: Extent { place: fields[4], len: fields[5] as u32 },
            destination_len: (fields[5] >> 32) as u32,
            operand: fields[6],
            argument: fields[7],
        }
    }
}

/// A submission's first word, which says which of the others the reactor has to read.
#[derive(Clone, Copy)]
pub(crate) struct SqeHead(pub u64);

impl SqeHead {
    #[inline]
    pub(crate) fn header_len(self) -> usize {
        usize::from((self.0 >> 8) as u8)
    }

    pub(crate) fn code(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline]
    pub(crate) fn opcode(self) -> Option<Opcode> {
        Opcode::from_number(self.code() & !LONG_HEADER)
    }

    #[inline]
    pub(crate) fn has_long_header(self) -> bool {
        self.code() & LONG_HEADER != 0
    }

    pub(crate) fn flags(self) -> u8 {
        (self.0 >> 24) as u8
    }

    pub(crate) fn slot(self) -> u16 {
        (self.0 >> 32) as u16
    }

    #[inline]
    pub(crate) fn level(self) -> u8 {
        (self.0 >> 48) as u8 & 7
    }

    /// The reserved bits count as flags.
    #[inline]
    pub(crate) fn has_flags_beyond(self, allowed: u8) -> bool {
        self.0 & (0xfff8 << 48 | u64::from(!allowed) << 24) != 0
    }
}

numbered! {
    /// What a completion reports.
    #[derive(Default)]
    enum Kind {
        #[default]
        Done = 1,
        Reply = 2,
        Request = 3,
        Message = 4,
        Value = 5,
        Listening = 6,
        Incoming = 7,
        Connected = 8,
        Disconnected = 9,
        Exposed = 10,
        Failed = 11,
        /// Follows a completion that was `HELD`: the slot's buffers are free now. As an event, it
        /// frees a connect's address.
        Released = 12,
        /// `session` names it.
        Offer = 16,
    }
}

pub(crate) mod cqe_flags {
    /// An event of a multishot operation, not its final completion.
    pub(crate) const MORE: u8 = 1;
    /// A NIC or peer may still touch the buffers; `Released` follows.
    pub(crate) const HELD: u8 = 2;
    /// The operation failed after it may have reached the peer.
    pub(crate) const OUTCOME_UNKNOWN: u8 = 4;
    /// A received buffer at `page` now belongs to the application.
    pub(crate) const BODY: u8 = 8;
    /// The info table's record for the handle in `value` has the error's text.
    pub(crate) const EXPLAINED: u8 = 16;
    pub(crate) const LONG_HEADER: u8 = 32;
}

/// One completion, as it lies in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cqe {
    pub kind: Kind,
    pub flags: u8,
    pub slot: u16,
    /// An `ErrorKind`, or 0.
    pub error: u8,
    /// An error's `Reason`, or the level of a reply that came by rendezvous.
    pub detail: u8,
    pub user_data: u64,
    pub connection: u64,
    pub value: u64,
    pub page: u32,
    pub len: u32,
    pub session: u64,
    /// When the reactor took a `TIMED` operation, and when it finished it. For a request, the
    /// first is its deadline, or 0.
    pub times: [u64; 2],
}

/// Where a [`Cqe`]'s fields lie, for a ring that reads only those that it needs.
pub(crate) mod cqe_word {
    pub(crate) const USER_DATA: usize = 1;
    pub(crate) const CONNECTION: usize = 2;
    pub(crate) const VALUE: usize = 3;
    /// Its page, and above it its length.
    pub(crate) const BUFFER: usize = 4;
    pub(crate) const SESSION: usize = 5;
    pub(crate) const DEADLINE: usize = 6;
}

impl Cqe {
    /// How many of its words mean something, the times of a `TIMED` operation aside.
    #[inline]
    pub(crate) fn words_used(&self) -> usize {
        if self.kind == Kind::Done { 3 } else { 6 + usize::from(self.kind == Kind::Request) }
    }

    #[inline]
    pub(crate) fn of(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// For a message of `len` bytes, which lie at `page` unless they went to a destination.
    #[inline]
    pub(crate) fn with_body(kind: Kind, page: Option<u32>, len: usize) -> Self {
        let flags = if page.is_some() { cqe_flags::BODY } else { 0 };
        Self { kind, flags, page: page.unwrap_or(0), len: len as u32, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn encode(&self) -> Fields {
        [
            first_word(self.kind as u8, self.flags, self.slot)
                | u64::from(self.error) << 48
                | u64::from(self.detail) << 56,
            self.user_data,
            self.connection,
            self.value,
            u64::from(self.page) | u64::from(self.len) << 32,
            self.session,
            self.times[0],
            self.times[1],
        ]
    }

    #[inline]
    pub(crate) fn decode(fields: &Fields) -> Self {
        Self {
            kind: Kind::from_number((fields[0] >> 16) as u8).unwrap_or(Kind::Failed),
            flags: (fields[0] >> 24) as u8,
            slot: (fields[0] >> 32) as u16,
            error: (fields[0] >> 48) as u8,
            detail: (fields[0] >> 56) as u8,
            user_data: fields[1],
            connection: fields[2],
            value: fields[3],
            page: fields[4] as u32,
            len: (fields[4] >> 32) as u32,
            session: fields[5],
            times: [fields[6], fields[7]],
        }
    }
}

/// The two low bytes are the queue's: the stamp, and the header's length.
#[inline]
fn first_word(what: u8, flags: u8, slot: u16) -> u64 {
    u64::from(what) << 16 | u64::from(flags) << 24 | u64::from(slot) << 32
}

/// The connection handle that means the client itself.
pub(crate) const LOCAL_CONNECTION: u64 = u64::MAX;

/// What a peer may do to a region.
pub(crate) mod rights {
    pub(crate) const READ: u8 = 1;
    pub(crate) const WRITE: u8 = 2;
    pub(crate) const ATOMIC: u8 = 4;
    pub(crate) const ALL: u8 = 7;
    /// Not the application's to give: a grant has it if the region lies on a disk.
    pub(crate) const PERSIST: u8 = 8;
}
