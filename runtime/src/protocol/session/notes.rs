//! Small frames that wait for room on the link: answers, and advice of cancels.

use super::{MAX_UNANSWERED, Session, State};
use crate::error::{ErrorKind, Result};
use crate::protocol::frame::{FrameKind, violation};
use crate::protocol::ledger::Ledger;
use crate::wire::Wire;
use std::collections::VecDeque;

/// Cancels of small calls are advice, and are dropped beyond this many.
const MAX_ADVICE: usize = 16;
const MAX_NOTES: usize = 2 * MAX_UNANSWERED + MAX_ADVICE;

/// Packed, since every connection has room for many.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Note {
    id: u64,
    kind: FrameKind,
    status: u8,
}

/// In place of a status: success, with the first of `values`.
const HAS_VALUE: u8 = u8::MAX;

pub(super) struct Notes {
    waiting: VecDeque<Note>,
    /// What atomics found, where that is not 0.
    values: VecDeque<u64>,
}

impl Notes {
    pub(super) const HEAP: usize = MAX_NOTES * size_of::<Note>() + MAX_UNANSWERED * 8;

    pub(super) fn new() -> Self {
        Self {
            waiting: VecDeque::with_capacity(MAX_NOTES),
            values: VecDeque::with_capacity(MAX_UNANSWERED),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

impl Session {
    pub(super) fn note(
        &mut self,
        kind: FrameKind,
        id: u64,
        result: Result<u64, ErrorKind>,
    ) -> Result<()> {
        if self.state == State::Ended {
            return Ok(());
        }
        let (Notes { waiting, values }, value) = (&mut self.notes, result.unwrap_or(0));
        if waiting.len() == MAX_NOTES || (value != 0 && values.len() == MAX_UNANSWERED) {
            return Err(violation("too many messages that wait for an answer"));
        }
        let status = match result {
            Ok(0) => 0,
            Ok(value) => {
                values.push_back(value);
                HAS_VALUE
            }
            Err(error) => error as u8,
        };
        waiting.push_back(Note { id, kind, status });
        Ok(())
    }

    /// Tells the peer of a cancel that it need not answer, unless too many wait already.
    pub(super) fn advise_cancel(&mut self, id: u64) -> Result<()> {
        let has_room = self.notes.waiting.len() < MAX_ADVICE;
        if has_room { self.note(FrameKind::Cancel, id, Ok(0)) } else { Ok(()) }
    }

    pub(super) fn send_notes(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) {
        while let Some(&Note { id, kind, status }) = self.notes.waiting.front() {
            let has_value = status == HAS_VALUE;
            let words = if has_value { [0, self.notes.values[0]] } else { [status.into(), 0] };
            if !self.send_words(ledger, wire, kind, id, &words) {
                return;
            }
            self.notes.waiting.pop_front();
            if has_value {
                self.notes.values.pop_front();
            }
        }
    }
}
