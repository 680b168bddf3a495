//! What a measurement found, and who follows it meanwhile.

use crate::case::{Case, Length};
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::time::{Duration, SystemTime};
use verbring::{Error, ErrorKind};

/// Longer latencies are recorded as this: an hour.
const LONGEST: u64 = 3_600_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

/// A histogram of nanoseconds that never allocates as it records.
#[derive(Clone)]
pub struct Latencies(pub(crate) Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(LONGEST, SIGNIFICANT_DIGITS).expect("the bounds are valid"))
    }
}

impl Latencies {
    /// Counts `count` operations that each took `nanos`.
    #[inline(always)]
    pub fn record(&mut self, nanos: u64, count: u64) {
        self.0.saturating_record_n(nanos, count);
    }
}

/// The latencies of a stretch of a case.
pub(crate) struct Interval {
    pub size: usize,
    pub ended: SystemTime,
    pub length: Duration,
    pub latencies: Latencies,
}

/// The result of a case.
#[derive(Default)]
pub struct Measured {
    /// Operations that succeeded; one-way messages once confirmed.
    pub(crate) ops: u64,
    /// Operations that failed, or whose bytes were wrong.
    pub(crate) errors: u64,
    pub(crate) wrong: u64,
    /// Operations of an open loop that were due, but had not started when the time was up.
    pub(crate) unsent: u64,
    pub(crate) elapsed: Duration,
    /// Of whole round trips.
    pub latencies: Latencies,
    /// In the submission ring, in flight, and in the completion ring.
    pub(crate) stages: Option<Box<[Latencies; 3]>>,
    /// The first error, or the one that ended the case.
    pub(crate) cause: Option<Error>,
    /// Whether that ends the run, as anything but a missed deadline does.
    pub(crate) is_cut_short: bool,
}

impl Measured {
    /// Why the case does not pass, if it does not.
    pub fn failure(&self) -> Option<Error> {
        let cause = self.cause.as_ref()?;
        Some(match self.errors {
            0 => cause.clone(),
            1 => Error::new(cause.kind(), format!("1 operation failed: {cause}")),
            errors => Error::new(cause.kind(), format!("{errors} operations failed: {cause}")),
        })
    }

    pub(super) fn count_wrong(&mut self, operations: u64) {
        if operations > 0 {
            self.errors += operations;
            self.wrong += operations;
            let detail = "wrong bytes arrived; please report this, with the command line";
            self.cut_short(Error::new(ErrorKind::Protocol, detail));
        }
    }

    pub(super) fn cut_short(&mut self, cause: Error) {
        (self.cause, self.is_cut_short) = (Some(cause), true);
    }
}

/// Those who follow a measurement. They have threads of their own, to keep out of its way. The
/// default is nobody.
#[derive(Default)]
pub struct Watch {
    stop: Arc<AtomicBool>,
    bar: Option<ProgressBar>,
    pub(super) intervals: Option<Sender<Interval>>,
}

impl Watch {
    /// With a progress bar, if standard error is a terminal.
    pub(crate) fn new(stop: Arc<AtomicBool>, intervals: Option<Sender<Interval>>) -> Self {
        let bar = Some(ProgressBar::no_length()).filter(|bar| !bar.is_hidden());
        let watch = Self { stop, bar, intervals };
        watch.end();
        if let Some(bar) = &watch.bar {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        watch
    }

    pub(super) fn is_stopped(&self) -> bool {
        // Relaxed: the flag guards no data.
        self.stop.load(Relaxed)
    }

    pub(super) fn begin(&self, case: &Case) {
        let Some(bar) = &self.bar else { return };
        bar.set_position(0);
        bar.set_length(match case.length {
            Length::Time(time) => time.as_nanos() as u64,
            Length::Count(count) => count,
        });
        bar.set_message(case.to_string());
        draw(bar, "{msg} {wide_bar} {percent:>3}%");
    }

    /// In nanoseconds or operations, as the case's length is.
    pub(super) fn progress(&self, position: u64) {
        if let Some(bar) = &self.bar {
            bar.set_position(position);
        }
    }

    /// Clears the bar's line for a report. The bar stays, since a new one's thread would inherit
    /// the measuring thread's CPU.
    pub(super) fn end(&self) {
        if let Some(bar) = &self.bar {
            draw(bar, "");
        }
    }
}

fn draw(bar: &ProgressBar, template: &str) {
    bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
    bar.force_draw();
}
