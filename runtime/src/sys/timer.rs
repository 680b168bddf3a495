//! A timer that a sleeping reactor's poller can wait for.

use super::ParentFd;
use super::clock::NEVER;
use crate::error::{Error, Result};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

pub(crate) struct Timer {
    fd: ParentFd,
    due: u64,
}

impl Timer {
    pub(crate) fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let fd = ParentFd::open(|| timerfd_create(TimerfdClockId::Monotonic, flags));
        Ok(Self { fd: fd.map_err(|cause| Error::system("make a timer", cause))?, due: NEVER })
    }

    /// Waking too early costs less than a system call before each sleep.
    pub(crate) fn set_no_later_than(&mut self, due: u64) {
        if due < self.due {
            self.set(due);
        }
    }

    /// Stops it, and takes back a ring that nobody read.
    pub(crate) fn clear(&mut self) {
        self.set(NEVER);
    }

    fn set(&mut self, due: u64) {
        self.due = due;
        let never = Timespec::default();
        let at = (due != NEVER).then(|| Duration::from_nanos(due.max(1)).try_into().ok()).flatten();
        let setting = Itimerspec { it_interval: never, it_value: at.unwrap_or(never) };
        timerfd_settime(&self.fd, TimerfdTimerFlags::ABSTIME, &setting)
            .expect("the timer and time are valid");
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
