//! A client's operations, and the one place that ends them.
//!
//! Every operation passes `Active → (Settled) → (Held) → Free`, and posts its final completion on
//! the way into `Held` or, failing that, `Free`. That is why each gets exactly one.

use super::ConnIndex;
use super::completions::Completions;
use super::deadlines::Deadlines;
use super::frame::{MAX_OFFERS, UNPROMISED};
use super::headers::Headers;
use super::list::{Links, Lists, NOWHERE};
use super::lookup::Lookup;
use super::memories::Buffers;
use super::outbox::Queue;
use crate::error::{ErrorKind, Reason};
use crate::excess::{Excess, Measure};
use crate::layout::cqe_flags::{HELD, MORE, OUTCOME_UNKNOWN};
use crate::layout::sqe_flags::{GROUP, TIMED};
use crate::layout::{Cqe, HeaderView, Kind, Opcode, Segment};
use crate::level::{self, INDEX_BITS};
use crate::wire::Remote;
use std::ops::{Index, IndexMut, Range};

/// Its ring's number times the slots of a ring, plus its slot.
pub(crate) type OpIndex = u32;

#[inline(always)]
pub(super) fn index_of(id: u64) -> OpIndex {
    id as OpIndex % (1 << INDEX_BITS)
}

/// What an id says of its operation. The generation lies above.
const ID_TRAITS: u64 = level::ID_MASK | UNPROMISED;

/// Set among the flags of an operation that joins the `write_order`, so that one test covers all that a
/// completion may have to see to.
const IN_WRITE_ORDER: u8 = GROUP;

/// The operations that start between two readings of the clock. It is also the entries taken from
/// one ring in one poll, so that rings are served in turn.
pub(crate) const BATCH: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Free,
    Active,
    /// The result is known, and waits a moment for the NIC so that the buffers can go with it.
    Settled,
    /// The final completion is posted, but the buffers may still be touched.
    Held,
}

/// An operation that has just started, with what its record lacks. That is kept only if it has to wait.
#[derive(Clone, Copy)]
pub(crate) struct NewOp<'a> {
    pub index: OpIndex,
    pub opcode: Opcode,
    pub flags: u8,
    pub header: HeaderView<'a>,
    /// Of the body that was attached.
    pub body_len: usize,
    pub argument: u64,
    pub operand: u64,
    /// In nanoseconds; 0 for none.
    pub timeout: u64,
}

/// All that a message without a body touches: one cache line.
#[derive(Clone, Default)]
#[repr(C, align(64))]
pub(crate) struct Op {
    /// Its index, a bit that keeps it from being 0, its level, `UNPROMISED` and a generation.
    pub id: u64,
    pub user_data: u64,
    pub connection: u64,
    /// A bit for each memory that it uses.
    pub memories: u64,
    // These start afresh with each operation.
    /// Whether any of it may have reached the peer.
    pub sent: bool,
    pub(super) has_body: bool,
    pub(super) has_destination: bool,
    /// The peer reads its body from the pool, on the spot, when the frame arrives.
    pub(super) by_reference: bool,
    has_deadline: bool,
    pub stage: Stage,
    pub opcode: Opcode,
    pub flags: u8,
    // These, up to `lent`, are back at their first values whenever the stage is `Free`.
    /// How many things may still touch the buffers.
    pub holds: u32,
    pub(super) queue: Option<Queue>,
    pub(super) awaits_reply: bool,
    /// It awaits its reply with no receive buffer set aside.
    pub(super) is_unpromised: bool,
    /// For the error that it is about to fail with.
    pub reason: Reason,
    /// The peer may fetch the body or use the region. This is one of the holds.
    pub(super) lent: bool,
    pub ring: u8,
    /// Whether the `Lookup` has yet to file it.
    pub(super) has_changed: bool,
    slot: u16,
    /// When it joined its queue.
    pub(super) turn: u32,
}

const _: () = assert!(size_of::<Op>() == 64);

impl Op {
    /// Whether an endpoint, rather than the reactor, carries it out.
    pub(crate) fn is_transfer(&self) -> bool {
        self.opcode.is_transfer()
    }

    /// Whether all or part of it still waits in a queue to be sent.
    pub(super) fn waits_to_leave(&self) -> bool {
        self.queue.is_some_and(Queue::is_for_unsent)
    }

    /// Leaves it to something that cannot be called back, and that has its one hold.
    pub(crate) fn hand_off(&mut self) {
        (self.holds, self.sent) = (1, true);
    }

    /// From here on the buffers cannot simply be handed back, so the operation counts as sent.
    pub(super) fn lend(&mut self) {
        self.holds += u32::from(!self.lent);
        (self.lent, self.sent) = (true, true);
    }
}

/// The rest of an operation, which is written only if it has buffers, waits, or is no message.
#[derive(Clone, Default)]
#[repr(C)]
pub(crate) struct Detail {
    pub(super) body: Buffers,
    pub(super) destination: Buffers,
    pub argument: u64,
    pub operand: u64,
    // These four are back at their first values whenever the stage is `Free`.
    pub(super) offer_count: usize,
    /// The transfer that is bringing its reply or its read.
    pub(super) inbound: Option<u32>,
    /// For an exposure.
    pub(super) revoking: bool,
    revoker: Option<OpIndex>,
    pub(super) offers: [Remote; MAX_OFFERS],
    pub(super) written: usize,
    /// Why a message is being cancelled.
    pub(super) cause: u8,
    /// For the error that it is about to fail with.
    excess: Excess,
    started_at: u64,
    pub(super) settled: Cqe,
}

pub(crate) struct OpTable {
    ops: Box<[Op]>,
    details: Box<[Detail]>,
    /// Written along with the details.
    pub headers: Headers,
    slots: usize,
    /// For each ring, one past the last operation that was ever used.
    used: Box<[OpIndex]>,
    lookup: Lookup,
    pub completions: Completions,
    pub(super) links: Links,
    deadlines: Deadlines,
    /// Each connection's writes that have not ended, and the flushes that wait behind those, in order.
    write_order: Lists,
    /// The ids of the present batch's operations that have a timeout, and how long that is.
    deferred: Vec<[u64; 2]>,
    /// Timed operations that have yet to complete. While there are any, `now` has to be fresh.
    pub timed: usize,
    pub now: u64,
    pub failed: u64,
}

impl OpTable {
    pub(super) const BYTES_EACH: usize =
        size_of::<Op>() + size_of::<Detail>() + Lookup::BYTES_EACH + 36;

    pub(super) fn new(segment: &Segment) -> Self {
        let (slots, len) =
            (segment.geometry.slots, segment.geometry.rings * segment.geometry.slots);
        let blank = |index: usize| {
            let (ring, slot) = ((index / slots) as u8, (index % slots) as u16);
            Op { id: 1 << INDEX_BITS | index as u64, ring, slot, ..Op::default() }
        };
        Self {
            ops: (0..len).map(blank).collect(),
            details: vec![Detail::default(); len].into(),
            headers: Headers::new(len, segment.geometry.max_header),
            slots,
            used: vec![0; segment.geometry.rings].into(),
            lookup: Lookup::new(len, segment.geometry.connections),
            completions: Completions::new(segment),
            links: Links::new(len),
            deadlines: Deadlines::new(len),
            write_order: Lists::new(segment.geometry.connections, len),
            deferred: Vec::with_capacity(BATCH),
            timed: 0,
            now: 0,
            failed: 0,
        }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.ops.len()
    }

    pub(crate) fn of_ring(&self, ring: u8) -> Range<OpIndex> {
        let start = usize::from(ring) * self.slots;
        start as OpIndex..(start + self.slots) as OpIndex
    }

    /// All that may be under way on a ring.
    pub(crate) fn used_of(&self, ring: u8) -> Range<OpIndex> {
        self.of_ring(ring).start..self.used[usize::from(ring)]
    }

    /// All that are not `Free`.
    pub(crate) fn live(&self) -> impl Iterator<Item = OpIndex> {
        let used = (0..self.used.len()).flat_map(|ring| self.used_of(ring as u8));
        used.filter(|&index| self[index].stage != Stage::Free)
    }

    /// Adds a ring's active operations with this `user_data` to `found`.
    pub(crate) fn find_by_user_data(&mut self, key: (u8, u64), found: &mut Vec<OpIndex>) {
        self.lookup.with_user_data(&mut self.ops, key, found);
    }

    /// For a ring that is dropped: its next owner's cancels are not to find what it left running.
    pub(crate) fn disown(&mut self, ring: u8) {
        let used = self.used_of(ring);
        self.lookup.forget_user_data(&mut self.ops, used);
    }

    /// Adds a connection's transfers to `found`.
    pub(crate) fn find_transfers(&mut self, handle: u64, found: &mut Vec<OpIndex>) {
        self.lookup.transfers_on(&mut self.ops, handle, found);
    }

    #[inline]
    pub(crate) fn detail(&self, index: OpIndex) -> &Detail {
        &self.details[index as usize]
    }

    #[inline]
    pub(super) fn detail_mut(&mut self, index: OpIndex) -> &mut Detail {
        &mut self.details[index as usize]
    }

    #[inline]
    pub(super) fn both(&mut self, index: OpIndex) -> (&mut Op, &mut Detail) {
        (&mut self.ops[index as usize], &mut self.details[index as usize])
    }

    /// Makes an operation `Active`; `false` if it was not free.
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        at: OpIndex,
        opcode: Opcode,
        flags: u8,
        level: u8,
        user_data: u64,
        connection: u64,
    ) -> bool {
        let op = &mut self[at];
        if op.stage != Stage::Free {
            return false;
        }
        // The carry clears the traits, and starts the next generation.
        op.id = (op.id | ID_TRAITS).wrapping_add((1 + u64::from(level)) << level::ID_SHIFT);
        // An exposure's id has to fit a release, which needs the top bit.
        op.id &= if opcode == Opcode::Expose { u64::MAX >> 1 } else { u64::MAX };
        (op.user_data, op.connection, op.memories) = (user_data, connection, 0);
        (op.sent, op.has_body, op.has_destination) = (false, false, false);
        (op.by_reference, op.has_deadline) = (false, false);
        (op.stage, op.opcode, op.flags) = (Stage::Active, opcode, flags);
        if !op.has_changed {
            self.note_change(at);
        }
        true
    }

    #[cold]
    fn note_change(&mut self, index: OpIndex) {
        self[index].has_changed = true;
        self.lookup.note_change(index);
        let used = &mut self.used[usize::from(self.ops[index as usize].ring)];
        *used = (index + 1).max(*used);
    }

    /// For an operation that has just started, and may be `TIMED`.
    pub(crate) fn start_timing(&mut self, index: OpIndex, now: u64) {
        (self.details[index as usize].started_at, self.now) = (now, now);
        self.timed += usize::from(self[index].flags & TIMED != 0);
    }

    #[inline]
    pub(crate) fn defer_deadline(&mut self, index: OpIndex, timeout: u64) {
        self.deferred.push([self[index].id, timeout]);
    }

    #[inline]
    pub(super) fn has_deferred_deadlines(&self) -> bool {
        !self.deferred.is_empty()
    }

    #[inline(never)]
    pub(super) fn start_deadlines(&mut self, tell_time: &dyn Fn() -> u64) {
        let now = tell_time();
        while let Some([id, timeout]) = self.deferred.pop() {
            if let Some(index) = self.find(id).filter(|&index| self[index].stage != Stage::Held) {
                self.set_deadline(index, now.saturating_add(timeout));
            }
        }
    }

    /// The operation with an id that someone else chose, unless it has ended.
    #[inline]
    pub(crate) fn find(&self, id: u64) -> Option<OpIndex> {
        let index = index_of(id);
        self.ops
            .get(index as usize)
            .filter(|op| op.id == id && op.stage != Stage::Free)
            .map(|_| index)
    }

    pub(crate) fn find_active(&self, id: u64) -> Option<OpIndex> {
        self.find(id).filter(|&index| self[index].stage == Stage::Active)
    }

    #[inline]
    pub(super) fn find_on(&self, connection: u64, id: u64) -> Option<OpIndex> {
        self.find(id).filter(|&index| self[index].connection == connection)
    }

    #[inline]
    pub(crate) fn set_deadline(&mut self, index: OpIndex, due: u64) {
        self[index].has_deadline = true;
        self.deadlines.set(index, due);
    }

    pub(crate) fn deadline(&self, index: OpIndex) -> Option<u64> {
        self[index].has_deadline.then(|| self.deadlines.of(index))
    }

    pub(crate) fn clear_deadline(&mut self, index: OpIndex) {
        self[index].has_deadline = false;
    }

    #[inline]
    pub(crate) fn earliest_deadline(&self) -> u64 {
        self.deadlines.earliest()
    }

    pub(crate) fn pop_due(&mut self, now: u64) -> Option<OpIndex> {
        let counts = |op: &Op| op.has_deadline && op.stage != Stage::Free;
        self.deadlines.pop_due(now, |index| counts(&self.ops[index as usize]))
    }

    pub(crate) fn can_emit(&mut self, index: OpIndex) -> bool {
        *self.completions.event_room(self[index].ring) != 0
    }

    /// Posts an event of a multishot operation, unless its ring has no room for one.
    #[inline(always)]
    pub(crate) fn emit(&mut self, index: OpIndex, cqe: Cqe, header: HeaderView<'_>) -> bool {
        let Op { ring, slot, user_data, .. } = self[index];
        let room = self.completions.event_room(ring);
        let Some(left) = room.checked_sub(1) else { return false };
        *room = left;
        let cqe = Cqe { flags: cqe.flags | MORE, slot, user_data, ..cqe };
        self.completions.post(ring, cqe, header);
        true
    }

    /// Posts a completion that is no event, and moves on to `stage`.
    #[inline(always)]
    fn post(&mut self, index: OpIndex, stage: Stage, cqe: Cqe, header: HeaderView<'_>) {
        let op = &mut self.ops[index as usize];
        debug_assert!(stage == Stage::Held || (op.queue.is_none() && !op.awaits_reply && !op.lent));
        let Op { ring, slot, user_data, connection, flags, .. } = *op;
        op.stage = stage;
        // The front ends cancel sleeps of their own.
        self.failed += u64::from(cqe.kind == Kind::Failed && op.opcode != Opcode::Sleep);
        if flags & (TIMED | IN_WRITE_ORDER) != 0 {
            self.finish_timed_or_ordered(index);
        }
        self.completions.post(ring, Cqe { slot, user_data, connection, ..cqe }, header);
    }

    #[cold]
    fn finish_timed_or_ordered(&mut self, index: OpIndex) {
        if self[index].flags & TIMED != 0 {
            self[index].flags &= !TIMED;
            self.timed -= 1;
            self.completions.set_times(self[index].ring, [self.detail(index).started_at, self.now]);
        }
        self.write_order.file(index, NOWHERE);
    }

    pub(super) fn join_write_order(&mut self, index: OpIndex) {
        self[index].flags |= IN_WRITE_ORDER;
        self.write_order.file(index, (self[index].connection as ConnIndex).into());
    }

    /// A flush of the connection's that no write is ahead of any more.
    pub(super) fn next_flush(&mut self, conn: ConnIndex) -> Option<OpIndex> {
        let first = self.write_order.front(conn.into());
        let flush = first.filter(|&first| self[first].opcode == Opcode::Flush)?;
        self.write_order.file(flush, NOWHERE);
        Some(flush)
    }

    /// Ends an active operation, as soon as its buffers can go back with it.
    #[inline(always)]
    pub(crate) fn complete(&mut self, index: OpIndex, cqe: Cqe, header: HeaderView<'_>) {
        debug_assert_eq!(self[index].stage, Stage::Active);
        if self[index].holds == 0 {
            self.post(index, Stage::Free, cqe, header);
        } else {
            std::hint::cold_path();
            let (op, detail) = self.both(index);
            (op.stage, detail.settled) = (Stage::Settled, cqe);
            self.headers.set(index, header);
        }
    }

    /// [`Self::complete`], for operations that are too rare to have a copy of it each.
    #[inline(never)]
    pub(crate) fn conclude(&mut self, index: OpIndex, cqe: Cqe, header: HeaderView<'_>) {
        self.complete(index, cqe, header);
    }

    #[inline(always)]
    pub(crate) fn succeed(&mut self, index: OpIndex) {
        self.complete(index, Cqe::of(Kind::Done), HeaderView::EMPTY);
    }

    pub(crate) fn complete_with_value(&mut self, index: OpIndex, value: u64) {
        self.conclude(index, Cqe { value, ..Cqe::of(Kind::Value) }, HeaderView::EMPTY);
    }

    /// The entry for an operation's failure.
    pub(super) fn failure(&mut self, index: OpIndex, kind: ErrorKind) -> Cqe {
        let flags = if self[index].sent { OUTCOME_UNKNOWN } else { 0 };
        let detail = std::mem::take(&mut self[index].reason) as u8;
        let Excess { measure, limit, asked, .. } =
            std::mem::take(&mut self.detail_mut(index).excess);
        let (error, value) = (kind as u8, measure as u64);
        Cqe { flags, error, detail, value, page: limit, len: asked, ..Cqe::of(Kind::Failed) }
    }

    /// Gives the numbers to an operation that is about to fail, and returns the kind of its error.
    #[cold]
    pub(crate) fn exceed(
        &mut self,
        index: OpIndex,
        measure: Measure,
        asked: usize,
        limit: usize,
    ) -> ErrorKind {
        self.detail_mut(index).excess = Excess::new(measure, asked, limit, 0);
        measure.kind()
    }

    /// Fails an active operation, as soon as its buffers can go back with it.
    pub(crate) fn fail_once_released(&mut self, index: OpIndex, kind: ErrorKind) {
        let cqe = self.failure(index, kind);
        self.conclude(index, cqe, HeaderView::EMPTY);
    }

    /// Fails an active operation now, whoever still has its buffers.
    #[cold]
    pub(crate) fn fail(&mut self, index: OpIndex, kind: ErrorKind) {
        debug_assert_eq!(self[index].stage, Stage::Active);
        let cqe = self.failure(index, kind);
        self.report_now(index, cqe, HeaderView::EMPTY);
    }

    fn report_now(&mut self, index: OpIndex, mut cqe: Cqe, header: HeaderView<'_>) {
        let is_held = self[index].holds != 0;
        cqe.flags |= if is_held { HELD } else { 0 };
        self.clear_deadline(index);
        self.post(index, if is_held { Stage::Held } else { Stage::Free }, cqe, header);
    }

    /// Posts a settled result without waiting any longer for the buffers.
    pub(crate) fn report_settled(&mut self, index: OpIndex) {
        let (settled, header) = (self.detail(index).settled, self.headers.get(index));
        self.report_now(index, settled, header.view());
    }

    /// From here on the region is held, until it is revoked or its connection is gone.
    pub(super) fn report_exposed(&mut self, index: OpIndex) {
        self[index].lend();
        let (value, session) = (self.detail(index).operand, self[index].id);
        self.report_now(index, Cqe { value, session, ..Cqe::of(Kind::Exposed) }, HeaderView::EMPTY);
    }

    /// The exposure with this id, unless it has ended.
    pub(crate) fn exposure(&self, id: u64) -> Option<OpIndex> {
        let is_exposure = |op: &Op| op.opcode == Opcode::Expose && op.stage == Stage::Held;
        self.find(id).filter(|&index| is_exposure(&self[index]))
    }

    /// Makes `revoker` wait for the exposure's end; `false` if another does already.
    pub(crate) fn await_exposure(&mut self, exposure: OpIndex, revoker: OpIndex) -> bool {
        let is_first = *self.detail_mut(exposure).revoker.get_or_insert(revoker) == revoker;
        if is_first {
            self[revoker].hand_off();
        }
        is_first
    }

    /// One of the things that could touch the buffers has let go.
    pub(crate) fn unhold(&mut self, index: OpIndex) {
        let (op, detail) = self.both(index);
        op.holds -= 1;
        match (op.holds, op.stage) {
            (0, Stage::Settled) => self.report_settled(index),
            (0, Stage::Held) => {
                let revoker = detail.revoker.take();
                detail.revoking = false;
                self.report_now(index, Cqe::of(Kind::Released), HeaderView::EMPTY);
                if let Some(revoker) = revoker {
                    self.unhold_and_succeed(revoker);
                }
            }
            _ => {}
        }
    }

    /// For an operation that only waits for its last hold to end, and may have timed out.
    pub(crate) fn unhold_and_succeed(&mut self, index: OpIndex) {
        if self[index].stage == Stage::Active {
            self[index].holds -= 1;
            self.succeed(index);
        } else {
            self.unhold(index);
        }
    }

    /// As [`Self::unhold_and_succeed`], if what held it has failed.
    pub(crate) fn unhold_and_fail(&mut self, index: OpIndex, kind: ErrorKind) {
        let is_active = self[index].stage == Stage::Active;
        self.unhold(index);
        if is_active {
            self.fail(index, kind);
        }
    }
}

impl Index<OpIndex> for OpTable {
    type Output = Op;

    #[inline]
    fn index(&self, index: OpIndex) -> &Op {
        &self.ops[index as usize]
    }
}

impl IndexMut<OpIndex> for OpTable {
    #[inline]
    fn index_mut(&mut self, index: OpIndex) -> &mut Op {
        &mut self.ops[index as usize]
    }
}
