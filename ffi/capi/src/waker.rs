//! Waking a ring from another thread.

use crate::error::status;
use crate::handle::{create, get, get_mut, handle, take};
use crate::ring::vr_ring;
use crate::signalled::Signalled;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use verbring::RingWaker;

/// Gives a ring a completion from any thread, so that one wait serves for the network and for the
/// program's own threads. The ring hears of it through vr_op_wakeups().
pub struct vr_waker;
handle!(vr_waker => Signalled<RingWaker>, tag 13);

/// Makes a waker for the ring.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_waker(
    ring: Option<&mut vr_ring>,
    waker: Option<&mut MaybeUninit<*mut vr_waker>>,
) -> c_int {
    status(|| create(waker, || Ok(Signalled::new(get_mut(ring)?.ring.waker()))))
}

/// A completion follows, whose reaper sees all that this thread did before. Safe from any thread or
/// signal handler. Once the ring is dropped, it may wake a later ring of the client for nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vr_waker_wake(waker: Option<&vr_waker>) -> c_int {
    status(|| get(waker).map(|waker| waker.signal(RingWaker::wake)))
}

/// Gives the handle up. A vr_waker_wake() whose completion has been seen need not have returned yet.
#[unsafe(no_mangle)]
pub extern "C" fn vr_waker_drop(waker: Option<&mut vr_waker>) -> c_int {
    status(|| {
        get(waker.as_deref())?.settle();
        take(waker.map_or(std::ptr::null_mut(), std::ptr::from_mut)).map(drop)
    })
}
