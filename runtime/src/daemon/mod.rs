//! Reactors that serve other processes. A Unix socket carries the handshake and tells each side
//! of the other's death; everything else passes through the same shared memory as in a thread.

mod channel;
mod client_table;
mod config;
mod credentials;
mod listener;
mod message;
mod remote;
mod visit;

pub use config::DaemonConfig;
pub(crate) use remote::attach;

use crate::error::{Error, ErrorKind, Result};
use crate::host::Runtime;
use crate::stats::Stats;
use crate::sys::{self, ParentOnly, Waker, cpu};
use client_table::ClientTable;
use listener::Listener;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::JoinHandle;
use std::time::Duration;

/// Reactors that other processes attach to with [`Mode::Daemon`](crate::Mode::Daemon). The
/// `verbring daemon` command is this, with flags.
///
/// Dropping it cuts the connections and fails its clients' operations with `Detached`.
///
/// ```
/// use verbring::{Client, Config, Daemon, DaemonConfig, Mode, Op};
///
/// # let directory = tempfile::tempdir().unwrap();
/// # let socket = directory.path().join("verbring.sock");
/// let _daemon = Daemon::start(DaemonConfig::new(&socket))?;
/// // In any process of the same user:
/// let mut ring = Client::attach(Mode::Daemon(socket), Config::default())?.ring()?;
/// ring.submit(Op::nop().user_data(7))?;
/// assert_eq!(ring.wait()?.user_data, 7);
/// # Ok::<(), verbring::Error>(())
/// ```
pub struct Daemon(ParentOnly<Serving>);

impl Daemon {
    /// Starts the reactors and listens; clients can attach as soon as it returns. It raises the
    /// process's soft limit on fds to the hard limit.
    pub fn start(mut config: DaemonConfig) -> Result<Self> {
        config.check()?;
        config.reactors.memory.get_or_insert_with(|| sys::physical_memory() / 2);
        let maximum = getrlimit(Resource::Nofile).maximum;
        // If this is refused, fewer clients fit, and the one too many is told why.
        _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let listener = Listener::bind(&config).map_err(|error| about(&config.socket, error))?;
        let house = Arc::new(House {
            runtime: RwLock::new(Some(Runtime::start(config.reactors.clone())?)),
            is_stopping: AtomicBool::new(false),
            client_table: ClientTable::default(),
            stop: Waker::new()?,
            config,
        });
        let served = Arc::clone(&house);
        let thread = spawn("verbring-door", move || listener.serve(&served))?;
        Ok(Self(ParentOnly::new(Serving { house, thread: Some(thread) })))
    }

    /// The counters of every reactor and client.
    pub fn stats(&self) -> Result<Stats> {
        self.0.in_parent()?.house.stats()
    }

    /// The counters of the daemon that listens at `socket`. Root and the daemon's own user see
    /// every client, and other users only their own.
    pub fn stats_at(socket: impl AsRef<Path>) -> Result<Stats> {
        remote::stats(socket.as_ref()).map_err(|error| about(socket.as_ref(), error))
    }

    /// Refuses new clients, drains and closes as [`Runtime::shutdown`] does, and removes the
    /// socket.
    pub fn shutdown(self, timeout: Duration) -> Result<()> {
        let runtime = self.0.in_parent()?.house.take_runtime();
        runtime.map_or(Ok(()), |runtime| runtime.shutdown(timeout))
    }
}

struct Serving {
    house: Arc<House>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Serving {
    fn drop(&mut self) {
        drop(self.house.take_runtime());
        self.house.stop.wake();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("one of the daemon's threads panicked");
        }
    }
}

/// What the daemon's threads share.
struct House {
    config: DaemonConfig,
    /// `None` once the daemon is stopping.
    runtime: RwLock<Option<Runtime>>,
    /// Has those who build a pool under that lock give up. `Relaxed`: it guards no data.
    is_stopping: AtomicBool,
    client_table: ClientTable,
    stop: Waker,
}

impl House {
    fn with_runtime<T>(&self, work: impl FnOnce(&Runtime) -> Result<T>) -> Result<T> {
        match &*self.runtime.read().unwrap_or_else(PoisonError::into_inner) {
            Some(runtime) => work(runtime),
            None => Err(stopping()),
        }
    }

    fn check_running(&self) -> Result<()> {
        if self.is_stopping.load(Relaxed) { Err(stopping()) } else { Ok(()) }
    }

    fn take_runtime(&self) -> Option<Runtime> {
        self.is_stopping.store(true, Relaxed);
        self.runtime.write().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn stats(&self) -> Result<Stats> {
        self.with_runtime(Runtime::stats).map(|stats| self.client_table.name_processes(stats))
    }
}

fn stopping() -> Error {
    Error::new(ErrorKind::Detached, "the daemon is stopping; try again")
}

fn about(socket: &Path, error: Error) -> Error {
    error.about(socket.display())
}

/// A thread that does not inherit its maker's pin.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    sys::spawn(name, || {
        cpu::unpin();
        work();
    })
}
