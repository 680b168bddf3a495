//! An application's attachment to a context.

use super::describe::is_in_shared_memory;
use super::handles::{Connection, Request};
use super::memory::{Added, MemoryIds, TakenId};
use super::pool::Pool;
use super::pool_inner::PoolInner;
use super::ring::Ring;
use super::ring_state::RingState;
use super::slots::Slot;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::ConnectionInfo;
use crate::layout::{InfoTable, Record, Segment};
use crate::memory::{
    FdKind, Hints, MAX_MEMORIES, Mapping, MemoryId, POOL, PostponedDrops, Retained, Sleeper,
};
use crate::stats::Stats;
use crate::sys::limits::check_heap;
use crate::sys::{Clock, Doorbell, ParentOnly, lock};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

/// What a reactor gives a client that attaches.
pub(crate) struct Attached {
    pub config: Config,
    pub segment: Segment,
    pub pool: Arc<Mapping>,
    pub hints: Hints,
    /// One for each ring. Hanging up the first detaches.
    pub doorbells: Vec<Doorbell>,
    pub clock: Clock,
    /// See `PoolInner::pulse`.
    pub pulse: Arc<AtomicBool>,
    /// `None` unless the reactor is in this process, and so takes addresses.
    pub retained: Option<Retained>,
}

/// The way to a client's reactor for the few things that do not fit a ring.
pub(crate) trait Host: Send + Sync {
    /// Leaves memory where the `AddMemory` entry that follows will find it. Returns whether the reactor
    /// can reach it.
    fn offer_memory(
        &self,
        id: MemoryId,
        fd: Option<(BorrowedFd<'_>, FdKind)>,
        memory: &Arc<Mapping>,
    ) -> Result<bool>;

    /// For a reactor in another process, which keeps what it is offered: how to take an offer back.
    fn withdrawal(&self, _id: MemoryId) -> Option<Withdrawal> {
        None
    }

    fn stats(&self) -> Result<Stats>;

    /// For a reactor in another process, after the client has hung up. Returns whether it has let go of
    /// the client's memory in good time.
    fn await_release(&self) -> bool {
        true
    }

    /// For a reactor that the client's own rings drive.
    fn driver(&self) -> Option<Arc<dyn Driver>> {
        None
    }
}

pub(crate) type Withdrawal = Box<dyn FnOnce() + Send>;

/// A reactor with no thread of its own.
pub(crate) trait Driver: Send + Sync {
    /// Polls the reactor, up to `tries` times, on behalf of a ring, which needs no waking before or
    /// after. Returns whether there was work that more may follow, or `None` if another thread is driving.
    fn poll(&self, ring: u8, tries: u32) -> Option<bool>;

    /// Returns whether it is safe to sleep until the fd is readable.
    fn arm(&self) -> bool;

    fn fd(&self) -> BorrowedFd<'_>;
}

#[derive(Default)]
struct IdleRings {
    /// Those that have been used, and have no `Ring` now.
    states: Vec<RingState>,
    /// How many were ever made.
    made: usize,
}

/// What a client's handles, pools and rings share. Dropping it detaches.
pub(super) struct Shared {
    pub config: Config,
    pub pool: Arc<PoolInner>,
    idle: Mutex<IdleRings>,
    /// Whether an idle one still holds buffers. Only a hint: the lock guards the states.
    has_orphans: AtomicBool,
    memory_ids: Arc<MemoryIds>,
    retained: Option<Retained>,
    copies_warning: Once,
    pub info: InfoTable,
    pub host: ParentOnly<Box<dyn Host>>,
}

impl Shared {
    #[inline]
    pub(super) fn is_attached(&self) -> bool {
        self.pool.is_attached()
    }

    #[inline]
    pub(super) fn check_attached(&self) -> Result<()> {
        if self.is_attached() { Ok(()) } else { Err(ErrorKind::Detached.into()) }
    }

    pub(super) fn retire(&self, state: RingState) {
        let _postponed = PostponedDrops::start();
        let mut idle = lock(&self.idle);
        idle.states.push(state);
        // Before the look at its queue, so that whoever is woken for a later completion looks too.
        self.has_orphans.store(true, SeqCst);
        self.reap_orphans(&mut idle.states);
    }

    /// Never waits, since polling comes here: whoever has the lock leaves the flag for next time.
    #[inline]
    pub(super) fn reap_dropped_rings(&self) {
        if self.has_orphans.load(Relaxed)
            && let _postponed = PostponedDrops::start()
            && let Ok(mut idle) = self.idle.try_lock()
        {
            self.reap_orphans(&mut idle.states);
        }
    }

    /// As [`Self::reap_dropped_rings`], for a thread that has no next time.
    pub(super) fn reap_dropped_rings_before_sleep(&self) {
        if self.has_orphans.load(SeqCst) {
            let _postponed = PostponedDrops::start();
            self.reap_orphans(&mut lock(&self.idle).states);
        }
    }

    #[cold]
    fn reap_orphans(&self, states: &mut [RingState]) {
        for state in states.iter_mut().filter(|state| state.slots.taken() > 0) {
            state.application_sleeps.raise_for(Sleeper::Others);
            state.discard_completions();
        }
        self.has_orphans.store(states.iter().any(|state| state.slots.taken() > 0), Relaxed);
    }

    pub(super) fn take_memory_id(&self) -> Result<TakenId> {
        let take_lowest = |taken: u64| Some(taken | taken.checked_add(1)?);
        let taken =
            self.memory_ids.0.fetch_update(Relaxed, Relaxed, take_lowest).map_err(|_| {
                let detail = format!(
                    "a client can add {} memories; remove one, and drop its handle and slices",
                    MAX_MEMORIES - 1
                );
                Error::new(ErrorKind::LimitReached, detail)
            })?;
        let (id, ids) = (taken.trailing_ones() as MemoryId, Arc::clone(&self.memory_ids));
        Ok(TakenId { id, ids, forgotten: AtomicBool::new(true), withdrawal: Mutex::default() })
    }

    /// It fails only for an `fd`.
    pub(super) fn offer_memory(
        &self,
        mut name: TakenId,
        fd: Option<(BorrowedFd<'_>, FdKind)>,
        mapping: Mapping,
    ) -> Result<Arc<Added>> {
        let mapping = Arc::new(mapping);
        let is_reachable = self.host.offer_memory(name.id, fd, &mapping)?;
        match is_reachable {
            true => name.withdrawal = self.host.withdrawal(name.id).into(),
            false => self.warn_of_copies(),
        }
        *name.forgotten.get_mut() = false;
        let (pool, removed) = (Arc::downgrade(&self.pool), AtomicBool::new(false));
        let (is_gone, access) = Default::default();
        Ok(Arc::new(Added { name, mapping, pool, is_reachable, removed, is_gone, access }))
    }

    pub(super) fn warn_of_copies(&self) {
        self.copies_warning.call_once_force(|_| {
            tracing::warn!(
                "the daemon cannot reach the application's own memory, so that is copied through the pool; \
                 allocate from the pool, add a memfd, or see the daemon's `--trust-files`"
            )
        });
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.pool.fork_guard.is_parent() {
            let IdleRings { states, .. } =
                self.idle.get_mut().unwrap_or_else(PoisonError::into_inner);
            let in_use = states.iter_mut().flat_map(|state| state.slots.take_heap_buffers());
            let mut in_use = Vec::from_iter(in_use);
            if let Some(retained) = &self.retained {
                lock(retained).extend(in_use.drain(..).map(|it| Box::new(it) as Box<dyn Send>));
            }
            // Buffers that were in flight are about to lose their slots: see `is_exclusive`.
            self.pool.segment.set_stopped();
            self.pool.doorbells[0].hang_up();
            // An owner whose bytes lie in shared memory would use them again under a daemon.
            let mut parts = in_use.iter().flat_map(|buffers| buffers.parts());
            if parts.any(|part| is_in_shared_memory(&self.pool, part)) && !self.host.await_release()
            {
                tracing::warn!(
                    "the daemon has not let go of some buffers, so they are never dropped"
                );
                std::mem::forget(in_use);
            }
        }
    }
}

/// An application's attachment to a reactor: a pool, rings, and connections that any of its rings
/// may use. Clones are the same client.
///
/// It detaches, cutting its connections, when the last clone, [`Pool`] and [`Ring`] are dropped;
/// [`Op::shutdown`](crate::Op::shutdown) closes them in good order first.
#[derive(Clone)]
pub struct Client(pub(super) Pool);

impl Client {
    pub(crate) fn new(attached: Attached, host: Box<dyn Host>) -> Result<Self> {
        Ok(Self(Pool(Arc::new(Shared {
            config: attached.config.clone(),
            retained: attached.retained.clone(),
            copies_warning: Once::new(),
            info: attached.segment.info_table(),
            pool: Arc::new(PoolInner::new(attached)?),
            idle: Mutex::default(),
            has_orphans: AtomicBool::new(false),
            memory_ids: Arc::new(MemoryIds(AtomicU64::new(1 << POOL))),
            host: ParentOnly::new(host),
        }))))
    }

    #[inline(always)]
    pub(super) fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// A ring for one thread at a time; a client has at most `Config::max_rings`.
    pub fn ring(&self) -> Result<Ring> {
        let shared = self.shared();
        shared.check_attached()?;
        shared.reap_dropped_rings();
        let mut idle = lock(&shared.idle);
        let IdleRings { states, made } = &mut *idle;
        let emptiest = (0..states.len()).min_by_key(|&at| states[at].slots.taken());
        let can_make = *made < shared.config.max_rings;
        let state = match emptiest {
            Some(at) if states[at].slots.taken() == 0 || !can_make => states.swap_remove(at),
            _ if can_make => {
                check_heap(shared.pool.segment.geometry.slots * size_of::<Slot>())?;
                *made += 1;
                RingState::new(&shared.pool, *made - 1)
            }
            _ => {
                let detail = format!("all {made} rings are in use; drop one, or raise `max_rings`");
                return Err(Error::new(ErrorKind::LimitReached, detail));
            }
        };
        drop(idle);
        state.application_sleeps.lower();
        Ring::new(self.clone(), state)
    }

    /// The client's buffers.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.0
    }

    /// The time by the clock of its deadlines: `CLOCK_MONOTONIC`, or a simulation's virtual time.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.clock().now())
    }

    /// For an operation that has timed out in a front end.
    pub(crate) fn count_timeout(&self) {
        self.shared().pool.segment.count_timeout();
    }

    /// As [`Self::count_timeout`], for any other failure.
    pub(crate) fn count_failure(&self) {
        self.shared().pool.segment.count_failures(1);
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.shared().pool.clock
    }

    /// The settings that it attached with.
    pub fn config(&self) -> &Config {
        &self.shared().config
    }

    /// `false` once the reactor is known to have stopped. Then the rings' fds stay readable, so
    /// take them out of an event loop.
    pub fn is_attached(&self) -> bool {
        self.shared().is_attached()
    }

    /// The facts of a connection that is open or `Incoming`.
    pub fn connection_info(&self, connection: Connection) -> Result<ConnectionInfo> {
        self.shared().check_attached()?;
        match self.shared().info.look_up(connection.0) {
            Some(Record::Connection(info)) => Ok(info),
            _ => Err(ErrorKind::UnknownConnection.into()),
        }
    }

    /// Whether the caller has given a request up, or its connection is gone, so that a reply would
    /// be dropped. `true` is certain. `false` is advice: the news may be on its way, have been
    /// crowded out by other cancels, or be over five minutes old.
    pub fn is_cancelled(&self, request: Request) -> bool {
        let Request { connection, session, id } = request;
        !self.shared().is_attached() || self.shared().info.is_cancelled(connection.0, session, id)
    }

    /// The reactor's number for the session that is open on a connection, or 0. Later sessions have higher ones.
    pub(crate) fn session_on(&self, connection: Connection) -> u64 {
        self.shared().info.session(connection.0)
    }

    /// The counters of this client and of its reactor. It waits for the reactor's next turn, unless
    /// this is the thread that drives it.
    pub fn stats(&self) -> Result<Stats> {
        self.shared().check_attached()?;
        self.shared().host.stats()
    }
}
