//! Servers and benches that are killed or frozen.

use crate::support::*;
use rustix::process::Signal;
use std::fs;
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// The bench's slowest way to notice takes 6 s, and says so. The rest is for a loaded machine.
const NOTICED_WITHIN: Duration = Duration::from_secs(3 * 6);

/// A bench that has been measuring for a second, which is when its log is first written.
fn under_way(options: &str) -> (Bench, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let mut bench = Bench::start(&format!("run --json -D 100 --hlog {} {options}", log.display()));
    // The file also exists for a moment at start-up, empty, as the bench tries whether it can.
    let is_written = || log.metadata().is_ok_and(|log| log.len() > 0);
    wait_until("it measures", || is_written() || bench.0.process.try_wait().unwrap().is_some());
    (bench, folder)
}

fn is_reported_in_time(signal: Signal, transport: &str, server_options: &str) -> String {
    let (server, address) = Bench::serve(transport, server_options);
    let (bench, _log) = under_way(&format!("{address} -s 4k -q 4 --verify"));
    server.signal(signal);
    let since = Instant::now();
    let report = bench.end().failed_report();
    assert!(since.elapsed() < NOTICED_WITHIN, "{:?}: {report}", since.elapsed());
    assert!(number(&report, "/errors") > 0.0 && number(&report, "/ops") > 0.0, "{report}");
    report["error"].to_string()
}

#[test]
fn a_killed_or_frozen_server_is_reported() {
    let _turn = take_turn();
    std::thread::scope(|scope| {
        for transport in TRANSPORTS {
            scope.spawn(|| is_reported_in_time(Signal::KILL, transport, ""));
            scope.spawn(|| is_reported_in_time(Signal::STOP, transport, ""));
        }
        // Its reactor goes on answering keepalives.
        let error = is_reported_in_time(Signal::STOP, "shm", "--mode daemon");
        assert!(error.contains("nothing succeeded for 6 s"), "{error}");
    });
}

#[test]
fn missed_deadlines_are_counted() {
    let _turn = take_turn();
    // A reply wins if it is whole before the reactor next looks at its timers, as one on shm can be.
    // This one takes the reactor hundreds of turns.
    let options = "run --json --transport tcp -s 16M --timeout 1us -n 5 --warmup 0";
    let report = Bench::start(options).end().failed_report();
    assert_eq!((&report["errors"], &report["ops"]), (&5.into(), &0.into()));
}

#[test]
fn a_server_outlives_a_client_killed_in_mid_transfer() {
    let _turn = take_turn();
    for transport in TRANSPORTS {
        let (server, address) = Bench::serve(transport, "");
        let fds = || fs::read_dir(format!("/proc/{}/fd", server.id())).unwrap().count();
        let before = fds();
        // The second needs nearly all of the server's pool, so it fails if the first leaks.
        let loads = ["-s 12M -q 4", "--op write -s 16M -q 6"]
            .map(|load| format!("{address} {load} --verify"));
        for load in &loads {
            drop(under_way(load));
            wait_until("the server lets go", || fds() <= before);
        }
        for load in &loads {
            assert_eq!(run(&format!("{load} -n 6 --warmup 0"))["ops"], 6);
        }
    }
}

#[test]
fn children_die_with_the_bench() {
    let _turn = take_turn();
    let (bench, _log) = under_way("--mode daemon --rate 100");
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", bench.id())).unwrap();
    assert_eq!(children.split_whitespace().count(), 2, "a server and a daemon");
    bench.signal(Signal::KILL);
    for child in children.split_whitespace() {
        // A zombie has no command line.
        let command_line = || fs::read(format!("/proc/{child}/cmdline")).unwrap_or_default();
        wait_until("a child is gone", || command_line().is_empty());
    }
}

#[test]
fn an_interrupted_run_reports_what_it_has() {
    let _turn = take_turn();
    let (bench, _log) = under_way("--op send -q 8");
    bench.signal(Signal::INT);
    let report = bench.end().failed_report();
    assert!(report["errors"] == 0 && number(&report, "/ops") > 0.0, "{report}");
}

#[test]
fn two_signals_at_once_are_one_stop() {
    let _turn = take_turn();
    let (bench, _log) = under_way("--delay 1s");
    bench.signal(Signal::INT);
    bench.signal(Signal::TERM);
    assert!(bench.end().failed_report()["error"].to_string().contains("signal"));
}

#[test]
fn a_stop_before_anything_is_measured_fails_and_keeps_old_files() {
    let _turn = take_turn();
    let ((server, address), old) =
        (Bench::serve("shm", ""), tempfile::NamedTempFile::new().unwrap());
    fs::write(&old, "kept").unwrap();
    server.signal(Signal::STOP);
    let bench =
        Bench::start(&format!("run {address} --json --warmup 0 --hgrm {}", old.path().display()));
    let maps = || fs::read_to_string(format!("/proc/{}/maps", bench.id())).unwrap();
    wait_until("it attaches", || maps().contains("verbring-pool"));
    bench.signal(Signal::INT);
    server.signal(Signal::CONT);
    assert!(bench.end().failed_report()["error"].to_string().contains("signal"));
    assert_eq!(fs::read_to_string(&old).unwrap(), "kept");
}

#[test]
fn a_sweep_goes_on_after_missed_deadlines_and_shows_them() {
    let _turn = take_turn();
    let options = "run -a -s 4 -n 2 --warmup 0 --delay 300ms --timeout 1ms --body heap";
    let ended = Bench::start(options).end();
    assert_eq!(
        (ended.code, ended.out.matches("2 more failed").count()),
        (Some(1), 3),
        "{ended:#?}"
    );
    assert!(ended.out.contains("heap bodies"), "{ended:#?}");
}
