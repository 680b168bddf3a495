//! A socket during its handshake, with or without TLS.

use super::{ActsFor, Greeting};
use crate::error::{Error, ErrorKind, Result};
use crate::link::setup::Refusal;
use crate::sys::{ParentFd, unix};
use crate::trust::tls::Session;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

/// The rings, the hints and the pool.
const MAX_FDS: usize = 3;
/// What is read for TLS at a time.
const CHUNK: usize = 4096;

pub(crate) struct Stream {
    pub socket: ParentFd,
    pub tls: Option<Box<Session>>,
}

fn hung_up() -> Error {
    Error::new(ErrorKind::Refused, "the listener hung up; check the address, and see its log")
}

/// Returns 0 if nothing has come.
fn receive(socket: &ParentFd, into: &mut [u8], fds: &mut Vec<ParentFd>) -> Result<usize> {
    match unix::receive(socket, into) {
        Ok((0, _)) => Err(hung_up()),
        Ok((len, more)) => {
            fds.extend(more?);
            fds.truncate(MAX_FDS);
            Ok(len)
        }
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(0),
        Err(cause) => Err(Error::system("hear from the peer", cause)),
    }
}

/// Feeds TLS once from the socket; returns whether anything came.
fn decrypt(socket: &ParentFd, session: &mut Session) -> Result<bool> {
    let mut chunk = [0; CHUNK];
    let len = receive(socket, &mut chunk, &mut Vec::new())?;
    let mut rest = &chunk[..len];
    while !rest.is_empty() {
        session.decrypt(&mut rest).inspect_err(|_| session.close(socket.as_fd()))?;
    }
    Ok(len != 0)
}

/// A new socket always has room for a handshake's message, and TLS keeps what it has none for.
pub(super) fn say(
    socket: BorrowedFd<'_>,
    tls: Option<&mut Session>,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>],
) -> Result<()> {
    let Some(session) = tls else {
        let sent = unix::send(socket, bytes, fds);
        return sent.map(drop).map_err(|cause| Error::system("greet the peer", cause));
    };
    session.encrypt(bytes);
    session.send(socket);
    Ok(())
}

impl Stream {
    pub(super) fn say(&mut self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
        say(self.socket.as_fd(), self.tls.as_deref_mut(), bytes, fds)
    }

    /// The listener's greeting.
    pub(crate) fn welcome(&mut self, acts_for: ActsFor, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.say(&Greeting::new(0, acts_for).0, fds).inspect_err(|it| self.refuse_for_fds(it))
    }

    /// Tells the dialler if `error`, from passing fds, is one that trying again may mend.
    pub(super) fn refuse_for_fds(&mut self, error: &Error) {
        if error.kind() == ErrorKind::LimitReached {
            self.refuse(Refusal::Files);
        }
    }

    pub(crate) fn refuse(&mut self, why: Refusal) {
        _ = self.say(&Greeting::new(why as u8, ActsFor::UNUSED).0, &[]);
        // Closing a socket with bytes unread resets it, which can overtake the refusal.
        _ = net::recv(&self.socket, &mut [0; CHUNK], RecvFlags::empty());
    }

    /// Reads at most what fits, so that no frame is taken. Returns 0 if nothing has come.
    pub(super) fn hear(&mut self, into: &mut [u8], fds: &mut Vec<ParentFd>) -> Result<usize> {
        let Some(session) = &mut self.tls else { return receive(&self.socket, into, fds) };
        if session.plaintext().is_ok_and(<[u8]>::is_empty) {
            decrypt(&self.socket, session)?;
        }
        let bytes = session.plaintext().map_err(|_| hung_up())?;
        let len = bytes.len().min(into.len());
        into[..len].copy_from_slice(&bytes[..len]);
        session.consume(len);
        Ok(len)
    }

    /// The first byte that waits to be read, if one has come.
    pub(super) fn peek(&self) -> Result<Option<u8>> {
        let mut first = [0];
        match net::recv(&self.socket, &mut first, RecvFlags::PEEK) {
            Ok((0, _)) => Err(hung_up()),
            Ok(_) => Ok(Some(first[0])),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(cause) => Err(Error::system("hear from the peer", cause)),
        }
    }

    /// Goes on with TLS's own handshake. Once that is over, returns the session's binding.
    pub(super) fn secure(&mut self) -> Result<Option<[u8; 32]>> {
        let session = self.tls.as_mut().ok_or(ErrorKind::Protocol)?;
        decrypt(&self.socket, session)?;
        if session.is_handshaking() {
            return Ok(None);
        }
        session.binding().map(Some)
    }

    /// Sends what TLS has waiting; returns whether some is left.
    pub(super) fn flush(&mut self) -> bool {
        self.tls.as_mut().is_some_and(|session| {
            session.send(self.socket.as_fd());
            session.has_unsent()
        })
    }
}
