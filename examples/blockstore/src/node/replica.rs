//! One disk on one node: what each call does to its objects and their tags.

use super::files::fault;
use super::objects::Objects;
use super::recover::{finish_write, salvage};
use super::reserve::Reserve;
use super::tags::{LANES, Tags};
use super::unflushed::Unflushed;
use crate::block::{self, BLOCK, Sum, Tag, UNKNOWN, UNWRITTEN, Version, ZEROS};
use crate::protocol::{Fault, Header, Verb};
use crate::record::OBJECT;
use rustix::io::Errno;
use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use zerocopy::IntoBytes;

/// With more objects than this to flush, syncing their file system is quicker than each of them.
const MANY_OBJECTS: usize = 1024;

pub(super) struct Replica {
    folder: PathBuf,
    /// In whole objects.
    size: u64,
    objects: Objects,
    tags: Tags,
    reserve: Arc<Reserve>,
    /// Of the gateway that may use the disk. Calls hold it, so the next gateway finds none of the
    /// last one's half done.
    epoch: RwLock<Option<u64>>,
    unflushed: Mutex<Unflushed>,
    /// The objects that had files at the first page of a list. Later ones have tags.
    listed: Mutex<BTreeSet<u64>>,
    /// Never held during I/O.
    state: Mutex<State>,
    /// Each connection that has claimed it holds a clone. Calls under way do not, since they outlast gateways.
    pub gateways: Arc<()>,
}

#[derive(Default)]
struct State {
    /// The objects that are being written now, and those written since the last flush began.
    writing: HashSet<u64>,
    written: HashSet<u64>,
    /// The objects whose files are known to have durable names.
    named: HashSet<u64>,
    /// Linux reports lost data to one sync only, so the next would claim that all is well.
    sync_failed: bool,
}

/// The checksums that a call gives to its blocks, if it writes.
pub(super) fn sums_of(header: &Header, body: &[u8]) -> Vec<Sum> {
    match header.verb {
        Verb::Write => block::sums(body),
        Verb::Stamp => block::to_words(body),
        verb if verb.writes() => vec![*ZEROS; header.blocks().count()],
        _ => Vec::new(),
    }
}

impl Replica {
    /// Recovers from whatever ended the last process. `None` if the tags are lost.
    pub(super) fn open(
        folder: PathBuf,
        size: u64,
        direct: bool,
        boot: &str,
        reserve: Arc<Reserve>,
    ) -> io::Result<Option<Self>> {
        let Some(tags) = Tags::open(&folder, size)? else { return Ok(None) };
        let (objects, size) = (Objects::new(&folder, direct), size.next_multiple_of(OBJECT));
        let (mut written, has_rebooted) = Unflushed::read(&folder, boot)?;
        written.retain(|object| object * OBJECT < size);
        let unflushed = reserve.with_room(|| {
            for lane in 0..LANES {
                if let Some((header, sums)) = tags.intent(lane)? {
                    finish_write(&objects, &tags, &header, &sums)?;
                }
            }
            if has_rebooted && !written.is_empty() {
                tracing::warn!("{folder:?}: the host went down while it was being written");
                written.iter().try_for_each(|&object| salvage(&objects, &tags, object))?;
                rustix::fs::syncfs(File::open(&folder)?)?;
            }
            Unflushed::create(&folder, boot, written.clone())
        })?;
        let (unflushed, state) = (unflushed.into(), State { written, ..State::default() }.into());
        Ok(Some(Self {
            folder,
            size,
            objects,
            tags,
            reserve,
            epoch: None.into(),
            unflushed,
            listed: Mutex::default(),
            gateways: Arc::default(),
            state,
        }))
    }

    pub(super) fn is_intact(&self) -> bool {
        self.tags.is_intact()
    }

    /// The version of the newest write that it has begun.
    pub(super) fn written(&self) -> io::Result<Version> {
        (0..LANES).try_fold(UNWRITTEN, |newest, lane| {
            Ok(self.tags.intent(lane)?.map_or(newest, |(header, _)| header.version().max(newest)))
        })
    }

    /// Admits the gateway of this epoch, and no other.
    pub(super) fn admit(&self, epoch: Option<u64>) {
        if *self.epoch.read().expect("no worker panics") != epoch {
            *self.epoch.write().expect("no worker panics") = epoch;
        }
    }

    pub(super) fn close(&self) -> io::Result<()> {
        self.admit(None);
        self.flush()?;
        self.reserve.with_room(|| self.unflushed().replace(HashSet::new()))
    }

    /// Returns the length of the reply. The caller runs one call at a time in each lane, and one
    /// flush at a time.
    pub(super) fn apply(
        &self,
        header: &Header,
        (body, sums): (&[u8], &[Sum]),
        reply: &mut [u8],
    ) -> Result<usize, Fault> {
        let (offset, len) = (header.offset.get(), u64::from(header.len.get()));
        let body_len = match header.verb {
            Verb::Write => len,
            Verb::Stamp => len / BLOCK * size_of::<Sum>() as u64,
            _ => 0,
        };
        if offset >= self.size || body.len() as u64 != body_len {
            return Err(Fault::Invalid);
        }
        let epoch = self.epoch.read().expect("no worker panics");
        if epoch.ok_or(Fault::Lost)? != header.epoch.get() {
            return Err(Fault::Superseded);
        }
        let done = match header.verb {
            Verb::Read => self.objects.read(offset, reply).map(|_| reply.len()),
            _ if header.verb.writes() => return self.write(header, body, sums).map(|()| 0),
            _ if !self.is_intact() => return Err(Fault::Lost),
            Verb::Tags => self.report_tags(header, reply),
            Verb::List => self.list(header.object(), reply),
            _ => self.flush().map(|()| 0),
        };
        done.map_err(|error| self.fault(error))
    }

    /// While the tags are there, one missing file is no lost disk, and joining again would not mend it.
    fn fault(&self, error: io::Error) -> Fault {
        match fault(&self.folder, error) {
            Fault::Lost if self.is_intact() => Fault::Storage,
            fault => fault,
        }
    }

    fn write(&self, header: &Header, body: &[u8], sums: &[Sum]) -> Result<(), Fault> {
        let (object, failed) = (header.object(), |error| self.fault(error));
        if block::digest(sums) != header.digest.get() {
            return Err(Fault::Garbled);
        }
        let old = self.tags.get(header.blocks()).map_err(failed)?;
        if old.iter().flatten().any(|tag| tag.version > header.version()) {
            return Err(Fault::Stale);
        }

        self.state().writing.insert(object);
        let done = match header.verb {
            Verb::Stamp => self.reserve.with_spare_room(|| self.stamp(header, sums, &old)),
            Verb::Punch => self.reserve.with_spare_room(|| self.change(header, body, sums)),
            _ => self.change(header, body, sums),
        };
        let mut state = self.state();
        state.written.insert(object);
        state.writing.remove(&object);
        drop(state);
        done.and_then(|()| if header.durable { self.sync_object(object) } else { Ok(()) })
            .map_err(failed)
    }

    /// Intent, data, tags. Wherever it stops, each block can be told to be old or new.
    fn change(&self, header: &Header, body: &[u8], sums: &[Sum]) -> io::Result<()> {
        let (object, version) = (header.object(), header.version());
        if !self.unflushed().contains(object) {
            self.tags.make_room(object)?;
            self.reserve.with_room(|| self.unflushed().add(object))?;
        }
        self.tags.intend(header, sums)?;
        let tags = sums.iter().map(|&sum| Tag { version, sum, lacks_data: false });
        let done = self.objects.change(header, body);
        done.and_then(|()| self.tags.put(header.blocks().start, tags)).or_else(|error| {
            self.reserve.with_room(|| finish_write(&self.objects, &self.tags, header, sums))?;
            Err(error)
        })
    }

    fn stamp(&self, header: &Header, sums: &[Sum], old: &[Option<Tag>]) -> io::Result<()> {
        let version = header.version();
        let blocks: Vec<_> = header.blocks().zip(sums).zip(old).collect();
        for run in blocks.split(|((_, sum), _)| **sum == UNKNOWN).filter(|run| !run.is_empty()) {
            let tags = run.iter().map(|&((_, &sum), old)| {
                let lacks_data = old.is_none_or(|old| old.lacks_data || old.sum != sum);
                Tag { version, sum, lacks_data }
            });
            self.tags.put(run[0].0.0, tags)?;
        }
        Ok(())
    }

    /// A file that is missing or cut short shows here, with no need to read it.
    fn report_tags(&self, header: &Header, reply: &mut [u8]) -> io::Result<usize> {
        let mut raw = self.tags.get_raw(header.blocks())?;
        let end = self.objects.end(header.object())?;
        for (block, raw) in header.blocks().zip(&mut raw).filter(|(block, _)| *block >= end) {
            if let Some(tag) = raw.decode(block).filter(|tag| tag.sum != *ZEROS) {
                *raw = Tag { lacks_data: true, ..tag }.encode(block);
            }
        }
        reply.copy_from_slice(raw.as_bytes());
        Ok(reply.len())
    }

    fn list(&self, from: u64, reply: &mut [u8]) -> io::Result<usize> {
        let most = reply.len() / size_of::<u64>();
        let (mut found, mut next) = (BTreeSet::new(), from);
        while let Some(object) = self.tags.next_object(next)?.filter(|_| found.len() < most) {
            found.insert(object);
            next = object + 1;
        }
        let mut files = self.listed.lock().expect("no worker panics");
        if from == 0 || files.is_empty() {
            *files = self.objects.list()?.into_iter().collect();
        }
        found.extend(files.range(from..).take(most));
        let found: Vec<u64> = found.range(from..self.size / OBJECT).take(most).copied().collect();
        if found.len() < most {
            files.clear();
        }
        let bytes = block::to_bytes(&found);
        reply[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }

    fn sync_object(&self, object: u64) -> io::Result<()> {
        self.sync(|| {
            if self.objects.sync(object)? && !self.state().named.contains(&object) {
                File::open(&self.folder)?.sync_all()?;
                self.state().named.insert(object);
            }
            self.tags.sync()
        })
    }

    fn flush(&self) -> io::Result<()> {
        let folder = File::open(&self.folder)?;
        let objects = std::mem::take(&mut self.state().written);
        let synced = self.sync(|| {
            if objects.len() > MANY_OBJECTS {
                return Ok(rustix::fs::syncfs(&folder)?);
            }
            objects.iter().try_for_each(|&object| self.objects.sync(object).map(drop))?;
            self.tags.sync()?;
            folder.sync_all()
        });
        synced.inspect_err(|_| self.state().written.extend(&objects))?;
        self.reserve.refill();
        let mut unflushed = self.unflushed();
        if unflushed.is_old() {
            let state = self.state();
            let busy = state.writing.union(&state.written).filter(|&&it| unflushed.contains(it));
            let busy: HashSet<u64> = busy.copied().collect();
            drop(state);
            self.reserve.with_room(|| unflushed.replace(busy.clone()))?;
        }
        Ok(())
    }

    fn sync(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if self.state().sync_failed {
            return Err(io::Error::other("a sync has failed; check the storage, restart the node"));
        }
        // The kernel reports a failed write-back only once. A want of fds comes from an `open`, and loses nothing.
        let lacks_fds = |it| matches!(Errno::from_io_error(it), Some(Errno::MFILE | Errno::NFILE));
        let synced = sync();
        self.state().sync_failed |= synced.as_ref().is_err_and(|error| !lacks_fds(error));
        synced
    }

    fn unflushed(&self) -> MutexGuard<'_, Unflushed> {
        self.unflushed.lock().expect("no worker panics")
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no worker panics")
    }
}
