//! A case's connections, from their set-up to their close.

use super::carrier::Carrier;
use super::meter::Meter;
use super::record::{Measured, Watch};
use super::rings::InTurn;
use super::verified::Verified;
use super::workload::{Bodies, Headers, Nops, Targets};
use super::{is_back_pressure, nonce};
use crate::case::{Case, Operation};
use crate::hello::{GREETING, Hello, Tally};
use std::time::{Duration, Instant};
use verbring::{
    Client, Completion, Connection, ConnectionInfo, Error, ErrorKind, Op, RegionHandle, Result,
    Ring,
};
use zerocopy::{FromBytes, IntoBytes};

const CLOSE_TIME: Duration = Duration::from_secs(2);

/// A ring and connections that are ready for a case.
pub struct Session {
    /// Has nothing in flight.
    pub ring: Ring,
    /// Open, and all to the same server.
    pub connections: Vec<Connection>,
    /// How long they took to come up, all at once.
    pub connect_time: Duration,
    /// Those that nops take in turn with `ring`.
    pub(crate) other_rings: Vec<Ring>,
    pub(crate) case: Case,
    pub(crate) info: Option<ConnectionInfo>,
    regions: Vec<RegionHandle>,
    /// What operations are numbered from, so that no two runs have the same patterns.
    first: u64,
}

impl Session {
    /// Connects, and has the server expose what the case needs.
    pub fn open(client: &Client, address: &str, case: &Case) -> Result<Self> {
        let (mut ring, first) = (client.ring()?, nonce());
        let hellos: Vec<_> =
            (first..).take(case.connections).map(|n| Hello::new(case, n)).collect();
        let connect = |turn: usize| {
            let connect = Op::connect(address).header(hellos[turn].as_bytes());
            if case.all_paths { connect.all_paths() } else { connect }
        };
        let patience =
            client.config().handshake_timeout * (2 + address.matches(',').count() as u32);
        let since = Instant::now();
        let connections = for_each(&mut ring, hellos.len(), patience, connect, accepted)?;
        let connect_time = since.elapsed();
        let info = connections.first().map(|&first| client.connection_info(first)).transpose()?;
        let other_rings = (1..case.rings).map(|_| client.ring()).collect::<Result<_>>()?;
        let case = case.clone();
        let mut session = Self {
            ring,
            connections,
            connect_time,
            other_rings,
            case,
            info,
            regions: Vec::new(),
            first,
        };
        if session.case.region_size() > 0 {
            let handles = session.ask::<[u8; 8]>()?.into_iter().map(u64::from_le_bytes);
            session.regions = handles.map(RegionHandle::from_bits).collect();
        }
        Ok(session)
    }

    /// Runs the case, once. Failures of operations are part of the result.
    pub fn measure(&mut self, watch: &Watch) -> Result<Measured> {
        let Self { ring, other_rings, connections, regions, case, .. } = self;
        let targets =
            Targets { connections, regions, timeout: case.timeout, timed: case.breakdown };
        watch.begin(case);
        let (mut measured, started) = match case.op {
            Operation::Nop if !other_rings.is_empty() => {
                Meter::new(InTurn::new(ring, other_rings), case, watch, Nops(targets)).measure()
            }
            Operation::Nop => Meter::new(ring, case, watch, Nops(targets)).measure(),
            _ if case.verify => {
                let verified = Verified::new(targets, case, ring.client(), self.first);
                Meter::new(ring, case, watch, verified).measure()
            }
            _ if case.needs_store() => {
                let carrier = Carrier::new(targets, case, ring.client());
                Meter::new(ring, case, watch, carrier).measure()
            }
            Operation::Call | Operation::Send if !case.sends_body() => {
                Meter::new(ring, case, watch, Headers { targets, case }).measure()
            }
            _ => {
                let bodies =
                    Bodies::new(targets, case, ring.pool()).inspect_err(|_| watch.end())?;
                Meter::new(ring, case, watch, bodies).measure()
            }
        };
        watch.end();
        if let (Some(info), Some(&first)) = (&mut self.info, connections.first())
            && let Ok(latest) = self.ring.client().connection_info(first)
        {
            info.paths = latest.paths;
        }
        if case.op == Operation::Send && measured.errors == 0 {
            self.check_messages(started, &mut measured);
        }
        Ok(measured)
    }

    /// Holds what was sent against what the server says that it got.
    fn check_messages(&mut self, sent: u64, measured: &mut Measured) {
        match self.ask::<Tally>() {
            Ok(tallies) => {
                let sum = |field: fn(&Tally) -> u64| {
                    tallies.iter().map(field).fold(0, u64::saturating_add).min(2 * sent + 1)
                };
                let lost_or_doubled = sum(|tally| tally.received.get()).abs_diff(sent);
                measured.count_wrong(sum(|tally| tally.wrong.get()) + lost_or_doubled);
            }
            Err(error) => {
                measured.errors = 1;
                measured.cut_short(error);
            }
        }
    }

    /// Puts the case's question on every connection.
    fn ask<T: FromBytes>(&mut self) -> Result<Vec<T>> {
        let question = |turn: usize| Op::call(self.connections[turn]);
        let answer = |end: Completion| {
            end.result?;
            T::read_from_bytes(&end.header).map_err(|_| refusal(&end.header))
        };
        for_each(&mut self.ring, self.connections.len(), self.case.patience(), question, answer)
    }

    /// However the closes go, the connections are gone.
    pub fn close(mut self) {
        let close = |turn: usize| Op::close(self.connections[turn]).timeout(CLOSE_TIME);
        _ = for_each(&mut self.ring, self.connections.len(), 2 * CLOSE_TIME, close, |_| Ok(()));
    }
}

/// Runs `count` operations, as many at once as there is room for, and returns what `read` makes
/// of each.
fn for_each<'a, T>(
    ring: &mut Ring,
    count: usize,
    patience: Duration,
    op: impl Fn(usize) -> Op<'a>,
    read: impl Fn(Completion) -> Result<T>,
) -> Result<Vec<T>> {
    let (mut started, mut results) = (0, Vec::with_capacity(count));
    while results.len() < count {
        while started < count {
            match ring.push(op(started).user_data(started as u64)) {
                Ok(()) => started += 1,
                Err(refused) if is_back_pressure(&refused.error) => break,
                Err(refused) => return Err(refused.error),
            }
        }
        let end = ring.wait_for(patience).ok_or_else(|| silence(patience))?;
        results.push((end.user_data, read(end)?));
    }
    results.sort_by_key(|result| result.0);
    Ok(results.into_iter().map(|result| result.1).collect())
}

fn accepted(end: Completion) -> Result<Connection> {
    match end.result {
        Ok(_) if *end.header == GREETING => Ok(end.connection),
        Ok(_) => Err(Error::new(
            ErrorKind::Protocol,
            "that is some other program's address; start `verbring-bench serve` and use its address",
        )),
        Err(_) if !end.header.is_empty() => Err(refusal(&end.header)),
        Err(error) => Err(error),
    }
}

fn refusal(why: &[u8]) -> Error {
    Error::new(ErrorKind::Rejected, format!("the server refused: {}", String::from_utf8_lossy(why)))
}

pub(super) fn silence(patience: Duration) -> Error {
    let seconds = patience.as_secs();
    let detail = format!("nothing succeeded for {seconds} s; check that the server is running");
    Error::new(ErrorKind::TimedOut, detail)
}
