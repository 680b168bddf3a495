//! The slices that one path is to bring. They come in the order of their `Get`s, and so need no names.

use super::frame::{self, Kind, violation};
use super::meter::Meter;
use super::reads::{Part, Reads};
use crate::error::Result;
use crate::memory::Span;
use crate::wire::{Access, HEAD, MAX_SMALL, Progress, Remote, Wire};
use std::collections::VecDeque;
use zerocopy::transmute;

pub(super) const MAX_GETS: usize = 32;

/// Set in the tag of a window's withdrawal, below which is its slice's number.
pub(super) const WITHDRAWAL: u64 = 1 << 63;

/// Up to this, copying costs less than binding a window and invalidating it.
const WINDOW_ABOVE: usize = 2 * MAX_SMALL;

struct Slice {
    part: Part,
    /// Through which the peer may write it, until that is withdrawn.
    window: Option<Remote>,
    landed: usize,
}

/// Slices are numbered as they are given. Each count is the number of the next to reach that stage.
#[derive(Default)]
pub(super) struct Requester {
    slices: VecDeque<Slice>,
    retired: u64,
    withdrawn: u64,
    landed: u64,
    asked: u64,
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
        self.slices.push_back(Slice { part, window: None, landed: 0 });
    }

    fn slice(&mut self, number: u64) -> Option<&mut Slice> {
        self.slices.get_mut((number - self.retired) as usize)
    }

    /// Returns whether it asked for anything.
    pub(super) fn ask(&mut self, link: &mut dyn Wire) -> bool {
        const LEN: usize = HEAD + 2 * size_of::<Remote>();
        let before = self.asked;
        // A link that cannot bind a window just now has no room either, and is asked again.
        while let Some(slice) = self.slice(self.asked).filter(|_| link.reserve(LEN).is_some()) {
            if slice.window.is_none() && slice.part.into.len() > WINDOW_ABOVE {
                slice.window = link.offer(slice.part.into, Access { read: false, write: true });
            }
            let words: [u64; 4] = transmute!([slice.part.from, slice.window.unwrap_or_default()]);
            if !frame::send(link, Kind::Get, 0, &words) {
                break;
            }
            self.asked += 1;
        }
        self.asked != before
    }

    fn arriving(&mut self) -> Result<&mut Slice> {
        let is_asked = self.landed < self.asked;
        let slice = self.slice(self.landed).filter(|_| is_asked);
        slice.ok_or_else(|| violation("bytes that were not asked for"))
    }

    /// Where the next `len` bytes go.
    pub(super) fn target(&mut self, len: usize) -> Result<Span> {
        let slice = self.arriving()?;
        slice.part.into.get(slice.landed, len).ok_or_else(|| violation("too many bytes"))
    }

    /// For bytes that were copied to the last target.
    pub(super) fn land(&mut self, len: usize, now: impl FnOnce() -> u64) -> Result<()> {
        let slice = self.arriving()?;
        slice.landed += len;
        if let whole = slice.part.into.len()
            && slice.landed == whole
        {
            self.landed += 1;
            self.meter.land(whole, now());
        }
        Ok(())
    }

    /// Returns how many bytes the peer's NIC has written.
    pub(super) fn on_written(&mut self, now: impl FnOnce() -> u64) -> Result<usize> {
        let slice = self.arriving()?;
        let window = slice.window.filter(|_| slice.landed == 0);
        let len = window.ok_or_else(|| violation("a write to nowhere"))?.len as usize;
        self.land(len, now).map(|()| len)
    }

    /// Closes the windows of the slices that have landed.
    pub(super) fn withdraw(&mut self, link: &mut dyn Wire) {
        for number in self.withdrawn..self.landed {
            let window = &mut self.slice(number).expect("it has not retired").window;
            window.take_if(|it| link.withdraw(*it, WITHDRAWAL | number) == Progress::Done);
        }
        self.withdrawn = self.landed;
    }

    pub(super) fn on_withdrawn(&mut self, tag: u64) {
        self.slice(tag ^ WITHDRAWAL).expect("it has not retired").window = None;
    }

    pub(super) fn retire(&mut self, reads: &mut Reads) {
        while self.retired < self.landed
            && let Some(slice) = self.slices.pop_front_if(|slice| slice.window.is_none())
        {
            self.retired += 1;
            reads.finish(slice.part);
        }
        self.withdrawn = self.withdrawn.max(self.retired);
    }

    /// Nothing writes for the path any more. What it did not bring is for the others.
    pub(super) fn fenced(&mut self, reads: &mut Reads) {
        let whole = (self.landed - self.retired) as usize;
        self.slices.drain(..whole).for_each(|slice| reads.finish(slice.part));
        self.slices.drain(..).rev().for_each(|slice| reads.put_back(slice.part));
        *self = Self { slices: std::mem::take(&mut self.slices), ..Self::default() };
    }
}
