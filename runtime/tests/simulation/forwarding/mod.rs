//! Nodes with small pools pass calls and one-way messages along random routes, round and round each
//! other. After the faults are healed, all work has to finish, and none of it has a timeout.

mod node;
mod route;

use fastrand::Rng;
use node::Node;
use route::Route;
use std::net::IpAddr;
use std::panic::catch_unwind;
use std::time::Duration;
use verbring::sim::{Fault, Profile, RETRY_BUDGET, World};
use verbring::{Bulk, Config};

const KIB: usize = 1 << 10;
/// With no completion anywhere. Well under `grace`, so that no reply is failed to make room.
const PATIENCE: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_millis(400);

/// What the nodes have seen of a wave of jobs.
#[derive(Default)]
struct Tally {
    started: usize,
    succeeded: usize,
    /// While faults are about, one-way messages are lost and calls fail.
    tolerates_faults: bool,
}

struct Graph {
    rng: Rng,
    nodes: Vec<Node>,
    hosts: Vec<IpAddr>,
    max_message: usize,
    tally: Tally,
    world: World,
}

impl Graph {
    fn new(seed: u64, forwarding: bool) -> Self {
        let (mut rng, mut world) = (Rng::with_seed(seed).fork(), World::new(seed));
        let profile = rng.choice([Profile::Mlx5, Profile::Minimal, Profile::Iwarp]).unwrap();
        let hosts: Vec<_> =
            (0..rng.usize(2..=4)).map(|_| world.add_host(profile).unwrap()).collect();
        let max_message = rng.choice([64 * KIB, 256 * KIB, 256 * KIB]).unwrap();
        let mut start = |place: usize| {
            let mut config = Config::default();
            let mut pick = |choices: &[usize]| *rng.choice(choices).unwrap();
            (config.max_message, config.forwarding) = (max_message, forwarding);
            config.send_bytes = max_message * pick(&[4, 8]);
            config.receive_bytes = max_message * pick(&[2, 2, 4]);
            (config.max_connections, config.max_rings) = (16, 1);
            config.ring_depth = pick(&[12, 32, 256]);
            config.small_buffers = pick(&[2, 8, 64]);
            config.credits = pick(&[1, 4, 128]);
            config.bulk = [Bulk::Auto, Bulk::Fragments][pick(&[0, 1])];
            // A dial whose request was lost in a storm takes that long to be given up.
            (config.keepalive, config.handshake_timeout) = (KEEPALIVE, PATIENCE / 2);
            Node::new(world.attach(hosts[place], config).unwrap(), place, &hosts)
        };
        let nodes = (0..hosts.len()).map(&mut start).collect();
        Self { rng, nodes, hosts, max_message, tally: Tally::default(), world }
    }

    /// Returns whether any node had something to do.
    fn step(&mut self) -> bool {
        self.world.step();
        self.nodes.iter_mut().fold(false, |moved, node| node.turn(&mut self.tally) | moved)
    }

    fn pass(&mut self, time: Duration) {
        let end = self.world.now() + time;
        while self.world.now() < end {
            self.step();
        }
    }

    #[track_caller]
    fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let mut last_move = self.world.now();
        while !holds(self) {
            if self.step() {
                last_move = self.world.now();
            }
            let stalls = || self.nodes.iter().map(Node::describe).collect::<String>();
            assert!(self.world.now() - last_move < PATIENCE, "stuck until {what}:{}", stalls());
        }
    }

    /// Every node starts streams of jobs at once, far more than there is room for.
    fn start_wave(&mut self, tolerates_faults: bool) {
        self.tally = Tally { tolerates_faults, ..Tally::default() };
        let shape = Route::random(&mut self.rng, self.nodes.len(), self.max_message);
        let is_uniform = self.rng.bool();
        for at in 0..self.nodes.len() {
            for stream in 0..self.rng.u8(1..=3) {
                let own = Route::random(&mut self.rng, self.nodes.len(), self.max_message);
                let route =
                    Route { origin: at as u8, stream, ..if is_uniform { shape } else { own } };
                let count =
                    if route.len <= 8 * KIB { self.rng.u16(1..120) } else { self.rng.u16(1..24) };
                for number in 0..count {
                    self.nodes[at].start(Route { number, ..route });
                }
                self.tally.started += usize::from(count);
            }
        }
    }

    fn storm(&mut self) {
        self.start_wave(true);
        for _ in 0..self.rng.usize(1..4) {
            (0..self.rng.usize(..400)).for_each(|_| _ = self.step());
            let fault = self.rng.choice([Fault::Freeze, Fault::LinkDown, Fault::BreakQueuePair]);
            self.world.inject(*self.rng.choice(&self.hosts).unwrap(), fault.unwrap()).unwrap();
        }
        let length = self.rng.choice([Duration::from_millis(5), 2 * KEEPALIVE]).unwrap();
        self.pass(length);
        self.hosts.iter().for_each(|&host| self.world.inject(host, Fault::Heal).unwrap());
        // Whatever the faults have doomed has to show itself by then.
        self.pass(2 * KEEPALIVE + RETRY_BUDGET);
        self.until("the storm's work ended", |graph| graph.nodes.iter().all(Node::is_at_rest));
    }
}

fn run(seed: u64, forwarding: bool) {
    let mut graph = Graph::new(seed, forwarding);
    let is_connected = |graph: &Graph| graph.nodes.iter().all(Node::is_connected);
    graph.until("all were connected", is_connected);
    if seed % 2 == 1 {
        graph.storm();
        graph.until("all were connected again", is_connected);
        graph.nodes.iter_mut().for_each(Node::forget_streams);
    }
    graph.start_wave(false);
    graph.until("every job succeeded", |graph| graph.tally.succeeded == graph.tally.started);
    graph.until("all buffers were home", |graph| graph.nodes.iter().all(Node::is_at_rest));
}

/// Panics, and says how to replay it, if the seed fails.
pub fn check(seed: u64) {
    let passed = catch_unwind(|| run(seed, true)).is_ok();
    assert!(passed, "seed {seed} failed in forwarding; replay it with: just replay {seed}");
}

#[test]
fn all_work_finishes_with_no_timeout() {
    (0..60).chain([689, 6_000_817]).for_each(check);
}

#[test]
fn it_sticks_without_the_reserves() {
    let is_stuck = |seed| {
        let failure = catch_unwind(|| run(seed, false)).err();
        failure.is_some_and(|it| it.downcast_ref::<String>().unwrap().contains("receive room"))
    };
    assert!((0..60).step_by(2).any(is_stuck));
}
