//! A binary heap of deadlines from which any one can be removed, so that it never outgrows the
//! operations.

use crate::sys::NEVER;

const ABSENT: u32 = u32::MAX;

pub(super) struct Deadlines {
    heap: Vec<(u64, u32)>,
    /// Each item's place in the heap.
    places: Box<[u32]>,
}

impl Deadlines {
    pub(super) fn new(items: usize) -> Self {
        Self { heap: Vec::with_capacity(items), places: vec![ABSENT; items].into() }
    }

    #[inline]
    pub(super) fn earliest(&self) -> u64 {
        self.heap.first().map_or(NEVER, |&(due, _)| due)
    }

    pub(super) fn set(&mut self, item: u32, due: u64) {
        self.clear(item);
        self.heap.push((due, item));
        self.settle(self.heap.len() - 1);
    }

    #[inline]
    pub(super) fn clear(&mut self, item: u32) {
        if !self.heap.is_empty() && self.places[item as usize] != ABSENT {
            self.remove(item);
        }
    }

    pub(super) fn pop_due(&mut self, now: u64) -> Option<u32> {
        let &(_, item) = self.heap.first().filter(|&&(due, _)| due <= now)?;
        self.remove(item);
        Some(item)
    }

    fn remove(&mut self, item: u32) {
        let place = std::mem::replace(&mut self.places[item as usize], ABSENT) as usize;
        self.heap.swap_remove(place);
        if place < self.heap.len() {
            self.settle(place);
        }
    }

    /// Moves the entry at `place` up or down to where it belongs.
    fn settle(&mut self, mut place: usize) {
        let entry = self.heap[place];
        loop {
            let parent = place.checked_sub(1).map(|place| place / 2);
            let children = 2 * place + 1..(2 * place + 3).min(self.heap.len());
            let next = parent.filter(|&parent| self.heap[parent].0 > entry.0).or_else(|| {
                let earlier = children.min_by_key(|&child| self.heap[child].0);
                earlier.filter(|&child| self.heap[child].0 < entry.0)
            });
            let Some(next) = next else { break };
            self.heap.swap(place, next);
            self.places[self.heap[place].1 as usize] = place as u32;
            place = next;
        }
        self.places[entry.1 as usize] = place as u32;
    }
}
