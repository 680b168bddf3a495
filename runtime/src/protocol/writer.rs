//! Writing frames into the room that a link lends.

use super::ConnIndex;
use super::frame::{self, FrameKind, HAS_TIMEOUT};
use super::rx_pool::RxPool;
use crate::layout::HeaderView;
use crate::memory::{Run, Span};
use crate::wire::{HEAD, TIMEOUT_LEN, Wire, whole_words, write_head};
use zerocopy::IntoBytes;

/// Gathers one connection's frames, and commits them as a run when it is dropped.
pub(crate) struct FrameWriter<'a> {
    wire: &'a mut dyn Wire,
    conn: ConnIndex,
    /// What is left of the reservation, and how long that was at first.
    room: Run,
    reserved: usize,
}

/// Room for a frame, which is sent only if it is given to [`FrameWriter::push`].
#[derive(Clone, Copy)]
pub(super) struct Draft<'h> {
    frame: Span,
    header: HeaderView<'h>,
    has_timeout: bool,
    pub body: Span,
}

impl<'a> FrameWriter<'a> {
    #[inline]
    pub(crate) fn new(wire: &'a mut dyn Wire, conn: ConnIndex) -> Self {
        Self { wire, conn, room: Run::EMPTY, reserved: 0 }
    }

    /// The link, for anything but frames. What was written so far comes first.
    #[inline]
    pub(super) fn wire(&mut self) -> &mut dyn Wire {
        self.commit();
        self.wire
    }

    /// Ends the reservation, and has `commit` queue what was written in it.
    #[inline(always)]
    fn end_run(&mut self, commit: impl FnOnce(&mut dyn Wire, usize)) {
        let len = self.reserved - self.room.len();
        (self.room, self.reserved) = (Run::EMPTY, 0);
        if len != 0 {
            commit(self.wire, len);
        }
    }

    #[inline]
    fn commit(&mut self) {
        self.end_run(|wire, len| wire.commit(len));
    }

    /// For when the batch goes on with another connection, and may come back to this one.
    #[inline]
    pub(crate) fn leave_open(&mut self) {
        self.end_run(|wire, len| wire.commit_part(len));
    }

    #[inline(always)]
    fn reserve(&mut self, len: usize) {
        self.room = self.wire().reserve(len).unwrap_or(Run::EMPTY);
        self.reserved = self.room.len();
    }

    /// `body_len` is at most `MAX_SMALL`. `None` until the link has room again.
    #[inline(always)]
    pub(super) fn draft<'h>(
        &mut self,
        header: HeaderView<'h>,
        body_len: usize,
    ) -> Option<Draft<'h>> {
        let body_at = HEAD + whole_words(header.len());
        let len = body_at + whole_words(body_len);
        if self.room.len() < len {
            self.reserve(len);
        }
        let frame = self.room.span().split(len)?.0;
        if !body_len.is_multiple_of(8) {
            // The padding would otherwise show the peer what was last sent to another.
            frame.store(len - 8, &0_u64);
        }
        Some(Draft { frame, header, has_timeout: false, body: frame.cut(body_at, body_len) })
    }

    /// As [`Self::draft`], for a call that tells of its `timeout` unless that is 0.
    #[inline(always)]
    pub(super) fn draft_with_timeout<'h>(
        &mut self,
        header: HeaderView<'h>,
        body_len: usize,
        timeout: u64,
    ) -> Option<Draft<'h>> {
        if timeout == 0 {
            return self.draft(header, body_len);
        }
        let draft = self.draft(header, TIMEOUT_LEN + body_len)?;
        draft.body.store(0, &timeout);
        Some(Draft { has_timeout: true, body: draft.body.skip(TIMEOUT_LEN), ..draft })
    }

    /// Finishes the last draft, which carries the credits that are owed.
    #[inline(always)]
    pub(super) fn push(&mut self, rx: &mut RxPool, draft: Draft<'_>, code: u8, id: u64) {
        let Draft { frame, header, has_timeout, body } = draft;
        self.room = self.room.span().skip(frame.len()).into();
        let len = HEAD + whole_words(header.len()) + body.len();
        let [first, id] = frame::head(code, header.len(), rx.take_credits(self.conn), id);
        let (first, len) =
            if has_timeout { (first | HAS_TIMEOUT, len + TIMEOUT_LEN) } else { (first, len) };
        header.copy_to(frame.skip(HEAD));
        write_head(frame, [first | len as u64, id]);
    }

    /// Returns whether there was room.
    pub(super) fn send(
        &mut self,
        rx: &mut RxPool,
        kind: FrameKind,
        id: u64,
        words: &[u64],
    ) -> bool {
        self.send_with_header(rx, kind, id, HeaderView::EMPTY, words)
    }

    #[inline]
    pub(super) fn send_with_header(
        &mut self,
        rx: &mut RxPool,
        kind: FrameKind,
        id: u64,
        header: HeaderView<'_>,
        words: &[u64],
    ) -> bool {
        let Some(draft) = self.draft(header, size_of_val(words)) else { return false };
        draft.body.write(0, words.as_bytes());
        self.push(rx, draft, kind as u8, id);
        true
    }
}

impl Drop for FrameWriter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.commit();
    }
}

/// What the tag on a link's pending work stands for.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// Of an inbound transfer.
    Read,
    /// These two, of an operation.
    Write,
    Withdrawal,
}

impl Work {
    pub(super) fn tag(self, index: u32, len: usize) -> u64 {
        (self as u64) << 62 | (len as u64) << 32 | u64::from(index)
    }

    pub(super) fn from_tag(tag: u64) -> (Self, u32, usize) {
        let work = [Self::Read, Self::Write, Self::Withdrawal][(tag >> 62) as usize];
        (work, tag as u32, (tag << 2 >> 34) as usize)
    }
}
