//! The slices that one path is to bring. They are answered in the order of their `Get`s, and so the
//! answers need no names.

use super::frame::{self, Frame, Kind, violation};
use super::meter::Meter;
use super::reads::{Part, Reads};
use crate::error::Result;
use crate::memory::Span;
use crate::wire::{MAX_SMALL, Progress, Remote, Wire};
use std::collections::VecDeque;
use zerocopy::transmute;

pub(super) const MAX_GETS: usize = 32;

/// Set in the tag of a READ. Below it are its length, and 32 bits of its slice's number.
pub(super) const READ: u64 = 1 << 63;

/// Up to this, a copy costs less than the further round trip of a READ.
const READ_ABOVE: usize = 2 * MAX_SMALL;

struct Slice {
    part: Part,
    given_at: u64,
    /// Whether its `Get` said that it could be read.
    is_readable: bool,
    /// What is left to post READs for.
    unread: Remote,
    landed: usize,
}

impl Slice {
    fn is_whole(&self) -> bool {
        self.landed == self.part.into.len()
    }
}

#[derive(Default)]
pub(super) struct Requester {
    slices: VecDeque<Slice>,
    /// The number of the first. It wraps.
    first: u32,
    /// How many of them have been asked for, and how many answered.
    asked: usize,
    answered: usize,
    pub meter: Meter,
}

impl Requester {
    pub(super) const HEAP: usize = MAX_GETS * size_of::<Slice>();

    pub(super) fn new() -> Self {
        Self { slices: VecDeque::with_capacity(MAX_GETS), ..Self::default() }
    }

    pub(super) fn is_full(&self) -> bool {
        self.slices.len() == MAX_GETS
    }

    pub(super) fn give(&mut self, part: Part, now: u64) {
        self.meter.give(part.into.len(), now);
        self.slices.push_back(Slice {
            part,
            given_at: now,
            is_readable: false,
            unread: Remote::default(),
            landed: 0,
        });
    }

    /// For how long its oldest slice has waited.
    pub(super) fn age(&self, now: u64) -> u64 {
        self.slices.front().map_or(0, |slice| now.saturating_sub(slice.given_at))
    }

    /// Returns whether it asked for anything.
    pub(super) fn ask(&mut self, link: &mut dyn Wire) -> bool {
        let before = self.asked;
        while let Some(Slice { part, is_readable, .. }) = self.slices.get_mut(self.asked) {
            *is_readable = part.into.len() > READ_ABOVE && link.can_read_into(part.into.memory());
            let words: [u64; 2] = transmute!(part.from);
            if !frame::send(link, Kind::Get, (*is_readable).into(), &words) {
                break;
            }
            self.asked += 1;
        }
        self.asked != before
    }

    fn awaited(&mut self) -> Result<&mut Slice> {
        let slice = self.slices.get_mut(self.answered).filter(|_| self.answered < self.asked);
        slice.ok_or_else(|| violation("bytes that were not asked for"))
    }

    /// Where the next `len` bytes of a `Data` frame go.
    pub(super) fn target(&mut self, len: usize) -> Result<Span> {
        let slice = self.awaited()?;
        slice.part.into.get(slice.landed, len).ok_or_else(|| violation("too many bytes"))
    }

    /// For bytes that were copied to the last target.
    pub(super) fn on_copied(&mut self, len: usize, reads: &mut Reads, now: impl FnOnce() -> u64) {
        let at = self.answered;
        self.answered +=
            usize::from(self.slices[at].landed + len == self.slices[at].part.into.len());
        self.land(at, len, reads, now);
    }

    pub(super) fn on_key(&mut self, frame: &Frame) -> Result<()> {
        let (slice, from): (_, Remote) = (self.awaited()?, transmute!(frame.words::<2>()?));
        if !slice.is_readable || slice.landed != 0 || from.len != slice.part.from.len {
            return Err(violation("a key that was not asked for"));
        }
        slice.unread = from;
        self.answered += 1;
        Ok(())
    }

    /// Posts the READs that there is room for. An error costs only the path.
    pub(super) fn read(&mut self, link: &mut dyn Wire) -> Result<()> {
        for (nth, slice) in (0..).zip(self.slices.range_mut(..self.answered)) {
            while slice.unread.len != 0 {
                let rest = slice.part.into.skip(slice.part.into.len() - slice.unread.len as usize);
                let into = rest.take(link.max_piece());
                let tag =
                    READ | (into.len() as u64) << 32 | u64::from(self.first.wrapping_add(nth));
                // No link that can be a path reads on the spot.
                if link.read(slice.unread.take(into.len()), into, tag)? == Progress::Full {
                    return Ok(());
                }
                slice.unread = slice.unread.skip(into.len());
            }
        }
        Ok(())
    }

    /// Returns how many bytes the READ brought.
    pub(super) fn on_read(
        &mut self,
        tag: u64,
        reads: &mut Reads,
        now: impl FnOnce() -> u64,
    ) -> usize {
        let len = ((tag ^ READ) >> 32) as usize;
        self.land((tag as u32).wrapping_sub(self.first) as usize, len, reads, now);
        len
    }

    fn land(&mut self, at: usize, len: usize, reads: &mut Reads, now: impl FnOnce() -> u64) {
        let slice = &mut self.slices[at];
        slice.landed += len;
        if slice.is_whole() {
            self.meter.land(slice.landed, now());
            reads.finish(slice.part);
        }
        while self.slices.pop_front_if(|slice| slice.is_whole()).is_some() {
            self.first = self.first.wrapping_add(1);
            (self.asked, self.answered) = (self.asked - 1, self.answered - 1);
        }
    }

    /// Nothing writes for the path any more. What it did not bring is for the others.
    pub(super) fn fenced(&mut self, reads: &mut Reads) {
        let lost = self.slices.drain(..).rev().filter(|slice| !slice.is_whole());
        lost.for_each(|slice| reads.put_back(slice.part));
        *self = Self { slices: std::mem::take(&mut self.slices), ..Self::default() };
    }
}
