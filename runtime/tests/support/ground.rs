//! What a case's clients stand on: this host in real time, or simulated hosts in virtual time.

use super::{DaemonProcess, Link, Place, Setup};
use rustix::event::{PollFd, PollFlags, poll};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use verbring::sim::{Fault, Profile, World};
use verbring::{Client, Config, Context, ContextConfig, Mode, Ring, Runtime, Stats, allowed_cpus};

/// The virtual time that a paused host gets for one step.
const SIMULATED_STEP: Duration = Duration::from_micros(15);

/// Who drives a client's reactor.
#[derive(Clone, Copy)]
pub(super) enum Driver {
    /// A thread, a daemon or the client's own rings.
    Others,
    /// The test bed, by this place in its list of contexts.
    Context(usize),
    /// The simulated host with this address.
    Host(IpAddr),
}

pub(super) struct Ground {
    setup: Setup,
    /// Each with whether it is frozen.
    contexts: Vec<(Context, bool)>,
    runtime: Option<Runtime>,
    daemon: Option<DaemonProcess>,
    pub world: Option<(World, Profile)>,
    started: Instant,
}

impl Ground {
    pub(super) fn new(setup: Setup) -> Self {
        let seed = std::env::var("VERBRING_TEST_SEED");
        let seed = seed.map_or(1, |seed| seed.parse().expect("VERBRING_TEST_SEED is a number"));
        let world = match setup.link {
            Link::Sim(profile) => Some((World::new(seed), profile)),
            _ => None,
        };
        let started = Instant::now();
        Self { setup, contexts: Vec::new(), runtime: None, daemon: None, world, started }
    }

    /// Returns the client's own IP address too.
    pub(super) fn attach(&mut self, place: Place, config: Config) -> (Client, Driver, IpAddr) {
        let mut host = self.setup.host();
        let (client, driver) = match (&mut self.world, place) {
            (Some((world, profile)), _) => {
                host = world.add_host(*profile).unwrap();
                match place {
                    Place::Embedded => (world.attach_embedded(host, config), Driver::Others),
                    _ => (world.attach(host, config), Driver::Host(host)),
                }
            }
            (None, Place::Thread) => (Client::attach(Mode::Thread, config), Driver::Others),
            (None, Place::Embedded) => (Client::attach(Mode::Embedded, config), Driver::Others),
            (None, Place::Daemon) => {
                let mode = self.daemon.get_or_insert_with(DaemonProcess::start).mode();
                (Client::attach(mode, config), Driver::Others)
            }
            (None, Place::Context) => {
                let mut context = Context::new(ContextConfig::default()).unwrap();
                let client = context.attach(config);
                self.contexts.push((context, false));
                (client, Driver::Context(self.contexts.len() - 1))
            }
        };
        (client.expect("the client attaches"), driver, host)
    }

    /// Attaches to a runtime of two reactors, which takes them in turn.
    pub(super) fn attach_to_runtime(&mut self, config: Config) -> Client {
        let mut reactors = ContextConfig::default();
        reactors.cpus = allowed_cpus().into_iter().take(2).collect();
        let runtime = self.runtime.get_or_insert_with(|| Runtime::start(reactors).unwrap());
        runtime.attach(config).unwrap()
    }

    pub(super) fn world(&mut self) -> &mut World {
        &mut self.world.as_mut().expect("the setup is simulated").0
    }

    pub(super) fn set_frozen(&mut self, driver: Driver, is_frozen: bool) {
        match driver {
            Driver::Others => {}
            Driver::Context(nth) => self.contexts[nth].1 = is_frozen,
            Driver::Host(host) => {
                let fault = if is_frozen { Fault::Freeze } else { Fault::Thaw };
                self.world().inject(host, fault).unwrap();
            }
        }
    }

    pub(super) fn step_frozen(&mut self, driver: Driver) {
        self.set_frozen(driver, false);
        match driver {
            Driver::Others => panic!("the end is not pausable"),
            Driver::Context(nth) => _ = self.contexts[nth].0.poll(),
            Driver::Host(_) => self.world().advance(SIMULATED_STEP),
        }
        self.set_frozen(driver, true);
    }

    pub(super) fn stats(&mut self, driver: Driver, client: &Client) -> Stats {
        match driver {
            Driver::Others => client.stats().unwrap(),
            Driver::Context(nth) => self.contexts[nth].0.stats(),
            Driver::Host(host) => self.world().stats(host),
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.world.as_ref().map_or_else(|| self.started.elapsed(), |(world, _)| world.now())
    }

    fn running(&mut self) -> impl Iterator<Item = &mut Context> {
        self.contexts.iter_mut().filter(|(_, is_frozen)| !is_frozen).map(|(context, _)| context)
    }

    /// Gives every reactor that it drives a turn; returns whether sleeping is out of the question.
    pub(super) fn step(&mut self) -> bool {
        match &mut self.world {
            Some((world, _)) => world.step() | true,
            None => self.running().fold(false, |found, context| context.poll() | found),
        }
    }

    /// Sleeps as an event loop would, on the fds of the rings and contexts.
    pub(super) fn sleep(&mut self, rings: &mut [&mut Ring], longest: Duration) {
        if rings.iter_mut().all(|ring| ring.arm()) && self.running().all(Context::arm) {
            let contexts = self.running().map(|context| Context::as_fd(context));
            let fds = rings.iter().map(|ring| ring.as_fd()).chain(contexts);
            let mut fds: Vec<_> =
                fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let longest = longest.try_into().unwrap();
            rustix::io::retry_on_intr(|| poll(&mut fds, Some(&longest))).unwrap();
        }
    }
}
