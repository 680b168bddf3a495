//! A message's header: as a value, and where it lies in an entry or a frame.

use crate::memory::Span;
use crate::wire::{MAX_HEADER, whole_words};
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr;
use zerocopy::IntoBytes;

/// The few bytes that travel with a message without a buffer. It reads as a `[u8]`.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub(crate) words: [u64; MAX_HEADER / 8],
    /// A byte on the wire. Here it is wide, since a wide load stalls behind the store of a byte.
    pub(crate) len: usize,
}

impl Header {
    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        let mut header = Self { len: bytes.len(), ..Self::default() };
        header.words.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(header)
    }

    pub(crate) fn from_words(words: &[u64]) -> Self {
        Self::new(words.as_bytes()).expect("the words fit a header")
    }

    #[inline]
    pub(crate) fn view(&self) -> HeaderView<'_> {
        let len = self.len.min(MAX_HEADER);
        HeaderView { start: self.words.as_ptr().cast(), len, bytes: PhantomData }
    }
}

impl Deref for Header {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.words.as_bytes()[..self.len.min(MAX_HEADER)]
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
/// copy. It is at most [`MAX_HEADER`] bytes, and can be read to the end of its last word.
#[derive(Clone, Copy)]
pub(crate) struct HeaderView<'a> {
    start: *const u8,
    len: usize,
    bytes: PhantomData<&'a [u8]>,
}

impl HeaderView<'_> {
    pub(crate) const EMPTY: Self = Self { start: ptr::dangling(), len: 0, bytes: PhantomData };

    /// The first `len` bytes of `span`; `None` if that is too long for either.
    #[inline(always)]
    pub(crate) fn of(span: Span, len: usize) -> Option<Self> {
        let view = Self { start: span.as_ptr(), len, bytes: PhantomData };
        let fits = span.len() >= MAX_HEADER || whole_words(len) <= span.len();
        (len <= MAX_HEADER && fits).then_some(view)
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// Copies its whole words, as two runs of a known length, which cost far less than a call.
    #[inline(always)]
    pub(crate) fn copy_to(self, target: Span) {
        let len = whole_words(self.len);
        // SAFETY: both constructors see to it.
        unsafe { std::hint::assert_unchecked(len <= MAX_HEADER) };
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

    #[inline(never)]
    pub(crate) fn to_header(self) -> Header {
        let mut header = Header { len: self.len, ..Header::default() };
        // SAFETY: the span ends with this call, during which the words are not borrowed.
        self.copy_to(unsafe {
            Span::new(header.words.as_mut_ptr().cast(), MAX_HEADER, Span::PRIVATE)
        });
        header
    }
}
