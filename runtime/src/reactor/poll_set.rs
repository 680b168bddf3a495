//! Which of a reactor's queues to look at: a few that were active lately, and those whose
//! producers have set their hints. So a poll costs about the same however many queues there are.

use crate::memory::{Hints, MAX_HINTS, Watch, Word};
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The queues that stay polled while they are empty. That spares each of their messages a trip of
/// the hints' cache line, and costs every poll a look.
const KEPT: usize = 4;
/// The queues that a resumed poll looks ahead at: about as many as it serves before it pauses again.
const SEEN: usize = 128;

#[derive(Clone, Copy)]
struct Entry<Q> {
    /// `None` if the queue has to be asked: it may have work that no watch would show.
    watch: Option<Watch>,
    /// `None` if the key is vacant.
    queue: Option<Q>,
}

impl<Q> Entry<Q> {
    fn vacant() -> Self {
        Self { watch: Some(Watch::never()), queue: None }
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        // SAFETY: `PollSet::next` was promised that the word is mapped until the key is removed.
        self.watch.as_ref().is_some_and(|watch| !unsafe { watch.has_fired() })
    }
}

#[derive(Clone, Copy)]
struct Polled {
    key: u32,
    /// How often it has had work since the last review, and one more if it is new.
    finds: u32,
}

/// A queue's key is also its bit of the hints.
pub(super) struct PollSet<Q, W = AtomicU64> {
    hints: Hints<W>,
    /// One for each bit of `is_polled`, since any hint may be set by mistake.
    entries: Vec<Entry<Q>>,
    vacant: Vec<u32>,
    /// Those that are kept, then those that have work now.
    polled: Vec<Polled>,
    /// A bit for each key in `polled`.
    is_polled: Vec<u64>,
    /// Those whose hints were cleared, and that are owed one more look.
    leaving: Vec<u32>,
    /// How many are kept for now, and how often any queue has had work since the last review.
    kept: usize,
    finds: u32,
    /// The queue on which the reply to the last call will come. Spinning on it saves waiting for its hint.
    pub expected: Option<u32>,
    /// Where a poll that was paused goes on. Starting afresh would starve the last queues.
    paused: Option<Cursor>,
    epoch: u64,
}

impl<Q: Copy, W: Word> PollSet<Q, W> {
    pub(super) fn new(hints: Hints<W>) -> Self {
        let (entries, vacant, polled, is_polled, leaving) = Default::default();
        let (kept, expected) = (KEPT, None);
        Self {
            hints,
            entries,
            vacant,
            polled,
            is_polled,
            leaving,
            kept,
            finds: 0,
            expected,
            paused: None,
            epoch: 0,
        }
    }

    /// Returns the queue's key. Beyond `MAX_HINTS` there is no such bit, and its producer rings.
    pub(super) fn insert(&mut self, queue: Q) -> u32 {
        let key = self.vacant.pop().unwrap_or_else(|| self.grow());
        self.entries[key as usize].queue = Some(queue);
        self.add(key);
        key
    }

    /// Adds a word's worth of keys, and returns the first.
    fn grow(&mut self) -> u32 {
        let (first, len) = (self.entries.len() as u32, self.entries.len() + 64);
        self.entries.resize(len, Entry::vacant());
        self.is_polled.push(0);
        // Polling must not allocate.
        self.polled.reserve(len - self.polled.len());
        self.leaving.reserve(len - self.leaving.len());
        self.vacant.reserve(len);
        self.vacant.extend((first + 1..len as u32).rev());
        first
    }

    /// Its key leaves the list as any other does that has no work.
    pub(super) fn remove(&mut self, key: u32) {
        self.entries[key as usize] = Entry::vacant();
        self.expected.take_if(|expected| *expected == key);
        self.vacant.push(key);
    }

    /// Whether only those that are kept are polled.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.polled.len() <= self.kept
    }

    /// Whether no queue has had work lately.
    pub(super) fn is_quiet(&self) -> bool {
        self.polled.is_empty()
    }

    /// Has the next poll ask a queue for its work.
    #[inline]
    pub(super) fn add(&mut self, key: u32) {
        self.forget_watch(key);
        self.list(key);
    }

    /// For a queue whose consumer has moved on, or that waits for more than its next entry.
    #[inline]
    pub(super) fn forget_watch(&mut self, key: u32) {
        self.entries[key as usize].watch = None;
    }

    #[inline]
    fn list(&mut self, key: u32) {
        let (word, bit) = (&mut self.is_polled[key as usize / 64], 1 << (key % 64));
        if *word & bit == 0 {
            *word |= bit;
            self.polled.push(Polled { key, finds: 1 });
        }
    }

    /// Starts a poll. The caller goes on to [`Self::next`] until there is none.
    #[inline(always)]
    pub(super) fn begin(&mut self) -> Cursor {
        if self.polled.len() > self.kept && self.leaving.is_empty() {
            self.shed(self.kept);
        }
        let hinted = self.polled.len();
        self.take_hints();
        let end = self.polled.len();
        let seen = if end > hinted + 1 { self.fired_among(hinted..end) } else { 0..0 };
        Cursor { place: 0, key: 0, seen }
    }

    /// Leaves the rest of a poll for later.
    pub(super) fn pause(&mut self, cursor: Cursor) {
        self.paused = Some(cursor);
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    /// The rest of that poll, which may skip some queues: only one from [`Self::begin`] finds all work.
    pub(super) fn resume(&mut self) -> Option<Cursor> {
        let cursor = self.paused.take()?;
        // Since then the queues may have been served, or sorted.
        let first = cursor.place.min(self.polled.len());
        Some(Cursor {
            seen: self.fired_among(first..self.polled.len().min(first + SEEN)),
            ..cursor
        })
    }

    /// The first of these places, up to one whose watch has not fired.
    #[inline(never)]
    fn fired_among(&self, places: Range<usize>) -> Range<usize> {
        let has_fired = |polled: &&Polled| {
            let entry = &self.entries[polled.key as usize];
            entry.watch.is_some() && !entry.is_idle()
        };
        places.start..places.start + self.polled[places].iter().take_while(has_fired).count()
    }

    #[inline(always)]
    fn take_hints(&mut self) {
        let hints = self.hints.bitmap(self.is_polled.len().min(MAX_HINTS / 64));
        for (word, (hints, is_polled)) in hints.iter().zip(&mut self.is_polled).enumerate() {
            // Relaxed: see `Hints::bitmap`.
            let mut new = hints.load(Relaxed) & !*is_polled;
            while new != 0 {
                std::hint::cold_path();
                let key = 64 * word as u32 + new.trailing_zeros();
                // So that the misses of many queues overlap.
                if let Some(watch) = self.entries[key as usize].watch.as_ref() {
                    watch.prefetch();
                }
                self.polled.push(Polled { key, finds: 1 });
                (*is_polled, new) = (*is_polled | new, new & (new - 1));
            }
        }
    }

    /// The next queue that may have work. If it has, the caller says [`Self::found_work`]. `ask` gives
    /// the watch of a queue that has none, or `None` if it may.
    ///
    /// # Safety
    ///
    /// The words that `ask` names must stay mapped until their queues are removed.
    #[inline(always)]
    pub(super) unsafe fn next(
        &mut self,
        cursor: &mut Cursor,
        mut ask: impl FnMut(Q) -> Option<Watch>,
    ) -> Option<Q> {
        loop {
            cursor.key = match self.polled.get(cursor.place) {
                Some(polled) => polled.key,
                None => {
                    // Whatever is added from here on waits for the next poll.
                    cursor.place = usize::MAX - 1;
                    self.leaving.pop()?
                }
            };
            cursor.place += 1;
            let entry = &mut self.entries[cursor.key as usize];
            if entry.watch.is_none() {
                entry.watch = entry.queue.map_or(Some(Watch::never()), &mut ask);
                if entry.watch.is_none() {
                    return entry.queue;
                }
            } else if !entry.is_idle() {
                entry.watch = None;
                return entry.queue;
            }
        }
    }

    /// The queue may have more, of which no hint will tell.
    #[inline]
    pub(super) fn found_work(&mut self, cursor: &Cursor) {
        self.finds += 1;
        self.expected.take_if(|key| *key == cursor.key);
        match self.polled.get_mut(cursor.place - 1) {
            Some(polled) => polled.finds += 1,
            None => self.list(cursor.key),
        }
    }

    /// After a poll that found nothing: spins for up to `spins`, which it counts down. Returns a cursor
    /// from which [`Self::next`] is likely to find work.
    #[inline(always)]
    pub(super) fn spin(&mut self, spins: &mut u32) -> Option<Cursor> {
        if let Some(key) = self.expected {
            self.list(key);
        }
        let count = self.polled.len();
        let place = loop {
            *spins = spins.checked_sub(1)?;
            let is_busy = |polled: &Polled| !self.entries[polled.key as usize].is_idle();
            if let Some(place) = self.polled.iter().position(is_busy) {
                break place;
            }
            self.take_hints();
            if self.polled.len() > count {
                break count;
            }
            // The other side may be this core's second thread.
            std::hint::spin_loop();
        };
        Some(Cursor { place, key: 0, seen: 0..0 })
    }

    /// Stops polling all but the first `kept`, with one atomic for each run of keys in a word of the hints.
    #[inline(never)]
    fn shed(&mut self, kept: usize) {
        let mut bits = 0;
        while let Some(&Polled { key, .. }) = self.polled[kept..].last() {
            self.polled.pop();
            self.leaving.push(key);
            bits |= 1 << (key % 64);
            if self.polled[kept..].last().is_none_or(|next| next.key / 64 != key / 64) {
                let word = key as usize / 64;
                self.is_polled[word] &= !bits;
                if word < MAX_HINTS / 64 {
                    self.hints.clear(word, bits);
                }
                bits = 0;
            }
        }
    }

    /// Drops the queues that have had little of the work since the last review. Where work is spread
    /// over many, none is worth a look on every poll, and only one place stays open to newcomers.
    pub(super) fn review(&mut self) {
        let least = std::mem::take(&mut self.finds) / (4 * KEPT as u32);
        self.polled.sort_unstable_by_key(|polled| Reverse(polled.finds));
        let busy = self.polled.partition_point(|polled| polled.finds > least);
        let is_spread = self.polled.get(busy).is_some_and(|polled| polled.finds != 0);
        self.kept = if is_spread { KEPT.min(busy + 1) } else { KEPT };
        // A paused poll that was given more to look at could go on for ever, and no hint be read.
        if busy < self.polled.len() && self.leaving.is_empty() && !self.is_paused() {
            self.shed(busy);
        }
        self.polled.iter_mut().for_each(|polled| polled.finds = 0);
    }

    /// Looks at every queue, since whoever shares the hints can hide another's. Returns whether the
    /// next poll may find work that it was not about to.
    pub(super) fn sweep(&mut self) -> bool {
        let before = self.polled.len();
        for key in 0..self.entries.len() {
            if !self.entries[key].is_idle() {
                self.list(key as u32);
            }
        }
        self.polled.len() > before
    }

    /// Has producers ring their doorbells. The caller polls once more.
    pub(super) fn arm(&mut self) {
        self.epoch += 1;
        self.hints.announce_sleep(self.epoch);
    }

    pub(super) fn disarm(&self) {
        self.hints.announce_waking();
    }
}

/// How far a poll has come.
pub(super) struct Cursor {
    place: usize,
    key: u32,
    /// If several queues were hinted, the places of some whose watches had fired when the poll began.
    seen: Range<usize>,
}

impl Cursor {
    /// Whether the first entry of the queue that was last found is known to be older than the poll.
    #[inline]
    pub(super) fn had_work_at_start(&self) -> bool {
        self.seen.contains(&(self.place - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{HintSlot, Notifier, Words};
    use crate::testing::{Contended, seeded};
    use loom::sync::atomic::AtomicU64 as LoomWord;
    use loom::sync::{Arc, Notify};
    use proptest::prelude::*;

    fn notifier<W: Word + From<u64>>(hints: &Hints<W>, bit: u32) -> Notifier<W> {
        let slot = HintSlot(Words::leaked(1));
        slot.assign(bit);
        Notifier::new(hints.clone(), slot)
    }

    /// Returns how many queues it looked at, and whether any had work.
    fn poll<W: Word>(
        set: &mut PollSet<usize, W>,
        mut take: impl FnMut(usize) -> bool,
    ) -> (usize, bool) {
        let (mut cursor, mut looks, mut is_busy) = (set.begin(), 0, false);
        // SAFETY: no word is named.
        while let Some(queue) = unsafe { set.next(&mut cursor, |_| None) } {
            looks += 1;
            if take(queue) {
                set.found_work(&cursor);
                is_busy = true;
            }
        }
        (looks, is_busy)
    }

    /// There is no sweep here, so a lost hint or wake-up shows as a deadlock.
    fn model(producers: usize, entries: u64) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = model.preemption_bound.or(Some(2));
        model.check(move || {
            let (hints, doorbell) = (Hints::<Contended>::leaked(), Arc::new(Notify::new()));
            let mut set = PollSet::new(hints.clone());
            let queues: Vec<_> = (0..producers).map(|_| Arc::new(LoomWord::new(0))).collect();
            for (nth, queue) in queues.iter().enumerate() {
                let notifier = notifier(&hints, set.insert(nth));
                let (queue, doorbell) = (Arc::clone(queue), Arc::clone(&doorbell));
                loom::thread::spawn(move || {
                    for count in 1..=entries {
                        queue.store(count, Relaxed);
                        if notifier.notify() {
                            doorbell.notify();
                        }
                    }
                });
            }
            let mut taken = vec![0; producers];
            while taken.iter().any(|&count| count < entries) {
                (0..2).for_each(|_| set.review());
                set.arm();
                let (_, is_busy) = poll(&mut set, |nth| {
                    let count = queues[nth].load(Relaxed);
                    std::mem::replace(&mut taken[nth], count) != count
                });
                if !is_busy {
                    doorbell.wait();
                }
                set.disarm();
            }
        });
    }

    #[test]
    fn a_sleeper_that_stops_polling_a_queue_is_woken_for_every_entry() {
        model(1, 2);
    }

    #[test]
    fn producers_that_share_a_word_of_hints_lose_no_wake_up() {
        model(2, 1);
    }

    #[test]
    fn no_reply_is_expected_on_a_queue_that_is_gone() {
        let mut set = PollSet::new(Hints::create(None).unwrap().0);
        let key = set.insert(0);
        set.expected = Some(key);
        set.remove(key);
        (0..2).for_each(|_| set.review());
        poll(&mut set, |_| false);
        assert!(set.spin(&mut 1).is_none() && set.is_quiet());
    }

    #[test]
    fn work_that_comes_during_a_poll_is_not_taken_for_older() {
        let hints = Hints::create(None).unwrap().0;
        let mut set = PollSet::new(hints.clone());
        let words = [0, 0].map(AtomicU64::new);
        let keys = [0, 1].map(|nth: usize| set.insert(nth));
        // SAFETY: the words outlive every poll.
        let next = |set: &mut PollSet<usize>, cursor: &mut Cursor| unsafe {
            let found = set.next(cursor, |nth| Some(Watch::for_any_bit(&words[nth])));
            found.map(|nth| (nth, cursor.had_work_at_start()))
        };
        for _ in 0..2 {
            (0..2).for_each(|_| set.review());
            let cursor = &mut set.begin();
            assert_eq!(next(&mut set, cursor), None);
        }
        words[0].store(1, Relaxed);
        // The second hint is left over from an entry that was taken.
        keys.into_iter().for_each(|key| _ = notifier(&hints, key).notify());
        let cursor = &mut set.begin();
        assert_eq!(next(&mut set, cursor), Some((0, true)));
        words[1].store(1, Relaxed);
        assert_eq!(next(&mut set, cursor), Some((1, false)));
        // What was seen before a pause is looked at again.
        set.pause(Cursor { place: 1, key: 0, seen: 0..2 });
        let cursor = &mut set.resume().unwrap();
        words[1].store(0, Relaxed);
        // SAFETY: no word is named.
        assert_eq!(unsafe { set.next(cursor, |_| None) }, Some(1));
        assert!(!cursor.had_work_at_start());
    }

    proptest! {
        #![proptest_config(seeded(32))]

        /// Each queue is one word, which its consumer empties, and keys are used again.
        #[test]
        fn watches_hide_no_work_and_spare_the_questions(
            count in 1..200_usize,
            steps in prop::collection::vec((0..8_u8, any::<usize>()), 1..300),
        ) {
            let hints = Hints::create(None).unwrap().0;
            let mut set = PollSet::new(hints.clone());
            let words: Vec<AtomicU64> = (0..count).map(|_| 0.into()).collect();
            let mut keys: Vec<u32> = (0..count).map(|nth| set.insert(nth)).collect();
            // Returns how many queues it asked.
            let poll = |set: &mut PollSet<usize>| {
                let (mut cursor, mut asked) = (set.begin(), 0);
                let mut ask = |nth: usize| {
                    asked += 1;
                    (words[nth].load(Relaxed) == 0).then(|| Watch::for_any_bit(&words[nth]))
                };
                // SAFETY: the words outlive every poll.
                while let Some(nth) = unsafe { set.next(&mut cursor, &mut ask) } {
                    assert_ne!(words[nth].swap(0, Relaxed), 0, "an empty queue is served");
                    set.found_work(&cursor);
                }
                asked
            };
            for (step, nth) in steps.into_iter().map(|(step, nth)| (step, nth % count)) {
                match step {
                    0..3 => {
                        words[nth].store(1, Relaxed);
                        // A scribbler may hide the hint.
                        if step == 0 { _ = set.sweep() } else { _ = notifier(&hints, keys[nth]).notify() }
                    }
                    3 => set.review(),
                    4 => {
                        set.remove(keys[nth]);
                        keys[nth] = set.insert(nth);
                    }
                    _ => {
                        poll(&mut set);
                        prop_assert!(words.iter().all(|word| word.load(Relaxed) == 0));
                        poll(&mut set);
                        prop_assert_eq!(poll(&mut set), 0);
                    }
                }
            }
        }

        /// The busy queues always have work. One more has some now and then, and is found by its hint.
        #[test]
        fn polls_that_are_paused_starve_no_queue(
            busy in prop_oneof![1..4_usize, 4..150_usize],
            budget in prop_oneof![Just(1), 1..9_usize],
            review_every in prop_oneof![Just(1), 1..50_usize],
        ) {
            let (hints, count) = (Hints::create(None).unwrap().0, busy + 1);
            let mut set = PollSet::new(hints.clone());
            let notifiers: Vec<_> = (0..count).map(|nth| notifier(&hints, set.insert(nth))).collect();
            let mut waits_since = vec![None; count];
            for turn in 1..40 * count {
                for nth in 0..busy + usize::from(turn % (10 * count) == 0) {
                    waits_since[nth].get_or_insert(turn);
                    _ = notifiers[nth].notify();
                }
                let mut left = budget;
                for is_resumed in [true, false] {
                    let cursor = if is_resumed { set.resume() } else { (left != 0).then(|| set.begin()) };
                    let Some(mut cursor) = cursor else { continue };
                    // SAFETY: no word is named.
                    while left != 0 && let Some(nth) = unsafe { set.next(&mut cursor, |_| None) } {
                        if waits_since[nth].take().is_some() {
                            set.found_work(&cursor);
                            left -= 1;
                        }
                    }
                    if left == 0 {
                        set.pause(cursor);
                    }
                }
                if turn % review_every == 0 {
                    set.review();
                }
                prop_assert!(waits_since.iter().flatten().all(|&at| turn - at <= 4 * count), "{waits_since:?}");
            }
        }

        #[test]
        fn one_poll_finds_all_work_and_looks_at_little_else(
            count in 1..2000_usize,
            rounds in prop::collection::vec((prop::collection::vec(any::<usize>(), 0..9), any::<bool>()), 1..60),
        ) {
            let hints = Hints::create(None).unwrap().0;
            let mut set = PollSet::new(hints.clone());
            let notifiers: Vec<_> = (0..count).map(|nth| notifier(&hints, set.insert(nth))).collect();
            let mut has_work = vec![false; count];
            poll(&mut set, |_| false);
            for (queues, reviews) in rounds {
                for queue in queues {
                    has_work[queue % count] = true;
                    prop_assert!(!notifiers[queue % count].notify());
                }
                if reviews {
                    set.review();
                }
                let (looks, _) = poll(&mut set, |nth| std::mem::take(&mut has_work[nth]));
                prop_assert!(!has_work.contains(&true) && looks <= KEPT + 24, "{looks} looks");
            }
        }
    }
}
