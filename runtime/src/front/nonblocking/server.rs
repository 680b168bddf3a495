//! A server whose handlers are tasks.

use super::SharedRing;
use crate::front::server::{Job, Listener};
use crate::{Call, HandlerResult, Result};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

/// Accepts every peer, however busy it is, and runs a task for each call and one-way message. It
/// receives from all of its client's connections, so a client has one server at a time.
///
/// ```
/// use verbring::nonblocking::{Channel, Server, SharedRing};
/// use verbring::{Call, Client, Config, Mode, Reply};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> verbring::Result<()> {
/// let ring = SharedRing::new(&Client::attach(Mode::Embedded, Config::small())?)?;
/// let server = Server::bind(&ring, "tcp://127.0.0.1:0").await?.concurrency(64);
/// let channel = Channel::new(&ring, server.addresses());
///
/// let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
/// let echo = async |call: Call| Ok(Reply::new(&call.header, call.body));
/// let serving = tokio::spawn(server.run(echo, stopped));
///
/// assert_eq!(&*channel.call(b"ping", None).await?.header, b"ping");
/// drop(stop);
/// serving.await.unwrap()
/// # }
/// ```
pub struct Server {
    listener: Listener,
    concurrency: usize,
    drain_timeout: Duration,
    ring: SharedRing,
}

impl Server {
    /// Listens on a list of addresses, as [`Op::listen`](crate::Op::listen) does. Peers are accepted
    /// from now on, and their calls wait for [`Self::run`].
    pub async fn bind(ring: &SharedRing, addresses: &str) -> Result<Self> {
        let listener = Listener::bind(ring.dispatcher(), addresses).await?;
        let drain_timeout = ring.client().config().grace;
        Ok(Self { listener, concurrency: 1024, drain_timeout, ring: ring.clone() })
    }

    /// What it listens on, with any port 0 filled in.
    pub fn addresses(&self) -> &str {
        &self.listener.addresses
    }

    /// The most handlers at once; 1,024 by default. Further requests wait in order, but one that was
    /// forwarded further than all that are running starts anyway: that adds at most four.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// How long draining may take; `Config::grace` by default.
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// Serves until `shutdown` completes, and then drains: it stops listening, finishes what it has
    /// received, and closes its peers' connections. Their later calls fail as not sent. The client's
    /// other connections stay open.
    ///
    /// A handler that fails or panics fails its call, and nothing else. If draining takes too long, or
    /// this future is dropped, the handlers that are left are aborted.
    pub async fn run<F>(
        self,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
        shutdown: impl Future,
    ) -> Result<()>
    where
        F: Future<Output = HandlerResult> + Send + 'static,
    {
        // Dropped last, so that the others can still tell their peers.
        let _ring = self.ring;
        let (handler, mut tasks) = (Arc::new(handler), JoinSet::new());
        let spawn = |job: Job| {
            while tasks.try_join_next().is_some() {}
            let handler = Arc::clone(&handler);
            tasks.spawn(job.run_async(move |call| handler(call)));
        };
        let shutdown = async {
            shutdown.await;
            self.drain_timeout
        };
        self.listener.serve(self.concurrency, spawn, shutdown).await
    }
}
