//! The measuring side.

mod carrier;
mod meter;
mod record;
mod rings;
mod session;
mod verified;
mod workload;

pub(crate) use record::{Interval, Measured};
pub use record::{Latencies, Watch};
pub use session::Session;

use std::hash::{BuildHasher, RandomState};
use verbring::{Error, ErrorKind};

/// Nanoseconds since it was made, from the CPU's counter where that is steady.
pub struct Clock {
    counter: quanta::Clock,
    origin: u64,
}

impl Default for Clock {
    fn default() -> Self {
        let counter = quanta::Clock::new();
        Self { origin: counter.raw(), counter }
    }
}

impl Clock {
    /// The time.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.counter.delta_as_nanos(self.origin, self.counter.raw())
    }
}

/// Whether a refusal only means "not now".
pub(crate) fn is_back_pressure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::RingFull)
}

/// A number that differs from run to run, with room to count on from it.
pub(crate) fn nonce() -> u64 {
    RandomState::new().hash_one(()) >> 1
}
