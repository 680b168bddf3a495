//! Messages as they arrive. Taking one never needs room on the link or in a ring.

use super::acks::PendingAcks;
use super::delivery::{Arrival, Delivery};
use super::fetcher::{Fetcher, Outcome};
use super::frame::{Frame, FrameKind, IN_LANE, Rts, SmallBody, violation};
use super::inbound::{Inbound, Target};
use super::memories::Buffers;
use super::offers::Offers;
use super::ops::OpIndex;
use super::outbox::Outbox;
use super::refusals::Refusal;
use super::regions::Exposures;
use super::rx_pool::Backing;
use super::state::ClientState;
use super::writer::FrameWriter;
use super::{ConnIndex, SessionId};
use crate::error::{ErrorKind, Reason, Result};
use crate::excess::Measure;
use crate::layout::sqe_flags::PLACING;
use crate::layout::{Cqe, HeaderView, Kind, rights};
use crate::memory::Span;
use crate::wire::{MAX_SMALL, PIECE};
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
    fn conn(&self) -> ConnIndex {
        self.delivery.session.index()
    }

    #[inline]
    pub(super) fn count(&mut self, frame: &Frame<'_>, len: usize) {
        self.messages += 1;
        self.bytes += (frame.header.len() + len) as u64;
    }

    #[inline]
    fn spend_credit(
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
            ..Inbound::new((kind, backing), id, source)
        };
        let index = state.inbound.insert(inbound, header);
        self.delivery.parked.push(&mut state.inbound.order, index);
        // At once, so that the messages behind it need not be parked too.
        self.deliver(state).map(|()| false)
    }

    pub(super) fn deliver(&mut self, state: &mut ClientState) -> Result<()> {
        self.offers.show_replies(state, self.delivery.session);
        self.delivery.deliver_parked(state, (&mut self.acks, &mut self.fetcher, &mut self.offers))
    }

    /// The call that a reply is for; a late reply has none.
    #[inline]
    fn awaiting_call(&self, state: &ClientState, id: u64) -> Option<OpIndex> {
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
        (op.sent, op.reason, op.by_reference) =
            (!refusal.reason.is_unseen(), refusal.reason, false);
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

    /// For a drain: turns away the calls that the application has not had, and with `one_way_too`
    /// the other messages.
    pub(super) fn turn_away(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        one_way_too: bool,
    ) -> Result<()> {
        let mut next = self.delivery.parked.front();
        while let Some(index) = next {
            next = state.inbound.order.next(index);
            let is_one_way = state.inbound[index].is_one_way();
            self.delivery.has_dropped |= is_one_way && one_way_too;
            if self.delivery.has_dropped || !is_one_way {
                self.give_up(state, outbox, index, ErrorKind::Closed)?;
            }
        }
        Ok(())
    }

    pub(super) fn on_rts(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        exposures: &Exposures,
        (kind, source): (FrameKind, Rts),
        frame: &Frame<'_>,
    ) -> Result<()> {
        let mut inbound = Inbound::new((kind, Backing::Credit), frame.id, source);
        inbound.deadline = frame.deadline;
        if source.is_pushed {
            self.fetcher.expect_push(source.len)?;
        }
        let mut refusal = None;
        if kind == FrameKind::Reply {
            self.count(frame, source.len);
            let Some(call) = self.awaiting_call(state, frame.id) else {
                return self.acks.push(FrameKind::Taken, source.transfer, Ok(0));
            };
            if state.ops[call].is_unpromised && !state.rx.take_spare() {
                outbox.forgo_reply(state, call);
                outbox.fail_answered(&mut state.ops, call, ErrorKind::Exhausted);
                return self.acks.push(FrameKind::Taken, source.transfer, Ok(0));
            }
            let was_promised = outbox.stop_awaiting(&mut state.ops, call);
            inbound.backing = if was_promised { Backing::Promise } else { Backing::Spare };
            let (op, detail) = state.ops.both(call);
            // The reply says that the request's body has been read.
            (op.by_reference, inbound.owner) = (false, Some(call));
            if op.has_destination {
                inbound.target = Target::Owner(detail.destination);
                let room = detail.destination.len;
                refusal = (source.len > room)
                    .then(|| state.ops.exceed(call, Measure::Destination, source.len, room));
            }
        } else if frame.code & IN_LANE == IN_LANE {
            if (kind == FrameKind::Write && source.len == 0) || !state.rx.take_lane(self.conn()) {
                return Err(violation("a message without credit or a lane"));
            }
            inbound.backing = Backing::Lane;
            self.count(frame, source.len);
        } else {
            self.spend_credit(state, frame, source.len)?;
        }
        let has_buffer = matches!(inbound.backing, Backing::Credit | Backing::Promise);
        if kind == FrameKind::Write {
            let [region, offset, ..] = frame.header.to_header().words;
            match exposures.access(&state.ops, [region, offset], source.len, rights::WRITE) {
                Ok((exposure, span)) => {
                    (inbound.owner, inbound.target) =
                        (Some(exposure), Target::Owner(Buffers::of(span)))
                }
                Err(kind) => refusal = Some(kind),
            }
        } else if has_buffer && source.len <= MAX_SMALL && matches!(inbound.target, Target::None) {
            inbound.target = Target::Pages(state.rx.take_small(self.conn(), inbound.is_reply()));
        }
        let index = self.begin(state, inbound, frame.header);
        if source.is_pushed && refusal.is_none() {
            self.fetcher.accept_push(state, &self.delivery, index);
        }
        refusal.map_or(Ok(()), |kind| self.give_up(state, outbox, index, kind))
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

    pub(super) fn fetch(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        out: &mut FrameWriter<'_>,
    ) -> Result<()> {
        let (mut budget, reads) = (PIECE, outbox.reads);
        while let Some(outcome) = self.fetcher.fetch(state, out, &self.delivery, &mut budget)? {
            match outcome {
                Outcome::Ended(index) => self.retire(state, outbox, index)?,
                Outcome::OutOfGrace(index) => {
                    let cause = (ErrorKind::Exhausted, Reason::NoRoomForReply);
                    self.give_up_for(state, outbox, index, cause)?;
                }
            }
        }
        self.fetcher.send_invitation(state, out);
        if outbox.reads < reads && outbox.has_queued() {
            // A read that waited for one of those to end can go now.
            state.schedule.due.push(self.conn());
        }
        Ok(())
    }

    pub(super) fn on_fragment(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        mut body: Span,
    ) -> Result<()> {
        while body.len() != 0 {
            let target = self.fetcher.fragment_target(state, body.len())?;
            let len = target.map_or(body.len(), Span::len);
            target.inspect(|target| target.copy_from(body.take(len)));
            self.fragment_landed(state, outbox, len)?;
            body = body.skip(len);
        }
        Ok(())
    }

    pub(super) fn fragment_landed(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        len: usize,
    ) -> Result<()> {
        let ended = self.fetcher.fragment_landed(&mut state.inbound, len);
        ended.map_or(Ok(()), |index| self.retire(state, outbox, index))
    }

    pub(super) fn on_cancel(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        frame: &Frame<'_>,
    ) -> Result<()> {
        let (transfer, [cause]) = (frame.id, frame.words()?);
        // The sender waits for the answer before it uses the buffer again.
        self.acks.hasten();
        state.info.mark_cancelled(self.delivery.session.number, transfer);
        state.subscriptions.tell_of_cancel(&mut state.ops, self.delivery.session.handle, transfer);
        let table = &state.inbound;
        let is_meant = |inbound: &Inbound| {
            inbound.source.transfer == transfer && inbound.kind != FrameKind::PullRegion
        };
        let all = self.fetcher.transfers(table).chain(self.delivery.parked.iter(&table.order));
        let found = all.chain(self.offers.transfers(table)).find(|&index| is_meant(&table[index]));
        let Some(index) = found else { return Ok(()) };
        let Refusal { cause, reason, .. } = Refusal::parse(transfer, [cause, 0]);
        let cause = if state.inbound[index].is_reply() { cause } else { ErrorKind::Cancelled };
        self.give_up_for(state, outbox, index, (cause, reason))
    }

    pub(super) fn give_up_for(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        index: u32,
        (why, reason): (ErrorKind, Reason),
    ) -> Result<()> {
        let inbound = &state.inbound[index];
        if let Some(call) =
            inbound.owner.filter(|_| inbound.is_reply() && inbound.dropped.is_none())
        {
            state.ops[call].reason = reason;
        }
        self.give_up(state, outbox, index, why)
    }

    /// Whether a read of the peer's region is under way.
    pub(super) fn is_reading(&self, state: &ClientState, region: u64) -> bool {
        let is_read = |inbound: &Inbound| {
            inbound.kind == FrameKind::PullRegion && inbound.source.transfer == region
        };
        self.fetcher.transfers(&state.inbound).any(|index| is_read(&state.inbound[index]))
    }

    /// Gives a transfer up, in any phase, and fails the call or read that it was for.
    pub(super) fn give_up(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        index: u32,
        why: ErrorKind,
    ) -> Result<()> {
        let inbound = &mut state.inbound[index];
        if inbound.dropped.is_some() {
            return Ok(());
        }
        inbound.dropped = Some(why);
        let (owner, is_reading) =
            (inbound.owner.filter(|_| inbound.is_reply()), inbound.reading != 0);
        let placer = inbound.placer();
        if inbound.is_parked() {
            self.delivery.parked.remove(&mut state.inbound.order, index);
        }
        self.fetcher.abandon(index);
        placer.inspect(|&placer| state.ops.detail_mut(placer).inbound = None);
        if let Some(owner) = owner {
            state.ops.detail_mut(owner).inbound = None;
            outbox.withdraw_soon(&mut state.ops, owner);
        }
        let acked = if is_reading { Ok(()) } else { self.retire(state, outbox, index) };
        placer.into_iter().chain(owner).for_each(|op| state.ops.fail(op, why));
        acked
    }

    /// Nothing more will be written for a transfer: it is whole, or given up.
    pub(super) fn retire(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        index: u32,
    ) -> Result<()> {
        match state.inbound[index].is_on_offer {
            true => self.offers.remove(&mut state.inbound, index),
            false => self.fetcher.remove(state, index),
        }
        let inbound = &mut state.inbound[index];
        let stays = inbound.is_parked() && inbound.dropped.is_none();
        // A lane is in use for as long as its message has a record.
        let answers_later = stays
            && (inbound.kind == FrameKind::SendWithReceipt || inbound.backing == Backing::Lane);
        let answers_now =
            std::mem::replace(&mut inbound.owes_answer, answers_later) && !answers_later;
        // To the sender of a reply, giving up on it is the caller's business.
        let (kind, refusal) = match inbound.is_reply() {
            true => (FrameKind::Taken, None),
            // Why a `Place` ended is no concern of the sender's.
            false if inbound.offer != 0 => {
                let told =
                    |why| if why == ErrorKind::Rejected { why } else { ErrorKind::Cancelled };
                (FrameKind::Answer, inbound.dropped.map(told))
            }
            false => (FrameKind::Answer, inbound.dropped),
        };
        let (transfer, call) = (inbound.source.transfer, inbound.id);
        let is_cut_short = refusal == Some(ErrorKind::UnknownRegion) && inbound.asked != 0;
        // Its caller is waiting for the reply in any case.
        if stays && answers_now && inbound.kind == FrameKind::Call && inbound.source.is_pushed {
            self.acks.defer_next();
        }
        let reason = match refusal.filter(|_| inbound.kind == FrameKind::Call) {
            // A declined call is failed by the operation that declined it.
            None | Some(ErrorKind::Rejected) => None,
            Some(_) if inbound.offer != 0 => Some(Reason::ReceiveDropped),
            Some(cause) => (cause == ErrorKind::Closed && self.delivery.is_refusing())
                .then_some(Reason::Draining),
        };
        if !stays {
            self.settle(state, outbox, index);
        }
        // Only now, since the caller takes it to mean that nothing reads its body.
        if let Some((cause, reason)) = refusal.zip(reason) {
            self.refuse(state, Refusal { call, cause, reason, op: None })?;
        }
        if answers_now {
            self.acks.push(kind, transfer, refusal.map_or(Ok(0), Err))?;
            if is_cut_short {
                self.acks.note_cut_short();
            }
        }
        Ok(())
    }

    /// Passes on or gives back all that a transfer had.
    fn settle(&mut self, state: &mut ClientState, outbox: &mut Outbox, index: u32) {
        state.inbound.remove(index);
        let inbound = &state.inbound[index];
        let (page, is_reply) = (inbound.page(), inbound.is_reply());
        state.rx.hand_over(self.conn(), page, inbound.backing);
        if let (Some(page), Some(_)) = (page, inbound.dropped) {
            state.rx.release(page.into(), &mut state.schedule.due);
        }
        outbox.calls -= u32::from(inbound.kind == FrameKind::Reply);
        outbox.reads -= u32::from(inbound.kind == FrameKind::PullRegion);
        if let Some(placer) = inbound.placer() {
            self.settle_placer(state, index, placer);
        }
        let inbound = &state.inbound[index];
        let Some(owner) = inbound.owner else { return };
        if is_reply && inbound.dropped.is_none() {
            state.ops.detail_mut(owner).inbound = None;
            let cqe = match inbound.kind {
                FrameKind::Reply => Cqe {
                    value: inbound.id,
                    detail: inbound.level(),
                    ..Cqe::with_body(Kind::Reply, page, inbound.source.len)
                },
                _ => {
                    self.bytes += inbound.source.len as u64;
                    Cqe::of(Kind::Done)
                }
            };
            outbox.complete_call(
                &mut state.ops,
                owner,
                cqe,
                state.inbound.headers.get(index).view(),
            );
        }
        if matches!(inbound.target, Target::Owner(_)) {
            state.ops.unhold(owner);
        }
    }

    /// A `Place` that was given up has failed, or is about to.
    fn settle_placer(&self, state: &mut ClientState, index: u32, placer: OpIndex) {
        state.ops.unhold(placer);
        let inbound = &state.inbound[index];
        let kind = match inbound.kind {
            _ if inbound.dropped.is_some() => return,
            FrameKind::Call => Kind::Request,
            FrameKind::Reply => Kind::Reply,
            _ => Kind::Message,
        };
        state.ops.detail_mut(placer).inbound = None;
        let (session, cqe) =
            (self.delivery.session.number, Cqe::with_body(kind, None, inbound.source.len));
        state.ops.conclude(
            placer,
            Cqe { value: inbound.id, session, times: [inbound.deadline, 0], ..cqe },
            state.inbound.headers.get(index).view(),
        );
    }

    /// Gives up all that is still arriving. Nothing is sent any more, so no ack matters.
    pub(super) fn end(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        why: ErrorKind,
        link_is_gone: bool,
    ) {
        let mut lost: Vec<u32> = self.fetcher.transfers(&state.inbound).collect();
        lost.extend(self.offers.transfers(&state.inbound));
        lost.extend(self.delivery.stranded(&state.inbound));
        for index in lost {
            let inbound = &mut state.inbound[index];
            inbound.reading = if link_is_gone { 0 } else { inbound.reading };
            _ = match inbound.dropped {
                Some(_) if link_is_gone => self.retire(state, outbox, index),
                _ => self.give_up(state, outbox, index, why),
            };
        }
        self.delivery.forgo_answers(&mut state.inbound);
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
