//! Turning any entry into a completion, and freeing its slot.

use super::{Lane, Role, Slot, State};
use crate::api::{
    Buf, Buffers, Completion, Connection, Event, Memory, Region, RegionHandle, Request, Timing,
};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::layout::report_flags::{BODY, EXPLAINED, HELD, MORE, OUTCOME_UNKNOWN};
use crate::layout::{Header, Kind, Record, Report};
use crate::sys::monotonic;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

impl Lane {
    /// Takes one entry; `None` if there is none, or it was not for the application's eyes.
    pub(in crate::api) fn reap(&mut self) -> Option<Completion> {
        if let Some(fan_out) = self.decided.take() {
            return self.conclude(fan_out);
        }
        let fields = self.completions.peek()?;
        let mut header = Header::default();
        self.completions.advance(&fields, &mut header);
        self.interpret(&Report::decode(&fields), header)
    }

    fn interpret(&mut self, report: &Report, header: Header) -> Option<Completion> {
        let more = report.flags & MORE != 0;
        let mut completion = Completion {
            user_data: report.user_data,
            connection: Connection(report.connection),
            more,
            result: self.result_of(report),
            header,
            body: (report.flags & BODY != 0).then(|| self.received(report.page, report.len)),
            sent: Buffers::None,
            destination: Buffers::None,
        };
        let slot = &mut self.slots[usize::from(report.slot)];
        let mut wanted = slot.state == State::Awaited;
        if completion.more {
            // The address of a listen or connect has been read, and would split the arena for good.
            slot.tables = Default::default();
            self.count_event();
            return wanted.then_some(completion);
        }
        slot.state = State::Unwanted;
        self.awaited -= usize::from(wanted);
        if slot.submitted_at != 0 && wanted {
            let between = |from: u64, to: u64| Duration::from_nanos(to.saturating_sub(from));
            self.timing = Timing {
                submission_ring: between(slot.submitted_at, report.times[0]),
                in_flight: between(report.times[0], report.times[1]),
                completion_ring: between(report.times[1], monotonic()),
            };
        }
        if let Role::Replica { fan_out, place } = slot.role {
            completion.more = true;
            wanted = wanted && self.count_replica(fan_out, place, &completion.result);
        }
        if report.flags & HELD == 0 {
            self.hand_back(report.slot, &mut completion);
        }
        wanted.then_some(completion)
    }

    fn result_of(&self, report: &Report) -> Result<Event> {
        let record = || self.home.segment.board().look_up(report.value);
        let error = || {
            let kind = ErrorKind::from_code(report.error);
            let error = match (report.flags & EXPLAINED != 0).then(record).flatten() {
                Some(Record::Failure(detail)) => Error::new(kind, detail),
                _ => kind.into(),
            };
            let unknown = report.flags & OUTCOME_UNKNOWN != 0;
            error.with_outcome(if unknown { Outcome::Unknown } else { Outcome::NotSent })
        };
        Ok(match (report.kind, &self.slots[usize::from(report.slot)].role) {
            (Kind::Done, _) => Event::Done,
            (Kind::Reply, _) => Event::Reply(report.len as usize),
            (Kind::Message, _) => Event::Message,
            (Kind::Request, _) => Event::Request(Request::from_bits([
                report.connection,
                report.session,
                report.value,
            ])),
            (Kind::Value, _) => Event::Value(report.value),
            (Kind::Incoming, _) => Event::Incoming,
            (Kind::Connected, _) => Event::Connected,
            (Kind::Disconnected, _) => Event::Disconnected(error()),
            (Kind::Listening, _) => match record() {
                Some(Record::Listener(addresses)) => Event::Listening(addresses),
                // It has ended already, and its final completion follows.
                _ => Event::Listening(String::new()),
            },
            (Kind::Exposed, Role::Expose(block, len)) => Event::Exposed(Region {
                block: block.clone(),
                len: *len,
                connection: Connection(report.connection),
                handle: RegionHandle(report.value),
                exposure: report.session,
            }),
            _ => return Err(error()),
        })
    }

    /// Returns whether the fan-out still reports its replicas.
    fn count_replica(&mut self, index: u16, place: u8, result: &Result<Event>) -> bool {
        let slot = &mut self.slots[usize::from(index)];
        let (State::Awaited, Role::FanOut(fan_out)) = (slot.state, &mut slot.role) else {
            return false;
        };
        fan_out.count(place, result);
        self.decided = fan_out.verdict().map(|_| index);
        true
    }

    #[cold]
    pub(super) fn conclude(&mut self, index: u16) -> Option<Completion> {
        let slot = &mut self.slots[usize::from(index)];
        let Role::FanOut(fan_out) = &slot.role else { return None };
        let (result, is_released) = (fan_out.verdict()?, fan_out.unreleased == 0);
        let mut completion = Completion::bare(slot.user_data, result);
        slot.state = State::Unwanted;
        self.awaited -= 1;
        if is_released {
            self.hand_back(index, &mut completion);
        }
        Some(completion)
    }

    /// Frees a slot that the reactor has let go of.
    fn hand_back(&mut self, index: u16, completion: &mut Completion) {
        let slot = mem::take(&mut self.slots[usize::from(index)]);
        self.free.push(index);
        (completion.sent, completion.destination) = (slot.sent, slot.destination);
        let succeeded = completion.result.is_ok();
        match slot.role {
            Role::Replica { fan_out, .. } => self.release_replica(fan_out),
            Role::Expose(block, len) if !succeeded && block.is_exclusive() => {
                completion.sent = Buf { block, len }.into();
            }
            Role::Revoke(block, len) if block.is_exclusive() => {
                completion.body = Some(Buf { block, len });
            }
            Role::AddMemory(added) => {
                // Relaxed: read only once this is the last owner.
                added.forgotten.store(!succeeded, Relaxed);
                if succeeded {
                    completion.result = Ok(Event::MemoryAdded(Memory(added)));
                }
            }
            // Relaxed: as above. A removal that timed out has ended by the time it is released.
            Role::RemoveMemory(added) => added.forgotten.store(true, Relaxed),
            _ => {}
        }
    }

    fn release_replica(&mut self, index: u16) {
        let slot = &mut self.slots[usize::from(index)];
        if let Role::FanOut(fan_out) = &mut slot.role {
            fan_out.unreleased -= 1;
            if fan_out.unreleased == 0 && slot.state == State::Unwanted {
                *slot = Slot::default();
                self.free.push(index);
            }
        }
    }

    /// Stands in for a reactor that has stopped: fails the next awaited operation. Its buffers
    /// stay here, since nobody can say whether they are still being touched.
    #[cold]
    pub(in crate::api) fn fail_next(&mut self) -> Option<Completion> {
        let is_next =
            |slot: &Slot| slot.state == State::Awaited && !matches!(slot.role, Role::FanOut(_));
        let index = self.slots.iter().position(is_next)?;
        let report = Report {
            flags: HELD | OUTCOME_UNKNOWN,
            slot: index as u16,
            error: ErrorKind::Detached as u8,
            user_data: self.slots[index].user_data,
            connection: self.slots[index].connection,
            ..Report::of(Kind::Failed)
        };
        self.interpret(&report, Header::default())
    }
}
