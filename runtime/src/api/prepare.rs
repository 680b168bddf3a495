//! Turning an [`Op`] into a queue entry and a slot that owns its buffers.

use super::alloc_line::Allocation;
use super::buffers::{Buffers, Part};
use super::describe::{self, Described, extent, foreign, invalid, own_extent, too_large};
use super::fan_out::FanOut;
use super::handles::{Connection, Request};
use super::memory::{Added, Memory};
use super::op::{Extra, Op, SubmitError};
use super::pool::Pool;
use super::region::Exposed;
use super::ring_state::RingState;
use super::scratch::Scratch;
use super::slots::{self, Extras, Role, Slot, State};
use crate::error::{Error, ErrorKind, Reason, Result};
use crate::excess::{Excess, Measure};
use crate::info::BulkPath;
use crate::layout::sqe_flags::{BODY_LIST, DESTINATION_LIST, PLACING, TIMED};
use crate::layout::{Extent, Header, MAX_ADDRESS, Opcode, Sqe, rights};
use crate::level::{DEEPEST_REPLY, DEEPEST_REQUEST};
use crate::memory::Mapping;
use crate::sys::lock;
use crate::wire::MAX_HEADER;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// An operation that can no longer be refused, with all that its slot will own.
pub(super) struct Prepared {
    pub entry: Sqe,
    pub header: Header,
    pub sent: Buffers,
    pub extras: Extras,
    /// Whether the application is to see its completion.
    pub is_awaited: bool,
    pub tier: usize,
}

impl Prepared {
    pub(super) fn hidden(entry: Sqe) -> Self {
        let (header, sent, extras) = Default::default();
        Self { entry, header, sent, extras, is_awaited: false, tier: slots::tier(&entry, false) }
    }

    pub(super) fn refusal(request: Request, cause: ErrorKind, reason: Reason) -> Self {
        let header = Header::from_words(&[cause as u64, reason as u64]);
        Self { header, ..Self::hidden(Op::refusal(request, cause, reason).entry) }
    }

    /// For memory that nobody waited to hear of.
    pub(super) fn removal(memory: &Memory) -> Self {
        let mut removal = Self::hidden(Op::remove_memory(memory).entry);
        name_memory(&mut removal.entry, &memory.0);
        removal.extras.role = Role::RemoveMemory(Arc::clone(&memory.0));
        removal
    }
}

/// Whether the operation waits for a slot on any ring, since a caller depends on it, or a refusal
/// would lose its region.
fn always_waits(entry: &Sqe) -> bool {
    use Opcode::{Decline, Fail, Place, Refuse, Reply, Revoke};
    matches!(entry.opcode, Reply | Fail | Refuse | Place | Decline | Revoke)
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
                entry.level = entry.level.max(part.level_as(entry.opcode == Opcode::Reply));
                describe::plain_extent(&self.pool, part)
            }
            _ => None,
        };
        let is_plain = !matches!(
            entry.opcode,
            Opcode::Read | Opcode::Place | Opcode::Cancel | Opcode::CancelAllOn | Opcode::Close
        );
        let is_ready = is_plain
            && header.len() <= MAX_HEADER
            && !self.slots.has_backlog_or_verdict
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

    /// For an operation that has more to keep than a body, that may have to wait for a slot, or that is
    /// refused.
    #[inline(never)]
    pub(super) fn prepare_and_push(
        &mut self,
        pool: &Pool,
        mut op: Op<'_>,
        is_shared: bool,
    ) -> Result<(), SubmitError> {
        op.entry = op.levelled();
        let (header, extras) = match self.prepare(pool, &mut op, is_shared) {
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
        let (replicas, is_awaited) = (op.replicas(), op.is_awaited());
        let extras = Extras { destination: op.destination, ..extras };
        let tier = if is_shared { slots::shared_tier } else { slots::tier };
        let tier = tier(&op.entry, !op.body.is_none());
        let op = Prepared { entry: op.entry, header, sent: op.body, extras, is_awaited, tier };
        self.enqueue(op, replicas);
        Ok(())
    }

    /// The caller has checked that there are slots.
    pub(super) fn launch(&mut self, op: Prepared, replicas: &[Connection]) {
        let Prepared { mut entry, header, sent, mut extras, is_awaited, .. } = op;
        self.slots.count(&entry, &mut extras);
        let (slot, pass): (&mut Slot, _) = (self.slots.take(&mut entry), extras.pass.clone());
        let mut cancelled = 0;
        match &mut extras.role {
            Role::Alloc(allocation) => {
                entry.argument = allocation.start(self.index, entry.slot).into()
            }
            Role::AddMemory(added) => *lock(&added.name.withdrawal) = None,
            Role::FanOut(fan_out) => cancelled = fan_out.cancelled,
            _ => {}
        }
        slot.sent = sent;
        slot.set_extras(extras);
        if !is_awaited {
            slot.state = State::Unwanted;
            self.slots.awaited -= 1;
        }
        if replicas.is_empty() {
            return self.publish_any(&entry, &header);
        }
        // To the reactor a fan-out is only its calls.
        for (place, replica) in (0..).zip(replicas) {
            let role = Role::Replica { fan_out: entry.slot, place };
            let extras = Extras { role, pass: pass.clone(), ..Extras::default() };
            let mut call = Sqe { connection: replica.0, ..entry };
            self.slots.take(&mut call).set_extras(extras);
            if cancelled >> place & 1 == 1 {
                // The reactor refuses it, and `account_for` says why.
                call.connection = Connection::NONE.0;
            }
            self.publish_any(&call, &header);
        }
    }

    /// Whether a plain ring takes the operation. Slots that will come free without a completion do not count
    /// against it, or an application that waits for one after `RingFull` could wait for ever.
    pub(super) fn accepts(&self, entry: &Sqe, slots: usize) -> bool {
        let tier = slots::tier(entry, true);
        let is_next =
            self.slots.has_room(tier, slots) && !self.backlog.is_in_the_way_of(entry, tier);
        let fits = is_next || self.slots.has_room_beside(tier, slots, self.slots_in_sight());
        always_waits(entry) || (fits && !self.is_allocation_too_many(entry))
    }

    fn is_allocation_too_many(&self, entry: &Sqe) -> bool {
        let tier = slots::tier(entry, true);
        entry.opcode == Opcode::Alloc
            && self.slots.allocations_have_their_share(
                tier,
                self.backlog.allocations,
                self.backlog.is_in_the_way_of(entry, tier),
            )
    }

    /// The slots that the application has to reap or revoke to get back, with those that are yet to be taken.
    fn slots_in_sight(&self) -> usize {
        let regions = self.pool.live_exposures.on_ring(self.index) + self.slots.hidden_lasting;
        self.slots.awaited - self.slots.late + self.backlog.replicas + regions
    }

    fn why_full(&self, pool: &Pool, entry: &Sqe, slots: usize) -> Error {
        if self.is_allocation_too_many(entry) {
            let detail = "allocations have a quarter of the ring's slots, which is their share; \
                          reap some, or raise `ring_depth`";
            return Error::new(ErrorKind::RingFull, detail);
        }
        let has_regions = self.pool.live_exposures.on_ring(self.index) != 0;
        let measure = if has_regions { Measure::SlotsWithRegions } else { Measure::Slots };
        Excess::new(measure, slots, pool.0.config.ring_depth, self.slots_in_sight()).into()
    }

    /// Does all that can fail. The operation keeps its buffers unless this succeeds.
    fn prepare(&self, pool: &Pool, op: &mut Op<'_>, is_shared: bool) -> Result<(Header, Extras)> {
        pool.0.check_attached()?;
        let mut header = header_of(op, pool.0.config.max_header)?;
        let (mut role, mut first_peer) = (Role::Plain, op.entry.connection);
        let slots = 1 + op.replicas().len();
        if let Extra::Replicas { replicas, needed, awaits_all } = op.extra {
            if op.entry.flags & PLACING != 0 {
                return Err(invalid(
                    "a fan-out's replies cannot be placed; make the calls one by one",
                ));
            }
            role = Role::FanOut(FanOut::new(replicas.len(), needed, awaits_all)?);
            first_peer = replicas.first().map_or(first_peer, |first| first.0);
        }
        if slots > pool.0.config.ring_depth {
            return Err(invalid(
                "the fan-out needs more slots than a ring has; raise `ring_depth`",
            ));
        }
        if !is_shared && !self.accepts(&op.entry, slots) {
            return Err(self.why_full(pool, &op.entry, slots));
        }
        let mut extras = match op.extra {
            Extra::Expose | Extra::ExposeAgain(_) | Extra::AddFd(..) | Extra::AddMapping => {
                Extras::default()
            }
            _ => describe_buffers(pool, op, pool.0.info.bulk_path(first_peer))?,
        };
        let entry = &mut op.entry;
        match &mut op.extra {
            Extra::None | Extra::Replicas { .. } => {}
            Extra::Misused => return Err(invalid("only a fan-out can wait for every replica")),
            Extra::Expose | Extra::ExposeAgain(_) => role = self.prepare_exposure(op)?,
            _ if entry.body.len != 0 => return Err(invalid("this operation takes no body")),
            // The reactor would refuse these too, but only after this side had let go.
            Extra::Revoke(_) | Extra::RemoveMemory(_) | Extra::AddMapping | Extra::AddFd(..)
                if header.len != 0 || entry.flags & !TIMED != 0 =>
            {
                return Err(invalid("this operation takes no header or option"));
            }
            Extra::Address(address) if address.len() > MAX_ADDRESS => {
                return Err(too_large("the address list", MAX_ADDRESS, "name fewer addresses"));
            }
            Extra::Address(address) => {
                let text = Scratch::for_table(pool, address.len(), DEEPEST_REPLY)?;
                text.span().write(0, address.as_bytes());
                entry.body = text.extent();
                (role, extras.scratch[0]) = (Role::Address, Some(text));
            }
            Extra::Alloc(len) => {
                pool.check_length(*len)?;
                entry.operand = *len as u64;
                role = Role::Alloc(Allocation::new(&self.pool, *len, entry.level as u8));
            }
            Extra::Operands(_) if header.len != 0 => {
                return Err(invalid("this operation takes no header"));
            }
            Extra::Operands(operands) => header = Header::from_words(operands),
            Extra::Revoke(region) => {
                if !Arc::ptr_eq(&self.pool, region.bytes.pool()) {
                    return Err(foreign());
                }
                // Abandoning the ring or timing out does not stop the revoke.
                self.pool.live_exposures.end(mem::take(&mut region.exposure));
                role = Role::Revoke(region.bytes.clone());
            }
            Extra::AddFd(..) | Extra::AddMapping => role = prepare_addition(pool, op)?,
            Extra::RemoveMemory(memory) => {
                if memory.0.pool.as_ptr() != Arc::as_ptr(&self.pool) {
                    return Err(foreign());
                }
                // Relaxed: the reactor checks again.
                memory.0.removed.store(true, Relaxed);
                name_memory(entry, &memory.0);
                role = Role::RemoveMemory(Arc::clone(&memory.0));
            }
        }
        Ok((header, Extras { role, ..extras }))
    }

    /// The region that `bytes` are to be, with these `rights`.
    fn describe_region(&self, bytes: &Exposed, rights: u64) -> Result<Extent> {
        if rights & u64::from(rights::WRITE | rights::ATOMIC) != 0 {
            bytes.check_writable(bytes.len())?;
        }
        match bytes {
            Exposed::Pool(block, len) => own_extent(&self.pool, block, 0, *len).ok_or_else(foreign),
            Exposed::Memory(memory) => {
                let part = Part::Memory(memory.0.clone());
                describe::check(&self.pool, &part)?;
                extent(&self.pool, &part).ok_or_else(|| {
                    let detail = "the daemon cannot reach this memory; expose a memfd, or add a file \
                                  by its fd to a daemon that has `--trust-files`";
                    Error::new(ErrorKind::PermissionDenied, detail)
                })
            }
        }
    }

    fn prepare_exposure(&self, op: &mut Op<'_>) -> Result<Role> {
        let bytes = match (&op.extra, &op.body) {
            _ if !op.destination.is_none() => return Err(invalid("a region has no destination")),
            (Extra::ExposeAgain(region), Buffers::None) => region.bytes.clone(),
            (Extra::Expose, Buffers::One(Part::Buf(buf))) => {
                Exposed::Pool(buf.block.clone(), buf.len)
            }
            (Extra::Expose, Buffers::One(Part::Memory(slice))) => {
                Exposed::Memory(Arc::new((slice.clone(), Arc::clone(&self.pool))))
            }
            _ => {
                return Err(invalid(
                    "only one `Buf`, or one slice of added memory, can be exposed",
                ));
            }
        };
        op.entry.body = self.describe_region(&bytes, op.entry.argument)?;
        op.body = Buffers::None;
        Ok(Role::Expose(bytes))
    }
}

fn prepare_addition(pool: &Pool, op: &mut Op<'_>) -> Result<Role> {
    let name = pool.0.take_memory_id()?;
    let added = match (&op.extra, mem::take(&mut op.body)) {
        (&Extra::AddFd(fd, kind), Buffers::None) if op.destination.is_none() => {
            pool.0.offer_memory(name, Some((fd, kind)), Mapping::of_fd(fd, kind)?)?
        }
        (Extra::AddMapping, Buffers::One(Part::Heap(buf))) if op.destination.is_none() => {
            let mapping = Mapping::of_heap(buf).map_err(|(error, buf)| {
                op.body = buf.into();
                error
            })?;
            pool.0.offer_memory(name, None, mapping)?
        }
        (_, body) => {
            op.body = body;
            return Err(invalid("adding memory takes no body or destination"));
        }
    };
    name_memory(&mut op.entry, &added);
    Ok(Role::AddMemory(added))
}

/// For its addition or removal. A reactor that cannot reach it has nothing to do.
fn name_memory(entry: &mut Sqe, added: &Added) {
    entry.argument = added.name.id.into();
    if !added.is_reachable {
        entry.opcode = Opcode::Nop;
    }
}

/// Fills in the entry's extents, and returns what has to be kept for them.
fn describe_buffers(pool: &Pool, op: &mut Op<'_>, path: BulkPath) -> Result<Extras> {
    let (opcode, entry) = (op.entry.opcode, &mut op.entry);
    // The destination of a read or place travels in the entry's body, where nothing read-only may stand.
    if matches!(opcode, Opcode::Read | Opcode::Place) && !op.body.is_none() {
        return Err(invalid("this operation takes no body; give it a destination"));
    }
    let most = match opcode {
        Opcode::Call => pool.0.config.max_message,
        Opcode::Place => entry.operand as usize,
        _ => usize::MAX,
    };
    if opcode == Opcode::Place && op.destination.len() < most {
        return Err(Excess::new(Measure::Destination, most, op.destination.len(), 0).into());
    }
    let level = if always_waits(entry) {
        DEEPEST_REPLY
    } else {
        entry.level.min(DEEPEST_REQUEST.into()) as u8
    };
    let body = describe::body(pool, &op.body, path, level)?;
    entry.body = body.extent;
    entry.flags |= if body.is_list { BODY_LIST } else { 0 };
    let mut extras = Extras { scratch: [body.kept, None], ..Extras::default() };
    if op.destination.is_none() {
        return Ok(extras);
    }
    if entry.flags & PLACING != 0 {
        return Err(invalid("a call with a destination gets no offer; leave out one of the two"));
    }
    let destination = describe::destination(pool, &op.destination, most, level)?;
    let Described { extent, is_list, .. } = destination;
    match (opcode, &op.extra) {
        (Opcode::Call, Extra::None) => {
            (entry.operand, entry.destination_len) = (extent.place, extent.len);
            entry.flags |= if is_list { DESTINATION_LIST } else { 0 };
        }
        (Opcode::Read | Opcode::Place, _) => {
            entry.body = extent;
            entry.flags |= if is_list { BODY_LIST } else { 0 };
        }
        _ => {
            return Err(invalid(
                "only a call to one connection, a read or a place has a destination",
            ));
        }
    }
    (extras.has_bounce_buffer, extras.scratch[1]) =
        (destination.is_bounce_buffer(), destination.kept);
    Ok(extras)
}

/// A handshake's header leaves before the two ends have agreed on a limit.
fn header_of(op: &Op<'_>, max_header: usize) -> Result<Header> {
    let (limit, remedy) = match op.entry.opcode {
        Opcode::Connect | Opcode::Accept | Opcode::Reject => (MAX_HEADER, "send it once connected"),
        _ => (max_header, "use the body, or raise `max_header` at both ends"),
    };
    let len = op.header.len();
    let too_long = || too_large(format_args!("a header of {len} bytes"), limit, remedy);
    Header::new(op.header).filter(|_| len <= limit).ok_or_else(too_long)
}
