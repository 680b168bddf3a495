//! Mapped memory: sealed memfds, which have no name in any file system, and what applications add.

use super::backing::Backing;
use super::{HeapBuf, MemoryId, PAGE, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::limits::{Claim, check_address_space, check_file_size};
use crate::sys::{Maker, ParentFd, ParentOnly, ZerosInChild};
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

const HUGE_PAGE: usize = 2 << 20;
/// The bytes that are faulted in between two looks at the cgroup: a few milliseconds of work.
const COMMIT_STEP: usize = 2 * HUGE_PAGE;
/// The resident bytes that are mapped in one call. Any thread whose heap grows meanwhile has to wait.
const POPULATE_STEP: usize = 1 << 20;

/// Where a new mapping's pages should come from. Both are wishes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    pub huge_pages: bool,
    pub numa_node: Option<u32>,
}

/// As a rule, a memfd that cannot shrink, so that touching it raises no SIGBUS unless its owner punches
/// out huge pages. A forked child does not inherit the mapping, and has zeros in its place.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
    owner: ParentOnly<Owner>,
    huge_pages: bool,
    pub backing: Backing,
    holes: Claim,
}

// SAFETY: the address is of bytes that `owner` keeps, which is `Send` and `Sync`.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

#[derive(Debug)]
pub(super) enum Owner {
    Own {
        _in_child: ZerosInChild,
        map: MmapRaw,
    },
    /// `None` once it has been given back.
    Application(Option<HeapBuf>),
    #[cfg(fuzzing)]
    Recycled {
        _map: std::sync::Arc<MmapRaw>,
    },
}

fn not_mapped(len: usize, cause: io::Error) -> Error {
    let why = match cause.raw_os_error() {
        Some(libc::EAGAIN) => ", which `mlockall` would lock; raise `ulimit -l`",
        Some(libc::EFAULT) => {
            ", since the kernel would not commit them; free memory, or see `vm.overcommit_memory`"
        }
        Some(libc::ENOMEM) => "; free memory, choose a smaller pool, or raise `vm.max_map_count`",
        _ => return Error::system(format_args!("map {len} bytes"), cause),
    };
    Error::new(ErrorKind::LimitReached, format_args!("cannot map {len} bytes{why}"))
}

impl Mapping {
    /// Makes `len` zeroed bytes, resident from the start so that the data path takes no page
    /// fault. Call [`Self::seal`] before the fd goes to another process.
    pub(crate) fn create(name: &str, len: usize, place: Placement) -> Result<(Self, ParentFd)> {
        Self::create_while(name, len, place, &|| Ok(()))
    }

    /// As [`Self::create`], but it gives up as soon as `go_on` fails.
    pub(crate) fn create_while(
        name: &str,
        len: usize,
        place: Placement,
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<(Self, ParentFd)> {
        let make = |huge_pages: bool| {
            let (mapping, fd) = Self::allocate(name, len, Placement { huge_pages, ..place })?;
            mapping.commit(0..mapping.len(), go_on).map(|()| (mapping, fd))
        };
        match place.huge_pages.then(|| make(true)) {
            Some(Ok(made)) => Ok(made),
            _ => make(false),
        }
    }

    /// As [`Self::create`], but no page is resident until [`Self::commit`].
    pub(crate) fn allocate(name: &str, len: usize, place: Placement) -> Result<(Self, ParentFd)> {
        let len = len.next_multiple_of(if place.huge_pages { HUGE_PAGE } else { PAGE });
        #[cfg(fuzzing)]
        if let Some(recycled) = super::recycled::allocate(len) {
            return Ok(recycled);
        }
        check_file_size(len)?;
        check_address_space(len)?;
        let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        flags.set(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, place.huge_pages);
        let make = || {
            let fd = ParentFd::open(|| fs::memfd_create(name, flags))?;
            fs::ftruncate(&fd, len as u64)?;
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
            let map = MmapOptions::new().len(len).map_raw(fd.as_raw_fd())?;
            Ok((Self::withheld_from_children(map, place.huge_pages)?, fd))
        };
        let (mapping, fd) = make().map_err(|cause| not_mapped(len, cause))?;
        if let Some(node) = place.numa_node {
            mapping.prefer_node(node);
        }
        Ok((mapping, fd))
    }

    /// As [`Self::allocate`], for pages that come as they are touched. The cgroup has room for all.
    pub(crate) fn reserve(name: &str, len: usize, place: Placement) -> Result<(Self, ParentFd)> {
        let (mut mapping, fd) = Self::allocate(name, len, place)?;
        mapping.claim_holes(fd.as_fd()).map(|()| (mapping, fd))
    }

    /// Allocates new pages, if the cgroup has room for them and for as long as `go_on` succeeds.
    pub(crate) fn commit(&self, bytes: Range<usize>, go_on: &dyn Fn() -> Result<()>) -> Result<()> {
        // Huge pages have a limit of their own, at which this merely fails from Linux 5.14 on.
        let mut claim = (!self.huge_pages).then(|| Claim::new(bytes.len())).transpose()?;
        for start in bytes.clone().step_by(COMMIT_STEP) {
            go_on()?;
            let len = COMMIT_STEP.min(bytes.end - start);
            self.populate_range(start, len).map_err(|cause| not_mapped(self.len(), cause))?;
            claim.iter_mut().try_for_each(|claim| claim.touched(len))?;
        }
        Ok(())
    }

    /// Keeps room in the cgroup for the holes of someone else's memfd, which this process pays for
    /// if it is first to touch them.
    pub(crate) fn claim_holes(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        let status = fs::fstat(fd).map_err(|cause| Error::system("measure the memory", cause))?;
        let holes = self.len().saturating_sub(status.st_blocks as usize * 512);
        self.holes = Claim::new(if self.huge_pages { 0 } else { holes })?;
        self.holes.lies_in(self.start, self.len);
        Ok(())
    }

    /// Fixes the seals for good. With `read_only`, nobody can map or write the file afresh, even
    /// by reopening it through /proc; mappings that exist stay writable.
    pub(crate) fn seal(fd: BorrowedFd<'_>, read_only: bool) -> Result<()> {
        #[cfg(fuzzing)]
        if super::recycled::is_on() {
            return Ok(());
        }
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
        let status = fs::fstat(fd).map_err(|cause| Error::system("map shared memory", cause))?;
        let len = status.st_size as usize;
        if len == 0 || len > max_len {
            let detail = format!("the memory has {len} bytes; give it 1 to {max_len}");
            return Err(Error::new(ErrorKind::TooLarge, detail));
        }
        check_address_space(len)?;
        Self::map_fd(fd, len, writable)
    }

    pub(super) fn map_fd(fd: BorrowedFd<'_>, len: usize, writable: bool) -> Result<Self> {
        #[cfg(fuzzing)]
        if let Some(recycled) = super::recycled::find(fd) {
            return Ok(recycled);
        }
        let mut options = MmapOptions::new();
        options.len(len);
        let raw = fd.as_raw_fd();
        let map = if writable { options.map_raw(raw) } else { options.map_raw_read_only(raw) };
        map.and_then(|map| Self::withheld_from_children(map, Self::is_huge(fd)))
            .map_err(|cause| not_mapped(len, cause))
    }

    fn withheld_from_children(map: MmapRaw, huge_pages: bool) -> io::Result<Self> {
        map.advise(Advice::DontFork)?;
        let (start, len) = (map.as_mut_ptr(), map.len());
        let owner = Owner::Own { _in_child: ZerosInChild::new(start, len), map };
        Ok(Self::over((start, len), owner, huge_pages))
    }

    /// Before Linux 5.13, libibverbs lets children inherit whatever it has failed or ceased to register.
    pub(crate) fn withhold_again(&self) {
        if let Owner::Own { map, .. } = &*self.owner {
            _ = map.advise(Advice::DontFork);
        }
    }

    pub(crate) fn lent(buf: HeapBuf) -> Self {
        Self::over(buf.range(), Owner::Application(Some(buf)), false)
    }

    pub(super) fn over((start, len): (*mut u8, usize), owner: Owner, huge_pages: bool) -> Self {
        let (backing, holes) = Default::default();
        Self { start, len, owner: ParentOnly::new(owner), huge_pages, backing, holes }
    }

    pub(super) fn backed_by(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// Whether the application mapped it, and vouches that nothing else uses it.
    pub(crate) fn is_lent(&self) -> bool {
        matches!(*self.owner, Owner::Application(_))
    }

    /// Leaves the mapping empty.
    pub(crate) fn take_lent(&mut self) -> Option<HeapBuf> {
        let Owner::Application(buf) = &mut *self.owner else { return None };
        self.len = 0;
        buf.take()
    }

    /// Whether a memfd is one of hugetlbfs. Its block size would not tell: transparent huge pages
    /// raise that too.
    pub(crate) fn is_huge(fd: BorrowedFd<'_>) -> bool {
        fs::fstatfs(fd).is_ok_and(|system| system.f_type as u32 == libc::HUGETLBFS_MAGIC as u32)
    }

    /// Faults every page in now rather than on the data path.
    pub(crate) fn populate(&self) -> io::Result<()> {
        let mut starts = (0..self.len()).step_by(POPULATE_STEP);
        starts
            .try_for_each(|start| self.populate_range(start, POPULATE_STEP.min(self.len() - start)))
    }

    fn populate_range(&self, start: usize, len: usize) -> io::Result<()> {
        let Owner::Own { map, .. } = &*self.owner else { return Ok(()) };
        match map.advise_range(Advice::PopulateRead, start, len) {
            // Before Linux 5.14 the pages have to be touched.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {
                // SAFETY: the span ends with this call, and is only read.
                let all = unsafe { self.span(Span::PRIVATE) };
                (start..start + len).step_by(PAGE).for_each(|at| _ = all.load::<u8>(at));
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
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn maker(&self) -> Maker {
        self.owner.maker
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
