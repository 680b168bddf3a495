//! The short way for the commonest case: a small message that has nothing to wait behind.
//!
//! Each function either does all that the general path would, or declines having changed nothing.
//! Headers go straight between queue entries and frames, and an operation that is over once it is
//! sent takes no record.

use super::{Session, State};
use crate::layout::report_flags::BODY;
use crate::layout::{Consumer, Extent, Kind, Opcode, Report, Submission};
use crate::memory::Span;
use crate::protocol::frame::{self, FrameKind};
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::Queue;
use crate::wire::{HEAD, Head, MAX_HEADER, MAX_SMALL, Wire};

const CALL: u8 = Opcode::Call as u8;
const REPLY: u8 = Opcode::Reply as u8;
const SEND: u8 = Opcode::Send as u8;

/// A ring whose entries are being taken.
pub(crate) struct Draining<'a> {
    pub ring: usize,
    pub queue: &'a mut Consumer,
    /// How many more entries may be taken in this turn.
    pub budget: usize,
}

/// As `next_multiple_of(8)`, in a third of the instructions.
#[inline(always)]
fn whole_words(len: usize) -> usize {
    (len + 7) & !7
}

impl Session {
    /// Sends a ring's next entries for as long as they are small messages for this connection.
    /// `now` is asked only for a deadline, and after the message has left.
    #[inline(never)]
    pub(crate) fn send_express(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        from: &mut Draining<'_>,
        mut now: impl FnMut() -> u64,
    ) {
        let Draining { ring, ref mut queue, ref mut budget } = *from;
        let waiting =
            [Queue::Replies, Queue::Requests].map(|queue| self.queues[queue as usize].len);
        let is_clear = self.state == State::Open && self.may_deliver && waiting == [0, 0];
        while is_clear
            && *budget != 0
            && let Some(first) = queue.first()
        {
            let timeout = queue.word(3);
            if !self.send_entry(ledger, wire, ring, queue, first) {
                break;
            }
            queue.skip();
            *budget -= 1;
            if timeout != 0 && (first >> 16) as u8 == CALL {
                let index = ledger.ops.of_ring(ring).start + u32::from((first >> 32) as u16);
                ledger.ops.set_deadline(index, now().saturating_add(timeout));
            }
        }
    }

    /// Each word is read once, and the general path reads them all afresh.
    #[inline(always)]
    fn send_entry(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        ring: usize,
        entry: &Consumer,
        first: u64,
    ) -> bool {
        let (header_len, opcode, slot) =
            (usize::from((first >> 8) as u8), (first >> 16) as u8, (first >> 32) as u16);
        let may_leave = match opcode {
            REPLY => entry.word(6) == self.number,
            CALL => {
                self.credits != 0
                    && ledger.room.reply_promises != 0
                    && self.calls < ledger.max_calls
            }
            SEND => self.credits != 0,
            _ => false,
        };
        // A destination's length lies above the body's, and so makes this too large.
        let len = entry.word(5);
        let is_small = header_len <= MAX_HEADER && len <= wire.offer_above() as u64;
        if !may_leave
            || !is_small
            || first & Submission::FLAGS_AND_RESERVED != 0
            || entry.word(2) != self.handle
        {
            return false;
        }
        let body_at = HEAD + whole_words(header_len);
        let Some(frame) = wire.reserve(body_at + len as usize) else { return false };
        if len != 0 {
            let body =
                ledger.memories.resolve_open(Extent { place: entry.word(4), len: len as u32 });
            let Some(body) = body else { return false };
            frame.skip(body_at).copy_from(body);
        }
        let user_data = entry.word(1);
        let (kind, id) = match opcode {
            REPLY => (FrameKind::Reply, entry.word(7)),
            CALL => match ledger.ops.start_sent_call(ring, slot, user_data, self.handle) {
                Some(id) => (FrameKind::Call, id),
                None => return false,
            },
            _ => (FrameKind::Send, 0),
        };
        frame.cut(HEAD, body_at - HEAD).copy_header(entry.header().take(header_len));
        frame::write_head(
            frame,
            frame::head(kind as u8, header_len as u8, self.take_credits(ledger), id),
        );
        wire.commit(frame.len());
        self.traffic.messages_sent += 1;
        self.traffic.bytes_sent += header_len as u64 + len;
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
        let body_at = HEAD + whole_words(header_len);
        if self.state != State::Open
            || header_len > MAX_HEADER
            || frame.len().wrapping_sub(body_at) > MAX_SMALL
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
                let (0, Some(receiver)) = (self.parked.len, self.ready_receiver(ledger)) else {
                    return false;
                };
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
