//! A reactor that its one client's rings drive.

use super::admission::{Port, STATS_PATIENCE};
use super::context::Context;
use crate::api::{Client, Driver, Host};
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::memory::{Mapping, MemoryId};
use crate::stats::Stats;
use crate::sys::Poller;
use std::cell::UnsafeCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

/// A ring claims the reactor for one poll. Nobody waits for a claim: a ring that fails to get it
/// signals the reactor as it would one on another thread.
struct Embedded {
    is_claimed: AtomicBool,
    /// `None` after a poll panicked.
    context: UnsafeCell<Option<Context>>,
    poller: Arc<Poller>,
}

// SAFETY: the context is `Send`, and is reached only under the claim.
unsafe impl Sync for Embedded where Context: Send {}

struct Claim<'a> {
    embedded: &'a Embedded,
    has_finished: bool,
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_finished {
            // SAFETY: this is the claim. Dropping the context fails its operations.
            unsafe { *self.embedded.context.get() = None }
        }
        // Release: pairs with the next claim.
        self.embedded.is_claimed.store(false, Release);
    }
}

impl Embedded {
    #[inline]
    fn drive(&self, work: impl FnOnce(&mut Context) -> bool) -> Option<bool> {
        // Acquire: sees all that the last driver did.
        if self.is_claimed.swap(true, Acquire) {
            return None;
        }
        let mut claim = Claim { embedded: self, has_finished: false };
        // SAFETY: the claim makes this the only reference.
        let outcome = unsafe { &mut *self.context.get() }.as_mut().map(|context| {
            let was_armed = context.reactor().is_armed;
            let outcome = work(context);
            if was_armed && !context.reactor().is_armed {
                // They sleep on an fd that no longer tells of work, and this thread may leave.
                context.reactor().clients().for_each(|client| client.wake_all_rings());
            }
            outcome
        });
        claim.has_finished = true;
        outcome
    }
}

impl Driver for Embedded {
    fn poll(&self, ring: u8, tries: u32) -> Option<bool> {
        self.drive(|context| context.reactor().poll(Some(ring), tries))
    }

    fn arm(&self) -> bool {
        self.drive(Context::arm) == Some(true)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

struct EmbeddedHost {
    port: Port,
    embedded: Arc<Embedded>,
}

impl Host for EmbeddedHost {
    fn offer_memory(&self, id: MemoryId, fd: BorrowedFd<'_>, memory: &Arc<Mapping>) -> Result<()> {
        self.port.offer_memory(id, fd, memory)
    }

    fn stats(&self) -> Result<Stats> {
        let (answer, asked) = (self.port.ask_for_stats(), Instant::now());
        while asked.elapsed() < STATS_PATIENCE {
            self.embedded.drive(Context::poll);
            match answer.try_recv() {
                Ok(reactor) => return Ok(Stats { reactors: vec![reactor] }),
                Err(_) => std::thread::yield_now(),
            }
        }
        Err(ErrorKind::Detached.into())
    }

    fn driver(&self) -> Option<Arc<dyn Driver>> {
        Some(Arc::clone(&self.embedded) as Arc<dyn Driver>)
    }
}

impl Context {
    pub(crate) fn into_client(mut self, config: Config) -> Result<Client> {
        let admission = self.attacher().admit(config, None)?;
        self.reactor().read_mail();
        let poller = Arc::clone(self.reactor().poller());
        let embedded =
            Embedded { is_claimed: AtomicBool::new(false), context: Some(self).into(), poller };
        Client::new(
            admission.attached,
            Box::new(EmbeddedHost { port: admission.port, embedded: Arc::new(embedded) }),
        )
    }
}
