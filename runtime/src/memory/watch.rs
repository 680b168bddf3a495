//! Spinning on a word of shared memory, which costs far less than asking its queue again and again.

use super::prefetch_for_read;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A word, and what it held. `Relaxed`: nothing is read on the strength of it.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    word: NonNull<AtomicU64>,
    seen: u64,
}

impl Watch {
    #[inline]
    pub(crate) fn new(word: &AtomicU64) -> Self {
        Self { word: word.into(), seen: word.load(Relaxed) }
    }

    /// # Safety
    ///
    /// The word must still be mapped.
    #[inline]
    pub(crate) unsafe fn has_changed(self) -> bool {
        // An entry often ends in the next line, which is then fetched alongside.
        prefetch_for_read(self.word.as_ptr().wrapping_add(8).cast());
        // SAFETY: the caller's promise.
        unsafe { self.word.as_ref() }.load(Relaxed) != self.seen
    }
}
