//! A single-producer, single-consumer queue of 128-byte entries.
//!
//! Each entry carries a stamp that changes from lap to lap, so an entry without a header crosses
//! between cores as one cache line, with no shared index. The consumer never reports its place:
//! the sides bound what is in flight by other means (see `Geometry`), and a side that breaks
//! those bounds overwrites nothing but its own entries.
//!
//! A header that is too long for its entry lies in a second array, at the same place. A bit of the
//! entry says so, and its length then counts from `MAX_HEADER`.

use super::entry::{Fields, LONG_HEADER, cqe_flags};
#[cfg(any(test, fuzzing))]
use super::header::Header;
use super::header::HeaderView;
use crate::memory::{Span, Watch, Word, Words, prefetch_for_write};
use crate::wire::{LONGEST_HEADER, MAX_HEADER};
use std::hint::cold_path;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(super) const ENTRY_WORDS: usize = 16;

/// In entries: about as many as are written while a line crosses between distant cores.
const PREFETCH_AHEAD: usize = 8;

type Entry<W> = [W; ENTRY_WORDS];

/// The entries stay mapped for as long as the words that it was made from.
struct Cursor<W> {
    next: NonNull<Entry<W>>,
    all: Range<NonNull<Entry<W>>>,
    /// 1 and 2 in turn; fresh memory has 0.
    stamp: u8,
    /// Empty unless `max_header` allows any.
    long_headers: Span,
}

// SAFETY: these are shared references to atomics in all but their lifetime.
unsafe impl<W: Word> Send for Cursor<W> {}
// SAFETY: as above.
unsafe impl<W: Word> Send for Unstamped<W> {}
// SAFETY: as above.
unsafe impl<W: Word> Sync for Cursor<W> {}
// SAFETY: as above.
unsafe impl<W: Word> Sync for Unstamped<W> {}

impl<W: Word> Cursor<W> {
    fn new(words: Words<W>) -> Self {
        let (entries @ [_, ..], []) = words.as_chunks::<ENTRY_WORDS>() else {
            panic!("a queue is whole entries")
        };
        let start = NonNull::from(entries).cast();
        // SAFETY: just past the last entry.
        let all = start..unsafe { start.add(entries.len()) };
        Self { next: start, all, stamp: 1, long_headers: Span::EMPTY }
    }

    #[inline(always)]
    fn entry(&self) -> &Entry<W> {
        // SAFETY: `advance` stays on the entries.
        unsafe { self.next.as_ref() }
    }

    fn len(&self) -> usize {
        (self.all.end.addr().get() - self.all.start.addr().get()) / size_of::<Entry<W>>()
    }

    fn place(&self) -> usize {
        (self.next.addr().get() - self.all.start.addr().get()) / size_of::<Entry<W>>()
    }

    #[inline(always)]
    fn advance(&mut self) {
        // SAFETY: at most just past the last entry.
        self.next = unsafe { self.next.add(1) };
        if self.next == self.all.end {
            cold_path();
            (self.next, self.stamp) = (self.all.start, self.stamp ^ 3);
        }
    }
}

pub(crate) struct Producer<W = AtomicU64>(Cursor<W>);

/// An entry that lacks only its stamp, and so hides those after it too. A consumer that keeps up
/// takes every line from its producer as it is written; behind this, a batch is written in peace.
pub(crate) struct Unstamped<W = AtomicU64> {
    place: NonNull<W>,
    first: u64,
}

impl<W: Word> Unstamped<W> {
    #[inline(always)]
    pub(crate) fn stamp(self) {
        // SAFETY: a word of the queue, which is mapped for as long as its producer is used.
        // Release: whoever sees the stamp sees the entry and the buffers that it names.
        unsafe { self.place.as_ref() }.store(self.first, Release);
    }
}

impl<W: Word> Producer<W> {
    pub(crate) fn new(words: Words<W>) -> Self {
        Self(Cursor::new(words))
    }

    /// A whole entry, word by word, as loom needs it.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn push(&mut self, fields: Fields, header: &Header) {
        if header.len != 0 {
            let words = &self.0.entry()[8..];
            // Relaxed: the stamp publishes them.
            words.iter().zip(header.words).for_each(|(to, word)| to.store(word, Relaxed));
        }
        self.write(&fields, header.len as u8).stamp();
    }

    /// Copies out the entries from the consumer's `place` on, as they are now. It may have changed them.
    pub(crate) fn read_back(&self, place: usize) -> impl Iterator<Item = Fields> + use<W> {
        let (start, len) = (self.0.all.start, self.0.len());
        let place = place % len;
        (0..(self.0.place() + len - place) % len).map(move |nth| {
            // SAFETY: one of the entries, which are mapped for as long as the producer is used.
            let entry = unsafe { start.add((place + nth) % len).as_ref() };
            // Relaxed: this side wrote them.
            std::array::from_fn(|word| entry[word].load(Relaxed))
        })
    }

    /// Sets a word of the next entry that its `fields` will leave out.
    pub(crate) fn set_word(&mut self, at: usize, word: u64) {
        // Relaxed: the stamp publishes it.
        self.0.entry()[at].store(word, Relaxed);
    }

    /// Words that `fields` leaves out keep their old contents.
    #[inline(always)]
    fn write(&mut self, fields: &[u64], header_len: u8) -> Unstamped<W> {
        let entry = self.0.entry();
        for at in 1..fields.len() {
            // Relaxed: the stamp publishes them.
            entry[at].store(fields[at], Relaxed);
        }
        let first = fields[0] | u64::from(header_len) << 8 | u64::from(self.0.stamp);
        let place = NonNull::from(&entry[0]);
        self.0.advance();
        Unstamped { place, first }
    }
}

impl Cursor<AtomicU64> {
    #[inline(always)]
    fn header(&self) -> Span {
        let words = &self.entry()[8..];
        // SAFETY: these are atomics, which may be written through a shared reference, and they
        // stay mapped for as long as the queue's span.
        unsafe { Span::new(words.as_ptr().cast_mut().cast(), size_of_val(words), Span::PRIVATE) }
    }

    fn long_header(&self) -> Span {
        let stride = self.long_headers.len() / self.len();
        self.long_headers.cut(self.place() * stride, stride)
    }
}

impl Producer {
    pub(crate) fn with_long_headers(self, long_headers: Span) -> Self {
        Self(Cursor { long_headers, ..self.0 })
    }

    /// For a completion.
    #[inline(always)]
    pub(crate) fn push_view(&mut self, fields: &[u64], header: HeaderView<'_>) {
        if header.is_long() {
            return self
                .write_long(fields, u64::from(cqe_flags::LONG_HEADER) << 24, header)
                .stamp();
        }
        header.copy_to(self.0.header());
        self.prefetch(header.len());
        self.write(fields, header.len() as u8).stamp();
    }

    /// For a submission whose header is over `MAX_HEADER`, and within `max_header`.
    pub(crate) fn write_long_view(&mut self, fields: &[u64], header: HeaderView<'_>) -> Unstamped {
        self.write_long(fields, u64::from(LONG_HEADER) << 16, header)
    }

    #[inline(always)]
    fn write_long(&mut self, fields: &[u64], mark: u64, header: HeaderView<'_>) -> Unstamped {
        cold_path();
        header.copy_to(self.0.long_header());
        let entry = self.write(fields, (header.len() - MAX_HEADER) as u8);
        Unstamped { first: entry.first | mark, ..entry }
    }

    /// Starts fetching the next entry's line. A consumer that spins on it will take it back, so this
    /// helps only just before the entry is written.
    #[inline]
    pub(crate) fn prefetch_next(&self) {
        prefetch_for_write(self.0.next.as_ptr().cast());
    }

    /// `header` is at most `MAX_HEADER` bytes.
    #[inline(always)]
    pub(crate) fn write_bytes(&mut self, fields: &[u64], header: &[u8]) -> Unstamped {
        self.0.header().write_header(header);
        self.prefetch(header.len());
        self.write(fields, header.len() as u8)
    }

    #[inline(always)]
    fn prefetch(&self, header_len: usize) {
        let ahead: *const u8 = self.0.next.as_ptr().wrapping_add(PREFETCH_AHEAD).cast();
        prefetch_for_write(ahead);
        if header_len != 0 {
            prefetch_for_write(ahead.wrapping_add(size_of::<Fields>()));
        }
    }
}

pub(crate) struct Consumer<W = AtomicU64>(Cursor<W>);

impl<W: Word> Consumer<W> {
    pub(crate) fn new(words: Words<W>) -> Self {
        Self(Cursor::new(words))
    }

    /// Of the next entry.
    pub(crate) fn place(&self) -> usize {
        self.0.place()
    }

    #[inline(always)]
    pub(crate) fn is_ready(&self) -> bool {
        // Relaxed: nothing is read on the strength of it.
        self.0.entry()[0].load(Relaxed) as u8 == self.0.stamp
    }

    /// The next entry's first word. Only after this may the rest of the entry be read.
    #[inline(always)]
    pub(crate) fn first(&self) -> Option<u64> {
        // Acquire: pairs with the producer's stamp, and so the rest can be `Relaxed`.
        let first = self.0.entry()[0].load(Acquire);
        if first as u8 == self.0.stamp { Some(first) } else { None }
    }

    #[inline(always)]
    pub(crate) fn word(&self, at: usize) -> u64 {
        self.0.entry()[at].load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn skip(&mut self) {
        self.0.advance();
    }

    /// Copies the next entry's fields out.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Fields> {
        let mut fields = [self.first()?; 8];
        (1..8).for_each(|at| fields[at] = self.word(at));
        Some(fields)
    }

    /// Copies the header of the entry that was peeked at, word by word, and moves on.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn advance(&mut self, fields: &Fields, header: &mut Header) {
        header.len = usize::from((fields[0] >> 8) as u8).min(MAX_HEADER);
        if header.len != 0 {
            (0..8).for_each(|at| header.words[at] = self.word(8 + at));
        }
        self.skip();
    }
}

impl Consumer {
    pub(crate) fn with_long_headers(self, long_headers: Span) -> Self {
        Self(Cursor { long_headers, ..self.0 })
    }

    /// For the next entry, unless that is there.
    #[inline]
    pub(crate) fn watch(&self) -> Option<Watch> {
        (!self.is_ready()).then(|| Watch::for_stamp(&self.0.entry()[0], 0xff, self.0.stamp.into()))
    }

    /// The next entry's header; `None` if it cannot be that long.
    #[inline(always)]
    pub(crate) fn header_view<'a>(&self, len: usize) -> Option<HeaderView<'a>> {
        HeaderView::of(self.header(), len, MAX_HEADER)
    }

    /// As [`Self::header_view`], for an entry that says that its header is long.
    pub(crate) fn long_header_view<'a>(&self, len: usize) -> Option<HeaderView<'a>> {
        HeaderView::of(self.0.long_header(), MAX_HEADER + len, LONGEST_HEADER)
    }

    /// All the room for the next entry's header.
    #[inline(always)]
    pub(crate) fn header(&self) -> Span {
        self.0.header()
    }
}
