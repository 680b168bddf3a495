//! The request that a thread is serving at the moment, so that a handler need not name it.

use crate::Op;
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

    /// Makes an operation part of serving the request.
    #[inline(always)]
    pub(super) fn apply<'a>(self, op: Op<'a>, clock: &Clock) -> Op<'a> {
        let op = op.within_level(self.level);
        if self.deadline == NEVER {
            return op;
        }
        op.call_for_at_most(|| self.deadline.saturating_sub(clock.now()))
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
