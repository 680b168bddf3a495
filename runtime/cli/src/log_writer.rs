//! The daemon's log, written by a thread of its own. A reactor logs too, and a pipe that nobody reads would
//! otherwise stop it, with all of its clients.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread;
use std::time::Duration;
use verbring::Result;
use verbring_cli::cannot;

/// Lines that may wait to be written. Further ones are only counted.
const MAX_WAITING: usize = 4096;
/// How long the process waits for those at its end.
const PATIENCE: Duration = Duration::from_secs(1);

enum Entry {
    Line(Vec<u8>),
    /// Hung up once all before it is written.
    Mark(#[expect(dead_code, reason = "it is only dropped")] std::sync::mpsc::Sender<()>),
}

/// Each write is a line.
#[derive(Clone)]
pub(crate) struct LogWriter {
    entries: SyncSender<Entry>,
    /// `Relaxed`: a statistic.
    dropped: Arc<AtomicU64>,
}

impl LogWriter {
    pub(crate) fn start() -> Result<Self> {
        let ((entries, waiting), dropped) = (sync_channel(MAX_WAITING), Arc::default());
        let count = Arc::clone(&dropped);
        let thread = thread::Builder::new().name("verbring-log".into());
        thread
            .spawn(move || write_out(waiting, &count))
            .map_err(|it| cannot("start a thread", it))?;
        Ok(Self { entries, dropped })
    }

    /// Returns once the lines so far are written, unless the log is stuck.
    pub(crate) fn catch_up(&self) {
        let (mark, written) = channel();
        _ = self.entries.try_send(Entry::Mark(mark));
        _ = written.recv_timeout(PATIENCE);
    }
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.entries.try_send(Entry::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A line that cannot be written has nowhere to be reported.
fn write_out(entries: Receiver<Entry>, dropped: &AtomicU64) {
    for entry in entries {
        if let Entry::Line(line) = &entry {
            _ = io::stderr().write_all(line);
        }
        if let count @ 1.. = dropped.swap(0, Relaxed) {
            _ = writeln!(
                io::stderr(),
                "verbring: dropped {count} lines, since the log was not being read"
            );
        }
    }
}
