//! Blocking calls for worker threads.

use crate::client::vr_client;
use crate::completion::vr_completion;
use crate::cqe_slot::CqeSlot;
use crate::error::status;
use crate::foreign::required;
use crate::handle::{create, get, handle, take};
use crate::op::vr_op;
use crate::prepare::with_op;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use verbring::blocking::SharedRing;

/// A ring that any number of threads use at once. Each sleeps until its own operation is done,
/// and waits its turn when the ring is full. It has one thread of its own, which sleeps too, and
/// which keeps an embedded reactor going.
pub struct vr_shared_ring;
handle!(vr_shared_ring => SharedRing, tag 9);

/// Takes one of the client's rings.
#[unsafe(no_mangle)]
pub extern "C" fn vr_shared_ring_new(
    client: Option<&vr_client>,
    ring: Option<&mut MaybeUninit<*mut vr_shared_ring>>,
) -> c_int {
    status(|| create(ring, || Ok(SharedRing::new(get(client)?)?)))
}

/// Runs an operation, prepared in the caller's own vr_op, and gives its final completion. On 0,
/// look at the completion's `result`, and let go of it with vr_completion_drop(). On an error, the
/// entry's buffers are still yours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_shared_ring_run(
    ring: Option<&vr_shared_ring>,
    op: Option<&vr_op>,
    completion: Option<&mut MaybeUninit<*mut vr_completion>>,
) -> c_int {
    // SAFETY: the same promises.
    unsafe { vr_shared_ring_run_each(ring, op, None, ptr::null_mut(), completion) }
}

/// As vr_shared_ring_run(), and shows the completions before the final one, such as a fan-out's
/// replies, to `each`, on this thread. Each of those lasts until `each` returns. They queue
/// without bound meanwhile, so receive on a vr_ring, which pushes back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_shared_ring_run_each(
    ring: Option<&vr_shared_ring>,
    op: Option<&vr_op>,
    each: Option<extern "C" fn(completion: *mut vr_completion, argument: *mut c_void)>,
    argument: *mut c_void,
    completion: Option<&mut MaybeUninit<*mut vr_completion>>,
) -> c_int {
    status(|| {
        let (ring, entry, out) =
            (get(ring)?, required(op, "the entry")?, required(completion, "the output")?);
        let mut cqe_slot = CqeSlot::new();
        let show_event = |mut event: verbring::Completion| {
            event.user_data = entry.user_data;
            cqe_slot.show(event);
            each.inspect(|each| each(cqe_slot.view(), argument));
            cqe_slot.clear();
        };
        // SAFETY: C keeps what the entry points at during the call.
        match unsafe { with_op(entry, |op| ring.run_each(op, show_event)) } {
            Ok(mut last) => {
                last.user_data = entry.user_data;
                cqe_slot.show(last);
            }
            Err(unsent) => cqe_slot.show_unsent(unsent),
        }
        out.write(cqe_slot.hand_over());
        Ok(())
    })
}

/// Stops the ring's thread. No other thread may be in a call on it.
#[unsafe(no_mangle)]
pub extern "C" fn vr_shared_ring_drop(ring: *mut vr_shared_ring) -> c_int {
    status(|| take(ring).map(drop))
}
