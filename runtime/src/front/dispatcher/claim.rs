//! A future's hold on its operation.

use super::{Dispatcher, State, cut_short, undo};
use crate::front::operations::{Operation, Role};
use crate::memory::PostponedDrops;
use crate::sys::lock;
use crate::{Completion, Op, Outcome, Result};
use std::mem;
use std::ops::Deref;
use std::sync::MutexGuard;
use std::task::{Poll, Waker};

/// A reply that is still in its record, which is free once the lock is.
#[must_use = "the next operation would find it there"]
pub(in crate::front) struct PlainReply<'a>(MutexGuard<'a, State>, u64);

impl PlainReply<'_> {
    /// It is built in the caller, where [`Claim::poll_completion`] copies all of one several times.
    #[inline(always)]
    pub(in crate::front) fn take(mut self) -> Poll<Result<Completion>> {
        Poll::Ready(Ok(self.0.operations.get(self.1).last.take_plain_reply()))
    }
}

/// The operation that a future waits for, until its final completion has been taken.
pub(in crate::front) struct Claim<D: Deref<Target = Dispatcher>> {
    pub(super) dispatcher: D,
    pub(super) user_data: Option<u64>,
}

impl<D: Deref<Target = Dispatcher>> Claim<D> {
    /// The final completion, if that has come and is a plain reply.
    #[inline(always)]
    pub(in crate::front) fn plain_reply(&mut self) -> Option<PlainReply<'_>> {
        let user_data = self.user_data.filter(|_| !self.dispatcher.maker.has_forked())?;
        let mut state = lock(&self.dispatcher.state);
        state.operations.remove_if_answered(user_data).then(|| {
            self.user_data = None;
            state.batching.note_taken();
            PlainReply(state, user_data)
        })
    }

    /// Whether the final completion has been taken, so that dropping it does nothing.
    #[inline(always)]
    pub(in crate::front) fn has_ended(&self) -> bool {
        self.user_data.is_none()
    }

    /// Not to be called after the final one.
    pub(in crate::front) fn poll_completion(&mut self, waker: &Waker) -> Poll<Completion> {
        if let Err(error) = self.dispatcher.maker.check() {
            self.user_data = None;
            return Poll::Ready(Completion::bare(0, Err(error.with_outcome(Outcome::Unknown))));
        }
        let user_data = self.user_data.expect("the operation was submitted");
        // It goes after the lock.
        let _displaced: Option<Waker>;
        let state = &mut *lock(&self.dispatcher.state);
        let operation = state.operations.get(user_data);
        if !operation.events.is_empty() {
            return operation.events.pop_front().map_or(Poll::Pending, Poll::Ready);
        }
        if !operation.has_ended && state.ring.is_some() {
            _displaced = operation.set_waker(Some(waker));
            return Poll::Pending;
        }
        let last = operation.take_last().unwrap_or_else(cut_short);
        self.user_data = None;
        state.batching.note_taken();
        state.operations.remove(user_data);
        Poll::Ready(last)
    }

    /// Skips to the final completion. A connect that `reconnects` has none while all is well, so it
    /// gives its first `Connected`, and goes on until its connection is closed.
    pub(in crate::front) fn poll_outcome(
        &mut self,
        reconnects: bool,
        waker: &Waker,
    ) -> Poll<Completion> {
        loop {
            match self.poll_completion(waker) {
                Poll::Ready(event) if event.more && reconnects => {
                    self.detach();
                    return Poll::Ready(event);
                }
                Poll::Ready(event) if event.more => {
                    _ = undo(&event).map(|op| self.dispatcher.forget(op))
                }
                other => return other,
            }
        }
    }

    fn detach(&mut self) {
        let Some(user_data) = self.user_data.take() else { return };
        let operations = &mut lock(&self.dispatcher.state).operations;
        match operations.get(user_data) {
            Operation { has_ended: true, .. } => operations.remove(user_data),
            going => {
                *going = Operation { role: Role::Watched(Box::new(drop)), ..Default::default() }
            }
        }
    }

    /// How many events have come and have not been taken.
    pub(in crate::front) fn unread(&self) -> usize {
        let count = |user_data| lock(&self.dispatcher.state).operations.get(user_data).events.len();
        self.user_data.filter(|_| !self.dispatcher.maker.has_forked()).map_or(0, count)
    }

    /// Ends the operation early. Its completions still come.
    pub(in crate::front) fn cancel(&self) {
        _ = self.user_data.map(|user_data| self.dispatcher.forget(Op::cancel(user_data)));
    }

    #[inline(never)]
    fn abandon(&self, user_data: u64) {
        let _postponed = PostponedDrops::start();
        let state = &mut *lock(&self.dispatcher.state);
        let operation = state.operations.get(user_data);
        let is_exclusive = operation.is_exclusive;
        (operation.role, operation.waker) = (Role::Unwanted, None);
        let (events, last) = (mem::take(&mut operation.events), operation.take_last());
        if last.is_some() {
            state.operations.remove(user_data);
        } else {
            state.push_unwatched(Op::cancel(user_data));
        }
        let undoings = events.iter().chain(&last).filter_map(undo);
        if state.ring.is_none() {
            return self.dispatcher.run_on_spare_ring(undoings);
        }
        undoings.for_each(|op| state.push_unwatched(op));
        // One on another ring can replace it only once the reactor can see its cancel.
        if let (true, Some(ring)) = (is_exclusive, &mut state.ring) {
            ring.flush();
        }
        state.send_off();
    }
}

/// A claim whose operation goes on when it is dropped.
pub(in crate::front) struct Lasting<'a>(pub Claim<&'a Dispatcher>);

impl Drop for Lasting<'_> {
    fn drop(&mut self) {
        if !self.0.dispatcher.maker.has_forked() {
            self.0.detach();
        }
    }
}

impl<D: Deref<Target = Dispatcher>> Drop for Claim<D> {
    #[inline]
    fn drop(&mut self) {
        if let Some(user_data) = self.user_data.filter(|_| !self.dispatcher.maker.has_forked()) {
            self.abandon(user_data);
        }
    }
}
