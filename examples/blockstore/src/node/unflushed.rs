//! A durable list of the objects that may have unflushed writes.
//!
//! A power cut can keep a block's new data and lose its new tag, or the reverse. The list says
//! where that may have happened, so that a mismatch anywhere else is known to be damage.

use super::files::{if_present, put_in_place};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const NAME: &str = "unflushed";
const DRAFT: &str = "unflushed.draft";
/// To list an object costs a sync, so those that have been flushed stay for at least this long.
const LIFETIME: Duration = Duration::from_secs(60);

pub(super) struct Unflushed {
    folder: PathBuf,
    boot: String,
    objects: HashSet<u64>,
    since: Instant,
}

impl Unflushed {
    /// The list that the last process left, and whether its host has restarted since.
    pub(super) fn read(folder: &Path, boot: &str) -> io::Result<(HashSet<u64>, bool)> {
        let bytes = if_present(fs::read(folder.join(NAME)))?.unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = text.lines();
        let has_rebooted = lines.next() != Some(boot);
        let whole = lines.filter(|line| line.len() == 8);
        Ok((whole.filter_map(|it| u64::from_str_radix(it, 16).ok()).collect(), has_rebooted))
    }

    pub(super) fn create(folder: &Path, boot: &str, objects: HashSet<u64>) -> io::Result<Self> {
        let lines: String = objects.iter().map(|object| format!("\n{object:08x}")).collect();
        fs::write(folder.join(DRAFT), format!("{boot}{lines}"))?;
        put_in_place(folder, DRAFT, NAME)?;
        Ok(Self { folder: folder.into(), boot: boot.into(), objects, since: Instant::now() })
    }

    pub(super) fn contains(&self, object: u64) -> bool {
        self.objects.contains(&object)
    }

    pub(super) fn add(&mut self, object: u64) -> io::Result<()> {
        let path = self.folder.join(NAME);
        let Some(mut file) = if_present(File::options().append(true).open(path))? else {
            return self.replace(self.objects.iter().copied().chain([object]).collect());
        };
        // The line break comes first, to end whatever a failed append has left.
        file.write_all(format!("\n{object:08x}").as_bytes())?;
        file.sync_data()?;
        self.objects.insert(object);
        Ok(())
    }

    pub(super) fn is_old(&self) -> bool {
        self.since.elapsed() > LIFETIME
    }

    pub(super) fn replace(&mut self, objects: HashSet<u64>) -> io::Result<()> {
        // First, since a failure may leave either list on the medium.
        self.objects.retain(|object| objects.contains(object));
        *self = Self::create(&self.folder, &self.boot, objects)?;
        Ok(())
    }
}
