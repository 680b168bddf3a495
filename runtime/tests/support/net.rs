//! All the clients of one case, the loop that steps them, and the audit that ends the case.

use super::end::Station;
use super::ground::{Driver, Ground};
use super::{End, Expect, Place, Setup, Side, unique_name};
use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;
use verbring::{Client, Config, Op};

/// How long anything may take before it counts as hung.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A deadline that is meant to pass, or a wait in which something must not happen.
pub const MOMENT: Duration = Duration::from_millis(30);

/// How often a condition is looked at that no completion announces.
const GLANCE: Duration = Duration::from_millis(1);

pub struct Net {
    pub setup: Setup,
    stations: RefCell<Vec<Rc<Station>>>,
    pub(super) ground: RefCell<Ground>,
}

impl Net {
    /// Runs a case, then checks that every submission has ended and every buffer is home.
    pub fn run(setup: Setup, case: impl FnOnce(&Self)) {
        let net = Self { setup, stations: RefCell::default(), ground: Ground::new(setup).into() };
        case(&net);
        net.audit();
    }

    pub fn end(&self) -> End<'_> {
        self.end_with(|_| ())
    }

    pub fn end_with(&self, tune: impl FnOnce(&mut Config)) -> End<'_> {
        self.attach(self.setup.place, tune)
    }

    /// An end whose reactor can be frozen, whatever the setup's place.
    pub fn freezable_end(&self, tune: impl FnOnce(&mut Config)) -> End<'_> {
        self.attach(Place::Context, tune)
    }

    /// Clients of two reactors of one daemon or runtime.
    pub fn neighbours(&self) -> [End<'_>; 2] {
        self.neighbours_with(|_, _| ())
    }

    pub fn neighbours_with(&self, tune: impl Fn(usize, &mut Config)) -> [End<'_>; 2] {
        [0, 1].map(|nth| {
            let tune = |config: &mut Config| tune(nth, config);
            if self.setup.place == Place::Daemon {
                return self.end_with(tune);
            }
            let client = self.ground.borrow_mut().attach_to_runtime(self.config(tune));
            self.enrol(&client, Driver::Others, self.setup.host())
        })
    }

    fn attach(&self, place: Place, tune: impl FnOnce(&mut Config)) -> End<'_> {
        let (client, driver, host) = self.ground.borrow_mut().attach(place, self.config(tune));
        self.enrol(&client, driver, host)
    }

    fn config(&self, tune: impl FnOnce(&mut Config)) -> Config {
        let mut config = self.setup.config();
        tune(&mut config);
        config.max_connections *= if self.setup.all_paths { 3 } else { 1 };
        config.name = unique_name();
        config
    }

    /// The side that dialled, and the side that accepted.
    pub fn pair(&self) -> (Side<'_>, Side<'_>) {
        self.pair_with(|_| ())
    }

    pub fn pair_with(&self, tune: impl Fn(&mut Config)) -> (Side<'_>, Side<'_>) {
        Side::join(self.end_with(&tune), self.end_with(&tune))
    }

    pub fn both_ways(&self, case: impl Fn(&Side<'_>, &Side<'_>)) {
        let (a, b) = self.pair();
        case(&a, &b);
        case(&b, &a);
    }

    /// Takes a ring of the client into the loop and the audit.
    pub(super) fn enrol(&self, client: &Client, driver: Driver, host: IpAddr) -> End<'_> {
        let ring = client.ring().expect("the client has a ring to spare");
        let station = Rc::new(Station::new(ring, driver, host));
        self.stations.borrow_mut().push(Rc::clone(&station));
        End::at(self, station)
    }

    pub(super) fn forget(&self, station: Rc<Station>) {
        self.stations.borrow_mut().retain(|other| !Rc::ptr_eq(other, &station));
        assert_eq!(Rc::strong_count(&station), 1, "the case still has the ring");
    }

    pub fn now(&self) -> Duration {
        self.ground.borrow().now()
    }

    /// Lets time pass, with every client running.
    pub fn pass(&self, time: Duration) {
        let end = self.now() + time;
        while self.now() < end {
            self.turn(end.saturating_sub(self.now()));
        }
    }

    #[track_caller]
    pub fn until(&self, what: &str, holds: impl FnMut() -> bool) {
        self.wait(what, GLANCE, holds);
    }

    /// For what only a completion can bring about. No timer of its own hides a lost wake-up.
    #[track_caller]
    pub fn until_completed(&self, holds: impl FnMut() -> bool) {
        self.wait("an operation completes", PATIENCE, holds);
    }

    #[track_caller]
    fn wait(&self, what: &str, longest_sleep: Duration, mut holds: impl FnMut() -> bool) {
        let deadline = self.now() + PATIENCE;
        while !holds() {
            assert!(self.now() < deadline, "waited in vain until {what}\n{}", self.describe());
            self.turn(longest_sleep);
        }
    }

    /// Steps every client, or sleeps if none has anything to do.
    fn turn(&self, longest_sleep: Duration) {
        let (stations, mut ground) = (self.stations.borrow(), self.ground.borrow_mut());
        let running = || stations.iter().filter(|station| !station.is_paused.get());
        if !running().fold(ground.step(), |found, station| station.reap() | found) {
            let mut rings: Vec<_> = running().map(|station| station.ring.borrow_mut()).collect();
            let mut rings: Vec<_> = rings.iter_mut().map(|ring| &mut **ring).collect();
            ground.sleep(&mut rings, longest_sleep);
        }
    }

    fn ends(&self) -> Vec<End<'_>> {
        self.stations.borrow().iter().map(|station| End::at(self, Rc::clone(station))).collect()
    }

    fn describe(&self) -> String {
        let describe = |end: &End<'_>| {
            let (open, unread) = (end.station.open.borrow(), end.station.unread.borrow());
            let (in_use, stats) = (end.client.pool().in_use(), end.stats());
            format!("\nopen {open:?}, {in_use} bytes in use, unread {unread:?}\n{stats:?}\n")
        };
        self.ends().iter().map(describe).collect()
    }

    fn audit(&self) {
        let ends = self.ends();
        let open = |end: &End<'_>| end.station.open.borrow().clone();
        self.until_completed(|| ends.iter().flat_map(open).all(|(_, is_multishot)| is_multishot));
        for end in &ends {
            open(end).into_keys().for_each(|ticket| drop(end.run(Op::cancel(ticket))));
        }
        self.until_completed(|| ends.iter().all(|end| open(end).is_empty()));
        // Before the connections end, since their end would free what they had leaked.
        self.until("the pools are back where they began", || {
            ends.iter().for_each(End::discard_completions);
            ends.iter()
                .all(|end| end.client.pool().in_use() == 0 && end.stats().receive_in_use == 0)
        });
        for end in &ends {
            end.run(Op::shutdown().timeout(PATIENCE)).done();
        }
        for end in &ends {
            let stats = end.stats();
            assert_eq!((end.with_ring(|ring| ring.in_flight()), stats.in_flight), (0, 0));
            assert_eq!((stats.receive_in_use, stats.connections), (0, Vec::new()));
        }
    }
}
