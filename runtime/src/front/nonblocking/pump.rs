//! The task that sleeps on a shared ring's fd.

use super::Closer;
use crate::front::dispatcher::{IfEmpty, Turn};
use crate::sys::ParentFd;
use crate::{Error, ErrorKind, Idle, Result};
use std::future::poll_fn;
use std::mem;
use std::task::{Context, Poll};
use tokio::io::{Interest, unix::AsyncFd};

/// How long `Idle::Adaptive` polls between other tasks before it sleeps, in nanoseconds: about
/// what a sleep and its wake-up cost.
const SPIN: u64 = 30_000;
/// Letting other tasks run costs a system call, and so as much as a call on shm. So before that, the
/// pump spins for this many turns of about a microsecond.
const SHORT_SPIN: u32 = 3;
/// That keeps other tasks waiting. Each time that it is in vain, twice as many waits go without, up
/// to this many.
const MOST_SKIPPED: u32 = 256;

/// Decides which waits begin with a short spin.
#[derive(Default)]
struct ShortSpin {
    /// The turns that are left of the present one.
    turns: u32,
    /// The waits that go without after a miss, and how many of them are left.
    penalty: u32,
    skips: u32,
}

impl ShortSpin {
    fn start_wait(&mut self) {
        self.turns = if self.skips == 0 { SHORT_SPIN } else { 0 };
        self.skips = self.skips.saturating_sub(1);
    }

    fn note_hit(&mut self) {
        self.penalty /= 2;
    }

    /// Returns whether to spin on.
    fn note_miss(&mut self) -> bool {
        self.turns -= 1;
        if self.turns == 0 {
            self.penalty = (2 * self.penalty + 1).min(MOST_SKIPPED);
            self.skips = self.penalty;
        }
        self.turns != 0
    }
}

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
    let clock = dispatcher.client.clock();
    // Nothing happens in a simulation while this task has the thread.
    let may_spin = spin != 0 && clock.virtual_time.is_none();
    let (mut short_spin, mut quiet_since) = (ShortSpin::default(), None);
    let mut spare_wakers = Vec::new();
    loop {
        let if_empty = match quiet_since {
            _ if short_spin.turns != 0 => IfEmpty::Spin,
            Some(since) if clock.now() - since >= spin => IfEmpty::Arm,
            _ if spin == 0 => IfEmpty::Arm,
            _ => IfEmpty::Return,
        };
        match dispatcher.turn(&waker, if_empty, &mut Vec::new()) {
            Turn::Empty if if_empty == IfEmpty::Spin && short_spin.note_miss() => continue,
            Turn::Empty => {
                quiet_since.get_or_insert_with(|| clock.now());
                tokio::task::yield_now().await;
                continue;
            }
            Turn::Worked => {
                (if_empty == IfEmpty::Spin).then(|| short_spin.note_hit());
                tokio::task::yield_now().await
            }
            Turn::Armed => {
                dispatcher.drop_spare_wakers(&mut spare_wakers);
                if !sleep(&fd).await {
                    return;
                }
            }
            Turn::Ended => break,
        }
        quiet_since = None;
        if may_spin {
            short_spin.start_wait();
        }
    }
    // It may be the client's last owner, whose drop joins threads and waits for peers. In a simulation, another
    // thread would spoil the replay.
    if clock.virtual_time.is_none() {
        dispatcher.close();
        tokio::task::spawn_blocking(|| drop(closer));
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
