//! The operations of a case, with payloads that nobody touches.

use crate::case::{Case, Operation};
use std::time::Duration;
use verbring::{
    Buffers, Completion, Connection, MAX_HEADER, Op, Pool, RegionHandle, Result, Ring, SharedBuf,
};

/// Which operation of a case this is.
#[derive(Clone, Copy, Default)]
pub(super) struct Ticket {
    pub number: u64,
    /// The index of its connection.
    pub turn: u16,
    /// No two operations in flight have the same.
    pub slot: u16,
    /// Whether a one-way message asks for a receipt.
    pub confirmed: bool,
}

impl Ticket {
    #[inline(always)]
    pub(super) fn successor(self, connections: usize) -> Self {
        let turn = if usize::from(self.turn) + 1 < connections { self.turn + 1 } else { 0 };
        Self { number: self.number + 1, turn, ..self }
    }
}

pub(super) enum Verdict {
    Right,
    Wrong,
    /// A further operation is under way, in the same slot.
    Pending,
}

impl Verdict {
    /// For an operation whose bytes nobody checks.
    #[inline(always)]
    fn of(end: &Completion) -> Result<Self> {
        end.result.as_ref().map(|_| Self::Right).map_err(Clone::clone)
    }
}

pub(super) trait Workload {
    /// Pushes an operation whose `user_data` is its slot.
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()>;

    fn finish(&mut self, ring: &mut Ring, ticket: Ticket, end: &mut Completion) -> Result<Verdict>;
}

/// What every operation of a case gets.
#[derive(Clone, Copy)]
pub(super) struct Targets<'a> {
    pub connections: &'a [Connection],
    pub regions: &'a [RegionHandle],
    pub timeout: Option<Duration>,
    pub timed: bool,
}

impl Targets<'_> {
    #[inline(always)]
    pub(super) fn message(&self, op: Operation, ticket: Ticket) -> Op<'static> {
        let connection = self.connections[usize::from(ticket.turn)];
        match op {
            Operation::Send if ticket.confirmed => Op::send(connection).receipt(),
            Operation::Send => Op::send(connection),
            _ => Op::call(connection),
        }
    }

    #[inline(always)]
    pub(super) fn region(&self, ticket: Ticket) -> (Connection, RegionHandle) {
        (self.connections[usize::from(ticket.turn)], self.regions[usize::from(ticket.turn)])
    }

    #[inline(always)]
    pub(super) fn push(&self, ring: &mut Ring, ticket: Ticket, op: Op<'_>) -> Result<()> {
        let op = op.timeout(self.timeout).user_data(ticket.slot.into());
        Ok(ring.push(if self.timed { op.record_timing() } else { op })?)
    }
}

pub(super) struct Nops<'a>(pub Targets<'a>);

impl Workload for Nops<'_> {
    #[inline(always)]
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        self.0.push(ring, ticket, Op::nop())
    }

    #[inline(always)]
    fn finish(&mut self, _: &mut Ring, _: Ticket, end: &mut Completion) -> Result<Verdict> {
        Verdict::of(end)
    }
}

/// Calls or one-way messages that fit a header.
pub(super) struct Headers<'a> {
    pub targets: Targets<'a>,
    pub op: Operation,
    pub size: usize,
}

impl Workload for Headers<'_> {
    #[inline(always)]
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let header = &[0; MAX_HEADER][..self.size];
        self.targets.push(ring, ticket, self.targets.message(self.op, ticket).header(header))
    }

    #[inline(always)]
    fn finish(&mut self, _: &mut Ring, _: Ticket, end: &mut Completion) -> Result<Verdict> {
        Verdict::of(end)
    }
}

/// Larger messages, and one-sided operations.
pub(super) struct Bodies<'a> {
    targets: Targets<'a>,
    op: Operation,
    size: usize,
    /// What every operation sends, if it sends anything.
    source: Option<SharedBuf>,
    /// Buffers that completions handed back.
    spare: Vec<Buffers>,
}

impl<'a> Bodies<'a> {
    pub(super) fn new(targets: Targets<'a>, case: &Case, pool: &Pool) -> Result<Self> {
        let source = case.sends_body().then(|| pool.alloc(case.size)).transpose()?;
        let (source, spare) = (source.map(|buf| buf.share()), Vec::with_capacity(case.depth));
        Ok(Self { targets, op: case.op, size: case.size, source, spare })
    }

    #[inline(always)]
    fn buffers(&mut self, pool: &Pool) -> Result<Buffers> {
        Ok(match (self.spare.pop(), &self.source) {
            (Some(spare), _) => spare,
            (None, Some(source)) => source.clone().into(),
            (None, None) => pool.alloc(self.size)?.into(),
        })
    }

    #[inline(never)]
    fn start_one_sided(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let (connection, region) = self.targets.region(ticket);
        let op = match self.op {
            Operation::Read => Op::read(connection, region, 0, self.buffers(ring.pool())?),
            Operation::Write => Op::write(connection, region, 0, self.buffers(ring.pool())?),
            Operation::Cas => Op::compare_swap(connection, region, 0, 0, 0),
            _ => Op::fetch_add(connection, region, 0, 1),
        };
        self.targets.push(ring, ticket, op)
    }
}

impl Workload for Bodies<'_> {
    #[inline(always)]
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        if !matches!(self.op, Operation::Call | Operation::Send) {
            return self.start_one_sided(ring, ticket);
        }
        let body = self.buffers(ring.pool())?;
        self.targets.push(ring, ticket, self.targets.message(self.op, ticket).body(body))
    }

    #[inline(always)]
    fn finish(&mut self, _: &mut Ring, _: Ticket, end: &mut Completion) -> Result<Verdict> {
        let handed_back =
            if self.op == Operation::Read { &mut end.destination } else { &mut end.sent };
        let handed_back = std::mem::take(handed_back);
        if !matches!(handed_back, Buffers::None) {
            self.spare.push(handed_back);
        }
        Verdict::of(end)
    }
}
