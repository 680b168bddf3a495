//! A completion as C sees it, and taking things out of one.

use crate::buf::vr_buf;
use crate::client::{vr_connection, vr_offer, vr_request};
use crate::cqe_slot::{Held, drop_handed_over};
use crate::error::{attempt, invalid, number, status};
use crate::foreign::required;
use crate::handle::{Handle, create};
use crate::region::{vr_memory, vr_region};
use std::ffi::{c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};
use verbring::{Buffers, Event};

/// The operation failed: see `result`.
pub const VR_EVENT_FAILED: u32 = 0;
/// It is done.
pub const VR_EVENT_DONE: u32 = 1;
/// A call was answered, with a body of `value` bytes.
pub const VR_EVENT_REPLY: u32 = 2;
/// A peer made a call; answer `request` with vr_op_reply().
pub const VR_EVENT_REQUEST: u32 = 3;
/// A peer sent a one-way message.
pub const VR_EVENT_MESSAGE: u32 = 4;
/// `value` is the word that an atomic operation found, or how many operations were cancelled.
pub const VR_EVENT_VALUE: u32 = 5;
/// A listener is up; vr_completion_text() gives its addresses, with any port 0 filled in.
pub const VR_EVENT_LISTENING: u32 = 6;
/// A peer wants to connect; accept or reject `connection`.
pub const VR_EVENT_INCOMING: u32 = 7;
/// The connection is open.
pub const VR_EVENT_CONNECTED: u32 = 8;
/// The connection ended for `reason`, after all that had arrived was delivered. Unless it
/// reconnects, it needs no close.
pub const VR_EVENT_DISCONNECTED: u32 = 9;
/// A buffer is exposed; keep it so with vr_completion_take_region().
pub const VR_EVENT_EXPOSED: u32 = 10;
/// Enough replicas of a fan-out have replied; see `replied` and `failed`.
pub const VR_EVENT_QUORUM: u32 = 11;
/// Memory was added; see vr_completion_take_memory().
pub const VR_EVENT_MEMORY_ADDED: u32 = 12;
/// A message with a body of `value` bytes waits to be placed or declined; see vr_completion_offer().
pub const VR_EVENT_OFFER: u32 = 13;

/// The end of an operation, or one event of a multishot one. It is the library's, and may gain
/// fields. It and its pointers last until vr_ring_advance() or vr_completion_drop(), which also
/// drop whatever was not taken out of it. Ignore events that you do not know.
#[repr(C)]
#[derive(Default)]
pub struct vr_completion {
    /// As given in the entry.
    pub user_data: u64,
    /// The connection concerned, or VR_CONNECTION_NONE.
    pub connection: vr_connection,
    /// 0, or a VR_ERROR_ code; vr_completion_text() has the detail.
    pub result: i32,
    /// VR_EVENT_: what happened.
    pub event: u32,
    /// Whether the operation goes on. Each has exactly one completion without it, and that is last.
    pub more: bool,
    /// For a failure: false if nothing left this side, so that it is safe to retry. True if it
    /// may have taken effect, or still may.
    pub outcome_unknown: bool,
    /// For VR_EVENT_DISCONNECTED: a VR_ERROR_ code, VR_ERROR_CLOSED if it was in good order.
    pub reason: i32,
    /// The header that came from the peer, aligned for any integer. Never null.
    pub header: *const c_void,
    /// The length of `header`.
    pub header_len: usize,
    /// The body that came from the peer; null if it was empty or went to a destination. Once it
    /// is taken, this lasts only as long as its buffer is yours.
    pub body: *const c_void,
    /// The length of `body`.
    pub body_len: usize,
    /// For VR_EVENT_REPLY, VR_EVENT_VALUE and VR_EVENT_OFFER.
    pub value: u64,
    /// For VR_EVENT_REQUEST.
    pub request: vr_request,
    /// For VR_EVENT_QUORUM: bit n is set if replica n has replied.
    pub replied: u32,
    /// For VR_EVENT_QUORUM: bit n is set if the call to replica n has failed.
    pub failed: u32,
    /// The library's.
    pub holder: u64,
}

/// The body of the `vr_completion_take_` functions.
///
/// # Safety
/// As for [`Held::behind`].
unsafe fn take_out<H: Handle>(
    completion: *mut vr_completion,
    out: Option<&mut MaybeUninit<*mut H>>,
    what: &str,
    pick: impl FnOnce(&mut Held) -> Option<H::Value>,
) -> c_int {
    let missing =
        || invalid(format_args!("the completion holds no {what}; check its event and result"));
    // SAFETY: the caller's promise.
    status(|| create(out, || pick(unsafe { Held::behind(completion) }?).ok_or_else(missing)))
}

fn take_buffers(buffers: &mut Buffers) -> Option<Buffers> {
    Some(mem::take(buffers)).filter(|taken| !matches!(taken, Buffers::None))
}

/// One printable line: the cause and remedy of a failure or disconnection, or a listener's
/// addresses. Empty for anything else, and for a bad completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_text(completion: *mut vr_completion) -> *const c_char {
    // SAFETY: C passes a completion of the library's.
    let text = attempt(|| Ok(unsafe { Held::behind(completion) }?.text()));
    text.unwrap_or(c"".as_ptr())
}

/// For VR_EVENT_REQUEST, VR_EVENT_MESSAGE and VR_EVENT_OFFER, how many hops lie behind it; otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_level(completion: *mut vr_completion) -> c_int {
    // SAFETY: C passes a completion of the library's.
    number(|| Ok(unsafe { Held::behind(completion) }?.level().into()))
}

/// The offer of VR_EVENT_OFFER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_offer(
    completion: *mut vr_completion,
    offer: Option<&mut MaybeUninit<vr_offer>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes a completion of the library's.
        let found = unsafe { Held::behind(completion) }?.offer();
        let found =
            found.ok_or_else(|| invalid("the completion holds no offer; check its event"))?;
        required(offer, "the output")?.write(vr_offer { bits: found.to_bits() });
        Ok(())
    })
}

/// For a VR_EVENT_REQUEST whose call has a timeout: when its caller gives up, in nanoseconds of
/// CLOCK_MONOTONIC. Otherwise 0. It is late by the time that the call took to get here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_deadline_ns(completion: *mut vr_completion) -> i64 {
    number(|| {
        // SAFETY: C passes a completion of the library's.
        let deadline = unsafe { Held::behind(completion) }?.deadline();
        Ok(deadline.map_or(0, |it| it.as_nanos().try_into().unwrap_or(i64::MAX)))
    })
}

/// Takes the body that came from the peer, to keep it or to send it on without a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_take_body(
    completion: *mut vr_completion,
    body: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    let pick = |held: &mut Held| Some(held.take_body()?.into());
    // SAFETY: C passes a completion of the library's.
    unsafe { take_out(completion, body, "body", pick) }
}

/// Takes the operation's own body back. It is there after success, but for a fan-out that ends
/// early or has a call with `outcome_unknown`, and after a failure without `outcome_unknown`. Otherwise a peer may still be using it,
/// and it goes home by itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_take_sent(
    completion: *mut vr_completion,
    sent: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    // SAFETY: C passes a completion of the library's.
    unsafe { take_out(completion, sent, "sent buffer", |held| take_buffers(held.own_buffers().0)) }
}

/// Takes the operation's destination back, on the same terms.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_take_destination(
    completion: *mut vr_completion,
    destination: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    // SAFETY: C passes a completion of the library's.
    unsafe {
        take_out(completion, destination, "destination", |held| take_buffers(held.own_buffers().1))
    }
}

/// Takes the region of VR_EVENT_EXPOSED. One that is not taken is revoked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_take_region(
    completion: *mut vr_completion,
    region: Option<&mut MaybeUninit<*mut vr_region>>,
) -> c_int {
    let pick = |held: &mut Held| match held.take_event(VR_EVENT_EXPOSED)? {
        Event::Exposed(region) => Some(region),
        _ => None,
    };
    // SAFETY: C passes a completion of the library's.
    unsafe { take_out(completion, region, "region", pick) }
}

/// Takes the memory of VR_EVENT_MEMORY_ADDED. Always take it: without its handle it cannot be removed
/// until the client is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_take_memory(
    completion: *mut vr_completion,
    memory: Option<&mut MaybeUninit<*mut vr_memory>>,
) -> c_int {
    let pick = |held: &mut Held| match held.take_event(VR_EVENT_MEMORY_ADDED)? {
        Event::MemoryAdded(memory) => Some(memory),
        _ => None,
    };
    // SAFETY: C passes a completion of the library's.
    unsafe { take_out(completion, memory, "memory", pick) }
}

/// Lets go of a completion that a shared ring or a channel returned. Dropping it twice is detected only until
/// its place is used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_drop(completion: *mut vr_completion) -> c_int {
    // SAFETY: C passes a completion of the library's.
    status(|| unsafe { drop_handed_over(completion) })
}
