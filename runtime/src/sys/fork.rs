//! Telling a forked child from its parent. A child has none of the parent's threads or shared
//! memory, and shares its sockets and verbs objects, so it must tear nothing down.

use crate::error::{Error, Result};
use memmap2::MmapMut;
use rustix::mm::{Advice, madvise};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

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

/// A value that is dropped only by the process that made it.
#[derive(Debug)]
pub(crate) struct ParentOnly<T> {
    value: ManuallyDrop<T>,
    process: u32,
}

impl<T> ParentOnly<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: std::process::id() }
    }
}

impl<T> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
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
