//! Getting send buffers into this core's cache before they are filled. A buffer's lines lie in the
//! cache of the shm peer that last read it, and filling it would wait for each.

use super::pool_inner::PoolInner;
use crate::memory::{PAGE, warm};
use crate::wire::REFERENCE_ABOVE;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A peer reads no shorter buffer in the pool, and longer ones would flush the cache.
const TAKEN_IN_TURN: RangeInclusive<usize> = REFERENCE_ABOVE + 1..=64 << 10;
/// The longest buffer that a wait warms: half of a first-level cache.
const MAX_WARMED: usize = 16 << 10;
/// The pages of all the buffers that one wait warms: a part of a second-level cache.
const MAX_WARMED_PAGES: usize = 32;
/// Some CPUs drop the prefetches that find their miss buffers full, so a wait makes them in bursts of
/// this many bytes, and twice.
const BURST: usize = 1 << 10;

/// Whether the buffer should take the pages that the peer has had the longest time to let go of.
#[inline(always)]
pub(super) fn is_taken_in_turn(pool: &PoolInner, len: usize) -> bool {
    TAKEN_IN_TURN.contains(&len) && pool.segment.is_pool_shared()
}

/// Takes the pages for such a buffer. A thread that never waits has no other time to warm the next.
#[inline]
pub(super) fn take_in_turn(pool: &PoolInner, len: usize) -> Option<usize> {
    let pages = len.div_ceil(PAGE);
    let page = pool.arena.take_in_turn(pages)?;
    if pool.arena.whose_turn(pages) == page + pages {
        warm(address(pool, page + pages), len);
    }
    Some(page)
}

fn address(pool: &PoolInner, page: usize) -> *const u8 {
    pool.mapping.as_ptr().wrapping_add(page * PAGE)
}

/// The buffers that were allocated since a ring waited. `Relaxed` throughout: a guess.
#[derive(Default)]
pub(super) struct Batch {
    count: AtomicUsize,
    last_len: AtomicUsize,
}

impl Batch {
    #[inline]
    pub(super) fn note(&self, len: usize) {
        self.count.store(self.count.load(Relaxed).wrapping_add(1), Relaxed);
        self.last_len.store(len, Relaxed);
    }
}

/// For a thread that is about to wait: picks the buffers for another batch like its last. If that is a
/// small part of what is `in_flight`, the wait will be short, and there is time for only one.
#[inline]
pub(super) fn next_batch(pool: &PoolInner, in_flight: usize) -> Option<ColdBuffers> {
    let (batch, len) = (pool.batch.count.load(Relaxed), pool.batch.last_len.load(Relaxed));
    if batch == 0 || !(1..=MAX_WARMED).contains(&len) {
        return None;
    }
    pool.batch.count.store(0, Relaxed);
    let pages = len.div_ceil(PAGE);
    let count = if 2 * batch > in_flight { batch.min(MAX_WARMED_PAGES / pages) } else { 1 };
    let page = match batch > 1 && is_taken_in_turn(pool, len) {
        true => pool.arena.whose_turn(pages),
        false => pool.arena.pick_next(count * pages)?,
    };
    Some(ColdBuffers { first: address(pool, page), len, count })
}

/// Free buffers of one length, side by side, that are about to be allocated.
pub(super) struct ColdBuffers {
    first: *const u8,
    len: usize,
    count: usize,
}

impl ColdBuffers {
    /// Returns whether `has_work`, which is asked between bursts, has cut it short.
    #[inline]
    pub(super) fn warm_until(self, mut has_work: impl FnMut() -> bool) -> bool {
        let Self { first, len, count } = self;
        for nth in 0..2 * count {
            let buffer = first.wrapping_add(nth % count * len.next_multiple_of(PAGE));
            for from in (0..len).step_by(BURST) {
                if nth + from != 0 && has_work() {
                    return true;
                }
                warm(buffer.wrapping_add(from), BURST.min(len - from));
            }
        }
        false
    }
}
