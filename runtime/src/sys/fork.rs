//! Telling a forked child from its parent. A child has none of the parent's threads or shared
//! memory, and shares its verbs objects, so it must tear nothing down.

use super::fds::above_stdio;
use super::inheritance::{between_forks, forks, record, watch_forks};
use crate::error::{Error, ErrorKind, Result};
use memmap2::MmapMut;
use rustix::mm::{Advice, madvise};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

/// A page that the kernel wipes in a child: cheaper to read than asking for the process id.
pub(crate) struct ForkGuard(MmapMut);

impl ForkGuard {
    pub(crate) fn new() -> Result<Self> {
        let mut page = MmapMut::map_anon(1).map_err(|cause| Error::system("map a page", cause))?;
        page[0] = 1;
        // SAFETY: the page is ours, and this advice changes nothing in this process.
        unsafe { madvise(page.as_mut_ptr().cast(), 1, Advice::LinuxWipeOnFork) }
            .map_err(|cause| Error::system("guard against fork", cause))?;
        Ok(Self(page))
    }

    #[inline(always)]
    pub(crate) fn is_parent(&self) -> bool {
        // SAFETY: the page is mapped. Volatile, since a fork changes it unseen.
        unsafe { self.0.as_ptr().read_volatile() != 0 }
    }
}

/// The process that made something. An id alone would not tell: a child in a new PID namespace
/// can have its parent's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Maker {
    forks: u32,
    process: u32,
}

impl Maker {
    pub(crate) fn this_process() -> Self {
        watch_forks();
        Self { forks: forks(), process: std::process::id() }
    }

    /// Makes no system call, and is safe in a signal handler.
    #[inline(always)]
    pub(crate) fn has_forked(self) -> bool {
        self.forks != forks()
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        let detail = "this handle belongs to the parent process; make a new one after forking";
        if self.has_forked() { Err(Error::new(ErrorKind::Detached, detail)) } else { Ok(()) }
    }

    /// Also tells the child of a bare `clone`, which runs no handlers.
    fn is_this_process(self) -> bool {
        !self.has_forked() && self.process == std::process::id()
    }
}

/// An fd that a forked child neither shares nor closes: a daemon may have closed it already, and
/// have something else under its number.
#[derive(Debug)]
pub(crate) struct ParentFd(ParentOnly<Recorded>);

#[derive(Debug)]
struct Recorded(ManuallyDrop<OwnedFd>);

impl ParentFd {
    /// No fork comes between `open`, which is one system call, and the fd's being withheld.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        between_forks(|| {
            let fd = above_stdio(open()?);
            record(|withheld| _ = withheld.fds.insert(fd.as_raw_fd()));
            Ok(Self(ParentOnly::new(Recorded(ManuallyDrop::new(fd)))))
        })
    }

    pub(crate) fn maker(&self) -> Maker {
        self.0.maker
    }
}

impl From<OwnedFd> for ParentFd {
    fn from(fd: OwnedFd) -> Self {
        let Ok(fd) = Self::open::<std::convert::Infallible>(|| Ok(fd));
        fd
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        between_forks(|| {
            record(|withheld| _ = withheld.fds.remove(&self.0.as_raw_fd()));
            // SAFETY: this is the last use of the fd.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        });
    }
}

impl AsFd for ParentFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl AsRawFd for ParentFd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }
}

/// While this lives, a forked child has zeros of its own where a mapping is not inherited.
#[derive(Debug)]
pub(crate) struct ZerosInChild(usize);

impl ZerosInChild {
    pub(crate) fn new(start: *mut u8, len: usize) -> Self {
        between_forks(|| record(|withheld| _ = withheld.mappings.insert(start.addr(), len)));
        Self(start.addr())
    }
}

impl Drop for ZerosInChild {
    fn drop(&mut self) {
        between_forks(|| record(|withheld| _ = withheld.mappings.remove(&self.0)));
    }
}

/// A value that is dropped only by the process that made it.
#[derive(Debug)]
pub(crate) struct ParentOnly<T> {
    value: ManuallyDrop<T>,
    pub maker: Maker,
}

impl<T> ParentOnly<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), maker: Maker::this_process() }
    }

    /// The value, unless this is a forked child.
    pub(crate) fn in_parent(&self) -> Result<&T> {
        self.maker.check().map(|()| &*self.value)
    }
}

impl<T> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        if self.maker.is_this_process() {
            // SAFETY: this is the last use of the value.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

impl<T> Deref for ParentOnly<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ParentOnly<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
