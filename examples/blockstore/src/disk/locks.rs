//! Locks on ranges of the disk, granted in the order in which they were asked for.

use crate::record::OBJECT;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::ops::Range;
use std::task::{Poll, Waker};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Shared,
    Exclusive,
}

#[derive(Default)]
pub(super) struct Locks {
    /// For each object, those who hold a part of it and those who wait to, oldest first.
    queues: RefCell<HashMap<u64, Vec<Entry>>>,
    last: Cell<u64>,
}

struct Entry {
    id: u64,
    range: Range<u64>,
    access: Access,
    /// How many older entries are in its way.
    rivals: usize,
    waker: Option<Waker>,
}

impl Entry {
    fn conflicts(&self, other: &Self) -> bool {
        let overlaps = self.range.start < other.range.end && other.range.start < self.range.end;
        overlaps && (self.access, other.access) != (Access::Shared, Access::Shared)
    }
}

pub(super) struct Guard<'a> {
    locks: &'a Locks,
    object: u64,
    id: u64,
}

impl Locks {
    /// The range lies in one object.
    pub(super) async fn lock(&self, range: Range<u64>, access: Access) -> Guard<'_> {
        let guard = self.enqueue(range, access);
        poll_fn(|context| {
            let mut queues = self.queues.borrow_mut();
            let (queue, at) = guard.find(&mut queues);
            if queue[at].rivals == 0 {
                return Poll::Ready(());
            }
            queue[at].waker = Some(context.waker().clone());
            Poll::Pending
        })
        .await;
        guard
    }

    fn enqueue(&self, range: Range<u64>, access: Access) -> Guard<'_> {
        let (object, id) = (range.start / OBJECT, self.last.replace(self.last.get() + 1));
        let mut queues = self.queues.borrow_mut();
        let queue = queues.entry(object).or_default();
        let entry = Entry { id, range, access, rivals: 0, waker: None };
        let rivals = queue.iter().filter(|older| older.conflicts(&entry)).count();
        queue.push(Entry { rivals, ..entry });
        Guard { locks: self, object, id }
    }
}

impl Guard<'_> {
    fn find<'a>(&self, queues: &'a mut HashMap<u64, Vec<Entry>>) -> (&'a mut Vec<Entry>, usize) {
        let queue = queues.get_mut(&self.object).expect("a guard has an entry");
        let at = queue.partition_point(|entry| entry.id < self.id);
        (queue, at)
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let mut queues = self.locks.queues.borrow_mut();
        let (queue, at) = self.find(&mut queues);
        let gone = queue.remove(at);
        for later in queue[at..].iter_mut().filter(|later| later.conflicts(&gone)) {
            later.rivals -= 1;
            if let Some(waker) = later.waker.take_if(|_| later.rivals == 0) {
                waker.wake();
            }
        }
        if queue.is_empty() {
            queues.remove(&self.object);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Exclusive, Shared};
    use super::*;
    use futures::FutureExt;

    #[test]
    fn readers_share_and_nobody_passes_an_older_rival() {
        let locks = Locks::default();
        let readers = [0..2, 1..3].map(|range| locks.lock(range, Shared).now_or_never().unwrap());
        let mut writer = Box::pin(locks.lock(1..5, Exclusive));
        assert!(writer.as_mut().now_or_never().is_none());
        assert!(locks.lock(4..5, Shared).now_or_never().is_none());
        assert!(locks.lock(5..6, Exclusive).now_or_never().is_some());
        drop(readers);
        assert!(writer.now_or_never().is_some());
        assert!(locks.queues.borrow().is_empty());
    }
}
