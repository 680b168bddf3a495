//! Sealed memfds, mapped. Nothing here has a name in any file system.

use super::{MemoryId, PAGE, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{Maker, ParentOnly, ZerosInChild, above_stdio};
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const HUGE_PAGE: usize = 2 << 20;

/// Where a new mapping's pages should come from. Both are wishes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    pub huge_pages: bool,
    pub numa_node: Option<u32>,
}

/// A mapped memfd that cannot shrink, so that touching it raises no SIGBUS unless its owner punches
/// out huge pages. A forked child does not inherit the mapping, and has zeros in its place.
#[derive(Debug)]
pub(crate) struct Mapping {
    _in_child: ParentOnly<ZerosInChild>,
    map: ParentOnly<MmapRaw>,
    huge_pages: bool,
}

impl Mapping {
    /// Makes `len` zeroed bytes, resident from the start so that the data path takes no page
    /// fault. Call [`Self::seal`] before the fd goes to another process.
    pub(crate) fn create(name: &str, len: usize, place: Placement) -> Result<(Self, OwnedFd)> {
        Self::create_in_part(name, len, usize::MAX, place)
    }

    /// As [`Self::create`], but only the first `resident` bytes are, until [`Self::populate`].
    pub(crate) fn create_in_part(
        name: &str,
        len: usize,
        resident: usize,
        place: Placement,
    ) -> Result<(Self, OwnedFd)> {
        let make = |huge: bool| {
            let (mapping, fd) = Self::allocate(name, len, huge, place.numa_node)?;
            mapping.populate_first(resident).map(|()| (mapping, fd))
        };
        match place.huge_pages.then(|| make(true)) {
            Some(Ok(made)) => Ok(made),
            _ => make(false).map_err(|cause| Error::system(format_args!("map {len} bytes"), cause)),
        }
    }

    fn allocate(
        name: &str,
        len: usize,
        huge: bool,
        node: Option<u32>,
    ) -> io::Result<(Self, OwnedFd)> {
        let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        flags.set(MemfdFlags::HUGETLB, huge);
        let fd = above_stdio(fs::memfd_create(name, flags)?);
        let len = len.next_multiple_of(if huge { HUGE_PAGE } else { PAGE });
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
        let map = MmapOptions::new().len(len).map_raw(fd.as_raw_fd())?;
        let mapping = Self::withheld_from_children(map, huge)?;
        if let Some(node) = node {
            mapping.prefer_node(node);
        }
        Ok((mapping, fd))
    }

    /// Fixes the seals for good. With `read_only`, nobody can map or write the file afresh, even
    /// by reopening it through /proc; mappings that exist stay writable.
    pub(crate) fn seal(fd: BorrowedFd<'_>, read_only: bool) -> Result<()> {
        let mut seals = SealFlags::SEAL;
        seals.set(SealFlags::FUTURE_WRITE, read_only);
        fs::fcntl_add_seals(fd, seals).map_err(|cause| Error::system("seal shared memory", cause))
    }

    /// Maps all of a memfd that someone else made, if it cannot shrink and has at most `max_len`
    /// bytes.
    pub(crate) fn open(fd: impl AsFd, max_len: usize, writable: bool) -> Result<Self> {
        let fd = fd.as_fd();
        if !fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            let detail = "the memory could shrink; pass a memfd sealed with F_SEAL_SHRINK";
            return Err(Error::new(ErrorKind::InvalidInput, detail));
        }
        let failed = |cause: io::Error| Error::system("map shared memory", cause);
        let status = fs::fstat(fd).map_err(|cause| failed(cause.into()))?;
        let len = status.st_size as usize;
        if len == 0 || len > max_len {
            let detail = format!("the memory has {len} bytes; give it 1 to {max_len}");
            return Err(Error::new(ErrorKind::TooLarge, detail));
        }
        let mut options = MmapOptions::new();
        options.len(len);
        let raw = fd.as_raw_fd();
        let map = if writable { options.map_raw(raw) } else { options.map_raw_read_only(raw) };
        map.and_then(|map| Self::withheld_from_children(map, Self::is_huge(fd))).map_err(failed)
    }

    fn withheld_from_children(map: MmapRaw, huge_pages: bool) -> io::Result<Self> {
        map.advise(Advice::DontFork)?;
        let _in_child = ParentOnly::new(ZerosInChild::new(map.as_mut_ptr(), map.len()));
        Ok(Self { _in_child, map: ParentOnly::new(map), huge_pages })
    }

    /// Whether a memfd is one of hugetlbfs. Its block size would not tell: transparent huge pages
    /// raise that too.
    pub(crate) fn is_huge(fd: BorrowedFd<'_>) -> bool {
        fs::fstatfs(fd).is_ok_and(|system| system.f_type as u32 == libc::HUGETLBFS_MAGIC as u32)
    }

    /// Faults every page in now rather than on the data path.
    pub(crate) fn populate(&self) -> io::Result<()> {
        self.populate_first(usize::MAX)
    }

    fn populate_first(&self, len: usize) -> io::Result<()> {
        let len = len.min(self.len());
        match self.map.advise_range(Advice::PopulateRead, 0, len) {
            // Before Linux 5.14 the pages have to be touched.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {
                // SAFETY: the span ends with this call, and is only read.
                let all = unsafe { self.span(Span::PRIVATE) };
                (0..len).step_by(PAGE).for_each(|at| _ = all.load::<u8>(at));
                Ok(())
            }
            other => other,
        }
    }

    fn prefer_node(&self, node: u32) {
        let mut mask = [0_u64; 16];
        let Some(word) = mask.get_mut(node as usize / 64) else { return };
        *word = 1 << (node % 64);
        let (start, bits) = (self.as_ptr(), 64 * mask.len());
        // SAFETY: sets a policy on our own mapping; the kernel only reads `bits` bits of `mask`.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, start, self.len(), libc::MPOL_PREFERRED, &mask, bits, 0)
        };
        if status != 0 {
            tracing::debug!(node, cause = %io::Error::last_os_error(), "memory is not NUMA-placed");
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.map.len()
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub(crate) fn maker(&self) -> Maker {
        self.map.maker
    }

    pub(crate) fn has_huge_pages(&self) -> bool {
        self.huge_pages
    }

    /// # Safety
    ///
    /// The span must not be used after this mapping is dropped, nor written if it is read-only.
    pub(crate) unsafe fn span(&self, memory: MemoryId) -> Span {
        // SAFETY: the whole range is mapped, and the caller vouches for how long.
        unsafe { Span::new(self.as_ptr(), self.len(), memory) }
    }
}
