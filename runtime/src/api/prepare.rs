//! Turning an [`Op`] into a queue entry and a slot that owns its buffers.

use super::alloc_line::Allocation;
use super::buf::Buf;
use super::buffers::{Buffers, Part};
use super::fan_out::FanOut;
use super::handles::{Connection, Request};
use super::op::{Extra, Op, SubmitError};
use super::pool::Pool;
use super::pool_inner::{Block, PoolInner};
use super::ring_state::RingState;
use super::slots::{self, Extras, Role, Slot, State};
use crate::error::{Error, ErrorKind, Reason, Result};
use crate::excess::{Excess, Measure};
use crate::layout::sqe_flags::{BODY_LIST, DESTINATION_LIST, TIMED};
use crate::layout::{Extent, Header, MAX_ADDRESS, MAX_PARTS, Opcode, Sqe};
use crate::memory::POOL;
use crate::wire::MAX_HEADER;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// An operation that can no longer be refused, with all that its slot will own.
pub(super) struct Prepared {
    pub entry: Sqe,
    pub header: Header,
    pub sent: Buffers,
    pub extras: Extras,
    /// Whether the application is to see its completion.
    pub is_awaited: bool,
}

impl Prepared {
    pub(super) fn hidden(entry: Sqe) -> Self {
        let (header, sent, extras) = Default::default();
        Self { entry, header, sent, extras, is_awaited: false }
    }

    pub(super) fn refusal(request: Request, cause: ErrorKind, reason: Reason) -> Self {
        let header = Header::from_words(&[cause as u64, reason as u64]);
        Self { header, ..Self::hidden(Op::refusal(request, cause, reason).entry) }
    }

    pub(super) fn tier(&self) -> usize {
        slots::tier(&self.entry, !self.sent.is_none())
    }
}

/// Whether the operation waits for a slot on any ring, since a caller depends on it.
pub(super) fn always_waits(entry: &Sqe) -> bool {
    matches!(Opcode::from_number(entry.opcode), Some(Opcode::Reply | Opcode::Fail | Opcode::Refuse))
}

impl RingState {
    #[inline(always)]
    pub(super) fn push(&mut self, pool: &Pool, op: Op<'_>) -> Result<(), SubmitError> {
        // Taken apart, so that the usual operation never has to exist as a whole in memory. That
        // one has at most one buffer, and nothing to keep but that.
        let Op { mut entry, header, body, destination, extra } = op;
        // Whatever a panic would have to drop stays in memory, and is looked at again and again.
        // So a bug that panics here leaks the buffer.
        let owned = ManuallyDrop::new((body, destination, extra));
        let place = match &*owned {
            (Buffers::None, Buffers::None, Extra::None) => Some(Extent::default()),
            (Buffers::One(part), Buffers::None, Extra::None) => {
                entry.level = entry.level.max(part.level_as(entry.opcode == Opcode::Reply as u8));
                extent(&self.pool, part)
            }
            _ => None,
        };
        let is_plain = !matches!(
            Opcode::from_number(entry.opcode),
            Some(Opcode::Read | Opcode::Cancel | Opcode::CancelAllOn)
        );
        let is_ready = is_plain
            && header.len() <= MAX_HEADER
            && self.slots.has_room(slots::least_tier(entry.opcode), 1)
            && self.pool.is_attached();
        let (true, Some(place)) = (is_ready, place) else {
            std::hint::cold_path();
            let (body, destination, extra) = ManuallyDrop::into_inner(owned);
            return self.prepare_and_push(
                pool,
                Op { entry, header, body, destination, extra },
                false,
            );
        };
        entry.body = place;
        // Nothing is lost: these are all empty, and forgetting them spares the calls to find out.
        self.start(
            entry,
            header,
            #[inline(always)]
            |slot| match ManuallyDrop::into_inner(owned) {
                empty @ (Buffers::None, ..) => mem::forget(empty),
                (body, destination, extra) => {
                    mem::forget((mem::replace(&mut slot.sent, body), destination, extra))
                }
            },
        );
        Ok(())
    }

    /// For an operation that has more to keep than a body, that `may_wait` for a slot, or that is
    /// refused.
    #[inline(never)]
    pub(super) fn prepare_and_push(
        &mut self,
        pool: &Pool,
        mut op: Op<'_>,
        may_wait: bool,
    ) -> Result<(), SubmitError> {
        op.entry = op.levelled();
        let may_wait = may_wait || always_waits(&op.entry);
        let (header, role, tables) = match self.prepare(pool, &mut op, may_wait) {
            Ok(prepared) => prepared,
            Err(error) => {
                // It is worth trying again only after the first of these.
                if !matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Detached) {
                    self.refuse_call_of(&op.entry, error.kind());
                    self.flush_alone();
                }
                return Err(op.refuse(error));
            }
        };
        self.cancel_waiting(&mut op.entry);
        let (replicas, is_awaited) = (op.replicas(), op.has_completion());
        let extras = Extras { destination: op.destination, role, tables, submitted_at: 0 };
        let prepared = Prepared { entry: op.entry, header, sent: op.body, extras, is_awaited };
        if may_wait {
            self.enqueue(prepared, replicas)
        } else {
            self.launch(prepared, replicas)
        }
        Ok(())
    }

    /// The caller has checked that there are slots.
    pub(super) fn launch(&mut self, op: Prepared, replicas: &[Connection]) {
        let Prepared { mut entry, header, sent, mut extras, is_awaited } = op;
        let slot: &mut Slot = self.slots.take(&mut entry);
        if let Role::Alloc(allocation) = &mut extras.role {
            entry.argument = allocation.start(self.index, entry.slot).into();
        }
        slot.sent = sent;
        slot.set_extras(extras);
        if !is_awaited {
            slot.state = State::Unwanted;
            self.slots.awaited -= 1;
        }
        if replicas.is_empty() {
            return self.publish(&entry, &header);
        }
        // To the reactor a fan-out is only its calls.
        for (place, replica) in (0..).zip(replicas) {
            let extras =
                Extras { role: Role::Replica { fan_out: entry.slot, place }, ..Extras::default() };
            self.start(Sqe { connection: replica.0, ..entry }, &header, |slot| {
                slot.set_extras(extras)
            });
        }
    }

    /// Does all that can fail. The operation keeps its buffers unless this succeeds.
    fn prepare(
        &self,
        pool: &Pool,
        op: &mut Op<'_>,
        may_wait: bool,
    ) -> Result<(Header, Role, [Option<Buf>; 2])> {
        pool.0.check_attached()?;
        let mut header = Header::new(op.header).ok_or_else(|| {
            too_large(
                format_args!("a header of {} bytes", op.header.len()),
                MAX_HEADER,
                "use the body",
            )
        })?;
        let mut role = Role::Plain;
        let slots = 1 + op.replicas().len();
        if let Extra::Replicas(replicas, needed, awaits_all) = op.extra {
            role = Role::FanOut(FanOut::new(replicas.len(), needed, awaits_all)?);
        }
        if slots > pool.0.config.ring_depth {
            return Err(invalid(
                "the fan-out needs more slots than a ring has; raise `ring_depth`",
            ));
        }
        if !may_wait && !self.slots.has_room(slots::tier(&op.entry, true), slots) {
            let depth = pool.0.config.ring_depth;
            return Err(Excess::new(Measure::Slots, slots, depth, self.slots.taken()).into());
        }
        let mut tables = self.describe_buffers(pool, op)?;
        let entry = &mut op.entry;
        match &mut op.extra {
            Extra::None | Extra::Replicas(..) => {}
            Extra::Misused => return Err(invalid("only a fan-out can wait for every replica")),
            Extra::Expose => match mem::take(&mut op.body) {
                Buffers::One(Part::Buf(buf)) => role = Role::Expose(buf.block, buf.len),
                other => {
                    op.body = other;
                    return Err(invalid("only one `Buf` can be exposed"));
                }
            },
            _ if entry.body.len != 0 => return Err(invalid("this operation takes no body")),
            // The reactor would refuse these too, but only after this side had let go.
            Extra::Revoke(_) | Extra::RemoveMemory(_)
                if header.len != 0 || entry.flags & !TIMED != 0 =>
            {
                return Err(invalid("this operation takes no header or option"));
            }
            Extra::Address(address) if address.len() > MAX_ADDRESS => {
                return Err(too_large("the address list", MAX_ADDRESS, "name fewer addresses"));
            }
            Extra::Address(address) => {
                let mut text = pool.alloc_reply(address.len())?;
                text.copy_from_slice(address.as_bytes());
                entry.body = Extent::new(POOL, text.block.offset(), text.len());
                tables[0] = Some(text);
            }
            Extra::Alloc(len) => {
                pool.check_length(*len)?;
                role = Role::Alloc(Allocation::new(&self.pool, *len, entry.level as u8));
            }
            Extra::Cause(cause, reason) => {
                header = Header::from_words(&[*cause as u64, *reason as u64])
            }
            Extra::Operands(_) if header.len != 0 => {
                return Err(invalid("an atomic takes no header"));
            }
            Extra::Operands(operands) => header = Header::from_words(operands),
            Extra::ExposeAgain(region) => {
                entry.body =
                    own_extent(&self.pool, &region.block, 0, region.len).ok_or_else(foreign)?;
                role = Role::Expose(region.block.clone(), region.len);
            }
            Extra::Revoke(region) => {
                own_extent(&self.pool, &region.block, 0, 0).ok_or_else(foreign)?;
                // Abandoning the ring or timing out does not stop the revoke.
                region.exposure = 0;
                role = Role::Revoke(region.block.clone(), region.len);
            }
            Extra::AddMemory(memfd) => {
                let added = pool.0.offer_memory(*memfd)?;
                entry.argument = added.id.into();
                role = Role::AddMemory(added);
            }
            Extra::RemoveMemory(memory) => {
                // Relaxed: only decides who submits the removal.
                if memory.0.pool.as_ptr() != Arc::as_ptr(&self.pool)
                    || memory.0.removed.swap(true, Relaxed)
                {
                    return Err(foreign());
                }
                entry.argument = memory.0.id.into();
                role = Role::RemoveMemory(Arc::clone(&memory.0));
            }
        }
        Ok((header, role, tables))
    }

    fn describe_buffers(&self, pool: &Pool, op: &mut Op<'_>) -> Result<[Option<Buf>; 2]> {
        // A read's destination travels in the entry's body, where nothing read-only may stand.
        if op.entry.opcode == Opcode::Read as u8 && !matches!(op.body, Buffers::None) {
            return Err(invalid("a read takes no body; give it a destination"));
        }
        let (body, body_table) = self.describe(pool, &op.body)?;
        op.entry.body = body;
        op.entry.flags |= if body_table.is_some() { BODY_LIST } else { 0 };
        if matches!(op.destination, Buffers::None) {
            return Ok([body_table, None]);
        }
        if op.destination.parts().iter().any(|part| matches!(part, Part::Shared(_))) {
            return Err(invalid("a shared buffer is read-only; give the destination a `Buf`"));
        }
        let (destination, table) = self.describe(pool, &op.destination)?;
        match (Opcode::from_number(op.entry.opcode), &op.extra) {
            (Some(Opcode::Call), Extra::None) => {
                (op.entry.operand, op.entry.destination_len) = (destination.place, destination.len);
                op.entry.flags |= if table.is_some() { DESTINATION_LIST } else { 0 };
            }
            (Some(Opcode::Read), _) => {
                op.entry.body = destination;
                op.entry.flags |= if table.is_some() { BODY_LIST } else { 0 };
            }
            _ => {
                return Err(invalid("only a call to one connection, or a read, has a destination"));
            }
        }
        Ok([body_table, table])
    }

    /// A list goes to the reactor as a table in a page of the pool.
    fn describe(&self, pool: &Pool, buffers: &Buffers) -> Result<(Extent, Option<Buf>)> {
        match buffers.parts() {
            [] => Ok((Extent::default(), None)),
            [part] => Ok((extent(&self.pool, part).ok_or_else(foreign)?, None)),
            parts if parts.len() > MAX_PARTS => Err(too_large(
                format_args!("a list of {} parts", parts.len()),
                MAX_PARTS,
                "merge some",
            )),
            parts => {
                let mut table = pool.alloc_reply(parts.len() * Extent::SIZE)?;
                for (row, part) in table.chunks_exact_mut(Extent::SIZE).zip(parts) {
                    let extent = extent(&self.pool, part).ok_or_else(foreign)?;
                    row.copy_from_slice([extent.place, extent.len.into()].as_bytes());
                }
                Ok((Extent::new(POOL, table.block.offset(), table.len()), Some(table)))
            }
        }
    }
}

/// `None` if the part is another client's, or its memory was removed.
#[inline(always)]
fn extent(pool: &Arc<PoolInner>, part: &Part) -> Option<Extent> {
    match part {
        Part::Buf(buf) => own_extent(pool, &buf.block, 0, buf.len),
        Part::Shared(shared) => own_extent(pool, &shared.block, shared.start, shared.len),
        Part::Memory(slice) => {
            let added = &slice.added;
            // Relaxed: the reactor checks again.
            let usable = added.pool.as_ptr() == Arc::as_ptr(pool) && !added.removed.load(Relaxed);
            usable.then(|| Extent::new(added.id, slice.offset, slice.len as usize))
        }
    }
}

#[inline(always)]
fn own_extent(pool: &Arc<PoolInner>, block: &Block, start: u32, len: u32) -> Option<Extent> {
    Arc::ptr_eq(pool, &block.pool)
        .then(|| Extent::new(POOL, block.offset() + start as usize, len as usize))
}

fn invalid(detail: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, detail)
}

fn foreign() -> Error {
    invalid("the buffer is another client's, or its memory was removed; use this client's pool")
}

fn too_large(what: impl std::fmt::Display, limit: usize, remedy: &str) -> Error {
    Error::new(ErrorKind::TooLarge, format_args!("{what} is over the limit of {limit}; {remedy}"))
}
