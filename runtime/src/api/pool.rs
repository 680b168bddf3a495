//! Allocating from the send arena.

use super::buf::Buf;
use super::client::Shared;
use super::pool_inner::Block;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::PAGE;
use std::sync::Arc;

/// The longest buffer: lengths travel as 32 bits.
const MAX_LEN: usize = 1 << 31;

/// A client's send arena. Allocation is lock-free, from any thread, in whole 4 KiB pages.
#[derive(Clone)]
pub struct Pool(pub(super) Arc<Shared>);

impl Pool {
    /// A buffer of `len` bytes, holding whatever this client last left in them.
    ///
    /// [`ErrorKind::Exhausted`] means "not now": buffers come home as they are dropped and as
    /// completions are reaped. [`ErrorKind::TooLarge`] means "never".
    #[inline]
    pub fn alloc(&self, len: usize) -> Result<Buf> {
        self.take(len, false)
    }

    /// As [`Self::alloc`], but may use the room that is kept for replies, so that a client whose
    /// own requests fill the arena can still answer.
    #[inline]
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

    #[inline]
    fn take(&self, len: usize, for_reply: bool) -> Result<Buf> {
        let pool = &self.0.pool;
        let limit = pool.segment.geometry.send_general.min(MAX_LEN);
        if len > limit {
            return Err(too_large(len, limit));
        }
        self.0.check_attached()?;
        let pages = len.div_ceil(PAGE).max(1);
        let page = pool.arena.take(pages, for_reply).or_else(|| {
            self.0.reap_dropped_rings();
            pool.arena.take(pages, for_reply)
        });
        let page = page.ok_or(ErrorKind::Exhausted)? as u32;
        pool.high_water.note(page as usize, pages, &pool.segment);
        let block = Block { pool: Arc::clone(pool), page, pages: pages as u32 };
        pool.note_length(len);
        Ok(Buf { block, len: len as u32 })
    }
}

#[cold]
fn too_large(len: usize, limit: usize) -> Error {
    let remedy = "ask for less, or raise `send_bytes` (no buffer exceeds 2 GiB)";
    let detail = format!("a buffer of {len} bytes is over the limit of {limit}; {remedy}");
    Error::new(ErrorKind::TooLarge, detail)
}
