//! The application's own bytes as a buffer.

use crate::buf::vr_buf;
use crate::error::status;
use crate::foreign::array;
use crate::handle::create;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use verbring::HeapBuf;

/// Says that wrapped bytes are the application's again. It runs once, on the thread that drops their
/// handle or reaps their operation, or on one of the library's after the client is dropped. It must
/// not call the library.
pub type vr_release = Option<unsafe extern "C" fn(argument: *mut c_void)>;

struct Wrapped {
    bytes: NonNull<[u8]>,
    release: vr_release,
    argument: *mut c_void,
}

// SAFETY: the header says that `release` may run on any thread.
unsafe impl Send for Wrapped {}

impl AsRef<[u8]> for Wrapped {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: C lends them until they are released.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsMut<[u8]> for Wrapped {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and only those that C lent for writing are asked for.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Wrapped {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: C's own function, with the argument that it chose.
            unsafe { release(self.argument) };
        }
    }
}

unsafe fn wrap(
    (bytes, len): (*mut c_void, usize),
    (release, argument): (vr_release, *mut c_void),
    make: fn(Wrapped) -> HeapBuf,
    buf: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes the array's size.
        unsafe { array(bytes.cast::<u8>(), len, "the memory") }?;
        let bytes = NonNull::slice_from_raw_parts(
            NonNull::new(bytes.cast()).unwrap_or(NonNull::dangling()),
            len,
        );
        create(buf, || Ok(make(Wrapped { bytes, release, argument }).into()))
    })
}

/// Makes `len` bytes of yours a body or destination, with no set-up. You may use them while you have
/// their handle, or a completion that holds it, and again once `release` has run. Do not otherwise:
/// after a failure with `outcome_unknown` they can still be in use. So `release` may be null only if
/// they outlast the client, and its context or runtime. It does not run if this call fails, nor for bytes
/// in the pool or in added memory that a daemon still has 15 s after its client is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_buf_wrap(
    bytes: *mut c_void,
    len: usize,
    release: vr_release,
    argument: *mut c_void,
    buf: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { wrap((bytes, len), (release, argument), HeapBuf::new, buf) }
}

/// As vr_buf_wrap(), for bytes that are only to be sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_buf_wrap_const(
    bytes: *const c_void,
    len: usize,
    release: vr_release,
    argument: *mut c_void,
    buf: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { wrap((bytes.cast_mut(), len), (release, argument), HeapBuf::read_only, buf) }
}
