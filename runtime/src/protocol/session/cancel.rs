//! Giving operations up, in any phase and from either end.

use super::Session;
use crate::error::{ErrorKind, Result};
use crate::layout::Opcode;
use crate::protocol::frame::FrameKind;
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::{OpIndex, Queue, Stage};
use crate::wire::Wire;

impl Session {
    /// Fails an active transfer now. If the peer or NIC has its buffers, it stays `Held`.
    pub(crate) fn abort(
        &mut self,
        ledger: &mut Ledger,
        index: OpIndex,
        why: ErrorKind,
    ) -> Result<()> {
        self.is_calm = false;
        self.traffic.timeouts += u64::from(why == ErrorKind::TimedOut);
        if let Some(inbound) = ledger.ops[index].inbound {
            return self.drop_inbound(ledger, inbound, why);
        }
        let id = ledger.ops.id(index);
        let op = &mut ledger.ops[index];
        let never_left = op.queue.is_some_and(Queue::is_for_unsent) || op.opcode == Opcode::Expose;
        let (is_lent, is_being_taken_back) = (op.lent, op.queue == Some(Queue::TakeBack));
        if std::mem::take(&mut op.awaits_reply) {
            self.calls -= 1;
            ledger.room.hand_over(self.seat, None, true);
        }
        if ledger.ops[index].opcode == Opcode::Expose {
            self.exposures.remove(ledger.ops[index].operand);
        }
        if !is_being_taken_back {
            self.dequeue(ledger, index);
        }
        let may_be_parked = matches!(ledger.ops[index].opcode, Opcode::Call | Opcode::Send);
        match (is_lent && !is_being_taken_back, never_left) {
            (true, true) => self.take_back_soon(ledger, index),
            (true, false) => self.enqueue(ledger, index, Queue::Control),
            (false, false) if may_be_parked => self.advise_cancel(id)?,
            _ => {}
        }
        ledger.ops.fail(index, why);
        Ok(())
    }

    /// Withdrawing needs the link, which is not at hand while frames arrive.
    pub(super) fn take_back_soon(&mut self, ledger: &mut Ledger, index: OpIndex) {
        self.dequeue(ledger, index);
        self.enqueue(ledger, index, Queue::TakeBack);
    }

    /// Sends what an operation in the control queue is there for; returns whether there was room.
    pub(super) fn send_control(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
    ) -> bool {
        let op = &ledger.ops[index];
        let (kind, id) = match (op.opcode, op.stage) {
            (Opcode::Expose, Stage::Active) => return self.send_grant(ledger, wire, index),
            (Opcode::Expose, _) => (FrameKind::Revoke, op.operand),
            _ => (FrameKind::Cancel, ledger.ops.id(index)),
        };
        let has_left = self.send_words(ledger, wire, kind, id, &[]);
        if has_left {
            self.dequeue(ledger, index);
        }
        has_left
    }

    pub(super) fn cancel_arrived(&mut self, ledger: &mut Ledger, transfer: u64) -> Result<()> {
        ledger.board.mark_cancelled(self.number, transfer);
        let inbox = &ledger.inbox;
        let arriving = [self.pulling, self.unplaced[0], self.unplaced[1]];
        let found = (arriving.iter().flat_map(|list| list.iter(&inbox.stage)))
            .chain(self.parked.iter(&inbox.order))
            .find(|&index| {
                inbox[index].source.transfer == transfer
                    && inbox[index].kind != FrameKind::PullRegion
            });
        found.map_or(Ok(()), |index| self.drop_inbound(ledger, index, ErrorKind::Cancelled))
    }
}
