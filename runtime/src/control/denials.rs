//! The log of peers that were turned away. Anyone can cause a line, so their rate is bounded.

use crate::error::Error;
use crate::sys::NEVER;

/// Lines in one period. The rest are counted, and one more line gives their number.
const LINES: u64 = 5;
const PERIOD: u64 = 10_000_000_000;

#[derive(Default)]
pub(super) struct Denials {
    period_ends: u64,
    count: u64,
}

impl Denials {
    pub(super) fn note(&mut self, now: u64, peer: Option<&str>, error: &Error) {
        self.summarise(now);
        if self.count == 0 {
            self.period_ends = now + PERIOD;
        }
        self.count += 1;
        if self.count <= LINES {
            tracing::warn!("turned {} away: {error}", peer.unwrap_or("a peer"));
        }
    }

    /// Returns when it next has something to say.
    pub(super) fn summarise(&mut self, now: u64) -> u64 {
        if now >= self.period_ends
            && let more @ 1.. = std::mem::take(&mut self.count).saturating_sub(LINES)
        {
            tracing::warn!("turned {more} more peers away within {} s", PERIOD / 1_000_000_000);
        }
        if self.count > LINES { self.period_ends } else { NEVER }
    }
}

impl Drop for Denials {
    fn drop(&mut self) {
        self.summarise(NEVER);
    }
}
