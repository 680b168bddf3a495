//! Which of a reactor's queues to look at: a few that were active lately, and those whose
//! producers have set their hints. So a poll costs about the same however many queues there are.

use crate::memory::{Hints, MAX_HINTS, Watch, Word};
use slab::Slab;
use std::cmp::Reverse;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The queues that stay polled while they are empty. That spares each of their messages a trip of
/// the hints' cache line, and costs every poll a look.
const KEPT: usize = 4;

#[derive(Clone, Copy)]
struct Polled {
    key: u32,
    /// How often it has had work since the last review, and one more if it is new.
    finds: u32,
}

/// A queue's key is also its bit of the hints.
pub(super) struct PollSet<Q, W = AtomicU64> {
    hints: Hints<W>,
    queues: Slab<Q>,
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
    epoch: u64,
}

impl<Q: Copy, W: Word> PollSet<Q, W> {
    pub(super) fn new(hints: Hints<W>) -> Self {
        let (polled, is_polled, leaving) = Default::default();
        Self {
            hints,
            queues: Slab::new(),
            polled,
            is_polled,
            leaving,
            kept: KEPT,
            finds: 0,
            expected: None,
            epoch: 0,
        }
    }

    /// Returns the queue's key. Beyond `MAX_HINTS` there is no such bit, and its producer rings.
    pub(super) fn insert(&mut self, queue: Q) -> u32 {
        let key = self.queues.insert(queue);
        self.is_polled.resize(self.is_polled.len().max(key / 64 + 1), 0);
        // Any bit may be set by mistake, and polling must not allocate.
        let most = 64 * self.is_polled.len();
        self.polled.reserve(most - self.polled.len());
        self.leaving.reserve(most.saturating_sub(self.leaving.len()));
        self.add(key as u32);
        key as u32
    }

    /// Its key leaves the list as any other does that has no work.
    pub(super) fn remove(&mut self, key: u32) {
        self.queues.remove(key as usize);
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

    /// Has the next poll look at a queue.
    #[inline]
    pub(super) fn add(&mut self, key: u32) {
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
        self.take_hints();
        Cursor { place: 0, key: 0 }
    }

    #[inline(always)]
    fn take_hints(&mut self) {
        let hints = self.hints.bitmap(self.is_polled.len().min(MAX_HINTS / 64));
        for (first, (hints, is_polled)) in
            (0..).step_by(64).zip(hints.iter().zip(&mut self.is_polled))
        {
            // Relaxed: see `Hints::bitmap`.
            let mut new = hints.load(Relaxed) & !*is_polled;
            while new != 0 {
                *is_polled |= new;
                self.polled.push(Polled { key: first + new.trailing_zeros(), finds: 1 });
                new &= new - 1;
            }
        }
    }

    /// The next queue to look at. If it has work, the caller says [`Self::found_work`].
    #[inline]
    pub(super) fn next(&mut self, cursor: &mut Cursor) -> Option<Q> {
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
            if let Some(&queue) = self.queues.get(cursor.key as usize) {
                return Some(queue);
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
            None => self.add(cursor.key),
        }
    }

    /// After a poll that found nothing: spins for up to `spins`, which it counts down, and returns
    /// the first queue that may have work. `watch` gives `None` for one that has already.
    ///
    /// # Safety
    ///
    /// The words that `watch` names must stay mapped until this returns.
    #[inline(always)]
    pub(super) unsafe fn spin(
        &mut self,
        spins: &mut u32,
        mut watch: impl FnMut(Q) -> Option<Watch>,
    ) -> Option<(Cursor, Q)> {
        let mut watches = [None; KEPT + 1];
        if let Some(key) = self.expected {
            self.add(key);
        }
        let place = 'found: {
            for (place, (polled, slot)) in self.polled.iter().zip(&mut watches).enumerate() {
                let Some(&queue) = self.queues.get(polled.key as usize) else { continue };
                *slot = watch(queue);
                if slot.is_none() {
                    break 'found place;
                }
            }
            let (count, watches) = (self.polled.len(), &watches[..self.polled.len().min(KEPT + 1)]);
            loop {
                // SAFETY: the caller's promise.
                let has_changed =
                    |it: &Option<Watch>| it.is_some_and(|it| unsafe { it.has_changed() });
                if let Some(place) = watches.iter().position(has_changed) {
                    break place;
                }
                self.take_hints();
                if self.polled.len() > count {
                    break count;
                }
                *spins = spins.checked_sub(1)?;
                // The other side may be this core's second thread.
                std::hint::spin_loop();
            }
        };
        let mut cursor = Cursor { place, key: 0 };
        self.next(&mut cursor).map(|queue| (cursor, queue))
    }

    /// Stops polling all but the first `kept`, with one atomic for each word of the hints.
    #[inline(never)]
    fn shed(&mut self, kept: usize) {
        for run in self.polled[kept..].chunk_by(|one, next| one.key / 64 == next.key / 64) {
            let word = run[0].key as usize / 64;
            let bits = run.iter().fold(0, |bits, polled| bits | 1 << (polled.key % 64));
            self.is_polled[word] &= !bits;
            if word < MAX_HINTS / 64 {
                self.hints.clear(word, bits);
            }
        }
        // SeqCst: the hints are clear before the queues are looked at.
        W::fence(SeqCst);
        self.leaving.extend(self.polled.drain(kept..).map(|polled| polled.key));
    }

    /// Drops the queues that have had little of the work since the last review. Where work is spread
    /// over many, none is worth a look on every poll, and only one place stays open to newcomers.
    pub(super) fn review(&mut self) {
        let least = std::mem::take(&mut self.finds) / (4 * KEPT as u32);
        self.polled.sort_unstable_by_key(|polled| Reverse(polled.finds));
        let busy = self.polled.partition_point(|polled| polled.finds > least);
        let is_spread = self.polled.get(busy).is_some_and(|polled| polled.finds != 0);
        self.kept = if is_spread { KEPT.min(busy + 1) } else { KEPT };
        if busy < self.polled.len() && self.leaving.is_empty() {
            self.shed(busy);
        }
        self.polled.iter_mut().for_each(|polled| polled.finds = 0);
    }

    /// Looks at every queue, since whoever shares the hints can hide another's. Returns whether it
    /// found work that no poll was about to.
    pub(super) fn sweep(&mut self, mut has_work: impl FnMut(Q) -> bool) -> bool {
        let before = self.polled.len();
        for key in 0..64 * self.is_polled.len() {
            if self.queues.get(key).is_some_and(|&queue| has_work(queue)) {
                self.add(key as u32);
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
        while let Some(queue) = set.next(&mut cursor) {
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

    proptest! {
        #![proptest_config(seeded(32))]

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
