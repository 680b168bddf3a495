//! How fast a path brings bytes while it has some to bring.

/// The shortest slice that is cut from a read, and the first that a path is trusted with.
pub(super) const PROBE: usize = 4096;

/// A sample counts half after this many nanoseconds, if later ones have not outweighed it before.
const HALF_LIFE: f64 = 100e6;
const MOST_WEIGHT: f64 = 15.0 / 16.0;

#[derive(Clone, Copy, Default)]
pub(super) struct Meter {
    /// Bytes that it was given, and that have not landed.
    pub backlog: usize,
    /// Recent samples, added up. Dividing sums makes nothing of slices that land together.
    bytes: f64,
    nanos: f64,
    /// When the present sample began, and when the last one ended.
    since: u64,
    pub sampled_at: u64,
    landed: usize,
    /// How long a probe last took with nothing before it, and whether the next to land is the first given.
    round_trip: u64,
    was_idle: bool,
}

impl Meter {
    /// In bytes a nanosecond.
    pub(super) fn rate(&self) -> Option<f64> {
        (self.bytes > 0.0).then(|| self.bytes / self.nanos)
    }

    pub(super) fn bytes_per_second(&self) -> u64 {
        self.rate().map_or(0, |rate| (rate * 1e9) as u64)
    }

    pub(super) fn brings_in(&self, nanos: u64) -> usize {
        self.rate().map_or(0, |rate| (rate * nanos as f64) as usize)
    }

    /// What it may still be given. That grows with what it has brought, since the first bytes of a
    /// slow path often pass in a burst.
    pub(super) fn allowance(&mut self, horizon: u64) -> usize {
        // With less than a round trip in flight, its rate would only fall.
        let horizon = horizon.max(2 * self.round_trip);
        // So that a burst does not win it all back after a rest.
        self.landed = self.landed.min(self.brings_in(horizon) / 3);
        (3 * self.landed).saturating_add(PROBE).saturating_sub(self.backlog)
    }

    pub(super) fn give(&mut self, len: usize, now: u64) {
        if self.backlog == 0 {
            (self.since, self.was_idle) = (now, true);
        }
        self.backlog += len;
    }

    pub(super) fn land(&mut self, len: usize, now: u64) {
        if std::mem::take(&mut self.was_idle) && len <= PROBE {
            self.round_trip = now.saturating_sub(self.since);
        }
        let age = now.saturating_sub(self.sampled_at) as f64;
        let weight = (HALF_LIFE / (HALF_LIFE + age)).min(MOST_WEIGHT);
        self.bytes = self.bytes * weight + len as f64;
        self.nanos = self.nanos * weight + now.saturating_sub(self.since).max(1) as f64;
        (self.since, self.sampled_at) = (now, now);
        (self.backlog, self.landed) = (self.backlog - len, self.landed.saturating_add(len));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_trip_beyond_the_horizon_does_not_keep_a_quick_path_slow() {
        let (mut meter, horizon) = (Meter::default(), 1_000_000);
        for round in 1..10 {
            let probes = meter.allowance(horizon).min(1 << 20) / PROBE;
            (0..probes).for_each(|_| meter.give(PROBE, round * 10 * horizon));
            (0..probes).for_each(|_| meter.land(PROBE, (round + 1) * 10 * horizon));
        }
        assert!(meter.allowance(horizon) > 256 << 10, "{}", meter.allowance(horizon));
    }
}
