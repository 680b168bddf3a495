//! Cutting the socket's bytes into frames.

use super::{Pipe, Staging, io_vector};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::wire::{HEAD, Head, MAX_FRAME, PIECE, Sink, whole_words};
use rustix::io::Errno;
use std::os::fd::{AsRawFd, BorrowedFd};

pub(super) struct Incoming {
    staging: Staging,
    /// Staged bytes: the start of a frame that is not whole yet.
    len: usize,
    /// A large frame that is being read in place, and how much of it is left. Nothing is staged
    /// meanwhile.
    body: Option<(Head, usize)>,
}

impl Incoming {
    pub(super) fn new(staging: Staging) -> Self {
        Self { staging, len: 0, body: None }
    }

    /// Reads once; returns whether bytes came.
    #[inline]
    pub(super) fn receive(&mut self, mut pipe: impl Pipe, sink: &mut dyn Sink) -> Result<bool> {
        let staging = self.staging.span();
        let Some((head, left)) = self.body else {
            let count = pipe.read(staging.skip(self.len), Span::EMPTY)?;
            self.len += count;
            return if count == 0 { Ok(false) } else { self.cut_frames(sink).map(|()| true) };
        };
        let target = sink.body_target(head, left)?;
        // After a body only the next head is read, since another body is likely to follow.
        let next = target
            .filter(|target| target.len() == left)
            .map_or(Span::EMPTY, |_| staging.take(HEAD));
        let target = target.unwrap_or(staging.take(left));
        let count = pipe.read(target, next)?;
        if count == 0 {
            return Ok(false);
        }
        self.land(sink, head, left, count.min(target.len()))?;
        self.len = count.saturating_sub(target.len());
        self.cut_frames(sink).map(|()| true)
    }

    fn land(&mut self, sink: &mut dyn Sink, head: Head, left: usize, len: usize) -> Result<()> {
        self.body = (len < left).then_some((head, left - len));
        sink.body_landed(head, len)
    }

    #[inline]
    fn cut_frames(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let staging = self.staging.span();
        let mut rest = staging.take(self.len);
        loop {
            if let Some((head, left)) = self.body.filter(|_| rest.len() != 0) {
                let target = sink.body_target(head, left)?;
                let bytes = rest.take(target.map_or(left, Span::len));
                if let Some(target) = target {
                    target.copy_from(bytes);
                }
                self.land(sink, head, left, bytes.len())?;
                rest = rest.skip(bytes.len());
                continue;
            }
            if rest.len() < HEAD {
                break;
            }
            let (len, whole) = (rest.load::<u32>(0) as usize, whole_frames(rest));
            if whole != 0 {
                sink.frames(rest.take(whole).into(), None)?;
                rest = rest.skip(whole);
            } else if (HEAD..=MAX_FRAME).contains(&len) {
                break;
            } else if (HEAD..=HEAD + PIECE).contains(&len) && len.is_multiple_of(8) {
                self.body = Some((rest.load(0), len - HEAD));
                rest = rest.skip(HEAD);
            } else {
                return Err(Error::new(
                    ErrorKind::Protocol,
                    "the peer sent a frame of impossible length",
                ));
            }
        }
        staging.copy_from(rest);
        self.len = rest.len();
        Ok(())
    }
}

/// How many of the first bytes are whole frames of ordinary size.
fn whole_frames(bytes: Span) -> usize {
    let mut end = 0;
    while let Some(head) = bytes.get(end, HEAD)
        && let len @ HEAD..=MAX_FRAME = head.load::<u32>(0) as usize
        && bytes.get(end, whole_words(len)).is_some()
    {
        end += whole_words(len);
    }
    end
}

/// Returns 0 if there is nothing yet.
#[inline]
pub(super) fn read(socket: BorrowedFd<'_>, first: Span, second: Span) -> Result<usize> {
    let (fd, vectors) = (socket.as_raw_fd(), [first, second].map(io_vector));
    // SAFETY: the spans are mapped and writable, and the kernel stays within them.
    let count = unsafe {
        if second.len() == 0 {
            libc::recv(fd, vectors[0].iov_base, vectors[0].iov_len, 0)
        } else {
            libc::readv(fd, vectors.as_ptr(), 2)
        }
    };
    match super::outcome(count) {
        Ok(count @ 1..) => Ok(count),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(Errno::FAULT) => Err(super::lost_memory()),
        _ => Err(ErrorKind::PeerLost.into()),
    }
}
