//! One simulated application, and the operations that it has under way.

use super::buffers::{OwnMemory, Sink};
use super::ledger::Route;
use super::paths::PLACES;
use super::{Id, Run};
use crate::support::{Bytes, KIB};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use verbring::{Buf, Bulk, Client, Config, Connection, ErrorKind, Offer, Op, Request, Ring};

/// Takes what concerns connections, and every receive, so that their order can be seen.
pub const CONTROL_RING: usize = 0;
pub const RINGS: usize = 3;

pub struct Peer {
    pub host: usize,
    pub client: Client,
    /// Each with a number that no other ring of the run has had.
    pub rings: Vec<(Id, Ring)>,
    pub open: BTreeMap<Id, Pending>,
    pub habits: Habits,
    pub is_killed: bool,
    /// Whether a reactor has found work since the rings were reaped.
    pub may_have_news: bool,
    /// Since when its reactor has run without a break, unless it is frozen.
    pub awake_since: Option<Duration>,

    pub listener: Option<Id>,
    pub receive: Option<Id>,
    /// Without a receive, nobody is told of a connection's end.
    pub was_deaf: bool,
    /// When it last removed memory, which may overtake a use on another ring.
    pub last_removal: Option<Duration>,
    /// Every connection that it ever had.
    pub routes: BTreeMap<Connection, Route>,
    pub up: BTreeSet<Connection>,
    pub incoming: Vec<Connection>,
    /// Calls to answer, with their ids.
    pub requests: Vec<(Request, Id)>,
    pub offers: Vec<(Offer, Id)>,
    /// The last one-way message that came on a connection from a ring, at each level.
    pub last_seen: BTreeMap<(Connection, Id), [Id; 5]>,
    /// Exposures of others that it was told of.
    pub known: Vec<(Connection, Id)>,
    /// Buffers in its hands, and what they must go on holding.
    pub held: Vec<(Buf, Bytes)>,
    pub memory: Option<OwnMemory>,
}

/// What a well-behaved application does.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub reaps: bool,
    pub listens: bool,
    pub receives: bool,
    pub answers: bool,
    pub releases: bool,
}

impl Habits {
    pub const GOOD: Self =
        Self { reaps: true, listens: true, receives: true, answers: true, releases: true };
}

#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// Needs nobody but the reactor.
    Local,
    Listen,
    Receive,
    Connect {
        reconnects: bool,
    },
    Accept,
    Reject,
    Close,
    Shutdown,
    Send {
        receipt: bool,
    },
    Call,
    FanOut {
        needed: usize,
    },
    Reply,
    /// Without a destination, it declines.
    Place {
        message: Id,
        offer: Offer,
    },
    Expose,
    Revoke {
        exposure: Id,
    },
    Read {
        expected: Bytes,
    },
    Write {
        exposure: Id,
        offset: usize,
    },
    /// Comes after the writes up to this one.
    Flush {
        after: Id,
    },
    /// Adds 1, either outright or if the word is `expected`.
    Increment {
        exposure: Id,
        expected: Option<u64>,
    },
    AddMemory,
    RemoveMemory,
}

#[derive(Clone, Debug)]
pub struct Pending {
    pub task: Task,
    pub ring: usize,
    pub connection: Connection,
    pub submitted: Duration,
    pub timeout: Option<Duration>,
    pub body: Option<Bytes>,
    pub sink: Option<Sink>,
}

impl Pending {
    pub fn new(task: Task) -> Self {
        let (ring, connection, submitted) = (CONTROL_RING, Connection::NONE, Duration::ZERO);
        Self { task, ring, connection, submitted, timeout: None, body: None, sink: None }
    }

    pub fn on(task: Task, connection: Connection) -> Self {
        Self { connection, ..Self::new(task) }
    }
}

impl Run {
    pub fn new_peer(&mut self, host: usize) -> Peer {
        let config = self.random_config();
        self.trace(self.peers.len(), format_args!("on host {host} with {config:?}"));
        let client = self.world.attach(self.hosts[host][0], config).unwrap();
        Peer {
            host,
            rings: (0..RINGS).map(|_| self.new_ring(&client)).collect(),
            client,
            open: BTreeMap::new(),
            habits: Habits::GOOD,
            is_killed: false,
            may_have_news: false,
            awake_since: Some(self.world.now()),
            listener: None,
            receive: None,
            was_deaf: false,
            last_removal: None,
            routes: BTreeMap::new(),
            up: BTreeSet::new(),
            incoming: Vec::new(),
            requests: Vec::new(),
            offers: Vec::new(),
            last_seen: BTreeMap::new(),
            known: Vec::new(),
            held: Vec::new(),
            memory: None,
        }
    }

    pub fn new_ring(&mut self, client: &Client) -> (Id, Ring) {
        self.last_id += 1;
        (self.last_id, client.ring().unwrap())
    }

    fn random_config(&mut self) -> Config {
        let mut config = Config::default();
        let mut pick = |choices: &[usize]| *self.rng.choice(choices).unwrap();
        config.max_message = pick(&[8 * KIB, 20_000, 64 * KIB, 64 * KIB, 300 * KIB, 600 * KIB]);
        config.max_header = pick(&[64, 64, 100, 256]);
        config.send_bytes = config.max_message * pick(&[2, 3, 8, 8]);
        config.receive_bytes = config.max_message * pick(&[2, 2, 5]);
        config.max_connections = pick(&[2, 3, 8, 8]);
        config.max_rings = RINGS + pick(&[0, 1]);
        config.ring_depth = pick(&[4, 8, 32, 128]);
        config.max_regions = pick(&[1, 4]);
        config.small_buffers = pick(&[2, 5, 32, 128]);
        config.credits = pick(&[1, 2, 4, 16, 128]);
        config.bulk = [Bulk::Auto, Bulk::Auto, Bulk::Fragments, Bulk::PoolKey][pick(&[0, 1, 2, 3])];
        config.shared_receive_queue = pick(&[0, 1, 1]) == 1;
        let mut millis = |choices: &[usize]| Duration::from_millis(pick(choices) as u64);
        config.keepalive = millis(&[40, 200, 200, 700]);
        // A calm peer may be slow to accept or to let go, and must not lose a connection for that.
        if !self.is_calm {
            config.handshake_timeout = millis(&[40, 300, 700]);
            config.grace = millis(&[40, 300, 700]);
        }
        if self.has_paths {
            config.path_timeout = millis(&[20, 100, 700]);
            config.max_connections =
                PLACES * if self.is_calm { 16 } else { config.max_connections };
        }
        config
    }

    /// The id that the next submission will have.
    pub fn next_id(&self) -> Id {
        self.last_id + 1
    }

    /// Puts an operation on a data ring, perhaps with a deadline.
    pub fn on_data_ring(&mut self, pending: Pending) -> Pending {
        let timeout = self.whim(3).then(|| self.duration_up_to(Duration::from_millis(100)));
        Pending { ring: self.rng.usize(1..RINGS), timeout, ..pending }
    }

    /// Returns the operation's id, unless the ring refused it.
    pub fn submit(&mut self, at: usize, op: Op<'_>, mut pending: Pending) -> Option<Id> {
        self.last_id += 1;
        let id = self.last_id;
        pending.submitted = self.world.now();
        if let Some(timeout) = pending.timeout {
            return self.enter(at, op.user_data(id).timeout(timeout), pending);
        }
        self.enter(at, op.user_data(id), pending)
    }

    fn enter(&mut self, at: usize, op: Op<'_>, pending: Pending) -> Option<Id> {
        let id = self.last_id;
        let Err(refused) = self.peers[at].rings[pending.ring].1.submit(op) else {
            self.trace(at, format_args!("submits {id}: {pending:?}"));
            self.peers[at].open.insert(id, pending);
            return Some(id);
        };
        let kind = refused.error.kind();
        let is_fair = matches!(kind, ErrorKind::RingFull | ErrorKind::Exhausted)
            || (kind == ErrorKind::Detached && self.peers[at].is_killed)
            || (kind == ErrorKind::TooLarge && self.is_random());
        assert!(is_fair, "{pending:?} was refused: {}", refused.error);
        self.take_back(at, &pending, refused.sent, true);
        None
    }

    pub fn cancel_anything(&mut self, at: usize) {
        let peer = &self.peers[at];
        let cancellable = peer.open.iter().filter(|(_, pending)| match pending.task {
            Task::Connect { .. } => !self.is_calm,
            _ => pending.ring != CONTROL_RING,
        });
        // The newest are the likeliest to be in mid-transfer.
        let newest: Vec<_> = cancellable.rev().take(4).map(|(&id, it)| (id, it.clone())).collect();
        let Some((id, victim)) = self.rng.choice(newest) else { return };
        let op = if victim.connection != Connection::NONE && self.one_in(6) {
            Op::cancel_all_on(victim.connection)
        } else {
            Op::cancel(id)
        };
        self.submit(at, op, Pending { ring: victim.ring, ..Pending::new(Task::Local) });
    }
}
