//! Calls over a connection that looks after itself.

use crate::buf::vr_buf;
use crate::client::vr_connection;
use crate::completion::vr_completion;
use crate::cqe_slot::CqeSlot;
use crate::error::status;
use crate::foreign::{array, required, string};
use crate::handle::{create, get, handle, take};
use crate::shared_ring::vr_shared_ring;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;
use verbring::Buffers;
use verbring::blocking::Channel;

/// Calls to one server, from any number of threads, over a connection that is made when it is first
/// needed and again whenever it is lost.
pub struct vr_channel;
handle!(vr_channel => Channel, tag 14);

fn with_timeout(channel: &Channel, timeout_ns: u64) -> Channel {
    channel.with_timeout((timeout_ns != 0).then(|| Duration::from_nanos(timeout_ns)))
}

/// Takes a list of addresses, as vr_op_connect() does. Nothing is dialled until it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_channel_new(
    ring: Option<&vr_shared_ring>,
    addresses: *const c_char,
    channel: Option<&mut MaybeUninit<*mut vr_channel>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes a string.
        let addresses = unsafe { string(addresses, "the address list") }?;
        create(channel, || Ok(Channel::new(get(ring)?, addresses)))
    })
}

/// As vr_channel_new(), for a connection with VR_OP_ALL_PATHS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_channel_new_all_paths(
    ring: Option<&vr_shared_ring>,
    addresses: *const c_char,
    channel: Option<&mut MaybeUninit<*mut vr_channel>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes a string.
        let addresses = unsafe { string(addresses, "the address list") }?;
        create(channel, || Ok(Channel::with_all_paths(get(ring)?, addresses)))
    })
}

/// Makes a call, with a `body` that is given away or null, and waits for its end. On 0, look at the
/// completion's `result`, and let go of it with vr_completion_drop(). On an error, the body is still
/// yours.
///
/// The call waits for the connection until its timeout, and then fails with why there is none. With a
/// timeout of 0 only that wait is bounded, by `handshake_timeout_ns` for each entry of its list.
/// A call that a draining or lost
/// server never saw goes on the next connection. None is ever sent twice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_channel_call(
    channel: Option<&vr_channel>,
    header: *const c_void,
    header_len: usize,
    body: *mut vr_buf,
    timeout_ns: u64,
    completion: Option<&mut MaybeUninit<*mut vr_completion>>,
) -> c_int {
    status(|| {
        let (channel, out) = (get(channel)?, required(completion, "the output")?);
        // SAFETY: C passes the array's size.
        let header = unsafe { array(header.cast(), header_len, "the header") }?;
        let body = if body.is_null() { Buffers::None } else { take(body)? };
        let mut cqe_slot = CqeSlot::new();
        cqe_slot.show(with_timeout(channel, timeout_ns).complete_call(header, body));
        out.write(cqe_slot.hand_over());
        Ok(())
    })
}

/// Waits, as a call does, until it is connected, and gives the handle for any other operation. That
/// stays the same when it reconnects.
#[unsafe(no_mangle)]
pub extern "C" fn vr_channel_connect(
    channel: Option<&vr_channel>,
    timeout_ns: u64,
    connection: Option<&mut MaybeUninit<vr_connection>>,
) -> c_int {
    status(|| {
        let (channel, out) = (get(channel)?, required(connection, "the output")?);
        out.write(with_timeout(channel, timeout_ns).connect()?.to_bits());
        Ok(())
    })
}

/// Starts closing its connection in good order. No other thread may be in a call on it.
#[unsafe(no_mangle)]
pub extern "C" fn vr_channel_drop(channel: *mut vr_channel) -> c_int {
    status(|| take(channel).map(drop))
}
