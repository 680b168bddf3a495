//! Allocating from the send arena.

use super::buf::Buf;
use super::client::Shared;
use super::describe::{MAX_PART, too_large};
use super::warming;
use crate::error::{Error, Result};
use crate::excess::{Excess, Measure};
use crate::memory::{PAGE, Pages};
use std::sync::Arc;

/// A client's send arena. Allocation is lock-free, from any thread, in whole 4 KiB pages.
#[derive(Clone)]
pub struct Pool(pub(super) Arc<Shared>);

impl Pool {
    /// A buffer of `len` bytes, holding whatever this client last left in them.
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted) means "not now": buffers come home as they are dropped
    /// and as completions are reaped, and go first to any [`Op::alloc`](crate::Op::alloc) that waits,
    /// unless only scattered buffers hold that up.
    /// Some come home with no completion, so wait with that operation, not with `wait` alone.
    /// [`TooLarge`](crate::ErrorKind::TooLarge) means "never".
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Buf> {
        self.take(len, false)
    }

    /// As [`Self::alloc`], but may use the room that is kept for replies, so that a client whose
    /// own requests fill the arena can still answer.
    #[inline(always)]
    pub fn alloc_reply(&self, len: usize) -> Result<Buf> {
        self.take(len, true)
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn copy(&self, bytes: &[u8]) -> Result<Buf> {
        let mut buf = self.alloc(bytes.len())?;
        buf.copy_from_slice(bytes);
        Ok(buf)
    }

    /// The bytes of the send arena that are allocated now.
    pub fn in_use(&self) -> usize {
        self.0.pool.arena.pages_in_use() * PAGE
    }

    /// Whether the pool lies in huge pages.
    pub fn has_huge_pages(&self) -> bool {
        self.0.pool.mapping.has_huge_pages()
    }

    /// Whether a [`HeapBuf`](crate::HeapBuf) is copied through the send arena, since the reactor is a
    /// daemon's. Submitting one can then fail as [`Self::alloc`] does.
    pub fn copies_heap(&self) -> bool {
        !self.0.pool.shares_heap
    }

    #[inline]
    fn longest(&self) -> usize {
        self.0.pool.segment.geometry.send_general.min(MAX_PART)
    }

    pub(crate) fn check_length(&self, len: usize) -> Result<()> {
        let remedy = "ask for less, or raise `send_bytes` (no buffer exceeds 2 GiB)";
        match self.longest() {
            limit if len > limit => {
                Err(too_large(format_args!("a buffer of {len} bytes"), limit, remedy))
            }
            _ => Ok(()),
        }
    }

    /// The buffer is made in its caller: one that a call had just written could not be moved on at once.
    #[inline(always)]
    fn take(&self, len: usize, for_reply: bool) -> Result<Buf> {
        match self.take_pages(len, for_reply) {
            Some(page) => Ok(self.0.pool.buf_at(page, len)),
            None => Err(self.why_not(len, for_reply)),
        }
    }

    #[inline(never)]
    fn take_pages(&self, len: usize, for_reply: bool) -> Option<usize> {
        let (pool, pages) = (&self.0.pool, len.div_ceil(PAGE).max(1));
        if len > self.longest() || !pool.is_attached() {
            return None;
        }
        let page = match pool.line.is_waiting() {
            true => None,
            false if warming::is_taken_in_turn(pool, len) => warming::take_in_turn(pool, len),
            false => pool.arena.general.take(pages),
        };
        let page = page.or_else(|| self.take_when_short(pages, for_reply));
        pool.line.follow_take(pool, pages);
        let page = page?;
        pool.note_taken(page, pages);
        pool.batch.note(len);
        Some(page)
    }

    /// For what is merely quicker with a buffer: only from the first half of the arena, and only while
    /// nothing waits.
    pub(super) fn alloc_spare(&self, len: usize) -> Option<Buf> {
        let (pool, general) = (&self.0.pool, &self.0.pool.arena.general);
        let page = (!pool.line.is_waiting())
            .then(|| general.take_under(len.div_ceil(PAGE), general.len() / 2));
        pool.line.follow_take(pool, len.div_ceil(PAGE));
        Some(pool.new_buf(page??, len))
    }

    #[cold]
    fn why_not(&self, len: usize, for_reply: bool) -> Error {
        if let Err(error) = self.check_length(len).and_then(|()| self.0.check_attached()) {
            return error;
        }
        let arena = &self.0.pool.arena;
        let parts = &[&arena.general, &arena.reserve][..1 + usize::from(for_reply)];
        let kib = |pages: fn(&Pages) -> usize| parts.iter().map(|it| pages(it) * PAGE / 1024).sum();
        let measure = if for_reply { Measure::ReplyArena } else { Measure::SendArena };
        Excess::new(measure, len, kib(Pages::len), kib(Pages::in_use)).into()
    }

    /// A reply may pass the allocations that wait once its own room is gone, and others only as the line allows.
    #[cold]
    fn take_when_short(&self, pages: usize, for_reply: bool) -> Option<usize> {
        self.0.reap_dropped_rings();
        let (arena, is_waiting) = (&self.0.pool.arena, self.0.pool.line.is_waiting());
        match (is_waiting, for_reply) {
            (false, _) => arena.take(pages, for_reply),
            (true, true) => arena.reserve.take(pages).or_else(|| arena.general.take(pages)),
            (true, false) => self.0.pool.line.take_in_passing(&self.0.pool, pages),
        }
    }
}
