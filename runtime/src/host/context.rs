//! One reactor that its owner drives.

use super::admission::{Attacher, Budget};
use super::stop::Stop;
use crate::api::Client;
use crate::config::{Config, ContextConfig};
use crate::control::{ControlThread, Inbox};
use crate::error::{Error, ErrorKind, Result};
use crate::reactor::{Mail, Reactor};
use crate::stats::Stats;
use crate::sys::{Clock, Idler, ParentOnly, monotonic, nanos, wait_readable};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

struct Parts {
    reactor: Reactor,
    attacher: Attacher,
    /// Dropped after the reactor. A simulation does the slow work itself.
    _control_thread: Option<Arc<ControlThread>>,
}

/// One reactor with no thread of its own: call [`Self::run_loop`] on a thread of yours, or
/// [`Self::poll`] from your own loop. Its clients' rings make progress only then.
///
/// Dropping it cuts its connections and fails its clients' operations with `Detached`.
pub struct Context {
    parts: ParentOnly<Parts>,
    handle: ContextHandle,
}

/// Stops or wakes a [`Context`] from any thread, or from a signal handler.
#[derive(Clone)]
pub struct ContextHandle {
    stop: Arc<Stop>,
    inbox: Arc<Inbox<Mail>>,
}

impl ContextHandle {
    /// Ends the present [`Context::run_loop`], or else the next. The context stays usable.
    pub fn stop_loop(&self) {
        self.stop.request(|| self.wake());
    }

    /// Makes the context's fd readable, and a sleeping `run_loop` take a turn.
    pub fn wake(&self) {
        self.inbox.waker.wake();
    }
}

impl Context {
    /// Makes a reactor, and starts the thread that does its slow work.
    pub fn new(config: ContextConfig) -> Result<Self> {
        Self::sharing(
            &config,
            &Arc::new(ControlThread::start()?),
            0,
            None,
            Budget::new(config.memory),
        )
    }

    pub(super) fn sharing(
        config: &ContextConfig,
        thread: &Arc<ControlThread>,
        number: usize,
        cpu: Option<usize>,
        budget: Arc<Budget>,
    ) -> Result<Self> {
        let reactor =
            Reactor::new(config.idle, thread.control.clone(), number, cpu, Clock::default())?;
        Ok(Self::around(reactor, budget, Some(Arc::clone(thread))))
    }

    /// A context with no thread at all: the caller steps the plane, and the clock.
    #[cfg(feature = "sim")]
    pub(crate) fn simulated(plane: &crate::control::Plane, clock: Clock) -> Result<Self> {
        let reactor = Reactor::new(crate::Idle::Adaptive, plane.control(), 0, None, clock)?;
        Ok(Self::around(reactor, Budget::new(None), None))
    }

    /// Tells the links that a real reactor would go to sleep now.
    #[cfg(feature = "sim")]
    pub(crate) fn doze(&mut self) {
        self.reactor().arm_devices();
    }

    fn around(reactor: Reactor, budget: Arc<Budget>, thread: Option<Arc<ControlThread>>) -> Self {
        let handle = ContextHandle { stop: Arc::default(), inbox: Arc::clone(&reactor.inbox) };
        let attacher = Attacher::new(&reactor, budget);
        Self {
            parts: ParentOnly::new(Parts { reactor, attacher, _control_thread: thread }),
            handle,
        }
    }

    pub(super) fn attacher(&self) -> &Attacher {
        &self.parts.attacher
    }

    #[inline]
    pub(super) fn reactor(&mut self) -> &mut Reactor {
        &mut self.parts.reactor
    }

    /// Attaches a client, sizing and faulting in its pool.
    pub fn attach(&mut self, config: Config) -> Result<Client> {
        self.parts.maker.check()?;
        let admission = self.attacher().admit(config, None)?;
        self.reactor().read_mail();
        Client::new(admission.attached, Box::new(admission.port))
    }

    /// Does a bounded amount of work without waiting, and returns whether there was any.
    pub fn poll(&mut self) -> bool {
        !self.parts.maker.has_forked() && self.reactor().poll(None, 1)
    }

    /// Asks for the context's [fd](AsFd) to become readable when there is work or a timer is due.
    /// Returns `false` if there is work already: [`Self::poll`], and arm again. Call it last
    /// before every wait, level- or edge-triggered, and `poll` after it.
    pub fn arm(&mut self) -> bool {
        self.parts.maker.has_forked() || self.reactor().arm()
    }

    /// Polls, idling as `ContextConfig::idle` says, until [`ContextHandle::stop_loop`].
    pub fn run_loop(&mut self) {
        if self.parts.maker.has_forked() {
            return;
        }
        let reactor = &mut self.parts.reactor;
        let mut idler = Idler::new(reactor.idle);
        self.handle.stop.run(|| {
            if reactor.poll(None, idler.polls_at_a_time()) {
                idler.reset();
            } else if idler.should_sleep() && reactor.sleep() {
                // The poll may have consumed the wake-up of a stop, but then it found work.
                idler.reset();
            }
        });
    }

    /// As [`ContextHandle::stop_loop`].
    pub fn stop_loop(&self) {
        self.handle.stop_loop();
    }

    /// A handle for other threads.
    pub fn handle(&self) -> ContextHandle {
        self.handle.clone()
    }

    /// The counters of the reactor and all its clients.
    pub fn stats(&self) -> Stats {
        Stats {
            reactors: self
                .parts
                .in_parent()
                .iter()
                .map(|parts| parts.reactor.stats(None))
                .collect(),
        }
    }

    /// Stops the listeners, lets what is under way finish, and closes every connection in good
    /// order. What is left after `timeout` is cut, and then the result is `TimedOut`.
    pub fn shutdown(mut self, timeout: Duration) -> Result<()> {
        self.parts.maker.check()?;
        let deadline = monotonic().saturating_add(nanos(timeout));
        self.reactor().begin_shutdown();
        loop {
            let is_busy = self.poll();
            if self.reactor().clients().all(|client| client.has_no_connections()) {
                return Ok(());
            }
            let left = Duration::from_nanos(deadline.saturating_sub(monotonic()));
            if left.is_zero() {
                let detail = "some connections did not close in time and were cut; allow more time";
                return Err(Error::new(ErrorKind::TimedOut, detail));
            }
            if !is_busy && self.arm() {
                wait_readable(self.as_fd(), Some(left));
            }
        }
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.parts.reactor.poller().as_fd()
    }
}
