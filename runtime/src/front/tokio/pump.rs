//! The task that sleeps on a shared ring's fd.

use super::Closer;
use crate::front::dispatcher::Turn;
use crate::sys::ParentFd;
use crate::{Error, ErrorKind, Idle, Result};
use std::future::poll_fn;
use std::mem;
use std::task::{Context, Poll};
use tokio::io::{Interest, unix::AsyncFd};

/// How long `Idle::Adaptive` polls between other tasks before it sleeps, in nanoseconds: about
/// what a sleep and its wake-up cost.
const SPIN: u64 = 30_000;

pub(super) fn watch(fd: ParentFd) -> Result<AsyncFd<ParentFd>> {
    if tokio::runtime::Handle::try_current().is_err() {
        let detail = "there is no Tokio runtime on this thread; call this from inside one";
        return Err(Error::new(ErrorKind::InvalidInput, detail));
    }
    // SAFETY: it owns the fd, which so stays open and the same.
    unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }
        .map_err(|cause| Error::system("add a ring to Tokio's poller", cause))
}

/// Takes the fd's edge, which has to come before the look at the ring that it prompts. `false`
/// means that the runtime is stopping.
pub(super) fn poll_edge(fd: &AsyncFd<ParentFd>, task: &mut Context<'_>) -> Poll<bool> {
    fd.poll_read_ready(task).map(|edge| edge.map(|mut edge| edge.clear_ready()).is_ok())
}

pub(super) async fn pump(closer: Closer, fd: AsyncFd<ParentFd>) {
    let dispatcher = &closer.0;
    let waker = poll_fn(|task| Poll::Ready(task.waker().clone())).await;
    let spin = match dispatcher.client.config().idle {
        Idle::Busy => u64::MAX,
        Idle::Adaptive => SPIN,
        Idle::Sleep => 0,
    };
    let mut quiet_since = dispatcher.client.now();
    loop {
        let turn = dispatcher.turn(&waker, dispatcher.client.now() - quiet_since < spin);
        match turn {
            Turn::Worked | Turn::Empty => tokio::task::yield_now().await,
            Turn::Armed if sleep(&fd).await => {}
            Turn::Armed | Turn::Ended => return,
        }
        if turn != Turn::Empty {
            quiet_since = dispatcher.client.now();
        }
    }
}

/// Until the fd is readable, or the task is woken for any other reason.
async fn sleep(fd: &AsyncFd<ParentFd>) -> bool {
    let mut has_slept = false;
    poll_fn(|task| match poll_edge(fd, task) {
        Poll::Pending if mem::replace(&mut has_slept, true) => Poll::Ready(true),
        edge => edge,
    })
    .await
}
