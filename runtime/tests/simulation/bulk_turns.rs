//! How much of many peers' large bodies one poll moves. The links are real, and the clock is the world's.

use crate::support::{KIB, MIB, PATIENCE, unique_name};
use std::time::{Duration, Instant};
use verbring::sim::{Fault, Profile, World};
use verbring::{Config, Event, Op, Ring};

const PEERS: usize = 32;
const PIECE: u64 = 256 * KIB as u64;

fn next(world: &mut World, ring: &mut Ring) -> verbring::Completion {
    let deadline = Instant::now() + PATIENCE;
    loop {
        assert!(Instant::now() < deadline, "no completion has come");
        // Too short for the world's clock to run away from a real socket.
        if let Some(completion) = world.wait_for(ring, Duration::from_micros(1)) {
            return completion;
        }
    }
}

/// What the server has of each peer's body after each of its polls, if it rests for `pause` between them.
fn progress(address: &str, len: usize, pause: Duration) -> Vec<Vec<u64>> {
    let (mut world, mut config) = (World::steady(), Config::default());
    (config.max_message, config.send_bytes, config.receive_bytes) =
        (len, (PEERS + 8) * len, 3 * PEERS * len);
    let hosts = [(); 2].map(|()| world.add_host(Profile::Mlx5).unwrap());
    let [mut server, mut client] =
        hosts.map(|host| world.attach(host, config.clone()).unwrap().ring().unwrap());
    server.submit(Op::listen(address)).unwrap();
    let Ok(Event::Listening(address)) = next(&mut world, &mut server).result else { panic!() };
    let connections = [(); PEERS].map(|()| {
        client.submit(Op::connect(&address)).unwrap();
        let incoming = next(&mut world, &mut server).connection;
        server.submit(Op::accept(incoming)).unwrap();
        next(&mut world, &mut server).result.unwrap();
        next(&mut world, &mut client).connection
    });
    server.submit(Op::receive()).unwrap();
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
        let traffic = stats.reactors[0].clients[0].connections.iter().map(|it| &it.traffic);
        polls.push(traffic.map(|it| it.direct_bytes + it.fragment_bytes).collect());
        while let Some(request) = server.complete() {
            assert_eq!(request.body.unwrap().len(), len);
            arrived += 1;
        }
    }
    polls
}

fn addresses() -> [String; 2] {
    [format!("shm://{}", unique_name()), "tcp://127.0.0.1:0".into()]
}

#[test]
fn a_poll_moves_a_few_pieces_however_many_peers_have_some() {
    for address in addresses() {
        let mut before = 0;
        for peers in progress(&address, MIB, Duration::ZERO) {
            let moved = peers.iter().sum::<u64>() - before;
            assert!(moved <= 12 * PIECE, "{address}: {moved}");
            before += moved;
        }
    }
}

#[test]
fn no_peer_gets_far_ahead() {
    for address in addresses() {
        let polls = progress(&address, 4 * MIB, Duration::ZERO);
        let has_ended = |peers: &&Vec<u64>| peers.contains(&(4 * MIB as u64));
        let first = polls.iter().find(has_ended).unwrap();
        assert!(first.iter().sum::<u64>() >= (PEERS * MIB) as u64, "{address}: {first:?}");
    }
}

#[test]
fn a_reactor_that_is_seldom_polled_moves_a_piece_for_each_peer() {
    let polls = progress(&addresses()[0], PIECE as usize, Duration::from_millis(2));
    assert!(polls.len() <= 2, "{polls:?}");
}
