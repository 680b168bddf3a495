//! One ring behind a lock, and a future for each operation on it. A *pump*, which is a thread or
//! a task, sleeps on the ring's fd and deals the completions out.

mod claim;
mod share_wait;

pub(super) use claim::{Claim, Lasting};

use super::batching::Batching;
use super::operations::{Label, Operation, Operations, Role};
use super::scope::Scope;
use crate::memory::PostponedDrops;
use crate::sys::{Maker, ParentFd, Throttle, lock, monotonic};
use crate::{
    Buffers, Client, Completion, Connection, Error, ErrorKind, Event, Op, Outcome, Result, Ring,
    SubmitError,
};
use share_wait::ShareWait;
use std::future::poll_fn;
use std::mem;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

/// Completions dealt out under one hold of the lock.
const BATCH: usize = 64;
/// The `user_data` of operations that nobody waits for.
const NOBODY: u64 = u64::MAX;
/// The `user_data` of no operation.
const NOTHING: u64 = u64::MAX - 1;

pub(super) struct Dispatcher {
    pub client: Client,
    /// A forked child may find the lock taken for good.
    maker: Maker,
    state: Mutex<State>,
}

struct State {
    /// `None` once the pump has ended.
    ring: Option<Ring>,
    pump: Waker,
    /// A task is cheap to wake. A thread is not, so submitters arm the ring in its stead.
    pump_is_task: bool,
    /// The threads that the pump wakes once it has let go of the lock, which each of them needs at once.
    sleepers: Vec<Waker>,
    batching: Batching,
    operations: Operations,
    failures: Throttle,
}

/// What a turn of the pump does if it finds nothing, while operations are in flight.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "nonblocking"), allow(dead_code, reason = "a thread only sleeps"))]
pub(super) enum IfEmpty {
    Arm,
    Return,
    /// For about a microsecond, and returns.
    Spin,
}

/// What the pump is to do after a turn.
#[derive(PartialEq, Eq)]
pub(super) enum Turn {
    /// Turn again, after those that completions were dealt out to.
    Worked,
    /// Turn again.
    Empty,
    /// Sleep until the fd is readable or the waker is woken.
    Armed,
    Ended,
}

impl Dispatcher {
    /// Also gives the fd that the pump sleeps on.
    pub(super) fn new(client: &Client, pump_is_task: bool) -> Result<(Arc<Self>, ParentFd)> {
        let ring = client.ring()?;
        let fd = duplicate_fd(&ring)?;
        let state = State {
            ring: Some(ring),
            pump: Waker::noop().clone(),
            pump_is_task,
            sleepers: Vec::new(),
            batching: Batching::default(),
            operations: Operations::default(),
            failures: Throttle::new("replies failed or waited"),
        };
        let (maker, state) = (Maker::this_process(), Mutex::new(state));
        Ok((Arc::new(Self { client: client.clone(), maker, state }), fd))
    }

    /// Fails in a forked child.
    pub(super) fn check(&self) -> Result<()> {
        self.maker.check()
    }

    /// Gives the final completion, or else the first `Connected` of a connect that reconnects.
    pub(super) async fn run(&self, op: Op<'_>) -> Result<Completion, SubmitError> {
        if let Some(wait) = ShareWait::for_op(&self.client, &op) {
            return match Box::pin(wait.run(self, op)).await {
                Err(refused) => Err(after_yield(refused).await),
                done => done,
            };
        }
        let reconnects = op.reconnects();
        let mut claim = match self.start_for_outcome(op, true) {
            Ok(Some(claim)) => claim,
            Ok(None) => return Ok(Completion::default()),
            Err(refused) => return Err(after_yield(refused).await),
        };
        Ok(poll_fn(|task| claim.poll_outcome(reconnects, task.waker())).await)
    }

    pub(super) async fn run_each(
        &self,
        op: Op<'_>,
        mut each: impl FnMut(Completion),
    ) -> Result<Completion, SubmitError> {
        if op.as_reply_allocation().is_some() {
            return self.run(op).await;
        }
        let mut claim = match self.start(op, true) {
            Ok(Some(claim)) => claim,
            Ok(None) => return Ok(Completion::default()),
            Err(refused) => return Err(after_yield(refused).await),
        };
        loop {
            match poll_fn(|task| claim.poll_completion(task.waker())).await {
                event if event.more => each(event),
                last => return Ok(last),
            }
        }
    }

    /// As [`Self::start`], for a caller that will skip the events.
    #[inline]
    pub(super) fn start_for_outcome(
        &self,
        op: Op<'_>,
        flushes: bool,
    ) -> Result<Option<Claim<&Self>>, SubmitError> {
        if op.is_placing() {
            let detail = "nobody would answer this operation's offers; use `run_each`, or a ring";
            return Err(op.refuse(Error::new(ErrorKind::InvalidInput, detail)));
        }
        self.start(op, flushes)
    }

    /// Starts an application's operation, which has no claim if it has no completion. Unless this
    /// `flushes`, the caller has to.
    #[inline]
    fn start(&self, op: Op<'_>, flushes: bool) -> Result<Option<Claim<&Self>>, SubmitError> {
        if !op.is_awaited() {
            return self.forget(op).map(|()| None);
        }
        let (given, is_exclusive) = (op.label(), op.is_exclusive());
        let op = match op.cancel_target() {
            Some(label) if !self.maker.has_forked() => self.aim_cancel(op, label),
            _ => op,
        };
        let fill = |operation: &mut Operation, on_ring| {
            (operation.label, operation.is_exclusive) =
                (Some(Label { given, on_ring }), is_exclusive)
        };
        let user_data = Some(self.push_and(|| op, flushes, None, fill)?);
        Ok(Some(Claim { dispatcher: self, user_data }))
    }

    /// On the ring each operation has a `user_data` of its own, so each needs a cancel of its own.
    #[cold]
    fn aim_cancel<'a>(&self, cancel: Op<'a>, label: u64) -> Op<'a> {
        let mut found = lock(&self.state).operations.labelled(label);
        let last = found.pop().unwrap_or(NOTHING);
        found.iter().for_each(|&other| _ = self.forget(Op::cancel(other)));
        cancel.redirect(last, found.len())
    }

    #[inline]
    pub(super) fn submit<D: Deref<Target = Self>>(
        this: D,
        op: Op<'_>,
        role: Role,
    ) -> Result<Claim<D>, SubmitError> {
        let user_data = Some(this.push(op, role)?);
        Ok(Claim { dispatcher: this, user_data })
    }

    /// Starts an operation whose completions go to `hear`, and gives its `user_data`.
    pub(super) fn watch(
        &self,
        op: Op<'_>,
        hear: impl FnMut(Completion) + Send + 'static,
    ) -> Result<u64, SubmitError> {
        self.push(op, Role::Watched(Box::new(hear)))
    }

    /// Starts a call or a send, whose claim need not be polled until the `waker` is woken.
    #[inline(always)]
    pub(super) fn transfer<'a>(
        &self,
        make: impl FnOnce() -> Op<'a>,
        waker: &Waker,
    ) -> Result<Claim<&Self>, SubmitError> {
        let user_data = Some(self.push_and(make, true, Some(waker), |_, _| {})?);
        Ok(Claim { dispatcher: self, user_data })
    }

    fn push(&self, op: Op<'_>, role: Role) -> Result<u64, SubmitError> {
        let is_exclusive = op.is_exclusive();
        self.push_and(|| op, true, None, |it, _| (it.role, it.is_exclusive) = (role, is_exclusive))
    }

    /// The operation is made last, so that one of a known kind is built straight into the ring.
    #[inline(always)]
    fn push_and<'a>(
        &self,
        make: impl FnOnce() -> Op<'a>,
        flushes: bool,
        waker: Option<&Waker>,
        fill: impl FnOnce(&mut Operation, u64),
    ) -> Result<u64, SubmitError> {
        if let Err(error) = self.maker.check() {
            return Err(make().refuse(error));
        }
        let (level, timeout) = Scope::bounds(self.client.clock());
        // It goes after the lock.
        let _displaced: Option<Waker>;
        let _postponed = PostponedDrops::start();
        let state = &mut *lock(&self.state);
        let Some(ring) = &mut state.ring else { return Err(self.refuse_after_end(make())) };
        let user_data = state.operations.insert();
        _displaced = state.operations.get(user_data).set_waker(waker);
        if let Err(refused) = ring.push_in_turn(make().bounded(level, timeout).user_data(user_data))
        {
            state.operations.remove(user_data);
            // A reply that is refused has left word for its caller.
            state.send_off();
            return Err(refused);
        }
        if flushes {
            state.send_off();
        }
        fill(state.operations.get(user_data), user_data);
        Ok(user_data)
    }

    #[cold]
    fn refuse_after_end(&self, op: Op<'_>) -> SubmitError {
        self.run_on_spare_ring(op.retraction());
        op.refuse(ended())
    }

    pub(super) fn flush(&self) {
        if !self.maker.has_forked() {
            let _postponed = PostponedDrops::start();
            lock(&self.state).send_off();
        }
    }

    pub(super) fn has_forked(&self) -> bool {
        self.maker.has_forked()
    }

    /// Starts an operation that nobody waits for.
    pub(super) fn forget(&self, op: Op<'_>) -> Result<(), SubmitError> {
        if let Err(error) = self.maker.check() {
            return Err(op.refuse(error));
        }
        let _postponed = PostponedDrops::start();
        let state = &mut *lock(&self.state);
        let Some(ring) = &mut state.ring else {
            if !self.client.is_attached() {
                return Err(op.refuse(ended()));
            }
            self.run_on_spare_ring([op]);
            return Ok(());
        };
        let pushed = ring.push_in_turn(op.user_data(NOBODY));
        state.send_off();
        pushed
    }

    /// As [`Self::forget`], for a reply that keeps its `charges` until it has ended.
    pub(super) fn reply(
        &self,
        reply: Op<'_>,
        charges: Option<Box<dyn Send>>,
    ) -> Result<(), SubmitError> {
        match charges.filter(|_| lock(&self.state).ring.is_some()) {
            Some(charges) => self.push(reply, Role::Charged { _charges: charges }).map(drop),
            None => self.forget(reply),
        }
    }

    /// For answers and closes that come after the pump has ended. The client may live on, and its peers
    /// would wait for good.
    #[cold]
    fn run_on_spare_ring<'a>(&self, ops: impl IntoIterator<Item = Op<'a>>) {
        let mut ops = ops.into_iter().peekable();
        if let Some(Ok(mut ring)) = ops.peek().map(|_| self.client.ring()) {
            ops.for_each(|op| _ = ring.push_in_turn(op.user_data(NOBODY)));
        }
    }

    pub(super) async fn connect(&self, addresses: &str) -> Result<Connection> {
        Ok(succeed(self.run(Op::connect(addresses)).await?)?.connection)
    }

    #[inline]
    pub(super) fn call<'a>(
        &'a self,
        connection: Connection,
        header: &'a [u8],
        mut body: Buffers,
    ) -> impl Future<Output = Result<Completion>> {
        let mut claim: Option<Result<Claim<&Self>, Box<Error>>> = None;
        poll_fn(move |task| match &mut claim {
            Some(Ok(claim)) => {
                if let Some(reply) = claim.plain_reply() {
                    return reply.take();
                }
                claim.poll_completion(task.waker()).map(succeed)
            }
            Some(Err(error)) => Poll::Ready(Err(Error::clone(error))),
            None => {
                let make = || Op::call(connection).header(header).body(mem::take(&mut body));
                let started = self.transfer(make, task.waker());
                claim = Some(started.map_err(|refused| defer(refused.error, task.waker())));
                Poll::Pending
            }
        })
    }

    /// The pump's work. It has to wake the threads that this puts in `sleepers`, which is empty.
    pub(super) fn turn(&self, pump: &Waker, if_empty: IfEmpty, sleepers: &mut Vec<Waker>) -> Turn {
        let _postponed = PostponedDrops::start();
        let state = &mut *lock(&self.state);
        state.pump.clone_from(pump);
        let Some(ring) = &mut state.ring else { return Turn::Ended };
        if state.pump_is_task && !state.batching.start_turn() {
            return Turn::Worked;
        }
        ring.flush();
        let is_waiting = ring.in_flight() > 0;
        let mut next = Completion::default();
        let has_any = match if_empty {
            IfEmpty::Spin if is_waiting => ring.wait_into(&mut next, Duration::ZERO),
            _ => ring.complete_into(&mut next),
        };
        if has_any {
            state.deal_out(next);
            // Polling the reactor for more would only keep these waiting.
            (1..BATCH).all(|_| state.deal_out_next());
            mem::swap(sleepers, &mut state.sleepers);
            Turn::Worked
        } else if !is_waiting && !self.client.is_attached() {
            Turn::Ended
        } else if (if_empty != IfEmpty::Arm && is_waiting) || !ring.arm() {
            Turn::Empty
        } else {
            Turn::Armed
        }
    }

    /// Lets go of the tasks whose calls have ended, outside the lock. `room` is empty.
    #[cfg(feature = "nonblocking")]
    pub(super) fn drop_spare_wakers(&self, room: &mut Vec<Waker>) {
        room.extend(lock(&self.state).operations.take_spare_wakers());
        room.clear();
    }

    /// Drops the ring, which ends the pump, and fails what is under way.
    pub(super) fn close(&self) {
        if self.maker.has_forked() {
            return;
        }
        let _postponed = PostponedDrops::start();
        let state = &mut *lock(&self.state);
        state.ring = None;
        state.pump.wake_by_ref();
        state.sleepers.drain(..).for_each(Waker::wake);
        for operation in state.operations.iter_mut() {
            if let Some(waker) = operation.waker.take() {
                waker.wake();
            }
            if let Role::Watched(mut hear) = mem::take(&mut operation.role) {
                hear(cut_short());
            }
        }
    }
}

impl State {
    /// Sees to it that what was pushed leaves, and that the pump looks out for its end. A task's
    /// operation goes at once if it is alone, and otherwise with the pump's next turn.
    #[inline(always)]
    fn send_off(&mut self) {
        let Some(ring) = &mut self.ring else { return };
        if !self.pump_is_task {
            return if !ring.keep_armed() {
                self.pump.wake_by_ref()
            };
        }
        if self.batching.note_submitted() {
            ring.flush();
        }
        if self.batching.should_wake_pump() {
            self.pump.wake_by_ref();
        }
    }

    /// For an operation that nobody waits for.
    fn push_unwatched(&mut self, op: Op<'_>) {
        if let Some(ring) = &mut self.ring {
            // Only a stopped reactor refuses it, and then there is nothing left to do.
            _ = ring.push_in_turn(op.user_data(NOBODY));
        }
    }

    /// Returns whether there was one. Most are reaped straight into their records.
    #[inline(always)]
    fn deal_out_next(&mut self) -> bool {
        let Some(ring) = &mut self.ring else { return false };
        let Some(guess) = ring.peek_user_data() else { return false };
        let Some(operation @ Operation { role: Role::Plain, has_ended: false, .. }) =
            self.operations.find(guess)
        else {
            return self.reap_and_deal_out();
        };
        let next = &mut operation.last;
        let has_any = ring.reap_peeked(next);
        if has_any && next.user_data == guess && !next.more {
            operation.has_ended = true;
            operation.wake(self.pump_is_task, &mut self.sleepers);
            self.batching.note_dealt();
        } else if has_any {
            std::hint::cold_path();
            let other = mem::take(next);
            self.deal_out(other);
        }
        true
    }

    #[inline(never)]
    fn reap_and_deal_out(&mut self) -> bool {
        self.ring.as_mut().and_then(Ring::complete).map(|next| self.deal_out(next)).is_some()
    }

    #[inline(never)]
    fn deal_out(&mut self, completion: Completion) {
        let (user_data, is_last) = (completion.user_data, !completion.more);
        let Some(operation) = self.operations.find(user_data) else {
            return self.log_failed_reply(&completion);
        };
        match &mut operation.role {
            Role::Accepts(accepted) if matches!(completion.result, Ok(Event::Incoming)) => {
                let connection = completion.connection;
                lock(accepted).insert(connection.to_bits() as u16, connection);
                return self.push_unwatched(Op::accept(connection));
            }
            Role::Plain | Role::Accepts(_) => {
                if is_last {
                    (operation.last, operation.has_ended) = (completion, true);
                    self.batching.note_dealt();
                    return operation.wake(self.pump_is_task, &mut self.sleepers);
                }
                operation.events.push_back(completion);
                // One wake-up does for all the events until its reader next finds none.
                return match operation.waker.take() {
                    Some(waker) if self.pump_is_task => waker.wake(),
                    waker => self.sleepers.extend(waker),
                };
            }
            Role::Watched(hear) => hear(completion),
            Role::Charged { .. } => self.log_failed_reply(&completion),
            Role::Unwanted => {
                if let Some(op) = undo(&completion) {
                    self.push_unwatched(op);
                }
            }
        }
        if is_last {
            self.operations.remove(user_data);
        }
    }

    /// A handler's reply has nobody else to tell.
    fn log_failed_reply(&mut self, completion: &Completion) {
        if let Err(error) = &completion.result
            && error.kind() == ErrorKind::TooLarge
        {
            self.failures.warn(monotonic(), format_args!("a reply failed: {error}"));
        }
    }
}

/// For a failure at the first poll, which has to wait for the second. A task that tries again in a loop would
/// otherwise keep its thread from the pump and from its own timeout.
#[cold]
pub(super) fn defer<T>(failure: T, waker: &Waker) -> Box<T> {
    waker.wake_by_ref();
    Box::new(failure)
}

/// As [`defer`], for an `async fn`.
#[cold]
pub(super) fn after_yield<T>(failure: T) -> impl Future<Output = T> {
    let (mut failure, mut has_yielded) = (Some(Box::new(failure)), false);
    poll_fn(move |task| {
        if mem::replace(&mut has_yielded, true) {
            return Poll::Ready(*failure.take().expect("it ends once"));
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
}

#[inline]
pub(super) fn succeed(completion: Completion) -> Result<Completion> {
    match completion {
        Completion { result: Err(error), .. } => Err(error),
        completion => Ok(completion),
    }
}

/// What gives up the connection, call or memory that an unwanted completion brought.
fn undo(completion: &Completion) -> Option<Op<'_>> {
    match completion.result {
        Ok(Event::MemoryAdded(ref memory)) => Some(Op::remove_memory(memory)),
        Ok(Event::Connected) => Some(Op::close(completion.connection)),
        Ok(Event::Offer(offer)) => Some(Op::drop_offer(offer)),
        Ok(Event::Incoming) => Some(Op::reject(completion.connection)),
        Ok(Event::Request(request)) => Some(Op::turn_away(request, ErrorKind::Cancelled)),
        _ => None,
    }
}

#[cold]
fn ended() -> Error {
    let detail = "the shared ring's reactor or Tokio runtime has stopped; make a new one";
    Error::new(ErrorKind::Detached, detail)
}

pub(super) fn cut_short() -> Completion {
    Completion::bare(0, Err(ended().with_outcome(Outcome::Unknown)))
}

/// A ring's fd, for a poller that may outlive the ring by a moment.
pub(super) fn duplicate_fd(ring: &Ring) -> Result<ParentFd> {
    ParentFd::open(|| ring.as_fd().try_clone_to_owned())
        .map_err(|cause| Error::system("duplicate an fd", cause))
}
