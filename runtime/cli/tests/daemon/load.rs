//! A client that calls itself through the daemon, and checks every byte of every reply.

use crate::support::{Daemon, Holdings, MAX_MESSAGE, attach, fresh_address, next, small, wait_for};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use verbring::{Connection, Event, Op, Ring};

pub struct Echo {
    pub ring: Ring,
    pub caller: Connection,
    pattern: Vec<u8>,
    random: fastrand::Rng,
}

impl Echo {
    pub fn start(socket: &Path, address: &str) -> Self {
        Self::on(attach(socket, small()).unwrap().ring().unwrap(), address)
    }

    pub fn on(mut ring: Ring, address: &str) -> Self {
        ring.submit(Op::receive()).unwrap();
        ring.submit(Op::listen(address)).unwrap();
        let (mut caller, mut ends) = (Connection::NONE, 0);
        while ends < 2 {
            let done = next(&mut ring);
            match done.result.unwrap() {
                Event::Listening(bound) => ring.submit(Op::connect(&bound).user_data(1)).unwrap(),
                Event::Incoming => ring.submit(Op::accept(done.connection)).unwrap(),
                _ if done.user_data == 1 => (caller, ends) = (done.connection, ends + 1),
                _ => ends += 1,
            }
        }
        let (mut random, mut pattern) = (fastrand::Rng::with_seed(1), vec![0; MAX_MESSAGE + 256]);
        random.fill(&mut pattern[..4099]);
        (4099..pattern.len()).step_by(4099).for_each(|at| {
            let len = (pattern.len() - at).min(4099);
            pattern.copy_within(..len, at);
        });
        Self { ring, caller, pattern, random }
    }

    /// A small call and a large one at once.
    pub fn round(&mut self) {
        let ranges = [8192, MAX_MESSAGE].map(|most| {
            let start = self.random.usize(..256);
            start..start + self.random.usize(1..=most)
        });
        for (nth, range) in ranges.iter().enumerate() {
            let body = self.ring.pool().copy(&self.pattern[range.clone()]).unwrap();
            self.ring.submit(Op::call(self.caller).body(body).user_data(nth as u64)).unwrap();
        }
        // Besides the listen and the receive.
        while self.ring.in_flight() > 2 {
            let done = next(&mut self.ring);
            match done.result.unwrap() {
                Event::Request(request) => {
                    self.ring.submit(Op::reply(request).body(done.body)).unwrap();
                }
                Event::Reply(_) => {
                    let expected = &self.pattern[ranges[done.user_data as usize].clone()];
                    assert!(done.body.as_deref() == Some(expected), "a reply had wrong bytes");
                }
                event => assert!(matches!(event, Event::Done), "{event:?}"),
            }
        }
    }
}

/// Rounds over shm, and tcp or `DAEMON_HOST`, on another thread, for as long as a test does its worst.
pub struct Bystander {
    /// `Relaxed`, both: they guard no data.
    rounds: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    before: Holdings,
}

impl Bystander {
    pub fn start(daemon: &Daemon) -> Self {
        // The daemon opens what a transport needs on first use, and keeps it.
        let host = std::env::var("DAEMON_HOST").unwrap_or("tcp://127.0.0.1".into());
        let addresses = [fresh_address(), format!("{host}:0")];
        let mut echoes = addresses.map(|address| Echo::start(&daemon.socket, &address));
        echoes.iter_mut().for_each(Echo::round);
        // The thread that answers has by then closed the fds that it passed to its client.
        echoes.iter().for_each(|echo| drop(echo.ring.client().stats().unwrap()));
        let before = daemon.holdings();
        let (rounds, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
        let (counted, stopped) = (Arc::clone(&rounds), Arc::clone(&stop));
        let thread = thread::spawn(move || {
            while !stopped.load(Relaxed) {
                echoes.iter_mut().for_each(Echo::round);
                counted.fetch_add(1, Relaxed);
                // Leaves the other tests some CPU.
                thread::sleep(Duration::from_millis(2));
            }
        });
        Self { rounds, stop, thread, before }
    }

    #[track_caller]
    pub fn await_progress(&self) {
        let goal = self.rounds.load(Relaxed) + 3;
        wait_for(|| self.rounds.load(Relaxed), |&now| now >= goal || self.thread.is_finished());
        assert!(!self.thread.is_finished(), "the bystander failed");
    }

    /// Checks that all else is gone from the daemon, and that every byte was right.
    #[track_caller]
    pub fn finish(self, daemon: &Daemon) {
        self.await_progress();
        // Callers are taken in order, so after this none that has died is still in the backlog.
        daemon.clients();
        daemon.await_return_to(self.before);
        assert_eq!(daemon.clients().len(), 2);
        self.stop.store(true, Relaxed);
        self.thread.join().unwrap();
    }
}
