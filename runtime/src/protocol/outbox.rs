//! One connection's operations that wait for the link or the peer.

use super::frame::violation;
use super::list::List;
use super::ops::{OpIndex, OpTable};
use super::state::ClientState;
use crate::error::{ErrorKind, Result};
use crate::layout::{Cqe, HeaderView};
use crate::level::FIRST_REPLY;

/// Where an operation stands. Messages that can wait for different things have different queues, so
/// that none is held up by another's want.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Queue(u8);

impl Queue {
    /// Replies that go in the frame or by reference. Those by rendezvous follow, by level.
    pub(super) const REPLIES: Self = Self(0);
    /// Small calls, by level, and then large ones.
    const CALLS: Self = Self(4);
    pub(super) const ONE_WAY: Self = Self(14);
    /// Writes and atomics that the peer's reactor does.
    pub(super) const REMOTE: Self = Self(15);
    /// Reads, and writes that the NIC does.
    pub(super) const ONE_SIDED: Self = Self(16);
    /// Flushes that wait for the writes before them.
    pub(super) const FLUSHES: Self = Self(17);
    /// Grants, revokes, and cancels of messages whose bodies the peer may be reading.
    pub(super) const CONTROL: Self = Self(18);
    /// The peer has let go, and the offers are to be withdrawn.
    pub(super) const WITHDRAWALS: Self = Self(19);
    /// What a `Copied` frame will count.
    pub(super) const COPYING: Self = Self(20);

    /// Sets of the queues of messages.
    pub(super) const ALL_CALLS: u32 = Self::ONE_WAY.bit() - Self::CALLS.bit();
    pub(super) const ALL_REQUESTS: u32 = Self::ONE_SIDED.bit() - Self::CALLS.bit();
    pub(super) const ALL_MESSAGES: u32 = Self::ONE_SIDED.bit() - 1;

    pub(super) fn large_replies(level: u8) -> Self {
        Self(Self::REPLIES.0 + 1 + level - FIRST_REPLY)
    }

    pub(super) fn calls(level: u8, is_large: bool) -> Self {
        Self(Self::CALLS.0 + 2 * level + u8::from(is_large))
    }

    pub(super) const fn bit(self) -> u32 {
        1 << self.0
    }

    pub(super) fn is_for_unsent(self) -> bool {
        self.0 <= Self::FLUSHES.0
    }
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Outbox {
    /// Calls that have left and have not ended.
    pub calls: u32,
    /// A bit for each queue that is not empty.
    occupied: u32,
    /// Of the calls, those that have no receive buffer set aside.
    pub unpromised: u32,
    /// Reads that have started.
    pub reads: u32,
    /// Tells which of two operations was queued first.
    turn: u32,
    queues: [List; Queue::COPYING.0 as usize + 1],
}

impl Outbox {
    /// Whether any of a set of queues has an operation.
    #[inline]
    pub(super) fn has_any(&self, queues: u32) -> bool {
        self.occupied & queues != 0
    }

    /// Whether any operation waits for this side, rather than for the peer to copy.
    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        self.has_any(Queue::COPYING.bit() - 1)
    }

    pub(super) fn count(&self, queues: u32) -> u32 {
        self.among(queues).map(|queue| queue.len).sum()
    }

    fn among(&self, queues: u32) -> impl Iterator<Item = &List> {
        let any = |bits: u32| (bits != 0).then_some(bits);
        std::iter::successors(any(self.occupied & queues), move |bits| any(bits & (bits - 1)))
            .map(|bits| &self.queues[bits.trailing_zeros() as usize])
    }

    pub(super) fn front(&self, queue: Queue) -> Option<OpIndex> {
        self.queues[usize::from(queue.0)].front()
    }

    /// The operation that has waited longest in any of a set of queues.
    pub(super) fn oldest(&self, ops: &OpTable, queues: u32) -> Option<OpIndex> {
        let firsts = self.among(queues).filter_map(List::front);
        firsts.max_by_key(|&index| self.turn.wrapping_sub(ops[index].turn))
    }

    #[inline]
    pub(super) fn push(&mut self, ops: &mut OpTable, index: OpIndex, queue: Queue) {
        self.turn = self.turn.wrapping_add(1);
        (ops[index].queue, ops[index].turn) = (Some(queue), self.turn);
        self.queues[usize::from(queue.0)].push(&mut ops.links, index);
        self.occupied |= queue.bit();
    }

    /// Undoes the removal of a queue's first.
    pub(super) fn put_back(&mut self, ops: &mut OpTable, index: OpIndex, queue: Queue) {
        ops[index].queue = Some(queue);
        self.queues[usize::from(queue.0)].push_front(&mut ops.links, index);
        self.occupied |= queue.bit();
    }

    /// Takes an operation out of whichever queue it is in, if any.
    pub(super) fn remove(&mut self, ops: &mut OpTable, index: OpIndex) {
        if let Some(queue) = ops[index].queue.take() {
            let list = &mut self.queues[usize::from(queue.0)];
            list.remove(&mut ops.links, index);
            self.occupied &= if list.len == 0 { !queue.bit() } else { u32::MAX };
        }
    }

    pub(super) fn move_to(&mut self, ops: &mut OpTable, index: OpIndex, queue: Queue) {
        self.remove(ops, index);
        self.push(ops, index, queue);
    }

    /// Whether a receive buffer can be set aside for one more call's reply, if `promised` have one.
    #[inline]
    pub(super) fn can_promise(state: &ClientState, promised: u32) -> bool {
        state.rx.reply_promises != 0 && promised < state.limits.max_promises
    }

    /// A call no longer awaits its reply. Returns whether it had a buffer set aside, which is now the
    /// caller's to account for.
    #[inline(always)]
    pub(super) fn stop_awaiting(&mut self, ops: &mut OpTable, call: OpIndex) -> bool {
        let op = &mut ops[call];
        op.awaits_reply = false;
        if op.is_unpromised {
            std::hint::cold_path();
            (op.is_unpromised, self.unpromised) = (false, self.unpromised - 1);
            return false;
        }
        true
    }

    /// A call will have no reply.
    pub(super) fn forgo_reply(&mut self, state: &mut ClientState, call: OpIndex) {
        self.calls -= 1;
        state.rx.reply_promises += usize::from(self.stop_awaiting(&mut state.ops, call));
    }

    /// The peer has let go of whatever the operation lent it. Withdrawing needs the link, which is
    /// not at hand while frames arrive.
    #[inline]
    pub(super) fn withdraw_soon(&mut self, ops: &mut OpTable, index: OpIndex) {
        if ops[index].lent {
            std::hint::cold_path();
            self.move_to(ops, index, Queue::WITHDRAWALS);
        }
    }

    /// A reply says that the request was taken, even if it passed the `Answer`.
    #[inline(always)]
    pub(super) fn complete_call(
        &mut self,
        ops: &mut OpTable,
        call: OpIndex,
        cqe: Cqe,
        header: HeaderView<'_>,
    ) {
        self.withdraw_soon(ops, call);
        ops.complete(call, cqe, header);
    }

    /// Fails an operation that the peer has finished with, once its buffers can go back with it.
    pub(super) fn fail_answered(&mut self, ops: &mut OpTable, index: OpIndex, kind: ErrorKind) {
        self.withdraw_soon(ops, index);
        ops.fail_once_released(index, kind);
    }

    /// The peer has read the oldest `count` of the bodies that wait for that.
    pub(super) fn on_copied(&mut self, ops: &mut OpTable, count: u64) -> Result<()> {
        for _ in 0..count {
            let index = self.front(Queue::COPYING).ok_or_else(|| violation("a copy of nothing"))?;
            self.remove(ops, index);
            ops.unhold_and_succeed(index);
        }
        Ok(())
    }

    /// The link is gone, and with it every hold on the operation's buffers.
    pub(super) fn let_go(&mut self, ops: &mut OpTable, index: OpIndex) {
        self.remove(ops, index);
        let (op, detail) = ops.both(index);
        (op.lent, op.by_reference, detail.offer_count) = (false, false, 0);
        if op.holds != 0 {
            op.holds = 1;
            ops.unhold(index);
        }
    }
}
