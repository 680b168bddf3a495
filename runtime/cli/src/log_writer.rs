//! The daemon's log, written by a thread of its own. A reactor logs too, and a pipe that nobody reads would
//! otherwise stop it, with all of its clients.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};
use verbring::Result;
use verbring_cli::cannot;

/// Lines that may wait to be written. Further ones are only counted.
const MAX_WAITING: usize = 4096;
/// How long the process waits for those at its end.
const PATIENCE: Duration = Duration::from_secs(1);

/// Of lines. They guard no data, so `Relaxed` unless it says otherwise.
#[derive(Default)]
struct Counts {
    queued: AtomicU64,
    written: AtomicU64,
    dropped: AtomicU64,
}

/// Each write is a line.
#[derive(Clone)]
pub(crate) struct LogWriter {
    lines: SyncSender<Vec<u8>>,
    counts: Arc<Counts>,
}

impl LogWriter {
    pub(crate) fn start() -> Result<Self> {
        let ((lines, waiting), counts) = (sync_channel(MAX_WAITING), Arc::default());
        let (shared, thread) =
            (Arc::clone(&counts), thread::Builder::new().name("verbring-log".into()));
        thread
            .spawn(move || write_out(waiting, &shared))
            .map_err(|it| cannot("start a thread", it))?;
        Ok(Self { lines, counts })
    }

    /// For the process's last words: adds `text`, and waits until it is written, unless the log is stuck.
    pub(crate) fn end_with(&self, text: &str) {
        _ = self.clone().write(text.as_bytes());
        let (queued, deadline) = (self.counts.queued.load(Relaxed), Instant::now() + PATIENCE);
        // Acquire: pairs with `write_out`.
        while self.counts.written.load(Acquire) < queued && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Counts { queued, dropped, .. } = &*self.counts;
        let is_queued = self.lines.try_send(line.into()).is_ok();
        if is_queued { queued } else { dropped }.fetch_add(1, Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A line that cannot be written has nowhere to be reported.
fn write_out(lines: Receiver<Vec<u8>>, counts: &Counts) {
    for line in lines {
        _ = io::stderr().write_all(&line);
        if let count @ 1.. = counts.dropped.swap(0, Relaxed) {
            _ = writeln!(
                io::stderr(),
                "verbring: dropped {count} lines, since the log was not being read"
            );
        }
        // Release: the line is out before the process ends.
        counts.written.fetch_add(1, Release);
    }
}
