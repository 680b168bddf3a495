//! One ring behind a lock, and a future for each operation on it. A *pump*, which is a thread or
//! a task, sleeps on the ring's fd and deals the completions out.

use crate::error::Reason;
use crate::sys::{Maker, ParentFd, lock};
use crate::{
    Buffers, Client, Completion, Connection, Error, ErrorKind, Event, Op, Outcome, Result, Ring,
    SubmitError,
};
use slab::Slab;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

/// Completions dealt out under one hold of the lock.
const BATCH: usize = 64;
/// The `user_data` of operations that nobody waits for.
const NOBODY: u64 = u64::MAX;

pub(super) struct Dispatcher {
    pub client: Client,
    /// A task is cheap to wake. A thread is not, so submitters arm the ring in its stead.
    pump_is_task: bool,
    /// A forked child may find the lock taken for good.
    maker: Maker,
    state: Mutex<State>,
}

struct State {
    /// `None` once the pump has ended.
    ring: Option<Ring>,
    pump: Waker,
    operations: Slab<Operation>,
    /// Goes into `user_data`, so that a late cancel cannot hit the next holder of a key.
    serial: u32,
}

#[derive(Default)]
struct Operation {
    /// `None` once its future is dropped.
    waker: Option<Waker>,
    events: VecDeque<Completion>,
    last: Option<Completion>,
    /// For a listen whose peers are accepted whether or not anybody polls it.
    accepts: bool,
}

/// What the pump is to do after a turn.
#[derive(PartialEq, Eq)]
pub(super) enum Turn {
    /// Turn again: completions were dealt out.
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
            operations: Slab::new(),
            serial: 0,
        };
        let (maker, state) = (Maker::this_process(), Mutex::new(state));
        Ok((Arc::new(Self { client: client.clone(), pump_is_task, maker, state }), fd))
    }

    pub(super) async fn run_each(
        &self,
        op: Op<'_>,
        mut each: impl FnMut(Completion),
    ) -> Result<Completion, SubmitError> {
        if !op.has_completion() && !self.maker.has_forked() {
            lock(&self.state).submit_unwatched(Some(op));
            return Ok(Completion::default());
        }
        let mut claim = Self::submit(self, op, false)?;
        loop {
            match poll_fn(|task| claim.poll_completion(task.waker())).await {
                event if event.more => each(event),
                last => return Ok(last),
            }
        }
    }

    pub(super) fn submit<D: Deref<Target = Self>>(
        this: D,
        op: Op<'_>,
        accepts: bool,
    ) -> Result<Claim<D>, SubmitError> {
        if let Err(error) = this.maker.check() {
            return Err(op.refuse(error));
        }
        let mut guard = lock(&this.state);
        let state = &mut *guard;
        let Some(ring) = &mut state.ring else { return Err(op.refuse(ended())) };
        state.serial = state.serial.wrapping_add(1);
        let user_data = u64::from(state.serial) << 32 | state.operations.vacant_key() as u64;
        let submitted = ring.submit_in_turn(op.user_data(user_data));
        if this.pump_is_task || !ring.arm() {
            state.pump.wake_by_ref();
        }
        submitted?;
        state.operations.insert(Operation {
            waker: Some(Waker::noop().clone()),
            accepts,
            ..Operation::default()
        });
        drop(guard);
        Ok(Claim { dispatcher: this, user_data: Some(user_data) })
    }

    pub(super) async fn connect(&self, addresses: &str) -> Result<Connection> {
        Ok(self.succeed(Op::connect(addresses)).await?.connection)
    }

    pub(super) async fn call(
        &self,
        connection: Connection,
        header: &[u8],
        body: Buffers,
    ) -> Result<Completion> {
        self.succeed(Op::call(connection).header(header).body(body)).await
    }

    async fn succeed(&self, op: Op<'_>) -> Result<Completion> {
        match self.run_each(op, drop).await? {
            Completion { result: Err(error), .. } => Err(error),
            completion => Ok(completion),
        }
    }

    /// The pump's work. With `may_spin`, the ring is left unarmed while anything is in flight.
    pub(super) fn turn(&self, pump: &Waker, may_spin: bool) -> Turn {
        let state = &mut *lock(&self.state);
        state.pump.clone_from(pump);
        let mut reaped = 0;
        while reaped < BATCH
            && let Some(completion) = state.ring.as_mut().and_then(Ring::complete)
        {
            state.deal_out(completion);
            reaped += 1;
        }
        let Some(ring) = &mut state.ring else { return Turn::Ended };
        if reaped > 0 {
            Turn::Worked
        } else if ring.in_flight() == 0 && !self.client.is_attached() {
            Turn::Ended
        } else if (may_spin && ring.in_flight() > 0) || !ring.arm() {
            Turn::Empty
        } else {
            Turn::Armed
        }
    }

    /// Drops the ring, which ends the pump, and fails what is under way.
    pub(super) fn close(&self) {
        if self.maker.has_forked() {
            return;
        }
        let state = &mut *lock(&self.state);
        state.ring = None;
        state.pump.wake_by_ref();
        state
            .operations
            .iter()
            .filter_map(|(_, op)| op.waker.as_ref())
            .for_each(Waker::wake_by_ref);
    }
}

impl State {
    /// Submits an operation that nobody waits for.
    fn submit_unwatched(&mut self, op: Option<Op<'_>>) {
        // Only a stopped reactor refuses it, and then there is nothing left to do.
        _ = self.ring.as_mut().zip(op).map(|(ring, op)| ring.submit_in_turn(op.user_data(NOBODY)));
        self.pump.wake_by_ref();
    }

    fn deal_out(&mut self, completion: Completion) {
        let key = key(completion.user_data);
        let Some(operation) = self.operations.get_mut(key) else { return };
        let Some(waker) = &operation.waker else {
            self.submit_unwatched(undo(&completion));
            if !completion.more {
                self.operations.remove(key);
            }
            return;
        };
        if operation.accepts && matches!(completion.result, Ok(Event::Incoming)) {
            return self.submit_unwatched(Some(Op::accept(completion.connection)));
        }
        waker.wake_by_ref();
        if completion.more {
            operation.events.push_back(completion);
        } else {
            operation.last = Some(completion);
        }
    }
}

/// The operation that a future waits for, until its final completion has been taken.
pub(super) struct Claim<D: Deref<Target = Dispatcher>> {
    dispatcher: D,
    user_data: Option<u64>,
}

impl<D: Deref<Target = Dispatcher>> Claim<D> {
    /// Not to be called after the final one.
    pub(super) fn poll_completion(&mut self, waker: &Waker) -> Poll<Completion> {
        if let Err(error) = self.dispatcher.maker.check() {
            return Poll::Ready(Completion::bare(0, Err(error.with_outcome(Outcome::Unknown))));
        }
        let key = key(self.user_data.expect("the operation was submitted"));
        let state = &mut *lock(&self.dispatcher.state);
        let operation = &mut state.operations[key];
        if let Some(event) = operation.events.pop_front() {
            return Poll::Ready(event);
        }
        if operation.last.is_none() && state.ring.is_some() {
            operation.waker.iter_mut().for_each(|known| known.clone_from(waker));
            return Poll::Pending;
        }
        self.user_data = None;
        let cut_short = || Completion::bare(0, Err(ended().with_outcome(Outcome::Unknown)));
        Poll::Ready(state.operations.remove(key).last.unwrap_or_else(cut_short))
    }
}

impl<D: Deref<Target = Dispatcher>> Drop for Claim<D> {
    fn drop(&mut self) {
        if self.dispatcher.maker.has_forked() {
            return;
        }
        let Some(user_data) = self.user_data else { return };
        let state = &mut *lock(&self.dispatcher.state);
        let Operation { events, last, .. } = std::mem::take(&mut state.operations[key(user_data)]);
        if last.is_some() {
            state.operations.remove(key(user_data));
        } else {
            state.submit_unwatched(Some(Op::cancel(user_data)));
        }
        events.iter().chain(&last).for_each(|unwanted| state.submit_unwatched(undo(unwanted)));
    }
}

fn key(user_data: u64) -> usize {
    user_data as u32 as usize
}

/// What gives up the connection or call that an unwanted completion brought.
fn undo(completion: &Completion) -> Option<Op<'static>> {
    match completion.result {
        Ok(Event::Connected) => Some(Op::close(completion.connection)),
        Ok(Event::Offer(offer)) => Some(Op::decline(offer)),
        Ok(Event::Incoming) => Some(Op::reject(completion.connection)),
        Ok(Event::Request(request)) => {
            Some(Op::refusal(request, ErrorKind::Cancelled, Reason::ReceiveDropped))
        }
        _ => None,
    }
}

fn ended() -> Error {
    let detail = "the shared ring's reactor or Tokio runtime has stopped; make a new one";
    Error::new(ErrorKind::Detached, detail)
}

/// A ring's fd, for a poller that may outlive the ring by a moment.
pub(super) fn duplicate_fd(ring: &Ring) -> Result<ParentFd> {
    ParentFd::open(|| ring.as_fd().try_clone_to_owned())
        .map_err(|cause| Error::system("duplicate an fd", cause))
}
