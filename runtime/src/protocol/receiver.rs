//! Messages as they arrive. Taking one never needs room on the link or in a ring.

use super::acks::PendingAcks;
use super::delivery::{Arrival, Delivery};
use super::fetcher::Fetcher;
use super::frame::{Frame, FrameKind, Rts, SmallBody, violation};
use super::inbound::{Inbound, Target};
use super::offers::Offers;
use super::ops::OpIndex;
use super::outbox::Outbox;
use super::refusals::Refusal;
use super::rx_pool::Backing;
use super::state::ClientState;
use super::{ConnIndex, SessionId};
use crate::error::{Reason, Result};
use crate::excess::Measure;
use crate::layout::sqe_flags::PLACING;
use crate::layout::{Cqe, HeaderView, Kind};
use std::hint::cold_path;

#[repr(C)]
pub(super) struct Receiver {
    pub messages: u64,
    pub delivery: Delivery,
    pub bytes: u64,
    pub acks: PendingAcks,
    pub fetcher: Fetcher,
    pub offers: Offers,
}

impl Receiver {
    pub(super) fn new(session: SessionId) -> Self {
        Self {
            messages: 0,
            bytes: 0,
            delivery: Delivery::new(session),
            acks: PendingAcks::new(),
            fetcher: Fetcher::new(session.index()),
            offers: Offers::default(),
        }
    }

    pub(super) fn has_work(&self) -> bool {
        self.delivery.parked.len != 0
            || self.fetcher.has_work()
            || !self.acks.is_empty()
            || !self.offers.is_empty()
    }

    #[inline]
    pub(super) fn conn(&self) -> ConnIndex {
        self.delivery.session.index()
    }

    #[inline]
    pub(super) fn count(&mut self, frame: &Frame<'_>, len: usize) {
        self.messages += 1;
        self.bytes += (frame.header.len() + len) as u64;
    }

    #[inline]
    pub(super) fn spend_credit(
        &mut self,
        state: &mut ClientState,
        frame: &Frame<'_>,
        len: usize,
    ) -> Result<()> {
        let granted = &mut state.rx.credits(self.conn()).granted;
        *granted = granted.checked_sub(1).ok_or_else(|| violation("a message without credit"))?;
        self.count(frame, len);
        Ok(())
    }

    /// Copies a small body that is not empty to a buffer of the pool.
    #[inline(always)]
    fn copy_out(
        &self,
        state: &mut ClientState,
        body: SmallBody<'_>,
        is_reply: bool,
    ) -> Result<u32> {
        state.rx.fill_small(self.conn(), is_reply, body.bytes.len(), |buffer| {
            buffer.copy_from(body.bytes);
            body.confirm()
        })
    }

    /// A call or one-way message with a small body. Returns whether that is the end of it.
    #[inline(always)]
    pub(super) fn on_request(
        &mut self,
        state: &mut ClientState,
        kind: FrameKind,
        frame: Frame<'_>,
        body: SmallBody<'_>,
    ) -> Result<bool> {
        let len = body.bytes.len();
        self.spend_credit(state, &frame, len)?;
        let page = if len == 0 { None } else { Some(self.copy_out(state, body, false)?) };
        let (id, header, backing) = (frame.id, frame.header, Backing::Credit);
        let arrival = Arrival { kind, id, deadline: frame.deadline, header, page, len, backing };
        let is_next =
            self.delivery.parked.len == 0 && self.delivery.takes_all && !kind.is_always_answered();
        if is_next && self.delivery.hand_over(state, arrival) {
            return Ok(true);
        }
        cold_path();
        let source = Rts { transfer: frame.id, len, ..Rts::default() };
        let inbound = Inbound {
            target: page.map_or(Target::None, Target::Pages),
            asked: len,
            landed: len,
            owes_answer: kind.is_always_answered(),
            deadline: frame.deadline,
            ..Inbound::new(kind, backing, id, source)
        };
        let index = state.inbound.insert(inbound, header);
        self.delivery.parked.push(&mut state.inbound.order, index);
        // At once, so that the messages behind it need not be parked too.
        self.deliver(state).map(|()| false)
    }

    pub(super) fn deliver(&mut self, state: &mut ClientState) -> Result<()> {
        self.offers.show_replies(state, self.delivery.session);
        self.delivery.deliver_parked(state, &mut self.acks, &mut self.fetcher, &mut self.offers)
    }

    /// The call that a reply is for; a late reply has none.
    #[inline]
    pub(super) fn awaiting_call(&self, state: &ClientState, id: u64) -> Option<OpIndex> {
        let call = state.ops.find_on(self.delivery.session.handle, id);
        call.filter(|&call| state.ops[call].awaits_reply)
    }

    /// A reply with a small body.
    #[inline(always)]
    pub(super) fn on_reply(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        frame: Frame<'_>,
        body: SmallBody<'_>,
    ) -> Result<()> {
        let len = body.bytes.len();
        self.count(&frame, len);
        let Some(call) = self.awaiting_call(state, frame.id) else { return Ok(()) };
        let (page, fits) = match (len, state.ops[call].has_destination) {
            (0, _) => (None, true),
            (_, false) if state.ops[call].is_unpromised => {
                return Err(violation("a reply that has no buffer to go to"));
            }
            (_, false) => (Some(self.copy_out(state, body, true)?), true),
            (_, true) => (None, fill_destination(state, call, body)?),
        };
        let was_promised = outbox.stop_awaiting(&mut state.ops, call);
        outbox.calls -= 1;
        if fits {
            let cqe = Cqe { value: frame.id, ..Cqe::with_body(Kind::Reply, page, len) };
            outbox.complete_call(&mut state.ops, call, cqe, frame.header);
        } else {
            let room = state.ops.detail(call).destination.len;
            let kind = state.ops.exceed(call, Measure::Destination, len, room);
            outbox.fail_answered(&mut state.ops, call, kind);
        }
        if was_promised {
            state.rx.hand_over(self.conn(), page, Backing::Promise);
        }
        Ok(())
    }

    /// The server will not reply, or has failed the call with this `header`.
    pub(super) fn on_refusal(
        &self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        refusal: Refusal,
        header: HeaderView<'_>,
    ) {
        let Some(call) = self.awaiting_call(state, refusal.call) else { return };
        outbox.forgo_reply(state, call);
        let op = &mut state.ops[call];
        (op.sent, op.reason) = (!refusal.reason.is_unseen(), refusal.reason);
        let cqe = state.ops.failure(call, refusal.cause);
        outbox.withdraw_soon(&mut state.ops, call);
        state.ops.conclude(call, cqe, header);
    }

    pub(super) fn refuse(&mut self, state: &mut ClientState, refusal: Refusal) -> Result<()> {
        if refusal.reason == Reason::ReceiveDropped {
            self.delivery.count_answer();
        }
        state.refusals.push(&mut self.acks.refusals, &mut state.ops, refusal)
    }

    /// Takes on a transfer whose backing has been accounted for.
    pub(super) fn begin(
        &mut self,
        state: &mut ClientState,
        inbound: Inbound,
        header: HeaderView<'_>,
    ) -> u32 {
        let index = state.inbound.insert(inbound, header);
        if let Some(owner) = inbound.owner {
            let (op, detail) = state.ops.both(owner);
            op.holds += u32::from(matches!(inbound.target, Target::Owner(_)));
            detail.inbound = inbound.is_reply().then_some(index);
        }
        if inbound.is_parked() {
            self.delivery.parked.push(&mut state.inbound.order, index);
        }
        let is_placing = |call: OpIndex| inbound.is_reply() && state.ops[call].flags & PLACING != 0;
        if inbound.owner.is_some_and(is_placing) && inbound.can_be_offered() {
            self.offers.add_reply(&mut state.inbound, index);
        } else if !inbound.is_whole() {
            self.fetcher.add(&mut state.inbound, index);
        }
        index
    }

    /// Whether a read of the peer's region is under way.
    pub(super) fn is_reading(&self, state: &ClientState, region: u64) -> bool {
        let is_read = |inbound: &Inbound| {
            inbound.kind == FrameKind::PullRegion && inbound.source.transfer == region
        };
        self.fetcher.transfers(&state.inbound).any(|index| is_read(&state.inbound[index]))
    }
}

/// Returns whether the reply fits.
#[inline(always)]
fn fill_destination(state: &ClientState, call: OpIndex, body: SmallBody<'_>) -> Result<bool> {
    let destination = &state.ops.detail(call).destination;
    if body.bytes.len() > destination.len {
        return Ok(false);
    }
    state.memories.scatter(body.bytes.take(destination.len), destination)?;
    body.confirm().map(|()| true)
}
