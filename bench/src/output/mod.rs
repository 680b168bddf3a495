//! Reports, for people and for programs.

mod files;
mod plot;
pub(crate) mod text;

pub(crate) use files::Files;

use crate::case::{BodyKind, Case, Operation, Order};
use crate::load::{Latencies, Measured, Session};
use crate::placement::Placement;
use crate::tuning::Tuning;
use serde::Serialize;
use verbring::{BulkPath, PathInfo};

/// Stands for a transport or device where there is none.
const NONE: &str = "none";
/// The stages of `--breakdown`.
const STAGES: [&str; 3] = ["submission ring", "in flight", "completion ring"];

/// A histogram in brief, in nanoseconds; all 0 if it is empty.
#[derive(Clone, Copy, Serialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Percentiles {
    pub min: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub p9999: u64,
    pub max: u64,
    pub mean: u64,
    pub samples: u64,
}

impl From<&Latencies> for Percentiles {
    fn from(Latencies(histogram): &Latencies) -> Self {
        let [p50, p90, p99, p999, p9999] =
            [0.5, 0.9, 0.99, 0.999, 0.9999].map(|quantile| histogram.value_at_quantile(quantile));
        let (min, max, mean) = (histogram.min(), histogram.max(), histogram.mean().round() as u64);
        Self { min, p50, p90, p99, p999, p9999, max, mean, samples: histogram.len() }
    }
}

#[derive(Serialize)]
struct Breakdown {
    submission_ring: Percentiles,
    in_flight: Percentiles,
    completion_ring: Percentiles,
}

/// One case. Its JSON keys are released: add to them, and change none.
#[derive(Serialize)]
pub(crate) struct Report {
    transport: String,
    device: String,
    #[serde(flatten)]
    placement: Placement,
    #[serde(flatten)]
    tuning: Tuning,
    bulk_path: Option<BulkPath>,
    /// Those of the first connection, as the case ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    paths: Vec<PathInfo>,
    secret: bool,
    tls: bool,
    op: Operation,
    size: usize,
    reply_size: usize,
    header: usize,
    body: BodyKind,
    place: bool,
    depth: usize,
    connections: usize,
    order: Order,
    clients: usize,
    rings: usize,
    delay_ns: u64,
    connect_ns: u64,
    load: &'static str,
    rate: Option<f64>,
    verify: bool,
    untouched: bool,
    elapsed_ns: u64,
    ops: u64,
    errors: u64,
    wrong: u64,
    unsent: u64,
    error: Option<String>,
    ops_per_s: f64,
    bytes_per_s: f64,
    latency_ns: Percentiles,
    #[serde(skip_serializing_if = "Option::is_none")]
    breakdown_ns: Option<Breakdown>,
    #[serde(skip)]
    case: Case,
    #[serde(skip)]
    measured: Measured,
}

impl Report {
    pub(crate) fn new(
        placement: &Placement,
        tuning: Tuning,
        session: &Session,
        measured: Measured,
    ) -> Self {
        let (case, info) = (&session.case, session.info.as_ref());
        let device = info.map(|info| info.device.as_str()).filter(|device| !device.is_empty());
        let ops_per_s = measured.ops as f64 / measured.elapsed.as_secs_f64().max(1e-9);
        let breakdown = |stages: &[Latencies; 3]| {
            let [submission_ring, in_flight, completion_ring] = stages.each_ref().map(Into::into);
            Breakdown { submission_ring, in_flight, completion_ring }
        };
        Self {
            transport: info.map_or(NONE.to_owned(), |info| info.transport.to_string()),
            device: device.unwrap_or(NONE).to_owned(),
            placement: placement.clone(),
            tuning,
            bulk_path: info.map(|info| info.bulk_path),
            paths: info.map_or(Vec::new(), |info| info.paths.clone()),
            secret: info.is_some_and(|info| info.secret),
            tls: info.is_some_and(|info| info.tls),
            op: case.op,
            size: case.size,
            reply_size: case.reply_size,
            header: case.header,
            body: case.body,
            place: case.place,
            depth: case.depth,
            connections: case.connections,
            order: case.order,
            clients: case.clients,
            rings: case.rings,
            delay_ns: case.delay.as_nanos() as u64,
            connect_ns: info.map_or(0, |_| session.connect_time.as_nanos() as u64),
            load: if case.rate.is_some() { "open" } else { "closed" },
            rate: case.rate,
            verify: case.verify,
            untouched: case.untouched,
            elapsed_ns: measured.elapsed.as_nanos() as u64,
            ops: measured.ops,
            errors: measured.errors,
            wrong: measured.wrong,
            unsent: measured.unsent,
            error: measured.cause.as_ref().map(ToString::to_string),
            ops_per_s,
            bytes_per_s: ops_per_s * case.bytes_moved() as f64,
            latency_ns: (&measured.latencies).into(),
            breakdown_ns: measured.stages.as_deref().map(breakdown),
            case: case.clone(),
            measured,
        }
    }

    /// With `--breakdown`, each stage's name and histogram.
    fn stages(&self) -> impl Iterator<Item = (&'static str, &Latencies)> {
        STAGES.into_iter().zip(self.measured.stages.iter().flat_map(|stages| stages.iter()))
    }
}
