//! Attaching a client: the budget, its memory, and the way in to a reactor from other threads.

use crate::api::{Attached, Host};
use crate::config::{Bulk, Config};
use crate::control::{Control, Inbox, Member, Offered, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Geometry, Segment};
use crate::link::setup::{ClientParams, SharedHints, affinity_of};
use crate::link::{shm, tcp, verbs};
use crate::memory::{FdKind, Hints, Mapping, MemoryId, Placement, Retained};
use crate::reactor::{ClientCtx, Mail, Reactor};
use crate::stats::{ReactorStats, Stats};
use crate::sys::limits::{Claim, SHRINK_POOL, check_heap};
use crate::sys::{Clock, Doorbell, ParentFd, cpu, fd_limit, grow_fd_table, lock};
use rustix::process::geteuid;
use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Fds for the runtime's own use, and a few for the application's.
const SPARE_FDS: usize = 64;
/// The longest that an attach waits for the memory of clients that were dropped.
const LEAVING: Duration = Duration::from_secs(10);
const STATS_PATIENCE: Duration = Duration::from_secs(10);

impl Config {
    /// The bytes that a client with these settings draws from its reactor's budget: the pool, the
    /// rings, the reactor's tables, and every connection on its costliest link. It is 0 for
    /// settings that fail [`Self::check`].
    pub fn footprint(&self) -> usize {
        if self.check().is_err() {
            return 0;
        }
        let geometry = Geometry::new(self);
        let sockets =
            self.max_connections * shm::FOOTPRINT.max(tcp::FOOTPRINT).max(tcp::TLS_FOOTPRINT);
        let shared = geometry.pool_len() + geometry.control_len();
        shared + ClientCtx::footprint(self, &geometry) + sockets.max(verbs::footprint(self))
    }
}

/// The memory that the clients of a runtime may still draw, and their ids.
pub(super) struct Budget {
    /// `Relaxed`: it guards no data.
    left: AtomicUsize,
    /// Clients that have been dropped, less those whose memory is back.
    leavers: AtomicIsize,
    /// The last id, and how many clients have each affinity.
    ids: Mutex<(u64, [usize; 256])>,
}

impl Budget {
    pub(super) fn new(memory: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            left: AtomicUsize::new(memory.unwrap_or(usize::MAX)),
            leavers: AtomicIsize::new(0),
            ids: Mutex::new((0, [0; 256])),
        })
    }

    fn has_leavers(&self) -> bool {
        // Acquire: pairs with the end of a `Draw`.
        self.leavers.load(Acquire) > 0
    }

    /// Skips those whose affinity is taken, or a further path could reach the wrong member of a group.
    fn take_id(&self) -> u64 {
        let (last, counts) = &mut *lock(&self.ids);
        let count_of = |id: &u64| counts[usize::from(affinity_of(*id))];
        *last = (*last + 1..*last + 256).min_by_key(count_of).expect("the range is not empty");
        counts[usize::from(affinity_of(*last))] += 1;
        *last
    }
}

/// One client's draw on the budget, and its count on its reactor.
struct Draw {
    id: u64,
    bytes: usize,
    budget: Arc<Budget>,
    /// Whether there is a `Port`, which counts among the leavers once it is dropped.
    has_port: bool,
    _count: Arc<()>,
    _departure: Sender<Infallible>,
}

impl Drop for Draw {
    fn drop(&mut self) {
        lock(&self.budget.ids).1[usize::from(affinity_of(self.id))] -= 1;
        self.budget.left.fetch_add(self.bytes, Relaxed);
        // Release: whoever has waited for this finds the bytes.
        self.budget.leavers.fetch_sub(self.has_port.into(), Release);
    }
}

/// A client in another process.
#[derive(Clone, Copy)]
pub(crate) struct RemoteClient<'a> {
    pub user: u32,
    /// Fails once it has gone, so that no more of its memory is made.
    pub is_there: &'a dyn Fn() -> Result<()>,
}

/// A client that its reactor has been sent.
pub(crate) struct Admission {
    pub attached: Attached,
    /// The control segment's, the pool's and the hints', sealed, for a client in another process.
    pub memfds: Option<[ParentFd; 3]>,
    pub port: Port,
    /// Hung up once the client is detached and its share of the budget is back.
    pub departure: Receiver<Infallible>,
}

/// The way in to one reactor.
#[derive(Clone)]
pub(crate) struct Attacher {
    pub(super) inbox: Arc<Inbox<Mail>>,
    pub(super) control: Control,
    clock: Clock,
    hints: (Hints, Arc<SharedHints>),
    cpu: Option<usize>,
    budget: Arc<Budget>,
    clients: Arc<()>,
}

impl Attacher {
    pub(super) fn new(reactor: &Reactor, budget: Arc<Budget>) -> Self {
        Self {
            inbox: Arc::clone(&reactor.inbox),
            control: reactor.control().clone(),
            clock: reactor.clock().clone(),
            hints: reactor.hints.clone(),
            cpu: reactor.cpu,
            budget,
            clients: Arc::new(()),
        }
    }

    /// Only for comparing reactors.
    pub(super) fn load(&self) -> usize {
        Arc::strong_count(&self.clients)
    }

    /// As [`Self::admit`], for this process. A client is not refused for the room of those that it replaces, whose
    /// reactor may need `poll` to let go of them.
    pub(super) fn admit_own(&self, config: Config, mut poll: impl FnMut()) -> Result<Admission> {
        // Nothing happens in a simulation while this waits.
        let had_leavers = self.budget.has_leavers() && self.clock.virtual_time.is_none();
        match self.admit(config.clone(), None) {
            Err(error) if had_leavers && error.kind() == ErrorKind::LimitReached => {
                let deadline = Instant::now() + LEAVING;
                while self.budget.has_leavers() && Instant::now() < deadline {
                    poll();
                    sleep(Duration::from_millis(1));
                }
                self.admit(config, None)
            }
            outcome => outcome,
        }
    }

    /// Makes a client, on the calling thread, and sends it to the reactor. A remote client's pool
    /// is passed to nobody else.
    pub(crate) fn admit(
        &self,
        config: Config,
        remote: Option<RemoteClient<'_>>,
    ) -> Result<Admission> {
        config.check()?;
        let fds = count_fds(&config)?;
        let (leaving, departure) = channel();
        let mut draw = self.draw(config.footprint(), leaving)?;
        let geometry = Geometry::new(&config);
        // Most of the tables' pages are touched only under load. Links claim theirs as they come.
        let tables = ClientCtx::footprint(&config, &geometry);
        let room = Claim::new(tables)?;
        let go_on = || remote.map_or(Ok(()), |remote| (remote.is_there)());
        let numa_node = cpu::numa_node(self.cpu.unwrap_or_else(cpu::current));
        let place = Placement { huge_pages: config.huge_pages, numa_node };
        // A page fault takes no virtual time.
        let make = |name: &str, len: usize, place: Placement, prefaults: bool| {
            if prefaults && self.clock.virtual_time.is_none() {
                Mapping::create_while(name, len, place, &go_on)
            } else {
                Mapping::reserve(name, len, place)
            }
        };
        let (pool, pool_fd) =
            make("verbring-pool", geometry.pool_len(), place, config.prefaults())?;
        let place = Placement { huge_pages: false, ..place };
        let (control, control_fd) = make("verbring-rings", geometry.control_len(), place, true)?;
        check_heap(tables)?;
        // Without the spare ones, so that a small client fits the table that a process starts with.
        grow_fd_table(control_fd.as_fd(), fds - SPARE_FDS);
        Mapping::seal(pool_fd.as_fd(), remote.is_none())?;
        Mapping::seal(control_fd.as_fd(), false)?;
        if config.huge_pages && !pool.has_huge_pages() {
            let pages = pool.len().div_ceil(2 << 20);
            tracing::warn!(
                "the pool is in ordinary pages; add {pages} to /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
            );
        }
        let (pool, segment) = (Arc::new(pool), Segment::format(control, geometry));
        let (readable_pool, memfds) = match remote {
            None => ((config.bulk != Bulk::Fragments).then_some(pool_fd), None),
            Some(_) => {
                let hints_fd = ParentFd::open(|| self.hints.1.share().try_clone_to_owned());
                let hints_fd = hints_fd.map_err(|cause| Error::system("copy an fd", cause))?;
                (None, Some([control_fd, pool_fd, hints_fd]))
            }
        };
        let id = draw.id;
        let user = remote.map_or_else(|| geteuid().as_raw(), |remote| remote.user);
        let params = ClientParams {
            id,
            config: config.clone(),
            user,
            pool: Arc::clone(&pool),
            readable_pool,
            hints: Arc::clone(&self.hints.1),
            numa_node,
        };
        let inbox = Arc::clone(&self.inbox);
        let member =
            Arc::new(Member::new(params, move |event| inbox.send(Mail::Control(id, event))));
        let pairs: Result<Vec<_>> = (0..config.max_rings).map(|_| Doorbell::pair()).collect();
        let (doorbells, reactor_doorbells) = pairs?.into_iter().unzip();
        draw.has_port = true;
        let retained = remote.is_none().then(Retained::default);
        let footprint: (usize, Box<dyn Send>) =
            (draw.bytes, Box::new((retained.clone(), room, draw)));
        let mut client =
            ClientCtx::new(Arc::clone(&member), segment.clone(), reactor_doorbells, footprint);
        if retained.is_some() {
            // SAFETY: only this process's rings write the entries. They keep what those name until
            // it completes, or else retain it in what the reactor drops last.
            unsafe { client.trust_addresses() }
        }
        self.control.send(Request::AddMember(Arc::clone(&member)));
        self.inbox.send(Mail::Attach(Box::new(client)));
        let (hints, clock, pulse) =
            (self.hints.0.clone(), self.clock.clone(), Arc::clone(&member.pulse));
        let port =
            Port { inbox: Arc::clone(&self.inbox), budget: Arc::clone(&self.budget), member };
        Ok(Admission {
            attached: Attached { config, segment, pool, hints, doorbells, clock, pulse, retained },
            memfds,
            port,
            departure,
        })
    }

    fn draw(&self, bytes: usize, leaving: Sender<Infallible>) -> Result<Draw> {
        let physical = crate::sys::physical_memory();
        let draw = |left: usize| left.checked_sub(bytes).filter(|_| bytes <= physical);
        self.budget.left.fetch_update(Relaxed, Relaxed, draw).map_err(|left| {
            let detail = format!(
                "the client needs {} MiB, and {} MiB are to be had; {SHRINK_POOL}, or raise \
                 the reactor's `memory`",
                bytes.div_ceil(1 << 20),
                left.min(physical) >> 20,
            );
            Error::new(ErrorKind::LimitReached, detail)
        })?;
        Ok(Draw {
            id: self.budget.take_id(),
            bytes,
            budget: Arc::clone(&self.budget),
            has_port: false,
            _count: Arc::clone(&self.clients),
            _departure: leaving,
        })
    }
}

/// How many fds a client may need, if that is within the limit.
fn count_fds(config: &Config) -> Result<usize> {
    let (needed, limit) = (config.max_connections + 3 * config.max_rings + SPARE_FDS, fd_limit());
    if limit < needed as u64 {
        let detail = format!(
            "{needed} fds may be needed, and the limit is {limit}; raise `ulimit -n`, or lower `max_connections`"
        );
        return Err(Error::new(ErrorKind::LimitReached, detail));
    }
    Ok(needed)
}

pub(super) fn ask_for_stats(inbox: &Inbox<Mail>, only: Option<u64>) -> Receiver<ReactorStats> {
    let (answer, answered) = channel();
    inbox.send(Mail::Stats(only, answer));
    answered
}

/// It sleeps between looks: blocking on a channel leaves an allocation on a C program's main thread.
/// `meanwhile` drives the reactor, or may get the answer itself.
pub(super) fn await_stats(
    answer: &Receiver<ReactorStats>,
    meanwhile: impl Fn() -> Option<ReactorStats>,
) -> Result<ReactorStats> {
    let (asked, mut pause) = (Instant::now(), Duration::from_micros(10));
    loop {
        match meanwhile().map_or_else(|| answer.try_recv(), Ok) {
            Ok(stats) => return Ok(stats),
            Err(TryRecvError::Empty) if asked.elapsed() < STATS_PATIENCE => sleep(pause),
            Err(_) => {
                let detail = "the reactor does not answer; see that it is running";
                return Err(Error::new(ErrorKind::Detached, detail));
            }
        }
        pause = (2 * pause).min(Duration::from_millis(1));
    }
}

/// One client's way to a reactor in the same process.
pub(crate) struct Port {
    inbox: Arc<Inbox<Mail>>,
    budget: Arc<Budget>,
    pub(super) member: Arc<Member>,
}

impl Drop for Port {
    fn drop(&mut self) {
        // Relaxed: it matters only to an attach that the program orders after this.
        self.budget.leavers.fetch_add(1, Relaxed);
    }
}

impl Port {
    /// For memory that nothing else in this process keeps.
    pub(crate) fn hold_offer(&self, id: MemoryId, memory: Arc<Mapping>) {
        self.member.offer_memory(id, Offered::Held(memory));
    }

    /// For memory whose addition ended before it had a slot.
    pub(crate) fn withdraw_offer(&self, id: MemoryId) {
        self.member.take_offered(id);
    }

    pub(crate) fn id(&self) -> u64 {
        self.member.params.id
    }

    pub(super) fn ask_for_stats(&self) -> Receiver<ReactorStats> {
        ask_for_stats(&self.inbox, Some(self.id()))
    }
}

impl Host for Port {
    fn offer_memory(
        &self,
        id: MemoryId,
        _: Option<(BorrowedFd<'_>, FdKind)>,
        memory: &Arc<Mapping>,
    ) -> Result<bool> {
        self.member.offer_memory(id, Offered::Borrowed(Arc::downgrade(memory)));
        Ok(true)
    }

    fn stats(&self) -> Result<Stats> {
        Ok(Stats { reactors: vec![await_stats(&self.ask_for_stats(), || None)?] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_stays_keeps_its_affinity_to_itself() {
        let budget = Budget::new(None);
        let kept = affinity_of(budget.take_id());
        for _ in 0..600 {
            let passing = affinity_of(budget.take_id());
            assert_ne!(passing, kept);
            lock(&budget.ids).1[usize::from(passing)] -= 1;
        }
    }
}
