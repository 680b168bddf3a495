//! Small files that change all at once, and what their errors mean to a gateway.

use crate::protocol::Fault;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::{self, File};
use std::io;
use std::path::Path;

/// Where a JSON file is written before it is renamed into place.
pub(super) const DRAFT: &str = "draft.json";

/// Creates a folder and those above it, durably.
pub(super) fn create_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}

/// Turns the error of a missing file into `None`.
pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let parsed = if_present(fs::read(path))?.map(|json| serde_json::from_slice(&json));
    parsed.transpose().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub(super) fn write_json(folder: &Path, name: &str, value: &impl Serialize) -> io::Result<()> {
    fs::write(folder.join(DRAFT), serde_json::to_string(value)? + "\n")?;
    put_in_place(folder, DRAFT, name)
}

/// Replaces a file with its draft, durably and all at once.
pub(super) fn put_in_place(folder: &Path, draft: &str, name: &str) -> io::Result<()> {
    File::open(folder.join(draft))?.sync_all()?;
    fs::rename(folder.join(draft), folder.join(name))?;
    File::open(folder)?.sync_all()
}

/// Sets space aside, where the file system can.
pub(super) fn allocate(file: &File, at: u64, len: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), at, len) {
        Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
        done => Ok(done?),
    }
}

pub(super) fn is_full(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// Logs the detail here, and picks what to tell the gateway.
pub(super) fn fault(folder: &Path, error: io::Error) -> Fault {
    tracing::error!("{folder:?}: {error}");
    match error.kind() {
        io::ErrorKind::NotFound => Fault::Lost,
        _ if is_full(&error) => Fault::NoSpace,
        _ => Fault::Storage,
    }
}
