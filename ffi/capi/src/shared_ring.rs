//! Blocking calls for worker threads.

use crate::client::vr_client;
use crate::completion::vr_completion;
use crate::cqe_slot::CqeSlot;
use crate::error::status;
use crate::foreign::{array, required};
use crate::handle::{create, get, handle, take};
use crate::op::vr_op;
use crate::prepare::{Unsent, with_op};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use verbring::blocking::SharedRing;
use verbring::{Completion, Op};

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
/// entry's buffers are still yours. A connect with VR_OP_RECONNECT gives its first
/// VR_EVENT_CONNECTED, and goes on until its connection is closed.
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
        let mut show_event = |mut event: Completion| {
            event.user_data = entry.user_data;
            cqe_slot.show(event);
            if let Some(each) = each {
                each(cqe_slot.view(), argument);
            }
            cqe_slot.clear();
        };
        let run = |op: Op<'_>| {
            if each.is_some() { ring.run_each(op, &mut show_event) } else { ring.run(op) }
        };
        // SAFETY: C keeps what the entry points at during the call.
        let outcome = unsafe { with_op(entry, run) };
        out.write(hand_over(cqe_slot, entry, outcome));
        Ok(())
    })
}

/// Starts `len` operations together, waits for them all, and gives what vr_shared_ring_run() would
/// for each, in the same order. There may be more than the ring has slots for. On 0, let go of every
/// completion. On an error, none has started. All replies are held until the last has come, so give
/// calls destinations if theirs would not fit the receive arena together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_shared_ring_run_all(
    ring: Option<&vr_shared_ring>,
    ops: *const vr_op,
    len: usize,
    completions: *mut *mut vr_completion,
) -> c_int {
    status(|| {
        // SAFETY: C passes the array's size.
        let (ring, entries) = (get(ring)?, unsafe { array(ops, len, "the list of entries") }?);
        required((len == 0 || !completions.is_null()).then_some(()), "the output")?;
        let (mut batch, mut pushed) = (ring.batch(), 0);
        let mut push = |op: Op<'_>| {
            batch.push(op)?;
            pushed += 1;
            Ok(pushed - 1)
        };
        // SAFETY: C keeps what the entries point at during the call.
        let places = Vec::from_iter(entries.iter().map(|it| unsafe { with_op(it, &mut push) }));
        let mut ends = batch.wait();
        for (nth, (entry, place)) in entries.iter().zip(places).enumerate() {
            let outcome = place.map(|place: usize| std::mem::take(&mut ends[place]));
            // SAFETY: C passes room for `len`.
            unsafe { completions.add(nth).write(hand_over(CqeSlot::new(), entry, outcome)) };
        }
        Ok(())
    })
}

fn hand_over(
    mut cqe_slot: CqeSlot,
    entry: &vr_op,
    outcome: Result<Completion, Unsent>,
) -> *mut vr_completion {
    match outcome {
        Ok(mut last) => {
            last.user_data = entry.user_data;
            cqe_slot.show(last);
        }
        Err(unsent) => cqe_slot.show_unsent(unsent),
    }
    cqe_slot.hand_over()
}

/// Stops the ring's thread. No other thread may be in a call on it.
#[unsafe(no_mangle)]
pub extern "C" fn vr_shared_ring_drop(ring: *mut vr_shared_ring) -> c_int {
    status(|| take(ring).map(drop))
}
