//! The seeded simulation: random operations, limits and faults among several peers, then healing,
//! then a demand for progress, with the runtime's promises checked throughout.

mod buffers;
mod completions;
mod connections;
mod ending;
mod ledger;
mod messages;
mod paths;
mod peer;
mod placement;
mod regions;
mod seeds;
mod weather;

use crate::support::Heap;
use fastrand::Rng;
use ledger::Ledger;
use peer::{Peer, Pending, Task};
use regions::Exposure;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;
use std::time::Duration;
use verbring::Op;
use verbring::sim::{Profile, World};

/// Names an operation, as its `user_data`, and whatever it made. Unique in a run, and ascending.
type Id = u64;

/// How often the peers do something in the random part of a run.
const ACTIONS: usize = 400;

/// What may go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mood {
    /// Deadlines, cancels and back-pressure, but nothing that may cost a connection.
    Calm,
    /// Anything.
    Stormy,
    /// The faults are over, but their effects may not be. Peers answer at once.
    Healing,
    /// Every operation has to succeed.
    Demanding,
}

struct Run {
    rng: Rng,
    peers: Vec<Peer>,
    /// The addresses of each host's devices.
    hosts: Vec<Vec<IpAddr>>,
    mood: Mood,
    /// Whether the run began calm, so that no connection may be lost until it is closed.
    is_calm: bool,
    /// Whether every host has several devices, and every connect uses them all.
    has_paths: bool,
    /// In a calm run with paths, the one device that is not sound; and how many have been.
    broken_device: Option<IpAddr>,
    paths_broken: usize,
    last_id: Id,
    ledger: Ledger,
    heap: Heap,
    exposures: BTreeMap<Id, Exposure>,
    /// Sums up every completion and its time.
    digest: DefaultHasher,
    is_traced: bool,
    world: World,
}

/// Runs one seed, and returns a digest of all that happened. A broken promise panics.
fn run(seed: u64, is_traced: bool) -> u64 {
    play(Run::new(seed, false, is_traced)).digest.finish()
}

/// As [`run`], over several paths. Returns how many faults its connections had to outlive, too.
fn run_with_paths(seed: u64, is_traced: bool) -> (u64, usize) {
    let run = play(Run::new(seed, true, is_traced));
    (run.digest.finish(), run.paths_broken)
}

fn play(mut run: Run) -> Run {
    for _ in 0..ACTIONS {
        run.act();
        run.pause();
    }
    run.heal();
    run.demand_progress();
    run.wind_up();
    run
}

impl Run {
    fn new(seed: u64, has_paths: bool, is_traced: bool) -> Self {
        let (mut rng, mut world) = (Rng::with_seed(seed).fork(), World::new(seed));
        let profiles: &[Profile] = match rng.u8(..6) {
            0 => &[Profile::Iwarp],
            1 => &[Profile::Minimal],
            2 if seed % 2 == 1 => &[Profile::SoftRoce],
            3 if seed % 4 == 1 => &[Profile::Bnxt, Profile::Hns],
            2 | 3 => &[Profile::Mlx5],
            _ => &[Profile::Mlx5, Profile::Minimal],
        };
        let (mut hosts, paths) = (Vec::new(), has_paths.then(|| rng.usize(2..paths::PLACES)));
        for _ in 0..rng.usize(2..=3) {
            let mut devices = vec![world.add_host(*rng.choice(profiles).unwrap()).unwrap()];
            for _ in 1..paths.unwrap_or_else(|| 1 + usize::from(rng.u8(..4) == 0)) {
                devices.push(world.add_device(devices[0], *rng.choice(profiles).unwrap()));
            }
            hosts.push(devices);
        }
        let is_calm = rng.u8(..4) == 0 || (has_paths && rng.bool());
        let mut run = Self {
            rng,
            peers: Vec::new(),
            hosts,
            mood: if is_calm { Mood::Calm } else { Mood::Stormy },
            is_calm,
            has_paths,
            broken_device: None,
            paths_broken: 0,
            last_id: 0,
            ledger: Ledger::default(),
            heap: Heap::default(),
            exposures: BTreeMap::new(),
            digest: DefaultHasher::new(),
            is_traced,
            world,
        };
        for at in 0..run.hosts.len() + run.rng.usize(..2) {
            let peer = run.new_peer(at % run.hosts.len());
            run.peers.push(peer);
        }
        run
    }

    fn act(&mut self) {
        let at = self.rng.usize(..self.peers.len());
        if self.peers[at].up.is_empty() && self.one_in(2) {
            return self.dial_anyone(at);
        }
        match self.rng.u8(..100) {
            0..=44 => self.send_anything(at),
            45..=49 => (0..self.rng.usize(..40)).for_each(|_| self.send_anything(at)),
            50..=64 => _ = self.use_region(at),
            65..=70 => self.expose(at),
            71..=72 => self.retire_region(at),
            73..=79 => self.cancel_anything(at),
            80..=82 => self.dial_anyone(at),
            83..=84 => self.toggle_memory(at),
            85 => self.receive_from_one(at),
            86 => _ = self.submit(at, Op::nop(), Pending::new(Task::Local)),
            87..=93 => self.change_habit(at),
            _ if self.mood == Mood::Calm && self.has_paths => self.vex_paths(at),
            _ if self.mood == Mood::Calm => {}
            94 => self.close_any(at),
            _ => self.strike(at),
        }
    }

    /// Mostly so short that operations are caught in every phase; now and then long enough for
    /// timers to matter.
    fn pause(&mut self) {
        if self.one_in(32) {
            let pause = self.duration_up_to(Duration::from_millis(800));
            self.pass(pause);
        } else if self.one_in(2) {
            (0..self.rng.usize(..16)).for_each(|_| _ = self.tick());
        }
    }

    fn pass(&mut self, duration: Duration) {
        let end = self.world.now() + duration;
        while self.world.now() < end {
            self.tick();
        }
    }

    /// Returns whether a reactor found work.
    fn tick(&mut self) -> bool {
        let found_work = self.world.step();
        for at in 0..self.peers.len() {
            self.peers[at].may_have_news |= found_work;
            if self.peers[at].habits.reaps {
                if std::mem::take(&mut self.peers[at].may_have_news) {
                    self.reap(at);
                }
                self.check_deadlines(at);
                self.keep_house(at);
                self.answer_offers(at);
                self.answer_requests(at);
                self.check_held(at);
            }
        }
        found_work
    }

    fn is_random(&self) -> bool {
        matches!(self.mood, Mood::Calm | Mood::Stormy)
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// As `one_in`, but never once the peers are to behave.
    fn whim(&mut self, odds: u32) -> bool {
        self.is_random() && self.one_in(odds)
    }

    /// Every order of magnitude from a microsecond up is as likely.
    fn duration_up_to(&mut self, most: Duration) -> Duration {
        Duration::from_micros((most.as_micros() as f64).powf(self.rng.f64()) as u64)
    }

    fn trace(&self, at: usize, what: std::fmt::Arguments<'_>) {
        if self.is_traced {
            eprintln!("{:>14?} peer {at}: {what}", self.world.now());
        }
    }
}
