//! The slots that own a ring's buffers, from an operation's submission until the reactor lets go.

use super::alloc_line::Allocation;
use super::buffers::{Buffers, Part};
use super::completion::{Completion, Event};
use super::fan_out::FanOut;
use super::memory::{Added, Memory};
use super::region::Exposed;
use super::scratch::Scratch;
use crate::error::Error;
use crate::layout::sqe_flags::{RECONNECT, TIMED};
use crate::layout::{LASTING, Opcode, RESERVED, RESERVED_FOR_LEVEL, RESERVED_FOR_REPLIES, Sqe};
use crate::level::{self, DEEPEST_REQUEST, FIRST_REPLY, LEVELS};
use crate::sys::monotonic;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Free,
    /// The application waits for its final completion.
    Awaited,
    /// Nobody waits, but the reactor has not let go.
    Unwanted,
}

/// What the rarer operations keep.
#[derive(Default)]
pub(super) enum Role {
    #[default]
    Plain,
    FanOut(FanOut),
    Replica {
        fan_out: u16,
        place: u8,
    },
    /// The pages of a region, kept for as long as the peer may touch them.
    Expose(Exposed),
    Revoke(Exposed),
    /// A listen or connect, whose address is needed only until its first event.
    Address,
    AddMemory(Arc<Added>),
    RemoveMemory(Arc<Added>),
    Alloc(Allocation),
    Timer,
}

/// The limited share of the ring that a slot counts towards.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Quota {
    #[default]
    None,
    /// The slots that are kept for operations which [last](lasts).
    Lasting,
    /// These two, by level.
    Piled(u8),
    Allocations(u8),
    Sleeps,
}

/// What only some operations have.
#[derive(Default)]
pub(super) struct Extras {
    pub destination: Buffers,
    pub role: Role,
    /// An address; or for the body and the destination, the table of a list or a bounce buffer.
    pub scratch: [Option<Scratch>; 2],
    /// Whether what arrives lands in a bounce buffer, and has to be copied to the destination.
    pub has_bounce_buffer: bool,
    /// 0 unless the operation is timed.
    pub submitted_at: u64,
    /// Counts the slot among those of its tier that have gone before an overdue operation.
    pub pass: Option<Arc<()>>,
    pub quota: Quota,
}

impl Extras {
    /// For an operation that has ended as `out` says. Returns the fan-out, if it was a replica's call.
    pub(super) fn hand_back(self, out: &mut Completion) -> Option<u16> {
        out.destination = self.destination;
        let succeeded = out.result.is_ok();
        if let (true, [_, Some(bounce_buffer)]) =
            (self.has_bounce_buffer && succeeded, &self.scratch)
        {
            let len = if let Ok(Event::Reply(len)) = out.result {
                len
            } else {
                bounce_buffer.span().len()
            };
            if let Err(error) = out.destination.fill_from(bounce_buffer.span().take(len)) {
                out.result = Err(error);
            }
        }
        match self.role {
            Role::Replica { fan_out, .. } => return Some(fan_out),
            Role::Expose(bytes) if !succeeded => out.sent = bytes.into_buffers(),
            Role::Revoke(bytes) => out.body = bytes.into_buf(),
            Role::Alloc(mut allocation) if succeeded => out.body = allocation.finish(),
            Role::AddMemory(added) => {
                // Relaxed: read only once this is the last owner.
                added.name.forgotten.store(!succeeded, Relaxed);
                if succeeded {
                    out.result = Ok(Event::MemoryAdded(Memory(added)));
                } else if let Ok(pages) = Memory(added).into_mapping() {
                    out.sent = pages.into();
                }
            }
            Role::RemoveMemory(added) => {
                // Relaxed: as above. The removal that does the work stays an owner until it has ended.
                added.name.forgotten.store(true, Relaxed);
                *added.is_gone.write().unwrap_or_else(PoisonError::into_inner) = true;
            }
            _ => {}
        }
        None
    }
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Slot {
    pub state: State,
    /// Whether anything in `extras` may be set.
    pub has_extras: bool,
    pub user_data: u64,
    pub connection: u64,
    pub sent: Buffers,
    pub extras: Extras,
}

impl Slot {
    /// Another ring's removal of memory may reach the reactor before an operation that uses it.
    pub(super) fn lost_memory(&self) -> Option<Error> {
        let mut parts = self.sent.parts().iter().chain(self.extras.destination.parts());
        // Relaxed: it guards no data.
        parts.find_map(|part| {
            Some(part.added().filter(|added| added.removed.load(Relaxed))?.was_removed(part.len()))
        })
    }

    pub(super) fn set_extras(&mut self, extras: Extras) {
        self.extras = Extras { submitted_at: self.extras.submitted_at, ..extras };
        self.has_extras = true;
    }
}

pub(super) struct Slots {
    pub all: Box<[Slot]>,
    free: Vec<u16>,
    depth: usize,
    /// The free slots that are beyond `depth`: those of the reserves, one for `Abandon`, one for
    /// `Timer`, and what is left for operations that last.
    kept: usize,
    /// Operations whose final completion the application has yet to see.
    pub awaited: usize,
    /// Those of them that are calls of fan-outs which have ended, and so will not be shown.
    pub late: usize,
    /// Slots for operations that last, which timers have, or which are held after their final completion.
    pub hidden_lasting: usize,
    /// The slots that allocations have, by level.
    allocations: [usize; LEVELS],
    sleeps: usize,
    /// The ordinary slots that operations which pile up have, by level.
    piled: [usize; REPLIES + 1],
    /// Whether a fan-out is decided, or the backlog has operations or their failures.
    pub has_backlog_or_verdict: bool,
    /// A fan-out whose own completion is next.
    pub decided: Option<u16>,
}

/// A tier is a line in which operations wait for slots. Its [`rank`] says which reserves it may use.
///
/// | Tiers from | Operations | Rank |
/// | --- | --- | --- |
/// | 0 | Requests, by level | The tier |
/// | `REPLIES` | Replies with bodies, by level | The tier |
/// | `ANSWERS` | All other answers; then whatever ends other operations | The tier |
/// | `ALLOCATIONS` | Allocations, by level | The level |
/// | `SLEEPS` | Sleeps | 0 |
/// | `PILED` | On a shared ring, what [piles up](piles_up), by level | The level |
pub(super) const TIERS: usize = PILED + REPLIES + 1;
const PILED: usize = SLEEPS + 1;
const SLEEPS: usize = ALLOCATIONS + LEVELS;
const ALLOCATIONS: usize = ANSWERS + 2;
pub(super) const REPLIES: usize = DEEPEST_REQUEST as usize + 1;
pub(super) const ANSWERS: usize = REPLIES + LEVELS - FIRST_REPLY as usize;

/// The lowest tier that an operation can have, which is all that most need to know.
#[inline(always)]
pub(super) fn least_tier(opcode: Opcode) -> usize {
    use Opcode::{
        Accept, Cancel, CancelAllOn, Close, Decline, DropOffer, Fail, Place, Refuse, Reject, Reply,
        Revoke, Shutdown,
    };
    match opcode {
        Reply => REPLIES,
        Accept | Reject | Fail | Refuse | Place | Decline | DropOffer => ANSWERS,
        Cancel | CancelAllOn | Close | Revoke | Shutdown => ANSWERS + 1,
        _ => 0,
    }
}

pub(super) fn tier(entry: &Sqe, has_body: bool) -> usize {
    match least_tier(entry.opcode) {
        0 if entry.opcode == Opcode::Alloc => ALLOCATIONS + usize::from(entry.level).min(REPLIES),
        0 if entry.opcode == Opcode::Sleep => SLEEPS,
        0 => usize::from(entry.level).min(REPLIES),
        REPLIES if has_body => {
            let level = level::answering(level::of_request(entry.argument)).max(entry.level as u8);
            REPLIES + usize::from(level - FIRST_REPLY)
        }
        REPLIES => ANSWERS,
        other => other,
    }
}

/// Whether it is a deeper operation that goes on until it is stopped. That takes a `LASTING` slot if it can, since
/// a level's reserve is for those that end.
#[inline(always)]
pub(super) fn lasts(entry: &Sqe) -> bool {
    use Opcode::{Cancels, Connect, Expose, Listen, Receive, Wakeups};
    entry.level != 0
        && match entry.opcode {
            Connect => entry.flags & RECONNECT != 0,
            opcode => matches!(opcode, Listen | Receive | Cancels | Wakeups | Expose),
        }
}

/// Whether it goes on until it is stopped, and there may be any number like it. A shared ring limits those.
#[inline(always)]
pub(super) fn piles_up(entry: &Sqe) -> bool {
    match entry.opcode {
        Opcode::Connect => entry.flags & RECONNECT != 0,
        Opcode::Receive => entry.connection != 0,
        opcode => opcode == Opcode::Expose,
    }
}

/// The tier of an operation on a shared ring.
pub(super) fn shared_tier(entry: &Sqe, has_body: bool) -> usize {
    tier(entry, has_body) + if piles_up(entry) { PILED } else { 0 }
}

#[inline(always)]
pub(super) fn rank(tier: usize) -> usize {
    match tier {
        SLEEPS => 0,
        PILED.. => tier - PILED,
        _ => tier % ALLOCATIONS,
    }
}

/// The slots beyond `ring_depth` that a tier may use.
#[inline(always)]
fn reserved_for(tier: usize) -> usize {
    let for_replies = |tiers: usize| tiers * RESERVED_FOR_REPLIES / (ANSWERS + 1 - REPLIES);
    match tier {
        ..REPLIES => tier * RESERVED_FOR_LEVEL,
        REPLIES..=ANSWERS => (REPLIES - 1) * RESERVED_FOR_LEVEL + for_replies(tier + 1 - REPLIES),
        _ => RESERVED,
    }
}

impl Slots {
    pub(super) fn new(len: usize) -> Self {
        let kept = RESERVED + 2 + LASTING;
        let (all, free) =
            ((0..len).map(|_| Slot::default()).collect(), (0..len as u16).rev().collect());
        Self {
            all,
            free,
            depth: len - kept,
            kept,
            awaited: 0,
            late: 0,
            hidden_lasting: 0,
            allocations: [0; LEVELS],
            sleeps: 0,
            piled: [0; REPLIES + 1],
            has_backlog_or_verdict: false,
            decided: None,
        }
    }

    pub(super) fn taken(&self) -> usize {
        self.all.len() - self.free.len()
    }

    #[inline(always)]
    pub(super) fn has_room(&self, tier: usize, slots: usize) -> bool {
        self.fits(tier, slots, self.free.len())
    }

    /// As [`Self::has_room`], if only so many slots were taken.
    pub(super) fn has_room_beside(&self, tier: usize, slots: usize, taken: usize) -> bool {
        self.fits(tier, slots, self.all.len().saturating_sub(taken))
    }

    #[inline(always)]
    fn fits(&self, tier: usize, slots: usize, free: usize) -> bool {
        let reserved = match tier {
            ..ALLOCATIONS => reserved_for(tier),
            _ if self.has_had_its_share(tier) => return false,
            SLEEPS.. => reserved_for(rank(tier)),
            // The rest of its level's reserve is for the operations that would free memory.
            _ if self.allocations[rank(tier)] == 0 => reserved_for(rank(tier)),
            _ => 0,
        };
        free + reserved >= slots + self.kept
    }

    /// A close lasts until the application has answered, which may take any of the other slots.
    /// A timer waits for those too.
    pub(super) fn has_lasting_slot_for(&self, entry: &Sqe) -> bool {
        self.kept > RESERVED + 2
            && (lasts(entry) || matches!(entry.opcode, Opcode::Close | Opcode::Timer))
    }

    /// For an operation that is about to take its slot.
    pub(super) fn count(&mut self, entry: &Sqe, extras: &mut Extras) {
        extras.quota = match &extras.role {
            _ if self.has_lasting_slot_for(entry) => Quota::Lasting,
            _ if piles_up(entry) => Quota::Piled(tier(entry, false) as u8),
            _ if entry.opcode == Opcode::Sleep => Quota::Sleeps,
            Role::Alloc(allocation) => Quota::Allocations(allocation.level),
            _ => Quota::None,
        };
        self.hidden_lasting +=
            usize::from(extras.quota == Quota::Lasting && entry.opcode == Opcode::Timer);
        self.charge(extras.quota, 1);
    }

    fn charge(&mut self, quota: Quota, slots: isize) {
        let (count, change) = match quota {
            Quota::None => return,
            Quota::Lasting => (&mut self.kept, -slots),
            Quota::Piled(level) => (&mut self.piled[usize::from(level)], slots),
            Quota::Allocations(level) => (&mut self.allocations[usize::from(level)], slots),
            Quota::Sleeps => (&mut self.sleeps, slots),
        };
        *count = count.strict_add_signed(change);
    }

    /// What only waits must leave slots for the operations that would end its wait, and for all others.
    /// Allocations may have a quarter of the ring, and one slot for each level. Sleeps may have an eighth,
    /// and end on time without a slot too. What piles up leaves an eighth, or enough for any fan-out,
    /// of which the deeper levels may have half. Every level may have one slot.
    pub(super) fn has_had_its_share(&self, tier: usize) -> bool {
        match tier {
            ..ALLOCATIONS => false,
            SLEEPS => 8 * self.sleeps >= self.depth,
            PILED.. => {
                let left = self.depth.div_ceil(8).min(RESERVED_FOR_LEVEL);
                let left = if tier == PILED { left } else { left.div_ceil(2) };
                self.piled[rank(tier)] != 0 && self.piled.iter().sum::<usize>() + left >= self.depth
            }
            _ => self.allocations_have_their_share(tier, 0, false),
        }
    }

    /// So many are `waiting` for a slot besides, and `is_behind` if any of those has that tier.
    pub(super) fn allocations_have_their_share(
        &self,
        tier: usize,
        waiting: usize,
        is_behind: bool,
    ) -> bool {
        (self.allocations[rank(tier)] != 0 || is_behind)
            && 4 * (self.allocations.iter().sum::<usize>() + waiting) >= self.depth
    }

    #[inline(always)]
    pub(super) fn take(&mut self, entry: &mut Sqe) -> &mut Slot {
        entry.slot = self.free.pop().expect("a slot is free");
        self.awaited += 1;
        let slot = &mut self.all[usize::from(entry.slot)];
        (slot.state, slot.user_data, slot.connection) =
            (State::Awaited, entry.user_data, entry.connection);
        if entry.flags & TIMED != 0 {
            (slot.has_extras, slot.extras.submitted_at) = (true, monotonic());
        }
        slot
    }

    /// Nobody waits for any operation any more. Returns whether one of those has a slot.
    pub(super) fn disown(&mut self) -> bool {
        let awaited = self.all.iter_mut().filter(|slot| slot.state == State::Awaited);
        let mut has_any = false;
        self.late = 0;
        for slot in awaited.take(mem::take(&mut self.awaited)) {
            (slot.state, has_any) = (State::Unwanted, true);
        }
        has_any
    }

    /// Those of the operations under way that have bytes outside the pool and added memory.
    pub(super) fn take_heap_buffers(&mut self) -> impl Iterator<Item = Buffers> {
        let all =
            self.all.iter_mut().flat_map(|slot| [&mut slot.sent, &mut slot.extras.destination]);
        all.filter(|it| it.parts().iter().any(|part| matches!(part, Part::Heap(_)))).map(mem::take)
    }

    /// Frees a slot that the reactor has let go of. `out` has no buffers of the operation's yet.
    #[inline(always)]
    pub(super) fn hand_back(&mut self, index: u16, out: &mut Completion) {
        let slot = &mut self.all[usize::from(index)];
        slot.state = State::Free;
        if !matches!(slot.sent, Buffers::None) {
            mem::swap(&mut out.sent, &mut slot.sent);
        }
        if slot.has_extras {
            self.hand_back_extras(index, out);
        }
        self.free.push(index);
    }

    #[inline(never)]
    fn hand_back_extras(&mut self, index: u16, out: &mut Completion) {
        let slot = &mut self.all[usize::from(index)];
        slot.has_extras = false;
        let extras = mem::take(&mut slot.extras);
        self.charge(extras.quota, -1);
        if let Some(fan_out) = extras.hand_back(out) {
            self.release_replica(fan_out);
        }
    }

    /// Returns whether the fan-out still reports its replicas.
    pub(super) fn count_replica(&mut self, index: u16, place: u8, out: &Completion) -> bool {
        let slot = &mut self.all[usize::from(index)];
        let (State::Awaited, Role::FanOut(fan_out)) = (slot.state, &mut slot.extras.role) else {
            self.late -= 1;
            return false;
        };
        fan_out.count(place, &out.result);
        if fan_out.take_turn() {
            (self.decided, self.has_backlog_or_verdict) = (Some(index), true);
        }
        true
    }

    /// The completion of the fan-out that is decided, if one is.
    #[cold]
    pub(super) fn conclude(&mut self) -> Option<Completion> {
        let index = self.decided.take()?;
        let slot = &mut self.all[usize::from(index)];
        let Role::FanOut(fan_out) = &slot.extras.role else { return None };
        let (result, is_released) = (fan_out.verdict()?, fan_out.unreleased == 0);
        let mut completion = Completion::bare(slot.user_data, result);
        if fan_out.goes_on() {
            return Some(Completion { more: true, ..completion });
        }
        self.late += fan_out.open_calls() as usize;
        slot.state = State::Unwanted;
        self.awaited -= 1;
        if is_released {
            self.hand_back(index, &mut completion);
        }
        Some(completion)
    }

    fn release_replica(&mut self, index: u16) {
        let slot = &mut self.all[usize::from(index)];
        if let Role::FanOut(fan_out) = &mut slot.extras.role {
            fan_out.unreleased -= 1;
            if fan_out.unreleased == 0 && slot.state == State::Unwanted {
                *slot = Slot::default();
                self.free.push(index);
            }
        }
    }
}
