//! The file of a disk's tags, and of the writes that are under way.
//!
//! It is sparse, and has its full length from the start. So a hole in it means "never written",
//! and a file that is missing or short means that the node has lost what it knew.

use super::files::{allocate, if_present, put_in_place};
use super::sectors::{is_bad_sector, read_by_pages};
use crate::block::{self, BLOCKS, RawTag, Sum, Tag, ZEROS};
use crate::protocol::{Header, Verb};
use crate::record::OBJECT;
use rustix::fs::SeekFrom;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use zerocopy::{FromZeros, IntoBytes, TryFromBytes};

/// How many objects can be at the storage at once. Each lane has a thread, and a page for the
/// intent of its write.
pub(super) const LANES: u64 = 16;

const NAME: &str = "tags";
const DRAFT: &str = "tags.draft";
const TAG: u64 = size_of::<RawTag>() as u64;
const TABLE: u64 = BLOCKS as u64 * TAG;
const PAGE: u64 = 4096;

pub(super) struct Tags {
    file: File,
    path: PathBuf,
    objects: u64,
}

impl Tags {
    /// The file appears only once `fill` has finished.
    pub(super) fn create(
        folder: &Path,
        size: u64,
        fill: impl FnOnce(&Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = folder.join(DRAFT);
        let tags = Self { file: File::create(&path)?, path, objects: size.div_ceil(OBJECT) };
        tags.file.set_len(tags.len())?;
        allocate(&tags.file, tags.intent_at(0), LANES * PAGE)?;
        fill(&tags)?;
        put_in_place(folder, DRAFT, NAME)
    }

    /// `None` if the file is missing or has the wrong length.
    pub(super) fn open(folder: &Path, size: u64) -> io::Result<Option<Self>> {
        let path = folder.join(NAME);
        let file = if_present(File::options().read(true).write(true).open(&path))?;
        let tags = file.map(|file| Self { file, path, objects: size.div_ceil(OBJECT) });
        Ok(tags.filter(Self::is_intact))
    }

    pub(super) fn remove(folder: &Path) -> io::Result<()> {
        if_present(fs::remove_file(folder.join(NAME)))?;
        File::open(folder)?.sync_all()
    }

    /// Whether the file that is open is still in its place, and whole.
    pub(super) fn is_intact(&self) -> bool {
        let facts = |it: fs::Metadata| (it.dev(), it.ino(), it.len());
        let (open, named) = (self.file.metadata().map(facts), fs::metadata(&self.path).map(facts));
        matches!((open, named), (Ok(open), Ok(named)) if open == named && open.2 == self.len())
    }

    pub(super) fn get_raw(&self, blocks: Range<u64>) -> io::Result<Vec<RawTag>> {
        let mut raw = vec![RawTag::new_zeroed(); (blocks.end - blocks.start) as usize];
        match self.read(raw.as_mut_bytes(), blocks.start * TAG) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(io::Error::new(io::ErrorKind::NotFound, "its tags have been cut short"))
            }
            done => done.map(|()| raw),
        }
    }

    /// `None` stands for a damaged tag.
    pub(super) fn get(&self, blocks: Range<u64>) -> io::Result<Vec<Option<Tag>>> {
        let raw = self.get_raw(blocks.clone())?;
        Ok(blocks.zip(&raw).map(|(block, raw)| raw.decode(block)).collect())
    }

    pub(super) fn put(&self, first: u64, tags: impl IntoIterator<Item = Tag>) -> io::Result<()> {
        let raw: Vec<_> = (first..).zip(tags).map(|(block, tag)| tag.encode(block)).collect();
        self.file.write_all_at(raw.as_bytes(), first * TAG)
    }

    /// Comes before an object's data, so that there is never room for that but not for its tags.
    pub(super) fn make_room(&self, object: u64) -> io::Result<()> {
        allocate(&self.file, object * TABLE, TABLE)
    }

    /// Notes what the data is about to become, in case the node dies before it has put the tags.
    pub(super) fn intend(&self, header: &Header, sums: &[Sum]) -> io::Result<()> {
        let sums = if header.verb == Verb::Write { sums } else { &[] };
        let mut intent = [header.as_bytes(), &block::to_bytes(sums)].concat();
        let at = self.intent_at(header.object() % LANES);
        match self.file.write_all_at(&intent, at) {
            // The kernel reads a page before it changes a part of it, so only a whole one mends a bad sector.
            Err(error) if is_bad_sector(&error) => {
                intent.resize(PAGE as usize, 0);
                self.file.write_all_at(&intent, at)
            }
            done => done,
        }
    }

    /// The last write that a lane began, unless its note is damaged.
    pub(super) fn intent(&self, lane: u64) -> io::Result<Option<(Header, Vec<Sum>)>> {
        let mut page = [0; PAGE as usize];
        self.read(&mut page, self.intent_at(lane))?;
        let Ok((header, rest)) = Header::try_read_from_prefix(&page) else { return Ok(None) };
        let count = header.blocks().count();
        let mut sums =
            if header.verb == Verb::Write { block::to_words(rest) } else { vec![*ZEROS; BLOCKS] };
        sums.truncate(count);
        let is_sound = sums.len() == count
            && header.blocks().end <= self.objects * BLOCKS as u64
            && block::digest(&sums) == header.digest.get();
        Ok(is_sound.then_some((header, sums)))
    }

    /// The first object from this one on that may have tags.
    pub(super) fn next_object(&self, from: u64) -> io::Result<Option<u64>> {
        match rustix::fs::seek(&self.file, SeekFrom::Data(from * TABLE)) {
            Err(rustix::io::Errno::NXIO) => Ok(None),
            found => Ok(Some(found? / TABLE).filter(|&object| object < self.objects)),
        }
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// What lies in a bad sector reads as damaged, until a stamp has written its whole page.
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        read_by_pages(&self.path, offset, into, |at, into| self.file.read_exact_at(into, at))
            .map(drop)
    }

    fn intent_at(&self, lane: u64) -> u64 {
        self.objects * TABLE + lane * PAGE
    }

    /// The last page is never written, so no write gives a truncated file its length back.
    fn len(&self) -> u64 {
        self.intent_at(LANES + 1)
    }
}
