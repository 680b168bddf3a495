//! epoll and eventfd.

use super::ParentFd;
use crate::error::{Error, Result};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// Events taken in one wait; the rest come with the next.
const BATCH: usize = 64;

#[derive(Debug)]
pub(crate) struct Poller(ParentFd);

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        let fd = ParentFd::open(|| epoll::create(CreateFlags::CLOEXEC));
        fd.map(Self).map_err(|cause| Error::system("make an epoll instance", cause))
    }

    /// Reports `token` for as long as `fd` is readable.
    pub(crate) fn add(&self, fd: impl AsFd, token: u64) -> Result<()> {
        self.add_for(fd, token, EventFlags::IN)
    }

    /// As [`Self::watch`], but quicker for an fd that is new.
    pub(crate) fn add_for(&self, fd: impl AsFd, token: u64, flags: EventFlags) -> Result<()> {
        epoll::add(&self.0, &fd, EventData::new_u64(token), flags)
            .or_else(|_| self.watch(&fd, token, flags))
    }

    /// Adds `fd`, or changes what it is watched for.
    pub(crate) fn watch(&self, fd: impl AsFd, token: u64, flags: EventFlags) -> Result<()> {
        let data = EventData::new_u64(token);
        epoll::modify(&self.0, &fd, data, flags)
            .or_else(|_| epoll::add(&self.0, &fd, data, flags))
            .map_err(|cause| Error::system("watch a file descriptor", cause))
    }

    /// Closing the fd is not enough while a forked child has a copy.
    pub(crate) fn remove(&self, fd: impl AsFd) {
        _ = epoll::delete(&self.0, fd);
    }

    /// Returns the tokens that are ready; none if a signal came first.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> impl Iterator<Item = u64> + use<> {
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); BATCH];
        let (mut tokens, mut count) = ([0; BATCH], 0);
        if let Ok((ready, _)) = epoll::wait(&self.0, &mut events, timespec(timeout).as_ref()) {
            count = ready.len();
            tokens.iter_mut().zip(ready).for_each(|(token, event)| *token = event.data.u64());
        }
        tokens.into_iter().take(count)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Longer waits are cut to an hour, which every kernel's epoll can express; callers loop.
fn timespec(timeout: Option<Duration>) -> Option<Timespec> {
    timeout.and_then(|timeout| timeout.min(Duration::from_secs(3600)).try_into().ok())
}

/// Sleeps until `fd` is readable, the timeout passes or a signal comes.
pub(crate) fn wait_readable(fd: BorrowedFd<'_>, timeout: Option<Duration>) {
    _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], timespec(timeout).as_ref());
}

/// Wakes a thread of this process.
#[derive(Debug)]
pub(crate) struct Waker(ParentFd);

impl Waker {
    pub(crate) fn new() -> Result<Self> {
        let fd = ParentFd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        fd.map(Self).map_err(|cause| Error::system("make an eventfd", cause))
    }

    /// Safe in a signal handler: one system call, which leaves `errno` alone.
    pub(crate) fn wake(&self) {
        if !self.0.maker().has_forked() {
            _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
        }
    }

    pub(crate) fn clear(&self) {
        _ = rustix::io::read(&self.0, &mut [0_u8; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
