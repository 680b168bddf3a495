//! Frames on their way to the socket.

use super::{Pipe, Staging, io_vector};
use crate::memory::Span;
use crate::wire::{HEAD, Head, PIECE};
use rustix::io::Errno;
use std::os::fd::{AsRawFd, BorrowedFd};

static ZEROS: [u8; PIECE] = [0; PIECE];

/// Staged bytes `start..end` are unsent, with at most one body, unstaged, somewhere among them.
pub(super) struct Outgoing {
    staging: Staging,
    start: usize,
    end: usize,
    /// What is left of the body, and the staged byte that it goes before.
    body: Option<(Span, usize)>,
    was_refused: bool,
    /// Why it sends no more.
    pub failure: Option<Errno>,
}

impl Outgoing {
    pub(super) fn new(staging: Staging) -> Self {
        Self { staging, start: 0, end: 0, body: None, was_refused: false, failure: None }
    }

    #[inline]
    pub(super) fn reserve(&mut self, len: usize) -> Option<Span> {
        let room = Some(self.staging.span().skip(self.end)).filter(|room| room.len() >= len);
        self.was_refused |= room.is_none();
        room
    }

    #[inline]
    pub(super) fn commit(&mut self, len: usize) {
        self.end += len;
    }

    pub(super) fn capacity(&mut self) -> usize {
        self.staging.span().len()
    }

    pub(super) fn has_body(&self) -> bool {
        self.body.is_some()
    }

    pub(super) fn send_body(&mut self, head: Head, body: Span) -> usize {
        if self.has_body() || self.end + HEAD > self.capacity() {
            self.was_refused = true;
            return 0;
        }
        // Whole words only, so that it needs no padding.
        let body = body.take(body.len() & !7);
        self.staging.span().store(self.end, &[head[0] | (HEAD + body.len()) as u64, head[1]]);
        self.end += HEAD;
        self.body = Some((body, self.end));
        body.len()
    }

    pub(super) fn abandon_body(&mut self) {
        if let Some((body, _)) = &mut self.body {
            // SAFETY: a static, which is only ever read.
            *body = unsafe { Span::new(ZEROS.as_ptr().cast_mut(), PIECE, Span::PRIVATE) }
                .take(body.len());
        }
    }

    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        (self.start != self.end || self.body.is_some()) && self.failure.is_none()
    }

    #[inline]
    pub(super) fn flush(&mut self, mut pipe: impl Pipe) -> bool {
        if !self.is_blocked() {
            return false;
        }
        let staged = self.staging.span().take(self.end);
        let (body, body_at) = self.body.unwrap_or((Span::EMPTY, self.end));
        let parts = [staged.take(body_at).skip(self.start), body, staged.skip(body_at)];
        let sent = match pipe.send(parts) {
            Ok(sent) => sent,
            Err(cause) => {
                let may_pass =
                    matches!(cause, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM);
                self.failure = (!may_pass).then_some(cause);
                return false;
            }
        };
        let of_body = sent.saturating_sub(parts[0].len()).min(body.len());
        self.start += sent - of_body;
        // Whole words are dropped from the front, so that frames stay aligned.
        let dropped = self.start & !7;
        staged.copy_from(staged.skip(dropped));
        (self.start, self.end) = (self.start - dropped, self.end - dropped);
        self.body = (of_body < body.len()).then(|| (body.skip(of_body), body_at - dropped));
        std::mem::take(&mut self.was_refused)
    }
}

#[inline]
pub(super) fn send(socket: BorrowedFd<'_>, parts: [Span; 3]) -> Result<usize, Errno> {
    let (fd, flags) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
    let mut vectors = parts.map(io_vector);
    // SAFETY: the spans are mapped, the kernel only reads them, and zeros are a valid `msghdr`.
    let sent = unsafe {
        if parts[1].len() == 0 {
            libc::send(fd, vectors[0].iov_base, vectors[0].iov_len, flags)
        } else {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), 3);
            libc::sendmsg(fd, &message, flags)
        }
    };
    super::outcome(sent)
}
