//! Operations that wait in the application for a slot: replies, which are never refused for want of
//! one, and all those of a shared ring. Only a ring that is full has any, and they are on the heap.

use super::completion::Completion;
use super::handles::Connection;
use super::prepare::Prepared;
use super::slots::{Slots, TIERS};
use crate::error::{Error, ErrorKind};
use crate::layout::Opcode;
use crate::sys::NEVER;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub(super) struct Waiting {
    pub op: Prepared,
    pub replicas: Box<[Connection]>,
    pub deadline: u64,
}

impl Waiting {
    /// These have an effect whatever becomes of them, which only the reactor can bring about.
    fn must_run(&self) -> bool {
        use Opcode::{Cancel, CancelAllOn, Close, Refuse, RemoveMemory, Revoke, Shutdown};
        let opcode = Opcode::from_number(self.op.entry.opcode);
        matches!(
            opcode,
            Some(Cancel | CancelAllOn | Close | Refuse | RemoveMemory | Revoke | Shutdown)
        )
    }

    fn is_one_way(&self) -> bool {
        self.op.entry.opcode == Opcode::Send as u8
    }
}

/// A tier of slots, and a number that ascends.
type Ticket = (usize, u64);

#[derive(Default)]
pub(super) struct Backlog {
    waiting: BTreeMap<Ticket, Waiting>,
    by_deadline: BTreeSet<(u64, Ticket)>,
    by_user_data: BTreeSet<(u64, Ticket)>,
    /// One-way messages keep their order across the tiers, unless a peer `is_jammed`.
    one_way: BTreeSet<u64>,
    pub is_jammed: bool,
    last_number: u64,
    /// How many have had their turn.
    pub turns: u64,
    /// The completions of those that have ended here.
    pub failed: VecDeque<Completion>,
    pub has_timer: bool,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn earliest_deadline(&self) -> u64 {
        self.by_deadline.first().map_or(NEVER, |first| first.0)
    }

    pub(super) fn push(&mut self, waiting: Waiting) {
        self.last_number += 1;
        let ticket = (waiting.op.tier(), self.last_number);
        if !waiting.must_run() {
            self.by_deadline.insert((waiting.deadline, ticket));
            self.by_user_data.insert((waiting.op.entry.user_data, ticket));
        }
        if waiting.is_one_way() {
            self.one_way.insert(ticket.1);
        }
        self.waiting.insert(ticket, waiting);
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiting> {
        let waiting = self.waiting.remove(&ticket)?;
        self.by_deadline.remove(&(waiting.deadline, ticket));
        self.by_user_data.remove(&(waiting.op.entry.user_data, ticket));
        self.one_way.remove(&ticket.1);
        Some(waiting)
    }

    /// The first of any tier that there are slots for.
    pub(super) fn pop_ready(&mut self, slots: &Slots) -> Option<Waiting> {
        let first_of = |tier: usize| self.waiting.range((tier, 0)..(tier + 1, 0)).next();
        let (&ticket, _) =
            (0..TIERS).rev().filter_map(first_of).find(|&(&(tier, number), it)| {
                let is_in_order =
                    !it.is_one_way() || self.is_jammed || self.one_way.first() == Some(&number);
                is_in_order && slots.has_room(tier, 1 + it.replicas.len())
            })?;
        self.turns += 1;
        self.remove(ticket)
    }

    pub(super) fn pop_overdue(&mut self, now: u64) -> Option<Waiting> {
        let &(_, ticket) = self.by_deadline.first().filter(|first| first.0 <= now)?;
        self.remove(ticket)
    }

    pub(super) fn pop_with_user_data(&mut self, user_data: u64) -> Option<Waiting> {
        let all = (user_data, (0, 0))..=(user_data, (TIERS, 0));
        let &(_, ticket) = self.by_user_data.range(all).next()?;
        self.remove(ticket)
    }

    /// Those that pass the `test`, but for any that have to run.
    pub(super) fn extract(&mut self, test: impl Fn(&Waiting) -> bool) -> Vec<Waiting> {
        let found = self.waiting.iter().filter(|(_, it)| !it.must_run() && test(it));
        let tickets: Vec<Ticket> = found.map(|(&ticket, _)| ticket).collect();
        tickets.into_iter().filter_map(|ticket| self.remove(ticket)).collect()
    }

    /// Nobody waits for any of them any more.
    pub(super) fn disown(&mut self) {
        self.failed.clear();
        self.waiting.values_mut().for_each(|waiting| waiting.op.is_awaited = false);
    }

    /// For when the reactor has stopped.
    pub(super) fn fail_all(&mut self) {
        while let Some((&ticket, _)) = self.waiting.first_key_value() {
            self.remove(ticket).into_iter().for_each(|it| self.fail(it, ErrorKind::Detached));
        }
    }

    pub(super) fn fail(&mut self, Waiting { op, .. }: Waiting, kind: ErrorKind) {
        let Prepared { entry, sent, extras, is_awaited, .. } = op;
        let mut completion = Completion::bare(entry.user_data, Err(Error::from(kind)));
        (completion.connection, completion.sent) = (Connection(entry.connection), sent);
        extras.hand_back(&mut completion);
        self.failed.extend(is_awaited.then_some(completion));
    }
}
