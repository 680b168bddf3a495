//! Small frames that wait for room on the link: answers, refusals, counts of copies, and advice of
//! cancels.

use super::frame::{FrameKind, violation};
use super::list::List;
use super::refusals::Refusal;
use super::state::ClientState;
use super::writer::FrameWriter;
use crate::error::{ErrorKind, Result};
use crate::level::{DEEPEST_REQUEST, FIRST_REPLY, LEVELS};
use std::collections::VecDeque;

/// Messages that may wait for an `Answer`, and replies for a `Taken`. This bounds the acks that
/// the other side has to keep, and the memory windows of one connection.
pub(super) const MAX_UNANSWERED: usize = 32;
/// A lane carries one more of those. Each level of requests has one, and so have one-sided operations.
pub(super) const REQUEST_LANES: usize = DEEPEST_REQUEST as usize + 2;
/// With one for each level of replies.
pub(super) const LANES: usize = REQUEST_LANES + LEVELS - FIRST_REPLY as usize;
const MAX_ACKS: usize = 2 * MAX_UNANSWERED + LANES;
const MAX_VALUES: usize = MAX_UNANSWERED + REQUEST_LANES;
/// Few enough to leave most of those for messages that the peer has yet to send.
const MAX_DEFERRED: usize = MAX_UNANSWERED / 4;

/// Packed, since every connection has room for many.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Ack {
    id: u64,
    kind: FrameKind,
    status: u8,
}

/// In place of a status: success, with the first of `values`.
const HAS_VALUE: u8 = u8::MAX;
/// In place of a status: a write's region was revoked, and some of it may have landed.
const CUT_SHORT: u8 = u8::MAX - 1;

pub(super) struct PendingAcks {
    /// What the next `Copied` will count.
    pub copied: u64,
    /// In the client's `Refusals`.
    pub refusals: List,
    /// In its other one, of cancels.
    pub advice: List,
    waiting: VecDeque<Ack>,
    /// How many of those are not worth a packet of their own, and the messages sent before them.
    deferred: usize,
    deferred_at: Option<u64>,
    /// What atomics found, where that is not 0.
    values: VecDeque<u64>,
}

impl PendingAcks {
    pub(super) const HEAP: usize = MAX_ACKS * size_of::<Ack>() + MAX_VALUES * 8;

    pub(super) fn new() -> Self {
        Self {
            copied: 0,
            refusals: List::default(),
            advice: List::default(),
            waiting: VecDeque::with_capacity(MAX_ACKS),
            deferred: 0,
            deferred_at: None,
            values: VecDeque::with_capacity(MAX_VALUES),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.copied == 0 && self.refusals.len | self.advice.len == 0
    }

    pub(super) fn push(
        &mut self,
        kind: FrameKind,
        id: u64,
        result: Result<u64, ErrorKind>,
    ) -> Result<()> {
        let value = result.unwrap_or(0);
        if self.waiting.len() == MAX_ACKS || (value != 0 && self.values.len() == MAX_VALUES) {
            return Err(violation("too many messages that wait for an answer"));
        }
        let status = match result {
            Ok(0) => 0,
            Ok(value) => {
                self.values.push_back(value);
                HAS_VALUE
            }
            Err(error) => error as u8,
        };
        self.waiting.push_back(Ack { id, kind, status });
        Ok(())
    }

    /// Has the last answer, which fails a write, say that some of it may have landed.
    pub(super) fn note_cut_short(&mut self) {
        if let Some(ack) = self.waiting.back_mut() {
            ack.status = CUT_SHORT;
        }
    }

    /// Lets the next answer wait for a message to leave with, which is usually its reply.
    pub(super) fn defer_next(&mut self) {
        self.deferred += usize::from(self.deferred < MAX_DEFERRED);
    }

    /// Has the deferred answers leave too. Returns whether there are any.
    pub(super) fn hasten(&mut self) -> bool {
        self.deferred_at = None;
        std::mem::take(&mut self.deferred) != 0
    }

    /// Tells the peer of a cancel that it need not answer, unless too many wait already.
    pub(super) fn advise_cancel(&mut self, state: &mut ClientState, id: u64) {
        let cancel = Refusal::of_failed_reply(id, ErrorKind::Cancelled);
        _ = state.advice.push(&mut self.advice, &mut state.ops, cancel);
    }

    /// `messages` counts those that this side has sent.
    pub(super) fn send(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        messages: u64,
    ) {
        let rx = &mut state.rx;
        if self.copied != 0 && out.send(rx, FrameKind::Copied, self.copied, &[]) {
            self.copied = 0;
        }
        if self.deferred != 0
            && (self.deferred != self.waiting.len()
                || self.refusals.len != 0
                || *self.deferred_at.get_or_insert(messages) != messages)
        {
            self.hasten();
        }
        while self.deferred == 0
            && let Some(&Ack { id, kind, status }) = self.waiting.front()
        {
            let has_value = status == HAS_VALUE;
            let words = match status {
                HAS_VALUE => [0, self.values[0]],
                CUT_SHORT => [ErrorKind::UnknownRegion as u64, 1],
                _ => [status.into(), 0],
            };
            if !out.send(rx, kind, id, &words) {
                return;
            }
            self.waiting.pop_front();
            if has_value {
                self.values.pop_front();
            }
        }
        state.refusals.remove_while(&mut self.refusals, &mut state.ops, |refusal| {
            let Refusal { call, cause, reason, .. } = refusal;
            out.send(rx, FrameKind::Refuse, call, &[cause as u64, reason as u64])
        });
        state.advice.remove_while(&mut self.advice, &mut state.ops, |cancel| {
            out.send(rx, FrameKind::Cancel, cancel.call, &[0, 0])
        });
    }
}
