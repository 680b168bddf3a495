//! The application's answers to offers.

use super::Endpoint;
use crate::error::{ErrorKind, Reason, Result};
use crate::excess::Measure;
use crate::layout::Opcode;
use crate::protocol::frame::FrameKind;
use crate::protocol::inbound::Target;
use crate::protocol::ops::NewOp;
use crate::protocol::stalls::Stopwatch;
use crate::protocol::state::ClientState;

impl Endpoint {
    /// Takes a `Place` or `Decline`. A declined call has still to be failed, and then this returns the
    /// operation as the `Fail` that does so.
    #[cold]
    pub(super) fn answer_offer<'a>(
        &mut self,
        state: &mut ClientState,
        op: NewOp<'a>,
    ) -> Result<Option<NewOp<'a>>> {
        self.is_pending = true;
        let receiver = &mut self.receiver;
        let Some(index) = receiver.offers.find(&state.inbound, op.argument) else {
            state.ops[op.index].reason = Reason::OfferGone;
            state.ops.fail(op.index, ErrorKind::Cancelled);
            return Ok(None);
        };
        receiver.offers.answered = receiver.offers.answered.wrapping_add(1);
        let inbound = &state.inbound[index];
        let (kind, id, len) = (inbound.kind, inbound.id, inbound.source.len);
        if op.opcode == Opcode::Decline {
            self.transfers(state)
                .give_up_for(index, (ErrorKind::Rejected, Reason::BodyDeclined))?;
            if kind != FrameKind::Call {
                state.ops.succeed(op.index);
                return Ok(None);
            }
            state.ops[op.index].opcode = Opcode::Fail;
            return Ok(Some(NewOp {
                opcode: Opcode::Fail,
                argument: id,
                operand: self.session().number,
                ..op
            }));
        }
        if op.body_len < len {
            let kind = state.ops.exceed(op.index, Measure::Destination, len, op.body_len);
            state.ops.fail(op.index, kind);
            return Ok(None);
        }
        let (record, detail) = state.ops.both(op.index);
        record.hand_off();
        detail.inbound = Some(index);
        receiver.offers.remove(&mut state.inbound, index);
        state.inbound[index].target = Target::Placed(op.index);
        receiver.fetcher.add(&mut state.inbound, index);
        Ok(None)
    }

    /// For a tick. A reply holds its server's memory, and so waits for an application that answers no
    /// offer only as long as for one that makes no room. Returns whether any was given up.
    pub(super) fn expire_offers(&mut self, state: &mut ClientState, elapsed: u64) -> Result<bool> {
        let (receiver, table) = (&mut self.receiver, &state.inbound);
        let replies = || receiver.offers.transfers(table).filter(|&index| table[index].is_reply());
        // The application may be waiting for its destination to come back.
        let is_landing = |index: u32| matches!(table[index].target, Target::Placed(_));
        let waits =
            replies().next().is_some() && !receiver.fetcher.transfers(table).any(is_landing);
        let mut neglect = receiver.offers.neglect;
        neglect.run(waits.then_some(receiver.offers.answered.into()), elapsed);
        let is_over = neglect.nanos >= state.limits.grace;
        let expired = Vec::from_iter(replies().take_while(|_| is_over));
        receiver.offers.neglect = if is_over { Stopwatch::default() } else { neglect };
        for &index in &expired {
            let cause = (ErrorKind::Exhausted, Reason::NoRoomForReply);
            self.transfers(state).give_up_for(index, cause)?;
        }
        Ok(!expired.is_empty())
    }

    /// For an offer that the application will never see.
    pub(crate) fn drop_offer(&mut self, state: &mut ClientState, name: u64) -> Result<()> {
        self.is_pending = true;
        let Some(index) = self.receiver.offers.find(&state.inbound, name) else { return Ok(()) };
        self.transfers(state).give_up(index, ErrorKind::Cancelled)
    }
}
