//! The daemon's settings, and the quotas that it holds each client to.

use crate::config::{Config, ContextConfig, within};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::limits::SHRINK_POOL;
use std::path::PathBuf;

/// The settings of a [`Daemon`](super::Daemon). Start from [`Self::new`] and change fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DaemonConfig {
    /// Where it listens: a path of at most 107 bytes, in a directory that exists.
    pub socket: PathBuf,
    /// The reactors. Their `memory` is the budget of all clients; by default, half of the host's.
    /// Whatever it is, nothing is allocated that the process's cgroup has no room for.
    pub reactors: ContextConfig,
    /// The id of a group whose members may attach, besides root and the daemon's own user.
    pub group: Option<u32>,
    /// Clients at once, 1 to 16,384. Default 1,024.
    pub max_clients: usize,
    /// The largest [`Config::footprint`] of one client. Default 2 GiB.
    pub client_memory: usize,
    /// The most bytes that one client may have added with `Op::add_memory`. They are the client's
    /// own, and do not draw on the budget. Default 64 GiB.
    pub client_added_memory: usize,
    /// The largest `Config::max_rings`, 1 to 128. Default 128.
    pub client_rings: usize,
    /// The largest `Config::max_connections`, 1 to 60,000. Default 4,096.
    pub client_connections: usize,
    /// Lets clients have pools, and add memory, in huge pages. A client that punches a hole in
    /// those can kill the daemon with SIGBUS, so this is for trusted clients. Default off.
    pub trust_huge_pages: bool,
    /// Maps the files and dmabufs that clients add, which are otherwise copied through their pools. A
    /// client that cuts its file short can kill the daemon with SIGBUS, and a slow disk holds up a
    /// whole reactor, so this is for trusted clients. Default off.
    pub trust_files: bool,
}

impl DaemonConfig {
    /// The defaults, for a daemon that listens at `socket`.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
            reactors: ContextConfig::default(),
            group: None,
            max_clients: 1024,
            client_memory: 2 << 30,
            client_added_memory: 64 << 30,
            client_rings: 128,
            client_connections: 4096,
            trust_huge_pages: false,
            trust_files: false,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        within("`max_clients`", self.max_clients, 1..=16_384)?;
        within("`client_rings`", self.client_rings, 1..=128)?;
        within("`client_connections`", self.client_connections, 1..=60_000)
    }

    /// The settings that a client gets, if what it asks for is within the quotas.
    pub(super) fn grant(&self, asked: Config) -> Result<Config> {
        asked.check()?;
        quota("rings", asked.max_rings, self.client_rings, "lower `max_rings`", "rings")?;
        let (connections, remedy) = (asked.max_connections, "lower `max_connections`");
        quota("connections", connections, self.client_connections, remedy, "connections")?;
        quota("bytes", asked.footprint(), self.client_memory, SHRINK_POOL, "memory")?;
        Ok(Config { huge_pages: asked.huge_pages && self.trust_huge_pages, ..asked })
    }

    pub(super) fn check_added(&self, bytes: usize) -> Result<()> {
        quota("added bytes", bytes, self.client_added_memory, "remove some", "added-memory")
    }
}

fn quota(what: &str, asked: usize, most: usize, remedy: &str, flag: &str) -> Result<()> {
    if asked <= most {
        return Ok(());
    }
    let detail = format!(
        "the client needs {asked} {what}, and the daemon allows {most}; {remedy}, or raise its \
         `--client-{flag}`"
    );
    Err(Error::new(ErrorKind::LimitReached, detail))
}
