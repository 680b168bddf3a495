//! The client library: a virtual disk on a fixed list of nodes, for the caller's event loop.
//!
//! A write fans out and needs every replica. A read goes to one, and fails over. Overlapping
//! writes are applied in the order of their submission, everywhere.

mod calls;
mod open;
mod order;
mod peer;

use crate::protocol::{Fault, Header, MAX_DATA, Verb};
use crate::record::{OBJECT, Record};
use anyhow::{Context, Result};
use order::Order;
use peer::Peer;
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use verbring::{Buf, Client, Config, Mode, Pool, Ring, SharedBuf};

/// Writes under way at once, and other pieces. They are counted apart so that writes that wait
/// for a frozen node leave room for reads.
const WINDOW: usize = 256;

/// `user_data` from here up is not a piece's sequence number.
const CONNECT: u64 = u64::MAX;
const REJOIN: u64 = u64::MAX - 1;

/// Which disk to open.
#[derive(Clone, Debug)]
pub struct Options {
    /// Its name.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
    /// One address for each of its nodes, in any order.
    pub nodes: Vec<String>,
    /// How many nodes hold each object.
    pub copies: usize,
    /// How long a piece may take.
    pub timeout: Duration,
    /// Whether to create the disk if no node has it.
    pub create: bool,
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
    /// For a write, a buffer of [`Disk::pool`].
    pub data: Option<SharedBuf>,
    /// Whether a write must be on stable storage before it completes.
    pub durable: bool,
}

/// A piece's tag, and its data if it was a read.
pub type Done<T> = (T, Result<Option<Buf>, Fault>);

/// An open disk. Each piece carries a tag of type `T`, and completes exactly once.
///
/// Watch its fd, call [`Self::complete`] until that returns `None`, and sleep for as long as
/// [`Self::arm`] allows. The reactor is embedded, so never do anything else for seconds on end.
pub struct Disk<T> {
    ring: Ring,
    options: Options,
    record: Record,
    /// In the order of the record's nodes.
    peers: Vec<Peer>,
    /// By sequence number.
    tasks: HashMap<u64, Task<T>>,
    next_sequence: u64,
    /// Tasks that wait for an earlier write, or for room in the ring.
    unsent: Vec<u64>,
    order: Order,
    /// Objects whose replicas may differ because a write failed, and the node that they were last
    /// read from. Staying with it keeps the failed write from coming and going.
    doubtful: HashMap<u64, Option<usize>>,
    done: VecDeque<Done<T>>,
}

struct Task<T> {
    tag: T,
    piece: Piece,
    deadline: Instant,
    /// The nodes to ask. A read asks the first, and drops it from the list if that fails.
    nodes: Vec<usize>,
    /// For a flush, each node's count of writes when it was submitted.
    covers: Vec<u64>,
    /// The first thing that went wrong.
    fault: Option<Fault>,
}

impl<T> Disk<T> {
    /// Opens a disk, taking it over from any earlier gateway. Every node must be up.
    pub fn open(options: &Options) -> Result<Self> {
        options.check()?;
        let mut ring = Client::attach(Mode::Embedded, config())?.ring()?;
        let (record, peers) = open::open(&mut ring, options)
            .with_context(|| format!("cannot open the disk {}", options.name))?;
        Ok(Self {
            ring,
            options: options.clone(),
            record,
            peers,
            tasks: HashMap::new(),
            next_sequence: 0,
            unsent: Vec::new(),
            order: Order::default(),
            doubtful: HashMap::new(),
            done: VecDeque::new(),
        })
    }

    /// Where the data of writes comes from. When it is exhausted, complete some and try again.
    pub fn pool(&self) -> &Pool {
        self.ring.pool()
    }

    /// Whether to submit another such piece now. Heeding this keeps memory and queues bounded.
    pub fn has_room(&self, verb: Verb) -> bool {
        let writes = self.order.len();
        WINDOW > if verb.writes() { writes } else { self.tasks.len().saturating_sub(writes) }
    }

    /// Starts a piece. A flush covers the writes that have completed.
    pub fn submit(&mut self, tag: T, piece: Piece) {
        if !self.is_valid(&piece) {
            return self.done.push_back((tag, Err(Fault::Invalid)));
        }
        let sequence = self.next_sequence;
        self.next_sequence += 1;
        if piece.verb.writes() {
            self.order.add(sequence, piece.offset..piece.offset + piece.len);
        }
        let (nodes, covers) = if piece.verb == Verb::Flush {
            let is_unflushed = |&node: &usize| self.peers[node].written > self.peers[node].flushed;
            let nodes = (0..self.peers.len()).filter(is_unflushed).collect();
            (nodes, self.peers.iter().map(|peer| peer.written).collect())
        } else {
            (self.record.layout.replicas(piece.offset / OBJECT), Vec::new())
        };
        let deadline = Instant::now() + self.options.timeout;
        self.tasks.insert(sequence, Task { tag, piece, deadline, nodes, covers, fault: None });
        self.send(sequence);
    }

    /// The next piece that has ended, if there is one now.
    pub fn complete(&mut self) -> Option<Done<T>> {
        if self.done.is_empty() {
            while let Some(completion) = self.ring.complete() {
                self.handle(completion);
            }
            self.ask_returned_nodes();
            self.unsent.sort_unstable();
            for sequence in std::mem::take(&mut self.unsent) {
                self.send(sequence);
            }
        }
        self.done.pop_front()
    }

    /// How long the caller may sleep if the fd stays quiet; `None` is for ever.
    pub fn arm(&mut self) -> Option<Duration> {
        if !self.ring.arm() || !self.done.is_empty() {
            return Some(Duration::ZERO);
        }
        let first = self.unsent.iter().map(|sequence| self.tasks[sequence].deadline).min();
        first.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn is_valid(&self, &Piece { verb, offset, len, ref data, .. }: &Piece) -> bool {
        let data_len = data.as_ref().map_or(0, |data| data.len() as u64);
        verb != Verb::Control
            && (len == 0) == (verb == Verb::Flush)
            && data_len == if verb == Verb::Write { len } else { 0 }
            && verb.cut(offset, len) == len
            && offset.saturating_add(len) <= self.options.size
    }

    fn header(&self, verb: Verb) -> Header {
        let (epoch, floor) = (self.record.epoch.into(), self.order.floor().into());
        Header { epoch, floor, ..Header::new(verb) }
    }
}

impl<T> AsFd for Disk<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn config() -> Config {
    let mut config = Config::default();
    config.name = "blockstore gateway".into();
    config.max_message = MAX_DATA as usize;
    config.max_connections = 2 * verbring::MAX_REPLICAS;
    // Both windows fit with three copies; with more, pieces wait for slots.
    (config.max_rings, config.ring_depth) = (1, 8 * WINDOW);
    // Every NBD client can stall in the middle of a piece, and writes still get through.
    config.send_bytes = 72 << 20;
    config.receive_bytes = 32 << 20;
    config
}
