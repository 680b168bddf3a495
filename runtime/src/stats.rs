//! Counters. A reactor keeps them in plain private fields, and copies them out when asked.

use crate::config::Idle;
use crate::info::ConnectionInfo;
use serde::{Deserialize, Serialize};
use std::fmt;

/// A snapshot of reactors, their clients and their connections. Counts run from the start of
/// whatever they describe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// One for each reactor.
    pub reactors: Vec<ReactorStats>,
}

/// One reactor's counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ReactorStats {
    /// The CPU that its thread is pinned to, if it has a thread.
    pub cpu: Option<usize>,
    /// Its idle policy.
    pub idle: Idle,
    /// Time spent on work. For an embedded reactor this includes the application's time between
    /// turns that found work.
    pub busy_ns: u64,
    /// Time spent polling in vain, or asleep.
    pub idle_ns: u64,
    /// How often it prepared to sleep.
    pub sleeps: u64,
    /// Its clients.
    pub clients: Vec<ClientStats>,
}

/// One client's counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClientStats {
    /// Unique within its runtime.
    pub id: u64,
    /// `Config::name`, as the client chose it: escape it before showing it.
    pub name: String,
    /// The user that it runs as.
    pub user: u32,
    /// The id of its process, if it is a daemon's client and in the daemon's PID namespace.
    pub process: Option<u32>,
    /// What it draws from the memory budget, in bytes.
    pub footprint: u64,
    /// Operations taken from its rings.
    pub submitted: u64,
    /// Operations that the reactor has not finished with.
    pub in_flight: u64,
    /// Operations that failed, with those that timed out, and without sleeps.
    pub failed: u64,
    /// Operations that timed out.
    pub timeouts: u64,
    /// The bytes of its send arena that have ever been allocated: the most that were in use at
    /// once, what fragmentation added, and up to 2 MiB that blocks on shm take in turn.
    pub send_high_water: u64,
    /// Bytes of received buffers that are in use.
    pub receive_in_use: u64,
    /// The most that `receive_in_use` has been.
    pub receive_high_water: u64,
    /// How often something has waited for room for a second with no progress.
    pub stalls: u64,
    /// Those waits that have yet to end.
    pub stalled: Vec<Stall>,
    /// Its open connections.
    pub connections: Vec<ConnectionStats>,
}

/// What waits in a [`Stall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Waiter {
    /// A peer's calls and messages, for room in the receive arena.
    Requests,
    /// Replies to this client's calls, for the same.
    Replies,
    /// A peer, for credit.
    Credits,
    /// Calls and messages that have arrived, for the application.
    Deliveries,
    /// This client's messages, for the peer.
    Sends,
    /// A close or shutdown, for the application's replies.
    Close,
    /// [`Op::alloc`](crate::Op::alloc), for the send arena.
    Allocations,
    /// Replies, or the operations of a shared ring, for a slot.
    Slots,
}

impl Waiter {
    /// Who waits for what, and the remedy.
    fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Requests => {
                ("requests wait for receive room", "drop some, or raise `receive_bytes`")
            }
            Self::Replies => {
                ("replies wait for receive room", "drop some, or raise `receive_bytes`")
            }
            Self::Credits => ("the peer waits for credit", "drop some, or raise `small_buffers`"),
            Self::Deliveries => ("messages wait for the application", "receive, and reap them"),
            Self::Sends => (
                "messages wait for the peer",
                "see its stalls, or raise its `receive_bytes` or `small_buffers`",
            ),
            Self::Close => ("a close waits for replies", "answer or fail them"),
            Self::Allocations => ("allocations wait for room", "drop some, or raise `send_bytes`"),
            Self::Slots => ("operations wait for a slot", "reap some, or raise `ring_depth`"),
        }
    }
}

/// A wait for room that has gone on for a second or more with no progress. It prints as one line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stall {
    /// What waits.
    pub waiter: Waiter,
    /// `Connection::to_bits`, or 0 if it concerns no connection. In JSON it is a string.
    #[serde(with = "decimal")]
    pub connection: u64,
    /// How many wait.
    pub count: u64,
    /// For how long.
    pub waited_ns: u64,
    /// What holds the room.
    pub holder: String,
    /// What to do, with the setting to raise if there is one.
    pub remedy: String,
}

impl Stall {
    pub(crate) fn new(
        waiter: Waiter,
        connection: u64,
        count: u64,
        waited_ns: u64,
        holder: String,
    ) -> Self {
        Self { waiter, connection, count, waited_ns, holder, remedy: waiter.describe().1.into() }
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { waiter, count, holder, remedy, .. } = self;
        write!(out, "{} ({count}): {holder}; {remedy}", waiter.describe().0)
    }
}

/// One connection's counters, for its present session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// `Connection::to_bits`. In JSON it is a string, since a double would round it.
    #[serde(with = "decimal")]
    pub handle: u64,
    /// Its link, peer and bulk path.
    pub info: ConnectionInfo,
    /// Operations that wait for credit or for room on the link.
    pub queued: u64,
    /// Messages that have arrived and wait for room or for the application.
    pub parked: u64,
    /// How many messages the peer may have on their way here.
    pub credit_window: u64,
    /// What has passed.
    pub traffic: Traffic,
}

/// What has passed over a connection. Bytes are those of headers and bodies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Traffic {
    /// Calls, replies, one-way messages and one-sided operations sent.
    pub messages_sent: u64,
    /// The same, received by the reactor.
    pub messages_received: u64,
    /// Bytes in the messages and writes sent, and in the peer's reads that the reactor served.
    pub bytes_sent: u64,
    /// Bytes in the messages and writes that the reactor received, and in this side's reads.
    pub bytes_received: u64,
    /// How often sending had to wait for credit.
    pub credit_stalls: u64,
    /// Operations that timed out.
    pub timeouts: u64,
    /// Bytes that this side read from or wrote to the peer's memory.
    pub direct_bytes: u64,
    /// Bytes that this side received as fragments.
    pub fragment_bytes: u64,
}

mod decimal {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(super) fn serialize<S: Serializer>(number: &u64, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(number)
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<u64, D::Error> {
        String::deserialize(input)?.parse().map_err(Error::custom)
    }
}
