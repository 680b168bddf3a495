//! A single-producer, single-consumer queue of 128-byte entries.
//!
//! Each entry carries a stamp that changes from lap to lap, so an entry without a header crosses
//! between cores as one cache line, with no shared index. The consumer never reports its place:
//! the sides bound what is in flight by other means (see `Geometry`), and a side that breaks
//! those bounds overwrites nothing but its own entries.

use super::entry::{Fields, Header};
use crate::memory::{Span, Word, Words, prefetch_for_write};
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
        Self { next: start, all: start..unsafe { start.add(entries.len()) }, stamp: 1 }
    }

    #[inline(always)]
    fn entry(&self) -> &Entry<W> {
        // SAFETY: `advance` stays on the entries.
        unsafe { self.next.as_ref() }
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

    pub(crate) fn push(&mut self, fields: Fields, header: &Header) {
        if header.len != 0 {
            let words = &self.0.entry()[8..];
            // Relaxed: the stamp publishes them.
            words.iter().zip(header.words).for_each(|(to, word)| to.store(word, Relaxed));
        }
        self.write(&fields, header.len as u8).stamp();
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
}

impl Producer {
    /// As [`Self::push`], with the header copied as a block from wherever it lies.
    #[inline(always)]
    pub(crate) fn push_from(&mut self, fields: &[u64], header: Span) {
        self.write_from(fields, header).stamp();
    }

    #[inline(always)]
    pub(crate) fn write_from(&mut self, fields: &[u64], header: Span) -> Unstamped {
        let room = self.0.header();
        room.copy_header(header);
        let ahead = room.as_ptr().wrapping_add(PREFETCH_AHEAD * ENTRY_WORDS * 8);
        prefetch_for_write(ahead.wrapping_sub(size_of::<Fields>()));
        if header.len() != 0 {
            prefetch_for_write(ahead);
        }
        self.write(fields, header.len() as u8)
    }
}

pub(crate) struct Consumer<W = AtomicU64>(Cursor<W>);

impl<W: Word> Consumer<W> {
    pub(crate) fn new(words: Words<W>) -> Self {
        Self(Cursor::new(words))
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

    /// Copies the next entry's fields out; [`Self::advance`] gives its header and moves on.
    pub(crate) fn peek(&self) -> Option<Fields> {
        let mut fields = [self.first()?; 8];
        (1..8).for_each(|at| fields[at] = self.word(at));
        Some(fields)
    }

    /// `header.len` is as the producer wrote it: the reactor has to check it.
    pub(crate) fn advance(&mut self, fields: &Fields, header: &mut Header) {
        header.len = usize::from((fields[0] >> 8) as u8);
        if header.len != 0 {
            (0..8).for_each(|at| header.words[at] = self.word(8 + at));
        }
        self.skip();
    }
}

impl Consumer {
    /// All the room for the next entry's header.
    #[inline(always)]
    pub(crate) fn header(&self) -> Span {
        self.0.header()
    }
}
