//! Reading and writing the caller's memory.

use crate::error::{Failure, invalid};
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::{ptr, slice};

/// An output parameter.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// No struct of any version comes near this, so a larger `size` was never set.
const MAX_STRUCT: usize = 1 << 16;

#[inline(always)]
pub(crate) fn required<T>(pointer: Option<T>, what: &str) -> Result<T, Failure> {
    pointer.ok_or_else(|| null(what))
}

/// This and the next are apart, so that their callers need not put arguments in memory.
#[cold]
#[inline(never)]
fn null(what: &str) -> Failure {
    invalid(format_args!("{what} is null; pass a valid pointer"))
}

#[cold]
#[inline(never)]
fn too_long(what: &str, len: usize) -> Failure {
    invalid(format_args!("{what} cannot be {len} long; check the length"))
}

/// # Safety
/// `text` is null, or a C string that lasts for `'a`.
pub(crate) unsafe fn string<'a>(text: *const c_char, what: &str) -> Result<&'a str, Failure> {
    required((!text.is_null()).then_some(()), what)?;
    // SAFETY: the caller's promise, and it is not null.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_str().map_err(|_| invalid(format_args!("{what} is not UTF-8; convert it")))
}

/// # Safety
/// `start` is null, or points at `len` values that last for `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(
    start: *const T,
    len: usize,
    what: &str,
) -> Result<&'a [T], Failure> {
    if len == 0 {
        return Ok(&[]);
    }
    check_array(start, len, what)?;
    // SAFETY: the caller's promise, and it is not null.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// Zeroes the bytes first, since C may not have set them.
///
/// # Safety
/// `start` is null, or points at `len` bytes that nothing else uses for `'a`.
pub(crate) unsafe fn output<'a>(start: *mut u8, len: usize) -> Result<&'a mut [u8], Failure> {
    if len == 0 {
        return Ok(&mut []);
    }
    check_array(start, len, "the output")?;
    // SAFETY: the caller's promise, and it is not null.
    unsafe {
        start.write_bytes(0, len);
        Ok(slice::from_raw_parts_mut(start, len))
    }
}

#[inline(always)]
fn check_array<T>(start: *const T, len: usize, what: &str) -> Result<(), Failure> {
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(too_long(what, len));
    }
    required((!start.is_null()).then_some(()), what)
}

/// Copies as much of `text` as fits in whole characters, and a NUL.
pub(crate) fn copy_text(text: &str, into: &mut [u8]) {
    let Some(room) = into.len().checked_sub(1) else { return };
    let len = (0..=room.min(text.len())).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
    into[..len].copy_from_slice(&text.as_bytes()[..len]);
    into[len] = 0;
}

/// A struct that starts with its own `size`, so that later versions can add fields.
///
/// # Safety
/// It is `repr(C)` with no padding, starts with a `usize`, and is valid whatever its bytes.
pub(crate) unsafe trait Growable: Copy {
    /// Its size when it was first released.
    const FIRST_SIZE: usize;
}

/// Fields that the caller's version lacks keep their defaults. Fields that this version lacks
/// must be zero.
///
/// # Safety
/// `theirs` is null, or points at as many bytes as its first field says.
pub(crate) unsafe fn read_growable<T: Growable>(
    theirs: *const T,
    mut ours: T,
) -> Result<T, Failure> {
    if theirs.is_null() {
        return Ok(ours);
    }
    // SAFETY: the caller's promise.
    let bytes =
        unsafe { array(theirs.cast::<u8>(), check_size::<T>(*theirs.cast())?, "the struct")? };
    let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if unknown.iter().any(|&byte| byte != 0) {
        return Err(invalid(
            "the struct sets a field that this library lacks; upgrade libverbring",
        ));
    }
    // SAFETY: they fit, and any bytes are a valid `T`.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut ours).cast(), known.len()) };
    Ok(ours)
}

/// Fields that this version lacks become zero.
///
/// # Safety
/// `theirs` is null, or points at `size` bytes.
pub(crate) unsafe fn write_growable<T: Growable>(
    ours: &T,
    theirs: *mut T,
    size: usize,
) -> Result<(), Failure> {
    // SAFETY: the caller's promise; a `T` has no padding, so all its bytes can be read.
    let (theirs, ours) = unsafe {
        let ours =
            slice::from_raw_parts(ptr::from_ref(ours).cast::<u8>(), size_of::<T>().min(size));
        (output(theirs.cast(), check_size::<T>(size)?)?, ours)
    };
    theirs[..ours.len()].copy_from_slice(ours);
    theirs[..size_of::<usize>()].copy_from_slice(&size.to_ne_bytes());
    Ok(())
}

fn check_size<T: Growable>(size: usize) -> Result<usize, Failure> {
    if (T::FIRST_SIZE..=MAX_STRUCT).contains(&size) {
        return Ok(size);
    }
    Err(invalid(format_args!(
        "the struct's size is given as {size}; use sizeof, and its _default function"
    )))
}
