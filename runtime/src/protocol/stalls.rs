//! Noticing what has waited for room with no progress, and naming what holds that room.

use super::drain::{Drain, Scope};
use super::inbound::Inbound;
use super::outbox::Queue;
use super::receiver::Receiver;
use super::sender::Sender;
use super::state::ClientState;
use crate::level::JAM;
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
    fn unplaced<'a>(&self, state: &'a ClientState) -> impl Iterator<Item = &'a Inbound> + use<'a> {
        let unplaced = self.receiver.fetcher.unplaced.iter(&state.inbound.stage);
        unplaced.map(|index| &state.inbound[index])
    }

    /// The wait that explains the others, what is first in it, and how many there are.
    fn worst(&self, state: &ClientState) -> Option<(Waiter, u64, u32)> {
        let Receiver { delivery, fetcher, offers, messages, .. } = self.receiver;
        let outbox = &self.sender.outbox;
        if let Some(first) = self.unplaced(state).find(|inbound| inbound.was_refused) {
            let waiter = if first.is_reply() { Waiter::Replies } else { Waiter::Requests };
            Some((waiter, first.source.transfer, fetcher.unplaced.len))
        } else if delivery.is_backed_up(&state.inbound) {
            Some((
                Waiter::Deliveries,
                state.inbound[delivery.parked.front()?].id,
                delivery.parked.len,
            ))
        } else if let Some(first) = offers.shown.front() {
            Some((Waiter::Deliveries, state.inbound[first].offer, offers.shown.len))
        } else if self.is_starving_peer {
            Some((Waiter::Credits, *messages, 1))
        } else if let Some(first) = outbox.oldest(&state.ops, Queue::ALL_MESSAGES) {
            Some((Waiter::Sends, state.ops[first].id, outbox.count(Queue::ALL_MESSAGES)))
        } else {
            let is_draining =
                self.drain.wanted >= Scope::Calls && self.drain.confirmed < Scope::Calls;
            (is_draining && delivery.unanswered() != 0).then_some((
                Waiter::Close,
                delivery.unanswered(),
                1,
            ))
        }
    }
}

#[derive(Default)]
pub(super) struct Watchdog {
    stall: Stopwatch,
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
        self.stall
            .run(waits.worst(state).map(|(waiter, key, _)| key ^ (waiter as u64) << 60), elapsed)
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
            || waits.unplaced(state).any(|inbound| inbound.was_refused && !inbound.is_reply());
        let first = waits.unplaced(state).find(|inbound| inbound.is_one_way());
        let level = first.map_or(0, Inbound::level);
        let turns = u64::from(self.asks) << 32 | u64::from(delivery.unparked);
        self.jam.run(is_short.then_some(first.map_or(turns, |it| it.source.transfer)), elapsed);
        let was_short = std::mem::take(&mut self.has_refused_credit) || fetcher.was_refused;
        let is_jammed = match delivery.jam {
            Some(_) => is_short || was_short,
            None => self.jam.nanos >= JAM && state.is_forwarding(),
        };
        is_jammed.then_some(level)
    }

    pub(super) fn stall(&self, waits: &Waits<'_>, state: &ClientState) -> Option<Stall> {
        let (waiter, _, count) = waits.worst(state).filter(|_| self.stall.is_stalled())?;
        let (session, rx) = (waits.receiver.delivery.session, &state.rx);
        let (own, all) = (rx.arena.bytes_held_by(session.index()) >> 10, rx.bytes_in_use >> 10);
        let holder = match waiter {
            Waiter::Requests => {
                format!("received buffers take {all} KiB, {own} KiB of it this peer's share")
            }
            Waiter::Replies => format!("received buffers take {all} KiB"),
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
