//! The client library: a virtual disk on a fixed list of nodes, for the caller's event loop.
//!
//! A write fans out and needs every replica. A read goes to one, is checked against the checksums
//! that the gateway knows, and fails over. Overlapping writes are applied in the order of their
//! submission, everywhere.
//!
//! Read `io.rs` first, then `settle.rs`.

mod calls;
mod io;
mod join;
mod known;
mod locks;
mod nodes;
mod open;
mod peer;
mod repair;
mod roster;
mod settle;
mod sweep;
mod vote;

use crate::block;
use crate::protocol::{Fault, MAX_DATA, Verb};
use anyhow::{Context, Result};
use futures::executor::LocalPool;
use futures::task::LocalSpawnExt;
use known::Known;
use locks::Locks;
use nodes::Nodes;
use rustix::event::{PollFd, PollFlags, Timespec};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};
use verbring::{Buf, Client, Config, Mode, Pool};

pub use sweep::Findings;

/// Writes under way at once, reads that wait for writes, and other pieces. They are counted apart so that
/// those that wait for a frozen node leave room for reads.
const WINDOW: usize = 256;
/// What hypervisors round a disk's size up to.
pub const SECTOR: u64 = 512;

/// Which disk to open.
#[derive(Clone, Debug)]
pub struct Options {
    /// Its name.
    pub name: String,
    /// Its size in bytes. A new disk needs one, and an old one is checked against it.
    pub size: Option<u64>,
    /// One address for each of its nodes, in any order.
    pub nodes: Vec<String>,
    /// How many nodes hold each object: likewise, but a new disk has 3 without it.
    pub copies: Option<usize>,
    /// How long a piece waits for a node.
    pub timeout: Duration,
    /// Whether to create the disk if no node has it.
    pub create: bool,
    /// Whether to take it from a gateway that has not closed it.
    pub take_over: bool,
    /// Whether to believe the nodes that answer, however few they are.
    pub trust_survivors: bool,
    /// What the nodes and the gateway prove to each other.
    pub secret: Option<verbring::Secret>,
}

/// One piece of I/O. Longer ranges are cut up with [`Verb::cut`].
#[derive(Debug)]
pub struct Piece {
    /// What to do.
    pub verb: Verb,
    /// Where the range starts; 0 for a flush.
    pub offset: u64,
    /// Its length; 0 for a flush.
    pub len: u64,
    /// For a write, a buffer of [`Disk::pool`] for the whole blocks [around](block::around) the
    /// range, with the data in its place.
    pub data: Option<Buf>,
    /// Whether a write must be on stable storage before it completes.
    pub durable: bool,
}

/// What was read.
#[derive(Debug)]
pub enum Data {
    /// As it came from a node. Hold few of these, since other replies need their room.
    Pool(Buf),
    /// Placed there, cut out of whole blocks, or put together from several replicas.
    Heap(Vec<u8>),
}

impl Deref for Data {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Pool(data) => data,
            Self::Heap(data) => data,
        }
    }
}

impl From<Data> for Vec<u8> {
    fn from(data: Data) -> Self {
        match data {
            Data::Pool(data) => data.to_vec(),
            Data::Heap(data) => data,
        }
    }
}

/// A piece's tag, and its data if it was a read.
pub type Done<T> = (T, Result<Option<Data>, Fault>);

/// An open disk. Each piece carries a tag of type `T`, and completes exactly once.
///
/// Watch its fd, call [`Self::complete`] until that returns `None`, and sleep for as long as
/// [`Self::arm`] allows. The reactor is embedded, so never do anything else for seconds on end.
pub struct Disk<T> {
    tasks: LocalPool,
    shared: Rc<Shared>,
    done: Rc<RefCell<Ended<T>>>,
    /// How many of each window have yet to be taken from `done`.
    under_way: [usize; 3],
    orders_reads: bool,
    pool: Pool,
    fd: OwnedFd,
}

/// Pieces that have ended, each with its window.
type Ended<T> = VecDeque<(usize, Done<T>)>;

/// What a disk's tasks have in common.
struct Shared {
    nodes: Nodes,
    known: RefCell<Known>,
    /// Keeps writes in order. One that waits for a node holds only this, and so stops no read.
    order: Locks,
    /// Held while the nodes are at work on a range.
    access: Locks,
    wants_scrub: Cell<bool>,
    reads_are_kept: Cell<bool>,
}

impl<T: 'static> Disk<T> {
    /// Opens a disk, and goes on to compare its copies and rebuild its nodes in the background.
    pub fn open(options: &Options) -> Result<Self> {
        let mut disk = Self::claim(options, true)?;
        disk.spawn(async |disk| sweep::tend(disk).await);
        disk.spawn(async |disk| sweep::restore_forgotten(disk).await);
        Ok(disk)
    }

    /// Says whether what is read from now on will be kept for a while. It then lands on the heap.
    pub fn keep_reads(&self, are_kept: bool) {
        self.shared.reads_are_kept.set(are_kept);
    }

    /// Says whether the reads that are submitted from now on wait for the earlier writes that they overlap.
    pub fn order_reads(&mut self, are_ordered: bool) {
        self.orders_reads = are_ordered;
    }

    fn claim(options: &Options, to_serve: bool) -> Result<Self> {
        options.check()?;
        let ring = Client::attach(Mode::Embedded, config(options))?.ring()?;
        let (pool, fd) = (ring.pool().clone(), ring.as_fd().try_clone_to_owned()?);
        let (known, order, access, wants_scrub, reads_are_kept) = Default::default();
        let shared = Shared {
            nodes: Nodes::new(ring, options),
            known,
            order,
            access,
            wants_scrub,
            reads_are_kept,
        };
        let (tasks, done, under_way) = Default::default();
        let mut disk =
            Self { tasks, shared: Rc::new(shared), done, under_way, orders_reads: false, pool, fd };
        for peer in 0..options.nodes.len() {
            disk.spawn(async move |disk| join::dial(&disk.nodes, peer).await);
            disk.spawn(async move |disk| join::survey(&disk.nodes, peer).await);
            disk.spawn(async move |disk| join::inform(&disk.nodes, peer).await);
        }
        let owned = options.clone();
        let opened =
            disk.block_on(async move |disk| open::open(&disk.nodes, &owned, to_serve).await);
        let is_new = opened.with_context(|| format!("cannot open the disk {}", options.name))?;
        disk.shared.known.borrow_mut().has_listed_all = is_new;
        disk.spawn(async |disk| join::admit(&disk.nodes).await);
        Ok(disk)
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.shared.nodes.roster.borrow().record.layout.size
    }

    /// Where the data of writes comes from. When it is exhausted, complete some and try again.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Whether to submit another such piece now. Heeding this keeps memory and queues bounded.
    pub fn has_room(&self, verb: Verb) -> bool {
        self.under_way[self.window(verb)] < WINDOW
    }

    fn window(&self, verb: Verb) -> usize {
        if verb == Verb::Read && self.orders_reads { 2 } else { verb.writes().into() }
    }

    /// Starts a piece. A flush covers the writes that have completed.
    pub fn submit(&mut self, tag: T, piece: Piece) {
        let (done, window) = (Rc::clone(&self.done), self.window(piece.verb));
        let (is_valid, is_ordered) = (self.is_valid(&piece), self.orders_reads);
        self.under_way[window] += 1;
        self.spawn(async move |disk| {
            let result =
                if is_valid { io::run(disk, piece, is_ordered).await } else { Err(Fault::Invalid) };
            done.borrow_mut().push_back((window, (tag, result)));
        });
    }

    /// Has the whole disk checked and repaired in the background. The log says how it went.
    pub fn start_scrub(&mut self) {
        self.shared.wants_scrub.set(true);
        self.shared.nodes.calls.notify();
        self.tasks.run_until_stalled();
    }

    /// The next piece that has ended, if there is one now.
    pub fn complete(&mut self) -> Option<Done<T>> {
        if self.done.borrow().is_empty() {
            self.shared.nodes.calls.reap();
            self.tasks.run_until_stalled();
        }
        let (window, done) = self.done.borrow_mut().pop_front()?;
        self.under_way[window] -= 1;
        Some(done)
    }

    /// How long the caller may sleep if the fd stays quiet; `None` is for ever.
    pub fn arm(&mut self) -> Option<Duration> {
        let sleep = self.shared.nodes.calls.arm();
        if self.done.borrow().is_empty() { sleep } else { Some(Duration::ZERO) }
    }

    /// Lets the next gateway recognise a backup that was taken while this one ran, and a scrub begin.
    pub fn close(mut self) {
        self.shared.nodes.roster.borrow_mut().record.is_served = false;
        // With too few nodes, that is left to the versions of the blocks.
        let stored = self.block_on(async |disk| join::checkpoint(&disk.nodes).await);
        if stored.is_err() && !self.shared.nodes.is_deposed() {
            tracing::warn!(
                "too few nodes have heard of this stop, so `scrub` will need --take-over"
            );
        }
    }

    /// Runs a task as far as it gets now, so that pieces queue for locks in their order.
    fn spawn(&mut self, task: impl AsyncFnOnce(&Shared) + 'static) {
        let shared = Rc::clone(&self.shared);
        let spawned = self.tasks.spawner().spawn_local(async move { task(&shared).await });
        spawned.expect("the pool is right here");
        self.tasks.run_until_stalled();
    }

    fn block_on<R: 'static>(&mut self, task: impl AsyncFnOnce(&Shared) -> R + 'static) -> R {
        let result = Rc::new(Cell::new(None));
        let slot = Rc::clone(&result);
        self.spawn(async move |disk| slot.set(Some(task(disk).await)));
        loop {
            if let Some(result) = result.take() {
                return result;
            }
            let sleep = self.shared.nodes.calls.arm().and_then(|it| Timespec::try_from(it).ok());
            // A failed poll costs at most an extra turn.
            let _ =
                rustix::event::poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], sleep.as_ref());
            self.shared.nodes.calls.reap();
            self.tasks.run_until_stalled();
        }
    }

    fn is_valid(&self, &Piece { verb, offset, len, ref data, .. }: &Piece) -> bool {
        let data_len = data.as_ref().map_or(0, |data| data.len() as u64);
        let blocks_len = || block::around(offset, len).count() as u64;
        matches!(verb, Verb::Read | Verb::Write | Verb::Punch | Verb::Zero | Verb::Flush)
            && (len == 0) == (verb == Verb::Flush)
            && verb.cut(offset, len) == len
            && offset.saturating_add(len) <= self.size()
            && data_len == if verb == Verb::Write { blocks_len() } else { 0 }
    }
}

impl<T> AsFd for Disk<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Reads every copy of every block of a disk, and repairs those that are bad.
pub fn scrub(options: &Options) -> Result<Findings> {
    let mut disk = Disk::<()>::claim(options, false)?;
    let findings = disk.block_on(async |disk| {
        let findings = sweep::sweep(disk, true).await;
        let deadline = Instant::now() + disk.nodes.timeout;
        io::flush(&disk.nodes, deadline).await.map(|()| findings)
    });
    disk.close();
    findings.context("a node cannot flush the repairs")
}

fn config(options: &Options) -> Config {
    let mut config = Config::default();
    config.secret = options.secret.clone();
    config.name = "blockstore gateway".into();
    config.max_message = MAX_DATA as usize;
    config.max_connections = 2 * verbring::MAX_REPLICAS;
    // Both windows fit with three copies; with more, pieces wait for slots.
    (config.max_rings, config.ring_depth) = (1, 8 * WINDOW);
    // Every NBD client can stall in the middle of a piece, and writes still get through.
    config.send_bytes = 72 << 20;
    config.receive_bytes = 32 << 20;
    // Nobody calls a gateway.
    config.forwarding = false;
    config
}
