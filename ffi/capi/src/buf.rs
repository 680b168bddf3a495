//! Buffers. One handle type stands for whatever can be a body or a destination.

use crate::client::vr_client;
use crate::error::{Failure, attempt, invalid, number, status};
use crate::foreign::{Out, array, required};
use crate::handle::{Handle, create, find, get, get_mut, handle, take};
use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use verbring::{Buf, Buffers, Error, ErrorKind, Part, Pool};

/// The most bytes in a header, unless both ends have raised `max_header`.
pub const VR_MAX_HEADER: usize = 64;
/// The most that `max_header` can be.
pub const VR_LONGEST_HEADER: usize = 256;
/// The most parts in a list of buffers.
pub const VR_MAX_PARTS: usize = 256;

const _: () = assert!(VR_MAX_HEADER == verbring::MAX_HEADER && VR_MAX_PARTS == verbring::MAX_PARTS);
const _: () = assert!(VR_LONGEST_HEADER == verbring::LONGEST_HEADER);

/// A body or destination: a page-aligned buffer of the pool, a shared one, a slice of added
/// memory, wrapped bytes of your own, or a list of those. Submitting it gives it away: neither the handle nor its bytes may
/// be used again, and the completion offers it back under a new handle.
pub struct vr_buf;
handle!(vr_buf => Buffers, tag 4);

/// A buffer of `len` bytes from the client's pool, lock-free. VR_ERROR_EXHAUSTED means "not now",
/// and VR_ERROR_TOO_LARGE "never".
#[unsafe(no_mangle)]
pub extern "C" fn vr_pool_alloc(
    client: Option<&vr_client>,
    len: usize,
    buf: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    allocate(client, buf, |pool| pool.alloc(len))
}

/// As vr_pool_alloc(), but may use the room that is kept for replies.
#[unsafe(no_mangle)]
pub extern "C" fn vr_pool_alloc_reply(
    client: Option<&vr_client>,
    len: usize,
    buf: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    allocate(client, buf, |pool| pool.alloc_reply(len))
}

/// Unlike `create`, it never has the buffer in a `Result` with C's error, which would cost it a stall.
#[inline(always)]
fn allocate(
    client: Option<&vr_client>,
    out: Out<'_, *mut vr_buf>,
    take: impl FnOnce(&Pool) -> verbring::Result<Buf>,
) -> c_int {
    status(|| {
        let (out, pool) = (required(out, "the output")?, get(client)?.pool());
        let key = vr_buf::table().insert_with(|| take(pool).map(Buffers::from))?;
        out.write(ptr::without_provenance_mut(key as usize));
        Ok(())
    })
}

/// A buffer that holds a copy of `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_pool_copy(
    client: Option<&vr_client>,
    bytes: *const c_void,
    len: usize,
    buf: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes the array's size.
        let bytes = unsafe { array(bytes.cast(), len, "the source") }?;
        create(buf, || Ok(get(client)?.pool().copy(bytes)?.into()))
    })
}

/// The bytes of the send arena that are allocated now.
#[unsafe(no_mangle)]
pub extern "C" fn vr_pool_in_use(client: Option<&vr_client>) -> i64 {
    number(|| Ok(get(client)?.pool().in_use() as i64))
}

/// 1 if the pool lies in huge pages, else 0.
#[unsafe(no_mangle)]
pub extern "C" fn vr_pool_has_huge_pages(client: Option<&vr_client>) -> c_int {
    number(|| Ok(get(client)?.pool().has_huge_pages().into()))
}

/// 1 if wrapped bytes are copied through the send arena, since the reactor is a daemon's, else 0.
/// Submitting them can then fail with VR_ERROR_EXHAUSTED.
#[unsafe(no_mangle)]
pub extern "C" fn vr_pool_copies_heap(client: Option<&vr_client>) -> c_int {
    number(|| Ok(get(client)?.pool().copies_heap().into()))
}

/// The bytes, which must not be written if the buffer is shared or const. Null for a bad handle, a list or
/// a slice of added memory.
#[unsafe(no_mangle)]
pub extern "C" fn vr_buf_data(buf: Option<&mut vr_buf>) -> *mut c_void {
    let data = attempt(|| match get_mut(buf)? {
        Buffers::One(Part::Buf(buf)) => Ok(buf.as_mut_ptr()),
        Buffers::One(Part::Shared(shared)) => Ok(shared.as_ptr().cast_mut()),
        Buffers::One(Part::Heap(heap)) => {
            Ok(heap.bytes_mut().map(<[u8]>::as_mut_ptr).unwrap_or_else(|| heap.as_ptr().cast_mut()))
        }
        _ => Err(invalid("a list or a slice of added memory has no address; use its parts")),
    });
    data.unwrap_or(ptr::null_mut()).cast()
}

/// The length in bytes, of all parts.
#[unsafe(no_mangle)]
pub extern "C" fn vr_buf_len(buf: Option<&vr_buf>) -> i64 {
    number(|| Ok(get(buf)?.len() as i64))
}

/// Shortens wrapped bytes, or a buffer of the pool that is not shared, to at most `len` bytes.
#[unsafe(no_mangle)]
pub extern "C" fn vr_buf_truncate(buf: Option<&mut vr_buf>, len: usize) -> c_int {
    status(|| {
        match get_mut(buf)? {
            Buffers::One(Part::Buf(buf)) => buf.truncate(len),
            Buffers::One(Part::Heap(heap)) => heap.truncate(len),
            _ => return Err(not_plain()),
        }
        Ok(())
    })
}

/// Makes a buffer of the pool read-only, so that vr_shared_buf_slice() can give it more owners. One
/// that is shared already stays so.
#[unsafe(no_mangle)]
pub extern "C" fn vr_buf_share(buf: Option<&mut vr_buf>) -> c_int {
    change(buf, |buffers| match buffers {
        Buffers::One(Part::Buf(buf)) => (buf.share().into(), Ok(())),
        shared @ Buffers::One(Part::Shared(_)) => (shared, Ok(())),
        other => {
            (other, Err(invalid("only one buffer of the pool can be shared; share each part")))
        }
    })
}

/// Another owner of all or part of a shared buffer. It copies nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vr_shared_buf_slice(
    shared: Option<&vr_buf>,
    offset: usize,
    len: usize,
    slice: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    status(|| {
        let Buffers::One(Part::Shared(shared)) = get(shared)? else { return Err(not_shared()) };
        let part = offset.checked_add(len).and_then(|end| shared.slice(offset..end));
        let outside =
            || Error::new(ErrorKind::OutOfRange, "the slice is not inside the buffer; shorten it");
        create(slice, || Ok(part.ok_or_else(outside)?.into()))
    })
}

/// Makes a shared buffer writable again, if this is its last owner and starts where it does.
#[unsafe(no_mangle)]
pub extern "C" fn vr_shared_buf_into_buf(shared: Option<&mut vr_buf>) -> c_int {
    change(shared, |buffers| match buffers {
        Buffers::One(Part::Shared(shared)) => match shared.into_buf() {
            Ok(buf) => (buf.into(), Ok(())),
            Err(shared) => (
                shared.into(),
                Err(invalid("the buffer has other owners, or is a slice; drop them")),
            ),
        },
        other => (other, Err(not_shared())),
    })
}

/// Gives `part` away to the end of `list`, which any buffer can become. A list is one run of
/// bytes to the peer. It allocates as it grows, and keeps its room when it is popped.
#[unsafe(no_mangle)]
pub extern "C" fn vr_buf_push(list: Option<&mut vr_buf>, part: *mut vr_buf) -> c_int {
    status(|| {
        let list = get_mut(list)?;
        if ptr::eq(list, find(part)?) {
            return Err(invalid("a list cannot hold itself; push another buffer"));
        }
        let part = take(part)?;
        let mut parts = into_parts(mem::take(list));
        match part {
            Buffers::One(part) => parts.push(part),
            more => parts.append(&mut into_parts(more)),
        }
        *list = parts.into();
        Ok(())
    })
}

/// Takes the last part off a list. An empty list is still to be dropped.
#[unsafe(no_mangle)]
pub extern "C" fn vr_buf_pop(
    list: Option<&mut vr_buf>,
    part: Option<&mut MaybeUninit<*mut vr_buf>>,
) -> c_int {
    status(|| {
        create(part, || {
            let last = if let Buffers::List(parts) = get_mut(list)? { parts.pop() } else { None };
            Ok(last.ok_or_else(|| invalid("the list is empty, or not a list; push first"))?.into())
        })
    })
}

/// Sends a buffer home, from any thread.
#[unsafe(no_mangle)]
pub extern "C" fn vr_buf_drop(buf: *mut vr_buf) -> c_int {
    status(|| take(buf).map(drop))
}

fn change(
    buf: Option<&mut vr_buf>,
    how: impl FnOnce(Buffers) -> (Buffers, Result<(), Failure>),
) -> c_int {
    status(|| {
        let (buffers, result);
        buffers = get_mut(buf)?;
        (*buffers, result) = how(mem::take(buffers));
        result
    })
}

fn into_parts(buffers: Buffers) -> Vec<Part> {
    match buffers {
        Buffers::List(parts) => parts,
        Buffers::One(part) => vec![part],
        _ => Vec::new(),
    }
}

pub(crate) fn not_plain() -> Failure {
    invalid("this needs one buffer of the pool that is not shared; allocate one")
}

fn not_shared() -> Failure {
    invalid("the buffer is not shared; call vr_buf_share first")
}
