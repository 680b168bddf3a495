//! What lies between the two sides.

use crate::{Side, clock};
use std::net::IpAddr;
use verbring::sim::{Profile, World};
use verbring::{Client, Config, Connection, Event, Mode, Op, Result, Ring, Secret};

pub enum Link {
    /// Simulated NICs: once a side has run dry, all that it posted completes, in order.
    Verbs(Box<World>, [IpAddr; 2]),
    Shm,
}

/// The defaults, but for arenas that are quick to set up.
fn config() -> Config {
    let mut config = Config::default();
    (config.max_message, config.send_bytes, config.receive_bytes) = (1 << 20, 4 << 20, 4 << 20);
    if std::env::var_os("VERBRING_INSTRUCTIONS_SECRET").is_some() {
        config.secret = Some(Secret::new("s".repeat(32)).expect("it is long enough"));
    }
    config
}

impl Link {
    /// Returns the client's ring and the server's too.
    pub fn open(is_verbs: bool) -> Result<(Self, Ring, Ring)> {
        if !is_verbs {
            let ring = || Client::attach(Mode::Embedded, config())?.ring();
            return Ok((Self::Shm, ring()?, ring()?));
        }
        let mut world = Box::new(World::steady());
        let hosts = [world.add_host(Profile::Mlx5)?, world.add_host(Profile::Mlx5)?];
        let [client, server] = hosts.map(|host| world.attach_embedded(host, config())?.ring());
        Ok((Self::Verbs(world, hosts), client?, server?))
    }

    pub fn step(&mut self) {
        match self {
            Self::Verbs(world, _) => _ = world.step(),
            Self::Shm => clock::step(),
        }
    }

    /// Lets enough time pass for a reactor to review its queues.
    pub fn tick(&mut self) {
        match self {
            Self::Verbs(world, _) => world.advance(std::time::Duration::from_millis(2)),
            Self::Shm => clock::tick(),
        }
    }

    /// A side's send work requests and doorbells so far.
    pub fn posts(&self, side: Side) -> (u64, u64) {
        let Self::Verbs(world, hosts) = self else { return (0, 0) };
        let activity = world.activity(hosts[side as usize]);
        (activity.send_requests, activity.doorbells)
    }

    pub fn connect(
        &mut self,
        client: &mut Ring,
        server: &mut Ring,
        count: usize,
    ) -> Result<Vec<Connection>> {
        let address = match self {
            Self::Verbs(_, [_, host]) => format!("rdma://{host}:7000"),
            // The last case's listener may not have gone yet.
            Self::Shm => format!("shm://verbring-instructions-{:x}", fastrand::u64(..)),
        };
        server.submit(Op::receive())?;
        server.submit(Op::listen(&address))?;
        let (mut connections, mut accepted) = (Vec::new(), 0);
        while connections.len() < count || accepted < count {
            self.step();
            if let Some(completion) = server.complete() {
                match completion.result? {
                    Event::Listening(_) => client.submit(Op::connect(&address))?,
                    Event::Incoming => server.submit(Op::accept(completion.connection))?,
                    _ => accepted += 1,
                }
            }
            if let Some(completion) = client.complete() {
                connections.push(completion.result.map(|_| completion.connection)?);
                if connections.len() < count {
                    client.submit(Op::connect(&address))?;
                }
            }
            // Valgrind runs one thread at a time, and shm's handshakes are other threads' work.
            std::thread::yield_now();
        }
        Ok(connections)
    }
}
