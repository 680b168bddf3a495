//! Receive buffers: taking packets apart, and putting their buffers back.

use super::DeviceEvents;
use super::budget::REFILL;
use super::credits::{Header, Lender, Need};
use super::device::{DataPath, MAX_BATCH, Qp, Queues, Receive, ReceiveQueue, Srq};
use super::mailbox::Block;
use super::queue_pair::{Buffer, Fault, Intake, QueuePair, WorkId};
use std::io;
use zerocopy::transmute;

pub(super) const BYTES_A_BUFFER: usize = size_of::<Slot>();

/// The position of a buffer that is not in the SRQ.
const OUTSIDE: u64 = u64::MAX;
/// The position of one that the control thread is putting there.
const ENTERING: u64 = u64::MAX - 1;

struct Slot {
    buffer: Buffer,
    /// How many buffers were posted to the SRQ before it, or more.
    position: u64,
}

pub(super) struct Receiver {
    path: DataPath,
    srq: Option<Srq>,
    slots: Vec<Slot>,
    /// How many slots are known not to be [`ENTERING`].
    placed: usize,
    /// Buffers to lend, once the control thread is known to have posted them.
    unposted: u32,
    pub lender: Lender,
    /// Buffers on their way back to the SRQ.
    shared: Vec<Receive>,
    /// Buffers on their way back to one pair's own queue.
    own: Vec<Receive>,
    next_position: u64,
    /// The latest position that is known to have been taken.
    reached: u64,
    /// Whether a pair has ever been stopped without draining.
    pub may_have_lost_buffers: bool,
}

impl Receiver {
    pub(super) fn new(path: DataPath, srq: Option<Srq>) -> Self {
        Self {
            path,
            srq,
            slots: Vec::new(),
            placed: 0,
            unposted: 0,
            lender: Lender::new(),
            shared: Vec::with_capacity(MAX_BATCH),
            own: Vec::with_capacity(MAX_BATCH),
            next_position: 0,
            reached: 0,
            may_have_lost_buffers: false,
        }
    }

    pub(super) fn add(&mut self, block: &Block) {
        self.slots.reserve_exact(block.receive.len());
        self.slots.extend(block.receive.iter().enumerate().map(|(at, &buffer)| Slot {
            buffer,
            position: if at < block.shared { ENTERING } else { OUTSIDE },
        }));
        self.unposted += block.lendable as u32;
    }

    /// For a new pair, by whose time every block has been posted.
    pub(super) fn note_placed(&mut self, pair: &mut QueuePair) {
        self.lender.add(std::mem::take(&mut self.unposted));
        pair.srq_position = self.reached;
        let new = &mut self.slots[self.placed..];
        for slot in new.iter_mut().filter(|slot| slot.position == ENTERING) {
            slot.position = self.next_position;
        }
        self.placed = self.slots.len();
    }

    /// Notes that a buffer has left the SRQ, for `pair` if that still exists.
    #[inline]
    pub(super) fn taken(&mut self, id: WorkId, pair: Option<&mut QueuePair>) {
        let position = std::mem::replace(&mut self.slots[id.slot as usize].position, OUTSIDE);
        if let (WorkId::SHARED_RECEIVE, Some(pair)) = (id.kind, pair) {
            pair.srq_position = position;
            self.reached = self.reached.max(position);
        }
    }

    /// Hands up the frames of a packet of `len` bytes. Nothing in it is trusted.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        pair: &mut QueuePair,
        slot: u32,
        len: u32,
        events: &mut dyn DeviceEvents,
    ) -> Result<Need, Fault> {
        let packet = self.slots[slot as usize].buffer.span.get(0, len as usize);
        let packet = packet.filter(|_| len > 0 && len.is_multiple_of(8)).ok_or(Fault::Malformed)?;
        let header: Header = transmute!(packet.load::<u64>(0));
        let need = pair.credits.receive(header, &mut self.lender).map_err(|_| Fault::Overspent)?;
        let connection = pair.connection.unwrap_or_default();
        let frames = packet.skip(size_of::<Header>());
        if frames.len() == 0 {
            events.heard(connection);
        } else if !events.frames(connection, frames) {
            pair.intake = Intake::Drop;
        }
        Ok(need)
    }

    /// Gives a buffer back to the SRQ. Fewer than [`REFILL`] ever wait, and no credit counts on
    /// that many.
    #[inline]
    pub(super) fn recycle_shared(&mut self, index: u32) -> io::Result<()> {
        let slot = &mut self.slots[index as usize];
        slot.position = self.next_position;
        self.next_position += 1;
        let id = WorkId::shared(WorkId::SHARED_RECEIVE, index);
        self.shared.push(Receive { id, into: slot.buffer.local() });
        match self.srq {
            Some(srq) if self.shared.len() >= REFILL => {
                post(&self.path, ReceiveQueue::Shared(srq), &mut self.shared)
            }
            _ => Ok(()),
        }
    }

    /// Queues a buffer for [`Self::refill_own`], which must come before the pair sends again.
    #[inline]
    pub(super) fn recycle_own(&mut self, pair: &QueuePair, index: u32) {
        let into = self.slots[index as usize].buffer.local();
        self.own.push(Receive { id: pair.work_id(WorkId::OWN_RECEIVE, index), into });
    }

    #[inline]
    pub(super) fn refill_own(&mut self, qp: Qp) -> io::Result<()> {
        post(&self.path, ReceiveQueue::Own(qp), &mut self.own)
    }

    /// Finds the buffers that destroyed pairs took and never completed. The SRQ hands buffers out
    /// in order and a pair fills them in order, so one that every pair has passed is nobody's.
    pub(super) fn recover_lost<'a>(
        &mut self,
        pairs: impl Iterator<Item = &'a QueuePair>,
    ) -> io::Result<()> {
        if !self.may_have_lost_buffers {
            return Ok(());
        }
        let positions = pairs.filter(|pair| pair.uses_srq).map(|pair| pair.srq_position);
        let passed = positions.fold(self.reached, u64::min);
        for index in 0..self.slots.len() {
            if self.slots[index].position < passed {
                self.recycle_shared(index as u32)?;
            }
        }
        Ok(())
    }
}

#[inline]
fn post(path: &DataPath, queue: ReceiveQueue, chain: &mut Vec<Receive>) -> io::Result<()> {
    // SAFETY: the SRQ and the link buffers outlive the `Nic`, and a pair gets no buffers back
    // once it is handed over to be destroyed. A buffer is not read again until it completes.
    let posted = unsafe { path.post_receive(queue, chain) };
    chain.clear();
    posted
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::memory::Span;

    #[test]
    fn a_buffer_is_recovered_only_once_every_pair_has_passed_it() {
        use crate::link::verbs::credits::Credits;
        use crate::link::verbs::device::{NewQp, Provider};
        use crate::link::verbs::sim::{Fabric, Verbs};
        use std::sync::{Arc, Mutex};

        let fabric = Arc::new(Mutex::new(Fabric::new(None)));
        let mut receiver = Receiver::new(Verbs::open(&fabric, 0).data_path(), None);
        let receive = vec![Buffer { span: Span::EMPTY, key: 0 }; 4];
        receiver.add(&Block { send: Vec::new(), send_floors: 0, receive, shared: 0, lendable: 0 });
        (0..4).for_each(|slot| receiver.recycle_shared(slot).unwrap());
        receiver.may_have_lost_buffers = true;
        let qp = NewQp { qp: Qp(1), number: 1, inline: 0 };
        let mut pairs =
            [0, 1].map(|qp_index| QueuePair::new(qp, qp_index, 0, 2, true, Credits::default()));

        // Buffer 0 never completes: at first it could be the second pair's, and then nobody's.
        for (pair, slot, recovered) in [(0, 1, &[][..]), (1, 2, &[0])] {
            let id = transmute!(WorkId::shared(WorkId::SHARED_RECEIVE, slot));
            receiver.taken(id, Some(&mut pairs[pair]));
            receiver.shared.clear();
            receiver.recover_lost(pairs.iter()).unwrap();
            let slots = receiver.shared.iter().map(|receive| receive.id as u32);
            assert_eq!(slots.collect::<Vec<_>>(), recovered);
        }
    }
}
