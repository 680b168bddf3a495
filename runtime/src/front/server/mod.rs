//! A server's loop: it receives, gives requests to handlers in their turn, and drains. Whether a
//! handler is a task or a thread is its front end's business.

mod alarm;
mod answer;
mod call;
mod drain;
mod relay;
mod relay_shares;
mod running;
mod waiting;

pub(super) use call::Job;
pub use call::{Call, HandlerResult, Reply};

use super::dispatcher::{Claim, Dispatcher};
use super::operations::{Accepted, Role};
use crate::sys::lock;
use crate::{Completion, Connection, Error, ErrorKind, Event, Op, Result};
use call::request_of;
use drain::Drain;
use relay::Relay;
use running::Running;
use std::future::poll_fn;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;
use waiting::Waiting;

/// The handlers that may run beyond the limit: one for each level of requests but the first.
pub(super) const RESERVED_HANDLERS: usize = running::REQUEST_LEVELS - 1;
/// With this many requests waiting, the server stops receiving until half have had their turn.
const MAX_WAITING: usize = 16_384;
/// If no handler finishes for this long meanwhile, they may all be waiting for a request that has not
/// been received. Then calls are turned away to make room.
const SHED_AFTER: Duration = Duration::from_secs(1);
/// Completions of one operation that are taken before other tasks get a turn.
const BATCH: usize = 256;

/// One of the server's own operations, while that goes on.
type Own = Option<Claim<Arc<Dispatcher>>>;

/// They are at the deepest level, since work of any level may be waiting for them.
fn start(dispatcher: &Arc<Dispatcher>, op: Op<'_>, role: Role) -> Result<Own> {
    Ok(Some(Dispatcher::submit(Arc::clone(dispatcher), op.within_level(u8::MAX), role)?))
}

pub(super) fn explain_receive(error: Error) -> Error {
    let taken = "the client has a receive already; give each server a client of its own";
    if error.kind() == ErrorKind::InvalidInput { Error::new(error.kind(), taken) } else { error }
}

fn cancel(own: &Own) {
    if let Some(claim) = own {
        claim.cancel();
    }
}

fn poll_own(own: &mut Own, waker: &Waker) -> Poll<Completion> {
    let Some(claim) = own else { return Poll::Pending };
    let completion = ready!(claim.poll_completion(waker));
    own.take_if(|_| !completion.more);
    Poll::Ready(completion)
}

/// It accepts every peer. Dropping it closes their connections.
pub(super) struct Listener {
    dispatcher: Arc<Dispatcher>,
    listen: Own,
    accepted: Accepted,
    pub addresses: String,
}

impl Listener {
    pub(super) async fn bind(dispatcher: &Arc<Dispatcher>, addresses: &str) -> Result<Self> {
        let accepted = Accepted::default();
        let listen =
            start(dispatcher, Op::listen(addresses), Role::Accepts(Arc::clone(&accepted)))?;
        let dispatcher = Arc::clone(dispatcher);
        let mut listener = Self { dispatcher, listen, accepted, addresses: String::new() };
        match poll_fn(|task| poll_own(&mut listener.listen, task.waker())).await.result? {
            Event::Listening(addresses) => listener.addresses = addresses,
            _ => return Err(ErrorKind::Protocol.into()),
        }
        Ok(listener)
    }

    fn take_connection(&self) -> Option<Connection> {
        lock(&self.accepted).pop_first().map(|(_, connection)| connection)
    }

    /// Serves until `shutdown` gives the time that draining may take. `spawn` has to run each job.
    pub(super) async fn serve(
        self,
        limit: usize,
        mut spawn: impl FnMut(Job),
        shutdown: impl Future<Output = Duration>,
    ) -> Result<()> {
        if limit == 0 {
            let detail = "a server's concurrency is 0; allow one handler or more";
            return Err(Error::new(ErrorKind::InvalidInput, detail));
        }
        let running = Running::new(Arc::clone(&self.dispatcher));
        let mut server = Server {
            relay: Relay::new(&running),
            cancels: None,
            running,
            listener: self,
            limit,
            receive: None,
            intake: Intake::Paused,
            waiting: Waiting::default(),
            shed_timer: None,
            finished_before: 0,
            is_shut_down: false,
            has_cancelled_listen: false,
            failure: None,
        };
        server.cancels = server.start(Op::cancels());
        if server.cancels.is_none() {
            server.intake = Intake::Ended;
        }
        let mut shutdown = pin!(shutdown);
        let timeout = poll_fn(|task| {
            server.work(task.waker(), &mut spawn);
            let trouble = server.poll_trouble(task.waker());
            if trouble.is_ready() { trouble } else { shutdown.as_mut().poll(task) }
        });
        let timeout = timeout.await;
        Drain::begin(server, timeout).run(&mut spawn).await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // First, so that no more are accepted.
        self.listen = None;
        if self.dispatcher.check().is_ok() {
            while let Some(connection) = self.take_connection() {
                _ = self.dispatcher.forget(Op::close(connection));
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Intake {
    Open,
    /// The receive is cancelled, and another follows once there is room.
    Paused,
    Ended,
}

struct Server {
    /// Its replies leave before the listener's connections close.
    relay: Relay,
    listener: Listener,
    limit: usize,
    cancels: Own,
    receive: Own,
    intake: Intake,
    waiting: Waiting,
    running: Arc<Running>,
    /// Runs while it is paused.
    shed_timer: Own,
    /// How many handlers had finished when that was set.
    finished_before: u64,
    /// Whether a shutdown of the whole client has ended its listen.
    is_shut_down: bool,
    /// Whether its own drain has.
    has_cancelled_listen: bool,
    failure: Option<Error>,
}

impl Server {
    fn start(&mut self, op: Op<'_>) -> Own {
        let started = start(&self.listener.dispatcher, op, Role::Plain);
        started.map_err(|error| self.note(error)).ok()?
    }

    /// Keeps the first error. An operation that a shutdown of the whole client has ended is none.
    fn note(&mut self, error: Error) {
        if error.kind() != ErrorKind::Cancelled && self.failure.is_none() {
            // That may turn out to be the orderly end of a reactor.
            if error.kind() != ErrorKind::Detached {
                self.log(&error);
            }
            self.failure = Some(error);
        }
    }

    /// Nobody may be waiting for the server's result.
    fn log(&self, error: &Error) {
        tracing::warn!(addresses = self.listener.addresses, "a server has failed: {error}");
    }

    /// Returns whether nothing waits or runs.
    fn work(&mut self, waker: &Waker, spawn: &mut impl FnMut(Job)) -> bool {
        self.take_requests(waker);
        self.relay.work(waker);
        let mut load = self.running.load();
        let is_crowding = |caller, free| {
            self.running.would_crowd(caller, free)
                && (self.relay.is_backed_up(caller)
                    || self.running.shares.is_at_its_share(caller, waker))
        };
        let is_backed_up = |caller| self.relay.is_backed_up(caller);
        while let Some(received) =
            self.waiting.pop(&load.by_level, self.limit, is_crowding, is_backed_up)
        {
            if !self.turn_away_if_late(&received) {
                load.by_level[usize::from(received.level())] += 1;
                spawn(Job::new(&self.running, received));
            }
        }
        self.take_cancels(waker);
        if self.intake == Intake::Paused {
            self.resume(waker, load.finished);
        }
        let is_idle = self.waiting.len() == 0 && load.by_level.iter().all(|&count| count == 0);
        if self.waiting.len() != 0 || (self.intake == Intake::Ended && !is_idle) {
            self.running.wake_after(load.finished, waker);
        }
        is_idle
    }

    fn take_requests(&mut self, waker: &Waker) {
        for _ in 0..BATCH {
            let Poll::Ready(received) = poll_own(&mut self.receive, waker) else { return };
            match received.result {
                Ok(Event::Request(_) | Event::Message) => self.waiting.push(received),
                Ok(_) => {}
                Err(error)
                    if error.kind() == ErrorKind::Cancelled && self.intake != Intake::Open => {}
                Err(error) => {
                    self.note(explain_receive(error));
                    self.intake = Intake::Ended;
                }
            }
            self.pause_if_full(0);
        }
        // The pump may be on another thread, and faster than this one.
        self.pause_if_full(self.receive.as_ref().map_or(0, Claim::unread));
        waker.wake_by_ref();
    }

    fn pause_if_full(&mut self, unread: usize) {
        let is_full = self.waiting.len() + unread >= MAX_WAITING;
        if self.intake == Intake::Open && is_full && self.may_pause() {
            self.stop_intake(Intake::Paused);
        }
    }

    fn stop_intake(&mut self, next: Intake) {
        if mem::replace(&mut self.intake, next) == Intake::Open {
            cancel(&self.receive);
        }
    }

    fn take_cancels(&mut self, waker: &Waker) {
        let mut cancels = Vec::new();
        while cancels.len() < BATCH
            && let Poll::Ready(news) = poll_own(&mut self.cancels, waker)
        {
            match news.result {
                Ok(Event::Value(id)) => cancels.push((id, news.connection)),
                // Another server is still draining.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    self.note(explain_receive(error));
                    self.stop_intake(Intake::Ended);
                }
                _ => {}
            }
        }
        if cancels.len() == BATCH {
            waker.wake_by_ref();
        }
        self.running.hear_of_cancels(cancels);
    }

    /// A connection that is closing waits for a receive, to deliver the rest to.
    fn may_pause(&self) -> bool {
        self.listener.listen.is_some()
    }

    fn resume(&mut self, waker: &Waker, finished: u64) {
        if self.waiting.len() <= MAX_WAITING / 2 || !self.may_pause() {
            if self.receive.is_none() {
                self.receive = self.start(Op::receive());
                self.intake = if self.receive.is_some() { Intake::Open } else { Intake::Ended };
                self.shed_timer = None;
                waker.wake_by_ref();
            }
        } else if self.shed_timer.is_none() {
            (self.shed_timer, self.finished_before) = (self.start(Op::sleep(SHED_AFTER)), finished);
            if self.shed_timer.is_some() {
                waker.wake_by_ref();
            }
        } else if poll_own(&mut self.shed_timer, waker).is_ready() {
            if self.finished_before == finished {
                let count = self.shed(MAX_WAITING / 2, ErrorKind::Rejected);
                if count != 0 {
                    tracing::warn!(
                        "no handler finished for {SHED_AFTER:?} while the queue was full, so \
                         {count} calls were turned away; see what the handlers wait for"
                    );
                }
            }
            waker.wake_by_ref();
        }
    }

    /// Fails waiting calls as not sent, and returns how many.
    fn shed(&mut self, keep: usize, cause: ErrorKind) -> usize {
        let shed = self.waiting.shed(keep);
        for &request in &shed {
            _ = self.listener.dispatcher.forget(Op::turn_away(request, cause));
        }
        shed.len()
    }

    /// A call that nobody waits for any more is not worth a handler.
    fn turn_away_if_late(&self, received: &Completion) -> bool {
        let dispatcher = &self.listener.dispatcher;
        let Some(request) = request_of(received) else { return false };
        let cause = match received.deadline() {
            Some(deadline) if deadline <= dispatcher.client.now() => ErrorKind::TimedOut,
            _ if dispatcher.client.is_cancelled(request) => ErrorKind::Cancelled,
            _ => return false,
        };
        _ = dispatcher.forget(Op::turn_away(request, cause));
        true
    }

    /// Ready, with the time to drain for, once the listen or the receive has ended by itself.
    fn poll_trouble(&mut self, waker: &Waker) -> Poll<Duration> {
        if self.poll_unlistened(waker).is_pending() && self.intake != Intake::Ended {
            return Poll::Pending;
        }
        Poll::Ready(self.listener.dispatcher.client.config().grace)
    }

    fn poll_unlistened(&mut self, waker: &Waker) -> Poll<()> {
        while self.listener.listen.is_some() {
            let completion = ready!(poll_own(&mut self.listener.listen, waker));
            if let Err(error) = completion.result {
                self.is_shut_down |=
                    error.kind() == ErrorKind::Cancelled && !self.has_cancelled_listen;
                self.note(error);
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.listener.dispatcher.check().is_ok() {
            for _ in 0..self.receive.as_ref().map_or(0, Claim::unread).div_ceil(BATCH) {
                self.take_requests(Waker::noop());
            }
            self.shed(0, ErrorKind::Cancelled);
            // Their senders have heard that they arrived.
            if let lost @ 1.. = self.waiting.len() {
                let addresses = &self.listener.addresses;
                tracing::warn!(
                    addresses,
                    "a server stopped with {lost} one-way messages unserved; drain it for longer"
                );
            }
            self.running.cancel_all();
        }
    }
}
