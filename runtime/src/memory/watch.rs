//! Looking at one word of shared memory, which costs far less than asking its queue.

use super::prefetch_for_read;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The word that a queue's next entry will change, and how to tell that it has. It holds until the
/// queue's consumer moves on. `Relaxed`: nothing is read on the strength of it.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    word: NonNull<AtomicU64>,
    /// A mask for the word's low half, and below that what the entry leaves under it. So it is
    /// passed in two registers.
    test: u64,
}

// SAFETY: a shared reference to an atomic, in all but its lifetime.
unsafe impl Send for Watch {}

impl Watch {
    #[inline]
    pub(crate) fn for_stamp(word: &AtomicU64, mask: u32, stamp: u32) -> Self {
        Self { word: word.into(), test: u64::from(mask) << 32 | u64::from(stamp) }
    }

    #[inline]
    pub(crate) fn for_any_bit(word: &AtomicU64) -> Self {
        Self::for_stamp(word, 0, 0)
    }

    /// For a queue that will never have an entry.
    pub(crate) fn never() -> Self {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        Self::for_any_bit(&ZERO)
    }

    #[inline]
    pub(crate) fn prefetch(&self) {
        prefetch_for_read(self.word.as_ptr().cast());
    }

    /// # Safety
    ///
    /// The word must still be mapped.
    #[inline]
    pub(crate) unsafe fn has_fired(&self) -> bool {
        // An entry often ends in the next line, which is then fetched alongside.
        prefetch_for_read(self.word.as_ptr().wrapping_add(8).cast());
        // SAFETY: the caller's promise.
        let word = unsafe { self.word.as_ref() }.load(Relaxed);
        (word & self.test >> 32) as u32 == self.test as u32 && word != 0
    }
}
