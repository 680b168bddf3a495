//! How queue pairs join a [`Nic`], fail and leave it. None of this is on the data path.

use super::{Nic, placed};
use crate::link::data::Device;
use crate::link::verbs::device::{MAX_BATCH, Status};
use crate::link::verbs::mailbox::{Notice, Request};
use crate::link::verbs::queue_pair::{Fault, Intake, Stage, WorkId};
use crate::link::verbs::windows::Supply;
use crate::link::verbs::{DeviceEvents, QpIndex};

/// How long, from the next tick, a closed pair's last packets have to be acknowledged.
const LINGER_NANOSECONDS: u64 = 250_000_000;

/// Work that must wait until the CQs have been emptied of what came before it.
#[derive(Clone, Copy)]
pub(super) enum Deferred {
    DeliverEarly(QpIndex),
    Report(QpIndex),
    HandOver(QpIndex),
    Remove(QpIndex),
    /// Of the pairs that await windows.
    ResumeRegions,
    Retire,
}

impl Nic {
    /// Starts events for a queue pair; frames that came early are delivered by the next poll.
    pub(super) fn adopt_qp(&mut self, qp_index: QpIndex, connection: u32) {
        self.read_notices();
        self.deferred.push(Deferred::DeliverEarly(qp_index));
        let pair = placed(&mut self.pairs, qp_index);
        (pair.connection, pair.stage) = (Some(connection), Stage::Open);
    }

    /// Tears an adopted queue pair down; `closed` is its only further event, and always comes.
    pub(super) fn close_qp(&mut self, qp_index: QpIndex) {
        let mut wire = self.wire_at(qp_index);
        wire.flush();
        (wire.pair.stage, wire.pair.intake) = (Stage::Lingering { until: None }, Intake::Drop);
        self.linger(qp_index);
    }

    /// As [`Self::close_qp`], without lingering.
    pub(super) fn abort_qp(&mut self, qp_index: QpIndex) {
        self.close_qp(qp_index);
        if matches!(placed(&mut self.pairs, qp_index).stage, Stage::Lingering { .. }) {
            self.stop(qp_index);
        }
    }

    /// Stops a lingering pair once all that it sent has arrived, or never will.
    pub(super) fn linger(&mut self, qp_index: QpIndex) {
        let mut wire = self.wire_at(qp_index);
        if !matches!(wire.pair.stage, Stage::Lingering { .. }) {
            return;
        }
        if wire.pair.fault.is_some() || wire.pair.send_queue.is_empty() {
            self.stop(qp_index);
        } else {
            wire.mark_end();
        }
    }

    pub(super) fn check_lingering(&mut self, qp_index: QpIndex, now: u64) {
        if let Stage::Lingering { until } = &mut placed(&mut self.pairs, qp_index).stage
            && now >= *until.get_or_insert(now + LINGER_NANOSECONDS)
        {
            self.stop(qp_index);
        }
    }

    fn stop(&mut self, qp_index: QpIndex) {
        placed(&mut self.pairs, qp_index).stage = Stage::Stopping;
        self.mailbox.request(Request::Stop(qp_index));
    }

    /// Keeps a packet until its pair is adopted, unless the peer had no credit for it.
    #[cold]
    pub(super) fn hold(&mut self, qp_index: QpIndex, id: WorkId, len: u32) -> bool {
        let held = self.early.iter().filter(|early| early.0 == qp_index).count();
        let honest = held < placed(&mut self.pairs, qp_index).credits.capacity();
        if honest {
            self.early.push((qp_index, id, len));
        } else {
            self.expel(qp_index, Fault::Overspent);
        }
        honest
    }

    /// Ends a pair's sending. What has arrived is still delivered, and then the fault is reported.
    #[cold]
    pub(super) fn fail(&mut self, qp_index: QpIndex, fault: Fault) {
        let pair = placed(&mut self.pairs, qp_index);
        if pair.fault.is_none() {
            pair.fault = Some(fault);
            self.deferred.push(Deferred::Report(qp_index));
        } else if let (Some(Fault::QueuePair), Fault::Completion { status, .. }) =
            (pair.fault, fault)
            && status != Status::FLUSHED
        {
            // The event that the pair has stopped can overtake the completion that says why.
            pair.fault = Some(fault);
        }
    }

    /// As [`Self::fail`], for a peer whose packets are worth nothing from here on.
    #[cold]
    pub(super) fn expel(&mut self, qp_index: QpIndex, fault: Fault) {
        self.fail(qp_index, fault);
        placed(&mut self.pairs, qp_index).intake = Intake::Drop;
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
                    self.sender.add(block.send, block.send_floors);
                }
                Notice::Windows(windows) => {
                    self.sender.windows.add(windows);
                    self.deferred.push(Deferred::ResumeRegions);
                }
                Notice::NoMoreWindows => {
                    self.sender.windows.supply = Supply::Spent;
                    self.deferred.push(Deferred::ResumeRegions);
                }
                Notice::Placed(mut pair) => {
                    self.receiver.note_placed(&mut pair);
                    let at = self.by_number.partition_point(|entry| entry.0 <= pair.number);
                    self.by_number.insert(at, (pair.number, pair.qp_index));
                    let qp_index = usize::from(pair.qp_index);
                    self.pairs[qp_index] = Some(pair);
                }
                Notice::Established(qp_index, terms) => {
                    let pair = placed(&mut self.pairs, qp_index);
                    pair.credits.start(terms.credits);
                    pair.terms = terms;
                }
                Notice::Failed(qp_index, fault) => self.fail(qp_index, fault),
                Notice::Retired => self.deferred.push(Deferred::Retire),
                Notice::Stopped { qp_index, drained } => {
                    self.receiver.may_have_lost_buffers |= !drained;
                    let pair = placed(&mut self.pairs, qp_index);
                    (pair.stage, pair.intake) = (Stage::Stopping, Intake::Drop);
                    self.deferred
                        .extend([Deferred::DeliverEarly(qp_index), Deferred::HandOver(qp_index)]);
                }
                Notice::Destroyed(qp_index) => {
                    // The device may give its number to the next pair.
                    self.by_number.retain(|entry| entry.1 != qp_index);
                    self.deferred.push(Deferred::Remove(qp_index));
                }
            }
        }
    }

    #[cold]
    pub(super) fn run_deferred(&mut self, events: &mut dyn DeviceEvents) {
        self.read_notices();
        self.sender.post();
        while let Some((qp_index, fault)) = self.sender.broken.pop() {
            self.fail(qp_index, fault);
        }
        let deferred = std::mem::take(&mut self.deferred);
        if !deferred.is_empty() {
            self.empty_cqs(events);
        }
        for step in deferred {
            match step {
                Deferred::DeliverEarly(qp_index) => self.deliver_early(qp_index, events),
                Deferred::Report(qp_index) => self.report(qp_index, events),
                Deferred::HandOver(qp_index) => {
                    let windows = self.sender.windows.surrender(|owner| owner == qp_index);
                    self.mailbox.request(Request::Destroy(qp_index, windows));
                }
                Deferred::Remove(qp_index) => self.remove(qp_index, events),
                Deferred::ResumeRegions => {
                    let waiting = self.pairs.iter().flatten().filter(|pair| pair.awaits_windows);
                    waiting
                        .filter_map(|pair| pair.open_connection())
                        .for_each(|it| events.writable(it));
                }
                Deferred::Retire => self.retire(),
            }
        }
    }

    /// Handles every completion that the CQs hold now.
    fn empty_cqs(&mut self, events: &mut dyn DeviceEvents) {
        for at in 0..self.cqs.len() {
            let batches = self.cqs.get(at).map_or(0, |&(_, entries)| entries.div_ceil(MAX_BATCH));
            _ = (0..batches).any(|_| self.poll_cq(at, events) < MAX_BATCH);
        }
    }

    fn deliver_early(&mut self, qp_index: QpIndex, events: &mut dyn DeviceEvents) {
        let pair = placed(&mut self.pairs, qp_index);
        if pair.intake == Intake::Hold {
            pair.intake = Intake::Deliver;
        }
        let early: Vec<_> = self.early.extract_if(.., |early| early.0 == qp_index).collect();
        for (_, id, len) in early {
            self.received(qp_index, id, len, events);
        }
        self.refill_own();
        if placed(&mut self.pairs, qp_index).fault.is_some() {
            self.deferred.push(Deferred::Report(qp_index));
        }
    }

    fn report(&mut self, qp_index: QpIndex, events: &mut dyn DeviceEvents) {
        let Some(pair) = self.pairs[usize::from(qp_index)].as_deref_mut() else { return };
        let Some(fault) = pair.fault else { return };
        if let Some(connection) = pair.open_connection().filter(|_| pair.intake != Intake::Hold) {
            (pair.fault_reported, pair.intake) = (true, Intake::Drop);
            events.failed(connection, fault.into());
        }
        self.linger(qp_index);
    }

    fn remove(&mut self, qp_index: QpIndex, events: &mut dyn DeviceEvents) {
        let Some(mut pair) = self.pairs[usize::from(qp_index)].take() else { return };
        self.hopeful.retain(|&other| other != qp_index);
        self.sender.reclaim(&mut pair);
        pair.credits.repay(&mut self.receiver.lender);
        self.recover_lost_buffers();
        // The QP index is free before the reactor hears that it may connect again.
        self.mailbox.vacate(qp_index);
        if let Some(connection) = pair.connection {
            events.closed(connection);
        }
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
