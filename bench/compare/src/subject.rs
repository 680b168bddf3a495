//! The things that are measured. Each run is a fresh process.

use crate::Result;
use crate::credentials::Credentials;
use crate::figures::{Figures, Metric};
use crate::peers::{self, Ucx};
use crate::shaped;
use crate::storage::Load;
use rustix::process::Signal;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use verbring_bench::Child;

/// Time for a run to start up and end, even in a guest.
const SLACK: Duration = Duration::from_secs(180);

/// What all runs have in common.
pub struct Setting {
    /// The `verbring-bench` beside this program.
    pub bench: PathBuf,
    pub cpus: [usize; 2],
    pub time: Duration,
}

impl Setting {
    pub fn new(time: Duration) -> Result<Self> {
        let cpus = verbring::allowed_cpus().first_chunk().copied();
        let cpus = cpus.ok_or("the comparison needs two CPUs; allow it more")?;
        Ok(Self { bench: std::env::current_exe()?.with_file_name("verbring-bench"), cpus, time })
    }

    pub fn warmup(&self) -> Duration {
        self.time / 5
    }

    pub fn deadline(&self) -> Duration {
        10 * self.time + SLACK
    }

    /// `options` for `verbring-bench run`, with this setting's added.
    pub fn options(&self, options: &str) -> String {
        let [time, warmup] = [self.time, self.warmup()].map(|time| time.as_secs_f64());
        let length = if options.contains("-n ") { String::new() } else { format!("-D {time}") };
        format!("{options} {length} --warmup {warmup} --cpus {},{}", self.cpus[0], self.cpus[1])
    }
}

#[derive(Clone, PartialEq)]
pub enum Subject {
    /// `verbring-bench run` with these options.
    Bench(String),
    /// The same, with credentials.
    Secured(String, Credentials),
    /// This program with these arguments: a limit or a probe.
    Own(String),
    /// `verbring-bench run` with each of these options in turn, over rate-limited paths.
    Shaped(Vec<String>),
    Ucx(Ucx),
    /// The storage load on UCX.
    UcxLoad(Load),
    SendLat,
    /// A run of its own for a control.
    Again(Box<Subject>),
}

impl Subject {
    pub fn run(&self, setting: &Setting) -> Result<Figures> {
        match self {
            Self::Bench(options) => bench(options, Path::new("."), setting),
            Self::Secured(options, credentials) => {
                let folder = tempfile::tempdir()?;
                credentials.write_to(folder.path(), setting.deadline())?;
                bench(&format!("{options} {}", credentials.options()), folder.path(), setting)
            }
            Self::Own(arguments) => {
                let mut command = Command::new(std::env::current_exe()?);
                command.args(["--time", &setting.time.as_secs_f64().to_string()]);
                let printed = output(command.args(arguments.split(' ')), setting.deadline())?;
                Ok(serde_json::from_str(&printed)?)
            }
            Self::Shaped(runs) => shaped::run(runs, setting),
            Self::Ucx(ucx) => ucx.run(setting),
            Self::UcxLoad(load) => load.run_on_ucx(setting),
            Self::SendLat => peers::send_lat(setting),
            Self::Again(subject) => subject.run(setting),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bench(options) => write!(out, "verbring-bench run {options}"),
            Self::Secured(options, credentials) => {
                write!(out, "verbring-bench run {options} {}", credentials.options())
            }
            Self::Own(arguments) => write!(out, "compare {arguments}"),
            Self::Shaped(runs) => {
                write!(out, "under tc: verbring-bench run {}", runs.join(", plus "))
            }
            Self::Ucx(ucx) => {
                write!(out, "UCX_TLS={} ucx_perftest {}", ucx.transports, ucx.options)
            }
            Self::UcxLoad(load) => {
                write!(out, "UCX_TLS={} ucx-load {}", load.ucx_transports(), load.ucx_arguments())
            }
            Self::SendLat => write!(out, "ib_send_lat {}", peers::SEND_LAT),
            Self::Again(subject) => subject.fmt(out),
        }
    }
}

fn bench(options: &str, folder: &Path, setting: &Setting) -> Result<Figures> {
    let mut command = Command::new(&setting.bench);
    command
        .current_dir(folder)
        .args(["run", "--json"])
        .args(setting.options(options).split_whitespace());
    let report: serde_json::Value =
        serde_json::from_str(&output(&mut command, setting.deadline())?)?;
    let keys = [
        (Metric::P50, "/latency_ns/p50"),
        (Metric::P99, "/latency_ns/p99"),
        (Metric::Rate, "/ops_per_s"),
        (Metric::Bandwidth, "/bytes_per_s"),
        (Metric::SetUp, "/connect_ns"),
    ];
    let figure = |(metric, key)| Some((metric, report.pointer(key)?.as_f64()?));
    Ok(keys.into_iter().filter_map(figure).collect())
}

/// What a command prints, if it succeeds in time.
pub fn output(command: &mut Command, deadline: Duration) -> Result<String> {
    let mut child = Child::start(command, Signal::TERM)?;
    let pipe = child.process.stdout.take().expect("it is a pipe");
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(std::io::read_to_string(pipe)));
    let printed = receiver.recv_timeout(deadline).map_err(|_| "it did not end in time")??;
    let status = child.process.wait()?;
    if !status.success() {
        eprint!("{printed}");
        return Err(format!("it ended with {status}").into());
    }
    Ok(printed)
}
