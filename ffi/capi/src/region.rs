//! Memory that others may write: exposed regions, and the application's added memory.

use crate::buf::vr_buf;
use crate::error::{attempt, number, status};
use crate::foreign::{array, output, required};
use crate::handle::{create, get, handle, take};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use verbring::{Memory, Region};

/// An exposed buffer, which a peer may change at any time. vr_completion_take_region() gives it.
pub struct vr_region;
handle!(vr_region => Region, tag 5);

/// What the peer calls the region: send it in a message. It is never reused.
#[unsafe(no_mangle)]
pub extern "C" fn vr_region_handle(
    region: Option<&vr_region>,
    handle: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    status(|| {
        required(handle, "the output")?.write(get(region)?.handle().to_bits());
        Ok(())
    })
}

/// The size in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn vr_region_size(region: Option<&vr_region>) -> i64 {
    number(|| Ok(get(region)?.size() as i64))
}

/// Copies bytes out. A write that is under way may be seen in part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_region_read_at(
    region: Option<&vr_region>,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> c_int {
    status(|| {
        let region = get(region)?;
        // The range comes first, since the output is cleared before it is filled.
        region.read_at(offset.saturating_add(len), &mut [])?;
        // SAFETY: C passes the array's size.
        Ok(region.read_at(offset, unsafe { output(into.cast(), len) }?)?)
    })
}

/// Copies bytes in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_region_write_at(
    region: Option<&vr_region>,
    offset: usize,
    bytes: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: C passes the array's size.
    status(
        || Ok(get(region)?.write_at(offset, unsafe { array(bytes.cast(), len, "the source") }?)?),
    )
}

/// The word at `offset`, a multiple of 8, or null. The CPU's atomic operations on it are atomic
/// with peers' compare-and-swap and fetch-and-add. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn vr_region_atomic(region: Option<&vr_region>, offset: usize) -> *mut u64 {
    attempt(|| Ok(get(region)?.atomic(offset)?.as_ptr())).unwrap_or(ptr::null_mut())
}

/// Revokes the region without waiting; its buffer goes home afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn vr_region_drop(region: *mut vr_region) -> c_int {
    status(|| take(region).map(drop))
}

/// Memory that the application has added, which operations can send from and fill.
/// vr_completion_take_memory() gives it.
pub struct vr_memory;
handle!(vr_memory => Memory, tag 6);

/// The size in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn vr_memory_size(memory: Option<&vr_memory>) -> i64 {
    number(|| Ok(get(memory)?.size() as i64))
}

/// 1 if a region of it takes VR_FLUSH_PERSISTENT, since it is a shared mapping of a file on a disk.
#[unsafe(no_mangle)]
pub extern "C" fn vr_memory_is_persistent(memory: Option<&vr_memory>) -> c_int {
    number(|| Ok(get(memory)?.is_persistent().into()))
}

/// 1 if the reactor is a daemon's that cannot reach it. Its bytes are then copied through the pool,
/// and it cannot be exposed.
#[unsafe(no_mangle)]
pub extern "C" fn vr_memory_is_copied(memory: Option<&vr_memory>) -> c_int {
    number(|| Ok(get(memory)?.is_copied().into()))
}

/// Names `len` bytes, at most 2 GiB, as a body or destination. To touch them, use your own mapping.
#[unsafe(no_mangle)]
pub extern "C" fn vr_memory_slice(
    memory: Option<&vr_memory>,
    offset: usize,
    len: usize,
    slice: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    status(|| create(slice, || Ok(get(memory)?.slice(offset, len)?.into())))
}

/// Gives the handle up. The runtime holds the memory until vr_op_remove_memory() has completed or
/// the client detaches.
#[unsafe(no_mangle)]
pub extern "C" fn vr_memory_drop(memory: *mut vr_memory) -> c_int {
    status(|| take(memory).map(drop))
}
