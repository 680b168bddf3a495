//! Placement: large messages whose receiver sees the header and length first, and then names a
//! destination or declines. Until then the body stays with its sender.

use super::SessionId;
use super::frame::FrameKind;
use super::inbound::InboundTable;
use super::list::List;
use super::ops::OpIndex;
use super::stalls::Stopwatch;
use super::state::ClientState;
use crate::layout::{Cqe, Kind};

#[derive(Default)]
pub(super) struct Offers {
    /// Replies that wait for room in their calls' rings. Requests wait their turn in the `Delivery`.
    unshown: List,
    /// Those that wait for the application.
    pub shown: List,
    /// How many it has placed or declined.
    pub answered: u32,
    /// For how long replies have been on offer with none of that.
    pub neglect: Stopwatch,
}

impl Offers {
    pub(super) fn is_empty(&self) -> bool {
        self.unshown.len | self.shown.len == 0
    }

    pub(super) fn transfers<'a>(
        &self,
        table: &'a InboundTable,
    ) -> impl Iterator<Item = u32> + use<'a> {
        [self.unshown, self.shown].into_iter().flat_map(|list| list.iter(&table.stage))
    }

    pub(super) fn add_reply(&mut self, table: &mut InboundTable, index: u32) {
        table[index].is_on_offer = true;
        self.unshown.push(&mut table.stage, index);
    }

    /// For a transfer that is in no list, where the ring of `hearer` has room for an event.
    pub(super) fn show(
        &mut self,
        state: &mut ClientState,
        session: SessionId,
        index: u32,
        hearer: OpIndex,
    ) {
        let name = state.next_serial();
        let inbound = &mut state.inbound[index];
        (inbound.is_on_offer, inbound.offer) = (true, name);
        let cqe = Cqe::with_body(Kind::Offer, None, inbound.source.len);
        let cqe = Cqe { connection: session.handle, value: inbound.id, session: name, ..cqe };
        state.ops.emit(hearer, cqe, state.inbound.headers.get(index).view());
        self.shown.push(&mut state.inbound.stage, index);
    }

    pub(super) fn show_replies(&mut self, state: &mut ClientState, session: SessionId) {
        let mut next = self.unshown.front();
        while let Some(index) = next {
            next = state.inbound.stage.next(index);
            debug_assert_eq!(state.inbound[index].kind, FrameKind::Reply);
            let call = state.inbound[index].owner.expect("a reply has its call");
            if state.ops.can_emit(call) {
                self.unshown.remove(&mut state.inbound.stage, index);
                self.show(state, session, index, call);
            } else {
                state.await_application(session.index(), Some(call));
            }
        }
    }

    pub(super) fn find(&self, table: &InboundTable, name: u64) -> Option<u32> {
        self.shown.iter(&table.stage).find(|&index| table[index].offer == name)
    }

    pub(super) fn remove(&mut self, table: &mut InboundTable, index: u32) {
        table[index].is_on_offer = false;
        let list = if table[index].offer == 0 { &mut self.unshown } else { &mut self.shown };
        list.remove(&mut table.stage, index);
    }
}
