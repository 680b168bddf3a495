//! The option structs.

use crate::error::{Failure, invalid, number, status};
use crate::foreign::{Growable, array, read_growable, string, write_growable};
use crate::security::read_security;
use std::ffi::{c_char, c_int};
use std::ptr;
use std::time::Duration;
use verbring::{Bulk, Config, ContextConfig, Idle, RelaxedOrdering};

/// Spin, give way when the core is shared, and sleep after a quiet spell.
pub const VR_IDLE_ADAPTIVE: u32 = 0;
/// Spin, and never leave user space. Needs a core of its own.
pub const VR_IDLE_BUSY: u32 = 1;
/// Sleep at once.
pub const VR_IDLE_SLEEP: u32 = 2;

/// Peers reach large messages through memory windows on verbs; on shm, a peer of the same user
/// may read the pool.
pub const VR_BULK_AUTO: u32 = 0;
/// Peers reach no memory: everything is copied through frames.
pub const VR_BULK_FRAGMENTS: u32 = 1;
/// As VR_BULK_AUTO, but verbs peers get a key that reads the whole pool. For trusted fabrics.
pub const VR_BULK_POOL_KEY: u32 = 2;

/// A NIC may use PCIe relaxed ordering for what a completion on this side announces, and never
/// for a peer's one-sided writes.
pub const VR_RELAXED_ORDERING_AUTO: u32 = 0;
/// It may not use it.
pub const VR_RELAXED_ORDERING_OFF: u32 = 1;
/// It may for peers' writes too. Two writes to the same bytes may then land in either order, even
/// if the first had completed, unless a message came between them.
pub const VR_RELAXED_ORDERING_ON: u32 = 2;

/// The settings of one client. Start from vr_config_default() and change fields.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vr_config {
    /// The size of this struct, as the caller was compiled with it.
    pub size: usize,
    /// Names the client in statistics: at most 255 bytes, or null.
    pub name: *const c_char,
    /// The largest body, 8 KiB to 1 GiB. Two ends agree on the lower. Default 16 MiB.
    pub max_message: usize,
    /// Connections at once. Default 256.
    pub max_connections: usize,
    /// Rings at once. Default 8.
    pub max_rings: usize,
    /// Operations in flight on one ring; work that is passed on, replies, cancels and closes have
    /// more. Default 4,096.
    pub ring_depth: usize,
    /// Regions exposed at once on one connection. Default 32.
    pub max_regions: usize,
    /// The send arena: at least twice `max_message`. Default 64 MiB.
    pub send_bytes: usize,
    /// The receive arena for bodies over 8 KiB: at least twice `max_message`. Default 48 MiB.
    pub receive_bytes: usize,
    /// 8 KiB receive buffers beyond each connection's own one. Default 1,760.
    pub small_buffers: usize,
    /// The most messages that one peer may have on their way here. Default 128.
    pub credits: usize,
    /// The longest that this side may stay silent before peers give it up. An embedded reactor
    /// must be driven well within it. Default 4 s.
    pub keepalive_ns: u64,
    /// How long a peer may hold a buffer that it was told to let go, how long a close without a
    /// timeout may take, and how long a reply waits for room. Default 10 s.
    pub grace_ns: u64,
    /// How long each address gets to answer, and a connection to be accepted. Default 10 s.
    pub handshake_timeout_ns: u64,
    /// The local IP address that rdma and tcp connect from, or null.
    pub source_address: *const c_char,
    /// The CPU of the reactor in VR_MODE_THREAD. Default -1: the last of the process's CPUs that
    /// has no reactor, or none if all have one.
    pub cpu: i32,
    /// The IP type of service for rdma and tcp, 0 to 255. Default -1: the system's.
    pub type_of_service: i32,
    /// VR_IDLE_: how vr_ring_wait() waits, and how the reactor in VR_MODE_THREAD idles.
    pub idle: u32,
    /// VR_BULK_: how much memory peers may reach.
    pub bulk: u32,
    /// Non-zero: back the pool with huge pages where the host has them. Default 0.
    pub huge_pages: u16,
    /// Non-zero: talk to other users over shm. They never see the pool. Default 0.
    pub shm_any_user: u16,
    /// Non-zero: use a shared receive queue where the device has one. Default 1.
    pub shared_receive_queue: u16,
    /// Zero.
    pub reserved: u16,
    /// Non-zero: keep four more `max_message` of receive room for work that is passed on. Without
    /// it, peers that forward to each other can wait for ever. Default 1.
    pub forwarding: u32,
    /// Non-zero: pin the reactor of VR_MODE_THREAD to no CPU. Default 0.
    pub unpinned: u32,
    /// A NIC waits 4.096 us times 2 to this power for an acknowledgement before it sends again:
    /// 1 to 31, as in `ibv_qp_attr`. Not on iWARP. Default 17, which is 537 ms.
    pub ack_timeout: u16,
    /// How often a NIC sends again before it gives the peer up, 0 to 7. The dialler's number holds
    /// for both ends. Not on iWARP. Default 6.
    pub retry_count: u16,
    /// VR_RELAXED_ORDERING_: where a NIC may use PCIe relaxed ordering.
    pub relaxed_ordering: u32,
    /// Both ends of every connection must prove that they know it: one line of 32 to 1,024
    /// printable ASCII characters. Default null, which admits whoever reaches a listener.
    pub secret: *const c_char,
    /// Or the path of a file with it, which others cannot read.
    pub secret_file: *const c_char,
    /// Listeners accept this one too, so that the first can be changed host by host. Or null.
    pub second_secret: *const c_char,
    /// Or the path of a file with that.
    pub second_secret_file: *const c_char,
    /// With any `tls_` field set, every connection must be TLS 1.3, and so every address tcp://.
    /// This PEM file has the authorities to trust. Needed to connect, and for `tls_mutual`.
    pub tls_ca_file: *const c_char,
    /// This side's certificate, then any intermediate ones. Needed to listen, and to connect to a
    /// listener with `tls_mutual`.
    pub tls_certificate_file: *const c_char,
    /// Its private key, with no passphrase, in a file that others cannot read.
    pub tls_key_file: *const c_char,
    /// The name that a listener's certificate must have. Default null: the address's host.
    pub tls_server_name: *const c_char,
    /// Non-zero: listeners admit only peers with a certificate from `tls_ca_file`. Default 0.
    pub tls_mutual: u64,
    /// The longest header of a message, VR_MAX_HEADER to VR_LONGEST_HEADER. Two ends agree on the lower.
    pub max_header: usize,
    /// How long one path of several may be silent, while another is not, before it is given up. The
    /// lower of the two ends' holds, and at most a quarter of `grace_ns`. Default 1 s.
    pub path_timeout_ns: u64,
}

// SAFETY: numbers and raw pointers, laid out without gaps.
unsafe impl Growable for vr_config {
    const FIRST_SIZE: usize = 144;
}

impl Default for vr_config {
    fn default() -> Self {
        let config = Config::default();
        Self {
            size: size_of::<Self>(),
            name: ptr::null(),
            max_message: config.max_message,
            max_connections: config.max_connections,
            max_rings: config.max_rings,
            ring_depth: config.ring_depth,
            max_regions: config.max_regions,
            send_bytes: config.send_bytes,
            receive_bytes: config.receive_bytes,
            small_buffers: config.small_buffers,
            credits: config.credits,
            keepalive_ns: config.keepalive.as_nanos() as u64,
            grace_ns: config.grace.as_nanos() as u64,
            handshake_timeout_ns: config.handshake_timeout.as_nanos() as u64,
            source_address: ptr::null(),
            cpu: -1,
            type_of_service: -1,
            idle: VR_IDLE_ADAPTIVE,
            bulk: VR_BULK_AUTO,
            huge_pages: config.huge_pages.into(),
            shm_any_user: config.shm_any_user.into(),
            shared_receive_queue: config.shared_receive_queue.into(),
            reserved: 0,
            forwarding: config.forwarding.into(),
            unpinned: config.unpinned.into(),
            ack_timeout: config.ack_timeout.into(),
            retry_count: config.retry_count.into(),
            relaxed_ordering: VR_RELAXED_ORDERING_AUTO,
            secret: ptr::null(),
            secret_file: ptr::null(),
            second_secret: ptr::null(),
            second_secret_file: ptr::null(),
            tls_ca_file: ptr::null(),
            tls_certificate_file: ptr::null(),
            tls_key_file: ptr::null(),
            tls_server_name: ptr::null(),
            tls_mutual: 0,
            max_header: config.max_header,
            path_timeout_ns: config.path_timeout.as_nanos() as u64,
        }
    }
}

/// # Safety
/// `theirs` is null for the defaults, or as the header describes it.
pub(crate) unsafe fn read_config(theirs: *const vr_config) -> Result<Config, Failure> {
    // SAFETY: the caller's promise.
    let theirs = unsafe { read_growable(theirs, vr_config::default()) }?;
    // SAFETY: the caller's promise covers the strings.
    let text = |text: *const c_char, what| (!text.is_null()).then(|| unsafe { string(text, what) });
    check_reserved(theirs.reserved)?;
    let mut config = Config::default();
    config.name = text(theirs.name, "`name`").transpose()?.unwrap_or_default().into();
    config.max_message = theirs.max_message;
    config.max_header = theirs.max_header;
    config.max_connections = theirs.max_connections;
    config.max_rings = theirs.max_rings;
    config.ring_depth = theirs.ring_depth;
    config.max_regions = theirs.max_regions;
    config.send_bytes = theirs.send_bytes;
    config.receive_bytes = theirs.receive_bytes;
    config.small_buffers = theirs.small_buffers;
    config.credits = theirs.credits;
    config.keepalive = Duration::from_nanos(theirs.keepalive_ns);
    config.grace = Duration::from_nanos(theirs.grace_ns);
    config.handshake_timeout = Duration::from_nanos(theirs.handshake_timeout_ns);
    config.path_timeout = Duration::from_nanos(theirs.path_timeout_ns);
    if let Some(address) = text(theirs.source_address, "`source_address`").transpose()? {
        let not_ip = |_| invalid("`source_address` is not an IP address; give one with no port");
        config.source_address = Some(address.parse().map_err(not_ip)?);
    }
    config.cpu = optional(theirs.cpu, "`cpu`")?;
    config.type_of_service = optional(theirs.type_of_service, "`type_of_service`")?;
    config.idle = idle(theirs.idle)?;
    config.bulk = match theirs.bulk {
        VR_BULK_AUTO => Bulk::Auto,
        VR_BULK_FRAGMENTS => Bulk::Fragments,
        VR_BULK_POOL_KEY => Bulk::PoolKey,
        other => return Err(invalid(format_args!("`bulk` is {other}; use a VR_BULK_ value"))),
    };
    config.huge_pages = theirs.huge_pages != 0;
    config.shm_any_user = theirs.shm_any_user != 0;
    config.shared_receive_queue = theirs.shared_receive_queue != 0;
    config.forwarding = theirs.forwarding != 0;
    config.unpinned = theirs.unpinned != 0;
    config.ack_timeout = byte(theirs.ack_timeout, "`ack_timeout`")?;
    config.retry_count = byte(theirs.retry_count, "`retry_count`")?;
    config.relaxed_ordering = relaxed_ordering(theirs.relaxed_ordering)?;
    // SAFETY: the caller's promise covers the strings.
    unsafe { read_security(&theirs, &mut config) }?;
    config.check()?;
    Ok(config)
}

fn optional<T: TryFrom<i32>>(value: i32, what: &str) -> Result<Option<T>, Failure> {
    let out_of_range =
        |_| invalid(format_args!("{what} cannot be {value}; use -1 for the default"));
    (value != -1).then(|| value.try_into().map_err(out_of_range)).transpose()
}

fn byte(value: u16, what: &str) -> Result<u8, Failure> {
    value.try_into().map_err(|_| {
        invalid(format_args!("{what} cannot be {value}; see verbring.h for its range"))
    })
}

fn idle(value: u32) -> Result<Idle, Failure> {
    match value {
        VR_IDLE_ADAPTIVE => Ok(Idle::Adaptive),
        VR_IDLE_BUSY => Ok(Idle::Busy),
        VR_IDLE_SLEEP => Ok(Idle::Sleep),
        other => Err(invalid(format_args!("`idle` is {other}; use a VR_IDLE_ value"))),
    }
}

fn relaxed_ordering(value: u32) -> Result<RelaxedOrdering, Failure> {
    match value {
        VR_RELAXED_ORDERING_AUTO => Ok(RelaxedOrdering::Auto),
        VR_RELAXED_ORDERING_OFF => Ok(RelaxedOrdering::Off),
        VR_RELAXED_ORDERING_ON => Ok(RelaxedOrdering::On),
        other => Err(invalid(format_args!(
            "`relaxed_ordering` is {other}; use a VR_RELAXED_ORDERING_ value"
        ))),
    }
}

pub(crate) fn check_reserved(value: impl Into<u64>) -> Result<(), Failure> {
    if value.into() == 0 { Ok(()) } else { Err(invalid("`reserved` is set; leave it zero")) }
}

/// Fills in the defaults: vr_config_default(&config, sizeof config).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_config_default(config: *mut vr_config, size: usize) -> c_int {
    // SAFETY: C passes the struct's size.
    status(|| unsafe { write_growable(&vr_config::default(), config, size) })
}

/// Checks every setting, and returns the bytes of memory that such a client takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_config_footprint(config: *const vr_config) -> i64 {
    // SAFETY: C passes a config or null.
    number(|| Ok(unsafe { read_config(config) }?.footprint() as i64))
}

/// The settings of a context, or of every context of a runtime. Start from
/// vr_context_config_default() and change fields.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vr_context_config {
    /// The size of this struct, as the caller was compiled with it.
    pub size: usize,
    /// A runtime has one reactor thread for each of these CPUs. Default: one, chosen as for
    /// `vr_config.cpu`.
    pub cpus: *const usize,
    /// How many `cpus` there are.
    pub cpus_len: usize,
    /// The most that all clients' footprints may add up to. Default 0: no bound.
    pub memory: usize,
    /// VR_IDLE_: what a reactor does when it has no work.
    pub idle: u32,
    /// Zero.
    pub reserved: u32,
    /// Non-zero: pin a runtime's threads to no CPU. Default 0.
    pub unpinned: u64,
}

// SAFETY: numbers and a raw pointer, laid out without gaps.
unsafe impl Growable for vr_context_config {
    const FIRST_SIZE: usize = 40;
}

/// # Safety
/// `theirs` is null for the defaults, or as the header describes it.
pub(crate) unsafe fn read_context_config(
    theirs: *const vr_context_config,
) -> Result<ContextConfig, Failure> {
    // SAFETY: the caller's promise.
    let theirs = unsafe { read_growable(theirs, vr_context_config::default()) }?;
    check_reserved(theirs.reserved)?;
    let mut config = ContextConfig::default();
    // SAFETY: the caller's promise covers the array.
    config.cpus = unsafe { array(theirs.cpus, theirs.cpus_len, "`cpus`") }?.into();
    config.memory = (theirs.memory != 0).then_some(theirs.memory);
    config.idle = idle(theirs.idle)?;
    config.unpinned = theirs.unpinned != 0;
    Ok(config)
}

/// Fills in the defaults: vr_context_config_default(&config, sizeof config).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_context_config_default(
    config: *mut vr_context_config,
    size: usize,
) -> c_int {
    // SAFETY: C passes the struct's size.
    status(|| unsafe { write_growable(&vr_context_config::default(), config, size) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(theirs: vr_config) -> Option<Config> {
        // SAFETY: a whole struct, whose strings are null.
        unsafe { read_config(&theirs) }.ok()
    }

    #[test]
    fn the_settings_of_the_nic_are_read_checked_and_absent_for_older_programs() {
        let default = vr_config::default();
        let tuned = vr_config {
            ack_timeout: 14,
            retry_count: 7,
            relaxed_ordering: VR_RELAXED_ORDERING_OFF,
            ..default
        };
        let config = read(tuned).unwrap();
        assert_eq!(
            (config.ack_timeout, config.retry_count, config.relaxed_ordering),
            (14, 7, RelaxedOrdering::Off)
        );
        assert_eq!(read(default), Some(Config::default()));
        assert_eq!(read(vr_config { size: vr_config::FIRST_SIZE, ..tuned }), read(default));
        assert_eq!(read(vr_config { ack_timeout: 0, ..default }), None);
        assert_eq!(read(vr_config { retry_count: 8, ..default }), None);
        assert_eq!(read(vr_config { retry_count: 256, ..default }), None);
        assert_eq!(read(vr_config { relaxed_ordering: 3, ..default }), None);
    }
}
