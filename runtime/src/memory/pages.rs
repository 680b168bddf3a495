//! A lock-free allocator of page runs. Its bitmap is private to the side that allocates.

use super::PAGE;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

const WORD_PAGES: usize = 64;
const PICKED_PAGE: usize = 2 * WORD_PAGES;
/// Short runs are classed by the power of two that their length rounds up to.
const CLASSES: usize = WORD_PAGES.ilog2() as usize + 1;

/// The most pages that buffers take in turn: several times a core's own cache.
const CYCLE: usize = 512;

/// The bytes that one bitmap word covers; arenas are multiples of it.
pub(crate) const STRIDE: usize = WORD_PAGES * PAGE;

/// The send arena: a part that anything may use, then a reserve that only replies use. Without it,
/// two peers that flood each other with requests would have no room left to answer them.
pub(crate) struct Arena {
    pub general: Pages,
    pub reserve: Pages,
    /// The first pages of `general`, few enough to leave large buffers their room.
    cycle: usize,
    /// Whose turn it is among them. Only a hint, so `Relaxed`.
    turn: AtomicUsize,
}

impl Arena {
    /// All three are in bytes; `general` and `reserve` are multiples of [`STRIDE`].
    pub(crate) fn new(start: usize, general: usize, reserve: usize) -> Self {
        Self {
            general: Pages::new(start, general),
            reserve: Pages::new(start + general, reserve),
            cycle: CYCLE.min(general / 16 / STRIDE * WORD_PAGES),
            turn: AtomicUsize::new(0),
        }
    }

    /// Returns the first page of a free run of `count`, which is at least 1.
    #[inline]
    pub(crate) fn take(&self, count: usize, for_reply: bool) -> Option<usize> {
        self.general.take(count).or_else(|| for_reply.then(|| self.reserve.take(count))?)
    }

    /// As [`Self::take`], but unless a run is picked it prefers the pages that were used longest ago.
    /// `count` is at most a word's pages.
    #[inline]
    pub(crate) fn take_in_turn(&self, count: usize) -> Option<usize> {
        if !self.general.has_picked(count) && self.cycle != 0 {
            let page = self.next_turn(count);
            self.turn.store(page + count, Relaxed);
            if self.general.claim_run(page, count) {
                return Some(self.general.first + page);
            }
        }
        self.general.take(count)
    }

    /// Where [`Self::take_in_turn`] is likely to go on, for a run of at most a word's pages.
    pub(crate) fn whose_turn(&self, count: usize) -> usize {
        self.general.first + self.next_turn(count)
    }

    #[inline]
    fn next_turn(&self, count: usize) -> usize {
        let turn = self.turn.load(Relaxed);
        let page = turn.max((turn + count - 1) / WORD_PAGES * WORD_PAGES);
        if page < self.cycle { page } else { 0 }
    }

    /// Picks the free run, of at most a word's pages, that the next calls of [`Self::take`] will
    /// use up first.
    pub(crate) fn pick_next(&self, count: usize) -> Option<usize> {
        let page = self.general.find_short(count, self.general.used.len())?;
        self.general.picked.store(page * PICKED_PAGE + count, Relaxed);
        Some(self.general.first + page)
    }

    #[inline]
    pub(crate) fn give(&self, page: usize, count: usize) {
        let part = if page < self.reserve.first { &self.general } else { &self.reserve };
        part.give(page, count);
    }

    pub(crate) fn pages_in_use(&self) -> usize {
        self.general.in_use() + self.reserve.in_use()
    }
}

/// Runs of up to a word are packed from the bottom and longer ones from the top, so that small
/// buffers do not break up the room that large ones need.
pub(crate) struct Pages {
    first: usize,
    used: Box<[AtomicU64]>,
    /// The word at which to start looking, for each class, so that a run which passes gaps does not hide
    /// them from shorter ones. It never falls from one class to the next. Only hints, so always `Relaxed`.
    lowest: [AtomicUsize; CLASSES],
    /// The run to try first: its page times `PICKED_PAGE`, plus its length. A hint as well.
    picked: AtomicUsize,
}

impl Pages {
    /// Both are in bytes, and `len` is a multiple of [`STRIDE`].
    pub(crate) fn new(start: usize, len: usize) -> Self {
        let used = (0..len / STRIDE).map(|_| AtomicU64::new(0)).collect();
        Self { first: start / PAGE, used, lowest: Default::default(), picked: AtomicUsize::new(0) }
    }

    pub(crate) fn len(&self) -> usize {
        self.used.len() * WORD_PAGES
    }

    pub(crate) fn contains(&self, page: usize) -> bool {
        page.wrapping_sub(self.first) < self.len()
    }

    pub(crate) fn in_use(&self) -> usize {
        // Relaxed: a statistic.
        self.used.iter().map(|word| word.load(Relaxed).count_ones() as usize).sum()
    }

    /// Returns the first page of a free run of `count`, which is at least 1.
    #[inline]
    pub(crate) fn take(&self, count: usize) -> Option<usize> {
        self.take_in(count, self.used.len())
    }

    /// As [`Self::take`], among the whole words of the first `limit` pages.
    pub(crate) fn take_under(&self, count: usize, limit: usize) -> Option<usize> {
        self.take_in(count, self.used.len().min(limit / WORD_PAGES))
    }

    /// As [`Self::take`], among the whole words past the first `limit` pages.
    pub(crate) fn take_over(&self, count: usize, limit: usize) -> Option<usize> {
        let first = limit.div_ceil(WORD_PAGES);
        let in_word = |index: usize| {
            // Relaxed: only a guess, which `claim` confirms.
            let page = index * WORD_PAGES + free_run(self.used[index].load(Relaxed), count)?;
            self.claim_run(page, count).then_some(page)
        };
        let page = match count <= WORD_PAGES {
            true => (first..self.used.len()).find_map(in_word),
            false => self.take_long(count, first..self.used.len()),
        };
        page.map(|page| self.first + page)
    }

    #[inline]
    fn take_in(&self, count: usize, words: usize) -> Option<usize> {
        let is_short = count <= WORD_PAGES;
        let page =
            if is_short { self.take_short(count, words) } else { self.take_long(count, 0..words) };
        page.map(|page| self.first + page)
    }

    #[inline]
    fn has_picked(&self, count: usize) -> bool {
        count <= self.picked.load(Relaxed) % PICKED_PAGE
    }

    #[inline]
    fn take_short(&self, count: usize, words: usize) -> Option<usize> {
        let picked = self.picked.load(Relaxed);
        let (first, left) = (picked / PICKED_PAGE, picked % PICKED_PAGE);
        let mut page = if count <= left && first / WORD_PAGES < words {
            self.picked.store((first + count) * PICKED_PAGE + left - count, Relaxed);
            first
        } else {
            self.find_short(count, words)?
        };
        while !self.claim_run(page, count) {
            page = self.find_short(count, words)?;
        }
        Some(page)
    }

    #[inline]
    fn find_short(&self, count: usize, words: usize) -> Option<usize> {
        let class = (2 * count - 1).ilog2() as usize;
        let start = self.lowest[class].load(Relaxed);
        let mut index = start;
        for _ in 0..words {
            index = if index < words { index } else { 0 };
            // Relaxed: only a guess, which `claim` confirms.
            if let Some(bit) = free_run(self.used[index].load(Relaxed), count) {
                // A store would take the line from the other threads that allocate.
                if index != start {
                    self.move_hints(class, index);
                }
                return Some(index * WORD_PAGES + bit);
            }
            index += 1;
        }
        None
    }

    fn move_hints(&self, class: usize, word: usize) {
        for (nth, hint) in self.lowest.iter().enumerate() {
            let old = hint.load(Relaxed);
            if (nth <= class && old > word) || (nth >= class && old < word) {
                hint.store(word, Relaxed);
            }
        }
    }

    #[inline(never)]
    fn take_long(&self, count: usize, among: Range<usize>) -> Option<usize> {
        let words = count.div_ceil(WORD_PAGES);
        let mask = |nth: usize| low_bits(count - nth * WORD_PAGES);
        let mut start = among.end.checked_sub(words)?;
        while start >= among.start {
            // Relaxed: only a guess, which `claim` confirms.
            let taken = |nth: &usize| self.used[start + nth].load(Relaxed) & mask(*nth) != 0;
            if let Some(nth) = (0..words).find(taken) {
                // The run may still end in that word's low bits.
                start = start.checked_sub((words - 1 - nth).max(1))?;
                continue;
            }
            let claimed = (0..words).take_while(|&nth| self.claim(start + nth, mask(nth))).count();
            if claimed == words {
                return Some(start * WORD_PAGES);
            }
            self.clear(start * WORD_PAGES, claimed * WORD_PAGES);
        }
        None
    }

    /// Whether a long run might fit the first `limit` pages, if the first `vacated` were free.
    pub(crate) fn might_fit(&self, count: usize, vacated: usize, limit: usize) -> bool {
        let mut run = 0;
        self.used.iter().take(limit / WORD_PAGES).enumerate().any(|(index, word)| {
            // Relaxed: only a guess.
            run = if index < vacated / WORD_PAGES || word.load(Relaxed) == 0 { run + 1 } else { 0 };
            run >= count / WORD_PAGES
        })
    }

    pub(crate) fn first(&self) -> usize {
        self.first
    }

    /// For a run within one word.
    #[inline]
    fn claim_run(&self, page: usize, count: usize) -> bool {
        self.claim(page / WORD_PAGES, low_bits(count) << (page % WORD_PAGES))
    }

    fn claim(&self, index: usize, mask: u64) -> bool {
        let claim = |used: u64| (used & mask == 0).then_some(used | mask);
        // Acquire: the last owner's accesses come before the next one's.
        self.used[index].fetch_update(Acquire, Relaxed, claim).is_ok()
    }

    pub(crate) fn give(&self, page: usize, count: usize) {
        let page = page - self.first;
        self.clear(page, count);
        if page / WORD_PAGES < self.lowest[CLASSES - 1].load(Relaxed) {
            self.move_hints(CLASSES - 1, page / WORD_PAGES);
        }
    }

    fn clear(&self, page: usize, count: usize) {
        let mut done = 0;
        while done < count {
            let mask = low_bits(count - done) << (page % WORD_PAGES);
            // SeqCst: pairs with `claim`, and comes before the giver's look at whoever waits.
            self.used[(page + done) / WORD_PAGES].fetch_and(!mask, SeqCst);
            done += WORD_PAGES;
        }
    }
}

fn low_bits(count: usize) -> u64 {
    u64::MAX >> WORD_PAGES.saturating_sub(count)
}

/// The lowest bit at which `count` clear bits follow one another.
fn free_run(used: u64, count: usize) -> Option<usize> {
    let (mut starts, mut length) = (!used, 1);
    while length < count {
        let step = length.min(count - length);
        starts &= starts >> step;
        length += step;
    }
    (starts != 0).then(|| starts.trailing_zeros() as usize)
}
