//! A daemon in a process of its own: this program, started again.

use std::env;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;
use verbring::{Daemon, DaemonConfig, Mode, allowed_cpus};

const SERVE_AT: &str = "VERBRING_TEST_SERVE_AT";

pub struct DaemonProcess {
    socket: PathBuf,
    /// `None` for a daemon that `VERBRING_TEST_DAEMON` named.
    own: Option<(Child, TempDir)>,
}

impl DaemonProcess {
    pub fn start() -> Self {
        if let Some(socket) = env::var_os("VERBRING_TEST_DAEMON") {
            return Self { socket: socket.into(), own: None };
        }
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(SERVE_AT, &socket).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut daemon = Self { socket, own: Some((command.spawn().unwrap(), folder)) };
        let output = daemon.own.as_mut().and_then(|(child, _)| child.stdout.take()).unwrap();
        assert!(BufReader::new(output).lines().next().is_some(), "the daemon did not start");
        daemon
    }

    pub fn mode(&self) -> Mode {
        Mode::Daemon(self.socket.clone())
    }
}

impl Drop for DaemonProcess {
    fn drop(&mut self) {
        if let Some((child, _)) = &mut self.own {
            // Waiting closes its input first.
            let status = child.wait().unwrap();
            assert!(status.success() || std::thread::panicking(), "the daemon ended with {status}");
        }
    }
}

/// In the child: serves until its input is closed, so that it never outlives the tests.
pub fn serve_if_asked() {
    let Some(socket) = env::var_os(SERVE_AT) else { return };
    let mut config = DaemonConfig::new(socket);
    config.reactors.cpus = allowed_cpus().into_iter().take(2).collect();
    config.trust_files = true;
    let daemon = Daemon::start(config).unwrap();
    println!("ready");
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    daemon.shutdown(super::PATIENCE).unwrap();
    std::process::exit(0);
}
