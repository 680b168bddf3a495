//! Going to sleep without missing work.

use super::Reactor;
use crate::sys::NEVER;
use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};
use std::time::Duration;

impl Reactor {
    /// Makes all work signal by fd. Returns whether it is safe to sleep until the poller is
    /// readable; if not, there was work, and some of it has been done.
    pub(in crate::reactor) fn arm(&mut self) -> bool {
        if self.inbox.is_flagged() && self.turn(None) {
            return false;
        }
        if !self.is_armed {
            self.usage.end_interval(self.clock.now().saturating_sub(self.now), false);
            self.now = self.clock.now();
            self.usage.sleeps += 1;
        }
        self.hot
            .iter()
            .for_each(|place| self.clients[place].iter_mut().for_each(|client| client.arm()));
        (self.is_armed, self.is_attentive) = (true, true);
        if self.serve_clients(None) {
            self.disarm();
            return false;
        }
        if self.due < self.timer_set_for {
            self.set_timer(self.due);
        }
        true
    }

    pub(super) fn disarm(&mut self) {
        self.is_armed = false;
        self.hot
            .iter()
            .for_each(|place| self.clients[place].iter_mut().for_each(|client| client.disarm()));
    }

    pub(in crate::reactor) fn sleep(&mut self) {
        if self.arm() {
            self.take_events(None);
            self.disarm();
        }
    }

    /// Setting the timer also takes back a ring that nobody read.
    pub(super) fn set_timer(&mut self, due: u64) {
        self.timer_set_for = due;
        let never = Timespec::default();
        let at = Some(due)
            .filter(|&due| due != NEVER)
            .and_then(|due| Duration::from_nanos(due.max(1)).try_into().ok());
        let setting = Itimerspec { it_interval: never, it_value: at.unwrap_or(never) };
        timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting)
            .expect("the timer and time are valid");
    }
}
