//! Reports for people.

use super::{Percentiles, Report};
use crate::case::{BodyKind, Order, name};
use crate::units::{bytes, count, nanos};
use verbring::PathInfo;

/// Everything that the figures depend on, as labels and values.
pub(super) fn facts(report: &Report) -> Vec<(&'static str, String)> {
    let bulk_path = report.bulk_path.map_or(super::NONE.to_owned(), |path| path.to_string());
    let link = format!("{}, device {}, bulk path {bulk_path}", report.transport, report.device);
    let load = match report.rate {
        Some(rate) => format!("open loop at {}/s, timed from each scheduled start", count(rate)),
        None => "closed loop".to_owned(),
    };
    let details = [
        (report.verify, ", every byte verified".to_owned()),
        (report.tls, ", over TLS".to_owned()),
        (report.secret, ", with a secret".to_owned()),
        (report.body != BodyKind::Pool, format!(", {} bodies", name(report.body))),
        (report.place, ", placed by their receivers".to_owned()),
        (report.untouched, ", payloads untouched".to_owned()),
        (report.header > 0, format!(", {} B headers", report.header)),
        (report.delay_ns > 0, format!(", replies delayed by {}", nanos(report.delay_ns as f64))),
        (report.order == Order::Random, ", connections taken at random".to_owned()),
        (report.clients > 1, format!(", {} clients in turn", report.clients)),
        (report.rings > 1, format!(", {} rings in turn", report.rings)),
    ];
    let details: String =
        details.into_iter().filter_map(|(is_so, text)| is_so.then_some(text)).collect();
    let mut facts = vec![
        ("transport", link),
        ("mode", report.placement.describe_mode()),
        ("pinning", report.placement.describe_pinning()),
        ("load", load + &details),
    ];
    if report.connections > 1 {
        let time = nanos(report.connect_ns as f64);
        facts.push(("connections", format!("{}, all up in {time}", report.connections)));
    }
    facts.extend(report.paths.iter().map(|path| ("path", describe(path))));
    facts
}

fn describe(path: &PathInfo) -> String {
    let PathInfo { peer, state, losses, counters, .. } = path;
    let [sent, received] =
        [counters.bytes_sent, counters.bytes_received].map(|it| bytes(it as f64));
    let kind = if path.standby { " (standby)" } else { "" };
    format!("{peer}{kind}: {state}, {sent} sent, {received} received, losses: {losses}")
}

fn labelled(facts: &[(&str, String)]) -> String {
    facts.iter().map(|(label, value)| format!("{label:<13}{value}\n")).collect()
}

pub(crate) fn setting(report: &Report) -> String {
    labelled(&facts(report))
}

/// One case, with a table of percentiles.
pub(crate) fn in_full(report: &Report) -> String {
    let mut lines = vec![("case", report.case.to_string())];
    lines.extend(facts(report));
    let (ops, errors, time) = (report.ops, report.errors, nanos(report.elapsed_ns as f64));
    lines.push(("operations", format!("{ops} in {time}; errors: {errors}")));
    if report.unsent > 0 {
        lines.push(("behind", format!("{} more were due, and never started", report.unsent)));
    }
    let (rate, bandwidth) = (count(report.ops_per_s), bytes(report.bytes_per_s));
    lines.push(("throughput", format!("{rate} ops/s, {bandwidth}/s")));

    let line = |name: &str, cells: [String; 8]| {
        format!("\n{name:<16}{}", cells.map(|cell| format!("{cell:>9}")).concat())
    };
    let figures = |name: &str, of: Percentiles| {
        let times = [of.min, of.mean, of.p50, of.p90, of.p99, of.p999, of.p9999, of.max];
        line(name, times.map(|time| nanos(time as f64)))
    };
    let heads = ["min", "mean", "p50", "p90", "p99", "p99.9", "p99.99", "max"];
    let mut text = labelled(&lines) + &line("latency", heads.map(str::to_owned));
    text += &figures("round trip", report.latency_ns);
    text.extend(report.stages().map(|(stage, latencies)| figures(stage, latencies.into())));
    text
}

fn columns(cells: [&str; 9]) -> String {
    let [case, transport, mode, rate, bandwidth, times @ ..] = cells;
    let times = times.map(|time| format!("{time:>9}")).concat();
    format!("{case:<24} {transport:<5}{mode:<9}{rate:>8}{bandwidth:>10}{times}")
}

pub(crate) fn heading() -> String {
    columns(["case", "over", "mode", "ops/s", "bytes/s", "p50", "p99", "p99.9", "max"])
}

/// One case among many, under [`heading`].
pub(crate) fn row(report: &Report) -> String {
    let line = |cells: [&str; 5], of: Percentiles| {
        let [p50, p99, p999, max] =
            [of.p50, of.p99, of.p999, of.max].map(|time| nanos(time as f64));
        let [case, transport, mode, rate, bandwidth] = cells;
        columns([case, transport, mode, rate, bandwidth, &p50, &p99, &p999, &max])
    };
    let (case, mode) = (report.case.to_string(), name(report.placement.mode));
    let (rate, bandwidth) = (count(report.ops_per_s), bytes(report.bytes_per_s));
    let mut lines =
        vec![line([&case, &report.transport, &mode, &rate, &bandwidth], report.latency_ns)];
    for (stage, latencies) in report.stages() {
        lines.push(line([&format!("  {stage}"), "", "", "", ""], latencies.into()));
    }
    let shortfalls = [(report.errors, "failed"), (report.unsent, "were due, and never started")];
    let shortfalls = shortfalls.into_iter().filter(|&(count, _)| count > 0);
    lines.extend(shortfalls.map(|(count, what)| format!("  {count} more {what}")));
    lines.join("\n")
}
