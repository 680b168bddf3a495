//! What each command does.

use crate::cannot;
use crate::child::READY;
use crate::cli::{Run, Serve, has_rdma_device};
use crate::load::Watch;
use crate::output::{Report, text};
use crate::placement::Sides;
use crate::rig::{Capacity, Rig};
use crate::serve::Server;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use verbring::{Daemon, DaemonConfig, Result};
use verbring_cli::{Idle, ONE_STOP};

/// Groups of cases that share a rig's description.
const TOUR: [&[&str]; 3] = [
    &["--op nop", "--op nop -q 64"],
    &["-s 64", "-s 4k", "-s 4k -q 16", "-s 4M", "--op send -q 64", "--op read -s 4k", "--op fadd"],
    &["--transport tcp -s 64", "--transport tcp -s 4M", "--transport tcp --op send -q 64"],
];

fn say(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(cannot("write to standard output"))
}

fn program() -> Result<PathBuf> {
    std::env::current_exe().map_err(cannot("find this program's file"))
}

/// Raised by the first SIGINT or SIGTERM; a second one ends the process.
fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(cannot("handle signals"))?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&stop)).map_err(cannot("handle signals"))?;
    }
    let watch = move || {
        let mut first = None;
        for signal in signals.forever() {
            if first.get_or_insert_with(Instant::now).elapsed() > ONE_STOP {
                _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        }
    };
    std::thread::Builder::new().spawn(watch).map_err(cannot("start a thread"))?;
    Ok(stop)
}

/// Runs the cases until one is cut short, and shows each as it ends.
fn measure(
    run: &Run,
    watch: &Watch,
    reports: &mut Vec<Report>,
    mut show: impl FnMut(&Report) -> Result<()>,
) -> Result<()> {
    let rig = run.rig(&program()?)?;
    let mut first_failure = None;
    for case in run.cases()? {
        let mut session = rig.open(&case)?;
        let measured = session.measure(watch)?;
        let (failure, is_cut_short) = (measured.failure(), measured.is_cut_short);
        reports.push(Report::new(&rig.placement, run.tuning, &session, measured));
        reports.last().map(&mut show).transpose()?;
        if is_cut_short {
            return failure.map_or(Ok(()), Err);
        }
        first_failure = first_failure.or(failure);
        session.close();
    }
    first_failure.map_or(Ok(()), Err)
}

pub(crate) fn run(run: &Run) -> Result<()> {
    let is_sweep = run.cases()?.len() > 1;
    run.files.check()?;
    let log = run.files.start_log(is_sweep);
    let watch = Watch::new(stop_flag()?, log.as_ref().map(|log| log.intervals.clone()));
    let (mut reports, mut is_first) = (Vec::new(), true);
    let measured = measure(run, &watch, &mut reports, |report| {
        if run.json {
            return say(serde_json::to_string(report).map_err(cannot("write JSON"))?);
        }
        if !is_sweep {
            return say(text::in_full(report));
        }
        if std::mem::take(&mut is_first) {
            say(format_args!("{}\n{}", text::setting(report), text::heading()))?;
        }
        say(text::row(report))
    });
    drop(watch);
    let logged = log.map_or(Ok(()), |log| log.finish());
    measured.and(run.files.write(&reports, is_sweep)).and(logged)
}

pub(crate) fn tour() -> Result<()> {
    let watch = Watch::new(stop_flag()?, None);
    let mut reports = Vec::new();
    for group in TOUR {
        for (place, options) in group.iter().enumerate() {
            let run = Run::from_options(&format!("{options} -D 500ms"))?;
            measure(&run, &watch, &mut reports, |report| match place {
                0 => say(text::setting(report)),
                _ => Ok(()),
            })?;
        }
    }
    if has_rdma_device() {
        say("To measure this host's RDMA device: verbring-bench run --bind ITS_IP\n")?;
    }
    say(text::heading())?;
    reports.iter().try_for_each(|report| say(text::row(report)))
}

/// The bench's own server is told its capacity, and leaves the talking to its parent.
pub(crate) fn serve(serve: &Serve, own: Option<Capacity>) -> Result<()> {
    let stop = stop_flag()?;
    let placement = serve.wishes.place(Sides::Server, &verbring::allowed_cpus())?;
    let config = own.unwrap_or_else(Capacity::for_anyone).config();
    let Serve { tuning, security, address, .. } = serve;
    let rig = Rig::new(&program()?, placement, *tuning, security, address, config, None)?;
    let (server, address) = Server::listen(&rig.client, &rig.address)?;
    say(format_args!("{READY}{address}"))?;
    if own.is_none() {
        let (mode, pinning) = (rig.placement.describe_mode(), rig.placement.describe_pinning());
        let connections = rig.client.config().max_connections;
        _ = writeln!(io::stderr(), "mode {mode}; {pinning}; up to {connections} connections");
    }
    server.run(&stop)
}

/// The bench's own daemon. It makes its folder itself, so that it can remove it if the bench is
/// killed.
pub(crate) fn daemon(cpu: usize, idle: Idle) -> Result<()> {
    let stop = stop_flag()?;
    let folder = tempfile::tempdir().map_err(cannot("make a folder in TMPDIR"))?;
    let socket = folder.path().join("verbring.sock");
    let mut config = DaemonConfig::new(&socket);
    (config.reactors.cpus, config.reactors.idle) = (vec![cpu], idle.into());
    // Its clients are the bench's, which has limits of its own.
    (config.client_connections, config.client_memory) = (60_000, usize::MAX);
    let _daemon = Daemon::start(config)?;
    say(format_args!("{READY}{}", socket.display()))?;
    // Relaxed: the flag guards no data.
    while !stop.load(Relaxed) {
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
