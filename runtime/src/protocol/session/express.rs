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
use crate::wire::{HEAD, MAX_HEADER, MAX_SMALL, Wire};
use std::hint::cold_path;

const PLAIN_CALL: u64 = Submission::plain(Opcode::Call);
const PLAIN_REPLY: u64 = Submission::plain(Opcode::Reply);
const PLAIN_SEND: u64 = Submission::plain(Opcode::Send);

/// An entry that is still in its queue. Each word is read once; the general path reads them afresh.
#[derive(Clone, Copy)]
struct Entry<'a> {
    ring: usize,
    words: &'a Consumer,
    first: u64,
}

impl Entry<'_> {
    #[inline(always)]
    fn slot(self) -> u16 {
        (self.first >> 32) as u16
    }

    #[inline(always)]
    fn user_data(self) -> u64 {
        self.words.word(1)
    }
}

/// A frame that lacks only its head.
struct Filled {
    frame: Span,
    header_len: usize,
    payload: usize,
}

/// As `next_multiple_of(8)`, in a third of the instructions.
#[inline(always)]
fn whole_words(len: usize) -> usize {
    (len + 7) & !7
}

impl Session {
    /// Sends a ring's next entries for as long as they are small messages for this connection,
    /// and returns what is left of `budget`. The clock is read only for a deadline, and after the
    /// message has left.
    #[inline(never)]
    pub(crate) fn send_express(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        ring: usize,
        queue: &mut Consumer,
        mut budget: usize,
    ) -> usize {
        let waiting =
            [Queue::Replies, Queue::Requests].map(|queue| self.queues[queue as usize].len);
        if self.state != State::Open || !self.may_deliver || waiting != [0, 0] {
            return budget;
        }
        let mut now = None;
        while budget != 0
            && let Some(first) = queue.first()
        {
            let entry = Entry { ring, words: queue, first };
            let has_left = match first & Submission::OPCODE_AND_FLAGS {
                PLAIN_CALL => self.send_call(ledger, wire, entry, &mut now),
                PLAIN_REPLY => self.send_reply(ledger, wire, entry),
                PLAIN_SEND => self.send_one_way(ledger, wire, entry),
                _ => None,
            };
            if has_left.is_none() {
                cold_path();
                break;
            }
            queue.skip();
            budget -= 1;
        }
        budget
    }

    #[inline(always)]
    fn send_call(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        entry: Entry<'_>,
        now: &mut Option<u64>,
    ) -> Option<()> {
        if self.credits == 0 || ledger.room.reply_promises == 0 || self.calls >= ledger.max_calls {
            return None;
        }
        let frame = self.fill_frame(ledger, wire, entry)?;
        let (index, id) =
            ledger.ops.start_sent_call(entry.ring, entry.slot(), entry.user_data(), self.handle)?;
        self.commit_frame(ledger, wire, frame, FrameKind::Call, id);
        (self.credits, self.calls) = (self.credits - 1, self.calls + 1);
        ledger.room.reply_promises -= 1;
        if let timeout @ 1.. = entry.words.word(3) {
            ledger.ops.set_timeout(index, timeout, now);
        }
        Some(())
    }

    #[inline(always)]
    fn send_reply(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        entry: Entry<'_>,
    ) -> Option<()> {
        if entry.words.word(6) != self.number {
            return None;
        }
        let frame = self.fill_frame(ledger, wire, entry)?;
        self.commit_frame(ledger, wire, frame, FrameKind::Reply, entry.words.word(7));
        ledger.ops.finish_unrecorded(entry.ring, entry.slot(), entry.user_data(), self.handle);
        Some(())
    }

    #[inline(always)]
    fn send_one_way(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        entry: Entry<'_>,
    ) -> Option<()> {
        if self.credits == 0 {
            return None;
        }
        let frame = self.fill_frame(ledger, wire, entry)?;
        self.commit_frame(ledger, wire, frame, FrameKind::Send, 0);
        self.credits -= 1;
        ledger.has_sent_one_way = true;
        ledger.ops.finish_unrecorded(entry.ring, entry.slot(), entry.user_data(), self.handle);
        Some(())
    }

    /// Reserves a frame, and copies the entry's header and body into it.
    #[inline(always)]
    fn fill_frame(
        &self,
        ledger: &Ledger,
        wire: &mut impl Wire,
        entry: Entry<'_>,
    ) -> Option<Filled> {
        let header_len = usize::from((entry.first >> 8) as u8);
        // A destination's length lies above the body's, and so makes this too large.
        let len = entry.words.word(5) as usize;
        if header_len > MAX_HEADER || len > wire.offer_above() || entry.words.word(2) != self.handle
        {
            return None;
        }
        let body_at = HEAD + whole_words(header_len);
        let frame = wire.reserve(body_at + len)?;
        if len != 0 {
            copy_body(ledger, Extent { place: entry.words.word(4), len: len as u32 }, frame)?;
        }
        frame.cut(HEAD, body_at - HEAD).copy_header(entry.words.header().take(header_len));
        Some(Filled { frame, header_len, payload: header_len + len })
    }

    #[inline(always)]
    fn commit_frame(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        Filled { frame, header_len, payload }: Filled,
        kind: FrameKind,
        id: u64,
    ) {
        let head = frame::head(kind as u8, header_len as u8, self.take_credits(ledger), id);
        frame::write_head(frame, head);
        wire.commit(frame.len());
        self.traffic.messages_sent += 1;
        self.traffic.bytes_sent += payload as u64;
    }

    /// Returns whether the frame was a message, and is in the application's ring.
    #[inline(always)]
    pub(super) fn arrive_express(&mut self, ledger: &mut Ledger, frame: Span) -> bool {
        let head = frame.load::<u64>(0);
        let header_len = usize::from((head >> 40) as u8);
        if self.state != State::Open || header_len > MAX_HEADER {
            cold_path();
            return false;
        }
        match frame.len().wrapping_sub(HEAD + whole_words(header_len)) {
            0 => self.deliver_express(ledger, head, frame, header_len, Span::EMPTY),
            1..=MAX_SMALL => self.deliver_with_body(ledger, head, frame),
            _ => false,
        }
    }

    /// Apart, so that a message without a body makes no call and keeps its registers.
    #[inline(never)]
    fn deliver_with_body(&mut self, ledger: &mut Ledger, head: u64, frame: Span) -> bool {
        let header_len = usize::from((head >> 40) as u8);
        self.deliver_express(
            ledger,
            head,
            frame,
            header_len,
            frame.skip(HEAD + whole_words(header_len)),
        )
    }

    #[inline(always)]
    fn deliver_express(
        &mut self,
        ledger: &mut Ledger,
        first: u64,
        frame: Span,
        header_len: usize,
        body: Span,
    ) -> bool {
        const CALL: u8 = FrameKind::Call as u8;
        const REPLY: u8 = FrameKind::Reply as u8;
        const SEND: u8 = FrameKind::Send as u8;
        let (id, header) = (frame.load(8), frame.cut(HEAD, header_len));
        let is_delivered = match (first >> 32) as u8 {
            REPLY => self.deliver_reply(ledger, id, header, body),
            CALL => self.deliver_event(ledger, Kind::Request, id, header, body),
            SEND => self.deliver_event(ledger, Kind::Message, id, header, body),
            _ => None,
        };
        if is_delivered.is_none() {
            cold_path();
            return false;
        }
        self.hear((first >> 48) as u16);
        self.traffic.messages_received += 1;
        self.traffic.bytes_received += (header.len() + body.len()) as u64;
        true
    }

    #[inline(always)]
    fn deliver_reply(
        &mut self,
        ledger: &mut Ledger,
        id: u64,
        header: Span,
        body: Span,
    ) -> Option<()> {
        let call = ledger.ops.plain_call(id, self.handle)?;
        let page = self.copy_out(&mut ledger.room, body, true);
        ledger.ops.finish_plain_call(call, self.report(Kind::Reply, page, body), header);
        ledger.room.hand_over(self.seat, page, true);
        self.calls -= 1;
        Some(())
    }

    #[inline(always)]
    fn deliver_event(
        &mut self,
        ledger: &mut Ledger,
        kind: Kind,
        id: u64,
        header: Span,
        body: Span,
    ) -> Option<()> {
        if self.parked.len != 0 || !self.may_deliver {
            return None;
        }
        let vacancy = ledger.ops.vacancy(self.receiver.or(ledger.receiver)?)?;
        let account = ledger.room.account(self.seat);
        account.granted = account.granted.checked_sub(1)?;
        let page = if body.len() == 0 {
            account.to_return += 1;
            None
        } else {
            let page = self.copy_out(&mut ledger.room, body, false);
            ledger.room.hand_over(self.seat, page, false);
            page
        };
        let report = Report { session: self.number, value: id, ..self.report(kind, page, body) };
        vacancy.emit(report, header);
        Some(())
    }

    #[inline(always)]
    fn report(&self, kind: Kind, page: Option<u32>, body: Span) -> Report {
        Report {
            flags: if page.is_some() { BODY } else { 0 },
            connection: self.handle,
            page: page.unwrap_or(0),
            len: body.len() as u32,
            ..Report::of(kind)
        }
    }
}

/// Copies a body to the end of its frame.
#[inline(never)]
fn copy_body(ledger: &Ledger, body: Extent, frame: Span) -> Option<()> {
    let body = ledger.memories.resolve_open(body)?;
    frame.skip(frame.len() - body.len()).copy_from(body);
    Some(())
}
