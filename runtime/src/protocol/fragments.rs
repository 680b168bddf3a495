//! Answering the peer's pulls with fragments, in the order that they came.
//!
//! While there are none, a body may be *pushed*: sent right behind its RTS, to save a round trip. That
//! binds the peer to nothing. If it has no room, it discards the bytes and pulls them later.

use super::SessionId;
use super::fetcher::{MAX_PULLS, WINDOW};
use super::frame::{self, Frame, FrameKind, violation};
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
}

pub(super) struct FragmentServer {
    pulls: VecDeque<Pull>,
    /// Whether the first of those is a push.
    pub is_pushing: bool,
    pub is_invited: bool,
    /// The bytes of messages that have gone before the pulls, less those of the fragments since.
    overtaken: u32,
    /// Whose bytes the link may still be reading.
    last_served: Option<OpIndex>,
    /// All that it has served, and the part of that which came from regions.
    pub bytes: u64,
    pub region_bytes: u64,
}

/// Whether a body of this length is one to push, if the peer invites that.
pub(super) fn can_be_pushed(len: usize) -> bool {
    (MAX_SMALL + 1..=PIECE).contains(&len)
}

impl Default for FragmentServer {
    fn default() -> Self {
        let pulls = VecDeque::with_capacity(MAX_PULLS + 1);
        let (is_pushing, is_invited) = (false, false);
        Self {
            pulls,
            is_pushing,
            is_invited,
            overtaken: 0,
            last_served: None,
            bytes: 0,
            region_bytes: 0,
        }
    }
}

impl FragmentServer {
    pub(super) const HEAP: usize = (MAX_PULLS + 1) * size_of::<Pull>();

    pub(super) fn is_empty(&self) -> bool {
        self.pulls.is_empty()
    }

    /// A frame of `len` bytes has gone first.
    pub(super) fn give_way(&mut self, len: usize) {
        self.overtaken += if self.is_empty() { 0 } else { len as u32 };
    }

    /// Whether messages have to wait. They go first, but on a full link they would take all the room
    /// that comes, so once they are a piece ahead they go byte for byte with the fragments.
    pub(super) fn has_turn(&self) -> bool {
        self.overtaken as usize >= PIECE
    }

    pub(super) fn on_pull(&mut self, frame: &Frame<'_>) -> Result<()> {
        let [offset, len] = frame.words()?;
        if self.pulls.len() == MAX_PULLS + usize::from(self.is_pushing)
            || !(1..=PIECE as u64).contains(&len)
        {
            return Err(violation("too many or too large pulls"));
        }
        let is_region = frame.code == FrameKind::PullRegion as u8;
        self.pulls.push_back(Pull { source: frame.id, offset, left: len as u32, is_region });
        Ok(())
    }

    /// Returns whether the body of the transfer `source` will follow its RTS. The bodies that are
    /// still `unanswered` may lie in front of a small message, so they are kept to about a window.
    pub(super) fn push(&mut self, source: u64, len: usize, unanswered: usize) -> bool {
        let may_push =
            self.is_invited && self.is_empty() && can_be_pushed(len) && unanswered * len < WINDOW;
        if may_push {
            self.pulls.push_back(Pull { source, offset: 0, left: len as u32, is_region: false });
            self.is_pushing = true;
        }
        may_push
    }

    /// Stops the link from reading the buffers of an operation that is about to let go of them.
    pub(super) fn forget(&mut self, out: &mut FrameWriter<'_>, index: OpIndex) {
        if self.last_served.take_if(|served| *served == index).is_some() {
            out.wire().abandon_body();
        }
    }

    /// Returns whether messages that waited for it may go now.
    pub(super) fn serve(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        session: SessionId,
        exposures: &Exposures,
    ) -> Result<bool> {
        if self.is_empty() {
            return Ok(false);
        }
        let (was_pushing, had_turn) = (self.is_pushing, self.has_turn());
        // A body of one piece goes at once, while its bytes are in the cache.
        let first = self.pulls[0];
        let is_short =
            was_pushing || (self.pulls.len() == 1 && first.offset == 0 && !first.is_region);
        let mut budget = if is_short { PIECE } else { state.schedule.bulk.budget(session.index()) };
        while let Some(pull) = self.pulls.front_mut() {
            if budget == 0 {
                state.schedule.bulk.wait(session.index());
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
            let sent = match found {
                Ok((index, bytes)) => {
                    let head = frame::head(FrameKind::Fragment as u8, 0, 0, 0);
                    // A region is copied now, since its owner may be changing it.
                    let tag = (!pull.is_region).then(|| Work::Withdrawal.tag(index, 0));
                    let lent = tag.and_then(|tag| out.wire().lend_body(head, bytes, tag));
                    state.ops[index].holds += u32::from(lent.is_some_and(|len| len != 0));
                    let sent = lent.unwrap_or_else(|| out.wire().send_body(head, bytes));
                    self.region_bytes += if pull.is_region { sent as u64 } else { 0 };
                    self.last_served = if sent == 0 { self.last_served } else { Some(index) };
                    sent
                }
                Err(why) if out.send(&mut state.rx, FrameKind::Skip, why as u64, &[]) => {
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
            state.schedule.bulk.spend(sent);
            self.overtaken = self.overtaken.saturating_sub(sent as u32);
            (pull.offset, pull.left) =
                (pull.offset.wrapping_add(sent as u64), pull.left - sent as u32);
            if pull.left == 0 {
                self.pulls.pop_front();
                self.is_pushing = false;
            }
        }
        if self.is_empty() {
            self.overtaken = 0;
        }
        Ok((was_pushing && !self.is_pushing) || (had_turn && !self.has_turn()))
    }
}

/// The next bytes of a message's body. Looked up afresh for every fragment, since a cancel may
/// come between two.
fn body_of(state: &ClientState, session: SessionId, pull: Pull) -> Result<Option<(OpIndex, Span)>> {
    let is_lent = |&index: &OpIndex| {
        let op = &state.ops[index];
        op.lent && op.stage == Stage::Active && op.opcode != Opcode::Expose
    };
    let Some(index) = state.ops.find_on(session.handle, pull.source).filter(is_lent) else {
        return Ok(None);
    };
    let body = &state.ops.detail(index).body;
    if pull.offset.saturating_add(pull.left.into()) > body.len as u64 {
        return Err(violation("a pull past the end"));
    }
    Ok(Some((index, state.memories.part_at(body, pull.offset as usize)?.take(pull.left as usize))))
}
