//! Turning a queue entry into a completion.

use super::buf::Buf;
use super::completion::{Completion, Event, Timing};
use super::handles::{Connection, Offer, RegionHandle, Request};
use super::pool_inner::{Block, Origin};
use super::prepare::Prepared;
use super::region::Region;
use super::ring_state::RingState;
use super::slots::{Quota, Role, Slot, State};
use crate::error::{Error, ErrorKind, Outcome, Reason, Result};
use crate::excess::{Excess, Measure};
use crate::layout::cqe_flags::{BODY, EXPLAINED, HELD, LONG_HEADER, MORE, OUTCOME_UNKNOWN};
use crate::layout::cqe_word::{BUFFER, CONNECTION, DEADLINE, SESSION, USER_DATA, VALUE};
use crate::layout::{Cqe, Kind, Record};
use crate::memory::PAGE;
use crate::sys::monotonic;
use std::hint::cold_path;
use std::mem;
use std::time::Duration;

impl RingState {
    /// Takes one entry, reading only the words that its kind uses, into `out`, which owns nothing.
    /// It still owns nothing if there is no entry, or that was not for the application's eyes.
    #[inline(always)]
    pub(super) fn reap(&mut self, out: &mut Completion) -> bool {
        if self.slots.has_backlog_or_verdict { self.reap_slowly(out) } else { self.reap_entry(out) }
    }

    #[inline(always)]
    pub(super) fn reap_entry(&mut self, out: &mut Completion) -> bool {
        let queue = &self.completions;
        let Some(first) = queue.first() else { return false };
        let Cqe { flags, slot: index, detail, .. } = Cqe::decode(&[first, 0, 0, 0, 0, 0, 0, 0]);
        let connection = Connection(queue.word(CONNECTION));
        let body = || (queue.word(BUFFER) as u32, (queue.word(BUFFER) >> 32) as u32);
        match Kind::from_number((first >> 16) as u8) {
            Some(Kind::Done) => overwrite(&mut out.result, Ok(Event::Done)),
            Some(Kind::Reply) => overwrite(&mut out.result, Ok(Event::Reply(body().1 as usize))),
            Some(Kind::Message) => {
                overwrite(&mut out.result, Ok(Event::Message));
                out.id = queue.word(VALUE);
            }
            Some(Kind::Request) => {
                let request =
                    Request { connection, session: queue.word(SESSION), id: queue.word(VALUE) };
                overwrite(&mut out.result, Ok(Event::Request(request)));
                out.id = self.pool.clock.convert(queue.word(DEADLINE));
            }
            _ => {
                overwrite(&mut out.result, self.rare_result(self.peek()));
                out.id = queue.word(VALUE);
            }
        }
        (out.user_data, out.connection, out.more) =
            (queue.word(USER_DATA), connection, flags & MORE != 0);
        out.header.len = usize::from((first >> 8) as u8);
        if out.header.len != 0 {
            out.header.words = queue.header().read_value(0);
        }
        if flags & BODY != 0 {
            let (page, len) = body();
            let origin = Origin::new(queue.word(VALUE), (flags & MORE == 0).then_some(detail));
            let block = Block::new(&self.pool, page, len.div_ceil(PAGE as u32), origin);
            overwrite(&mut out.body, Some(Buf { block, len }));
        }
        let slot = &self.slots.all[usize::from(index)];
        if slot.state != State::Awaited || slot.has_extras || flags & (HELD | LONG_HEADER) != 0 {
            cold_path();
            if flags & LONG_HEADER != 0 {
                self.read_long_header(out);
            }
            let entry = self.peek();
            self.completions.skip();
            return self.account_for(entry, out);
        }
        self.completions.skip();
        if flags & MORE != 0 {
            self.count_event();
        } else {
            self.slots.awaited -= 1;
            self.slots.hand_back(index, out);
        }
        true
    }

    #[inline(never)]
    fn read_long_header(&self, out: &mut Completion) {
        let header = self.completions.long_header_view(out.header.len);
        out.header = header.expect("the reactor has checked its length").to_header();
    }

    fn peek(&self) -> Cqe {
        Cqe::decode(&self.completions.peek().unwrap_or_default())
    }

    /// The end of [`Self::reap`], for an operation that keeps more than its body, is held, or is no
    /// longer wanted.
    #[inline(never)]
    fn account_for(&mut self, entry: Cqe, out: &mut Completion) -> bool {
        let slot = &mut self.slots.all[usize::from(entry.slot)];
        let mut is_wanted = slot.state == State::Awaited && entry.kind != Kind::Released;
        if out.more {
            // The address of a listen or connect has been read, and would keep its room for good.
            if let Role::Address = slot.extras.role {
                slot.extras.scratch = Default::default();
            }
            self.count_event();
        } else {
            slot.state = State::Unwanted;
            self.slots.awaited -= usize::from(is_wanted);
            if slot.extras.submitted_at != 0 && is_wanted {
                let between = |from: u64, to: u64| Duration::from_nanos(to.saturating_sub(from));
                // A placed request has its deadline in that word.
                let is_request = entry.kind == Kind::Request;
                let [taken_at, ended_at] = entry.times.map(|time| self.pool.clock.convert(time));
                let taken_at = if is_request { slot.extras.submitted_at } else { taken_at };
                self.timing = Timing {
                    submission_ring: between(slot.extras.submitted_at, taken_at),
                    in_flight: between(taken_at, ended_at),
                    completion_ring: between(ended_at, monotonic()),
                };
            }
            let is_lasting = slot.extras.quota == Quota::Lasting;
            if is_lasting {
                self.slots.hidden_lasting += usize::from(entry.flags & HELD != 0);
                self.slots.hidden_lasting -= usize::from(entry.kind == Kind::Released);
            }
            match slot.extras.role {
                Role::Timer => {
                    self.slots.hidden_lasting -= usize::from(is_lasting);
                    self.backlog.timers.pop();
                    self.backlog.is_jammed = entry.value != 0;
                }
                Role::Expose(_) if entry.kind == Kind::Released => {
                    self.pool.live_exposures.end_in_slot(self.index, entry.slot)
                }
                _ => {}
            }
            if let Role::Replica { fan_out, place } = slot.extras.role {
                out.more = true;
                if entry.connection != slot.connection {
                    out.connection = Connection(slot.connection);
                    out.result = Err(ErrorKind::Cancelled.into());
                }
                if is_wanted && !self.slots.count_replica(fan_out, place, out) {
                    is_wanted = false;
                    self.log_late_failure(out);
                }
            }
            if entry.flags & HELD == 0 {
                let placed = if let Ok(Event::Request(it)) = out.result { Some(it) } else { None };
                self.slots.hand_back(entry.slot, out);
                // Its body could not be copied out, so the application will not see the request.
                if let (Some(request), Err(error)) = (placed, &out.result) {
                    self.refuse_call(request, error.kind(), Reason::ReceiveDropped);
                    self.flush_alone();
                }
            }
        }
        if !is_wanted {
            if let Ok(Event::MemoryAdded(memory)) = &out.result {
                self.enqueue(Prepared::removal(memory), &[]);
                self.flush_alone();
            }
            *out = Completion::default();
        }
        is_wanted
    }

    /// For a call that ends after its fan-out. Nothing else would show that the replica has missed it.
    fn log_late_failure(&mut self, late: &Completion) {
        if let Err(error) = &late.result
            && error.kind() != ErrorKind::Detached
            && (error.kind(), error.reason()) != (ErrorKind::Cancelled, Reason::default())
        {
            let line = format_args!(
                "a fan-out's call on {:?} failed after the fan-out was decided, so that replica may lack it \
                 (`every_replica` reports such calls): {error}",
                late.connection
            );
            self.late_failures.warn(monotonic(), line);
        }
    }

    #[cold]
    fn rare_result(&self, entry: Cqe) -> Result<Event> {
        let record = || self.pool.segment.info_table().look_up(entry.value);
        let error = || {
            let kind = ErrorKind::from_code(entry.error);
            let reason = Reason::from_number(entry.detail).unwrap_or_default();
            let is_explained = entry.flags & EXPLAINED != 0;
            let measure = Measure::from_number(entry.value as u8)
                .filter(|&it| !is_explained && it != Measure::None && it.kind() == kind);
            let error = match (is_explained.then(record).flatten(), measure) {
                _ if (kind, reason) == (ErrorKind::InvalidInput, Reason::default())
                    && let Some(error) = self.slots.all[usize::from(entry.slot)].lost_memory() =>
                {
                    error
                }
                (Some(Record::Failure(detail)), _) => Error::new(kind, detail),
                (_, Some(measure)) => {
                    Excess { measure, asked: entry.len, limit: entry.page, held: 0 }.into()
                }
                _ => Error::from(kind).with_reason(reason),
            };
            let unknown = entry.flags & OUTCOME_UNKNOWN != 0;
            error.with_outcome(if unknown { Outcome::Unknown } else { Outcome::NotSent })
        };
        let extras = &self.slots.all[usize::from(entry.slot)].extras;
        Ok(match (entry.kind, &extras.role) {
            (Kind::Value, _) => Event::Value(entry.value),
            (Kind::Offer, _) => {
                Event::Offer(Offer::from_bits([entry.connection, entry.session, entry.len.into()]))
            }
            (Kind::Incoming, _) => Event::Incoming,
            (Kind::Connected, _) => Event::Connected,
            (Kind::Disconnected, _) => Event::Disconnected(error()),
            (Kind::Listening, _) => match record() {
                Some(Record::Listener(addresses)) => Event::Listening(addresses),
                // It has ended already, and its final completion follows.
                _ => Event::Listening(String::new()),
            },
            (Kind::Exposed, Role::Expose(bytes)) => {
                self.pool.live_exposures.begin(entry.session, extras.quota != Quota::Lasting);
                Event::Exposed(Region {
                    bytes: bytes.clone(),
                    connection: Connection(entry.connection),
                    handle: RegionHandle(entry.value),
                    exposure: entry.session,
                })
            }
            _ => return Err(error()),
        })
    }

    /// Stands in for a reactor that has stopped: fails the next awaited operation. Its buffers
    /// stay here, since nobody can say whether they are still being touched.
    #[cold]
    pub(super) fn fail_next(&mut self, out: &mut Completion) -> bool {
        let is_next = |slot: &Slot| {
            slot.state == State::Awaited && !matches!(slot.extras.role, Role::FanOut(_))
        };
        if self.backlog.len() != 0 {
            self.backlog.fail_all();
            return self.reap_slowly(out);
        }
        // No operation starts any more, so the search can go on from where it left off.
        let rest = self.slots.all[self.failed_up_to..].iter().position(is_next);
        self.failed_up_to = rest.map_or(0, |further| self.failed_up_to + further);
        let Some(index) = rest.map(|_| self.failed_up_to) else { return false };
        let Slot { user_data, connection, .. } = self.slots.all[index];
        let error = Error::from(ErrorKind::Detached).with_outcome(Outcome::Unknown);
        *out = Completion {
            connection: Connection(connection),
            ..Completion::bare(user_data, Err(error))
        };
        self.account_for(Cqe { flags: HELD, slot: index as u16, connection, ..Cqe::default() }, out)
    }
}

/// Overwrites what owns nothing, without asking what it was.
#[inline(always)]
fn overwrite<T>(place: &mut T, value: T) {
    mem::forget(mem::replace(place, value));
}
