//! Sending bodies as fragments, in turn: those that the peer pulls, and those that are pushed.
//!
//! A push saves a round trip, and promises nothing: a peer that has no room for the body discards it,
//! and pulls it later.

use super::SessionId;
use super::fetcher::{MAX_PULLS, MAX_PUSHES, WINDOW};
use super::frame::{self, Frame, FrameKind, PUSHED, violation};
use super::ops::{OpIndex, Stage};
use super::regions::Exposures;
use super::state::ClientState;
use super::writer::{FrameWriter, Work};
use crate::error::{ErrorKind, Result};
use crate::layout::{Opcode, rights};
use crate::memory::Span;
use crate::wire::{MAX_SMALL, PIECE};
use std::collections::VecDeque;

#[derive(Clone, Copy)]
struct Pull {
    /// An operation's id, or a region's handle.
    source: u64,
    offset: u64,
    left: u32,
    is_region: bool,
    /// Whether this side made it, on the peer's behalf.
    is_push: bool,
}

pub(super) struct FragmentServer {
    pulls: VecDeque<Pull>,
    /// How many of those are pushes.
    pushes: usize,
    pub is_invited: bool,
    /// Whose bytes the link may still be reading.
    last_served: Option<OpIndex>,
    pub bytes: u64,
}

impl Default for FragmentServer {
    fn default() -> Self {
        let pulls = VecDeque::with_capacity(MAX_PULLS + MAX_PUSHES);
        Self { pulls, pushes: 0, is_invited: false, last_served: None, bytes: 0 }
    }
}

impl FragmentServer {
    pub(super) const HEAP: usize = (MAX_PULLS + MAX_PUSHES) * size_of::<Pull>();

    pub(super) fn is_empty(&self) -> bool {
        self.pulls.is_empty()
    }

    pub(super) fn on_pull(&mut self, frame: &Frame<'_>) -> Result<()> {
        let [offset, len] = frame.words()?;
        if self.pulls.len() - self.pushes == MAX_PULLS || !(1..=PIECE as u64).contains(&len) {
            return Err(violation("too many or too large pulls"));
        }
        let is_region = frame.code == FrameKind::PullRegion as u8;
        let (source, left) = (frame.id, len as u32);
        self.pulls.push_back(Pull { source, offset, left, is_region, is_push: false });
        Ok(())
    }

    /// Returns whether the body of the transfer `source` will follow its RTS. Others are still
    /// `unanswered`, and so may lie in front of a small message.
    pub(super) fn push(&mut self, source: u64, len: usize, unanswered: usize) -> bool {
        let may_push = self.is_invited
            && (MAX_SMALL + 1..=PIECE).contains(&len)
            && self.pushes < MAX_PUSHES
            && unanswered * len < WINDOW;
        if may_push {
            let left = len as u32;
            self.pulls.push_back(Pull { source, offset: 0, left, is_region: false, is_push: true });
            self.pushes += 1;
        }
        may_push
    }

    /// Stops the link from reading the buffers of an operation that is about to let go of them.
    pub(super) fn forget(&mut self, out: &mut FrameWriter<'_>, index: OpIndex) {
        if self.last_served.take_if(|served| *served == index).is_some() {
            out.wire().abandon_body();
        }
    }

    pub(super) fn serve(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        session: SessionId,
        exposures: &Exposures,
    ) -> Result<()> {
        let mut budget = PIECE;
        while let Some(pull) = self.pulls.front_mut() {
            if budget == 0 {
                state.schedule.due.push(session.index());
                break;
            }
            let found = if pull.is_region {
                exposures.access(
                    &state.ops,
                    [pull.source, pull.offset],
                    pull.left as usize,
                    rights::READ,
                )
            } else {
                body_of(state, session, *pull)?.ok_or(ErrorKind::Cancelled)
            };
            let stream = if pull.is_push { PUSHED } else { 0 };
            let sent = match found {
                Ok((index, bytes)) => {
                    let head = frame::head(FrameKind::Fragment as u8, 0, 0, stream);
                    // A region is copied now, since its owner may be changing it.
                    let tag = (!pull.is_region).then(|| Work::Withdrawal.tag(index, 0));
                    let lent = tag.and_then(|tag| out.wire().lend_body(head, bytes, tag));
                    state.ops[index].holds += u32::from(lent.is_some_and(|len| len != 0));
                    let sent = lent.unwrap_or_else(|| out.wire().send_body(head, bytes));
                    self.last_served = if sent == 0 { self.last_served } else { Some(index) };
                    sent
                }
                Err(why) if out.send(&mut state.rx, FrameKind::Skip, why as u64 | stream, &[]) => {
                    pull.left as usize
                }
                Err(_) => 0,
            };
            if sent == 0 {
                break;
            }
            state.rx.credits(session.index()).has_spoken = true;
            self.bytes += sent as u64;
            budget = budget.saturating_sub(sent);
            (pull.offset, pull.left) =
                (pull.offset.wrapping_add(sent as u64), pull.left - sent as u32);
            if pull.left == 0 {
                self.pushes -= usize::from(pull.is_push);
                self.pulls.pop_front();
            }
        }
        Ok(())
    }
}

/// The next bytes of a message's body. Looked up afresh for every fragment, since a cancel may
/// come between two.
fn body_of(state: &ClientState, session: SessionId, pull: Pull) -> Result<Option<(OpIndex, Span)>> {
    let is_on_offer = |&index: &OpIndex| {
        let op = &state.ops[index];
        op.lent && op.stage == Stage::Active && op.opcode != Opcode::Expose
    };
    let Some(index) = state.ops.find_on(session.handle, pull.source).filter(is_on_offer) else {
        return Ok(None);
    };
    let body = &state.ops.detail(index).body;
    if pull.offset.saturating_add(pull.left.into()) > body.len as u64 {
        return Err(violation("a pull past the end"));
    }
    Ok(Some((index, state.memories.part_at(body, pull.offset as usize)?.take(pull.left as usize))))
}
