//! One connection to the daemon's socket, from either end. No wait on it outlasts the other side.

use super::message::{Prefix, encode};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{Doorbell, ParentFd, lock, unix};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, Once, OnceLock};
use std::time::Instant;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

/// More than any message carries; further fds are closed as they come.
const MAX_FDS: usize = 256;
/// A body is read in pieces, so that a length alone allocates nothing.
const PIECE: usize = 64 << 10;

pub(super) struct Channel {
    /// Does not block.
    socket: ParentFd,
    /// "client" or "daemon".
    other_side: &'static str,
    /// The other process, whose forked child may keep the socket open after its death.
    pidfd: Option<ParentFd>,
    /// The client's end of its first doorbell, which is hung up when either side detaches.
    pub doorbell: OnceLock<Doorbell>,
    given_up: Once,
    /// Keeps each message in one piece.
    sending: Mutex<()>,
}

impl Channel {
    pub(super) fn new(socket: ParentFd, other_side: &'static str) -> Self {
        Self {
            pidfd: unix::peer_pidfd(socket.as_fd()).map(ParentFd::from),
            socket,
            other_side,
            doorbell: OnceLock::new(),
            given_up: Once::new(),
            sending: Mutex::default(),
        }
    }

    pub(super) fn send(
        &self,
        message: &impl Serialize,
        mut fds: &[BorrowedFd<'_>],
        deadline: Option<Instant>,
    ) -> Result<()> {
        let bytes = encode(message);
        let (mut rest, _sending) = (&bytes[..], lock(&self.sending));
        while !rest.is_empty() {
            match unix::send(&self.socket, rest, fds) {
                Ok(sent) => (rest, fds) = (&rest[sent..], &[]),
                Err(cause) => self.recover(cause, PollFlags::OUT, deadline)?,
            }
        }
        Ok(())
    }

    pub(super) fn receive<T: DeserializeOwned>(
        &self,
        max_len: usize,
        deadline: Option<Instant>,
    ) -> Result<(T, unix::Fds)> {
        let (mut prefix, mut fds) = (Prefix::default(), Ok(Vec::new()));
        let mut body = Zeroizing::new(Vec::new());
        self.fill(prefix.as_mut_bytes(), &mut fds, deadline)?;
        let len = prefix.check(self.other_side, max_len)?;
        while body.len() < len {
            let start = body.len();
            body.resize(len.min(start + PIECE), 0);
            self.fill(&mut body[start..], &mut fds, deadline)?;
        }
        let message = serde_json::from_slice(&body).map_err(|cause| {
            let side = self.other_side;
            let detail = format!("the {side}'s message is unknown ({cause}); check its version");
            Error::new(ErrorKind::Protocol, detail)
        })?;
        Ok((message, fds))
    }

    fn fill(
        &self,
        mut bytes: &mut [u8],
        fds: &mut unix::Fds,
        deadline: Option<Instant>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            match unix::receive(&self.socket, bytes) {
                Ok((0, _)) => return Err(self.gone()),
                Ok((got, more)) => {
                    bytes = &mut bytes[got..];
                    match (&mut *fds, more) {
                        (Ok(fds), Ok(more)) => {
                            fds.extend(more.into_iter().take(MAX_FDS - fds.len()))
                        }
                        (_, Err(lost)) => *fds = Err(lost),
                        (Err(_), Ok(_)) => {}
                    }
                }
                Err(cause) => self.recover(cause, PollFlags::IN, deadline)?,
            }
        }
        Ok(())
    }

    /// Returns `Ok` when the call that failed is worth another try.
    fn recover(&self, cause: io::Error, want: PollFlags, deadline: Option<Instant>) -> Result<()> {
        match Errno::from_io_error(&cause) {
            Some(Errno::AGAIN | Errno::INTR) => self.wait(want, deadline),
            Some(Errno::PIPE | Errno::CONNRESET) => Err(self.gone()),
            _ => Err(Error::system(format_args!("talk to the {}", self.other_side), cause)),
        }
    }

    /// Waits until the socket is ready for `want`; fails if the other side is gone first.
    pub(super) fn wait(&self, want: PollFlags, deadline: Option<Instant>) -> Result<()> {
        let mut fds = vec![PollFd::new(&self.socket, want | PollFlags::RDHUP)];
        fds.extend(self.pidfd.iter().map(|pidfd| PollFd::new(pidfd, PollFlags::IN)));
        fds.extend(self.doorbell.get().map(|doorbell| PollFd::new(doorbell, PollFlags::RDHUP)));
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match poll(&mut fds, left.and_then(|left| left.try_into().ok()).as_ref()) {
                Ok(0) => {
                    let side = self.other_side;
                    let detail = format!("the {side} does not answer; see whether it is stopped");
                    return Err(Error::new(ErrorKind::TimedOut, detail));
                }
                Ok(_) if fds[0].revents().intersects(want) => return Ok(()),
                Ok(_) => return Err(self.gone()),
                Err(Errno::INTR) => {}
                Err(cause) => return Err(Error::system("wait for a socket", cause)),
            }
        }
    }

    pub(super) fn is_over(&self) -> bool {
        let outcome = self.wait(PollFlags::empty(), Some(Instant::now()));
        outcome.is_err_and(|error| error.kind() == ErrorKind::Detached)
    }

    /// Unlike [`Self::is_over`], this passes a visitor that can no longer be heard but still listens.
    pub(super) fn check_alive(&self) -> Result<()> {
        let mut fds = vec![PollFd::new(&self.socket, PollFlags::empty())];
        fds.extend(self.pidfd.iter().map(|pidfd| PollFd::new(pidfd, PollFlags::IN)));
        if matches!(poll(&mut fds, Some(&Default::default())), Ok(1..)) {
            Err(self.gone())
        } else {
            Ok(())
        }
    }

    /// Ends every wait on the channel, now and later. What has arrived can still be read.
    pub(super) fn cut(&self, how: Shutdown) {
        _ = shutdown(&self.socket, how);
    }

    /// Cuts it after a failure.
    pub(super) fn give_up(&self, why: &Error) {
        if why.kind() != ErrorKind::Detached {
            self.given_up.call_once(|| ());
        }
        self.cut(Shutdown::Both);
    }

    /// Whether its end says nothing of the other side.
    pub(super) fn was_given_up(&self) -> bool {
        self.given_up.is_completed()
    }

    fn gone(&self) -> Error {
        Error::new(ErrorKind::Detached, format_args!("the {} has gone; try again", self.other_side))
    }
}
