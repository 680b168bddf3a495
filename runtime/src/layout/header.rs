//! A message's header: as a value, and where it lies in an entry or a frame.

use crate::memory::Span;
use crate::wire::{LONGEST_HEADER, MAX_HEADER, whole_words};
use std::fmt;
use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, offset_of};
use std::ops::Deref;
use std::{ptr, slice};
use zerocopy::IntoBytes;

/// 16 bytes that one instruction moves.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Vector = u128;

/// The few bytes that travel with a message without a buffer. It reads as a `[u8]`.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Header {
    /// A byte in a queue. Here it is wide, since a wide load stalls behind the store of a byte.
    pub(crate) len: usize,
    /// Aligns the words, since a wide store that crosses a page takes tens of cycles.
    _gap: u64,
    pub(crate) words: [u64; MAX_HEADER / 8],
    /// Written as far as the word that `len` ends in, so a short header never pays for it.
    tail: [MaybeUninit<Vector>; (LONGEST_HEADER - MAX_HEADER) / 16],
}

impl Default for Header {
    #[inline(always)]
    fn default() -> Self {
        Self { len: 0, _gap: 0, words: [0; MAX_HEADER / 8], tail: [MaybeUninit::uninit(); _] }
    }
}

impl Header {
    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        let mut header = Self { len: bytes.len(), ..Self::default() };
        let room = header.room().get(0, whole_words(bytes.len()))?;
        if bytes.len() > MAX_HEADER {
            room.store(room.len() - 8, &0_u64);
        }
        room.write(0, bytes);
        Some(header)
    }

    pub(crate) fn from_words(words: &[u64]) -> Self {
        Self::new(words.as_bytes()).expect("the words fit a header")
    }

    /// The first `len` bytes of `words`.
    #[inline(always)]
    pub(crate) fn short_of(len: usize, words: [u64; MAX_HEADER / 8]) -> Self {
        Self { len: len.min(MAX_HEADER), words, ..Self::default() }
    }

    /// A copy of one that is not long, which leaves the tail alone.
    #[inline(always)]
    pub(crate) fn short(&self) -> Self {
        Self::short_of(self.len, self.words)
    }

    /// A copy whose tail is many values and not one block, so that a caller who also has short
    /// headers does not copy the block with each move of those.
    #[inline(always)]
    pub(crate) fn in_pieces(&self) -> Self {
        Self { tail: self.tail.map(black_box), ..*self }
    }

    /// To be written before the header is next used.
    fn room(&mut self) -> Span {
        let start = ptr::from_mut(self).cast::<u8>().wrapping_add(offset_of!(Self, words));
        // SAFETY: the tail follows the words, and callers borrow neither while they use the span.
        unsafe { Span::new(start, LONGEST_HEADER, Span::PRIVATE) }
    }

    #[inline]
    pub(crate) fn view(&self) -> HeaderView<'_> {
        let start = ptr::from_ref(self).cast::<u8>().wrapping_add(offset_of!(Self, words));
        HeaderView { start, len: self.len.min(LONGEST_HEADER), bytes: PhantomData }
    }
}

impl Deref for Header {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let HeaderView { start, len, .. } = self.view();
        // SAFETY: inside the header, whose bytes are written up to its length.
        unsafe { slice::from_raw_parts(start, len) }
    }
}

impl AsRef<[u8]> for Header {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Header {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Header(\"{}\")", self.escape_ascii())
    }
}

/// A header that is still where it was written, so that it moves between entry and frame in one
/// copy. It is at most [`LONGEST_HEADER`] bytes, and can be read to the end of its last word.
#[derive(Clone, Copy)]
pub(crate) struct HeaderView<'a> {
    start: *const u8,
    len: usize,
    bytes: PhantomData<&'a [u8]>,
}

impl HeaderView<'_> {
    pub(crate) const EMPTY: Self = Self { start: ptr::dangling(), len: 0, bytes: PhantomData };

    /// The first `len` bytes of `span`; `None` if that is too long for it, or over `limit`. Where the
    /// limit is a constant, all code for longer headers is compiled out.
    #[inline(always)]
    pub(crate) fn of(span: Span, len: usize, limit: usize) -> Option<Self> {
        let (view, limit) =
            (Self { start: span.as_ptr(), len, bytes: PhantomData }, limit.min(LONGEST_HEADER));
        let fits = span.len() >= limit.next_multiple_of(8) || whole_words(len) <= span.len();
        (len <= limit && fits).then_some(view)
    }

    /// Whether it is too long for an entry of a queue.
    #[inline(always)]
    pub(crate) fn is_long(self) -> bool {
        self.len > MAX_HEADER
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// Copies its whole words, as two runs of a known length, which cost far less than a call.
    #[inline(always)]
    pub(crate) fn copy_to(self, target: Span) {
        if self.is_long() {
            return self.copy_long_to(target);
        }
        let len = whole_words(self.len);
        let target = target.cut(0, len).as_ptr();
        let copy_ends = |size: usize| {
            for at in [0, len - size] {
                // SAFETY: `size` is at most `len`, and both ranges are mapped for `len` bytes.
                unsafe { ptr::copy(self.start.add(at), target.add(at), size) }
            }
        };
        match len {
            33.. => copy_ends(32),
            17.. => copy_ends(16),
            1.. => copy_ends(8),
            0 => {}
        }
    }

    #[cold]
    fn copy_long_to(self, target: Span) {
        let target = target.cut(0, whole_words(self.len));
        // SAFETY: both ranges are mapped for that many bytes.
        unsafe { ptr::copy(self.start, target.as_ptr(), target.len()) }
    }

    #[inline(never)]
    pub(crate) fn to_header(self) -> Header {
        let mut header = Header { len: self.len, ..Header::default() };
        self.copy_to(header.room());
        header
    }
}
