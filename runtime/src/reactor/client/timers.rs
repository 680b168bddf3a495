//! A client's deadlines and its tick.

use super::ClientCtx;
use crate::reactor::backstop;
use crate::reactor::resources::Env;
use crate::sys::{NEVER, nanos};

/// A frozen peer is noticed within its keepalive, or one of these if that is longer, and two more.
const LONGEST_TICK: u64 = 250_000_000;

impl ClientCtx {
    #[inline]
    pub(in crate::reactor) fn next_due(&self) -> u64 {
        self.res.state.ops.earliest_deadline().min(self.next_tick)
    }

    fn tick_period(&self) -> u64 {
        let config = &self.res.member.params.config;
        let shortest = config.keepalive.min(config.grace).min(config.handshake_timeout);
        let for_paths = self.connections.has_paths.then(|| config.effective_path_timeout());
        backstop::period(LONGEST_TICK)
            .min(nanos(for_paths.map_or(shortest, |it| it.min(shortest))) / 8)
    }

    fn needs_ticks(&self) -> bool {
        !self.connections.is_empty() || self.has_devices() || !self.commands.waits.is_empty()
    }

    pub(super) fn start_ticking(&mut self, env: &Env) {
        if self.next_tick == NEVER && self.needs_ticks() {
            self.last_tick = env.clock.now();
            self.next_tick = self.last_tick + self.tick_period();
        }
    }

    pub(in crate::reactor) fn fire_timers(&mut self, env: &mut Env, now: u64) {
        self.refresh_time(env);
        let period = self.tick_period();
        // A tick that comes very late means that this reactor was paused, not its peers.
        let reprieve = (now.saturating_sub(self.next_tick) > period).then_some(now + period);
        while let Some(index) = self.res.state.ops.pop_due(now) {
            self.commands(env).expire(index, reprieve);
        }
        if now >= self.next_tick {
            let elapsed = now.saturating_sub(self.last_tick).min(2 * period);
            let is_seldom_polled = now - self.next_tick > period / 8;
            (self.last_tick, self.next_tick) =
                (now, if self.needs_ticks() { now + period } else { NEVER });
            self.res.state.tick(elapsed);
            self.res.devices.iter_mut().for_each(|device| device.tick(now));
            self.stalls += self.connections.tick(&mut self.res, env, elapsed, reprieve.is_some());
            self.res.state.schedule.release(if is_seldom_polled { usize::MAX } else { 1 });
            let client = self.id();
            self.commands.waits.tick(&self.res.state, elapsed, |stall| {
                self.stalls += 1;
                tracing::warn!(client, "stalled: {stall}");
            });
            self.commands(env).fail_stuck_allocations();
            self.commands(env).limit_dials(elapsed);
        }
    }
}
