//! One connection's operations that wait for the link or the peer.

use super::ConnIndex;
use super::frame::violation;
use super::list::List;
use super::ops::{OpIndex, OpTable, Queue};
use super::state::ClientState;
use crate::error::{ErrorKind, Result};
use crate::layout::{Cqe, HeaderView};

#[derive(Default)]
#[repr(C)]
pub(super) struct Outbox {
    /// Calls and reads that have a receive buffer set aside.
    pub calls: usize,
    queues: [List; 6],
}

impl Outbox {
    #[inline]
    pub(super) fn len(&self, queue: Queue) -> u32 {
        self.queues[queue as usize].len
    }

    pub(super) fn front(&self, queue: Queue) -> Option<OpIndex> {
        self.queues[queue as usize].front()
    }

    /// The operations that wait for this side, rather than for the peer to copy.
    pub(super) fn queued(&self) -> u32 {
        self.queues[..Queue::Copying as usize].iter().map(|queue| queue.len).sum()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queued() + self.len(Queue::Copying) == 0 && self.calls == 0
    }

    pub(super) fn push(&mut self, ops: &mut OpTable, index: OpIndex, queue: Queue) {
        ops[index].queue = Some(queue);
        self.queues[queue as usize].push(&mut ops.links, index);
    }

    /// Undoes the removal of a queue's first.
    pub(super) fn put_back(&mut self, ops: &mut OpTable, index: OpIndex, queue: Queue) {
        ops[index].queue = Some(queue);
        self.queues[queue as usize].push_front(&mut ops.links, index);
    }

    /// Takes an operation out of whichever queue it is in, if any.
    pub(super) fn remove(&mut self, ops: &mut OpTable, index: OpIndex) {
        if let Some(queue) = ops[index].queue.take() {
            self.queues[queue as usize].remove(&mut ops.links, index);
        }
    }

    pub(super) fn move_to(&mut self, ops: &mut OpTable, index: OpIndex, queue: Queue) {
        self.remove(ops, index);
        self.push(ops, index, queue);
    }

    /// Whether a receive buffer can be set aside for one more call or read.
    #[inline]
    pub(super) fn can_call(&self, state: &mut ClientState, conn: ConnIndex) -> bool {
        if state.rx.reply_promises == 0 {
            std::hint::cold_path();
            state.schedule.to_call.push(conn);
            return false;
        }
        self.calls < state.limits.max_calls
    }

    #[inline]
    pub(super) fn count_call(&mut self, state: &mut ClientState) {
        self.calls += 1;
        state.rx.reply_promises -= 1;
    }

    /// The peer has let go of whatever the operation lent it. Withdrawing needs the link, which is
    /// not at hand while frames arrive.
    #[inline]
    pub(super) fn withdraw_soon(&mut self, ops: &mut OpTable, index: OpIndex) {
        if ops[index].lent {
            std::hint::cold_path();
            self.move_to(ops, index, Queue::Withdrawals);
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
            let index = self.front(Queue::Copying).ok_or_else(|| violation("a copy of nothing"))?;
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
