//! A node's directory: its identity, and the record of each disk. README.md has the format.

use super::files::{DRAFT, create_folder, fault, read_json, write_json};
use super::migrate::migrate;
use super::objects::Objects;
use super::replica::Replica;
use super::reserve::Reserve;
use super::tags::Tags;
use super::unflushed::Unflushed;
use crate::block::UNWRITTEN;
use crate::protocol::{Control, Fault, Report, Step};
use crate::record::{Held, State, check_name, random_id};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const FORMAT: u64 = 2;
pub(super) const IDENTITY: &str = "node.json";
pub(super) const RECORD: &str = "disk.json";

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
    reserve: Arc<Reserve>,
    /// The disks that have been asked for since the node started.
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
        if dir.join("disks").is_dir() {
            for entry in fs::read_dir(dir.join("disks"))? {
                let folder = entry?.path();
                migrate(&folder, id, direct).with_context(|| {
                    format!("cannot bring {folder:?} to format {FORMAT}; mend this and start again")
                })?;
            }
        }
        let reserve = Arc::new(Reserve::open(&dir));
        Ok(Self { dir, id, boot, direct, reserve, replicas: HashMap::new(), _lock: lock })
    }

    /// Leaves nothing for the next start to recover.
    pub(super) fn close(&self) -> Result<()> {
        for (disk, replica) in self.replicas.iter().filter(|(_, replica)| replica.is_intact()) {
            replica.close().with_context(|| format!("cannot flush the disk {disk}"))?;
        }
        Ok(())
    }

    /// Also returns the disk, if the step has claimed it.
    pub(super) fn control(
        &mut self,
        Control { disk, step }: Control,
    ) -> Result<(Report, Option<Arc<Replica>>), Fault> {
        check_name(&disk).map_err(|_| Fault::Invalid)?;
        let folder = self.folder(&disk);
        let failed = |error| fault(&folder, error);
        fs::metadata(self.dir.join(IDENTITY)).map_err(failed)?;
        // A disk that was deleted holds the space of its tags for as long as they are open.
        let is_deleted = |other: &String, it: &mut Arc<Replica>| *other != disk && !it.is_intact();
        self.replicas.extract_if(is_deleted).for_each(|(_, replica)| replica.admit(None));
        let stored = self.record(&disk).map_err(failed)?;
        let claims = matches!(step, Step::Claim(_) | Step::Adopt(_));
        let held = match step {
            Step::Survey => stored,
            Step::Create(new) | Step::Claim(new) | Step::Adopt(new) if !new.is_sound() => {
                return Err(Fault::Invalid);
            }
            Step::Create(new) | Step::Claim(new) | Step::Adopt(new)
                if stored.as_ref().is_some_and(|it| it.record.epoch > new.record.epoch) =>
            {
                return Err(Fault::Superseded);
            }
            Step::Create(new) => {
                create_folder(&folder).map_err(failed)?;
                if !Objects::new(&folder, self.direct).list().map_err(failed)?.is_empty() {
                    return Err(Fault::Lost);
                }
                Some(self.start_afresh(&disk, new).map_err(failed)?)
            }
            // Not if it has been adopted already: the call may be a late one.
            Step::Adopt(new) if self.replica(&disk, stored.as_ref()).map_err(failed)?.is_none() => {
                Some(self.start_afresh(&disk, new).map_err(failed)?)
            }
            Step::Claim(new) | Step::Adopt(new) => {
                let is_same =
                    |it: &Held| it.record.layout == new.record.layout && it.place == new.place;
                let stored = stored.filter(is_same).ok_or(Fault::Lost)?;
                // Claims may overtake each other.
                if stored.record.age() < new.record.age() {
                    self.reserve.with_room(|| write_json(&folder, RECORD, &new)).map_err(failed)?;
                    self.reserve.refill();
                }
                Some(new)
            }
        };

        let replica = self.replica(&disk, held.as_ref()).map_err(failed)?;
        let has_tags = replica.is_some();
        let written = replica.as_ref().map_or(Ok(UNWRITTEN), |it| it.written()).map_err(failed)?;
        let in_use = replica.as_ref().is_some_and(|it| Arc::strong_count(&it.gateways) > 1);
        let claimed = match (replica, &held) {
            _ if !claims => None,
            (Some(replica), Some(held)) => {
                replica.admit(Some(held.record.epoch));
                Some(replica)
            }
            _ => return Err(Fault::Lost),
        };
        Ok((
            Report { node: self.id, boot: self.boot.clone(), held, has_tags, written, in_use },
            claimed,
        ))
    }

    /// After a power cut that may have lost writes, it says that this node is behind. The gateway that saw
    /// them acknowledged may be gone too, and the next must not take this node's word alone.
    fn record(&self, disk: &str) -> io::Result<Option<Held>> {
        let folder = self.folder(disk);
        let Some(mut held) = read_record(&folder)? else { return Ok(None) };
        let state = &mut held.record.members[held.place].state;
        if *state == State::Current && !self.replicas.contains_key(disk) {
            let (unflushed, has_rebooted) = Unflushed::read(&folder, &self.boot)?;
            if has_rebooted && !unflushed.is_empty() {
                *state = State::Behind;
                self.reserve.with_room(|| write_json(&folder, RECORD, &held))?;
            }
        }
        Ok(Some(held))
    }

    /// The tags come last: empty ones under an old record would say that nothing was written.
    fn start_afresh(&mut self, disk: &str, held: Held) -> io::Result<Held> {
        let folder = self.folder(disk);
        self.retire(disk);
        create_folder(&folder)?;
        Tags::remove(&folder)?;
        write_json(&folder, RECORD, &held)?;
        Tags::create(&folder, held.record.layout.size, |_| Ok(()))?;
        Ok(held)
    }

    /// `None` if the disk's record or tags are missing.
    fn replica(&mut self, disk: &str, held: Option<&Held>) -> io::Result<Option<Arc<Replica>>> {
        if held.is_none() || self.replicas.get(disk).is_some_and(|it| !it.is_intact()) {
            self.retire(disk);
        }
        if let Some(held) = held.filter(|_| !self.replicas.contains_key(disk)) {
            let (folder, reserve) = (self.folder(disk), Arc::clone(&self.reserve));
            let size = held.record.layout.size;
            let replica = Replica::open(folder, size, self.direct, &self.boot, reserve)?;
            self.replicas.extend(replica.map(|replica| (disk.into(), Arc::new(replica))));
        }
        Ok(self.replicas.get(disk).cloned())
    }

    /// A disk whose files are gone may still have a gateway.
    fn retire(&mut self, disk: &str) {
        if let Some(replica) = self.replicas.remove(disk) {
            replica.admit(None);
        }
    }

    fn folder(&self, disk: &str) -> PathBuf {
        self.dir.join("disks").join(disk)
    }
}

/// A damaged record is as good as none: the other nodes have it.
fn read_record(folder: &Path) -> io::Result<Option<Held>> {
    match read_json::<Held>(&folder.join(RECORD)) {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            tracing::error!("{folder:?}: {RECORD} is damaged");
            Ok(None)
        }
        held => Ok(held?.filter(Held::is_sound)),
    }
}

/// Reads the directory's id, or gives an empty directory one.
fn identify(dir: &Path) -> Result<u64> {
    let damaged = || format!("{IDENTITY} cannot be read; restore it");
    if let Some(json) = read_json::<serde_json::Value>(&dir.join(IDENTITY)).with_context(damaged)? {
        let format = json["format"].as_u64().with_context(damaged)?;
        ensure!(format <= FORMAT, "it has format {format}, not {FORMAT}; run a newer version");
        let id = Identity::deserialize(json).with_context(damaged)?.id;
        // Before any disk changes, so that no program that knows nothing of tags writes here again.
        if format < FORMAT {
            write_json(dir, IDENTITY, &Identity { format: FORMAT, id })?;
        }
        return Ok(id);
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
