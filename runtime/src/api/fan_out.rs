//! Counting a fan-out's replies. To the reactor it is so many calls that name the same buffers.

use super::completion::Event;
use super::describe::invalid;
use crate::error::{Error, Outcome, Result};
use crate::excess::{Excess, Measure};

/// The most connections of one fan-out.
pub const MAX_REPLICAS: usize = 32;

/// How a fan-out's replicas stood when it completed, by their places in its list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    replied: u32,
    failed: u32,
}

impl Tally {
    /// Bit `n` is set if replica `n` has replied.
    pub fn replied(self) -> u32 {
        self.replied
    }

    /// Bit `n` is set if the call to replica `n` has failed.
    pub fn failed(self) -> u32 {
        self.failed
    }
}

pub(super) struct FanOut {
    tally: Tally,
    replicas: u32,
    needed: u32,
    not_sent: u32,
    /// Whether it goes on until every replica's call has ended, and has said how it was decided.
    awaits_all: bool,
    has_told: bool,
    /// Calls whose slots are still taken, and which so may still use the buffers.
    pub unreleased: u32,
    /// A bit for each call that was cancelled before the fan-out had its slots.
    pub cancelled: u32,
}

impl FanOut {
    pub(super) fn new(replicas: usize, needed: usize, awaits_all: bool) -> Result<Self> {
        if replicas > MAX_REPLICAS || !(1..=replicas).contains(&needed) {
            let detail = format!(
                "a fan-out cannot need {needed} of {replicas}; give it at most {MAX_REPLICAS} \
                 connections, and need between one and all of them"
            );
            return Err(invalid(detail));
        }
        let (replicas, needed) = (replicas as u32, needed as u32);
        let (tally, unreleased) = (Tally::default(), replicas);
        Ok(Self {
            tally,
            replicas,
            needed,
            not_sent: 0,
            awaits_all,
            has_told: false,
            unreleased,
            cancelled: 0,
        })
    }

    pub(super) fn count(&mut self, replica: u8, result: &Result<Event>) {
        match result {
            Ok(_) => self.tally.replied |= 1 << replica,
            Err(error) => {
                self.tally.failed |= 1 << replica;
                self.not_sent += u32::from(error.outcome() == Outcome::NotSent);
            }
        }
    }

    pub(super) fn open_calls(&self) -> u32 {
        self.replicas - (self.tally.replied | self.tally.failed).count_ones()
    }

    pub(super) fn goes_on(&self) -> bool {
        self.awaits_all && self.open_calls() != 0
    }

    /// Whether it has a completion of its own to give now, which the caller has to take.
    pub(super) fn take_turn(&mut self) -> bool {
        self.verdict().is_some() && !(std::mem::replace(&mut self.has_told, true) && self.goes_on())
    }

    /// `None` while it could still go either way.
    pub(super) fn verdict(&self) -> Option<Result<Event>> {
        if self.tally.replied.count_ones() >= self.needed {
            return Some(Ok(Event::Quorum(self.tally)));
        }
        let none_sent = self.not_sent == self.replicas;
        let outcome = if none_sent { Outcome::NotSent } else { Outcome::Unknown };
        let (asked, limit, held) = (self.needed, self.replicas, self.tally.failed.count_ones());
        let excess = Excess { measure: Measure::Quorum, asked, limit, held };
        (held > limit - asked).then(|| Err(Error::from(excess).with_outcome(outcome)))
    }
}
