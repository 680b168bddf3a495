//! The results, as Markdown.

use crate::figures::Summary;
use crate::peers::ucx_version;
use crate::rows::{Row, Target};
use crate::subject::Setting;
use verbring_bench::units;

pub fn listing(row: &Row) -> String {
    let subjects: String = row.subjects().map(|subject| format!("\n    {subject}")).collect();
    format!("{}: {}{subjects}", row.name, row.case)
}

pub fn heading() -> &'static str {
    "| Row | Case | verbring | Against | Theirs | Ratio | Spread | Target | Met |\n\
     | --- | --- | ---: | --- | ---: | ---: | --- | --- | --- |"
}

pub fn line(row: &Row, summary: &Result<Summary, String>) -> String {
    let score = |score: f64| match row.peer {
        Some(_) => format!("{score:.2}"),
        None => row.ours.metric.show(score),
    };
    let target = match row.target {
        Target::AtMost(bound) => format!("≤ {}", score(bound)),
        Target::AtLeast(bound) => format!("≥ {}", score(bound)),
        Target::None => String::new(),
    };
    let (name, case) = (&row.name, &row.case);
    let against = row.peer.as_ref().map_or("", |(name, _)| name);
    let summary = match summary {
        Ok(summary) => summary,
        Err(why) => {
            let why = why.replace(['|', '\n', '`'], " ");
            return format!(
                "| `{name}` | {case} | | {against} | | | | {target} | **failed**: `{why}` |"
            );
        }
    };
    let ours = row.ours.metric.show(summary.ours);
    let (theirs, ratio) = match (&row.peer, summary.peer) {
        (Some((_, side)), Some(figure)) => (side.metric.show(figure), score(summary.score)),
        _ => Default::default(),
    };
    let spread = format!("{}–{}", score(summary.spread.0), score(summary.spread.1));
    let met = summary.is_met.map_or("", |is_met| if is_met { "yes" } else { "**no**" });
    format!(
        "| `{name}` | {case} | {ours} | {against} | {theirs} | {ratio} | {spread} | {target} | {met} |"
    )
}

pub fn method(setting: &Setting, rounds: u16) -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let processor = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let ucx = ucx_version().map(|version| format!(", UCX {version}")).unwrap_or_default();
    let ([first, second], time) = (setting.cpus, units::nanos(setting.time.as_nanos() as f64));
    let build = if cfg!(debug_assertions) { " **This is a debug build.**" } else { "" };
    format!(
        "Medians of {rounds} alternating runs of about {time} each; a round trip is a run's p50. \
         The ratio is the median of the paired ratios, ours over theirs, and the spread runs from \
         the lowest to the highest. Emulated rows compare each side's best run. \
         CPUs {first} and {second} of {processor}, Linux {kernel}{ucx}.{build}"
    )
}
