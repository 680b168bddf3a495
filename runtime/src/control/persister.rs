//! Writing a client's regions to their disks, on a thread of its own, since that can take seconds.

use super::mail::{ControlEvent, Member};
use crate::error::Result;
use crate::memory::{LostWrites, Mapping};
use crate::sys::{spawn, survive};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

pub(crate) struct Job {
    pub member: Arc<Member>,
    pub memory: Arc<Mapping>,
    pub bytes: Range<usize>,
    /// The reactor's own name for it.
    pub key: u64,
}

impl Job {
    /// Sends it straight to its client's thread, so that it waits for nothing that the control thread is doing. Gives it
    /// back if there is no such thread.
    pub(crate) fn send(self) -> Result<(), Self> {
        let member = Arc::clone(&self.member);
        match member.persister.get() {
            Some(thread) => thread.send(self).map_err(|unsent| unsent.0),
            None => Err(self),
        }
    }
}

/// Starts a thread for each client that has a job, so that none waits for another's disk. It ends with its member.
pub(super) struct Persisters {
    /// A simulation has none, and does each job on the spot.
    has_threads: bool,
    lost: LostWrites,
}

impl Persisters {
    pub(super) fn new(has_threads: bool) -> Self {
        Self { has_threads, lost: LostWrites::default() }
    }

    pub(super) fn send(&mut self, job: Job) {
        if !self.has_threads {
            return run(vec![job], &mut self.lost);
        }
        if job.member.persister.get().is_none() {
            match start() {
                Ok(thread) => _ = job.member.persister.set(thread),
                Err(error) => tracing::error!(%error, "a flush failed"),
            }
        }
        if let Err(Job { member, key, .. }) = job.send() {
            member.tell(ControlEvent::Persisted { key, is_persisted: false });
        }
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
