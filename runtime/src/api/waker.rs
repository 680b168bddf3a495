//! Waking a ring from another thread.

use super::pool_inner::PoolInner;
use crate::layout::Release;
use std::sync::Arc;

/// Gives a ring a completion from any thread, or from a signal handler, so that one wait serves for
/// the network and for the program's own threads. The ring hears of it through
/// [`Op::wakeups`](crate::Op::wakeups).
///
/// ```
/// use verbring::{Client, Config, Mode, Op};
///
/// let mut ring = Client::attach(Mode::Thread, Config::small())?.ring()?;
/// ring.submit(Op::wakeups().user_data(7))?;
/// let waker = ring.waker();
/// std::thread::spawn(move || waker.wake());
/// assert_eq!(ring.wait()?.user_data, 7);
/// # Ok::<(), verbring::Error>(())
/// ```
#[derive(Clone)]
pub struct RingWaker {
    pub(super) pool: Arc<PoolInner>,
    pub(super) ring: u8,
}

impl RingWaker {
    /// A completion follows, whose reaper sees all that this thread did before. It takes no lock. Once
    /// the ring is dropped, it may wake a later ring of the client for nothing.
    pub fn wake(&self) {
        if self.pool.is_attached() && !self.pool.segment.swap_wake_flag(self.ring, true) {
            self.pool.release(Release::Wake(self.ring));
        }
    }
}
