//! Blocking calls, channels and servers for worker threads.

mod batch;
mod channel;
mod server;

pub use batch::Batch;
pub use channel::Channel;
pub use server::Server;

use super::dispatcher::{Dispatcher, IfEmpty, Turn};
use crate::memory::PostponedDrops;
use crate::sys::{self, ParentFd, ParentOnly, is_current, spawn, survive};
use crate::{Buffers, Client, Completion, Connection, Op, Pool, Result, SubmitError};
use crossbeam_utils::sync::{Parker, Unparker};
use rustix::event::{PollFd, PollFlags, poll};
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::JoinHandle;

/// A ring that any number of threads use at once. Each sleeps until its own operation is done,
/// and waits its turn when the ring is full. Clones are the same ring.
///
/// It has one thread of its own, which sleeps too, and which keeps an embedded reactor going. An
/// operation's `user_data` serves only to [cancel](Op::cancel) it; its completions have another.
///
/// ```no_run
/// use verbring::{Client, Config, Mode, blocking::SharedRing};
///
/// let ring = SharedRing::new(&Client::attach(Mode::Thread, Config::default())?)?;
/// let connection = ring.connect("shm://echo")?;
/// std::thread::scope(|scope| {
///     for _ in 0..64 {
///         scope.spawn(|| println!("{:?}", ring.call(connection, b"hello", None)));
///     }
/// });
/// # Ok::<(), verbring::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedRing(Arc<ParentOnly<Pumped>>);

struct Pumped {
    dispatcher: Arc<Dispatcher>,
    pump: Option<JoinHandle<()>>,
}

impl SharedRing {
    /// Takes one of the client's rings.
    pub fn new(client: &Client) -> Result<Self> {
        let (dispatcher, ring) = Dispatcher::new(client, false)?;
        let nudge = sys::Waker::new()?;
        let pumped = Arc::clone(&dispatcher);
        let pump = spawn("verbring-pump", move || {
            survive(|| pump(&pumped, &ring, Arc::new(nudge)));
            pumped.close();
        })?;
        Ok(Self(Arc::new(ParentOnly::new(Pumped { dispatcher, pump: Some(pump) }))))
    }

    fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.0.dispatcher
    }

    /// The client that the ring belongs to.
    pub fn client(&self) -> &Client {
        &self.0.dispatcher.client
    }

    /// The client's buffers.
    pub fn pool(&self) -> &Pool {
        self.client().pool()
    }

    /// Runs an operation, and gives its final completion. A connect that
    /// [reconnects](Op::reconnect) gives its first `Connected`, and goes on until it is closed.
    pub fn run(&self, op: Op<'_>) -> Result<Completion, SubmitError> {
        block_on(self.0.dispatcher.run(op))
    }

    /// As [`Self::run`], and hands the completions before the final one, such as a fan-out's
    /// replies, to `each`. They queue without bound while `each` runs, so receive on a
    /// [`Ring`](crate::Ring), which pushes back.
    pub fn run_each(
        &self,
        op: Op<'_>,
        each: impl FnMut(Completion),
    ) -> Result<Completion, SubmitError> {
        block_on(self.0.dispatcher.run_each(op, each))
    }

    /// Runs a plain [`Op::connect`].
    pub fn connect(&self, addresses: &str) -> Result<Connection> {
        block_on(self.0.dispatcher.connect(addresses))
    }

    /// Runs a plain [`Op::call`], and gives its reply. For a timeout, or to get the body back
    /// after an error, use [`Self::run`].
    pub fn call(
        &self,
        connection: Connection,
        header: &[u8],
        body: impl Into<Buffers>,
    ) -> Result<Completion> {
        block_on(self.0.dispatcher.call(connection, header, body.into()))
    }
}

impl Drop for Pumped {
    fn drop(&mut self) {
        self.dispatcher.close();
        // The pump drops the owners of heap buffers, and one may have the last clone.
        _ = self.pump.take().filter(|pump| !is_current(pump)).map(JoinHandle::join);
    }
}

fn pump(dispatcher: &Dispatcher, ring: &ParentFd, nudge: Arc<sys::Waker>) {
    let (waker, mut sleepers) = (Waker::from(Arc::clone(&nudge)), Vec::new());
    loop {
        // The application's destructors come after the wake-ups.
        let postponed = PostponedDrops::start();
        let turn = dispatcher.turn(&waker, IfEmpty::Arm, &mut sleepers);
        sleepers.drain(..).for_each(Waker::wake);
        drop(postponed);
        match turn {
            Turn::Worked | Turn::Empty => {}
            Turn::Armed => wait(&nudge, ring),
            Turn::Ended => return,
        }
    }
}

/// A failed poll costs at most an extra turn.
fn wait(nudge: &sys::Waker, ring: &ParentFd) {
    let fds = [nudge.as_fd(), ring.as_fd()];
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    _ = poll(&mut fds, None);
    if !fds[0].revents().is_empty() {
        nudge.clear();
    }
}

impl Wake for sys::Waker {
    fn wake(self: Arc<Self>) {
        Self::wake(&self);
    }
}

struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    fn sleeper() -> (Waker, Parker) {
        let parker = Parker::new();
        (Arc::new(Unpark(parker.unparker().clone())).into(), parker)
    }
    thread_local!(static SLEEPER: (Waker, Parker) = sleeper());
    let mut future = pin!(future);
    let mut run = |(waker, parker): &(Waker, Parker)| {
        loop {
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => parker.park(),
            }
        }
    };
    // It has gone by the time of `atexit`, and of some other destructors of the thread's.
    SLEEPER.try_with(&mut run).unwrap_or_else(|_| run(&sleeper()))
}
