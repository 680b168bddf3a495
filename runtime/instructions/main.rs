//! The calls whose instructions `scripts/instructions` counts: 64 bytes each way in the header,
//! between two embedded clients, 32 at a time.
//!
//! The device follows one pattern: once a side has run dry, all that it posted completes, in order.

use std::hint::black_box;
use verbring::sim::{Profile, World};
use verbring::{Completion, Config, Connection, Event, MAX_HEADER, Op, Result, Ring};

const DEPTH: usize = 32;
const WARM_UP_ROUNDS: usize = 200;
const COUNTED_ROUNDS: usize = 1000;

/// Reaps the last round's replies, which it counts, and makes the next round's calls.
#[inline(always)]
fn call(ring: &mut Ring, connection: Connection) -> Result<usize> {
    let (mut replies, mut completion) = (0, Completion::default());
    while ring.complete_into(&mut completion) {
        black_box(&completion.header);
        replies += usize::from(matches!(completion.result, Ok(Event::Reply(0))));
    }
    for _ in 0..DEPTH {
        ring.push(Op::call(connection).header(black_box(&[7; MAX_HEADER])))?;
    }
    ring.flush();
    Ok(replies)
}

#[inline(always)]
fn serve(ring: &mut Ring) -> Result<()> {
    let mut completion = Completion::default();
    while ring.complete_into(&mut completion) {
        if let Ok(Event::Request(request)) = completion.result {
            ring.push(Op::reply(request).header(&completion.header))?;
        }
    }
    Ok(())
}

#[inline(never)]
fn counted_client(ring: &mut Ring, connection: Connection) -> Result<usize> {
    call(ring, connection)
}

#[inline(never)]
fn counted_server(ring: &mut Ring) -> Result<()> {
    serve(ring)
}

fn connect(
    world: &mut World,
    address: &str,
    client: &mut Ring,
    server: &mut Ring,
) -> Result<Connection> {
    server.submit(Op::receive())?;
    server.submit(Op::listen(address))?;
    world.wait(server).result?;
    client.submit(Op::connect(address))?;
    loop {
        world.step();
        if let Some(completion) = server.complete()
            && let Event::Incoming = completion.result?
        {
            server.submit(Op::accept(completion.connection))?;
        }
        if let Some(completion) = client.complete() {
            return completion.result.map(|_| completion.connection);
        }
    }
}

fn main() -> Result<()> {
    let mut world = World::steady();
    let hosts = [world.add_host(Profile::Mlx5)?, world.add_host(Profile::Mlx5)?];
    let mut client = world.attach_embedded(hosts[0], Config::default())?.ring()?;
    let mut server = world.attach_embedded(hosts[1], Config::default())?.ring()?;
    let address = format!("rdma://{}:7000", hosts[1]);
    let connection = connect(&mut world, &address, &mut client, &mut server)?;

    for _ in 0..WARM_UP_ROUNDS {
        call(&mut client, connection)?;
        world.step();
        serve(&mut server)?;
        world.step();
    }
    let before = hosts.map(|host| world.activity(host));
    let mut calls = 0;
    for _ in 0..COUNTED_ROUNDS {
        calls += counted_client(&mut client, connection)?;
        world.step();
        counted_server(&mut server)?;
        world.step();
    }
    assert_eq!(calls, COUNTED_ROUNDS * DEPTH, "every round is answered in full");

    for ((side, host), before) in ["client", "server"].iter().zip(hosts).zip(before) {
        let after = world.activity(host);
        let requests = after.send_requests - before.send_requests;
        println!("{side} {calls} {requests} {}", after.doorbells - before.doorbells);
    }
    Ok(())
}
