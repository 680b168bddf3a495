//! Memfds that serve one input of a fuzzer after another, since making, faulting in and freeing
//! their pages costs far more than most inputs do.

use super::mapping::{Mapping, Owner};
use memmap2::MmapRaw;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use std::cell::RefCell;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

/// Of a large one, an input touches few pages. Only those are wiped, and now and then all are freed.
const SPARSE_FROM: u64 = 128 << 10;
const USES_OF_A_PAGE: u64 = 64;

struct Memfd {
    fd: OwnedFd,
    inode: u64,
    uses: u64,
    map: Arc<MmapRaw>,
    /// It serves only once in an input, since its fd may be on its way through a socket.
    is_taken: bool,
}

thread_local! {
    /// `None` on a thread that does not recycle.
    static MEMFDS: RefCell<Option<Vec<Memfd>>> = const { RefCell::new(None) };
}

/// From now on this thread recycles, starting with all that is no longer mapped.
pub(crate) fn start_input() {
    MEMFDS.with_borrow_mut(|memfds| {
        for memfd in memfds.get_or_insert_default() {
            memfd.is_taken = Arc::strong_count(&memfd.map) > 1;
        }
    });
}

/// `len` zeroed bytes.
pub(super) fn allocate(len: usize) -> Option<(Mapping, crate::sys::ParentFd)> {
    MEMFDS.with_borrow_mut(|memfds| {
        let memfds = memfds.as_mut()?;
        let memfd = match memfds.iter().position(|it| !it.is_taken && it.map.len() == len) {
            Some(place) => memfds[place].wiped(),
            None => memfds.push_mut(Memfd::new(len).expect("memory can be had")),
        };
        memfd.is_taken = true;
        Some((memfd.mapping(), memfd.fd.try_clone().expect("an fd can be had").into()))
    })
}

/// The bytes of `fd`, if it came from [`allocate`].
pub(super) fn find(fd: BorrowedFd<'_>) -> Option<Mapping> {
    MEMFDS.with_borrow(|memfds| {
        let (memfds, inode) = (memfds.as_ref()?, fs::fstat(fd).ok()?.st_ino);
        memfds.iter().find(|memfd| memfd.inode == inode).map(Memfd::mapping)
    })
}

/// Seals cannot be taken off again, so a thread that recycles adds none.
pub(super) fn is_on() -> bool {
    MEMFDS.with_borrow(Option::is_some)
}

impl Memfd {
    fn new(len: usize) -> std::io::Result<Self> {
        let fd = fs::memfd_create("verbring-fuzz", MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
        let (inode, map) = (fs::fstat(&fd)?.st_ino, Arc::new(MmapRaw::map_raw(&fd)?));
        Ok(Self { fd, inode, uses: 0, map, is_taken: false })
    }

    fn wiped(&mut self) -> &mut Self {
        let len = self.map.len() as u64;
        let zero = |start: u64, end: u64| {
            let (start, end) = (start.min(len) as usize, end.min(len) as usize);
            // SAFETY: within a writable mapping, which nothing else had when this input began.
            unsafe { self.map.as_mut_ptr().add(start).write_bytes(0, end - start) }
        };
        self.uses += 1;
        if len < SPARSE_FROM {
            zero(0, len);
        } else if self.uses.is_multiple_of(USES_OF_A_PAGE) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fs::fallocate(&self.fd, punch, 0, len).expect("a memfd can have holes");
        } else {
            let mut end = 0;
            while let Ok(start) = fs::seek(&self.fd, SeekFrom::Data(end)) {
                end = fs::seek(&self.fd, SeekFrom::Hole(start)).unwrap_or(len);
                zero(start, end);
            }
        }
        self
    }

    fn mapping(&self) -> Mapping {
        let owner = Owner::Recycled { _map: Arc::clone(&self.map) };
        Mapping::over((self.map.as_mut_ptr(), self.map.len()), owner, false)
    }
}
