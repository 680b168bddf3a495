//! Showing a completion to C. The library holds it, with all that it owns, until C lets go.

use crate::completion::*;
use crate::error::{Failure, code, invalid};
use crate::handle::{bad, find, handle, insert, take};
use crate::prepare::Unsent;
use std::ffi::{c_char, c_void};
use std::fmt::Display;
use std::io::Write;
use std::mem::{self, offset_of};
use std::ptr::{self, NonNull};
use std::time::Duration;
use verbring::{Buf, Buffers, Completion, Event, Header, Offer, Outcome};

/// The handle that `vr_completion::holder` keeps.
struct Holder;
handle!(Holder => Held, tag 7);

/// Aligned so that the view lies in one page: a store that crosses one takes tens of cycles.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Held {
    view: vr_completion,
    shown: Shown,
    /// It owns nothing unless it is shown.
    completion: Completion,
    /// Shown instead, if it is set.
    unsent: Option<Unsent>,
    /// With a NUL; empty until it is asked for.
    text: Vec<u8>,
    /// Whether C owns it, rather than a `CqeSlot`.
    is_handed_over: bool,
}

const _: () = assert!(size_of::<vr_completion>() <= align_of::<Held>());

#[derive(Clone, Copy, Default, PartialEq)]
enum Shown {
    #[default]
    Nothing,
    /// A completion that leaves nothing to drop.
    Plain,
    /// One that may own buffers, an error, text or the like.
    Owner,
}

// SAFETY: the view's pointers lead only into what is held beside it.
unsafe impl Send for Held {}

/// A place that shows C one completion after another. It lies in a table, so a pointer that C
/// keeps for too long still leads to memory that can be checked.
pub(crate) struct CqeSlot(NonNull<Held>);

// SAFETY: it owns the `Held`.
unsafe impl Send for CqeSlot {}

impl CqeSlot {
    pub(crate) fn new() -> Self {
        let holder = insert::<Holder>(Held::default());
        let mut cqe_slot = Self(find(holder).ok().and_then(NonNull::new).expect("just inserted"));
        cqe_slot.held().view.holder = holder.addr() as u64;
        cqe_slot
    }

    #[inline(always)]
    fn held(&mut self) -> &mut Held {
        // SAFETY: it stays in the table until `self` is dropped, and C does not use a completion
        // during a call on its ring.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub(crate) fn is_showing(&mut self) -> bool {
        self.held().shown != Shown::Nothing
    }

    #[inline(always)]
    pub(crate) fn view(&mut self) -> *mut vr_completion {
        self.lasting(offset_of!(Held, view)).cast()
    }

    /// A pointer for C to keep. One that came from a reference would end at the next `held`.
    #[inline(always)]
    fn lasting(&self, offset: usize) -> *mut c_void {
        self.0.as_ptr().wrapping_byte_add(offset).cast()
    }

    pub(crate) fn header(&mut self) -> &Header {
        &self.held().completion.header
    }

    /// Leaves in the view only what is the same for every completion.
    #[inline(always)]
    fn blank_view(&mut self) {
        let offset = self.header().as_ptr().addr() - self.0.addr().get();
        assert!(offset < size_of::<Held>(), "a header's bytes lie in it");
        let header = self.lasting(offset).cast_const();
        let view = &mut self.held().view;
        *view = vr_completion { header, holder: view.holder, ..vr_completion::default() };
    }

    /// The slot must be empty.
    pub(crate) fn show(&mut self, completion: Completion) {
        self.show_from(|place| {
            *place = completion;
            true
        });
    }

    /// As [`Self::show`], if `fill` returns that it has put a completion in place.
    #[inline(always)]
    pub(crate) fn show_from(
        &mut self,
        fill: impl FnOnce(&mut Completion) -> bool,
    ) -> Option<*mut vr_completion> {
        // Before the wait, since what follows it is latency.
        self.blank_view();
        let Held { view, completion, shown, .. } = self.held();
        if !fill(completion) {
            return None;
        }
        (*shown, view.more, view.user_data) = (Shown::Plain, completion.more, completion.user_data);
        // SAFETY: from a reference. Volatile, or it is copied with `user_data` by one wide load,
        // which stalls behind their two stores.
        view.connection = unsafe { ptr::read_volatile(&completion.connection) }.to_bits();
        view.header_len = completion.header.len();
        if let Some(body) = &completion.body {
            (*shown, view.body, view.body_len) = (Shown::Owner, body.as_ptr().cast(), body.len());
        } else if !matches!(
            (&completion.sent, &completion.destination),
            (Buffers::None, Buffers::None)
        ) {
            *shown = Shown::Owner;
        }
        match &completion.result {
            Ok(Event::Done) => view.event = VR_EVENT_DONE,
            Ok(Event::Reply(len)) => (view.event, view.value) = (VR_EVENT_REPLY, *len as u64),
            Ok(Event::Request(request)) => {
                (view.event, view.request.bits) = (VR_EVENT_REQUEST, request.to_bits())
            }
            Ok(Event::Message) => view.event = VR_EVENT_MESSAGE,
            rare => {
                *shown = Shown::Owner;
                describe(rare, view);
            }
        }
        Some(self.view())
    }

    #[cold]
    pub(crate) fn show_unsent(&mut self, unsent: Unsent) {
        self.blank_view();
        let held = self.held();
        let Unsent { user_data, connection, code: result, .. } = unsent;
        held.view = vr_completion { user_data, connection, result, ..held.view };
        // The last request's deadline and level are not this one's.
        held.completion.result = Ok(Event::Done);
        (held.unsent, held.shown) = (Some(unsent), Shown::Owner);
    }

    /// Returns whether anything was shown.
    #[inline(always)]
    pub(crate) fn clear(&mut self) -> bool {
        let held = self.held();
        if held.shown != Shown::Plain {
            return held.let_go();
        }
        held.shown = Shown::Nothing;
        true
    }

    /// Leaves it to `vr_completion_drop`.
    pub(crate) fn hand_over(mut self) -> *mut vr_completion {
        self.held().is_handed_over = true;
        let view = self.view();
        mem::forget(self);
        view
    }
}

/// # Safety
/// As for [`Held::behind`].
pub(crate) unsafe fn drop_handed_over(view: *const vr_completion) -> Result<(), Failure> {
    // SAFETY: the caller's promise.
    let held = unsafe { Held::behind(view) }?;
    if !held.is_handed_over {
        return Err(invalid("the completion is only on loan; for a ring's, call vr_ring_advance"));
    }
    take(holder(&held.view)).map(drop)
}

impl Drop for CqeSlot {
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
        Ok(Event::Offer(offer)) => (view.event, view.value) = (VR_EVENT_OFFER, offer.size() as u64),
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
    /// Returns whether anything was shown.
    #[inline(never)]
    fn let_go(&mut self) -> bool {
        let was_showing = mem::take(&mut self.shown) != Shown::Nothing;
        self.completion.clear();
        self.unsent = None;
        self.text.clear();
        was_showing
    }

    /// # Safety
    /// `view` is null or came from the library, and no other thread is using it.
    pub(crate) unsafe fn behind<'a>(view: *const vr_completion) -> Result<&'a mut Self, Failure> {
        // SAFETY: the caller's promise; table cells stay readable even once they are free.
        let held = unsafe { view.as_ref().and_then(|view| find(holder(view)).ok()?.as_mut()) };
        held.filter(|held| held.shown != Shown::Nothing).ok_or_else(|| bad("vr_completion"))
    }

    /// The operation's own body and destination.
    pub(crate) fn own_buffers(&mut self) -> (&mut Buffers, &mut Buffers) {
        match &mut self.unsent {
            Some(unsent) => (&mut unsent.sent, &mut unsent.destination),
            None => (&mut self.completion.sent, &mut self.completion.destination),
        }
    }

    pub(crate) fn level(&self) -> u8 {
        self.completion.level()
    }

    pub(crate) fn offer(&self) -> Option<Offer> {
        if let Ok(Event::Offer(offer)) = self.completion.result { Some(offer) } else { None }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.completion.deadline()
    }

    pub(crate) fn take_body(&mut self) -> Option<Buf> {
        self.completion.body.take()
    }

    pub(crate) fn text(&mut self) -> *const c_char {
        let line: &dyn Display = match (&self.unsent, &self.completion.result) {
            (Some(unsent), _) => &unsent.detail,
            (_, Err(error) | Ok(Event::Disconnected(error))) => error,
            (_, Ok(Event::Listening(addresses))) => addresses,
            _ => return c"".as_ptr(),
        };
        if self.text.is_empty() {
            _ = write!(self.text, "{line}\0");
        }
        self.text.as_ptr().cast()
    }

    /// Takes the event out, if it is of that kind.
    pub(crate) fn take_event(&mut self, kind: u32) -> Option<Event> {
        let result = Some(&mut self.completion.result).filter(|_| self.view.event == kind)?;
        mem::replace(result, Ok(Event::Done)).ok()
    }
}
