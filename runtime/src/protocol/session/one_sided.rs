//! Exposing and revoking regions, and operating on the peer's.
//!
//! A NIC answers a bad key by killing the queue pair, so the initiator keeps a copy of each grant
//! and checks against it first; and so revoking is a handshake.

use super::inbox::Inbound;
use super::send::lend;
use super::{PULL_WINDOW, Session, Work};
use crate::error::{ErrorKind, Result};
use crate::layout::{Header, Opcode, rights};
use crate::protocol::frame::{Announcement, Frame, FrameKind, violation};
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::{Op, OpIndex, Queue, Stage};
use crate::protocol::regions::{check_access, table_index};
use crate::wire::{Access, HEAD, Progress, Remote, Wire};

/// A region of the peer's.
#[derive(Clone, Copy, Default)]
pub(super) struct Grant {
    /// 0 for a free entry.
    handle: u64,
    /// Of length 0 where the link cannot reach the region.
    offer: Remote,
    size: u32,
    /// Reads and pieces of writes that are under way.
    users: u16,
    rights: u8,
    is_revoked: bool,
}

impl Session {
    #[inline(never)]
    pub(super) fn submit_one_sided(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
    ) {
        let op = &ledger.ops[index];
        let queue = if op.opcode == Opcode::Expose {
            let (serial, limit) = (ledger.next_serial(), self.terms.max_regions);
            let is_listed = self.exposures.insert(&mut ledger.ops, index, serial, limit);
            is_listed.then_some(Queue::Control).ok_or(ErrorKind::LimitReached)
        } else if op.body.len > self.terms.max_message {
            Err(ErrorKind::TooLarge)
        } else {
            self.grant_for(op).map(|grant| {
                let reaches =
                    grant.offer.len != 0 && op.body.all_memories(|id| wire.can_write_from(id));
                let is_direct =
                    op.opcode == Opcode::Read || (op.opcode == Opcode::Write && reaches);
                if is_direct { Queue::OneSided } else { Queue::Requests }
            })
        };
        ledger.ops[index].written = 0;
        match queue {
            Ok(Queue::OneSided) if ledger.ops[index].body.len == 0 => ledger.ops.succeed(index),
            Ok(queue) => self.enqueue(ledger, index, queue),
            Err(kind) => ledger.ops.fail(index, kind),
        }
    }

    fn grant_for(&self, op: &Op) -> Result<Grant, ErrorKind> {
        let is_live =
            |grant: &&Grant| grant.handle != 0 && grant.handle == op.argument && !grant.is_revoked;
        let grant = *self
            .grants
            .get(table_index(op.argument))
            .filter(is_live)
            .ok_or(ErrorKind::UnknownRegion)?;
        let (right, len) = match op.opcode {
            Opcode::Read => (rights::READ, op.body.len),
            Opcode::Write => (rights::WRITE, op.body.len),
            _ => (rights::ATOMIC, 8),
        };
        check_access(grant.rights, grant.size as usize, right, op.operand, len).map(|()| grant)
    }

    /// Starts a read, or a write's next piece; returns whether the queue can go on.
    pub(super) fn start_one_sided(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
    ) -> Result<bool> {
        let op = &ledger.ops[index];
        match self.grant_for(op) {
            Err(kind) => {
                self.dequeue(ledger, index);
                self.fail_answered(ledger, index, kind);
                Ok(true)
            }
            Ok(grant) if grant.users == u16::MAX => Ok(false),
            Ok(grant) if op.opcode == Opcode::Write => self.write_piece(ledger, wire, index, grant),
            Ok(grant) if self.can_call(ledger) => {
                self.start_read(ledger, index, grant).map(|()| true)
            }
            Ok(_) => Ok(false),
        }
    }

    fn start_read(&mut self, ledger: &mut Ledger, index: OpIndex, grant: Grant) -> Result<()> {
        self.dequeue(ledger, index);
        let op = &mut ledger.ops[index];
        op.sent = true;
        let mut source =
            Announcement { transfer: grant.handle, len: op.body.len, ..Announcement::default() };
        if grant.offer.len != 0 {
            (source.offers[0], source.offer_count) =
                (grant.offer.skip(op.operand as usize).take(source.len), 1);
        }
        let mut inbound =
            Inbound::new(FrameKind::PullRegion, op.operand, Header::default(), source);
        inbound.owner = Some(index);
        self.grants[table_index(grant.handle)].users += 1;
        self.traffic.messages_sent += 1;
        self.calls += 1;
        ledger.room.reply_promises -= 1;
        self.begin_inbound(ledger, inbound)
    }

    fn write_piece(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
        grant: Grant,
    ) -> Result<bool> {
        if self.writing_bytes >= PULL_WINDOW {
            return Ok(false);
        }
        let op = &mut ledger.ops[index];
        let from = ledger.memories.part_at(&op.body, op.written)?.take(wire.max_piece());
        let (len, into) = (from.len(), grant.offer.skip(op.operand as usize + op.written));
        let progress = wire.write(from, into.take(len), Work::Write.tag(index, len))?;
        if progress == Progress::Full {
            return Ok(false);
        }
        (op.sent, op.written, op.holds) = (true, op.written + len, op.holds + 1);
        self.grants[table_index(grant.handle)].users += 1;
        self.writing_bytes += len;
        if op.written == op.body.len {
            self.traffic.messages_sent += 1;
            self.traffic.bytes_sent += op.written as u64;
            self.dequeue(ledger, index);
        }
        if progress == Progress::Done {
            self.write_finished(ledger, index, len);
        }
        Ok(true)
    }

    pub(super) fn write_finished(&mut self, ledger: &mut Ledger, index: OpIndex, len: usize) {
        self.writing_bytes -= len;
        self.traffic.direct_bytes += len as u64;
        self.grant_used(ledger.ops[index].argument);
        let op = &ledger.ops[index];
        if op.holds == 1 && op.written == op.body.len {
            ledger.ops.unhold_and_succeed(index);
        } else {
            ledger.ops.unhold(index);
        }
    }

    pub(super) fn grant_used(&mut self, handle: u64) {
        let grant = &mut self.grants[table_index(handle)];
        grant.users -= 1;
        self.has_revoked_grants |= grant.is_revoked;
    }

    /// A small write or an atomic. The owner checks again, since it trusts no peer.
    pub(super) fn one_sided_arrived(&mut self, ledger: &mut Ledger, frame: &Frame) -> Result<()> {
        let (words, ops) = (&frame.header.words, &ledger.ops);
        let result = match frame.kind {
            FrameKind::CompareSwap => self.exposures.atomic(ops, Opcode::CompareSwap, words),
            FrameKind::FetchAdd => self.exposures.atomic(ops, Opcode::FetchAdd, words),
            _ => {
                let access = self.exposures.access(
                    ops,
                    [words[0], words[1]],
                    frame.body.len(),
                    rights::WRITE,
                );
                access.map(|(_, span)| span.copy_from(frame.body)).map(|()| 0)
            }
        };
        ledger.room.hand_over(self.seat, None, false);
        self.note(FrameKind::Answer, frame.id, result)
    }

    pub(super) fn send_grant(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: OpIndex,
    ) -> bool {
        // As for an announcement, look for room before offering.
        if wire.reserve(HEAD + 24).is_none() {
            return false;
        }
        let op = &mut ledger.ops[index];
        let granted = op.argument as u8;
        let access =
            Access { read: granted & rights::READ != 0, write: granted & rights::WRITE != 0 };
        let region =
            op.body.contiguous().filter(|span| span.len() != 0 && (access.read || access.write));
        if !op.lent
            && let Some(offer) = region.and_then(|span| wire.offer(span, access))
        {
            (op.offers[0], op.offer_count) = (offer, 1);
            lend(op);
        }
        let offer = if op.offer_count == 0 { Remote::default() } else { op.offers[0] };
        let [address, key_and_len]: [u64; 2] = zerocopy::transmute!(offer);
        let (handle, size_and_rights) = (op.operand, op.body.len as u64 | op.argument << 32);
        let has_left = self.send_words(
            ledger,
            wire,
            FrameKind::Grant,
            handle,
            &[address, key_and_len, size_and_rights],
        );
        if has_left {
            self.dequeue(ledger, index);
            ledger.report_exposed(index);
        }
        has_left
    }

    pub(super) fn grant_arrived(&mut self, frame: &Frame) -> Result<()> {
        let [address, key_and_len, size_and_rights] = frame.words()?;
        let offer: Remote = zerocopy::transmute!([address, key_and_len]);
        let (size, rights) = (size_and_rights as u32, (size_and_rights >> 32) as u8);
        match self.grants.get_mut(table_index(frame.id)) {
            Some(grant) if grant.handle == 0 && (offer.len == 0 || offer.len == size) => {
                *grant =
                    Grant { handle: frame.id, offer, size, users: 0, rights, is_revoked: false };
                Ok(())
            }
            _ => Err(violation("an impossible grant")),
        }
    }

    /// Asks the peer to let go of an exposure, which is `Held`.
    pub(crate) fn revoke(&mut self, ledger: &mut Ledger, exposure: OpIndex) {
        self.is_calm = false;
        let op = &mut ledger.ops[exposure];
        debug_assert_eq!(op.stage, Stage::Held);
        if op.lent && op.queue.is_none() && !std::mem::replace(&mut op.revoking, true) {
            self.enqueue(ledger, exposure, Queue::Control);
        }
    }

    pub(super) fn revoke_arrived(&mut self, handle: u64) {
        let grant = self.grants.get_mut(table_index(handle));
        if let Some(grant) = grant.filter(|grant| grant.handle == handle) {
            (grant.is_revoked, self.has_revoked_grants) = (true, true);
        }
    }

    pub(super) fn confirm_revokes(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) {
        if !std::mem::take(&mut self.has_revoked_grants) {
            return;
        }
        for index in 0..self.grants.len() {
            let grant = self.grants[index];
            if grant.is_revoked && grant.users == 0 {
                match self.send_words(ledger, wire, FrameKind::Revoked, grant.handle, &[]) {
                    true => self.grants[index] = Grant::default(),
                    false => self.has_revoked_grants = true,
                }
            }
        }
    }

    /// A write that is still landing keeps its own hold on the region.
    pub(super) fn revoked_arrived(&mut self, ledger: &mut Ledger, handle: u64) {
        if let Some(exposure) =
            self.exposures.find(&ledger.ops, handle).filter(|&op| ledger.ops[op].revoking)
        {
            self.exposures.remove(handle);
            self.take_back_soon(ledger, exposure);
        }
    }
}
