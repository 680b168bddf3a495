//! Which mode runs, and on which CPUs.

use crate::case::name;
use crate::{invalid, units};
use clap::{Args, ValueEnum};
use serde::Serialize;
use std::collections::BTreeSet;
use std::path::PathBuf;
use verbring::Result;
use verbring_cli::Idle;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    /// A pinned thread drives the reactor
    Thread,
    /// Another process does
    Daemon,
    /// The measuring thread does
    Embedded,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Placement")]
pub(crate) struct Wishes {
    /// Who drives the reactor [default: thread if there are CPUs enough, else embedded]
    #[arg(long)]
    mode: Option<Mode>,
    /// CPUs for the application, its reactor, its own server and that one's reactor, in that
    /// order; a short list starts over
    #[arg(long, value_name = "LIST", value_parser = units::parse_cpus)]
    cpus: Option<Box<[usize]>>,
    /// What threads do while they wait
    #[arg(long, default_value = "adaptive")]
    idle: Idle,
    /// The socket of a running daemon, instead of starting one; implies --mode daemon
    #[arg(long, value_name = "PATH")]
    daemon: Option<PathBuf>,
}

/// What has to be placed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sides {
    /// An application with no peer.
    Alone,
    Client,
    Server,
    /// A client and its own server.
    Both,
}

/// The CPU of each thread that the bench starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Cpus {
    pub application: usize,
    pub reactor: Option<usize>,
    pub server: Option<usize>,
    pub server_reactor: Option<usize>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Placement {
    pub mode: Mode,
    pub idle: Idle,
    pub cpus: Cpus,
    /// A daemon that is running already.
    #[serde(skip)]
    pub daemon: Option<PathBuf>,
    /// How many CPUs there were, if the mode was picked to fit them.
    #[serde(skip)]
    picked_for: Option<usize>,
}

/// No process is given an isolated CPU unless it names one.
fn is_isolated(cpu: usize) -> bool {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/isolated").unwrap_or_default();
    crate::units::parse_cpus(&list).is_ok_and(|isolated| isolated.contains(&cpu))
}

impl Wishes {
    pub(crate) fn place(&self, sides: Sides, allowed: &[usize]) -> Result<Placement> {
        let mut list = self.cpus.as_deref().unwrap_or(allowed).to_vec();
        if let Some(cpu) = list.iter().find(|cpu| !allowed.contains(cpu) && !is_isolated(**cpu)) {
            let remedy = format!("choose --cpus from {allowed:?}");
            return Err(invalid(format!("CPU {cpu} is outside this process's cpuset; {remedy}")));
        }
        // A client and a server that are started apart on one host keep out of each other's way.
        if sides == Sides::Server && self.cpus.is_none() {
            list.reverse();
        }
        let available = list.iter().collect::<BTreeSet<_>>().len();
        let needed = match sides {
            Sides::Alone => 1,
            Sides::Client | Sides::Server if self.cpus.is_some() => 2,
            _ => 4,
        };
        let mode = match (self.mode, &self.daemon) {
            (None | Some(Mode::Daemon), Some(_)) => Mode::Daemon,
            (Some(_), Some(_)) => return Err(invalid("--daemon needs --mode daemon; drop one")),
            (Some(mode), None) => mode,
            (None, None) if available >= needed => Mode::Thread,
            (None, None) => Mode::Embedded,
        };
        let mut turns = list.iter().copied().cycle();
        let mut next_if = |wanted: bool| if wanted { turns.next() } else { None };
        let cpus = Cpus {
            application: next_if(true).ok_or_else(|| invalid("cannot read the CPU affinity"))?,
            reactor: next_if(mode != Mode::Embedded && self.daemon.is_none()),
            server: next_if(sides == Sides::Both),
            server_reactor: next_if(sides == Sides::Both && mode == Mode::Thread),
        };
        let is_picked = self.mode.is_none() && self.daemon.is_none() && sides != Sides::Alone;
        let picked_for = is_picked.then_some(available);
        Ok(Placement { mode, idle: self.idle, cpus, daemon: self.daemon.clone(), picked_for })
    }
}

impl Placement {
    pub(crate) fn describe_mode(&self) -> String {
        let why = match self.picked_for {
            Some(1) => " (picked to fit 1 CPU)".to_owned(),
            Some(cpus) => format!(" (picked to fit {cpus} CPUs)"),
            None => String::new(),
        };
        format!("{}{why}, idle {}", name(self.mode), name(self.idle))
    }

    pub(crate) fn describe_pinning(&self) -> String {
        let Cpus { application, reactor, server, server_reactor } = self.cpus;
        let threads = [
            ("application", Some(application)),
            (if self.mode == Mode::Daemon { "daemon" } else { "reactor" }, reactor),
            ("server", server),
            ("its reactor", server_reactor),
        ];
        let pinned = threads.iter().filter_map(|&(thread, cpu)| Some((thread, cpu?)));
        let used = pinned.clone().map(|(_, cpu)| cpu).collect::<BTreeSet<_>>().len();
        let places: Vec<_> = pinned.map(|(thread, cpu)| format!("{thread} on CPU {cpu}")).collect();
        let crowding = if used < places.len() { " (threads share CPUs)" } else { "" };
        places.join(", ") + crowding
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(mode: Option<Mode>, sides: Sides, allowed: &[usize]) -> (Mode, Vec<usize>) {
        let wishes = Wishes { mode, cpus: None, idle: Idle::Adaptive, daemon: None };
        let Placement { mode, cpus, .. } = wishes.place(sides, allowed).unwrap();
        let cpus = [Some(cpus.application), cpus.reactor, cpus.server, cpus.server_reactor];
        (mode, cpus.into_iter().flatten().collect())
    }

    #[test]
    fn the_mode_fits_the_cpus() {
        assert_eq!(place(None, Sides::Both, &[4, 5]), (Mode::Embedded, vec![4, 5]));
        assert_eq!(place(None, Sides::Both, &[0, 1, 2, 3, 4]), (Mode::Thread, vec![0, 1, 2, 3]));
        assert_eq!(place(None, Sides::Alone, &[0, 1]), (Mode::Thread, vec![0, 1]));
        assert_eq!(place(Some(Mode::Thread), Sides::Both, &[0, 1]).1, [0, 1, 0, 1]);
    }

    #[test]
    fn a_server_and_a_client_start_from_opposite_ends() {
        assert_eq!(place(None, Sides::Client, &[0, 1, 2, 3]).1, [0, 1]);
        assert_eq!(place(None, Sides::Server, &[0, 1, 2, 3]).1, [3, 2]);
    }
}
