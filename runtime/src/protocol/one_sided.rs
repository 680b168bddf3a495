//! Operating on the peer's regions.
//!
//! A NIC answers a bad key by killing the queue pair, so the initiator keeps a copy of each grant
//! and checks against it first; and so revoking is a handshake.

use super::fetcher::WINDOW;
use super::frame::{Frame, FrameKind, Rts, violation};
use super::inbound::{Inbound, Target};
use super::ops::{OpIndex, OpTable};
use super::outbox::{Outbox, Queue};
use super::receiver::Receiver;
use super::regions::{check_access, table_index};
use super::rx_pool::Backing;
use super::state::ClientState;
use super::writer::{FrameWriter, Work};
use crate::error::{ErrorKind, Reason, Result};
use crate::excess::Measure;
use crate::layout::{HeaderView, Opcode, rights};
use crate::wire::{Progress, Remote};

/// Reads that are under way at once: enough of a page each to fill the window.
const MAX_READS: u32 = 256;

/// A region of the peer's.
#[derive(Clone, Copy, Default)]
pub(super) struct Grant {
    /// 0 for a free entry.
    handle: u64,
    /// Of length 0 where the link cannot reach the region.
    offer: Remote,
    size: u32,
    /// Pieces of writes that the NIC has not finished. The send queue bounds them.
    writes: u16,
    rights: u8,
    is_revoked: bool,
}

#[derive(Default)]
pub(super) struct Initiator {
    grants: Box<[Grant]>,
    /// Grants that are revoked, and that the peer has yet to hear are out of use.
    pub revoked: usize,
    /// For how long the peer waits to hear that.
    pub owners_grace: Option<u64>,
    /// Bytes being written.
    pub in_flight: usize,
    /// Reads, and writes that the NIC did.
    pub messages: u64,
    pub bytes_sent: u64,
    pub direct_bytes: u64,
}

impl Initiator {
    pub(super) fn new(max_regions: usize) -> Self {
        Self { grants: vec![Grant::default(); max_regions].into(), ..Self::default() }
    }

    /// Checks an operation, and returns the queue that it belongs in.
    pub(super) fn route(
        &self,
        ops: &mut OpTable,
        out: &mut FrameWriter<'_>,
        index: OpIndex,
    ) -> Result<Queue, ErrorKind> {
        let grant = self.grant_for(ops, index);
        if let Err(ErrorKind::OutOfRange) = grant {
            self.explain_range(ops, index);
        }
        let grant = grant?;
        let (opcode, reaches) = (ops[index].opcode, grant.offer.len != 0);
        if opcode == Opcode::Flush
            && ops.headers.get(index).words[3] != 0
            && grant.rights & rights::PERSIST == 0
        {
            ops[index].reason = Reason::NotPersistent;
            return Err(ErrorKind::AccessDenied);
        }
        if matches!(opcode, Opcode::Write | Opcode::Flush) {
            ops.join_write_order(index);
        }
        let mut can_write =
            || ops.detail(index).body.all_memories(|id| out.wire().can_write_from(id));
        Ok(match opcode {
            Opcode::Read => Queue::ONE_SIDED,
            Opcode::Flush => Queue::FLUSHES,
            Opcode::Write if reaches && can_write() => Queue::ONE_SIDED,
            _ => Queue::REMOTE,
        })
    }

    /// Gives the numbers to an operation that is out of range.
    fn explain_range(&self, ops: &mut OpTable, index: OpIndex) {
        let detail = ops.detail(index);
        let size = self.grants.get(table_index(detail.argument)).map_or(0, |it| it.size as usize);
        let end = (detail.operand as usize).saturating_add(need_of(ops, index).1);
        if end > size {
            ops.exceed(index, Measure::Range, end, size);
        }
    }

    fn grant_for(&self, ops: &OpTable, index: OpIndex) -> Result<Grant, ErrorKind> {
        let (detail, handle) = (ops.detail(index), ops.detail(index).argument);
        let is_live =
            |grant: &&Grant| grant.handle != 0 && grant.handle == handle && !grant.is_revoked;
        let grant = *self
            .grants
            .get(table_index(handle))
            .filter(is_live)
            .ok_or(ErrorKind::UnknownRegion)?;
        let (right, len) = need_of(ops, index);
        check_access(grant.rights, grant.size as usize, right, detail.operand, len).map(|()| grant)
    }

    /// Starts the reads, and the pieces of writes, that there is room for. Returns whether a write
    /// found none.
    pub(super) fn start(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        receiver: &mut Receiver,
        out: &mut FrameWriter<'_>,
    ) -> Result<bool> {
        while let Some(index) = outbox.front(Queue::ONE_SIDED) {
            match self.grant_for(&state.ops, index) {
                Err(kind) => {
                    outbox.remove(&mut state.ops, index);
                    state.ops.fail_once_released(index, kind);
                }
                Ok(grant) if state.ops[index].opcode == Opcode::Write => {
                    if !self.write_piece(state, outbox, out, index, grant)? {
                        return Ok(true);
                    }
                }
                Ok(_) if outbox.reads == MAX_READS => break,
                Ok(grant) => {
                    outbox.remove(&mut state.ops, index);
                    if !state.rx.take_spare() {
                        state.ops.fail(index, ErrorKind::Exhausted);
                        continue;
                    }
                    outbox.reads += 1;
                    self.messages += 1;
                    let read = read_of(&mut state.ops, index, grant);
                    receiver.begin(state, read, HeaderView::EMPTY);
                }
            }
        }
        Ok(false)
    }

    /// Returns whether there was room.
    fn write_piece(
        &mut self,
        state: &mut ClientState,
        outbox: &mut Outbox,
        out: &mut FrameWriter<'_>,
        index: OpIndex,
        grant: Grant,
    ) -> Result<bool> {
        if self.in_flight >= WINDOW {
            return Ok(false);
        }
        let ((op, detail), wire) = (state.ops.both(index), out.wire());
        let from = state.memories.part_at(&detail.body, detail.written)?.take(wire.max_piece());
        let (len, into) = (from.len(), grant.offer.skip(detail.operand as usize + detail.written));
        let progress = wire.write(from, into.take(len), Work::Write.tag(index, len))?;
        if progress == Progress::Full {
            return Ok(false);
        }
        (op.sent, op.holds, detail.written) = (true, op.holds + 1, detail.written + len);
        self.grants[table_index(grant.handle)].writes += 1;
        self.in_flight += len;
        if detail.written == detail.body.len {
            self.messages += 1;
            self.bytes_sent += detail.written as u64;
            outbox.remove(&mut state.ops, index);
        }
        if progress == Progress::Done {
            self.write_finished(&mut state.ops, index, len);
        }
        Ok(true)
    }

    pub(super) fn write_finished(&mut self, ops: &mut OpTable, index: OpIndex, len: usize) {
        self.in_flight -= len;
        self.direct_bytes += len as u64;
        let detail = ops.detail(index);
        self.grants[table_index(detail.argument)].writes -= 1;
        if ops[index].holds == 1 && detail.written == detail.body.len {
            ops.unhold_and_succeed(index);
        } else {
            ops.unhold(index);
        }
    }

    pub(super) fn on_grant(&mut self, frame: &Frame<'_>) -> Result<()> {
        let [address, key_and_len, size_and_rights] = frame.words()?;
        let offer: Remote = zerocopy::transmute!([address, key_and_len]);
        let (size, rights) = (size_and_rights as u32, (size_and_rights >> 32) as u8);
        let is_possible = frame.id != 0 && (offer.len == 0 || offer.len == size);
        let grant = self
            .grants
            .get_mut(table_index(frame.id))
            .filter(|grant| grant.handle == 0 && is_possible);
        *grant.ok_or_else(|| violation("an impossible grant"))? =
            Grant { handle: frame.id, offer, size, writes: 0, rights, is_revoked: false };
        Ok(())
    }

    pub(super) fn on_revoke(&mut self, handle: u64, [grace]: [u64; 1]) {
        self.owners_grace = Some(grace);
        let grant = self.grants.get_mut(table_index(handle));
        if let Some(grant) = grant.filter(|grant| grant.handle == handle && !grant.is_revoked) {
            grant.is_revoked = true;
            self.revoked += 1;
        }
    }

    /// For a region that a read is under way on.
    pub(super) fn is_revoked(&self, handle: u64) -> bool {
        self.grants[table_index(handle)].is_revoked
    }

    /// Tells the peer of the revoked grants that nothing uses any more.
    pub(super) fn confirm_revokes(
        &mut self,
        state: &mut ClientState,
        receiver: &Receiver,
        out: &mut FrameWriter<'_>,
    ) {
        for grant in self.grants.iter_mut().filter(|grant| grant.is_revoked).take(self.revoked) {
            let is_unused = grant.writes == 0 && !receiver.is_reading(state, grant.handle);
            if is_unused && out.send(&mut state.rx, FrameKind::Revoked, grant.handle, &[]) {
                *grant = Grant::default();
                self.revoked -= 1;
            }
        }
    }
}

/// A read is fetched as a large reply is.
fn read_of(ops: &mut OpTable, index: OpIndex, grant: Grant) -> Inbound {
    let (op, detail) = ops.both(index);
    op.sent = true;
    let mut source = Rts { transfer: grant.handle, len: detail.body.len, ..Rts::default() };
    if grant.offer.len != 0 {
        let offer = grant.offer.skip(detail.operand as usize).take(source.len);
        (source.offers[0], source.offer_count) = (offer, 1);
    }
    let read = Inbound::new(FrameKind::PullRegion, Backing::Spare, detail.operand, source);
    Inbound { owner: Some(index), target: Target::Owner(detail.body), ..read }
}

/// The right that an operation needs, and over how many bytes.
fn need_of(ops: &OpTable, index: OpIndex) -> (u8, usize) {
    match ops[index].opcode {
        Opcode::Read => (rights::READ, ops.detail(index).body.len),
        Opcode::Write => (rights::WRITE, ops.detail(index).body.len),
        Opcode::Flush => (rights::WRITE, ops.headers.get(index).words[2] as usize),
        _ => (rights::ATOMIC, 8),
    }
}
