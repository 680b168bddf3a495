//! One end of one session: it hands operations and frames to its parts, and lets them send.

use super::acks::PendingAcks;
use super::fetcher::Fetcher;
use super::fragments::FragmentServer;
use super::frame::{self, BY_REFERENCE, Frame, FrameKind, RENDEZVOUS, Rts, violation};
use super::handshake::{Handshake, State};
use super::keepalive::{Activity, Keepalive};
use super::one_sided::{Grant, Initiator};
use super::ops::{NewOp, OpIndex, Queue, Stage};
use super::receiver::Receiver;
use super::regions::Exposures;
use super::sender::Sender;
use super::state::ClientState;
use super::writer::{FrameWriter, Work};
use super::{ConnIndex, SessionId};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Header, Opcode};
use crate::memory::Span;
use crate::stats::Traffic;
use crate::wire::{Head, PeerPool, Sink};
use std::hint::cold_path;

const CALL: u8 = FrameKind::Call as u8;
const REPLY: u8 = FrameKind::Reply as u8;
const SEND: u8 = FrameKind::Send as u8;

/// In the order that a small message touches it, so that it takes few cache lines.
#[repr(C)]
pub(crate) struct Endpoint {
    /// Whether [`Self::advance`] may have something to do. Whatever leaves work behind sets it.
    is_pending: bool,
    /// Whether anything has come since the last tick.
    has_heard: bool,
    /// How many more credits the peer has asked for.
    peer_wants: u32,
    handshake: Handshake,
    sender: Sender,
    receiver: Receiver,
    keepalive: Keepalive,
    fragments: FragmentServer,
    exposures: Exposures,
    initiator: Initiator,
    timeouts: u64,
}

impl Endpoint {
    /// `hello` is the header to greet with, if this side dialled.
    pub(crate) fn new(state: &mut ClientState, handle: u64, hello: Option<Header>) -> Result<Self> {
        if !state.rx.open(handle as ConnIndex) {
            let detail = "every small receive buffer is held; drop some, or raise `small_buffers`";
            return Err(Error::new(ErrorKind::Exhausted, detail));
        }
        let number = state.next_serial().wrapping_mul(0xd134_2543_de82_ef95);
        let (session, own) = (SessionId { handle, number }, state.limits.params);
        Ok(Self {
            is_pending: true,
            has_heard: false,
            peer_wants: 0,
            sender: Sender::new(session.index()),
            receiver: Receiver::new(session),
            keepalive: Keepalive::default(),
            handshake: Handshake::new(own, hello),
            fragments: FragmentServer::new(),
            exposures: Exposures::new(own.max_regions),
            initiator: Initiator::new(own.max_regions),
            timeouts: 0,
        })
    }

    /// The heap that an endpoint takes.
    pub(crate) fn footprint(max_regions: usize) -> usize {
        let per_region = size_of::<Grant>() + size_of::<OpIndex>();
        let queues = PendingAcks::HEAP + Fetcher::HEAP + FragmentServer::HEAP;
        queues + 2 * size_of::<Header>() + max_regions * per_region
    }

    #[inline]
    fn session(&self) -> SessionId {
        self.receiver.delivery.session
    }

    pub(crate) fn session_number(&self) -> u64 {
        self.session().number
    }

    pub(crate) fn state(&self) -> State {
        self.handshake.state
    }

    /// The header of the peer's `Hello`, `Accept` or `Reject`.
    pub(crate) fn greeting(&self) -> Header {
        *self.handshake.greeting
    }

    pub(crate) fn max_message(&self) -> usize {
        self.handshake.agreed.max_message
    }

    pub(crate) fn awaits_reply(&self) -> bool {
        self.sender.outbox.calls != 0
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let Self { sender, receiver, initiator, .. } = self;
        Traffic {
            messages_sent: sender.messages + initiator.messages,
            messages_received: receiver.messages,
            bytes_sent: sender.bytes + initiator.bytes_sent,
            bytes_received: receiver.bytes,
            credit_stalls: sender.credit_stalls,
            timeouts: self.timeouts,
            direct_bytes: receiver.fetcher.direct_bytes + initiator.direct_bytes,
            fragment_bytes: receiver.fetcher.fragment_bytes,
        }
    }

    /// Changes whenever something other than a keepalive passes.
    pub(crate) fn activity(&self) -> u64 {
        let fragments = self.receiver.fetcher.fragment_bytes + self.fragments.bytes;
        self.sender.messages + self.receiver.messages + self.initiator.messages + fragments
    }

    /// Operations queued, messages parked, and the peer's credit window.
    pub(crate) fn depths(&self, state: &ClientState) -> [u64; 3] {
        let (queued, parked) = (self.sender.outbox.queued(), self.receiver.delivery.parked.len);
        [queued, parked, state.rx.window(self.session().index())].map(u64::from)
    }

    /// Takes on a transfer that has just started. It goes out at once unless something is in its way.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        op: NewOp<'_>,
    ) -> Result<()> {
        let (queue, is_welcome) = match op.opcode {
            Opcode::Call | Opcode::Send => (Queue::Requests, self.state() == State::Open),
            Opcode::Reply => {
                let is_current = op.operand == self.session().number;
                (Queue::Replies, is_current && self.state().carries_messages())
            }
            _ => (Queue::OneSided, self.state() == State::Open),
        };
        if !is_welcome {
            state.ops.fail(op.index, ErrorKind::Closed);
        } else if op.body_len > self.max_message() && op.opcode != Opcode::Expose {
            state.ops.fail(op.index, ErrorKind::TooLarge);
        } else if queue == Queue::OneSided
            || self.sender.outbox.len(queue) != 0
            || !self.sender.transmit(state, out, &self.handshake.agreed, op)?
        {
            state.keep(op);
            self.enqueue(state, out, op.index, queue);
        }
        Ok(())
    }

    #[cold]
    fn enqueue(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        op: OpIndex,
        queue: Queue,
    ) {
        self.is_pending = true;
        let limit = self.handshake.agreed.max_regions;
        let queue = match (queue, state.ops[op].opcode) {
            (_, Opcode::Expose) => self.exposures.insert(state, op, limit).map(|()| Queue::Control),
            (Queue::OneSided, _) => self.initiator.route(&state.ops, out, op),
            _ => Ok(queue),
        };
        match queue {
            Ok(Queue::OneSided) if state.ops.detail(op).body.len == 0 => state.ops.succeed(op),
            Ok(queue) => self.sender.outbox.push(&mut state.ops, op, queue),
            Err(kind) => state.ops.fail(op, kind),
        }
    }

    /// Takes a run of frames. An error ends the connection.
    #[inline]
    pub(crate) fn on_frames(
        &mut self,
        state: &mut ClientState,
        frames: Span,
        peer: Option<&PeerPool>,
    ) -> Result<()> {
        let mut rest = frames;
        self.has_heard = true;
        while rest.len() != 0 {
            // The one path is compiled for each kind of message, without the others' branches.
            let on_run = match Frame::peek(rest).filter(|_| self.state().carries_messages()) {
                Some((CALL, false)) => Self::on_run::<CALL, false>,
                Some((CALL, true)) => Self::on_run::<CALL, true>,
                Some((REPLY, false)) => Self::on_run::<REPLY, false>,
                Some((REPLY, true)) => Self::on_run::<REPLY, true>,
                Some((SEND, false)) => Self::on_run::<SEND, false>,
                Some((SEND, true)) => Self::on_run::<SEND, true>,
                _ => Self::on_other,
            };
            on_run(self, state, &mut rest, peer)?;
        }
        self.sender.has_asked_for_credit &= self.sender.credits == 0;
        Ok(())
    }

    /// Takes the messages of one kind and size at the start of `frames`.
    #[inline(never)]
    fn on_run<const CODE: u8, const HAS_BODY: bool>(
        &mut self,
        state: &mut ClientState,
        frames: &mut Span,
        peer: Option<&PeerPool>,
    ) -> Result<()> {
        let kind = const { FrameKind::from_number(CODE).unwrap() };
        let shape = Frame::shape(*frames);
        loop {
            let mut frame = Frame::take(frames)?;
            if !HAS_BODY {
                (frame.code, frame.body) = (CODE, Span::EMPTY);
            }
            self.sender.credits = self.sender.credits.wrapping_add(frame.credits);
            self.on_message(state, kind, frame, peer)?;
            if Frame::shape(*frames) != shape {
                return Ok(());
            }
        }
    }

    /// A message with a small body.
    #[inline(always)]
    fn on_message(
        &mut self,
        state: &mut ClientState,
        kind: FrameKind,
        frame: Frame<'_>,
        peer: Option<&PeerPool>,
    ) -> Result<()> {
        let body = frame.small_body(peer)?;
        if kind == FrameKind::Reply {
            self.receiver.on_reply(state, &mut self.sender.outbox, frame, body)?;
            self.is_pending |= self.sender.outbox.len(Queue::Withdrawals) != 0;
        } else if !self.receiver.on_request(state, kind, frame, body)? {
            cold_path();
            self.is_pending = true;
        }
        if body.pool.is_some() && kind.needs_copied() {
            (self.receiver.acks.copied, self.is_pending) = (self.receiver.acks.copied + 1, true);
        }
        Ok(())
    }

    #[inline(never)]
    fn on_other(
        &mut self,
        state: &mut ClientState,
        frames: &mut Span,
        peer: Option<&PeerPool>,
    ) -> Result<()> {
        use FrameKind as K;
        let frame = Frame::take(frames)?;
        self.sender.credits = self.sender.credits.wrapping_add(frame.credits);
        if !self.state().carries_messages() {
            return self.handshake.on_frame(frame);
        }
        let (conn, sender, receiver) =
            (self.session().index(), &mut self.sender, &mut self.receiver);
        let (outbox, form) = (&mut sender.outbox, frame.code & (RENDEZVOUS | BY_REFERENCE));
        let kind = K::from_number(frame.code ^ form)
            .ok_or_else(|| violation("a frame of unknown kind"))?;
        self.is_pending |= !matches!(kind, K::Ping | K::Copied);
        match (kind, form) {
            (K::Call | K::Reply | K::Send | K::SendWithReceipt | K::Write, RENDEZVOUS) => {
                let source = Rts::parse(&frame, self.handshake.agreed.max_message)?;
                receiver.on_rts(state, outbox, &self.exposures, (kind, source), &frame)?;
            }
            (K::SendWithReceipt, 0 | BY_REFERENCE) => self.on_message(state, kind, frame, peer)?,
            (_, 1..) => return Err(violation("a body that its kind of frame cannot have")),
            (K::Write | K::CompareSwap | K::FetchAdd, _) => {
                receiver.spend_credit(state, &frame, frame.body.len())?;
                state.rx.hand_over(conn, None, false);
                receiver.acks.push(
                    K::Answer,
                    frame.id,
                    self.exposures.on_frame(&state.ops, kind, &frame),
                )?;
            }
            (K::Ping, _) => {}
            // At least doubling, so that a growing load asks only a few times.
            (K::WantCredit, _) => {
                self.peer_wants =
                    frame.id.clamp(state.rx.window(conn).into(), u16::MAX.into()) as u32
            }
            (K::ReturnCredit, _) => state.rx.take_back(conn, frame.id),
            (K::Cancel | K::Recall, _) => {
                receiver.acks.copied += u64::from(kind == K::Recall);
                receiver.on_cancel(state, outbox, frame.id)?;
            }
            (K::Copied, _) => outbox.on_copied(&mut state.ops, frame.id)?,
            (K::Answer | K::Taken, _) => {
                let op = state.ops.find_on(receiver.delivery.session.handle, frame.id);
                if sender.on_answer(&mut state.ops, &frame, op)? {
                    receiver.acks.advise_cancel(frame.id);
                }
            }
            (K::Pull | K::PullRegion, _) => self.fragments.on_pull(&frame)?,
            (K::Fragment, _) => receiver.on_fragment(state, outbox, frame.body)?,
            (K::Skip, _) => {
                let why = ErrorKind::from_code(frame.id as u8);
                receiver
                    .fetcher
                    .skip()?
                    .map_or(Ok(()), |index| receiver.give_up(state, outbox, index, why))?;
            }
            (K::Grant, _) => self.initiator.on_grant(&frame)?,
            (K::Revoke, _) => self.initiator.on_revoke(frame.id),
            // A write that is still landing keeps its own hold on the region.
            (K::Revoked, _) => {
                let exposure = self.exposures.find(&state.ops, frame.id);
                if let Some(exposure) = exposure.filter(|&op| state.ops.detail(op).revoking) {
                    self.exposures.remove(&state.ops, exposure);
                    outbox.withdraw_soon(&mut state.ops, exposure);
                }
            }
            (K::Goodbye, _) => return Err(ErrorKind::Closed.into()),
            _ => return Err(violation("a second handshake")),
        }
        Ok(())
    }

    /// The link has finished a read, write or withdrawal.
    pub(crate) fn on_finished(&mut self, state: &mut ClientState, tag: u64) -> Result<()> {
        self.is_pending = true;
        match Work::from_tag(tag) {
            (Work::Read, index, len) => {
                if self.receiver.fetcher.read_finished(&mut state.inbound, index, len) {
                    self.receiver.retire(state, &mut self.sender.outbox, index)?;
                }
            }
            (Work::Write, index, len) => self.initiator.write_finished(&mut state.ops, index, len),
            (Work::Withdrawal, index, _) => state.ops.unhold(index),
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn needs_advance(&self, state: &mut ClientState) -> bool {
        self.is_pending || state.rx.credits_are_due(self.session().index()) || state.rx.contended
    }

    /// Delivers, fetches and sends what can be, most urgent first. The work is bounded; if some is
    /// left that waits for nothing, the connection is made due again.
    #[inline(never)]
    pub(crate) fn advance(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
    ) -> Result<()> {
        let session = self.session();
        while let Some(index) = self.sender.outbox.front(Queue::Withdrawals) {
            self.fragments.forget(out, index);
            self.sender.withdraw(&mut state.ops, out, index);
        }
        if !self.state().carries_messages() {
            if self.handshake.send(state.limits.params, &mut state.rx, out) {
                // The time that this side took to decide was not the peer's silence.
                self.keepalive.silence = 0;
            }
            return Ok(());
        }
        state.rx.share_out(session.index());
        if self.sender.outbox.queued() != 0 {
            self.send_queued(state, out)?;
        }
        self.receiver.fetch(state, &mut self.sender.outbox, out)?;
        self.receiver.deliver(state)?;
        self.receiver.acks.send(&mut state.rx, out);
        self.initiator.confirm_revokes(state, &self.receiver, out);
        self.send_credits(state, out);
        self.fragments.serve(state, out, session, &self.exposures)?;
        let is_finished = || {
            self.sender.is_idle() && self.initiator.in_flight == 0 && self.receiver.acks.is_empty()
        };
        if self.state() == State::Closing && is_finished() {
            self.say_goodbye(state, out);
        }
        if self.sender.outbox.len(Queue::Withdrawals) != 0 {
            state.schedule.due.push(session.index());
        }
        self.is_pending = self.state() != State::Open
            || self.sender.outbox.queued() | self.peer_wants != 0
            || self.receiver.has_work()
            || self.initiator.revoked != 0
            || self.keepalive.is_due
            || !self.fragments.is_empty();
        Ok(())
    }

    fn send_queued(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) -> Result<()> {
        let (conn, sender, receiver) =
            (self.session().index(), &mut self.sender, &mut self.receiver);
        while let Some(index) = sender.outbox.front(Queue::Control) {
            if state.ops[index].opcode != Opcode::Expose {
                if sender.send_cancel(state, out, index) { continue } else { break }
            }
            if !Exposures::announce(state, out, index) {
                break;
            }
            sender.outbox.remove(&mut state.ops, index);
            if state.ops[index].stage == Stage::Active {
                state.ops.report_exposed(index);
            }
        }
        sender.send_backlog(state, out, &self.handshake.agreed, Queue::Replies)?;
        sender.send_backlog(state, out, &self.handshake.agreed, Queue::Requests)?;
        self.initiator.start(state, &mut sender.outbox, receiver, out, conn)
    }

    fn send_credits(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        let conn = self.session().index();
        if self.peer_wants != 0 {
            // More credit would only pile up behind an application that is not receiving.
            let is_backed_up = self.receiver.delivery.is_backed_up(&state.inbound);
            if state.rx.lend(conn, if is_backed_up { 0 } else { self.peer_wants }) {
                state.schedule.to_lend.push(conn);
            }
        }
        let is_wanted = self.peer_wants != 0 && state.rx.credits(conn).to_return != 0;
        if (is_wanted || state.rx.credits_are_due(conn))
            && out.send(&mut state.rx, FrameKind::Ping, 0, &[])
        {
            self.peer_wants = 0;
        }
        self.sender.ask_for_credit(state, out);
        if self.keepalive.is_due {
            // Credits that go unused go back, so that idle connections hold no more than their own.
            let is_idle = self.keepalive.messages_sent == self.traffic().messages_sent;
            let spare = if is_idle { self.sender.credits.saturating_sub(1) } else { 0 };
            let kind = if spare == 0 { FrameKind::Ping } else { FrameKind::ReturnCredit };
            if out.send(&mut state.rx, kind, spare, &[]) {
                (self.sender.credits, self.keepalive.is_due) = (self.sender.credits - spare, false);
            }
        }
    }

    /// Fails an active transfer now. If the peer or NIC has its buffers, it stays `Held`.
    pub(crate) fn abort(
        &mut self,
        state: &mut ClientState,
        index: OpIndex,
        why: ErrorKind,
    ) -> Result<()> {
        self.is_pending = true;
        self.timeouts += u64::from(why == ErrorKind::TimedOut);
        if let Some(inbound) = state.ops.detail(index).inbound {
            return self.receiver.give_up(state, &mut self.sender.outbox, inbound, why);
        }
        if state.ops[index].opcode == Opcode::Expose {
            self.exposures.remove(&state.ops, index);
        }
        if self.sender.abort(state, index, why) {
            self.receiver.acks.advise_cancel(state.ops[index].id);
        }
        Ok(())
    }

    /// Asks the peer to let go of an exposure, which is `Held`.
    pub(crate) fn revoke(&mut self, state: &mut ClientState, exposure: OpIndex) {
        self.is_pending = true;
        let (op, detail) = state.ops.both(exposure);
        if op.lent && op.queue.is_none() && !std::mem::replace(&mut detail.revoking, true) {
            self.sender.outbox.push(&mut state.ops, exposure, Queue::Control);
        }
    }

    /// The application's answer to an `Incoming` connection.
    pub(crate) fn decide(&mut self, accepts: bool, header: Header) {
        self.handshake.decide(accepts, header);
    }

    /// For once the application has heard that the connection is open.
    pub(crate) fn start_delivering(&mut self) {
        (self.receiver.delivery.is_enabled, self.is_pending) = (true, true);
    }

    pub(crate) fn set_receive(&mut self, receive: Option<OpIndex>) {
        self.receiver.delivery.receive = receive;
    }

    /// For an endpoint that has ended. Returns whether messages are left that it could not deliver.
    pub(crate) fn deliver_rest(&mut self, state: &mut ClientState) -> bool {
        _ = self.receiver.deliver(state);
        self.receiver.delivery.parked.len != 0
    }

    /// The peer's reactor spoke to the link. That must not prolong a handshake.
    pub(crate) fn hear_from_link(&mut self) {
        self.has_heard |= self.state().carries_messages();
    }

    /// Whether the next tick would give the peer up for its silence.
    pub(crate) fn is_overdue(&self, elapsed: u64) -> bool {
        !self.has_heard && self.keepalive.is_overdue(&self.handshake, elapsed)
    }

    /// `elapsed` is the time since the last tick. Returns whether there is something to send.
    pub(crate) fn tick(&mut self, state: &mut ClientState, elapsed: u64) -> Result<bool> {
        let activity = Activity {
            has_heard: std::mem::take(&mut self.has_heard),
            has_spoken: std::mem::take(&mut state.rx.credits(self.session().index()).has_spoken),
            messages_sent: self.traffic().messages_sent,
            has_spare_credit: self.sender.credits > 1,
            awaits_fragments: self.receiver.fetcher.awaits_fragments(),
            fragment_bytes: self.receiver.fetcher.fragment_bytes,
        };
        self.keepalive.tick(&self.handshake, &state.limits, activity, elapsed)?;
        let is_due = self.keepalive.is_due && self.state().carries_messages();
        self.is_pending |= is_due;
        Ok(is_due)
    }

    /// Says goodbye once all that is under way has finished.
    pub(crate) fn close(&mut self) {
        if self.state() == State::Open {
            (self.handshake.state, self.is_pending) = (State::Closing, true);
        }
    }

    /// If there is room, and whatever is under way.
    pub(crate) fn say_goodbye(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        if self.handshake.say_goodbye(&mut state.rx, out) {
            (self.keepalive.silence, self.is_pending) = (0, true);
        }
    }

    /// Fails every transfer. What had arrived whole can still be delivered.
    ///
    /// Until a call with `link_is_gone`, buffers that the link could touch stay held.
    pub(crate) fn end(&mut self, state: &mut ClientState, why: ErrorKind, link_is_gone: bool) {
        let handle = self.session().handle;
        self.handshake.state = State::Ended;
        state.info.set_session(handle, 0);
        let is_ours = |index: &OpIndex| {
            let op = &state.ops[*index];
            op.stage != Stage::Free && op.connection == handle && op.is_transfer()
        };
        let ours: Vec<OpIndex> = state.ops.all().filter(is_ours).collect();
        self.receiver.end(state, &mut self.sender.outbox, why, link_is_gone);
        for index in ours {
            if link_is_gone {
                self.sender.outbox.let_go(&mut state.ops, index);
            }
            if state.ops[index].stage == Stage::Active {
                // Nothing is sent any more, so no ack matters.
                _ = self.abort(state, index, why);
            }
        }
    }

    /// Gives back all that is left, delivered or not. The link is gone.
    pub(crate) fn dissolve(mut self, state: &mut ClientState) {
        while let Some(index) = self.receiver.delivery.parked.front() {
            _ = self.receiver.give_up(state, &mut self.sender.outbox, index, ErrorKind::Closed);
        }
        state.rx.close(self.session().index(), &mut state.schedule.due);
    }
}

/// An endpoint, for the length of one poll of its link.
pub(crate) struct Arrivals<'a> {
    pub endpoint: &'a mut Endpoint,
    pub state: &'a mut ClientState,
}

impl Sink for Arrivals<'_> {
    fn frames(&mut self, frames: Span, peer: Option<&PeerPool>) -> Result<()> {
        self.endpoint.on_frames(self.state, frames, peer)
    }

    fn body_target(&mut self, head: Head, left: usize) -> Result<Option<Span>> {
        frame::check_streamed(head)?;
        // After a goodbye other frames are ignored, so the pulls no longer match.
        if self.endpoint.state() == State::Parting {
            return Ok(None);
        }
        self.endpoint.receiver.fetcher.fragment_target(self.state, left)
    }

    fn body_landed(&mut self, _: Head, len: usize) -> Result<()> {
        let endpoint = &mut *self.endpoint;
        if endpoint.state() == State::Parting {
            return Ok(());
        }
        (endpoint.has_heard, endpoint.is_pending) = (true, true);
        endpoint.receiver.fragment_landed(self.state, &mut endpoint.sender.outbox, len)
    }
}
