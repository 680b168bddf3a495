//! Who owns which pages of the pool, and where they go when the last owner drops them.

use super::high_water::HighWater;
use crate::error::Result;
use crate::layout::{Release, ReleaseWriter, Segment};
use crate::memory::{Arena, Mapping, PAGE, POOL, SleepFlag, Span};
use crate::sys::{Bell, Lineage};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// The part of a client that its buffers keep alive, so that any drop order is safe.
pub(super) struct Home {
    pub segment: Segment,
    pub arena: Arena,
    pub high_water: HighWater,
    /// One for each ring. The first also serves for releases and for detaching.
    pub bells: Vec<Bell>,
    pub lineage: Lineage,
    pub pool: Arc<Mapping>,
    /// By a block's first page: its owners, less one.
    sharers: Box<[AtomicU32]>,
    send_pages: u32,
    releases: ReleaseWriter,
    reactor_wants_buffers: SleepFlag,
}

impl Home {
    pub(super) fn new(segment: Segment, pool: Arc<Mapping>, bells: Vec<Bell>) -> Result<Self> {
        let geometry = segment.geometry;
        Ok(Self {
            arena: geometry.send_arena(),
            high_water: HighWater::new(geometry.small_start() / PAGE),
            bells,
            lineage: Lineage::new()?,
            pool,
            sharers: (0..geometry.pool_len() / PAGE).map(|_| AtomicU32::new(0)).collect(),
            send_pages: (geometry.small_start() / PAGE) as u32,
            releases: segment.release_writer(),
            reactor_wants_buffers: segment.reactor_wants_buffers(),
            segment,
        })
    }

    #[inline(always)]
    pub(super) fn is_attached(&self) -> bool {
        self.lineage.is_parent() && !self.segment.is_stopped()
    }

    #[inline]
    pub(super) fn release(&self, release: Release) {
        // A client that has detached drops buffers that peers may still be reading.
        if self.is_attached() {
            self.releases.push(release);
            if self.reactor_wants_buffers.needs_waking() {
                self.bells[0].ring();
            }
        }
    }
}

/// A counted claim on a run of pages.
pub(super) struct Block {
    pub home: Arc<Home>,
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
        // SAFETY: `home` keeps the pool mapped for as long as the block lives.
        unsafe { self.home.pool.span(POOL) }.cut(self.offset(), self.pages as usize * PAGE)
    }

    #[inline]
    fn sharers(&self) -> &AtomicU32 {
        &self.home.sharers[self.page as usize]
    }

    /// Whether nobody else can read or write the pages. A reactor that stopped has not said what
    /// it let go of, so then the answer is no.
    pub(super) fn is_exclusive(&self) -> bool {
        // Acquire: the other owners' accesses come before ours.
        self.sharers().load(Acquire) == 0 && !self.home.segment.is_stopped()
    }
}

impl Clone for Block {
    #[inline]
    fn clone(&self) -> Self {
        // Relaxed: as in `Arc`, the owner that is being cloned keeps the pages alive.
        let before = self.sharers().fetch_add(1, Relaxed);
        assert!(before < u32::MAX / 2, "too many owners of one buffer");
        Self { home: Arc::clone(&self.home), ..*self }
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
            // Relaxed: the others left in the meantime, and going home publishes this.
            self.sharers().store(0, Relaxed);
        }
        if self.page < self.home.send_pages {
            self.home.arena.give(self.page as usize, self.pages as usize);
        } else {
            self.home.release(Release::Buffer(self.page.into()));
        }
    }
}
