//! A reactor that its one client's rings drive.

use super::admission::{Port, await_stats};
use super::context::{Context, Core};
use crate::api::{Client, Driver, Host};
use crate::config::Config;
use crate::control::Request;
use crate::error::Result;
use crate::memory::{FdKind, Mapping, MemoryId};
use crate::reactor::Reactor;
use crate::stats::Stats;
use crate::sys::{ParentOnly, Poller};
use crossbeam_utils::CachePadded;
use std::cell::UnsafeCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A ring claims the reactor for one poll. Nobody waits for a claim: a ring that fails to get it
/// signals the reactor as it would one on another thread.
struct Embedded {
    /// Padded, so that a ring which fails to get it takes no line that the driver is using.
    is_claimed: CachePadded<AtomicBool>,
    /// `None` after a poll panicked.
    core: UnsafeCell<Option<ParentOnly<Core>>>,
    poller: Arc<Poller>,
}

// SAFETY: the core is `Send`, and is reached only under the claim.
unsafe impl Sync for Embedded where Core: Send {}

struct Claim<'a> {
    embedded: &'a Embedded,
    has_finished: bool,
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_finished {
            // SAFETY: this is the claim. Dropping the reactor fails its operations.
            unsafe { *self.embedded.core.get() = None }
        }
        // Release: pairs with the next claim.
        self.embedded.is_claimed.store(false, Release);
    }
}

impl Embedded {
    #[inline]
    fn drive(&self, work: impl FnOnce(&mut Reactor) -> bool) -> Option<bool> {
        // Acquire: sees all that the last driver did.
        if self.is_claimed.swap(true, Acquire) {
            return None;
        }
        let mut claim = Claim { embedded: self, has_finished: false };
        // SAFETY: the claim makes this the only reference.
        let outcome = unsafe { &mut *self.core.get() }.as_mut().map(|core| {
            let reactor = &mut core.reactor;
            let was_armed = reactor.is_armed;
            let outcome = work(reactor);
            if was_armed && !reactor.is_armed {
                // They sleep on an fd that no longer tells of work, and this thread may leave.
                reactor.clients().for_each(|client| client.wake_all_rings());
            }
            outcome
        });
        claim.has_finished = true;
        outcome
    }
}

impl Driver for Embedded {
    fn poll(&self, ring: u8, tries: u32) -> Option<bool> {
        self.drive(|reactor| reactor.poll(Some(ring), tries) && !reactor.is_dozing())
    }

    fn arm(&self) -> bool {
        self.drive(Reactor::arm) == Some(true)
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
    fn offer_memory(
        &self,
        id: MemoryId,
        fd: Option<(BorrowedFd<'_>, FdKind)>,
        memory: &Arc<Mapping>,
    ) -> Result<bool> {
        self.port.offer_memory(id, fd, memory)
    }

    fn stats(&self) -> Result<Stats> {
        let poll = || {
            _ = self.embedded.drive(|reactor| reactor.poll(None, 1));
            None
        };
        Ok(Stats { reactors: vec![await_stats(&self.port.ask_for_stats(), poll)?] })
    }

    fn driver(&self) -> Option<Arc<dyn Driver>> {
        Some(Arc::clone(&self.embedded) as Arc<dyn Driver>)
    }
}

impl Context {
    pub(crate) fn into_client(self, config: Config) -> Result<Client> {
        let admission = self.attacher().admit(config, None)?;
        self.attacher().control.send(Request::Pulse(Arc::clone(&admission.port.member)));
        let mut core = ParentOnly::new(self.into_core());
        core.reactor.read_mail();
        let poller = Arc::clone(core.reactor.poller());
        let embedded =
            Embedded { is_claimed: CachePadded::default(), core: Some(core).into(), poller };
        Client::new(
            admission.attached,
            Box::new(EmbeddedHost { port: admission.port, embedded: Arc::new(embedded) }),
        )
    }
}
