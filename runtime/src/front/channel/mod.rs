//! A connection that is made when it is first needed, and again whenever it is lost.

mod link;
mod order;
mod transfer;

use super::dispatcher::{Dispatcher, Lasting, after_yield, succeed};
use super::operations::Role;
use super::scope::Scope;
use crate::sys::{NEVER, lock, nanos};
use crate::{Completion, Connection, Error, ErrorKind, Op, Outcome, Result};
use link::{Link, LinkState, Session, Waiter};
use order::Place;
use std::future::{pending, poll_fn};
use std::mem;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

struct Shared {
    dispatcher: Arc<Dispatcher>,
    addresses: String,
    all_paths: bool,
    link: Arc<Link>,
}

impl Shared {
    /// What ends its connect, if it has one that is not ending already.
    fn closer(&self) -> Option<Op<'static>> {
        self.dispatcher.check().ok()?;
        let _stand_in: Option<Channel>;
        let mut link = lock(&self.link.state);
        _stand_in = link.stand_in.take();
        let closer = link.connection.map(Op::close).or(link.connect.map(Op::cancel));
        closer.filter(|_| !mem::replace(&mut link.is_closing, true))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        _ = self.closer().map(|op| self.dispatcher.forget(op));
    }
}

/// Where an operation that has waited can go.
enum Way {
    Own(Session),
    StandIn(Channel),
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
    fn deadline(&self, is_call: bool) -> u64 {
        // The longest timeout is not the same as none, which waits only so long for a connection.
        let own =
            self.timeout.map_or(NEVER, |own| self.now().saturating_add(nanos(own)).min(NEVER - 1));
        Scope::current().filter(|_| is_call).map_or(own, |scope| own.min(scope.deadline))
    }

    pub(super) async fn connect(&self) -> Result<Connection> {
        match self.await_session(0, self.patience(self.deadline(false))).await {
            Ok((connection, _)) => Ok(connection),
            Err(error) => Err(after_yield(error).await),
        }
    }

    pub(super) async fn close(&self) -> Result<()> {
        if self.shared.dispatcher.check().is_err() {
            return Ok(());
        }
        let until = self.deadline(false).min(NEVER - 1);
        // Not `run`, which would take a cancel's target for one of the application's.
        let start = |op: Op<'_>| {
            Dispatcher::submit(&*self.shared.dispatcher, op.timeout(self.timeout), Role::Plain)
        };
        let all = self.with_stand_ins();
        // Cancelling a close would cut its connection, and lose what has been sent.
        let start = |op: Op<'_>| start(op).map(Lasting);
        let claims = Vec::from_iter(all.iter().map(|it| it.shared.closer().map(start)));
        let mut outcome = Ok(());
        for (channel, claim) in all.iter().zip(claims) {
            let closed = match claim.transpose()? {
                Some(mut it) => {
                    succeed(poll_fn(|task| it.0.poll_completion(task.waker())).await).map(drop)
                }
                None => channel.await_closing(until).await,
            };
            outcome = outcome.and(closed);
        }
        outcome
    }

    fn with_stand_ins(&self) -> Vec<Self> {
        let stand_ins = lock(&self.shared.link.state).stand_ins.clone();
        let live = stand_ins.iter().filter_map(Weak::upgrade);
        let theirs = live.flat_map(|shared| Self { shared, timeout: None }.with_stand_ins());
        [self.clone()].into_iter().chain(theirs).collect()
    }

    /// Until when to wait for a connection.
    fn patience(&self, deadline: u64) -> u64 {
        let usual = self.shared.dispatcher.client.config().handshake_timeout;
        // Every entry may be silent for that long.
        let entries =
            || self.shared.addresses.split(',').filter(|it| !it.trim().is_empty()).count();
        if deadline == NEVER {
            self.now() + nanos(usual) * entries().max(1) as u64
        } else {
            deadline
        }
    }

    /// Waits `until` then for a session that is later than `stale`, dialling if nobody is.
    async fn await_session(&self, stale: u64, until: u64) -> Result<Session> {
        self.shared.dispatcher.check()?;
        self.await_closing(until).await?;
        let (ends, dials) = {
            let mut known = lock(&self.shared.link.state);
            if let Some(open) = known.session_after(stale) {
                return Ok(open);
            }
            (known.ends, !mem::replace(&mut known.has_connect, true))
        };
        if dials {
            self.dial(ends);
        }
        self.await_link(until, |link, _| {
            let failure = || link.failure.clone().filter(|_| link.ends != ends);
            link.session_after(stale).map(Ok).or_else(|| failure().map(Err))
        })
        .await
    }

    /// Waits `until` then for the end of a close that is under way.
    async fn await_closing(&self, until: u64) -> Result<()> {
        let ends = {
            let link = lock(&self.shared.link.state);
            link.is_closing.then_some(link.ends)
        };
        let Some(ends) = ends else { return Ok(()) };
        self.await_link(until, |link, _| (link.ends != ends).then_some(Ok(()))).await
    }

    /// Waits `until` then for `look` to find something, as sessions open and connects end.
    async fn await_link<T>(
        &self,
        until: u64,
        look: impl Fn(&mut LinkState, &Waker) -> Option<Result<T>>,
    ) -> Result<T> {
        let link = &self.shared.link.state;
        let waiter = Waiter(link, lock(link).waiters.insert(Waker::noop().clone()));
        let sleep = Op::sleep(Duration::from_nanos(until.saturating_sub(self.now())));
        let mut timer = Dispatcher::submit(&*self.shared.dispatcher, sleep, Role::Plain)?;
        poll_fn(|task| {
            let timer = timer.poll_completion(task.waker());
            let mut link = lock(link);
            let error = match (look(&mut link, task.waker()), timer) {
                (Some(Ok(found)), _) => return Poll::Ready(Ok(found)),
                (Some(Err(error)), _) => error,
                (_, Poll::Ready(Completion { result: Err(error), .. }))
                    if error.kind() != ErrorKind::TimedOut =>
                {
                    error
                }
                (_, Poll::Ready(_)) => {
                    self.shared.dispatcher.client.count_timeout();
                    self.timed_out(&link)
                }
                (_, Poll::Pending) => {
                    link.waiters[waiter.1].clone_from(task.waker());
                    return Poll::Pending;
                }
            };
            Poll::Ready(Err(error.with_outcome(Outcome::NotSent)))
        })
        .await
    }

    /// As [`Self::await_session`]. If `stale` `is_draining`, a second connection is dialled meanwhile.
    async fn await_way(&self, stale: u64, is_draining: bool, until: u64) -> Result<Way> {
        let mut own = pin!(self.await_session(stale, until));
        let mut other = pin!(async {
            match is_draining.then(|| self.stand_in(stale)).flatten() {
                Some(it) if it.await_session(0, NEVER).await.is_ok() => Ok(Way::StandIn(it)),
                _ => pending().await,
            }
        });
        poll_fn(|task| match own.as_mut().poll(task) {
            Poll::Pending => other.as_mut().poll(task),
            ready => ready.map_ok(Way::Own),
        })
        .await
    }

    /// The reactor's number for the session that is open on a connection now, or 0.
    fn session_on(&self, connection: Connection) -> u64 {
        self.shared.dispatcher.client.session_on(connection)
    }

    /// Waits `until` then for the task's earlier one-way messages to go first.
    async fn await_turn(&self, place: Place, open: Session, until: u64) -> Result<Way> {
        let turn = self.await_link(until, |link, waker| {
            link.order.may_go(place, self.session_on(open.0), waker).then_some(Ok(Way::Own(open)))
        });
        turn.await.map_err(|error| {
            error.about("it waited for its task's earlier send, which has to be polled")
        })
    }

    /// `None` if that session is over, or this side is ending it.
    fn stand_in(&self, session: u64) -> Option<Self> {
        let Shared { dispatcher, addresses, all_paths, link } = &*self.shared;
        let mut link = lock(&link.state);
        link.session_after(0).filter(|open| open.1 == session && !link.is_closing)?;
        if link.stand_in.is_none() {
            let made = Self::new(dispatcher, addresses, *all_paths);
            link.stand_ins.retain(|it| it.strong_count() != 0);
            link.stand_ins.push(Arc::downgrade(&made.shared));
            link.stand_in = Some(made);
        }
        link.stand_in.clone()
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
            None if link.is_closing => "it is still being closed; allow more time".into(),
            None if link.is_up => "the server is still draining; allow more time".into(),
            None => "it has not answered yet; check the peer, or allow more time".into(),
        };
        let detail = format!("no connection to {} by the deadline: {cause}", self.shared.addresses);
        Error::new(ErrorKind::TimedOut, detail)
    }
}
