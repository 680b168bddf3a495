//! What the express path needs of the operations. None of it is timed.

use super::{INDEX_BITS, Op, OpIndex, Ops};
use crate::layout::report_flags::MORE;
use crate::layout::{Kind, Opcode, Report};
use crate::memory::Span;
use crate::protocol::buffers::Buffers;

impl Ops {
    #[inline(always)]
    fn post_from(&mut self, ring: usize, report: Report, header: Span) {
        let outlet = &mut self.outlets[ring];
        outlet.completions.push_from(&report.encode()[..Report::UNTIMED_WORDS], header);
        self.posted |= outlet.bit;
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
        self.post_from(
            ring,
            Report { slot, user_data, connection, ..Report::of(Kind::Done) },
            Span::EMPTY,
        );
        self.started += 1;
    }

    /// Records a call whose bytes are all in its frame, and returns its id.
    #[inline(always)]
    pub(in crate::protocol) fn start_sent_call(
        &mut self,
        ring: usize,
        slot: u16,
        user_data: u64,
        connection: u64,
    ) -> Option<u64> {
        let index = self.start(ring, slot, 0)?;
        let op = &mut self[index];
        (op.opcode, op.user_data, op.connection) = (Opcode::Call, user_data, connection);
        (op.body, op.sent, op.awaits_reply) = (Buffers::NONE, true, true);
        Some(op.id)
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
        self.post_from(ring.into(), Report { slot, user_data, ..report }, header);
        self.free(index);
    }

    /// As [`Self::emit`].
    #[inline(always)]
    pub(in crate::protocol) fn emit_from(&mut self, index: OpIndex, report: Report, header: Span) {
        let Op { ring, slot, user_data, .. } = self[index];
        self.outlets[usize::from(ring)].event_room -= 1;
        self.post_from(
            ring.into(),
            Report { slot, user_data, flags: report.flags | MORE, ..report },
            header,
        );
    }
}
