//! Handing calls and messages to the application's receive, in order.

use super::SessionId;
use super::acks::PendingAcks;
use super::frame::FrameKind;
use super::inbound::InboundTable;
use super::list::List;
use super::ops::OpIndex;
use super::state::ClientState;
use crate::error::Result;
use crate::layout::{Cqe, HeaderView, Kind};

/// A call or message whose body is all here.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub kind: FrameKind,
    pub id: u64,
    pub header: HeaderView<'a>,
    pub page: Option<u32>,
    pub len: usize,
}

#[repr(C)]
pub(super) struct Delivery {
    pub session: SessionId,
    /// The receive of this connection alone.
    pub receive: Option<OpIndex>,
    /// Whether the application has heard that the connection is open.
    pub is_enabled: bool,
    /// Calls and messages, whole or not, that the application has not had, in order.
    pub parked: List,
}

impl Delivery {
    pub(super) fn new(session: SessionId) -> Self {
        Self { session, receive: None, is_enabled: false, parked: List::default() }
    }

    /// Returns whether there is a receive with room for it.
    #[inline(always)]
    pub(super) fn hand_over(&self, state: &mut ClientState, arrival: Arrival<'_>) -> bool {
        let Arrival { kind, id, header, page, len } = arrival;
        let Some(receive) = self.receive.or(state.receive) else { return false };
        let kind = if kind == FrameKind::Call { Kind::Request } else { Kind::Message };
        let SessionId { handle: connection, number: session } = self.session;
        let cqe = Cqe { connection, session, value: id, ..Cqe::with_body(kind, page, len) };
        let is_taken = self.is_enabled && state.ops.emit(receive, cqe, header);
        if is_taken {
            state.rx.hand_over(self.session.index(), page, false);
        }
        is_taken
    }

    /// Delivers what is whole, in order, except that calls pass whatever is still arriving.
    pub(super) fn deliver_parked(
        &mut self,
        state: &mut ClientState,
        acks: &mut PendingAcks,
    ) -> Result<()> {
        let mut one_way_is_missing = false;
        let mut next = self.parked.front();
        while let Some(index) = next {
            next = state.inbound.order.next(index);
            let inbound = &state.inbound[index];
            if !inbound.is_whole() || (inbound.is_one_way() && one_way_is_missing) {
                one_way_is_missing |= inbound.is_one_way();
                continue;
            }
            let (kind, id, header) = (inbound.kind, inbound.id, inbound.header);
            let owed = inbound.owes_answer.then_some(inbound.source.transfer);
            let (page, len) = (inbound.page(), inbound.source.len);
            if !self.hand_over(state, Arrival { kind, id, header: header.view(), page, len }) {
                state.schedule.for_application.push(self.session.index());
                break;
            }
            self.parked.remove(&mut state.inbound.order, index);
            state.inbound.remove(index);
            owed.map_or(Ok(()), |transfer| acks.push(FrameKind::Answer, transfer, Ok(0)))?;
        }
        Ok(())
    }

    /// Whether a whole message waits for the application.
    pub(super) fn is_backed_up(&self, inbound: &InboundTable) -> bool {
        self.parked.front().is_some_and(|first| inbound[first].is_whole())
    }

    /// For when nothing is sent any more.
    pub(super) fn forgo_answers(&self, inbound: &mut InboundTable) {
        let parked: Vec<u32> = self.parked.iter(&inbound.order).collect();
        parked.into_iter().for_each(|index| inbound[index].owes_answer = false);
    }

    /// One-way messages arrive in order or not at all, so these go with the one before them that
    /// will never be whole.
    pub(super) fn stranded(&self, inbound: &InboundTable) -> Vec<u32> {
        let one_way = self.parked.iter(&inbound.order).filter(|&index| inbound[index].is_one_way());
        let is_whole = |index: &u32| inbound[*index].is_whole();
        one_way.skip_while(is_whole).filter(is_whole).collect()
    }
}
