//! What all the endpoints of one client share.

use super::ConnIndex;
use super::acks::REQUEST_LANES;
use super::flushes::Persists;
use super::handshake::Params;
use super::headers::Headers;
use super::inbound::InboundTable;
use super::leftovers::Leftovers;
use super::memories::{Buffers, Memories};
use super::ops::{NewOp, OpIndex, OpTable};
use super::ready::Schedule;
use super::refusals::Refusals;
use super::rx_arena::RxArena;
use super::rx_pool::RxPool;
use super::stalls::ForwardingWatch;
use super::subscriptions::Subscriptions;
use crate::config::Config;
use crate::error::ErrorKind;
use crate::layout::cqe_flags::{BODY, EXPLAINED};
use crate::layout::sqe_flags::{BODY_LIST, DESTINATION_LIST};
use crate::layout::{
    Cqe, EVENTS, Extent, Geometry, Header, HeaderView, InfoTable, Kind, Opcode, Record, Segment,
};
use crate::memory::{Mapping, PAGE};
use crate::sys::nanos;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

/// A caller's slot repeats an id after 2^34 operations, which takes 40 minutes at the least. The mark of a
/// cancel must be gone by then.
const AGE_MARKS_EVERY: u64 = 300_000_000_000;

/// The client's settings, as the protocol uses them. Times are in nanoseconds.
pub(crate) struct Limits {
    pub(super) params: Params,
    /// Buffers that are set aside for the replies on one connection: half of all.
    pub(super) max_promises: u32,
    pub(super) handshake_timeout: u64,
    pub grace: u64,
}

impl Limits {
    pub(crate) fn max_header(&self) -> usize {
        self.params.max_header
    }
}

/// Twice what all its slots, events and parked calls can cause at once, since one connection may
/// have half.
fn refusals_for(geometry: &Geometry) -> usize {
    2 * (geometry.rings * (geometry.slots + EVENTS) + geometry.request_buffers + REQUEST_LANES)
}

pub(crate) struct ClientState {
    pub ops: OpTable,
    pub rx: RxPool,
    pub schedule: Schedule,
    /// The receive for connections that have none of their own.
    pub receive: Option<OpIndex>,
    pub limits: Limits,
    pub memories: Memories,
    pub info: InfoTable,
    pub(super) inbound: InboundTable,
    /// How many more all its connections may keep.
    pub(super) room_for_leftovers: usize,
    pub(super) refusals: Refusals,
    pub persists: Persists,
    /// Calls that were given up, and whose servers have yet to hear: a ring's worth on one connection.
    pub(super) advice: Refusals,
    pub subscriptions: Subscriptions,
    /// Asked only about calls that have a timeout, once for a run of them.
    pub tell_time: Box<dyn Fn() -> u64 + Send>,
    /// Whether the frames that are being taken had arrived when this poll began. Any reading of the
    /// clock since then will do for them.
    pub were_waiting: bool,
    /// An expose has started, which the regions that were dropped before it are to make room for.
    pub awaits_releases: bool,
    last_arrival: Option<u64>,
    /// Connections whose peers are jammed.
    pub jams: usize,
    pub(super) forwarding: ForwardingWatch,
    /// The time since the marks of cancels were last aged.
    marks_aged: u64,
    serial: u64,
}

impl ClientState {
    /// The caller keeps `segment` for as long as this.
    pub(crate) fn new(config: &Config, segment: &Segment, pool: &Arc<Mapping>) -> Self {
        let (geometry, memories) = (&segment.geometry, Memories::new(pool));
        Self {
            ops: OpTable::new(segment),
            rx: RxPool::new(geometry, memories.pool(), config.credits),
            schedule: Schedule::new(geometry.connections),
            receive: None,
            limits: Limits {
                params: Params::of(config),
                max_promises: geometry.reply_buffers.div_ceil(2) as u32,
                handshake_timeout: nanos(config.handshake_timeout),
                grace: nanos(config.grace),
            },
            memories,
            info: segment.info_table(),
            inbound: InboundTable::new(RxPool::backings(geometry), config.max_header),
            room_for_leftovers: geometry.small_buffers(),
            refusals: Refusals::new(refusals_for(geometry)),
            persists: Persists::new(geometry),
            advice: Refusals::new(2 * geometry.slots),
            subscriptions: Subscriptions::new(geometry),
            tell_time: Box::new(|| 0),
            were_waiting: false,
            last_arrival: None,
            awaits_releases: false,
            jams: 0,
            forwarding: ForwardingWatch::default(),
            marks_aged: 0,
            // A random start keeps one client's handles from meaning anything to another.
            serial: RandomState::new().hash_one(()) >> 18,
        }
    }

    /// An itemised bound on the heap that it takes.
    pub(crate) fn footprint(geometry: &Geometry) -> usize {
        let (per_page, per_connection) = (16, 86 + RxArena::BYTES_A_CONNECTION);
        let header = Headers::bytes_each(geometry.max_header);
        geometry.rings * geometry.slots * (OpTable::BYTES_EACH + header)
            + RxPool::backings(geometry) * (InboundTable::BYTES_EACH + header)
            + geometry.small_buffers() * Leftovers::BYTES_EACH
            + (refusals_for(geometry) + 2 * geometry.slots) * Refusals::BYTES_EACH
            + geometry.slots * Subscriptions::BYTES_A_SLOT
            + geometry.pool_len() / PAGE * per_page
            + geometry.connections * per_connection
    }

    /// A number below 2^48, and never 0, that this client has not had before.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Checks the buffers of an operation that has just started, either of which may be empty, and
    /// returns the body's length. The body `is_filled` if it is written to, as by a read or a place, or as a
    /// writable region.
    #[inline(always)]
    pub(crate) fn attach(
        &mut self,
        index: OpIndex,
        body: Extent,
        is_filled: bool,
        destination: Extent,
    ) -> Option<usize> {
        let (op, detail) = self.ops.both(index);
        detail.body = self.memories.check(body, op.flags & BODY_LIST != 0)?;
        if is_filled && !self.memories.are_writable(&detail.body) {
            return None;
        }
        (op.has_body, op.memories) = (true, detail.body.memories());
        if destination.len != 0 {
            let is_list = op.flags & DESTINATION_LIST != 0;
            let may_fill =
                |it: &Buffers| op.opcode == Opcode::Call && self.memories.are_writable(it);
            detail.destination = self.memories.check(destination, is_list).filter(may_fill)?;
            (op.has_destination, op.memories) = (true, op.memories | detail.destination.memories());
        }
        Some(detail.body.len)
    }

    /// Fills in the details of an operation that is not over at once.
    #[inline(always)]
    pub(crate) fn keep(&mut self, op: NewOp<'_>) {
        // In pieces, so that an operation which is over at once never has to be whole in memory.
        self.keep_parts(op.index, op.header, op.argument, op.operand);
    }

    #[cold]
    fn keep_parts(&mut self, index: OpIndex, header: HeaderView<'_>, argument: u64, operand: u64) {
        let (op, detail) = self.ops.both(index);
        (detail.argument, detail.operand, detail.written) = (argument, operand, 0);
        if !op.has_body {
            detail.body = Buffers::default();
        }
        // What the peer needs to know of a one-sided operation travels as its header.
        let place = match op.opcode {
            Opcode::Write => Header::from_words(&[argument, operand]),
            Opcode::CompareSwap | Opcode::FetchAdd | Opcode::Flush => {
                let [first, second, ..] = header.to_header().words;
                Header::from_words(&[argument, operand, first, second])
            }
            _ => return self.ops.headers.set(index, header),
        };
        self.ops.headers.set(index, place.view());
    }

    /// Starts the timeouts of the operations that have begun since the last time.
    #[inline(always)]
    pub(crate) fn start_deadlines(&mut self) {
        if self.ops.has_deferred_deadlines() {
            self.ops.start_deadlines(&*self.tell_time);
        }
    }

    /// For frames that have just been taken: a time by which they had arrived.
    #[inline(always)]
    pub(super) fn arrival_time(&mut self) -> u64 {
        let shared = self.last_arrival.filter(|_| self.were_waiting);
        *self.last_arrival.insert(shared.unwrap_or_else(|| (self.tell_time)()))
    }

    /// Comes before the next poll begins.
    #[inline(always)]
    pub(crate) fn end_arrivals(&mut self) {
        (self.were_waiting, self.last_arrival) = (false, None);
    }

    /// Copies out the address of a listen or connect.
    pub(crate) fn address(&self, index: OpIndex) -> String {
        let body = self.ops.detail(index).body;
        let mut text = vec![0; body.len];
        if let Some(span) = body.contiguous() {
            span.read(0, &mut text);
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    /// A success, like an error that is not sent, hands the buffers back. So a result that is
    /// still waiting for them at its deadline has to become a timeout.
    pub(crate) fn time_out_settled(&mut self, index: OpIndex) {
        let Cqe { flags, page, .. } = self.ops.detail(index).settled;
        if flags & BODY != 0 {
            self.release_buffer(page.into());
        }
        self.ops[index].sent = true;
        self.ops.detail_mut(index).settled = self.ops.failure(index, ErrorKind::TimedOut);
        self.ops.headers.set(index, HeaderView::EMPTY);
    }

    /// `false` if the application had no such buffer.
    #[inline]
    pub(crate) fn release_buffer(&mut self, page: u64) -> bool {
        self.rx.release(page, &mut self.schedule.due)
    }

    /// For a connection with something to tell that has no `hearer`, or one that cannot take it now.
    pub(crate) fn await_application(&mut self, conn: ConnIndex, hearer: Option<OpIndex>) {
        let full = hearer.filter(|&hearer| !self.ops.can_emit(hearer));
        self.schedule.await_application(conn, full.map(|hearer| self.ops[hearer].ring));
    }

    /// What waits for the application may go on then, or be turned away. So may what waits for the
    /// arena, since an offer needs no room.
    pub(crate) fn set_receive(&mut self, receive: Option<OpIndex>) {
        self.receive = receive;
        self.wake_waiters();
    }

    pub(crate) fn wake_waiters(&mut self) {
        self.schedule.application_is_ready();
        self.rx.arena.waiting().for_each(|conn| self.schedule.due.push(conn));
    }

    /// The next connection that was waiting for room, if there is some now.
    #[inline]
    pub(crate) fn next_with_room(&mut self) -> Option<ConnIndex> {
        let to_lend = &mut self.schedule.to_lend;
        if !to_lend.is_empty()
            && let Some(conn) = self.rx.next_to_lend(to_lend)
        {
            return Some(conn);
        }
        self.rx.arena.next_to_try()
    }

    /// Comes before its endpoints' ticks. `elapsed` is the time since the last.
    pub(crate) fn tick(&mut self, elapsed: u64) {
        (self.rx.contended, self.forwarding.answer) = (false, None);
        self.rx.arena.tick(elapsed, self.limits.grace, &mut self.schedule.due);
        self.marks_aged += elapsed;
        if self.marks_aged >= AGE_MARKS_EVERY {
            self.marks_aged = 0;
            self.info.age_marks();
        }
    }

    pub(crate) fn post_record(&mut self, handle: u64, record: Record) {
        let version = self.next_serial() as u32;
        self.info.post(handle, version, record);
    }

    /// An entry that reports `error`, whose text goes in the info table under `handle`.
    pub(crate) fn explain(&mut self, handle: u64, kind: Kind, error: &crate::error::Error) -> Cqe {
        self.post_record(handle, Record::Failure(error.to_string()));
        let error = error.kind() as u8;
        Cqe { flags: EXPLAINED, error, connection: handle, value: handle, ..Cqe::of(kind) }
    }
}
