//! The threads that may block on storage.
//!
//! All calls for one object go to one thread, in order. So a write that storage holds up is not
//! overtaken by a newer one, and no call finds the data and the tags of another half done.

use super::replica::Replica;
use super::store::Store;
use super::tags::LANES;
use crate::block::Sum;
use crate::protocol::{Fault, Header, Verb};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::{io, thread};
use verbring::{Buf, Request};

pub(super) struct Job {
    pub request: Request,
    pub header: Header,
    pub replica: Option<Arc<Replica>>,
    pub body: Option<Buf>,
    pub sums: Vec<Sum>,
    /// The buffer to answer in, if the verb has an answer.
    pub reply: Option<Buf>,
    /// How long that was when it was allocated.
    pub room: usize,
}

pub(super) struct Answer {
    pub request: Request,
    pub result: Result<Option<Buf>, Fault>,
    /// The disk that the call's connection serves from now on.
    pub claimed: Option<Arc<Replica>>,
    pub room: usize,
}

pub(super) struct Workers {
    objects: Vec<Sender<Job>>,
    /// One thread, so that a flush never returns while an earlier one still has its objects.
    flusher: Sender<Job>,
    lister: Sender<Job>,
    controller: Sender<Job>,
    answers: Receiver<Answer>,
}

impl Workers {
    pub(super) fn start(store: Arc<Mutex<Store>>, waker: mio::Waker) -> io::Result<Self> {
        let (outbox, answers) = mpsc::channel();
        let waker = Arc::new(waker);
        let spawn = |name: &str, mut work: Box<dyn FnMut(Job) -> Answer + Send>| {
            let (sender, jobs) = mpsc::channel();
            let (outbox, waker) = (outbox.clone(), Arc::clone(&waker));
            let run = move || {
                for job in jobs {
                    if outbox.send(work(job)).is_ok() {
                        waker.wake().expect("an eventfd can be written");
                    }
                }
            };
            thread::Builder::new().name(name.into()).spawn(run).map(|_| sender)
        };
        let objects = (0..LANES).map(|_| spawn("objects", Box::new(transfer)));
        Ok(Self {
            objects: objects.collect::<io::Result<_>>()?,
            flusher: spawn("flusher", Box::new(transfer))?,
            lister: spawn("lister", Box::new(transfer))?,
            controller: spawn("controller", Box::new(move |job| control(&store, job)))?,
            answers,
        })
    }

    pub(super) fn give(&self, job: Job) {
        let worker = match job.header.verb {
            Verb::Control => &self.controller,
            Verb::Flush => &self.flusher,
            Verb::List => &self.lister,
            _ => &self.objects[(job.header.object() % LANES) as usize],
        };
        worker.send(job).expect("workers outlive the loop");
    }

    pub(super) fn next_answer(&self) -> Option<Answer> {
        self.answers.try_recv().ok()
    }
}

fn transfer(mut job: Job) -> Answer {
    let body = (job.body.as_deref().unwrap_or_default(), &*job.sums);
    let reply = job.reply.as_deref_mut().unwrap_or_default();
    let done = job.replica.ok_or(Fault::Lost).and_then(|it| it.apply(&job.header, body, reply));
    let result = done.map(|len| {
        if let Some(reply) = &mut job.reply {
            reply.truncate(len);
        }
        job.reply
    });
    Answer { request: job.request, result, claimed: None, room: job.room }
}

fn control(store: &Mutex<Store>, job: Job) -> Answer {
    let mut claimed = None;
    let answer = || {
        let control = serde_json::from_slice(job.body.as_deref().unwrap_or_default());
        let mut store = store.lock().expect("no worker panics");
        let report;
        (report, claimed) = store.control(control.map_err(|_| Fault::Invalid)?)?;
        let mut reply = job.reply.ok_or(Fault::Invalid)?;
        let mut json = io::Cursor::new(&mut *reply);
        serde_json::to_writer(&mut json, &report).map_err(|_| Fault::Invalid)?;
        let len = json.position() as usize;
        reply.truncate(len);
        Ok(Some(reply))
    };
    let result = answer();
    Answer { request: job.request, result, claimed, room: job.room }
}
