//! What a supervisor or a shell does to the daemon: signals, masks and limits.

use crate::support::*;
use rustix::process::Signal;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

/// `wrapper` goes on from `env`.
fn wrapped(wrapper: &str, arguments: &str, socket: &Path) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper.split_whitespace()).arg(env!("CARGO_BIN_EXE_verbring"));
    command.args(arguments.split_whitespace()).env("VERBRING_SOCKET", socket);
    command.env_remove("NOTIFY_SOCKET");
    command
}

fn start(command: &mut Command, socket: &Path) -> Process {
    let mut daemon = Process::start(command);
    daemon.await_line(&format!("listening on {}", socket.display()));
    daemon
}

#[test]
fn a_hang_up_or_a_blocked_sigterm_stops_it_in_good_order() {
    for (wrapper, signal) in
        [("--default-signal=HUP", Signal::HUP), ("--block-signal", Signal::TERM)]
    {
        let (_directory, socket) = fresh_socket();
        let mut daemon = start(&mut wrapped(wrapper, "daemon", &socket), &socket);
        daemon.signal(signal);
        assert!(daemon.end().success() && !socket.exists(), "{wrapper}");
    }
}

#[test]
fn under_nohup_a_hang_up_stays_ignored() {
    let (_directory, socket) = fresh_socket();
    let daemon = start(&mut wrapped("--ignore-signal=HUP", "daemon", &socket), &socket);
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.child.id())).unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & 1, 1);
}

#[test]
fn a_limit_on_cpu_time_is_named() {
    let (directory, socket) = fresh_socket();
    let log = directory.path().join("log");
    let mut command = wrapped("prlimit --cpu=2", "daemon --idle busy --unpinned", &socket);
    let mut daemon = start(command.stderr(File::create(&log).unwrap()), &socket);
    assert_eq!((daemon.end().code(), socket.exists()), (Some(1), false));
    assert!(fs::read_to_string(log).unwrap().contains("ulimit -t"));
}

#[test]
fn a_log_at_the_limit_on_file_size_costs_only_its_lines() {
    let (directory, socket) = fresh_socket();
    let log = File::options().create(true).append(true).open(directory.path().join("log")).unwrap();
    log.set_len(8_000_000).unwrap();
    let mut command = wrapped("prlimit --fsize=8000000", "daemon --log debug", &socket);
    let mut daemon = start(command.stderr(log), &socket);
    assert_works(&attach(&socket, small()).unwrap());
    daemon.signal(Signal::TERM);
    assert!(daemon.end().success());
}

#[test]
fn a_log_that_nobody_reads_stops_no_client() {
    let ((_directory, socket), (_unread, mut log)) = (fresh_socket(), std::io::pipe().unwrap());
    let room = rustix::pipe::fcntl_getpipe_size(&log).unwrap();
    std::io::Write::write_all(&mut log, &vec![b'\n'; room]).unwrap();
    for (level, signal, code) in [("debug", Signal::TERM, 0), ("off", Signal::XCPU, 1)] {
        let mut command = wrapped("", &format!("daemon --log {level}"), &socket);
        let mut daemon = start(command.stderr(log.try_clone().unwrap()), &socket);
        assert_works(&attach(&socket, small()).unwrap());
        daemon.signal(signal);
        assert_eq!(daemon.end().code(), Some(code));
    }
}

#[test]
fn unpinned_reactors_show_no_cpu() {
    let daemon = Daemon::start(&format!("--unpinned --cpus {}", verbring::allowed_cpus()[0]));
    assert_eq!(verbring::Daemon::stats_at(&daemon.socket).unwrap().reactors[0].cpu, None);
}

#[test]
fn the_doctor_names_a_low_limit() {
    let report = wrapped("prlimit --fsize=100000000", "doctor", Path::new("")).output().unwrap();
    assert!(String::from_utf8_lossy(&report.stdout).contains("prlimit --fsize=unlimited"));
}
