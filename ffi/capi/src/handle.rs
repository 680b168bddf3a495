//! Handles: table keys that C sees as pointers to opaque structs.
//!
//! Those structs have no size, so any non-null number is a valid reference to one. A function's
//! `&` or `&mut` parameter stands for C's promise, from the header's rules, that the handle is not
//! dropped during the call, and for `&mut` that no other thread uses it.

use crate::error::{Failure, VR_ERROR_BAD_HANDLE};
use crate::foreign::{Out, required};
use crate::table::Table;
use std::ptr::{self, NonNull};

const _: () = assert!(usize::BITS == 64, "a handle needs a 64-bit pointer");

pub(crate) trait Handle: Sized + 'static {
    type Value: Send + 'static;
    const NAME: &str;

    fn table() -> &'static Table<Self::Value>;
}

pub(crate) struct Tag<const TAG: u64>;

/// Makes an opaque struct the handle of a value. Each needs a tag of its own.
macro_rules! handle {
    ($name:ident => $value:ty, tag $tag:literal) => {
        impl $crate::handle::Tag<$tag> {
            const OWN: u64 = $tag;
        }

        impl $crate::handle::Handle for $name {
            type Value = $value;
            const NAME: &str = stringify!($name);

            #[inline(always)]
            fn table() -> &'static $crate::table::Table<$value> {
                static TABLE: $crate::table::Table<$value> =
                    // SAFETY: a second `OWN` for this tag would not compile.
                    unsafe { $crate::table::Table::new($crate::handle::Tag::<$tag>::OWN) };
                &TABLE
            }
        }
    };
}
pub(crate) use handle;

/// Makes a value, unless there is nowhere to put its handle.
#[inline(always)]
pub(crate) fn create<H: Handle>(
    out: Out<'_, *mut H>,
    make: impl FnOnce() -> Result<H::Value, Failure>,
) -> Result<(), Failure> {
    required(out, "the output")?.write(insert(make()?));
    Ok(())
}

#[inline(always)]
pub(crate) fn insert<H: Handle>(value: H::Value) -> *mut H {
    ptr::without_provenance_mut(H::table().insert(value) as usize)
}

#[inline(always)]
pub(crate) fn find<H: Handle>(handle: *const H) -> Result<*mut H::Value, Failure> {
    H::table().get(handle.addr() as u64).map(NonNull::as_ptr).ok_or_else(|| bad(H::NAME))
}

#[inline(always)]
pub(crate) fn get<H: Handle<Value: Sync>>(handle: Option<&H>) -> Result<&H::Value, Failure> {
    // SAFETY: the value is there, and stays for as long as the handle is borrowed.
    find(handle.map_or(ptr::null(), ptr::from_ref)).map(|value| unsafe { &*value })
}

#[inline(always)]
pub(crate) fn get_mut<H: Handle>(handle: Option<&mut H>) -> Result<&mut H::Value, Failure> {
    // SAFETY: as in `get`, and nobody else uses the handle meanwhile.
    find(handle.map_or(ptr::null(), |handle| ptr::from_ref(handle)))
        .map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub(crate) fn take<H: Handle>(handle: *mut H) -> Result<H::Value, Failure> {
    H::table().remove(handle.addr() as u64).ok_or_else(|| bad(H::NAME))
}

#[cold]
#[inline(never)]
pub(crate) fn bad(name: &str) -> Failure {
    let detail = format_args!("the {name} is null, dropped or given away; pass a live one");
    Failure::new(VR_ERROR_BAD_HANDLE, detail)
}
