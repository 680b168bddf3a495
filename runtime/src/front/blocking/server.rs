//! A server whose handlers are threads.

use super::{SharedRing, block_on};
use crate::front::server::{Job, Listener, RESERVED_HANDLERS};
use crate::sys::limits::check_heap;
use crate::sys::{ParentOnly, is_current, lock, spawn, spawn_with_stack, survive};
use crate::{Call, Error, ErrorKind, HandlerResult, Result};
use std::future::poll_fn;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

/// What a C program's own threads usually have.
const HANDLER_STACK: usize = 8 << 20;
const MAX_THREADS: usize = 4096;

/// Accepts every peer, however busy it is, and gives each call and one-way message to a worker
/// thread. It receives from all of its client's connections, so a client has one server at a time.
/// A handler that fails or panics fails its call, and nothing else. It has 8 MiB of stack.
///
/// Dropping it is a [shutdown](Self::shutdown) within `Config::grace`.
///
/// ```
/// use std::time::Duration;
/// use verbring::blocking::{Channel, Server, SharedRing};
/// use verbring::{Client, Config, Mode, Reply};
///
/// let ring = SharedRing::new(&Client::attach(Mode::Embedded, Config::small())?)?;
/// let server = Server::start(&ring, "tcp://127.0.0.1:0", 4, |call| {
///     Ok(Reply::new(&call.header, call.body))
/// })?;
/// let channel = Channel::new(&ring, server.addresses());
/// assert_eq!(&*channel.call(b"ping", None)?.header, b"ping");
/// server.shutdown(Duration::from_secs(10))?;
/// # Ok::<(), verbring::Error>(())
/// ```
pub struct Server(ParentOnly<Threads>);

/// The time to drain for, once that is asked for, and who waits to hear.
type Stop = Mutex<(Option<Duration>, Option<Waker>)>;

struct Threads {
    addresses: String,
    stop: Arc<Stop>,
    /// Why it has stopped of its own accord.
    end: Arc<OnceLock<Error>>,
    receiver: Option<JoinHandle<Result<()>>>,
    workers: Vec<JoinHandle<()>>,
    ring: SharedRing,
}

impl Server {
    /// Listens on a list of addresses, as [`Op::listen`](crate::Op::listen) does, and runs up to
    /// `threads` handlers at once, 1 to 4,096. Further requests wait in order, but four more threads are
    /// kept for those that were forwarded further than all that are running.
    pub fn start(
        ring: &SharedRing,
        addresses: &str,
        threads: usize,
        handler: impl Fn(Call) -> HandlerResult + Send + Sync + 'static,
    ) -> Result<Self> {
        crate::config::within("a server's number of threads", threads, 1..=MAX_THREADS)?;
        check_heap((threads + RESERVED_HANDLERS) * HANDLER_STACK).map_err(|error| {
            error.about(format_args!("the stacks of {threads} threads, 8 MiB each"))
        })?;
        let listener = block_on(Listener::bind(ring.dispatcher(), addresses))?;
        let (addresses, stop) = (listener.addresses.clone(), Arc::<Stop>::default());
        let mut all = Threads {
            addresses,
            stop,
            end: Arc::default(),
            receiver: None,
            workers: Vec::new(),
            ring: ring.clone(),
        };
        // After `all`, so that on an error the workers are told to end before they are joined.
        let (jobs, queue) = mpsc::channel::<Job>();
        let shared = Arc::new((Mutex::new(queue), handler));
        for _ in 0..threads + RESERVED_HANDLERS {
            let shared = Arc::clone(&shared);
            all.workers.push(spawn_with_stack(
                "verbring-worker",
                Some(HANDLER_STACK),
                move || {
                    let next = || lock(&shared.0).recv().ok();
                    std::iter::from_fn(next).for_each(|job| _ = survive(|| job.run(&shared.1)));
                },
            )?);
        }
        let stop = Arc::clone(&all.stop);
        let stopped = poll_fn(move |task| {
            let (timeout, waker) = &mut *lock(&stop);
            *waker = Some(task.waker().clone());
            timeout.map_or(Poll::Pending, Poll::Ready)
        });
        let (end, ring) = (Arc::clone(&all.end), ring.clone());
        let serve = move || {
            // A drain that a handler has begun outlives the `Server`.
            let _ring = ring;
            let outcome = block_on(listener.serve(threads, |job| _ = jobs.send(job), stopped));
            let shut_down = || {
                Error::new(ErrorKind::Closed, "the server's client was shut down; start another")
            };
            end.get_or_init(|| outcome.clone().err().unwrap_or_else(shut_down));
            outcome
        };
        all.receiver = Some(spawn("verbring-server", serve)?);
        Ok(Self(ParentOnly::new(all)))
    }

    /// What it listens on, with any port 0 filled in.
    pub fn addresses(&self) -> &str {
        &self.0.addresses
    }

    /// Fails, with the cause, once it has stopped serving. It never waits.
    pub fn check(&self) -> Result<()> {
        self.0.maker.check()?;
        self.0.end.get().cloned().map_or(Ok(()), Err)
    }

    /// Stops listening, finishes what it has received, and closes its peers' connections. Their later
    /// calls fail as not sent. The client's other connections stay open.
    ///
    /// After `timeout` the connections are cut, and the result is `TimedOut`. The handlers that are
    /// left are then [cancelled](Call::is_cancelled), and still waited for.
    ///
    /// In one of the server's own handlers it begins all that, and returns at once.
    pub fn shutdown(mut self, timeout: Duration) -> Result<()> {
        self.0.maker.check()?;
        self.0.stop(timeout);
        self.0.join()
    }

    /// Serves for ever, or until its listener or its reactor fails.
    pub fn wait(mut self) -> Result<()> {
        self.0.maker.check()?;
        self.0.join()
    }
}

impl Threads {
    fn stop(&self, timeout: Duration) {
        let stop = &mut *lock(&self.stop);
        stop.0.get_or_insert(timeout);
        if let Some(waker) = stop.1.take() {
            waker.wake();
        }
    }

    fn join(&mut self) -> Result<()> {
        if self.workers.iter().any(is_current) {
            return Ok(());
        }
        let panicked =
            |_| Err(Error::new(ErrorKind::Detached, "a server panicked; please report it"));
        let outcome = self.receiver.take().map_or(Ok(()), |it| it.join().unwrap_or_else(panicked));
        self.workers.drain(..).for_each(|worker| _ = worker.join());
        outcome
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop(self.ring.client().config().grace);
        _ = self.join();
    }
}
