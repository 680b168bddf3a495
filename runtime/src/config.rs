//! Settings, their defaults and their limits.

use crate::error::{Error, ErrorKind, Result};
use crate::trust::{Secret, Tls};
use serde::{Deserialize, Serialize};
use std::fmt::Debug;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The longest header that every connection carries, and the default of `Config::max_header`.
pub const MAX_HEADER: usize = 64;

/// The most that `Config::max_header` can be.
pub const LONGEST_HEADER: usize = 256;

const MIB: usize = 1 << 20;

/// The shortest and longest silence that a side may ask its peers to put up with.
pub(crate) const MIN_KEEPALIVE: Duration = Duration::from_millis(20);
pub(crate) const MAX_KEEPALIVE: Duration = Duration::from_secs(600);

/// What a reactor, or a thread in `Ring::wait`, does when there is nothing to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Idle {
    /// Spin, and never leave user space. Needs a core of its own.
    Busy,
    /// Spin, give way when the core is shared, and sleep after a quiet spell.
    #[default]
    Adaptive,
    /// Sleep at once.
    Sleep,
}

/// How much of this client's memory a peer may reach to move large messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bulk {
    /// Memory windows on verbs; on shm, a peer of the same user may read the pool.
    #[default]
    Auto,
    /// None: everything is copied through frames.
    Fragments,
    /// As `Auto`, but verbs peers get a key that reads the whole pool. For trusted fabrics.
    PoolKey,
}

/// Where a NIC may use PCIe relaxed ordering as it writes this client's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RelaxedOrdering {
    /// For what a completion on this side announces, and never for a peer's one-sided writes.
    #[default]
    Auto,
    /// Nowhere.
    Off,
    /// For peers' writes too. Two writes to the same bytes may then land in either order, even if
    /// the first had completed, unless a message came between them.
    On,
}

/// The settings of one client. Start from `Config::default()` and change fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Config {
    /// Names the client in statistics; at most 255 bytes.
    pub name: String,
    /// The largest body, 8 KiB to 1 GiB. Two ends agree on the lower. Default 16 MiB.
    pub max_message: usize,
    /// The longest header of a message, 64 to 256 bytes. Two ends agree on the lower. Default 64.
    pub max_header: usize,
    /// Connections at once, 1 to 60,000. Default 256.
    pub max_connections: usize,
    /// Rings at once, 1 to 128. Default 8.
    pub max_rings: usize,
    /// Operations in flight on one ring, 1 to 32,768. Work that is passed on, replies, cancels and
    /// closes have further slots of their own. Default 4,096.
    pub ring_depth: usize,
    /// Regions exposed at once on one connection, 1 to 4,096. Default 32.
    pub max_regions: usize,
    /// The send arena: at least twice `max_message`, of which one is kept for replies.
    /// Default 64 MiB.
    pub send_bytes: usize,
    /// The receive arena for bodies over 8 KiB: at least twice `max_message`, of which one is
    /// kept for replies. Default 48 MiB.
    pub receive_bytes: usize,
    /// Keep four more `max_message` of receive room, beside `receive_bytes`, for work that is
    /// passed on. Without it, peers that forward to each other can wait for ever. Default on.
    pub forwarding: bool,
    /// 8 KiB receive buffers beyond each connection's own one, 2 to 1,048,576. Half are lent to
    /// busy connections, and half are set aside for the replies to calls. Default 1,760.
    pub small_buffers: usize,
    /// The most messages that one peer may have on their way here, 1 to 4,096. Default 128.
    pub credits: usize,
    /// Back the pool with huge pages where the host has them. Default off.
    pub huge_pages: bool,
    /// How `Ring::wait` waits, and how a reactor started for this client alone idles.
    pub idle: Idle,
    /// The CPU of a reactor thread started for this client alone. Default: the last of the
    /// process's CPUs that has no reactor, or none if all have one.
    pub cpu: Option<usize>,
    /// Leave that thread to the scheduler, and pin it to no CPU. Default off.
    pub unpinned: bool,
    /// The longest that this side's reactor may stay silent before peers give it up, 20 ms to
    /// 10 minutes. An embedded context must be polled well within it. Default 4 s.
    pub keepalive: Duration,
    /// How long a peer may hold a buffer that it was told to let go, how long a close without
    /// a timeout may take, and how long a reply waits for room. Default 10 s.
    pub grace: Duration,
    /// How long each address gets to answer, and a connection to be accepted. Default 10 s.
    pub handshake_timeout: Duration,
    /// How long one path of several may be silent, while another is not, before it is given up:
    /// 20 ms to 10 minutes. The lower of the two ends' holds, and at most a quarter of `grace`.
    /// It also bounds the first try of each of a name's addresses. Default 1 s.
    pub path_timeout: Duration,
    /// How much memory peers may reach.
    pub bulk: Bulk,
    /// Talk to other users over shm. They never see the pool. Default off.
    pub shm_any_user: bool,
    /// Use a shared receive queue where the device has one. Default on.
    pub shared_receive_queue: bool,
    /// The IP type of service (traffic class) for rdma and tcp.
    pub type_of_service: Option<u8>,
    /// The local address, and so the device, that rdma and tcp connect from.
    pub source_address: Option<IpAddr>,
    /// Where a NIC may use PCIe relaxed ordering.
    pub relaxed_ordering: RelaxedOrdering,
    /// A NIC waits 4.096 µs times 2 to this power for an acknowledgement before it sends again:
    /// 1 to 31, as in `ibv_qp_attr`. Not on iWARP. Default 17, which is 537 ms.
    pub ack_timeout: u8,
    /// How often a NIC sends again before it gives the peer up, 0 to 7. The dialler's number holds
    /// for both ends. Not on iWARP. Default 6.
    pub retry_count: u8,
    /// Both ends of every connection must prove that they know it. Default: none, which admits
    /// whoever reaches a listener.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<Secret>,
    /// Listeners accept this one too, so that `secret` can be changed host by host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub second_secret: Option<Secret>,
    /// Every connection must be TLS 1.3, and so every address `tcp://`. Default: none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: String::new(),
            max_message: 16 * MIB,
            max_header: MAX_HEADER,
            max_connections: 256,
            max_rings: 8,
            ring_depth: 4096,
            max_regions: 32,
            send_bytes: 64 * MIB,
            receive_bytes: 48 * MIB,
            forwarding: true,
            small_buffers: 1760,
            credits: 128,
            huge_pages: false,
            idle: Idle::Adaptive,
            cpu: None,
            unpinned: false,
            keepalive: Duration::from_secs(4),
            grace: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(10),
            path_timeout: Duration::from_secs(1),
            bulk: Bulk::Auto,
            shm_any_user: false,
            shared_receive_queue: true,
            type_of_service: None,
            source_address: None,
            relaxed_ordering: RelaxedOrdering::Auto,
            ack_timeout: 17,
            retry_count: 6,
            secret: None,
            second_secret: None,
            tls: None,
        }
    }
}

impl Config {
    /// Checks every setting, and names the first that must change.
    pub fn check(&self) -> Result<()> {
        let (moment, day) = (Duration::from_millis(20), Duration::from_secs(86_400));
        within("the length of `name`", self.name.len(), 0..=255)?;
        within("`max_message`", self.max_message, 8192..=1 << 30)?;
        within("`max_header`", self.max_header, MAX_HEADER..=LONGEST_HEADER)?;
        within("`max_connections`", self.max_connections, 1..=60_000)?;
        within("`max_rings`", self.max_rings, 1..=128)?;
        within("`ring_depth`", self.ring_depth, 1..=32_768)?;
        within("`max_regions`", self.max_regions, 1..=4096)?;
        within("`small_buffers`", self.small_buffers, 2..=1 << 20)?;
        within("`credits`", self.credits, 1..=4096)?;
        within("`keepalive`", self.keepalive, MIN_KEEPALIVE..=MAX_KEEPALIVE)?;
        within("`grace`", self.grace, moment..=day)?;
        within("`handshake_timeout`", self.handshake_timeout, moment..=day)?;
        within("`path_timeout`", self.path_timeout, MIN_KEEPALIVE..=MAX_KEEPALIVE)?;
        within("`ack_timeout`", self.ack_timeout, 1..=31)?;
        within("`retry_count`", self.retry_count, 0..=7)?;
        if self.secret.is_none() && self.second_secret.is_some() {
            let detail = "there is a `second_secret` but no `secret`; set that first";
            return Err(Error::new(ErrorKind::InvalidInput, detail));
        }
        let arena = 2 * self.max_message..=1 << 40;
        within("`send_bytes`, at least twice `max_message`,", self.send_bytes, arena.clone())?;
        within("`receive_bytes`, at least twice `max_message`,", self.receive_bytes, arena)
    }

    /// A failover has to end before whoever waits for it loses patience.
    pub(crate) fn effective_path_timeout(&self) -> Duration {
        self.path_timeout.min(self.grace / 4)
    }
}

pub(crate) fn within<T: PartialOrd + Debug>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    let detail = format!("{what} is {value:?}; set it between {low:?} and {high:?}");
    Err(Error::new(ErrorKind::InvalidInput, detail))
}

/// The settings of a `Context`, or of every context of a `Runtime`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ContextConfig {
    /// What a reactor does when it has no work.
    pub idle: Idle,
    /// One reactor thread for each of these CPUs; a `Context` has no thread and ignores it.
    /// Default: one, on the last CPU allowed.
    pub cpus: Vec<usize>,
    /// Leave those threads to the scheduler, and pin them to no CPU. Default off.
    pub unpinned: bool,
    /// The most that all clients' `Config::footprint`s may add up to. Default: no bound but
    /// each client's own.
    pub memory: Option<usize>,
}
