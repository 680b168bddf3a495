//! Other projects' benchmarks. Both print half a round trip, in microseconds.

use crate::Result;
use crate::figures::{Figures, Metric};
use crate::subject::{Setting, output};
use rustix::process::Signal;
use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};
use verbring_bench::Child;

const NANOS_PER_PRINTED: f64 = 2000.0;
/// ucx_perftest's "MB".
const MEBIBYTE: f64 = 1_048_576.0;

pub const SEND_LAT: &str = "-d rxe0 -x 1 -F -s 64 -n 1000";

/// A test of ucx_perftest.
#[derive(Clone, Copy, PartialEq)]
pub struct Ucx {
    pub transports: &'static str,
    pub device: &'static str,
    pub options: &'static str,
    /// Roughly, since it runs for a count and not for a time.
    pub per_second: f64,
}

impl Ucx {
    pub fn run(&self, setting: &Setting) -> Result<Figures> {
        let command = |cpu: usize, port: u16| {
            let mut command = Command::new("ucx_perftest");
            confine_ucx(&mut command, self.transports, self.device);
            command.args(["-c", &cpu.to_string(), "-p", &port.to_string()]);
            command
        };
        let count = |time: Duration| (self.per_second * time.as_secs_f64()).ceil().to_string();
        let (iterations, warmup) = (count(setting.time), count(setting.warmup()));
        let options = format!("-f -v -n {iterations} -w {warmup} {}", self.options);
        let printed = with_server(command, &options, setting)?;
        match figures(&printed, 8).as_deref() {
            Some(&[_, median, _, _, _, bandwidth, _, rate]) => Ok(Figures::from([
                (Metric::P50, median * NANOS_PER_PRINTED),
                (Metric::Bandwidth, bandwidth * MEBIBYTE),
                (Metric::Rate, rate),
            ])),
            _ => Err(format!("cannot read its output, {printed:?}").into()),
        }
    }
}

pub fn confine_ucx(command: &mut Command, transports: &str, device: &str) {
    command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", device);
    command.env("UCX_WARN_UNUSED_ENV_VARS", "n");
}

pub fn send_lat(setting: &Setting) -> Result<Figures> {
    let command = |cpu: usize, port: u16| {
        let mut command = Command::new("taskset");
        command.args(["-c", &cpu.to_string(), "ib_send_lat", "-p", &port.to_string()]);
        command.args(SEND_LAT.split(' '));
        command
    };
    let printed = with_server(command, "", setting)?;
    let figures =
        figures(&printed, 9).ok_or_else(|| format!("cannot read its output, {printed:?}"))?;
    let typical = figures[4];
    Ok(Figures::from([(Metric::P50, typical * NANOS_PER_PRINTED)]))
}

pub fn ucx_version() -> Option<String> {
    let printed =
        String::from_utf8(Command::new("ucx_info").arg("-v").output().ok()?.stdout).ok()?;
    let version = |word: &&str| word.starts_with(|first: char| first.is_ascii_digit());
    printed.split([' ', '=', '\n']).find(version).map(str::to_owned)
}

/// The last line that is `count` numbers.
fn figures(printed: &str, count: usize) -> Option<Vec<f64>> {
    let numbers = |line: &str| {
        let words = line.split([',', ' ', '\t']).filter(|word| !word.is_empty());
        words.map(|word| word.parse().ok()).collect::<Option<Vec<f64>>>()
    };
    printed.lines().rev().filter_map(numbers).find(|numbers| numbers.len() == count)
}

/// Starts a server on the second CPU, and returns what its client on the first prints.
fn with_server(
    command: impl Fn(usize, u16) -> Command,
    client_options: &str,
    setting: &Setting,
) -> Result<String> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut server = Child::start(&mut command(setting.cpus[1], port), Signal::KILL)?;
    let since = Instant::now();
    while !is_listening(port) {
        if server.process.try_wait()?.is_some() || since.elapsed() > setting.deadline() {
            return Err("its server did not come up".into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let mut client = command(setting.cpus[0], port);
    output(client.args(client_options.split_whitespace()).arg("127.0.0.1"), setting.deadline())
}

/// Connecting to find out would use up the server's one client.
fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let port = format!(":{port:04X}");
    let is_it = |socket: &str| {
        let fields: Vec<_> = socket.split_whitespace().collect();
        matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&port))
    };
    let mut tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(std::fs::read_to_string);
    tables.any(|table| table.lines().any(is_it))
}
