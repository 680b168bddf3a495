//! What one measurement does.

use crate::units;
use clap::ValueEnum;
use serde::Serialize;
use std::fmt;
use std::time::Duration;
use verbring::MAX_HEADER;

/// The bytes of an atomic's operand, and of a pattern's seed.
pub(crate) const WORD: usize = 8;
/// Verified reads start at this many different words in turn. It is prime, so that a buffer does
/// not keep meeting the same one.
pub(crate) const READ_STARTS: usize = 509;

/// The operation that is measured. The numbers travel to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// To the reactor and back; needs no server
    Nop = 0,
    /// A request and its reply
    Call = 1,
    /// A one-way message
    Send = 2,
    /// From the server's memory
    Read = 3,
    /// To the server's memory
    Write = 4,
    /// Compare-and-swap on the server's memory
    Cas = 5,
    /// Fetch-and-add on the server's memory
    Fadd = 6,
}

impl Operation {
    /// The size of an operation that has no choice of it.
    pub(crate) fn fixed_size(self) -> Option<usize> {
        match self {
            Self::Nop => Some(0),
            Self::Cas | Self::Fadd => Some(WORD),
            _ => None,
        }
    }
}

/// How operations choose among the connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// One after another
    Turn,
    /// Any, with equal chances
    Random,
}

/// Where both sides keep their payloads. The numbers travel to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BodyKind {
    /// In buffers of the pool
    Pool = 0,
    /// On the heap
    Heap = 1,
    /// In memory that was added
    Added = 2,
    /// On the heap, copied to and from the pool by hand
    Copied = 3,
}

/// A choice as it is spelled on the command line.
pub(crate) fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is hidden").get_name().to_owned()
}

/// When a measurement ends.
#[derive(Clone, Copy, Debug)]
pub enum Length {
    /// After this time.
    Time(Duration),
    /// After this many operations.
    Count(u64),
}

/// One measurement.
#[derive(Clone, Debug)]
pub struct Case {
    /// What is done.
    pub op: Operation,
    /// The payload of each operation.
    pub size: usize,
    /// The payload of each reply; 0 but for calls.
    pub reply_size: usize,
    /// The bytes of header that a call and its reply have besides their payloads.
    pub header: usize,
    /// Where payloads lie.
    pub body: BodyKind,
    /// Whether receivers name the destinations of large payloads.
    pub place: bool,
    /// Whether each connection uses all of the addresses at once.
    pub all_paths: bool,
    /// Operations in flight, over all connections.
    pub depth: usize,
    /// 0 for a nop.
    pub connections: usize,
    /// How operations choose among them.
    pub order: Order,
    /// The clients that nops take in turn.
    pub clients: usize,
    /// The rings of each client, which nops take in turn.
    pub rings: usize,
    /// For how long the server holds each reply back.
    pub delay: Duration,
    /// When it ends.
    pub length: Length,
    /// For how long it runs unmeasured first.
    pub warmup: Duration,
    /// Operations a second, for an open loop.
    pub rate: Option<f64>,
    /// Each operation's deadline.
    pub timeout: Option<Duration>,
    /// Whether every byte is checked.
    pub verify: bool,
    /// Whether payloads are neither written nor read.
    pub untouched: bool,
    /// Whether the time is split by stage too.
    pub breakdown: bool,
}

impl Case {
    /// The payload of one operation, in both directions.
    pub(crate) fn bytes_moved(&self) -> usize {
        match self.op {
            Operation::Cas | Operation::Fadd => 2 * WORD,
            _ => self.size + self.reply_size,
        }
    }

    /// Whether it needs more than the pool, and a header that fits an entry.
    pub(crate) fn needs_store(&self) -> bool {
        self.body != BodyKind::Pool || self.place || self.header > MAX_HEADER
    }

    /// Whether each operation sends a buffer, rather than just a header.
    pub(crate) fn sends_body(&self) -> bool {
        match self.op {
            Operation::Call | Operation::Send => needs_body(self.size, self.header),
            op => op == Operation::Write,
        }
    }

    /// What the server exposes on each connection; 0 if nothing. To be verified, operations that
    /// change it each need bytes of their own.
    pub(crate) fn region_size(&self) -> usize {
        match self.op {
            Operation::Nop | Operation::Call | Operation::Send => 0,
            _ if !self.verify => self.size.max(WORD),
            Operation::Read => self.size + READ_STARTS * WORD,
            _ => self.size.max(WORD) * self.depth,
        }
    }

    /// One operation in this many is confirmed by the server, and vouches for those before it.
    /// That takes messages that arrive in order; an open loop wants the latency of every one.
    pub(crate) fn confirm_every(&self) -> u32 {
        let in_order = self.op == Operation::Send && self.connections == 1;
        if in_order && self.rate.is_none() { self.depth as u32 } else { 1 }
    }

    /// How long a server may finish nothing before it is given up. Keepalive is quicker, but
    /// cannot tell when an application hangs behind a live reactor.
    pub(crate) fn patience(&self) -> Duration {
        let mebibytes_in_flight = (self.bytes_moved() * self.depth) >> 20;
        Duration::from_secs(6 + mebibytes_in_flight as u64).max(self.timeout.unwrap_or_default())
    }
}

/// A payload travels in the header if it fits there, and has it to itself.
pub(crate) fn needs_body(payload: usize, header: usize) -> bool {
    payload > if header == 0 { MAX_HEADER } else { 0 }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&name(self.op))?;
        if self.op.fixed_size().is_none() {
            write!(out, " {}", units::bytes(self.size as f64))?;
        }
        if self.op == Operation::Call && self.reply_size != self.size {
            write!(out, ", reply {}", units::bytes(self.reply_size as f64))?;
        }
        write!(out, ", depth {}", self.depth)
    }
}

/// The most operations or replies that go out together: few enough that both sides always have work.
pub(crate) fn batch(depth: usize) -> usize {
    depth.div_ceil(4)
}
