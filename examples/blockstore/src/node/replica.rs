//! One disk's objects on one node.

use super::store::RECORD;
use crate::protocol::{Fault, Header, Verb};
use crate::record::OBJECT;
use rustix::fs::{FallocateFlags, OFlags, fallocate};
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

/// Ranges made of whole blocks use O_DIRECT. The others go through the page cache, which does
/// their read-modify-write, and which Linux writes out and drops around direct I/O.
const BLOCK: u64 = 4096;
/// With more objects than this to flush, syncing their file system is quicker than each of them.
const MANY_OBJECTS: usize = 1024;

pub(super) struct Replica {
    folder: PathBuf,
    size: u64,
    direct: bool,
    /// Never held during I/O.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` while no gateway may use the disk.
    epoch: Option<u64>,
    floor: u64,
    /// The objects that have a file, and whether its name is known to be durable. This is what
    /// tells a hole from a file that was deleted under the node.
    files: HashMap<u64, bool>,
    unflushed: HashSet<u64>,
    /// Linux reports lost data to one sync only, so the next would claim that all is well.
    sync_failed: bool,
}

impl Replica {
    pub(super) fn new(folder: PathBuf, size: u64, direct: bool) -> Self {
        Self { folder, size, direct, state: Mutex::default() }
    }

    /// Admits the gateway of this epoch, and no other.
    pub(super) fn enter(&self, epoch: u64, floor: u64) -> Result<(), Fault> {
        let known: Vec<u64> = self.state().files.keys().copied().collect();
        let found = list_objects(&self.folder).map_err(|error| fault(&self.folder, error))?;
        if !known.iter().all(|object| found.contains(object)) {
            return Err(Fault::Lost);
        }
        let state = &mut *self.state();
        for object in found {
            state.files.entry(object).or_insert_with(|| {
                // An earlier process may have answered writes to it and died before a flush.
                state.unflushed.insert(object);
                false
            });
        }
        state.floor = if state.epoch == Some(epoch) { state.floor.max(floor) } else { floor };
        state.epoch = Some(epoch);
        Ok(())
    }

    pub(super) fn retire(&self) {
        self.state().epoch = None;
    }

    /// The caller runs one call at a time for each object, and one flush at a time.
    pub(super) fn apply(
        &self,
        header: &Header,
        body: &[u8],
        reply: &mut [u8],
    ) -> Result<(), Fault> {
        let (offset, len) = (header.offset.get(), u64::from(header.len.get()));
        let body_len = if header.verb == Verb::Write { len } else { 0 };
        if offset.saturating_add(len) > self.size || body.len() as u64 != body_len {
            return Err(Fault::Invalid);
        }
        let (object, at) = (offset / OBJECT, offset % OBJECT);
        let has_file = self.admit(header, object)?;
        let done = match header.verb {
            Verb::Flush => self.flush(),
            Verb::Read if has_file => self.read(object, at, reply),
            Verb::Read | Verb::Punch if !has_file => {
                reply.fill(0);
                Ok(())
            }
            _ => self.write(header, body, has_file),
        };
        done.map_err(|error| fault(&self.folder, error))
    }

    /// The check that keeps stale writes out. Returns whether the object has a file.
    fn admit(&self, header: &Header, object: u64) -> Result<bool, Fault> {
        let mut state = self.state();
        if state.epoch != Some(header.epoch.get()) {
            return Err(Fault::Superseded);
        }
        state.floor = state.floor.max(header.floor.get());
        if header.verb.writes() && header.sequence.get() < state.floor {
            return Err(Fault::Stale);
        }
        Ok(state.files.contains_key(&object))
    }

    fn read(&self, object: u64, at: u64, reply: &mut [u8]) -> io::Result<()> {
        let mut filled = 0;
        while filled < reply.len() {
            // A short read may leave a rest that is not aligned, so each round chooses afresh.
            let (rest, from) = (&mut reply[filled..], at + filled as u64);
            let file =
                self.options(at | filled as u64 | rest.len() as u64).open(self.path(object))?;
            match file.read_at(rest, from)? {
                0 => break,
                count => filled += count,
            }
        }
        reply[filled..].fill(0);
        Ok(())
    }

    fn write(&self, header: &Header, body: &[u8], has_file: bool) -> io::Result<()> {
        let (object, at) = (header.offset.get() / OBJECT, header.offset.get() % OBJECT);
        let len = u64::from(header.len.get());
        if !has_file {
            fs::metadata(self.folder.join(RECORD))?;
        }
        let mut options = if body.is_empty() { File::options() } else { self.options(at | len) };
        let file = options.write(true).create(!has_file).open(self.path(object))?;
        let is_named = *self.state().files.entry(object).or_default();
        match header.verb {
            Verb::Punch => {
                zero(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, at, len)?
            }
            // This lengthens the file, since ext4 would not punch out space past its end.
            Verb::Zero => zero(&file, FallocateFlags::ZERO_RANGE, at, len)?,
            _ => file.write_all_at(body, at)?,
        }
        if !header.durable {
            self.state().unflushed.insert(object);
            return Ok(());
        }
        self.sync(|| {
            file.sync_data()?;
            if !is_named {
                File::open(&self.folder)?.sync_all()?;
                self.state().files.insert(object, true);
            }
            Ok(())
        })
    }

    fn flush(&self) -> io::Result<()> {
        fs::metadata(self.folder.join(RECORD))?;
        let folder = File::open(&self.folder)?;
        let objects = std::mem::take(&mut self.state().unflushed);
        self.sync(|| {
            if objects.len() > MANY_OBJECTS {
                return Ok(rustix::fs::syncfs(&folder)?);
            }
            objects.iter().try_for_each(|&object| File::open(self.path(object))?.sync_data())?;
            folder.sync_all()
        })
    }

    fn sync(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if self.state().sync_failed {
            return Err(io::Error::other("a sync has failed; check the storage, restart the node"));
        }
        sync().inspect_err(|_| self.state().sync_failed = true)
    }

    /// `bounds` is the offset and the length, or-ed together. Pool buffers are always aligned.
    fn options(&self, bounds: u64) -> fs::OpenOptions {
        let mut options = File::options();
        if self.direct && bounds.is_multiple_of(BLOCK) {
            options.custom_flags(OFlags::DIRECT.bits() as i32);
        }
        options.read(true).clone()
    }

    fn path(&self, object: u64) -> PathBuf {
        self.folder.join(format!("{object:08x}"))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no worker panics")
    }
}

fn zero(file: &File, how: FallocateFlags, at: u64, len: u64) -> io::Result<()> {
    match fallocate(file, how, at, len) {
        Err(rustix::io::Errno::OPNOTSUPP) => file.write_all_at(&vec![0; len as usize], at),
        done => Ok(done?),
    }
}

pub(super) fn list_objects(folder: &Path) -> io::Result<HashSet<u64>> {
    let mut objects = HashSet::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let digits = name.to_str().filter(|name| name.len() == 8);
        objects.extend(digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()));
    }
    Ok(objects)
}

/// Logs the detail here, and picks what to tell the gateway.
pub(super) fn fault(folder: &Path, error: io::Error) -> Fault {
    use io::ErrorKind::{FileTooLarge, NotFound, QuotaExceeded, StorageFull};
    tracing::error!("{folder:?}: {error}");
    match error.kind() {
        NotFound => Fault::Lost,
        StorageFull | QuotaExceeded | FileTooLarge => Fault::NoSpace,
        _ => Fault::Storage,
    }
}
