//! Answering the peer's pulls with fragments, in the order that they came.

use super::{MAX_PULLS, Session};
use crate::error::{ErrorKind, Result};
use crate::layout::{Opcode, rights};
use crate::memory::Span;
use crate::protocol::frame::{self, Frame, FrameKind, violation};
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::{OpIndex, Stage};
use crate::wire::{PIECE, Wire};

#[derive(Clone, Copy)]
pub(super) struct Pull {
    /// An operation's id, or a region's handle.
    source: u64,
    offset: u64,
    left: u32,
    is_region: bool,
}

impl Session {
    pub(super) fn pull_arrived(&mut self, frame: &Frame) -> Result<()> {
        let [offset, len] = frame.words()?;
        if self.pulls.len() == MAX_PULLS || !(1..=PIECE as u64).contains(&len) {
            return Err(violation("too many or too large pulls"));
        }
        let is_region = frame.kind == FrameKind::PullRegion;
        self.pulls.push_back(Pull { source: frame.id, offset, left: len as u32, is_region });
        Ok(())
    }

    pub(super) fn serve(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) -> Result<()> {
        let mut budget = PIECE;
        while let Some(&pull) = self.pulls.front() {
            if budget == 0 {
                ledger.due.push(self.seat);
                break;
            }
            let sent = match self.source_of(ledger, pull)? {
                Ok((index, bytes)) => {
                    let sent =
                        wire.send_body(frame::head(FrameKind::Fragment as u8, 0, 0, 0), bytes);
                    self.last_served = if sent == 0 { self.last_served } else { Some(index) };
                    sent
                }
                Err(why) if self.send_words(ledger, wire, FrameKind::Skip, why as u64, &[]) => {
                    pull.left as usize
                }
                Err(_) => 0,
            };
            if sent == 0 {
                break;
            }
            self.liveness.has_spoken = true;
            budget = budget.saturating_sub(sent);
            self.pulls[0] = Pull {
                offset: pull.offset.wrapping_add(sent as u64),
                left: pull.left - sent as u32,
                ..pull
            };
            if self.pulls[0].left == 0 {
                self.pulls.pop_front();
            }
        }
        Ok(())
    }

    /// The next bytes of a pull, or why it is skipped. Looked up afresh for every fragment, since
    /// a cancel may come between two.
    fn source_of(&self, ledger: &Ledger, pull: Pull) -> Result<Result<(OpIndex, Span), ErrorKind>> {
        let len = pull.left as usize;
        if pull.is_region {
            return Ok(self.exposures.access(
                &ledger.ops,
                [pull.source, pull.offset],
                len,
                rights::READ,
            ));
        }
        let is_on_offer = |&index: &OpIndex| {
            let op = &ledger.ops[index];
            op.lent && op.stage == Stage::Active && op.opcode != Opcode::Expose
        };
        let Some(index) = self.own_op(ledger, pull.source).filter(is_on_offer) else {
            return Ok(Err(ErrorKind::Cancelled));
        };
        let body = &ledger.ops[index].body;
        if pull.offset.saturating_add(len as u64) > body.len as u64 {
            return Err(violation("a pull past the end"));
        }
        Ok(Ok((index, ledger.memories.part_at(body, pull.offset as usize)?.take(len))))
    }
}
