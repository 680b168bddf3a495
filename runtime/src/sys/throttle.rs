//! Warnings that peers can cause at will, and whose rate is therefore bounded.

use super::NEVER;
use std::fmt;

/// Lines in one period. The rest are counted, and one more line gives their number.
const LINES: u64 = 5;
const PERIOD: u64 = 10_000_000_000;

pub(crate) struct Throttle {
    /// What follows the number in that line.
    rest: &'static str,
    period_ends: u64,
    count: u64,
}

impl Throttle {
    pub(crate) fn new(rest: &'static str) -> Self {
        Self { rest, period_ends: 0, count: 0 }
    }

    pub(crate) fn warn(&mut self, now: u64, line: fmt::Arguments<'_>) {
        self.summarise(now);
        if self.count == 0 {
            self.period_ends = now + PERIOD;
        }
        self.count += 1;
        if self.count <= LINES {
            tracing::warn!("{line}");
        }
    }

    /// Returns when it next has something to say.
    pub(crate) fn summarise(&mut self, now: u64) -> u64 {
        if now >= self.period_ends
            && let more @ 1.. = std::mem::take(&mut self.count).saturating_sub(LINES)
        {
            tracing::warn!("{more} more {} within {} s", self.rest, PERIOD / 1_000_000_000);
        }
        if self.count > LINES { self.period_ends } else { NEVER }
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        self.summarise(NEVER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_a_few_lines_and_a_count_in_each_period() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let logger = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        tracing::subscriber::with_default(logger, || {
            let mut throttle = Throttle::new("failed");
            (0..200).for_each(|nth| throttle.warn(nth * PERIOD / 100, format_args!("one")));
        });
        let log = std::fs::read_to_string(log).unwrap();
        assert_eq!((log.lines().count(), log.matches("95 more failed").count()), (12, 2), "{log}");
    }
}
