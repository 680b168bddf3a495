//! What the runtime promises about the process that it runs in: stopping, waking, memory, system
//! calls, and errors that people can act on.
//!
//! The tests run one at a time, since many of them count what the whole process does.

/// Lists a file's tests. One with `unless` is ignored where that gives a reason.
macro_rules! tests {
    ($($test:ident $(unless $obstacle:expr)?,)*) => {
        pub const TESTS: &[crate::Test] = &[$(crate::Test {
            path: concat!(module_path!(), "::", stringify!($test)),
            run: $test,
            obstacles: &[$($obstacle)?],
        },)*];
    };
}

mod crowds;
mod echo;
mod errors;
mod flow;
mod frames;
mod memory;
mod paths;
mod process;
mod secrets;
mod steady_state;
mod stopping;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "tls")]
mod tls;
mod waking;

use libtest_mimic::{Arguments, Completion, Trial};
use std::process::{Command, ExitCode, Stdio};

struct Test {
    path: &'static str,
    run: fn(),
    obstacles: &'static [fn() -> Option<&'static str>],
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches("runtime::")
    }
}

const NO_TIMERS: &str = "VERBRING_TEST_NO_TIMERS";

fn run_without_timers(test: &Test) {
    let mut child = Command::new(std::env::current_exe().unwrap());
    let child = child.args(["--exact", test.name()]).env(NO_TIMERS, "1").stderr(Stdio::inherit());
    let said = String::from_utf8(child.output().unwrap().stdout).unwrap();
    assert!(said.contains("ok. 1 passed"), "{said}");
}

const TESTS: &[&[Test]] = &[
    steady_state::TESTS,
    stopping::TESTS,
    flow::TESTS,
    waking::TESTS,
    memory::TESTS,
    crowds::TESTS,
    strangers::TESTS,
    errors::TESTS,
    frames::TESTS,
    paths::TESTS,
    secrets::TESTS,
    #[cfg(feature = "tls")]
    tls::TESTS,
];

fn main() -> ExitCode {
    support::serve_if_asked();
    steady_state::be_watched_if_asked();
    let trial = |test: &'static Test| {
        Trial::ignorable_test(test.name(), || {
            if let Some(reason) = test.obstacles.iter().find_map(|obstacle| obstacle()) {
                return Ok(Completion::ignored_with(reason));
            }
            if frames::needs_no_timers(test.path) && std::env::var_os(NO_TIMERS).is_none() {
                run_without_timers(test);
            } else {
                process::within_patience(test.run);
            }
            Ok(Completion::Completed)
        })
    };
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, TESTS.iter().copied().flatten().map(trial).collect()).exit_code()
}
