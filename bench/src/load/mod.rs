//! The measuring side.

mod meter;
mod record;
mod session;
mod verified;
mod workload;

pub(crate) use record::{Interval, Measured};
pub use record::{Latencies, Watch};
pub use session::Session;

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;
use verbring::{Completion, Error, ErrorKind, Idle, Ring};

/// Empty polls after which a busy thread can afford to look at the clock.
const SPINS: u32 = 1024;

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

/// `Ring::wait_for`, without its clock reads where the policy is to spin anyway.
#[derive(Clone, Copy)]
pub(crate) struct Waiter {
    polls: u32,
}

impl Waiter {
    pub(crate) fn new(ring: &Ring) -> Self {
        Self { polls: if ring.client().config().idle == Idle::Busy { SPINS } else { 1 } }
    }

    /// For a wait that has to end on time.
    fn punctual() -> Self {
        Self { polls: 1 }
    }

    #[inline(always)]
    pub(crate) fn next(self, ring: &mut Ring, timeout: Duration) -> Option<Completion> {
        for _ in 0..self.polls {
            if let Some(completion) = ring.complete() {
                return Some(completion);
            }
        }
        ring.wait_for(timeout)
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
