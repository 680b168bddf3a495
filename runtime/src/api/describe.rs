//! Telling the reactor where an operation's bytes are.

use super::buffers::{Buffers, Part};
use super::memory::{Added, Lease};
use super::pool::Pool;
use super::pool_inner::{Block, PoolInner};
use super::scratch::Scratch;
use crate::error::{Error, ErrorKind, Result};
use crate::info::BulkPath;
use crate::layout::{Extent, MAX_PARTS};
use crate::memory::{HEAP, HeapBuf, POOL};
use crate::wire::MAX_SMALL;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// The longest buffer, or part of a list: lengths travel as 32 bits.
pub(super) const MAX_PART: usize = 1 << 31;

/// Bytes that are ready for an entry.
#[derive(Default)]
pub(super) struct Described {
    pub extent: Extent,
    pub is_list: bool,
    /// A list's table; or else a bounce buffer for bytes that the reactor cannot reach.
    pub kept: Option<Scratch>,
}

impl Described {
    pub(super) fn is_bounce_buffer(&self) -> bool {
        self.kept.is_some() && !self.is_list
    }

    fn of(kept: Scratch, is_list: bool) -> Self {
        Self { extent: kept.extent(), is_list, kept: Some(kept) }
    }
}

/// `level` says which reserves its [`Scratch`] may use.
pub(super) fn body(pool: &Pool, buffers: &Buffers, path: BulkPath, level: u8) -> Result<Described> {
    let len = buffers.len();
    let mut described = describe(pool, buffers, len, level)?;
    // Frames would take a copy at each end, with both reactors at work at the same moment. A peer that
    // can read the pool needs just one here.
    let is_unreadable = |part: &Part| match (path, extent(&pool.0.pool, part).map(Extent::memory)) {
        (BulkPath::Fragments, _) | (_, None | Some(POOL)) => false,
        (_, memory) => path == BulkPath::SharedPool || memory == Some(HEAP),
    };
    let is_large = (MAX_SMALL + 1..=pool.0.config.max_message).contains(&len);
    if is_large && !described.is_bounce_buffer() && buffers.parts().iter().any(is_unreadable) {
        described = pool
            .alloc_spare(len)
            .map_or(described, |buf| Described::of(Scratch::Pages(buf), false));
    }
    if let Some(bounce_buffer) = described.kept.as_ref().filter(|_| described.is_bounce_buffer()) {
        buffers.copy_to(bounce_buffer.span());
    }
    Ok(described)
}

/// No more than `most` bytes will land in it.
pub(super) fn destination(
    pool: &Pool,
    buffers: &Buffers,
    most: usize,
    level: u8,
) -> Result<Described> {
    for part in buffers.parts() {
        match part {
            Part::Buf(_) => {}
            Part::Heap(heap) if heap.is_writable() => {}
            Part::Memory(slice) => slice.added.check_writable(part.len())?,
            Part::Shared(_) | Part::Heap(_) => {
                let (len, all) = (part.len(), buffers.len());
                return Err(invalid(format_args!(
                    "{len} of the destination's {all} bytes are shared or read-only; give it writable ones"
                )));
            }
        }
    }
    if !buffers.is_empty() {
        return describe(pool, buffers, buffers.len().min(most), level);
    }
    // In an entry, no bytes mean no destination. A list of no bytes is one that nothing fits.
    let table = Scratch::for_table(pool, Extent::SIZE, level)?;
    table.span().write(0, &[0; Extent::SIZE]);
    Ok(Described::of(table, true))
}

fn describe(pool: &Pool, buffers: &Buffers, len: usize, level: u8) -> Result<Described> {
    let (inner, parts) = (&pool.0.pool, buffers.parts());
    if parts.len() > MAX_PARTS {
        return Err(too_large(
            format_args!("a list of {} parts", parts.len()),
            MAX_PARTS,
            "merge some",
        ));
    }
    // A list goes to the reactor as a table in the pool.
    let make_table = || Scratch::for_table(pool, parts.len() * Extent::SIZE, level);
    let table = (parts.len() > 1).then(make_table).transpose()?;
    let mut last = Extent::default();
    for (nth, part) in parts.iter().enumerate() {
        let Some(extent) = extent(inner, part) else {
            parts
                .iter()
                .filter(|part| extent(inner, part).is_none())
                .try_for_each(|part| check(inner, part))?;
            pool.0.warn_of_copies();
            // The copy may need all of the arena.
            drop(table);
            return Ok(Described::of(Scratch::in_arena(pool, len, level)?, false));
        };
        if let Some(table) = &table {
            table.span().write(nth * Extent::SIZE, [extent.place, extent.len.into()].as_bytes());
        }
        last = extent;
    }
    Ok(table.map_or(Described { extent: last, ..Described::default() }, |table| {
        Described::of(table, true)
    }))
}

/// As [`extent`], but `None` too if [`body`] might do better.
#[inline(always)]
pub(super) fn plain_extent(pool: &Arc<PoolInner>, part: &Part) -> Option<Extent> {
    match part {
        Part::Buf(_) | Part::Shared(_) => extent(pool, part),
        _ => extent(pool, part)
            .filter(|extent| extent.len as usize <= MAX_SMALL || extent.memory() == POOL),
    }
}

/// `None` if the part cannot be used, or the reactor cannot reach it.
#[inline(always)]
pub(super) fn extent(pool: &Arc<PoolInner>, part: &Part) -> Option<Extent> {
    match part {
        Part::Buf(buf) => own_extent(pool, &buf.block, 0, buf.len),
        Part::Shared(shared) => own_extent(pool, &shared.block, shared.start, shared.len),
        Part::Memory(slice) => added_extent(pool, &slice.added, slice.offset, slice.len as usize),
        Part::Heap(heap) => heap_extent(pool, heap),
    }
}

#[inline(always)]
pub(super) fn own_extent(
    pool: &Arc<PoolInner>,
    block: &Block,
    start: u32,
    len: u32,
) -> Option<Extent> {
    Arc::ptr_eq(pool, &block.pool)
        .then(|| Extent::new(POOL, block.offset() + start as usize, len as usize))
}

#[inline(always)]
fn added_extent(pool: &Arc<PoolInner>, added: &Added, offset: usize, len: usize) -> Option<Extent> {
    // Relaxed: the reactor checks again.
    let is_usable = added.pool.as_ptr() == Arc::as_ptr(pool) && !added.removed.load(Relaxed);
    (is_usable && added.is_reachable).then(|| Extent::new(added.name.id, offset, len))
}

#[inline(never)]
fn heap_extent(pool: &Arc<PoolInner>, heap: &HeapBuf) -> Option<Extent> {
    let (start, len) = Some(heap.range()).filter(|range| range.1 <= MAX_PART)?;
    if let Some(lease) = Lease::behind(heap) {
        return added_extent(pool, &lease.added, lease.offset, len);
    }
    let (address, mapping) = (start.expose_provenance(), &pool.mapping);
    match address
        .checked_sub(mapping.as_ptr().addr())
        .filter(|offset| offset + len <= mapping.len())
    {
        // Its owner is one of the pool's buffers.
        Some(offset) => Some(Extent::new(POOL, offset, len)),
        None => (pool.shares_heap && address < Extent::MAX_OFFSET)
            .then(|| Extent::new(HEAP, address, len)),
    }
}

/// Whether it is a `HeapBuf` whose very bytes a daemon is given.
pub(super) fn is_in_shared_memory(pool: &Arc<PoolInner>, part: &Part) -> bool {
    let is_added = part.added().is_some_and(|added| added.is_reachable);
    matches!(part, Part::Heap(heap) if is_added || heap_extent(pool, heap).is_some())
}

/// For a part that has no extent: says why, unless it is only out of the reactor's reach.
pub(super) fn check(pool: &Arc<PoolInner>, part: &Part) -> Result<()> {
    let len = part.len();
    match part.added() {
        _ if matches!(part, Part::Buf(_) | Part::Shared(_)) => Err(foreign()),
        _ if len > MAX_PART => {
            Err(too_large(format_args!("a part of {len} bytes"), MAX_PART, "split it"))
        }
        Some(added) if added.pool.as_ptr() != Arc::as_ptr(pool) => Err(foreign()),
        // Relaxed: it guards no data.
        Some(added) if added.removed.load(Relaxed) => Err(added.was_removed(len)),
        _ => Ok(()),
    }
}

pub(super) fn invalid(detail: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, detail)
}

pub(super) fn foreign() -> Error {
    invalid("the buffer or memory is another client's; use this client's own")
}

pub(super) fn too_large(what: impl std::fmt::Display, limit: usize, remedy: &str) -> Error {
    Error::new(ErrorKind::TooLarge, format_args!("{what} is over the limit of {limit}; {remedy}"))
}
