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

/// The most that the server takes in one poll, if it rests for `pause` between them.
fn most_in_one_poll(address: &str, pause: Duration) -> u64 {
    let (mut world, mut config) = (World::steady(), Config::default());
    (config.max_message, config.send_bytes, config.receive_bytes) = (MIB, 48 * MIB, 96 * MIB);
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
        let body = client.pool().alloc(MIB).unwrap();
        client.submit(Op::call(connection).body(body)).unwrap();
    }
    let (mut taken, mut most, mut arrived) = (0, 0, 0);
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
        let all: u64 = traffic.map(|it| it.direct_bytes + it.fragment_bytes).sum();
        most = most.max(all - std::mem::replace(&mut taken, all));
        while let Some(request) = server.complete() {
            assert_eq!(request.body.unwrap().len(), MIB);
            arrived += 1;
        }
    }
    most
}

fn addresses() -> [String; 2] {
    [format!("shm://{}", unique_name()), "tcp://127.0.0.1:0".into()]
}

#[test]
fn a_poll_moves_a_few_pieces_however_many_peers_have_some() {
    for address in addresses() {
        let most = most_in_one_poll(&address, Duration::ZERO);
        assert!(most <= 12 * PIECE, "{address}: {most}");
    }
}

#[test]
fn a_reactor_that_is_seldom_polled_moves_a_piece_for_each_peer() {
    let most = most_in_one_poll(&addresses()[0], Duration::from_millis(2));
    assert!(most >= PEERS as u64 / 2 * PIECE, "{most}");
}
