//! How much of many peers' large bodies one poll moves. The links are real, and the clock is the world's.

use crate::support::{KIB, MIB, PATIENCE, unique_name};
use std::time::{Duration, Instant};
use verbring::sim::{Fault, Profile, World};
use verbring::{Config, Event, Op, Ring};

const PEERS: usize = 32;
const PIECE: u64 = 256 * KIB as u64;

pub fn next(world: &mut World, ring: &mut Ring) -> verbring::Completion {
    let deadline = Instant::now() + PATIENCE;
    loop {
        assert!(Instant::now() < deadline, "no completion has come");
        // Too short for the world's clock to run away from a real socket.
        if let Some(completion) = world.wait_for(ring, Duration::from_micros(1)) {
            return completion;
        }
    }
}

/// What the server has of each peer's body after each of its polls, if it rests for `pause` between them. The peers
/// are dealt out to so many of its `clients`.
fn progress(link: &str, clients: usize, len: usize, pause: Duration) -> Vec<Vec<u64>> {
    let (mut world, mut config) = (World::steady(), Config::default());
    (config.max_message, config.send_bytes, config.receive_bytes) =
        (len, (PEERS + 8) * len, (3 * PEERS / clients + 2) * len);
    (config.max_connections, config.max_rings, config.ring_depth) = (PEERS, 1, 2 * PEERS);
    let hosts = [(); 2].map(|()| world.add_host(Profile::Mlx5).unwrap());
    let mut client = world.attach(hosts[1], config.clone()).unwrap().ring().unwrap();
    let (mut servers, mut connections) = (Vec::new(), Vec::new());
    for _ in 0..clients {
        let mut server = world.attach(hosts[0], config.clone()).unwrap().ring().unwrap();
        let address = if link == "shm" {
            format!("shm://{}", unique_name())
        } else {
            "tcp://127.0.0.1:0".into()
        };
        server.submit(Op::listen(&address)).unwrap();
        let Ok(Event::Listening(address)) = next(&mut world, &mut server).result else { panic!() };
        for _ in 0..PEERS / clients {
            client.submit(Op::connect(&address)).unwrap();
            let incoming = next(&mut world, &mut server).connection;
            server.submit(Op::accept(incoming)).unwrap();
            next(&mut world, &mut server).result.unwrap();
            connections.push(next(&mut world, &mut client).connection);
        }
        server.submit(Op::receive()).unwrap();
        servers.push(server);
    }
    for connection in connections {
        let body = client.pool().alloc(len).unwrap();
        client.submit(Op::call(connection).body(body)).unwrap();
    }
    let (mut polls, mut arrived) = (Vec::new(), 0);
    let deadline = Instant::now() + PATIENCE;
    while arrived < PEERS {
        assert!(Instant::now() < deadline, "only {arrived} calls have come");
        world.inject(hosts[0], Fault::Freeze).unwrap();
        (0..PEERS).for_each(|_| world.advance(Duration::from_nanos(100)));
        world.advance(pause);
        world.inject(hosts[0], Fault::Thaw).unwrap();
        world.step();
        let stats = world.stats(hosts[0]);
        let traffic =
            stats.reactors[0].clients.iter().flat_map(|it| &it.connections).map(|it| &it.traffic);
        polls.push(traffic.map(|it| it.direct_bytes + it.fragment_bytes).collect());
        while let Some(request) = servers.iter_mut().find_map(Ring::complete) {
            assert_eq!(request.body.unwrap().len(), len);
            arrived += 1;
        }
    }
    polls
}

#[test]
fn a_poll_moves_a_few_pieces_however_many_peers_have_some() {
    for link in ["shm", "tcp"] {
        let mut before = 0;
        for peers in progress(link, 1, MIB, Duration::ZERO) {
            let moved = peers.iter().sum::<u64>() - before;
            assert!(moved <= 12 * PIECE, "{link}: {moved}");
            before += moved;
        }
    }
}

#[test]
fn no_peer_gets_far_ahead() {
    for link in ["shm", "tcp"] {
        let polls = progress(link, 1, 4 * MIB, Duration::ZERO);
        let has_ended = |peers: &&Vec<u64>| peers.contains(&(4 * MIB as u64));
        let first = polls.iter().find(has_ended).unwrap();
        assert!(first.iter().sum::<u64>() >= (PEERS * MIB) as u64, "{link}: {first:?}");
    }
}

#[test]
fn a_reactor_that_is_seldom_polled_moves_a_piece_for_each_peer() {
    let polls = progress("shm", 1, PIECE as usize, Duration::from_millis(2));
    assert!(polls.len() <= 2, "{polls:?}");
}

#[test]
fn a_reactors_clients_take_turns_too() {
    for link in ["shm", "tcp"] {
        let polls = progress(link, PEERS, 4 * MIB, Duration::ZERO);
        let totals = Vec::from_iter(polls.iter().map(|peers| peers.iter().sum::<u64>()));
        // Each client starts with an allowance, which takes a socket up to two reads.
        let long_polls = totals.windows(2).filter(|pair| pair[1] - pair[0] > 12 * PIECE);
        assert!(long_polls.count() <= 2, "{link}: {totals:?}");
    }
}
