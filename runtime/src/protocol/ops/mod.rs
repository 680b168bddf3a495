//! A client's operations, and the one place that posts their completions.
//!
//! Every operation passes `Active → (Settled) → (Held) → Free`, and posts its final completion on
//! the way into `Held` or, failing that, `Free`. That is why each gets exactly one.

mod express;

use super::buffers::Buffers;
use super::deadlines::Deadlines;
use super::frame::MAX_OFFERS;
use super::list::Links;
use crate::error::ErrorKind;
use crate::layout::report_flags::{HELD, MORE, OUTCOME_UNKNOWN};
use crate::layout::submit_flags::TIMED;
use crate::layout::{EVENTS, Header, Kind, Opcode, Producer, Report, Segment};
use crate::sys::Clock;
use crate::wire::Remote;
use std::ops::{Index, IndexMut, Range};

/// Its ring's number times the slots of a ring, plus its slot.
pub(crate) type OpIndex = u32;

const INDEX_BITS: u32 = 24;
const ID_MARK: u64 = 1 << 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Free,
    Active,
    /// The result is known, and waits a moment for the NIC so that the buffers can go with it.
    Settled,
    /// The final completion is posted, but the buffers may still be touched.
    Held,
}

/// Which of its session's queues an operation stands in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    /// Grants, revokes, and cancels of announced messages.
    Control,
    Replies,
    /// Whatever needs a credit.
    Requests,
    /// Reads, and writes that the NIC does.
    OneSided,
    /// The peer has let go, and the offers are to be withdrawn.
    TakeBack,
}

impl Queue {
    pub(super) fn is_for_unsent(self) -> bool {
        matches!(self, Self::Replies | Self::Requests | Self::OneSided)
    }
}

/// The fields from `queue` on are back at their first values whenever the stage is `Free`.
#[derive(Clone)]
pub(crate) struct Op {
    pub stage: Stage,
    pub opcode: Opcode,
    pub flags: u8,
    pub ring: u16,
    slot: u16,
    /// Its index, a generation above that, and a bit that keeps it from being 0.
    id: u64,
    pub user_data: u64,
    pub connection: u64,
    pub argument: u64,
    pub operand: u64,
    pub header: Header,
    pub(super) body: Buffers,
    /// Whether any of it may have reached the peer.
    pub sent: bool,
    pub(super) has_destination: bool,
    pub(super) queue: Option<Queue>,
    /// How many things may still touch the buffers.
    pub holds: u32,
    /// A call that has a receive buffer set aside.
    pub(super) awaits_reply: bool,
    /// The peer may read the body or use the region. This is one of the holds.
    pub(super) lent: bool,
    pub(super) offer_count: u8,
    /// The transfer that is bringing its reply or its read.
    pub(super) inbound: Option<u32>,
    /// For an exposure.
    pub(super) revoking: bool,
    pub(super) revoker: Option<OpIndex>,
    // These mean something only where the fields above say so.
    pub(super) destination: Buffers,
    pub(super) offers: [Remote; MAX_OFFERS],
    pub(super) written: usize,
    started_at: u64,
    pub(super) settled: Report,
}

impl Op {
    /// A bit for each memory that it uses.
    pub(crate) fn memories(&self) -> u64 {
        self.body.memories() | if self.has_destination { self.destination.memories() } else { 0 }
    }

    /// Whether a session, rather than the reactor, carries it out.
    pub(crate) fn is_transfer(&self) -> bool {
        (Opcode::Call as u8..=Opcode::Expose as u8).contains(&(self.opcode as u8))
    }
}

struct Outlet {
    completions: Producer,
    event_room: usize,
    /// This ring's in `posted`.
    bit: u128,
}

pub(crate) struct Ops {
    ops: Box<[Op]>,
    slots: usize,
    /// One past the last operation of the highest ring that was ever used.
    used: OpIndex,
    outlets: Box<[Outlet]>,
    pub(super) links: Links,
    deadlines: Deadlines,
    /// Only for timed operations, and for the deadlines of express calls.
    clock: Clock,
    /// A bit for each ring that has had a completion since its application was last woken.
    pub posted: u128,
    pub started: u64,
    pub failed: u64,
}

impl Ops {
    pub(super) fn new(segment: &Segment, clock: Clock) -> Self {
        let (rings, slots) = (segment.geometry.rings, segment.geometry.slots);
        let blank = |index: usize| Op {
            stage: Stage::Free,
            opcode: Opcode::Nop,
            flags: 0,
            ring: (index / slots) as u16,
            slot: (index % slots) as u16,
            id: index as u64,
            user_data: 0,
            connection: 0,
            argument: 0,
            operand: 0,
            header: Header::default(),
            body: Buffers::NONE,
            sent: false,
            has_destination: false,
            queue: None,
            holds: 0,
            awaits_reply: false,
            lent: false,
            offer_count: 0,
            inbound: None,
            revoking: false,
            revoker: None,
            destination: Buffers::NONE,
            offers: Default::default(),
            written: 0,
            started_at: 0,
            settled: Report::default(),
        };
        let outlet = |ring: usize| Outlet {
            completions: Producer::new(segment.ring(ring).completions),
            event_room: EVENTS,
            bit: 1 << ring,
        };
        Self {
            ops: (0..rings * slots).map(blank).collect(),
            slots,
            used: 0,
            outlets: (0..rings).map(outlet).collect(),
            links: Links::new(rings * slots),
            deadlines: Deadlines::new(rings * slots),
            clock,
            posted: 0,
            started: 0,
            failed: 0,
        }
    }

    /// The rings that have had completions, but for one that is known to be awake.
    #[inline(always)]
    pub(crate) fn take_posted(&mut self, awake: Option<usize>) -> u128 {
        let awake = awake.and_then(|ring| self.outlets.get(ring)).map_or(0, |outlet| outlet.bit);
        std::mem::take(&mut self.posted) & !awake
    }

    pub(crate) fn open_ring(&mut self, ring: usize) {
        self.used = self.used.max(self.of_ring(ring).end);
    }

    pub(crate) fn of_ring(&self, ring: usize) -> Range<OpIndex> {
        (ring * self.slots) as OpIndex..((ring + 1) * self.slots) as OpIndex
    }

    pub(crate) fn all(&self) -> Range<OpIndex> {
        0..self.used
    }

    /// Makes a free slot `Active`; `None` if there is no such slot or it is taken.
    #[inline(always)]
    pub(super) fn start(&mut self, ring: usize, slot: u16, flags: u8) -> Option<OpIndex> {
        let index = ring * self.slots + usize::from(slot);
        let op = self.ops.get_mut(index)?;
        if op.slot != slot || op.stage != Stage::Free {
            return None;
        }
        (op.stage, op.flags, op.sent, op.has_destination) = (Stage::Active, flags, false, false);
        op.id = (op.id + (1 << INDEX_BITS)) & (ID_MARK - 1) | ID_MARK;
        if flags & TIMED != 0 {
            op.started_at = self.clock.now();
        }
        self.started += 1;
        Some(index as OpIndex)
    }

    /// A name that is never 0, and that no later operation in the same slot has.
    #[inline]
    pub(crate) fn id(&self, index: OpIndex) -> u64 {
        self[index].id
    }

    #[inline]
    pub(crate) fn find(&self, id: u64) -> Option<OpIndex> {
        let index = id as OpIndex & ((1 << INDEX_BITS) - 1);
        (self.ops.get(index as usize)?.stage != Stage::Free && self.id(index) == id)
            .then_some(index)
    }

    pub(crate) fn set_deadline(&mut self, index: OpIndex, due: u64) {
        self.deadlines.set(index, due);
    }

    pub(crate) fn clear_deadline(&mut self, index: OpIndex) {
        self.deadlines.clear(index);
    }

    #[inline]
    pub(crate) fn earliest_deadline(&self) -> u64 {
        self.deadlines.earliest()
    }

    pub(crate) fn pop_due(&mut self, now: u64) -> Option<OpIndex> {
        self.deadlines.pop_due(now)
    }

    fn post(&mut self, index: OpIndex, mut report: Report, header: &Header) {
        let op = &self.ops[index as usize];
        (report.slot, report.user_data) = (op.slot, op.user_data);
        if report.connection == 0 {
            report.connection = op.connection;
        }
        if op.flags & TIMED != 0 {
            report.times = [op.started_at, self.clock.now()];
        }
        let outlet = &mut self.outlets[usize::from(op.ring)];
        outlet.completions.push(report.encode(), header);
        self.posted |= outlet.bit;
    }

    #[inline(always)]
    pub(crate) fn can_emit(&self, index: OpIndex) -> bool {
        self.outlets[usize::from(self[index].ring)].event_room > 0
    }

    /// Posts an event of a multishot operation; [`Self::can_emit`] has said yes.
    #[inline(always)]
    pub(crate) fn emit(&mut self, index: OpIndex, report: Report, header: &Header) {
        self.outlets[usize::from(self.ops[index as usize].ring)].event_room -= 1;
        self.post(index, Report { flags: report.flags | MORE, ..report }, header);
    }

    pub(super) fn events_reaped(&mut self, ring: usize, count: u64) -> bool {
        let room = &mut self.outlets[ring].event_room;
        std::mem::replace(room, room.saturating_add(count as usize).min(EVENTS)) != 0
    }

    /// Ends an active operation, as soon as its buffers can go back with it.
    #[inline(always)]
    pub(crate) fn complete(&mut self, index: OpIndex, report: Report, header: &Header) {
        let op = &mut self[index];
        debug_assert_eq!(op.stage, Stage::Active);
        if op.holds == 0 {
            self.post(index, report, header);
            self.free(index);
        } else {
            (op.stage, op.settled, op.header) = (Stage::Settled, report, *header);
        }
    }

    #[inline(always)]
    pub(crate) fn succeed(&mut self, index: OpIndex) {
        self.complete(index, Report::of(Kind::Done), &Header::default());
    }

    pub(crate) fn complete_with_value(&mut self, index: OpIndex, value: u64) {
        self.complete(index, Report { value, ..Report::of(Kind::Value) }, &Header::default());
    }

    /// The report of an operation's failure, which this counts.
    pub(crate) fn failure(&mut self, index: OpIndex, kind: ErrorKind) -> Report {
        self.failed += 1;
        let flags = if self[index].sent { OUTCOME_UNKNOWN } else { 0 };
        Report { flags, error: kind as u8, ..Report::of(Kind::Failed) }
    }

    /// Ends an active operation now, whoever still has its buffers.
    #[cold]
    pub(crate) fn fail(&mut self, index: OpIndex, kind: ErrorKind) {
        debug_assert_eq!(self[index].stage, Stage::Active);
        let report = self.failure(index, kind);
        self.report_now(index, report, &Header::default());
    }

    pub(super) fn report_now(&mut self, index: OpIndex, report: Report, header: &Header) {
        if self[index].holds == 0 {
            self.post(index, report, header);
            return self.free(index);
        }
        self.post(index, Report { flags: report.flags | HELD, ..report }, header);
        self[index].stage = Stage::Held;
        self.deadlines.clear(index);
    }

    /// Posts a settled result without waiting any longer for the buffers.
    pub(crate) fn report_settled(&mut self, index: OpIndex) {
        let Op { settled, header, .. } = self[index];
        self.report_now(index, settled, &header);
    }

    /// One of the things that could touch the buffers has let go.
    pub(crate) fn unhold(&mut self, index: OpIndex) {
        let op = &mut self[index];
        op.holds -= 1;
        match (op.holds, op.stage) {
            (0, Stage::Settled) => self.report_settled(index),
            (0, Stage::Held) => {
                let revoker = op.revoker.take();
                op.revoking = false;
                self.report_now(index, Report::of(Kind::Released), &Header::default());
                if let Some(revoker) = revoker {
                    self.unhold_and_succeed(revoker);
                }
            }
            _ => {}
        }
    }

    /// For an operation that only waits for its one hold to end, and may have timed out.
    pub(crate) fn unhold_and_succeed(&mut self, index: OpIndex) {
        if self[index].stage == Stage::Active {
            self.succeed(index);
        }
        self.unhold(index);
    }

    #[inline(always)]
    fn free(&mut self, index: OpIndex) {
        let op = &mut self[index];
        debug_assert!(op.queue.is_none() && op.inbound.is_none() && op.offer_count == 0);
        debug_assert!(!op.awaits_reply && !op.lent);
        op.stage = Stage::Free;
        self.deadlines.clear(index);
    }
}

impl Index<OpIndex> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, index: OpIndex) -> &Op {
        &self.ops[index as usize]
    }
}

impl IndexMut<OpIndex> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, index: OpIndex) -> &mut Op {
        &mut self.ops[index as usize]
    }
}
