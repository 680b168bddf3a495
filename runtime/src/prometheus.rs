//! Prometheus's text format. The names and labels are an interface: add, but never change.

use crate::info::{PathInfo, PathState};
use crate::stats::{ClientStats, ConnectionStats, ReactorStats, Stats};
use std::fmt::Display;

/// A name, which ends in `_total` for a counter; its help; and how to read it.
type Metric<T, Value = u64> = (&'static str, &'static str, fn(&T) -> Value);

const REACTOR: &[Metric<ReactorStats, f64>] = &[
    ("busy_seconds_total", "Time spent on work", |r| r.busy_ns as f64 / 1e9),
    ("idle_seconds_total", "Time spent polling in vain, or asleep", |r| r.idle_ns as f64 / 1e9),
    ("sleeps_total", "Times that it prepared to sleep", |r| r.sleeps as f64),
    ("clients", "Attached clients", |r| r.clients.len() as f64),
];

const CLIENT: &[Metric<ClientStats>] = &[
    ("footprint_bytes", "Its draw on the memory budget", |c| c.footprint),
    ("submitted_total", "Operations taken from its rings", |c| c.submitted),
    ("in_flight", "Operations under way", |c| c.in_flight),
    ("failed_total", "Operations that failed", |c| c.failed),
    ("timeouts_total", "Operations that timed out", |c| c.timeouts),
    ("send_high_water_bytes", "How much of the send arena was ever used", |c| c.send_high_water),
    ("receive_in_use_bytes", "Received buffers in use", |c| c.receive_in_use),
    ("receive_high_water_bytes", "The most received buffers in use", |c| c.receive_high_water),
    ("stalls_total", "Waits for room that lasted a second with no progress", |c| c.stalls),
    ("stalled", "Those waits that have yet to end", |c| c.stalled.len() as u64),
    ("connections", "Open connections", |c| c.connections.len() as u64),
];

const CONNECTION: &[Metric<ConnectionStats>] = &[
    ("queued", "Operations that wait for credit or room", |c| c.queued),
    ("parked", "Messages that wait for room or the application", |c| c.parked),
    ("credit_window", "Messages that the peer may have under way", |c| c.credit_window),
    ("sent_messages_total", "Messages sent", |c| c.traffic.messages_sent),
    ("received_messages_total", "Messages received", |c| c.traffic.messages_received),
    ("sent_bytes_total", "Bytes sent", |c| c.traffic.bytes_sent),
    ("received_bytes_total", "Bytes received", |c| c.traffic.bytes_received),
    ("credit_stalls_total", "Times that sending waited for credit", |c| c.traffic.credit_stalls),
    ("timeouts_total", "Operations that timed out", |c| c.traffic.timeouts),
    ("direct_bytes_total", "Bytes read or written in the peer", |c| c.traffic.direct_bytes),
    ("fragment_bytes_total", "Bytes received as fragments", |c| c.traffic.fragment_bytes),
];

const PATH: &[Metric<PathInfo>] = &[
    ("up", "1 if it can be used", |p| (p.state == PathState::Up).into()),
    ("standby", "1 if it is used only while no other kind is up", |p| p.standby.into()),
    ("losses_total", "Times that it was lost", |p| p.losses),
    ("sent_bytes_total", "Bytes sent", |p| p.counters.bytes_sent),
    ("received_bytes_total", "Bytes received", |p| p.counters.bytes_received),
    ("send_bytes_per_second", "Its last measured rate to the peer", |p| p.counters.send_rate),
    ("receive_bytes_per_second", "The same from the peer", |p| p.counters.receive_rate),
];

impl Stats {
    /// The counters in Prometheus's text format, under the names that `verbring stats --prometheus`
    /// gives them.
    pub fn to_prometheus(&self) -> String {
        prometheus(self)
    }
}

fn prometheus(stats: &Stats) -> String {
    let (mut reactors, mut clients, mut connections) = (Vec::new(), Vec::new(), Vec::new());
    let mut paths = Vec::new();
    for (number, reactor) in stats.reactors.iter().enumerate() {
        reactors.push((label("reactor", number), reactor));
        for client in &reactor.clients {
            let of_client = [
                label("reactor", number),
                label("client", client.id),
                label("user", client.user),
                label("name", &client.name),
            ]
            .join(",");
            for connection in &client.connections {
                let labels = [
                    of_client.clone(),
                    label("connection", connection.handle),
                    label("transport", connection.info.transport),
                    label("bulk_path", connection.info.bulk_path),
                    label("peer", &connection.info.peer),
                ];
                for (number, path) in connection.info.paths.iter().enumerate() {
                    let own = [label("path", number), label("device", &path.device)];
                    paths.push(([&labels[..2], &own].concat().join(","), path));
                }
                connections.push((labels.join(","), connection));
            }
            clients.push((of_client, client));
        }
    }
    families("reactor", REACTOR, &reactors)
        + &families("client", CLIENT, &clients)
        + &families("connection", CONNECTION, &connections)
        + &families("path", PATH, &paths)
}

fn label(name: &str, value: impl Display) -> String {
    // Clients choose their names, so all that is not visible is spelled out.
    let plain = value.to_string().escape_debug().to_string();
    let plain = plain.replace("\\'", "'").replace("\\\"", "\"");
    let value = plain.replace('\\', "\\\\").replace('"', "\\\"");
    format!("{name}=\"{value}\"")
}

fn families<T>(of: &str, metrics: &[Metric<T, impl Display>], items: &[(String, &T)]) -> String {
    let mut text = String::new();
    for (name, help, read) in metrics {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("verbring_{of}_{name}");
        text += &format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n");
        for (labels, item) in items {
            text += &format!("{name}{{{labels}}} {}\n", read(item));
        }
    }
    text
}
