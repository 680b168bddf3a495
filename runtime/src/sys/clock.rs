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
}

impl Clock {
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.virtual_time.as_ref().map_or_else(monotonic, |time| time.load(Relaxed))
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
