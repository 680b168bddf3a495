//! Noticing what has waited for room with no progress, and naming what holds that room.

use super::drain::{Drain, Scope};
use super::inbound::Inbound;
use super::ops::{Op, OpTable, index_of};
use super::outbox::Queue;
use super::receiver::Receiver;
use super::sender::Sender;
use super::state::ClientState;
use crate::level::{self, JAM};
use crate::stats::{Stall, Waiter};

/// A wait this long is a stall.
const STALL: u64 = 1_000_000_000;

/// For how long the same thing has been first to wait, as of the last tick.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stopwatch {
    /// Changes whenever there is progress.
    key: Option<u64>,
    pub nanos: u64,
}

impl Stopwatch {
    /// Returns whether a stall has just begun.
    pub(crate) fn run(&mut self, key: Option<u64>, elapsed: u64) -> bool {
        let was_stalled = self.is_stalled();
        let is_same = std::mem::replace(&mut self.key, key) == key && key.is_some();
        self.nanos = if is_same { self.nanos + elapsed } else { 0 };
        self.is_stalled() && !was_stalled
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.nanos >= STALL
    }
}

/// The parts of an endpoint that have something waiting.
pub(super) struct Waits<'a> {
    pub sender: &'a Sender,
    pub receiver: &'a Receiver,
    pub drain: &'a Drain,
    /// Whether the peer has been refused credit, and still wants it.
    pub is_starving_peer: bool,
}

impl Waits<'_> {
    fn awaiting_room<'a>(
        &self,
        state: &'a ClientState,
    ) -> impl Iterator<Item = &'a Inbound> + use<'a> {
        let awaiting_room = self.receiver.fetcher.awaiting_room.iter(&state.inbound.stage);
        awaiting_room.map(|index| &state.inbound[index])
    }

    /// The wait that explains the others. `asks` counts the times that the peer has run out of credit.
    fn worst(&self, state: &ClientState, asks: u32) -> Option<Wait> {
        let Receiver { delivery, fetcher, offers, .. } = self.receiver;
        let (outbox, table) = (&self.sender.outbox, &state.inbound);
        let refused = self.awaiting_room(state).find(|inbound| inbound.was_refused);
        let (waiter, count, first, served) = if let Some(first) =
            refused.filter(|it| !fetcher.is_behind_landing(table, it))
        {
            let waiter = if first.is_reply() { Waiter::Replies } else { Waiter::Requests };
            let line = state.rx.arena.line_of(first.level(), first.is_reply());
            // Moving up among other connections is progress too.
            let moves = state.rx.arena.moves_of(delivery.session.index(), line);
            let (first, served) = (first.source.transfer, u64::from(fetcher.found_room));
            (waiter, fetcher.awaiting_room.len, first ^ moves << 32, served + moves)
        } else if delivery.is_backed_up(table) {
            let served = delivery.served + u64::from(delivery.unparked);
            (Waiter::Deliveries, delivery.parked.len, table[delivery.parked.front()?].id, served)
        } else if let Some(first) = offers.shown.front() {
            (Waiter::Deliveries, offers.shown.len, table[first].offer, offers.answered.into())
        } else if self.is_starving_peer && delivery.parked.len == 0 {
            (Waiter::Credits, 1, asks.into(), asks.into())
        } else if let Some(first) = outbox.oldest(&state.ops, Queue::ALL_MESSAGES) {
            let count = outbox.count(Queue::ALL_MESSAGES);
            (Waiter::Sends, count, state.ops[first].id, self.sender.messages)
        } else if self.drain.wanted >= Scope::Calls
            && self.drain.confirmed < Scope::Calls
            && let unanswered @ 1.. = delivery.unanswered()
        {
            (Waiter::Close, 1, unanswered, unanswered)
        } else {
            return None;
        };
        Some(Wait { waiter, count, first, served })
    }
}

#[derive(Clone, Copy)]
struct Wait {
    waiter: Waiter,
    count: u32,
    /// Names what is first in it.
    first: u64,
    /// Changes whenever one that waits is served.
    served: u64,
}

impl Wait {
    /// The first may have left because it timed out, and those that were served may have passed it.
    fn has_moved_since(&self, before: &Self) -> bool {
        self.waiter != before.waiter || (self.first != before.first && self.served != before.served)
    }
}

/// Tells whether a client passes work on, and so may be part of a cycle.
#[derive(Default)]
pub(super) struct ForwardingWatch {
    /// If that was asked since the last tick.
    pub answer: Option<bool>,
    /// The id of a reply that was under way when it was last asked.
    watched_reply: Option<u64>,
}

impl ForwardingWatch {
    /// Work that waits in the application for a slot or a buffer cannot be seen from here. But then
    /// deeper work holds those: either more that was passed on, or replies that are stuck.
    fn is_forwarding(&mut self, ops: &OpTable) -> bool {
        let is_forwarded = |op: &Op| !op.opcode.ends_call() && level::of_request(op.id) != 0;
        let answer = self.answer.unwrap_or_else(|| {
            ops.live().any(|index| is_forwarded(&ops[index])) || self.has_stuck_reply(ops)
        });
        *self.answer.insert(answer)
    }

    /// Watches one reply after another, each from one tick to the next.
    fn has_stuck_reply(&mut self, ops: &OpTable) -> bool {
        let last = self.watched_reply;
        if last.is_some_and(|id| ops.find(id).is_some()) {
            return true;
        }
        let replies = ops.live().filter(|&index| ops[index].opcode.ends_call());
        let place = last.map(index_of);
        let next = replies.min_by_key(|&index| (Some(index) <= place, index));
        self.watched_reply = next.map(|index| ops[index].id);
        false
    }
}

#[derive(Default)]
pub(super) struct Watchdog {
    stall: Stopwatch,
    /// The worst wait at the last tick, and how often that has moved.
    last: Option<Wait>,
    moves: u64,
    jam: Stopwatch,
    /// How often the peer has run out of credit, and whether it was refused more since the last tick.
    pub asks: u32,
    pub has_refused_credit: bool,
}

impl Watchdog {
    /// Returns whether a stall has just begun.
    pub(super) fn watch_stalls(
        &mut self,
        waits: &Waits<'_>,
        state: &ClientState,
        elapsed: u64,
    ) -> bool {
        let wait = waits.worst(state, self.asks);
        let both = wait.zip(std::mem::replace(&mut self.last, wait));
        self.moves += u64::from(both.is_some_and(|(now, before)| now.has_moved_since(&before)));
        self.stall.run(wait.map(|_| self.moves), elapsed)
    }

    /// Returns the new `Delivery::jam`. Once messages have had to pass, they
    /// go on doing so until nothing has waited for a whole tick.
    pub(super) fn watch_jam(
        &mut self,
        waits: &Waits<'_>,
        state: &mut ClientState,
        elapsed: u64,
    ) -> Option<u8> {
        let Receiver { delivery, fetcher, .. } = waits.receiver;
        let is_short = waits.is_starving_peer
            || waits.awaiting_room(state).any(|inbound| inbound.was_refused && !inbound.is_reply());
        let first = waits.awaiting_room(state).find(|inbound| inbound.is_one_way());
        let level = first.map_or(0, Inbound::level);
        let turns = u64::from(self.asks) << 32 | u64::from(delivery.unparked);
        self.jam.run(is_short.then_some(first.map_or(turns, |it| it.source.transfer)), elapsed);
        let was_short = std::mem::take(&mut self.has_refused_credit) || fetcher.was_refused;
        let is_jammed = match delivery.jam {
            Some(_) => is_short || was_short,
            None => self.jam.nanos >= JAM && state.forwarding.is_forwarding(&state.ops),
        };
        is_jammed.then_some(level)
    }

    pub(super) fn stall(&self, waits: &Waits<'_>, state: &ClientState) -> Option<Stall> {
        let Wait { waiter, count, .. } =
            waits.worst(state, self.asks).filter(|_| self.stall.is_stalled())?;
        let (session, rx) = (waits.receiver.delivery.session, &state.rx);
        let (own, all) = (rx.arena.bytes_held_by(session.index()) >> 10, rx.bytes_in_use >> 10);
        let holder = match waiter {
            Waiter::Requests => {
                format!("received buffers take {all} KiB, {own} KiB of it this peer's share")
            }
            Waiter::Replies => format!("received buffers take {all} KiB"),
            Waiter::Credits if rx.small_held(session.index()) == 0 => {
                "the application holds the small bodies of connections that have gone".into()
            }
            Waiter::Credits => {
                format!(
                    "the application holds {} of its small bodies",
                    rx.small_held(session.index())
                )
            }
            Waiter::Deliveries if !waits.receiver.delivery.is_backed_up(&state.inbound) => {
                "the application has not placed or declined their offers".into()
            }
            Waiter::Deliveries if waits.receiver.delivery.has_receive(state) => {
                "the receive's ring is full of completions that are not reaped".into()
            }
            Waiter::Deliveries => "the application has no receive".into(),
            Waiter::Close => {
                format!(
                    "the application has not answered up to {} calls",
                    waits.receiver.delivery.unanswered()
                )
            }
            _ => "the peer has not taken the earlier ones".into(),
        };
        Some(Stall::new(waiter, session.handle, count.into(), self.stall.nanos, holder))
    }
}
