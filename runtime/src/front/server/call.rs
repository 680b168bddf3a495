//! What a handler is given, and what it gives back.

use super::answer::Answer;
use super::running::{Running, Ticket};
use crate::front::reply_shares::{Caller, Charge};
use crate::front::scope::{Scope, Serving};
use crate::sys::{NEVER, nanos, survive};
use crate::{Buf, Buffers, Completion, Connection, ErrorKind, Event, Header, Op, Request};
use std::future::poll_fn;
use std::mem;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

/// What a server's handler returns. An error fails the call with [`ErrorKind::Rejected`], and the
/// first [`MAX_HEADER`](crate::MAX_HEADER) bytes of its text go to the caller.
pub type HandlerResult = Result<Reply, Box<dyn std::error::Error + Send + Sync>>;

/// A handler's answer. The default is empty, and one to a one-way message is dropped.
#[derive(Debug, Default)]
pub struct Reply {
    header: Box<[u8]>,
    body: Buffers,
}

impl Reply {
    /// The body may be the call's own.
    pub fn new(header: &[u8], body: impl Into<Buffers>) -> Self {
        Self { header: header.into(), body: body.into() }
    }
}

/// A call or one-way message, as a server's handler sees it.
///
/// Whatever the handler runs on a shared ring or a channel counts as
/// [this request's work](Op::within), and its calls end by this one's deadline.
pub struct Call {
    /// The header that came with it.
    pub header: Header,
    /// The body, unless that was empty.
    pub body: Option<Buf>,
    rest: Completion,
    running: Arc<Running>,
    ticket: Ticket,
    charge: Weak<Charge>,
}

impl Call {
    /// Where it came from.
    pub fn connection(&self) -> Connection {
        self.rest.connection
    }

    /// Whether it is a one-way message, for whose reply nobody waits.
    pub fn is_one_way(&self) -> bool {
        request_of(&self.rest).is_none()
    }

    /// See [`Completion::level`].
    pub fn level(&self) -> u8 {
        self.rest.level()
    }

    /// How much longer its caller waits, if that gave a timeout.
    pub fn time_left(&self) -> Option<Duration> {
        Some(self.rest.deadline()?.saturating_sub(self.running.dispatcher.client.now()))
    }

    /// Whether a reply would be dropped: the caller has cancelled, timed out or gone, or the server
    /// has stopped. A handler is never interrupted for that.
    pub fn is_cancelled(&self) -> bool {
        self.running.is_cancelled(self.ticket, None)
    }

    /// Waits until it [is cancelled](Self::is_cancelled).
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + use<> {
        let (running, ticket) = (Arc::clone(&self.running), self.ticket);
        poll_fn(move |task| match running.is_cancelled(ticket, Some(task.waker())) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
    }

    /// Makes a future count as this request's work wherever it runs, such as in a spawned task.
    pub fn within<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        self.serving().around(work)
    }

    fn serving(&self) -> Serving {
        let (level, deadline) = (self.level(), self.rest.deadline().map_or(NEVER, nanos));
        Serving { scope: Scope { level, deadline }, charge: Weak::clone(&self.charge) }
    }

    /// For the C library, which shows a handler this.
    #[doc(hidden)]
    pub fn into_completion(self) -> Completion {
        let mut whole = self.rest;
        (whole.header, whole.body) = (self.header, self.body);
        whole
    }
}

pub(super) fn request_of(received: &Completion) -> Option<Request> {
    if let Ok(Event::Request(request)) = received.result { Some(request) } else { None }
}

pub(super) fn caller_of(received: &Completion) -> Caller {
    (received.connection, received.level())
}

/// A request whose turn has come. However it ends, its caller hears.
pub(in crate::front) struct Job {
    /// `None` once the handler has it.
    received: Option<Completion>,
    /// `None` once it is answered.
    request: Option<Request>,
    running: Arc<Running>,
    ticket: Ticket,
    caller: Caller,
    /// `None` for a one-way message.
    charge: Option<Arc<Charge>>,
}

impl Job {
    pub(super) fn new(running: &Arc<Running>, received: Completion) -> Self {
        let (request, running) = (request_of(&received), Arc::clone(running));
        let caller = caller_of(&received);
        let ticket = running.enter(request, caller);
        let charge = request.map(|_| Charge::new(&running.shares, caller, ticket.serial()));
        Self { received: Some(received), request, running, ticket, caller, charge }
    }

    pub(in crate::front) fn run(mut self, handler: impl FnOnce(Call) -> HandlerResult) {
        let call = self.start();
        let outcome = survive(|| call.serving().enter(|| handler(call)));
        self.finish(outcome);
    }

    #[cfg_attr(not(feature = "nonblocking"), allow(dead_code, reason = "it is for tasks"))]
    pub(in crate::front) async fn run_async<F>(mut self, handler: impl FnOnce(Call) -> F)
    where
        F: Future<Output = HandlerResult>,
    {
        let call = self.start();
        let mut work = pin!(call.serving().around(async { handler(call).await }));
        let outcome = poll_fn(|task| {
            survive(|| work.as_mut().poll(task)).map_or(Poll::Ready(None), |it| it.map(Some))
        });
        self.finish(outcome.await);
    }

    fn start(&mut self) -> Call {
        let mut rest = self.received.take().expect("a job runs once");
        let (header, body) = (mem::take(&mut rest.header), rest.body.take());
        let charge = self.charge.as_ref().map_or(Weak::new(), Arc::downgrade);
        Call { header, body, rest, running: Arc::clone(&self.running), ticket: self.ticket, charge }
    }

    /// Nothing waits for the reply to leave, so that a stalled caller holds no handler's place.
    /// `None` is a panic, whose text is for this side's log and not for the peer.
    fn finish(&mut self, outcome: Option<HandlerResult>) {
        match (outcome, self.request) {
            (None, _) => self.fail("the handler panicked"),
            (Some(Err(error)), None) => {
                let error = crate::error::printable(&error.to_string());
                self.running.warn(format_args!("the handler of a one-way message failed: {error}"));
            }
            (Some(Err(error)), _) => self.fail(&error.to_string()),
            (Some(Ok(_)), None) => {}
            (Some(Ok(Reply { header, body })), Some(request)) => {
                self.request = None;
                let charge = self.charge.take().filter(|_| !body.is_empty());
                let charge = charge.and_then(Charge::into_leaving);
                Answer::new(request, header, body, charge).hand_in(&self.running, self.caller);
            }
        }
    }

    fn fail(&mut self, why: &str) {
        if let Some(request) = self.request.take() {
            self.running.fail(request, why);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(request) = self.request.filter(|_| self.received.is_some()) {
            let refusal = Op::turn_away(request, ErrorKind::Cancelled);
            _ = self.running.dispatcher.forget(refusal);
        } else {
            self.fail("the server stopped before its handler had finished");
        }
        self.running.leave(self.ticket);
    }
}
