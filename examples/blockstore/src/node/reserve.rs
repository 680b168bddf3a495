//! Space that a node keeps back, so that a disk on a full one can be opened, read and trimmed.

use super::files::is_full;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use twox_hash::XxHash3_64;
use zerocopy::IntoBytes;

const SIZE: u64 = 1 << 20;
const STEP: u64 = 32 << 10;

pub(super) struct Reserve(Mutex<PathBuf>);

impl Reserve {
    pub(super) fn open(dir: &Path) -> Self {
        let reserve = Self(Mutex::new(dir.join("reserve")));
        reserve.refill();
        reserve
    }

    /// Takes back as much as there is room for.
    pub(super) fn refill(&self) {
        // Bytes that do not compress, since `fallocate` sets nothing aside on ZFS or older NFS.
        let noise = |at: u64| XxHash3_64::oneshot(&at.to_le_bytes());
        self.with_file(|file, len| {
            (len..SIZE).step_by(STEP as usize).try_for_each(|at| {
                let words = Vec::from_iter((at..SIZE.min(at + STEP)).step_by(8).map(noise));
                file.write_all_at(words.as_bytes(), at)
            })
        });
    }

    /// Runs `work` again with more space, for as long as it lacks some and some is left.
    pub(super) fn with_room<T>(&self, work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.with_room_above(0, work)
    }

    /// For work on any number of objects, which must leave enough for a gateway to start.
    pub(super) fn with_spare_room<T>(&self, work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.with_room_above(SIZE / 4, work)
    }

    fn with_room_above<T>(
        &self,
        floor: u64,
        mut work: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        for _ in 0..(SIZE - floor) / STEP {
            match work() {
                Err(error) if is_full(&error) => self.with_file(|file, len| {
                    file.set_len(len.saturating_sub(STEP).max(floor.min(len)))
                }),
                done => return done,
            }
        }
        work()
    }

    /// A failure here only leaves less room, which the work that needs it will report.
    fn with_file(&self, change: impl FnOnce(&File, u64) -> io::Result<()>) {
        let path = self.0.lock().expect("no worker panics");
        // Not into a directory that has been emptied, which has to stay empty to be used again.
        let is_in_use = path.with_file_name(super::store::IDENTITY).exists();
        let file = File::options().write(true).create(is_in_use).truncate(false).open(&*path);
        let _ = file.and_then(|file| change(&file, file.metadata()?.len()));
    }
}
