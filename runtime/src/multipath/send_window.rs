//! The protocol's frames, kept until the peer has them. A frame's position is the number of bytes
//! before it, so the peer knows one that comes a second time, on whichever path.

use super::frame::{self, Kind, violation};
use crate::error::Result;
use crate::memory::{Run, Span};
use crate::wire::{MAX_FRAME, Wire};

/// The most bytes that await an acknowledgement.
pub(super) const WINDOW: usize = 112 << 10;

/// With room for a frame to run over the end.
const LEN: usize = WINDOW + MAX_FRAME;

pub(super) struct SendWindow {
    /// Only ever reached through spans.
    ring: Vec<u64>,
    acknowledged: u64,
    sent: u64,
    written: u64,
    /// Whether the path has yet to be told where it goes on from.
    must_resume: bool,
}

fn offset(position: u64) -> usize {
    (position % WINDOW as u64) as usize
}

impl SendWindow {
    pub(super) const HEAP: usize = LEN;

    pub(super) fn new() -> Self {
        Self { ring: vec![0; LEN / 8], acknowledged: 0, sent: 0, written: 0, must_resume: true }
    }

    fn ring(&mut self) -> Span {
        // SAFETY: the vector is never resized, and no reference to its contents is made.
        unsafe { Span::new(self.ring.as_mut_ptr().cast(), LEN, Span::PRIVATE) }
    }

    pub(super) fn unacknowledged(&self) -> usize {
        (self.written - self.acknowledged) as usize
    }

    pub(super) fn reserve(&mut self, len: usize) -> Option<Span> {
        let (free, at) = (WINDOW - self.unacknowledged(), offset(self.written));
        (len <= free).then(|| self.ring().cut(at, free.min(WINDOW - at).max(len)))
    }

    pub(super) fn commit(&mut self, len: usize) {
        // What ran over may hold the start of a frame, which is looked for at the front.
        if let Some(over) = (offset(self.written) + len).checked_sub(WINDOW) {
            let ring = self.ring();
            ring.copy_from(ring.cut(WINDOW, over));
        }
        self.written += len as u64;
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent != self.written
    }

    pub(super) fn acknowledge(&mut self, position: u64) -> Result<()> {
        if position > self.written || !position.is_multiple_of(8) {
            return Err(violation("an acknowledgement of nothing"));
        }
        self.acknowledged = self.acknowledged.max(position);
        if self.sent < self.acknowledged {
            self.rewind();
        }
        Ok(())
    }

    /// For another path, which is sent all that may not have arrived.
    pub(super) fn rewind(&mut self) {
        (self.sent, self.must_resume) = (self.acknowledged, true);
    }

    /// Sends what there is room for, and returns how many bytes that was.
    pub(super) fn send(&mut self, link: &mut dyn Wire) -> Result<usize> {
        let before = self.sent;
        if self.must_resume && !frame::send(link, Kind::Resume, self.sent, &[]) {
            return Ok(0);
        }
        self.must_resume = false;
        while self.has_unsent() {
            let at = offset(self.sent);
            let unsent = self.ring().skip(at).take((self.written - self.sent) as usize);
            let first = frame::measure(unsent).filter(|&(len, _)| len <= MAX_FRAME);
            let (mut len, _) = first.ok_or_else(|| violation("an acknowledgement amid a frame"))?;
            let Some(room) = link.reserve(len).map(Run::span) else { break };
            while at + len < WINDOW
                && let Some((next, _)) = frame::measure(unsent.take(room.len()).skip(len))
            {
                len += next;
            }
            room.copy_from(unsent.take(len));
            link.commit(len);
            self.sent += len as u64;
        }
        Ok((self.sent - before) as usize)
    }
}
