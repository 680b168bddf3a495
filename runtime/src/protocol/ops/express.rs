//! What the express path needs of the operations. None of it is timed.

use super::{INDEX_BITS, Op, OpIndex, Ops, Outlet};
use crate::layout::report_flags::MORE;
use crate::layout::{Kind, Opcode, Report};
use crate::memory::Span;
use crate::protocol::buffers::Buffers;

/// Room for one event of a multishot operation.
pub(in crate::protocol) struct Vacancy<'a> {
    outlet: &'a mut Outlet,
    posted: &'a mut u128,
    slot: u16,
    user_data: u64,
}

impl Vacancy<'_> {
    /// As [`Ops::emit`].
    #[inline(always)]
    pub(in crate::protocol) fn emit(self, report: Report, header: Span) {
        let Self { outlet, posted, slot, user_data } = self;
        let words = Report { slot, user_data, flags: report.flags | MORE, ..report }.encode();
        outlet.event_room -= 1;
        *posted |= outlet.bit;
        outlet.completions.push_from(&words[..Report::UNTIMED_WORDS], header);
    }
}

impl Ops {
    #[inline(always)]
    pub(in crate::protocol) fn vacancy(&mut self, index: OpIndex) -> Option<Vacancy<'_>> {
        let Op { ring, slot, user_data, .. } = self[index];
        let outlet = &mut self.outlets[usize::from(ring)];
        (outlet.event_room != 0).then_some(Vacancy {
            outlet,
            posted: &mut self.posted,
            slot,
            user_data,
        })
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
}
