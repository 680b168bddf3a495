//! The operations of a case under `--verify`. Each has a pattern of its own.

use super::carrier::Carrier;
use super::workload::{Targets, Ticket, Verdict, Workload};
use crate::case::{Case, Operation, READ_STARTS, WORD};
use crate::hello::reply_len;
use crate::pattern::{self, scramble};
use verbring::{Buffers, Client, Completion, Event, LONGEST_HEADER, Op, Part, Result, Ring};

pub(super) struct Verified<'a> {
    targets: Targets<'a>,
    case: &'a Case,
    carrier: Carrier<'a>,
    /// What the case's operations are numbered from.
    first: u64,
    /// For atomics: what each slot's word on each connection holds.
    words: Vec<u64>,
    /// For one-way messages: how many each connection has carried.
    sent: Vec<u64>,
    /// For reads: what the region of `region_turn`'s connection holds.
    region: Vec<u8>,
    region_turn: Option<u16>,
}

impl<'a> Verified<'a> {
    pub(super) fn new(targets: Targets<'a>, case: &'a Case, client: &Client, first: u64) -> Self {
        let is_atomic = matches!(case.op, Operation::Cas | Operation::Fadd);
        let words = vec![0; if is_atomic { case.connections * case.depth } else { 0 }];
        let region = vec![0; if case.op == Operation::Read { case.region_size() } else { 0 }];
        let sent = vec![0; case.connections];
        let carrier = Carrier::new(targets, case, client);
        Self { targets, case, carrier, first, words, sent, region, region_turn: None }
    }

    fn seed(&self, ticket: Ticket) -> u64 {
        scramble(self.first + ticket.number)
    }

    fn body(&mut self, seed: u64) -> Result<Buffers> {
        self.carrier.body(|payload| pattern::fill(payload, seed))
    }

    fn offset(&self, ticket: Ticket) -> u64 {
        match self.case.op {
            Operation::Read => ticket.number % READ_STARTS as u64 * WORD as u64,
            _ => u64::from(ticket.slot) * self.case.size as u64,
        }
    }

    fn word(&mut self, ticket: Ticket) -> &mut u64 {
        &mut self.words[usize::from(ticket.turn) * self.case.depth + usize::from(ticket.slot)]
    }

    fn start_one_sided(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let (connection, region) = self.targets.region(ticket);
        let (offset, seed) = (self.offset(ticket), self.seed(ticket));
        let op = match self.case.op {
            // The pattern stands in for whatever a read might fail to overwrite.
            Operation::Read => Op::read(connection, region, offset, self.body(seed)?),
            Operation::Write => Op::write(connection, region, offset, self.body(seed)?),
            Operation::Cas => {
                Op::compare_swap(connection, region, offset, *self.word(ticket), seed)
            }
            _ => Op::fetch_add(connection, region, offset, seed),
        };
        self.targets.push(ring, ticket, op)
    }

    fn start_message(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let mut header = [0; LONGEST_HEADER];
        let (len, seed) = match self.case.sends_body() || self.case.header > 0 {
            true => (self.case.header, !self.seed(ticket)),
            false => (self.case.size, self.seed(ticket)),
        };
        pattern::fill(&mut header[..len], seed);
        let body =
            if self.case.sends_body() { self.body(self.seed(ticket))? } else { Buffers::None };
        self.carrier.push_message(ring, ticket, &header[..len], body)
    }

    fn is_right_reply(&mut self, ticket: Ticket, end: &Completion) -> bool {
        let header = self.case.header;
        if header > 0 && !pattern::matches(&end.header, header, !self.seed(ticket)) {
            return false;
        }
        let request_start = &self.seed(ticket).to_le_bytes()[..self.case.size.min(WORD)];
        let (len, seed) = (reply_len(self.case), pattern::reply_seed(request_start));
        self.carrier.read(end, |reply| pattern::matches(reply, len, seed))
    }

    fn is_right_read(&mut self, ticket: Ticket, end: &Completion) -> bool {
        if self.region_turn.replace(ticket.turn) != Some(ticket.turn) {
            pattern::fill(&mut self.region, !scramble(self.first + u64::from(ticket.turn)));
        }
        let expected = &self.region[self.offset(ticket) as usize..][..self.case.size];
        self.carrier.read(end, |read| read == expected)
    }

    fn is_right_word(&mut self, ticket: Ticket, found: u64) -> bool {
        let seed = self.seed(ticket);
        let next = if self.case.op == Operation::Cas { seed } else { found.wrapping_add(seed) };
        std::mem::replace(self.word(ticket), next) == found
    }

    fn read_back(
        &mut self,
        ring: &mut Ring,
        ticket: Ticket,
        end: &mut Completion,
    ) -> Result<Verdict> {
        let (connection, region) = self.targets.region(ticket);
        let mut written = std::mem::take(&mut end.sent);
        match &mut written {
            Buffers::One(Part::Buf(buf)) => pattern::fill(buf, !self.seed(ticket)),
            Buffers::One(Part::Heap(own)) => {
                pattern::fill(own.bytes_mut().unwrap_or_default(), !self.seed(ticket))
            }
            _ => return Ok(Verdict::Wrong),
        }
        let read = Op::read(connection, region, self.offset(ticket), written);
        self.targets.push(ring, ticket, read).map(|()| Verdict::Pending)
    }
}

impl Workload for Verified<'_> {
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        match self.case.op {
            Operation::Call => self.start_message(ring, ticket),
            Operation::Send => {
                // The server expects the numbers that they would have if sent in turn.
                let turn = usize::from(ticket.turn);
                let number = self.sent[turn] * self.case.connections as u64 + turn as u64;
                self.start_message(ring, Ticket { number, ..ticket })?;
                self.sent[turn] += 1;
                Ok(())
            }
            _ => self.start_one_sided(ring, ticket),
        }
    }

    fn finish(&mut self, ring: &mut Ring, ticket: Ticket, end: &mut Completion) -> Result<Verdict> {
        if !self.carrier.follow(ring, ticket, end)? {
            return Ok(Verdict::Pending);
        }
        let event = std::mem::replace(&mut end.result, Ok(Event::Done))?;
        let (size, seed) = (self.case.size, self.seed(ticket));
        let is_right = match (self.case.op, event, !end.destination.parts().is_empty()) {
            (Operation::Call, Event::Reply(_), _) => self.is_right_reply(ticket, end),
            // The server checks these, and is asked at the end.
            (Operation::Send, Event::Done, _) => true,
            (Operation::Read, Event::Done, true) => self.is_right_read(ticket, end),
            (Operation::Write, Event::Done, true) => {
                self.carrier.read(end, |read| pattern::matches(read, size, seed))
            }
            (Operation::Write, Event::Done, false) => return self.read_back(ring, ticket, end),
            (Operation::Cas | Operation::Fadd, Event::Value(found), _) => {
                self.is_right_word(ticket, found)
            }
            _ => false,
        };
        self.carrier.recycle(end);
        Ok(if is_right { Verdict::Right } else { Verdict::Wrong })
    }
}
