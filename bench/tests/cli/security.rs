//! The secret and TLS, from files as their users make them.

use crate::support::*;
use rustix::process::Signal;
use std::process::Command;
use tempfile::TempDir;

/// A folder with what these commands make.
fn make(commands: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let made = Command::new("sh").args(["-ec", commands]).current_dir(&folder).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    folder
}

#[track_caller]
fn refused(options: &str, words: &str) -> String {
    let ended = Bench::start(&format!("run -n 1 --warmup 0 {options}")).end();
    assert!(ended.code == Some(1) && ended.err.lines().count() == 1, "{ended:#?}");
    assert!(ended.err.contains(words), "{ended:#?}");
    ended.err
}

#[test]
fn only_those_with_a_secret_of_the_servers_are_served_and_its_log_is_bounded() {
    let _turn = take_turn();
    let folder = make(
        r"umask 077; for name in old new wrong; do openssl rand -hex 32 >$name; done
          sed 's/$/\r/' old >old.crlf; cp old shown; chmod 644 shown; echo hunter2 >short",
    );
    let at = folder.path().display();
    let options = format!("--secret-file {at}/old --second-secret-file {at}/new --idle sleep");
    let (server, address) = Bench::serve("tcp", &options);
    for name in ["old.crlf", "new"] {
        let report = run(&format!("{address} --secret-file {at}/{name} -n 10 --warmup 0"));
        assert_eq!((&report["secret"], &report["tls"]), (&true.into(), &false.into()));
    }
    let mut said = [
        refused(&address, "wants a secret"),
        refused(&format!("{address} --secret-file {at}/wrong"), "is not this side's"),
        refused(&format!("{address} --secret-file {at}/shown"), "chmod 600"),
        refused(&format!("{address} --secret-file {at}/short"), "openssl rand -hex 32"),
    ]
    .concat();
    const STRANGERS: usize = 200;
    for _ in 0..STRANGERS {
        use std::io::{Read, Write};
        let mut socket = std::net::TcpStream::connect(&address["tcp://".len()..]).unwrap();
        socket.write_all(b"verbring\x02\x02\0\0\0\0\0\0").unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
    server.signal(Signal::TERM);
    let log = server.end().success().err;
    assert!(log.contains("turned tcp://127.0.0.1:") && log.contains("secret is wrong"), "{log}");
    assert!(
        log.contains("more peers were turned away") && log.lines().count() < STRANGERS / 2,
        "{log}"
    );
    said += &log;
    for name in ["old", "new", "wrong", "short"] {
        assert!(!said.contains(std::fs::read_to_string(folder.path().join(name)).unwrap().trim()));
    }
    let own = run(&format!("--secret-file {at}/old --mode daemon -n 10 --warmup 0"));
    assert_eq!(own["secret"], true);
}

#[test]
fn the_manuals_certificates_work() {
    let _turn = take_turn();
    let manual = include_str!("../../../docs/security.md");
    let commands = manual.split("```").find(|block| block.contains("openssl req")).unwrap();
    let folder = make(commands.trim_start_matches("sh"));
    let at = folder.path().display();
    let options =
        format!("--tls-ca {at}/ca.pem --tls-cert {at}/node1.pem --tls-key {at}/node1.key");
    if !cfg!(feature = "tls") {
        return drop(refused(&options, "--features tls"));
    }
    let report =
        run(&format!("{options} --tls-mutual --tls-name node1 -s 1M -n 4 --warmup 0 --verify"));
    assert_eq!((&report["transport"], &report["tls"]), (&"tcp".into(), &true.into()));
    let (_server, address) = Bench::serve("tcp", &format!("{options} --idle sleep"));
    refused(&format!("{address} --tls-ca {at}/ca.pem"), "is not for the name \"127.0.0.1\"");
}
