//! Time, as nanoseconds of the monotonic clock or of a simulation.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) const NEVER: u64 = u64::MAX;

#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(NEVER)
}

/// Through libc, since rustix finds the vDSO in a way that crashes under valgrind.
#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes `time`, and cannot fail for these clocks.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[inline]
pub(crate) fn monotonic() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// The monotonic clock, or virtual time that a simulation advances on the same thread (hence
/// `Relaxed`).
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock {
    pub virtual_time: Option<Arc<AtomicU64>>,
    /// How far the reactor's clock is ahead, as a daemon's is in another time namespace.
    lead: i64,
}

impl Clock {
    #[cfg(any(test, fuzzing, feature = "sim"))]
    pub(crate) fn simulated(time: &Arc<AtomicU64>) -> Self {
        Self { virtual_time: Some(Arc::clone(time)), lead: 0 }
    }

    /// For a reactor in another process, which has just said that it read `theirs` after our `asked_at`.
    pub(crate) fn beside(theirs: u64, asked_at: u64) -> Self {
        let now = monotonic();
        let is_ours = (asked_at..=now).contains(&theirs);
        Self { virtual_time: None, lead: if is_ours { 0 } else { theirs.wrapping_sub(now) as i64 } }
    }

    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.virtual_time.as_ref().map_or_else(monotonic, |time| time.load(Relaxed))
    }

    /// A time of the reactor's, on this clock. 0 stands for none.
    #[inline(always)]
    pub(crate) fn convert(&self, theirs: u64) -> u64 {
        if theirs == 0 { 0 } else { theirs.saturating_sub_signed(self.lead) }
    }

    /// Changes every few milliseconds, and costs a fraction of `now`.
    #[inline]
    pub(crate) fn coarse(&self) -> u64 {
        match &self.virtual_time {
            None => read(libc::CLOCK_MONOTONIC_COARSE),
            Some(time) => time.load(Relaxed),
        }
    }
}
