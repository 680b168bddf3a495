//! A server whose handlers run on worker threads.

use crate::buf::vr_buf;
use crate::completion::vr_completion;
use crate::cqe_slot::CqeSlot;
use crate::error::{attempt, status};
use crate::foreign::{required, string};
use crate::handle::{create, get, handle, take};
use crate::shared_ring::vr_shared_ring;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;
use verbring::blocking::Server;
use verbring::{Buffers, Call, HandlerResult, LONGEST_HEADER, Reply};

/// Accepts every peer, however busy it is, and gives each call and one-way message to a worker thread.
/// It receives from all of its client's connections, so a client has one server at a time.
pub struct vr_server;
handle!(vr_server => Serving, tag 15);

pub(crate) struct Serving {
    server: Server,
    addresses: CString,
}

/// What a handler fills in. It is the library's, may gain fields, and starts empty.
#[repr(C)]
pub struct vr_reply {
    /// Room for the header, aligned for any integer. Write to it; do not change the pointer.
    pub header: *mut c_void,
    /// How much room that is: at least VR_LONGEST_HEADER. The connection may take less.
    pub header_room: usize,
    /// The length of the header.
    pub header_len: usize,
    /// The body, or null. It is given away, even if the handler fails.
    pub body: *mut vr_buf,
}

/// Serves a VR_EVENT_REQUEST or VR_EVENT_MESSAGE, which lasts until it returns. It returns null for
/// success. Any text fails the call with VR_ERROR_REJECTED, and its first VR_MAX_HEADER bytes go to the
/// caller; the text has to outlive the return, as a literal and vr_last_error() do.
///
/// What it runs on a shared ring or a channel counts as this request's work, as with vr_op_within(),
/// and its calls end by vr_completion_deadline_ns(). See also vr_client_is_cancelled(). It has 8 MiB of stack.
pub type vr_handler = Option<
    extern "C" fn(
        request: *mut vr_completion,
        reply: *mut vr_reply,
        argument: *mut c_void,
    ) -> *const c_char,
>;

struct Handler {
    serve: extern "C" fn(*mut vr_completion, *mut vr_reply, *mut c_void) -> *const c_char,
    argument: *mut c_void,
}

// SAFETY: the argument is only handed back to C, which has agreed to calls from any thread.
unsafe impl Send for Handler {}
// SAFETY: as above.
unsafe impl Sync for Handler {}

#[repr(C, align(8))]
struct HeaderRoom([u8; LONGEST_HEADER]);

impl Handler {
    fn run(&self, call: Call) -> HandlerResult {
        let (mut cqe_slot, mut room) = (CqeSlot::new(), HeaderRoom([0; LONGEST_HEADER]));
        cqe_slot.show(call.into_completion());
        let (header, body) = (room.0.as_mut_ptr().cast(), ptr::null_mut());
        let mut reply = vr_reply { header, header_room: LONGEST_HEADER, header_len: 0, body };
        let failure = (self.serve)(cqe_slot.view(), &mut reply, self.argument);
        // SAFETY: C returns a string or null. It is read before anything can replace the last error.
        let failure = (!failure.is_null()).then(|| unsafe { CStr::from_ptr(failure) });
        let failure = failure.map(|text| text.to_string_lossy().into_owned());
        let body = if reply.body.is_null() { Ok(Buffers::None) } else { take(reply.body) };
        failure.map_or(Ok(()), Err)?;
        let body = body.map_err(|_| "the handler's reply has a bad vr_buf")?;
        let header = room.0.get(..reply.header_len).filter(|_| reply.header == header);
        Ok(Reply::new(header.ok_or("the handler's reply has a header outside its room")?, body))
    }
}

/// Listens on a list of addresses, as vr_op_listen() does, and runs `handler` on up to `threads` threads
/// at once, 1 to 4,096. Further requests wait in order, but four more threads are kept for those that
/// were forwarded further than all that are running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_server_start(
    ring: Option<&vr_shared_ring>,
    addresses: *const c_char,
    threads: usize,
    handler: vr_handler,
    argument: *mut c_void,
    server: Option<&mut MaybeUninit<*mut vr_server>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes a string.
        let addresses = unsafe { string(addresses, "the address list") }?;
        let handler = Handler { serve: required(handler, "the handler")?, argument };
        create(server, || {
            let server =
                Server::start(get(ring)?, addresses, threads, move |call| handler.run(call))?;
            Ok(Serving { addresses: CString::new(server.addresses()).unwrap_or_default(), server })
        })
    })
}

/// What it listens on, with any port 0 filled in, until it is shut down. Empty for a bad handle.
#[unsafe(no_mangle)]
pub extern "C" fn vr_server_addresses(server: Option<&vr_server>) -> *const c_char {
    attempt(|| Ok(get(server)?.addresses.as_ptr())).unwrap_or(c"".as_ptr())
}

/// 0 while it serves. It stops by itself if its listener or reactor fails, or if its client has another
/// receive; this then gives the cause, and vr_server_shutdown() still has to follow. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn vr_server_check(server: Option<&vr_server>) -> c_int {
    status(|| Ok(get(server)?.server.check()?))
}

/// Stops listening, finishes what it has received, closes its peers' connections, and drops the server.
/// Their later calls fail as not sent. The client's other connections stay open. After `timeout_ns` the
/// connections are cut, the handlers that are left are still waited for, and the result is
/// VR_ERROR_TIMED_OUT. Not from a handler.
#[unsafe(no_mangle)]
pub extern "C" fn vr_server_shutdown(server: *mut vr_server, timeout_ns: u64) -> c_int {
    status(|| Ok(take(server)?.server.shutdown(Duration::from_nanos(timeout_ns))?))
}
