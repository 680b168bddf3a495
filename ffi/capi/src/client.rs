//! Attaching, and what a client can be asked.

use crate::config::{read_config, vr_config};
use crate::error::{Failure, invalid, number, status};
use crate::foreign::{Growable, copy_text, output, required, write_growable};
use crate::handle::{create, get, handle, take};
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use verbring::{Client, Connection, Mode, Request, Stats};

/// The reactor has a pinned thread of its own.
pub const VR_MODE_THREAD: u32 = 0;
/// The client's own rings drive the reactor whenever they submit, peek or wait.
pub const VR_MODE_EMBEDDED: u32 = 1;
/// The reactor is in `verbring daemon`.
pub const VR_MODE_DAEMON: u32 = 2;

/// An attachment to a reactor: a pool, rings, and connections that any of its rings may use.
pub struct vr_client;
handle!(vr_client => Client, tag 1);

/// Names a connection of one client. It is checked on every use, and needs no freeing.
pub type vr_connection = u64;

/// In the completion of an operation that concerns no connection.
pub const VR_CONNECTION_NONE: u64 = 0;
/// The client itself, for one-sided operations on its own regions.
#[allow(dead_code, reason = "only C names it")]
pub const VR_CONNECTION_LOCAL: u64 = 0xffff_ffff_ffff_ffff;

/// Names a call that waits for its reply. Copy it, and reply at any time from any ring.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vr_request {
    /// Means nothing to the application.
    pub bits: [u64; 3],
}

/// Names a large message whose body is still with its sender; see VR_OP_PLACING. Copy it, and answer
/// it once, from any ring, with vr_op_place() or vr_op_decline().
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vr_offer {
    /// Means nothing to the application.
    pub bits: [u64; 3],
}

/// Attaches to a reactor, sizing and faulting in the pool. `socket` is the daemon's path for
/// VR_MODE_DAEMON, and otherwise null. A null `config` means the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_client_attach(
    mode: u32,
    socket: *const c_char,
    config: *const vr_config,
    client: Option<&mut MaybeUninit<*mut vr_client>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes a string or null.
        let socket = (!socket.is_null()).then(|| unsafe { CStr::from_ptr(socket) });
        let mode = match (mode, socket.map(|path| OsStr::from_bytes(path.to_bytes()))) {
            (VR_MODE_THREAD, None) => Mode::Thread,
            (VR_MODE_EMBEDDED, None) => Mode::Embedded,
            (VR_MODE_DAEMON, path) => Mode::Daemon(required(path, "the daemon's socket")?.into()),
            _ => {
                return Err(invalid(
                    "no such mode; use a VR_MODE_ value, and a socket only with the daemon",
                ));
            }
        };
        // SAFETY: C passes a config or null.
        create(client, || Ok(Client::attach(mode, unsafe { read_config(config) }?)?))
    })
}

/// Gives the handle up. The client detaches, cutting its connections, once its rings are dropped
/// too; vr_op_shutdown() closes them in good order first.
#[unsafe(no_mangle)]
pub extern "C" fn vr_client_drop(client: *mut vr_client) -> c_int {
    status(|| take(client).map(drop))
}

/// 1 until the reactor stops, then 0.
#[unsafe(no_mangle)]
pub extern "C" fn vr_client_is_attached(client: Option<&vr_client>) -> c_int {
    number(|| Ok(get(client)?.is_attached().into()))
}

/// 1 if the caller has given the request up or is gone, so that a reply would be dropped. 0 is
/// only advice: the news may be on its way, have been crowded out, or be over five minutes old.
/// It is 0 for the empty request of a one-way message.
#[unsafe(no_mangle)]
pub extern "C" fn vr_client_is_cancelled(client: Option<&vr_client>, request: vr_request) -> c_int {
    let is_call = request.bits != [0; 3];
    number(|| Ok((get(client)?.is_cancelled(Request::from_bits(request.bits)) && is_call).into()))
}

/// The facts of a connection, every fallback among them. Text that does not fit is cut.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vr_connection_info {
    /// The size of this struct, as the caller was compiled with it.
    pub size: usize,
    /// The largest body that both ends accept; 0 until the connection is accepted.
    pub max_message: usize,
    /// The enhanced connection establishment options that both NICs agreed on, or -1.
    pub ece: i64,
    /// 1 if receives come from a shared receive queue.
    pub shared_receive_queue: u64,
    /// "rdma", "shm" or "tcp".
    pub transport: [c_char; 16],
    /// How large messages leave: "fragments", "shared_pool", "window" or "pool_key".
    pub bulk_path: [c_char; 16],
    /// The RDMA device; empty on other links.
    pub device: [c_char; 64],
    /// The address that was reached, or where an incoming connection came from.
    pub peer: [c_char; 320],
    /// Why earlier addresses of the list were passed over; empty if the first one worked.
    pub passed_over: [c_char; 1024],
    /// The longest header that both ends accept; 0 until the connection is accepted.
    pub max_header: usize,
    /// How many paths it has for vr_client_path_info(); 0 unless it was made with VR_OP_ALL_PATHS.
    pub paths: usize,
}

// SAFETY: numbers, laid out without gaps.
unsafe impl Growable for vr_connection_info {
    const FIRST_SIZE: usize = 1472;
}

/// Describes a connection that is open or incoming. `size` is sizeof *info.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_client_connection_info(
    client: Option<&vr_client>,
    connection: vr_connection,
    info: *mut vr_connection_info,
    size: usize,
) -> c_int {
    status(|| {
        let known = get(client)?.connection_info(Connection::from_bits(connection))?;
        let ours = vr_connection_info {
            size,
            max_message: known.max_message,
            ece: known.ece.map_or(-1, i64::from),
            shared_receive_queue: known.shared_receive_queue.into(),
            transport: characters(&known.transport.to_string()),
            bulk_path: characters(&known.bulk_path.to_string()),
            device: characters(&known.device),
            peer: characters(&known.peer),
            passed_over: characters(&known.passed_over),
            max_header: known.max_header,
            paths: known.paths.len(),
        };
        // SAFETY: C passes the struct's size.
        unsafe { write_growable(&ours, info, size) }
    })
}

pub(crate) fn characters<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = [0; N];
    copy_text(text, &mut bytes);
    bytes.map(|byte| c_char::from_ne_bytes([byte]))
}

/// Writes the counters of the client and its reactor as JSON. Like snprintf(), it writes at most
/// `size` bytes with the NUL, and returns the length of the whole text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_client_stats(
    client: Option<&vr_client>,
    json: *mut c_char,
    size: usize,
) -> i64 {
    // SAFETY: C passes the array's size.
    number(|| unsafe { write_stats(&get(client)?.stats()?, json, size) })
}

/// # Safety
/// `json` points at `size` bytes.
pub(crate) unsafe fn write_stats(
    stats: &Stats,
    json: *mut c_char,
    size: usize,
) -> Result<i64, Failure> {
    let text = serde_json::to_string(stats).expect("counters and names are valid JSON");
    // SAFETY: the caller's promise.
    copy_text(&text, unsafe { output(json.cast(), size) }?);
    Ok(text.len() as i64)
}
