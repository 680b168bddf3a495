//! Owned and shared buffers of the pool.

use super::pool_inner::Block;
use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::slice;

/// A page-aligned buffer of the pool that nothing else reads or writes. It reads as a `[u8]`.
///
/// It can be sent to and dropped on any thread. A received buffer can be sent on as it is.
pub struct Buf {
    pub(super) block: Block,
    pub(super) len: u32,
}

impl Buf {
    /// Shortens the buffer to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = len.min(self.len as usize) as u32;
    }

    /// Makes the buffer read-only, so that many operations can send it at once.
    pub fn share(self) -> SharedBuf {
        SharedBuf { block: self.block, start: 0, len: self.len }
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let span = self.block.span().take(self.len as usize);
        // SAFETY: the pages are mapped and initialised. Only an operation lets a NIC or reactor
        // write them, and submitting one takes the `Buf` until they have let go.
        unsafe { slice::from_raw_parts(span.as_ptr(), span.len()) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let span = self.block.span().take(self.len as usize);
        // SAFETY: as in `deref`, and a `Buf` is its block's only owner.
        unsafe { slice::from_raw_parts_mut(span.as_ptr(), span.len()) }
    }
}

/// A read-only buffer, or part of one. Cloning it allocates and copies nothing.
#[derive(Clone)]
pub struct SharedBuf {
    pub(super) block: Block,
    pub(super) start: u32,
    pub(super) len: u32,
}

impl SharedBuf {
    /// A part of this buffer; `None` if the range is not inside it.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        let len = self.get(range.clone())?.len() as u32;
        Some(Self { block: self.block.clone(), start: self.start + range.start as u32, len })
    }

    /// Makes the buffer writable again, if this is its last owner and starts where it does.
    pub fn into_buf(self) -> Result<Buf, Self> {
        if self.start == 0 && self.block.is_exclusive() {
            Ok(Buf { block: self.block, len: self.len })
        } else {
            Err(self)
        }
    }
}

impl Deref for SharedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let span = self.block.span().cut(self.start as usize, self.len as usize);
        // SAFETY: the pages are mapped and initialised, and nothing writes a shared buffer: it
        // is refused as a destination.
        unsafe { slice::from_raw_parts(span.as_ptr(), span.len()) }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Buf({} bytes)", self.len)
    }
}

impl fmt::Debug for SharedBuf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "SharedBuf({} bytes)", self.len)
    }
}
