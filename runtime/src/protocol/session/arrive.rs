//! Frames as they arrive. Handling one never needs room on the link or in a ring.

use super::inbox::{Inbound, Target};
use super::send::is_always_answered;
use super::{Session, State};
use crate::error::{ErrorKind, Result};
use crate::layout::report_flags::BODY;
use crate::layout::{Header, Kind, Opcode, Report};
use crate::memory::Span;
use crate::protocol::frame::{self, Announcement, Frame, FrameKind, violation};
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::{OpIndex, Queue, Stage};
use crate::protocol::room::Room;
use crate::wire::{Head, Sink};

/// A session, for the length of one poll of its link.
pub(crate) struct Arrivals<'a> {
    pub session: &'a mut Session,
    pub ledger: &'a mut Ledger,
}

impl Sink for Arrivals<'_> {
    #[inline(always)]
    fn frame(&mut self, frame: Span) -> Result<()> {
        if self.session.arrive_express(self.ledger, frame) {
            return Ok(());
        }
        self.session.arrive(self.ledger, frame)
    }

    fn body_target(&mut self, head: Head, left: usize) -> Result<Option<Span>> {
        // A streamed frame's head is seen many times, so it may carry no credits.
        if frame::fragment_credits(head)? != 0 {
            return Err(violation("credits on a fragment"));
        }
        // After a goodbye other frames are ignored, so the pulls no longer match.
        if self.session.state == State::Parting {
            return Ok(None);
        }
        self.session.fragment_target(self.ledger, left)
    }

    fn body_landed(&mut self, _: Head, len: usize) -> Result<()> {
        if self.session.state == State::Parting {
            return Ok(());
        }
        self.session.hear(0);
        self.session.is_calm = false;
        self.session.fragment_landed(self.ledger, len)
    }
}

impl Session {
    #[inline(always)]
    pub(super) fn hear(&mut self, credits: u16) {
        self.liveness.has_heard = true;
        if credits != 0 {
            self.credits = self.credits.saturating_add(credits.into());
            self.has_asked_for_credit = false;
        }
    }

    #[inline(never)]
    fn arrive(&mut self, ledger: &mut Ledger, frame: Span) -> Result<()> {
        use FrameKind as K;
        let frame = &Frame::parse(frame)?;
        self.hear(frame.credits);
        if !matches!(self.state, State::Open | State::Closing) {
            return self.arrive_outside_session(frame);
        }
        self.is_calm &= frame.kind == K::Ping;
        match (frame.kind, frame.announced) {
            (K::Call | K::Reply | K::Send | K::SendWithReceipt | K::Write, true) => {
                return self.announcement_arrived(ledger, frame);
            }
            (_, true) => return Err(violation("an announcement of no message")),
            (K::Reply, _) => return self.reply_arrived(ledger, frame),
            (K::Call | K::Send | K::SendWithReceipt, _) => {
                self.spend_credit(ledger, frame, frame.body.len())?;
                self.park(ledger, frame);
                // At once, so that the messages behind it can go the short way.
                return self.deliver(ledger);
            }
            (K::Write | K::CompareSwap | K::FetchAdd, _) => {
                self.spend_credit(ledger, frame, frame.body.len())?;
                return self.one_sided_arrived(ledger, frame);
            }
            (K::Ping, _) => {}
            (K::WantCredit, _) => {
                // At least doubling, so that a growing load asks only a few times.
                let window = ledger.room.window(self.seat);
                self.peer_wants = frame.id.clamp(window.into(), u16::MAX.into()) as u32;
            }
            (K::ReturnCredit, _) => {
                let account = ledger.room.account(self.seat);
                let count = frame.id.min(account.granted.into()) as u32;
                account.granted -= count;
                account.to_return += count;
                ledger.room.reclaim(self.seat, count);
            }
            (K::Cancel, _) => return self.cancel_arrived(ledger, frame.id),
            (K::Answer | K::Taken, _) => return self.answer_arrived(ledger, frame),
            (K::Pull | K::PullRegion, _) => return self.pull_arrived(frame),
            (K::Fragment, _) => return self.fragment_arrived(ledger, frame.body),
            (K::Skip, _) => return self.skip_arrived(ledger, ErrorKind::from_code(frame.id as u8)),
            (K::Grant, _) => return self.grant_arrived(frame),
            (K::Revoke, _) => self.revoke_arrived(frame.id),
            (K::Revoked, _) => self.revoked_arrived(ledger, frame.id),
            (K::Goodbye, _) => return Err(ErrorKind::Closed.into()),
            _ => return Err(violation("a second handshake")),
        }
        Ok(())
    }

    fn spend_credit(&mut self, ledger: &mut Ledger, frame: &Frame, len: usize) -> Result<()> {
        let granted = &mut ledger.room.account(self.seat).granted;
        *granted = granted.checked_sub(1).ok_or_else(|| violation("a message without credit"))?;
        self.count_received(&frame.header, len);
        Ok(())
    }

    fn count_received(&mut self, header: &Header, len: usize) {
        self.traffic.messages_received += 1;
        self.traffic.bytes_received += (header.len + len) as u64;
    }

    /// Moves a small body out of the link's buffer.
    #[inline(always)]
    pub(super) fn copy_out(&self, room: &mut Room, body: Span, is_reply: bool) -> Option<u32> {
        if body.len() == 0 {
            return None;
        }
        let page = room.take_small(self.seat, is_reply);
        room.span(page, body.len()).copy_from(body);
        Some(page)
    }

    fn park(&mut self, ledger: &mut Ledger, frame: &Frame) {
        let source =
            Announcement { transfer: frame.id, len: frame.body.len(), ..Announcement::default() };
        let mut inbound = Inbound::new(frame.kind, frame.id, frame.header, source);
        inbound.target =
            self.copy_out(&mut ledger.room, frame.body, false).map_or(Target::None, Target::Pages);
        (inbound.asked, inbound.landed) = (source.len, source.len);
        inbound.owes_answer = is_always_answered(frame.kind);
        let index = ledger.inbox.insert(inbound);
        self.parked.push(&mut ledger.inbox.order, index);
    }

    /// The call that a reply is for; a late reply has none.
    fn awaiting_call(&mut self, ledger: &mut Ledger, id: u64) -> Option<OpIndex> {
        let call = self.own_op(ledger, id)?;
        std::mem::take(&mut ledger.ops[call].awaits_reply).then_some(call)
    }

    fn reply_arrived(&mut self, ledger: &mut Ledger, frame: &Frame) -> Result<()> {
        let len = frame.body.len();
        self.count_received(&frame.header, len);
        let Some(call) = self.awaiting_call(ledger, frame.id) else { return Ok(()) };
        self.calls -= 1;
        if ledger.ops[call].has_destination {
            return self.reply_to_destination(ledger, call, frame);
        }
        let page = self.copy_out(&mut ledger.room, frame.body, true);
        ledger.room.hand_over(self.seat, page, true);
        self.complete_call(ledger, call, page, len, &frame.header);
        Ok(())
    }

    fn reply_to_destination(
        &mut self,
        ledger: &mut Ledger,
        call: OpIndex,
        frame: &Frame,
    ) -> Result<()> {
        ledger.room.hand_over(self.seat, None, true);
        let destination = ledger.ops[call].destination;
        if frame.body.len() > destination.len {
            self.fail_answered(ledger, call, ErrorKind::TooLarge);
        } else {
            ledger.memories.scatter(frame.body, &destination)?;
            self.complete_call(ledger, call, None, frame.body.len(), &frame.header);
        }
        Ok(())
    }

    pub(super) fn complete_call(
        &mut self,
        ledger: &mut Ledger,
        call: OpIndex,
        page: Option<u32>,
        len: usize,
        header: &Header,
    ) {
        if ledger.ops[call].lent {
            // A reply says that the request was taken, even if it passed the `Answer`.
            self.take_back_soon(ledger, call);
        }
        let flags = if page.is_some() { BODY } else { 0 };
        let report =
            Report { flags, page: page.unwrap_or(0), len: len as u32, ..Report::of(Kind::Reply) };
        ledger.ops.complete(call, report, header);
    }

    fn announcement_arrived(&mut self, ledger: &mut Ledger, frame: &Frame) -> Result<()> {
        let source = Announcement::parse(frame, self.terms.max_message)?;
        let mut inbound = Inbound::new(frame.kind, frame.id, frame.header, source);
        if frame.kind != FrameKind::Reply {
            self.spend_credit(ledger, frame, source.len)?;
            return self.begin_inbound(ledger, inbound);
        }
        self.count_received(&frame.header, source.len);
        let Some(call) = self.awaiting_call(ledger, frame.id) else {
            return self.note(FrameKind::Taken, source.transfer, Ok(0));
        };
        inbound.owner = Some(call);
        self.begin_inbound(ledger, inbound)
    }

    fn answer_arrived(&mut self, ledger: &mut Ledger, frame: &Frame) -> Result<()> {
        let [status, value] = frame.words()?;
        let unanswered = &mut self.unanswered[usize::from(frame.kind == FrameKind::Taken)];
        *unanswered = unanswered.checked_sub(1).ok_or_else(|| violation("an answer to nothing"))?;
        // A small operation that timed out is long gone.
        let Some(index) = self.own_op(ledger, frame.id) else { return Ok(()) };
        let op = &ledger.ops[index];
        let is_message = op.is_transfer() && !matches!(op.opcode, Opcode::Read | Opcode::Expose);
        let is_unsent = !op.sent
            || (op.stage == Stage::Active && op.queue.is_some_and(|queue| queue.is_for_unsent()));
        if !is_message || is_unsent || (op.opcode == Opcode::Write && !op.lent && op.holds != 0) {
            return Err(violation("an answer to what was not sent"));
        }
        let (opcode, is_active) = (op.opcode, op.stage == Stage::Active);
        let owes_cancel = opcode == Opcode::Call && op.queue == Some(Queue::Control);
        if op.lent {
            self.take_back_soon(ledger, index);
        }
        match opcode {
            // The answer overtook the cancel, which the responder has still to hear.
            _ if owes_cancel => return self.advise_cancel(frame.id),
            _ if !is_active => {}
            // Its reply is still to come, or on its way in.
            Opcode::Call => {}
            _ if status != 0 => {
                // The peer refused it whole, so trying again is safe.
                ledger.ops[index].sent = false;
                self.fail_answered(ledger, index, ErrorKind::from_code(status as u8));
            }
            Opcode::CompareSwap | Opcode::FetchAdd => ledger.ops.complete_with_value(index, value),
            _ => ledger.ops.succeed(index),
        }
        Ok(())
    }

    /// Fails an operation that the peer has finished with, once its buffers can go back with it.
    pub(super) fn fail_answered(&mut self, ledger: &mut Ledger, index: OpIndex, kind: ErrorKind) {
        if ledger.ops[index].lent {
            self.take_back_soon(ledger, index);
        }
        let report = ledger.ops.failure(index, kind);
        ledger.ops.complete(index, report, &Header::default());
    }
}
