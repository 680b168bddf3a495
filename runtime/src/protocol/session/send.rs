//! Sending messages: in the frame if they are small, as an announcement if not.

use super::{MAX_UNANSWERED, Session, State, Work};
use crate::error::{ErrorKind, Result};
use crate::layout::Opcode;
use crate::layout::submit_flags::RECEIPT;
use crate::protocol::frame::{ANNOUNCED, Announcement, FrameKind, MAX_OFFERS, frame_len};
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::{Op, OpIndex, Queue};
use crate::protocol::room::is_small;
use crate::wire::{Access, Progress, Wire};

fn kind_of(op: &Op) -> FrameKind {
    match op.opcode {
        Opcode::Call => FrameKind::Call,
        Opcode::Reply => FrameKind::Reply,
        Opcode::Send if op.flags & RECEIPT == 0 => FrameKind::Send,
        Opcode::Send => FrameKind::SendWithReceipt,
        Opcode::Write => FrameKind::Write,
        Opcode::CompareSwap => FrameKind::CompareSwap,
        _ => FrameKind::FetchAdd,
    }
}

/// Whether the peer sends an `Answer` even if the message is small.
pub(super) fn is_always_answered(kind: FrameKind) -> bool {
    kind as u8 >= FrameKind::SendWithReceipt as u8
}

impl Session {
    /// Takes on an active transfer. It goes out at once unless something is in its way.
    pub(crate) fn submit(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
    ) -> Result<()> {
        self.is_calm = false;
        let op = &ledger.ops[index];
        let (queue, is_welcome) = match op.opcode {
            Opcode::Call | Opcode::Send => (Queue::Requests, self.state == State::Open),
            Opcode::Reply => {
                let is_open = matches!(self.state, State::Open | State::Closing);
                (Queue::Replies, is_open && op.operand == self.number)
            }
            _ => (Queue::OneSided, self.state == State::Open),
        };
        if !is_welcome {
            ledger.ops.fail(index, ErrorKind::Closed);
        } else if queue == Queue::OneSided {
            self.submit_one_sided(ledger, wire, index);
        } else if op.body.len > self.terms.max_message {
            ledger.ops.fail(index, ErrorKind::TooLarge);
        } else if self.queues[queue as usize].len != 0 || !self.send_message(ledger, wire, index)? {
            self.enqueue(ledger, index, queue);
        }
        Ok(())
    }

    pub(super) fn send_queue(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        queue: Queue,
    ) -> Result<()> {
        while let Some(index) = self.queues[queue as usize].front() {
            let has_left = match queue {
                Queue::Control => self.send_control(ledger, wire, index),
                Queue::OneSided => self.start_one_sided(ledger, wire, index)?,
                _ => self.send_message(ledger, wire, index)?,
            };
            if !has_left {
                break;
            }
        }
        Ok(())
    }

    /// Whether a receive buffer can be set aside for one more call or read.
    pub(super) fn can_call(&self, ledger: &mut Ledger) -> bool {
        if ledger.room.reply_promises == 0 {
            ledger.waiting_to_call.push(self.seat);
            return false;
        }
        self.calls < ledger.max_calls
    }

    /// Returns whether the message has left.
    fn send_message(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
    ) -> Result<bool> {
        let op = &ledger.ops[index];
        let (kind, header, body) = (kind_of(op), op.header, op.body);
        let is_reply = kind == FrameKind::Reply;
        let id = if is_reply { op.argument } else { ledger.ops.id(index) };
        if (!is_reply && self.credits == 0) || (kind == FrameKind::Call && !self.can_call(ledger)) {
            return Ok(false);
        }
        let may_wait_for_answer = self.unanswered[usize::from(is_reply)] < MAX_UNANSWERED;
        if body.len > wire.offer_above() {
            if may_wait_for_answer && let Some(has_left) = self.announce(ledger, wire, index, id)? {
                return Ok(has_left);
            }
            if !is_small(body.len) {
                return Ok(false);
            }
        }
        if is_always_answered(kind) && !may_wait_for_answer {
            return Ok(false);
        }
        let len = frame_len(&header, body.len);
        let Some(frame) = wire.reserve(len) else { return Ok(false) };
        let room = self.begin_frame(ledger, frame, kind as u8, id, &header);
        if body.len != 0 {
            ledger.memories.gather(&body, room)?;
        }
        wire.commit(len);
        self.count_sent(ledger, index, kind);
        match kind {
            FrameKind::Call => {}
            FrameKind::Reply | FrameKind::Send => ledger.ops.succeed(index),
            _ => self.unanswered[0] += 1,
        }
        Ok(true)
    }

    fn count_sent(&mut self, ledger: &mut Ledger, index: OpIndex, kind: FrameKind) {
        self.dequeue(ledger, index);
        let op = &mut ledger.ops[index];
        op.sent = true;
        self.traffic.messages_sent += 1;
        self.traffic.bytes_sent += (op.header.len + op.body.len) as u64;
        self.credits -= u32::from(kind != FrameKind::Reply);
        if kind == FrameKind::Call {
            op.awaits_reply = true;
            self.calls += 1;
            ledger.room.reply_promises -= 1;
        }
    }

    /// Returns whether it has left, or `None` for a small body that is better off in the frame.
    fn announce(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
        id: u64,
    ) -> Result<Option<bool>> {
        let Op { header, body, .. } = ledger.ops[index];
        // Look for room first, so that what is never sent is, as a rule, never offered either.
        if wire.reserve(frame_len(&header, Announcement::MAX_LEN)).is_none() {
            return Ok(Some(false));
        }
        let is_offered = self.offer_body(ledger, wire, index)?;
        let op = &ledger.ops[index];
        if op.offer_count == 0 && is_small(body.len) {
            return Ok(None);
        }
        let (kind, offers) = (kind_of(op), op.offers);
        let offers = &offers[..if is_offered { op.offer_count.into() } else { 0 }];
        let len = frame_len(&header, 16 + size_of_val(offers));
        let Some(frame) = wire.reserve(len) else { return Ok(Some(false)) };
        let room = self.begin_frame(ledger, frame, kind as u8 | ANNOUNCED, id, &header);
        Announcement::write(ledger.ops.id(index), body.len, offers, room);
        wire.commit(len);
        self.count_sent(ledger, index, kind);
        self.unanswered[usize::from(kind == FrameKind::Reply)] += 1;
        lend(&mut ledger.ops[index]);
        Ok(Some(true))
    }

    /// Returns whether the offers cover the whole body.
    fn offer_body(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
    ) -> Result<bool> {
        let op = &mut ledger.ops[index];
        let made = &op.offers[..op.offer_count.into()];
        let mut covered: usize = made.iter().map(|offer| offer.len as usize).sum();
        if !op.lent && op.body.parts() <= MAX_OFFERS {
            while covered < op.body.len && usize::from(op.offer_count) < MAX_OFFERS {
                let part = ledger.memories.part_at(&op.body, covered)?;
                let Some(offer) = wire.offer(part, Access { read: true, write: false }) else {
                    break;
                };
                op.offers[usize::from(op.offer_count)] = offer;
                op.offer_count += 1;
                covered += part.len();
                lend(op);
            }
        }
        Ok(covered == op.body.len)
    }

    /// The peer has let go of what an operation lent it.
    pub(super) fn take_back(&mut self, ledger: &mut Ledger, wire: &mut impl Wire, index: OpIndex) {
        let op = &mut ledger.ops[index];
        op.lent = false;
        for &offer in &op.offers[..std::mem::take(&mut op.offer_count).into()] {
            op.holds +=
                u32::from(wire.withdraw(offer, Work::Withdrawal.tag(index, 0)) != Progress::Done);
        }
        if self.last_served.take_if(|served| *served == index).is_some() {
            wire.abandon_body();
        }
        self.dequeue(ledger, index);
        ledger.ops.unhold(index);
    }
}

/// From here on the buffers cannot simply be handed back, so the operation counts as sent.
pub(super) fn lend(op: &mut Op) {
    op.holds += u32::from(!op.lent);
    (op.lent, op.sent) = (true, true);
}
