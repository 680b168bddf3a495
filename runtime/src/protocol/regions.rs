//! The regions that this side has exposed, on one connection or to the client itself.

use super::flushes::Asker;
use super::frame::{Frame, FrameKind};
use super::ops::{OpIndex, OpTable, Stage};
use super::state::ClientState;
use super::writer::FrameWriter;
use crate::error::{ErrorKind, Reason};
use crate::excess::Measure;
use crate::layout::{Opcode, rights};
use crate::memory::{Mapping, Span};
use crate::wire::{Access, Remote};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

/// A handle is a serial number above this many bits of table index.
const INDEX_BITS: u32 = 12;

/// Why a region cannot be announced yet.
pub(super) enum Lack {
    Room,
    /// More memory windows, or the entry of a region that is being revoked. Revokes may pass.
    Place,
}

pub(super) fn table_index(handle: u64) -> usize {
    (handle & ((1 << INDEX_BITS) - 1)) as usize
}

/// The check that both ends make of a one-sided operation.
pub(super) fn check_access(
    granted: u8,
    size: usize,
    right: u8,
    offset: u64,
    len: usize,
) -> Result<(), ErrorKind> {
    if granted & right == 0 {
        return Err(ErrorKind::AccessDenied);
    }
    let is_inside = offset.checked_add(len as u64).is_some_and(|end| end <= size as u64);
    let is_aligned = right != rights::ATOMIC || offset.is_multiple_of(8);
    if is_inside && is_aligned { Ok(()) } else { Err(ErrorKind::OutOfRange) }
}

fn persistent_memory(state: &ClientState, span: Span) -> Option<&Arc<Mapping>> {
    state.memories.mapping(span.memory()).filter(|memory| memory.backing.is_persistent)
}

/// Each entry is an `Expose` operation, with its rights in `argument` and its handle in `operand`.
pub(crate) struct Exposures(Box<[OpIndex]>);

const VACANT: OpIndex = OpIndex::MAX;

impl Exposures {
    pub(crate) fn new(max_regions: usize) -> Self {
        Self(vec![VACANT; max_regions].into())
    }

    /// Gives the operation its handle, if one of the first `limit` entries is free. Until then that is 0.
    pub(super) fn insert(&mut self, state: &mut ClientState, op: OpIndex, limit: usize) -> bool {
        let vacancy = self.0.iter().take(limit).position(|&op| op == VACANT);
        let handle = vacancy.map_or(0, |index| {
            self.0[index] = op;
            state.next_serial() << INDEX_BITS | index as u64
        });
        state.ops.detail_mut(op).operand = handle;
        vacancy.is_some()
    }

    pub(super) fn is_revoking(&self, ops: &OpTable) -> bool {
        self.0.iter().any(|&op| op != VACANT && ops.detail(op).revoking)
    }

    pub(super) fn remove(&mut self, ops: &OpTable, exposure: OpIndex) {
        let entry = &mut self.0[table_index(ops.detail(exposure).operand)];
        if *entry == exposure {
            *entry = VACANT;
        }
    }

    pub(super) fn find(&self, ops: &OpTable, handle: u64) -> Option<OpIndex> {
        let is_live =
            |&op: &OpIndex| op != VACANT && ops.detail(op).operand == handle && ops[op].lent;
        self.0.get(table_index(handle)).copied().filter(is_live)
    }

    /// The application may be using the bytes too.
    pub(super) fn access(
        &self,
        ops: &OpTable,
        [handle, offset]: [u64; 2],
        len: usize,
        right: u8,
    ) -> Result<(OpIndex, Span), ErrorKind> {
        let op = self.find(ops, handle).ok_or(ErrorKind::UnknownRegion)?;
        let region = ops.detail(op).body.contiguous().ok_or(ErrorKind::UnknownRegion)?;
        check_access(ops.detail(op).argument as u8, region.len(), right, offset, len)?;
        Ok((op, region.cut(offset as usize, len).contended()))
    }

    /// `words` are the handle, the offset and the two operands. Returns the word as it was.
    fn atomic(&self, ops: &OpTable, is_add: bool, words: &[u64]) -> Result<u64, ErrorKind> {
        let (_, span) = self.access(ops, [words[0], words[1]], 8, rights::ATOMIC)?;
        let word = span.try_atomic(0).ok_or(ErrorKind::OutOfRange)?;
        // SeqCst: applications build locks from these, and cannot choose an ordering.
        Ok(match is_add {
            true => word.fetch_add(words[2], SeqCst),
            false => word
                .compare_exchange(words[2], words[3], SeqCst, SeqCst)
                .unwrap_or_else(|seen| seen),
        })
    }

    /// Does a peer's small write or atomic. It is checked again here, since no peer is trusted.
    pub(super) fn on_frame(
        &self,
        ops: &OpTable,
        kind: FrameKind,
        frame: &Frame<'_>,
    ) -> Result<u64, ErrorKind> {
        let words = frame.header.to_header().words;
        if kind != FrameKind::Write {
            return self.atomic(ops, kind == FrameKind::FetchAdd, &words);
        }
        let (_, span) = self.access(ops, [words[0], words[1]], frame.body.len(), rights::WRITE)?;
        span.copy_from(frame.body);
        Ok(0)
    }

    /// `words` are the handle, the offset, the length and whether to persist. Returns whether `asker`
    /// has to wait for that.
    pub(super) fn flush(
        &self,
        state: &mut ClientState,
        words: &[u64],
        asker: Asker,
    ) -> Result<bool, ErrorKind> {
        let (_, span) =
            self.access(&state.ops, [words[0], words[1]], words[2] as usize, rights::WRITE)?;
        // SeqCst: the writes, whether a NIC made them or this thread, come before the answer.
        fence(SeqCst);
        if words[3] == 0 {
            return Ok(false);
        }
        let memory = Arc::clone(persistent_memory(state, span).ok_or(ErrorKind::AccessDenied)?);
        state.persists.push(asker, memory, span).map(|()| true)
    }

    /// Tells the peer of a region, or asks it to let go of one.
    pub(super) fn announce(
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        index: OpIndex,
    ) -> Result<(), Lack> {
        let sent = |has_sent: bool| if has_sent { Ok(()) } else { Err(Lack::Room) };
        let whole = state.ops.detail(index).body.contiguous();
        let persists =
            whole.and_then(|span| persistent_memory(state, span)).map_or(0, |_| rights::PERSIST);
        let (op, detail) = state.ops.both(index);
        if op.stage != Stage::Active {
            let grace = [state.limits.grace];
            return sent(out.send(&mut state.rx, FrameKind::Revoke, detail.operand, &grace));
        }
        // As for an RTS, look for room before offering.
        if out.draft(crate::layout::HeaderView::EMPTY, 24).is_none() {
            return Err(Lack::Room);
        }
        let granted = detail.argument as u8;
        let access =
            Access { read: granted & rights::READ != 0, write: granted & rights::WRITE != 0 };
        let region = detail
            .body
            .contiguous()
            .filter(|span| span.len() != 0 && (access.read || access.write));
        if let Some(span) = region.filter(|_| !op.lent) {
            if let Some(offer) = out.wire().offer_region(span.contended(), access) {
                (detail.offers[0], detail.offer_count) = (offer, 1);
                op.lend();
            } else if out.wire().will_offer_region() {
                return Err(Lack::Place);
            }
        }
        let offer = if detail.offer_count == 0 { Remote::default() } else { detail.offers[0] };
        let [address, key_and_len]: [u64; 2] = zerocopy::transmute!(offer);
        let words =
            [address, key_and_len, detail.body.len as u64 | u64::from(granted | persists) << 32];
        sent(out.send(&mut state.rx, FrameKind::Grant, detail.operand, &words))
    }

    /// Carries out a client's one-sided operation on its own regions.
    pub(crate) fn run_locally(
        &mut self,
        state: &mut ClientState,
        index: OpIndex,
    ) -> Result<(), ErrorKind> {
        let (opcode, detail) = (state.ops[index].opcode, state.ops.detail(index));
        let (place, buffers) = ([detail.argument, detail.operand], detail.body);
        let region =
            |right: u8| self.access(&state.ops, place, buffers.len, right).map(|found| found.1);
        let copied = match opcode {
            // The copy is done on the spot, while the reactor's other clients wait.
            Opcode::Read | Opcode::Write if buffers.len > state.limits.params.max_message => {
                let limit = state.limits.params.max_message;
                return Err(state.ops.exceed(index, Measure::Body, buffers.len, limit));
            }
            Opcode::Read => state.memories.scatter(region(rights::READ)?, &buffers),
            Opcode::Write => state.memories.gather(&buffers, region(rights::WRITE)?),
            Opcode::CompareSwap | Opcode::FetchAdd => {
                let words = state.ops.headers.get(index).words;
                let before = self.atomic(&state.ops, opcode == Opcode::FetchAdd, &words)?;
                state.ops.complete_with_value(index, before);
                return Ok(());
            }
            Opcode::Flush => {
                let words = state.ops.headers.get(index).words;
                let waits = self.flush(state, &words, Asker::Local(index));
                let may_write = self.access(&state.ops, place, 0, rights::WRITE).is_ok();
                if waits == Err(ErrorKind::AccessDenied) && may_write {
                    state.ops[index].reason = Reason::NotPersistent;
                }
                if waits? {
                    state.ops[index].hand_off();
                    return Ok(());
                }
                Ok(())
            }
            Opcode::Expose if self.insert(state, index, self.0.len()) => {
                state.ops.report_exposed(index);
                return Ok(());
            }
            Opcode::Expose => {
                return Err(state.ops.exceed(index, Measure::Regions, 1, self.0.len()));
            }
            _ => return Err(ErrorKind::UnknownConnection),
        };
        copied.map(|()| state.ops.succeed(index)).map_err(|error| error.kind())
    }

    pub(crate) fn revoke_locally(&mut self, ops: &mut OpTable, exposure: OpIndex) {
        self.remove(ops, exposure);
        ops[exposure].lent = false;
        ops.unhold(exposure);
    }
}
