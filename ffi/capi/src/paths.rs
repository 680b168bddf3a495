//! The paths of a connection that has several.

use crate::client::{characters, vr_client, vr_connection};
use crate::error::{invalid, status};
use crate::foreign::{Growable, write_growable};
use crate::handle::get;
use std::ffi::{c_char, c_int};
use verbring::Connection;

/// The most addresses that one connection uses at once.
pub const VR_MAX_PATHS: usize = 8;
const _: () = assert!(VR_MAX_PATHS == verbring::MAX_PATHS);

/// One path of a connection that was made with VR_OP_ALL_PATHS. Text that does not fit is cut.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vr_path_info {
    /// The size of this struct, as the caller was compiled with it.
    pub size: usize,
    /// 1 if it is used only while no other kind of path is up.
    pub standby: u64,
    /// How often it was lost.
    pub losses: u64,
    /// Those that were sent again included.
    pub bytes_sent: u64,
    /// Likewise.
    pub bytes_received: u64,
    /// Bytes a second while it has large bodies to carry, as last measured; 0 before that.
    pub send_rate: u64,
    /// The same for the other direction.
    pub receive_rate: u64,
    /// "connecting", "up", "down" or "wrong_server".
    pub state: [c_char; 16],
    /// The RDMA device; empty on tcp.
    pub device: [c_char; 64],
    /// The address that is dialled, or where it last came from; empty if it has never come.
    pub peer: [c_char; 320],
    /// Why it is not up.
    pub cause: [c_char; 512],
}

// SAFETY: numbers, laid out without gaps.
unsafe impl Growable for vr_path_info {
    const FIRST_SIZE: usize = 968;
}

/// Describes the path with this `number`, which is below vr_connection_info's `paths`. They are in the
/// order of the dialler's addresses. `size` is sizeof *info.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_client_path_info(
    client: Option<&vr_client>,
    connection: vr_connection,
    number: usize,
    info: *mut vr_path_info,
    size: usize,
) -> c_int {
    status(|| {
        let paths = get(client)?.connection_info(Connection::from_bits(connection))?.paths;
        let path = paths.get(number).ok_or_else(|| {
            invalid(format_args!("there is no path {number}; give one below {}", paths.len()))
        })?;
        let ours = vr_path_info {
            size,
            standby: path.standby.into(),
            losses: path.losses,
            bytes_sent: path.counters.bytes_sent,
            bytes_received: path.counters.bytes_received,
            send_rate: path.counters.send_rate,
            receive_rate: path.counters.receive_rate,
            state: characters(&path.state.to_string()),
            device: characters(&path.device),
            peer: characters(&path.peer),
            cause: characters(&path.cause),
        };
        // SAFETY: C passes the struct's size.
        unsafe { write_growable(&ours, info, size) }
    })
}
