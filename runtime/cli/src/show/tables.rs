//! A table each of reactors, stalls, clients, connections and paths. Free text comes last in its row.

use super::plain;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;
use verbring::{ClientStats, ConnectionStats, PathInfo, ReactorStats, Stall, Stats};
use verbring_cli::units;

/// A `*` marks a count, which is shown as a rate when there is an earlier snapshot.
const REACTORS: &str = "REACTOR CPU BUSY SLEEPS* CLIENTS MEMORY IDLE";
const STALLS: &str = "CLIENT STALLED WHY";
const CLIENTS: &str = "CLIENT PID USER OPS* IN-FLIGHT FAILED TIMEOUT SEND-MAX RECV-MAX NAME";
const CONNECTIONS: &str = "CLIENT LINK MSGS* SENT* RECEIVED* QUEUED PARKED STALLS BULK PEER";
const PATHS: &str = "CLIENT PATH STATE SENT* RECEIVED* SEND-RATE RECV-RATE LOSSES PEER";

pub(crate) fn is_heading(line: &str) -> bool {
    ["REACTOR ", "CLIENT "].iter().any(|first| line.trim_start().starts_with(first))
}

/// Totals; or, given an earlier snapshot and its age, rates, with the busiest first.
pub(crate) fn tables(stats: &Stats, earlier: Option<(&Stats, Duration)>) -> String {
    let nothing = Stats::default();
    let (before, seconds) = earlier.map_or((&nothing, 1.0), |(at, age)| (at, age.as_secs_f64()));
    let old_clients: HashMap<_, _> = clients(before).map(|client| (client.id, client)).collect();
    let old_connections: HashMap<_, _> =
        connections(before).map(|(id, connection)| ((id, connection.handle), connection)).collect();
    let reactors = stats.reactors.iter().enumerate().map(|(number, now)| {
        reactor_row(number, Change { now, before: before.reactors.get(number), seconds })
    });
    let stalls =
        clients(stats).flat_map(|client| client.stalled.iter().map(|it| stall_row(client, it)));
    let clients = clients(stats)
        .map(|now| client_row(Change { now, before: old_clients.get(&now.id).copied(), seconds }));
    let paths = connections(stats).flat_map(|(id, connection)| {
        let before = old_connections.get(&(id, connection.handle)).map(|it| &it.info.paths);
        connection.info.paths.iter().enumerate().map(move |(number, now)| {
            let before = before.and_then(|paths| paths.get(number));
            path_row(id, number, Change { now, before, seconds })
        })
    });
    let connections = connections(stats).map(|(id, now)| {
        let before = old_connections.get(&(id, now.handle)).copied();
        connection_row(id, Change { now, before, seconds })
    });
    let parts: [(_, Vec<Row>); 5] = [
        (REACTORS, reactors.collect()),
        (STALLS, stalls.collect()),
        (CLIENTS, clients.collect()),
        (CONNECTIONS, connections.collect()),
        (PATHS, paths.collect()),
    ];
    let render = |(heading, mut rows): (&str, Vec<Row>)| {
        rows.sort_by_key(|row| Reverse(earlier.map(|_| row.activity as u64)));
        align(&heading.replace('*', if earlier.is_some() { "/s" } else { "" }), &rows)
    };
    let tables = parts.into_iter().filter(|(_, rows)| !rows.is_empty()).map(render);
    tables.collect::<Vec<_>>().join("\n")
}

fn clients(stats: &Stats) -> impl Iterator<Item = &ClientStats> {
    stats.reactors.iter().flat_map(|reactor| &reactor.clients)
}

fn connections(stats: &Stats) -> impl Iterator<Item = (u64, &ConnectionStats)> {
    clients(stats).flat_map(|client| client.connections.iter().map(|one| (client.id, one)))
}

struct Change<'a, T> {
    now: &'a T,
    before: Option<&'a T>,
    seconds: f64,
}

impl<T> Change<'_, T> {
    /// A count that has fallen started again: the daemon was restarted, or a connection made anew.
    fn rate(&self, count: impl Fn(&T) -> u64) -> f64 {
        let (now, before) = (count(self.now), self.before.map_or(0, &count));
        (now.checked_sub(before).unwrap_or(now) as f64 / self.seconds).round()
    }
}

struct Row {
    activity: f64,
    cells: Vec<String>,
}

fn count(count: u64) -> String {
    units::count(count as f64)
}

fn bytes(bytes: u64) -> String {
    units::bytes(bytes as f64)
}

fn or_dash(number: Option<impl ToString>) -> String {
    number.map_or("-".into(), |number| number.to_string())
}

fn reactor_row(number: usize, change: Change<'_, ReactorStats>) -> Row {
    let reactor = change.now;
    let busy = change.rate(|reactor| reactor.busy_ns);
    let all = busy + change.rate(|reactor| reactor.idle_ns);
    let cells = vec![
        number.to_string(),
        or_dash(reactor.cpu),
        format!("{:.1}%", 100.0 * busy / all.max(1.0)),
        units::count(change.rate(|reactor| reactor.sleeps)),
        reactor.clients.len().to_string(),
        bytes(reactor.clients.iter().map(|client| client.footprint).sum()),
        format!("{:?}", reactor.idle).to_lowercase(),
    ];
    Row { activity: 0.0, cells }
}

fn stall_row(client: &ClientStats, stall: &Stall) -> Row {
    let connection = client.connections.iter().find(|one| one.handle == stall.connection);
    let peer = connection.map_or(String::new(), |one| format!("{}: ", one.info.peer));
    let waited = format!("{} s", stall.waited_ns / 1_000_000_000);
    Row {
        activity: stall.waited_ns as f64,
        cells: vec![client.id.to_string(), waited, plain(&format!("{peer}{stall}"))],
    }
}

fn client_row(change: Change<'_, ClientStats>) -> Row {
    let (client, activity) = (change.now, change.rate(|client| client.submitted));
    let cells = vec![
        client.id.to_string(),
        or_dash(client.process),
        client.user.to_string(),
        units::count(activity),
        count(client.in_flight),
        count(client.failed),
        count(client.timeouts),
        bytes(client.send_high_water),
        bytes(client.receive_high_water),
        plain(&client.name),
    ];
    Row { activity, cells }
}

fn connection_row(client: u64, change: Change<'_, ConnectionStats>) -> Row {
    let connection = change.now;
    let activity = change.rate(|one| one.traffic.messages_sent + one.traffic.messages_received);
    let cells = vec![
        client.to_string(),
        connection.info.transport.to_string(),
        units::count(activity),
        units::bytes(change.rate(|one| one.traffic.bytes_sent)),
        units::bytes(change.rate(|one| one.traffic.bytes_received)),
        count(connection.queued),
        count(connection.parked),
        count(connection.traffic.credit_stalls),
        connection.info.bulk_path.to_string(),
        plain(&connection.info.peer),
    ];
    Row { activity, cells }
}

/// A connection's paths stay together, and in their order.
fn path_row(client: u64, number: usize, change: Change<'_, PathInfo>) -> Row {
    let PathInfo { peer, device, standby, state, cause, losses, counters, .. } = change.now;
    let notes = [device.as_str(), if *standby { "standby" } else { "" }, cause];
    let notes = notes.iter().filter(|note| !note.is_empty()).map(|note| format!(", {note}"));
    let cells = vec![
        client.to_string(),
        number.to_string(),
        state.to_string(),
        units::bytes(change.rate(|path| path.counters.bytes_sent)),
        units::bytes(change.rate(|path| path.counters.bytes_received)),
        bytes(counters.send_rate) + "/s",
        bytes(counters.receive_rate) + "/s",
        count(*losses),
        plain(&format!("{peer}{}", notes.collect::<String>())),
    ];
    Row { activity: 0.0, cells }
}

fn align(heading: &str, rows: &[Row]) -> String {
    let heading: Vec<String> = heading.split(' ').map(String::from).collect();
    let lines = || [&heading].into_iter().chain(rows.iter().map(|row| &row.cells));
    let width = |column: usize| lines().map(|cells| cells[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..heading.len() - 1).map(width).collect();
    let line = |cells: &Vec<String>| {
        let padded = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$} "));
        format!("{} {}", padded.collect::<String>(), cells[widths.len()]).trim_end().to_owned()
            + "\n"
    };
    lines().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    fn snapshot(busy_ns: u64, submitted: [u64; 2]) -> Stats {
        let client = |id: usize| json!({ "id": id, "name": "c", "submitted": submitted[id] });
        let clients = [client(0), client(1)];
        let reactor = json!({ "busy_ns": busy_ns, "idle_ns": 3 * busy_ns, "clients": clients });
        from_value(json!({ "reactors": [reactor] })).unwrap()
    }

    #[test]
    fn rates_cover_the_interval_with_the_busiest_first() {
        let (before, after) = (snapshot(1000, [9000, 100]), snapshot(3000, [9020, 5100]));
        let expected = "\
REACTOR CPU  BUSY SLEEPS/s CLIENTS MEMORY  IDLE
      0   - 25.0%        0       2    0 B  adaptive

CLIENT PID USER  OPS/s IN-FLIGHT FAILED TIMEOUT SEND-MAX RECV-MAX  NAME
     1   -    0 2.50 k         0      0       0      0 B      0 B  c
     0   -    0     10         0      0       0      0 B      0 B  c
";
        assert_eq!(tables(&after, Some((&before, Duration::from_secs(2)))), expected);
    }

    #[test]
    fn each_path_has_a_row_with_its_state_bytes_and_rate() {
        let paths = json!([
            { "peer": "rdma://a:1", "device": "mlx5_0", "state": "down", "losses": 2, "cause": "cut\n" },
            { "peer": "tcp://b:1", "standby": true, "state": "up", "bytes_sent": 2048, "send_rate": 4096 },
        ]);
        let info = json!({
            "transport": "rdma", "peer": "rdma://a:1", "device": "", "bulk_path": "window", "paths": paths,
            "shared_receive_queue": true, "max_message": 1, "max_header": 1, "passed_over": "",
        });
        let connection = json!({
            "handle": "9", "info": info, "queued": 0, "parked": 0, "credit_window": 0, "traffic": {},
        });
        let clients = json!([{ "id": 7, "connections": [connection] }]);
        let stats: Stats = from_value(json!({ "reactors": [{ "clients": clients }] })).unwrap();
        let expected = "\
CLIENT PATH STATE  SENT RECEIVED SEND-RATE RECV-RATE LOSSES  PEER
     7    0  down   0 B      0 B     0 B/s     0 B/s      2  rdma://a:1, mlx5_0, cut\\n
     7    1    up 2 KiB      0 B   4 KiB/s     0 B/s      0  tcp://b:1, standby
";
        assert!(tables(&stats, None).ends_with(expected), "{}", tables(&stats, None));
        let series = r#"verbring_path_up{reactor="0",client="7",user="0",name="",connection="9",path="0",device="mlx5_0"} 0"#;
        assert!(stats.to_prometheus().contains(series));
    }
}
