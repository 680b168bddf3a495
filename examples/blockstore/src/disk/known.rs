//! The checksums that the gateway knows to be right. A read that matches them is right too,
//! whichever node it came from and whatever has happened there.

use crate::block::{BLOCK, BLOCKS, Sum, UNKNOWN, ZEROS};
use crate::record::OBJECT;
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::time::Instant;

/// 128 MiB of checksums, for 64 GiB of the disk. Others are asked of the nodes again.
const MAX_TABLES: usize = 16_384;

#[derive(Default)]
pub(super) struct Known {
    tables: HashMap<u64, Vec<Sum>>,
    oldest_first: VecDeque<u64>,
    /// Objects that may have been written, and whether it is certain that no other has.
    pub written: BTreeSet<u64>,
    pub has_listed_all: bool,
    /// Objects with a write that was given up, and may yet reach a node.
    pub abandoned: HashSet<u64>,
    /// Blocks with a write that no replica has kept. Their objects stay ragged, so that no flush vouches for it.
    pub vanished: BTreeSet<u64>,
    /// Objects that some replica may not have right.
    pub ragged: BTreeSet<u64>,
    /// When settling an object last left some of its blocks unknown.
    unsettled: HashMap<u64, Instant>,
}

impl Known {
    /// The range is whole blocks of one object.
    pub(super) fn get(&self, range: &Range<u64>) -> Vec<Sum> {
        let (object, blocks) = locate(range);
        match self.tables.get(&object) {
            Some(table) => table[blocks].to_vec(),
            None => vec![self.fallback(object); blocks.len()],
        }
    }

    pub(super) fn set(&mut self, range: &Range<u64>, sums: &[Sum]) {
        let (object, blocks) = locate(range);
        if !self.tables.contains_key(&object) {
            // A sweep with too few nodes would push out all that reads from the rest depend on.
            if !self.is_unwritten(object) && sums.iter().all(|&sum| sum == UNKNOWN) {
                self.written.insert(object);
                return;
            }
            if self.tables.len() == MAX_TABLES
                && let Some(oldest) = self.oldest_first.pop_front()
            {
                self.tables.remove(&oldest);
            }
            self.tables.insert(object, vec![self.fallback(object); BLOCKS]);
            self.oldest_first.push_back(object);
            self.written.insert(object);
        }
        self.tables.entry(object).and_modify(|table| table[blocks].copy_from_slice(sums));
    }

    /// A node may list the object before the write has ended, and the rest of it is zeros all the same.
    pub(super) fn expect_write(&mut self, object: u64) {
        if self.is_unwritten(object) {
            self.set(&(object * OBJECT..object * OBJECT + BLOCK), &[*ZEROS]);
        }
    }

    pub(super) fn note_settled(&mut self, object: u64, sums: &[Sum]) {
        match sums.contains(&UNKNOWN) {
            true => self.unsettled.insert(object, Instant::now()),
            false => self.unsettled.remove(&object),
        };
        self.set(&(object * OBJECT..(object + 1) * OBJECT), sums);
    }

    pub(super) fn has_failed_since(&self, object: u64, since: Instant) -> bool {
        self.unsettled.get(&object).is_some_and(|&at| at >= since)
    }

    pub(super) fn is_unwritten(&self, object: u64) -> bool {
        self.has_listed_all && !self.written.contains(&object)
    }

    fn fallback(&self, object: u64) -> Sum {
        if self.is_unwritten(object) { *ZEROS } else { UNKNOWN }
    }
}

fn locate(range: &Range<u64>) -> (u64, Range<usize>) {
    let first = (range.start % OBJECT / BLOCK) as usize;
    (range.start / OBJECT, first..first + ((range.end - range.start) / BLOCK) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_that_is_listed_during_its_first_write_is_still_known() {
        let mut known = Known { has_listed_all: true, ..Known::default() };
        known.expect_write(0);
        known.written.insert(0);
        known.set(&(0..BLOCK), &[7]);
        assert_eq!(known.get(&(0..2 * BLOCK)), [7, *ZEROS]);
    }

    #[test]
    fn a_table_that_is_dropped_becomes_unknown_and_not_zeros() {
        let mut known = Known { has_listed_all: true, ..Known::default() };
        let block = |object: usize| object as u64 * OBJECT..object as u64 * OBJECT + BLOCK;
        (0..=MAX_TABLES).for_each(|object| known.set(&block(object), &[7]));
        known.set(&block(0), &[UNKNOWN]);
        let found = [0, 1, MAX_TABLES + 1].map(|object| known.get(&block(object))[0]);
        assert_eq!((found, known.tables.len()), ([UNKNOWN, 7, *ZEROS], MAX_TABLES));
    }
}
