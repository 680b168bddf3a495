//! The `verbring` command; see `verbring --help`.

mod daemon;
mod doctor;
mod log_writer;
mod show;
mod signals;
mod top;

use clap::{Args, Parser, Subcommand};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use verbring::{Daemon, ErrorKind, Result};
use verbring_cli::{Generate, cannot, print};

/// Runs verbring's daemon, looks inside it, and checks the host
#[derive(Parser)]
#[command(name = "verbring", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve other processes' rings, until SIGTERM, SIGINT or SIGHUP
    Daemon(daemon::Options),
    /// Show a daemon's reactors, clients and connections, live
    Top(top::Options),
    /// Print a daemon's counters
    Stats(StatsOptions),
    /// Check this host, and say how to mend what is amiss
    Doctor,
    #[command(flatten)]
    Generate(Generate),
}

#[derive(Args)]
struct Socket {
    /// The daemon's Unix socket
    #[arg(long = "socket", value_name = "PATH", env = "VERBRING_SOCKET", hide_env_values = true)]
    #[arg(default_value = "/run/verbring/verbring.sock")]
    path: PathBuf,
}

#[derive(Args)]
struct StatsOptions {
    #[command(flatten)]
    socket: Socket,
    /// One JSON object, on one line
    #[arg(long)]
    json: bool,
    /// Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

fn stats(options: &StatsOptions) -> Result<()> {
    let stats = Daemon::stats_at(&options.socket.path)?;
    print(&match options {
        StatsOptions { json: true, .. } => show::json(&stats),
        StatsOptions { prometheus: true, .. } => stats.to_prometheus(),
        _ => show::tables(&stats, None),
    })
}

fn main() -> ExitCode {
    signals::ignore_file_size_signal();
    let result = match verbring_cli::parse::<Cli>().command {
        Command::Daemon(options) => daemon::run(options),
        Command::Top(options) => top::run(&options),
        Command::Stats(options) => stats(&options),
        Command::Doctor => doctor::run(),
        Command::Generate(what) => print(&what.text::<Cli>()),
    };
    match result {
        Err(error) if error.kind() != ErrorKind::Closed => {
            _ = writeln!(io::stderr(), "verbring: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
