//! Counters. A reactor keeps them in plain private fields, and copies them out when asked.

use crate::config::Idle;
use crate::info::ConnectionInfo;
use serde::{Deserialize, Serialize};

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
    /// Operations that failed, timeouts included.
    pub failed: u64,
    /// Operations that timed out.
    pub timeouts: u64,
    /// The bytes of its send arena that have ever been allocated: the most that were in use at
    /// once, and what fragmentation added.
    pub send_high_water: u64,
    /// Bytes of received buffers that are in use.
    pub receive_in_use: u64,
    /// The most that `receive_in_use` has been.
    pub receive_high_water: u64,
    /// Its open connections.
    pub connections: Vec<ConnectionStats>,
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
    /// Bytes in the messages sent.
    pub bytes_sent: u64,
    /// Bytes in the messages received.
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
