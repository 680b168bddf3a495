//! What a connection or listener turned out to be.

use serde::{Deserialize, Serialize};
use std::fmt;

/// What carries a connection's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// Verbs: `rdma://host:port`.
    Rdma,
    /// Shared memory on this host: `shm://name`.
    Shm,
    /// A socket: `tcp://host:port`.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Rdma => "rdma",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        })
    }
}

/// How the large messages that this side sends reach the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BulkPath {
    /// Fragments over frames.
    Fragments,
    /// One copy, by the peer, out of this side's pool.
    SharedPool,
    /// RDMA READ through a memory window over just that buffer.
    Window,
    /// RDMA READ with a key to the whole pool.
    PoolKey,
}

impl fmt::Display for BulkPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Fragments => "fragments",
            Self::SharedPool => "shared_pool",
            Self::Window => "window",
            Self::PoolKey => "pool_key",
        })
    }
}

/// The most addresses that one connection uses at once.
pub const MAX_PATHS: usize = 8;

/// Whether a path can be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PathState {
    /// It has neither joined nor failed yet.
    #[default]
    Connecting,
    /// It carries traffic, or would if a standby were needed.
    Up,
    /// It is dialled again and again.
    Down,
    /// Its address leads to another server. It is sent no message, and is dialled again.
    WrongServer,
}

impl fmt::Display for PathState {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Connecting => "connecting",
            Self::Up => "up",
            Self::Down => "down",
            Self::WrongServer => "wrong_server",
        })
    }
}

/// What a path has carried, over all its links. Bytes are those of bodies and of the frames of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PathCounters {
    /// Those that were sent again included.
    pub bytes_sent: u64,
    /// Likewise.
    pub bytes_received: u64,
    /// Bytes a second while it has large bodies to carry, as the peer last measured it; 0 before that.
    pub send_rate: u64,
    /// The same for the other direction, as this side last measured it.
    pub receive_rate: u64,
}

/// One path of a connection that was made with [`Op::all_paths`](crate::Op::all_paths).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PathInfo {
    /// The address that is dialled, or where it last came from; empty if it has never come.
    pub peer: String,
    /// The RDMA device; empty on tcp.
    pub device: String,
    /// Whether it is used only while no other kind of path is up.
    pub standby: bool,
    /// Whether it can be used.
    pub state: PathState,
    /// Why it is not up.
    pub cause: String,
    /// How often it was lost.
    pub losses: u64,
    /// What it has carried.
    #[serde(flatten)]
    pub counters: PathCounters,
}

/// The facts of a connection, every fallback among them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// The link in use. With several paths, this and the next five describe the one that opened it.
    pub transport: Transport,
    /// The other end: the address that was reached, or where an incoming connection came from.
    pub peer: String,
    /// The RDMA device; empty on other links.
    pub device: String,
    /// How large messages leave this side.
    pub bulk_path: BulkPath,
    /// Whether receives come from a shared receive queue.
    pub shared_receive_queue: bool,
    /// The enhanced connection establishment options that both NICs agreed on, if any.
    pub ece: Option<u32>,
    /// The largest body that both ends accept; 0 until the connection is accepted.
    pub max_message: usize,
    /// The longest header that both ends accept; 0 until then too.
    pub max_header: usize,
    /// Why earlier addresses of the list were passed over; empty if the first one worked.
    pub passed_over: String,
    /// Whether both ends proved that they know a secret.
    #[serde(default)]
    pub secret: bool,
    /// Whether it is carried by TLS.
    #[serde(default)]
    pub tls: bool,
    /// Whom the peer's certificate names: its first alternative name of the kinds `DNS:node1`,
    /// `URI:spiffe://a/b` and `IP:192.0.2.1`, or else its subject, as in `CN=node1,O=Acme`. Empty if
    /// it showed none.
    #[serde(default)]
    pub identity: String,
    /// Its paths, in the order of the dialler's addresses; empty unless it was made with `all_paths`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<PathInfo>,
}

impl ConnectionInfo {
    pub(crate) fn new(transport: Transport, peer: String, bulk_path: BulkPath) -> Self {
        Self {
            transport,
            peer,
            device: String::new(),
            bulk_path,
            shared_receive_queue: false,
            ece: None,
            max_message: 0,
            max_header: 0,
            passed_over: String::new(),
            secret: false,
            tls: false,
            identity: String::new(),
            paths: Vec::new(),
        }
    }
}
