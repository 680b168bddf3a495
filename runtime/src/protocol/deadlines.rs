//! The operations' deadlines. Most never pass, so setting one is three stores and forgetting one
//! costs nothing: which of them still count is asked only when their time comes.

use crate::sys::NEVER;
use std::cmp::Reverse;

const BLOCK: usize = 64;

pub(super) struct Deadlines {
    due: Box<[u64]>,
    /// No deadline of a block, or of any, is before these.
    earliest_in: Box<[u64]>,
    earliest: u64,
    /// Those that were found to have passed, the earliest last.
    passed: Vec<u32>,
}

impl Deadlines {
    pub(super) fn new(items: usize) -> Self {
        Self {
            due: vec![NEVER; items].into(),
            earliest_in: vec![NEVER; items.div_ceil(BLOCK)].into(),
            earliest: NEVER,
            passed: Vec::with_capacity(items),
        }
    }

    /// It may be that of an item that no longer counts.
    #[inline]
    pub(super) fn earliest(&self) -> u64 {
        self.earliest
    }

    pub(super) fn of(&self, item: u32) -> u64 {
        self.due[item as usize]
    }

    #[inline]
    pub(super) fn set(&mut self, item: u32, due: u64) {
        self.due[item as usize] = due;
        let block = &mut self.earliest_in[item as usize / BLOCK];
        *block = due.min(*block);
        self.earliest = due.min(self.earliest);
    }

    /// The caller goes on until there is none.
    pub(super) fn pop_due(&mut self, now: u64, counts: impl Fn(u32) -> bool) -> Option<u32> {
        if self.passed.is_empty() && self.earliest <= now {
            self.collect(now, &counts);
        }
        // Ending one item may end others, or put their deadlines off.
        let is_due = |&item: &u32| counts(item) && self.due[item as usize] <= now;
        let item = std::iter::from_fn(|| self.passed.pop()).find(is_due)?;
        self.due[item as usize] = NEVER;
        Some(item)
    }

    fn collect(&mut self, now: u64, counts: impl Fn(u32) -> bool) {
        let blocks = self.earliest_in.iter_mut().zip(self.due.chunks(BLOCK)).enumerate();
        for (block, (earliest, dues)) in blocks.filter(|(_, (earliest, _))| **earliest <= now) {
            *earliest = NEVER;
            for (item, &due) in
                ((block * BLOCK) as u32..).zip(dues).filter(|&(item, _)| counts(item))
            {
                if due <= now { self.passed.push(item) } else { *earliest = due.min(*earliest) }
            }
        }
        self.earliest = self.earliest_in.iter().copied().fold(NEVER, u64::min);
        self.passed.sort_unstable_by_key(|&item| Reverse((self.due[item as usize], item)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn those_that_count_pass_once_on_time_and_in_order(
            steps in prop::collection::vec((0..4_u8, 0..200_u32, 0..50_u64), 0..400),
        ) {
            let (mut deadlines, mut model, mut now) = (Deadlines::new(200), BTreeMap::new(), 0);
            for (action, item, time) in steps {
                match action {
                    0 => _ = model.remove(&item),
                    1 => {
                        now += time / 4;
                        let next = || deadlines.pop_due(now, |item| model.contains_key(&item));
                        let found: Vec<u32> = std::iter::from_fn(next).collect();
                        let mut passed: Vec<_> = model.extract_if(.., |_, due| *due <= now).collect();
                        passed.sort_by_key(|&(item, due)| (due, item));
                        prop_assert_eq!(found, Vec::from_iter(passed.iter().map(|pair| pair.0)));
                        prop_assert!(deadlines.earliest() > now);
                    }
                    _ => {
                        deadlines.set(item, now + time);
                        model.insert(item, now + time);
                    }
                }
                prop_assert!(model.values().all(|&due| deadlines.earliest() <= due));
            }
        }
    }
}
