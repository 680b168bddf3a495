//! `verbring daemon`.

use crate::log_writer::LogWriter;
use crate::signals::Stops;
use crate::{Socket, print};
use clap::Args;
use std::backtrace::Backtrace;
use std::ffi::CString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io, panic, process};
use verbring::{Daemon, DaemonConfig, Result};
use verbring_cli::{Idle, units};

fn defaults() -> DaemonConfig {
    DaemonConfig::new("")
}

fn size_flag(bytes: usize) -> String {
    units::bytes(bytes as f64).replace(' ', "")
}

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    socket: Socket,
    /// A reactor on each of these CPUs, such as 2,4-7 [default: the last one that has none]
    #[arg(long, value_name = "LIST", value_parser = units::parse_cpus)]
    cpus: Option<Box<[usize]>>,
    /// Leave the reactors to the scheduler; --cpus then only counts them
    #[arg(long)]
    unpinned: bool,
    /// What a reactor does while it has no work
    #[arg(long, default_value = "adaptive")]
    idle: Idle,
    /// Admit this group's members, besides root and the daemon's own user
    #[arg(long, value_name = "NAME|ID", value_parser = parse_group)]
    group: Option<u32>,
    /// How long operations get to finish after SIGTERM, SIGINT or SIGHUP
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::parse_time)]
    drain: Duration,
    /// The least that is logged to standard error: off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: tracing::level_filters::LevelFilter,
    #[command(flatten)]
    quotas: Quotas,
}

#[derive(Args)]
#[command(next_help_heading = "Quotas")]
struct Quotas {
    /// The budget of all clients together [default: half of the host's memory; never more than the cgroup has room for]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    memory: Option<usize>,
    /// Clients at once
    #[arg(long, value_name = "N", value_parser = parse_quota, default_value_t = defaults().max_clients)]
    max_clients: usize,
    /// The most of the budget that one client may draw
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    #[arg(default_value = size_flag(defaults().client_memory))]
    client_memory: usize,
    /// The most memory of its own that one client may add
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    #[arg(default_value = size_flag(defaults().client_added_memory))]
    client_added_memory: usize,
    /// Rings of one client
    #[arg(long, value_name = "N", value_parser = parse_quota, default_value_t = defaults().client_rings)]
    client_rings: usize,
    /// Connections of one client
    #[arg(long, value_name = "N", value_parser = parse_quota, default_value_t = defaults().client_connections)]
    client_connections: usize,
    /// Allow huge pages, with which a client can kill the daemon
    #[arg(long)]
    trust_huge_pages: bool,
    /// Map clients' files and dmabufs, with which a client can kill the daemon
    #[arg(long)]
    trust_files: bool,
}

/// Its range is the daemon's to check.
fn parse_quota(text: &str) -> Result<usize, &'static str> {
    text.parse().or_else(|_| units::parse_count(text).map(|count| count as usize))
}

fn parse_group(text: &str) -> Result<u32, &'static str> {
    let by_name = CString::new(text).ok().and_then(|name| {
        // SAFETY: a valid string, and there is no other thread yet to overwrite the record.
        unsafe { libc::getgrnam(name.as_ptr()).as_ref() }.map(|group| group.gr_gid)
    });
    by_name.or(text.parse().ok()).ok_or("there is no such group; make it with `groupadd`")
}

impl Options {
    fn into_config(self) -> DaemonConfig {
        let (mut config, quotas) = (DaemonConfig::new(self.socket.path), self.quotas);
        config.reactors.cpus = self.cpus.unwrap_or_default().into();
        config.reactors.unpinned = self.unpinned;
        config.reactors.idle = self.idle.into();
        config.reactors.memory = quotas.memory;
        config.group = self.group;
        config.max_clients = quotas.max_clients;
        config.client_memory = quotas.client_memory;
        config.client_added_memory = quotas.client_added_memory;
        config.client_rings = quotas.client_rings;
        config.client_connections = quotas.client_connections;
        config.trust_huge_pages = quotas.trust_huge_pages;
        config.trust_files = quotas.trust_files;
        config
    }
}

pub(crate) fn run(options: Options) -> Result<()> {
    let log = tracing_subscriber::fmt().with_max_level(options.log).with_target(false);
    let writer = LogWriter::start()?;
    let [for_lines, for_panics] = [writer.clone(), writer.clone()];
    log.with_ansi(false).with_writer(move || for_lines.clone()).init();
    // A daemon that has lost a thread is better restarted than left limping.
    panic::set_hook(Box::new(move |panic| {
        for_panics.end_with(&format!("verbring: {panic}\n{}\n", Backtrace::force_capture()));
        process::abort();
    }));
    if let Err(error) = serve(options) {
        writer.end_with(&format!("verbring: {error}\n"));
        process::exit(1);
    }
    writer.end_with("");
    Ok(())
}

fn serve(options: Options) -> Result<()> {
    let stops = Stops::catch()?;
    let (drain, config) = (options.drain, options.into_config());
    let ready = format!("listening on {}\n", config.socket.display());
    let daemon = Daemon::start(config)?;
    // It serves whether or not anyone reads this.
    _ = print(&ready);
    if let Err(cause) = tell_systemd() {
        tracing::warn!(%cause, "cannot tell systemd that the daemon is ready");
    }
    let stopped = stops.wait();
    stopped.and(daemon.shutdown(drain))
}

fn tell_systemd() -> io::Result<()> {
    let Ok(socket) = env::var("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&socket),
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}
