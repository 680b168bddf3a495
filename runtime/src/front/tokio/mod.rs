//! Futures and streams for Tokio, over a client of any [`Mode`](crate::Mode). Needs the cargo
//! feature `tokio`.

mod pump;
mod streams;

use super::dispatcher::Dispatcher;
use crate::{Buffers, Client, Completion, Connection, Op, Pool, Result, SubmitError};
use std::sync::Arc;

pub use streams::{Completions, Requests};

/// A ring that any number of tasks use at once; they wait their turn when it is full. Clones are
/// the same ring. It uses each operation's `user_data` itself.
///
/// Dropping a future cancels its operation. The buffers go home once the peer has let go of them,
/// and a connection that it had made is closed.
///
/// ```
/// use verbring::{Client, Config, Event, Mode, Op, tokio::SharedRing};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> verbring::Result<()> {
/// let ring = SharedRing::new(&Client::attach(Mode::Embedded, Config::default())?)?;
/// let mut requests = ring.serve("tcp://127.0.0.1:0").await?;
/// let (address, server) = (requests.addresses().to_owned(), ring.clone());
/// tokio::spawn(async move {
///     while let Some(received) = requests.next().await {
///         if let Ok(Event::Request(request)) = received.result {
///             _ = server.run(Op::reply(request).header(b"pong")).await;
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

    fn dispatcher(&self) -> &Dispatcher {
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

    /// Runs an operation, and gives its final completion.
    pub async fn run(&self, op: Op<'_>) -> Result<Completion, SubmitError> {
        self.run_each(op, drop).await
    }

    /// As [`Self::run`], and hands the completions before the final one, such as a fan-out's
    /// replies, to `each`. For a listen or receive, use [`Self::stream`].
    pub async fn run_each(
        &self,
        op: Op<'_>,
        each: impl FnMut(Completion),
    ) -> Result<Completion, SubmitError> {
        self.dispatcher().run_each(op, each).await
    }

    /// Runs a plain [`Op::connect`].
    pub async fn connect(&self, addresses: &str) -> Result<Connection> {
        self.dispatcher().connect(addresses).await
    }

    /// Runs a plain [`Op::call`], and gives its reply. To get the body back after an error, use
    /// [`Self::run`].
    pub async fn call(
        &self,
        connection: Connection,
        header: &[u8],
        body: impl Into<Buffers>,
    ) -> Result<Completion> {
        self.dispatcher().call(connection, header, body.into()).await
    }

    /// Starts a multishot operation. It takes a ring of its own, so that a slow reader holds up
    /// its peers and not this ring's other operations.
    pub fn stream(&self, op: Op<'_>) -> Result<Completions> {
        Completions::new(self, op)
    }

    /// Listens, accepts every peer, and receives from all the client's connections. It takes a
    /// ring of its own. To choose among peers, [stream](Self::stream) a listen and a receive.
    pub async fn serve(&self, addresses: &str) -> Result<Requests> {
        Requests::new(self, addresses).await
    }
}
