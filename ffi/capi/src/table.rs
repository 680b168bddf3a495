//! A lock-free table of values under numbers that go stale. Cells never move and are never freed,
//! so any number can be checked; the table allocates only to pass its high-water mark.

use crossbeam_utils::CachePadded;
use std::cell::{self, UnsafeCell};
use std::convert::Infallible;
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

/// The most free cells that move between a thread and its table at once.
const CHAIN: u32 = 128;

thread_local! {
    /// By the tables' tags.
    static SPARES: [Spares; 16] = const { [const { Spares::new() }; 16] };
}

/// The free cells that this thread uses first. Threads that each make and drop their own buffers would
/// otherwise take one stack's cache lines from each other. Both chains are named by their first cells.
struct Spares {
    current: cell::Cell<u32>,
    /// A full one or none, so that a thread which hovers around a chain's end needs no table either.
    reserve: cell::Cell<u32>,
    home: cell::Cell<Option<&'static dyn Home>>,
}

trait Home {
    fn push_chain(&self, first: u32);
}

impl Spares {
    const fn new() -> Self {
        Self {
            current: cell::Cell::new(0),
            reserve: cell::Cell::new(0),
            home: cell::Cell::new(None),
        }
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        for chain in [self.current.get(), self.reserve.get()] {
            if let Some(home) = self.home.get() {
                home.push_chain(chain);
            }
        }
    }
}

pub(crate) struct Table<T> {
    tag: u64,
    near: [Cell<T>; NEAR],
    chunks: [OnceLock<Box<[Cell<T>]>>; CHUNKS],
    /// The top of the stack of chains of free cells: its index, under a count of changes that defeats ABA.
    free: CachePadded<AtomicU64>,
    made: AtomicU32,
}

/// Aligned so that threads with neighbouring cells share no cache line.
#[repr(C, align(64))]
struct Cell<T> {
    value: UnsafeCell<MaybeUninit<T>>,
    /// The key of a cell that is in use. A free cell keeps only its generation.
    key: AtomicU64,
    /// Of a free cell: the next of its chain, how many there are from here on, and the next chain. `Relaxed`: a
    /// chain is one thread's, or on the table's stack.
    next: AtomicU32,
    left: AtomicU32,
    next_chain: AtomicU32,
}

// SAFETY: values move between threads, and `get` leaves the right to share one to its caller.
unsafe impl<T: Send> Sync for Cell<T> {}

impl<T> Cell<T> {
    const fn empty() -> Self {
        let value = UnsafeCell::new(MaybeUninit::uninit());
        let [next, left, next_chain] = [const { AtomicU32::new(0) }; 3];
        Self { key: AtomicU64::new(0), next, left, next_chain, value }
    }

    #[inline(always)]
    fn holds(&self, key: u64) -> bool {
        // Acquire: pairs with `insert`.
        self.key.load(Acquire) == key
    }
}

impl<T> Table<T> {
    /// # Safety
    /// No thread may use two tables with one tag, which is from 1 to 15.
    pub(crate) const unsafe fn new(tag: u64) -> Self {
        let mut near = [const { Cell::empty() }; NEAR];
        // Cell 0 is never used. No key that leads to it is odd, so null finds nothing.
        near[0].key = AtomicU64::new(1);
        Self {
            tag: tag << TAG_SHIFT,
            near,
            chunks: [const { OnceLock::new() }; CHUNKS],
            free: CachePadded::new(AtomicU64::new(0)),
            made: AtomicU32::new(0),
        }
    }

    pub(crate) fn insert(&'static self, value: T) -> u64 {
        let Ok(key) = self.insert_with(|| Ok::<T, Infallible>(value));
        key
    }

    /// The cell is taken first, so that the value goes straight there. Copying one that has just been
    /// made stalls the CPU.
    #[inline(always)]
    pub(crate) fn insert_with<E>(
        &'static self,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<u64, E> {
        let (index, cell) = self.take_free();
        match make() {
            // SAFETY: the cell is free, and this thread alone has taken it.
            Ok(value) => _ = unsafe { (*cell.value.get()).write(value) },
            Err(error) => {
                self.put_free(index, cell);
                return Err(error);
            }
        }
        // Relaxed: taking the cell ordered this after its last change.
        let key = self.tag | cell.key.load(Relaxed) | u64::from(index);
        // Release: whoever finds the key finds the value.
        cell.key.store(key, Release);
        Ok(key)
    }

    /// Points at the value, until it is removed.
    #[inline(always)]
    pub(crate) fn get(&self, key: u64) -> Option<NonNull<T>> {
        let cell = self.near.get(key as u32 as usize).or_else(|| self.far_cell(key as u32))?;
        cell.holds(key).then(|| NonNull::from(&cell.value).cast())
    }

    #[cold]
    #[inline(never)]
    fn far_cell(&self, index: u32) -> Option<&Cell<T>> {
        self.cell(index)
    }

    /// Of several threads that remove one key, one gets the value.
    #[inline(always)]
    pub(crate) fn remove(&'static self, key: u64) -> Option<T> {
        let cell = self.cell(key as u32)?;
        // Acquire: pairs with `insert`. A free cell cannot match: it has index 0.
        let next = key.wrapping_add(GENERATION) & GENERATIONS;
        cell.key.compare_exchange(key, next, Acquire, Relaxed).ok()?;
        // SAFETY: the cell was in use, and the exchange made it this thread's.
        let value = ManuallyDrop::new(unsafe { (*cell.value.get()).assume_init_read() });
        self.put_free(key as u32, cell);
        Some(ManuallyDrop::into_inner(value))
    }

    #[inline(never)]
    fn take_free(&'static self) -> (u32, &'static Cell<T>) {
        let spare = self.with_spares(|spares| {
            if spares.current.get() == 0 {
                self.refill(spares);
            }
            let cell = self.cell(spares.current.get())?;
            Some((spares.current.replace(cell.next.load(Relaxed)), cell))
        });
        spare.unwrap_or_else(|| self.take_one()).unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn refill(&'static self, spares: &Spares) {
        spares.home.set(Some(self));
        let reserve = spares.reserve.take();
        spares.current.set(if reserve != 0 { reserve } else { self.pop_chain() });
    }

    /// For a thread that keeps no spares.
    #[cold]
    fn take_one(&self) -> Option<(u32, &Cell<T>)> {
        let index = self.pop_chain();
        let cell = self.cell(index)?;
        self.push_chain(cell.next.load(Relaxed));
        Some((index, cell))
    }

    #[inline(never)]
    fn put_free(&'static self, index: u32, cell: &Cell<T>) {
        let link = |next: u32, left: u32| {
            cell.next.store(next, Relaxed);
            cell.left.store(left, Relaxed);
        };
        let kept = self.with_spares(|spares| {
            let next = spares.current.replace(index);
            match self.cell(next).map(|next| next.left.load(Relaxed)) {
                Some(CHAIN) => {
                    link(0, 1);
                    self.push_chain(spares.reserve.replace(next));
                }
                left => link(next, left.unwrap_or(0) + 1),
            }
            spares.home.set(Some(self));
        });
        if kept.is_none() {
            link(0, 1);
            self.push_chain(index);
        }
    }

    /// `None` on a thread that is ending.
    #[inline(always)]
    fn with_spares<R>(&self, work: impl FnOnce(&Spares) -> R) -> Option<R> {
        SPARES.try_with(|spares| work(&spares[(self.tag >> TAG_SHIFT) as usize])).ok()
    }

    #[inline(always)]
    fn cell(&self, index: u32) -> Option<&Cell<T>> {
        if (1..NEAR).contains(&(index as usize)) {
            return Some(&self.near[index as usize]);
        }
        let chunk = index.checked_ilog2()?;
        self.chunks[chunk as usize].get()?.get((index ^ 1 << chunk) as usize)
    }

    /// Returns 0 if there is none.
    fn pop_chain(&self) -> u32 {
        // Acquire: pairs with `push_chain`. A stale link is harmless, since the exchange then fails.
        let pop = |top| Some(replace_top(top, self.cell(top as u32)?.next_chain.load(Relaxed)));
        self.free.fetch_update(Acquire, Acquire, pop).unwrap_or(0) as u32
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

impl<T> Home for Table<T> {
    #[cold]
    fn push_chain(&self, first: u32) {
        let Some(cell) = self.cell(first) else { return };
        // Release: the values are out, and the links in, before the cells are taken again.
        _ = self.free.fetch_update(Release, Relaxed, |top| {
            cell.next_chain.store(top as u32, Relaxed);
            Some(replace_top(top, first))
        });
    }
}

fn replace_top(top: u64, index: u32) -> u64 {
    (top >> 32).wrapping_add(1) << 32 | u64::from(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    macro_rules! table {
        ($value:ty, $tag:literal) => {{
            // SAFETY: each test has its own threads, and no two of its tables share a tag.
            static TABLE: Table<$value> = unsafe { Table::new($tag) };
            &TABLE
        }};
    }

    #[test]
    fn stale_foreign_and_made_up_keys_find_nothing() {
        let (table, other) = (table!(u32, 1), table!(u32, 2));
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
        let table = table!(usize, 1);
        let keys: Vec<u64> = (0..10 * NEAR).map(|value| table.insert(value)).collect();
        for (value, key) in keys.into_iter().enumerate() {
            assert_eq!(table.remove(key), Some(value));
        }
    }

    #[test]
    fn threads_never_share_a_cell_and_free_cells_are_used_again() {
        let table = table!((u32, u32, u32), 1);
        std::thread::scope(|scope| {
            for thread in 0..4 {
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
        assert!(table.made.load(Relaxed) <= 12);
    }

    #[test]
    fn a_thread_keeps_few_cells_that_others_filled_and_none_once_it_ends() {
        let (table, count) = (table!(u32, 1), 5 * CHAIN + 7);
        let fill = move || Vec::from_iter((0..count).map(|value| table.insert(value)));
        let empty = move |keys: Vec<u64>| {
            assert!(keys.into_iter().map(|key| table.remove(key)).eq((0..count).map(Some)));
        };
        for _ in 0..3 {
            let keys = fill();
            std::thread::spawn(move || empty(keys)).join().unwrap();
        }
        assert_eq!(table.made.load(Relaxed), count);
        for _ in 0..3 {
            empty(std::thread::spawn(fill).join().unwrap());
        }
        assert!(table.made.load(Relaxed) <= count + 2 * CHAIN);
    }
}
