//! Writing a client's regions to their disks, on a thread of its own, since that can take seconds.

use super::mail::{ControlEvent, Member};
use crate::error::Result;
use crate::memory::{LostWrites, Mapping};
use crate::sys::{spawn, survive};
use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

pub(crate) struct Job {
    pub member: Arc<Member>,
    pub memory: Arc<Mapping>,
    pub bytes: Range<usize>,
    /// The reactor's own name for it.
    pub key: [u64; 4],
}

/// A thread for each client that has had a job, so that none waits for another's disk.
pub(super) struct Persisters {
    threads: BTreeMap<u64, Sender<Job>>,
    /// A simulation has none, and does each job on the spot.
    has_threads: bool,
    lost: LostWrites,
}

impl Persisters {
    pub(super) fn new(has_threads: bool) -> Self {
        Self { threads: BTreeMap::new(), has_threads, lost: LostWrites::default() }
    }

    pub(super) fn send(&mut self, job: Job) {
        if !self.has_threads {
            return run(vec![job], &mut self.lost);
        }
        let thread = match self.threads.entry(job.member.params.id) {
            Entry::Occupied(thread) => Ok(thread.into_mut()),
            Entry::Vacant(place) => start().map(|thread| place.insert(thread)),
        };
        let unsent = match thread {
            Ok(thread) => thread.send(job).err().map(|unsent| unsent.0),
            Err(error) => {
                tracing::error!(%error, "a flush failed");
                Some(job)
            }
        };
        if let Some(Job { member, key, .. }) = unsent {
            member.tell(ControlEvent::Persisted { key, is_persisted: false });
        }
    }

    /// Its thread ends once it has done what it was sent.
    pub(super) fn remove(&mut self, client: u64) {
        self.threads.remove(&client);
    }
}

fn start() -> Result<Sender<Job>> {
    let (sender, jobs) = channel();
    let work = move || {
        let mut lost = LostWrites::default();
        while let Ok(first) = jobs.recv() {
            run([first].into_iter().chain(jobs.try_iter()).collect(), &mut lost);
        }
    };
    spawn("verbring-sync", work).map(|_| sender)
}

/// Most of the time goes on the disk's cache and the journal, so the jobs of one memory share a call.
fn run(mut jobs: Vec<Job>, lost: &mut LostWrites) {
    while let Some(memory) = jobs.first().map(|job| Arc::clone(&job.memory)) {
        let batch = Vec::from_iter(jobs.extract_if(.., |job| Arc::ptr_eq(&job.memory, &memory)));
        let hull = |all: Range<usize>, job: &Job| {
            all.start.min(job.bytes.start)..all.end.max(job.bytes.end)
        };
        let bytes = batch.iter().fold(batch[0].bytes.clone(), hull);
        let is_persisted = survive(|| memory.persist(bytes, lost)) == Some(true);
        drop(memory);
        // Every claim on the memory goes first, so that whoever hears can take it back.
        let told = Vec::from_iter(batch.into_iter().map(|job| (job.member, job.key)));
        told.into_iter()
            .for_each(|(member, key)| member.tell(ControlEvent::Persisted { key, is_persisted }));
    }
}
