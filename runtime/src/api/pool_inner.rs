//! Who owns which pages of the pool, and where they go when the last owner drops them.

use super::alloc_line::AllocLine;
use super::buf::Buf;
use super::bytes::Lent;
use super::client::Attached;
use super::high_water::HighWater;
use super::region::LiveExposures;
use super::scratch::table_area;
use super::warming::Batch;
use crate::error::Result;
use crate::layout::{Release, ReleaseWriter, Segment};
use crate::level::{self, DEEPEST_REPLY};
use crate::memory::{Arena, Hints, Mapping, Notifier, PAGE, POOL, Pages, Span};
use crate::sys::{Clock, Doorbell, ForkGuard};
use crossbeam_utils::CachePadded;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};

/// The part of a client that its buffers keep alive, so that any drop order is safe.
pub(super) struct PoolInner {
    pub segment: Segment,
    pub arena: Arena,
    pub line: AllocLine,
    pub tables: Pages,
    pub lent: Lent,
    pub live_exposures: LiveExposures,
    high_water: HighWater,
    pub clock: Clock,
    pub grace: u64,
    /// Raised now and then for an embedded reactor, which is then to be polled. `Relaxed`: it guards
    /// no data.
    pub pulse: Arc<AtomicBool>,
    /// One for each ring. The first also serves for releases and for detaching.
    pub doorbells: Vec<Doorbell>,
    pub fork_guard: ForkGuard,
    pub mapping: Arc<Mapping>,
    pub hints: Hints,
    /// Whether the reactor is in this process.
    pub shares_heap: bool,
    /// By a block's first page: its owners, less one.
    sharers: Box<[AtomicU32]>,
    send_pages: u32,
    /// Padded, since every allocation writes it.
    pub batch: CachePadded<Batch>,
    releases: ReleaseWriter,
    notifier: Notifier,
}

impl PoolInner {
    pub(super) fn new(attached: Attached) -> Result<Self> {
        let Attached { config, segment, pool: mapping, hints, doorbells, clock, pulse, retained } =
            attached;
        let geometry = segment.geometry;
        Ok(Self {
            arena: geometry.send_arena(),
            line: AllocLine::new(geometry.send_general, config.forwarding),
            tables: table_area(),
            lent: Lent::default(),
            live_exposures: LiveExposures::new(geometry.rings, geometry.slots),
            clock,
            grace: crate::sys::nanos(config.grace),
            pulse,
            high_water: HighWater::new(geometry.small_start() / PAGE),
            doorbells,
            fork_guard: ForkGuard::new()?,
            mapping,
            sharers: (0..geometry.pool_len() / PAGE).map(|_| AtomicU32::new(0)).collect(),
            send_pages: (geometry.small_start() / PAGE) as u32,
            batch: CachePadded::default(),
            releases: segment.release_writer(),
            notifier: Notifier::new(hints.clone(), segment.release_hint()),
            hints,
            shares_heap: retained.is_some(),
            segment,
        })
    }

    #[inline(always)]
    pub(super) fn is_attached(&self) -> bool {
        self.fork_guard.is_parent() && !self.segment.is_stopped()
    }

    /// For pages that have just been taken from the send arena.
    pub(super) fn new_buf(self: &Arc<Self>, page: usize, len: usize) -> Buf {
        self.note_taken(page, len.div_ceil(PAGE).max(1));
        self.buf_at(page, len)
    }

    #[inline]
    pub(super) fn note_taken(&self, page: usize, pages: usize) {
        self.high_water.note(page, pages, &self.segment);
    }

    /// As [`Self::new_buf`], for pages that have been noted.
    #[inline(always)]
    pub(super) fn buf_at(self: &Arc<Self>, page: usize, len: usize) -> Buf {
        let pages = len.div_ceil(PAGE).max(1);
        Buf { block: Block::new(self, page as u32, pages as u32, Origin::OWN), len: len as u32 }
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

/// The message that a buffer came with, from which the level of passing it on follows: the level
/// of the call or one-way message, and above it 1 for that itself, or else its reply's level.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Origin(u8);

impl Origin {
    const OWN: Self = Self(0);
    const REQUEST: u8 = 1;

    /// `reply_level` is 0 for a small buffer, whose room nothing deeper needs.
    #[inline(always)]
    pub(super) fn new(id: u64, reply_level: Option<u8>) -> Self {
        Self(level::bits_of(id) | reply_level.unwrap_or(Self::REQUEST) << 3)
    }

    #[inline]
    pub(super) fn is_reply_in_arena(self) -> bool {
        self.0 >> 3 > Self::REQUEST
    }

    /// A reply's body goes on as a request beside the call that fetched it.
    #[inline(always)]
    pub(super) fn level_as(self, is_reply: bool) -> u8 {
        let level = (self.0 & 7).min(level::DEEPEST_REQUEST);
        match (self.0 >> 3, is_reply) {
            _ if self == Self::OWN => 0,
            (Self::REQUEST, false) => level::below(level),
            (Self::REQUEST, true) => level::answering(level),
            (_, false) => level,
            (reply_level, true) => (reply_level + 1).min(DEEPEST_REPLY),
        }
    }
}

/// A counted claim on a run of pages.
pub(super) struct Block {
    pub pool: Arc<PoolInner>,
    pub page: u32,
    /// How many pages, and in the top byte the `Origin`.
    shape: u32,
}

impl Block {
    #[inline(always)]
    pub(super) fn new(pool: &Arc<PoolInner>, page: u32, pages: u32, origin: Origin) -> Self {
        Self { pool: Arc::clone(pool), page, shape: pages | u32::from(origin.0) << 24 }
    }

    #[inline(always)]
    fn pages(&self) -> usize {
        self.shape as usize % (1 << 24)
    }

    #[inline(always)]
    pub(super) fn origin(&self) -> Origin {
        Origin((self.shape >> 24) as u8)
    }

    #[inline]
    pub(super) fn offset(&self) -> usize {
        self.page as usize * PAGE
    }

    /// Not to be kept beyond the block.
    #[inline]
    pub(super) fn span(&self) -> Span {
        // SAFETY: `pool` keeps the pool mapped for as long as the block lives.
        unsafe { self.pool.mapping.span(POOL) }.cut(self.offset(), self.pages() * PAGE)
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
    #[inline(never)]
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
            self.pool.arena.give(self.page as usize, self.pages());
            if self.pool.line.is_waiting() {
                self.pool.line.serve(&self.pool);
            }
        } else {
            self.pool.release(Release::Buffer(self.page.into()));
        }
    }
}
