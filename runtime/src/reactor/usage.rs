//! Busy against idle time, without reading the clock on every turn.
//!
//! Between two readings the turns are counted. An interval with no work tells what an idle turn
//! costs, and in any other interval what the idle turns do not explain is work.

#[derive(Default)]
pub(super) struct Usage {
    pub busy_ns: u64,
    pub idle_ns: u64,
    pub sleeps: u64,
    pub busy_turns: u32,
    pub turns: u32,
    idle_turn_ns: u64,
}

impl Usage {
    pub(super) fn end_interval(&mut self, elapsed: u64, was_asleep: bool) {
        let idle_turns = u64::from(self.turns - self.busy_turns);
        let idle = match (was_asleep, self.busy_turns) {
            (true, _) => elapsed,
            (false, 0) => {
                // One interval that lost the CPU must not count for much.
                let measured = elapsed / idle_turns.max(1);
                self.idle_turn_ns = measured.min(2 * self.idle_turn_ns + 8);
                elapsed
            }
            (false, _) => elapsed.min(idle_turns * self.idle_turn_ns),
        };
        self.idle_ns += idle;
        self.busy_ns += elapsed - idle;
        (self.turns, self.busy_turns) = (0, 0);
    }
}
