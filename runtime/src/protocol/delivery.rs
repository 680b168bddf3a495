//! Handing calls and messages to the application's receive, in order.

use super::SessionId;
use super::acks::PendingAcks;
use super::fetcher::Fetcher;
use super::frame::FrameKind;
use super::inbound::{Inbound, InboundTable};
use super::list::List;
use super::offers::Offers;
use super::ops::OpIndex;
use super::rx_pool::Backing;
use super::state::ClientState;
use crate::error::Result;
use crate::layout::sqe_flags::PLACING;
use crate::layout::{Cqe, HeaderView, Kind};

/// A call or message whose body is all here.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub kind: FrameKind,
    pub id: u64,
    pub deadline: u64,
    pub header: HeaderView<'a>,
    pub page: Option<u32>,
    pub len: usize,
    pub backing: Backing,
}

#[repr(C)]
pub(super) struct Delivery {
    pub session: SessionId,
    /// The receive of this connection alone.
    pub receive: Option<OpIndex>,
    /// Whether the application has heard that the connection is open, and has had its leftovers.
    pub is_enabled: bool,
    /// Whether calls are turned away, for a drain.
    refuses_calls: bool,
    /// Whether a drain has dropped a one-way message. No later one may arrive then, whatever receive is posted.
    pub has_dropped: bool,
    /// Whether none of those is in the way.
    pub takes_all: bool,
    /// While deeper one-way messages pass those that wait for room: the level of the first of those.
    pub jam: Option<u8>,
    /// The calls that the application has had, and its answers. It may answer a call
    /// twice or never, so the difference is a guess, which the caller's word overrides in a drain.
    pub served: u64,
    answered: u64,
    /// Calls and messages, whole or not, that the application has not had, in order.
    pub parked: List,
    /// One-way messages that were delivered after being parked.
    pub unparked: u32,
}

impl Delivery {
    pub(super) fn new(session: SessionId) -> Self {
        Self {
            session,
            receive: None,
            is_enabled: false,
            refuses_calls: false,
            has_dropped: false,
            takes_all: false,
            jam: None,
            served: 0,
            answered: 0,
            parked: List::default(),
            unparked: 0,
        }
    }

    pub(super) fn enable(&mut self) {
        (self.is_enabled, self.takes_all) = (true, !self.refuses_calls);
    }

    pub(super) fn unanswered(&self) -> u64 {
        self.served - self.answered
    }

    #[inline]
    pub(super) fn count_answer(&mut self) {
        self.answered = self.served.min(self.answered + 1);
    }

    pub(super) fn refuse_calls(&mut self) {
        (self.refuses_calls, self.takes_all) = (true, false);
    }

    pub(super) fn is_refusing(&self) -> bool {
        self.refuses_calls
    }

    pub(super) fn has_receive(&self, state: &ClientState) -> bool {
        self.receive.or(state.receive).is_some()
    }

    /// The receive, if it wants large messages as offers.
    pub(super) fn placing_receive(&self, state: &ClientState) -> Option<OpIndex> {
        self.receive.or(state.receive).filter(|&receive| state.ops[receive].flags & PLACING != 0)
    }

    /// Whether a one-way message at `level` may go before earlier ones, the deepest of which is at
    /// `barrier`.
    pub(super) fn may_pass(&self, level: u8, barrier: Option<u8>) -> bool {
        barrier.is_none_or(|barrier| self.jam.is_some() && level > barrier)
    }

    /// Returns whether there is a receive with room for it.
    #[inline(always)]
    pub(super) fn hand_over(&mut self, state: &mut ClientState, arrival: Arrival<'_>) -> bool {
        let Arrival { kind, id, deadline, header, page, len, backing } = arrival;
        let Some(receive) = self.receive.or(state.receive) else { return false };
        let kind = if kind == FrameKind::Call { Kind::Request } else { Kind::Message };
        let SessionId { handle: connection, number: session } = self.session;
        let cqe = Cqe { connection, session, value: id, ..Cqe::with_body(kind, page, len) };
        let is_taken = state.ops.emit(receive, Cqe { times: [deadline, 0], ..cqe }, header);
        if is_taken {
            state.rx.hand_over(self.session.index(), page, backing);
            self.served += u64::from(kind == Kind::Request);
        }
        is_taken
    }

    /// Delivers what is whole or can be offered, in order, except that calls pass whatever is still arriving.
    pub(super) fn deliver_parked(
        &mut self,
        state: &mut ClientState,
        acks: &mut PendingAcks,
        fetcher: &mut Fetcher,
        offers: &mut Offers,
    ) -> Result<()> {
        let placing = self.placing_receive(state);
        let (mut barrier, mut next) = (None, self.parked.front().filter(|_| !self.has_dropped));
        while let Some(index) = next {
            next = state.inbound.order.next(index);
            let inbound = &state.inbound[index];
            let (is_one_way, level) = (inbound.is_one_way(), inbound.level());
            let hearer = placing.filter(|_| inbound.can_be_offered());
            let is_ready = inbound.is_whole() || hearer.is_some();
            if is_one_way && !(is_ready && self.may_pass(level, barrier)) {
                // Nothing passes a message that is on its way in.
                barrier = barrier.max(Some(if inbound.is_fetching { u8::MAX } else { level }));
                continue;
            }
            if !is_one_way && (!is_ready || self.refuses_calls) {
                continue;
            }
            if let Some(hearer) = hearer {
                if !(self.is_enabled && state.ops.can_emit(hearer)) {
                    state.await_application(self.session.index(), Some(hearer));
                    break;
                }
                self.parked.remove(&mut state.inbound.order, index);
                self.served += u64::from(!is_one_way);
                self.unparked = self.unparked.wrapping_add(is_one_way.into());
                fetcher.remove(state, index);
                offers.show(state, self.session, index, hearer);
                // What waited for room behind it may have its turn.
                state.schedule.due.push(self.session.index());
                continue;
            }
            let (Inbound { kind, id, deadline, backing, .. }, header) =
                (*inbound, state.inbound.headers.get(index));
            let owed = inbound.owes_answer.then_some(inbound.source.transfer);
            let (header, page, len) = (header.view(), inbound.page(), inbound.source.len);
            let arrival = Arrival { kind, id, deadline, header, page, len, backing };
            if !(self.is_enabled && self.hand_over(state, arrival)) {
                state.await_application(self.session.index(), self.receive.or(state.receive));
                break;
            }
            self.unparked = self.unparked.wrapping_add(is_one_way.into());
            self.parked.remove(&mut state.inbound.order, index);
            state.inbound.remove(index);
            owed.map_or(Ok(()), |transfer| acks.push(FrameKind::Answer, transfer, Ok(0)))?;
        }
        Ok(())
    }

    /// Whether a message waits for nothing but the application.
    pub(super) fn is_backed_up(&self, inbound: &InboundTable) -> bool {
        self.parked.front().is_some_and(|first| !self.is_enabled || inbound[first].is_whole())
    }

    /// Whether anything is parked that the application is to have.
    pub(super) fn has_more(&self, inbound: &InboundTable) -> bool {
        let is_wanted = |index: u32| !self.refuses_calls || inbound[index].is_one_way();
        !self.has_dropped && self.parked.iter(&inbound.order).any(is_wanted)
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
