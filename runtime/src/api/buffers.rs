//! What an operation sends or fills: nothing, one buffer, or a list.

use super::buf::{Buf, SharedBuf};
use super::memory::MemorySlice;
use std::slice;

/// One piece of a body or destination.
#[derive(Debug)]
#[non_exhaustive]
pub enum Part {
    /// A buffer of the pool.
    Buf(Buf),
    /// A read-only buffer of the pool; it cannot be a destination.
    Shared(SharedBuf),
    /// Part of the application's own memory.
    Memory(MemorySlice),
}

impl Part {
    #[inline]
    fn len(&self) -> usize {
        (match self {
            Self::Buf(buf) => buf.len,
            Self::Shared(shared) => shared.len,
            Self::Memory(slice) => slice.len,
        }) as usize
    }

    /// The level at which it is sent, which is 0 unless it was received.
    #[inline(always)]
    pub(super) fn level_as(&self, is_reply: bool) -> u16 {
        match self {
            Self::Buf(Buf { block, .. }) | Self::Shared(SharedBuf { block, .. }) => {
                block.origin().level_as(is_reply).into()
            }
            Self::Memory(_) => 0,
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

convert!(Buf(Buf), Shared(SharedBuf), Memory(MemorySlice));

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
