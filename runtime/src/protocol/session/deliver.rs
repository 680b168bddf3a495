//! Handing calls and messages to the application's receive.

use super::Session;
use crate::error::Result;
use crate::layout::report_flags::BODY;
use crate::layout::{Kind, Report};
use crate::protocol::frame::FrameKind;
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::OpIndex;

impl Session {
    /// The connection's receive, if it has one with room for an event.
    fn ready_receiver(&self, ledger: &Ledger) -> Option<OpIndex> {
        let receiver = self.receiver.or(ledger.receiver)?;
        if self.may_deliver && ledger.ops.can_emit(receiver) { Some(receiver) } else { None }
    }

    fn hand_to(&mut self, ledger: &mut Ledger, receiver: OpIndex, index: u32) {
        let inbound = &ledger.inbox[index];
        let (kind, page) =
            (if inbound.is_one_way() { Kind::Message } else { Kind::Request }, inbound.page());
        let report = Report {
            flags: if page.is_some() { BODY } else { 0 },
            connection: self.handle,
            session: self.number,
            value: inbound.id,
            page: page.unwrap_or(0),
            len: inbound.source.len as u32,
            ..Report::of(kind)
        };
        ledger.ops.emit(receiver, report, &inbound.header);
        ledger.room.hand_over(self.seat, page, false);
        self.parked.remove(&mut ledger.inbox.order, index);
        ledger.inbox.remove(index);
    }

    /// Delivers what is whole, in order, except that calls pass whatever is still arriving.
    pub(crate) fn deliver(&mut self, ledger: &mut Ledger) -> Result<()> {
        let mut one_way_is_missing = false;
        let mut next = self.parked.front();
        while let Some(index) = next {
            next = ledger.inbox.order.next(index);
            let inbound = &ledger.inbox[index];
            if !inbound.is_whole() || (inbound.is_one_way() && one_way_is_missing) {
                one_way_is_missing |= inbound.is_one_way();
                continue;
            }
            let Some(receiver) = self.ready_receiver(ledger) else {
                ledger.waiting_for_application.push(self.seat);
                break;
            };
            let owed = inbound.owes_answer.then_some(inbound.source.transfer);
            self.hand_to(ledger, receiver, index);
            if let Some(transfer) = owed {
                self.note(FrameKind::Answer, transfer, Ok(0))?;
            }
        }
        Ok(())
    }

    pub(crate) fn has_undelivered(&self) -> bool {
        self.parked.len != 0
    }
}
