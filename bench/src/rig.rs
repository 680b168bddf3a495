//! Everything that a measurement stands on: an attached client, pinned threads, and perhaps a
//! server and a daemon of its own.

use crate::case::{Case, name};
use crate::child::Child;
use crate::load::Session;
use crate::placement::{Mode, Placement};
use crate::security::Security;
use crate::tuning::Tuning;
use crate::{cannot, invalid, units};
use clap::Args;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use verbring::{Client, Config, LONGEST_HEADER, MAX_PATHS, Result};

/// The most that the bench's own server exposes for one case.
const MAX_EXPOSED: usize = 1 << 30;
/// Enough to register a pool and bring up many connections, even under emulation.
const HANDSHAKE_TIME: Duration = Duration::from_secs(120);

/// What a server must have room for.
#[derive(Args, Clone, Copy, Debug)]
pub(crate) struct Capacity {
    #[arg(long)]
    connections: usize,
    /// The bytes of all regions.
    #[arg(long)]
    exposed: usize,
}

impl Capacity {
    /// For a server that does not know its clients: what fits the fd limit, within reason.
    pub(crate) fn for_anyone() -> Self {
        let (fds_for_each, other_fds) = (2, 256);
        let fds = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        let connections = (fds.saturating_sub(other_fds) / fds_for_each).clamp(1, 2048) as usize;
        Self { connections, exposed: 96 << 20 }
    }

    fn for_case(case: &Case) -> Result<Self> {
        let exposed = case.region_size().next_multiple_of(4096) * case.connections;
        if exposed > MAX_EXPOSED {
            let [asked, limit] = [exposed, MAX_EXPOSED].map(|bytes| units::bytes(bytes as f64));
            return Err(invalid(format!(
                "the server would expose {asked}, over the limit of {limit}; lower --size, \
                 --depth or --connections"
            )));
        }
        // With --all-sizes, one case's connections and regions may linger into the next.
        Ok(Self { connections: case.connections + case.connections.min(256), exposed: 2 * exposed })
    }

    pub(crate) fn config(self) -> Config {
        let mut config = config_for("verbring-bench server", self.connections);
        config.send_bytes = config.send_bytes.max(self.exposed + 2 * config.max_message);
        // Each region takes a slot of a ring other than the one that serves.
        let rings = 1 + self.connections.div_ceil(config.ring_depth);
        config.max_rings = rings.clamp(config.max_rings, 128);
        (config.handshake_timeout, config.max_header) = (HANDSHAKE_TIME, LONGEST_HEADER);
        config
    }
}

/// The defaults, with room for this many connections.
fn config_for(name: &str, connections: usize) -> Config {
    let mut config = Config::default();
    config.name = name.to_owned();
    config.max_connections = config.max_connections.max(connections);
    config
}

fn client_config(case: &Case, has_own_server: bool) -> Config {
    // A connection with several paths counts as one more than it has.
    let each = if case.all_paths { 1 + MAX_PATHS } else { 1 };
    let mut config = config_for("verbring-bench", (each * case.connections).min(60_000));
    config.max_rings = config.max_rings.max(case.rings);
    config.max_header = config.max_header.max(case.header);
    // All connections come up at once.
    config.ring_depth = config.ring_depth.max(case.depth).max(case.connections);
    // Another server may be frozen, and has to be given up soon.
    let soon =
        case.patience().min(HANDSHAKE_TIME) + Duration::from_millis(250) * case.connections as u32;
    config.handshake_timeout = if has_own_server { soon.max(HANDSHAKE_TIME) } else { soon };
    config
}

/// Gives the thread back its affinity, which child processes inherit.
struct Pin(CpuSet);

impl Pin {
    fn to(cpu: usize) -> Result<Self> {
        let before = sched_getaffinity(None).map_err(cannot("read the CPU affinity"))?;
        verbring::pin_to_cpu(cpu).map(|()| Self(before))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        _ = sched_setaffinity(None, &self.0);
    }
}

/// While it lives, the thread that made it is pinned.
pub struct Rig {
    /// Attached in the chosen mode.
    pub client: Client,
    /// Where the server is; empty if there is none.
    pub address: String,
    /// The server, if it is the rig's own.
    pub server: Option<Child>,
    /// The daemon, if it is the rig's own.
    pub daemon: Option<Child>,
    /// How the client is attached.
    mode: verbring::Mode,
    pub(crate) placement: Placement,
    _pin: Pin,
}

impl Rig {
    /// For cases up to `largest`. If the placement has a server, `program` is started as one, to
    /// listen on `address`.
    pub(crate) fn for_client(
        program: &Path,
        placement: Placement,
        tuning: Tuning,
        security: &Security,
        address: &str,
        largest: &Case,
    ) -> Result<Self> {
        let capacity = placement.cpus.server.map(|_| Capacity::for_case(largest)).transpose()?;
        if largest.clients > 1 && placement.mode != Mode::Daemon {
            return Err(invalid("only a daemon has several clients; add --mode daemon"));
        }
        Self::new(
            program,
            placement,
            tuning,
            security,
            address,
            client_config(largest, capacity.is_some()),
            capacity,
        )
    }

    /// A session for the case, with all its rings and clients.
    pub fn open(&self, case: &Case) -> Result<Session> {
        let mut session = Session::open(&self.client, &self.address, case)?;
        for _ in 1..case.clients {
            let client = self.nop_client(case.rings)?;
            for _ in 0..case.rings {
                session.other_rings.push(client.ring()?);
            }
        }
        Ok(session)
    }

    /// One more client like the rig's, but with next to no pool, so that a thousand fit.
    pub fn nop_client(&self, rings: usize) -> Result<Client> {
        let mut config = self.client.config().clone();
        (config.max_message, config.send_bytes, config.receive_bytes) =
            (8 << 10, 16 << 10, 16 << 10);
        (config.max_connections, config.max_rings, config.small_buffers) = (1, rings, 2);
        Client::attach(self.mode.clone(), config)
    }

    pub(crate) fn new(
        program: &Path,
        mut placement: Placement,
        tuning: Tuning,
        security: &Security,
        address: &str,
        mut config: Config,
        own_server: Option<Capacity>,
    ) -> Result<Self> {
        tuning.apply_to(&mut config);
        security.apply_to(&mut config)?;
        raise_fd_limit();
        let mut daemon = None;
        if let (Mode::Daemon, Some(cpu)) = (placement.mode, placement.cpus.reactor) {
            let mut command = Command::new(program);
            command.args(["own-daemon", &cpu.to_string(), &name(placement.idle)]);
            // It has a socket to remove.
            let child = daemon.insert(Child::start(&mut command, Signal::TERM)?);
            placement.daemon = Some(PathBuf::from(child.address()?));
        }
        let start =
            |capacity| start_server(program, &placement, tuning, security, address, capacity);
        let mut server = own_server.map(start).transpose()?;
        let mode = match (&placement.daemon, placement.mode) {
            (Some(socket), _) => verbring::Mode::Daemon(socket.clone()),
            (None, Mode::Thread) => verbring::Mode::Thread,
            (None, _) => verbring::Mode::Embedded,
        };
        config.idle = placement.idle.into();
        config.cpu = placement.cpus.reactor.or(Some(placement.cpus.application));
        let client = Client::attach(mode.clone(), config)?;
        if placement.mode == Mode::Daemon && daemon.is_none() {
            placement.cpus.reactor = client.stats()?.reactors.first().and_then(|first| first.cpu);
        }
        let address = server.as_mut().map_or_else(|| Ok(address.to_owned()), Child::address)?;
        let _pin = Pin::to(placement.cpus.application)?;
        Ok(Self { client, address, server, daemon, mode, placement, _pin })
    }
}

fn start_server(
    program: &Path,
    placement: &Placement,
    tuning: Tuning,
    security: &Security,
    address: &str,
    capacity: Capacity,
) -> Result<Child> {
    let cpus = [placement.cpus.server, placement.cpus.server_reactor];
    let cpus: Vec<_> = cpus.iter().flatten().map(usize::to_string).collect();
    let mut command = Command::new(program);
    command.args(["own-server", address, "--cpus", &cpus.join(",")]);
    command.args(["--mode", &name(placement.mode), "--idle", &name(placement.idle)]);
    command.arg(format!("--connections={}", capacity.connections));
    command.arg(format!("--exposed={}", capacity.exposed));
    command.args(tuning.arguments()).args(security.arguments()?);
    if let Some(socket) = &placement.daemon {
        command.arg("--daemon").arg(socket);
    }
    Child::start(&mut command, Signal::KILL)
}

/// If the hard limit is too low too, attaching says so.
fn raise_fd_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
