//! What all the sessions of one client share, and the check of each submission.

use super::agenda::Agenda;
use super::buffers::{Buffers, Memories};
use super::frame::Terms;
use super::ops::{Op, OpIndex, Ops, Stage};
use super::regions::Exposures;
use super::room::Room;
use super::session::Inbox;
use crate::config::Config;
use crate::error::ErrorKind;
use crate::layout::report_flags::BODY;
use crate::layout::submit_flags::{BODY_LIST, DESTINATION_LIST, GROUP, RECEIPT, RECONNECT, TIMED};
use crate::layout::{
    Board, Extent, Header, Kind, MAX_ADDRESS, Opcode, Release, ReleaseReader, Report, Segment,
    Submission, rights,
};
use crate::memory::Mapping;
use crate::sys::{Clock, nanos};
use crate::wire::MAX_HEADER;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

pub(crate) struct Ledger {
    pub ops: Ops,
    pub room: Room,
    pub memories: Memories,
    pub board: Board,
    pub(super) inbox: Inbox,
    pub(super) local: Exposures,
    releases: ReleaseReader,
    /// The receive for connections that have none of their own.
    pub receiver: Option<OpIndex>,
    /// A one-way message has left since this was cleared. No reply will bring its credit back.
    pub has_sent_one_way: bool,
    /// Connections that may have something to send or deliver.
    pub due: Agenda,
    /// Connections that wait for a receive, or for room for its events.
    pub waiting_for_application: Agenda,
    pub(super) waiting_to_call: Agenda,
    pub(super) waiting_to_lend: Agenda,
    pub(super) terms: Terms,
    pub(super) max_calls: usize,
    pub(super) handshake_timeout: u64,
    pub grace: u64,
    serial: u64,
}

impl Ledger {
    /// The caller keeps `segment` for as long as the ledger.
    pub(crate) fn new(
        config: &Config,
        segment: &Segment,
        pool: &Arc<Mapping>,
        clock: Clock,
    ) -> Self {
        let (geometry, memories) = (&segment.geometry, Memories::new(pool));
        Self {
            ops: Ops::new(segment, clock),
            room: Room::new(geometry, memories.pool(), config.credits),
            memories,
            board: segment.board(),
            inbox: Inbox::new(geometry.small_buffers()),
            local: Exposures::new(config.max_regions),
            releases: segment.release_reader(),
            receiver: None,
            has_sent_one_way: false,
            due: Agenda::new(geometry.connections),
            waiting_for_application: Agenda::new(geometry.connections),
            waiting_to_call: Agenda::new(geometry.connections),
            waiting_to_lend: Agenda::new(geometry.connections),
            terms: Terms::of(config),
            max_calls: geometry.reply_buffers.div_ceil(2),
            handshake_timeout: nanos(config.handshake_timeout),
            grace: nanos(config.grace),
            // A random start keeps one client's handles from meaning anything to another.
            serial: RandomState::new().hash_one(()) >> 18,
        }
    }

    /// An itemised bound on the heap that a ledger takes.
    pub(crate) fn footprint(geometry: &crate::layout::Geometry) -> usize {
        let (per_op, per_page, per_seat) = (size_of::<Op>() + 32, 16, 64);
        geometry.rings * geometry.slots * per_op
            + geometry.small_buffers() * Inbox::BYTES_EACH
            + geometry.pool_len() / crate::memory::PAGE * per_page
            + geometry.connections * per_seat
    }

    /// A number below 2^48, and never 0, that this client has not had before.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Takes a submission into its slot. `None` is garbage, which costs the client its attachment;
    /// a mistake that the API lets a program make fails only the operation.
    pub(crate) fn admit(
        &mut self,
        ring: usize,
        opcode: Opcode,
        entry: &Submission,
        header: &Header,
    ) -> Option<OpIndex> {
        let index = self.ops.start(ring, entry.slot, entry.flags)?;
        let op = &mut self.ops[index];
        (op.opcode, op.user_data, op.connection) = (opcode, entry.user_data, entry.connection);
        (op.argument, op.operand, op.header, op.body) =
            (entry.argument, entry.operand, *header, Buffers::NONE);
        if let Err(kind) = self.check(index, entry) {
            self.ops.fail(index, kind);
        }
        Some(index)
    }

    fn check(&mut self, index: OpIndex, entry: &Submission) -> Result<(), ErrorKind> {
        const INVALID: ErrorKind = ErrorKind::InvalidInput;
        let op = &mut self.ops[index];
        let (flags, max_header, max_body) = match op.opcode {
            Opcode::Call => (BODY_LIST | DESTINATION_LIST, MAX_HEADER, usize::MAX),
            Opcode::Reply => (BODY_LIST, MAX_HEADER, usize::MAX),
            Opcode::Send => (BODY_LIST | RECEIPT, MAX_HEADER, usize::MAX),
            Opcode::Read | Opcode::Write => (BODY_LIST, 0, usize::MAX),
            Opcode::CompareSwap | Opcode::FetchAdd => (0, 16, 0),
            Opcode::Expose if entry.argument <= rights::ALL.into() => (0, 0, usize::MAX),
            Opcode::Expose => return Err(INVALID),
            Opcode::Listen => (GROUP, 0, MAX_ADDRESS),
            Opcode::Connect => (RECONNECT, MAX_HEADER, MAX_ADDRESS),
            Opcode::Accept | Opcode::Reject => (0, MAX_HEADER, 0),
            _ => (0, 0, 0),
        };
        let is_known = entry.flags & !(flags | TIMED) == 0 && entry.reserved == 0;
        if !is_known || op.header.len > max_header || entry.body.len as usize > max_body {
            return Err(INVALID);
        }
        op.body = self.memories.check(entry.body, entry.flags & BODY_LIST != 0).ok_or(INVALID)?;
        if entry.destination_len != 0 {
            let extent = Extent { place: entry.operand, len: entry.destination_len };
            let destination = self.memories.check(extent, entry.flags & DESTINATION_LIST != 0);
            op.destination = destination.filter(|_| op.opcode == Opcode::Call).ok_or(INVALID)?;
            op.has_destination = true;
        }
        // What the peer needs to know of a one-sided operation travels as its header.
        let [first, second, ..] = op.header.words;
        match op.opcode {
            Opcode::Write => op.header = Header::from_words(&[op.argument, op.operand]),
            Opcode::CompareSwap | Opcode::FetchAdd => {
                op.header = Header::from_words(&[op.argument, op.operand, first, second]);
            }
            _ => {}
        }
        Ok(())
    }

    /// Copies out the address of a listen or connect.
    pub(crate) fn address(&self, index: OpIndex) -> String {
        let mut text = vec![0; self.ops[index].body.len];
        if let Some(span) = self.ops[index].body.contiguous() {
            span.read(0, &mut text);
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    /// From here on the region is held, until it is revoked or its connection is gone.
    pub(super) fn report_exposed(&mut self, index: OpIndex) {
        let session = self.ops.id(index);
        let op = &mut self.ops[index];
        if !std::mem::replace(&mut op.lent, true) {
            op.holds += 1;
        }
        let report = Report { value: op.operand, session, ..Report::of(Kind::Exposed) };
        self.ops.report_now(index, report, &Header::default());
    }

    /// A success, like an error that is not sent, hands the buffers back. So a result that is
    /// still waiting for them at its deadline has to become a timeout.
    pub(crate) fn time_out_settled(&mut self, index: OpIndex) {
        let Report { flags, page, .. } = self.ops[index].settled;
        if flags & BODY != 0 {
            self.release_buffer(page.into());
        }
        (self.ops[index].sent, self.ops[index].header) = (true, Header::default());
        self.ops[index].settled = self.ops.failure(index, ErrorKind::TimedOut);
    }

    /// The exposure with this id, unless it has ended.
    pub(crate) fn exposure(&self, id: u64) -> Option<OpIndex> {
        let is_exposure = |op: &Op| op.opcode == Opcode::Expose && op.stage == Stage::Held;
        self.ops.find(id).filter(|&index| is_exposure(&self.ops[index]))
    }

    /// Makes `revoker` wait for the exposure's end; `false` if another does already.
    pub(crate) fn await_exposure(&mut self, exposure: OpIndex, revoker: OpIndex) -> bool {
        let is_first = self.ops[exposure].revoker.is_none();
        if is_first {
            self.ops[exposure].revoker = Some(revoker);
            (self.ops[revoker].holds, self.ops[revoker].sent) = (1, true);
        }
        is_first
    }

    /// Returns whether the ring had room for events already.
    pub(crate) fn events_reaped(&mut self, ring: usize, count: u64) -> bool {
        self.application_is_ready();
        self.ops.events_reaped(ring, count)
    }

    pub(crate) fn application_is_ready(&mut self) {
        while let Some(seat) = self.waiting_for_application.pop() {
            self.due.push(seat);
        }
    }

    /// Whether nothing is to be done until an entry or a frame comes, nor waits for what one frees.
    #[inline(always)]
    pub(crate) fn is_at_rest(&self) -> bool {
        (self.due.len() | self.waiting_to_call.len() | self.waiting_to_lend.len()) == 0
            && self.ops.posted == 0
            && self.releases.is_empty()
    }

    /// Whether nothing is due, and no ring has to be woken but the one that is `awake`.
    #[inline(always)]
    pub(crate) fn has_only_posted_to(&mut self, awake: Option<usize>) -> bool {
        self.ops.posted = self.ops.take_posted(awake);
        self.ops.posted == 0 && self.due.is_empty()
    }

    #[inline]
    pub(crate) fn pop_release(&mut self) -> Option<Release> {
        self.releases.pop()
    }

    /// `false` if the application had no such buffer.
    pub(crate) fn release_buffer(&mut self, page: u64) -> bool {
        self.room.release(page, &mut self.due)
    }

    /// The next connection that was waiting for small buffers, if there are some now.
    #[inline]
    pub(crate) fn next_with_room(&mut self) -> Option<super::Seat> {
        if !self.waiting_to_call.is_empty() && self.room.reply_promises > 0 {
            return self.waiting_to_call.pop();
        }
        if !self.waiting_to_lend.is_empty() && self.room.lendable() > 0 {
            return self.waiting_to_lend.pop();
        }
        None
    }
}
