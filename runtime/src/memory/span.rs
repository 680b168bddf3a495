//! A range of memory that another agent (a NIC, a peer, a client) may be touching.

use super::{MemoryId, PAGE, shared_bytes};
use std::hint::cold_path;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Bytes that are only ever copied in or out, never borrowed, so that a writer elsewhere can
/// spoil their contents but nothing else. Every access is bounds-checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: *mut u8,
    len: usize,
    /// A `MemoryId`, and `CONTENDED`. A whole word, since copying a byte and its padding stalls
    /// the CPU.
    memory: usize,
}

const CONTENDED: usize = 1 << MemoryId::BITS;

// SAFETY: a span is an address range with no tie to a thread; `new` vouches for the memory.
unsafe impl Send for Span {}
// SAFETY: as above, and no method hands out a plain reference.
unsafe impl Sync for Span {}

/// A [`Span`] of a link's own memory. It fits two registers, where a span goes through the stack.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    start: NonNull<u8>,
    len: usize,
}

impl Run {
    pub(crate) const EMPTY: Self = Self { start: NonNull::<u64>::dangling().cast(), len: 0 };

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn span(self) -> Span {
        Span { start: self.start.as_ptr(), len: self.len, memory: Span::PRIVATE.into() }
    }
}

impl From<Span> for Run {
    #[inline(always)]
    fn from(span: Span) -> Self {
        debug_assert!(!span.is_contended());
        Self { start: NonNull::new(span.start).expect("a span is never null"), len: span.len }
    }
}

impl Span {
    /// Marks memory that is none of a client's mappings, such as a link's own buffers.
    pub(crate) const PRIVATE: MemoryId = MemoryId::MAX;

    pub(crate) const EMPTY: Self =
        Self { start: ptr::dangling_mut::<u64>().cast(), len: 0, memory: Self::PRIVATE as usize };

    /// # Safety
    ///
    /// The range must stay mapped, with no Rust reference to it in use, whenever this span or one
    /// cut from it is accessed. It must be writable if any of them is written.
    #[inline(always)]
    pub(crate) unsafe fn new(start: *mut u8, len: usize, memory: MemoryId) -> Self {
        Self { start, len, memory: memory.into() }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub(crate) fn memory(self) -> MemoryId {
        self.memory as MemoryId
    }

    /// The same bytes, as ones that a thread of this process may be using at the same moment.
    /// They must lie in a mapping, so that the words around them can be accessed too.
    pub(crate) fn contended(self) -> Self {
        debug_assert_ne!(self.memory(), super::HEAP);
        Self { memory: self.memory | CONTENDED, ..self }
    }

    #[inline]
    pub(crate) fn is_contended(self) -> bool {
        self.memory & CONTENDED != 0
    }

    /// The part at `offset`, for numbers that someone else chose.
    #[inline(always)]
    pub(crate) fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self {
            start: self.start.wrapping_add(offset),
            len,
            ..self
        })
    }

    /// The part at `offset`, for numbers that are already checked.
    #[inline(always)]
    pub(crate) fn cut(self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("the range lies inside the span")
    }

    /// The bytes before `offset` and the rest, for a number that someone else chose.
    #[inline(always)]
    pub(crate) fn split(self, offset: usize) -> Option<(Self, Self)> {
        let rest = Self {
            start: self.start.wrapping_add(offset),
            len: self.len.checked_sub(offset)?,
            ..self
        };
        Some((Self { len: offset, ..self }, rest))
    }

    /// Everything from `offset` on.
    #[inline(always)]
    pub(crate) fn skip(self, offset: usize) -> Self {
        self.cut(offset, self.len.saturating_sub(offset))
    }

    /// At most the first `len` bytes.
    #[inline(always)]
    pub(crate) fn take(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// Copies a value out, once: the read is volatile so that the compiler cannot fetch a field
    /// again after it was checked. `T` is a word or an array of words, and `offset` is aligned.
    #[inline(always)]
    pub(crate) fn load<T: FromBytes>(self, offset: usize) -> T {
        let source = self.cut(offset, size_of::<T>()).start.cast::<T>();
        assert!(source.is_aligned());
        // SAFETY: in bounds and aligned, mapped as `new` requires, and any bytes are a valid `T`.
        unsafe { source.read_volatile() }
    }

    #[inline(always)]
    pub(crate) fn store<T: IntoBytes + Immutable>(self, offset: usize, value: &T) {
        self.write(offset, value.as_bytes());
    }

    /// As [`Self::read`], for a value of known size.
    #[inline(always)]
    pub(crate) fn read_value<T: FromBytes>(self, offset: usize) -> T {
        // SAFETY: in bounds and mapped, and any bytes are a valid `T`.
        unsafe { self.cut(offset, size_of::<T>()).start.cast::<T>().read_unaligned() }
    }

    /// Copies out bytes that are passed on, or are checked only in the copy.
    #[inline(always)]
    pub(crate) fn read(self, offset: usize, into: &mut [u8]) {
        let source = self.cut(offset, into.len());
        // SAFETY: in bounds and mapped; `into` is a unique reference, so it is not in the span.
        unsafe { ptr::copy_nonoverlapping(source.start, into.as_mut_ptr(), into.len()) }
    }

    #[inline(always)]
    pub(crate) fn write(self, offset: usize, bytes: &[u8]) {
        let target = self.cut(offset, bytes.len());
        // SAFETY: in bounds and writable, and no reference into the span is in use.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target.start, bytes.len()) }
    }

    /// Copies all of `source` to the start of this span. A client may make the two overlap.
    #[inline(always)]
    pub(crate) fn copy_from(self, source: Self) {
        let target = self.cut(0, source.len);
        if target.is_contended() || source.is_contended() {
            return shared_bytes::copy(source, target);
        }
        // A large `Vec` starts 16 bytes into a page, and the pool's buffers at 0.
        let gap = target.start.addr().wrapping_sub(source.start.addr());
        if (1..32).contains(&(gap % PAGE)) && gap >= source.len {
            return target.copy_in_pieces(source);
        }
        // SAFETY: both ranges are in bounds and mapped, and `copy` allows an overlap.
        unsafe { ptr::copy(source.start, target.start, source.len) }
    }

    /// For a target that lies just past its source within a page. AMD's `rep movsb` is nine times slower
    /// there, and glibc uses that for all but short copies.
    #[cold]
    fn copy_in_pieces(self, source: Self) {
        const PIECE: usize = 2048;
        for offset in (0..self.len).step_by(PIECE) {
            let [from, into] = [source, self].map(|span| span.skip(offset).take(PIECE));
            // SAFETY: as in `copy_from`, which has made the two equally long.
            unsafe { ptr::copy(from.start, into.start, into.len) }
        }
    }

    /// Writes a message's header, of at most 64 bytes, and zeroes the rest of its last word. Two
    /// copies of a known length cost far less than a call.
    #[inline(always)]
    pub(crate) fn write_header(self, header: &[u8]) {
        let (len, source) = (header.len(), header.as_ptr());
        assert!(len <= 64 && len <= self.len & !7);
        let target = self.start;
        let copy_ends = |size: usize| {
            for at in [0, len - size] {
                // SAFETY: `size` is at most `len`, and both ranges are in bounds and mapped.
                unsafe { ptr::copy_nonoverlapping(source.add(at), target.add(at), size) }
            }
        };
        if !len.is_multiple_of(8) {
            cold_path();
            // SAFETY: the target's last word.
            unsafe { target.add(len & !7).write_bytes(0, 8) }
        }
        if len >= 32 {
            copy_ends(32);
        } else if len >= 16 {
            copy_ends(16);
        } else if len >= 8 {
            copy_ends(8);
        } else if len >= 4 {
            copy_ends(4);
        } else if len >= 2 {
            copy_ends(2);
        } else if len == 1 {
            copy_ends(1);
        }
    }

    /// The word at `offset`, if it is inside and aligned.
    #[inline(always)]
    pub(crate) fn try_atomic(&self, offset: usize) -> Option<&AtomicU64> {
        let word = self.get(offset, 8)?.start.cast::<u64>();
        // SAFETY: in bounds, aligned and mapped; an atomic tolerates other writers.
        word.is_aligned().then(|| unsafe { AtomicU64::from_ptr(word) })
    }

    #[inline(always)]
    pub(crate) fn atomic(&self, offset: usize) -> &AtomicU64 {
        self.try_atomic(offset).expect("the word is aligned and inside the span")
    }
}
