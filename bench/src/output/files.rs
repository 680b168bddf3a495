//! The files that a run can write, two of them in HdrHistogram's formats.

use super::{Report, plot};
use crate::cannot;
use crate::load::{Interval, Latencies};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use std::error::Error;
use std::fs::{self, File};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use verbring::Result;

/// Lines of an .hgrm for each halving of the distance to 100%, as HdrHistogram's tools have.
const TICKS: u32 = 5;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Output")]
pub(crate) struct Files {
    /// Writes the percentile distribution, in microseconds; with --all-sizes, a file a size
    #[arg(long, value_name = "FILE")]
    hgrm: Option<PathBuf>,
    /// Writes an HdrHistogram log with a histogram a second, in nanoseconds
    #[arg(long, value_name = "FILE")]
    hlog: Option<PathBuf>,
    /// Draws latency against percentile
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

/// An interval log that a thread of its own compresses and writes.
pub(crate) struct Log {
    pub intervals: Sender<Interval>,
    writer: JoinHandle<Result<()>>,
}

impl Log {
    /// Waits for every clone of the sender to go.
    pub(crate) fn finish(self) -> Result<()> {
        drop(self.intervals);
        self.writer.join().expect("the log's writer does not panic")
    }
}

fn unwritable<E: std::fmt::Display>(path: &Path) -> impl FnOnce(E) -> verbring::Error {
    move |cause| {
        cannot(format!("write {}", path.display()))(format!("{cause}; choose another file"))
    }
}

impl Files {
    /// Finds an unwritable file before the run rather than after it, and changes none.
    pub(crate) fn check(&self) -> Result<()> {
        for path in [&self.hgrm, &self.hlog, &self.plot].into_iter().flatten() {
            // Opening and closing a pipe would end its reader.
            if path.metadata().is_ok_and(|it| it.file_type().is_fifo()) {
                continue;
            }
            let is_new = path.symlink_metadata().is_err();
            File::options().append(true).create(true).open(path).map_err(unwritable(path))?;
            if is_new {
                fs::remove_file(path).map_err(unwritable(path))?;
            }
        }
        Ok(())
    }

    pub(crate) fn start_log(&self, is_sweep: bool) -> Option<Log> {
        let path = self.hlog.clone()?;
        let (intervals, received) = mpsc::channel();
        let write = move || write_log(&path, received, is_sweep).map_err(unwritable(&path));
        Some(Log { intervals, writer: thread::spawn(write) })
    }

    /// A last case that was cut short before it measured anything replaces no file.
    pub(crate) fn write(&self, reports: &[Report], is_sweep: bool) -> Result<()> {
        let is_void = |last: &Report| last.measured.is_cut_short && last.ops == 0;
        let reports = &reports[..reports.len() - usize::from(reports.last().is_some_and(is_void))];
        let write = |path: &Path, text: String| fs::write(path, text).map_err(unwritable(path));
        if let Some(path) = &self.hgrm {
            for report in reports {
                let path =
                    if is_sweep { suffixed(path, &report.size.to_string()) } else { path.clone() };
                write(&path, distribution(&report.measured.latencies))?;
                for (stage, latencies) in report.stages() {
                    write(&suffixed(&path, &stage.replace(' ', "-")), distribution(latencies))?;
                }
            }
        }
        match &self.plot {
            Some(path) if !reports.is_empty() => {
                write(path, plot::draw(reports).map_err(cannot("draw the plot"))?)
            }
            _ => Ok(()),
        }
    }
}

/// `a.hgrm` becomes `a-suffix.hgrm`.
fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.extend(["-".as_ref(), suffix.as_ref()]);
    name.extend(path.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
    path.with_file_name(name)
}

fn distribution(Latencies(histogram): &Latencies) -> String {
    let mut text = "       Value     Percentile TotalCount 1/(1-Percentile)\n\n".to_owned();
    let mut total = 0;
    for step in histogram.iter_quantiles(TICKS) {
        total += step.count_since_last_iteration();
        let (micros, quantile) =
            (step.value_iterated_to() as f64 / 1e3, step.quantile_iterated_to());
        text += &format!("{micros:12.3} {quantile:2.12} {total:10}");
        if quantile < 1.0 {
            text += &format!(" {:14.2}", 1.0 / (1.0 - quantile));
        }
        text.push('\n');
    }
    let [mean, deviation, max] =
        [histogram.mean(), histogram.stdev(), histogram.max() as f64].map(|nanos| nanos / 1e3);
    let buckets = usize::from(histogram.buckets());
    let sub_buckets = 2 * histogram.distinct_values() / (buckets + 1);
    text + &format!(
        "#[Mean    = {mean:12.3}, StdDeviation   = {deviation:12.3}]\n\
         #[Max     = {max:12.3}, Total count    = {total:12}]\n\
         #[Buckets = {buckets:12}, SubBuckets     = {sub_buckets:12}]\n"
    )
}

/// Leaves the file alone if no interval comes.
fn write_log(
    path: &Path,
    received: Receiver<Interval>,
    tagged: bool,
) -> Result<(), Box<dyn Error>> {
    let mut intervals = received.into_iter().peekable();
    let Some(began) = intervals.peek().map(|first| first.ended - first.length) else {
        return Ok(());
    };
    let (mut file, mut serializer) = (File::create(path)?, V2DeflateSerializer::new());
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("Round trips in nanoseconds; each interval's maximum is in milliseconds.")
        .with_start_time(began)
        .with_base_time(began)
        .with_max_value_divisor(1e6)
        .begin_log_with(&mut file, &mut serializer)?;
    for Interval { size, ended, length, latencies } in intervals {
        let start = (ended - length).duration_since(began).unwrap_or_default();
        let size = size.to_string();
        log.write_histogram(&latencies.0, start, length, Tag::new(&size).filter(|_| tagged))?;
    }
    Ok(())
}
