//! One ring behind a lock, and a future for each operation on it. A *pump*, which is a thread or
//! a task, sleeps on the ring's fd and deals the completions out.

use super::line::Line;
use crate::sys::{Maker, ParentFd, lock};
use crate::{
    Buffers, Client, Completion, Connection, Error, ErrorKind, Event, Op, Outcome, Result, Ring,
    SubmitError,
};
use slab::Slab;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker, ready};

/// Completions dealt out under one hold of the lock.
const BATCH: usize = 64;
/// The `user_data` of operations that nobody waits for.
const CHORE: u64 = u64::MAX;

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
    line: Line,
    /// The tidying up after dropped futures, waiting for room.
    chores: VecDeque<Op<'static>>,
}

#[derive(Default)]
struct Operation {
    /// `None` once its future is dropped.
    waker: Option<Waker>,
    events: VecDeque<Completion>,
    last: Option<Completion>,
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
            operations: Slab::with_capacity(client.config().ring_depth),
            serial: 0,
            line: Line::default(),
            chores: VecDeque::new(),
        };
        let (maker, state) = (Maker::this_process(), Mutex::new(state));
        Ok((Arc::new(Self { client: client.clone(), pump_is_task, maker, state }), fd))
    }

    pub(super) async fn run_each(
        &self,
        op: Op<'_>,
        mut each: impl FnMut(Completion),
    ) -> Result<Completion, SubmitError> {
        if let Err(error) = self.maker.check() {
            return Err(op.refuse(error));
        }
        let mut claim = Claim { dispatcher: self, ticket: None, user_data: None };
        let mut op = Some(op);
        poll_fn(|task| claim.poll_submit(&mut op, task.waker())).await?;
        loop {
            match poll_fn(|task| claim.poll_completion(task.waker())).await {
                event if event.more => each(event),
                last => return Ok(last),
            }
        }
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
        while state.chores.front().is_some_and(|chore| ring.has_room(chore)) {
            // Only a stopped reactor refuses it now, and that leaves nothing to tidy.
            _ = state.chores.pop_front().map(|chore| ring.submit(chore.user_data(CHORE)));
        }
        state.line.advance(ring);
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
        state.line.wake_all();
        state
            .operations
            .iter()
            .filter_map(|(_, op)| op.waker.as_ref())
            .for_each(Waker::wake_by_ref);
    }
}

impl State {
    fn deal_out(&mut self, completion: Completion) {
        let key = key(completion.user_data);
        let Some(operation) = self.operations.get_mut(key) else { return };
        let Some(waker) = &operation.waker else {
            self.chores.extend(undo(&completion));
            if !completion.more {
                self.operations.remove(key);
            }
            return;
        };
        waker.wake_by_ref();
        if completion.more {
            operation.events.push_back(completion);
        } else {
            operation.last = Some(completion);
        }
    }
}

/// What a future holds of the dispatcher: a place in the line, then an operation.
struct Claim<'a> {
    dispatcher: &'a Dispatcher,
    ticket: Option<u64>,
    user_data: Option<u64>,
}

impl Claim<'_> {
    fn poll_submit(
        &mut self,
        op: &mut Option<Op<'_>>,
        waker: &Waker,
    ) -> Poll<Result<(), SubmitError>> {
        let state = &mut *lock(&self.dispatcher.state);
        let line = &mut state.line;
        let is_admitted = |op: &mut Op<'_>| {
            state.ring.as_ref().is_none_or(|ring| line.admit(ring, op, &mut self.ticket, waker))
        };
        let op = ready!(op.take_if(is_admitted).map_or(Poll::Pending, Poll::Ready));
        if let Some(ticket) = self.ticket.take() {
            line.leave(ticket);
        }
        let Some(ring) = &mut state.ring else { return Poll::Ready(Err(op.refuse(ended()))) };
        state.serial = state.serial.wrapping_add(1);
        let user_data = u64::from(state.serial) << 32 | state.operations.vacant_key() as u64;
        ring.submit(op.user_data(user_data))?;
        state.operations.insert(Operation { waker: Some(waker.clone()), ..Operation::default() });
        self.user_data = Some(user_data);
        if self.dispatcher.pump_is_task || !ring.arm() {
            state.pump.wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_completion(&mut self, waker: &Waker) -> Poll<Completion> {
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

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.dispatcher.maker.has_forked() {
            return;
        }
        if let Some(ticket) = self.ticket {
            lock(&self.dispatcher.state).line.leave(ticket);
        }
        let Some(user_data) = self.user_data else { return };
        let state = &mut *lock(&self.dispatcher.state);
        let Operation { events, last, .. } = std::mem::take(&mut state.operations[key(user_data)]);
        if last.is_some() {
            state.operations.remove(key(user_data));
        } else {
            state.chores.push_back(Op::cancel(user_data));
        }
        state.chores.extend(events.iter().chain(&last).filter_map(undo));
        state.pump.wake_by_ref();
    }
}

fn key(user_data: u64) -> usize {
    user_data as u32 as usize
}

/// What gives up the connection that an unwanted completion brought.
fn undo(completion: &Completion) -> Option<Op<'static>> {
    match completion.result {
        Ok(Event::Connected) => Some(Op::close(completion.connection)),
        Ok(Event::Incoming) => Some(Op::reject(completion.connection)),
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
