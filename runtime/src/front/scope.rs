//! The request that a thread is serving at the moment, so that a handler need not name it.

use crate::level;
use crate::sys::{Clock, NEVER};
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

#[derive(Clone, Copy)]
pub(super) struct Scope {
    pub level: u8,
    /// In nanoseconds, or `NEVER`.
    pub deadline: u64,
}

thread_local!(static CURRENT: Cell<Option<Scope>> = const { Cell::new(None) });

/// Puts the outer scope back, after a panic too.
struct Entered(Option<Scope>);

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

impl Scope {
    #[inline]
    pub(super) fn current() -> Option<Self> {
        CURRENT.get()
    }

    /// The level of an operation that starts now, and the longest timeout of a call, or 0.
    #[inline]
    pub(super) fn bounds(clock: &Clock) -> (u8, u64) {
        Self::current().map_or((0, 0), |Self { level, deadline }| {
            let left =
                if deadline == NEVER { 0 } else { deadline.saturating_sub(clock.now()).max(1) };
            (level::below(level), left)
        })
    }

    pub(super) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let _entered = Entered(CURRENT.replace(Some(self)));
        work()
    }

    pub(super) async fn around<T>(self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|task| self.enter(|| work.as_mut().poll(task))).await
    }
}
