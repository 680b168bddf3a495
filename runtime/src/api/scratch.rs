//! Bytes of the pool that the library takes for one operation: a list's table, an address, or a bounce buffer.
//!
//! Tables and addresses have an area of their own. In the send arena, each would take a page from the reserve
//! of some reply or forwarded request that its operation may be waiting for.

use super::buf::Buf;
use super::pool::Pool;
use super::pool_inner::PoolInner;
use crate::error::Result;
use crate::layout::{Extent, TABLES_LEN};
use crate::level::DEEPEST_REPLY;
use crate::memory::{PAGE, POOL, Pages, Span};
use std::sync::Arc;

const LINE: usize = 64;
/// What each level has beyond the one before: enough for the longest body and destination.
const RESERVED_LINES: usize = 2 * PAGE / LINE;

/// Which lines of that area are taken. It counts each as a page.
pub(super) fn table_area() -> Pages {
    Pages::new(0, TABLES_LEN / LINE * PAGE)
}

pub(super) enum Scratch {
    Lines(Lines),
    Pages(Buf),
}

pub(super) struct Lines {
    pool: Arc<PoolInner>,
    first: u32,
    len: u32,
}

fn lines(len: usize) -> usize {
    len.div_ceil(LINE).max(1)
}

impl Scratch {
    /// For up to a page, and an operation of that `level`. Once its part of their area is full, it takes a
    /// page of the arena. That passes the allocations which wait, since they may be waiting for it.
    pub(super) fn for_table(pool: &Pool, len: usize, level: u8) -> Result<Self> {
        let inner = &pool.0.pool;
        let limit = inner.tables.len() - usize::from(DEEPEST_REPLY - level) * RESERVED_LINES;
        if let Some(first) = inner.tables.take_under(lines(len), limit) {
            let pool = Arc::clone(inner);
            return Ok(Self::Lines(Lines { pool, first: first as u32, len: len as u32 }));
        }
        match inner.arena.general.take(1) {
            Some(page) => Ok(Self::Pages(inner.new_buf(page, len))),
            None => Self::in_arena(pool, len, level),
        }
    }

    /// The deepest `level` may use the room that is kept for replies.
    pub(super) fn in_arena(pool: &Pool, len: usize, level: u8) -> Result<Self> {
        if level == DEEPEST_REPLY { pool.alloc_reply(len) } else { pool.alloc(len) }
            .map(Self::Pages)
    }

    fn place(&self) -> (&PoolInner, usize, usize) {
        match self {
            Self::Lines(Lines { pool, first, len }) => {
                let offset = pool.segment.geometry.tables_start() + *first as usize * LINE;
                (pool, offset, *len as usize)
            }
            Self::Pages(buf) => (&buf.block.pool, buf.block.offset(), buf.len()),
        }
    }

    pub(super) fn extent(&self) -> Extent {
        let (_, offset, len) = self.place();
        Extent::new(POOL, offset, len)
    }

    /// Not to be kept beyond `self`.
    pub(super) fn span(&self) -> Span {
        let (pool, offset, len) = self.place();
        // SAFETY: `self` keeps the pool mapped.
        unsafe { pool.mapping.span(POOL) }.cut(offset, len)
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        self.pool.tables.give(self.first as usize, lines(self.len as usize));
    }
}
