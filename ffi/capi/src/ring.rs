//! The ring: get an entry, prepare, submit, peek or wait, advance. For a message, none of these
//! allocates or locks, once the thread has used its first handle.

use crate::client::vr_client;
use crate::completion::vr_completion;
use crate::cqe_slot::CqeSlot;
use crate::error::{Failure, VR_ERROR_EMPTY, VR_ERROR_RING_FULL, attempt, invalid, number, status};
use crate::foreign::{Growable, Out, required, write_growable};
use crate::handle::{create, get, get_mut, handle, take};
use crate::kept_headers::KeptHeaders;
use crate::op::vr_op;
use crate::prepare::{Unsent, push_plain, with_op};
use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::time::Duration;
use verbring::{Completion, Ring};

/// Entries beyond `ring_depth`, so that even a shallow ring can prepare a few replies and cancels.
const SPARE_ENTRIES: usize = 64;

/// A submission queue and a completion queue, lock-free, for one thread at a time.
pub struct vr_ring;
handle!(vr_ring => Queues, tag 8);

pub(crate) struct Queues {
    pub ring: Ring,
    entries: Box<[vr_op]>,
    /// How many of the entries are handed out.
    prepared: usize,
    /// Whether some were, at an advance that no peek or submit has followed yet.
    is_gathering: bool,
    kept_headers: KeptHeaders,
    /// Failures at submission, which come out as completions. Each stands in for an entry.
    unsent: VecDeque<Unsent>,
    /// If one of those was shown last, how many were left then.
    unsent_left: Option<usize>,
    cqe_slot: CqeSlot,
}

// SAFETY: the entries' pointers are C's, which answers for them on whichever thread submits.
unsafe impl Send for Queues {}

impl Queues {
    /// # Safety
    /// The entries' pointers are as the header describes them.
    #[inline(always)]
    unsafe fn submit(&mut self) -> usize {
        let prepared = mem::take(&mut self.prepared);
        for entry in &self.entries[..prepared] {
            // SAFETY: the caller's promise.
            unsafe {
                if !push_plain(&mut self.ring, entry, &mut self.unsent) {
                    self.unsent.extend(with_op(entry, |op| self.ring.push(op)).err());
                }
            }
        }
        self.ring.flush();
        // So that an entry that is left unprepared repeats nothing. Nothing waits for this now.
        self.entries[..prepared].fill(vr_op::default());
        self.kept_headers.reset();
        self.is_gathering = false;
        prepared
    }

    /// Returns whether a completion was shown.
    #[inline(always)]
    fn advance(&mut self) -> bool {
        if self.prepared == 0 { self.cqe_slot.clear() } else { self.advance_with_entries() }
    }

    #[cold]
    #[inline(never)]
    fn advance_with_entries(&mut self) -> bool {
        self.is_gathering = true;
        self.kept_headers.keep(self.cqe_slot.header(), &mut self.entries[..self.prepared]);
        self.cqe_slot.clear()
    }

    /// Whether a peek should stop at what the ring holds. If it had an embedded reactor look for more,
    /// prepared replies would wait for later requests, and the two sides would take turns to be idle.
    #[inline(always)]
    fn ends_batch(&mut self) -> bool {
        mem::take(&mut self.is_gathering) && !self.ring.has_completion()
    }

    /// Shows the completion that has not been advanced past, or else the next, if `reap` puts one
    /// in place.
    #[inline(always)]
    fn front(
        &mut self,
        reap: impl FnOnce(&mut Ring, &mut Completion) -> bool,
    ) -> Option<*mut vr_completion> {
        if self.cqe_slot.is_showing() || !self.unsent.is_empty() {
            return Some(self.front_without_waiting());
        }
        self.unsent_left = None;
        self.cqe_slot.show_from(|next| reap(&mut self.ring, next))
    }

    /// Failures at submission come first. But a program that answers each with another must also get to
    /// reap what makes room for it.
    #[cold]
    #[inline(never)]
    fn front_without_waiting(&mut self) -> *mut vr_completion {
        let Self { ring, unsent, unsent_left, cqe_slot, .. } = self;
        if cqe_slot.is_showing() {
            return cqe_slot.view();
        }
        let has_failed_again = unsent_left.take().is_some_and(|left| unsent.len() > left);
        if !(has_failed_again && cqe_slot.show_from(|next| ring.complete_into(next)).is_some()) {
            if let Some(failure) = unsent.pop_front() {
                cqe_slot.show_unsent(failure);
            }
            *unsent_left = Some(unsent.len());
        }
        cqe_slot.view()
    }

    /// For a wait that came back with nothing: this one says why.
    #[cold]
    #[inline(never)]
    fn wait_again(&mut self) -> Result<*mut vr_completion, Failure> {
        self.cqe_slot.show(self.ring.wait()?);
        Ok(self.cqe_slot.view())
    }
}

/// The body of the functions that peek or wait.
#[inline(always)]
fn show_front(
    ring: Option<&mut vr_ring>,
    out: Out<'_, *mut vr_completion>,
    reap: impl FnOnce(&mut Ring, &mut Completion) -> bool,
    if_none: impl FnOnce(&mut Queues) -> Result<*mut vr_completion, Failure>,
) -> c_int {
    status(|| {
        let (queues, out) = (get_mut(ring)?, required(out, "the output")?);
        out.write(queues.front(reap).map_or_else(|| if_none(queues), Ok)?);
        Ok(())
    })
}

/// Makes a ring; a client has at most `max_rings`.
#[unsafe(no_mangle)]
pub extern "C" fn vr_client_ring(
    client: Option<&vr_client>,
    ring: Option<&mut MaybeUninit<*mut vr_ring>>,
) -> c_int {
    status(|| {
        create(ring, || {
            let client = get(client)?;
            let entries = client.config().ring_depth + SPARE_ENTRIES;
            Ok(Queues {
                ring: client.ring()?,
                entries: vec![vr_op::default(); entries].into(),
                prepared: 0,
                is_gathering: false,
                kept_headers: KeptHeaders::new(entries),
                unsent: VecDeque::new(),
                unsent_left: None,
                cqe_slot: CqeSlot::new(),
            })
        })
    })
}

/// The next entry, to be prepared with a vr_op_ function. Null for a bad handle, or when none is
/// left of at least `ring_depth`: submit them, and reap any that failed.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_entry(ring: Option<&mut vr_ring>) -> *mut vr_op {
    let entry = attempt(|| {
        let queues = get_mut(ring)?;
        // Failures that have yet to be shown keep the last entries out of use.
        let usable = queues.entries.len() - queues.unsent.len();
        let entry = queues.entries.get_mut(queues.prepared).filter(|_| queues.prepared < usable);
        let entry = entry.ok_or_else(no_entry)?;
        queues.prepared += 1;
        Ok(ptr::from_mut(entry))
    });
    entry.unwrap_or(ptr::null_mut())
}

#[cold]
#[inline(never)]
fn no_entry() -> Failure {
    Failure::new(VR_ERROR_RING_FULL, "no entry is free; submit, and reap completions")
}

/// Starts all prepared entries, and returns how many. Each gets exactly one final completion,
/// whatever dies. One that is not valid, or is no reply and finds `ring_depth` operations that are yet to be shown,
/// fails there and offers its buffers back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_ring_submit(ring: Option<&mut vr_ring>) -> c_int {
    // SAFETY: C keeps what the entries point at until now.
    number(|| Ok(unsafe { get_mut(ring)?.submit() } as c_int))
}

/// Shows the next completion, or returns VR_ERROR_EMPTY. It never waits. Until vr_ring_advance(),
/// peeking and waiting show the same one. With entries prepared, a loop that peeks and advances
/// ends at what the ring holds, so that they go out soon; the next peek looks for more.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_peek(
    ring: Option<&mut vr_ring>,
    completion: Option<&mut MaybeUninit<*mut vr_completion>>,
) -> c_int {
    status(|| {
        let (queues, out) = (get_mut(ring)?, required(completion, "the output")?);
        let ends_batch = queues.ends_batch();
        let reap = |ring: &mut Ring, next: &mut Completion| !ends_batch && ring.complete_into(next);
        out.write(queues.front(reap).ok_or(Failure(VR_ERROR_EMPTY))?);
        Ok(())
    })
}

/// Waits for the next completion, as the client's `idle` says; a signal does not end the wait. It
/// fails, rather than hang, if no operation is under way.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_wait(
    ring: Option<&mut vr_ring>,
    completion: Option<&mut MaybeUninit<*mut vr_completion>>,
) -> c_int {
    show_front(ring, completion, |ring, next| ring.wait_into(next, None), Queues::wait_again)
}

/// Waits for the next completion for at most `timeout_ns`, then returns VR_ERROR_EMPTY. Once
/// the reactor has stopped and nothing is left, it returns VR_ERROR_DETACHED at once.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_wait_for(
    ring: Option<&mut vr_ring>,
    timeout_ns: u64,
    completion: Option<&mut MaybeUninit<*mut vr_completion>>,
) -> c_int {
    let timeout = Duration::from_nanos(timeout_ns);
    let wait = |ring: &mut Ring, next: &mut Completion| ring.wait_into(next, timeout);
    show_front(ring, completion, wait, |queues| match queues.ring.client().is_attached() {
        true => Err(Failure(VR_ERROR_EMPTY)),
        false => queues.wait_again(),
    })
}

/// Lets go of the completion that is shown, and of what was not taken out of it.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_advance(ring: Option<&mut vr_ring>) -> c_int {
    status(|| {
        let was_showing = get_mut(ring)?.advance();
        was_showing
            .then_some(())
            .ok_or_else(|| invalid("no completion is shown; peek or wait first"))
    })
}

/// The one fd to watch for reading, level- or edge-triggered. In VR_MODE_EMBEDDED it covers the
/// reactor and its timers too. Never read or close it. Once the reactor has stopped, it stays
/// readable.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_fd(ring: Option<&mut vr_ring>) -> c_int {
    number(|| Ok(get_mut(ring)?.ring.as_fd().as_raw_fd()))
}

/// Returns 1 if it is now safe to sleep until the ring's fd is readable. On 0, peek until the
/// ring is empty, and arm again. Call it last before every sleep; it submits nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_arm(ring: Option<&mut vr_ring>) -> c_int {
    number(|| {
        let Queues { ring, unsent, cqe_slot, .. } = get_mut(ring)?;
        Ok((unsent.is_empty() && !cqe_slot.is_showing() && ring.arm()).into())
    })
}

/// Operations whose final completion has yet to be shown; a fan-out's calls count too, even those that
/// will end unreported.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_in_flight(ring: Option<&mut vr_ring>) -> c_int {
    number(|| get_mut(ring).map(|queues| (queues.ring.in_flight() + queues.unsent.len()) as c_int))
}

/// Where an operation with VR_OP_RECORD_TIMING spent its time.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vr_timing {
    /// The size of this struct, as the caller was compiled with it.
    pub size: usize,
    /// From its submission until the reactor took it.
    pub submission_ring_ns: u64,
    /// In the reactor, on the wire and at the peer.
    pub in_flight_ns: u64,
    /// From its completion until the application saw it.
    pub completion_ring_ns: u64,
}

// SAFETY: numbers, laid out without gaps.
unsafe impl Growable for vr_timing {
    const FIRST_SIZE: usize = 32;
}

/// The timing of the timed operation that was shown last. `size` is sizeof *timing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_ring_timing(
    ring: Option<&mut vr_ring>,
    timing: *mut vr_timing,
    size: usize,
) -> c_int {
    status(|| {
        let spent = get_mut(ring)?.ring.timing();
        let ours = vr_timing {
            size,
            submission_ring_ns: spent.submission_ring.as_nanos() as u64,
            in_flight_ns: spent.in_flight.as_nanos() as u64,
            completion_ring_ns: spent.completion_ring.as_nanos() as u64,
        };
        // SAFETY: C passes the struct's size.
        unsafe { write_growable(&ours, timing, size) }
    })
}

/// Cancels what is under way. The buffers of entries that were never submitted are still yours.
#[unsafe(no_mangle)]
pub extern "C" fn vr_ring_drop(ring: *mut vr_ring) -> c_int {
    status(|| take(ring).map(drop))
}
