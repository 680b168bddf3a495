//! One end of one session: it hands operations and frames to its parts, and lets them send.

mod advance;
mod arrivals;
mod placement;
mod revokes;

pub(crate) use arrivals::Arrivals;

use super::acks::PendingAcks;
use super::backlog;
use super::drain::{Drain, Scope};
use super::fetcher::Fetcher;
use super::fragments::FragmentServer;
use super::handshake::{Handshake, State};
use super::keepalive::{Activity, Keepalive};
use super::leftovers::Leftovers;
use super::lender::Lender;
use super::one_sided::{Grant, Initiator};
use super::ops::{NewOp, OpIndex, Stage};
use super::outbox::Queue;
use super::receiver::Receiver;
use super::refusals::Refusal;
use super::regions::Exposures;
use super::sender::Sender;
use super::stalls::{Waits, Watchdog};
use super::state::ClientState;
use super::transfers::Transfers;
use super::writer::FrameWriter;
use super::{ConnIndex, SessionId};
use crate::error::{ErrorKind, Reason, Result};
use crate::excess::Measure;
use crate::layout::{Header, Opcode};
use crate::level;
use crate::stats::{Stall, Traffic};
use crate::wire::{MAX_SMALL, PathRequest};

/// Has more spare values than any other field, so that an `Option` keeps its tag in this one's line.
#[repr(u64)]
enum Niche {
    Present,
}

/// In the order that a small message touches it, so that it takes few cache lines.
#[repr(C)]
pub(crate) struct Endpoint {
    _niche: Niche,
    /// Whether [`Self::advance`] may have something to do. Whatever leaves work behind sets it.
    is_pending: bool,
    /// Whether anything has come since the last tick.
    has_heard: bool,
    handshake: Handshake,
    sender: Sender,
    receiver: Receiver,
    keepalive: Keepalive,
    exposures: Exposures,
    initiator: Initiator,
    lender: Lender,
    drain: Drain,
    watchdog: Watchdog,
    /// What the peer was last told of `Delivery::jam`.
    told_jam: Option<u8>,
    timeouts: u64,
    /// The peer's flushes that wait for the disk.
    persisting: usize,
    /// For how long transfers have been in the way of a revoke.
    revoke_has_waited: u64,
}

impl Endpoint {
    /// `hello` is the header to greet with, if this side dialled.
    pub(crate) fn new(state: &mut ClientState, handle: u64, hello: Option<Header>) -> Self {
        state.rx.open(handle as ConnIndex);
        let number = state.next_serial().wrapping_mul(0xd134_2543_de82_ef95);
        let (session, own) = (SessionId { handle, number }, state.limits.params);
        Self {
            _niche: Niche::Present,
            is_pending: true,
            has_heard: false,
            sender: Sender::default(),
            receiver: Receiver::new(session),
            keepalive: Keepalive::default(),
            handshake: Handshake::new(own, hello),
            exposures: Exposures::new(own.max_regions),
            initiator: Initiator::new(own.max_regions),
            lender: Lender::default(),
            drain: Drain::default(),
            watchdog: Watchdog::default(),
            told_jam: None,
            timeouts: 0,
            persisting: 0,
            revoke_has_waited: 0,
        }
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

    #[inline]
    fn transfers<'a>(&'a mut self, state: &'a mut ClientState) -> Transfers<'a> {
        Transfers { receiver: &mut self.receiver, state, outbox: &mut self.sender.outbox }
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

    pub(crate) fn take_path_request(&mut self) -> Option<PathRequest> {
        self.handshake.path_request.take().map(|request| *request)
    }

    pub(crate) fn max_message(&self) -> usize {
        self.handshake.agreed.max_message
    }

    pub(crate) fn max_header(&self) -> usize {
        self.handshake.agreed.max_header
    }

    /// Whether the peer has mapped the pool, which it may have failed to.
    pub(crate) fn peer_reads_pool(&self) -> bool {
        self.handshake.agreed.takes_references()
    }

    pub(crate) fn peer_keepalive(&self) -> u64 {
        self.handshake.agreed.keepalive
    }

    pub(crate) fn awaits_reply(&self) -> bool {
        self.sender.outbox.calls | self.sender.outbox.reads != 0
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let Self { sender, receiver, initiator, .. } = self;
        Traffic {
            messages_sent: sender.messages + initiator.messages,
            messages_received: receiver.messages,
            bytes_sent: sender.bytes + initiator.bytes_sent + sender.fragments.region_bytes,
            bytes_received: receiver.bytes,
            credit_stalls: sender.credit_stalls,
            timeouts: self.timeouts,
            direct_bytes: receiver.fetcher.direct_bytes + initiator.direct_bytes,
            fragment_bytes: receiver.fetcher.fragment_bytes,
        }
    }

    /// Changes whenever a message that may need a credit is sent. Replies and reads need none.
    fn requests_sent(&self) -> u64 {
        let answered = self.receiver.delivery.served - self.receiver.delivery.unanswered();
        let unsent = self.sender.outbox.count(Queue::ALL_MESSAGES & !Queue::ALL_REQUESTS);
        (self.sender.messages + u64::from(unsent)).wrapping_sub(answered)
    }

    /// Changes whenever something other than a keepalive passes.
    pub(crate) fn activity(&self) -> u64 {
        let fragments = self.receiver.fetcher.fragment_bytes + self.sender.fragments.bytes;
        self.sender.messages + self.receiver.messages + self.initiator.messages + fragments
    }

    pub(crate) fn direct_bytes(&self) -> u64 {
        self.receiver.fetcher.direct_bytes + self.initiator.direct_bytes
    }

    /// The operations that wait for credit or for the link.
    pub(crate) fn queued(&self) -> usize {
        self.sender.outbox.count(Queue::COPYING.bit() - 1) as usize
    }

    /// The messages that wait for room or for the application.
    pub(crate) fn parked(&self) -> usize {
        self.receiver.delivery.parked.len as usize
    }

    pub(crate) fn credit_window(&self, state: &ClientState) -> u64 {
        state.rx.window(self.session().index()).into()
    }

    /// Takes on a transfer that has just started. It goes out at once unless something is in its way.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        mut op: NewOp<'_>,
    ) -> Result<()> {
        if op.opcode.answers_offer() {
            let Some(failure) = self.answer_offer(state, op)? else { return Ok(()) };
            op = failure;
        }
        let is_welcome = if op.opcode.ends_call() {
            op.operand == self.session().number && self.state().carries_messages()
        } else {
            self.state() == State::Open || self.admits_while_closing(state, op.index)
        };
        if !is_welcome {
            state.ops.fail(op.index, ErrorKind::Closed);
            return Ok(());
        }
        if op.opcode.ends_call() {
            self.receiver.delivery.count_answer();
        }
        if op.body_len > self.max_message() && op.opcode != Opcode::Expose {
            state.keep(op);
            let kind = state.ops.exceed(op.index, Measure::Body, op.body_len, self.max_message());
            return self.abort(state, op.index, kind);
        }
        if op.header.is_long() && op.header.len() > self.max_header() {
            state.keep(op);
            let kind =
                state.ops.exceed(op.index, Measure::Header, op.header.len(), self.max_header());
            return self.abort(state, op.index, kind);
        }
        let is_message = matches!(op.opcode, Opcode::Call | Opcode::Send) || op.opcode.ends_call();
        if !(is_message && self.sender.transmit(state, out, &self.handshake.agreed, op)?) {
            state.keep(op);
            self.enqueue(state, out, op.index, is_message);
        } else if op.body_len > MAX_SMALL {
            self.is_pending |= self.sender.fragments.is_pushing;
        }
        Ok(())
    }

    /// What a call that was delivered causes is part of finishing it.
    #[cold]
    fn admits_while_closing(&self, state: &mut ClientState, index: OpIndex) -> bool {
        let op = &mut state.ops[index];
        if self.drain.demanded.covers(op.opcode) {
            op.reason = Reason::Draining;
            return false;
        }
        let is_caused = level::of_request(op.id) != 0 && self.is_serving();
        self.state() == State::Draining || (self.state() == State::Closing && is_caused)
    }

    #[cold]
    fn enqueue(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        op: OpIndex,
        is_message: bool,
    ) {
        self.is_pending = true;
        if state.ops[op].opcode == Opcode::Send {
            self.sender.one_way_levels |= 1 << level::of_request(state.ops[op].id);
        }
        let queue = match state.ops[op].opcode {
            _ if is_message => Ok(backlog::queue_for(&state.ops, op)),
            Opcode::Expose => {
                // It gets its entry in its turn, once the regions that were dropped before it are known.
                (state.ops.detail_mut(op).operand, state.awaits_releases) = (0, true);
                Ok(Queue::CONTROL)
            }
            _ => self.initiator.route(&mut state.ops, out, op),
        };
        match queue {
            Ok(Queue::ONE_SIDED) if state.ops.detail(op).body.len == 0 => state.ops.succeed(op),
            Ok(queue) => self.sender.outbox.push(&mut state.ops, op, queue),
            Err(kind) => state.ops.fail(op, kind),
        }
    }

    /// Tells the caller of a call that was delivered in the session `number` that it gets no reply.
    pub(crate) fn refuse(
        &mut self,
        state: &mut ClientState,
        number: u64,
        refusal: Refusal,
    ) -> Result<()> {
        if number != self.session().number || !self.state().carries_messages() {
            return Ok(());
        }
        self.is_pending = true;
        // That reply never came as far as `submit`.
        if refusal.reason == Reason::ReplyFailed {
            self.receiver.delivery.count_answer();
        }
        self.receiver.refuse(state, refusal)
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
            return self.transfers(state).give_up(inbound, why);
        }
        if state.ops[index].opcode == Opcode::Expose {
            self.exposures.remove(&state.ops, index);
        }
        // The caller of a reply that has left has it, or hears its cancel.
        let op = &state.ops[index];
        let has_left = op.sent && !op.waits_to_leave();
        let is_owed = op.opcode.ends_call() && !has_left && self.state().carries_messages();
        let refusal = Refusal::of_failed_reply(state.ops.detail(index).argument, why);
        if self.sender.abort(state, index, why) {
            let id = state.ops[index].id;
            self.receiver.acks.advise_cancel(state, id);
        }
        if is_owed { self.receiver.refuse(state, refusal) } else { Ok(()) }
    }

    /// Asks the peer to let go of an exposure, which is `Held`.
    pub(crate) fn revoke(&mut self, state: &mut ClientState, exposure: OpIndex) {
        self.is_pending = true;
        let (op, detail) = state.ops.both(exposure);
        if op.lent && op.queue.is_none() && !std::mem::replace(&mut detail.revoking, true) {
            self.sender.outbox.push(&mut state.ops, exposure, Queue::CONTROL);
        }
    }

    /// The application's answer to an `Incoming` connection.
    pub(crate) fn decide(&mut self, accepts: bool, header: Header) {
        self.handshake.decide(accepts, header);
    }

    /// For once the application has heard that the connection is open.
    pub(crate) fn start_delivering(&mut self) {
        self.receiver.delivery.enable();
        self.is_pending = true;
    }

    pub(crate) fn set_receive(&mut self, receive: Option<OpIndex>) {
        self.receiver.delivery.receive = receive;
    }

    /// For an endpoint that has ended. Returns whether messages are left that it could not deliver.
    pub(crate) fn deliver_rest(&mut self, state: &mut ClientState) -> bool {
        _ = self.receiver.deliver(state);
        self.receiver.delivery.has_more(&state.inbound)
    }

    /// For an endpoint that has ended. Returns how many one-way messages there was no room for.
    pub(crate) fn leave_rest(&mut self, state: &mut ClientState, to: &mut Leftovers) -> usize {
        to.take(state, &mut self.receiver.delivery)
    }

    /// The peer's reactor spoke to the link. That must not prolong a handshake.
    pub(crate) fn hear_from_link(&mut self) {
        self.has_heard |= self.state().carries_messages() || self.keepalive.has_said_goodbye;
    }

    /// Whether what its link brings next is likely to be a large body's bytes.
    #[inline]
    pub(crate) fn awaits_fragments(&self) -> bool {
        self.receiver.fetcher.awaits_fragments()
    }

    /// Whether the next tick would give the peer up for its silence.
    pub(crate) fn is_overdue(&self, elapsed: u64) -> bool {
        !self.has_heard && self.keepalive.is_overdue(&self.handshake, elapsed)
    }

    /// Whether the next tick makes it a second that the application has neither accepted nor rejected it.
    pub(crate) fn is_neglected(&self, elapsed: u64) -> bool {
        let waited = self.keepalive.unopen;
        self.state() == State::Incoming && (waited..waited + elapsed).contains(&1_000_000_000)
    }

    fn waits(&self) -> Waits<'_> {
        let Self { sender, receiver, drain, .. } = self;
        Waits { sender, receiver, drain, is_starving_peer: self.lender.is_refusing() }
    }

    /// For a tick. Returns whether a stall has just begun.
    pub(crate) fn watch(&mut self, state: &mut ClientState, elapsed: u64) -> bool {
        let mut watchdog = std::mem::take(&mut self.watchdog);
        let jam = watchdog.watch_jam(&self.waits(), state, elapsed);
        let has_stalled = watchdog.watch_stalls(&self.waits(), state, elapsed);
        self.watchdog = watchdog;
        self.receiver.fetcher.tick(state);
        self.receiver.delivery.jam = jam;
        // A peer's window may widen again once others have given theirs back.
        if jam != self.told_jam || self.lender.is_refusing() {
            self.is_pending = true;
            state.schedule.due.push(self.session().index());
        }
        has_stalled
    }

    pub(crate) fn stall(&self, state: &ClientState) -> Option<Stall> {
        self.watchdog.stall(&self.waits(), state)
    }

    /// `elapsed` is the time since the last tick, or less if this reactor `was_paused`. Returns
    /// whether there is something to send.
    pub(crate) fn tick(
        &mut self,
        state: &mut ClientState,
        elapsed: u64,
        was_paused: bool,
    ) -> Result<bool> {
        self.keepalive.is_due |= was_paused || self.sender.asks_in_vain();
        let activity = Activity {
            has_heard: std::mem::take(&mut self.has_heard),
            has_spoken: std::mem::take(&mut state.rx.credits(self.session().index()).has_spoken),
            requests_sent: self.requests_sent(),
            has_spare_credit: self.sender.credits > 1,
            awaits_fragments: self.receiver.fetcher.awaits_fragments(),
            fragment_bytes: self.receiver.fetcher.fragment_bytes,
        };
        self.keepalive.tick(&self.handshake, &state.limits, activity, elapsed)?;
        let has_given_up =
            self.hurry_revokes(state, elapsed)? | self.expire_offers(state, elapsed)?;
        let has_waited = self.drain.tick(elapsed);
        let is_due =
            (self.keepalive.is_due | self.receiver.acks.hasten() | has_given_up | has_waited)
                && self.state().carries_messages();
        self.is_pending |= is_due;
        Ok(is_due)
    }

    /// Has the peer make no more calls, and turns away those that the application has not had.
    pub(crate) fn stop_calls(&mut self) {
        self.receiver.delivery.refuse_calls();
        (self.drain.wanted, self.is_pending) = (self.drain.wanted.max(Scope::Calls), true);
    }

    /// Whether the application may have calls to answer.
    pub(crate) fn is_serving(&self) -> bool {
        let delivery = &self.receiver.delivery;
        self.drain.confirmed == Scope::Nothing
            && (delivery.unanswered() != 0 || (delivery.served != 0 && self.drain.heeds_peer()))
    }

    /// Says goodbye once all that is under way, both ways, has finished.
    pub(crate) fn close(&mut self) {
        if self.state().carries_messages() {
            self.handshake.state = State::Closing;
            self.stop_calls();
        }
    }

    /// If there is room, and whatever is under way.
    pub(crate) fn say_goodbye(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        // A caller that hears no refusal cannot know that its call is safe to send again.
        if self.state().carries_messages() {
            self.receiver.acks.hasten();
            self.receiver.acks.send(state, out, self.sender.messages);
        }
        if self.handshake.say_goodbye(&mut state.rx, out) {
            self.keepalive.note_goodbye();
            self.is_pending = true;
        }
    }

    /// Fails every transfer. What had arrived whole can still be delivered.
    ///
    /// Until a call with `link_is_gone`, buffers that the link could touch stay held.
    pub(crate) fn end(&mut self, state: &mut ClientState, why: ErrorKind, link_is_gone: bool) {
        let handle = self.session().handle;
        self.handshake.state = State::Ended;
        state.info.set_session(handle, 0);
        state.subscriptions.tell_of_cancel(&mut state.ops, handle, 0);
        self.hear_of_jam(state, None);
        let mut ours = Vec::new();
        state.ops.find_transfers(handle, &mut ours);
        self.transfers(state).end(why, link_is_gone);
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
    pub(crate) fn destroy(mut self, state: &mut ClientState) {
        while let Some(index) = self.receiver.delivery.parked.front() {
            _ = self.transfers(state).give_up(index, ErrorKind::Closed);
        }
        state.refusals.remove_while(&mut self.receiver.acks.refusals, &mut state.ops, |_| true);
        state.advice.remove_while(&mut self.receiver.acks.advice, &mut state.ops, |_| true);
        state.rx.close(self.session().index());
    }
}
