//! Multishot operations that only pass news on: of cancelled requests, and of wake-ups.

use super::ops::{OpIndex, OpTable, Stage};
use crate::error::ErrorKind;
use crate::layout::{Cqe, HeaderView, Kind, Opcode};

#[derive(Clone, Copy, Default)]
struct Subscription {
    /// Of its operation, which may have ended.
    id: u64,
    /// News found no operation, or no room in its ring.
    is_owed: bool,
}

impl Subscription {
    fn active(&self, ops: &OpTable) -> Option<OpIndex> {
        ops.find(self.id).filter(|&index| ops[index].stage == Stage::Active)
    }

    fn tell(&mut self, ops: &mut OpTable, news: Cqe) {
        let is_told = self.active(ops).is_some_and(|op| ops.emit(op, news, HeaderView::EMPTY));
        self.is_owed |= !is_told;
    }

    fn catch_up(&mut self, ops: &mut OpTable, kind: Kind) {
        if std::mem::take(&mut self.is_owed) {
            self.tell(ops, Cqe::of(kind));
        }
    }
}

pub(crate) struct Subscriptions {
    cancels: Subscription,
    /// By ring.
    wakeups: Box<[Subscription]>,
}

impl Subscriptions {
    pub(super) fn new(rings: usize) -> Self {
        Self { cancels: Subscription::default(), wakeups: vec![Default::default(); rings].into() }
    }

    /// Starts a `Cancels` or `Wakeups`, unless another is under way.
    pub(crate) fn start(&mut self, ops: &mut OpTable, index: OpIndex) -> Result<(), ErrorKind> {
        let (id, ring) = (ops[index].id, ops[index].ring);
        let subscription = match ops[index].opcode {
            Opcode::Cancels => &mut self.cancels,
            _ => &mut self.wakeups[usize::from(ring)],
        };
        if subscription.active(ops).is_some() {
            return Err(ErrorKind::InvalidInput);
        }
        subscription.id = id;
        self.catch_up(ops, ring);
        Ok(())
    }

    /// A `request` of 0 stands for any: the info table says which.
    pub(super) fn tell_of_cancel(&mut self, ops: &mut OpTable, connection: u64, request: u64) {
        self.cancels.tell(ops, Cqe { connection, value: request, ..Cqe::of(Kind::Value) });
    }

    pub(crate) fn wake(&mut self, ops: &mut OpTable, ring: u8) {
        self.wakeups[usize::from(ring)].tell(ops, Cqe::of(Kind::Done));
    }

    /// For a ring that has room for events again.
    pub(crate) fn catch_up(&mut self, ops: &mut OpTable, ring: u8) {
        self.cancels.catch_up(ops, Kind::Value);
        self.wakeups[usize::from(ring)].catch_up(ops, Kind::Done);
    }
}
