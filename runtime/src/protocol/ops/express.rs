//! What the express path needs of the operations. None of it is timed.

use super::{INDEX_BITS, Op, OpIndex, Ops};
use crate::layout::report_flags::MORE;
use crate::layout::{Kind, Opcode, Report};
use crate::memory::Span;
use crate::protocol::buffers::Buffers;

/// Where an operation's completions go.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Addressee {
    ring: u16,
    slot: u16,
    user_data: u64,
}

impl Ops {
    #[inline(always)]
    pub(in crate::protocol) fn addressee(&self, index: OpIndex) -> Addressee {
        let Op { ring, slot, user_data, .. } = self[index];
        Addressee { ring, slot, user_data }
    }

    #[inline(always)]
    fn post_from(&mut self, ring: usize, words: &[u64], header: Span) {
        let outlet = &mut self.outlets[ring];
        self.posted |= outlet.bit;
        outlet.completions.push_from(words, header);
    }

    /// Completes an operation that was over as soon as it was read.
    #[inline(always)]
    pub(crate) fn finish_unrecorded(
        &mut self,
        ring: usize,
        slot: u16,
        user_data: u64,
        connection: u64,
    ) {
        let words = Report { slot, user_data, connection, ..Report::of(Kind::Done) }.encode();
        self.post_from(ring, &words[..Report::DONE_WORDS], Span::EMPTY);
        self.started += 1;
    }

    /// `now` is the time, once a batch has needed it.
    #[inline(never)]
    pub(in crate::protocol) fn set_timeout(
        &mut self,
        index: OpIndex,
        timeout: u64,
        now: &mut Option<u64>,
    ) {
        let now = *now.get_or_insert_with(|| self.clock.now());
        self.set_deadline(index, now.saturating_add(timeout));
    }

    /// Records a call whose bytes are all in its frame, and returns its index and id.
    #[inline(always)]
    pub(in crate::protocol) fn start_sent_call(
        &mut self,
        ring: usize,
        slot: u16,
        user_data: u64,
        connection: u64,
    ) -> Option<(OpIndex, u64)> {
        let index = self.start(ring, slot, 0)?;
        let op = &mut self[index];
        (op.opcode, op.user_data, op.connection) = (Opcode::Call, user_data, connection);
        (op.body, op.sent, op.awaits_reply) = (Buffers::NONE, true, true);
        Some((index, op.id))
    }

    /// The connection's call with that id, if it waits for its reply and for nothing else.
    #[inline(always)]
    pub(in crate::protocol) fn plain_call(&self, id: u64, connection: u64) -> Option<OpIndex> {
        let index = id as OpIndex & ((1 << INDEX_BITS) - 1);
        let op = self.ops.get(index as usize)?;
        let is_plain = op.awaits_reply && !op.has_destination && op.flags == 0 && op.holds == 0;
        if is_plain && op.id == id && op.connection == connection { Some(index) } else { None }
    }

    #[inline(always)]
    pub(in crate::protocol) fn finish_plain_call(
        &mut self,
        index: OpIndex,
        report: Report,
        header: Span,
    ) {
        let op = &mut self[index];
        op.awaits_reply = false;
        let Op { ring, slot, user_data, .. } = *op;
        self.free(index);
        let words = Report { slot, user_data, ..report }.encode();
        self.post_from(ring.into(), &words[..Report::UNTIMED_WORDS], header);
    }

    /// As [`Self::emit`].
    #[inline(always)]
    pub(in crate::protocol) fn emit_from(&mut self, to: Addressee, report: Report, header: Span) {
        let Addressee { ring, slot, user_data } = to;
        let words = Report { slot, user_data, flags: report.flags | MORE, ..report }.encode();
        self.outlets[usize::from(ring)].event_room -= 1;
        self.post_from(ring.into(), &words[..Report::UNTIMED_WORDS], header);
    }
}
