//! A connection that is made when it is first needed, and again whenever it is lost.

mod link;
mod transfer;

use super::dispatcher::{Dispatcher, succeed};
use super::operations::Role;
use super::scope::Scope;
use crate::sys::{NEVER, lock, nanos};
use crate::{Completion, Connection, Error, ErrorKind, Op, Outcome, Result};
use link::{Link, LinkState, Session, Waiter};
use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

struct Shared {
    dispatcher: Arc<Dispatcher>,
    addresses: String,
    all_paths: bool,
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
    pub(super) fn new(dispatcher: &Arc<Dispatcher>, addresses: &str, all_paths: bool) -> Self {
        let (dispatcher, addresses) = (Arc::clone(dispatcher), addresses.to_owned());
        Self {
            shared: Arc::new(Shared { dispatcher, addresses, all_paths, link: Arc::default() }),
            timeout: None,
        }
    }

    fn now(&self) -> u64 {
        self.shared.dispatcher.client.clock().now()
    }

    /// For an operation that starts now.
    #[inline]
    fn deadline(&self) -> u64 {
        // The longest timeout is not the same as none, which waits only so long for a connection.
        let own =
            self.timeout.map_or(NEVER, |own| self.now().saturating_add(nanos(own)).min(NEVER - 1));
        Scope::current().map_or(own, |scope| own.min(scope.deadline))
    }

    pub(super) async fn connect(&self) -> Result<Connection> {
        Ok(self.await_session(0, self.patience(self.deadline())).await?.0)
    }

    pub(super) async fn close(&self) -> Result<()> {
        let Some(op) = self.shared.closer() else { return Ok(()) };
        // Not `run`, which would take a cancel's target for one of the application's.
        let mut claim =
            Dispatcher::submit(&*self.shared.dispatcher, op.timeout(self.timeout), Role::Plain)?;
        succeed(poll_fn(|task| claim.poll_completion(task.waker())).await).map(drop)
    }

    /// Until when to wait for a connection.
    fn patience(&self, deadline: u64) -> u64 {
        let usual = self.shared.dispatcher.client.config().handshake_timeout;
        if deadline == NEVER { self.now() + nanos(usual) } else { deadline }
    }

    /// Waits `until` then for a session that is later than `stale`, dialling if nobody is.
    async fn await_session(&self, stale: u64, until: u64) -> Result<Session> {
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
        let Shared { dispatcher, addresses, all_paths, link } = &*self.shared;
        // Work of any level may be waiting for it.
        let connect = Op::connect(addresses).reconnect().every_failure().within_level(u8::MAX);
        let connect = if *all_paths { connect.all_paths() } else { connect };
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
