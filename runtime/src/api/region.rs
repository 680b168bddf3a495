//! A buffer that a peer may read or write.

use super::handles::{Connection, RegionHandle};
use super::home::Block;
use crate::error::{ErrorKind, Result};
use crate::layout::Release;
use crate::memory::Span;
use std::fmt;
use std::sync::atomic::AtomicU64;

/// An exposed buffer. A peer or NIC may change it at any time, so it has only copying and atomic
/// accessors. [`Op::revoke`](crate::Op::revoke) gives the [`Buf`](crate::Buf) back; dropping the
/// region revokes it too.
pub struct Region {
    pub(super) block: Block,
    pub(super) len: u32,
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
        self.len as usize
    }

    /// Copies bytes out. A write that is under way may be seen in part.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.span(offset, into.len()).map(|span| span.read(0, into))
    }

    /// Copies bytes in.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.span(offset, bytes.len()).map(|span| span.write(0, bytes))
    }

    /// The word at `offset`, a multiple of 8. Operations on it are atomic with peers'
    /// compare-and-swap and fetch-and-add.
    pub fn atomic(&self, offset: usize) -> Result<&AtomicU64> {
        let word = self.span(offset, 8)?.as_ptr().cast::<u64>();
        if !word.is_aligned() {
            return Err(ErrorKind::OutOfRange.into());
        }
        // SAFETY: aligned, and inside pages that stay mapped and lend out no plain reference
        // while `self` lives.
        Ok(unsafe { AtomicU64::from_ptr(word) })
    }

    fn span(&self, offset: usize, len: usize) -> Result<Span> {
        Ok(self.block.span().take(self.size()).get(offset, len).ok_or(ErrorKind::OutOfRange)?)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.exposure != 0 {
            self.block.home.release(Release::Region(self.exposure));
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Region({} bytes as {:#x})", self.len, self.handle.0)
    }
}
