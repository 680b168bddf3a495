//! The fast half of the link: one client's queue pairs on one device, driven by its reactor.

mod gated;
mod life_cycle;
mod link;
mod parting;

pub(super) use parting::Owner;

use super::credits::{Need, Packet};
use super::device::{Channel, Completion, Cq, DataPath, MAX_BATCH, Queues, Srq, Status};
use super::mailbox::Mailbox;
use super::memory::Keys;
use super::queue_pair::{Fault, Intake, QueuePair, Stage, WorkId};
use super::receive::Receiver;
use super::resources::ResourcesId;
use super::send::Sender;
use super::{DeviceEvents, QpIndex, VerbsWire};
use crate::link::data::{Device, Link};
use life_cycle::Deferred;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use zerocopy::transmute;

/// The pair, and its places in the tables and lists.
pub(super) const BYTES_A_QP: usize = size_of::<QueuePair>()
    + size_of::<Box<QueuePair>>()
    + size_of::<(u32, QpIndex)>()
    + 2 * size_of::<QpIndex>();

/// How many polls an answer has to come along and carry the peer's only credit back, before an
/// update does: one to two times this, some microseconds. Slow polls end the wait by the second review.
const PATIENCE: u32 = 128;

/// What the control thread makes a [`Nic`] from.
pub(super) struct Parts {
    pub id: ResourcesId,
    pub owner: Box<dyn Owner>,
    pub mailbox: Arc<Mailbox>,
    pub path: DataPath,
    pub channel: (Channel, Option<RawFd>),
    pub srq: Option<Srq>,
    pub keys: Arc<Keys>,
    pub qp_indexes: usize,
}

/// One client's data path on one device. Dropping it stops all DMA before the drop returns.
pub(crate) struct Nic {
    id: ResourcesId,
    owner: Box<dyn Owner>,
    mailbox: Arc<Mailbox>,
    path: DataPath,
    /// Until its resources are retired.
    channel: Option<(Channel, Option<RawFd>)>,
    /// With their sizes. Emptied when the device fails.
    cqs: Vec<(Cq, usize)>,
    batch: [Completion; MAX_BATCH],
    pairs: Vec<Option<Box<QueuePair>>>,
    /// Sorted queue pair numbers: a completion from the SRQ has nothing else to go by.
    by_number: Vec<(u32, QpIndex)>,
    sender: Sender,
    receiver: Receiver,
    /// The pair whose own receive queue has buffers coming back.
    refilling: Option<QpIndex>,
    /// Packets that came before their pair was adopted.
    early: Vec<(QpIndex, WorkId, u32)>,
    /// Pairs that hope for an answer to carry their peer's credit.
    hopeful: Vec<QpIndex>,
    polls: u32,
    reviewed_at: u32,
    about_to_sleep: bool,
    deferred: Vec<Deferred>,
    given_up: bool,
    /// The pair that the NIC stands for as a [`Link`].
    selected: QpIndex,
}

impl Nic {
    pub(super) fn new(parts: Parts) -> Self {
        let Parts { id, owner, mailbox, path, channel, srq, keys, qp_indexes } = parts;
        Self {
            id,
            owner,
            mailbox,
            channel: Some(channel),
            cqs: Vec::new(),
            batch: [Completion::default(); MAX_BATCH],
            pairs: std::iter::repeat_with(|| None).take(qp_indexes).collect(),
            by_number: Vec::with_capacity(qp_indexes),
            sender: Sender::new(path.clone(), keys, qp_indexes),
            receiver: Receiver::new(path.clone(), srq),
            path,
            refilling: None,
            early: Vec::new(),
            hopeful: Vec::with_capacity(qp_indexes),
            polls: 0,
            reviewed_at: 0,
            about_to_sleep: false,
            deferred: Vec::new(),
            given_up: false,
            selected: 0,
        }
    }
}

impl Device for Nic {
    fn link(&mut self, number: u16) -> &mut dyn Link {
        self.selected = number;
        self
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel is destroyed only after this `Nic` has been dropped or retired.
        self.channel?.1.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    fn poll(&mut self, events: &mut dyn DeviceEvents) -> bool {
        let mut busy = false;
        for at in 0..self.cqs.len() {
            busy |= self.poll_cq(at, events) > 0;
        }
        self.polls = self.polls.wrapping_add(1);
        let impatient = std::mem::take(&mut self.about_to_sleep);
        if !self.hopeful.is_empty() && (impatient || self.polls.is_multiple_of(PATIENCE)) {
            self.send_overdue_updates(if impatient { 0 } else { PATIENCE });
        }
        if self.mailbox.has_notices() || !self.deferred.is_empty() || !self.sender.broken.is_empty()
        {
            self.run_deferred(events);
            busy = true;
        }
        if self.sender.is_contended() {
            busy |= self.sender.invite(&mut self.pairs, events);
        }
        busy
    }

    fn arm(&mut self) {
        self.about_to_sleep = true;
        // SAFETY: the CQs outlive this `Nic`.
        if self.cqs.iter().any(|&(cq, _)| unsafe { self.path.arm(cq) }.is_err()) {
            self.give_up();
        }
    }

    fn clear_fd(&mut self) {
        let Some((channel, _)) = self.channel else { return };
        // SAFETY: the channel lives for as long as this `Nic` names it.
        if unsafe { self.path.clear(channel) }.is_err() {
            self.give_up();
        }
    }

    fn review(&mut self) {
        let last = std::mem::replace(&mut self.reviewed_at, self.polls);
        self.send_overdue_updates(self.polls.wrapping_sub(last).saturating_add(1));
    }

    fn tick(&mut self, now: u64) {
        self.receiver.lender.tick();
        self.sender.windows.tick();
        self.send_overdue_updates(0);
        for at in 0..self.by_number.len() {
            let qp_index = self.by_number[at].1;
            let pair = placed(&mut self.pairs, qp_index);
            if pair.stage != Stage::Open {
                self.check_lingering(qp_index, now);
            } else if pair.credits.tick(&mut self.receiver.lender) && pair.terms.peer_lends {
                self.wire_at(qp_index).send_empty(Packet::GiveBack);
                self.sender.post();
            }
        }
        self.recover_lost_buffers();
    }
}

impl Nic {
    #[inline]
    fn wire_at(&mut self, qp_index: QpIndex) -> VerbsWire<'_> {
        VerbsWire { pair: placed(&mut self.pairs, qp_index), sender: &mut self.sender }
    }

    #[inline]
    fn poll_cq(&mut self, at: usize, events: &mut dyn DeviceEvents) -> usize {
        let Some(&(cq, _)) = self.cqs.get(at) else { return 0 };
        // SAFETY: the CQ outlives this `Nic`.
        match unsafe { self.path.poll(cq, &mut self.batch) } {
            Ok(0) => 0,
            Ok(count) => {
                self.complete(count, events);
                count
            }
            Err(_) => {
                self.give_up();
                0
            }
        }
    }

    fn complete(&mut self, count: usize, events: &mut dyn DeviceEvents) {
        // A completion may be for a pair or a buffer that was announced only just now.
        if self.mailbox.has_notices() {
            self.read_notices();
        }
        for at in 0..count {
            let completion = self.batch[at];
            let id: WorkId = transmute!(completion.id);
            let shared = id.kind >= WorkId::SHARED_RECEIVE;
            let pair = if shared {
                // A flush may be an earlier pair's with the same number, so it proves nothing.
                let qp_index = self.index_of(completion.qp_number);
                let qp_index = qp_index.filter(|_| completion.status != Status::FLUSHED);
                let mut pair = qp_index.map(|qp_index| placed(&mut self.pairs, qp_index));
                self.receiver.taken(id, pair.as_deref_mut());
                pair
            } else {
                self.pairs[usize::from(id.qp_index)].as_deref_mut().filter(|pair| pair.posted(id))
            };
            if let Some(pair) = pair.filter(|pair| pair.stage != Stage::Stopping) {
                let Completion { status, vendor_error, len, .. } = completion;
                let qp_index = pair.qp_index;
                if status != Status::SUCCESS {
                    self.fail(qp_index, Fault::Completion { status, vendor_error });
                } else if id.kind != WorkId::SEND {
                    self.received(qp_index, id, len, events);
                    continue;
                } else {
                    self.sender.completed(pair, id.slot, events);
                    if pair.stage != Stage::Open {
                        self.linger(qp_index);
                    }
                }
            }
            if shared {
                self.recycle_shared(id.slot);
            }
        }
        self.refill_own();
    }

    #[inline]
    fn index_of(&self, number: u32) -> Option<QpIndex> {
        let found = self.by_number.binary_search_by_key(&number, |entry| entry.0).ok()?;
        Some(self.by_number[found].1)
    }

    #[inline]
    fn received(&mut self, qp_index: QpIndex, id: WorkId, len: u32, events: &mut dyn DeviceEvents) {
        let pair = placed(&mut self.pairs, qp_index);
        let intake = pair.intake;
        match intake {
            Intake::Deliver => match self.receiver.deliver(pair, id.slot, len, events) {
                Ok(need) => {
                    if need == Need::Soon && pair.waiting_since.replace(self.polls).is_none() {
                        self.hopeful.push(qp_index);
                    }
                    let unblocked = pair.blocked && pair.credits.can_send();
                    if let Some(connection) =
                        pair.connection.filter(|_| unblocked || need == Need::Now)
                    {
                        pair.blocked = false;
                        events.writable(connection);
                    }
                }
                Err(fault) => self.expel(qp_index, fault),
            },
            Intake::Hold if self.hold(qp_index, id, len) => return,
            Intake::Hold | Intake::Drop => {}
        }
        if id.kind == WorkId::OWN_RECEIVE {
            self.recycle_own(qp_index, id.slot);
        } else {
            self.recycle_shared(id.slot);
        }
    }

    #[inline]
    fn recycle_shared(&mut self, slot: u32) {
        if self.receiver.recycle_shared(slot).is_err() {
            self.give_up();
        }
    }

    fn recycle_own(&mut self, qp_index: QpIndex, slot: u32) {
        if self.refilling != Some(qp_index) {
            self.refill_own();
        }
        let pair = placed(&mut self.pairs, qp_index);
        if pair.fault.is_none() && pair.stage != Stage::Stopping {
            self.refilling = Some(qp_index);
            self.receiver.recycle_own(pair, slot);
        }
    }

    #[inline]
    fn refill_own(&mut self) {
        if let Some(qp_index) = self.refilling.take()
            && let Err(cause) = self.receiver.refill_own(placed(&mut self.pairs, qp_index).qp)
        {
            self.fail(qp_index, Fault::post(&cause));
        }
    }

    /// Sends the updates that have waited `patience` polls in vain for a packet to carry them.
    fn send_overdue_updates(&mut self, patience: u32) {
        self.hopeful.retain(|&qp_index| {
            let pair = placed(&mut self.pairs, qp_index);
            let since =
                pair.waiting_since.take_if(|since| self.polls.wrapping_sub(*since) >= patience);
            if since.is_some()
                && pair.stage == Stage::Open
                && pair.credits.stop_waiting(&mut self.receiver.lender)
            {
                VerbsWire { pair, sender: &mut self.sender }.flush();
            }
            since.is_none()
        });
    }
}

#[inline]
fn placed(pairs: &mut [Option<Box<QueuePair>>], qp_index: QpIndex) -> &mut QueuePair {
    pairs[usize::from(qp_index)].as_mut().expect("the qp_index has a queue pair")
}
