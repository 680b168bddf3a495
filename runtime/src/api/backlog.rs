//! Operations that wait in the application for a slot: replies, which are never refused for want of
//! one, all those of a shared ring, and those that find the slots taken by work that will end unreported.
//! Only a ring that is full has any, and they are on the heap.

use super::completion::Completion;
use super::handles::Connection;
use super::prepare::Prepared;
use super::slots::{ANSWERS, REPLIES, Role, Slots, TIERS, lasts, rank};
use crate::error::{Error, ErrorKind};
use crate::layout::{Opcode, RESERVED_FOR_LEVEL, Sqe};
use crate::level::JAM;
use crate::sys::NEVER;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub(super) struct Waiting {
    pub op: Prepared,
    pub replicas: Box<[Connection]>,
    pub since: u64,
    pub deadline: u64,
    /// For a close or a shutdown: until when it stays behind the requests that it would make fail.
    pub follows_until: Option<u64>,
}

impl Waiting {
    /// These have an effect whatever becomes of them, which only the reactor can bring about.
    fn must_run(&self) -> bool {
        use Opcode::{
            Cancel, CancelAllOn, Close, DropOffer, Refuse, RemoveMemory, Revoke, Shutdown,
        };
        matches!(
            self.op.entry.opcode,
            Cancel | CancelAllOn | Close | DropOffer | Refuse | RemoveMemory | Revoke | Shutdown
        )
    }

    /// When it has to leave its place, if ever.
    fn due(&self) -> Option<u64> {
        self.follows_until.or((!self.must_run()).then_some(self.deadline))
    }

    /// The connections that it goes to.
    fn peers(&self) -> impl Iterator<Item = u64> {
        let Sqe { opcode, connection, .. } = self.op.entry;
        let single = (opcode.is_transfer() && self.replicas.is_empty()).then_some(connection);
        single.into_iter().chain(self.replicas.iter().map(|it| it.0))
    }

    /// All that it can be found by.
    fn keys(&self) -> impl Iterator<Item = Key> {
        let Sqe { opcode, connection, user_data, .. } = self.op.entry;
        let in_order = match opcode {
            Opcode::Send => Some(Key::OneWay(connection)),
            Opcode::Write => Some(Key::Write(connection)),
            _ => None,
        };
        let for_cancels = self.due().map(|_| Key::UserData(user_data));
        self.peers().map(Key::Peer).chain(in_order).chain(for_cancels)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    UserData(u64),
    Peer(u64),
    /// A connection's one-way messages. They keep their order, except that one passes those of lower tiers if
    /// a peer `is_jammed`, or the tier of the first has stood still.
    OneWay(u64),
    /// A connection's writes. No flush passes one.
    Write(u64),
}

/// A tier of slots, and a number that ascends.
type Ticket = (usize, u64);

#[derive(Default)]
pub(super) struct Backlog {
    waiting: BTreeMap<Ticket, Waiting>,
    by_deadline: BTreeSet<(u64, Ticket)>,
    by_key: BTreeSet<(Key, Ticket)>,
    pub is_jammed: bool,
    /// When each tier last moved, or began to wait.
    moved_at: [u64; TIERS],
    /// For each tier, a share for each slot that went to an operation before an overdue one.
    passes: [Arc<()>; TIERS],
    last_number: u64,
    /// How often the oldest has had its turn.
    pub turns: u64,
    /// The completions of those that have ended here.
    pub failed: VecDeque<Completion>,
    refusals: usize,
    /// The calls of the fan-outs that wait.
    pub replicas: usize,
    /// These wait for their time, and so are no stall.
    pub sleeps: usize,
    pub allocations: usize,
    /// The deadlines of the `Timer` operations in flight, the earliest last.
    pub timers: Vec<u64>,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    /// The tickets with this key, in the tiers below `end`.
    fn tickets(&self, key: Key, end: usize) -> impl Iterator<Item = Ticket> {
        self.by_key.range((key, (0, 0))..(key, (end, 0))).map(|&(_, ticket)| ticket)
    }

    /// Of the tickets with this key and a number below `number`, the first in each tier.
    fn firsts_before(&self, key: Key, number: u64) -> impl Iterator<Item = Ticket> {
        let first = move |tier| self.by_key.range((key, (tier, 0))..(key, (tier, number))).next();
        (0..TIERS).filter_map(first).map(|&(_, ticket)| ticket)
    }

    /// Whether the entry is a close or a shutdown that requests which wait would come too late for.
    pub(super) fn would_be_closed_out_by(&self, entry: &Sqe) -> bool {
        let Sqe { opcode, connection: to, argument, .. } = *entry;
        match opcode {
            Opcode::Close if argument == 0 => self.tickets(Key::Peer(to), REPLIES).next().is_some(),
            Opcode::Shutdown => self.has_request_before(u64::MAX),
            _ => false,
        }
    }

    fn has_request_before(&self, number: u64) -> bool {
        (0..REPLIES).filter_map(|tier| self.first_of(tier)).any(|(&(_, its), _)| its < number)
    }

    /// Refusals leave only while the ring is polled, so the last failure is kept until they have.
    pub(super) fn has_failure(&self) -> bool {
        self.failed.len() > usize::from(self.refusals != 0)
    }

    pub(super) fn earliest_deadline(&self) -> u64 {
        self.by_deadline.first().map_or(NEVER, |first| first.0)
    }

    /// A flush waits in the lowest tier of its writes, where it holds up nothing deeper than they do.
    fn line_for(&self, entry: &Sqe, tier: usize) -> usize {
        match entry.opcode {
            Opcode::Flush => {
                self.tickets(Key::Write(entry.connection), tier).next().map_or(tier, |it| it.0)
            }
            _ => tier,
        }
    }

    /// Whether another waits in the line that the entry would join.
    pub(super) fn is_in_the_way_of(&self, entry: &Sqe, tier: usize) -> bool {
        self.len() != 0 && self.first_of(self.line_for(entry, tier)).is_some()
    }

    fn first_of(&self, tier: usize) -> Option<(&Ticket, &Waiting)> {
        self.waiting.range((tier, 0)..(tier + 1, 0)).next()
    }

    pub(super) fn push(&mut self, waiting: Waiting) {
        self.last_number += 1;
        self.is_jammed &= !self.waiting.is_empty();
        let line = self.line_for(&waiting.op.entry, waiting.op.tier);
        let ticket = (waiting.follows_until.map_or(line, |_| 0), self.last_number);
        if self.first_of(ticket.0).is_none() {
            self.moved_at[ticket.0] = waiting.since;
        }
        self.by_deadline.extend(waiting.due().map(|due| (due, ticket)));
        self.by_key.extend(waiting.keys().map(|key| (key, ticket)));
        self.replicas += waiting.replicas.len();
        if let Some(count) = self.count_of(waiting.op.entry.opcode) {
            *count += 1;
        }
        self.waiting.insert(ticket, waiting);
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiting> {
        let waiting = self.waiting.remove(&ticket)?;
        waiting.due().map(|due| self.by_deadline.remove(&(due, ticket)));
        for key in waiting.keys() {
            self.by_key.remove(&(key, ticket));
        }
        self.replicas -= waiting.replicas.len();
        if let Some(count) = self.count_of(waiting.op.entry.opcode) {
            *count -= 1;
        }
        Some(waiting)
    }

    fn count_of(&mut self, opcode: Opcode) -> Option<&mut usize> {
        match opcode {
            Opcode::Refuse | Opcode::DropOffer => Some(&mut self.refusals),
            Opcode::Alloc => Some(&mut self.allocations),
            Opcode::Sleep => Some(&mut self.sleeps),
            _ => None,
        }
    }

    fn is_in_order(&self, (tier, number): Ticket, waiting: &Waiting, now: u64) -> bool {
        let Sqe { opcode, connection, .. } = waiting.op.entry;
        match opcode {
            _ if waiting.follows_until.is_some() => !self.has_request_before(number),
            Opcode::Flush => self.firsts_before(Key::Write(connection), number).next().is_none(),
            Opcode::Send => {
                let earlier = || self.firsts_before(Key::OneWay(connection), number);
                earlier().min_by_key(|&(_, number)| number).is_none_or(|(first, _)| {
                    earlier().all(|(its, _)| its < tier)
                        && (self.is_jammed || now.saturating_sub(self.moved_at[first]) >= JAM)
                })
            }
            _ => true,
        }
    }

    /// The first of any tier that there are slots for, the highest rank first. That would starve the
    /// others, so once one of them is overdue, only as many pass it as a level needs to make progress.
    pub(super) fn pop_ready(&mut self, slots: &Slots, now: u64) -> Option<Waiting> {
        let firsts: [_; TIERS] = std::array::from_fn(|tier| self.first_of(tier));
        let firsts = || firsts.into_iter().flatten();
        let is_overdue = |&(&ticket, it): &(&Ticket, &Waiting)| {
            now.saturating_sub(it.since) >= JAM
                && !slots.has_had_its_share(ticket.0)
                && self.is_in_order(ticket, it, now)
        };
        let passes = |(tier, number): Ticket| {
            let is_passed = |&(&(its, earlier), _): &_| rank(its) < rank(tier) && earlier < number;
            rank(tier) < ANSWERS && firsts().filter(is_passed).any(|it| is_overdue(&it))
        };
        let ready = firsts().filter(|&(&ticket, it)| {
            let tier = it.follows_until.map_or(ticket.0, |_| it.op.tier);
            (slots.has_room(tier, 1 + it.replicas.len())
                || slots.has_lasting_slot_for(&it.op.entry))
                && self.is_in_order(ticket, it, now)
                && !(Arc::strong_count(&self.passes[ticket.0]) > RESERVED_FOR_LEVEL
                    && passes(ticket))
        });
        let (&ticket, _) =
            ready.min_by_key(|((tier, number), _)| (Reverse(rank(*tier)), *number))?;
        let pass = passes(ticket).then(|| Arc::clone(&self.passes[ticket.0]));
        // A line that stands still is a stall, however many pass it.
        let waits = firsts().filter(|(_, it)| it.op.entry.opcode != Opcode::Sleep);
        let is_oldest = waits.into_iter().all(|(&(_, number), _)| number >= ticket.1);
        (self.turns, self.moved_at[ticket.0]) = (self.turns + u64::from(is_oldest), now);
        let mut waiting = self.remove(ticket)?;
        waiting.op.extras.pass = pass.filter(|_| !lasts(&waiting.op.entry));
        Some(waiting)
    }

    pub(super) fn pop_overdue(&mut self, now: u64) -> Option<Waiting> {
        let is_due = |first: &&(u64, Ticket)| first.0 <= now;
        while let Some(&(_, ticket)) = self.by_deadline.first().filter(is_due) {
            if let Some(waiting) = self.take_or_hasten(ticket) {
                return Some(waiting);
            }
        }
        None
    }

    /// Takes it out, but for a close that follows requests. That has to run, so it passes them.
    fn take_or_hasten(&mut self, ticket: Ticket) -> Option<Waiting> {
        let waiting = self.remove(ticket)?;
        if waiting.follows_until.is_none() {
            return Some(waiting);
        }
        self.push(Waiting { follows_until: None, ..waiting });
        None
    }

    /// Has all closes pass the requests that they follow. Returns whether there were any.
    pub(super) fn hasten_closes(&mut self) -> bool {
        let closes = self.waiting.iter().filter(|(_, it)| it.follows_until.is_some());
        let tickets = Vec::from_iter(closes.map(|(&ticket, _)| ticket));
        tickets.iter().for_each(|&ticket| _ = self.take_or_hasten(ticket));
        !tickets.is_empty()
    }

    pub(super) fn take_with_user_data(&mut self, user_data: u64) -> Vec<Waiting> {
        let tickets = Vec::from_iter(self.tickets(Key::UserData(user_data), TIERS));
        tickets.into_iter().filter_map(|ticket| self.take_or_hasten(ticket)).collect()
    }

    /// All but those that have to run.
    pub(super) fn take_all(&mut self) -> Vec<Waiting> {
        let found = self.waiting.iter().filter(|(_, it)| !it.must_run());
        let tickets: Vec<Ticket> = found.map(|(&ticket, _)| ticket).collect();
        tickets.into_iter().filter_map(|ticket| self.remove(ticket)).collect()
    }

    /// Takes those that go to a connection. Fan-outs stay, and their calls to it are marked as cancelled
    /// and counted.
    pub(super) fn cancel_on(&mut self, to: Connection) -> (Vec<Waiting>, u64) {
        let (mut found, mut count) = (Vec::new(), 0);
        for ticket in Vec::from_iter(self.tickets(Key::Peer(to.0), TIERS)) {
            let Waiting { op, replicas, .. } = self.waiting.get_mut(&ticket).expect("it is listed");
            if let Role::FanOut(fan_out) = &mut op.extras.role {
                let calls = replicas.iter().rfold(0, |bits, it| bits << 1 | u32::from(*it == to));
                count += u64::from((calls & !fan_out.cancelled).count_ones());
                fan_out.cancelled |= calls;
            } else {
                found.extend(self.remove(ticket));
            }
        }
        (found, count)
    }

    /// Nobody waits for any of them any more.
    pub(super) fn disown(&mut self) {
        self.failed.clear();
        self.waiting.values_mut().for_each(|waiting| waiting.op.is_awaited = false);
    }

    /// For when the reactor has stopped.
    pub(super) fn fail_all(&mut self) {
        while let Some((&ticket, _)) = self.waiting.first_key_value() {
            if let Some(it) = self.remove(ticket) {
                self.fail(it, ErrorKind::Detached);
            }
        }
    }

    pub(super) fn fail(&mut self, Waiting { op, replicas, .. }: Waiting, kind: ErrorKind) {
        let Prepared { entry, sent, mut extras, is_awaited, .. } = op;
        let mut completion = Completion::bare(entry.user_data, Err(Error::from(kind)));
        (completion.connection, completion.sent) = (Connection(entry.connection), sent);
        if let Role::FanOut(fan_out) = &mut extras.role {
            for (place, connection) in (0..).zip(replicas) {
                let is_cancelled = fan_out.cancelled >> place & 1 == 1;
                let result = Err(if is_cancelled { ErrorKind::Cancelled } else { kind }.into());
                fan_out.count(place, &result);
                let call = Completion::bare(entry.user_data, result);
                self.failed.extend(is_awaited.then_some(Completion {
                    connection,
                    more: true,
                    ..call
                }));
            }
            completion.result = fan_out.verdict().expect("every call has failed");
        }
        extras.hand_back(&mut completion);
        self.failed.extend(is_awaited.then_some(completion));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_one_way_message_passes_only_shallower_ones_that_stand_still() {
        let mut backlog = Backlog::default();
        for level in [0, 2, 1] {
            let entry = Sqe { opcode: Opcode::Send, connection: 7, level, ..Sqe::default() };
            let op = Prepared::hidden(entry);
            backlog.push(Waiting {
                op,
                replicas: [].into(),
                since: 0,
                deadline: NEVER,
                follows_until: None,
            });
        }
        let may_go = |now| {
            let waiting = backlog.waiting.iter();
            Vec::from_iter(waiting.map(|(&ticket, it)| backlog.is_in_order(ticket, it, now)))
        };
        assert_eq!([0, JAM].map(may_go), [[true, false, false], [true, false, true]]);
    }
}
