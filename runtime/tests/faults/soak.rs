//! Three nodes load each other over shm, tcp and two paths at once, and forward each other's calls.
//! They are killed, frozen and restarted at random, and their paths are cut and frozen.

use crate::node::{Breach, Report, Role};
use crate::peer::{Peer, role};
use crate::support::{Link, Net, PATIENCE, Place, Relay, Setup};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

const NODES: usize = 3;
/// Shorter than the longer freezes, so that peers are given up as well as waited for.
const KEEPALIVE: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
struct Tally {
    kills: u64,
    freezes: u64,
    /// Closed in good order, or dropped with work in flight; both check for leaks.
    stops: u64,
    path_faults: u64,
    completions: u64,
    successes: u64,
    forwarded: u64,
    failures: u64,
    lost: u64,
    /// By `Breach`, then crashes.
    breaches: [u64; 5],
}

struct Soak {
    nodes: Vec<Peer>,
    addresses: Vec<String>,
    /// The two paths to each node.
    relays: Vec<[Relay; 2]>,
    dice: fastrand::Rng,
    tally: Tally,
}

impl Soak {
    fn new(seed: u64) -> Self {
        let setups = [Link::Shm, Link::Tcp].map(|link| Setup::new(link, Place::Thread));
        let bind = |_| {
            let listen = setups.map(|setup| setup.private_address(setup.host())).join(",");
            Peer::start(&Role { listen: Some(listen), ..role(&setups[0]) }).address.clone()
        };
        let addresses: Vec<String> = (0..NODES).map(bind).collect();
        let paths_to = |list: &String| [0, 1].map(|_| Relay::to(list.split_once(',').unwrap().1));
        let (relays, dice) =
            (addresses.iter().map(paths_to).collect(), fastrand::Rng::with_seed(seed));
        let mut soak = Self { nodes: Vec::new(), addresses, relays, dice, tally: Tally::default() };
        soak.nodes = (0..NODES).map(|nth| soak.start(nth)).collect();
        soak
    }

    fn start(&mut self, nth: usize) -> Peer {
        let next = |step: usize| &self.addresses[(nth + step) % NODES];
        // Each link of the next node; and all of the one after it, to fail over along.
        let dial = next(1).split(',').chain([next(2).as_str()]).map(str::to_owned).collect();
        let [first, second] = &self.relays[(nth + 1) % NODES];
        let mut role = Role {
            listen: Some(self.addresses[nth].clone()),
            dial,
            dial_all_paths: vec![format!("{},{}", first.address, second.address)],
            is_embedded: self.dice.bool(),
            is_rough: true,
            pause: Duration::from_millis(50),
            seed: self.dice.u64(..),
            ..role(&Setup::new(Link::Shm, Place::Thread))
        };
        let config = &mut role.config;
        (config.keepalive, config.grace, config.handshake_timeout) =
            (KEEPALIVE, KEEPALIVE, 2 * KEEPALIVE);
        (config.path_timeout, config.max_connections) = (KEEPALIVE / 3, 32);
        config.credits = self.dice.choice([1, 4, 64]).unwrap();
        config.bulk = self
            .dice
            .choice([verbring::Bulk::Auto, config.bulk, verbring::Bulk::Fragments])
            .unwrap();
        Peer::start(&role)
    }

    /// Counts what a node has done, lets `harm` end it, and sees how it went.
    fn end(&mut self, nth: usize, harm: impl FnOnce(&mut Peer)) {
        let (node, tally) = (&mut self.nodes[nth], &mut self.tally);
        let Report { completions, successes, forwarded, failures, lost, .. } =
            node.command(b'r').unwrap_or_default();
        tally.completions += completions;
        tally.successes += successes.iter().sum::<u64>();
        tally.forwarded += forwarded;
        tally.failures += failures;
        tally.lost += lost;
        harm(node);
        let status = node.end();
        if !status.success() && status.signal() != Some(libc::SIGKILL) {
            eprintln!("soak: a node ended badly: {status}");
            let breach = status.code().unwrap_or(0) - Breach::WrongBytes as i32;
            tally.breaches[usize::try_from(breach).unwrap_or(4).min(4)] += 1;
        }
    }

    fn strike(&mut self) {
        let (nth, time) = (self.dice.usize(..NODES), self.dice.u64(10..800));
        let (fault, time) = (self.dice.u8(..16), Duration::from_millis(time));
        let freeze = |node: &mut Peer| {
            node.freeze();
            sleep(time);
        };
        match fault {
            0..=3 => {
                freeze(&mut self.nodes[nth]);
                self.tally.freezes += 1;
                return self.nodes[nth].thaw();
            }
            4..=6 => self.end(nth, |node| node.kill()),
            7 => self.end(nth, |node| {
                freeze(node);
                node.kill();
            }),
            8 => self.end(nth, |node| drop(node.command(b'd'))),
            9 => self.end(nth, |_| ()),
            _ => {
                let relay = self.dice.choice(&self.relays[nth]).unwrap();
                if self.dice.bool() {
                    relay.cut()
                } else {
                    relay.freeze()
                }
                sleep(time);
                self.tally.path_faults += 1;
                return relay.mend();
            }
        }
        *(if fault < 8 { &mut self.tally.kills } else { &mut self.tally.stops }) += 1;
        self.nodes[nth] = self.start(nth);
    }

    /// Once the faults have stopped, every connection must work again, and so must forwarding.
    fn heal(&mut self) {
        for node in &mut self.nodes {
            let Some(before) = node.command(b'r') else { continue };
            let has_got_on = |now: &Report| {
                now.successes.iter().zip(&before.successes).all(|(now, then)| *now > then + 10)
                    && now.forwarded > before.forwarded
            };
            if let Err(Some(report)) = node.watch(has_got_on) {
                eprintln!("soak: a connection never came back: {report:?}");
                self.tally.breaches[Breach::Hang as usize - Breach::WrongBytes as usize] += 1;
            }
        }
    }

    fn run(mut self, duration: Duration) -> Tally {
        let started = Instant::now();
        while started.elapsed() < duration {
            self.strike();
            sleep(Duration::from_millis(self.dice.u64(..500)));
            if self.dice.u8(..32) == 0 {
                self.heal();
            }
        }
        self.heal();
        (0..NODES).for_each(|nth| self.end(nth, |_| ()));
        self.tally
    }
}

pub fn a_few_seconds(_: &Net) {
    let tally = Soak::new(1).run(Duration::from_secs(5));
    assert!(tally.breaches == [0; 5] && tally.forwarded > 0, "{tally:?}");
}

fn parse(duration: &str) -> Option<u64> {
    let units = [('h', 3600), ('m', 60), ('s', 1)];
    let unit =
        units.into_iter().find_map(|(unit, seconds)| Some((duration.strip_suffix(unit)?, seconds)));
    let (count, seconds) = unit.unwrap_or((duration, 1));
    Some(u64::from(count.parse::<u32>().ok()?) * seconds)
}

pub fn command(duration: &str) -> ExitCode {
    let Some(seconds) = parse(duration) else {
        eprintln!("soak: {duration:?} is not a duration; give one such as 30s, 10m or 2h");
        return ExitCode::from(2);
    };
    crate::bound_exit(seconds + 8 * PATIENCE.as_secs());
    let Tally {
        kills,
        freezes,
        stops,
        path_faults,
        completions,
        successes,
        forwarded,
        failures,
        lost,
        breaches,
    } = Soak::new(fastrand::u64(..)).run(Duration::from_secs(seconds));
    let [wrong, doubled, hangs, leaks, crashes] = breaches;
    println!(
        "{} faults in {seconds} s: {kills} kills, {freezes} freezes, {stops} stops, {path_faults} of paths\n\
         {completions} completions; of the load {successes} succeeded ({forwarded} forwarded) and {failures} failed; \
         {lost} connections lost\n\
         wrong bytes {wrong}, doubled completions {doubled}, hangs {hangs}, leaks {leaks}, crashes {crashes}",
        kills + freezes + stops + path_faults,
    );
    if breaches == [0; 5] { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
