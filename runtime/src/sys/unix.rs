//! Unix sockets: messages with file descriptors, and who is at the other end.

use super::above_stdio;
use crate::error::{Error, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// The kernel's limit for one message.
const MAX_FDS: usize = 253;
/// The kernel's limit for one process.
const MAX_GROUPS: usize = 65_536;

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

/// Returns how many bytes came, 0 at the end of the stream, and their fds, close-on-exec.
pub(crate) fn receive(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = NO_SPACE;
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got =
        recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights.map(above_stdio));
        }
    }
    Ok((got.bytes, fds))
}

/// Who is at the other end of a socket, as of when it connected or listened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub user: u32,
    pub group: u32,
    /// `None` if it lies outside this process's PID namespace.
    pub process: Option<u32>,
}

impl Peer {
    /// rustix's `socket_peercred` cannot hold the process id 0 that another namespace shows.
    pub(crate) fn of(socket: BorrowedFd<'_>) -> Result<Self> {
        let mut words = [0; 3];
        socket_option(socket, libc::SO_PEERCRED, &mut words)
            .map_err(|cause| Error::system("identify the peer", cause))?;
        let [process, user, group] = words;
        Ok(Self { user, group, process: (process != 0).then_some(process) })
    }

    /// Whether it is root or this process's user, either of whom could do as they like with it.
    pub(crate) fn is_trusted(&self) -> bool {
        self.user == 0 || self.user == geteuid().as_raw()
    }
}

/// The peer's supplementary groups.
pub(crate) fn peer_groups(socket: BorrowedFd<'_>) -> Vec<u32> {
    let mut groups = vec![0; MAX_GROUPS];
    let count = socket_option(socket, libc::SO_PEERGROUPS, &mut groups).unwrap_or(0);
    groups.truncate(count);
    groups
}

/// Readable once the peer's process has ended. `None` where the kernel cannot tell.
pub(crate) fn peer_pidfd(socket: BorrowedFd<'_>) -> Option<OwnedFd> {
    let mut fd = [0];
    if socket_option(socket, libc::SO_PEERPIDFD, &mut fd).is_ok() {
        // SAFETY: the kernel has just opened it, for this caller alone.
        return Some(unsafe { OwnedFd::from_raw_fd(fd[0] as i32) });
    }
    // Before Linux 6.5 there is only the number.
    pidfd_open(Pid::from_raw(Peer::of(socket).ok()?.process? as i32)?, PidfdFlags::empty()).ok()
}

/// Returns how many words were filled.
fn socket_option(socket: BorrowedFd<'_>, name: i32, words: &mut [u32]) -> io::Result<usize> {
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
