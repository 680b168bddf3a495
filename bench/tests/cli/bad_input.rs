//! Each mistake gets one line, which names the remedy.

use crate::support::*;
use std::process::Command;

#[track_caller]
fn assert_refused(ended: Ended, remedy: &str) {
    assert!(matches!(ended.code, Some(1 | 2)) && ended.out.is_empty(), "{ended:#?}");
    assert!(ended.err.lines().count() == 1 && ended.err.contains(remedy), "{remedy}: {ended:#?}");
}

#[test]
fn bad_options_are_refused() {
    let mistakes = [
        ("run -s 17M", "at most 16 MiB"),
        ("run --reply-size 99999999999999999999G", "at most 16 MiB"),
        ("run -s 4x", "such as 4096"),
        ("run -D 0", "above zero"),
        ("run -D 1 -n 1", "cannot be used with"),
        ("run --ack-timeout 0", "1..=31"),
        ("run --retry-count 8", "0..=7"),
        ("run --relaxed-ordering maybe", "auto, off, on"),
        ("run --cpus ,", "list of CPUs"),
        ("run -q 0", "1..=32768"),
        ("run --op jump", "call, send"),
        ("run --op nop -a", "drop --all-sizes"),
        ("run --op send --reply-size 1", "drop --reply-size"),
        ("run --header-size 257", "1..=256"),
        ("run --op fadd --body heap", "drop --body"),
        ("run --op read --place", "drop --place"),
        ("run --body copied --place", "--body heap"),
        ("run --place --connections 2049", "at most 2048"),
        ("run --op send --header 8", "drop --header"),
        ("run --op read --delay 1ms", "drop --delay"),
        ("run --delay 2s", "at most 1s"),
        ("run --delay soon", "such as 500ms"),
        ("run --order sideways", "turn, random"),
        ("run --op nop --order random", "drop --order"),
        ("run --rings 2", "use --op nop"),
        ("run --op nop --rings 129", "1..=128"),
        ("run --clients 2 --mode daemon", "use --op nop"),
        ("run --op nop --clients 2", "add --mode daemon"),
        ("run --untouched --verify", "cannot be used with"),
        ("run --op read -s 16M --connections 100", "lower --size"),
        ("run --cpus 4096", "choose --cpus from"),
        ("serve shm://unused --cpus 4096", "choose --cpus from"),
        ("run --transport rdma", "--"),
        ("run --transport shm --bind 127.0.0.1", "drop --bind"),
        ("run --mode thread --daemon /dev/null/socket", "drop one"),
        ("run --daemon /dev/null/socket", "daemon"),
        ("run --plot /dev/null/plot.svg", "choose another file"),
        ("serve", "<ADDRESS>"),
    ];
    for (arguments, remedy) in mistakes {
        assert_refused(Bench::start(arguments).end(), remedy);
    }
}

#[test]
fn a_size_with_a_gap_in_it_is_refused() {
    let ended = Bench::start_command(Command::new(PROGRAM).args(["run", "--size", "1 5k"])).end();
    assert_refused(ended, "such as 4096");
}

#[test]
fn bad_addresses_are_refused() {
    assert_refused(Bench::start("run nonsense").end(), "shm://");
    assert_refused(Bench::start("serve tcp://127.0.0.1").end(), "port");
    assert_refused(
        Bench::start(&format!("run {}", fresh_address("shm"))).end(),
        "start the server",
    );
    for transport in TRANSPORTS {
        let (_server, taken) = Bench::serve(transport, "");
        assert_refused(Bench::start(&format!("serve {taken}")).end(), "choose another");
    }
}

#[test]
fn a_server_that_lacks_room_says_so() {
    let (_server, address) = Bench::serve("shm", "");
    let greedy = Bench::start(&format!("run {address} --op read -s 16M --connections 20"));
    assert_refused(greedy.end(), "lower --size");
    let vast = Bench::start(&format!("run {address} --op write --verify -s 128k -q 32768"));
    assert_refused(vast.end(), "lower --");
}

#[test]
fn input_stays_text_in_a_terminal() {
    for arguments in [&["run", "\x1b[2J\n"][..], &["run", "-s", "\x1b[2J\x07\n"]] {
        let ended = Bench::start_command(Command::new(PROGRAM).args(arguments)).end();
        assert!(!ended.err.trim_end().contains(char::is_control), "{ended:#?}");
        assert_refused(ended, "verbring-bench: ");
    }
}
