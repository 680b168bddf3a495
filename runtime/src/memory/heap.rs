//! Bytes of the application's own, whose owner is kept for as long as they may be touched.

use std::any::TypeId;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Arc, Mutex};

/// Owners that outlive their client, until its reactor has let go too.
pub(crate) type Retained = Arc<Mutex<Vec<Box<dyn Send>>>>;

/// Reached only through raw pointers: the bytes may lie in the owner, and be in another thread's use.
struct Owned<O: ?Sized> {
    start: *mut u8,
    len: usize,
    is_writable: bool,
    owner_type: TypeId,
    owner: O,
}

/// The application's own bytes, as a body or destination that needs no set-up. It reads as a `[u8]`.
///
/// `Vec<u8>`, `Box<[u8]>`, `BytesMut`, `Bytes`, `Arc<[u8]>` and `&'static [u8]` convert into one, the
/// last three read-only. It moves through an operation as a [`Buf`](crate::Buf) does: it comes back in
/// the completion, or else is dropped once nothing can touch it. A panic in its owner's destructor is
/// caught, since that may run on one of the library's threads.
pub struct HeapBuf(NonNull<Owned<dyn Send>>);

// SAFETY: it owns something that is `Send`.
unsafe impl Send for HeapBuf {}
// SAFETY: a shared one lends out only bytes, and never the owner.
unsafe impl Sync for HeapBuf {}

impl HeapBuf {
    /// The bytes of `owner`, to be sent or filled.
    pub fn new<O: AsMut<[u8]> + Send + 'static>(owner: O) -> Self {
        Self::over(owner, true, |owner| NonNull::from(owner.as_mut()))
    }

    /// The bytes of `owner`, to be sent only.
    pub fn read_only<O: AsRef<[u8]> + Send + 'static>(owner: O) -> Self {
        Self::over(owner, false, |owner| NonNull::from((*owner).as_ref()))
    }

    /// `bytes` are borrowed from the owner, which stays where it is and is not used again meanwhile.
    fn over<O: Send + 'static>(
        owner: O,
        is_writable: bool,
        bytes: impl FnOnce(&mut O) -> NonNull<[u8]>,
    ) -> Self {
        let (start, owner_type) = (std::ptr::dangling_mut(), TypeId::of::<O>());
        let owned = NonNull::from(Box::leak(Box::new(Owned {
            start,
            len: 0,
            is_writable,
            owner_type,
            owner,
        })));
        let (buf, owned) = (Self(owned), owned.as_ptr());
        // SAFETY: just made, and `buf` frees it if `bytes` panics.
        unsafe {
            let bytes = bytes(&mut (*owned).owner);
            ((*owned).start, (*owned).len) = (bytes.as_ptr().cast(), bytes.len());
        }
        buf
    }

    /// The owner, whole, if it is an `O`.
    pub fn into_inner<O: 'static>(self) -> Result<O, Self> {
        if !self.is::<O>() {
            return Err(self);
        }
        let owned = ManuallyDrop::new(self).0.cast::<Owned<O>>();
        // SAFETY: it came from a box of this type, and nothing else refers to it.
        Ok(unsafe { Box::from_raw(owned.as_ptr()) }.owner)
    }

    /// The bytes, unless they are read-only.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let (start, len) = self.range();
        // SAFETY: the owner lent them mutably, and nothing else uses them while `self` is borrowed.
        self.is_writable().then(|| unsafe { slice::from_raw_parts_mut(start, len) })
    }

    /// Whether it can be a destination.
    pub fn is_writable(&self) -> bool {
        // SAFETY: a field of the live box.
        unsafe { (*self.0.as_ptr()).is_writable }
    }

    /// Shortens it to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        let len = len.min(self.range().1);
        // SAFETY: a field of the live box, which `self` borrows mutably.
        unsafe { (*self.0.as_ptr()).len = len }
    }

    /// Where the bytes are. Unlike `deref`, this may be called while they are being written.
    pub(crate) fn range(&self) -> (*mut u8, usize) {
        // SAFETY: fields of the live box.
        unsafe { ((*self.0.as_ptr()).start, (*self.0.as_ptr()).len) }
    }

    fn is<O: 'static>(&self) -> bool {
        // SAFETY: a field of the live box.
        unsafe { (*self.0.as_ptr()).owner_type == TypeId::of::<O>() }
    }

    /// # Safety
    ///
    /// The bytes of an `O` must lie outside it, and stay usable while it is shared.
    pub(crate) unsafe fn owner<O: Sync + 'static>(&self) -> Option<&O> {
        // SAFETY: of that type, and the caller vouches for the rest.
        self.is::<O>().then(|| unsafe { &(*self.0.cast::<Owned<O>>().as_ptr()).owner })
    }
}

impl Deref for HeapBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let (start, len) = self.range();
        // SAFETY: the owner lent them. Only an operation lets a reactor write them, and submitting
        // one takes the buffer until that has let go.
        unsafe { slice::from_raw_parts(start, len) }
    }
}

impl Drop for HeapBuf {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and this is its last use.
        let owned = unsafe { Box::from_raw(self.0.as_ptr()) };
        if GUARDS.get() != 0 {
            GUARDS.set(GUARDS.get() | HAS_POSTPONED);
            POSTPONED.with_borrow_mut(|all| all.push(owned));
        } else {
            drop_owner(owned);
        }
    }
}

/// It may be on any of the library's threads, and in the middle of others' work.
fn drop_owner(owned: Box<Owned<dyn Send>>) {
    crate::sys::survive(|| drop(owned));
}

type Owners = Vec<Box<Owned<dyn Send>>>;

const HAS_POSTPONED: usize = 1;
const GUARD: usize = 2;

// Neither has a destructor, so that they can be used while a thread ends.
thread_local! {
    /// A `GUARD` for each of the thread's [`PostponedDrops`], and perhaps `HAS_POSTPONED`.
    static GUARDS: Cell<usize> = const { Cell::new(0) };
    static POSTPONED: RefCell<ManuallyDrop<Owners>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// While a thread has one, the owners of the buffers that it drops are kept. Their destructors are the
/// application's code, and may want a lock that is held meanwhile.
pub(crate) struct PostponedDrops(PhantomData<*const ()>);

impl PostponedDrops {
    #[inline(always)]
    pub(crate) fn start() -> Self {
        GUARDS.set(GUARDS.get() + GUARD);
        Self(PhantomData)
    }

    /// Drops any value as it would an owner.
    pub(crate) fn postpone(value: impl Send + 'static) {
        struct NoBytes<T>(T);
        impl<T> AsRef<[u8]> for NoBytes<T> {
            fn as_ref(&self) -> &[u8] {
                &[]
            }
        }
        drop(HeapBuf::read_only(NoBytes(value)));
    }

    #[cold]
    fn catch_up() {
        GUARDS.set(0);
        ManuallyDrop::into_inner(POSTPONED.take()).into_iter().for_each(drop_owner);
    }
}

impl Drop for PostponedDrops {
    #[inline(always)]
    fn drop(&mut self) {
        GUARDS.set(GUARDS.get() - GUARD);
        if GUARDS.get() == HAS_POSTPONED {
            Self::catch_up();
        }
    }
}

impl fmt::Debug for HeapBuf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "HeapBuf({} bytes)", self.range().1)
    }
}
