//! The idle policies, for reactors and for threads that wait on a ring.

use super::clock::monotonic;
use crate::config::Idle;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;

/// Polls between two questions to the policy: about a microsecond of spinning.
const POLLS_AT_A_TIME: u32 = 32;
/// Questions between looks at the clock.
const QUESTIONS_PER_LOOK: u32 = 4;
/// How long to spin before offering the core: longer than a loopback round trip.
const SPIN: u64 = 30_000;
/// The quiet spell after which to sleep. Waking takes some tens of microseconds, which is cheap only
/// beside a long wait. So the spell grows while work comes back soon, as a disk's answers do, and
/// shrinks while it does not.
const PATIENCE: RangeInclusive<u64> = 250_000..=4_000_000;
/// A yield this long went to a thread that uses whole time slices.
const SLICE: u64 = 700_000;
/// For how long to sleep rather than yield to such a thread: a sleeper preempts it on waking. It
/// may be only passing through, so the spell starts short, and grows while the thread stays.
const SHUN: RangeInclusive<u64> = 500_000..=128_000_000;
/// A thread that takes another slice this soon after a spell has stayed.
const STAY: u64 = 10_000_000;
/// On a shared core, yields between checks that it still is shared.
const YIELDS_PER_CHECK: u32 = 32;

/// Returns whether it found what it looked for. The pause matters: the other side may be this
/// core's second thread.
#[inline]
pub(crate) fn spin_until(looks: u32, is_there: impl Fn() -> bool) -> bool {
    for _ in 0..looks {
        if is_there() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

pub(crate) struct Idler {
    policy: Idle,
    questions: u32,
    patience: u64,
    has_slept: bool,
    /// 0 until the clock is first read in this spell.
    quiet_since: u64,
    next_yield: u64,
    shares_core: bool,
    yields: u32,
    switches: i64,
    shun_until: u64,
    shun_for: u64,
}

impl Idler {
    pub(crate) fn new(policy: Idle) -> Self {
        Self {
            policy,
            questions: 0,
            patience: *PATIENCE.start(),
            has_slept: false,
            quiet_since: 0,
            next_yield: 0,
            shares_core: false,
            yields: 0,
            switches: 0,
            shun_until: 0,
            shun_for: 0,
        }
    }

    /// There was work: a new spell starts.
    #[inline]
    pub(crate) fn reset(&mut self) {
        if self.has_slept {
            self.learn(monotonic() - self.quiet_since);
        }
        (self.questions, self.quiet_since) = (0, 0);
    }

    /// From a spell that ended in a sleep.
    #[cold]
    fn learn(&mut self, spell: u64) {
        let patience = if spell < *PATIENCE.end() { 4 * self.patience } else { self.patience / 4 };
        (self.patience, self.has_slept) =
            (patience.clamp(*PATIENCE.start(), *PATIENCE.end()), false);
    }

    /// How often to poll before the next [`Self::should_sleep`].
    #[inline]
    pub(crate) fn polls_at_a_time(&self) -> u32 {
        if self.shares_core || self.policy == Idle::Sleep { 1 } else { POLLS_AT_A_TIME }
    }

    /// Passes a moment after a poll that found nothing; returns whether it is time to sleep.
    #[inline]
    pub(crate) fn should_sleep(&mut self) -> bool {
        match self.policy {
            Idle::Busy => false,
            Idle::Sleep => true,
            Idle::Adaptive => {
                self.questions = self.questions.wrapping_add(1);
                (self.shares_core || self.questions.is_multiple_of(QUESTIONS_PER_LOOK))
                    && self.look()
            }
        }
    }

    fn look(&mut self) -> bool {
        let now = monotonic();
        if self.quiet_since == 0 {
            (self.quiet_since, self.next_yield) = (now, now + SPIN);
        }
        if now - self.quiet_since > self.patience || now < self.shun_until {
            self.has_slept = true;
            return true;
        }
        if self.shares_core || now >= self.next_yield {
            self.give_way(now);
        }
        false
    }

    fn give_way(&mut self, before: u64) {
        if !self.shares_core {
            self.switches = involuntary_switches();
        }
        std::thread::yield_now();
        self.yields = self.yields.wrapping_add(1);
        if !self.shares_core || self.yields.is_multiple_of(YIELDS_PER_CHECK) {
            let switches = involuntary_switches();
            (self.shares_core, self.switches) = (switches != self.switches, switches);
        }
        let now = monotonic();
        self.next_yield = now + SPIN;
        if self.shares_core && now - before > SLICE {
            let has_stayed = before < self.shun_until + STAY;
            self.shun_for =
                if has_stayed { 4 * self.shun_for } else { 0 }.clamp(*SHUN.start(), *SHUN.end());
            self.shun_until = now + self.shun_for;
        }
    }
}

/// A yield that lets another thread run counts as one.
fn involuntary_switches() -> i64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the call only writes the struct, for which all zeros are valid too.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw
    }
}
