//! Runs verbring in alternation with its peers and with the hardware's limits; `scripts/compare`
//! builds and starts it.

mod credentials;
mod figures;
mod front_ends;
mod limits;
mod peers;
mod plot;
mod probes;
mod rows;
mod shaped;
mod storage;
mod subject;
mod table;

use clap::{Parser, Subcommand, value_parser};
use figures::{Outcome, Pair};
use rows::Row;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;
use subject::{Setting, Subject};
use verbring_bench::units;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Longer than the guest's own limit.
const GUEST_TIME: Duration = Duration::from_secs(3600);

/// Runs verbring in alternation with its peers, and prints a Markdown table of the paired ratios.
#[derive(Parser)]
#[command(name = "compare")]
struct Cli {
    /// Names of rows, or their beginnings; `host` is all that need no guest [default: all]
    rows: Vec<String>,
    /// Lists the rows and what they run
    #[arg(long)]
    list: bool,
    /// How often each pair runs
    #[arg(long, value_name = "N", default_value = "7", value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// About how long each run measures
    #[arg(long, value_name = "T", default_value = "150ms", value_parser = units::parse_span)]
    time: Duration,
    /// Where the ratios are drawn
    #[arg(long, value_name = "FILE.svg", default_value = "target/compare.svg")]
    plot: PathBuf,
    /// Measures here whatever the rows need, and prints their outcomes as JSON
    #[arg(long, hide = true)]
    in_guest: bool,
    #[command(subcommand)]
    single: Option<Single>,
}

#[derive(Subcommand)]
enum Single {
    /// Runs one of the hardware's limits once, and prints its figures
    #[command(subcommand)]
    Limit(limits::Limit),
    /// Runs one of the cases that verbring-bench has no options for, and prints its figures
    #[command(subcommand)]
    Probe(probes::Probe),
}

fn select(names: &[String]) -> Result<Vec<Row>> {
    let is_named = |row: &Row, name: &str| match name {
        "host" => !row.is_emulated(),
        _ => row.name.starts_with(name),
    };
    let mut rows = rows::all();
    if let Some(name) = names.iter().find(|name| !rows.iter().any(|row| is_named(row, name))) {
        return Err(format!("no row's name begins with {name:?}; see --list").into());
    }
    rows.retain(|row| names.is_empty() || names.iter().any(|name| is_named(row, name)));
    Ok(rows)
}

/// Runs the rows' subjects in turn, forwards and backwards, so that neither side of a pair always
/// goes first. A subject that several rows share runs once a round.
fn alternate(rows: &[Row], setting: &Setting, rounds: u16) -> Vec<Outcome> {
    let mut subjects: Vec<&Subject> = Vec::new();
    for subject in rows.iter().flat_map(Row::subjects) {
        if !subjects.contains(&subject) {
            subjects.push(subject);
        }
    }
    let mut outcomes: Vec<Outcome> = vec![Ok(Vec::new()); rows.len()];
    for _ in 0..rounds {
        let runs: Vec<_> =
            subjects.iter().map(|&subject| (subject, subject.run(setting))).collect();
        let figure = |side: &rows::Side| {
            let (_, run) = runs.iter().find(|run| *run.0 == side.subject).expect("it has run");
            let figures = run.as_ref().map_err(|error| format!("{}: {error}", side.subject))?;
            let figure = figures.get(&side.metric).copied();
            figure.ok_or_else(|| format!("{} reports no {:?}", side.subject, side.metric))
        };
        for (row, outcome) in rows.iter().zip(&mut outcomes) {
            *outcome = outcome.clone().and_then(|mut pairs| {
                let peer = row.peer.as_ref().map(|(_, side)| figure(side)).transpose()?;
                pairs.push(Pair { ours: figure(&row.ours)?, peer });
                Ok(pairs)
            });
        }
        if outcomes.iter().all(Outcome::is_err) {
            break;
        }
        subjects.reverse();
    }
    outcomes
}

/// One boot for all the rows.
fn alternate_in_guest(rows: &[Row], rounds: u16) -> Result<Vec<Outcome>> {
    let mut guest = Command::new("scripts/guest");
    guest.arg(std::env::current_exe()?).args(["--in-guest", "--rounds", &rounds.to_string()]);
    let output = subject::output(guest.args(rows.iter().map(|row| &row.name)), GUEST_TIME)?;
    let (outcomes, remarks): (Vec<_>, Vec<_>) =
        output.lines().partition(|line| line.starts_with("[{"));
    remarks.iter().for_each(|remark| eprintln!("guest: {remark}"));
    Ok(serde_json::from_str(outcomes.last().ok_or("the guest printed no figures")?)?)
}

fn compare(cli: &Cli, setting: &Setting) -> Result<()> {
    let rows = select(&cli.rows)?;
    if cli.list {
        rows.iter().for_each(|row| println!("{}", table::listing(row)));
        return Ok(());
    }
    if cli.in_guest {
        println!("{}", serde_json::to_string(&alternate(&rows, setting, cli.rounds))?);
        return Ok(());
    }
    println!("{}", table::heading());
    let mut results = Vec::new();
    for group in rows.chunk_by(Row::shares_a_subject) {
        let outcomes = if group[0].is_emulated() {
            let failed = |error: Box<_>| vec![Err(format!("in the guest: {error}")); group.len()];
            alternate_in_guest(group, cli.rounds).unwrap_or_else(failed)
        } else {
            alternate(group, setting, cli.rounds)
        };
        for (row, outcome) in group.iter().zip(outcomes) {
            let summary = outcome.map(|pairs| figures::summarise(row, &pairs));
            println!("{}", table::line(row, &summary));
            results.push((row, summary));
        }
    }
    println!("\n{}", table::method(setting, cli.rounds));
    let summaries: Vec<_> =
        results.iter().filter_map(|(row, summary)| Some((*row, summary.as_ref().ok()?))).collect();
    let unwritable = |error| format!("cannot write {:?}: {error}; choose another --plot", cli.plot);
    std::fs::write(&cli.plot, plot::draw(&summaries)?).map_err(unwritable)?;
    match results.len() - summaries.len() {
        0 => Ok(()),
        failed => Err(format!("{failed} of the rows could not be measured; see the table").into()),
    }
}

fn run(cli: &Cli) -> Result<()> {
    let setting = Setting::new(cli.time)?;
    let figures = match &cli.single {
        None => return compare(cli, &setting),
        Some(Single::Limit(limit)) => limit.run(&setting)?,
        Some(Single::Probe(probe)) => probe.run(&setting)?,
    };
    println!("{}", serde_json::to_string(&figures)?);
    Ok(())
}

fn main() -> ExitCode {
    match run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error}");
            ExitCode::FAILURE
        }
    }
}
