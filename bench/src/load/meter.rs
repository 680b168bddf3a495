//! The measuring loop, closed or open.
//!
//! A turn reaps a batch, reads the clock once, starts the next operations, and only then records.
//! That one reading ends the batch and starts its successors, so no time goes uncounted.

use super::carrier::PLACE;
use super::record::{Interval, Latencies, Measured, Watch};
use super::rings::Rings;
use super::workload::{Ticket, Verdict, Workload};
use super::{Clock, is_back_pressure};
use crate::case::{Case, Length, Operation};
use std::mem;
use std::time::{Duration, SystemTime};
use verbring::{Completion, Error, ErrorKind, Ring};

/// Completions for each clock reading: enough to hide its cost, few enough that the reactor does
/// not run dry meanwhile.
const BATCH: usize = 16;
/// Nanoseconds between looks at signals, progress and a silent server.
const LOOK: u64 = 50_000_000;
/// The length of a logged interval.
const INTERVAL: u64 = 1_000_000_000;
/// How long operations in flight get to end once the case has failed.
const DRAIN: u64 = 500_000_000;
/// An open loop wakes this much early, since sleeps run over.
const WAKE_EARLY: u64 = 200_000;

#[derive(Clone, Copy, Default)]
struct Slot {
    ticket: Ticket,
    started: u64,
    /// The operations that count when this one succeeds.
    vouches_for: u32,
}

/// One stretch of a case: its warm-up, or the real thing.
struct Phase {
    length: Length,
    began: u64,
    ends: u64,
    issued: u64,
    limit: u64,
    next_look: u64,
    /// When an operation last succeeded, and how many had by then.
    progress: (u64, u64),
    gives_up: Option<u64>,
    interval_began: u64,
    earlier_intervals: Latencies,
}

pub(super) struct Meter<'a, R, W> {
    rings: R,
    case: &'a Case,
    watch: &'a Watch,
    workload: W,
    clock: Clock,
    slots: Vec<Slot>,
    /// For each slot, its stages so far: a write and its read-back are one operation.
    stages: Vec<[Duration; 3]>,
    free: Vec<u16>,
    /// The next operation's number and connection.
    next: Ticket,
    confirm_every: u32,
    unconfirmed: u32,
    /// The starts of this batch's operations, and how many share each.
    finished: Vec<(u64, u64)>,
    measured: Measured,
}

impl<'a, R: Rings, W: Workload> Meter<'a, R, W> {
    pub(super) fn new(rings: R, case: &'a Case, watch: &'a Watch, workload: W) -> Self {
        Self {
            rings,
            case,
            watch,
            workload,
            clock: Clock::default(),
            slots: vec![Slot::default(); case.depth],
            stages: vec![Default::default(); case.depth],
            free: (0..case.depth as u16).rev().collect(),
            next: Ticket::default(),
            confirm_every: case.confirm_every(),
            unconfirmed: 0,
            finished: Vec::with_capacity(BATCH),
            measured: Measured::default(),
        }
    }

    /// Returns how many operations were started too, the warm-up's among them.
    pub(super) fn measure(mut self) -> (Measured, u64) {
        if !self.case.warmup.is_zero() {
            self.run(Length::Time(self.case.warmup), false);
        }
        if self.notice_stop() || self.measured.is_cut_short {
            self.measured = Measured { ops: 0, latencies: Latencies::default(), ..self.measured };
            return (self.measured, self.next.number);
        }
        let stages = self.case.breakdown.then(Box::default);
        self.measured = Measured { stages, ..Measured::default() };
        let mut phase = self.run(self.case.length, true);
        self.notice_stop();
        self.end_interval(&mut phase, self.clock.now());
        (Measured { latencies: phase.earlier_intervals, ..self.measured }, self.next.number)
    }

    fn begin(&self, length: Length) -> Phase {
        let earlier_intervals = Latencies::default();
        let began = self.clock.now();
        let (ends, limit) = match length {
            Length::Count(count) => (u64::MAX, count),
            Length::Time(time) => {
                let scheduled =
                    self.case.rate.map(|rate| (rate * time.as_secs_f64()).ceil() as u64);
                (began + time.as_nanos() as u64, scheduled.unwrap_or(u64::MAX))
            }
        };
        Phase {
            length,
            began,
            ends,
            issued: 0,
            limit,
            next_look: ends.min(began + LOOK),
            progress: (began, 0),
            gives_up: None,
            interval_began: began,
            earlier_intervals,
        }
    }

    #[inline(never)]
    fn run(&mut self, length: Length, counts: bool) -> Phase {
        let (depth, is_open) = (self.case.depth, self.case.rate.is_some());
        let mut phase = self.begin(length);
        let (mut now, completion) = (phase.began, &mut Completion::default());
        loop {
            let timeout = self.refill(&mut phase, now);
            if is_open {
                self.rings.next().flush();
            }
            for (started, count) in self.finished.drain(..) {
                self.measured.latencies.record(now.saturating_sub(started), count);
            }
            if now >= phase.next_look {
                self.look(&mut phase, now, counts);
            }
            if self.free.len() == depth && phase.issued >= phase.limit {
                break;
            }
            if self.rings.oldest().wait_into(completion, timeout) {
                self.settle(&mut phase, completion);
                for _ in 1..BATCH.min(depth - self.free.len() + 1) {
                    if !self.rings.oldest().complete_into(completion) {
                        break;
                    }
                    self.settle(&mut phase, completion);
                }
            }
            now = self.clock.now();
        }
        // An open loop's last operation owns the time until the next would be due.
        let scheduled_end = self.due(&phase).unwrap_or(now).min(phase.ends);
        self.measured.elapsed = Duration::from_nanos(now.max(scheduled_end) - phase.began);
        phase
    }

    /// When an open loop's next operation is scheduled.
    #[inline(always)]
    fn due(&self, phase: &Phase) -> Option<u64> {
        self.case.rate.map(|rate| phase.began + (phase.issued as f64 * 1e9 / rate) as u64)
    }

    /// Starts all that can start; returns how long to wait for a completion.
    #[inline(always)]
    fn refill(&mut self, phase: &mut Phase, now: u64) -> Duration {
        let (batch, mut pushed) = (crate::case::batch(self.case.depth), 0);
        while let (true, Some(&slot)) = (phase.issued < phase.limit, self.free.last()) {
            let started = self.due(phase).unwrap_or(now);
            if started > now {
                let gap = (started - now).min(LOOK);
                return Duration::from_nanos(gap.checked_sub(WAKE_EARLY).unwrap_or(gap));
            }
            let covered = self.unconfirmed + 1;
            let confirmed = covered == self.confirm_every || phase.issued + 1 == phase.limit;
            let ticket = Ticket { slot, confirmed, ..self.next };
            if let Err(error) = self.workload.start(self.rings.next(), ticket) {
                if !is_back_pressure(&error) {
                    self.fail(phase, error);
                }
                break;
            }
            pushed += 1;
            if pushed == batch {
                pushed = 0;
                self.rings.next().flush();
            }
            self.rings.started();
            self.free.pop();
            let vouches_for = if confirmed { covered } else { 0 };
            self.slots[usize::from(slot)] = Slot { ticket, started, vouches_for };
            self.unconfirmed = covered - vouches_for;
            self.next = self.next.successor(self.case);
            phase.issued += 1;
        }
        Duration::from_nanos(LOOK)
    }

    #[inline(always)]
    fn settle(&mut self, phase: &mut Phase, completion: &mut Completion) {
        let slot = self.slots[usize::from(completion.user_data as u16)];
        if self.measured.stages.is_some()
            && completion.result.is_ok()
            && (!completion.more && completion.user_data & PLACE == 0)
        {
            add_stages(&mut self.stages[usize::from(slot.ticket.slot)], self.rings.oldest());
        }
        let verdict = self.workload.finish(self.rings.oldest(), slot.ticket, completion);
        self.rings.ended();
        if self.measured.stages.is_some() && !matches!(verdict, Ok(Verdict::Pending)) {
            self.record_stages(slot, matches!(verdict, Ok(Verdict::Right)));
        }
        match verdict {
            Ok(Verdict::Right) if slot.vouches_for == 0 => {}
            Ok(Verdict::Right) => {
                self.measured.ops += u64::from(slot.vouches_for);
                match self.finished.last_mut() {
                    Some((started, count)) if *started == slot.started => *count += 1,
                    _ => self.finished.push((slot.started, 1)),
                }
            }
            Ok(Verdict::Pending) => return,
            Ok(Verdict::Wrong) => {
                self.measured.count_wrong(1);
                self.give_up(phase);
            }
            Err(error) => self.fail(phase, error),
        }
        self.free.push(slot.ticket.slot);
    }

    #[inline(never)]
    fn record_stages(&mut self, slot: Slot, has_succeeded: bool) {
        let times = mem::take(&mut self.stages[usize::from(slot.ticket.slot)]);
        let stages =
            self.measured.stages.as_mut().filter(|_| has_succeeded && slot.vouches_for > 0);
        for (stage, time) in stages.into_iter().flat_map(|it| it.iter_mut()).zip(times) {
            stage.record(time.as_nanos() as u64, 1);
        }
    }

    /// A missed deadline is only counted, unless later operations rely on knowing the outcome.
    #[cold]
    fn fail(&mut self, phase: &mut Phase, error: Error) {
        let needs_outcome = self.case.verify || self.case.op == Operation::Send;
        let is_fatal = error.kind() != ErrorKind::TimedOut || needs_outcome;
        self.measured.errors += 1;
        if phase.gives_up.is_none() {
            // An operation that came after the loss of its connection cannot tell the cause.
            let lost = "the server died, stopped answering or closed; check it, and run again";
            let is_lost = error.kind() == ErrorKind::UnknownConnection;
            self.measured.cause =
                Some(if is_lost { Error::new(error.kind(), lost) } else { error });
        }
        if is_fatal {
            self.give_up(phase);
        }
    }

    fn give_up(&mut self, phase: &mut Phase) {
        (phase.limit, self.measured.is_cut_short) = (phase.issued, true);
        phase.gives_up.get_or_insert(self.clock.now() + DRAIN);
    }

    /// Returns whether a signal has stopped the run.
    fn notice_stop(&mut self) -> bool {
        let is_stopped = self.watch.is_stopped();
        if is_stopped && !self.measured.is_cut_short {
            self.measured.cut_short(Error::new(ErrorKind::Cancelled, "stopped by a signal"));
        }
        is_stopped
    }

    #[cold]
    fn look(&mut self, phase: &mut Phase, now: u64, counts: bool) {
        let is_stopped = self.notice_stop();
        if now >= phase.ends || is_stopped {
            // One more message has to confirm those that are not yet.
            let limit = phase.limit.min(phase.issued + u64::from(self.unconfirmed > 0));
            if self.case.rate.is_some() && !is_stopped {
                self.measured.unsent += phase.limit - limit;
            }
            phase.limit = limit;
        }
        self.check_progress(phase, now);
        if counts {
            self.watch.progress(match phase.length {
                Length::Time(_) => now - phase.began,
                Length::Count(_) => self.measured.ops,
            });
            if self.watch.intervals.is_some() && now - phase.interval_began >= INTERVAL {
                self.end_interval(phase, now);
            }
        }
        phase.next_look = if now < phase.ends { phase.ends.min(now + LOOK) } else { now + LOOK };
    }

    fn check_progress(&mut self, phase: &mut Phase, now: u64) {
        let in_flight = self.case.depth - self.free.len();
        let is_resting = in_flight == 0 && self.due(phase).is_some_and(|due| due > now);
        if is_resting || self.measured.ops != phase.progress.1 {
            phase.progress = (now, self.measured.ops);
        }
        let patience = self.case.patience();
        if phase.gives_up.is_none() && Duration::from_nanos(now - phase.progress.0) > patience {
            let silence = super::session::silence(patience);
            self.measured.cause = Some(match self.case.timeout.filter(|&it| it < patience) {
                Some(_) => Error::new(silence.kind(), format!("{silence}, or raise --timeout")),
                None => silence,
            });
            self.give_up(phase);
        }
        if phase.gives_up.is_some_and(|deadline| now >= deadline) {
            // The loop ends here, and dropping the ring cancels them.
            self.measured.errors += in_flight as u64;
            self.free.resize(self.case.depth, 0);
        }
    }

    fn end_interval(&mut self, phase: &mut Phase, now: u64) {
        let latencies = mem::take(&mut self.measured.latencies);
        phase.earlier_intervals.0 += &latencies.0;
        let length = Duration::from_nanos(now - mem::replace(&mut phase.interval_began, now));
        if let Some(log) = &self.watch.intervals {
            // A log that has failed says why when it is finished.
            _ = log.send(Interval {
                size: self.case.size,
                ended: SystemTime::now(),
                length,
                latencies,
            });
        }
    }
}

#[inline(never)]
fn add_stages(sums: &mut [Duration; 3], ring: &Ring) {
    let timing = ring.timing();
    let times = [timing.submission_ring, timing.in_flight, timing.completion_ring];
    sums.iter_mut().zip(times).for_each(|(sum, time)| *sum += time);
}
