//! Settings for a program that makes a few calls and exits.

use crate::config::vr_config;
use crate::error::status;
use crate::foreign::write_growable;
use std::ffi::c_int;
use verbring::Config;

fn small() -> vr_config {
    let small = Config::small();
    vr_config {
        max_connections: small.max_connections,
        max_rings: small.max_rings,
        ring_depth: small.ring_depth,
        send_bytes: small.send_bytes,
        receive_bytes: small.receive_bytes,
        forwarding: small.forwarding.into(),
        small_buffers: small.small_buffers,
        unpinned: small.unpinned.into(),
        ..vr_config::default()
    }
}

/// As vr_config_default(), for a command-line tool: 16 connections, two rings of 64 operations, no
/// forwarding, and arenas that just fit `max_message`, which stays 16 MiB. Such a pool is not faulted
/// in at the start.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_config_small(config: *mut vr_config, size: usize) -> c_int {
    // SAFETY: C passes the struct's size.
    status(|| unsafe { write_growable(&small(), config, size) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_the_same_as_in_rust() {
        // SAFETY: a whole struct, whose strings are null.
        let read = unsafe { crate::config::read_config(&super::small()) };
        assert_eq!(read.ok(), Some(verbring::Config::small()));
    }
}
