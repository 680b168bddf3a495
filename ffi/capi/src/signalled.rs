//! A value through which any thread, or a signal handler, can end a wait. Whoever is woken may drop it
//! at once, and cannot know that the waker has returned. So dropping waits for that.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(crate) struct Signalled<T> {
    value: T,
    calls: AtomicUsize,
    process: u32,
}

impl<T> Signalled<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value, calls: AtomicUsize::new(0), process: std::process::id() }
    }

    pub(crate) fn signal(&self, wake: impl FnOnce(&T)) {
        // Relaxed: the wake-up publishes it.
        self.calls.fetch_add(1, Relaxed);
        wake(&self.value);
        // Release: pairs with `settle`.
        self.calls.fetch_sub(1, Release);
    }

    /// Comes before the value is moved or dropped.
    pub(crate) fn settle(&self) {
        // Acquire: those calls have finished with the value.
        while self.calls.load(Acquire) != 0 && !self.is_inherited() {
            std::thread::yield_now();
        }
    }

    /// Whether this is a forked child, which has none of its parent's other threads.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::channel;
    use std::time::Duration;

    #[test]
    fn the_woken_thread_waits_for_its_waker_to_return() {
        let (signalled, (wake, woken)) = (Signalled::new(AtomicUsize::new(0)), channel());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                signalled.signal(|uses| {
                    wake.send(()).unwrap();
                    std::thread::sleep(Duration::from_millis(20));
                    uses.store(1, Relaxed);
                })
            });
            woken.recv().unwrap();
            signalled.settle();
            assert_eq!(signalled.value.load(Relaxed), 1);
        });
    }
}
