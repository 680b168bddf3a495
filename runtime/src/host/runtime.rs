//! Reactors on pinned threads.

use super::admission::{Attacher, Budget, Port, ask_for_stats, await_stats};
use super::context::{Context, ContextHandle};
use crate::api::{Client, Host};
use crate::config::{Config, ContextConfig};
use crate::control::ControlThread;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{FdKind, Mapping, MemoryId};
use crate::stats::Stats;
use crate::sys::{ParentOnly, Pin, cpu, spawn};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

struct Worker {
    attacher: Attacher,
    handle: ContextHandle,
    /// Set before a stop that is to close connections in good order.
    shutdown: Arc<OnceLock<Duration>>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Worker {
    fn start(mut context: Context, number: usize, pin: Option<Pin>) -> Result<Self> {
        let cpu = pin.as_ref().map(|pin| pin.cpu);
        context.drive().reactor.pin = pin;
        let (attacher, handle) = (context.attacher().clone(), context.handle());
        let shutdown = Arc::new(OnceLock::new());
        // Not a channel: waiting on one leaves an allocation on a C program's main thread.
        let pinned = Arc::new(OnceLock::new());
        let (asked, report) = (Arc::clone(&shutdown), Arc::clone(&pinned));
        let name =
            cpu.map_or_else(|| format!("verbring-any{number}"), |cpu| format!("verbring-{cpu}"));
        let thread = spawn(name, move || {
            cpu::unpin();
            _ = report.set(cpu.map_or(Ok(()), cpu::pin_to_cpu));
            context.run_loop();
            asked.get().map_or(Ok(()), |&timeout| context.shutdown(timeout))
        })?;
        let worker = Self { attacher, handle, shutdown, thread: Some(thread) };
        pinned.wait().clone().map(|()| worker)
    }

    fn join(&mut self) -> Result<()> {
        self.handle.stop_loop();
        let panicked =
            |_| Err(Error::new(ErrorKind::Detached, "a reactor panicked; please report it"));
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(panicked))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.join();
    }
}

/// Reactors on pinned threads, one for each CPU, which share a memory budget and listener groups.
///
/// Dropping it cuts the connections and fails its clients' operations with `Detached`, as does a
/// panic on a reactor's thread.
///
/// ```
/// use verbring::{Config, ContextConfig, Op, Runtime};
///
/// let runtime = Runtime::start(ContextConfig::default())?;
/// let mut ring = runtime.attach(Config::default())?.ring()?;
/// ring.submit(Op::nop().user_data(7))?;
/// assert_eq!(ring.wait()?.user_data, 7);
/// # Ok::<(), verbring::Error>(())
/// ```
pub struct Runtime(ParentOnly<Vec<Worker>>);

impl Runtime {
    /// Starts a reactor on each of `config.cpus`, or else on the last of the process's CPUs that
    /// has none. If they all have one, it is not pinned.
    pub fn start(config: ContextConfig) -> Result<Self> {
        let (control, budget) = (Arc::new(ControlThread::start()?), Budget::new(config.memory));
        let start = |(number, pin): (usize, Option<Pin>)| {
            let cpu = pin.as_ref().map(|pin| pin.cpu);
            let context = Context::sharing(&config, &control, number, cpu, Arc::clone(&budget))?;
            Worker::start(context, number, pin)
        };
        let workers = pins(&config)?.into_iter().enumerate().map(start).collect::<Result<_>>()?;
        Ok(Self(ParentOnly::new(workers)))
    }

    /// How many reactors there are.
    pub fn reactors(&self) -> usize {
        self.0.len()
    }

    /// The reactor with the fewest clients.
    pub(crate) fn quietest(&self) -> &Attacher {
        self.0
            .iter()
            .map(|worker| &worker.attacher)
            .min_by_key(|attacher| attacher.load())
            .expect("there is a reactor")
    }

    /// Attaches a client to the reactor with the fewest, sizing and faulting in its pool.
    pub fn attach(&self, config: Config) -> Result<Client> {
        self.0.maker.check()?;
        attach(self.quietest(), config)
    }

    /// Attaches a client to one reactor, counted from 0 in the order of `ContextConfig::cpus`.
    pub fn attach_to(&self, reactor: usize, config: Config) -> Result<Client> {
        let worker = self.0.in_parent()?.get(reactor).ok_or_else(|| {
            let detail =
                format!("there is no reactor {reactor}; choose one below {}", self.reactors());
            Error::new(ErrorKind::InvalidInput, detail)
        })?;
        attach(&worker.attacher, config)
    }

    pub(crate) fn into_client(self, config: Config) -> Result<Client> {
        let admission = self.quietest().admit(config, None)?;
        Client::new(
            admission.attached,
            Box::new(OwnRuntime { port: admission.port, _runtime: self }),
        )
    }

    /// The counters of every reactor and client.
    pub fn stats(&self) -> Result<Stats> {
        let workers = self.0.in_parent()?;
        let asked: Vec<_> =
            workers.iter().map(|worker| ask_for_stats(&worker.attacher.inbox, None)).collect();
        Ok(Stats {
            reactors: asked.iter().map(|it| await_stats(it, || None)).collect::<Result<_>>()?,
        })
    }

    /// As [`Context::shutdown`], on all reactors at once.
    pub fn shutdown(mut self, timeout: Duration) -> Result<()> {
        for worker in self.0.in_parent()? {
            worker.shutdown.get_or_init(|| timeout);
            worker.handle.stop_loop();
        }
        self.0.iter_mut().try_for_each(Worker::join)
    }
}

/// One for each reactor.
fn pins(config: &ContextConfig) -> Result<Vec<Option<Pin>>> {
    if config.unpinned {
        return Ok((0..config.cpus.len().max(1)).map(|_| None).collect());
    }
    if !config.cpus.is_empty() {
        return config.cpus.iter().map(|&cpu| Pin::to(cpu).map(Some)).collect();
    }
    let pin = Pin::to_free_cpu();
    if pin.is_none() {
        tracing::info!("every CPU of this process has a reactor, so the new one is not pinned");
    }
    Ok(vec![pin])
}

fn attach(attacher: &Attacher, config: Config) -> Result<Client> {
    let admission = attacher.admit_own(config, || ())?;
    Client::new(admission.attached, Box::new(admission.port))
}

/// The host of a client that has a runtime to itself.
struct OwnRuntime {
    port: Port,
    _runtime: Runtime,
}

impl Host for OwnRuntime {
    fn offer_memory(
        &self,
        id: MemoryId,
        fd: Option<(BorrowedFd<'_>, FdKind)>,
        memory: &Arc<Mapping>,
    ) -> Result<bool> {
        self.port.offer_memory(id, fd, memory)
    }

    fn stats(&self) -> Result<Stats> {
        self.port.stats()
    }
}
