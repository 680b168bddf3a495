//! One ring's private state: its ends of the queues, and the slots that own each operation's
//! buffers until the reactor lets go. It outlives its `Ring`, since operations may too.

use super::backlog::Backlog;
use super::completion::{Completion, Timing};
use super::pool_inner::PoolInner;
use super::prepare::Prepared;
use super::slots::{Slot, Slots};
use crate::layout::{Consumer, EVENT_REPORTS, EVENTS, Header, Opcode, Producer, Sqe, Unstamped};
use crate::memory::{Notifier, SleepFlag};
use crate::sys::Throttle;
use std::mem;
use std::sync::Arc;

pub(super) struct RingState {
    pub index: u8,
    pub slots: Slots,
    pub application_sleeps: SleepFlag,
    /// The first entry that was pushed since the reactor was last told.
    pub unflushed: Option<Unstamped>,
    pub timing: Timing,
    notifier: Notifier,
    submissions: Producer,
    pub completions: Consumer,
    events_reaped: usize,
    /// Once the reactor has stopped: no slot before this is awaited.
    pub failed_up_to: usize,
    pub pool: Arc<PoolInner>,
    pub backlog: Backlog,
    pub late_failures: Throttle,
}

impl RingState {
    pub(super) fn new(pool: &Arc<PoolInner>, index: usize) -> Self {
        let parts = pool.segment.ring(index);
        Self {
            index: index as u8,
            slots: Slots::new(pool.segment.geometry.slots),
            application_sleeps: parts.application_sleeps,
            unflushed: None,
            timing: Timing::default(),
            notifier: Notifier::new(pool.hints.clone(), parts.hint),
            submissions: Producer::new(parts.submissions).with_long_headers(parts.long_headers[0]),
            completions: Consumer::new(parts.completions).with_long_headers(parts.long_headers[1]),
            events_reaped: 0,
            failed_up_to: 0,
            pool: Arc::clone(pool),
            backlog: Backlog::default(),
            late_failures: Throttle::new("late calls of fan-outs failed"),
        }
    }

    /// Takes a slot, of which the caller has checked that there is one, and writes the entry for
    /// it. `header` is at most `MAX_HEADER` bytes.
    #[inline(always)]
    pub(super) fn start(&mut self, mut entry: Sqe, header: &[u8], fill: impl FnOnce(&mut Slot)) {
        fill(self.slots.take(&mut entry));
        self.publish(&entry, header);
    }

    #[inline(always)]
    pub(super) fn publish(&mut self, entry: &Sqe, header: &[u8]) {
        let entry = self.submissions.write_bytes(&entry.encode(), header);
        self.add_to_batch(entry);
    }

    /// As [`Self::publish`], for a header of up to `max_header` bytes.
    pub(super) fn publish_any(&mut self, entry: &Sqe, header: &Header) {
        if !header.view().is_long() {
            return self.publish(entry, header);
        }
        let entry = self.submissions.write_long_view(&entry.encode(), header.view());
        self.add_to_batch(entry);
    }

    #[inline(always)]
    fn add_to_batch(&mut self, entry: Unstamped) {
        match self.unflushed {
            None => self.unflushed = Some(entry),
            Some(_) => entry.stamp(),
        }
    }

    /// Shows the reactor what was pushed, and returns whether there was anything. If so, it has
    /// to be driven or notified.
    #[inline]
    pub(super) fn reveal(&mut self) -> bool {
        self.unflushed.take().map(Unstamped::stamp).is_some()
    }

    #[inline]
    pub(super) fn notify(&self) {
        if self.notifier.notify() {
            self.pool.doorbells[usize::from(self.index)].ring();
        }
    }

    /// For what the application did not submit, and so will not flush.
    pub(super) fn flush_alone(&mut self) {
        if self.reveal() {
            self.notify();
        }
    }

    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.completions.is_ready()
            || (self.slots.has_backlog_or_verdict
                && (self.slots.decided.is_some() || self.backlog.has_failure()))
    }

    /// Gives the reactor back its room for events, a part at a time.
    #[inline]
    pub(super) fn count_event(&mut self) {
        self.events_reaped += 1;
        if self.events_reaped == EVENTS / EVENT_REPORTS {
            self.report_events();
        }
    }

    #[cold]
    fn report_events(&mut self) {
        let argument = mem::take(&mut self.events_reaped) as u64;
        self.publish(&Sqe { opcode: Opcode::Reaped, argument, ..Sqe::default() }, &[]);
    }

    /// Cancels everything, and sees to it that no completion reaches the next `Ring`.
    pub(super) fn abandon(&mut self) {
        self.slots.conclude();
        // The reactor cuts a reconnecting connection unless it has heard of its close first.
        if self.backlog.hasten_closes() {
            self.advance_backlog();
        }
        if self.slots.disown() {
            // A slot is free: one is kept back from every submission, and one has come since.
            let (opcode, argument) = (Opcode::Abandon, self.completions.place() as u64);
            self.launch(Prepared::hidden(Sqe { opcode, argument, ..Sqe::default() }), &[]);
        }
        self.abandon_backlog();
    }

    /// For when there is no `Ring`: gives the buffers of what has completed back to the pool.
    pub(super) fn discard_completions(&mut self) {
        while self.is_ready() {
            self.reap(&mut Completion::default());
        }
        self.flush_alone();
    }
}
