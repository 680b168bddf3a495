//! The process's table of file descriptors.

use rustix::fs::{Mode, OFlags, open};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

/// The lowest fd that is not a standard stream's.
const FIRST_FREE: RawFd = 3;

pub(crate) fn fd_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Makes room for `count` fds above `newest`. The kernel would otherwise double the table as it
/// fills, and each time the thread that wanted an fd sleeps for an RCU grace period: 10 ms or more.
pub(crate) fn grow_fd_table(newest: BorrowedFd<'_>, count: usize) {
    let highest = (newest.as_raw_fd() as u64 + count as u64).min(fd_limit().saturating_sub(1));
    // The table never shrinks. If this is refused, it grows later.
    _ = RawFd::try_from(highest).map(|highest| fcntl_dupfd_cloexec(newest, highest));
}

/// In a process whose standard streams are closed, an fd would take the number of one: then a
/// `printf` writes into a pool or a connection, and daemonising closes it.
pub(crate) fn above_stdio(fd: OwnedFd) -> OwnedFd {
    if fd.as_raw_fd() >= FIRST_FREE {
        fd
    } else {
        fcntl_dupfd_cloexec(&fd, FIRST_FREE).unwrap_or(fd)
    }
}

/// Fills those numbers, for the sake of the fds that rdma-core opens. Writing to them still fails.
pub(crate) fn plug_stdio() {
    let null = || open("/dev/null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok();
    while let Some(plug) = null().filter(|fd| fd.as_raw_fd() < FIRST_FREE) {
        _ = plug.into_raw_fd();
    }
}
