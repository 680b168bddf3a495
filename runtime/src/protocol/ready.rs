//! Which connections have something to do, and what the others wait for.

use super::ConnIndex;
use super::bulk_turns::BulkTurns;
use std::collections::VecDeque;
use std::mem;

/// A queue of connections in which none stands twice, so that it never grows.
pub(crate) struct ReadyQueue {
    queue: VecDeque<ConnIndex>,
    is_queued: Box<[bool]>,
}

impl ReadyQueue {
    pub(crate) fn new(connections: usize) -> Self {
        Self {
            queue: VecDeque::with_capacity(connections),
            is_queued: vec![false; connections].into(),
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, conn: ConnIndex) {
        if !mem::replace(&mut self.is_queued[usize::from(conn)], true) {
            self.queue.push_back(conn);
        }
    }

    pub(crate) fn push_front(&mut self, conn: ConnIndex) {
        if !mem::replace(&mut self.is_queued[usize::from(conn)], true) {
            self.queue.push_front(conn);
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<ConnIndex> {
        let conn = self.queue.pop_front()?;
        self.is_queued[usize::from(conn)] = false;
        Some(conn)
    }

    /// Returns whether it was there.
    pub(crate) fn remove(&mut self, conn: ConnIndex) -> bool {
        let was_queued = mem::take(&mut self.is_queued[usize::from(conn)]);
        if was_queued {
            self.queue.iter().position(|&queued| queued == conn).map(|at| self.queue.remove(at));
        }
        was_queued
    }

    pub(crate) fn remove_at(&mut self, nth: usize) -> Option<ConnIndex> {
        self.queue.remove(nth).inspect(|&conn| self.is_queued[usize::from(conn)] = false)
    }

    pub(crate) fn contains(&self, conn: ConnIndex) -> bool {
        self.is_queued[usize::from(conn)]
    }

    pub(super) fn get(&self, nth: usize) -> Option<ConnIndex> {
        self.queue.get(nth).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = ConnIndex> {
        self.queue.iter().copied()
    }

    pub(crate) fn front(&self) -> Option<ConnIndex> {
        self.queue.front().copied()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

pub(crate) struct Schedule {
    /// Connections that may have something to send or deliver.
    pub due: ReadyQueue,
    /// Those that a tick has given something to send, such as a keepalive. A poll serves only one, since
    /// each may cost a system call that all other work would wait for.
    pub after_tick: ReadyQueue,
    pub bulk: BulkTurns,
    /// Those that wait for a receive or for room for events, in turn.
    for_application: ReadyQueue,
    /// For each of those, a bit for each ring that had no room.
    full_rings: Box<[u128]>,
    /// Those that wait for a small buffer to lend to their peer.
    pub(super) to_lend: ReadyQueue,
}

impl Schedule {
    pub(super) fn new(connections: usize) -> Self {
        let [due, after_tick, for_application, to_lend] = [connections; 4].map(ReadyQueue::new);
        let (bulk, full_rings) = (BulkTurns::new(connections), vec![0; connections].into());
        Self { due, after_tick, bulk, for_application, full_rings, to_lend }
    }

    /// Whether any is due, or would be if there were small buffers or it were its turn.
    #[inline]
    pub(crate) fn has_any(&self) -> bool {
        self.due.len() | self.to_lend.len() | self.bulk.waiting() != 0
    }

    /// Makes up to `count` of those `after_tick` due.
    #[inline]
    pub(crate) fn release(&mut self, count: usize) {
        for conn in std::iter::from_fn(|| self.after_tick.pop()).take(count) {
            self.due.push(conn);
        }
    }

    /// It waits for room in `full_ring`, or else for a receive.
    pub(crate) fn await_application(&mut self, conn: ConnIndex, full_ring: Option<u8>) {
        self.for_application.push(conn);
        self.full_rings[usize::from(conn)] |= full_ring.map_or(0, |ring| 1 << ring);
    }

    /// Takes the connection that has waited longest for room in `ring`. None of the first `passed` does.
    pub(crate) fn next_for_ring(&mut self, ring: u8, passed: &mut usize) -> Option<ConnIndex> {
        loop {
            let conn = self.for_application.get(*passed)?;
            let rings = &mut self.full_rings[usize::from(conn)];
            if *rings >> ring & 1 == 1 {
                *rings = 0;
                return self.for_application.remove_at(*passed);
            }
            *passed += 1;
        }
    }

    /// For when the client's receive has changed, or a listen has ended.
    pub(crate) fn application_is_ready(&mut self) {
        while let Some(conn) = self.for_application.pop() {
            self.full_rings[usize::from(conn)] = 0;
            self.due.push(conn);
        }
    }
}
