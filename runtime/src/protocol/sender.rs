//! Sending messages. A body goes in the frame, by reference, or by rendezvous if it is large.

use super::acks::MAX_UNANSWERED;
use super::backlog::Lanes;
use super::fragments::FragmentServer;
use super::frame::{
    BY_REFERENCE, Frame, FrameKind, MAX_OFFERS, RENDEZVOUS, Rts, UNPROMISED, violation,
};
use super::handshake::Params;
use super::ops::{NewOp, OpIndex, OpTable, Stage};
use super::outbox::{Outbox, Queue};
use super::state::ClientState;
use super::writer::{Draft, FrameWriter, Work};
use crate::error::{ErrorKind, Reason, Result};
use crate::layout::sqe_flags::RECEIPT;
use crate::layout::{HeaderView, Opcode};
use crate::wire::{Access, MAX_SMALL, Progress, REFERENCE_ABOVE};

const REQUESTS: usize = 0;
const REPLIES: usize = 1;

#[inline]
pub(super) fn kind_of(opcode: Opcode, flags: u8) -> FrameKind {
    match opcode {
        Opcode::Call => FrameKind::Call,
        Opcode::Reply => FrameKind::Reply,
        Opcode::Send if flags & RECEIPT == 0 => FrameKind::Send,
        Opcode::Send => FrameKind::SendWithReceipt,
        Opcode::Write => FrameKind::Write,
        Opcode::CompareSwap => FrameKind::CompareSwap,
        Opcode::Fail => FrameKind::Fail,
        Opcode::Flush => FrameKind::Flush,
        _ => FrameKind::FetchAdd,
    }
}

/// For a reply, `call` is the id of its call.
#[inline(always)]
pub(super) fn goes_by_rendezvous(kind: FrameKind, body_len: usize, call: u64) -> bool {
    body_len > MAX_SMALL || (kind == FrameKind::Reply && body_len != 0 && call & UNPROMISED != 0)
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Sender {
    pub messages: u64,
    /// Requests that the peer has room for.
    pub credits: u64,
    pub has_asked_for_credit: bool,
    /// Whether the peer has answered the last such question with `NoCredit`.
    pub has_heard_no: bool,
    /// Whether the link had no room for a message or write that had waited, in the last turn.
    pub has_filled_link: bool,
    /// Whether such a one has left since a fetch last went before them.
    pub has_passed_fetch: bool,
    /// What the peer last said of its `Delivery::jam`.
    pub peer_jam: Option<u8>,
    /// A bit for each level that a one-way message in the outbox may have.
    pub one_way_levels: u8,
    pub bytes: u64,
    pub outbox: Outbox,
    /// Outside the lanes: messages that wait for an `Answer`, then replies that wait for a `Taken`.
    pub unanswered: [usize; 2],
    pub lanes: Lanes,
    pub credit_stalls: u64,
    pub fragments: FragmentServer,
}

impl Sender {
    /// Whether anything but a reply has yet to end.
    pub(super) fn has_requests(&self) -> bool {
        self.outbox.has_any(Queue::ALL_REQUESTS | Queue::ONE_SIDED.bit() | Queue::FLUSHES.bit())
            || self.outbox.calls | self.outbox.reads != 0
            || self.unanswered[REQUESTS] != 0
            || self.lanes.has_requests()
    }

    pub(super) fn is_idle(&self) -> bool {
        !(self.has_requests() || self.outbox.has_any(u32::MAX))
            && self.unanswered[REPLIES] == 0
            && self.lanes.is_empty()
    }

    pub(super) fn is_refused_credit(&self) -> bool {
        self.has_asked_for_credit && self.has_heard_no
    }

    #[inline(always)]
    pub(super) fn lacks_credit(&self, kind: FrameKind, is_large: bool) -> bool {
        kind.takes_credit(is_large) && self.credits == 0
    }

    /// Whether the message needs an answer, and too many like it are waiting for theirs.
    #[inline(always)]
    pub(super) fn is_over_bound(&self, kind: FrameKind, is_large: bool) -> bool {
        (is_large || kind.is_always_answered())
            && self.unanswered[usize::from(kind.ends_call())] >= MAX_UNANSWERED
    }

    /// Sends a message that has just started, or returns `false` if it has to wait.
    #[inline(always)]
    pub(super) fn transmit(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        peer: &Params,
        op: NewOp<'_>,
    ) -> Result<bool> {
        let kind = kind_of(op.opcode, op.flags);
        let is_large = goes_by_rendezvous(kind, op.body_len, op.argument);
        if self.outbox.has_any(Queue::ALL_MESSAGES)
            || self.lacks_credit(kind, is_large)
            || (is_large && self.fragments.is_pushing)
            || (kind == FrameKind::Call && !Outbox::can_promise(state, self.outbox.calls))
            || self.is_over_bound(kind, is_large)
        {
            return Ok(false);
        }
        self.write(state, out, peer, op, false)
    }

    /// Sends a message that is in no queue and may go. Returns whether the link had room.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        peer: &Params,
        op: NewOp<'_>,
        is_unpromised: bool,
    ) -> Result<bool> {
        let (NewOp { index, header, body_len, .. }, kind) = (op, kind_of(op.opcode, op.flags));
        let is_large = goes_by_rendezvous(kind, body_len, op.argument);
        // A reply bears the id of its call.
        let id = if kind.ends_call() { op.argument } else { state.ops[index].id };
        // A region keeps what lands in it, so it takes no bytes that may turn out to be stale.
        let may_refer = || peer.takes_references() && kind != FrameKind::Write;
        let timeout = if kind == FrameKind::Call { peer.timeout_to_tell(op.timeout) } else { 0 };
        if is_large {
            let Some(draft) = self.draft_rts(state, out, index, header, timeout)? else {
                return Ok(false);
            };
            out.push(&mut state.rx, draft, kind as u8 | RENDEZVOUS, id);
        } else if body_len > REFERENCE_ABOVE
            && may_refer()
            && let Some(place) = state.memories.offset_in_pool(&state.ops.detail(index).body)
        {
            let Some(draft) = out.draft_with_timeout(header, 16, timeout) else { return Ok(false) };
            draft.body.store(0, &[place, body_len as u64]);
            out.push(&mut state.rx, draft, kind as u8 | BY_REFERENCE, id);
            self.await_copy(&mut state.ops, index, kind);
        } else {
            let Some(draft) = out.draft_with_timeout(header, body_len, timeout) else {
                return Ok(false);
            };
            if body_len != 0 {
                state.memories.gather(&state.ops.detail(index).body, draft.body.take(body_len))?;
            }
            out.push(&mut state.rx, draft, kind as u8, id);
            match kind {
                FrameKind::Call => {}
                FrameKind::Reply | FrameKind::Send | FrameKind::Fail => state.ops.succeed(index),
                _ => {
                    (self.unanswered[REQUESTS], state.ops[index].sent) =
                        (self.unanswered[REQUESTS] + 1, true)
                }
            }
        }
        self.credits -= u64::from(kind.takes_credit(is_large));
        self.count_sent(state, op, is_unpromised);
        Ok(true)
    }

    #[inline(always)]
    pub(super) fn count_sent(
        &mut self,
        state: &mut ClientState,
        op: NewOp<'_>,
        is_unpromised: bool,
    ) {
        self.messages += 1;
        self.bytes += (op.header.len() + op.body_len) as u64;
        if op.opcode == Opcode::Call {
            let call = &mut state.ops[op.index];
            (call.sent, call.awaits_reply) = (true, true);
            self.outbox.calls += 1;
            if is_unpromised {
                (call.is_unpromised, self.outbox.unpromised) = (true, self.outbox.unpromised + 1);
            } else {
                state.rx.reply_promises -= 1;
            }
        }
    }

    /// A body by reference stays here until the peer says that it has read it.
    #[inline]
    fn await_copy(&mut self, ops: &mut OpTable, index: OpIndex, kind: FrameKind) {
        let op = &mut ops[index];
        op.sent = true;
        if kind.needs_copied() {
            op.holds += 1;
            self.outbox.push(ops, index, Queue::COPYING);
        } else {
            op.by_reference = true;
            self.unanswered[REQUESTS] += usize::from(kind.is_always_answered());
        }
    }

    /// Offers a large body, and describes it in a frame that the caller has to push.
    #[inline(never)]
    pub(super) fn draft_rts<'h>(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        index: OpIndex,
        header: HeaderView<'h>,
        timeout: u64,
    ) -> Result<Option<Draft<'h>>> {
        let is_reply = state.ops[index].opcode == Opcode::Reply;
        let unanswered = &mut self.unanswered[usize::from(is_reply)];
        // Look for room first, so that what is never sent is, as a rule, never offered either.
        if out.draft_with_timeout(header, Rts::len_with(MAX_OFFERS), timeout).is_none() {
            return Ok(None);
        }
        let count = offer_body(state, out, index)?;
        let (op, detail) = state.ops.both(index);
        Ok(out.draft_with_timeout(header, Rts::len_with(count), timeout).inspect(|draft| {
            let len = detail.body.len;
            let is_pushed = count == 0 && self.fragments.push(op.id, len, *unanswered);
            Rts::write(op.id, len, is_pushed, &detail.offers[..count], draft.body);
            *unanswered += 1;
            op.lend();
        }))
    }

    pub(super) fn ask_for_credit(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        if self.outbox.has_any(Queue::ALL_REQUESTS)
            && self.credits == 0
            && !self.has_asked_for_credit
        {
            let backlog = self.outbox.count(Queue::ALL_REQUESTS).into();
            self.has_asked_for_credit =
                out.send(&mut state.rx, FrameKind::WantCredit, backlog, &[]);
            self.has_heard_no = false;
            self.credit_stalls += u64::from(self.has_asked_for_credit);
        }
    }

    /// Whether the peer believes that requests wait for credit, though its lanes have taken them all.
    pub(super) fn asks_in_vain(&self) -> bool {
        self.is_refused_credit() && !self.outbox.has_any(Queue::ALL_REQUESTS)
    }

    /// Cancels a message whose body the peer may be reading; returns whether there was room.
    pub(super) fn send_cancel(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        index: OpIndex,
    ) -> bool {
        let op = &state.ops[index];
        let kind = if op.lent { FrameKind::Cancel } else { FrameKind::Recall };
        let has_left =
            out.send(&mut state.rx, kind, op.id, &[state.ops.detail(index).cause.into()]);
        match (has_left, kind) {
            (false, _) => {}
            (true, FrameKind::Recall) => self.outbox.move_to(&mut state.ops, index, Queue::COPYING),
            (true, _) => self.outbox.remove(&mut state.ops, index),
        }
        has_left
    }

    /// Closes the offers that the peer has let go of.
    pub(super) fn withdraw(
        &mut self,
        ops: &mut OpTable,
        out: &mut FrameWriter<'_>,
        index: OpIndex,
    ) {
        self.fragments.forget(out, index);
        let (op, detail) = ops.both(index);
        op.lent = false;
        for &offer in &detail.offers[..std::mem::take(&mut detail.offer_count)] {
            let progress = out.wire().withdraw(offer, Work::Withdrawal.tag(index, 0));
            op.holds += u32::from(progress != Progress::Done);
        }
        self.outbox.remove(ops, index);
        ops.unhold(index);
    }

    /// Fails an active transfer now. If the peer or NIC has its buffers, it stays `Held`. Returns
    /// whether the peer may have it parked, and has no other way to hear of this.
    pub(super) fn abort(
        &mut self,
        state: &mut ClientState,
        index: OpIndex,
        why: ErrorKind,
    ) -> bool {
        if state.ops[index].awaits_reply {
            self.outbox.forgo_reply(state, index);
        }
        let ops = &mut state.ops;
        let (op, detail) = ops.both(index);
        let never_left = op.waits_to_leave() || op.opcode == Opcode::Expose;
        let may_be_parked =
            matches!(op.opcode, Opcode::Call | Opcode::Send) && op.sent && !never_left;
        detail.cause = why as u8;
        let is_by_reference = std::mem::take(&mut op.by_reference);
        op.holds += u32::from(is_by_reference);
        match op.queue {
            Some(Queue::WITHDRAWALS | Queue::COPYING) => {}
            _ if op.lent && never_left => self.outbox.move_to(ops, index, Queue::WITHDRAWALS),
            _ if op.lent || is_by_reference => self.outbox.move_to(ops, index, Queue::CONTROL),
            _ => self.outbox.remove(ops, index),
        }
        let is_untold = may_be_parked && ops[index].queue != Some(Queue::CONTROL);
        ops.fail(index, why);
        is_untold
    }

    /// An `Answer` or `Taken` for the operation `index`, if that has not ended. Returns whether it
    /// overtook a cancel, which the peer has still to hear.
    pub(super) fn on_answer(
        &mut self,
        ops: &mut OpTable,
        frame: &Frame<'_>,
        index: Option<OpIndex>,
    ) -> Result<bool> {
        let [status, value] = frame.words()?;
        if !self.lanes.release(frame.id) {
            let count = &mut self.unanswered[usize::from(frame.code == FrameKind::Taken as u8)];
            *count = count.checked_sub(1).ok_or_else(|| violation("an answer to nothing"))?;
        }
        // A small operation that timed out is long gone.
        let Some(index) = index else { return Ok(false) };
        let op = &ops[index];
        let (opcode, is_active) = (op.opcode, op.stage == Stage::Active);
        let is_message =
            op.is_transfer() && !matches!(opcode, Opcode::Read | Opcode::Expose | Opcode::Place);
        let is_unsent = !op.sent || (is_active && op.waits_to_leave());
        if !is_message || is_unsent || (opcode == Opcode::Write && !op.lent && op.holds != 0) {
            return Err(violation("an answer to what was not sent"));
        }
        let owes_cancel = opcode == Opcode::Call && op.lent && op.queue == Some(Queue::CONTROL);
        self.outbox.withdraw_soon(ops, index);
        match opcode {
            _ if !is_active => {}
            // Its reply is still to come, or on its way in.
            Opcode::Call => {}
            _ if status != 0 => {
                // The peer refused it whole, so trying again is safe.
                let cause = ErrorKind::from_code(status as u8);
                let reason = match cause {
                    ErrorKind::Closed => Reason::Draining,
                    ErrorKind::Rejected => Reason::BodyDeclined,
                    ErrorKind::Cancelled => Reason::ReceiveDropped,
                    _ => Reason::None,
                };
                // But a flush that the disk failed may have written some, as may a write that a revoke ended.
                (ops[index].sent, ops[index].reason) =
                    (cause == ErrorKind::System || value != 0, reason);
                ops.fail_once_released(index, cause);
            }
            Opcode::CompareSwap | Opcode::FetchAdd => ops.complete_with_value(index, value),
            _ => ops.succeed(index),
        }
        Ok(owes_cancel)
    }
}

/// Returns how many offers there are if they cover the whole body, or else 0.
fn offer_body(state: &mut ClientState, out: &mut FrameWriter<'_>, index: OpIndex) -> Result<usize> {
    let (op, detail) = state.ops.both(index);
    let made = &detail.offers[..detail.offer_count];
    let mut covered: usize = made.iter().map(|offer| offer.len as usize).sum();
    if !op.lent && detail.body.parts() <= MAX_OFFERS && !out.wire().prefers_frames(detail.body.len)
    {
        while covered < detail.body.len && detail.offer_count < MAX_OFFERS {
            let part = state.memories.part_at(&detail.body, covered)?;
            let Some(offer) = out.wire().offer(part, Access { read: true, write: false }) else {
                break;
            };
            detail.offers[detail.offer_count] = offer;
            detail.offer_count += 1;
            covered += part.len();
            op.lend();
        }
    }
    Ok(if covered == detail.body.len { detail.offer_count } else { 0 })
}
