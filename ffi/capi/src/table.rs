//! A lock-free table of values under numbers that go stale. Cells never move and are never freed,
//! so any number can be checked; the table allocates only to pass its high-water mark.

use std::cell::UnsafeCell;
use std::hint::cold_path;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Chunk `n` has the `2^n` cells whose indexes have bit `n` as their highest. Index 0 means none.
const CHUNKS: usize = 32;
/// The cells below this index lie in the table itself, so that a ring's calls follow no pointer.
const NEAR: usize = 16;
/// A key is the table's tag in 4 bits, a generation in 28, and an index in 32.
const TAG_SHIFT: u32 = 60;
const GENERATION: u64 = 1 << 32;
const GENERATIONS: u64 = (1 << TAG_SHIFT) - GENERATION;

pub(crate) struct Table<T> {
    tag: u64,
    near: [Cell<T>; NEAR],
    chunks: [OnceLock<Box<[Cell<T>]>>; CHUNKS],
    /// The top of the stack of free cells: its index, under a count of changes that defeats ABA.
    free: AtomicU64,
    made: AtomicU32,
}

/// Aligned so that threads with neighbouring cells share no cache line.
#[repr(C, align(64))]
struct Cell<T> {
    value: UnsafeCell<MaybeUninit<T>>,
    /// The key of a cell that is in use. A free cell keeps only its generation.
    key: AtomicU64,
    next_free: AtomicU32,
}

// SAFETY: values move between threads, and `get` leaves the right to share one to its caller.
unsafe impl<T: Send> Sync for Cell<T> {}

impl<T> Cell<T> {
    const fn empty() -> Self {
        let value = UnsafeCell::new(MaybeUninit::uninit());
        Self { key: AtomicU64::new(0), next_free: AtomicU32::new(0), value }
    }

    #[inline(always)]
    fn holds(&self, key: u64) -> bool {
        // Acquire: pairs with `insert`.
        self.key.load(Acquire) == key
    }
}

impl<T> Table<T> {
    /// Tables with different tags, from 1 to 15, refuse each other's keys.
    pub(crate) const fn new(tag: u64) -> Self {
        let mut near = [const { Cell::empty() }; NEAR];
        // Cell 0 is never used. No key that leads to it is odd, so null finds nothing.
        near[0].key = AtomicU64::new(1);
        Self {
            tag: tag << TAG_SHIFT,
            near,
            chunks: [const { OnceLock::new() }; CHUNKS],
            free: AtomicU64::new(0),
            made: AtomicU32::new(0),
        }
    }

    #[inline(always)]
    pub(crate) fn insert(&self, value: T) -> u64 {
        // It would otherwise have to lie in memory, for a panic to drop.
        let value = ManuallyDrop::new(value);
        let (index, cell) = self.pop_free().unwrap_or_else(|| self.grow());
        // SAFETY: the cell is free, and this thread alone has taken it.
        unsafe { (*cell.value.get()).write(ManuallyDrop::into_inner(value)) };
        // Relaxed: taking the cell ordered this after its last change.
        let key = self.tag | cell.key.load(Relaxed) | u64::from(index);
        // Release: whoever finds the key finds the value.
        cell.key.store(key, Release);
        key
    }

    /// Points at the value, until it is removed.
    #[inline(always)]
    pub(crate) fn get(&self, key: u64) -> Option<NonNull<T>> {
        // A whole key matches no cell but its own, so the index needs no check here.
        let mut cell = &self.near[key as usize % NEAR];
        if !cell.holds(key) {
            cold_path();
            cell = self.find_far(key)?;
        }
        Some(NonNull::from(&cell.value).cast())
    }

    #[cold]
    #[inline(never)]
    fn find_far(&self, key: u64) -> Option<&Cell<T>> {
        self.cell(key as u32).filter(|cell| cell.holds(key))
    }

    /// Of several threads that remove one key, one gets the value.
    #[inline(always)]
    pub(crate) fn remove(&self, key: u64) -> Option<T> {
        let cell = self.cell(key as u32)?;
        // Acquire: pairs with `insert`. A free cell cannot match: it has index 0.
        let next = key.wrapping_add(GENERATION) & GENERATIONS;
        cell.key.compare_exchange(key, next, Acquire, Relaxed).ok()?;
        // SAFETY: the cell was in use, and the exchange made it this thread's.
        let value = unsafe { (*cell.value.get()).assume_init_read() };
        // Release: the value is out, and the link in, before the cell is taken again.
        _ = self.free.fetch_update(Release, Relaxed, |top| {
            cell.next_free.store(top as u32, Relaxed);
            Some(replace_top(top, key as u32))
        });
        Some(value)
    }

    #[inline(always)]
    fn cell(&self, index: u32) -> Option<&Cell<T>> {
        if (1..NEAR).contains(&(index as usize)) {
            return Some(&self.near[index as usize]);
        }
        let chunk = index.checked_ilog2()?;
        self.chunks[chunk as usize].get()?.get((index ^ 1 << chunk) as usize)
    }

    fn pop_free(&self) -> Option<(u32, &Cell<T>)> {
        // Acquire: pairs with `remove`. A stale link is harmless, since the exchange then fails.
        let pop = |top| Some(replace_top(top, self.cell(top as u32)?.next_free.load(Relaxed)));
        let index = self.free.fetch_update(Acquire, Acquire, pop).ok()? as u32;
        Some((index, self.cell(index)?))
    }

    #[cold]
    fn grow(&self) -> (u32, &Cell<T>) {
        // Relaxed: only hands out distinct numbers. Memory runs out long before they do.
        let index = self.made.fetch_add(1, Relaxed) + 1;
        if index as usize >= NEAR {
            let chunk = index.ilog2();
            self.chunks[chunk as usize]
                .get_or_init(|| (0..1_u32 << chunk).map(|_| Cell::empty()).collect());
        }
        (index, self.cell(index).expect("its chunk is there"))
    }
}

fn replace_top(top: u64, index: u32) -> u64 {
    (top >> 32).wrapping_add(1) << 32 | u64::from(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_foreign_and_made_up_keys_find_nothing() {
        let (table, other) = (Table::new(1), Table::new(2));
        let (stale, foreign) = (table.insert(7), other.insert(8));
        assert_eq!(table.remove(stale), Some(7));
        let fresh = table.insert(9);
        assert_eq!(fresh as u32, stale as u32, "the cell is used again");
        for key in [stale, foreign, 0, 1, u64::MAX, fresh + 1, fresh + NEAR as u64, GENERATION] {
            assert!(table.get(key).is_none() && table.remove(key).is_none(), "{key:#x}");
        }
        assert_eq!(table.remove(fresh), Some(9));
    }

    #[test]
    fn values_are_found_near_and_far() {
        let table = Table::new(1);
        let keys: Vec<u64> = (0..10 * NEAR).map(|value| table.insert(value)).collect();
        for (value, key) in keys.into_iter().enumerate() {
            assert_eq!(table.remove(key), Some(value));
        }
    }

    #[test]
    fn threads_never_share_a_cell_and_free_cells_are_used_again() {
        let table = Table::new(1);
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let table = &table;
                scope.spawn(move || {
                    for round in 0..20_000 {
                        let held = [0, 1, 2].map(|n| (table.insert((thread, round, n)), n));
                        for (key, n) in held {
                            assert_eq!(table.remove(key), Some((thread, round, n)));
                        }
                    }
                });
            }
        });
        assert!(table.made.into_inner() <= 12);
    }
}
