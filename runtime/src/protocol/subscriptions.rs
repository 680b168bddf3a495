//! Multishot operations that only pass news on: of cancelled requests, and of wake-ups.

use super::ops::{OpIndex, OpTable};
use crate::error::ErrorKind;
use crate::layout::{Cqe, Geometry, HeaderView, Kind, Opcode};
use std::collections::VecDeque;

#[derive(Clone, Copy, Default)]
struct Subscription {
    /// Of its operation, which may have ended.
    id: u64,
    /// News found no operation, or no room in its ring.
    is_owed: bool,
}

impl Subscription {
    fn active(&self, ops: &OpTable) -> Option<OpIndex> {
        ops.find_active(self.id)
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
    /// Those that wait for room in its ring: a connection and a request each. It never grows.
    untold: VecDeque<[u64; 2]>,
    /// By ring.
    wakeups: Box<[Subscription]>,
}

impl Subscriptions {
    pub(super) const BYTES_A_SLOT: usize = 16;

    pub(super) fn new(geometry: &Geometry) -> Self {
        Self {
            cancels: Subscription::default(),
            untold: VecDeque::with_capacity(geometry.slots),
            wakeups: vec![Subscription::default(); geometry.rings].into(),
        }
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

    /// Only a server asks for cancels. One that has no receive has paused, and will post another.
    pub(crate) fn server(&self, ops: &OpTable) -> Option<OpIndex> {
        self.cancels.active(ops)
    }

    /// For a dropped ring. A wake-up for the next in its place may have come first, and gone to this one.
    pub(crate) fn abandon(&mut self, ops: &OpTable, ring: u8) {
        let wakeups = &mut self.wakeups[usize::from(ring)];
        wakeups.is_owed |= wakeups.active(ops).is_some();
    }

    /// A `request` of 0 stands for any: the info table says which.
    pub(super) fn tell_of_cancel(&mut self, ops: &mut OpTable, connection: u64, request: u64) {
        if self.untold.len() == self.untold.capacity() {
            self.cancels.is_owed = true;
        } else {
            self.untold.push_back([connection, request]);
        }
        self.tell_of_cancels(ops);
    }

    fn tell_of_cancels(&mut self, ops: &mut OpTable) {
        let Some(op) = self.cancels.active(ops) else { return self.untold.clear() };
        while let Some(&[connection, value]) = self.untold.front()
            && ops.emit(op, Cqe { connection, value, ..Cqe::of(Kind::Value) }, HeaderView::EMPTY)
        {
            self.untold.pop_front();
        }
        self.cancels.catch_up(ops, Kind::Value);
    }

    pub(crate) fn wake(&mut self, ops: &mut OpTable, ring: u8) {
        self.wakeups[usize::from(ring)].tell(ops, Cqe::of(Kind::Done));
    }

    /// For a ring that has room for events again.
    pub(crate) fn catch_up(&mut self, ops: &mut OpTable, ring: u8) {
        self.tell_of_cancels(ops);
        self.wakeups[usize::from(ring)].catch_up(ops, Kind::Done);
    }
}
