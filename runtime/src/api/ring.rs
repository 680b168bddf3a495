//! Submitting operations and waiting for their completions.

use super::client::{Client, Driver};
use super::completion::{Completion, Timing};
use super::op::{Op, SubmitError};
use super::pool::Pool;
use super::ring_state::RingState;
use super::slots::{lasts, piles_up};
use super::waker::RingWaker;
use super::warming;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Opcode, cqe_word};
use crate::sys::{Idler, Poller, monotonic, nanos, spin_until, wait_readable};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The longest that dropping a full ring waits for its reactor, which may need this very thread.
const DROP_PATIENCE: u64 = 1_000_000_000;

/// A submission queue and a completion queue, lock-free, for one thread at a time.
///
/// An accepted submission gets exactly one final completion, on this ring, whatever dies.
/// Dropping the ring cancels what is under way.
///
/// # In an event loop
///
/// Watch the ring's [fd](AsFd) for reading, level- or edge-triggered. Before every wait, reap
/// until [`Self::arm`] returns `true`:
///
/// ```no_run
/// # fn turn(ring: &mut verbring::Ring) {
/// while !ring.arm() {
///     while let Some(completion) = ring.complete() {
///         println!("{completion:?}");
///     }
/// }
/// // Now it is safe to call epoll_wait.
/// # }
/// ```
pub struct Ring {
    state: ManuallyDrop<RingState>,
    embedded: Option<Embedded>,
    idler: Idler,
    client: Client,
}

struct Embedded {
    driver: Arc<dyn Driver>,
    /// The ring's doorbell and the reactor's fd, as one fd.
    poller: Poller,
}

/// How long a wait may last. A timeout starts after the first microsecond or so of spinning, so
/// that a quick answer costs no reading of the clock.
enum WaitLimit {
    Endless,
    For(Duration),
    Until(u64),
}

impl WaitLimit {
    fn left(&mut self) -> Option<Duration> {
        match *self {
            Self::Endless => None,
            Self::For(timeout) => {
                *self = Self::Until(monotonic().saturating_add(nanos(timeout)));
                Some(timeout)
            }
            Self::Until(end) => Some(Duration::from_nanos(end.saturating_sub(monotonic()))),
        }
    }
}

impl Ring {
    pub(super) fn new(client: Client, state: RingState) -> Result<Self> {
        let (idler, driver) = (Idler::new(client.config().idle), client.shared().host.driver());
        let mut ring = Self { state: ManuallyDrop::new(state), embedded: None, idler, client };
        if let Some(driver) = driver {
            let poller = Poller::new()?;
            poller.add(ring.as_fd(), 0)?;
            poller.add(driver.fd(), 0)?;
            ring.embedded = Some(Embedded { driver, poller });
        }
        Ok(ring)
    }

    /// The client that the ring belongs to.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The client's buffers.
    #[inline]
    pub fn pool(&self) -> &Pool {
        self.client.pool()
    }

    /// For other threads to end this ring's wait with.
    pub fn waker(&self) -> RingWaker {
        RingWaker { pool: Arc::clone(&self.state.pool), ring: self.state.index }
    }

    /// Starts an operation. `RingFull` means that completions have to be reaped first.
    #[inline(always)]
    pub fn submit(&mut self, op: Op<'_>) -> Result<(), SubmitError> {
        self.push(op)?;
        self.flush();
        Ok(())
    }

    /// As [`Self::submit`], for a batch: the reactor sees the operation only after
    /// [`Self::flush`], or once the ring is next found empty.
    #[inline(always)]
    pub fn push(&mut self, op: Op<'_>) -> Result<(), SubmitError> {
        self.state.push(self.client.pool(), op)
    }

    /// `false` if submitting this now would be refused with `RingFull`, which uses the `Op` up.
    pub fn has_room(&self, op: &Op<'_>) -> bool {
        let slots = 1 + op.replicas().len();
        self.state.accepts(&op.levelled(), slots)
            || slots > self.client.config().ring_depth
            || !self.client.is_attached()
    }

    /// As [`Self::push`], but the operation waits its turn if the ring is full.
    #[inline(always)]
    pub(crate) fn push_in_turn(&mut self, op: Op<'_>) -> Result<(), SubmitError> {
        if self.state.backlog.len() == 0
            && self.state.slots.has_room(0, 1 + op.replicas().len())
            && !matches!(op.entry.opcode, Opcode::Alloc | Opcode::Sleep)
            && !(lasts(&op.entry) || piles_up(&op.entry))
        {
            self.push(op)
        } else {
            std::hint::cold_path();
            self.state.prepare_and_push(self.client.pool(), op, true)
        }
    }

    /// A guess at the `user_data` of the next completion, if there is one without polling the reactor.
    #[inline(always)]
    pub(crate) fn peek_user_data(&self) -> Option<u64> {
        let queue = &self.state.completions;
        (self.state.pool.fork_guard.is_parent() && queue.is_ready())
            .then(|| queue.word(cqe_word::USER_DATA))
    }

    /// For after [`Self::peek_user_data`]: takes that entry, or news that comes before it, into `blank`,
    /// which owns nothing. Returns whether it was for the application's eyes.
    #[inline(always)]
    pub(crate) fn reap_peeked(&mut self, blank: &mut Completion) -> bool {
        self.state.reap(blank)
    }

    /// Makes sure that the reactor sees what was pushed.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.state.unflushed.is_some() && self.state.pool.fork_guard.is_parent() {
            self.drive(0);
        }
    }

    /// Flushes, and polls an embedded reactor up to `tries` times. Returns whether that found work,
    /// or `None` if the reactor is another thread's to drive.
    #[inline]
    fn drive(&mut self, tries: u32) -> Option<bool> {
        let has_submitted = self.state.reveal();
        let polled = self
            .embedded
            .as_ref()
            .and_then(|embedded| embedded.driver.poll(self.state.index, tries));
        if has_submitted && polled.is_none() {
            self.state.notify();
        }
        polled
    }

    /// Whether the ring holds a completion already. Unlike [`Self::complete`], this neither flushes
    /// nor has an embedded reactor look for more.
    #[inline]
    pub fn has_completion(&self) -> bool {
        self.state.pool.fork_guard.is_parent() && self.state.is_ready()
    }

    /// The next completion, if there is one now. It never waits.
    #[inline(always)]
    pub fn complete(&mut self) -> Option<Completion> {
        filled(|blank| self.complete_into(blank))
    }

    /// As [`Self::complete`], for a loop that counts nanoseconds: it drops what `completion` holds,
    /// and returns whether it has put the next one there.
    ///
    /// ```no_run
    /// # use verbring::{Completion, Event, Op};
    /// # fn echo(ring: &mut verbring::Ring) -> verbring::Result<()> {
    /// let mut done = Completion::default();
    /// while ring.complete_into(&mut done) {
    ///     if let Ok(Event::Request(request)) = done.result {
    ///         ring.push(Op::reply(request).header(&done.header).body(done.body.take()))?;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    pub fn complete_into(&mut self, completion: &mut Completion) -> bool {
        completion.clear();
        self.may_reap() && (self.state.reap(completion) || self.poll(completion))
    }

    /// An embedded reactor is polled when the ring is found empty, which for a slow consumer may be
    /// never. So it is also polled on a pulse.
    #[inline(always)]
    fn may_reap(&mut self) -> bool {
        let is_parent = self.state.pool.fork_guard.is_parent();
        if is_parent && self.state.pool.pulse.load(Relaxed) {
            self.answer_pulse();
        }
        is_parent
    }

    #[cold]
    fn answer_pulse(&mut self) {
        self.state.pool.pulse.store(false, Relaxed);
        self.drive(1);
    }

    #[inline(never)]
    fn poll(&mut self, out: &mut Completion) -> bool {
        // What is there may all be hidden, and then the ring counts as empty.
        if self.state.is_ready() && self.take_next(out) {
            return true;
        }
        self.client.shared().reap_dropped_rings();
        self.drive(1);
        self.take_next(out)
    }

    /// `out` owns nothing.
    #[inline(never)]
    fn take_next(&mut self, out: &mut Completion) -> bool {
        // Read first: a reactor posts nothing after it has stopped.
        let is_alone = self.state.pool.segment.is_stopped();
        loop {
            let is_wanted = if self.state.is_ready() {
                self.state.reap(out)
            } else if is_alone && self.state.slots.awaited > 0 {
                self.state.fail_next(out)
            } else {
                return false;
            };
            if is_wanted {
                return true;
            }
        }
    }

    /// Waits for the next completion, as `Config::idle` says. It fails, rather than hang, if no
    /// operation is under way.
    #[inline(always)]
    pub fn wait(&mut self) -> Result<Completion> {
        filled(|blank| self.wait_into(blank, None)).ok_or_else(|| self.why_nothing_comes())
    }

    #[cold]
    fn why_nothing_comes(&mut self) -> Error {
        // Nothing is awaited, but slots that were held may have been released.
        self.complete();
        if !self.client.is_attached() {
            return ErrorKind::Detached.into();
        }
        let detail = "no operation is under way; submit one first, or use `wait_into`, which returns \
                      `false` once all have ended";
        Error::new(ErrorKind::InvalidInput, detail)
    }

    /// Waits for the next completion for at most `timeout`.
    #[inline(always)]
    pub fn wait_for(&mut self, timeout: Duration) -> Option<Completion> {
        filled(|blank| self.wait_into(blank, timeout))
    }

    /// As [`Self::complete_into`], but it waits: as [`Self::wait_for`] does, or without a timeout
    /// as [`Self::wait`] does, returning `false` where that would fail.
    #[inline(always)]
    pub fn wait_into(
        &mut self,
        completion: &mut Completion,
        timeout: impl Into<Option<Duration>>,
    ) -> bool {
        completion.clear();
        self.may_reap()
            && (self.state.reap(completion) || self.await_next(completion, timeout.into()))
    }

    #[inline(never)]
    fn await_next(&mut self, out: &mut Completion, timeout: Option<Duration>) -> bool {
        let mut limit = timeout.map_or(WaitLimit::Endless, WaitLimit::For);
        while (timeout.is_some() || self.state.slots.awaited > 0)
            && (self.state.is_ready() || self.idle(&mut limit))
        {
            if self.state.reap(out) || self.take_next(out) {
                return true;
            }
        }
        false
    }

    /// Returns `false` at the `limit`, or when nothing can come any more.
    #[inline(always)]
    fn idle(&mut self, limit: &mut WaitLimit) -> bool {
        self.idler.reset();
        if self.state.unflushed.is_none() && self.warm_next_batch() {
            return true;
        }
        loop {
            let tries = self.idler.polls_at_a_time();
            let polled = self.drive(tries);
            if self.state.completions.is_ready()
                || (polled.is_none() && spin_until(2 * tries, || self.state.completions.is_ready()))
            {
                return true;
            }
            self.client.shared().reap_dropped_rings();
            let found_work = polled == Some(true);
            if self.state.pool.segment.is_stopped() {
                return self.state.slots.awaited > 0;
            }
            if found_work {
                self.idler.reset();
            }
            let sleeps = !found_work && self.idler.should_sleep();
            let left = limit.left();
            if left == Some(Duration::ZERO) {
                return false;
            }
            if sleeps && self.arm() {
                wait_readable(self.as_fd(), left);
                self.state.application_sleeps.lower();
            }
        }
    }

    /// Returns whether a completion has cut that short.
    #[inline(never)]
    fn warm_next_batch(&mut self) -> bool {
        warming::next_batch(&self.state.pool, self.state.slots.awaited).is_some_and(|buffers| {
            buffers.warm_until(|| {
                // Either of these also spaces the bursts out.
                if self.drive(1).is_none() {
                    std::hint::spin_loop();
                }
                self.state.completions.is_ready()
            })
        })
    }

    /// Flushes, and asks for the ring's fd to become readable when there is something to do.
    /// Returns `false` if there is already: call [`Self::complete`], and arm again.
    ///
    /// Once the reactor has stopped the fd stays readable, and submissions are refused with
    /// `Detached`.
    pub fn arm(&mut self) -> bool {
        let state = &mut *self.state;
        if !state.pool.fork_guard.is_parent() {
            return true;
        }
        // It may still be up from the last wait, and the flush would then ring our own doorbell.
        state.application_sleeps.lower();
        if !state.pool.doorbells[usize::from(state.index)].drain() {
            state.pool.segment.set_stopped();
        }
        self.flush();
        // First, so that another thread that takes over the reactor knows to wake this one.
        self.state.application_sleeps.raise();
        self.client.shared().reap_dropped_rings_before_sleep();
        let reactor_rests = self.embedded.as_ref().is_none_or(|embedded| embedded.driver.arm())
            || self.state.pool.segment.is_stopped();
        let has_ops_to_fail = self.state.slots.awaited > 0 && self.state.pool.segment.is_stopped();
        let rests = reactor_rests && !self.state.is_ready() && !has_ops_to_fail;
        if !rests {
            self.state.application_sleeps.lower();
        }
        rests
    }

    /// As [`Self::arm`], in the stead of a thread that arms the ring before it sleeps, and may be asleep. Only
    /// driving an embedded reactor undoes that.
    pub(crate) fn keep_armed(&mut self) -> bool {
        if self.embedded.is_some() {
            return self.arm();
        }
        self.flush();
        !self.state.is_ready()
    }

    /// For a ring that is being dropped: nobody may poll again, and callers wait for the refusals
    /// that have no slot yet. Any that a reactor has not taken in time go with the next poll.
    fn send_refusals(&mut self) {
        let end = monotonic() + DROP_PATIENCE;
        while self.state.backlog.len() != 0
            && monotonic() < end
            && self.idle(&mut WaitLimit::Until(end))
        {
            self.state.discard_completions();
        }
    }

    /// Operations whose final completion has yet to be reaped; a fan-out's calls count too, even
    /// those that will end unreported. To wait for all, call [`Self::wait_into`] until it returns `false`.
    pub fn in_flight(&self) -> usize {
        self.state.slots.awaited
    }

    /// Where the [timed](Op::record_timing) operation that was reaped last spent its time.
    pub fn timing(&self) -> Timing {
        self.state.timing
    }
}

/// A blank that was not filled owns nothing, so it need not be dropped.
#[inline(always)]
fn filled(fill: impl FnOnce(&mut Completion) -> bool) -> Option<Completion> {
    let mut blank = ManuallyDrop::new(Completion::default());
    fill(&mut blank).then(|| ManuallyDrop::into_inner(blank))
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.embedded {
            Some(embedded) => embedded.poller.as_fd(),
            None => self.state.pool.doorbells[usize::from(self.state.index)].as_fd(),
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        if self.state.pool.fork_guard.is_parent() {
            self.state.abandon();
            self.flush();
            self.send_refusals();
            // SAFETY: this is the last use of the field.
            let state = unsafe { ManuallyDrop::take(&mut self.state) };
            self.client.shared().retire(state);
        }
    }
}
