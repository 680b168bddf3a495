//! Picking out the submissions that can go the short way: nops, and small messages.

use super::Attachment;
use super::connection::find;
use super::links::with_wire;
use crate::layout::{Extent, Opcode, Submission};
use crate::link::setup::NewLink;
use crate::memory::Span;
use crate::protocol::{Express, Seat};
use crate::wire::{MAX_HEADER, MAX_SMALL};

impl Attachment {
    /// Does what a ring's next entry asks, whose first word is `first`, or declines having changed
    /// nothing. Each word is read once, and the general path reads them all afresh.
    #[inline(always)]
    pub(super) fn submit_express(&mut self, ring: usize, first: u64, now: u64) -> bool {
        const NOP: u8 = Opcode::Nop as u8;
        const MESSAGES: std::ops::RangeInclusive<u8> = Opcode::Call as u8..=Opcode::Send as u8;
        let (queue, ledger) = (&self.rings[ring].submissions, &mut self.ledger);
        let (header_len, opcode, slot) =
            (usize::from((first >> 8) as u8), (first >> 16) as u8, (first >> 32) as u16);
        // A destination's length lies above the body's, and so makes this too large.
        let (user_data, handle, len) = (queue.word(1), queue.word(2), queue.word(5));
        if first & Submission::FLAGS_AND_RESERVED != 0
            || header_len > MAX_HEADER
            || len > MAX_SMALL as u64
        {
            return false;
        }
        if opcode == NOP && header_len == 0 && len == 0 {
            ledger.ops.finish_unrecorded(ring, slot, user_data, handle);
            return true;
        }
        let body = match len {
            0 => Some(Span::EMPTY),
            _ => ledger.memories.resolve_open(Extent { place: queue.word(4), len: len as u32 }),
        };
        let (true, Some(body), Some(connection)) =
            (MESSAGES.contains(&opcode), body, find(&mut self.seats, handle))
        else {
            return false;
        };
        let (Some(session), Some(link)) = (&mut connection.session, &mut connection.link) else {
            return false;
        };
        let (request, header) = ([queue.word(7), queue.word(6)], queue.header().take(header_len));
        let message = Express { opcode, ring, slot, user_data, request, header, body };
        if !with_wire!(link, self.nics, |wire| session.send_express(ledger, wire, &message)) {
            return false;
        }
        ledger.due.push(handle as Seat);
        if !matches!(link, NewLink::Verbs(_)) {
            self.heat_link(handle as Seat, now);
        }
        true
    }
}
