//! A connection that is made when it is first needed, and again whenever it is lost.

use super::dispatcher::{Claim, Dispatcher, succeed};
use super::operations::Role;
use super::scope::Scope;
use crate::sys::{NEVER, lock, nanos};
use crate::{Buffers, Completion, Connection, Error, ErrorKind, Event, Op, Outcome, Result};
use slab::Slab;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

#[derive(Default)]
struct Link {
    /// Locked after the dispatcher, and never before.
    state: Mutex<LinkState>,
    /// The number of the open session or 0, and its connection, for calls to read with no lock.
    session: AtomicU64,
    connection: AtomicU64,
}

impl Link {
    fn hear(&self, completion: Completion) {
        let state = &mut *lock(&self.state);
        state.hear(completion);
        let (connection, session) = state.session_after(0).unwrap_or((Connection::NONE, 0));
        // Relaxed, then Release: whoever reads a session reads its connection, or a later one.
        self.connection.store(connection.to_bits(), Relaxed);
        self.session.store(session, Release);
    }

    /// It may have ended, and then what is sent on it is turned back.
    #[inline]
    fn last_session(&self) -> Option<(Connection, u64)> {
        // Acquire, then Relaxed: pairs with `hear`.
        let session = self.session.load(Acquire);
        let connection = Connection::from_bits(self.connection.load(Relaxed));
        (session != 0).then_some((connection, session))
    }
}

/// What the pump has heard of the connect.
#[derive(Default)]
struct LinkState {
    has_connect: bool,
    /// The connect's `user_data`, and its handle once it has opened.
    connect: Option<u64>,
    connection: Option<Connection>,
    is_up: bool,
    /// How many sessions have opened, and how many connects have ended.
    sessions: u64,
    ends: u64,
    /// Why it is not up.
    failure: Option<Error>,
    waiters: Slab<Waker>,
}

impl LinkState {
    fn hear(&mut self, completion: Completion) {
        self.is_up = matches!(completion.result, Ok(Event::Connected));
        match completion.result {
            Ok(Event::Disconnected(error)) | Err(error) => self.failure = Some(error),
            Ok(_) => {
                (self.connection, self.failure) = (Some(completion.connection), None);
                self.sessions += 1;
            }
        }
        if !completion.more {
            (self.has_connect, self.connect, self.connection) = (false, None, None);
            self.ends += 1;
        }
        if self.is_up || !completion.more {
            self.waiters.iter().for_each(|(_, waker)| waker.wake_by_ref());
        }
    }

    /// The open session and its number, if that is later than `stale`.
    fn session_after(&self, stale: u64) -> Option<(Connection, u64)> {
        let connection = self.connection.filter(|_| self.is_up && self.sessions > stale)?;
        Some((connection, self.sessions))
    }
}

struct Waiter<'a>(&'a Mutex<LinkState>, usize);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        lock(self.0).waiters.remove(self.1);
    }
}

struct Shared {
    dispatcher: Arc<Dispatcher>,
    addresses: String,
    link: Arc<Link>,
}

impl Shared {
    /// What ends its connect, if it has one.
    fn closer(&self) -> Option<Op<'static>> {
        self.dispatcher.check().ok()?;
        let link = lock(&self.link.state);
        link.connection.map(Op::close).or(link.connect.map(Op::cancel))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        _ = self.closer().map(|op| self.dispatcher.forget(op));
    }
}

#[derive(Clone)]
pub(super) struct Channel {
    shared: Arc<Shared>,
    pub timeout: Option<Duration>,
}

impl Channel {
    pub(super) fn new(dispatcher: &Arc<Dispatcher>, addresses: &str) -> Self {
        let (dispatcher, addresses) = (Arc::clone(dispatcher), addresses.to_owned());
        Self {
            shared: Arc::new(Shared { dispatcher, addresses, link: Arc::default() }),
            timeout: None,
        }
    }

    fn now(&self) -> u64 {
        self.shared.dispatcher.client.clock().now()
    }

    /// For an operation that starts now.
    #[inline]
    fn deadline(&self) -> u64 {
        let own = self.timeout.map_or(NEVER, |own| self.now().saturating_add(nanos(own)));
        Scope::current().map_or(own, |scope| own.min(scope.deadline))
    }

    pub(super) async fn connect(&self) -> Result<Connection> {
        Ok(self.await_session(0, self.patience(self.deadline())).await?.0)
    }

    pub(super) async fn close(&self) -> Result<()> {
        let Some(op) = self.shared.closer() else { return Ok(()) };
        succeed(self.shared.dispatcher.run(op.timeout(self.timeout)).await?).map(drop)
    }

    /// A call, or else a one-way message.
    #[inline(always)]
    pub(super) fn transfer<'a, const IS_CALL: bool>(
        &'a self,
        header: &'a [u8],
        body: Buffers,
    ) -> Transfer<'a, IS_CALL> {
        let (has_body, stage) = (!body.parts().is_empty(), Stage::New);
        Transfer {
            channel: self,
            header,
            body,
            has_body,
            deadline: NEVER,
            patience: 0,
            session: 0,
            stage,
        }
    }

    /// Until when to wait for a connection.
    fn patience(&self, deadline: u64) -> u64 {
        let usual = self.shared.dispatcher.client.config().handshake_timeout;
        if deadline == NEVER { self.now() + nanos(usual) } else { deadline }
    }

    /// Waits `until` then for a session that is later than `stale`, dialling if nobody is.
    async fn await_session(&self, stale: u64, until: u64) -> Result<(Connection, u64)> {
        let (dispatcher, link) = (&self.shared.dispatcher, &self.shared.link.state);
        dispatcher.check()?;
        let (waiter, ends, dials) = {
            let mut known = lock(link);
            if let Some(open) = known.session_after(stale) {
                return Ok(open);
            }
            let key = known.waiters.insert(Waker::noop().clone());
            (Waiter(link, key), known.ends, !mem::replace(&mut known.has_connect, true))
        };
        if dials {
            self.dial(ends);
        }
        let sleep = Op::sleep(Duration::from_nanos(until.saturating_sub(self.now())));
        let mut timer = Dispatcher::submit(&**dispatcher, sleep, Role::Plain)?;
        poll_fn(|task| {
            let timer = timer.poll_completion(task.waker());
            let mut link = lock(link);
            if let Some(open) = link.session_after(stale) {
                return Poll::Ready(Ok(open));
            }
            let error = match (timer, link.failure.as_ref().filter(|_| link.ends != ends)) {
                (_, Some(error)) => error.clone(),
                (Poll::Ready(Completion { result: Err(error), .. }), _)
                    if error.kind() != ErrorKind::TimedOut =>
                {
                    error
                }
                (Poll::Ready(_), _) => self.timed_out(&link),
                (Poll::Pending, _) => {
                    link.waiters[waiter.1].clone_from(task.waker());
                    return Poll::Pending;
                }
            };
            Poll::Ready(Err(error.with_outcome(Outcome::NotSent)))
        })
        .await
    }

    fn dial(&self, ends: u64) {
        let Shared { dispatcher, addresses, link } = &*self.shared;
        // Work of any level may be waiting for it.
        let connect = Op::connect(addresses).reconnect().every_failure().within_level(u8::MAX);
        let heard = Arc::clone(link);
        lock(&link.state).failure = None;
        match dispatcher.watch(connect, move |completion| heard.hear(completion)) {
            Ok(user_data) => {
                let state = &mut *lock(&link.state);
                state.connect = if state.ends == ends { Some(user_data) } else { state.connect };
            }
            Err(refused) => link.hear(Completion::bare(0, Err(refused.error))),
        }
    }

    fn timed_out(&self, link: &LinkState) -> Error {
        let cause = match &link.failure {
            Some(error) => error.to_string(),
            None if link.is_up => "the server is still draining; allow more time".into(),
            None => "it has not answered yet; check the peer, or allow more time".into(),
        };
        let detail = format!("no connection to {} by the deadline: {cause}", self.shared.addresses);
        Error::new(ErrorKind::TimedOut, detail)
    }
}

/// What a connection that was ending never took goes on the next. It is written out, since every call
/// would pay for the size of an `async fn` that can wait for a connection.
pub(super) struct Transfer<'a, const IS_CALL: bool> {
    channel: &'a Channel,
    header: &'a [u8],
    /// Empty while the ring has it.
    body: Buffers,
    has_body: bool,
    deadline: u64,
    /// Until when it waits for a connection; 0 before its first wait.
    patience: u64,
    /// The last that it was tried on.
    session: u64,
    stage: Stage<'a>,
}

enum Stage<'a> {
    New,
    Connecting(Pin<Box<dyn Future<Output = Result<(Connection, u64)>> + Send + 'a>>),
    Sent(Claim<&'a Dispatcher>),
}

impl<const IS_CALL: bool> Transfer<'_, IS_CALL> {
    #[inline]
    fn start(&mut self, waker: &Waker) -> Result<()> {
        self.deadline = self.channel.deadline();
        match self.channel.shared.link.last_session() {
            Some(open) => return self.send(open, waker),
            None => self.await_next_session(waker),
        }
        Ok(())
    }

    #[inline(never)]
    fn send(&mut self, (connection, session): (Connection, u64), waker: &Waker) -> Result<()> {
        let left =
            (self.deadline != NEVER).then(|| self.deadline.saturating_sub(self.channel.now()));
        if left == Some(0) {
            return Err(ErrorKind::TimedOut.into());
        }
        let (header, body) = (self.header, &mut self.body);
        let make = || {
            let op = if IS_CALL { Op::call(connection) } else { Op::send(connection) };
            op.header(header).timeout(left.map(Duration::from_nanos)).body(mem::take(body))
        };
        let claim = self.channel.shared.dispatcher.transfer(make, waker)?;
        (self.session, self.stage) = (session, Stage::Sent(claim));
        Ok(())
    }

    #[cold]
    fn await_next_session(&mut self, waker: &Waker) {
        if self.patience == 0 {
            self.patience = self.channel.patience(self.deadline);
        }
        self.stage =
            Stage::Connecting(Box::pin(self.channel.await_session(self.session, self.patience)));
        waker.wake_by_ref();
    }

    #[inline(never)]
    fn poll_rest(&mut self, task: &mut Context<'_>) -> Poll<Result<Completion>> {
        match &mut self.stage {
            Stage::New => self.start(task.waker())?,
            Stage::Connecting(session) => {
                let open = ready!(session.as_mut().poll(task))?;
                self.send(open, task.waker())?
            }
            Stage::Sent(claim) => {
                let done = ready!(claim.poll_completion(task.waker()));
                let Err(error) = done.result else { return Poll::Ready(Ok(done)) };
                if !is_turned_back(&error) || done.sent.parts().is_empty() == self.has_body {
                    return Poll::Ready(Err(explain(error, &done.header)));
                }
                self.body = done.sent;
                self.await_next_session(task.waker());
            }
        }
        Poll::Pending
    }
}

impl<const IS_CALL: bool> Future for Transfer<'_, IS_CALL> {
    type Output = Result<Completion>;

    #[inline]
    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        match &mut this.stage {
            Stage::New => {
                this.start(task.waker())?;
                return Poll::Pending;
            }
            Stage::Sent(claim) => {
                if let Some(done) = claim.take_success() {
                    return Poll::Ready(Ok(done));
                }
            }
            Stage::Connecting(_) => {}
        }
        this.poll_rest(task)
    }
}

fn is_turned_back(error: &Error) -> bool {
    use ErrorKind::{Closed, PeerLost, UnknownConnection, Unreachable};
    error.outcome() == Outcome::NotSent
        && matches!(error.kind(), Closed | PeerLost | UnknownConnection | Unreachable)
}

/// A handler's error comes as the `header`.
fn explain(error: Error, header: &[u8]) -> Error {
    if error.kind() != ErrorKind::Rejected || header.is_empty() {
        return error;
    }
    let detail = format!("the server failed the call: {}", String::from_utf8_lossy(header));
    Error::new(ErrorKind::Rejected, detail).with_outcome(error.outcome())
}
