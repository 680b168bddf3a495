//! How queue pairs join a [`Nic`], fail and leave it. None of this is on the data path.

use super::{Nic, seated};
use crate::link::verbs::device::MAX_BATCH;
use crate::link::verbs::mailbox::{Notice, Request};
use crate::link::verbs::pair::{Fault, Intake, Stage, WorkId};
use crate::link::verbs::{NicEvents, QueuePairId, Seat};

/// How long, from the next tick, a closed pair's last packets have to be acknowledged.
const LINGER_NANOSECONDS: u64 = 250_000_000;

/// Work that must wait until the CQs have been emptied of what came before it.
#[derive(Clone, Copy)]
pub(super) enum Chore {
    DeliverEarly(Seat),
    Report(Seat),
    HandOver(Seat),
    Remove(Seat),
    Retire,
}

impl Nic {
    /// Starts events for a queue pair; frames that came early are delivered by the next poll.
    pub(crate) fn adopt(&mut self, pair: QueuePairId, connection: u32) {
        self.read_notices();
        self.chores.push(Chore::DeliverEarly(pair.seat));
        let pair = seated(&mut self.pairs, pair.seat);
        (pair.connection, pair.stage) = (Some(connection), Stage::Open);
    }

    /// Tears an adopted queue pair down; `closed` is its only further event, and always comes.
    pub(crate) fn close(&mut self, pair: QueuePairId) {
        self.close_seat(pair.seat);
    }

    pub(super) fn close_seat(&mut self, seat: Seat) {
        let mut wire = self.wire_at(seat);
        wire.flush();
        (wire.pair.stage, wire.pair.intake) = (Stage::Lingering { until: None }, Intake::Drop);
        self.linger(seat);
    }

    /// Stops a lingering pair once all that it sent has arrived, or never will.
    pub(super) fn linger(&mut self, seat: Seat) {
        let mut wire = self.wire_at(seat);
        if !matches!(wire.pair.stage, Stage::Lingering { .. }) {
            return;
        }
        if wire.pair.fault.is_some() || wire.pair.ledger.is_empty() {
            self.stop(seat);
        } else {
            wire.mark_end();
        }
    }

    pub(super) fn check_lingering(&mut self, seat: Seat, now: u64) {
        if let Stage::Lingering { until } = &mut seated(&mut self.pairs, seat).stage
            && now >= *until.get_or_insert(now + LINGER_NANOSECONDS)
        {
            self.stop(seat);
        }
    }

    fn stop(&mut self, seat: Seat) {
        seated(&mut self.pairs, seat).stage = Stage::Stopping;
        self.mailbox.request(Request::Stop(seat));
    }

    /// Keeps a packet until its pair is adopted, unless the peer had no credit for it.
    #[cold]
    pub(super) fn hold(&mut self, seat: Seat, id: WorkId, len: u32) -> bool {
        let held = self.early.iter().filter(|early| early.0 == seat).count();
        let honest = held < seated(&mut self.pairs, seat).credits.capacity();
        if honest {
            self.early.push((seat, id, len));
        } else {
            self.expel(seat, Fault::Overspent);
        }
        honest
    }

    /// Ends a pair's sending. What has arrived is still delivered, and then the fault is reported.
    #[cold]
    pub(super) fn fail(&mut self, seat: Seat, fault: Fault) {
        let pair = seated(&mut self.pairs, seat);
        if pair.fault.is_none() {
            pair.fault = Some(fault);
            self.chores.push(Chore::Report(seat));
        }
    }

    /// As [`Self::fail`], for a peer whose packets are worth nothing from here on.
    #[cold]
    pub(super) fn expel(&mut self, seat: Seat, fault: Fault) {
        self.fail(seat, fault);
        seated(&mut self.pairs, seat).intake = Intake::Drop;
    }

    /// A CQ, the SRQ or the whole device has failed.
    #[cold]
    pub(super) fn give_up(&mut self) {
        self.cqs.clear();
        if !std::mem::replace(&mut self.given_up, true) {
            self.mailbox.request(Request::GiveUp);
        }
        for at in 0..self.by_number.len() {
            self.fail(self.by_number[at].1, Fault::Device);
        }
    }

    #[cold]
    pub(super) fn read_notices(&mut self) {
        for notice in self.mailbox.take_notices() {
            match notice {
                Notice::Cq { cq, entries } => self.cqs.push((cq, entries)),
                Notice::Buffers(block) => {
                    self.receiver.add(&block);
                    self.sender.add(block.send);
                }
                Notice::Windows(windows) => self.sender.windows.add(windows),
                Notice::Seated(mut pair) => {
                    self.receiver.seat(&mut pair);
                    let at = self.by_number.partition_point(|entry| entry.0 <= pair.number);
                    self.by_number.insert(at, (pair.number, pair.seat));
                    let seat = usize::from(pair.seat);
                    self.pairs[seat] = Some(pair);
                }
                Notice::Established(seat, terms) => {
                    let pair = seated(&mut self.pairs, seat);
                    pair.credits.start(terms.credits);
                    pair.terms = terms;
                }
                Notice::Failed(seat, fault) => self.fail(seat, fault),
                Notice::Retired => self.chores.push(Chore::Retire),
                Notice::Stopped { seat, drained } => {
                    self.receiver.may_have_lost_buffers |= !drained;
                    let pair = seated(&mut self.pairs, seat);
                    (pair.stage, pair.intake) = (Stage::Stopping, Intake::Drop);
                    self.chores.extend([Chore::DeliverEarly(seat), Chore::HandOver(seat)]);
                }
                Notice::Destroyed(seat) => {
                    // The device may give its number to the next pair.
                    self.by_number.retain(|entry| entry.1 != seat);
                    self.chores.push(Chore::Remove(seat));
                }
            }
        }
    }

    #[cold]
    pub(super) fn do_chores(&mut self, events: &mut impl NicEvents) {
        self.read_notices();
        self.sender.post();
        while let Some((seat, fault)) = self.sender.broken.pop() {
            self.fail(seat, fault);
        }
        let chores = std::mem::take(&mut self.chores);
        if !chores.is_empty() {
            self.empty_cqs(events);
        }
        for chore in chores {
            match chore {
                Chore::DeliverEarly(seat) => self.deliver_early(seat, events),
                Chore::Report(seat) => self.report(seat, events),
                Chore::HandOver(seat) => {
                    let windows = self.sender.windows.surrender(|owner| owner == seat);
                    self.mailbox.request(Request::Destroy(seat, windows));
                }
                Chore::Remove(seat) => self.remove(seat, events),
                Chore::Retire => self.retire(),
            }
        }
    }

    /// Handles every completion that the CQs hold now.
    fn empty_cqs(&mut self, events: &mut impl NicEvents) {
        for at in 0..self.cqs.len() {
            let batches = self.cqs.get(at).map_or(0, |&(_, entries)| entries.div_ceil(MAX_BATCH));
            _ = (0..batches).any(|_| self.poll_cq(at, events) < MAX_BATCH);
        }
    }

    fn deliver_early(&mut self, seat: Seat, events: &mut impl NicEvents) {
        let pair = seated(&mut self.pairs, seat);
        if pair.intake == Intake::Hold {
            pair.intake = Intake::Deliver;
        }
        let early: Vec<_> = self.early.extract_if(.., |early| early.0 == seat).collect();
        for (_, id, len) in early {
            self.received(seat, id, len, events);
        }
        self.refill_own();
        if seated(&mut self.pairs, seat).fault.is_some() {
            self.chores.push(Chore::Report(seat));
        }
    }

    fn report(&mut self, seat: Seat, events: &mut impl NicEvents) {
        let Some(pair) = self.pairs[usize::from(seat)].as_deref_mut() else { return };
        let Some(fault) = pair.fault else { return };
        if let Some(connection) = pair.listener().filter(|_| pair.intake != Intake::Hold) {
            (pair.fault_reported, pair.intake) = (true, Intake::Drop);
            events.failed(connection, fault.into());
        }
        self.linger(seat);
    }

    fn remove(&mut self, seat: Seat, events: &mut impl NicEvents) {
        let Some(mut pair) = self.pairs[usize::from(seat)].take() else { return };
        self.hopeful.retain(|&other| other != seat);
        self.sender.reclaim(&mut pair);
        pair.credits.repay(&mut self.receiver.lender);
        self.recover_lost_buffers();
        // The seat is free before the reactor hears that it may connect again.
        self.mailbox.vacate(seat);
        pair.connection.inspect(|&connection| events.closed(connection));
    }

    fn retire(&mut self) {
        self.clear_fd();
        self.cqs.clear();
        (self.channel, self.given_up) = (None, true);
        self.mailbox.request(Request::Release);
    }

    pub(super) fn recover_lost_buffers(&mut self) {
        let pairs = self.pairs.iter().flatten().map(Box::as_ref);
        if !self.given_up && self.receiver.recover_lost(pairs).is_err() {
            self.give_up();
        }
    }
}
