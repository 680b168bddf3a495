//! The application's end of a completion queue, which holds the reactor to one final completion
//! for each submission.

use crate::layout::cqe_flags::{BODY, HELD, MORE};
use crate::layout::{Consumer, Cqe, EVENTS, Header, Kind, Segment};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Slot {
    Free,
    Awaited,
    Held,
}

pub(super) struct Slots {
    pub states: Vec<Slot>,
    /// The first pages of the received buffers that the application has.
    pub buffers: Vec<u32>,
    /// Events whose room the reactor has not been given back.
    pub events: usize,
    /// No slot from this one on has been taken.
    used: usize,
    completions: Consumer,
}

impl Slots {
    /// The caller keeps `segment`.
    pub(super) fn new(segment: &Segment, ring: usize) -> Self {
        Self {
            states: vec![Slot::Free; segment.geometry.slots],
            buffers: Vec::new(),
            events: 0,
            used: 0,
            completions: Consumer::new(segment.ring(ring).completions),
        }
    }

    pub(super) fn take(&mut self, mut among: Range<usize>) -> Option<u16> {
        let slot = among.find(|&slot| self.states[slot] == Slot::Free)?;
        (self.states[slot], self.used) = (Slot::Awaited, self.used.max(slot + 1));
        Some(slot as u16)
    }

    pub(super) fn is_free(&self, slot: u16) -> bool {
        self.states[usize::from(slot)] == Slot::Free
    }

    pub(super) fn taken(&self) -> Vec<usize> {
        (0..self.used).filter(|&slot| self.states[slot] != Slot::Free).collect()
    }

    /// Every submission's `user_data` is its slot.
    pub(super) fn reap(&mut self) -> Option<(Cqe, Header)> {
        let (fields, mut header) = (self.completions.peek()?, Header::default());
        self.completions.advance(&fields, &mut header);
        let report = Cqe::decode(&fields);
        let state = &mut self.states[usize::from(report.slot)];
        let due = if report.kind == Kind::Released && report.flags & MORE == 0 {
            Slot::Held
        } else {
            Slot::Awaited
        };
        assert_eq!((*state, report.user_data), (due, report.slot.into()), "{report:?}");
        if report.flags & MORE != 0 {
            self.events += 1;
            assert!(self.events <= EVENTS, "more events than the queue has room for");
        } else {
            *state = if report.flags & HELD == 0 { Slot::Free } else { Slot::Held };
        }
        if report.flags & BODY != 0 {
            assert!(!self.buffers.contains(&report.page), "a buffer was handed out twice");
            self.buffers.push(report.page);
        }
        Some((report, header))
    }
}
