use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use verbring_bench::Child;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_verbring-bench");
pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const DEADLINE: Duration = Duration::from_secs(120);

/// Every bench pins itself to the same CPUs, so tests that load them take turns.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static CPUS: Mutex<()> = Mutex::new(());
    CPUS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a server to listen on.
pub fn fresh_address(transport: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    match transport {
        // Relaxed: only a counter.
        "shm" => format!("shm://bench-test-{}-{}", std::process::id(), NEXT.fetch_add(1, Relaxed)),
        _ => "tcp://127.0.0.1:0".to_owned(),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let since = Instant::now();
    while !is_so() {
        assert!(since.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A running `verbring-bench`.
pub struct Bench(pub Child);

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Bench {
    pub fn start(arguments: &str) -> Self {
        Self::start_command(Command::new(PROGRAM).args(arguments.split_whitespace()))
    }

    pub fn start_command(command: &mut Command) -> Self {
        Self(Child::start(command.stderr(Stdio::piped()), Signal::KILL).unwrap())
    }

    /// A server, and its address.
    pub fn serve(transport: &str, options: &str) -> (Self, String) {
        let mut server = Self::start(&format!("serve {} {options}", fresh_address(transport)));
        let address = server.address();
        (server, address)
    }

    pub fn address(&mut self) -> String {
        let mut line = String::new();
        BufReader::new(self.0.process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().strip_prefix("listening on ").expect("it comes up").to_owned()
    }

    pub fn id(&self) -> u32 {
        self.0.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0.process), signal).unwrap();
    }

    /// No output here outgrows a pipe.
    #[track_caller]
    pub fn end(mut self) -> Ended {
        let process = &mut self.0.process;
        wait_until("the bench ends", || process.try_wait().unwrap().is_some());
        let (mut out, mut err) = (String::new(), String::new());
        process.stdout.take().unwrap().read_to_string(&mut out).unwrap();
        process.stderr.take().unwrap().read_to_string(&mut err).unwrap();
        Ended { code: process.wait().unwrap().code(), out, err }
    }
}

impl Ended {
    pub fn reports(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).expect("a line is JSON")).collect()
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// The report of a run that began and then failed.
    #[track_caller]
    pub fn failed_report(&self) -> Value {
        assert_eq!(self.code, Some(1), "{self:#?}");
        let report = self.reports().pop().unwrap_or_else(|| panic!("no report: {self:#?}"));
        assert!(self.err.contains(report["error"].as_str().unwrap()), "{self:#?}");
        report
    }
}

/// The report of a run that must pass.
#[track_caller]
pub fn run(options: &str) -> Value {
    let ended = Bench::start(&format!("run --json {options}")).end();
    assert_eq!(ended.code, Some(0), "{options}: {ended:#?}");
    let [report] = ended.reports().try_into().expect("there is one case");
    assert_eq!(report["errors"], 0, "{options}");
    report
}

#[track_caller]
pub fn number(report: &Value, pointer: &str) -> f64 {
    report
        .pointer(pointer)
        .and_then(Value::as_f64)
        .unwrap_or_else(|| panic!("no {pointer}: {report}"))
}
