//! The request that a thread is serving at the moment, so that a handler need not name it.

use super::reply_shares::Charge;
use crate::level;
use crate::sys::{Clock, NEVER};
use std::cell::Cell;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::sync::{Arc, Weak};

#[derive(Clone, Copy)]
pub(super) struct Scope {
    pub level: u8,
    /// In nanoseconds, or `NEVER`.
    pub deadline: u64,
}

thread_local! {
    static CURRENT: Cell<Option<Scope>> = const { Cell::new(None) };
    /// Empty by the time that its thread ends. With a destructor it could not be read during `atexit`.
    static CHARGE: ManuallyDrop<Cell<Weak<Charge>>> = const { ManuallyDrop::new(Cell::new(Weak::new())) };
}

/// A request's scope and charge, to be entered any number of times.
pub(super) struct Serving {
    pub scope: Scope,
    /// Weak, since a task may outlive the request.
    pub charge: Weak<Charge>,
}

/// Puts the outer scope back, after a panic too.
struct Entered<'a>(Option<Scope>, &'a mut Weak<Charge>);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        CURRENT.set(self.0);
        swap_charge(self.1);
    }
}

fn swap_charge(charge: &mut Weak<Charge>) {
    CHARGE.with(|current| current.swap(Cell::from_mut(charge)));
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

    pub(super) fn charge() -> Option<Arc<Charge>> {
        let mut charge = Weak::new();
        swap_charge(&mut charge);
        let strong = charge.upgrade();
        swap_charge(&mut charge);
        strong
    }
}

impl Serving {
    pub(super) fn enter<T>(&mut self, work: impl FnOnce() -> T) -> T {
        swap_charge(&mut self.charge);
        let _entered = Entered(CURRENT.replace(Some(self.scope)), &mut self.charge);
        work()
    }

    pub(super) async fn around<T>(mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|task| self.enter(|| work.as_mut().poll(task))).await
    }
}
