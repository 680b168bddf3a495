//! One ring's private state: its ends of the queues, and the slots that own each operation's
//! buffers until the reactor lets go. It outlives its `Ring`, since operations may too.

use super::buf::Buf;
use super::buffers::Buffers;
use super::completion::{Completion, Event, Timing};
use super::fan_out::FanOut;
use super::handles::{Connection, RegionHandle, Request};
use super::home::{Block, Home};
use super::memory::{Added, Memory};
use super::region::Region;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::layout::report_flags::{BODY, EXPLAINED, HELD, MORE, OUTCOME_UNKNOWN};
use crate::layout::{
    Consumer, EVENTS, Header, Kind, Opcode, Producer, Record, Report, SleepFlag, Submission,
    Unstamped,
};
use crate::memory::{PAGE, Span};
use crate::sys::monotonic;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Free,
    /// The application waits for its final completion.
    Awaited,
    /// Nobody waits, but the reactor has not let go.
    Unwanted,
}

/// What the rarer operations keep.
#[derive(Default)]
pub(super) enum Role {
    #[default]
    Plain,
    FanOut(FanOut),
    Replica {
        fan_out: u16,
        place: u8,
    },
    /// The pages of a region, kept for as long as the peer may touch them.
    Expose(Block, u32),
    Revoke(Block, u32),
    AddMemory(Arc<Added>),
    RemoveMemory(Arc<Added>),
}

#[derive(Default)]
pub(super) struct Slot {
    state: State,
    /// Whether anything after `sent` may be set.
    pub is_rare: bool,
    user_data: u64,
    connection: u64,
    pub sent: Buffers,
    pub destination: Buffers,
    pub role: Role,
    /// An address, or the tables of lists.
    pub tables: [Option<Buf>; 2],
    /// 0 unless the operation is timed.
    pub submitted_at: u64,
}

pub(super) struct Lane {
    pub index: usize,
    pub slots: Box<[Slot]>,
    pub reactor_sleeps: SleepFlag,
    pub application_sleeps: SleepFlag,
    /// The first entry that was pushed since the reactor was last told.
    pub unflushed: Option<Unstamped>,
    /// Operations whose final completion the application has yet to see.
    pub awaited: usize,
    pub timing: Timing,
    submissions: Producer,
    completions: Consumer,
    free: Vec<u16>,
    events_reaped: usize,
    /// A fan-out whose final completion is next.
    decided: Option<u16>,
    pub home: Arc<Home>,
}

impl Lane {
    pub(super) fn new(home: &Arc<Home>, index: usize) -> Self {
        let (parts, slots) = (home.segment.ring(index), home.segment.geometry.slots);
        Self {
            index,
            slots: (0..slots).map(|_| Slot::default()).collect(),
            reactor_sleeps: parts.reactor_sleeps,
            application_sleeps: parts.application_sleeps,
            unflushed: None,
            awaited: 0,
            timing: Timing::default(),
            submissions: Producer::new(parts.submissions),
            completions: Consumer::new(parts.completions),
            free: (0..slots as u16).rev().collect(),
            events_reaped: 0,
            decided: None,
            home: Arc::clone(home),
        }
    }

    #[inline(always)]
    pub(super) fn slots_free(&self) -> usize {
        self.free.len()
    }

    pub(super) fn slots_taken(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// The caller has checked that there is one.
    #[inline(always)]
    pub(super) fn take_slot(&mut self, entry: &mut Submission) -> &mut Slot {
        entry.slot = self.free.pop().expect("a slot is free");
        self.awaited += 1;
        let slot = &mut self.slots[usize::from(entry.slot)];
        (slot.state, slot.user_data, slot.connection) =
            (State::Awaited, entry.user_data, entry.connection);
        slot
    }

    /// `header` is at most `MAX_HEADER` bytes.
    #[inline(always)]
    pub(super) fn publish(&mut self, entry: &Submission, header: &[u8]) {
        // SAFETY: the span is only read, and only during this borrow.
        let header = unsafe { Span::new(header.as_ptr().cast_mut(), header.len(), Span::PRIVATE) };
        let entry = self.submissions.write_from(&entry.encode(), header);
        match self.unflushed {
            None => self.unflushed = Some(entry),
            Some(_) => self.submissions.stamp(entry),
        }
    }

    /// Shows the reactor what was pushed, and returns whether there was anything. If so, it has
    /// to be driven or notified.
    #[inline(always)]
    pub(super) fn reveal(&mut self) -> bool {
        self.unflushed.take().map(|first| self.submissions.stamp(first)).is_some()
    }

    /// Wakes the reactor if it sleeps on this ring.
    #[inline]
    pub(super) fn notify(&self) {
        if self.reactor_sleeps.needs_waking() {
            self.home.bells[self.index].ring();
        }
    }

    #[inline(always)]
    pub(super) fn has_entry(&self) -> bool {
        self.completions.is_ready()
    }

    #[inline(always)]
    pub(super) fn is_ready(&self) -> bool {
        self.has_entry() || self.decided.is_some()
    }

    /// The first word of the next entry, if that is the plain success of a plain operation.
    #[inline(always)]
    pub(super) fn next_express(&self) -> Option<u64> {
        let first = self.completions.first()?;
        let (kind, flags) = ((first >> 16) as u8, (first >> 24) as u8);
        let slot = self.slots.get(usize::from((first >> 32) as u16))?;
        let is_plain = kind <= Kind::Message as u8 && flags & !(MORE | BODY) == 0 && !slot.is_rare;
        if is_plain && slot.state == State::Awaited && self.decided.is_none() {
            Some(first)
        } else {
            None
        }
    }

    /// As [`Self::reap`], reading only the words that are needed. All that can panic comes first:
    /// then the result is written in place, where otherwise it would be pieced together and copied.
    #[inline(always)]
    pub(super) fn reap_express(&mut self, first: u64) -> Completion {
        const DONE: u8 = Kind::Done as u8;
        const REPLY: u8 = Kind::Reply as u8;
        const REQUEST: u8 = Kind::Request as u8;
        let (flags, index) = ((first >> 24) as u8, (first >> 32) as u16);
        let queue = &self.completions;
        let (user_data, connection, buffer) =
            (queue.word(1), Connection(queue.word(2)), queue.word(4));
        let request = Request { connection, session: queue.word(5), id: queue.word(3) };
        let mut header = Header { len: (first >> 8) as u8, ..Header::default() };
        if header.len != 0 {
            header.words = queue.header().read_value(0);
        }
        self.completions.skip();
        let more = flags & MORE != 0;
        if more {
            self.count_event();
        } else {
            self.slots[usize::from(index)].state = State::Free;
            self.free.push(index);
            self.awaited -= 1;
        }
        // A receive has no body of its own, so this is right for its events too.
        let sent = &mut self.slots[usize::from(index)].sent;
        Completion {
            user_data,
            connection,
            more,
            result: Ok(match (first >> 16) as u8 {
                DONE => Event::Done,
                REPLY => Event::Reply((buffer >> 32) as usize),
                REQUEST => Event::Request(request),
                _ => Event::Message,
            }),
            header,
            sent: mem::replace(sent, Buffers::None),
            destination: Buffers::None,
            body: if flags & BODY == 0 {
                None
            } else {
                Some(self.received(buffer as u32, (buffer >> 32) as u32))
            },
        }
    }

    /// Takes one entry; `None` if there is none, or it was not for the application's eyes.
    pub(super) fn reap(&mut self) -> Option<Completion> {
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

    #[inline(always)]
    fn received(&self, page: u32, len: u32) -> Buf {
        Buf {
            block: Block { home: Arc::clone(&self.home), page, pages: len.div_ceil(PAGE as u32) },
            len,
        }
    }

    /// Gives the reactor back its room for events, half at a time.
    #[inline(always)]
    fn count_event(&mut self) {
        self.events_reaped += 1;
        if self.events_reaped == EVENTS / 2 {
            let argument = mem::take(&mut self.events_reaped) as u64;
            let entry =
                Submission { opcode: Opcode::Reaped as u8, argument, ..Submission::default() };
            self.publish(&entry, &[]);
        }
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
    fn conclude(&mut self, index: u16) -> Option<Completion> {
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
    pub(super) fn fail_next(&mut self) -> Option<Completion> {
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

    /// Cancels everything, and sees to it that no completion reaches the lane's next `Ring`.
    pub(super) fn abandon(&mut self) {
        if let Some(fan_out) = self.decided.take() {
            self.conclude(fan_out);
        }
        if self.awaited > 0 {
            // A slot is free: one is kept back from every submission, and one has come since.
            let mut entry = Submission { opcode: Opcode::Abandon as u8, ..Submission::default() };
            self.take_slot(&mut entry);
            self.publish(&entry, &[]);
            let awaited = self.slots.iter_mut().filter(|slot| slot.state == State::Awaited);
            awaited.for_each(|slot| slot.state = State::Unwanted);
            self.awaited = 0;
        }
    }

    /// For a lane without a `Ring`: sends the buffers of what has completed home.
    pub(super) fn discard_completions(&mut self) {
        while self.is_ready() {
            self.reap();
        }
        if self.reveal() {
            self.notify();
        }
    }
}
