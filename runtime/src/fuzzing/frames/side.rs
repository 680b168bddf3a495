//! A ledger and one session, driven as the reactor drives them. In particular the session is
//! advanced only when it is due, so that a lost wake-up shows as a hang.

use super::application::{Application, MAX_MESSAGE, SEND_BYTES, SLOTS, Truth};
use super::pipe::End;
use crate::config::Config;
use crate::error::{Error, ErrorKind};
use crate::fuzzing::dice::Dice;
use crate::layout::{Consumer, Geometry, Header, Opcode, Producer, Segment, Submission};
use crate::memory::{Mapping, POOL, Placement};
use crate::protocol::{Arrivals, Ledger, OpIndex, Session, Stage, State};
use crate::sys::Clock;
use std::sync::Arc;

const HANDLE: u64 = 1 << 16;

thread_local! {
    /// Too costly to map for each input.
    static POOLS: [Arc<Mapping>; 2] = [(); 2].map(|()| Arc::new(map(SEND_BYTES + (4 << 20))));
}

fn map(len: usize) -> Mapping {
    Mapping::create("verbring-fuzz", len, Placement::default()).expect("memory can be had").0
}

pub(in crate::fuzzing) struct Side {
    pub session: Session,
    pub ledger: Ledger,
    pub(super) application: Application,
    submissions: (Producer, Consumer),
    segment: Segment,
}

impl Side {
    /// Side 0 dials.
    pub(in crate::fuzzing) fn new(side: usize, dice: &mut Dice) -> Self {
        let config = Config {
            max_message: dice.pick(&[8192, 30_000, MAX_MESSAGE, MAX_MESSAGE, MAX_MESSAGE]),
            max_connections: 2,
            max_rings: 1,
            ring_depth: 1,
            max_regions: dice.pick(&[1, 4]),
            send_bytes: SEND_BYTES,
            receive_bytes: 2 * MAX_MESSAGE,
            small_buffers: dice.pick(&[2, 7, 24, 160]),
            credits: dice.pick(&[1, 3, 64, 64]),
            ..Config::default()
        };
        let (geometry, pool) =
            (Geometry::new(&config), POOLS.with(|pools| Arc::clone(&pools[side])));
        let segment = Segment::format(map(geometry.control_len()), geometry);
        let mut ledger = Ledger::new(&config, &segment, &pool, Clock::default());
        ledger.ops.open_ring(0);
        ledger.due.push(0);
        let session = Session::new(&mut ledger, HANDLE, (side == 0).then(Header::default));
        // SAFETY: the pool lives as long as the thread.
        let application = Application::new(side, &segment, unsafe { pool.span(POOL) });
        let queue = || segment.ring(0).submissions;
        let submissions = (Producer::new(queue()), Consumer::new(queue()));
        Self {
            session: session.expect("the pool is unused"),
            ledger,
            application,
            submissions,
            segment,
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.session.state == State::Ended
    }

    pub(in crate::fuzzing) fn sink(&mut self) -> Arrivals<'_> {
        Arrivals { session: &mut self.session, ledger: &mut self.ledger }
    }

    fn addressed(&self, entry: Submission) -> Submission {
        let is_reply = entry.opcode == Opcode::Reply as u8;
        let operand = if is_reply { self.session.number } else { entry.operand };
        Submission { user_data: entry.slot.into(), connection: HANDLE, operand, ..entry }
    }

    pub(super) fn admit(&mut self, entry: Submission, header: &Header) -> Option<OpIndex> {
        let (opcode, entry) = (Opcode::from_number(entry.opcode)?, self.addressed(entry));
        let index = self.ledger.admit(0, opcode, &entry, header).expect("the slot is free");
        assert_eq!(self.ledger.ops[index].stage, Stage::Active, "{entry:?} was refused");
        self.ledger.due.push(0);
        Some(index)
    }

    /// Returns whether the entry went the short way.
    pub(super) fn send_express(
        &mut self,
        entry: Submission,
        header: &Header,
        wire: &mut End,
    ) -> bool {
        self.submissions.0.push(self.addressed(entry).encode(), header);
        let left = self.session.send_express(&mut self.ledger, wire, 0, &mut self.submissions.1, 1);
        let has_left = left == 0;
        if has_left {
            self.ledger.due.push(0)
        } else {
            self.submissions.1.skip()
        }
        has_left
    }

    /// For an operation that needs no buffers.
    pub(super) fn admit_bare(
        &mut self,
        opcode: Opcode,
        argument: u64,
        header: &Header,
    ) -> Option<OpIndex> {
        let slot = self.application.slots.take(SLOTS..2 * SLOTS)?;
        self.admit(
            Submission { opcode: opcode as u8, slot, argument, ..Default::default() },
            header,
        )
    }

    pub(super) fn toggle_receive(&mut self) {
        match self.ledger.receiver.take() {
            Some(receive) => self.ledger.ops.fail(receive, ErrorKind::Cancelled),
            None => self.ledger.receiver = self.admit_bare(Opcode::Receive, 0, &Header::default()),
        }
        self.ledger.application_is_ready();
    }

    /// What a deadline, or a dropped region, does to an operation in any stage.
    pub(super) fn give_up(&mut self, index: OpIndex) -> Result<(), Error> {
        let op = &self.ledger.ops[index];
        self.ledger.due.push(0);
        match op.stage {
            Stage::Active if op.is_transfer() => {
                return self.session.abort(&mut self.ledger, index, ErrorKind::TimedOut);
            }
            Stage::Settled => self.ledger.ops.report_settled(index),
            _ => _ = self.revoke(index),
        }
        Ok(())
    }

    /// Returns whether it is an exposure.
    pub(super) fn revoke(&mut self, index: OpIndex) -> bool {
        let exposure =
            self.ledger.exposure(self.ledger.ops.id(index)).filter(|_| !self.has_ended());
        exposure.inspect(|&exposure| self.session.revoke(&mut self.ledger, exposure)).is_some()
    }

    pub(super) fn release(&mut self, page: u32) {
        assert!(self.ledger.release_buffer(page.into()), "a received buffer is not taken back");
    }

    /// Returns whether the session was due.
    pub(super) fn serve(&mut self, wire: &mut End) -> Result<bool, Error> {
        let is_due = self.ledger.due.pop().or_else(|| self.ledger.next_with_room()).is_some();
        match (is_due, self.has_ended()) {
            (true, true) => _ = self.session.deliver(&mut self.ledger),
            (true, false) if !self.session.is_quiet(&mut self.ledger) => {
                self.session.advance(&mut self.ledger, wire)?;
            }
            _ => {}
        }
        Ok(is_due)
    }

    pub(super) fn reap(&mut self, truth: &mut Truth) -> bool {
        let found = self.application.reap(truth);
        self.ledger.events_reaped(0, std::mem::take(&mut self.application.slots.events) as u64);
        found
    }

    /// The session has ended, and its link is gone.
    pub(super) fn audit(mut self, truth: &mut Truth) {
        if self.ledger.receiver.is_some() {
            self.toggle_receive();
        }
        self.session.dissolve(&mut self.ledger);
        self.application.reap(truth);
        assert_eq!(self.application.slots.taken(), [0; 0], "operations outlived their session");
        for page in std::mem::take(&mut self.application.slots.buffers) {
            assert!(self.ledger.release_buffer(page.into()));
        }
        assert!(self.ledger.room.is_all_home(&self.segment.geometry), "buffers or promises leaked");
        (0..SLOTS as u16).for_each(|slot| self.application.check_poison(slot));
    }
}
