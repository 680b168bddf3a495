//! What a run reports, and what is made of many runs.

use crate::rows::{Row, Target};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use verbring_bench::{Latencies, Percentiles, units};

/// Times are in nanoseconds, and latencies are whole round trips.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    P50,
    P99,
    /// Operations a second.
    Rate,
    /// Bytes a second.
    Bandwidth,
    SetUp,
    FirstCall,
    ThousandthCall,
    /// Bytes.
    Memory,
    MemoryEach,
    /// Percent of a core.
    Cpu,
}

impl Metric {
    pub fn show(self, figure: f64) -> String {
        match self {
            Self::Rate => format!("{}/s", units::count(figure)),
            Self::Bandwidth => format!("{}/s", units::bytes(figure)),
            Self::Memory | Self::MemoryEach => units::bytes(figure),
            Self::Cpu => format!("{figure:.2}%"),
            _ => units::nanos(figure),
        }
    }
}

pub type Figures = BTreeMap<Metric, f64>;

pub fn of_latencies(latencies: &Latencies) -> Figures {
    let Percentiles { p50, p99, .. } = latencies.into();
    [(Metric::P50, p50 as f64), (Metric::P99, p99 as f64)].into()
}

/// One round of a row.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pair {
    pub ours: f64,
    pub peer: Option<f64>,
}

/// Every round of a row, or why one failed.
pub type Outcome = Result<Vec<Pair>, String>;

pub struct Summary {
    pub ours: f64,
    pub peer: Option<f64>,
    /// What the target bounds: ours over the peer's, or ours alone if there is no peer.
    pub score: f64,
    /// The lowest and highest score of a single round.
    pub spread: (f64, f64),
    pub is_met: Option<bool>,
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> f64 {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// An emulator's noise only ever adds time, so there the best runs are compared.
pub fn summarise(row: &Row, pairs: &[Pair]) -> Summary {
    let typical = |sorted: Vec<f64>| if row.is_emulated() { sorted[0] } else { median(&sorted) };
    let ours = typical(sorted(pairs.iter().map(|pair| pair.ours)));
    let peer = pairs[0].peer.map(|_| typical(sorted(pairs.iter().filter_map(|pair| pair.peer))));
    let scores = sorted(pairs.iter().map(|pair| pair.ours / pair.peer.unwrap_or(1.0)));
    let score = if row.is_emulated() { ours / peer.unwrap_or(1.0) } else { median(&scores) };
    let is_met = match row.target {
        Target::AtMost(bound) => Some(score <= bound),
        Target::AtLeast(bound) => Some(score >= bound),
        Target::None => None,
    };
    Summary { ours, peer, score, spread: (scores[0], scores[scores.len() - 1]), is_met }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(name: &str, pairs: &[(f64, f64)]) -> Summary {
        let row = crate::rows::all().into_iter().find(|row| row.name == name).unwrap();
        let pairs: Vec<_> =
            pairs.iter().map(|&(ours, peer)| Pair { ours, peer: Some(peer) }).collect();
        summarise(&row, &pairs)
    }

    #[test]
    fn the_score_is_the_median_of_the_paired_ratios() {
        let pairs = [(100.0, 200.0), (300.0, 400.0), (500.0, 250.0)];
        let latency = summary("load-shm-small-c1-q1-ucx", &pairs);
        assert_eq!((latency.ours, latency.peer), (300.0, Some(250.0)));
        assert_eq!((latency.score, latency.spread, latency.is_met), (0.75, (0.5, 2.0), Some(true)));
        assert_eq!(summary("shm-send-64-ucx", &pairs).is_met, Some(false));
        assert_eq!(summary("verbs-call-ucx", &pairs).score, 0.5);
    }
}
