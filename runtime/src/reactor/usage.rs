//! Busy against idle time, without reading the clock on every poll.
//!
//! Between two readings the polls are counted. An interval with no work tells what an idle poll
//! costs, and in any other interval what the idle polls do not explain is work.

#[derive(Default)]
pub(super) struct Usage {
    pub busy_ns: u64,
    pub idle_ns: u64,
    pub sleeps: u64,
    busy_polls: u32,
    pub polls: u32,
    idle_poll_ns: u64,
}

impl Usage {
    #[inline]
    pub(super) fn count(&mut self, is_busy: bool) {
        self.polls += 1;
        self.busy_polls += u32::from(is_busy);
    }

    pub(super) fn end_interval(&mut self, elapsed: u64, was_asleep: bool) {
        let idle_polls = u64::from(self.polls - self.busy_polls);
        let idle = match (was_asleep, self.busy_polls) {
            (true, _) => elapsed,
            (false, 0) => {
                // One interval that lost the CPU must not count for much.
                let measured = elapsed / idle_polls.max(1);
                self.idle_poll_ns = measured.min(2 * self.idle_poll_ns + 8);
                elapsed
            }
            (false, _) => elapsed.min(idle_polls * self.idle_poll_ns),
        };
        self.idle_ns += idle;
        self.busy_ns += elapsed - idle;
        (self.polls, self.busy_polls) = (0, 0);
    }
}
