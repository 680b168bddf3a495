//! What an endpoint does with all that its link brings.

use super::Endpoint;
use crate::error::{ErrorKind, Reason, Result};
use crate::layout::HeaderView;
use crate::memory::{Run, Span, prefetch_for_read};
use crate::protocol::backlog;
use crate::protocol::drain::Scope;
use crate::protocol::flushes::{Asker, MAX_PERSISTS};
use crate::protocol::frame::{
    self, BY_REFERENCE, Frame, FrameKind, IN_LANE, RENDEZVOUS, Rts, SmallBody, WITH_TIMEOUT,
    violation,
};
use crate::protocol::handshake::State;
use crate::protocol::outbox::Queue;
use crate::protocol::refusals::Refusal;
use crate::protocol::state::ClientState;
use crate::protocol::transfers::Transfers;
use crate::protocol::writer::Work;
use crate::wire::{Head, MAX_HEADER, PeerPool, Sink};
use std::hint::cold_path;

const CALL: u32 = FrameKind::Call as u32;
const CALL_WITH_TIMEOUT: u32 = CALL | WITH_TIMEOUT;
const REPLY: u32 = FrameKind::Reply as u32;
const SEND: u32 = FrameKind::Send as u32;

impl Endpoint {
    /// Takes a run of frames. An error ends the connection.
    #[inline]
    pub(crate) fn on_frames(
        &mut self,
        state: &mut ClientState,
        frames: Run,
        peer: Option<&PeerPool>,
    ) -> Result<()> {
        let mut rest = frames;
        self.has_heard = true;
        while rest.len() != 0 {
            // The one path is compiled for each kind of message, without the others' branches.
            let on_run = match Frame::peek(rest.span()).filter(|_| self.state().carries_messages())
            {
                Some((CALL, false)) => Self::on_run::<CALL, false>,
                Some((CALL, true)) => Self::on_run::<CALL, true>,
                Some((REPLY, false)) => Self::on_run::<REPLY, false>,
                Some((REPLY, true)) => Self::on_run::<REPLY, true>,
                Some((SEND, false)) => Self::on_run::<SEND, false>,
                Some((SEND, true)) => Self::on_run::<SEND, true>,
                Some((CALL_WITH_TIMEOUT, _)) => Self::on_run::<CALL_WITH_TIMEOUT, true>,
                _ => Self::on_other,
            };
            on_run(self, state, &mut rest, peer)?;
        }
        self.sender.has_asked_for_credit &= self.sender.credits == 0;
        Ok(())
    }

    /// Takes the messages of one kind and size at the start of `frames`.
    #[inline(never)]
    fn on_run<const CODE: u32, const HAS_BODY: bool>(
        &mut self,
        state: &mut ClientState,
        frames: &mut Run,
        peer: Option<&PeerPool>,
    ) -> Result<()> {
        let kind = const { FrameKind::from_number(CODE as u8).unwrap() };
        let arrived = (CODE & WITH_TIMEOUT != 0).then(|| {
            prefetch_body(*frames, peer);
            state.arrival_time()
        });
        let shape = Frame::shape(frames.span());
        loop {
            let Some(mut frame) = Frame::take(frames, MAX_HEADER, arrived) else {
                cold_path();
                return self.on_other(state, frames, peer);
            };
            if !HAS_BODY {
                (frame.code, frame.body) = (CODE as u8, Span::EMPTY);
            }
            self.sender.credits = self.sender.credits.wrapping_add(frame.credits);
            self.on_message(state, kind, frame, peer)?;
            if Frame::shape(frames.span()) != shape {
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
            self.is_pending |= self.sender.outbox.has_any(Queue::WITHDRAWALS.bit());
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
        frames: &mut Run,
        peer: Option<&PeerPool>,
    ) -> Result<()> {
        use FrameKind as K;
        let has_timeout =
            Frame::peek(frames.span()).is_some_and(|(code, _)| code & WITH_TIMEOUT != 0);
        let frame =
            Frame::take(frames, self.max_header(), has_timeout.then(|| state.arrival_time()))
                .ok_or_else(|| violation("a frame of impossible length"))?;
        self.sender.credits = self.sender.credits.wrapping_add(frame.credits);
        if !self.state().carries_messages() {
            return self.handshake.on_frame(frame);
        }
        let form = frame.code & (RENDEZVOUS | BY_REFERENCE);
        let kind = K::from_number(frame.code ^ form)
            .ok_or_else(|| violation("a frame of unknown kind"))?;
        self.is_pending |= !matches!(kind, K::Ping | K::Copied);
        match (kind, form) {
            (K::Call | K::Send | K::SendWithReceipt | K::Write, RENDEZVOUS | IN_LANE)
            | (K::Reply, RENDEZVOUS) => {
                let source = Rts::parse(&frame, self.handshake.agreed.max_message)?;
                let (receiver, outbox) = (&mut self.receiver, &mut self.sender.outbox);
                Transfers { receiver, state, outbox }.on_rts(
                    &self.exposures,
                    kind,
                    source,
                    &frame,
                )?;
            }
            (K::Call | K::Reply | K::Send | K::SendWithReceipt, 0 | BY_REFERENCE) => {
                self.on_message(state, kind, frame, peer)?
            }
            (_, 1..) => return Err(violation("a body that its kind of frame cannot have")),
            _ => self.on_control(state, kind, frame)?,
        }
        Ok(())
    }

    /// A frame that is no message.
    fn on_control(
        &mut self,
        state: &mut ClientState,
        kind: FrameKind,
        frame: Frame<'_>,
    ) -> Result<()> {
        use FrameKind as K;
        let (conn, sender, receiver) =
            (self.session().index(), &mut self.sender, &mut self.receiver);
        let outbox = &mut sender.outbox;
        match kind {
            K::Write | K::CompareSwap | K::FetchAdd => {
                receiver.count(&frame, frame.body.len());
                receiver.acks.push(
                    K::Answer,
                    frame.id,
                    self.exposures.on_frame(&state.ops, kind, &frame),
                )?;
            }
            K::Flush => self.on_flush(state, &frame)?,
            K::Ping => {}
            K::WantCredit => {
                self.watchdog.asks = self.watchdog.asks.wrapping_add(1);
                self.lender.on_request(state, conn, frame.id);
            }
            K::NoCredit => sender.has_heard_no = true,
            K::Jam => self.hear_of_jam(state, frame.id.checked_sub(1).map(|level| level as u8)),
            K::Drain => self.on_drain(state, Scope::from_id(frame.id.max(1))),
            K::Drained => self.drain.on_drained(Scope::from_id(frame.id)),
            K::Refuse => {
                let refusal = Refusal::parse(frame.id, frame.words()?);
                receiver.on_refusal(state, outbox, refusal, HeaderView::EMPTY);
            }
            K::Fail => {
                receiver.count(&frame, 0);
                let refusal = Refusal {
                    call: frame.id,
                    cause: ErrorKind::Rejected,
                    reason: Reason::Declined,
                    op: None,
                };
                receiver.on_refusal(state, outbox, refusal, frame.header);
            }
            K::ReturnCredit => state.rx.take_back(conn, frame.id),
            K::Cancel | K::Recall => {
                receiver.acks.copied += u64::from(kind == K::Recall);
                self.transfers(state).on_cancel(&frame)?;
            }
            K::Copied => outbox.on_copied(&mut state.ops, frame.id)?,
            K::Answer | K::Taken => {
                let op = state.ops.find_on(receiver.delivery.session.handle, frame.id);
                if sender.on_answer(&mut state.ops, &frame, op)? {
                    receiver.acks.advise_cancel(state, frame.id);
                }
            }
            K::Pull | K::PullRegion => sender.fragments.on_pull(&frame)?,
            K::Invite => sender.fragments.is_invited = frame.id != 0,
            K::Fragment => self.transfers(state).on_fragment(frame.body)?,
            K::Skip => {
                let why = ErrorKind::from_code(frame.id as u8);
                receiver
                    .fetcher
                    .skip()?
                    .map_or(Ok(()), |index| self.transfers(state).give_up(index, why))?;
            }
            K::Grant => self.initiator.on_grant(&frame)?,
            K::Revoke => self.initiator.on_revoke(frame.id, frame.words()?),
            // A write that is still landing keeps its own hold on the region.
            K::Revoked => {
                let exposure = self.exposures.find(&state.ops, frame.id);
                if let Some(exposure) = exposure.filter(|&op| state.ops.detail(op).revoking) {
                    self.exposures.remove(&state.ops, exposure);
                    outbox.withdraw_soon(&mut state.ops, exposure);
                }
            }
            K::Goodbye => return Err(ErrorKind::Closed.into()),
            _ => return Err(violation("a second handshake")),
        }
        Ok(())
    }

    fn on_flush(&mut self, state: &mut ClientState, frame: &Frame<'_>) -> Result<()> {
        if self.persisting == MAX_PERSISTS {
            return Err(violation("too many flushes"));
        }
        self.receiver.count(frame, 0);
        let (session, words) = (self.session(), frame.header.to_header().words);
        let asker = Asker::Peer { handle: session.handle, session: session.number, id: frame.id };
        match self.exposures.flush(state, &words, asker) {
            Ok(true) => self.persisting += 1,
            done => self.receiver.acks.push(FrameKind::Answer, frame.id, done.map(|_| 0))?,
        }
        Ok(())
    }

    /// Answers the peer's flush `id`, unless that came in another `session`.
    pub(crate) fn on_persisted(&mut self, session: u64, id: u64, is_persisted: bool) -> Result<()> {
        if session != self.session().number {
            return Ok(());
        }
        (self.persisting, self.is_pending) = (self.persisting - 1, true);
        self.receiver.acks.push(
            FrameKind::Answer,
            id,
            is_persisted.then_some(0).ok_or(ErrorKind::System),
        )
    }

    pub(super) fn hear_of_jam(&mut self, state: &mut ClientState, jam: Option<u8>) {
        let before = std::mem::replace(&mut self.sender.peer_jam, jam);
        state.jams = state.jams + usize::from(jam.is_some()) - usize::from(before.is_some());
    }

    fn on_drain(&mut self, state: &mut ClientState, scope: Scope) {
        self.drain.demanded = self.drain.demanded.max(scope);
        if self.state() == State::Open {
            self.handshake.state = State::Draining;
        }
        let one_way = if scope == Scope::Everything { Queue::ONE_WAY.bit() } else { 0 };
        backlog::turn_back(&mut self.sender.outbox, &mut state.ops, Queue::ALL_CALLS | one_way);
    }

    /// The link has finished a read, write or withdrawal.
    pub(crate) fn on_finished(&mut self, state: &mut ClientState, tag: u64) -> Result<()> {
        self.is_pending = true;
        match Work::from_tag(tag) {
            (Work::Read, index, len) => {
                if self.receiver.fetcher.read_finished(&mut state.inbound, index, len) {
                    self.transfers(state).retire(index)?;
                }
            }
            (Work::Write, index, len) => self.initiator.write_finished(&mut state.ops, index, len),
            (Work::Withdrawal, index, _) => state.ops.unhold(index),
        }
        Ok(())
    }
}

/// Reading the clock takes about as long as the first lines of a body take to come from the peer's core.
/// More would only queue behind each other.
#[inline(always)]
fn prefetch_body(mut frames: Run, peer: Option<&PeerPool>) {
    if peer.is_some()
        && let Some(first) = Frame::take(&mut frames, MAX_HEADER, Some(0))
        && let Ok(SmallBody { bytes, pool: Some(_) }) = first.small_body(peer)
    {
        (0..16).for_each(|line| prefetch_for_read(bytes.as_ptr().wrapping_add(64 * line)));
    }
}

/// An endpoint, for the length of one poll of its link.
pub(crate) struct Arrivals<'a> {
    pub endpoint: &'a mut Endpoint,
    pub state: &'a mut ClientState,
}

impl Sink for Arrivals<'_> {
    fn frames(&mut self, frames: Run, peer: Option<&PeerPool>) -> Result<()> {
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
        endpoint.transfers(self.state).fragment_landed(len)
    }
}
