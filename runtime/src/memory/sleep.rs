//! How a consumer sleeps without missing a producer.
//!
//! The consumer raises its flag, fences, looks for work once more, then sleeps. The producer
//! publishes, fences, and rings only if the flag is up. Of the two fences one comes first, so
//! either the consumer sees the work or the producer sees the flag.

use super::{Word, Words};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(crate) struct SleepFlag<W = AtomicU64>(Words<W>);

/// Whom a flag asks the producer to wake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sleeper {
    Consumer = 1,
    /// The consumer is gone, and any of the others can stand in for it.
    Others = 2,
}

// The flag's own accesses are `Relaxed`: the fences order them.
impl<W: Word> SleepFlag<W> {
    pub(crate) fn new(words: Words<W>) -> Self {
        Self(words)
    }

    /// The consumer must look for work after this, before it sleeps.
    pub(crate) fn raise(&self) {
        self.raise_for(Sleeper::Consumer);
    }

    pub(crate) fn raise_for(&self, sleeper: Sleeper) {
        self.0[0].store(sleeper as u64, Relaxed);
        // SeqCst: the flag is visible before the consumer looks again.
        W::fence(SeqCst);
    }

    pub(crate) fn lower(&self) {
        self.0[0].store(0, Relaxed);
    }

    /// For the producer, after publishing: whether it has to ring. True once for each `raise`.
    #[inline(always)]
    pub(crate) fn needs_waking(&self) -> bool {
        self.take().is_some()
    }

    /// As [`Self::needs_waking`], but leaves a flag that is up for others. One of those may have just raised it again.
    pub(crate) fn take_consumer(&self) -> bool {
        // SeqCst: as in `take`.
        W::fence(SeqCst);
        self.0[0].fetch_and(Sleeper::Others as u64, Relaxed) & Sleeper::Consumer as u64 != 0
    }

    /// As [`Self::needs_waking`], and says for whom.
    #[inline(always)]
    pub(crate) fn take(&self) -> Option<Sleeper> {
        // SeqCst: the work is visible before the flag is read.
        W::fence(SeqCst);
        if self.0[0].load(Relaxed) == 0 {
            return None;
        }
        match self.0[0].swap(0, Relaxed) {
            0 => None,
            2 => Some(Sleeper::Others),
            _ => Some(Sleeper::Consumer),
        }
    }
}
