//! The storage load: headers, fresh payloads, many active connections or rings, and slow replies.

use crate::support::*;
use std::collections::BTreeSet;
use std::time::Duration;
use verbring::{Client, Config, Connection, Event, Mode, Op};

struct Call {
    connection: Connection,
    header: Vec<u8>,
    body: Vec<u8>,
}

/// The calls that a run makes, as a server that only takes notes sees them.
fn calls_of(options: &str) -> Vec<Call> {
    let mut ring = Client::attach(Mode::Embedded, Config::default()).unwrap().ring().unwrap();
    let address = fresh_address("shm");
    for op in [Op::receive(), Op::listen(&address)] {
        ring.submit(op).unwrap();
    }
    ring.wait().unwrap().result.unwrap();
    let mut bench = Bench::start(&format!("run {address} --warmup 0 {options}"));
    let mut calls = Vec::new();
    while bench.0.process.try_wait().unwrap().is_none() {
        let Some(event) = ring.wait_for(Duration::from_millis(10)) else { continue };
        let op = match event.result {
            // A hello begins with the greeting that accepts it.
            Ok(Event::Incoming) => Op::accept(event.connection).header(&event.header[..8]),
            Ok(Event::Request(request)) => {
                let body = event.body.as_deref().unwrap_or_default().to_vec();
                calls.push(Call {
                    connection: event.connection,
                    header: event.header.to_vec(),
                    body,
                });
                Op::reply(request)
            }
            _ => continue,
        };
        ring.submit(op).unwrap();
    }
    bench.end().success();
    calls
}

fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> usize {
    BTreeSet::from_iter(items).len()
}

#[test]
fn payloads_are_written_afresh_unless_untouched() {
    let _turn = take_turn();
    for (option, versions) in [("", 20), ("--untouched", 1)] {
        let calls = calls_of(&format!("--header 48 -s 4k -n 20 {option}"));
        assert!(calls.iter().all(|call| (call.header.len(), call.body.len()) == (48, 4096)));
        assert_eq!(distinct(calls.iter().map(|call| &call.header)), versions);
        assert_eq!(distinct(calls.iter().map(|call| &call.body[4088..])), versions);
        let calls = calls_of(&format!("-s 64 -n 20 {option}"));
        assert_eq!(distinct(calls.iter().map(|call| &call.header[56..])), versions);
    }
}

#[test]
fn every_connection_is_active_in_either_order() {
    let _turn = take_turn();
    for (order, is_periodic) in [("turn", true), ("random", false)] {
        let calls = calls_of(&format!("--connections 5 --order {order} -n 100"));
        let used = Vec::from_iter(calls.iter().map(|call| call.connection));
        assert_eq!(distinct(&used), 5);
        assert_eq!(used[5..] == used[..95], is_periodic, "{order}");
    }
}

#[test]
fn writes_reads_and_bare_headers_are_answered() {
    let _turn = take_turn();
    for transport in TRANSPORTS {
        let (_server, address) = Bench::serve(transport, "");
        for (size, reply_size) in [(4096, 0), (0, 4096), (0, 0), (10, 10)] {
            for payloads in ["", "--verify", "--untouched"] {
                let report = run(&format!(
                    "{address} --header 48 --timeout 20s -s {size} --reply-size {reply_size} \
                     --connections 3 --order random -q 4 -n 50 --warmup 0 {payloads}"
                ));
                assert_eq!((&report["ops"], &report["header"]), (&50.into(), &48.into()));
                assert_eq!(report["order"], "random");
                assert_eq!(report["untouched"], payloads == "--untouched");
            }
        }
    }
}

#[test]
fn messages_on_random_connections_are_verified() {
    let _turn = take_turn();
    assert_eq!(run("--op send --connections 4 --order random -q 8 -n 200 --verify")["ops"], 200);
}

#[test]
fn fresh_payloads_wait_for_room_in_the_pool() {
    let _turn = take_turn();
    assert_eq!(run("-s 16M -q 8 -n 10 --warmup 0")["ops"], 10);
}

#[test]
fn replies_are_delayed_side_by_side() {
    let _turn = take_turn();
    let report = run("--delay 200ms -q 16 -n 16 --warmup 0 --verify");
    assert_eq!(number(&report, "/delay_ns"), 200e6);
    assert!(number(&report, "/latency_ns/min") > 199e6, "{report}");
    assert!(number(&report, "/elapsed_ns") < 16.0 * 200e6, "{report}");
}

#[test]
fn nops_take_rings_and_clients_in_turn() {
    let _turn = take_turn();
    for (mode, clients, rings) in [("thread", 1, 64), ("embedded", 1, 3), ("daemon", 9, 2)] {
        for load in ["-q 1", "-q 40", "--rate 10k"] {
            let options = format!("--mode {mode} --clients {clients} --rings {rings} {load}");
            let report = run(&format!("--op nop {options} -n 200 --warmup 5ms"));
            assert_eq!((&report["clients"], &report["rings"]), (&clients.into(), &rings.into()));
            assert_eq!(report["ops"], 200);
        }
    }
}

#[test]
fn counts_and_sizes_are_read_with_their_units() {
    let _turn = take_turn();
    let report = run("-q 1k --connections 0.01k --header 48B -n 10 --warmup 0");
    assert_eq!(
        ["/depth", "/connections", "/header"].map(|it| number(&report, it)),
        [1000.0, 10.0, 48.0]
    );
}

#[test]
fn replies_from_the_heap_take_bounded_memory() {
    let _turn = take_turn();
    let (server, address) = Bench::serve("shm", "");
    run(&format!("{address} --body heap -s 0 --reply-size 16M -q 96 -n 96 --warmup 0 --untouched"));
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    let peak = status.split_once("VmPeak:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak.parse::<u64>().unwrap() < 1536 << 10, "{peak} KiB");
}
