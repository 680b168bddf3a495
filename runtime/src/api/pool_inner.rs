//! Who owns which pages of the pool, and where they go when the last owner drops them.

use super::high_water::HighWater;
use crate::error::Result;
use crate::layout::{Release, ReleaseWriter, Segment};
use crate::memory::{Arena, Hints, Mapping, Notifier, PAGE, POOL, Span, prefetch_for_write};
use crate::sys::{Doorbell, ForkGuard};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// Half of a first-level cache.
const MAX_WARMED: usize = 16 << 10;

/// The part of a client that its buffers keep alive, so that any drop order is safe.
pub(super) struct PoolInner {
    pub segment: Segment,
    pub arena: Arena,
    pub high_water: HighWater,
    /// One for each ring. The first also serves for releases and for detaching.
    pub doorbells: Vec<Doorbell>,
    pub fork_guard: ForkGuard,
    pub mapping: Arc<Mapping>,
    pub hints: Hints,
    /// By a block's first page: its owners, less one.
    sharers: Box<[AtomicU32]>,
    send_pages: u32,
    /// Of the last buffer that was allocated since a ring waited. `Relaxed`: a guess.
    last_len: AtomicUsize,
    releases: ReleaseWriter,
    notifier: Notifier,
}

impl PoolInner {
    pub(super) fn new(
        segment: Segment,
        mapping: Arc<Mapping>,
        hints: Hints,
        doorbells: Vec<Doorbell>,
    ) -> Result<Self> {
        let geometry = segment.geometry;
        Ok(Self {
            arena: geometry.send_arena(),
            high_water: HighWater::new(geometry.small_start() / PAGE),
            doorbells,
            fork_guard: ForkGuard::new()?,
            mapping,
            sharers: (0..geometry.pool_len() / PAGE).map(|_| AtomicU32::new(0)).collect(),
            send_pages: (geometry.small_start() / PAGE) as u32,
            last_len: AtomicUsize::new(0),
            releases: segment.release_writer(),
            notifier: Notifier::new(hints.clone(), segment.release_hint()),
            hints,
            segment,
        })
    }

    #[inline(always)]
    pub(super) fn is_attached(&self) -> bool {
        self.fork_guard.is_parent() && !self.segment.is_stopped()
    }

    #[inline]
    pub(super) fn note_length(&self, len: usize) {
        self.last_len.store(len, Relaxed);
    }

    /// For a thread that is about to wait. A free buffer's lines lie in the cache of the peer that
    /// last read it, and filling it would wait for each, so the next one is fetched now.
    #[inline]
    pub(super) fn warm_next_buffer(&self) {
        let len = self.last_len.load(Relaxed);
        if (1..=MAX_WARMED).contains(&len) {
            self.note_length(0);
            let Some(page) = self.arena.pick_next(len.div_ceil(PAGE)) else { return };
            // SAFETY: the span is only prefetched from, while the mapping is borrowed.
            let start = unsafe { self.mapping.span(POOL) }.as_ptr().wrapping_add(page * PAGE);
            (0..len.div_ceil(64)).for_each(|nth| prefetch_for_write(start.wrapping_add(64 * nth)));
        }
    }

    #[inline]
    pub(super) fn release(&self, release: Release) {
        // A client that has detached drops buffers that peers may still be reading.
        if self.is_attached() {
            self.releases.push(release);
            if self.notifier.notify() {
                self.doorbells[0].ring();
            }
        }
    }
}

/// A counted claim on a run of pages.
pub(super) struct Block {
    pub pool: Arc<PoolInner>,
    pub page: u32,
    pub pages: u32,
}

impl Block {
    #[inline]
    pub(super) fn offset(&self) -> usize {
        self.page as usize * PAGE
    }

    /// Not to be kept beyond the block.
    #[inline]
    pub(super) fn span(&self) -> Span {
        // SAFETY: `pool` keeps the pool mapped for as long as the block lives.
        unsafe { self.pool.mapping.span(POOL) }.cut(self.offset(), self.pages as usize * PAGE)
    }

    #[inline]
    fn sharers(&self) -> &AtomicU32 {
        &self.pool.sharers[self.page as usize]
    }

    /// Whether nobody else can read or write the pages. A reactor that stopped has not said what
    /// it let go of, so then the answer is no.
    pub(super) fn is_exclusive(&self) -> bool {
        // Acquire: the other owners' accesses come before ours.
        self.sharers().load(Acquire) == 0 && !self.pool.segment.is_stopped()
    }
}

impl Clone for Block {
    #[inline]
    fn clone(&self) -> Self {
        // Relaxed: as in `Arc`, the owner that is being cloned keeps the pages alive.
        let before = self.sharers().fetch_add(1, Relaxed);
        assert!(before < u32::MAX / 2, "too many owners of one buffer");
        Self { pool: Arc::clone(&self.pool), ..*self }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // Acquire and AcqRel: every owner's accesses come before the pages are used again.
        if self.sharers().load(Acquire) != 0 {
            if self.sharers().fetch_sub(1, AcqRel) != 0 {
                return;
            }
            // Relaxed: the others left in the meantime, and freeing the pages publishes this.
            self.sharers().store(0, Relaxed);
        }
        if self.page < self.pool.send_pages {
            self.pool.arena.give(self.page as usize, self.pages as usize);
        } else {
            self.pool.release(Release::Buffer(self.page.into()));
        }
    }
}
