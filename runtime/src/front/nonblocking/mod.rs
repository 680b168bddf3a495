//! Channels, servers, futures and streams for Tokio, over a client of any [`Mode`](crate::Mode).
//! Needs the cargo feature `nonblocking`.

mod channel;
mod pump;
mod server;
mod streams;

use super::dispatcher::{Dispatcher, succeed};
use crate::{
    Buf, Buffers, Bytes, Client, Completion, Connection, Error, ErrorKind, Op, Pool, Result,
    SharedBuf, Stats, SubmitError,
};
use std::sync::Arc;

pub use channel::Channel;
pub use server::Server;
pub use streams::{Completions, Requests};

/// A ring that any number of tasks use at once; they wait their turn when it is full. Clones are
/// the same ring. An operation's `user_data` serves only to [cancel](Op::cancel) one that is `run`; its
/// completions have another.
///
/// Dropping a future cancels its operation. The buffers go home once the peer has let go of them,
/// and a connection that it had made is closed.
///
/// ```
/// use verbring::{Client, Config, Event, Mode, Op, nonblocking::SharedRing};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> verbring::Result<()> {
/// let ring = SharedRing::new(&Client::attach(Mode::Embedded, Config::default())?)?;
/// let mut requests = ring.serve("tcp://127.0.0.1:0").await?;
/// let (address, server) = (requests.addresses().to_owned(), ring.clone());
/// tokio::spawn(async move {
///     while let Some(received) = requests.next().await {
///         if let Ok(Event::Request(request)) = received.result {
///             // A reply may wait for its caller, who must not hold up the others.
///             _ = server.answer(Op::reply(request).header(b"pong"));
///         }
///     }
/// });
///
/// let connection = ring.connect(&address).await?;
/// assert_eq!(&*ring.call(connection, b"ping", None).await?.header, b"pong");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct SharedRing(Arc<Closer>);

/// The handles share one and the pump has another: whichever goes first ends both.
struct Closer(Arc<Dispatcher>);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl SharedRing {
    /// Takes one of the client's rings, and spawns the task that reaps it and keeps an embedded
    /// reactor going. Once that task's runtime has stopped, operations fail with `Detached`.
    ///
    /// # Panics
    ///
    /// As Tokio's own sockets do, in a runtime that was built without `enable_io`.
    pub fn new(client: &Client) -> Result<Self> {
        let (dispatcher, fd) = Dispatcher::new(client, true)?;
        let fd = pump::watch(fd)?;
        tokio::spawn(pump::pump(Closer(Arc::clone(&dispatcher)), fd));
        Ok(Self(Arc::new(Closer(dispatcher))))
    }

    fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.0.0
    }

    /// The client that the ring belongs to.
    pub fn client(&self) -> &Client {
        &self.dispatcher().client
    }

    /// The client's buffers.
    pub fn pool(&self) -> &Pool {
        self.client().pool()
    }

    /// A buffer of `len` bytes, in its turn once there is room: see [`Op::alloc`].
    pub async fn alloc(&self, len: usize) -> Result<Buf> {
        self.await_buffer(Op::alloc(len)).await
    }

    /// As [`Self::alloc`], but it may use the room that is kept for replies.
    pub async fn alloc_reply(&self, len: usize) -> Result<Buf> {
        self.await_buffer(Op::alloc_reply(len)).await
    }

    async fn await_buffer(&self, op: Op<'_>) -> Result<Buf> {
        succeed(self.run(op).await?)?.body.ok_or(ErrorKind::Protocol.into())
    }

    /// As [`Pool::share`], but bytes that have to be copied wait for room.
    pub async fn share(&self, bytes: &Bytes) -> Result<SharedBuf> {
        if let Some(shared) = self.pool().find(bytes) {
            return Ok(shared);
        }
        let mut copy = self.alloc(bytes.len()).await?;
        copy.copy_from_slice(bytes);
        Ok(copy.share())
    }

    /// As [`Client::stats`], without holding this thread up.
    pub async fn stats(&self) -> Result<Stats> {
        let client = self.client().clone();
        // A simulation's reactor is on this very thread, and another would spoil its replay.
        if client.clock().virtual_time.is_some() {
            return client.stats();
        }
        let stopped =
            |_| Error::new(ErrorKind::Detached, "the Tokio runtime is stopping; use another");
        tokio::task::spawn_blocking(move || client.stats()).await.map_err(stopped)?
    }

    /// Runs an operation, and gives its final completion. A connect that
    /// [reconnects](Op::reconnect) gives its first `Connected`, and goes on until it is closed.
    pub fn run<'a>(&'a self, op: Op<'a>) -> impl Future<Output = Result<Completion, SubmitError>> {
        let unstarted = Unstarted(self.dispatcher(), Some(op));
        async move { self.dispatcher().run(unstarted.start()).await }
    }

    /// Starts a reply, `fail` or `decline`, and does not wait for it. If it fails, now or later, so does its peer's
    /// operation, after `Exhausted` too.
    pub fn answer(&self, op: Op<'_>) -> Result<(), SubmitError> {
        if !op.is_last_word() {
            let detail = "only a reply, `fail` or `decline` needs no completion; use `run`";
            return Err(op.refuse(Error::new(ErrorKind::InvalidInput, detail)));
        }
        let retraction = op.retraction();
        self.dispatcher().forget(op).inspect_err(|refused| {
            // The ring tells the peer of any other cause itself.
            let untold = retraction.filter(|_| refused.error.kind() == ErrorKind::Exhausted);
            _ = untold.map(|op| self.dispatcher().forget(op));
        })
    }

    /// As [`Self::run`], and hands the completions before the final one, such as a fan-out's
    /// replies, to `each`. For a listen or receive, use [`Self::stream`].
    pub fn run_each<'a>(
        &'a self,
        op: Op<'a>,
        each: impl FnMut(Completion),
    ) -> impl Future<Output = Result<Completion, SubmitError>> {
        let unstarted = Unstarted(self.dispatcher(), Some(op));
        async move { self.dispatcher().run_each(unstarted.start(), each).await }
    }

    /// Runs a plain [`Op::connect`].
    pub async fn connect(&self, addresses: &str) -> Result<Connection> {
        self.dispatcher().connect(addresses).await
    }

    /// Runs a plain [`Op::call`], and gives its reply. To get the body back after an error, use
    /// [`Self::run`].
    pub fn call<'a>(
        &'a self,
        connection: Connection,
        header: &'a [u8],
        body: impl Into<Buffers>,
    ) -> impl Future<Output = Result<Completion>> {
        self.dispatcher().call(connection, header, body.into())
    }

    /// Starts a multishot operation. It takes a ring of its own, so that a slow reader holds up
    /// its peers and not this ring's other operations. A fan-out runs on this ring.
    pub fn stream(&self, op: Op<'_>) -> Result<Completions> {
        Completions::new(self, op)
    }

    /// Listens, accepts every peer, and receives from all the client's connections. It takes a
    /// ring of its own. A [`Server`] does the rest too. To choose among peers, [stream](Self::stream) a listen and a receive.
    pub async fn serve(&self, addresses: &str) -> Result<Requests> {
        Requests::new(self, addresses).await
    }
}

/// The operation of a future that has yet to be polled. `select!` may drop such a future, and a peer
/// that waits for an answer must still hear.
struct Unstarted<'a>(&'a Dispatcher, Option<Op<'a>>);

impl<'a> Unstarted<'a> {
    fn start(mut self) -> Op<'a> {
        self.1.take().expect("only this takes it")
    }
}

impl Drop for Unstarted<'_> {
    fn drop(&mut self) {
        // As after one poll: it starts, and dropping its claim cancels it.
        drop(self.1.take().filter(Op::is_answer).map(|op| self.0.start_for_outcome(op, true)));
    }
}
