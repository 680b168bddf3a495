//! Runs each example as a user would.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

struct EchoServer {
    process: Child,
    address: String,
}

impl EchoServer {
    fn start(address: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_echo-server"));
        let mut process = command.arg(address).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.trim().strip_prefix("listening on ").expect("it is ready").to_owned();
        Self { process, address }
    }
}

impl Drop for EchoServer {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn shm(name: &str) -> String {
    format!("shm://examples-{name}-{}", std::process::id())
}

fn attempt(program: &str, arguments: &[&str]) -> Output {
    Command::new("timeout").args(["120", program]).args(arguments).output().unwrap()
}

fn run(program: &str, arguments: &[&str]) -> String {
    let output = attempt(program, arguments);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_echo_client_hears_itself() {
    for address in [&shm("echo"), "tcp://127.0.0.1:0"] {
        let server = EchoServer::start(address);
        assert_eq!(run(env!("CARGO_BIN_EXE_echo-client"), &[&server.address, "hello"]), "hello\n");
    }
}

#[test]
fn the_echo_client_says_when_nobody_listens() {
    let output = attempt(env!("CARGO_BIN_EXE_echo-client"), &[&shm("nobody"), "hello"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("nobody is listening"), "{output:?}");
}

#[test]
fn every_peer_of_ping_pong_is_answered() {
    let output = run(env!("CARGO_BIN_EXE_ping-pong"), &[&shm("ping-pong"), "100"]);
    assert_eq!(output, "100 peers, 0 of them on the shared receive queue\n10000 pongs\n");
}

#[test]
fn each_pinned_reactor_carries_its_calls() {
    let server = EchoServer::start(&shm("pinned"));
    let cpus = verbring::allowed_cpus().into_iter().rev().take(2);
    let expected: String = cpus.map(|cpu| format!("1000 calls on CPU {cpu}\n")).collect();
    assert_eq!(run(env!("CARGO_BIN_EXE_pinned"), &[&server.address]), expected);
}

#[test]
fn every_tokio_task_is_answered() {
    let output = run(env!("CARGO_BIN_EXE_tokio-tasks"), &["tcp://127.0.0.1:0"]);
    assert_eq!(output.lines().count(), 100);
    assert!((0..100).all(|number| output.contains(&format!("TASK {number}\n"))), "{output}");
}
