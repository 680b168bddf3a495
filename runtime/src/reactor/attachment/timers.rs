//! Deadlines, and the tick that keeps connections alive.

use super::Attachment;
use super::connection::{Phase, find};
use crate::error::{Error, ErrorKind};
use crate::layout::Opcode;
use crate::protocol::{OpIndex, Seat, Stage};
use crate::sys::{NEVER, nanos};

/// A frozen peer is noticed within its keepalive, or one of these if that is longer, and two more.
const LONGEST_TICK: u64 = 250_000_000;

impl Attachment {
    #[inline(always)]
    pub(in crate::reactor) fn next_due(&self) -> u64 {
        self.ledger.ops.earliest_deadline().min(self.next_tick)
    }

    fn tick_period(&self) -> u64 {
        let config = &self.member.tenant.config;
        LONGEST_TICK
            .min(nanos(config.keepalive.min(config.grace).min(config.handshake_timeout)) / 8)
    }

    pub(super) fn start_ticking(&mut self, now: u64) {
        if self.next_tick == NEVER {
            (self.last_tick, self.next_tick) = (now, now + self.tick_period());
        }
    }

    /// Returns whether that left work for a turn.
    pub(in crate::reactor) fn fire_timers(&mut self, now: u64) -> bool {
        // A tick that comes very late means that this reactor was paused, not its peers.
        let was_paused = now.saturating_sub(self.next_tick) > self.tick_period();
        while let Some(index) = self.ledger.ops.pop_due(now) {
            self.expire(index, was_paused);
        }
        if now >= self.next_tick {
            self.tick(now);
        }
        !self.ledger.due.is_empty() || self.ledger.ops.posted != 0 || !self.nics.is_empty()
    }

    fn expire(&mut self, index: OpIndex, was_paused: bool) {
        let op = &self.ledger.ops[index];
        let seat = op.connection as Seat;
        let connection = find(&mut self.seats, op.connection);
        let is_backing_off =
            connection.as_ref().is_some_and(|connection| connection.phase == Phase::BackingOff);
        match op.stage {
            Stage::Active if op.opcode == Opcode::Connect && is_backing_off => self.dial(seat),
            Stage::Active => {
                self.timeouts += 1;
                self.abort(index, ErrorKind::TimedOut);
            }
            Stage::Settled => {
                if op.is_transfer() {
                    self.timeouts += 1;
                    self.ledger.time_out_settled(index);
                }
                self.ledger.ops.report_settled(index);
                self.start_grace(index);
            }
            Stage::Held if was_paused => {
                self.ledger.ops.set_deadline(index, self.clock.now() + self.tick_period())
            }
            Stage::Held if op.is_transfer() && connection.is_some() => {
                let detail = "the peer did not let go of a buffer within `grace`; connect again";
                self.end(seat, Error::new(ErrorKind::PeerLost, detail));
            }
            _ => {}
        }
    }

    fn tick(&mut self, now: u64) {
        let period = self.tick_period();
        let elapsed = (now - self.last_tick).min(2 * period);
        let is_needed = !self.has_no_connections() || !self.nics.is_empty();
        (self.last_tick, self.next_tick) = (now, if is_needed { now + period } else { NEVER });
        self.ledger.room.forget_contention();
        self.nics.iter_mut().for_each(|nic| nic.tick(now));
        for seat in 0..self.seats.len() {
            // A reactor that is behind may not have read the keepalive yet.
            let session = self.seats[seat].as_ref().and_then(|seated| seated.session.as_ref());
            if session.is_some_and(|session| session.is_overdue(elapsed)) {
                self.poll_link(seat as Seat, now);
                self.poll_nics();
            }
            let connection =
                self.seats[seat].as_mut().filter(|connection| connection.link.is_some());
            let Some(session) = connection.and_then(|connection| connection.session.as_mut())
            else {
                continue;
            };
            match session.tick(&self.ledger, elapsed) {
                Ok(false) => {}
                Ok(true) => self.ledger.due.push(seat as Seat),
                Err(error) => self.end(seat as Seat, error),
            }
        }
    }
}
