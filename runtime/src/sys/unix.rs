//! Unix sockets: messages with file descriptors, and their options.

use super::ParentFd;
use crate::error::Error;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// The kernel's limit for one message.
const MAX_FDS: usize = 253;

type Space = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MAX_FDS))];
const NO_SPACE: Space = [MaybeUninit::uninit(); size_of::<Space>()];

/// Returns how many bytes went; the fds go with the first of them. Never raises SIGPIPE.
pub(crate) fn send(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = NO_SPACE;
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

/// What came with some bytes, close-on-exec. It is an error if the process had no room for them all.
pub(crate) type Fds = Result<Vec<ParentFd>, Error>;

/// Returns how many bytes came, and 0 at the end of the stream.
pub(crate) fn receive(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Fds)> {
    let mut space = NO_SPACE;
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got =
        recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights.map(ParentFd::from));
        }
    }
    let lost = || Error::system("receive fds", Errno::MFILE);
    Ok((got.bytes, if got.flags.contains(ReturnFlags::CTRUNC) { Err(lost()) } else { Ok(fds) }))
}

/// Readable once the peer's process has ended. `None` where the kernel cannot tell.
pub(crate) fn peer_pidfd(socket: BorrowedFd<'_>) -> Option<OwnedFd> {
    peer_pidfd_exactly(socket).or_else(|| {
        let mut credentials = [0; 3];
        socket_option(socket, libc::SO_PEERCRED, &mut credentials).ok()?;
        pidfd_open(Pid::from_raw(credentials[0] as i32)?, PidfdFlags::empty()).ok()
    })
}

/// From Linux 6.5 on. Before that there is only a number, which may be another process's by now.
pub(super) fn peer_pidfd_exactly(socket: BorrowedFd<'_>) -> Option<OwnedFd> {
    let mut fd = [0];
    socket_option(socket, libc::SO_PEERPIDFD, &mut fd).ok()?;
    // SAFETY: the kernel has just opened it, for this caller alone.
    Some(unsafe { OwnedFd::from_raw_fd(fd[0] as i32) })
}

/// Returns how many words were filled.
pub(super) fn socket_option(
    socket: BorrowedFd<'_>,
    name: i32,
    words: &mut [u32],
) -> io::Result<usize> {
    let (start, mut len) = (words.as_mut_ptr().cast(), size_of_val(words) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes from `start`, and any bytes make a `u32`.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, start, &mut len) } {
        0 => Ok(len as usize / size_of::<u32>()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes it an error to send fds to this socket, from Linux 6.16 on. Whoever reads a stray fd has
/// to close it, and closing a socket that lingers takes as long as its maker likes.
pub(super) fn refuse_fds(socket: BorrowedFd<'_>) {
    const SO_PASSRIGHTS: i32 = 83;
    let (fd, off) = (socket.as_raw_fd(), std::ptr::from_ref(&0_i32).cast());
    // SAFETY: the kernel reads four bytes of a constant.
    unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, SO_PASSRIGHTS, off, 4) };
}
