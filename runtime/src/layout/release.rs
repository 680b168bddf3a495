//! The queue by which received buffers and dropped regions go back to the reactor, from any thread.
//!
//! It cannot fill: it has a word for every page of the pool, and each entry stands for a buffer
//! that is not used again until the reactor has read the entry.

use crate::memory::{Watch, Words};
use crossbeam_utils::CachePadded;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release as Publish};

const REGION: u64 = 1 << 63;
const GRANTED: u64 = 1 << 62;
const PASSED: u64 = 1 << 56;
/// No ring has this slot.
const WAKE: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    /// A received buffer, by its first page. That is never page 0, which is for sending.
    Buffer(u64),
    /// A region, by the id of the operation that exposed it.
    Region(u64),
    /// An allocation that waited has its pages. If it `has_passed` one that is stuck, that is no progress.
    Granted { ring: u8, slot: u16, ticket: u32, has_passed: bool },
    /// This ring's wake flag has been raised. It stays so until the reactor has read this.
    Wake(u8),
}

pub(crate) struct ReleaseWriter {
    words: Words,
    tail: CachePadded<AtomicUsize>,
}

impl ReleaseWriter {
    pub(super) fn new(words: Words) -> Self {
        Self { words, tail: CachePadded::default() }
    }

    #[inline]
    pub(crate) fn push(&self, release: Release) {
        let word = match release {
            Release::Buffer(page) => page,
            Release::Region(op) => REGION | op,
            Release::Wake(ring) => GRANTED | u64::from(ring) << 48 | u64::from(WAKE) << 32,
            Release::Granted { ring, slot, ticket, has_passed } => {
                let kind = if has_passed { GRANTED | PASSED } else { GRANTED };
                kind | u64::from(ring) << 48 | u64::from(slot) << 32 | u64::from(ticket)
            }
        };
        // AcqRel: passes on from writer to writer that the reader has emptied the place.
        let position = self.tail.fetch_add(1, AcqRel) & (self.words.len() - 1);
        // Release: the application's reads of the buffer come before the reactor refills it.
        self.words[position].store(word, Publish);
    }
}

pub(crate) struct ReleaseReader {
    words: Words,
    head: usize,
}

impl ReleaseReader {
    pub(super) fn new(words: Words) -> Self {
        Self { words, head: 0 }
    }

    /// For the next entry, unless that is there.
    #[inline]
    pub(crate) fn watch(&self) -> Option<Watch> {
        let word = &self.words[self.head];
        // Relaxed: nothing is read on the strength of it.
        (word.load(Relaxed) == 0).then(|| Watch::for_any_bit(word))
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Release> {
        let place = &self.words[self.head];
        // Acquire: pairs with `push`.
        let word = place.load(Acquire);
        if word == 0 {
            return None;
        }
        // Relaxed: a writer comes back here only after a completion that follows this.
        place.store(0, Relaxed);
        self.head = (self.head + 1) & (self.words.len() - 1);
        Some(match word {
            ..GRANTED => Release::Buffer(word),
            REGION.. => Release::Region(word ^ REGION),
            _ if (word >> 32) as u16 == WAKE => Release::Wake((word >> 48) as u8),
            _ => {
                let (ring, slot) = ((word >> 48) as u8, (word >> 32) as u16);
                Release::Granted { ring, slot, ticket: word as u32, has_passed: word & PASSED != 0 }
            }
        })
    }
}
