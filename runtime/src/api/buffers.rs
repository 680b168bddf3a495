//! What an operation sends or fills: nothing, one buffer, or a list.

use super::buf::{Buf, SharedBuf};
use super::memory::{Added, Lease, MemorySlice};
use crate::error::{Outcome, Result};
use crate::memory::{HEAP, HeapBuf, Span, copy_for_peer};
use std::slice;
use std::sync::{Arc, PoisonError};

/// One piece of a body or destination.
#[derive(Debug)]
#[non_exhaustive]
pub enum Part {
    /// A buffer of the pool.
    Buf(Buf),
    /// A read-only buffer of the pool; it cannot be a destination.
    Shared(SharedBuf),
    /// Part of memory that the application has added.
    Memory(MemorySlice),
    /// Any other bytes of the application's.
    Heap(HeapBuf),
}

impl Part {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Buf(buf) => buf.len as usize,
            Self::Shared(shared) => shared.len as usize,
            Self::Memory(slice) => slice.len as usize,
            Self::Heap(heap) => heap.range().1,
        }
    }

    /// The added memory that it lies in.
    pub(super) fn added(&self) -> Option<&Arc<Added>> {
        match self {
            Self::Buf(_) | Self::Shared(_) => None,
            Self::Memory(slice) => Some(&slice.added),
            Self::Heap(heap) => Lease::behind(heap).map(|lease| &lease.added),
        }
    }

    /// Not to be kept beyond the part, nor written unless it has been checked as a destination.
    fn span(&self) -> Span {
        match self {
            Self::Buf(buf) => buf.block.span().take(self.len()),
            Self::Shared(shared) => shared.block.span().cut(shared.start as usize, self.len()),
            Self::Memory(slice) => slice.span(),
            // SAFETY: an operation has the buffer, so no reference to it is in use.
            Self::Heap(heap) => unsafe { Span::new(heap.range().0, self.len(), HEAP) },
        }
    }

    /// The level at which it is sent, which is 0 unless it was received.
    #[inline(always)]
    pub(super) fn level_as(&self, is_reply: bool) -> u16 {
        match self {
            Self::Buf(Buf { block, .. }) | Self::Shared(SharedBuf { block, .. }) => {
                block.origin().level_as(is_reply).into()
            }
            Self::Memory(_) | Self::Heap(_) => 0,
        }
    }
}

/// A body or destination. Anything that is a [`Part`], an `Option<Buf>` or a `Vec<Part>` converts
/// into it. A list is one run of bytes to the peer, whatever its parts.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Buffers {
    /// No bytes.
    #[default]
    None,
    /// One part.
    One(Part),
    /// Up to [`MAX_PARTS`](crate::MAX_PARTS) parts. The vector comes back with its completion,
    /// so that it can be used again.
    List(Vec<Part>),
}

impl Buffers {
    #[inline(always)]
    pub(super) fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// The parts, in order.
    #[inline]
    pub fn parts(&self) -> &[Part] {
        match self {
            Self::None => &[],
            Self::One(part) => slice::from_ref(part),
            Self::List(parts) => parts,
        }
    }

    /// The bytes in all parts.
    pub fn len(&self) -> usize {
        self.parts().iter().map(Part::len).sum()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The buffer, if this is one [`Buf`]. Anything else is dropped.
    #[inline]
    pub fn into_buf(self) -> Option<Buf> {
        match self {
            Self::One(Part::Buf(buf)) => Some(buf),
            _ => None,
        }
    }

    /// The buffer, if this is one [`HeapBuf`]. Anything else is dropped.
    pub fn into_heap(self) -> Option<HeapBuf> {
        match self {
            Self::One(Part::Heap(heap)) => Some(heap),
            _ => None,
        }
    }

    /// The vector, if this was made from one. Anything else is dropped.
    pub fn into_vec(self) -> Option<Vec<u8>> {
        self.into_heap()?.into_inner().ok()
    }

    /// `into` has room for all.
    pub(super) fn copy_to(&self, mut into: Span) {
        for part in self.parts() {
            copy_for_peer(part.span(), into);
            into = into.skip(part.len());
        }
    }

    /// For a destination that has been checked. The reactor knows nothing of this use, so it has not
    /// kept a removal waiting.
    pub(super) fn fill_from(&mut self, mut from: Span) -> Result<()> {
        for part in self.parts() {
            let (bytes, added) = (from.take(part.len()), part.added());
            let is_gone = added.map(|it| it.is_gone.read().unwrap_or_else(PoisonError::into_inner));
            if let Some(added) = added.filter(|_| is_gone.as_deref() == Some(&true)) {
                return Err(added.was_removed(part.len()).with_outcome(Outcome::Unknown));
            }
            part.span().copy_from(bytes);
            from = from.skip(bytes.len());
        }
        Ok(())
    }
}

macro_rules! convert {
    ($($kind:ident($from:ty)),*) => {$(
        impl From<$from> for Part {
            #[inline]
            fn from(part: $from) -> Self {
                Self::$kind(part)
            }
        }
    )*};
}

convert!(Buf(Buf), Shared(SharedBuf), Memory(MemorySlice), Heap(HeapBuf));

macro_rules! convert_heap {
    ($($make:ident($from:ty)),*) => {$(
        impl From<$from> for HeapBuf {
            fn from(owner: $from) -> Self {
                Self::$make(owner)
            }
        }

        impl From<$from> for Part {
            fn from(owner: $from) -> Self {
                Self::Heap(owner.into())
            }
        }
    )*};
}

convert_heap!(
    new(Vec<u8>),
    new(Box<[u8]>),
    new(bytes::BytesMut),
    read_only(bytes::Bytes),
    read_only(Arc<[u8]>),
    read_only(&'static [u8])
);

impl<P: Into<Part>> From<P> for Buffers {
    #[inline]
    fn from(part: P) -> Self {
        Self::One(part.into())
    }
}

impl From<Option<Buf>> for Buffers {
    #[inline]
    fn from(buf: Option<Buf>) -> Self {
        buf.map_or(Self::None, Self::from)
    }
}

impl From<Vec<Part>> for Buffers {
    fn from(parts: Vec<Part>) -> Self {
        Self::List(parts)
    }
}
