//! Error codes, the last error's text, and the boundary that no panic crosses.

use crate::foreign::copy_text;
use libc::{
    EACCES, EADDRINUSE, EAGAIN, EBADF, EBUSY, ECANCELED, ECONNABORTED, ECONNREFUSED, ECONNRESET,
    EDQUOT, EHOSTUNREACH, EINVAL, EIO, EMSGSIZE, ENOBUFS, ENODEV, ENOKEY, ENOLINK, ENOTCONN,
    ENOTRECOVERABLE, EOWNERDEAD, EPERM, EPROTO, EPROTONOSUPPORT, ERANGE, ESHUTDOWN, ETIMEDOUT,
};
use std::any::Any;
use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::fmt::{self, Display, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use verbring::{Error, ErrorKind};

/// An argument or setting is not valid.
pub const VR_ERROR_INVALID_INPUT: c_int = -EINVAL;
/// Over a size limit.
pub const VR_ERROR_TOO_LARGE: c_int = -EMSGSIZE;
/// No buffer is free for now.
pub const VR_ERROR_EXHAUSTED: c_int = -ENOBUFS;
/// The ring has no free slot for now.
pub const VR_ERROR_RING_FULL: c_int = -EBUSY;
/// The deadline passed.
pub const VR_ERROR_TIMED_OUT: c_int = -ETIMEDOUT;
/// The operation was cancelled.
pub const VR_ERROR_CANCELLED: c_int = -ECANCELED;
/// Nobody is listening there.
pub const VR_ERROR_REFUSED: c_int = -ECONNREFUSED;
/// The peer's application rejected the connection, or failed the call.
pub const VR_ERROR_REJECTED: c_int = -ECONNABORTED;
/// The address cannot be reached.
pub const VR_ERROR_UNREACHABLE: c_int = -EHOSTUNREACH;
/// The address is taken.
pub const VR_ERROR_ADDRESS_IN_USE: c_int = -EADDRINUSE;
/// This host lacks the device or library.
pub const VR_ERROR_UNAVAILABLE: c_int = -ENODEV;
/// Not permitted for this user.
pub const VR_ERROR_PERMISSION_DENIED: c_int = -EPERM;
/// The connection has ended, or is another client's.
pub const VR_ERROR_UNKNOWN_CONNECTION: c_int = -ENOTCONN;
/// The connection was closed in good order.
pub const VR_ERROR_CLOSED: c_int = -ESHUTDOWN;
/// The peer died or stopped answering.
pub const VR_ERROR_PEER_LOST: c_int = -ECONNRESET;
/// The other side broke the protocol.
pub const VR_ERROR_PROTOCOL: c_int = -EPROTO;
/// The two sides share no version.
pub const VR_ERROR_VERSION_MISMATCH: c_int = -EPROTONOSUPPORT;
/// A configured limit was reached.
pub const VR_ERROR_LIMIT_REACHED: c_int = -EDQUOT;
/// No such region on this connection.
pub const VR_ERROR_UNKNOWN_REGION: c_int = -ENOKEY;
/// Outside the region, memory or buffer, or not aligned.
pub const VR_ERROR_OUT_OF_RANGE: c_int = -ERANGE;
/// The region was not exposed with that right.
pub const VR_ERROR_ACCESS_DENIED: c_int = -EACCES;
/// Too few replicas of a fan-out answered.
pub const VR_ERROR_NO_QUORUM: c_int = -ENOLINK;
/// The reactor has stopped.
pub const VR_ERROR_DETACHED: c_int = -EOWNERDEAD;
/// The operating system or device reported an error.
pub const VR_ERROR_SYSTEM: c_int = -EIO;
/// A handle is null, dropped, given away or of another type.
pub const VR_ERROR_BAD_HANDLE: c_int = -EBADF;
/// There is no completion yet. This alone leaves vr_last_error() as it was.
pub const VR_ERROR_EMPTY: c_int = -EAGAIN;
/// A bug in the library. Drop the handle that was in use.
pub const VR_ERROR_PANIC: c_int = -ENOTRECOVERABLE;

pub(crate) fn code(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::InvalidInput => VR_ERROR_INVALID_INPUT,
        ErrorKind::TooLarge => VR_ERROR_TOO_LARGE,
        ErrorKind::Exhausted => VR_ERROR_EXHAUSTED,
        ErrorKind::RingFull => VR_ERROR_RING_FULL,
        ErrorKind::TimedOut => VR_ERROR_TIMED_OUT,
        ErrorKind::Cancelled => VR_ERROR_CANCELLED,
        ErrorKind::Refused => VR_ERROR_REFUSED,
        ErrorKind::Rejected => VR_ERROR_REJECTED,
        ErrorKind::Unreachable => VR_ERROR_UNREACHABLE,
        ErrorKind::AddressInUse => VR_ERROR_ADDRESS_IN_USE,
        ErrorKind::Unavailable => VR_ERROR_UNAVAILABLE,
        ErrorKind::PermissionDenied => VR_ERROR_PERMISSION_DENIED,
        ErrorKind::UnknownConnection => VR_ERROR_UNKNOWN_CONNECTION,
        ErrorKind::Closed => VR_ERROR_CLOSED,
        ErrorKind::PeerLost => VR_ERROR_PEER_LOST,
        ErrorKind::Protocol => VR_ERROR_PROTOCOL,
        ErrorKind::VersionMismatch => VR_ERROR_VERSION_MISMATCH,
        ErrorKind::LimitReached => VR_ERROR_LIMIT_REACHED,
        ErrorKind::UnknownRegion => VR_ERROR_UNKNOWN_REGION,
        ErrorKind::OutOfRange => VR_ERROR_OUT_OF_RANGE,
        ErrorKind::AccessDenied => VR_ERROR_ACCESS_DENIED,
        ErrorKind::NoQuorum => VR_ERROR_NO_QUORUM,
        ErrorKind::Detached => VR_ERROR_DETACHED,
        _ => VR_ERROR_SYSTEM,
    }
}

/// A line of text for C. It never allocates, and cuts what does not fit.
pub(crate) struct Text {
    bytes: [u8; 1024],
    len: usize,
}

impl Text {
    pub(crate) const fn new() -> Self {
        Self { bytes: [0; 1024], len: 0 }
    }

    pub(crate) fn set(&mut self, text: impl Display) {
        (self.len, self.bytes[0]) = (0, 0);
        _ = write!(self, "{text}");
    }

    pub(crate) fn as_ptr(&self) -> *const c_char {
        self.bytes.as_ptr().cast()
    }
}

impl Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = &mut self.bytes[self.len..];
        copy_text(text, room);
        if text.len() >= room.len() {
            return Err(fmt::Error);
        }
        self.len += text.len();
        Ok(())
    }
}

thread_local! {
    static LAST: RefCell<Text> = const { RefCell::new(Text::new()) };
}

/// A code on its way to C. Its text is already this thread's last error.
pub(crate) struct Failure(pub c_int);

impl Failure {
    #[cold]
    #[inline(never)]
    pub(crate) fn new(code: c_int, detail: impl Display) -> Self {
        LAST.with_borrow_mut(|last| last.set(detail));
        Self(code)
    }

    /// For a failure that is reported later.
    pub(crate) fn detail(&self) -> String {
        LAST.with_borrow(|last| String::from_utf8_lossy(&last.bytes[..last.len]).into_owned())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(code(error.kind()), error)
    }
}

pub(crate) fn invalid(detail: impl Display) -> Failure {
    Failure::new(VR_ERROR_INVALID_INPUT, detail)
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn attempt<T>(body: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(panicked(&*panic)))
}

/// As [`attempt`], for a function that returns 0 or a code.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result<(), Failure>) -> c_int {
    number(|| body().map(|()| 0))
}

/// As [`attempt`], for a function that returns a number or a code.
#[inline(always)]
pub(crate) fn number<T: From<c_int>>(body: impl FnOnce() -> Result<T, Failure>) -> T {
    attempt(body).unwrap_or_else(|failure| failure.0.into())
}

#[cold]
fn panicked(panic: &(dyn Any + Send)) -> Failure {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    Failure::new(VR_ERROR_PANIC, format_args!("a bug in libverbring: {message}; please report it"))
}

/// The cause and remedy of this thread's last failed call, in one printable line. Never null; the
/// text changes at the thread's next failure, or when it submits an entry that is refused.
#[unsafe(no_mangle)]
pub extern "C" fn vr_last_error() -> *const c_char {
    LAST.with_borrow(Text::as_ptr)
}

/// The library's version, such as "0.2.0".
#[unsafe(no_mangle)]
pub extern "C" fn vr_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_line() {
        assert_eq!(status(|| panic!("slot {} is taken", 3)), VR_ERROR_PANIC);
        assert!(Failure(VR_ERROR_PANIC).detail().contains("slot 3 is taken"));
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let mut text = Text::new();
        text.set(format_args!("{}{}", "é".repeat(600), "tail"));
        let kept = std::ffi::CStr::from_bytes_until_nul(&text.bytes).unwrap();
        assert_eq!(kept.to_str(), Ok("é".repeat(511).as_str()));
    }
}
