//! The files that hold a disk's bytes. Whether those are the right bytes is for the tags to say.

use super::files::if_present;
use super::sectors::read_by_pages;
use crate::block::{self, BLOCK, Sum, UNKNOWN};
use crate::protocol::{Header, Verb};
use crate::record::OBJECT;
use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::Errno;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(super) struct Objects {
    folder: PathBuf,
    direct: bool,
}

impl Objects {
    pub(super) fn new(folder: &Path, direct: bool) -> Self {
        Self { folder: folder.into(), direct }
    }

    /// Reads whole blocks into an aligned buffer. A sector that cannot be read costs only its block, which
    /// then fails its checksum. Returns the indices of such blocks.
    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<Vec<usize>> {
        read_by_pages(&self.folder, offset, into, |at, into| self.read_whole(at, into))
    }

    /// What the file does not have is zeros.
    fn read_whole(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let mut filled = 0;
        if let Some(file) = if_present(self.options().open(self.path(offset / OBJECT)))? {
            // A part of a block is the end of the file, and O_DIRECT could not go on from there.
            while filled < into.len() && (filled as u64).is_multiple_of(BLOCK) {
                match file.read_at(&mut into[filled..], offset % OBJECT + filled as u64)? {
                    0 => break,
                    count => filled += count,
                }
            }
        }
        into[filled..].fill(0);
        Ok(())
    }

    /// The checksums of what some blocks of one object hold now; [`UNKNOWN`] where that cannot be read.
    pub(super) fn sums(&self, blocks: Range<u64>) -> io::Result<Vec<Sum>> {
        let len = ((blocks.end - blocks.start) * BLOCK) as usize;
        let mut room = vec![0; len + BLOCK as usize];
        let start = room.as_ptr().align_offset(BLOCK as usize);
        let data = &mut room[start..][..len];
        let (unreadable, mut sums) = (self.read(blocks.start * BLOCK, data)?, block::sums(data));
        unreadable.into_iter().for_each(|nth| sums[nth] = UNKNOWN);
        Ok(sums)
    }

    /// Carries out a write, a punch or a zero.
    pub(super) fn change(&self, header: &Header, body: &[u8]) -> io::Result<()> {
        let (at, len) = (header.offset.get() % OBJECT, u64::from(header.len.get()));
        let path = self.path(header.object());
        match header.verb {
            Verb::Punch => match if_present(File::options().write(true).open(path))? {
                Some(file) => {
                    zero(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, at, len)
                }
                None => Ok(()),
            },
            // This lengthens the file, since ext4 would not punch out space past its end.
            Verb::Zero => {
                let file = File::options().write(true).create(true).truncate(false).open(path)?;
                zero(&file, FallocateFlags::ZERO_RANGE, at, len)
            }
            _ => self.options().write(true).create(true).open(path)?.write_all_at(body, at),
        }
    }

    /// Returns whether the object has a file.
    pub(super) fn sync(&self, object: u64) -> io::Result<bool> {
        let file = if_present(File::open(self.path(object)))?;
        file.map_or(Ok(false), |file| file.sync_data().map(|()| true))
    }

    /// The number in the disk of the first block past the end of the object's file.
    pub(super) fn end(&self, object: u64) -> io::Result<u64> {
        let len = if_present(fs::metadata(self.path(object)))?.map_or(0, |it| it.len());
        Ok((object * OBJECT + len.min(OBJECT)).div_ceil(BLOCK))
    }

    /// The objects that have a file.
    pub(super) fn list(&self) -> io::Result<Vec<u64>> {
        let mut objects = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name();
            let digits = name.to_str().filter(|name| name.len() == 8);
            objects.extend(digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()));
        }
        Ok(objects)
    }

    fn options(&self) -> fs::OpenOptions {
        let flags = if self.direct { OFlags::DIRECT } else { OFlags::empty() };
        File::options().read(true).custom_flags(flags.bits() as i32).clone()
    }

    fn path(&self, object: u64) -> PathBuf {
        self.folder.join(format!("{object:08x}"))
    }
}

fn zero(file: &File, how: FallocateFlags, at: u64, len: u64) -> io::Result<()> {
    match fallocate(file, how, at, len) {
        Err(Errno::OPNOTSUPP) => file.write_all_at(&vec![0; len as usize], at),
        done => Ok(done?),
    }
}
