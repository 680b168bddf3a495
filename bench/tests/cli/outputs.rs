//! What a run prints and writes.

use crate::support::*;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use std::fs;
use std::process::Command;

#[test]
fn a_report_names_its_setting() {
    let _turn = take_turn();
    let ended = Bench::start("run --connections 2 -n 20 --breakdown").end().success();
    let facts = ["shm, device none, bulk path", "picked to fit", "idle adaptive", "server on CPU"];
    let more = ["closed loop", "2, all up in", "p99.9", "round trip", "submission ring"];
    for fact in facts.into_iter().chain(more) {
        assert!(ended.out.contains(fact), "no {fact}: {}", ended.out);
    }
    assert_eq!(ended.err, "", "no progress bar is drawn into a pipe");
}

#[test]
fn json_has_its_keys() {
    let _turn = take_turn();
    let report = run("--transport tcp -s 4k -q 2 -n 100 --breakdown");
    let expected = serde_json::json!({
        "transport": "tcp", "device": "none", "op": "call", "size": 4096, "depth": 2, "ops": 100,
        "bulk_path": "fragments", "load": "closed", "error": null,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(report.get(key), Some(value), "{key}");
    }
    let times =
        ["p50", "p99", "p999", "max"].map(|key| number(&report, &format!("/latency_ns/{key}")));
    assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
    for stage in ["submission_ring", "in_flight", "completion_ring"] {
        assert_eq!(number(&report, &format!("/breakdown_ns/{stage}/samples")), 100.0);
        assert!(number(&report, &format!("/breakdown_ns/{stage}/max")) > 0.0);
    }
}

#[test]
fn words_are_read_in_any_case_and_a_list_may_end_in_a_comma() {
    let _turn = take_turn();
    let cpu = verbring::allowed_cpus()[0];
    let report = run(&format!(
        "--transport TCP --op CALL --order Random --mode EMBEDDED --idle Sleep --cpus {cpu}, -s 1K \
         -n 5 --warmup 1MS --timeout 60S --relaxed-ordering OFF --ack-timeout 14 --retry-count 3"
    ));
    let expected = serde_json::json!({
        "transport": "tcp", "op": "call", "order": "random", "mode": "embedded", "idle": "sleep",
        "size": 1024, "relaxed_ordering": "off", "ack_timeout": 14, "retry_count": 3,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(report.get(key), Some(value), "{key}");
    }
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let _turn = take_turn();
    let command = format!("stty cols 100; '{PROGRAM}' run --op nop -D 300ms");
    let mut terminal = Command::new("script");
    terminal.env("TERM", "xterm").args(["-qec", &command, "/dev/null"]);
    let screen = Bench::start_command(&mut terminal).end().success().out;
    assert!(screen.contains('░') && screen.contains("round trip"), "{screen}");
}

#[test]
fn files_hold_the_run() {
    let _turn = take_turn();
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    let report =
        run(&format!("--rate 100 -n 130 --hgrm {at}/a.hgrm --hlog {at}/a.hlog --plot {at}/a.svg"));
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();

    let distribution = read("a.hgrm");
    let last = distribution.lines().rfind(|line| !line.starts_with('#')).unwrap();
    let last: Vec<f64> = last.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert_eq!(last, [number(&report, "/latency_ns/max") / 1e3, 1.0, 130.0]);

    let log = read("a.hlog");
    let entries = IntervalLogIterator::new(log.as_bytes()).map(Result::unwrap);
    assert!(entries.filter(|entry| matches!(entry, LogEntry::Interval(_))).count() >= 2, "{log}");

    let plot = read("a.svg");
    assert!(
        ["<svg", "<polyline", "99%", "open loop"].iter().all(|part| plot.contains(part)),
        "{plot}"
    );
}

#[test]
fn a_sweep_writes_a_distribution_a_size() {
    let _turn = take_turn();
    let folder = tempfile::tempdir().unwrap();
    let options = format!("run -a -s 4 -n 5 --warmup 0 --hgrm {}/a.hgrm", folder.path().display());
    assert!(Bench::start(&options).end().success().out.contains("call 4 B"));
    assert!(
        ["a-1.hgrm", "a-2.hgrm", "a-4.hgrm"].iter().all(|name| folder.path().join(name).exists())
    );
}

#[test]
fn a_run_that_never_begins_leaves_files_alone() {
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    fs::write(folder.path().join("old"), "precious").unwrap();
    let options =
        format!("run {} --hgrm {at}/old --hlog {at}/old --plot {at}/new", fresh_address("shm"));
    assert_eq!(Bench::start(&options).end().code, Some(1));
    assert_eq!(fs::read_to_string(folder.path().join("old")).unwrap(), "precious");
    assert!(!folder.path().join("new").exists());
}

#[test]
fn a_named_pipe_takes_a_file() {
    let (_turn, folder) = (take_turn(), tempfile::tempdir().unwrap());
    let pipe = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
    let bench = Bench::start(&format!("run --op nop -n 10 --hgrm {}", pipe.display()));
    assert!(std::fs::read_to_string(pipe).unwrap().contains("Percentile"));
    bench.end().success();
}

#[test]
fn a_write_and_its_read_back_are_one_sample_of_each_stage() {
    let _turn = take_turn();
    let report = run("--op write --verify --breakdown -n 50 -q 4");
    assert_eq!(number(&report, "/breakdown_ns/in_flight/samples"), 50.0);
}
