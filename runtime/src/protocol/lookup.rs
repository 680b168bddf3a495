//! Finding operations by `user_data` or connection, at a cost in proportion to what is found.
//!
//! Most operations are never looked for, so starting one only notes that its slot has changed. The
//! lists are brought up to date by the next search.

use super::ConnIndex;
use super::list::{Lists, NOWHERE};
use super::ops::{Op, OpIndex, Stage};
use std::hash::{BuildHasher, RandomState};

pub(super) struct Lookup {
    /// Slots that have had a new operation since the last search.
    changed: Vec<OpIndex>,
    by_user_data: Lists,
    by_connection: Lists,
    /// Random, so that no choice of `user_data` makes one list long.
    hasher: RandomState,
}

impl Lookup {
    pub(super) const BYTES_EACH: usize = 32;

    pub(super) fn new(ops: usize, connections: usize) -> Self {
        Self {
            changed: Vec::with_capacity(ops),
            by_user_data: Lists::new(ops.div_ceil(4), ops),
            by_connection: Lists::new(connections, ops),
            hasher: RandomState::new(),
        }
    }

    pub(super) fn note_change(&mut self, index: OpIndex) {
        self.changed.push(index);
    }

    fn bucket(&self, ring: u8, user_data: u64) -> u32 {
        (self.hasher.hash_one((ring, user_data)) % self.by_user_data.len() as u64) as u32
    }

    fn catch_up(&mut self, ops: &mut [Op]) {
        for nth in 0..self.changed.len() {
            let (index, op) = (self.changed[nth], &mut ops[self.changed[nth] as usize]);
            op.has_changed = false;
            self.by_user_data.file(index, self.bucket(op.ring, op.user_data));
            let conn = if op.is_transfer() { (op.connection as ConnIndex).into() } else { NOWHERE };
            self.by_connection.file(index, conn);
        }
        self.changed.clear();
    }

    /// Adds a ring's active operations with this `user_data` to `found`.
    pub(super) fn with_user_data(
        &mut self,
        ops: &mut [Op],
        (ring, user_data): (u8, u64),
        found: &mut Vec<OpIndex>,
    ) {
        self.catch_up(ops);
        self.by_user_data.sift(self.bucket(ring, user_data), |index| {
            let op = &ops[index as usize];
            let is_active = op.stage == Stage::Active;
            if is_active && (op.ring, op.user_data) == (ring, user_data) {
                found.push(index);
            }
            is_active
        });
    }

    /// These operations are no longer found by their `user_data`.
    pub(super) fn forget_user_data(
        &mut self,
        ops: &mut [Op],
        indexes: impl Iterator<Item = OpIndex>,
    ) {
        self.catch_up(ops);
        indexes.for_each(|index| self.by_user_data.file(index, NOWHERE));
    }

    /// Adds a connection's transfers, in any stage but `Free`, to `found`.
    pub(super) fn transfers_on(&mut self, ops: &mut [Op], handle: u64, found: &mut Vec<OpIndex>) {
        self.catch_up(ops);
        self.by_connection.sift((handle as ConnIndex).into(), |index| {
            let op = &ops[index as usize];
            let is_ours = op.stage != Stage::Free && op.connection == handle;
            if is_ours {
                found.push(index);
            }
            is_ours
        });
    }
}
