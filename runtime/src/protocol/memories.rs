//! A client's mappings, and the checked view of the buffers that its operations name.

use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Extent, MAX_PARTS};
use crate::memory::{HEAP, MAX_MEMORIES, Mapping, MemoryId, POOL, Span};
use std::sync::Arc;

/// A body or destination that has passed its check.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    /// The bytes, or a table of extents.
    span: Span,
    pub len: usize,
    /// For a table, a bit for each memory that it named and for its own; otherwise 0.
    listed: u64,
}

impl Default for Buffers {
    fn default() -> Self {
        Self::of(Span::EMPTY)
    }
}

impl Buffers {
    pub(super) fn of(span: Span) -> Self {
        Self { span, len: span.len(), listed: 0 }
    }

    /// A bit for each memory that these lie in.
    pub(super) fn memories(&self) -> u64 {
        self.listed | 1_u64.checked_shl(self.span.memory().into()).unwrap_or(0)
    }

    /// A table is read afresh, so this holds only until a client rewrites it.
    pub(super) fn all_memories(&self, mut test: impl FnMut(MemoryId) -> bool) -> bool {
        match self.contiguous() {
            Some(span) => test(span.memory()),
            None => rows_of(self.span).all(|extent| test(extent.memory())),
        }
    }

    pub(super) fn parts(&self) -> usize {
        if self.listed == 0 { 1 } else { self.span.len() / Extent::SIZE }
    }

    /// The bytes, unless they are a list.
    #[inline]
    pub(super) fn contiguous(&self) -> Option<Span> {
        (self.listed == 0).then_some(self.span)
    }
}

pub(crate) struct Memories {
    spans: [Span; MAX_MEMORIES],
    /// A bit for each memory that new operations may name.
    open: u64,
    /// A bit for each that cannot be written.
    read_only: u64,
    trusts_addresses: bool,
    mappings: [Option<Arc<Mapping>>; MAX_MEMORIES],
}

impl Memories {
    pub(super) fn new(pool: &Arc<Mapping>) -> Self {
        let mappings = [const { None }; MAX_MEMORIES];
        let spans = [Span::EMPTY; MAX_MEMORIES];
        let mut memories = Self { spans, open: 0, read_only: 0, trusts_addresses: false, mappings };
        memories.add(POOL, Arc::clone(pool));
        memories
    }

    /// Lets operations name any bytes of the process.
    ///
    /// # Safety
    ///
    /// What an entry or its table names must be as `Span::new` asks, until its operation is free.
    pub(crate) unsafe fn trust_addresses(&mut self) {
        self.trusts_addresses = true;
    }

    pub(super) fn are_writable(&self, buffers: &Buffers) -> bool {
        buffers.memories() & self.read_only == 0
    }

    pub(super) fn mapping(&self, id: MemoryId) -> Option<&Arc<Mapping>> {
        self.mappings.get(usize::from(id))?.as_ref()
    }

    pub(crate) fn add(&mut self, id: MemoryId, mapping: Arc<Mapping>) {
        // SAFETY: the mapping is kept here until `remove`, which waits for the last operation
        // that uses it.
        let span = unsafe { mapping.span(id) };
        // The application may write added memory while an operation is using it.
        self.spans[usize::from(id)] = if id == POOL { span } else { span.contended() };
        self.read_only =
            self.read_only & !(1 << id) | u64::from(mapping.backing.is_read_only) << id;
        self.mappings[usize::from(id)] = Some(mapping);
        self.open |= 1 << id;
    }

    /// Refuses new uses; returns whether it was open.
    pub(crate) fn close(&mut self, id: MemoryId) -> bool {
        let was_open = self.open >> id & 1 != 0;
        self.open &= !(1 << id);
        was_open
    }

    /// No operation may be using it.
    pub(crate) fn remove(&mut self, id: MemoryId) -> Option<Arc<Mapping>> {
        self.spans[usize::from(id)] = Span::EMPTY;
        self.mappings[usize::from(id)].take()
    }

    pub(super) fn pool(&self) -> Span {
        self.spans[usize::from(POOL)]
    }

    #[inline]
    fn resolve(&self, extent: Extent, among: u64) -> Option<Span> {
        let Some(all) = self.spans.get(usize::from(extent.memory())) else {
            std::hint::cold_path();
            let start = std::ptr::with_exposed_provenance_mut(extent.offset());
            // SAFETY: as `trust_addresses` was promised.
            let span = || unsafe { Span::new(start, extent.len as usize, HEAP) };
            return (extent.memory() == HEAP && self.trusts_addresses).then(span);
        };
        (among >> extent.memory() & 1 != 0)
            .then_some(all.get(extent.offset(), extent.len as usize)?)
    }

    #[inline]
    fn resolve_open(&self, extent: Extent) -> Option<Span> {
        self.resolve(extent, self.open)
    }

    #[inline(always)]
    pub(super) fn check(&self, extent: Extent, is_list: bool) -> Option<Buffers> {
        let span = self.resolve_open(extent)?;
        let (len, listed) = if is_list { self.check_list(span)? } else { (span.len(), 0) };
        Some(Buffers { span, len, listed })
    }

    /// Returns its length, and the memories that it names.
    #[cold]
    fn check_list(&self, table: Span) -> Option<(usize, u64)> {
        let rows = table.len() / Extent::SIZE;
        if !(1..=MAX_PARTS).contains(&rows)
            || table.memory() != POOL
            || table.try_atomic(0).is_none()
        {
            return None;
        }
        let (mut len, mut listed) = (0, 1 << POOL);
        for extent in rows_of(table) {
            len += self.resolve_open(extent)?.len();
            listed |= 1_u64.checked_shl(extent.memory().into()).unwrap_or(0);
        }
        Some((len, listed))
    }

    /// Where the bytes lie in the pool, if they are one run of it.
    #[inline]
    pub(super) fn offset_in_pool(&self, buffers: &Buffers) -> Option<u64> {
        let span = buffers.contiguous().filter(|span| span.memory() == POOL)?;
        Some((span.as_ptr().addr() - self.pool().as_ptr().addr()) as u64)
    }

    /// The bytes from `offset`, which is below their length, to the end of that part.
    ///
    /// A table stays in the client's memory, so each row is copied and checked again at each use.
    pub(super) fn part_at(&self, buffers: &Buffers, mut offset: usize) -> Result<Span> {
        if let Some(span) = buffers.contiguous() {
            return Ok(span.skip(offset));
        }
        let left = buffers.len - offset;
        for extent in rows_of(buffers.span) {
            match offset.checked_sub(extent.len as usize) {
                Some(further) => offset = further,
                None => match self.resolve(extent, buffers.listed) {
                    Some(part) => return Ok(part.skip(offset).take(left)),
                    None => break,
                },
            }
        }
        Err(Error::new(ErrorKind::InvalidInput, "a list changed while its operation was under way"))
    }

    /// Calls `visit` with each part of the first `len` bytes, and its offset.
    #[inline]
    fn each_part(&self, buffers: &Buffers, len: usize, visit: impl Fn(usize, Span)) -> Result<()> {
        let mut done = 0;
        while done < len {
            let part = self.part_at(buffers, done)?.take(len - done);
            visit(done, part);
            done += part.len();
        }
        Ok(())
    }

    /// `into` is as long as `from`.
    pub(super) fn gather(&self, from: &Buffers, into: Span) -> Result<()> {
        self.each_part(from, from.len, |offset, part| into.skip(offset).copy_from(part))
    }

    /// `from` is no longer than `into`.
    pub(super) fn scatter(&self, from: Span, into: &Buffers) -> Result<()> {
        self.each_part(into, from.len(), |offset, part| {
            part.copy_from(from.cut(offset, part.len()))
        })
    }
}

fn rows_of(table: Span) -> impl Iterator<Item = Extent> {
    (0..table.len() / Extent::SIZE).map(move |row| {
        let [place, len] = table.load::<[u64; 2]>(row * Extent::SIZE);
        Extent { place, len: len as u32 }
    })
}
