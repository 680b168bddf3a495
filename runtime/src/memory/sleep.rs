//! How a consumer sleeps without missing a producer.
//!
//! The consumer raises its flag, fences, looks for work once more, then sleeps. The producer
//! publishes, fences, and rings only if the flag is up. Of the two fences one comes first, so
//! either the consumer sees the work or the producer sees the flag.

use super::{Word, Words};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(crate) struct SleepFlag<W = AtomicU64>(Words<W>);

// The flag's own accesses are `Relaxed`: the fences order them.
impl<W: Word> SleepFlag<W> {
    pub(crate) fn new(words: Words<W>) -> Self {
        Self(words)
    }

    /// The consumer must look for work after this, before it sleeps.
    pub(crate) fn raise(&self) {
        self.0[0].store(1, Relaxed);
        // SeqCst: the flag is visible before the consumer looks again.
        W::fence(SeqCst);
    }

    pub(crate) fn lower(&self) {
        self.0[0].store(0, Relaxed);
    }

    /// For the producer, after publishing: whether it has to ring. True once for each `raise`.
    #[inline(always)]
    pub(crate) fn needs_waking(&self) -> bool {
        // SeqCst: the work is visible before the flag is read.
        W::fence(SeqCst);
        self.0[0].load(Relaxed) != 0 && self.0[0].swap(0, Relaxed) != 0
    }
}
