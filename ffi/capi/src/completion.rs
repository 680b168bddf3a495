//! Showing a completion to C. The library holds it, with all that it owns, until C lets go.

use crate::buf::vr_buf;
use crate::client::{vr_connection, vr_request};
use crate::error::{Failure, attempt, code, invalid, status};
use crate::handle::{Handle, bad, create, find, handle, insert, take};
use crate::prepare::Unsent;
use crate::region::{vr_memory, vr_region};
use std::ffi::{c_char, c_int, c_void};
use std::fmt::Display;
use std::hint::black_box;
use std::io::Write;
use std::mem::{self, MaybeUninit};
use std::ptr::{self, NonNull};
use verbring::{Buffers, Completion, Event, Outcome};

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
/// The connection ended for `reason`, after all that had arrived was delivered. It needs no close.
pub const VR_EVENT_DISCONNECTED: u32 = 9;
/// A buffer is exposed; keep it so with vr_completion_take_region().
pub const VR_EVENT_EXPOSED: u32 = 10;
/// Enough replicas of a fan-out have replied; see `replied` and `failed`.
pub const VR_EVENT_QUORUM: u32 = 11;
/// Memory was added; see vr_completion_take_memory().
pub const VR_EVENT_MEMORY_ADDED: u32 = 12;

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
    /// The body that came from the peer; null if it was empty or went to a destination.
    pub body: *const c_void,
    /// The length of `body`.
    pub body_len: usize,
    /// For VR_EVENT_REPLY and VR_EVENT_VALUE.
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

/// The handle that `vr_completion::holder` keeps.
struct Holder;
handle!(Holder => Held, tag 7);

#[derive(Default)]
struct Held {
    view: vr_completion,
    is_showing: bool,
    /// It owns nothing unless it is shown.
    completion: Completion,
    /// Shown instead, if it is set.
    unsent: Option<Unsent>,
    /// With a NUL; empty until it is asked for.
    text: Vec<u8>,
    /// Whether C owns it, rather than a `Showcase`.
    is_handed_over: bool,
}

// SAFETY: the view's pointers lead only into what is held beside it.
unsafe impl Send for Held {}

/// A place that shows C one completion after another. It lies in a table, so a pointer that C
/// keeps for too long still leads to memory that can be checked.
pub(crate) struct Showcase(NonNull<Held>);

// SAFETY: it owns the `Held`.
unsafe impl Send for Showcase {}

impl Showcase {
    pub(crate) fn new() -> Self {
        let holder = insert::<Holder>(Held::default());
        let mut showcase = Self(find(holder).ok().and_then(NonNull::new).expect("just inserted"));
        showcase.held().view.holder = holder.addr() as u64;
        showcase
    }

    #[inline(always)]
    fn held(&mut self) -> &mut Held {
        // SAFETY: it stays in the table until `self` is dropped, and C does not use a completion
        // during a call on its ring.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub(crate) fn is_showing(&mut self) -> bool {
        self.held().is_showing
    }

    #[inline(always)]
    pub(crate) fn view(&mut self) -> *mut vr_completion {
        &raw mut self.held().view
    }

    /// The showcase must be empty.
    pub(crate) fn show(&mut self, completion: Completion) {
        self.show_from(|place| {
            *place = completion;
            true
        });
    }

    /// As [`Self::show`], if `fill` returns that it has put a completion in place.
    #[inline(always)]
    pub(crate) fn show_from(&mut self, fill: impl FnOnce(&mut Completion) -> bool) -> bool {
        let Held { view, completion, is_showing, .. } = self.held();
        // Before the wait, since what follows it is latency.
        *view = vr_completion { holder: view.holder, ..vr_completion::default() };
        if !fill(completion) {
            return false;
        }
        (*is_showing, view.more) = (true, completion.more);
        // Otherwise the two are copied with one load, which stalls behind the two stores.
        view.user_data = completion.user_data;
        view.connection = black_box(completion.connection.to_bits());
        (view.header, view.header_len) =
            (completion.header.as_ptr().cast(), completion.header.len());
        if let Some(body) = &completion.body {
            (view.body, view.body_len) = (body.as_ptr().cast(), body.len());
        }
        match &completion.result {
            Ok(Event::Done) => view.event = VR_EVENT_DONE,
            Ok(Event::Reply(len)) => (view.event, view.value) = (VR_EVENT_REPLY, *len as u64),
            Ok(Event::Request(request)) => {
                (view.event, view.request.bits) = (VR_EVENT_REQUEST, request.to_bits())
            }
            Ok(Event::Message) => view.event = VR_EVENT_MESSAGE,
            rare => describe(rare, view),
        }
        true
    }

    #[cold]
    pub(crate) fn show_unsent(
        &mut self,
        user_data: u64,
        connection: vr_connection,
        unsent: Unsent,
    ) {
        let held = self.held();
        held.view = vr_completion {
            user_data,
            connection,
            result: unsent.code,
            header: NonNull::<u64>::dangling().as_ptr().cast(),
            holder: held.view.holder,
            ..vr_completion::default()
        };
        (held.unsent, held.is_showing) = (Some(unsent), true);
    }

    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        let held = self.held();
        let is_plain = (VR_EVENT_DONE..=VR_EVENT_MESSAGE).contains(&held.view.event);
        let owns_no_buffer = matches!(
            held.completion,
            Completion { body: None, sent: Buffers::None, destination: Buffers::None, .. }
        );
        if !is_plain || !owns_no_buffer {
            held.let_go();
        }
        held.is_showing = false;
        held.text.clear();
    }

    /// Leaves it to `vr_completion_drop`.
    pub(crate) fn hand_over(mut self) -> *mut vr_completion {
        self.held().is_handed_over = true;
        let view = self.view();
        mem::forget(self);
        view
    }
}

impl Drop for Showcase {
    fn drop(&mut self) {
        _ = take(holder(&self.held().view));
    }
}

#[inline(never)]
fn describe(result: &verbring::Result<Event>, view: &mut vr_completion) {
    match result {
        Ok(Event::Value(value)) => (view.event, view.value) = (VR_EVENT_VALUE, *value),
        Ok(Event::Listening(_)) => view.event = VR_EVENT_LISTENING,
        Ok(Event::Incoming) => view.event = VR_EVENT_INCOMING,
        Ok(Event::Connected) => view.event = VR_EVENT_CONNECTED,
        Ok(Event::Disconnected(why)) => {
            (view.event, view.reason) = (VR_EVENT_DISCONNECTED, code(why.kind()))
        }
        Ok(Event::Exposed(_)) => view.event = VR_EVENT_EXPOSED,
        Ok(Event::Quorum(tally)) => {
            (view.event, view.replied, view.failed) =
                (VR_EVENT_QUORUM, tally.replied(), tally.failed());
        }
        Ok(Event::MemoryAdded(_)) => view.event = VR_EVENT_MEMORY_ADDED,
        Ok(_) => view.event = VR_EVENT_DONE,
        Err(error) => {
            (view.event, view.result) = (VR_EVENT_FAILED, code(error.kind()));
            view.outcome_unknown = error.outcome() == Outcome::Unknown;
        }
    }
}

fn holder(view: &vr_completion) -> *mut Holder {
    ptr::without_provenance_mut(view.holder as usize)
}

impl Held {
    #[inline(never)]
    fn let_go(&mut self) {
        (self.completion, self.unsent) = Default::default();
    }

    /// # Safety
    /// `view` is null or came from the library, and no other thread is using it.
    unsafe fn behind<'a>(view: *const vr_completion) -> Result<&'a mut Self, Failure> {
        // SAFETY: the caller's promise; table cells stay readable even once they are free.
        let held = unsafe { view.as_ref().and_then(|view| find(holder(view)).ok()?.as_mut()) };
        held.filter(|held| held.is_showing).ok_or_else(|| bad("vr_completion"))
    }

    fn own_buffers(&mut self) -> (&mut Buffers, &mut Buffers) {
        match &mut self.unsent {
            Some(unsent) => (&mut unsent.sent, &mut unsent.destination),
            None => (&mut self.completion.sent, &mut self.completion.destination),
        }
    }

    /// Takes the event out, if it is of that kind.
    fn take_event(&mut self, kind: u32) -> Option<Event> {
        let result = Some(&mut self.completion.result).filter(|_| self.view.event == kind)?;
        mem::replace(result, Ok(Event::Done)).ok()
    }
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
    let text = attempt(|| {
        // SAFETY: C passes a completion of the library's.
        let held = unsafe { Held::behind(completion) }?;
        let line: &dyn Display = match (&held.unsent, &held.completion.result) {
            (Some(unsent), _) => &unsent.detail,
            (_, Err(error) | Ok(Event::Disconnected(error))) => error,
            (_, Ok(Event::Listening(addresses))) => addresses,
            _ => &"",
        };
        if held.text.is_empty() {
            _ = write!(held.text, "{line}\0");
        }
        Ok(held.text.as_ptr().cast())
    });
    text.unwrap_or(c"".as_ptr())
}

/// Takes the body that came from the peer, to keep it or to send it on without a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_take_body(
    completion: *mut vr_completion,
    body: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    let pick = |held: &mut Held| Some(held.completion.body.take()?.into());
    // SAFETY: C passes a completion of the library's.
    unsafe { take_out(completion, body, "body", pick) }
}

/// Takes the operation's own body back. It is there after success, but for a fan-out that ends
/// early, and after a failure without `outcome_unknown`. Otherwise a peer may still be using it,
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

/// Takes the memory of VR_EVENT_MEMORY_ADDED.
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

/// Lets go of a completion that a shared ring returned. Dropping it twice is detected only until
/// its place is used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_completion_drop(completion: *mut vr_completion) -> c_int {
    status(|| {
        // SAFETY: C passes a completion of the library's.
        let held = unsafe { Held::behind(completion) }?;
        if !held.is_handed_over {
            return Err(invalid(
                "the completion is only on loan; for a ring's, call vr_ring_advance",
            ));
        }
        take(holder(&held.view)).map(drop)
    })
}
