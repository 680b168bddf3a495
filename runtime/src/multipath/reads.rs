//! The protocol's reads, cut into slices and dealt out to the paths.

use super::meter::{Meter, PROBE};
use super::path::Path;
use super::requester::MAX_GETS;
use crate::info::MAX_PATHS;
use crate::memory::Span;
use crate::wire::{Progress, Remote};
use slab::Slab;
use std::collections::VecDeque;

const MAX_READS: usize = 64;

/// The longest slice of the quickest path. The others get what takes them as long.
const SLICE: usize = 128 << 10;

/// A path that has been passed over for this many nanoseconds is measured afresh.
const STALE: u64 = 1_000_000_000;

/// Some of a read.
#[derive(Clone, Copy)]
pub(super) struct Part {
    read: usize,
    pub from: Remote,
    pub into: Span,
}

struct Read {
    tag: u64,
    /// Bytes that have not landed.
    left: usize,
}

pub(super) struct Reads {
    reads: Slab<Read>,
    /// What no path has been given.
    waiting: VecDeque<Part>,
    /// The tags of those that are over.
    pub finished: VecDeque<u64>,
}

const MAX_WAITING: usize = MAX_READS + MAX_PATHS * MAX_GETS;

impl Reads {
    pub(super) const HEAP: usize = MAX_READS * 32 + MAX_WAITING * size_of::<Part>();

    pub(super) fn new() -> Self {
        Self {
            reads: Slab::with_capacity(MAX_READS),
            waiting: VecDeque::with_capacity(MAX_WAITING),
            finished: VecDeque::with_capacity(MAX_READS),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn start(&mut self, from: Remote, into: Span, tag: u64) -> Progress {
        if into.len() == 0 {
            return Progress::Done;
        }
        if self.reads.len() == MAX_READS {
            return Progress::Full;
        }
        let read = self.reads.insert(Read { tag, left: into.len() });
        self.waiting.push_back(Part { read, from, into });
        Progress::Pending
    }

    /// Its bytes are there.
    pub(super) fn finish(&mut self, part: Part) {
        self.reads[part.read].left -= part.into.len();
        if self.reads[part.read].left == 0 {
            self.finished.push_back(self.reads.remove(part.read).tag);
        }
    }

    /// Drops what no path has been given of these reads. Slices cannot be taken back.
    pub(super) fn abandon(&mut self, is_unwanted: &dyn Fn(u64) -> bool) {
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front() {
                Some(part) if is_unwanted(self.reads[part.read].tag) => self.finish(part),
                wanted => self.waiting.extend(wanted),
            }
        }
    }

    /// Its path is gone, and fenced.
    pub(super) fn put_back(&mut self, part: Part) {
        self.waiting.push_front(part);
    }

    /// Gives each slice to the path that will have it first, and waits if that one can take no more. So
    /// all of them end a transfer together. `usable` has a bit for each path. None is given more than it
    /// brings in `horizon` nanoseconds, since cancels, revokes and frames wait behind that.
    pub(super) fn deal(&mut self, paths: &mut [Path], usable: u32, now: u64, horizon: u64) {
        let usable = || (0..MAX_PATHS).filter(move |path| usable >> path & 1 == 1);
        let meter = |paths: &[Path], path: usize| paths[path].requester.meter;
        let newest = usable().map(|path| meter(paths, path).sampled_at).max().unwrap_or(0);
        for path in usable() {
            let meter = &mut paths[path].requester.meter;
            if meter.backlog == 0 && meter.sampled_at + STALE < newest {
                *meter = Meter::default();
            }
        }
        let best = usable().filter_map(|path| meter(paths, path).rate()).fold(0.0, f64::max);
        // A short transfer is cut finer, or one path would be left with much of it at the end.
        let backlog: usize = usable().map(|path| meter(paths, path).backlog).sum();
        let all = backlog + self.waiting.iter().map(|part| part.into.len()).sum::<usize>();
        let longest = if usable().count() > 1 { (all / 8).clamp(SLICE / 4, SLICE) } else { SLICE };
        while let Some(part) = self.waiting.front_mut() {
            let bid = |path: usize| {
                let (meter, left) = (meter(paths, path), part.into.len());
                let Some(rate) = meter.rate() else {
                    return (meter.backlog == 0).then_some((0.0, path, left.min(PROBE)));
                };
                // A slice is measured only as it lands, so on a slow path several make up the horizon.
                let len = meter.brings_in(horizon / 8).min((longest as f64 * rate / best) as usize);
                let len = left.min(len.max(1).next_multiple_of(PROBE));
                Some(((meter.backlog + len) as f64 / rate, path, len))
            };
            let first = usable().filter_map(bid).min_by(|one, other| one.0.total_cmp(&other.0));
            let Some((_, path, len)) = first else { return };
            let requester = &mut paths[path].requester;
            let len = len.min(requester.meter.allowance(horizon) / PROBE * PROBE);
            if len == 0 || requester.is_full() {
                return;
            }
            requester
                .give(Part { from: part.from.take(len), into: part.into.take(len), ..*part }, now);
            (part.from, part.into) = (part.from.skip(len), part.into.skip(len));
            if part.into.len() == 0 {
                self.waiting.pop_front();
            }
        }
    }
}
