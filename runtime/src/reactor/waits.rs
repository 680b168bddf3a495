//! What waits on the application's side: allocations for the send arena, and operations for a slot.
//! The reactor keeps their time, and reports their stalls.

use crate::layout::{Geometry, Opcode};
use crate::level::{self, DEEPEST_REPLY, DEEPEST_REQUEST, LEVELS};
use crate::protocol::{ClientState, Op, OpIndex, Stage, Stopwatch};
use crate::stats::{Stall, Waiter};

/// What a ring's last `Timer` said.
#[derive(Clone, Copy, Default)]
struct SlotWait {
    count: u64,
    /// The ring's count of those that have had their turn.
    turns: u64,
    /// Whether one has come since the last tick.
    is_fresh: bool,
    stopwatch: Stopwatch,
}

impl SlotWait {
    fn stall(&self) -> Stall {
        let holder = "all are taken by operations in flight";
        Stall::new(Waiter::Slots, 0, self.count, self.stopwatch.nanos, holder.into())
    }
}

/// The allocations of one level.
#[derive(Clone, Copy, Default)]
struct Line {
    count: u64,
    grants: u64,
    /// Its `grants` when its first was last given up, unless it has been empty since.
    last_purge: Option<u64>,
    stopwatch: Stopwatch,
}

pub(super) struct Waits {
    /// By operation, a ticket whose grant has overtaken its entry.
    early: Box<[u32]>,
    stopwatch: Stopwatch,
    lines: [Line; LEVELS],
    rings: Box<[SlotWait]>,
}

impl Waits {
    pub(super) const BYTES_A_SLOT: usize = 4;

    pub(super) fn new(geometry: &Geometry) -> Self {
        Self {
            early: vec![0; geometry.rings * geometry.slots].into(),
            stopwatch: Stopwatch::default(),
            lines: Default::default(),
            rings: vec![SlotWait::default(); geometry.rings].into(),
        }
    }

    fn allocations(&self) -> u64 {
        self.lines.iter().map(|line| line.count).sum()
    }

    fn has_allocations(&self) -> bool {
        self.allocations() != 0
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_allocations() && self.rings.iter().all(|ring| ring.count == 0)
    }

    /// A ticket of 0 has its pages already.
    pub(super) fn start_allocation(&mut self, state: &mut ClientState, index: OpIndex) {
        let (ticket, early) = (state.ops.detail(index).argument, &mut self.early[index as usize]);
        if ticket == 0 || ticket == u64::from(std::mem::take(early)) {
            return state.ops.succeed(index);
        }
        self.line_of(state.ops[index].id).count += 1;
    }

    fn line_of(&mut self, id: u64) -> &mut Line {
        &mut self.lines[usize::from(level::bits_of(id).min(DEEPEST_REPLY))]
    }

    pub(super) fn end_allocation(&mut self, id: u64) {
        let line = self.line_of(id);
        line.count -= 1;
        line.last_purge.take_if(|_| line.count == 0);
    }

    /// The forwarded allocations to give up, of the levels that have had no grant for `grace`. One that is longer
    /// than its level's reserve, or whose reserve `Pool::alloc` has taken, may be waiting for its own cause.
    /// Those with a timeout keep that, and those shorter than the first in line get one chance to fit once it has gone.
    pub(super) fn take_stuck(&mut self, state: &ClientState) -> Vec<OpIndex> {
        let (ops, mut stuck) = (&state.ops, Vec::new());
        for level in 1..=DEEPEST_REQUEST {
            let Line { stopwatch, grants, last_purge, .. } = &mut self.lines[usize::from(level)];
            if stopwatch.nanos < state.limits.grace {
                continue;
            }
            *stopwatch = Stopwatch::default();
            let was_in_vain = *last_purge == Some(*grants);
            let is_in_line = |&index: &OpIndex| {
                let Op { stage, opcode, id, .. } = ops[index];
                (stage, opcode, level::bits_of(id)) == (Stage::Active, Opcode::Alloc, level)
            };
            let line = || ops.live().filter(is_in_line);
            let first = line().min_by_key(|&it| ops.detail(it).argument);
            let leaving = first.filter(|&it| ops.deadline(it).is_none() && !was_in_vain);
            *last_purge = leaving.map(|_| *grants);
            let least = leaving.map_or(0, |it| ops.detail(it).operand);
            stuck.extend(
                line().filter(|&it| ops.detail(it).operand >= least && ops.deadline(it).is_none()),
            );
        }
        stuck
    }

    /// Returns whether there is such a slot.
    pub(super) fn grant(
        &mut self,
        state: &mut ClientState,
        place: (u8, u16),
        ticket: u32,
        has_passed: bool,
    ) -> bool {
        let Some(index) = state.ops.of_ring(place.0).nth(place.1.into()) else { return false };
        let Some(early) = self.early.get_mut(index as usize) else { return false };
        let op = &state.ops[index];
        if (op.stage, op.opcode) == (Stage::Active, Opcode::Alloc)
            && state.ops.detail(index).argument == u64::from(ticket)
        {
            self.end_allocation(op.id);
            self.line_of(op.id).grants += u64::from(!has_passed);
            state.ops.succeed(index);
        } else {
            *early = ticket;
        }
        true
    }

    pub(super) fn start_timer(&mut self, state: &ClientState, index: OpIndex) {
        let (ring, detail) =
            (&mut self.rings[usize::from(state.ops[index].ring)], state.ops.detail(index));
        (ring.count, ring.turns, ring.is_fresh) = (detail.argument, detail.operand, true);
        if ring.count == 0 {
            ring.stopwatch = Stopwatch::default();
        }
    }

    /// Calls `report` with each stall that has just begun.
    pub(super) fn tick(
        &mut self,
        state: &ClientState,
        elapsed: u64,
        mut report: impl FnMut(Stall),
    ) {
        let grants = self.lines.iter().map(|line| line.grants).sum();
        if self.stopwatch.run(self.has_allocations().then_some(grants), elapsed) {
            report(self.allocation_stall());
        }
        for line in &mut self.lines {
            line.stopwatch.run((line.count != 0).then_some(line.grants), elapsed);
        }
        let is_timer = |index| {
            (state.ops[index].stage, state.ops[index].opcode) == (Stage::Active, Opcode::Timer)
        };
        for (number, ring) in self.rings.iter_mut().enumerate().filter(|(_, ring)| ring.count != 0)
        {
            if !std::mem::take(&mut ring.is_fresh) && !state.ops.used_of(number as u8).any(is_timer)
            {
                ring.count = 0;
            }
            if ring.stopwatch.run((ring.count != 0).then_some(ring.turns), elapsed) {
                report(ring.stall());
            }
        }
    }

    fn allocation_stall(&self) -> Stall {
        let holder = "the send arena is taken by buffers in the application's hands or in flight, \
                      however few if they lie scattered, or kept for forwarding";
        Stall::new(Waiter::Allocations, 0, self.allocations(), self.stopwatch.nanos, holder.into())
    }

    pub(super) fn stalls(&self) -> impl Iterator<Item = Stall> {
        let rings = self.rings.iter().filter(|ring| ring.stopwatch.is_stalled());
        let is_stalled = self.has_allocations() && self.stopwatch.is_stalled();
        rings.map(SlotWait::stall).chain(is_stalled.then(|| self.allocation_stall()))
    }
}
