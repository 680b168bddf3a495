//! Moving operations through a ring's backlog: in, on to their slots, and out when they fail.

use super::backlog::Waiting;
use super::completion::Completion;
use super::handles::{Connection, Request};
use super::prepare::Prepared;
use super::ring_state::RingState;
use super::slots::{self, Extras, Role};
use crate::error::{ErrorKind, Reason};
use crate::layout::{Opcode, Sqe};
use crate::sys::NEVER;

/// How often the backlog is looked at while no slot comes free, and so the most by which one of its
/// deadlines can be late.
const TIMER_PERIOD: u64 = 10_000_000;

impl RingState {
    /// Starts an operation in its turn.
    pub(super) fn enqueue(&mut self, op: Prepared, replicas: &[Connection]) {
        if (self.backlog.len() == 0 && self.slots.has_room(op.tier(), 1 + replicas.len()))
            || self.slots.has_lasting_slot_for(&op.entry)
        {
            return self.launch(op, replicas);
        }
        let (now, timeout) = (self.pool.clock.now(), op.entry.timeout);
        // The longest timeout is not the same as none, which for a close means `grace`.
        let deadline =
            if timeout == 0 { NEVER } else { now.saturating_add(timeout).min(NEVER - 1) };
        self.slots.awaited += usize::from(op.is_awaited);
        self.backlog.push(Waiting { op, replicas: replicas.into(), since: now, deadline });
        self.advance_backlog();
    }

    /// Whether an operation that needs so many slots is to wait on a plain ring, and not be refused.
    pub(super) fn lets_wait(&self, entry: &Sqe, slots: usize) -> bool {
        let tier = slots::tier(entry, true);
        if self.backlog.len() != 0 && self.backlog.precedes(entry) {
            return self.slots.has_room(tier, slots + self.backlog.len());
        }
        // Late and timed-out calls free their slots without a completion, so an application that waits for one
        // before it tries again could wait for ever. With this operation it has one to wait for.
        let has_hidden =
            self.slots.taken() > self.slots.awaited + usize::from(self.backlog.has_timer);
        has_hidden
            && self.backlog.has_only_refusals()
            && !self.slots.has_room(tier, slots)
            && !self.slots.has_had_its_share(slots::waiting_tier(entry, true))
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
        let is_on_connection = |it: &Waiting| {
            let is_transfer = it.op.entry.opcode.is_transfer();
            is_transfer && it.op.entry.connection == entry.connection
        };
        let found = match entry.opcode {
            Opcode::Cancel => {
                std::iter::from_fn(|| self.backlog.pop_with_user_data(entry.argument)).collect()
            }
            Opcode::CancelAllOn if entry.connection != Connection::NONE.0 => {
                entry.operand += self.backlog.cancel_replica(Connection(entry.connection));
                self.backlog.extract(is_on_connection)
            }
            _ => return,
        };
        entry.operand += found.iter().map(|it| it.replicas.len().max(1) as u64).sum::<u64>();
        found.into_iter().for_each(|it| self.fail_waiting(it, ErrorKind::Cancelled));
    }

    /// For a ring that is being dropped.
    pub(super) fn abandon_backlog(&mut self) {
        self.backlog.disown();
        for waiting in self.backlog.extract(|_| true) {
            self.fail_waiting(waiting, ErrorKind::Cancelled);
        }
    }

    fn advance_backlog(&mut self) {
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
        let count = self.backlog.len() as u64;
        if count != 0 && !std::mem::replace(&mut self.backlog.has_timer, true) {
            let timeout =
                self.backlog.earliest_deadline().saturating_sub(now).clamp(1, TIMER_PERIOD);
            let (opcode, operand) = (Opcode::Timer, self.backlog.turns);
            let argument = count - self.backlog.sleeps as u64;
            let entry = Sqe { opcode, timeout, argument, operand, ..Sqe::default() };
            let extras = Extras { role: Role::Timer, ..Extras::default() };
            self.launch(Prepared { extras, ..Prepared::hidden(entry) }, &[]);
        }
        self.slots.has_backlog_or_verdict |= count != 0;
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
