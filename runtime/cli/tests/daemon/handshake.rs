//! The bytes on the socket, which later versions have to keep understanding.

use crate::raw::{Raw, frame};
use crate::support::*;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::thread;
use verbring::{Config, ErrorKind, Result};

/// Every setting of version 2. Later versions may add to it.
const SETTINGS: &str = r#"{"name":"golden","max_message":8192,"max_header":64,
"max_connections":2,"max_rings":3,
"ring_depth":4,"max_regions":5,"send_bytes":16384,"receive_bytes":32768,"forwarding":true,
"small_buffers":6,
"credits":7,"huge_pages":false,"idle":"sleep","cpu":null,"unpinned":false,
"keepalive":{"secs":8,"nanos":0},
"grace":{"secs":9,"nanos":0},"handshake_timeout":{"secs":10,"nanos":0},
"path_timeout":{"secs":1,"nanos":0},"bulk":"fragments",
"shm_any_user":false,"shared_receive_queue":true,"type_of_service":11,
"source_address":"127.0.0.1","relaxed_ordering":"auto","ack_timeout":17,"retry_count":6}"#;

fn golden(key: &str) -> String {
    format!(r#"{{"{key}":{{"config":{}}}}}"#, SETTINGS.replace('\n', ""))
}

/// What a client says to a stand-in for the daemon, and what it makes of `answer`.
fn attach_to_mock(config: Config, answer: &[u8]) -> (crate::raw::Message, Result<()>) {
    let (_directory, socket) = fresh_socket();
    let listener = UnixListener::bind(&socket).unwrap();
    let client = thread::spawn(move || attach(&socket, config).map(drop));
    let mock = Raw(listener.accept().unwrap().0);
    let request = mock.receive();
    (&mock.0).write_all(answer).unwrap();
    mock.0.shutdown(std::net::Shutdown::Both).unwrap();
    (request, client.join().unwrap())
}

#[test]
fn the_daemon_answers_version_2_as_it_always_has() {
    let daemon = Daemon::start("");
    let raw = Raw::connect(&daemon.socket);
    let attached = raw.ask(&golden("attach"), &[]);
    assert_eq!(attached.prefix[..12], *b"verbrngd\x02\0\x02\0");
    let now = attached.json()["attached"]["now"].as_u64().unwrap();
    assert_eq!(attached.text.replace(&format!(r#","now":{now}"#), ""), golden("attached"));
    assert_eq!(attached.fds.len(), 3 + 3);
    let sizes = [0, 1].map(|nth| rustix::fs::fstat(&attached.fds[nth]).unwrap().st_size);
    assert_eq!(sizes, [851_968, 2_424_832]);
    let offer = raw.ask(r#"{"offer_memory":{"id":1}}"#, &[sealed_memfd(4096).as_fd()]);
    assert_eq!(offer.text, r#"{"done":{}}"#);
    let stats = raw.ask(r#"{"stats":{}}"#, &[]).json();
    assert_eq!(stats["stats"]["reactors"][0]["clients"][0]["name"], "golden");
}

#[test]
fn the_client_asks_as_it_always_has() {
    let refusal = frame([2, 2], r#"{"error":{"code":18,"message":"full\u001b"}}"#);
    let (request, result) = attach_to_mock(serde_json::from_str(SETTINGS).unwrap(), &refusal);
    assert_eq!(
        [&request.prefix, request.text.as_bytes()].concat(),
        frame([2, 2], &golden("attach"))
    );
    assert_refused(result, ErrorKind::LimitReached, "full\\u{1b}");
}

#[test]
fn a_client_is_served_only_if_it_shares_a_version() {
    let daemon = Daemon::start("");
    let ask = |versions| {
        let raw = Raw::connect(&daemon.socket);
        raw.send(&frame(versions, r#"{"stats":{"later":1}}"#), &[]);
        raw.receive()
    };
    assert!(ask([1, 7]).json()["stats"].is_object());
    ask([3, 7]).assert_error(ErrorKind::VersionMismatch, "version 3, and the other side version 2");
    ask([1, 1]).assert_error(ErrorKind::VersionMismatch, "version 1, and the other side version 2");
}

#[test]
fn a_client_says_what_is_wrong_with_the_other_side() {
    let cases = [
        (frame([3, 4], "anything"), ErrorKind::VersionMismatch, "upgrade the older"),
        (b"HTTP/1.1 400 Bad Request".to_vec(), ErrorKind::Protocol, "not a verbring daemon"),
        (frame([2, 2], "[]"), ErrorKind::Protocol, "unknown"),
        (Vec::new(), ErrorKind::Detached, "has gone"),
    ];
    for (answer, kind, words) in cases {
        assert_refused(attach_to_mock(small(), &answer).1, kind, words);
    }
    assert_refused(attach(&fresh_socket().1, small()), ErrorKind::Refused, "verbring daemon");
}

#[test]
fn nonsense_is_answered_and_leaves_nothing_behind() {
    let daemon = Daemon::start("");
    let (before, fd) = (daemon.holdings(), sealed_memfd(4096));
    let request = |body: &str| frame([2, 2], body);
    let cases = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), ErrorKind::Protocol, "not a verbring client"),
        ([&request("")[..12], &[0xff; 4]].concat(), ErrorKind::TooLarge, "at most 1048576"),
        (request(""), ErrorKind::Protocol, "unknown"),
        (request(&"[".repeat(20_000)), ErrorKind::Protocol, "unknown"),
        (request(r#"{"offer_memory":{"id":1}}"#), ErrorKind::Protocol, "attach first"),
        (request(r#"{"attach":{"config":{"max_rings":0}}}"#), ErrorKind::InvalidInput, "max_rings"),
    ];
    for (bytes, kind, words) in cases {
        let raw = Raw::connect(&daemon.socket);
        raw.send(&bytes, &[fd.as_fd(); 50]);
        raw.receive().assert_error(kind, words);
    }
    daemon.await_return_to(before);
}

#[test]
fn silent_visitors_hold_nobody_up_and_are_sent_away() {
    let daemon = Daemon::start("");
    let before = daemon.holdings();
    let visit = |nth: usize| {
        let raw = Raw::connect(&daemon.socket);
        _ = (&raw.0).write_all(&frame([2, 2], "{}")[..nth % 18]);
        raw
    };
    let visitors: Vec<_> = (0..300).map(visit).collect();
    assert_works(&daemon.attach(small()).unwrap());
    visitors[0].receive().assert_error(ErrorKind::Detached, "try again");
    visitors[299].receive().assert_error(ErrorKind::TimedOut, "does not answer");
    daemon.await_return_to(before);
}
