//! The tasks' channel.

use super::SharedRing;
use crate::front::channel;
use crate::{Buffers, Completion, Connection, Result};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

/// Calls to one server, from any number of tasks. Clones share a connection, which is made when it is
/// first needed and again whenever it is lost.
///
/// A call waits for the connection until its deadline, and then fails with why there is none. One that
/// a draining or lost server never saw goes on the next connection. None is ever sent twice.
/// See [`Server`](super::Server) for an example.
#[derive(Clone)]
pub struct Channel {
    /// Dropped first, while the ring can still close it.
    inner: channel::Channel,
    ring: SharedRing,
}

impl Channel {
    /// Takes a list of addresses, as [`Op::connect`](crate::Op::connect) does. Nothing is dialled until it is used.
    pub fn new(ring: &SharedRing, addresses: &str) -> Self {
        Self {
            inner: channel::Channel::new(ring.dispatcher(), addresses, false),
            ring: ring.clone(),
        }
    }

    /// As [`Self::new`], for a connection over [all of the addresses at once](crate::Op::all_paths).
    pub fn with_all_paths(ring: &SharedRing, addresses: &str) -> Self {
        Self {
            inner: channel::Channel::new(ring.dispatcher(), addresses, true),
            ring: ring.clone(),
        }
    }

    /// The same channel, with a timeout for each operation, its wait for the connection included.
    /// Without one, only that wait is bounded, by `Config::handshake_timeout` for each entry of its list.
    #[must_use = "this channel keeps the timeout that it has"]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        let mut clone = self.clone();
        clone.inner.timeout = timeout.into();
        clone
    }

    /// The ring that it uses.
    pub fn ring(&self) -> &SharedRing {
        &self.ring
    }

    /// Makes a call, and gives its reply. If the server fails it, the error has the server's text.
    pub fn call<'a>(
        &'a self,
        header: &'a [u8],
        body: impl Into<Buffers>,
    ) -> impl Future<Output = Result<Completion>> {
        self.inner.transfer::<true>(header, body.into())
    }

    /// Sends a one-way message, as [`Op::send`](crate::Op::send) does. Those of one task arrive in the order
    /// in which they were first polled, across reconnections too, so a later one may need an earlier one to be polled.
    pub async fn send(&self, header: &[u8], body: impl Into<Buffers>) -> Result<()> {
        let task = BuildHasherDefault::<DefaultHasher>::new().hash_one(tokio::task::try_id());
        self.inner.transfer::<false>(header, body.into()).in_order(task).await.map(drop)
    }

    /// Waits until it is connected, and gives the handle for any other operation. That stays the same
    /// when it reconnects.
    pub async fn connect(&self) -> Result<Connection> {
        self.inner.connect().await
    }

    /// Closes its connection in good order, as dropping the last clone does, and waits for that. Using
    /// it again connects again. The close goes on if this is dropped.
    pub async fn close(&self) -> Result<()> {
        self.inner.close().await
    }
}
