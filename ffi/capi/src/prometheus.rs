//! Counters in Prometheus's text format.

use crate::client::vr_client;
use crate::context::{exclusive, vr_context, vr_runtime};
use crate::error::{Failure, number};
use crate::foreign::{copy_text, output};
use crate::handle::get;
use std::ffi::c_char;
use verbring::Stats;

/// # Safety
/// `text` points at `size` bytes.
unsafe fn write(stats: &Stats, text: *mut c_char, size: usize) -> Result<i64, Failure> {
    let whole = stats.to_prometheus();
    // SAFETY: the caller's promise.
    copy_text(&whole, unsafe { output(text.cast(), size) }?);
    Ok(whole.len() as i64)
}

/// As vr_client_stats(), in Prometheus's text format, under the names that
/// `verbring stats --prometheus` gives them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_client_prometheus(
    client: Option<&vr_client>,
    text: *mut c_char,
    size: usize,
) -> i64 {
    // SAFETY: C passes the array's size.
    number(|| unsafe { write(&get(client)?.stats()?, text, size) })
}

/// As vr_client_prometheus(), for all the context's clients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_context_prometheus(
    context: Option<&mut vr_context>,
    text: *mut c_char,
    size: usize,
) -> i64 {
    // SAFETY: C passes the array's size.
    number(|| unsafe { write(&exclusive(context.as_deref())?.stats(), text, size) })
}

/// As vr_client_prometheus(), for all the runtime's reactors and clients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_runtime_prometheus(
    runtime: Option<&vr_runtime>,
    text: *mut c_char,
    size: usize,
) -> i64 {
    // SAFETY: C passes the array's size.
    number(|| unsafe { write(&get(runtime)?.stats()?, text, size) })
}
