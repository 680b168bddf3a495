//! One ring's private state: its ends of the queues, and the slots that own each operation's
//! buffers until the reactor lets go. It outlives its `Ring`, since operations may too.

mod express;
mod reap;

use super::buf::Buf;
use super::buffers::Buffers;
use super::completion::Timing;
use super::fan_out::FanOut;
use super::home::{Block, Home};
use super::memory::Added;
use crate::layout::{Consumer, EVENTS, Opcode, Producer, Submission, Unstamped};
use crate::memory::{PAGE, SleepFlag, Span};
use std::mem;
use std::sync::Arc;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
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
    Expose(Block, u32),
    Revoke(Block, u32),
    AddMemory(Arc<Added>),
    RemoveMemory(Arc<Added>),
}

#[derive(Default)]
pub(super) struct Slot {
    state: State,
    /// Whether anything after `sent` may be set.
    pub is_rare: bool,
    user_data: u64,
    connection: u64,
    pub sent: Buffers,
    pub destination: Buffers,
    pub role: Role,
    /// An address, or the tables of lists.
    pub tables: [Option<Buf>; 2],
    /// 0 unless the operation is timed.
    pub submitted_at: u64,
}

pub(super) struct Lane {
    pub index: usize,
    pub slots: Box<[Slot]>,
    pub reactor_sleeps: SleepFlag,
    pub application_sleeps: SleepFlag,
    /// The first entry that was pushed since the reactor was last told.
    pub unflushed: Option<Unstamped>,
    /// Operations whose final completion the application has yet to see.
    pub awaited: usize,
    pub timing: Timing,
    submissions: Producer,
    completions: Consumer,
    free: Vec<u16>,
    events_reaped: usize,
    /// A fan-out whose final completion is next.
    decided: Option<u16>,
    pub home: Arc<Home>,
}

impl Lane {
    pub(super) fn new(home: &Arc<Home>, index: usize) -> Self {
        let (parts, slots) = (home.segment.ring(index), home.segment.geometry.slots);
        Self {
            index,
            slots: (0..slots).map(|_| Slot::default()).collect(),
            reactor_sleeps: parts.reactor_sleeps,
            application_sleeps: parts.application_sleeps,
            unflushed: None,
            awaited: 0,
            timing: Timing::default(),
            submissions: Producer::new(parts.submissions),
            completions: Consumer::new(parts.completions),
            free: (0..slots as u16).rev().collect(),
            events_reaped: 0,
            decided: None,
            home: Arc::clone(home),
        }
    }

    #[inline(always)]
    pub(super) fn slots_free(&self) -> usize {
        self.free.len()
    }

    pub(super) fn slots_taken(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// The caller has checked that there is one.
    #[inline(always)]
    pub(super) fn take_slot(&mut self, entry: &mut Submission) -> &mut Slot {
        entry.slot = self.free.pop().expect("a slot is free");
        self.awaited += 1;
        let slot = &mut self.slots[usize::from(entry.slot)];
        (slot.state, slot.user_data, slot.connection) =
            (State::Awaited, entry.user_data, entry.connection);
        slot
    }

    /// `header` is at most `MAX_HEADER` bytes.
    #[inline(always)]
    pub(super) fn publish(&mut self, entry: &Submission, header: &[u8]) {
        // SAFETY: the span is only read, and only during this borrow.
        let header = unsafe { Span::new(header.as_ptr().cast_mut(), header.len(), Span::PRIVATE) };
        let entry = self.submissions.write_from(&entry.encode(), header);
        match self.unflushed {
            None => self.unflushed = Some(entry),
            Some(_) => entry.stamp(),
        }
    }

    /// Shows the reactor what was pushed, and returns whether there was anything. If so, it has
    /// to be driven or notified.
    #[inline(always)]
    pub(super) fn reveal(&mut self) -> bool {
        self.unflushed.take().map(Unstamped::stamp).is_some()
    }

    /// Wakes the reactor if it sleeps on this ring.
    #[inline]
    pub(super) fn notify(&self) {
        if self.reactor_sleeps.needs_waking() {
            self.home.bells[self.index].ring();
        }
    }

    #[inline(always)]
    pub(super) fn has_entry(&self) -> bool {
        self.completions.is_ready()
    }

    #[inline(always)]
    pub(super) fn is_ready(&self) -> bool {
        self.has_entry() || self.decided.is_some()
    }

    #[inline(always)]
    fn received(&self, page: u32, len: u32) -> Buf {
        Buf {
            block: Block { home: Arc::clone(&self.home), page, pages: len.div_ceil(PAGE as u32) },
            len,
        }
    }

    /// Gives the reactor back its room for events, half at a time.
    #[inline(always)]
    fn count_event(&mut self) {
        self.events_reaped += 1;
        if self.events_reaped == EVENTS / 2 {
            self.report_events();
        }
    }

    #[cold]
    fn report_events(&mut self) {
        let argument = mem::take(&mut self.events_reaped) as u64;
        let entry = Submission { opcode: Opcode::Reaped as u8, argument, ..Submission::default() };
        self.publish(&entry, &[]);
    }

    /// Cancels everything, and sees to it that no completion reaches the lane's next `Ring`.
    pub(super) fn abandon(&mut self) {
        if let Some(fan_out) = self.decided.take() {
            self.conclude(fan_out);
        }
        if self.awaited > 0 {
            // A slot is free: one is kept back from every submission, and one has come since.
            let mut entry = Submission { opcode: Opcode::Abandon as u8, ..Submission::default() };
            self.take_slot(&mut entry);
            self.publish(&entry, &[]);
            let awaited = self.slots.iter_mut().filter(|slot| slot.state == State::Awaited);
            awaited.for_each(|slot| slot.state = State::Unwanted);
            self.awaited = 0;
        }
    }

    /// For a lane without a `Ring`: sends the buffers of what has completed home.
    pub(super) fn discard_completions(&mut self) {
        while self.is_ready() {
            self.reap();
        }
        if self.reveal() {
            self.notify();
        }
    }
}
