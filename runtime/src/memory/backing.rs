//! What lies behind memory that an application adds, and so what may be done with it.

use super::{HeapBuf, MAX_ADDED, Mapping, PAGE};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::limits::{Claim, check_address_space};
use crate::sys::{ParentFd, monotonic};
use rustix::fs::{self, FallocateFlags, FileType, OFlags, SealFlags, SeekFrom, StatFs};
use rustix::io::Errno;
use rustix::mm::{MsyncFlags, msync};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const DMA_BUF_MAGIC: u32 = 0x444d_4142;
const RAMFS_MAGIC: u32 = 0x8584_58f6;
/// How the kernel shows shared memory that is in no folder.
const NAMELESS: [&str; 5] = ["/memfd:", "/dev/zero", "/SYSV", "/anon_hugepage", "/dmabuf:"];

/// What an fd is added as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FdKind {
    #[default]
    Memfd,
    File,
    Dmabuf,
}

#[derive(Debug, Default)]
pub(crate) struct Backing {
    pub is_read_only: bool,
    /// It is a shared mapping of a file on a disk.
    pub is_persistent: bool,
    /// Some of it is, or may be, on a disk. That is not persistent if it has no name, or is only a part.
    touches_disk: bool,
    pub dmabuf: Option<ParentFd>,
    /// Of a file that was opened again: keeps the `open` that was given, with its `flock` or `O_EXCL`.
    given: Option<Box<Mapping>>,
    /// The files on disks that it lies in.
    files: Vec<FileId>,
    added_at: u64,
}

/// A device and an inode.
type FileId = (u64, u64);

/// When each file last failed to be persisted. The kernel reports a failed write-back once, through whichever
/// mapping of the open file asks first, and then calls the pages clean.
#[derive(Default)]
pub(crate) struct LostWrites(BTreeMap<FileId, u64>);

impl Backing {
    /// Whether a NIC may have its pages. A trim or an `O_DIRECT` write replaces those of a file on a
    /// disk, pinned or not, and a NIC's writes would not mark them dirty.
    pub(crate) fn can_be_pinned(&self) -> bool {
        !self.touches_disk
    }
}

fn is_on_disk(system: &StatFs) -> bool {
    ![libc::TMPFS_MAGIC as u32, libc::HUGETLBFS_MAGIC as u32, RAMFS_MAGIC]
        .contains(&(system.f_type as u32))
}

fn invalid(detail: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, detail)
}

fn check_len(len: usize) -> Result<()> {
    let detail = format!("the memory has {len} bytes; give it 1 to {MAX_ADDED}");
    (1..=MAX_ADDED)
        .contains(&len)
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::TooLarge, detail))
}

/// On tmpfs a signal undoes the call that it interrupts, so the steps shrink until they get through.
fn fill_holes(fd: BorrowedFd<'_>, len: usize) -> Result<(), Errno> {
    let (mut start, mut step) = (0, len);
    while start < len {
        step = step.min(len - start);
        match fs::fallocate(fd, FallocateFlags::KEEP_SIZE, start as u64, step as u64) {
            Err(Errno::INTR) => step = (step / 2).next_multiple_of(PAGE).max(PAGE),
            done => start += done.map(|()| step)?,
        }
    }
    Ok(())
}

/// The kernel reports a lost write once for each `open`, so an `fsync` of the application's could take the error that a
/// flush has to report. `None` for a file that is not open for both reading and writing, since this must gain no right;
/// and for one with a record lock or a lease, which a close or an open would break.
fn open_again(fd: BorrowedFd<'_>) -> Option<OwnedFd> {
    // SAFETY: all zeros are a valid `flock`, and the calls touch nothing else.
    let is_unlocked = unsafe {
        let mut lock = libc::flock { l_type: libc::F_WRLCK as _, ..std::mem::zeroed() };
        libc::fcntl(fd.as_raw_fd(), libc::F_OFD_GETLK, &mut lock) == 0
            && libc::c_int::from(lock.l_type) == libc::F_UNLCK
            && libc::fcntl(fd.as_raw_fd(), libc::F_GETLEASE) == libc::F_UNLCK
    };
    let may_open = is_unlocked && fs::fcntl_getfl(fd).ok()? & OFlags::ACCMODE == OFlags::RDWR;
    let path = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
    may_open.then(|| fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, fs::Mode::empty()).ok())?
}

impl Mapping {
    /// Maps all of what an application adds by its fd.
    pub(crate) fn of_fd(fd: BorrowedFd<'_>, kind: FdKind) -> Result<Self> {
        let failed = |cause: Errno| Error::system("examine the fd", cause);
        let (status, system) = (fs::fstat(fd).map_err(failed)?, fs::fstatfs(fd).map_err(failed)?);
        let is_read_only = fs::fcntl_getfl(fd).map_err(failed)? & OFlags::ACCMODE == OFlags::RDONLY;
        let (files, added_at) = (vec![(status.st_dev, status.st_ino)], monotonic());
        let mut backing = Backing { is_read_only, files, added_at, ..Backing::default() };
        let mut len = status.st_size as usize;
        match (kind, FileType::from_raw_mode(status.st_mode)) {
            (FdKind::Memfd, _) => return Self::open(fd, MAX_ADDED, true),
            (FdKind::File, FileType::RegularFile) => {
                backing.touches_disk = is_on_disk(&system);
                backing.is_persistent = backing.touches_disk && status.st_nlink != 0;
                check_len(len)?;
                let holes = len.saturating_sub(status.st_blocks as usize * 512);
                let takes_memory = system.f_type == libc::TMPFS_MAGIC && !is_read_only;
                let _room = Claim::new(if takes_memory { holes } else { 0 }).map_err(|error| {
                    error.about("the holes of a file on tmpfs are filled with memory")
                })?;
                // A write to a hole on a full disk would raise SIGBUS.
                match (!is_read_only).then(|| fill_holes(fd, len)) {
                    // On tmpfs, so would a read.
                    None if system.f_type == libc::TMPFS_MAGIC
                        && (status.st_blocks as usize) < len / 512 =>
                    {
                        return Err(invalid(
                            "reading the holes of a file on tmpfs needs room; `fallocate` it, or open it for writing",
                        ));
                    }
                    None | Some(Ok(()) | Err(Errno::OPNOTSUPP)) => {}
                    // XFS asks for room before it looks at what the file has.
                    Some(Err(Errno::NOSPC)) if status.st_blocks as usize * 512 >= len => {}
                    Some(Err(cause)) => {
                        return Err(Error::system(
                            format_args!("allocate the file's {len} bytes"),
                            cause,
                        ));
                    }
                }
            }
            (FdKind::File, FileType::BlockDevice) => {
                let here = fs::tell(fd).map_err(failed)?;
                len = fs::seek(fd, SeekFrom::End(0)).map_err(failed)? as usize;
                fs::seek(fd, SeekFrom::Start(here)).map_err(failed)?;
                (backing.is_persistent, backing.touches_disk) = (true, true);
            }
            (FdKind::File, _) => {
                return Err(invalid("the fd is not a file or a block device; open one"));
            }
            (FdKind::Dmabuf, _) => {
                // A sealed memfd stands in for one on the simulated NIC.
                let is_sealed =
                    fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
                if system.f_type as u32 != DMA_BUF_MAGIC && !is_sealed {
                    return Err(invalid(
                        "the fd is not a dmabuf; pass the one that its exporter gave",
                    ));
                }
                let copy = ParentFd::open(|| fd.try_clone_to_owned());
                backing.dmabuf = Some(copy.map_err(|cause| Error::system("copy an fd", cause))?);
            }
        }
        check_len(len)?;
        check_address_space(len)?;
        let remedy = match kind {
            FdKind::Dmabuf => "a dmabuf must allow mmap",
            _ => "a file must be open for reading",
        };
        let own = backing.is_persistent.then(|| open_again(fd)).flatten();
        if own.is_some() {
            backing.given = Some(Box::new(Self::map_fd(fd, 1, false)?));
        }
        let fd = own.as_ref().map_or(fd, AsFd::as_fd);
        let mapping = Self::map_fd(fd, len, !is_read_only).map_err(|error| error.about(remedy))?;
        Ok(mapping.backed_by(backing))
    }

    /// Takes on what the application mapped itself, or gives it back.
    pub(crate) fn of_heap(buf: HeapBuf) -> Result<Self, (Error, HeapBuf)> {
        match examine(&buf) {
            Ok(backing) => Ok(Self::lent(buf).backed_by(backing)),
            Err(error) => Err((error, buf)),
        }
    }

    /// Returns whether the bytes, and all that were persisted before, are on their disk.
    pub(crate) fn persist(&self, bytes: Range<usize>, lost: &mut LostWrites) -> bool {
        let Backing { files, added_at, .. } = &self.backing;
        let start = bytes.start - bytes.start % rustix::param::page_size();
        // SAFETY: inside the mapping, whose contents this does not change.
        let synced =
            unsafe { msync(self.as_ptr().add(start).cast(), bytes.end - start, MsyncFlags::SYNC) };
        if let Err(cause) = synced {
            lost.0.extend(files.iter().map(|&file| (file, monotonic())));
            tracing::error!(%cause, "added memory was not persisted; no flush of its file succeeds until it is added again");
        }
        files.iter().all(|file| lost.0.get(file).is_none_or(|lost_at| lost_at < added_at))
    }

    pub(crate) fn dmabuf(&self) -> Option<BorrowedFd<'_>> {
        self.backing.dmabuf.as_ref().map(AsFd::as_fd)
    }
}

fn examine(buf: &HeapBuf) -> Result<Backing> {
    let (start, len) = (buf.range().0.addr(), buf.range().1);
    check_len(len)?;
    // Registering it withholds whole pages from a forked child.
    let offset = start % rustix::param::page_size();
    if offset != 0 {
        return Err(invalid(format_args!(
            "the {len} bytes start {offset} into a page; add whole pages, or send them without adding"
        )));
    }
    // Its bytes are copied a word at a time, and the rest of a last word would be someone else's.
    if !len.is_multiple_of(8) {
        return Err(invalid(format_args!(
            "the {len} bytes end inside a word; add a multiple of 8, such as whole pages"
        )));
    }
    let maps = std::fs::read("/proc/self/maps")
        .map_err(|cause| Error::system("read /proc/self/maps", cause))?;
    let (mut reached, mut backing) = (start, Backing { is_persistent: true, ..Backing::default() });
    (backing.is_read_only, backing.added_at) = (!buf.is_writable(), monotonic());
    for area in maps.split(|&byte| byte == b'\n').filter_map(Area::parse) {
        if reached < start + len && area.addresses.contains(&reached) && area.rights[0] == b'r' {
            reached = area.addresses.end;
            backing.is_read_only |= area.rights[1] != b'w';
            let is_shared = area.rights[3] == b's';
            let file = area.file_on_disk().filter(|_| is_shared);
            backing.is_persistent &= file.is_some();
            backing.files.extend(file);
            backing.touches_disk |= is_shared && !area.is_in_memory();
        }
    }
    let readable = reached - start;
    let unmapped = || {
        invalid(format_args!(
            "only the first {readable} of the {len} bytes can be read; map them all"
        ))
    };
    (readable >= len).then_some(backing).ok_or_else(unmapped)
}

/// A line of /proc/self/maps.
struct Area<'a> {
    addresses: Range<usize>,
    rights: [u8; 4],
    /// Its major and minor number, in hexadecimal.
    device: &'a [u8],
    path: &'a [u8],
}

impl<'a> Area<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let (from, to) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let addresses =
            usize::from_str_radix(from, 16).ok()?..usize::from_str_radix(to, 16).ok()?;
        let rights = fields.next()?.try_into().ok()?;
        let (device, path) = (fields.nth(1)?, fields.nth(1).unwrap_or_default().trim_ascii_start());
        Some(Self { addresses, rights, device, path })
    }

    /// Only if that is sure: a path may be gone, out of reach, or another file's by now.
    fn is_in_memory(&self) -> bool {
        if !self.path.starts_with(b"/")
            || NAMELESS.iter().any(|it| self.path.starts_with(it.as_bytes()))
        {
            return true;
        }
        let removed = self.path.strip_suffix(b" (deleted)").map(OsStr::from_bytes).map(Path::new);
        let path =
            removed.and_then(Path::parent).unwrap_or(Path::new(OsStr::from_bytes(self.path)));
        let device = |dev| format!("{:02x}:{:02x}", fs::major(dev), fs::minor(dev));
        let is_this = |status: fs::Stat| {
            device(status.st_dev).as_bytes() == self.device
                && FileType::from_raw_mode(status.st_mode) != FileType::BlockDevice
        };
        fs::stat(path).is_ok_and(is_this)
            && fs::statfs(path).is_ok_and(|system| !is_on_disk(&system))
    }

    /// A memfd, shared anonymous memory and a file that was removed all have paths that do not exist.
    fn file_on_disk(&self) -> Option<FileId> {
        let status = fs::stat(self.path).ok()?;
        let is_on_disk = match FileType::from_raw_mode(status.st_mode) {
            FileType::BlockDevice => true,
            FileType::RegularFile => fs::statfs(self.path).is_ok_and(|system| is_on_disk(&system)),
            _ => false,
        };
        is_on_disk.then_some((status.st_dev, status.st_ino))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fs::FlockOperation::NonBlockingLockExclusive;

    #[test]
    fn only_what_is_sure_to_be_memory_can_be_pinned() {
        let page = rustix::param::page_size();
        let can_be_pinned = |map| examine(&HeapBuf::new(map)).unwrap().can_be_pinned();
        let on_disk = std::env::current_exe().unwrap().with_file_name("");
        for (top, is_memory) in [(on_disk, false), ("/dev/shm".into(), true)] {
            let folder = tempfile::tempdir_in(top).unwrap();
            let (file, name) = tempfile::NamedTempFile::new_in(&folder).unwrap().into_parts();
            file.set_len(page as u64).unwrap();
            // SAFETY: nothing changes the file.
            let map = || unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
            let mut mixed = memmap2::MmapMut::map_anon(2 * page).unwrap();
            let (start, flags) = (mixed.as_mut_ptr().cast(), libc::MAP_SHARED | libc::MAP_FIXED);
            // SAFETY: it replaces a page that nothing refers to.
            unsafe { libc::mmap(start, page, libc::PROT_READ, flags, file.as_raw_fd(), 0) };
            assert_eq!([map(), mixed].map(can_be_pinned), [is_memory; 2]);
            drop(name);
            assert_eq!(can_be_pinned(map()), is_memory);
            drop(folder);
            assert!(!can_be_pinned(map()));
        }
        let memfd = Mapping::create("test", page, Default::default()).unwrap().1;
        // SAFETY: as above.
        assert!(can_be_pinned(unsafe { memmap2::MmapMut::map_mut(&memfd) }.unwrap()));
    }

    #[test]
    fn an_added_file_is_opened_again_and_keeps_its_locks() {
        let folder = std::env::current_exe().unwrap().with_file_name("");
        let path = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
        let open = || std::fs::File::options().read(true).write(true).open(&path).unwrap();
        let file = open();
        file.set_len(PAGE as u64).unwrap();
        fs::seek(&file, SeekFrom::Start(7)).unwrap();
        assert_eq!(fs::tell(open_again(file.as_fd()).unwrap()), Ok(0));

        fs::flock(&file, NonBlockingLockExclusive).unwrap();
        let added = Mapping::of_fd(file.as_fd(), FdKind::File).unwrap();
        drop(file);
        assert!(
            added.backing.given.is_some() && fs::flock(open(), NonBlockingLockExclusive).is_err()
        );

        let file = open();
        fs::fcntl_lock(&file, NonBlockingLockExclusive).unwrap();
        assert!(open_again(file.as_fd()).is_none());
        assert!(open_again(std::fs::File::open(&path).unwrap().as_fd()).is_none());
    }
}
