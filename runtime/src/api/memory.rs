//! The application's own memory, added to a client.

use super::client::Withdrawal;
use super::describe::{MAX_PART, invalid};
use super::pool_inner::PoolInner;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{HeapBuf, Mapping, MemoryId, SharedBytes, Span};
use crate::sys::lock;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

/// Which memory ids are taken. `Relaxed` throughout: the bits guard no data of this process.
pub(super) struct MemoryIds(pub AtomicU64);

/// One of those.
pub(super) struct TakenId {
    pub id: MemoryId,
    pub ids: Arc<MemoryIds>,
    /// Whether the reactor is known not to have the id, so that it can be used again.
    pub forgotten: AtomicBool,
    /// Until its addition has a slot, and so will take the offer.
    pub withdrawal: Mutex<Option<Withdrawal>>,
}

impl Drop for TakenId {
    fn drop(&mut self) {
        if let Some(withdraw) = lock(&self.withdrawal).take() {
            withdraw();
        }
        if *self.forgotten.get_mut() {
            self.ids.0.fetch_and(!(1 << self.id), Relaxed);
        }
    }
}

/// How the bytes are reached, which their first use decides.
pub(super) enum Access {
    /// By copies and atomics, from anywhere.
    Shared,
    /// Through leases, each of which ends where this says, by where it starts.
    Leased(Mutex<BTreeMap<usize, usize>>),
}

pub(super) struct Added {
    pub name: TakenId,
    pub mapping: Arc<Mapping>,
    pub pool: Weak<PoolInner>,
    /// Whether the reactor has it. If not, its bytes travel through the pool.
    pub is_reachable: bool,
    /// From the submission of its removal on. `Relaxed`: the reactor checks again.
    pub removed: AtomicBool,
    /// From the completion of its removal on. It is read-locked while a bounce buffer is copied to it.
    pub is_gone: RwLock<bool>,
    pub access: OnceLock<Access>,
}

impl Added {
    /// Not to be kept beyond `self`, nor written if the memory is read-only.
    fn span(&self, offset: usize, len: usize) -> Result<Span> {
        self.mapping.maker().check()?;
        // SAFETY: as the callers see to.
        unsafe { self.mapping.span(self.name.id) }.get(offset, len).ok_or_else(|| {
            let size = self.mapping.len();
            let detail = format!(
                "{len} bytes at {offset} are outside the memory's {size}; name a range inside it"
            );
            Error::new(ErrorKind::OutOfRange, detail)
        })
    }

    pub(super) fn was_removed(&self, len: usize) -> Error {
        let size = self.mapping.len();
        let detail =
            format!("the {len} bytes lie in memory of {size} that was removed; add it again");
        invalid(detail)
    }

    pub(super) fn check_writable(&self, len: usize) -> Result<()> {
        if !self.mapping.backing.is_read_only {
            return Ok(());
        }
        let size = self.mapping.len();
        let detail =
            format!("{len} bytes cannot be written to read-only memory of {size}; add it writable");
        Err(invalid(detail))
    }
}

/// Memory of the application's that the runtime has registered, so that operations on verbs need not
/// copy it; see [`Op::add_memory`](crate::Op::add_memory) and its neighbours.
///
/// Its bytes are reached in one of two ways, and the first that is used rules the other out. With
/// [`Self::slice`] and the copying accessors, anybody may write them at any time. [`Self::buf`] lends
/// ranges out as plain bytes, to one holder each.
///
/// The runtime holds it until [`Op::remove_memory`](crate::Op::remove_memory) completes or the client
/// detaches.
pub struct Memory(pub(super) Arc<Added>);

impl Memory {
    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.mapping.len()
    }

    /// Whether a region of it takes [`Flush::Persistent`](crate::Flush): it is a shared mapping of a
    /// file or device on a disk.
    pub fn is_persistent(&self) -> bool {
        self.0.mapping.backing.is_persistent
    }

    /// Whether the reactor is a daemon's that cannot reach it. Its bytes are then copied through the
    /// pool, and it cannot be exposed.
    pub fn is_copied(&self) -> bool {
        !self.0.is_reachable
    }

    /// Names `len` bytes, at most 2 GiB, as a body or destination.
    pub fn slice(&self, offset: usize, len: usize) -> Result<MemorySlice> {
        self.shared_span(offset, len)?;
        let len =
            u32::try_from(len).ok().filter(|&len| len as usize <= MAX_PART).ok_or_else(|| {
                Error::new(
                    ErrorKind::TooLarge,
                    format_args!("a slice of {len} bytes is over 2 GiB; take several"),
                )
            })?;
        Ok(MemorySlice { added: Arc::clone(&self.0), offset, len })
    }

    /// Copies bytes out.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.bytes(offset, into.len()).map(|ours| ours.read(into))
    }

    /// Copies bytes in.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.check_writable(bytes.len())?;
        self.bytes(offset, bytes.len()).map(|ours| ours.write(bytes))
    }

    /// For memory that came from [`Op::add_mapping`](crate::Op::add_mapping): lends out `len` bytes at
    /// `offset`, a multiple of 8, until the buffer is dropped. No two buffers may overlap.
    pub fn buf(&self, offset: usize, len: usize) -> Result<HeapBuf> {
        let (span, leased) = (self.0.span(offset, len)?, || Access::Leased(Mutex::default()));
        let refuse =
            |why: &str| invalid(format_args!("{len} bytes at {offset} cannot be lent out: {why}"));
        if len == 0 || !offset.is_multiple_of(8) {
            return Err(refuse("ask for one or more, at a multiple of 8"));
        }
        let access = self.0.mapping.is_lent().then(|| self.0.access.get_or_init(leased));
        let Some(Access::Leased(leases)) = access else {
            return Err(refuse("others may write this memory; use `slice`"));
        };
        let mut leases = lock(leases);
        if leases.range(..offset + len).next_back().is_some_and(|(_, &end)| end > offset) {
            return Err(refuse("another buffer has some of them; drop it first"));
        }
        leases.insert(offset, offset + len);
        let lease = Lease { added: Arc::clone(&self.0), offset, span };
        Ok(if self.0.mapping.backing.is_read_only {
            HeapBuf::read_only(lease)
        } else {
            HeapBuf::new(lease)
        })
    }

    /// What [`Op::add_mapping`](crate::Op::add_mapping) was given, once it has been removed and no
    /// slice, buffer or region of it is left.
    pub fn into_mapping(self) -> Result<HeapBuf, Self> {
        let mut added = Arc::try_unwrap(self.0).map_err(Self)?;
        added.mapping = match Arc::try_unwrap(added.mapping) {
            Ok(mut mapping) => match mapping.take_lent() {
                Some(pages) => return Ok(pages),
                None => Arc::new(mapping),
            },
            Err(shared) => shared,
        };
        Err(Self(Arc::new(added)))
    }

    fn shared_span(&self, offset: usize, len: usize) -> Result<Span> {
        let span = self.0.span(offset, len)?;
        let Access::Shared = self.0.access.get_or_init(|| Access::Shared) else {
            let detail = "this memory is lent out as plain bytes; use `buf`";
            return Err(invalid(detail));
        };
        Ok(span)
    }

    fn bytes(&self, offset: usize, len: usize) -> Result<SharedBytes<'_>> {
        // SAFETY: the mapping lends out no reference, and lasts as long as `self`.
        self.shared_span(offset, len).map(|span| unsafe { SharedBytes::over(span) })
    }
}

/// A range of a [`Memory`] that nothing else may use.
pub(super) struct Lease {
    pub added: Arc<Added>,
    pub offset: usize,
    span: Span,
}

impl Lease {
    pub(super) fn behind(buf: &HeapBuf) -> Option<&Self> {
        // SAFETY: its bytes lie in the mapping.
        unsafe { buf.owner() }
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping's owner lent all its bytes, and of those this range is the lease's alone.
        unsafe { std::slice::from_raw_parts(self.span.as_ptr(), self.span.len()) }
    }
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and only a lease of writable memory is asked.
        unsafe { std::slice::from_raw_parts_mut(self.span.as_ptr(), self.span.len()) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked child may find the lock taken for good.
        if let Some(Access::Leased(leases)) =
            self.added.access.get().filter(|_| !self.added.mapping.maker().has_forked())
        {
            lock(leases).remove(&self.offset);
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

impl MemorySlice {
    /// Not to be kept beyond the slice, nor written if its memory is read-only.
    pub(super) fn span(&self) -> Span {
        // SAFETY: the slice keeps the mapping, which lends out no reference.
        unsafe { self.added.mapping.span(self.added.name.id) }
            .cut(self.offset, self.len as usize)
            .contended()
    }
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
