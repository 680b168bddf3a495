//! A doorbell between two sides that do not trust each other.
//!
//! It is a socket rather than an eventfd because each end is its own open file: the other side
//! can make neither a ring nor a drain block. It also tells when that side is gone.

use super::ParentFd;
use crate::error::{Error, Result};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

#[derive(Debug)]
pub(crate) struct Doorbell(ParentFd);

impl Doorbell {
    /// The second is the reactor's.
    pub(crate) fn pair() -> Result<(Self, Self)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (one, other) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)
            .map_err(|cause| Error::system("make a socket pair", cause))?;
        super::unix::refuse_fds(other.as_fd());
        Ok((one.into(), other.into()))
    }

    #[cold]
    pub(crate) fn ring(&self) {
        // A full socket is ringing already, and a closed one has nobody to wake.
        _ = net::send(&self.0, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Takes the rings so far; returns whether the other side is still there.
    pub(crate) fn drain(&self) -> bool {
        let outcome = net::recv(&self.0, &mut [0_u8; 256], RecvFlags::DONTWAIT);
        matches!(outcome, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Tells the other side that this one is gone, even if a forked child still has the fd.
    pub(crate) fn hang_up(&self) {
        _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl From<ParentFd> for Doorbell {
    fn from(socket: ParentFd) -> Self {
        Self(socket)
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
