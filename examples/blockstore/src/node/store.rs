//! A node's directory: its identity, and the record of each disk. README.md has the format.

use super::replica::{Replica, fault, list_objects};
use crate::protocol::{Control, Fault, Header, Report, Step};
use crate::record::{Layout, Record, check_name, random_id};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, Mode, OFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const FORMAT: u64 = 1;
const IDENTITY: &str = "node.json";
pub(super) const RECORD: &str = "disk.json";
/// Where a JSON file is written before it is renamed into place.
const DRAFT: &str = "draft.json";

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u64,
    id: u64,
}

pub(super) struct Store {
    dir: PathBuf,
    id: u64,
    boot: String,
    direct: bool,
    /// The disks that have been claimed since the node started.
    replicas: HashMap<String, Arc<Replica>>,
    /// Keeps a second node out, until the last write of this one has ended.
    _lock: File,
}

impl Store {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        ensure!(dir.is_dir() || !dir.exists(), "it is a file; name a directory");
        create_folder(&dir)?;
        let lock = File::open(&dir)?;
        match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => bail!("another node has it; stop that one first"),
            locked => locked?,
        }
        let id = identify(&dir)?;
        let flags = OFlags::DIRECT | OFlags::CLOEXEC;
        let direct = rustix::fs::open(dir.join(IDENTITY), flags, Mode::empty()).is_ok();
        if !direct {
            tracing::warn!("{dir:?} does not allow O_DIRECT, so objects go through the page cache");
        }
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let boot = boot.context("cannot read the boot id; mount /proc")?.trim().into();
        Ok(Self { dir, id, boot, direct, replicas: HashMap::new(), _lock: lock })
    }

    /// Also returns the disk, if the step has claimed it.
    pub(super) fn control(
        &mut self,
        Control { disk, step }: Control,
        header: &Header,
    ) -> Result<(Report, Option<Arc<Replica>>), Fault> {
        check_name(&disk).map_err(|_| Fault::Invalid)?;
        let folder = self.dir.join("disks").join(&disk);
        let failed = |error| fault(&folder, error);
        fs::metadata(self.dir.join(IDENTITY)).map_err(failed)?;
        let stored: Option<Record> = read_json(&folder.join(RECORD)).map_err(failed)?;
        let may_advance = matches!(step, Step::Claim(_));
        let (record, claimed) = match step {
            Step::Survey => (stored, None),
            Step::Create(_) if stored.as_ref().is_some_and(|it| it.epoch > 0) => {
                Err(Fault::Superseded)?
            }
            Step::Create(layout) => (Some(self.create(&disk, &folder, layout)?), None),
            Step::Claim(record) | Step::Rejoin(record) => {
                let stored = stored.filter(|it| it.layout == record.layout).ok_or(Fault::Lost)?;
                if stored.epoch > record.epoch {
                    return Err(Fault::Superseded);
                }
                if stored.epoch < record.epoch {
                    // A node that is behind the gateway that claimed it has lost its writes too.
                    may_advance.then_some(()).ok_or(Fault::Lost)?;
                    write_json(&folder, RECORD, &record).map_err(failed)?;
                }
                let new =
                    || Arc::new(Replica::new(folder.clone(), record.layout.size, self.direct));
                let replica = self.replicas.entry(disk).or_insert_with(new);
                replica.enter(record.epoch, header.floor.get())?;
                (Some(record), Some(Arc::clone(replica)))
            }
        };
        Ok((Report { node: self.id, boot: self.boot.clone(), record }, claimed))
    }

    fn create(&mut self, disk: &str, folder: &Path, layout: Layout) -> Result<Record, Fault> {
        let failed = |error| fault(folder, error);
        create_folder(folder).map_err(failed)?;
        if !list_objects(folder).map_err(failed)?.is_empty() {
            return Err(Fault::Lost);
        }
        // A deleted disk of this name may still have a gateway.
        self.replicas.remove(disk).inspect(|deleted| deleted.retire());
        let record = Record { layout, epoch: 0 };
        write_json(folder, RECORD, &record).map_err(failed)?;
        Ok(record)
    }
}

/// Reads the directory's id, or gives an empty directory one.
fn identify(dir: &Path) -> Result<u64> {
    let damaged = || format!("{IDENTITY} cannot be read; restore it");
    if let Some(json) = read_json::<serde_json::Value>(&dir.join(IDENTITY)).with_context(damaged)? {
        let format = json["format"].as_u64().with_context(damaged)?;
        ensure!(format == FORMAT, "it has format {format}, not {FORMAT}; run a newer version");
        return Ok(Identity::deserialize(json).with_context(damaged)?.id);
    }
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        ensure!(
            name == DRAFT || name == "lost+found",
            "it holds {name:?} but no {IDENTITY}; name an empty directory, or a node's"
        );
    }
    let id = random_id();
    write_json(dir, IDENTITY, &Identity { format: FORMAT, id })?;
    Ok(id)
}

/// Creates a folder and those above it, durably.
fn create_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        json => Ok(Some(serde_json::from_slice(&json?)?)),
    }
}

/// Replaces a file durably, and all at once.
fn write_json(folder: &Path, name: &str, value: &impl Serialize) -> io::Result<()> {
    let mut draft = File::create(folder.join(DRAFT))?;
    draft.write_all((serde_json::to_string(value)? + "\n").as_bytes())?;
    draft.sync_all()?;
    fs::rename(folder.join(DRAFT), folder.join(name))?;
    File::open(folder)?.sync_all()
}
