//! A server's end: finishing what it has received, closing its connections, and saying how that went.

use super::alarm::Alarm;
use super::{Intake, Job, Own, Server, cancel, poll_own};
use crate::sys::lock;
use crate::{Error, ErrorKind, Op, Result};
use std::future::poll_fn;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

/// How long past its timeout a drain waits for a reactor that does not run.
const OVERDUE: Duration = Duration::from_secs(2);

pub(super) struct Drain {
    /// The close that is awaited; `None` until the closes have begun. Dropping it cuts its connection.
    close: Option<Own>,
    timeout: Duration,
    due: Duration,
    timer: Own,
    /// In the timer's place, once the reactor has stopped.
    alarm: Option<Result<Alarm>>,
    /// A context whose loop was stopped first keeps no timer, and would never end the drain.
    overdue: Option<Alarm>,
    has_shed: bool,
    server: Server,
}

impl Drain {
    pub(super) fn begin(mut server: Server, timeout: Duration) -> Self {
        // First, so that it has passed when the timer fires.
        let due = server.listener.dispatcher.client.now().saturating_add(timeout);
        let timer = server.start(Op::sleep(timeout));
        let client = &server.listener.dispatcher.client;
        let is_real = client.clock().virtual_time.is_none();
        let overdue = is_real.then(|| Alarm::after(timeout.saturating_add(OVERDUE)).ok()).flatten();
        // A reactor that has stopped takes no cancel.
        server.has_cancelled_listen = client.is_attached();
        cancel(&server.listener.listen);
        Self { close: None, timeout, due, timer, alarm: None, overdue, has_shed: false, server }
    }

    pub(super) async fn run(mut self, spawn: &mut impl FnMut(Job)) -> Result<()> {
        let is_done = poll_fn(|task| self.poll(task.waker(), spawn)).await;
        let server = &mut self.server;
        let unfinished =
            server.waiting.len() + server.running.load().by_level.iter().sum::<usize>();
        server.shed(0, ErrorKind::Cancelled);
        // Whatever is still open is cut before the handlers hear of it, and answer.
        self.close = None;
        while let Some(connection) = server.listener.take_connection() {
            _ = server.listener.dispatcher.forget(Op::cut(connection));
        }
        // A client has one at a time, and the next server may be on another ring.
        cancel(&server.cancels);
        poll_fn(|task| {
            while self.server.cancels.is_some() && !self.is_overdue(task.waker()) {
                _ = ready!(poll_own(&mut self.server.cancels, task.waker()));
            }
            Poll::Ready(())
        })
        .await;
        self.outcome(is_done, unfinished)
    }

    fn is_overdue(&self, waker: &Waker) -> bool {
        self.overdue.as_ref().is_some_and(|alarm| alarm.has_rung(waker))
    }

    /// Ready with whether all is done.
    fn poll(&mut self, waker: &Waker, spawn: &mut impl FnMut(Job)) -> Poll<bool> {
        let is_unlistened = self.server.poll_unlistened(waker).is_ready();
        let is_idle = self.server.work(waker, spawn);
        // Closing waits for a receive, so that it has one to deliver the rest to.
        if is_unlistened
            && self.server.intake != Intake::Paused
            && self.poll_closes(waker).is_ready()
        {
            self.server.stop_intake(Intake::Ended);
            if self.server.receive.is_none() && is_idle {
                return Poll::Ready(true);
            }
        }
        if self.timer.is_some() && poll_own(&mut self.timer, waker).is_pending() {
            return if self.is_overdue(waker) { Poll::Ready(false) } else { Poll::Pending };
        }
        let left = self.due.saturating_sub(self.server.listener.dispatcher.client.now());
        // A shutdown ends with the last reply, whose handler has yet to return. The listen's end tells of one.
        let may_be_orderly = self.server.is_shut_down || !is_unlistened;
        if left.is_zero() || !(self.has_messages_left() || may_be_orderly) {
            return Poll::Ready(false);
        }
        match self.alarm.get_or_insert_with(|| Alarm::after(left)) {
            Ok(alarm) if !alarm.has_rung(waker) => Poll::Pending,
            _ => Poll::Ready(false),
        }
    }

    /// Ready once all connections are closed. They close together, but are awaited one at a time, since
    /// a `close` keeps its slot until the peer's calls are answered.
    fn poll_closes(&mut self, waker: &Waker) -> Poll<()> {
        let server = &mut self.server;
        let close = self.close.get_or_insert_with(|| {
            let connections = Vec::from_iter(lock(&server.listener.accepted).values().copied());
            connections
                .into_iter()
                .for_each(|it| _ = server.listener.dispatcher.forget(Op::begin_close(it)));
            None
        });
        loop {
            if close.is_some() {
                // One that fails is gone all the same.
                _ = ready!(poll_own(close, waker));
            }
            let Some(connection) = server.listener.take_connection() else {
                return Poll::Ready(());
            };
            *close = server.start(Op::end_close(connection).timeout(Duration::MAX));
            // The pump has ended, but the client may live on.
            if close.is_none() {
                _ = server.listener.dispatcher.forget(Op::close(connection));
            }
        }
    }

    /// For when the reactor has stopped: whether any one-way message is left, which needs none.
    fn has_messages_left(&mut self) -> bool {
        let server = &mut self.server;
        if server.receive.is_none() && !mem::replace(&mut self.has_shed, true) {
            let has_lost = server.shed(0, ErrorKind::Cancelled) != 0;
            server.running.has_lost_calls.fetch_or(has_lost, Relaxed);
        }
        server.receive.is_some() || server.waiting.len() != 0 || server.running.cancel_calls()
    }

    fn outcome(&mut self, is_done: bool, unfinished: usize) -> Result<()> {
        let Self { server, timeout, .. } = self;
        let has_stopped = |error: &Error| error.kind() == ErrorKind::Detached;
        let was_orderly =
            server.is_shut_down && is_done && !server.running.has_lost_calls.load(Relaxed);
        server.failure.take_if(|error| has_stopped(error) && was_orderly);
        server.failure.iter().filter(|it| has_stopped(it)).for_each(|error| server.log(error));
        match server.failure.take() {
            Some(error) if unfinished != 0 => {
                Err(error.about(format_args!("the server left {unfinished} requests unfinished")))
            }
            Some(error) => Err(error),
            None if is_done => Ok(()),
            None => {
                let detail = format!(
                    "the server did not drain in {timeout:?}, and cut its connections with \
                     {unfinished} requests unfinished; allow more time"
                );
                Err(Error::new(ErrorKind::TimedOut, detail))
            }
        }
    }
}
