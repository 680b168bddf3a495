//! A reactor pinned to each of two CPUs, and an application thread for each: `pinned shm://echo`.

use std::time::Duration;
use verbring::{Client, Config, ContextConfig, Op, Result, Runtime, allowed_cpus};

const CALLS: u64 = 1000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("usage: pinned ADDRESS")?;
    let mut config = ContextConfig::default();
    config.cpus = allowed_cpus().into_iter().rev().take(2).collect();
    let runtime = Runtime::start(config)?;

    let clients =
        (0..runtime.reactors()).map(|reactor| runtime.attach_to(reactor, Config::default()));
    let clients = clients.collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            clients.iter().map(|client| scope.spawn(|| call(client, &address))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;

    for reactor in runtime.stats()?.reactors {
        let connections = reactor.clients.iter().flat_map(|client| &client.connections);
        let calls: u64 = connections.map(|connection| connection.traffic.messages_sent).sum();
        println!("{calls} calls on CPU {}", reactor.cpu.ok_or("a reactor is not pinned")?);
    }
    Ok(runtime.shutdown(Duration::from_secs(10))?)
}

fn call(client: &Client, address: &str) -> Result<()> {
    let mut ring = client.ring()?;
    ring.submit(Op::connect(address))?;
    let connected = ring.wait()?;
    connected.result?;
    for number in 0..CALLS {
        ring.submit(Op::call(connected.connection).header(&number.to_le_bytes()))?;
        let reply = ring.wait()?;
        reply.result?;
        assert_eq!(*reply.header, number.to_le_bytes());
    }
    Ok(())
}
