//! Every operation, transport, mode and load model.

use crate::support::*;
use rustix::process::Signal;
use std::process::Command;

const OPERATIONS: [&str; 6] = ["call", "send", "read", "write", "cas", "fadd"];

#[test]
fn the_tour_ends_with_a_table() {
    let _turn = take_turn();
    let out = Bench::start("").end().success().out;
    let table = &out[out.rfind("\ncase").expect("there is a table")..];
    for case in ["nop, depth 1", "call 64 B, depth 1", "p99.9", "thread", "shm", "tcp"] {
        assert!(table.contains(case), "no {case}: {out}");
    }
}

#[test]
fn one_server_answers_every_operation() {
    let _turn = take_turn();
    for transport in TRANSPORTS {
        let (server, address) = Bench::serve(transport, "");
        for op in OPERATIONS {
            for options in
                ["-s 4k -q 8", "-s 4k -q 8 --untouched", "-s 20000 -q 5 --connections 3 --verify"]
            {
                let report = run(&format!("{address} --op {op} {options} -n 203 --warmup 5ms"));
                assert_eq!(report["ops"], 203, "{op} {options}");
                assert_eq!((&report["op"], &report["transport"]), (&op.into(), &transport.into()));
            }
        }
        server.signal(if transport == "shm" { Signal::INT } else { Signal::TERM });
        server.end().success();
    }
}

#[test]
fn payloads_lie_anywhere_and_are_placed() {
    let _turn = take_turn();
    for (transport, mode) in [("shm", "embedded"), ("tcp", "thread"), ("shm", "daemon")] {
        let (_server, address) = Bench::serve(transport, "");
        let mut daemon =
            Bench::start(&format!("own-daemon {} adaptive", verbring::allowed_cpus()[0]));
        let mode = if mode == "daemon" {
            format!("--daemon {}", daemon.address())
        } else {
            format!("--mode {mode}")
        };
        for (body, case) in [
            ("pool", "--place --header-size 256 --verify"),
            ("heap", "--place --header-size 150 --reply-size 9k --connections 3 --verify"),
            ("added", "--place --op send --verify"),
            ("added", "--place --breakdown"),
            ("added", "--op read --verify"),
            ("heap", "--op write --verify"),
            ("copied", "--verify"),
        ] {
            let report = run(&format!(
                "{address} {mode} --body {body} {case} -s 70000 -q 5 -n 23 --warmup 0"
            ));
            assert_eq!((&report["ops"], &report["body"]), (&23.into(), &body.into()), "{case}");
            assert_eq!(report["place"], case.contains("--place"));
        }
        daemon.signal(Signal::TERM);
        daemon.end().success();
    }
}

#[test]
fn every_mode_and_idle_policy_runs() {
    let _turn = take_turn();
    for (mode, idle) in [("thread", "sleep"), ("daemon", "adaptive"), ("embedded", "busy")] {
        for case in ["--op nop", "--transport shm -s 100k", "--transport tcp --op write"] {
            let options =
                format!("{case} --mode {mode} --idle {idle} -q 4 -n 50 --warmup 0 --verify");
            let report = run(&options);
            assert_eq!((&report["mode"], &report["idle"]), (&mode.into(), &idle.into()));
            assert_eq!(report["ops"], 50);
        }
    }
}

#[test]
fn a_running_daemon_is_used() {
    let _turn = take_turn();
    let cpu = verbring::allowed_cpus().pop().unwrap();
    let mut daemon = Bench::start(&format!("own-daemon {cpu} adaptive"));
    let socket = daemon.address();
    let report = run(&format!("--daemon {socket} -n 50 --verify"));
    assert_eq!((&report["mode"], &report["cpus"]["reactor"]), (&"daemon".into(), &cpu.into()));
    daemon.signal(Signal::TERM);
    daemon.end().success();
    assert!(!std::path::Path::new(&socket).parent().unwrap().exists());
}

#[test]
fn storage_sized_calls_pass_on_defaults() {
    let _turn = take_turn();
    for transport in TRANSPORTS {
        let report =
            run(&format!("--transport {transport} --op call -s 12587576 -q 4 -n 20 --verify"));
        assert_eq!(report["ops"], 20);
        let bytes_each = number(&report, "/bytes_per_s") / number(&report, "/ops_per_s");
        assert_eq!(bytes_each.round(), 2.0 * 12_587_576.0);
    }
}

#[test]
fn all_sizes_are_verified() {
    let _turn = take_turn();
    for op in ["call", "send", "read", "write"] {
        let options = format!("run --json -a --op {op} -q 2 -n 3 --warmup 0 --verify");
        let reports = Bench::start(&options).end().success().reports();
        let sizes: Vec<_> = reports.iter().map(|report| report["size"].as_u64().unwrap()).collect();
        assert_eq!(sizes, (0..=24).map(|power| 1 << power).collect::<Vec<_>>());
    }
}

#[test]
fn requests_and_replies_differ_in_size() {
    let _turn = take_turn();
    for options in
        ["-s 0 --reply-size 1M", "-s 65 --reply-size 0 --verify", "-s 3 --reply-size 9k --verify"]
    {
        assert_eq!(run(&format!("{options} -n 10 --warmup 0"))["ops"], 10);
    }
}

#[test]
fn a_thousand_connections_pass_under_the_usual_fd_limit() {
    let _turn = take_turn();
    let limited = |arguments: String| {
        let script = format!("ulimit -Sn 1024 && exec \"$0\" {arguments}");
        Bench::start_command(Command::new("sh").args(["-c", &script, PROGRAM]))
    };
    for transport in TRANSPORTS {
        let mut server = limited(format!("serve {}", fresh_address(transport)));
        let address = server.address();
        for target in [format!("--transport {transport}"), format!("{address} --op fadd")] {
            let options = format!("run {target} --connections 1000 --verify -q 16 -n 2000 --json");
            let report = &limited(options).end().success().reports()[0];
            assert_eq!((&report["connections"], &report["ops"]), (&1000.into(), &2000.into()));
            assert!(number(report, "/connect_ns") > 0.0);
        }
    }
}

#[test]
fn timed_one_way_messages_are_all_confirmed() {
    let _turn = take_turn();
    let report = run("--op send -q 64 -D 100ms --verify");
    let (ops, receipts) = (number(&report, "/ops"), number(&report, "/latency_ns/samples"));
    assert!(ops > 0.0);
    assert_eq!(receipts, (ops / 64.0).ceil());
}

#[test]
fn an_open_loop_keeps_to_its_schedule() {
    let _turn = take_turn();
    let report = run("--rate 200 -n 40 --warmup 0");
    assert_eq!((&report["load"], &report["ops"]), (&"open".into(), &40.into()));
    assert!(number(&report, "/elapsed_ns") >= 0.2e9);
}

#[test]
fn an_open_loop_counts_from_the_scheduled_start() {
    let _turn = take_turn();
    // All are due at once, so the last has waited for the whole run.
    let report = run("--op nop --rate 1G -q 1 -n 1000 --warmup 0");
    assert!(number(&report, "/latency_ns/max") > 0.99 * number(&report, "/elapsed_ns"));
    let report = run("--op nop --rate 1G -q 1 -D 50ms --warmup 0");
    assert_eq!(number(&report, "/ops") + number(&report, "/unsent"), 50e6);
}
