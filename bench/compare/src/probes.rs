//! Cases that take more than the bench's options, built from its parts.

use crate::Result;
use crate::figures::{self, Figures, Metric};
use crate::front_ends::{self, Preset, Through};
use crate::subject::Setting;
use clap::Subcommand;
use std::sync::mpsc;
use std::time::Duration;
use verbring::{Config, Connection, Context, ContextConfig, Idle, Op, SharedBuf};
use verbring_bench::{Case, Child, Clock, Latencies, Length, Rig, Run, Server, Session, Watch};

const SMALL: usize = 4096;
/// Large calls in flight, so that the stream has no gaps.
const STREAM_DEPTH: usize = 2;
/// Long enough for every spinning thread to have gone to sleep.
const SETTLE: Duration = Duration::from_millis(50);

#[derive(Subcommand)]
pub enum Probe {
    /// 64-byte shm calls through a pinned reactor whose thread runs the server too
    Colocated,
    /// 4 KiB calls beside a stream of 4 MiB calls: on the same connection, or on each of so many others
    BesideStream { transport: String, others: usize },
    /// 64-byte calls beside idle connections, with room for 1,000 either way
    IdleConnections { transport: String, idle: usize },
    /// The time that connections take to come up, and the resident memory that they add at both ends
    Connect { transport: String, count: usize },
    /// The first 4 KiB call of a process, and the thousandth
    FirstCall { transport: String },
    /// Nops through a daemon that has idle clients too
    IdleClients { idle: usize },
    /// The CPU time of a daemon with an idle connection, under the default policy
    IdleDaemon,
    /// The same of an embedded context
    IdleEmbedded,
    /// 64-byte shm calls to a plain echo server, so many at a time
    Calls { through: Through, depth: usize },
    /// The time to attach, connect and make one small call, and the resident memory after that
    Start { transport: String, preset: Preset },
    /// The server of those two
    #[command(hide = true)]
    Echo { address: String },
}

impl Probe {
    pub fn run(&self, setting: &Setting) -> Result<Figures> {
        match self {
            Self::Colocated => colocated(setting),
            Self::BesideStream { transport, others } => beside_stream(transport, *others, setting),
            Self::IdleConnections { transport, idle } => {
                idle_connections(transport, *idle, setting)
            }
            Self::Connect { transport, count } => connect(transport, (*count).max(1), setting),
            Self::FirstCall { transport } => first_call(transport, setting),
            Self::IdleClients { idle } => idle_clients(*idle, setting),
            Self::IdleDaemon => idle_cpu("daemon", setting),
            Self::IdleEmbedded => idle_cpu("embedded", setting),
            Self::Calls { through, depth } => front_ends::calls(*through, (*depth).max(1), setting),
            Self::Start { transport, preset } => front_ends::start(transport, *preset),
            Self::Echo { address } => front_ends::echo(address, setting),
        }
    }
}

/// Probes leave payloads untouched, as do the runs that they are held against.
fn run(options: &str, setting: &Setting) -> Result<Run> {
    Ok(Run::from_options(&setting.options(&format!("--untouched {options}")))?)
}

fn rig(options: &str, setting: &Setting) -> Result<(Rig, Case)> {
    let run = run(options, setting)?;
    Ok((run.rig(&setting.bench)?, run.cases()?.remove(0)))
}

fn embedded_rig(transport: &str, options: &str, setting: &Setting) -> Result<(Rig, Case)> {
    rig(&format!("--transport {transport} --mode embedded --idle busy {options}"), setting)
}

fn latency(session: &mut Session) -> Result<Figures> {
    let measured = session.measure(&Watch::default())?;
    measured.failure().map_or(Ok(()), Err)?;
    Ok(figures::of_latencies(&measured.latencies))
}

/// Connections that have each carried a call.
fn used_connections(rig: &Rig, case: &Case, count: usize) -> Result<Session> {
    let length = Length::Count(count as u64);
    let (depth, warmup) = (count.min(64), Duration::ZERO);
    let case = Case { connections: count, depth, length, warmup, ..case.clone() };
    let mut session = rig.open(&case)?;
    latency(&mut session).map(|_| session)
}

fn colocated(setting: &Setting) -> Result<Figures> {
    let address = format!("shm://verbring-compare-{}", std::process::id());
    let (sender, receiver) = mpsc::channel();
    let (cpu, listen_on) = (setting.cpus[1], address.clone());
    let reactor = std::thread::spawn(move || -> Result<()> {
        verbring::pin_to_cpu(cpu)?;
        let (mut config, mut context_config) = (Config::default(), ContextConfig::default());
        (config.idle, context_config.idle) = (Idle::Busy, Idle::Busy);
        let mut context = Context::new(context_config)?;
        let (serving, calling) = (context.attach(config.clone())?, context.attach(config)?);
        // Listening waits for the reactor, which this thread has to drive meanwhile.
        let listening = std::thread::spawn(move || Server::listen(&serving, &listen_on));
        while !listening.is_finished() {
            context.poll();
        }
        let (mut server, _) = listening.join().expect("listening does not panic")?;
        sender.send(calling)?;
        loop {
            context.poll();
            server.poll()?;
        }
    });
    let Ok(client) = receiver.recv() else {
        return reactor.join().expect("the reactor does not panic").map(|()| Figures::new());
    };
    verbring::pin_to_cpu(setting.cpus[0])?;
    let case = run("-s 64", setting)?.cases()?.remove(0);
    latency(&mut Session::open(&client, &address, &case)?)
}

/// Its `user_data` is its length.
fn call(session: &mut Session, to: Connection, body: &SharedBuf) -> Result<()> {
    let call = Op::call(to).body(body.clone());
    Ok(session.ring.submit(call.user_data(body.len() as u64)).map_err(|refused| refused.error)?)
}

fn beside_stream(transport: &str, others: usize, setting: &Setting) -> Result<Figures> {
    let (rig, case) =
        embedded_rig(transport, &format!("-s 4M --connections {}", 1 + others), setting)?;
    let mut session = rig.open(&case)?;
    let pool = rig.client.pool();
    let (large, small) = (pool.alloc(case.size)?.share(), pool.alloc(SMALL)?.share());
    let (clock, mut latencies) = (Clock::default(), Latencies::default());
    let mut started = clock.now();
    let counts_from = started + setting.warmup().as_nanos() as u64;
    let ends = counts_from + setting.time.as_nanos() as u64;
    let first = session.connections[0];
    let streams =
        if others == 0 { vec![first; STREAM_DEPTH] } else { session.connections[1..].to_vec() };
    streams.into_iter().try_for_each(|to| call(&mut session, to, &large))?;
    call(&mut session, first, &small)?;
    while started < ends {
        let end = session.ring.wait()?;
        end.result?;
        let is_small = end.user_data == SMALL as u64;
        if is_small {
            let now = clock.now();
            latencies
                .record(now - std::mem::replace(&mut started, now), u64::from(now > counts_from));
        }
        call(&mut session, end.connection, if is_small { &small } else { &large })?;
    }
    Ok(figures::of_latencies(&latencies))
}

fn idle_connections(transport: &str, idle: usize, setting: &Setting) -> Result<Figures> {
    let (rig, case) =
        embedded_rig(transport, &format!("--connections {}", idle.max(1000) + 1), setting)?;
    let _idle = (idle > 0).then(|| used_connections(&rig, &case, idle)).transpose()?;
    latency(&mut rig.open(&Case { connections: 1, ..case })?)
}

pub fn resident_bytes(process: u32) -> Result<f64> {
    let summary = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
    // Proportional, so that pages which both ends map count once.
    let line =
        summary.lines().find_map(|line| line.strip_prefix("Pss:")).ok_or("no Pss in /proc")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

fn process_id(child: &Option<Child>) -> u32 {
    child.as_ref().map_or_else(std::process::id, |child| child.process.id())
}

fn connect(transport: &str, count: usize, setting: &Setting) -> Result<Figures> {
    let (rig, case) =
        embedded_rig(transport, &format!("--connections {}", count.max(1000) + 1), setting)?;
    let resident = || -> Result<f64> {
        Ok(resident_bytes(std::process::id())? + resident_bytes(process_id(&rig.server))?)
    };
    // What only the first connection costs is left out.
    let _first = used_connections(&rig, &case, 1)?;
    let before = resident()?;
    let session = used_connections(&rig, &case, count)?;
    let memory = resident()? - before;
    Ok(Figures::from([
        (Metric::SetUp, session.connect_time.as_nanos() as f64),
        (Metric::Memory, memory),
        (Metric::MemoryEach, memory / count as f64 / 2.0),
    ]))
}

fn first_call(transport: &str, setting: &Setting) -> Result<Figures> {
    let (rig, case) = embedded_rig(transport, "-s 4k", setting)?;
    let (clock, body) = (Clock::default(), rig.client.pool().alloc(case.size)?.share());
    let mut session = rig.open(&case)?;
    let time_one = |_| {
        let started = clock.now();
        let to = session.connections[0];
        call(&mut session, to, &body)?;
        session.ring.wait()?.result?;
        Ok((clock.now() - started) as f64)
    };
    let times = (0..1000).map(time_one).collect::<Result<Vec<_>>>()?;
    Ok([(Metric::FirstCall, times[0]), (Metric::ThousandthCall, times[999])].into())
}

fn idle_clients(idle: usize, setting: &Setting) -> Result<Figures> {
    let (rig, case) = rig("--op nop --mode daemon --idle busy", setting)?;
    let attach = |_| {
        let mut ring = rig.nop_client(1)?.ring()?;
        ring.submit(Op::nop()).map_err(|refused| refused.error)?;
        ring.wait()?.result.map(|_| ring)
    };
    let _idle = (0..idle).map(attach).collect::<Result<Vec<_>, _>>()?;
    latency(&mut rig.open(&case)?)
}

/// Of all its threads, in seconds.
fn cpu_time(process: u32) -> Result<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes the variable that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(process as libc::pid_t, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    let seconds = time.tv_sec as f64 + time.tv_nsec as f64 / 1e9;
    Ok(is_read.then_some(seconds).ok_or("cannot read a process's CPU time")?)
}

/// Long enough for keepalives to be a fair part of it.
fn idle_cpu(mode: &str, setting: &Setting) -> Result<Figures> {
    let (rig, case) = rig(&format!("--mode {mode}"), setting)?;
    let mut session = used_connections(&rig, &case, 1)?;
    let (process, time) = (process_id(&rig.daemon), 7 * setting.time);
    session.ring.wait_for(SETTLE);
    let before = cpu_time(process)?;
    session.ring.wait_for(time);
    Ok([(Metric::Cpu, 100.0 * (cpu_time(process)? - before) / time.as_secs_f64())].into())
}
