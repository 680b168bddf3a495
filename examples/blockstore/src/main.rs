//! The `verbring-blockstore` command.

use anyhow::{Result, ensure};
use clap::{Args, Parser};
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use verbring::Secret;
use verbring_blockstore::{disk, nbd, node};

/// A replicated virtual disk, served over NBD. It is an example of verbring: it has no membership
/// or rebalancing, and one gateway to a disk.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Keep objects as files, for any number of disks
    Node {
        /// shm://NAME, tcp://HOST:PORT or rdma://HOST:PORT, or several with commas between
        #[arg(long, value_name = "ADDRESS")]
        listen: String,
        /// Where the objects live; a missing or empty directory becomes a new node
        #[arg(long)]
        dir: PathBuf,
        /// The connections that it takes at once: one for each disk that is being served
        #[arg(long, value_name = "COUNT", default_value_t = 256)]
        max_connections: usize,
        #[command(flatten)]
        access: AccessFlags,
    },
    /// Serve one disk over NBD
    Nbd {
        #[command(flatten)]
        disk: DiskFlags,
        /// The Unix socket to serve on
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
        /// Create the disk if no node has it; leave this out once the disk exists
        #[arg(long, requires = "size")]
        create: bool,
    },
    /// Check every copy of a disk that is not being served, and repair those that are bad
    Scrub {
        #[command(flatten)]
        disk: DiskFlags,
        /// Go on although a gateway has not closed the disk; if that one is alive, its requests fail from now on
        #[arg(long)]
        take_over: bool,
    },
}

#[derive(Args)]
struct AccessFlags {
    /// Serve only gateways that know the secret in this file; make it with `openssl rand -hex 32`
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Accept this secret too, while the first is being changed
    #[arg(long, value_name = "FILE", requires = "secret_file")]
    second_secret_file: Option<PathBuf>,
    /// Listen beyond this host with no secret: whoever reaches the node can overwrite its disks
    #[arg(long)]
    trust_network: bool,
}

impl AccessFlags {
    /// The first secret and the second, if they are enough for these addresses.
    fn secrets(self, listen: &str) -> Result<[Option<Secret>; 2]> {
        ensure!(
            self.secret_file.is_some() || self.trust_network || verbring::stays_on_host(listen)?,
            "whoever reaches {listen:?} could overwrite the disks; give the nodes and the gateway \
             a --secret-file, or pass --trust-network"
        );
        Ok([read_secret(self.secret_file)?, read_secret(self.second_secret_file)?])
    }
}

fn read_secret(file: Option<PathBuf>) -> Result<Option<Secret>> {
    Ok(file.map(Secret::from_file).transpose()?)
}

#[derive(Args)]
struct DiskFlags {
    /// One address for each node, in any order; 32 at most
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', required = true)]
    nodes: Vec<String>,
    /// How many nodes hold each object [default: 3 for a new disk]
    #[arg(long)]
    copies: Option<usize>,
    /// The disk's name: ASCII letters, digits, '.', '_' and '-'
    #[arg(long, value_name = "NAME")]
    disk: String,
    /// The disk's size, such as 512M or 1G; the units are binary
    #[arg(long, value_parser = parse_size)]
    size: Option<u64>,
    /// How long to wait for a node before a request fails with EIO, such as 500ms or 30s
    #[arg(long, value_parser = parse_time, default_value = "30s")]
    timeout: Duration,
    /// Go on with half of the nodes or fewer, at the risk that their data is out of date
    #[arg(long)]
    trust_survivors: bool,
    /// The secret that the nodes have
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
}

impl DiskFlags {
    fn options(self, create: bool, take_over: bool) -> Result<disk::Options> {
        let Self { mut nodes, copies, disk: name, size, timeout, trust_survivors, secret_file } =
            self;
        let secret = read_secret(secret_file)?;
        // A comma may end the list.
        nodes.pop_if(|last| last.trim().is_empty());
        Ok(disk::Options {
            name,
            size,
            nodes,
            copies,
            timeout,
            create,
            take_over,
            trust_survivors,
            secret,
        })
    }
}

fn scrub(flags: DiskFlags, take_over: bool) -> Result<()> {
    let findings = disk::scrub(&flags.options(false, take_over)?)?;
    writeln!(stdout(), "scrubbed: {findings}")?;
    ensure!(findings.lost == 0, "some blocks have no good copy; write the bytes named above again");
    ensure!(findings.is_clean(), "the scrub is unfinished; see to the nodes named above");
    Ok(())
}

/// The libraries skip such a gap, and would read `1 5G` as 15G.
fn has_gap_in_number(text: &str) -> bool {
    let is_numeric = |letter: char| !letter.is_alphabetic();
    let mut pairs = text.split_whitespace().zip(text.split_whitespace().skip(1));
    pairs.any(|(left, right)| left.ends_with(is_numeric) && right.starts_with(is_numeric))
}

fn parse_size(text: &str) -> Result<u64, String> {
    if has_gap_in_number(text) {
        return Err("there is a gap in the number; write a size such as 512M or 1.5G".into());
    }
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    let size = size.map_err(|error| format!("{error}; write a size such as 512M or 1G"))?;
    // 1.1G is no whole number of bytes either, and qemu cannot write a last sector that is short.
    Ok(size.checked_next_multiple_of(disk::SECTOR).filter(|_| text.contains('.')).unwrap_or(size))
}

fn parse_time(text: &str) -> Result<Duration, String> {
    if has_gap_in_number(text) {
        return Err("there is a gap in the number; write a time such as 500ms or 30s".into());
    }
    // The library refuses `5S`, and reads `5M` as five months.
    let text = text.to_ascii_lowercase();
    let time = humantime::parse_duration(&text);
    time.or_else(|_| humantime::parse_duration(&format!("{text}s")))
        .map_err(|_| "write a time such as 500ms or 30s".into())
}

fn main() -> ExitCode {
    let command = Command::parse();
    let log = tracing_subscriber::fmt().with_writer(stderr);
    // A full disk or a closed pipe must cost only the lines.
    log.with_target(false).with_ansi(false).log_internal_errors(false).init();
    // It is for gateways, but is often sent by the program's name.
    signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::default())
        .expect("it can be caught");
    let announce = |address: &str| _ = writeln!(stdout(), "listening on {address}");
    let result = match command {
        Command::Node { listen, dir, max_connections, access } => access
            .secrets(&listen)
            .and_then(|secrets| node::serve(&listen, &dir, max_connections, secrets, announce)),
        Command::Nbd { disk, socket, create } => {
            disk.options(create, true).and_then(|disk| nbd::serve(&disk, &socket, announce))
        }
        Command::Scrub { disk, take_over } => scrub(disk, take_over),
    };
    if let Err(error) = &result {
        _ = writeln!(stderr(), "verbring-blockstore: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_read_as_people_type_them() {
        for text in ["1.5G", "1.5 gib", " 1536M ", "1_536mb"] {
            assert_eq!(parse_size(text), Ok(3 << 29), "{text}");
        }
        assert_eq!([parse_size("1.1G"), parse_size("1001")], [Ok(1_181_116_416), Ok(1001)]);
        for text in ["90", "90S", "90000MS", "1M 30S", "90 Sec"] {
            assert_eq!(parse_time(text), Ok(Duration::from_secs(90)), "{text}");
        }
    }

    #[test]
    fn a_number_that_is_broken_up_is_refused() {
        for number in ["1 5", "1\t5", "1\u{a0}5", "1. 5", "1 .5", "1,5", "1 000"] {
            assert!(parse_size(&format!("{number}G")).is_err(), "{number}");
            assert!(parse_time(&format!("{number}s")).is_err(), "{number}");
        }
    }
}
