//! Handing the runtime's log to the application.

use crate::error::{invalid, status};
use crate::foreign::required;
use std::ffi::{CString, c_char, c_int};
use std::io;
use tracing_subscriber::util::SubscriberInitExt;

struct Sink(extern "C" fn(line: *const c_char));

impl io::Write for Sink {
    /// The formatter writes each line whole.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0(CString::new(line.trim_ascii())?.as_ptr());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends the log, which tells of fallbacks and lost peers and is otherwise dropped, to `write`,
/// a line at a time. Any thread may call it, and it must not call the library. Once a process.
#[unsafe(no_mangle)]
pub extern "C" fn vr_log_to(write: Option<extern "C" fn(line: *const c_char)>) -> c_int {
    status(|| {
        let write = required(write, "the function")?;
        let lines = tracing_subscriber::fmt().without_time().with_target(false);
        let logger = lines.with_writer(move || Sink(write)).finish();
        logger.try_init().map_err(|_| invalid("the log has a function already; set it once"))
    })
}
