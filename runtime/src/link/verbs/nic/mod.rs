//! The fast half of the link: one client's queue pairs on one device, driven by its reactor.

mod life_cycle;
mod parting;

use super::connector::Controller;
use super::credits::{Need, Packet};
use super::device::{Channel, Completion, Cq, DataPath, MAX_BATCH, Queues, Srq, Status};
use super::mailbox::Mailbox;
use super::memory::Keys;
use super::pair::{Fault, Intake, Pair, Stage, WorkId};
use super::receive::Receiver;
use super::send::Sender;
use super::share::ShareId;
use super::{NicEvents, QueuePairId, Seat, VerbsWire};
use life_cycle::Chore;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use zerocopy::transmute;

/// The pair, and its places in the tables and lists.
pub(super) const BYTES_A_SEAT: usize =
    size_of::<Pair>() + size_of::<Box<Pair>>() + size_of::<(u32, Seat)>() + 2 * size_of::<Seat>();

/// How many polls an answer has to come along and carry the peer's only credit back, before an
/// update does: one to two times this, some microseconds.
const PATIENCE: u32 = 128;

/// What the control thread makes a [`Nic`] from.
pub(super) struct Parts {
    pub id: ShareId,
    pub controller: Controller,
    pub mailbox: Arc<Mailbox>,
    pub path: DataPath,
    pub channel: (Channel, Option<RawFd>),
    pub srq: Option<Srq>,
    pub keys: Arc<Keys>,
    pub seats: usize,
}

/// One client's share of one device. Dropping it stops all DMA before the drop returns.
pub(crate) struct Nic {
    id: ShareId,
    controller: Controller,
    mailbox: Arc<Mailbox>,
    path: DataPath,
    /// Until the share is retired.
    channel: Option<(Channel, Option<RawFd>)>,
    /// With their sizes. Emptied when the device fails.
    cqs: Vec<(Cq, usize)>,
    batch: [Completion; MAX_BATCH],
    pairs: Vec<Option<Box<Pair>>>,
    /// Sorted queue pair numbers: a completion from the SRQ has nothing else to go by.
    by_number: Vec<(u32, Seat)>,
    sender: Sender,
    receiver: Receiver,
    /// The pair whose own receive queue has buffers coming back.
    refilling: Option<Seat>,
    /// Packets that came before their pair was adopted.
    early: Vec<(Seat, WorkId, u32)>,
    /// Pairs that hope for an answer to carry their peer's credit.
    hopeful: Vec<Seat>,
    polls: u32,
    about_to_sleep: bool,
    chores: Vec<Chore>,
    given_up: bool,
}

impl Nic {
    pub(super) fn new(parts: Parts) -> Self {
        let Parts { id, controller, mailbox, path, channel, srq, keys, seats } = parts;
        Self {
            id,
            controller,
            mailbox,
            channel: Some(channel),
            cqs: Vec::new(),
            batch: [Completion::default(); MAX_BATCH],
            pairs: std::iter::repeat_with(|| None).take(seats).collect(),
            by_number: Vec::with_capacity(seats),
            sender: Sender::new(path.clone(), keys, seats),
            receiver: Receiver::new(path.clone(), srq),
            path,
            refilling: None,
            early: Vec::new(),
            hopeful: Vec::with_capacity(seats),
            polls: 0,
            about_to_sleep: false,
            chores: Vec::new(),
            given_up: false,
        }
    }

    /// 0, 1, 2, … in the order in which a client's NICs are announced; never reused.
    pub(crate) fn index(&self) -> u16 {
        self.id.nic
    }

    /// Readable after [`Self::arm`] when there is work. A simulated NIC has none.
    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel is destroyed only after this `Nic` has been dropped or retired.
        self.channel?.1.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Valid from `adopt` until `close`.
    #[inline]
    pub(crate) fn wire(&mut self, pair: QueuePairId) -> VerbsWire<'_> {
        self.wire_at(pair.seat)
    }

    #[inline]
    fn wire_at(&mut self, seat: Seat) -> VerbsWire<'_> {
        VerbsWire { pair: seated(&mut self.pairs, seat), sender: &mut self.sender }
    }

    /// Posts what was queued, as one chain. A failure comes as an event.
    #[inline]
    pub(crate) fn flush(&mut self, pair: QueuePairId) {
        self.wire(pair).flush();
    }

    /// Handles a bounded batch of completions and notices; returns whether there were any.
    #[inline]
    pub(crate) fn poll(&mut self, events: &mut impl NicEvents) -> bool {
        let mut busy = false;
        for at in 0..self.cqs.len() {
            busy |= self.poll_cq(at, events) > 0;
        }
        self.polls = self.polls.wrapping_add(1);
        let impatient = std::mem::take(&mut self.about_to_sleep);
        if !self.hopeful.is_empty() && (impatient || self.polls.is_multiple_of(PATIENCE)) {
            self.send_overdue_updates(if impatient { 0 } else { PATIENCE });
        }
        if self.mailbox.has_notices() || !self.chores.is_empty() || !self.sender.broken.is_empty() {
            self.do_chores(events);
            busy = true;
        }
        if self.sender.is_contended() {
            busy |= self.sender.invite(&mut self.pairs, events);
        }
        busy
    }

    /// Asks for the fd to become readable on the next completion. The caller polls once more.
    pub(crate) fn arm(&mut self) {
        self.about_to_sleep = true;
        // SAFETY: the CQs outlive this `Nic`.
        if self.cqs.iter().any(|&(cq, _)| unsafe { self.path.arm(cq) }.is_err()) {
            self.give_up();
        }
    }

    /// Takes the events that made the fd readable.
    pub(crate) fn clear_fd(&mut self) {
        let Some((channel, _)) = self.channel else { return };
        // SAFETY: the channel lives for as long as this `Nic` names it.
        if unsafe { self.path.clear(channel) }.is_err() {
            self.give_up();
        }
    }

    /// Called a few times a second while the client has connections or is closing any.
    pub(crate) fn tick(&mut self, now: u64) {
        self.receiver.lender.tick();
        self.send_overdue_updates(0);
        for at in 0..self.by_number.len() {
            let seat = self.by_number[at].1;
            let pair = seated(&mut self.pairs, seat);
            if pair.stage != Stage::Open {
                self.check_lingering(seat, now);
            } else if pair.credits.tick(&mut self.receiver.lender) && pair.terms.peer_lends {
                self.wire_at(seat).send_empty(Packet::GiveBack);
                self.sender.post();
            }
        }
        self.recover_lost_buffers();
    }

    #[inline]
    fn poll_cq(&mut self, at: usize, events: &mut impl NicEvents) -> usize {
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

    fn complete(&mut self, count: usize, events: &mut impl NicEvents) {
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
                let seat = self.seat_of(completion.qp_number);
                let seat = seat.filter(|_| completion.status != Status::FLUSHED);
                let mut pair = seat.map(|seat| seated(&mut self.pairs, seat));
                self.receiver.taken(id, pair.as_deref_mut());
                pair
            } else {
                self.pairs[usize::from(id.seat)].as_deref_mut().filter(|pair| pair.posted(id))
            };
            if let Some(pair) = pair.filter(|pair| pair.stage != Stage::Stopping) {
                let Completion { status, vendor_error, len, .. } = completion;
                let seat = pair.seat;
                if status != Status::SUCCESS {
                    self.fail(seat, Fault::Completion { status, vendor_error });
                } else if id.kind != WorkId::SEND {
                    self.received(seat, id, len, events);
                    continue;
                } else {
                    self.sender.completed(pair, id.slot, events);
                    if pair.stage != Stage::Open {
                        self.linger(seat);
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
    fn seat_of(&self, number: u32) -> Option<Seat> {
        let found = self.by_number.binary_search_by_key(&number, |entry| entry.0).ok()?;
        Some(self.by_number[found].1)
    }

    #[inline]
    fn received(&mut self, seat: Seat, id: WorkId, len: u32, events: &mut impl NicEvents) {
        let pair = seated(&mut self.pairs, seat);
        let intake = pair.intake;
        match intake {
            Intake::Deliver => match self.receiver.deliver(pair, id.slot, len, events) {
                Ok(need) => {
                    if need == Need::Soon && pair.waiting_since.replace(self.polls).is_none() {
                        self.hopeful.push(seat);
                    }
                    let unblocked = pair.blocked && pair.credits.can_send();
                    if let Some(connection) =
                        pair.connection.filter(|_| unblocked || need == Need::Now)
                    {
                        pair.blocked = false;
                        events.writable(connection);
                    }
                }
                Err(fault) => self.expel(seat, fault),
            },
            Intake::Hold if self.hold(seat, id, len) => return,
            Intake::Hold | Intake::Drop => {}
        }
        if id.kind == WorkId::OWN_RECEIVE {
            self.recycle_own(seat, id.slot);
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

    fn recycle_own(&mut self, seat: Seat, slot: u32) {
        if self.refilling != Some(seat) {
            self.refill_own();
        }
        let pair = seated(&mut self.pairs, seat);
        if pair.fault.is_none() && pair.stage != Stage::Stopping {
            self.refilling = Some(seat);
            self.receiver.recycle_own(pair, slot);
        }
    }

    #[inline]
    fn refill_own(&mut self) {
        if let Some(seat) = self.refilling.take()
            && let Err(cause) = self.receiver.refill_own(seated(&mut self.pairs, seat).qp)
        {
            self.fail(seat, Fault::post(&cause));
        }
    }

    /// Sends the updates that have waited `patience` polls in vain for a packet to carry them.
    fn send_overdue_updates(&mut self, patience: u32) {
        self.hopeful.retain(|&seat| {
            let pair = seated(&mut self.pairs, seat);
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
fn seated(pairs: &mut [Option<Box<Pair>>], seat: Seat) -> &mut Pair {
    pairs[usize::from(seat)].as_mut().expect("the seat has a queue pair")
}
