//! The regions that one side has exposed on one connection.

use super::ops::{OpIndex, Ops};
use crate::error::ErrorKind;
use crate::layout::{Opcode, rights};
use crate::memory::Span;
use std::sync::atomic::Ordering::SeqCst;

/// A handle is a serial number above this many bits of table index.
const INDEX_BITS: u32 = 12;

pub(super) fn table_index(handle: u64) -> usize {
    (handle & ((1 << INDEX_BITS) - 1)) as usize
}

/// The check that both ends make of a one-sided operation.
pub(super) fn check_access(
    granted: u8,
    size: usize,
    right: u8,
    offset: u64,
    len: usize,
) -> Result<(), ErrorKind> {
    if granted & right == 0 {
        return Err(ErrorKind::AccessDenied);
    }
    let is_inside = offset.checked_add(len as u64).is_some_and(|end| end <= size as u64);
    let is_aligned = right != rights::ATOMIC || offset.is_multiple_of(8);
    if is_inside && is_aligned { Ok(()) } else { Err(ErrorKind::OutOfRange) }
}

/// Each entry is an `Expose` operation, with its rights in `argument` and its handle in `operand`.
pub(super) struct Exposures(Box<[OpIndex]>);

const VACANT: OpIndex = OpIndex::MAX;

impl Exposures {
    pub(super) fn new(max_regions: usize) -> Self {
        Self(vec![VACANT; max_regions].into())
    }

    /// Gives the operation its handle, if one of the first `limit` entries is free.
    pub(super) fn insert(&mut self, ops: &mut Ops, op: OpIndex, serial: u64, limit: usize) -> bool {
        let Some(index) = self.0.iter().take(limit).position(|&op| op == VACANT) else {
            return false;
        };
        self.0[index] = op;
        ops[op].operand = serial << INDEX_BITS | index as u64;
        true
    }

    pub(super) fn remove(&mut self, handle: u64) {
        self.0[table_index(handle)] = VACANT;
    }

    pub(super) fn find(&self, ops: &Ops, handle: u64) -> Option<OpIndex> {
        self.0
            .get(table_index(handle))
            .copied()
            .filter(|&op| op != VACANT && ops[op].operand == handle && ops[op].lent)
    }

    pub(super) fn access(
        &self,
        ops: &Ops,
        [handle, offset]: [u64; 2],
        len: usize,
        right: u8,
    ) -> Result<(OpIndex, Span), ErrorKind> {
        let op = self.find(ops, handle).ok_or(ErrorKind::UnknownRegion)?;
        let region = ops[op].body.contiguous().ok_or(ErrorKind::UnknownRegion)?;
        check_access(ops[op].argument as u8, region.len(), right, offset, len)?;
        Ok((op, region.cut(offset as usize, len)))
    }

    /// `words` are the handle, the offset and the two operands. Returns the word as it was.
    pub(super) fn atomic(
        &self,
        ops: &Ops,
        opcode: Opcode,
        words: &[u64],
    ) -> Result<u64, ErrorKind> {
        let (_, span) = self.access(ops, [words[0], words[1]], 8, rights::ATOMIC)?;
        let word = span.try_atomic(0).ok_or(ErrorKind::OutOfRange)?;
        // SeqCst: applications build locks from these, and cannot choose an ordering.
        Ok(match opcode {
            Opcode::FetchAdd => word.fetch_add(words[2], SeqCst),
            _ => word
                .compare_exchange(words[2], words[3], SeqCst, SeqCst)
                .unwrap_or_else(|seen| seen),
        })
    }
}
