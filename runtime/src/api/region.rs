//! Bytes that a peer may read or write.

use super::buf::Buf;
use super::buffers::Buffers;
use super::handles::{Connection, RegionHandle};
use super::memory::MemorySlice;
use super::pool_inner::{Block, PoolInner};
use crate::error::{ErrorKind, Result};
use crate::excess::{Excess, Measure};
use crate::layout::Release;
use crate::level::INDEX_BITS;
use crate::memory::{SharedBytes, Span};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// A claim on a region's bytes.
#[derive(Clone)]
pub(super) enum Exposed {
    Pool(Block, u32),
    /// Behind a pointer, so that a completion is no larger for it.
    Memory(Arc<(MemorySlice, Arc<PoolInner>)>),
}

impl Exposed {
    pub(super) fn pool(&self) -> &Arc<PoolInner> {
        match self {
            Self::Pool(block, _) => &block.pool,
            Self::Memory(memory) => &memory.1,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.span().len()
    }

    /// Not to be kept beyond the claim.
    fn span(&self) -> Span {
        match self {
            Self::Pool(block, len) => block.span().take(*len as usize),
            Self::Memory(memory) => memory.0.span(),
        }
    }

    pub(super) fn check_writable(&self, len: usize) -> Result<()> {
        if let Self::Memory(memory) = self { memory.0.added.check_writable(len) } else { Ok(()) }
    }

    /// What it was made from, if this is the last claim on that.
    pub(super) fn into_buffers(self) -> Buffers {
        match self {
            Self::Memory(memory) => Arc::into_inner(memory).map_or(Buffers::None, |it| it.0.into()),
            pool => pool.into_buf().into(),
        }
    }

    /// The buffer, if this is the last claim on one.
    pub(super) fn into_buf(self) -> Option<Buf> {
        match self {
            Self::Pool(block, len) if block.is_exclusive() => Some(Buf { block, len }),
            _ => None,
        }
    }
}

/// The exposures that last until the application ends them. A region outlives its exposure, and then may
/// hold no slot or page of its own. The release queue has no room to hear of any number of those.
/// `Relaxed` mostly does: they guard no data, and a region is made only after its `begin`.
pub(super) struct LiveExposures {
    /// For each slot of each ring: an id or 0, and whether that counts in `by_ring`.
    by_slot: Box<[(AtomicU64, AtomicBool)]>,
    by_ring: Box<[AtomicUsize]>,
    slots: usize,
}

impl LiveExposures {
    pub(super) fn new(rings: usize, slots: usize) -> Self {
        // SAFETY: zeros are valid atomics. This way their pages are touched only as they are used.
        let by_slot = unsafe { Box::new_zeroed_slice(rings * slots).assume_init() };
        Self { by_slot, by_ring: (0..rings).map(|_| AtomicUsize::new(0)).collect(), slots }
    }

    /// Those that have ordinary slots.
    pub(super) fn on_ring(&self, ring: u8) -> usize {
        self.by_ring[usize::from(ring)].load(Relaxed)
    }

    pub(super) fn begin(&self, id: u64, has_ordinary_slot: bool) {
        let index = id as usize % (1 << INDEX_BITS);
        self.by_ring[index / self.slots].fetch_add(has_ordinary_slot.into(), Relaxed);
        self.by_slot[index].1.store(has_ordinary_slot, Relaxed);
        self.by_slot[index].0.store(id, Relaxed);
    }

    /// Returns whether it was live.
    pub(super) fn end(&self, id: u64) -> bool {
        let index = id as usize % (1 << INDEX_BITS);
        let (live, counts) = &self.by_slot[index];
        // Read first, since the slot may be used again once this has ended it. `AcqRel` keeps it first.
        let counts = counts.load(Relaxed);
        let was_live = id != 0 && live.compare_exchange(id, 0, AcqRel, Acquire).is_ok();
        self.by_ring[index / self.slots].fetch_sub((was_live && counts).into(), Relaxed);
        was_live
    }

    pub(super) fn end_in_slot(&self, ring: u8, slot: u16) {
        self.end(self.by_slot[usize::from(ring) * self.slots + usize::from(slot)].0.load(Acquire));
    }
}

/// An exposed buffer, or slice of added memory. A peer or NIC may change it at any time, so it has
/// only copying and atomic accessors. [`Op::revoke`](crate::Op::revoke) gives a [`Buf`](crate::Buf)
/// back; dropping the region revokes it too.
pub struct Region {
    pub(super) bytes: Exposed,
    pub(super) connection: Connection,
    pub(super) handle: RegionHandle,
    /// The id of the operation that exposed it; 0 once a revoke is submitted.
    pub(super) exposure: u64,
}

impl Region {
    /// What the peer calls it.
    pub fn handle(&self) -> RegionHandle {
        self.handle
    }

    /// The connection that it is exposed on.
    pub fn connection(&self) -> Connection {
        self.connection
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Copies bytes out. A write that is under way may be seen in part.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.bytes(offset, into.len()).map(|ours| ours.read(into))
    }

    /// Copies bytes in.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.bytes.check_writable(bytes.len())?;
        self.bytes(offset, bytes.len()).map(|ours| ours.write(bytes))
    }

    /// The word at `offset`, a multiple of 8. Operations on it are atomic with peers'
    /// compare-and-swap and fetch-and-add.
    pub fn atomic(&self, offset: usize) -> Result<&AtomicU64> {
        self.bytes.check_writable(8)?;
        let word = self.span(offset, 8)?.as_ptr().cast::<u64>();
        if !word.is_aligned() {
            return Err(ErrorKind::OutOfRange.into());
        }
        // SAFETY: aligned, and inside writable pages that stay mapped and lend out no plain reference
        // while `self` lives.
        Ok(unsafe { AtomicU64::from_ptr(word) })
    }

    fn bytes(&self, offset: usize, len: usize) -> Result<SharedBytes<'_>> {
        // SAFETY: the pages stay mapped and lend out no plain reference while `self` lives.
        self.span(offset, len).map(|span| unsafe { SharedBytes::over(span) })
    }

    fn span(&self, offset: usize, len: usize) -> Result<Span> {
        self.bytes.pool().mapping.maker().check()?;
        let outside = || Excess::new(Measure::Range, offset.saturating_add(len), self.size(), 0);
        Ok(self.bytes.span().get(offset, len).ok_or_else(outside)?)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let (pool, exposure) = (self.bytes.pool(), self.exposure);
        if pool.live_exposures.end(exposure) {
            pool.release(Release::Region(exposure));
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Region({} bytes as {:#x})", self.size(), self.handle.0)
    }
}
