//! A ring as futures for one thread, so that each request of the disk reads as one function.

use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};
use verbring::{Completion, Op, Ring};

pub(super) struct Calls {
    ring: RefCell<Ring>,
    /// By `user_data`.
    inboxes: RefCell<HashMap<u64, UnboundedSender<Completion>>>,
    last: Cell<u64>,
    /// Tasks that wait for a slot of the ring.
    queued: RefCell<Vec<Waker>>,
    /// Tasks in [`Self::until`], and the first of their deadlines.
    sleepers: RefCell<Vec<Waker>>,
    alarm: Cell<Option<Instant>>,
}

impl Calls {
    pub(super) fn new(ring: Ring) -> Self {
        let (inboxes, last, queued, sleepers, alarm) = Default::default();
        Self { ring: ring.into(), inboxes, last, queued, sleepers, alarm }
    }

    /// Starts an operation, and gives all its completions.
    pub(super) async fn start(
        &self,
        op: Op<'_>,
    ) -> verbring::Result<UnboundedReceiver<Completion>> {
        poll_fn(|context| {
            if self.ring.borrow().has_room(&op) {
                return Poll::Ready(());
            }
            self.queued.borrow_mut().push(context.waker().clone());
            Poll::Pending
        })
        .await;
        self.last.set(self.last.get() + 1);
        self.ring.borrow_mut().push(op.user_data(self.last.get()))?;
        let (inbox, completions) = mpsc::unbounded();
        self.inboxes.borrow_mut().insert(self.last.get(), inbox);
        Ok(completions)
    }

    /// Runs an operation that has one completion.
    pub(super) async fn run(&self, op: Op<'_>) -> verbring::Result<Completion> {
        Ok(self.start(op).await?.next().await.expect("every operation completes"))
    }

    /// Returns whether the condition came to hold in time. Whoever may have made it hold has to
    /// call [`Self::notify`].
    pub(super) async fn until(&self, deadline: Option<Instant>, holds: impl Fn() -> bool) -> bool {
        poll_fn(|context| {
            if holds() {
                return Poll::Ready(true);
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Poll::Ready(false);
            }
            self.alarm.set(self.alarm.get().into_iter().chain(deadline).min());
            self.sleepers.borrow_mut().push(context.waker().clone());
            Poll::Pending
        })
        .await
    }

    pub(super) fn notify(&self) {
        self.alarm.set(None);
        self.sleepers.take().into_iter().for_each(Waker::wake);
    }

    /// Hands out what has completed.
    pub(super) fn reap(&self) {
        while let Some(completion) = self.ring.borrow_mut().complete() {
            self.deliver(completion);
        }
        self.queued.take().into_iter().for_each(Waker::wake);
        if self.time_to_alarm().is_some_and(|left| left.is_zero()) {
            self.notify();
        }
    }

    /// How long the thread may sleep if the ring's fd stays quiet; `None` is for ever.
    pub(super) fn arm(&self) -> Option<Duration> {
        if self.ring.borrow_mut().arm() { self.time_to_alarm() } else { Some(Duration::ZERO) }
    }

    fn deliver(&self, completion: Completion) {
        let (mut inboxes, id, more) =
            (self.inboxes.borrow_mut(), completion.user_data, completion.more);
        // Nobody may be left to take it.
        let _ = inboxes[&id].unbounded_send(completion);
        if !more {
            inboxes.remove(&id);
        }
    }

    fn time_to_alarm(&self) -> Option<Duration> {
        self.alarm.get().map(|alarm| alarm.saturating_duration_since(Instant::now()))
    }
}
