//! The three places that a client's reactor can be.

use crate::api::Client;
use crate::config::{Config, ContextConfig};
use crate::error::Result;
use crate::host::{Context, Runtime};
use std::path::PathBuf;

/// Who drives a client's reactor. The application's code is the same in every mode.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// A pinned thread of its own, on `Config::cpu`. For several clients or reactors, start a
    /// [`Runtime`].
    Thread,
    /// The client's own rings, whenever they submit, find no completion or wait: the lowest
    /// latency. One of them must do so well within `Config::keepalive`, and it is cheapest if
    /// they all belong to one thread. To drive several clients by hand, make a [`Context`].
    Embedded,
    /// The [`Daemon`](crate::Daemon) that listens at this socket. If it dies, operations fail
    /// with `Detached`, and the application can attach again.
    Daemon(PathBuf),
}

impl Client {
    /// Attaches to a reactor, sizing and faulting in the pool.
    pub fn attach(mode: Mode, config: Config) -> Result<Self> {
        let cpus = config.cpu.into_iter().collect();
        let Config { idle, unpinned, .. } = config;
        let context = ContextConfig { idle, cpus, unpinned, memory: None };
        match mode {
            Mode::Thread => Runtime::start(context)?.into_client(config),
            Mode::Embedded => Context::new(context)?.into_client(config),
            Mode::Daemon(socket) => crate::daemon::attach(&socket, config),
        }
    }
}
