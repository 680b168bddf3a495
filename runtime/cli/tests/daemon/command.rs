//! The command's flags, its socket file, and its place among other processes.

use crate::support::*;
use rustix::process::Signal;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

#[track_caller]
fn assert_fails(arguments: &str, socket: &Path, code: i32, words: &str) {
    let output = verbring(arguments, socket).output().unwrap();
    let line = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), line.lines().count()), (Some(code), 1), "{line}");
    assert!(line.contains(words) && !line.contains('\u{1b}'), "{line}");
}

#[test]
fn bad_input_gets_one_line() {
    let (directory, socket) = fresh_socket();
    for (arguments, code, words) in [
        ("daemon --memory lots", 2, "such as 4096"),
        ("daemon --cpus 3-1", 2, "such as 0,1"),
        ("daemon --cpus 1023", 1, "cpuset"),
        ("daemon --group no\u{1b}such", 2, "no such group"),
        ("daemon --max-clients 0", 1, "between 1 and"),
        ("daemon --max-clients 900k", 1, "between 1 and"),
        ("top --interval 0", 2, "above zero"),
        ("stats --json --prometheus", 2, "cannot be used with"),
        ("stats", 1, "start `verbring daemon`"),
        ("top", 1, "start `verbring daemon`"),
    ] {
        assert_fails(arguments, &socket, code, words);
    }
    assert_fails("daemon", &socket.join("below"), 1, "directory does not exist");
    assert_fails("daemon", &directory.path().join("x".repeat(108)), 1, "107 bytes");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let daemon = Daemon::start("");
    assert_eq!(fs::metadata(&daemon.socket).unwrap().permissions().mode() & 0o777, 0o600);
    assert_fails("daemon", &daemon.socket, 1, "in use");
    daemon.process.signal(Signal::STOP);
    assert_fails("daemon", &daemon.socket, 1, "in use");
    daemon.process.signal(Signal::CONT);
    assert_works(&daemon.attach(small()).unwrap());
    let [file, link] = ["file", "link"].map(|name| daemon.socket.with_file_name(name));
    fs::write(&file, "precious").unwrap();
    symlink(&file, &link).unwrap();
    for path in [file, link] {
        assert_fails("daemon", &path, 1, "not a socket");
        assert_eq!(fs::read_to_string(path).unwrap(), "precious");
    }
}

#[test]
fn a_daemon_leaves_its_successors_socket_alone() {
    let mut old = Daemon::start("");
    fs::remove_file(&old.socket).unwrap();
    let _new = Daemon::start_at(&old.socket, "");
    old.process.signal(Signal::INT);
    assert!(old.process.end().success());
    assert_works(&old.attach(small()).unwrap());
}

#[test]
fn the_daemon_raises_its_fd_limit_and_tells_systemd() {
    let (_directory, socket) = fresh_socket();
    let notices = socket.with_file_name("notify");
    let systemd = UnixDatagram::bind(&notices).unwrap();
    systemd.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -Sn 64 && exec "$0" daemon --socket "$1""#]);
    shell.arg(env!("CARGO_BIN_EXE_verbring")).arg(&socket).env("NOTIFY_SOCKET", notices);
    let (_daemon, mut notice) = (Process::start(&mut shell), [0; 7]);
    systemd.recv(&mut notice).unwrap();
    assert_eq!(notice, *b"READY=1");
    assert_works(&attach(&socket, small()).unwrap());
}

#[test]
fn an_idle_daemon_stops_running_altogether() {
    let daemon = Daemon::start("");
    let clients: Vec<_> = (0..10).map(|_| daemon.attach(small()).unwrap()).collect();
    clients.iter().for_each(assert_works);
    daemon.await_standstill();
}

#[test]
fn the_doctor_calls_itself_and_gives_a_command_for_each_complaint() {
    let output = verbring("doctor", &fresh_socket().1).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.success(), !text.contains("FAIL"), "{text}");
    assert!(text.contains("ok    shm ") && text.contains("ok    tcp "), "{text}");
    let complaints = text.lines().filter(|line| line.starts_with(['w', 'F'])).count();
    assert_eq!(text.matches("   $ ").count(), complaints, "{text}");
}

#[test]
fn the_manual_and_completions_cover_the_flags() {
    for arguments in ["manual", "completions bash", "completions zsh", "completions fish"] {
        let text = verbring(arguments, &fresh_socket().1).output().unwrap().stdout;
        assert!(String::from_utf8(text).unwrap().contains("prometheus"), "{arguments}");
    }
}
