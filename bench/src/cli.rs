//! The command line.

use crate::case::{BodyKind, Case, Length, Operation, Order, name};
use crate::output::Files;
use crate::placement::{Sides, Wishes};
use crate::rig::{Capacity, Rig};
use crate::security::Security;
use crate::tuning::Tuning;
use crate::{commands, invalid, units};
use clap::{Parser, Subcommand, ValueEnum};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use verbring::{Config, LONGEST_HEADER, Result};
use verbring_cli::{Generate, Idle, one_line};

/// Well within the time after which a silent server is given up.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// Each takes a slot of the server's ring, for a receive of its own.
const MAX_PLACING: u16 = 2048;

/// Measures verbring's latency and throughput. With no command, it takes a short tour against a
/// server of its own.
#[derive(Parser)]
#[command(name = "verbring-bench", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Answers `run` from other processes or hosts, until SIGINT or SIGTERM
    Serve(Serve),
    /// Measures one case
    Run(Box<Run>),
    #[command(hide = true)]
    OwnServer {
        #[command(flatten)]
        serve: Serve,
        #[command(flatten)]
        capacity: Capacity,
    },
    #[command(hide = true)]
    OwnDaemon { cpu: usize, idle: Idle },
    #[command(flatten)]
    Generate(Generate),
}

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// shm://name, tcp://host:port, rdma://host:port, or a list of them
    pub address: String,
    #[command(flatten)]
    pub wishes: Wishes,
    #[command(flatten)]
    pub tuning: Tuning,
    #[command(flatten)]
    pub security: Security,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Transport {
    Rdma,
    Shm,
    Tcp,
}

/// Measures one case
#[derive(Parser, Debug)]
#[command(no_binary_name = true)]
pub struct Run {
    /// Where `verbring-bench serve` listens [default: a server of its own]
    #[arg(conflicts_with_all = ["transport", "bind"])]
    address: Option<String>,
    /// Each connection uses all of ADDRESS's list at once; an entry that ends in +standby is a spare
    #[arg(long, requires = "address")]
    all_paths: bool,
    /// For its own server [default: shm; with --bind, rdma if there is a device, else tcp; with TLS, tcp]
    #[arg(long)]
    transport: Option<Transport>,
    /// The address of its own server; rdma needs one [default for tcp: 127.0.0.1]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    /// What to measure
    #[arg(long, default_value = "call")]
    op: Operation,
    /// The payload, up to 16M; k and M are binary [default: 64]
    #[arg(short, long, value_name = "N", value_parser = units::parse_size)]
    size: Option<usize>,
    /// The payload of a call's reply [default: --size]
    #[arg(long, value_name = "N", value_parser = units::parse_size)]
    reply_size: Option<usize>,
    /// Gives each call a header of up to 256 bytes, which its reply echoes; payloads go in bodies
    #[arg(long, visible_alias = "header", value_name = "N")]
    #[arg(value_parser = units::size_in::<u16>(1..=LONGEST_HEADER as u64))]
    header_size: Option<u16>,
    /// Where both sides keep their payloads
    #[arg(long, value_name = "WHERE", default_value = "pool")]
    body: BodyKind,
    /// Receivers see a payload of over 8k first, and then place it where --body says
    #[arg(long)]
    place: bool,
    /// Operations in flight, over all connections [default: 1; with --rate, at most 128]
    #[arg(short = 'q', long, value_name = "N", value_parser = units::count_in::<u16>(1..=32_768))]
    depth: Option<u16>,
    /// Operations take them as --order says
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = units::count_in::<u16>(1..=30_000))]
    connections: u16,
    /// How operations choose among the connections
    #[arg(long, default_value = "turn")]
    order: Order,
    /// Nops take this many rings of each client in turn
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = units::count_in::<u8>(1..=128))]
    rings: u8,
    /// Nops take this many clients of the daemon in turn
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = units::count_in::<u16>(1..=1000))]
    clients: u16,
    /// The server holds each reply back for this long, up to 1s, and spins meanwhile
    #[arg(long, value_name = "T", value_parser = units::parse_time)]
    delay: Option<Duration>,
    /// A case for each power of two, from 1 to --size or 16M
    #[arg(short, long)]
    all_sizes: bool,
    /// How long each case runs [default: 3s; with --all-sizes, 500ms]
    #[arg(short = 'D', long, value_name = "T", value_parser = units::parse_span)]
    duration: Option<Duration>,
    /// How many operations each case has
    #[arg(short = 'n', long, value_name = "N", value_parser = units::parse_count)]
    #[arg(conflicts_with = "duration")]
    iters: Option<u64>,
    /// How long each case runs unmeasured first
    #[arg(long, value_name = "T", default_value = "100ms", value_parser = units::parse_time)]
    warmup: Duration,
    /// Operations a second, in an open loop: latency counts from the scheduled start
    #[arg(long, value_name = "N", value_parser = units::parse_rate)]
    rate: Option<f64>,
    /// Each operation's deadline
    #[arg(long, value_name = "T", value_parser = units::parse_span)]
    timeout: Option<Duration>,
    /// Checks every byte
    #[arg(long)]
    verify: bool,
    /// Neither writes nor reads payloads, like ucx_perftest
    #[arg(long, conflicts_with = "verify")]
    untouched: bool,
    /// Splits latency into submission ring, in flight, and completion ring
    #[arg(long)]
    breakdown: bool,
    /// Prints one JSON object a case
    #[arg(long, help_heading = "Output")]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) files: Files,
    #[command(flatten)]
    wishes: Wishes,
    #[command(flatten)]
    pub(crate) tuning: Tuning,
    #[command(flatten)]
    security: Security,
}

impl Run {
    /// Reads options as they follow `run`, split at spaces.
    pub fn from_options(options: &str) -> Result<Self> {
        verbring_cli::parse_from(options.split_whitespace()).map_err(|error| one_line(&error))
    }

    /// At least one, from the smallest to the largest.
    pub fn cases(&self) -> Result<Vec<Case>> {
        let limit = Config::default().max_message;
        if let Some(size) = self.size.max(self.reply_size).filter(|&size| size > limit) {
            let remedy = format!("choose a size of at most {}", units::bytes(limit as f64));
            return Err(invalid(format!("{size} bytes is over the limit of a message; {remedy}")));
        }
        self.check_fit()?;
        let sizes = match (self.op.fixed_size(), self.all_sizes) {
            (Some(size), false) => vec![size],
            (Some(_), true) => {
                return Err(invalid(format!("{} has one size; drop --all-sizes", name(self.op))));
            }
            (None, false) => vec![self.size.unwrap_or(64)],
            (None, true) => {
                (0..=self.size.unwrap_or(limit).max(1).ilog2()).map(|power| 1 << power).collect()
            }
        };
        Ok(sizes.into_iter().map(|size| self.case(size)).collect())
    }

    /// Refuses options that the operation has no use for.
    fn check_fit(&self) -> Result<()> {
        let options = [
            (self.reply_size.is_some(), "--reply-size", Operation::Call, "has a reply"),
            (self.header_size.is_some(), "--header-size", Operation::Call, "has a header to echo"),
            (self.delay.is_some(), "--delay", Operation::Call, "has a reply"),
            (self.rings > 1, "--rings", Operation::Nop, "takes several rings"),
            (self.clients > 1, "--clients", Operation::Nop, "takes several clients"),
        ];
        for (is_given, option, op, why) in options {
            if is_given && self.op != op {
                let op = name(op);
                return Err(invalid(format!("only a {op} {why}; drop {option}, or use --op {op}")));
            }
        }
        if self.op == Operation::Nop && self.order != Order::Turn {
            return Err(invalid("a nop has no connections to choose among; drop --order"));
        }
        if self.body != BodyKind::Pool && self.op.fixed_size().is_some() {
            return Err(invalid(format!("{} has no body; drop --body", name(self.op))));
        }
        if self.place && !matches!(self.op, Operation::Call | Operation::Send) {
            return Err(invalid("only calls and one-way messages are placed; drop --place"));
        }
        if self.place && self.body == BodyKind::Copied {
            return Err(invalid("a payload that is placed needs no copy; use --body heap"));
        }
        if self.place && self.connections > MAX_PLACING {
            return Err(invalid(format!(
                "--place takes at most {MAX_PLACING} connections; lower --connections"
            )));
        }
        if self.delay > Some(MAX_DELAY) {
            return Err(invalid("a server that slow seems hung; choose a --delay of at most 1s"));
        }
        Ok(())
    }

    fn case(&self, size: usize) -> Case {
        let usual_time = Duration::from_millis(if self.all_sizes { 500 } else { 3000 });
        let time = Length::Time(self.duration.unwrap_or(usual_time));
        Case {
            op: self.op,
            size,
            reply_size: if self.op == Operation::Call {
                self.reply_size.unwrap_or(size)
            } else {
                0
            },
            depth: self.depth.unwrap_or(if self.rate.is_some() { 128 } else { 1 }).into(),
            connections: if self.op == Operation::Nop { 0 } else { self.connections.into() },
            header: self.header_size.map_or(0, usize::from),
            body: self.body,
            place: self.place,
            all_paths: self.all_paths,
            order: self.order,
            clients: self.clients.into(),
            rings: self.rings.into(),
            delay: self.delay.unwrap_or_default(),
            untouched: self.untouched,
            length: self.iters.map_or(time, Length::Count),
            warmup: self.warmup,
            rate: self.rate,
            timeout: self.timeout,
            verify: self.verify,
            breakdown: self.breakdown,
        }
    }

    /// What the cases need. Its own server and daemon are `program`, which is `verbring-bench`.
    pub fn rig(&self, program: &Path) -> Result<Rig> {
        let (sides, address) = match &self.address {
            _ if self.op == Operation::Nop => (Sides::Alone, String::new()),
            Some(address) => (Sides::Client, address.clone()),
            None => (Sides::Both, self.own_address()?),
        };
        let placement = self.wishes.place(sides, &verbring::allowed_cpus())?;
        let largest = self.cases()?.pop().expect("there is a case");
        Rig::for_client(program, placement, self.tuning, &self.security, &address, &largest)
    }

    /// It listens beyond this host only on an address that the user named.
    fn own_address(&self) -> Result<String> {
        let transport = self.transport.unwrap_or(match self.bind {
            _ if self.security.wants_tls() => Transport::Tcp,
            None => Transport::Shm,
            Some(ip) if has_rdma_device() && !ip.is_loopback() => Transport::Rdma,
            Some(_) => Transport::Tcp,
        });
        let any_port = SocketAddr::new(self.bind.unwrap_or(Ipv4Addr::LOCALHOST.into()), 0);
        match (transport, self.bind) {
            (Transport::Shm, None) => {
                // Containers that share a network namespace can have the same process ids.
                let nonce = crate::load::nonce() as u32;
                Ok(format!("shm://verbring-bench-{}-{nonce:x}", std::process::id()))
            }
            (Transport::Shm, Some(_)) => Err(invalid("shm has no IP address; drop --bind")),
            (Transport::Rdma, _) if !has_rdma_device() => Err(invalid(
                "this host has no RDMA device; use --transport shm or tcp, or run `verbring doctor`",
            )),
            (Transport::Rdma, None) => {
                Err(invalid("rdma needs an address; add --bind with an IP of the RDMA interface"))
            }
            _ => Ok(format!("{}://{any_port}", name(transport))),
        }
    }
}

pub(crate) fn has_rdma_device() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// The whole program.
pub fn main() -> ExitCode {
    let command = verbring_cli::parse::<Cli>().command;
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    log.without_time().with_ansi(false).with_writer(io::stderr).log_internal_errors(false).init();
    let is_child = matches!(command, Some(Command::OwnServer { .. } | Command::OwnDaemon { .. }));
    let is_invalid = matches!(&command, Some(Command::Run(run)) if run.cases().is_err());
    let result = match command {
        None => commands::tour(),
        Some(Command::Run(run)) => commands::run(&run),
        Some(Command::Serve(serve)) => commands::serve(&serve, None),
        Some(Command::OwnServer { serve, capacity }) => commands::serve(&serve, Some(capacity)),
        Some(Command::OwnDaemon { cpu, idle }) => commands::daemon(cpu, idle),
        Some(Command::Generate(what)) => verbring_cli::print(&what.text::<Cli>()),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // The parent reads a child's output, and reports the error as its own.
    _ = match is_child {
        true => writeln!(io::stdout(), "{error}"),
        false => writeln!(io::stderr(), "verbring-bench: {error}"),
    };
    ExitCode::from(if is_invalid { 2 } else { 1 })
}
