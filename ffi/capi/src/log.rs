//! Handing the runtime's log to the application.

use crate::error::{invalid, status};
use crate::foreign::required;
use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::util::SubscriberInitExt;

#[derive(Clone, Copy)]
struct Sink {
    write: extern "C" fn(c_int, *const c_char, *mut c_void),
    priority: c_int,
    argument: *mut c_void,
}

// SAFETY: the argument is only handed back to C, which has agreed to calls from any thread.
unsafe impl Send for Sink {}
// SAFETY: as above.
unsafe impl Sync for Sink {}

impl MakeWriter<'_> for Sink {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        *self
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        let priority = match *event.level() {
            Level::ERROR => libc::LOG_ERR,
            Level::WARN => libc::LOG_WARNING,
            _ => self.priority,
        };
        Self { priority, ..*self }
    }
}

impl io::Write for Sink {
    /// The formatter writes each line whole.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        (self.write)(self.priority, CString::new(line.trim_ascii())?.as_ptr(), self.argument);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends the log, which tells of fallbacks and lost peers and is otherwise dropped, to `write`,
/// a line at a time with its syslog priority and `argument`. Any thread may call it, and it must
/// not call the library. Once a process.
#[unsafe(no_mangle)]
pub extern "C" fn vr_log_to(
    write: Option<extern "C" fn(priority: c_int, line: *const c_char, argument: *mut c_void)>,
    argument: *mut c_void,
) -> c_int {
    status(|| {
        let write = required(write, "the function")?;
        let lines = tracing_subscriber::fmt().without_time().with_target(false).with_level(false);
        // Another crate of the build may have turned colours on.
        let lines = lines.with_ansi(false);
        let logger = lines.with_writer(Sink { write, priority: libc::LOG_INFO, argument }).finish();
        logger.try_init().map_err(|_| invalid("the log has a function already; set it once"))
    })
}
