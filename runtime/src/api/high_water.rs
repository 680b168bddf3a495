//! How much of the send arena has ever been used.
//!
//! Counting the bytes in use would cost every allocation and every drop an atomic write. The
//! arena uses the same pages again where it can, so counting those that were ever used tells
//! nearly the same, with fragmentation included, and costs one read.

use crate::layout::Segment;
use crate::memory::PAGE;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A bit for each page. `Relaxed` throughout: a statistic.
pub(super) struct HighWater(Box<[AtomicU64]>);

impl HighWater {
    pub(super) fn new(pages: usize) -> Self {
        Self((0..pages.div_ceil(64)).map(|_| AtomicU64::new(0)).collect())
    }

    #[inline]
    pub(super) fn note(&self, mut page: usize, mut count: usize, segment: &Segment) {
        while count != 0 {
            let here = count.min(64 - page % 64);
            let (word, mask) = (&self.0[page / 64], u64::MAX >> (64 - here) << (page % 64));
            if word.load(Relaxed) & mask != mask {
                let fresh = mask & !word.fetch_or(mask, Relaxed);
                segment.raise_send_high_water(fresh.count_ones() as usize * PAGE);
            }
            (page, count) = (page + here, count - here);
        }
    }
}
