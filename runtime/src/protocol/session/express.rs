//! The short way for the commonest case: a small message on a connection with nothing else to do.
//!
//! Each function either does all that the general path would, or declines having changed nothing.
//! Headers go straight between queue entries and frames, and an operation that is over once it is
//! sent takes no record.

use super::Session;
use crate::layout::report_flags::BODY;
use crate::layout::{Kind, Opcode, Report};
use crate::memory::Span;
use crate::protocol::frame::{self, FrameKind};
use crate::protocol::ledger::Ledger;
use crate::wire::{HEAD, Head, MAX_HEADER, MAX_SMALL, Wire};

/// A call, reply or send without flags or a destination, still in its submission queue.
pub(crate) struct Express {
    pub opcode: u8,
    pub ring: usize,
    pub slot: u16,
    pub user_data: u64,
    /// For a reply: its request's id and session.
    pub request: [u64; 2],
    /// At most [`MAX_HEADER`] bytes.
    pub header: Span,
    pub body: Span,
}

impl Session {
    /// Returns whether the message has left.
    #[inline(always)]
    pub(crate) fn send_express(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        message: &Express,
    ) -> bool {
        const CALL: u8 = Opcode::Call as u8;
        const REPLY: u8 = Opcode::Reply as u8;
        let &Express { opcode, ring, slot, user_data, request, header, body } = message;
        let may_leave = match opcode {
            REPLY => request[1] == self.number,
            CALL => {
                self.credits != 0
                    && ledger.room.reply_promises != 0
                    && self.calls < ledger.max_calls
            }
            _ => self.credits != 0,
        };
        if !(may_leave && self.is_calm && body.len() <= wire.offer_above()) {
            return false;
        }
        let body_at = HEAD + header.len().next_multiple_of(8);
        let Some(frame) = wire.reserve(body_at + body.len()) else { return false };
        let (kind, id) = match opcode {
            REPLY => (FrameKind::Reply, request[0]),
            CALL => match ledger.ops.start_sent_call(ring, slot, user_data, self.handle) {
                Some(id) => (FrameKind::Call, id),
                None => return false,
            },
            _ => (FrameKind::Send, 0),
        };
        let credits = self.take_credits(ledger);
        frame::write_head(frame, frame::head(kind as u8, header.len() as u8, credits, id));
        frame.skip(HEAD).copy_header(header);
        if body.len() != 0 {
            frame.skip(body_at).copy_from(body);
        }
        wire.commit(frame.len());
        self.traffic.messages_sent += 1;
        self.traffic.bytes_sent += (header.len() + body.len()) as u64;
        self.credits -= u32::from(opcode != REPLY);
        if opcode == CALL {
            self.calls += 1;
            ledger.room.reply_promises -= 1;
        } else {
            ledger.ops.finish_unrecorded(ring, slot, user_data, self.handle);
        }
        true
    }

    /// Returns whether the frame was a message, and is in the application's ring.
    #[inline(always)]
    pub(super) fn arrive_express(&mut self, ledger: &mut Ledger, frame: Span) -> bool {
        const CALL: u8 = FrameKind::Call as u8;
        const REPLY: u8 = FrameKind::Reply as u8;
        const SEND: u8 = FrameKind::Send as u8;
        let [first, id] = frame.load::<Head>(0);
        let (kind, header_len) = ((first >> 32) as u8, usize::from((first >> 40) as u8));
        let body_at = HEAD + header_len.next_multiple_of(8);
        if !self.is_calm || header_len > MAX_HEADER || frame.len().wrapping_sub(body_at) > MAX_SMALL
        {
            return false;
        }
        let (header, body) = (frame.cut(HEAD, header_len), frame.skip(body_at));
        let report = |kind: Kind, page: Option<u32>| Report {
            flags: if page.is_some() { BODY } else { 0 },
            connection: self.handle,
            page: page.unwrap_or(0),
            len: body.len() as u32,
            ..Report::of(kind)
        };
        match kind {
            REPLY => {
                let Some(call) = ledger.ops.plain_call(id, self.handle) else { return false };
                let page = self.copy_out(ledger, body, true);
                ledger.ops.finish_plain_call(call, report(Kind::Reply, page), header);
                ledger.room.hand_over(self.seat, page, true);
                self.calls -= 1;
            }
            CALL | SEND => {
                let Some(receiver) = self.ready_receiver(ledger) else { return false };
                let granted = &mut ledger.room.account(self.seat).granted;
                let Some(left) = granted.checked_sub(1) else { return false };
                *granted = left;
                let page = self.copy_out(ledger, body, false);
                let report = report(if kind == CALL { Kind::Request } else { Kind::Message }, page);
                ledger.ops.emit_from(
                    receiver,
                    Report { session: self.number, value: id, ..report },
                    header,
                );
                ledger.room.hand_over(self.seat, page, false);
            }
            _ => return false,
        }
        self.hear((first >> 48) as u16);
        self.traffic.messages_received += 1;
        self.traffic.bytes_received += (header_len + body.len()) as u64;
        true
    }
}
