//! The tcp link inside TLS: the same frames, which pass through rustls on their way.
//!
//! It is a link of its own, so that plain tcp pays nothing for it.

use super::{Pipe, TcpLink};
use crate::error::{ErrorKind, Result};
use crate::link::data::{Link, Signal};
use crate::memory::{Run, Span};
use crate::trust::tls::{BATCH, Session};
use crate::wire::{Head, Progress, Sink, Wire};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

/// What one system call reads.
const CHUNK: usize = 64 << 10;

pub(crate) struct TlsLink {
    plain: TcpLink,
    session: Box<Session>,
    /// Frames that came with the greeting are out of the socket, which so does not tell of them.
    has_early_frames: bool,
}

struct Records<'a> {
    session: &'a mut Session,
    socket: BorrowedFd<'a>,
}

impl Records<'_> {
    /// Encrypts a batch, and returns its length. Spans may change under a reader, so rustls is
    /// given a copy.
    fn encrypt(&mut self, parts: &mut [Span; 3]) -> usize {
        let (mut room, mut len) = (MaybeUninit::<[u64; BATCH / 8]>::uninit(), 0);
        // SAFETY: the array outlives the span.
        let batch = unsafe { Span::new(room.as_mut_ptr().cast(), BATCH, Span::PRIVATE) };
        for part in *parts {
            let part = part.take(BATCH - len);
            batch.skip(len).copy_from(part);
            len += part.len();
        }
        // SAFETY: those bytes were just written, and nothing else has the array.
        let taken =
            self.session.encrypt(unsafe { std::slice::from_raw_parts(batch.as_ptr(), len) });
        parts.iter_mut().fold(taken, |left, part| {
            let used = left.min(part.len());
            *part = part.skip(used);
            left - used
        });
        taken
    }
}

impl Pipe for Records<'_> {
    fn read(&mut self, first: Span, _: Span) -> Result<usize> {
        let bytes = self.session.plaintext()?;
        let len = bytes.len().min(first.len());
        // SAFETY: the bytes are borrowed until the copy is over, and are only read.
        first.copy_from(unsafe { Span::new(bytes.as_ptr().cast_mut(), len, Span::PRIVATE) });
        self.session.consume(len);
        Ok(len)
    }

    fn send(&mut self, mut parts: [Span; 3]) -> Result<usize, Errno> {
        let mut sent = 0;
        while !self.session.has_unsent()
            && let taken @ 1.. = self.encrypt(&mut parts)
        {
            sent += taken;
            self.session.send(self.socket);
        }
        if sent == 0 { Err(Errno::AGAIN) } else { Ok(sent) }
    }
}

impl TlsLink {
    pub(crate) fn new(plain: TcpLink, mut session: Box<Session>) -> Self {
        let has_early_frames = !session.plaintext().is_ok_and(<[u8]>::is_empty);
        Self { plain, session, has_early_frames }
    }
}

impl Link for TlsLink {
    fn signal(&self) -> Signal {
        Signal::Fd
    }

    fn flush(&mut self) -> bool {
        let socket = self.plain.socket.as_fd();
        self.session.send(socket);
        self.plain.outgoing.flush(Records { session: &mut self.session, socket })
    }

    /// All that is read is delivered, since only the socket brings the reactor back.
    fn receive(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let (socket, session) = (self.plain.socket.as_fd(), &mut *self.session);
        let mut deliver = |session: &mut Session| -> Result<()> {
            while self.plain.incoming.receive(Records { session, socket }, sink)? {}
            Ok(())
        };
        let had_early_frames = std::mem::take(&mut self.has_early_frames);
        if had_early_frames {
            deliver(session)?;
        }
        let mut chunk = [MaybeUninit::uninit(); CHUNK];
        let mut rest: &[u8] = match net::recv(socket, &mut chunk, RecvFlags::empty()) {
            Ok(((bytes @ [_, ..], _), _)) => bytes,
            Err(Errno::AGAIN | Errno::INTR) => &[],
            _ => return Err(ErrorKind::PeerLost.into()),
        };
        let has_read = !rest.is_empty();
        while !rest.is_empty() {
            session.decrypt(&mut rest)?;
            deliver(session)?;
        }
        // The reactor has to look again at what to watch for.
        let was_blocked = self.awaits_writable();
        let has_room = self.flush() || was_blocked != self.awaits_writable();
        Ok(has_room || has_read || had_early_frames)
    }

    fn has_unsent(&self) -> bool {
        self.plain.has_unsent() || self.awaits_writable()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.plain.fd()
    }

    fn awaits_writable(&self) -> bool {
        self.plain.awaits_writable() || self.session.has_unsent() || self.has_early_frames
    }

    fn close(&mut self) -> Progress {
        self.session.close(self.plain.socket.as_fd());
        self.plain.close()
    }
}

impl Wire for TlsLink {
    fn reserve(&mut self, len: usize) -> Option<Run> {
        self.plain.reserve(len)
    }

    fn commit(&mut self, len: usize) {
        self.plain.commit(len);
    }

    fn send_body(&mut self, head: Head, body: Span) -> usize {
        self.plain.send_body(head, body)
    }

    fn abandon_body(&mut self) {
        self.plain.abandon_body();
    }
}
