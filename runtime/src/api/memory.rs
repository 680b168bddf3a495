//! The application's own memory, added to a client.

use super::pool_inner::PoolInner;
use crate::error::{ErrorKind, Result};
use crate::memory::{Mapping, MemoryId, SharedBytes};
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

/// Which memory ids are taken. `Relaxed` throughout: the bits guard no data of this process.
pub(super) struct MemoryIds(pub AtomicU64);

pub(super) struct Added {
    pub id: MemoryId,
    pub mapping: Arc<Mapping>,
    pub pool: Weak<PoolInner>,
    pub ids: Arc<MemoryIds>,
    /// From the submission of its removal on. `Relaxed`: the reactor checks again.
    pub removed: AtomicBool,
    /// Whether the reactor is known not to have the id, so that it can be used again.
    pub forgotten: AtomicBool,
}

impl Drop for Added {
    fn drop(&mut self) {
        if *self.forgotten.get_mut() {
            self.ids.0.fetch_and(!(1 << self.id), Relaxed);
        }
    }
}

/// A sealed memfd, such as a guest's RAM, that operations can send from and fill; see
/// [`Op::add_memory`](crate::Op::add_memory).
///
/// Others may write it at any time, so it is only copied to and from. The runtime holds it until
/// [`Op::remove_memory`](crate::Op::remove_memory) completes or the client detaches.
pub struct Memory(pub(super) Arc<Added>);

impl Memory {
    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.mapping.len()
    }

    /// Names `len` bytes, at most 2 GiB, as a body or destination.
    pub fn slice(&self, offset: usize, len: usize) -> Result<MemorySlice> {
        self.bytes(offset, len)?;
        let len = i32::try_from(len).map_err(|_| ErrorKind::TooLarge)? as u32;
        Ok(MemorySlice { added: Arc::clone(&self.0), offset, len })
    }

    /// Copies bytes out.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.bytes(offset, into.len()).map(|ours| ours.read(into))
    }

    /// Copies bytes in.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.bytes(offset, bytes.len()).map(|ours| ours.write(bytes))
    }

    fn bytes(&self, offset: usize, len: usize) -> Result<SharedBytes<'_>> {
        self.0.mapping.maker().check()?;
        // SAFETY: the mapping is writable, lends out no reference, and lasts as long as `self`.
        unsafe {
            let span = self.0.mapping.span(self.0.id).get(offset, len);
            Ok(SharedBytes::over(span.ok_or(ErrorKind::OutOfRange)?))
        }
    }
}

/// Part of a [`Memory`].
#[derive(Clone)]
pub struct MemorySlice {
    pub(super) added: Arc<Added>,
    pub(super) offset: usize,
    pub(super) len: u32,
}

impl fmt::Debug for Memory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Memory({} bytes)", self.size())
    }
}

impl fmt::Debug for MemorySlice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "MemorySlice({} bytes at {})", self.len, self.offset)
    }
}
