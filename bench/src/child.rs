//! Processes that never outlive the one that started them.

use crate::{cannot, invalid};
use rustix::process::{self, Pid, Signal};
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use verbring::Result;

/// What a server or daemon prints, with its address, once it is ready.
pub(crate) const READY: &str = "listening on ";
/// How long a child gets to tidy up before it is killed.
const GRACE: Duration = Duration::from_secs(1);

/// A process that gets a signal when this is dropped, or when the thread that started it dies.
pub struct Child {
    /// Its standard output is a pipe.
    pub process: std::process::Child,
    signal: Signal,
}

impl Child {
    /// Starts `command` in a process group of its own, so that Ctrl-C reaches just the parent.
    pub fn start(command: &mut Command, signal: Signal) -> Result<Self> {
        let parent = process::getpid();
        let follow_parent = move || {
            process::set_parent_process_death_signal(Some(signal))?;
            let is_orphan = process::getppid() != Some(parent);
            if is_orphan { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(follow_parent) };
        let started = command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let process =
            started.map_err(cannot(format!("start {}", command.get_program().display())))?;
        Ok(Self { process, signal })
    }

    /// Waits for the address that it listens on; any other line is why it could not.
    pub(crate) fn address(&mut self) -> Result<String> {
        let output = self.process.stdout.as_mut().expect("it is a pipe");
        let mut line = String::new();
        BufReader::new(output).read_line(&mut line).map_err(cannot("hear from a child process"))?;
        match line.trim_end() {
            "" => Err(invalid("a child process died as it started; check the free memory")),
            line => line.strip_prefix(READY).map(str::to_owned).ok_or_else(|| invalid(line)),
        }
    }

    fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.is_running() {
            for signal in [self.signal, Signal::CONT] {
                _ = process::kill_process(Pid::from_child(&self.process), signal);
            }
        }
        let since = Instant::now();
        while self.is_running() && since.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(1));
        }
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
