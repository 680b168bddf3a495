//! Which connection may next spend the reactor's time on the bytes of large bodies.
//!
//! If each moved a piece in every poll, a small message would wait for as many pieces as there are busy peers. So they
//! share an allowance, and those that find it spent wait in line for the reactor to give them a turn.

use super::ConnIndex;
use super::ready::ReadyQueue;
use crate::wire::PIECE;

/// Bodies that grow piece by piece in turn all end together, and then the two sides take turns to be idle. Sockets
/// do better with single turns, since their buffers fill meanwhile.
const COPIES_IN_A_ROW: u8 = 4;

pub(crate) struct BulkTurns {
    /// The bytes that may still be moved. The last piece may be longer.
    allowance: usize,
    /// All that was ever moved, wrapping.
    pub moved: usize,
    line: ReadyQueue,
    /// The connection whose turn it is.
    holder: Option<ConnIndex>,
    /// The last to have a turn, and how many it has had in a row.
    last: Option<ConnIndex>,
    in_a_row: u8,
}

impl BulkTurns {
    pub(super) fn new(connections: usize) -> Self {
        Self {
            allowance: PIECE,
            moved: 0,
            line: ReadyQueue::new(connections),
            holder: None,
            last: None,
            in_a_row: 0,
        }
    }

    /// Whether the reactor has to give turns, or renew the allowance.
    #[inline]
    pub(crate) fn are_due(&self) -> bool {
        self.is_spent() || !self.line.is_empty()
    }

    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.allowance == 0
    }

    pub(crate) fn waiting(&self) -> usize {
        self.line.len()
    }

    /// One that has only now got a body to move goes before the line, so that a short one is not held up.
    #[inline]
    pub(crate) fn may_move(&self, conn: ConnIndex) -> bool {
        self.holder == Some(conn) || !(self.is_spent() || self.is_waiting(conn))
    }

    #[inline]
    pub(crate) fn is_waiting(&self, conn: ConnIndex) -> bool {
        self.line.contains(conn)
    }

    /// The bytes that a connection may move at one go.
    #[inline]
    pub(super) fn budget(&self, conn: ConnIndex) -> usize {
        if self.may_move(conn) { PIECE } else { 0 }
    }

    #[inline]
    pub(super) fn spend(&mut self, len: usize) {
        self.allowance = self.allowance.saturating_sub(len);
        self.moved = self.moved.wrapping_add(len);
    }

    pub(crate) fn wait(&mut self, conn: ConnIndex) {
        self.line.push(conn);
    }

    /// As [`Self::wait`], for one that copies from its peer's pool.
    pub(super) fn wait_to_copy(&mut self, conn: ConnIndex) {
        if self.holder == Some(conn) && self.in_a_row < COPIES_IN_A_ROW {
            self.line.push_front(conn);
        } else {
            self.line.push(conn);
        }
    }

    /// Ends one turn, and starts the next.
    pub(crate) fn next(&mut self) -> Option<ConnIndex> {
        self.holder = self.line.pop();
        let before = if self.last == self.holder { self.in_a_row } else { 0 };
        (self.last, self.in_a_row) = (self.holder, before.saturating_add(1));
        self.holder
    }

    pub(crate) fn end_turn(&mut self) {
        self.holder = None;
    }

    pub(crate) fn renew(&mut self) {
        self.allowance = PIECE;
    }
}
