//! What a program pays for Tokio, and for starting at all. Its server is a plain ring on default settings.

use crate::Result;
use crate::figures::{Figures, Metric};
use crate::probes::resident_bytes;
use crate::subject::Setting;
use clap::ValueEnum;
use rustix::process::Signal;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::time::Instant;
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use verbring::nonblocking::{Channel, SharedRing};
use verbring::{Client, Completion, Config, Connection, Event, Mode, Op, Ring};
use verbring_bench::Child;

const HEADER: [u8; 64] = [7; 64];
/// The calls of each place in flight between two readings of the clock.
const LAP: usize = 256;

#[derive(Clone, Copy, ValueEnum)]
pub enum Through {
    Ring,
    /// A channel, with a task for each call in flight, on the current-thread scheduler
    Tokio,
    /// The same on the multi-thread scheduler, with one worker
    TokioWorker,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Preset {
    Default,
    Small,
}

pub fn echo(address: &str, setting: &Setting) -> Result<Figures> {
    verbring::pin_to_cpu(setting.cpus[1])?;
    let mut ring = Client::attach(Mode::Embedded, Config::default())?.ring()?;
    ring.submit(Op::listen(address)).map_err(|refused| refused.error)?;
    let Event::Listening(address) = ring.wait()?.result? else { return Err("no listener".into()) };
    println!("{address}");
    let mut done = Completion::default();
    let mut pushed = ring.push(Op::receive());
    while pushed.is_ok() && ring.wait_into(&mut done, None) {
        pushed = match done.result {
            Ok(Event::Request(request)) => ring.push(Op::reply(request).header(&done.header)),
            Ok(Event::Incoming) => ring.push(Op::accept(done.connection)),
            _ => Ok(()),
        };
    }
    Err("the echo server's reactor has stopped".into())
}

fn start_echo(transport: &str) -> Result<(Child, String)> {
    let address = match transport {
        "shm" => format!("shm://verbring-compare-{}", std::process::id()),
        _ => format!("{transport}://127.0.0.1:0"),
    };
    let mut command = Command::new(std::env::current_exe()?);
    let mut server = Child::start(command.args(["probe", "echo", &address]), Signal::TERM)?;
    let output = server.process.stdout.take().expect("it is a pipe");
    let address =
        BufReader::new(output).lines().next().ok_or("the echo server did not start")??;
    Ok((server, address))
}

fn run(ring: &mut Ring, op: Op<'_>) -> verbring::Result<Completion> {
    ring.submit(op)?;
    let done = ring.wait()?;
    done.result.as_ref().map_err(Clone::clone)?;
    Ok(done)
}

pub fn start(transport: &str, preset: Preset) -> Result<Figures> {
    let (_server, address) = start_echo(transport)?;
    let started = Instant::now();
    let config = match preset {
        Preset::Default => Config::default(),
        Preset::Small => Config::small(),
    };
    let mut ring = Client::attach(Mode::Thread, config)?.ring()?;
    let connection = run(&mut ring, Op::connect(&address))?.connection;
    let body = ring.pool().copy(&HEADER)?;
    run(&mut ring, Op::call(connection).header(&HEADER).body(body))?;
    let time = started.elapsed().as_nanos() as f64;
    Ok([(Metric::SetUp, time), (Metric::Memory, resident_bytes(std::process::id())?)].into())
}

pub fn calls(through: Through, depth: usize, setting: &Setting) -> Result<Figures> {
    let (_server, address) = start_echo("shm")?;
    verbring::pin_to_cpu(setting.cpus[0])?;
    let client = Client::attach(Mode::Embedded, Config::default())?;
    let runtime = match through {
        Through::Ring => {
            let mut ring = client.ring()?;
            let connection = run(&mut ring, Op::connect(&address))?.connection;
            return time_laps(depth, setting, || Ok(ring_lap(&mut ring, connection, depth)?));
        }
        Through::Tokio => Builder::new_current_thread().enable_io().build()?,
        Through::TokioWorker => {
            Builder::new_multi_thread().worker_threads(1).enable_io().build()?
        }
    };
    let channel = Channel::new(&runtime.block_on(async { SharedRing::new(&client) })?, &address);
    let lap = || runtime.block_on(runtime.spawn(tokio_lap(channel.clone(), depth)));
    time_laps(depth, setting, || Ok(lap()??))
}

/// Each lap gives the nanoseconds that it took.
fn time_laps(
    depth: usize,
    setting: &Setting,
    mut lap: impl FnMut() -> Result<u128>,
) -> Result<Figures> {
    let (started, mut times) = (Instant::now(), Vec::new());
    while started.elapsed() < setting.warmup() {
        lap()?;
    }
    while times.is_empty() || started.elapsed() < setting.warmup() + setting.time {
        times.push(lap()?);
    }
    times.sort_unstable();
    let each = times[times.len() / 2] as f64 / LAP as f64;
    Ok([(Metric::P50, each), (Metric::Rate, depth as f64 * 1e9 / each)].into())
}

fn ring_lap(ring: &mut Ring, connection: Connection, depth: usize) -> verbring::Result<u128> {
    let (started, mut reply) = (Instant::now(), Completion::default());
    for nth in 0..depth * (LAP + 1) {
        if nth >= depth {
            ring.wait_into(&mut reply, None);
            reply.result.as_ref().map_err(Clone::clone)?;
            assert_eq!(reply.header.len(), HEADER.len());
        }
        if nth < depth * LAP {
            ring.push(Op::call(connection).header(&HEADER))?;
        }
    }
    Ok(started.elapsed().as_nanos())
}

async fn tokio_lap(channel: Channel, depth: usize) -> verbring::Result<u128> {
    let (started, mut callers) = (Instant::now(), JoinSet::new());
    for channel in std::iter::repeat_n(channel, depth) {
        callers.spawn(async move {
            for _ in 0..LAP {
                assert_eq!(channel.call(&HEADER, None).await?.header.len(), HEADER.len());
            }
            Ok(())
        });
    }
    callers.join_all().await.into_iter().collect::<verbring::Result<()>>()?;
    Ok(started.elapsed().as_nanos())
}
