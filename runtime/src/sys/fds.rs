//! The process's table of file descriptors.

use rustix::process::{Resource, getrlimit};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

pub(crate) fn fd_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Makes room for `count` fds above `newest`. The kernel would otherwise double the table as it
/// fills, and each time the thread that wanted an fd sleeps for an RCU grace period: 10 ms or more.
pub(crate) fn grow_fd_table(newest: BorrowedFd<'_>, count: usize) {
    let highest = (newest.as_raw_fd() as u64 + count as u64).min(fd_limit().saturating_sub(1));
    // The table never shrinks. If this is refused, it grows later.
    _ = RawFd::try_from(highest).map(|highest| rustix::io::fcntl_dupfd_cloexec(newest, highest));
}
