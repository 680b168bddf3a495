//! Moving operations through a ring's backlog: in, on to their slots, and out when they fail.

use super::backlog::Waiting;
use super::completion::Completion;
use super::handles::{Connection, Request};
use super::prepare::Prepared;
use super::ring_state::RingState;
use super::slots::{Extras, Role};
use crate::error::{ErrorKind, Reason};
use crate::layout::{Opcode, Sqe};
use crate::sys::NEVER;

/// How often the backlog is looked at while no slot comes free: seldom enough for idle threads to sleep.
const TIMER_PERIOD: u64 = 10_000_000;
/// A deadline that is this much before the next look gets a timer of its own.
const TIMER_SLACK: u64 = 1_000_000;

impl RingState {
    /// Starts an operation in its turn.
    pub(super) fn enqueue(&mut self, mut op: Prepared, replicas: &[Connection]) {
        let follows = self.backlog.len() != 0 && self.backlog.would_be_closed_out_by(&op.entry);
        if (self.backlog.len() == 0 && self.slots.has_room(op.tier, 1 + replicas.len()))
            || (!follows && self.slots.has_lasting_slot_for(&op.entry))
        {
            return self.launch(op, replicas);
        }
        if follows && op.entry.timeout == 0 {
            op.entry.timeout = self.pool.grace;
        }
        let (now, timeout) = (self.pool.clock.now(), op.entry.timeout);
        // The longest timeout is not the same as none, which for a close means `grace`.
        let deadline =
            if timeout == 0 { NEVER } else { now.saturating_add(timeout).min(NEVER - 1) };
        // The other half is for the drain, which may also be what frees the slots.
        let follows_until = follows.then(|| now + timeout.min(self.pool.grace) / 2);
        self.slots.awaited += usize::from(op.is_awaited);
        let replicas = replicas.into();
        self.backlog.push(Waiting { op, replicas, since: now, deadline, follows_until });
        self.advance_backlog();
    }

    /// Tells the caller of a reply that has failed on this side.
    pub(super) fn refuse_call_of(&mut self, entry: &Sqe, cause: ErrorKind) {
        if entry.opcode.ends_call() {
            let connection = Connection(entry.connection);
            let request = Request { connection, session: entry.operand, id: entry.argument };
            self.refuse_call(request, cause, Reason::ReplyFailed);
        }
    }

    pub(super) fn refuse_call(&mut self, request: Request, cause: ErrorKind, reason: Reason) {
        self.enqueue(Prepared::refusal(request, cause, reason), &[]);
    }

    fn fail_waiting(&mut self, waiting: Waiting, kind: ErrorKind) {
        let entry = waiting.op.entry;
        self.backlog.fail(waiting, kind);
        self.slots.has_backlog_or_verdict = true;
        self.refuse_call_of(&entry, kind);
        if entry.opcode.answers_offer() {
            let Sqe { connection, argument, .. } = entry;
            let entry = Sqe { opcode: Opcode::DropOffer, connection, argument, ..Sqe::default() };
            self.enqueue(Prepared::hidden(entry), &[]);
        }
    }

    /// For an entry that may be a cancel: ends what it names here, and has it count those too.
    pub(super) fn cancel_waiting(&mut self, entry: &mut Sqe) {
        let found = match entry.opcode {
            Opcode::Cancel => self.backlog.take_with_user_data(entry.argument),
            Opcode::CancelAllOn if entry.connection != Connection::NONE.0 => {
                let (found, calls) = self.backlog.cancel_on(Connection(entry.connection));
                entry.operand += calls;
                found
            }
            _ => return,
        };
        let count: u64 = found.iter().map(|it| it.replicas.len().max(1) as u64).sum();
        entry.operand += count;
        self.pool.segment.count_failures(count);
        found.into_iter().for_each(|it| self.fail_waiting(it, ErrorKind::Cancelled));
    }

    /// For a ring that is being dropped.
    pub(super) fn abandon_backlog(&mut self) {
        self.backlog.disown();
        for waiting in self.backlog.take_all() {
            self.fail_waiting(waiting, ErrorKind::Cancelled);
        }
    }

    pub(super) fn advance_backlog(&mut self) {
        let now = self.pool.clock.now();
        // All are taken out first, since failing a reply comes back here with its refusal.
        let overdue = Vec::from_iter(std::iter::from_fn(|| self.backlog.pop_overdue(now)));
        for waiting in overdue {
            if waiting.op.entry.opcode != Opcode::Sleep {
                self.pool.segment.count_timeout();
            }
            self.fail_waiting(waiting, ErrorKind::TimedOut);
        }
        while let Some(Waiting { mut op, replicas, deadline, .. }) =
            self.backlog.pop_ready(&self.slots, now)
        {
            op.entry.timeout =
                if deadline == NEVER { 0 } else { deadline.saturating_sub(now).max(1) };
            self.slots.awaited -= usize::from(op.is_awaited);
            self.launch(op, &replicas);
        }
        if self.backlog.len() != 0 {
            self.slots.has_backlog_or_verdict = true;
            self.set_timer(now);
        }
    }

    fn set_timer(&mut self, now: u64) {
        // All rings look at the same moments, so that their reactor can sleep in between.
        let to_next_look = TIMER_PERIOD - now % TIMER_PERIOD;
        let timeout = self.backlog.earliest_deadline().saturating_sub(now).clamp(1, to_next_look);
        let (opcode, operand) = (Opcode::Timer, self.backlog.turns);
        let argument = (self.backlog.len() - self.backlog.sleeps) as u64;
        let entry = Sqe { opcode, timeout, argument, operand, ..Sqe::default() };
        let is_too_late = |&next: &u64| now + timeout + TIMER_SLACK < next;
        let next = self.backlog.timers.last();
        if next.is_none_or(|next| is_too_late(next) && self.slots.has_lasting_slot_for(&entry)) {
            self.backlog.timers.push(now + timeout);
            let extras = Extras { role: Role::Timer, ..Extras::default() };
            self.launch(Prepared { extras, ..Prepared::hidden(entry) }, &[]);
        }
    }

    /// [`Self::reap`], while something besides the queue needs seeing to.
    #[cold]
    pub(super) fn reap_slowly(&mut self, out: &mut Completion) -> bool {
        let is_wanted = if self.slots.decided.is_some() {
            self.slots.conclude().map(|verdict| *out = verdict).is_some()
        } else if self.backlog.has_failure()
            && let Some(failed) = self.backlog.failed.pop_front()
        {
            self.slots.awaited -= usize::from(!failed.more);
            *out = failed;
            true
        } else {
            self.reap_entry(out)
        };
        self.slots.has_backlog_or_verdict =
            self.slots.decided.is_some() || !self.backlog.failed.is_empty();
        if self.backlog.len() != 0 {
            self.advance_backlog();
            self.flush_alone();
        }
        is_wanted
    }
}
