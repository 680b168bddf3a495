//! A queue of connections in which none stands twice, so that it never grows.

use super::Seat;
use std::collections::VecDeque;
use std::mem;

pub(crate) struct Agenda {
    queue: VecDeque<Seat>,
    is_queued: Box<[bool]>,
}

impl Agenda {
    pub(crate) fn new(seats: usize) -> Self {
        Self { queue: VecDeque::with_capacity(seats), is_queued: vec![false; seats].into() }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, seat: Seat) {
        if !mem::replace(&mut self.is_queued[usize::from(seat)], true) {
            self.queue.push_back(seat);
        }
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Seat> {
        let seat = self.queue.pop_front()?;
        self.is_queued[usize::from(seat)] = false;
        Some(seat)
    }

    /// Returns whether it was there.
    pub(crate) fn remove(&mut self, seat: Seat) -> bool {
        let was_queued = mem::take(&mut self.is_queued[usize::from(seat)]);
        if was_queued {
            self.queue.retain(|&queued| queued != seat);
        }
        was_queued
    }

    pub(crate) fn front(&self) -> Option<Seat> {
        self.queue.front().copied()
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}
