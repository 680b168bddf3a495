//! Shared memory as atomic words. The lock-free code is generic over [`Word`], so that loom
//! checks the very code that ships.

use super::Span;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

/// The atomic operations that the queues and flags are built from.
pub(crate) trait Word: Sync + 'static {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64;
    fn fetch_and(&self, bits: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);

    /// A `SeqCst` fence straight after a read-modify-write, as Linux's `smp_mb__after_atomic`.
    fn fence_after_update() {
        Self::fence(Ordering::SeqCst);
    }
}

macro_rules! impl_word {
    ($atomic:ty, $fence:path $(, $more:item)?) => {
        impl Word for $atomic {
            #[inline(always)]
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            #[inline(always)]
            fn store(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            #[inline(always)]
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                self.swap(value, order)
            }
            #[inline(always)]
            fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
                self.fetch_or(bits, order)
            }
            #[inline(always)]
            fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
                self.fetch_and(bits, order)
            }
            #[inline(always)]
            fn fence(order: Ordering) {
                $fence(order);
            }
            $($more)?
        }
    };
}

impl_word!(
    AtomicU64,
    std::sync::atomic::fence,
    /// A locked instruction is a full fence already.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn fence_after_update() {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    }
);
#[cfg(test)]
impl_word!(loom::sync::atomic::AtomicU64, loom::sync::atomic::fence);

/// A slice of words that lives as long as the span that it was made from.
pub(crate) struct Words<W = AtomicU64>(NonNull<[W]>);

// SAFETY: this is a shared reference to atomics in all but its lifetime.
unsafe impl<W: Word> Send for Words<W> {}
// SAFETY: as above.
unsafe impl<W: Word> Sync for Words<W> {}

impl Words {
    pub(crate) fn over(span: Span) -> Self {
        let start = span.as_ptr().cast::<AtomicU64>();
        assert!(start.is_aligned());
        let words = NonNull::new(ptr::slice_from_raw_parts_mut(start, span.len() / 8));
        Self(words.expect("a span is never null"))
    }
}

#[cfg(test)]
impl<W: Word + From<u64>> Words<W> {
    /// Zeroed words that are never freed.
    pub(crate) fn leaked(len: usize) -> Self {
        Self(NonNull::from((0..len).map(|_| W::from(0)).collect::<Vec<W>>().leak()))
    }
}

impl<W> Clone for Words<W> {
    fn clone(&self) -> Self {
        Self(self.0)
    }
}

impl<W> Deref for Words<W> {
    type Target = [W];

    #[inline(always)]
    fn deref(&self) -> &[W] {
        // SAFETY: aligned, and mapped whenever it is used, as `Span::new` demands. Atomics
        // tolerate any other writer.
        unsafe { self.0.as_ref() }
    }
}
