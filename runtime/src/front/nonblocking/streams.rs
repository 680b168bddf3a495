//! Multishot operations as streams. Nothing is buffered here: what a stream has not given yet is
//! still in its ring, where it holds the sender back.

use super::SharedRing;
use super::pump::{poll_edge, watch};
use crate::front::dispatcher::{Claim, Dispatcher, cut_short, duplicate_fd};
use crate::front::operations::Role;
use crate::front::scope::Scope;
use crate::front::server::explain_receive;
use crate::sys::ParentFd;
use crate::{Completion, ErrorKind, Event, Op, Result, Ring};
use futures_core::Stream;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::unix::AsyncFd;
use tokio::task::coop;

/// The completions of one operation, up to and including its final one. Dropping the stream
/// cancels the operation.
pub struct Completions(Source);

enum Source {
    Own(Box<OwnRing>),
    /// A fan-out has few completions, and its late calls need a ring that outlives the stream.
    Shared {
        claim: Claim<Arc<Dispatcher>>,
        user_data: u64,
        _shared: SharedRing,
    },
}

impl Completions {
    pub(super) fn new(shared: &SharedRing, op: Op<'_>) -> Result<Self> {
        if op.replicas().is_empty() {
            let (level, timeout) = Scope::bounds(shared.client().clock());
            let ring = OwnRing::new(shared, op.bounded(level, timeout))?;
            return Ok(Self(Source::Own(Box::new(ring))));
        }
        let user_data = op.label();
        let claim = Dispatcher::submit(Arc::clone(shared.dispatcher()), op, Role::Plain)?;
        Ok(Self(Source::Shared { claim, user_data, _shared: shared.clone() }))
    }

    /// The next completion. Dropping this future loses none.
    pub async fn next(&mut self) -> Option<Completion> {
        poll_fn(|task| Pin::new(&mut *self).poll_next(task)).await
    }
}

impl Stream for Completions {
    type Item = Completion;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Completion>> {
        match &mut self.get_mut().0 {
            Source::Own(ring) => ring.poll_completion(task),
            Source::Shared { claim, .. } if claim.has_ended() => Poll::Ready(None),
            Source::Shared { claim, user_data, .. } => {
                let mut completion = ready!(claim.poll_completion(task.waker()));
                completion.user_data = *user_data;
                Poll::Ready(Some(completion))
            }
        }
    }
}

/// A ring for one operation.
struct OwnRing {
    fd: AsyncFd<ParentFd>,
    ring: Ring,
    /// The operation's, until the runtime that watches `fd` has stopped.
    user_data: Option<u64>,
    /// Its pump keeps an embedded reactor going while the stream is not being read.
    _shared: SharedRing,
}

impl OwnRing {
    fn new(shared: &SharedRing, op: Op<'_>) -> Result<Self> {
        let mut ring = shared.client().ring()?;
        let fd = watch(duplicate_fd(&ring)?)?;
        let user_data = Some(op.label());
        ring.submit(op)?;
        Ok(Self { fd, ring, user_data, _shared: shared.clone() })
    }

    fn poll_completion(&mut self, task: &mut Context<'_>) -> Poll<Option<Completion>> {
        while let Some(user_data) = self.user_data.filter(|_| self.ring.in_flight() > 0) {
            ready!(coop::poll_proceed(task)).made_progress();
            if let Some(completion) = self.ring.complete() {
                return Poll::Ready(Some(completion));
            }
            if self.ring.arm() && !ready!(poll_edge(&self.fd, task)) {
                self.user_data = None;
                return Poll::Ready(Some(Completion::bare(user_data, cut_short().result)));
            }
        }
        Poll::Ready(None)
    }
}

const PROBE: u64 = 1;

/// What a server's peers send: a `Request`, a `Message` or `Disconnected` in each completion. If
/// the listen or the receive ends, its final completion comes too. Peers are accepted however
/// slowly the stream is read. Dropping it stops listening and receiving, and closes no connection.
pub struct Requests {
    /// On the shared ring, so that no request stands before a peer that wants in.
    listen: Option<Claim<Arc<Dispatcher>>>,
    receive: OwnRing,
    /// What came from that while it was being started.
    first: Option<Completion>,
    addresses: String,
}

impl Requests {
    pub(super) async fn new(shared: &SharedRing, addresses: &str) -> Result<Self> {
        let (dispatcher, role) = (Arc::clone(shared.dispatcher()), Role::Accepts(Arc::default()));
        let mut listen =
            Dispatcher::submit(dispatcher, Op::listen(addresses).within_level(u8::MAX), role)?;
        let first = poll_fn(|task| listen.poll_completion(task.waker())).await;
        let Event::Listening(addresses) = first.result? else {
            return Err(ErrorKind::Protocol.into());
        };
        // A receive says nothing unless it fails. If it has, that comes before the nop.
        let mut receive = OwnRing::new(shared, Op::receive())?;
        receive.ring.submit(Op::nop().user_data(PROBE).within_level(u8::MAX))?;
        match poll_fn(|task| receive.poll_completion(task)).await {
            Some(Completion { result: Err(error), .. }) => Err(explain_receive(error)),
            first => Ok(Self { listen: Some(listen), receive, first, addresses }),
        }
    }

    /// What it listens on, with any port 0 filled in.
    pub fn addresses(&self) -> &str {
        &self.addresses
    }

    /// The next thing that a peer sent. Dropping this future loses none.
    pub async fn next(&mut self) -> Option<Completion> {
        poll_fn(|task| Pin::new(&mut *self).poll_next(task)).await
    }
}

impl Drop for Requests {
    /// The ring refuses only the calls that it still holds.
    fn drop(&mut self) {
        if let Some(Completion { result: Ok(Event::Request(request)), .. }) = self.first {
            let refusal = Op::turn_away(request, ErrorKind::Cancelled);
            _ = self.receive.ring.submit(refusal);
        }
    }
}

impl Stream for Requests {
    type Item = Completion;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Completion>> {
        let received = loop {
            let first = self.first.take().map(|first| Poll::Ready(Some(first)));
            match first.unwrap_or_else(|| self.receive.poll_completion(task)) {
                Poll::Ready(Some(done)) if done.user_data == PROBE => {}
                received => break received,
            }
        };
        let (Poll::Pending | Poll::Ready(None), Some(listen)) = (&received, &mut self.listen)
        else {
            return received;
        };
        let last = ready!(listen.poll_completion(task.waker()));
        self.listen = None;
        Poll::Ready(Some(last))
    }
}
