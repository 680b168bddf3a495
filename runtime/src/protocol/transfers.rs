//! The life of a body that comes by rendezvous: from its announcement until it is whole or given up, and
//! all that it had has been passed on or given back.

use super::fetcher::Outcome;
use super::frame::{Frame, FrameKind, IN_LANE, Rts, violation};
use super::inbound::{Inbound, Target};
use super::memories::Buffers;
use super::ops::OpIndex;
use super::outbox::Outbox;
use super::receiver::Receiver;
use super::refusals::Refusal;
use super::regions::Exposures;
use super::rx_pool::Backing;
use super::state::ClientState;
use super::writer::FrameWriter;
use crate::error::{ErrorKind, Reason, Result};
use crate::excess::Measure;
use crate::layout::{Cqe, Kind, rights};
use crate::memory::Span;
use crate::wire::{MAX_SMALL, PIECE};

/// The parts of an endpoint that its inbound transfers touch.
pub(super) struct Transfers<'a> {
    pub receiver: &'a mut Receiver,
    pub state: &'a mut ClientState,
    pub outbox: &'a mut Outbox,
}

impl Transfers<'_> {
    /// For a drain: turns away the calls that the application has not had, and with `one_way_too`
    /// the other messages.
    pub(super) fn turn_away(&mut self, one_way_too: bool) -> Result<()> {
        let mut next = self.receiver.delivery.parked.front();
        while let Some(index) = next {
            next = self.state.inbound.order.next(index);
            let is_one_way = self.state.inbound[index].is_one_way();
            self.receiver.delivery.has_dropped |= is_one_way && one_way_too;
            if self.receiver.delivery.has_dropped || !is_one_way {
                self.give_up(index, ErrorKind::Closed)?;
            }
        }
        Ok(())
    }

    pub(super) fn on_rts(
        &mut self,
        exposures: &Exposures,
        kind: FrameKind,
        source: Rts,
        frame: &Frame<'_>,
    ) -> Result<()> {
        let mut inbound = Inbound::new(kind, Backing::Credit, frame.id, source);
        inbound.deadline = frame.deadline;
        if source.is_pushed {
            self.receiver.fetcher.expect_push(source.len)?;
        }
        let mut refusal = None;
        if kind == FrameKind::Reply {
            self.receiver.count(frame, source.len);
            let Some(call) = self.claim_call(&mut inbound) else {
                return self.receiver.acks.push(FrameKind::Taken, source.transfer, Ok(0));
            };
            if let Target::Owner(destination) = inbound.target
                && source.len > destination.len
            {
                refusal = Some(self.state.ops.exceed(
                    call,
                    Measure::Destination,
                    source.len,
                    destination.len,
                ));
            }
        } else if frame.code & IN_LANE == IN_LANE {
            if (kind == FrameKind::Write && source.len == 0)
                || !self.state.rx.take_lane(self.receiver.conn())
            {
                return Err(violation("a message without credit or a lane"));
            }
            inbound.backing = Backing::Lane;
            self.receiver.count(frame, source.len);
        } else {
            self.receiver.spend_credit(self.state, frame, source.len)?;
        }
        let has_buffer = matches!(inbound.backing, Backing::Credit | Backing::Promise);
        if kind == FrameKind::Write {
            let [region, offset, ..] = frame.header.to_header().words;
            match exposures.access(&self.state.ops, [region, offset], source.len, rights::WRITE) {
                Ok((exposure, span)) => {
                    (inbound.owner, inbound.target) =
                        (Some(exposure), Target::Owner(Buffers::of(span)))
                }
                Err(kind) => refusal = Some(kind),
            }
        } else if has_buffer && source.len <= MAX_SMALL && matches!(inbound.target, Target::None) {
            inbound.target =
                Target::Pages(self.state.rx.take_small(self.receiver.conn(), inbound.is_reply()));
        }
        let index = self.receiver.begin(self.state, inbound, frame.header);
        if source.is_pushed && refusal.is_none() {
            self.receiver.fetcher.accept_push(self.state, &self.receiver.delivery, index);
        }
        refusal.map_or(Ok(()), |kind| self.give_up(index, kind))
    }

    /// Makes a reply its call's. `None` if that has ended, or fails now.
    fn claim_call(&mut self, reply: &mut Inbound) -> Option<OpIndex> {
        let Self { receiver, state, outbox } = self;
        let call = receiver.awaiting_call(state, reply.id)?;
        if state.ops[call].is_unpromised && !state.rx.take_spare() {
            outbox.forgo_reply(state, call);
            outbox.fail_answered(&mut state.ops, call, ErrorKind::Exhausted);
            return None;
        }
        let was_promised = outbox.stop_awaiting(&mut state.ops, call);
        reply.backing = if was_promised { Backing::Promise } else { Backing::Spare };
        let (op, detail) = state.ops.both(call);
        // The reply says that the request's body has been read.
        (op.by_reference, reply.owner) = (false, Some(call));
        if op.has_destination {
            reply.target = Target::Owner(detail.destination);
        }
        Some(call)
    }

    pub(super) fn fetch(&mut self, out: &mut FrameWriter<'_>) -> Result<()> {
        let (conn, reads) = (self.receiver.conn(), self.outbox.reads);
        let is_copying = self.receiver.fetcher.has_work() && out.wire().has_peer_pool();
        let mut budget = if is_copying { self.state.schedule.bulk.budget(conn) } else { PIECE };
        while let Some(outcome) =
            self.receiver.fetcher.fetch(self.state, out, &self.receiver.delivery, &mut budget)?
        {
            match outcome {
                Outcome::Ended(index) => self.retire(index)?,
                Outcome::OutOfGrace(index) => {
                    let cause = (ErrorKind::Exhausted, Reason::NoRoomForReply);
                    self.give_up_for(index, cause)?;
                }
            }
        }
        self.receiver.fetcher.send_invitation(self.state, out);
        if self.outbox.reads < reads && self.outbox.has_queued() {
            // A read that waited for one of those to end can go now.
            self.state.schedule.due.push(conn);
        }
        Ok(())
    }

    pub(super) fn on_fragment(&mut self, mut body: Span) -> Result<()> {
        while body.len() != 0 {
            let target = self.receiver.fetcher.fragment_target(self.state, body.len())?;
            let len = target.map_or(body.len(), Span::len);
            if let Some(target) = target {
                target.copy_from(body.take(len));
            }
            self.fragment_landed(len)?;
            body = body.skip(len);
        }
        Ok(())
    }

    pub(super) fn fragment_landed(&mut self, len: usize) -> Result<()> {
        self.state.schedule.bulk.spend(len);
        let ended = self.receiver.fetcher.fragment_landed(&mut self.state.inbound, len);
        ended.map_or(Ok(()), |index| self.retire(index))
    }

    pub(super) fn on_cancel(&mut self, frame: &Frame<'_>) -> Result<()> {
        let (transfer, [cause]) = (frame.id, frame.words()?);
        // The sender waits for the answer before it uses the buffer again.
        self.receiver.acks.hasten();
        self.state.info.mark_cancelled(self.receiver.delivery.session.number, transfer);
        self.state.subscriptions.tell_of_cancel(
            &mut self.state.ops,
            self.receiver.delivery.session.handle,
            transfer,
        );
        let table = &self.state.inbound;
        let is_meant = |inbound: &Inbound| {
            inbound.source.transfer == transfer && inbound.kind != FrameKind::PullRegion
        };
        let all = self
            .receiver
            .fetcher
            .transfers(table)
            .chain(self.receiver.delivery.parked.iter(&table.order));
        let found =
            all.chain(self.receiver.offers.transfers(table)).find(|&index| is_meant(&table[index]));
        let Some(index) = found else { return Ok(()) };
        let Refusal { cause, reason, .. } = Refusal::parse(transfer, [cause, 0]);
        let cause = if self.state.inbound[index].is_reply() { cause } else { ErrorKind::Cancelled };
        self.give_up_for(index, (cause, reason))
    }

    pub(super) fn give_up_for(
        &mut self,
        index: u32,
        (why, reason): (ErrorKind, Reason),
    ) -> Result<()> {
        let inbound = &self.state.inbound[index];
        if let Some(call) =
            inbound.owner.filter(|_| inbound.is_reply() && inbound.dropped.is_none())
        {
            self.state.ops[call].reason = reason;
        }
        self.give_up(index, why)
    }

    /// Gives a transfer up, in any phase, and fails the call or read that it was for.
    pub(super) fn give_up(&mut self, index: u32, why: ErrorKind) -> Result<()> {
        let inbound = &mut self.state.inbound[index];
        if inbound.dropped.is_some() {
            return Ok(());
        }
        inbound.dropped = Some(why);
        let (owner, is_reading) =
            (inbound.owner.filter(|_| inbound.is_reply()), inbound.reading != 0);
        let placer = inbound.placer();
        if inbound.is_parked() {
            self.receiver.delivery.parked.remove(&mut self.state.inbound.order, index);
        }
        self.receiver.fetcher.abandon(index);
        if let Some(placer) = placer {
            self.state.ops.detail_mut(placer).inbound = None;
        }
        if let Some(owner) = owner {
            self.state.ops.detail_mut(owner).inbound = None;
            self.outbox.withdraw_soon(&mut self.state.ops, owner);
        }
        let acked = if is_reading { Ok(()) } else { self.retire(index) };
        placer.into_iter().chain(owner).for_each(|op| self.state.ops.fail(op, why));
        acked
    }

    /// Nothing more will be written for a transfer: it is whole, or given up.
    pub(super) fn retire(&mut self, index: u32) -> Result<()> {
        match self.state.inbound[index].is_on_offer {
            true => self.receiver.offers.remove(&mut self.state.inbound, index),
            false => self.receiver.fetcher.remove(self.state, index),
        }
        let inbound = &mut self.state.inbound[index];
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
            self.receiver.acks.defer_next();
        }
        let reason = match refusal.filter(|_| inbound.kind == FrameKind::Call) {
            // A declined call is failed by the operation that declined it.
            None | Some(ErrorKind::Rejected) => None,
            Some(_) if inbound.offer != 0 => Some(Reason::ReceiveDropped),
            Some(cause) => (cause == ErrorKind::Closed && self.receiver.delivery.is_refusing())
                .then_some(Reason::Draining),
        };
        if !stays {
            self.settle(index);
        }
        // Only now, since the caller takes it to mean that nothing reads its body.
        if let Some((cause, reason)) = refusal.zip(reason) {
            self.receiver.refuse(self.state, Refusal { call, cause, reason, op: None })?;
        }
        if answers_now {
            self.receiver.acks.push(kind, transfer, refusal.map_or(Ok(0), Err))?;
            if is_cut_short {
                self.receiver.acks.note_cut_short();
            }
        }
        Ok(())
    }

    /// Passes on or gives back all that a transfer had.
    fn settle(&mut self, index: u32) {
        self.state.inbound.remove(index);
        let inbound = &self.state.inbound[index];
        let (page, is_reply) = (inbound.page(), inbound.is_reply());
        self.state.rx.hand_over(self.receiver.conn(), page, inbound.backing);
        if let (Some(page), Some(_)) = (page, inbound.dropped) {
            self.state.rx.release(page.into(), &mut self.state.schedule.due);
        }
        self.outbox.calls -= u32::from(inbound.kind == FrameKind::Reply);
        self.outbox.reads -= u32::from(inbound.kind == FrameKind::PullRegion);
        if let Some(placer) = inbound.placer() {
            self.settle_placer(index, placer);
        }
        let inbound = &self.state.inbound[index];
        let Some(owner) = inbound.owner else { return };
        if is_reply && inbound.dropped.is_none() {
            self.state.ops.detail_mut(owner).inbound = None;
            let cqe = match inbound.kind {
                FrameKind::Reply => Cqe {
                    value: inbound.id,
                    detail: inbound.level(),
                    ..Cqe::with_body(Kind::Reply, page, inbound.source.len)
                },
                _ => {
                    self.receiver.bytes += inbound.source.len as u64;
                    Cqe::of(Kind::Done)
                }
            };
            self.outbox.complete_call(
                &mut self.state.ops,
                owner,
                cqe,
                self.state.inbound.headers.get(index).view(),
            );
        }
        if matches!(inbound.target, Target::Owner(_)) {
            self.state.ops.unhold(owner);
        }
    }

    /// A `Place` that was given up has failed, or is about to.
    fn settle_placer(&mut self, index: u32, placer: OpIndex) {
        self.state.ops.unhold(placer);
        let inbound = &self.state.inbound[index];
        let kind = match inbound.kind {
            _ if inbound.dropped.is_some() => return,
            FrameKind::Call => Kind::Request,
            FrameKind::Reply => Kind::Reply,
            _ => Kind::Message,
        };
        self.state.ops.detail_mut(placer).inbound = None;
        let (session, cqe) =
            (self.receiver.delivery.session.number, Cqe::with_body(kind, None, inbound.source.len));
        self.state.ops.conclude(
            placer,
            Cqe { value: inbound.id, session, times: [inbound.deadline, 0], ..cqe },
            self.state.inbound.headers.get(index).view(),
        );
    }

    /// Gives up all that is still arriving. Nothing is sent any more, so no ack matters.
    pub(super) fn end(&mut self, why: ErrorKind, link_is_gone: bool) {
        let mut lost: Vec<u32> = self.receiver.fetcher.transfers(&self.state.inbound).collect();
        lost.extend(self.receiver.offers.transfers(&self.state.inbound));
        lost.extend(self.receiver.delivery.stranded(&self.state.inbound));
        for index in lost {
            let inbound = &mut self.state.inbound[index];
            inbound.reading = if link_is_gone { 0 } else { inbound.reading };
            _ = match inbound.dropped {
                Some(_) if link_is_gone => self.retire(index),
                _ => self.give_up(index, why),
            };
        }
        self.receiver.delivery.forgo_answers(&mut self.state.inbound);
    }
}
