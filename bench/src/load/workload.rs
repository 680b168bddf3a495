//! The operations of a case, with payloads that nobody checks.

use crate::case::{Case, Operation, Order};
use crate::{pattern, touch};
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
    pub(super) fn successor(self, case: &Case) -> Self {
        let turn = match case.order {
            Order::Turn if usize::from(self.turn) + 1 < case.connections => self.turn + 1,
            Order::Turn => 0,
            Order::Random => {
                (((pattern::scramble(self.number) >> 32) * case.connections as u64) >> 32) as u16
            }
        };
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
    pub(super) fn of(end: &Completion) -> Result<Self> {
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

#[inline(always)]
fn header_for(case: &Case, ticket: Ticket) -> [u8; MAX_HEADER] {
    let mut header = [0; MAX_HEADER];
    if !case.untouched {
        touch::write(&mut header, ticket.number);
    }
    header
}

/// Reads whatever came from the server.
#[inline(always)]
fn read_reply(case: &Case, end: &Completion) {
    if case.op == Operation::Call && !case.untouched {
        touch::read(&end.header);
        if let Some(body) = &end.body {
            touch::read(body);
        }
    }
}

/// Calls or one-way messages that send only a header.
pub(super) struct Headers<'a> {
    pub targets: Targets<'a>,
    pub case: &'a Case,
}

impl Workload for Headers<'_> {
    #[inline(always)]
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        // At most one of the two is not 0.
        let header = &header_for(self.case, ticket)[..self.case.size + self.case.header];
        self.targets.push(ring, ticket, self.targets.message(self.case.op, ticket).header(header))
    }

    #[inline(always)]
    fn finish(&mut self, _: &mut Ring, _: Ticket, end: &mut Completion) -> Result<Verdict> {
        read_reply(self.case, end);
        Verdict::of(end)
    }
}

/// Messages with a body, and one-sided operations.
pub(super) struct Bodies<'a> {
    targets: Targets<'a>,
    case: &'a Case,
    /// What every operation sends, if payloads are untouched.
    source: Option<SharedBuf>,
    /// Untouched buffers that completions handed back.
    spare: Vec<Buffers>,
}

impl<'a> Bodies<'a> {
    pub(super) fn new(targets: Targets<'a>, case: &'a Case, pool: &Pool) -> Result<Self> {
        let resends = case.untouched && case.sends_body();
        let source = resends.then(|| pool.alloc(case.size)).transpose()?;
        let (source, spare) = (source.map(|buf| buf.share()), Vec::with_capacity(case.depth));
        Ok(Self { targets, case, source, spare })
    }

    #[inline(always)]
    fn buffers(&mut self, pool: &Pool, ticket: Ticket) -> Result<Buffers> {
        Ok(match (self.spare.pop(), &self.source) {
            (Some(spare), _) => spare,
            (None, Some(source)) => source.clone().into(),
            (None, None) => {
                let mut buf = pool.alloc(self.case.size)?;
                if self.case.op != Operation::Read {
                    touch::write(&mut buf, ticket.number);
                }
                buf.into()
            }
        })
    }

    #[inline(never)]
    fn start_one_sided(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let (connection, region) = self.targets.region(ticket);
        let op = match self.case.op {
            Operation::Read => Op::read(connection, region, 0, self.buffers(ring.pool(), ticket)?),
            Operation::Write => {
                Op::write(connection, region, 0, self.buffers(ring.pool(), ticket)?)
            }
            Operation::Cas => Op::compare_swap(connection, region, 0, 0, 0),
            _ => Op::fetch_add(connection, region, 0, 1),
        };
        self.targets.push(ring, ticket, op)
    }
}

impl Workload for Bodies<'_> {
    #[inline(always)]
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        if !matches!(self.case.op, Operation::Call | Operation::Send) {
            return self.start_one_sided(ring, ticket);
        }
        let body = self.buffers(ring.pool(), ticket)?;
        let header = &header_for(self.case, ticket)[..self.case.header];
        let message = self.targets.message(self.case.op, ticket);
        self.targets.push(ring, ticket, message.header(header).body(body))
    }

    #[inline(always)]
    fn finish(&mut self, _: &mut Ring, _: Ticket, end: &mut Completion) -> Result<Verdict> {
        read_reply(self.case, end);
        let is_read = self.case.op == Operation::Read;
        match std::mem::take(if is_read { &mut end.destination } else { &mut end.sent }) {
            Buffers::None => {}
            buffers if self.case.untouched => self.spare.push(buffers),
            buffers if is_read => _ = buffers.into_buf().map(|read| touch::read(&read)),
            // It goes back to the pool before the next one is asked for.
            _ => {}
        }
        Verdict::of(end)
    }
}
