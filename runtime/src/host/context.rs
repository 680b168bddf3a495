//! One reactor that its owner drives.

use super::admission::{Attacher, Budget, Port, await_stats};
use super::stop::Stop;
use crate::api::{Client, Host};
use crate::config::{Config, ContextConfig};
use crate::control::{ControlThread, Inbox};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{FdKind, Mapping, MemoryId};
use crate::reactor::{ClientCtx, Mail, Reactor};
use crate::stats::Stats;
use crate::sys::{Clock, Idler, ParentOnly, Poller, lock, monotonic, nanos, wait_readable};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

pub(super) struct Core {
    pub reactor: Reactor,
    /// Dropped after the reactor. A simulation does the slow work itself.
    _control_thread: Option<Arc<ControlThread>>,
}

/// A context's reactor, as its clients can reach it. They take the lock only where waiting for its next
/// turn could be for ever: on the thread that drove it last, or after [`UNDRIVEN`]. So a busy loop never waits for it.
struct Driven {
    core: Mutex<Core>,
    /// `Relaxed`: the lock guards the core.
    last_driver: AtomicUsize,
}

/// A reactor that has not answered for this long may have no thread any more.
const UNDRIVEN: Duration = Duration::from_millis(100);

/// Differs between the threads that are alive.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

struct ContextHost {
    port: Port,
    driven: Weak<Driven>,
}

impl Host for ContextHost {
    fn offer_memory(
        &self,
        id: MemoryId,
        fd: Option<(BorrowedFd<'_>, FdKind)>,
        memory: &Arc<Mapping>,
    ) -> Result<bool> {
        self.port.offer_memory(id, fd, memory)
    }

    fn stats(&self) -> Result<Stats> {
        // Not kept while this waits, or dropping the context would not stop it.
        let driven = || self.driven.upgrade();
        let read = || Some(driven()?.core.try_lock().ok()?.reactor.stats(Some(self.port.id())));
        let is_own = driven().is_some_and(|it| it.last_driver.load(Relaxed) == this_thread());
        let asked = Instant::now();
        let read_if_idle = || (asked.elapsed() > UNDRIVEN).then(read)?;
        let own = is_own.then(read).flatten();
        let stats =
            own.map_or_else(|| await_stats(&self.port.ask_for_stats(), read_if_idle), Ok)?;
        Ok(Stats { reactors: vec![stats] })
    }
}

/// One reactor with no thread of its own: call [`Self::run_loop`] on a thread of yours, or
/// [`Self::poll`] from your own loop. Its clients' rings make progress only then.
///
/// Dropping it cuts its connections and fails its clients' operations with `Detached`.
pub struct Context {
    driven: ParentOnly<Arc<Driven>>,
    attacher: ParentOnly<Attacher>,
    poller: Arc<Poller>,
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

    /// Makes the context's fd readable, and a sleeping `run_loop` take a turn. [`Context::poll`] takes
    /// the wake-up, and so does an `arm` that fails: after either, look for your own work again.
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
        self.drive().reactor.arm_devices();
    }

    fn around(reactor: Reactor, budget: Arc<Budget>, thread: Option<Arc<ControlThread>>) -> Self {
        let handle = ContextHandle { stop: Arc::default(), inbox: Arc::clone(&reactor.inbox) };
        let (attacher, poller) = (Attacher::new(&reactor, budget), Arc::clone(reactor.poller()));
        let core = Mutex::new(Core { reactor, _control_thread: thread });
        let driven = Arc::new(Driven { core, last_driver: AtomicUsize::new(0) });
        Self {
            driven: ParentOnly::new(driven),
            attacher: ParentOnly::new(attacher),
            poller,
            handle,
        }
    }

    pub(super) fn attacher(&self) -> &Attacher {
        &self.attacher
    }

    #[inline]
    pub(super) fn drive(&self) -> MutexGuard<'_, Core> {
        self.driven.last_driver.store(this_thread(), Relaxed);
        lock(&self.driven.core)
    }

    /// For a context that has no client yet.
    pub(super) fn into_core(self) -> Core {
        let driven = Arc::clone(&self.driven);
        drop(self);
        let core = Arc::into_inner(driven).and_then(|driven| driven.core.into_inner().ok());
        core.expect("nothing else has reached it")
    }

    /// Attaches a client, sizing and faulting in its pool.
    pub fn attach(&mut self, config: Config) -> Result<Client> {
        self.driven.maker.check()?;
        let attacher = self.attacher().clone();
        let admission = attacher.admit_own(config, || _ = self.poll())?;
        self.drive().reactor.read_mail();
        let host = ContextHost { port: admission.port, driven: Arc::downgrade(&self.driven) };
        Client::new(admission.attached, Box::new(host))
    }

    /// Does a bounded amount of work without waiting, and returns whether there was any.
    pub fn poll(&mut self) -> bool {
        !self.driven.maker.has_forked() && self.drive().reactor.poll(None, 1)
    }

    /// Asks for the context's [fd](AsFd) to become readable when there is work or a timer is due.
    /// Returns `false` if there is work already: [`Self::poll`], and arm again. Call it last
    /// before every wait, level- or edge-triggered, and `poll` after it.
    pub fn arm(&mut self) -> bool {
        self.driven.maker.has_forked() || self.drive().reactor.arm()
    }

    /// Polls, idling as `ContextConfig::idle` says, until [`ContextHandle::stop_loop`].
    pub fn run_loop(&mut self) {
        if self.driven.maker.has_forked() {
            return;
        }
        let reactor = &mut self.drive().reactor;
        let mut idler = Idler::new(reactor.idle);
        self.handle.stop.run(|| {
            // The poll may have consumed the wake-up of a stop, but then it found work.
            let has_worked = reactor.poll(None, idler.polls_at_a_time())
                || (idler.should_sleep() && reactor.sleep());
            if has_worked && !reactor.is_dozing() {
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
        let stats = self.driven.in_parent().map(|driven| lock(&driven.core).reactor.stats(None));
        Stats { reactors: stats.into_iter().collect() }
    }

    /// Does for every client what [`Op::shutdown`](crate::Op::shutdown) does, so their other threads
    /// may still answer the calls that they have. What is left after `timeout` is cut, and then the
    /// result is `TimedOut`.
    pub fn shutdown(mut self, timeout: Duration) -> Result<()> {
        self.driven.maker.check()?;
        let deadline = monotonic().saturating_add(nanos(timeout));
        self.drive().reactor.begin_shutdown();
        loop {
            let is_busy = self.poll();
            let left = Duration::from_nanos(deadline.saturating_sub(monotonic()));
            // The end of its listen is what tells a server that this is an orderly stop.
            let is_over = |it: &ClientCtx| {
                it.has_no_connections() && (it.has_no_listeners() || left.is_zero())
            };
            if self.drive().reactor.clients().all(is_over) {
                return Ok(());
            }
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
        self.poller.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Event, Op};
    use std::time::{Duration, Instant};

    #[test]
    fn keepalives_are_no_reason_to_spin_but_messages_are() {
        let mut context = Context::new(ContextConfig::default()).unwrap();
        let config = Config { keepalive: Duration::from_millis(400), ..Config::default() };
        let mut ring = context.attach(config).unwrap().ring().unwrap();
        let address = format!("shm://dozing-{}", std::process::id());
        ring.submit(Op::listen(&address)).unwrap();
        let start = Instant::now();
        let poll = |context: &mut Context| {
            assert!(start.elapsed().as_secs() < 60);
            context.poll()
        };
        let connection = loop {
            poll(&mut context);
            let Some(done) = ring.complete() else { continue };
            match done.result.unwrap() {
                Event::Listening(_) => ring.submit(Op::connect(&address)).unwrap(),
                Event::Incoming => ring.submit(Op::accept(done.connection)).unwrap(),
                _ => break done.connection,
            }
        };
        let mut chores = 0;
        while chores < 4 {
            while !context.arm() {
                poll(&mut context);
            }
            while !poll(&mut context) {}
            chores = if context.drive().reactor.is_dozing() { chores + 1 } else { 0 };
        }
        ring.submit(Op::send(connection)).unwrap();
        while context.drive().reactor.is_dozing() {
            poll(&mut context);
        }
    }
}
