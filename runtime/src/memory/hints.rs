//! How a reactor finds the queues that have work without looking at each, and sleeps.
//!
//! A reactor has one bitmap, with a bit for each queue that it consumes. A producer publishes its
//! entry, and sets its bit unless that is set already. The reactor leaves the bit set for as long
//! as it polls the queue, so a busy queue never writes the bitmap. To stop polling, it clears the
//! bit and looks at the queue once more.
//!
//! To sleep, the reactor writes a new epoch and looks at the bitmap once more. A producer that
//! sees an epoch rings its own doorbell, once for that epoch.
//!
//! In both cases each side stores, fences and loads. One of the two fences comes first, so either
//! the reactor sees the entry or the producer sees that it has to say so.
//!
//! Every producer can write all of the bitmap, so it is only advice: the reactor also sweeps.
//! To sleep with no timer for that, it withdraws the bits, in words that only their own producers map.

use super::{Mapping, PAGE, Placement, Span, Word, Words, prefetch_for_write};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::ParentFd;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const LEN: usize = 8 * PAGE;
/// The word where the bitmap starts. The epoch, in word 0, has a pair of cache lines to itself.
const BITMAP: usize = 16;

/// The queues of one reactor that can have a bit. Any further ones ring their doorbells instead.
pub(crate) const MAX_HINTS: usize = (LEN / 8 - BITMAP) * 64;

/// One reactor's bitmap, as any side maps it.
pub(crate) struct Hints<W = AtomicU64> {
    words: Words<W>,
    _mapping: Option<Arc<Mapping>>,
}

impl<W> Clone for Hints<W> {
    fn clone(&self) -> Self {
        Self { words: self.words.clone(), _mapping: self._mapping.clone() }
    }
}

impl Hints {
    /// Also returns the sealed memfd, for producers in other processes.
    pub(crate) fn create(numa_node: Option<u32>) -> Result<(Self, ParentFd)> {
        let place = Placement { huge_pages: false, numa_node };
        let (mapping, fd) = Mapping::create("verbring-hints", LEN, place)?;
        Mapping::seal(fd.as_fd(), false)?;
        Ok((Self::over(Arc::new(mapping))?, fd))
    }

    pub(crate) fn map(fd: impl AsFd) -> Result<Mapping> {
        let mapping = Mapping::open(fd, LEN, true)?;
        mapping.populate().map_err(|cause| Error::system("fault in shared memory", cause))?;
        Ok(mapping)
    }

    /// `mapping` is writable.
    pub(crate) fn over(mapping: Arc<Mapping>) -> Result<Self> {
        if mapping.len() != LEN {
            return Err(ErrorKind::Protocol.into());
        }
        // SAFETY: the words are kept beside the mapping.
        let words = Words::over(unsafe { mapping.span(Span::PRIVATE) });
        Ok(Self { words, _mapping: Some(mapping) })
    }
}

impl<W: Word> Hints<W> {
    /// The first `count` words of the bitmap. `Relaxed` loads will do: a queue is looked at again
    /// after its bit is cleared.
    #[inline]
    pub(crate) fn bitmap(&self, count: usize) -> &[W] {
        &self.words[BITMAP..][..count]
    }

    /// The caller looks at the queues of these bits once more.
    pub(crate) fn clear(&self, word: usize, bits: u64) {
        // Acquire: sees the entries of whoever set the bits.
        self.words[BITMAP + word].fetch_and(!bits, Acquire);
        // The bits are clear before their queues are looked at.
        W::fence_after_update();
    }

    /// `epoch` is not 0, and differs from the last. The caller looks for work once more.
    pub(crate) fn announce_sleep(&self, epoch: u64) {
        // Relaxed: the fence orders it.
        self.words[0].store(epoch, Relaxed);
        // SeqCst: the epoch is visible before the bitmap and the queues are read.
        W::fence(SeqCst);
    }

    pub(crate) fn announce_waking(&self) {
        // Relaxed: at worst a producer rings in vain.
        self.words[0].store(0, Relaxed);
    }
}

/// Returns whether it was set. On its own this is one instruction on x86-64; inlined, it reads the
/// word first, and so fetches its line twice.
#[inline(never)]
fn set_bit(word: &impl Word, bit: usize) -> bool {
    let mask = 1 << (bit % 64);
    // Release: pairs with `Hints::clear`.
    word.fetch_or(mask, Release) & mask != 0
}

/// A word beside a queue, where its reactor says which bit is the queue's: 0 for none, or
/// one more than the bit's number. `Relaxed`: a producer that misses it rings instead.
#[derive(Clone)]
pub(crate) struct HintSlot<W = AtomicU64>(pub Words<W>);

impl<W: Word> HintSlot<W> {
    pub(crate) fn assign(&self, bit: u32) {
        self.0[0].store(u64::from(bit) + 1, Relaxed);
    }

    /// Has the producer ring every time. The caller looks at the queue once more.
    pub(crate) fn withdraw(&self) {
        self.0[0].store(0, Relaxed);
        // SeqCst: the word is visible before the queue is read.
        W::fence(SeqCst);
    }
}

/// A producer's way to tell a reactor of one queue.
pub(crate) struct Notifier<W = AtomicU64> {
    hints: Hints<W>,
    slot: HintSlot<W>,
    /// A copy of the slot's word once that is set, and the last epoch that was rung for.
    /// `Relaxed`: they guard no data, and a stale value only costs a ring.
    assigned: W,
    rung_for: W,
    /// Whether the bit was clear last time, and so will be again. `Relaxed`: only a guess.
    was_clear: W,
}

impl<W: Word + From<u64>> Notifier<W> {
    pub(crate) fn new(hints: Hints<W>, slot: HintSlot<W>) -> Self {
        Self { hints, slot, assigned: 0.into(), rung_for: 0.into(), was_clear: 0.into() }
    }

    /// A guess at whether the reactor is looking elsewhere.
    #[inline]
    pub(crate) fn is_unpolled(&self) -> bool {
        self.was_clear.load(Relaxed) != 0
    }

    /// For an unpolled queue: starts fetching the line that [`Self::notify`] will write, alongside the
    /// entry's own.
    #[inline]
    pub(crate) fn prepare(&self) {
        let word = BITMAP + self.assigned.load(Relaxed).wrapping_sub(1) as usize / 64;
        prefetch_for_write(self.hints.words.as_ptr().wrapping_add(word).cast());
    }

    /// For after publishing. Returns whether the doorbell has to be rung too.
    #[inline]
    pub(crate) fn notify(&self) -> bool {
        // Relaxed: a fence in `set_hint` orders it.
        self.set_hint() || self.slot.0[0].load(Relaxed) == 0
    }

    /// As [`Self::notify`], for a queue whose hint is never withdrawn.
    #[inline]
    pub(crate) fn set_hint(&self) -> bool {
        let mut assigned = self.assigned.load(Relaxed);
        if assigned == 0 {
            std::hint::cold_path();
            assigned = self.slot.0[0].load(Relaxed);
            self.assigned.store(assigned, Relaxed);
        }
        let bit = assigned.wrapping_sub(1) as usize;
        let Some(word) = self.hints.words.get(BITMAP + bit / 64) else { return true };
        let mask = 1 << (bit % 64);
        let stays_set = || {
            // SeqCst: the entry is visible before the bit and the epoch are read.
            W::fence(SeqCst);
            word.load(Relaxed) & mask != 0
        };
        // Reading a line that then has to be written would fetch it twice.
        if self.is_unpolled() || !stays_set() {
            self.was_clear.store(u64::from(!set_bit(word, bit)), Relaxed);
            // The entry and the bit are visible before the epoch is read.
            W::fence_after_update();
        }
        // Relaxed: a fence above orders it.
        let epoch = self.hints.words[0].load(Relaxed);
        epoch != 0 && self.rung_for.swap(epoch, Relaxed) != epoch
    }
}

#[cfg(test)]
impl<W: Word + From<u64>> Hints<W> {
    /// A bitmap of one word, for loom.
    pub(crate) fn leaked() -> Self {
        Self { words: Words::leaked(BITMAP + 1), _mapping: None }
    }
}
