//! A single-producer, single-consumer queue of 128-byte entries.
//!
//! Each entry carries a stamp that changes from lap to lap, so an entry without a header crosses
//! between cores as one cache line, with no shared index. The consumer never reports its place:
//! the sides bound what is in flight by other means (see `Geometry`), and a side that breaks
//! those bounds overwrites nothing but its own entries.

use super::entry::{Fields, Header};
use crate::memory::{Word, Words};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(super) const ENTRY_WORDS: usize = 16;

struct Cursor<W> {
    words: Words<W>,
    /// Of the next entry's first word.
    position: usize,
    /// 1 and 2 in turn; fresh memory has 0.
    stamp: u8,
}

impl<W: Word> Cursor<W> {
    fn new(words: Words<W>) -> Self {
        Self { words, position: 0, stamp: 1 }
    }

    #[inline(always)]
    fn entry(&self) -> &[W; ENTRY_WORDS] {
        self.words[self.position..].first_chunk().expect("the queue holds whole entries")
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.position += ENTRY_WORDS;
        if self.position == self.words.len() {
            (self.position, self.stamp) = (0, self.stamp ^ 3);
        }
    }
}

pub(crate) struct Producer<W = AtomicU64>(Cursor<W>);

impl<W: Word> Producer<W> {
    pub(crate) fn new(words: Words<W>) -> Self {
        Self(Cursor::new(words))
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, fields: Fields, header: &Header) {
        let entry = self.0.entry();
        // Relaxed: the stamp publishes them.
        if header.len != 0 {
            entry[8..].iter().zip(header.words).for_each(|(to, word)| to.store(word, Relaxed));
        }
        entry[1..8].iter().zip(&fields[1..]).for_each(|(to, &word)| to.store(word, Relaxed));
        // Release: whoever sees the stamp sees the entry and the buffers that it names.
        entry[0].store(fields[0] | u64::from(header.len) << 8 | u64::from(self.0.stamp), Release);
        self.0.advance();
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

    /// Copies the next entry's fields out; [`Self::advance`] gives its header and moves on.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Fields> {
        let entry = self.0.entry();
        // Acquire: pairs with the producer's stamp, and so the rest can be `Relaxed`.
        let first = entry[0].load(Acquire);
        let field = |at: usize| if at == 0 { first } else { entry[at].load(Relaxed) };
        (first as u8 == self.0.stamp).then(|| std::array::from_fn(field))
    }

    /// `header.len` is as the producer wrote it: the reactor has to check it.
    #[inline(always)]
    pub(crate) fn advance(&mut self, fields: &Fields, header: &mut Header) {
        header.len = (fields[0] >> 8) as u8;
        if header.len != 0 {
            let entry = self.0.entry();
            // Relaxed: ordered by the stamp that `peek` acquired.
            header.words = std::array::from_fn(|at| entry[8 + at].load(Relaxed));
        }
        self.0.advance();
    }
}
