//! A request to stop that cannot be lost, and that a signal handler can make.

use crate::memory::Word;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The flag stays up until a run takes it. It is raised before the wake-up is sent, and the loop
/// looks at it after every wake-up that it consumes.
#[derive(Default)]
pub(super) struct Stop<W = AtomicU64>(pub W);

impl<W: Word> Stop<W> {
    pub(super) fn request(&self, wake: impl FnOnce()) {
        // Release: what the caller did before is visible once the run has ended.
        self.0.store(1, Release);
        wake();
    }

    /// Calls `step`, which may sleep until it is woken, until a stop is requested.
    #[inline(always)]
    pub(super) fn run(&self, mut step: impl FnMut()) {
        // Relaxed: the swap confirms it, and its Acquire pairs with `request`.
        while self.0.load(Relaxed) == 0 || self.0.swap(0, Acquire) == 0 {
            step();
        }
    }
}
