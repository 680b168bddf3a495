//! A client's state and one endpoint, driven as the reactor drives them. In particular the endpoint is
//! advanced only when it is due, so that a lost wake-up shows as a hang.

use super::application::{Application, MAX_MESSAGE, SEND_BYTES, SLOTS, Truth};
use super::pipe::End;
use crate::config::Config;
use crate::error::{Error, ErrorKind};
use crate::fuzzing::dice::Dice;
use crate::layout::{Consumer, Geometry, Header, Opcode, Producer, Segment, Sqe};
use crate::memory::{Mapping, POOL, Placement, Span};
use crate::protocol::{Arrivals, ClientState, Endpoint, FrameWriter, OpIndex, Stage, State};
use crate::reactor::{Fault, SubmissionQueue};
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
    pub endpoint: Endpoint,
    pub state: ClientState,
    pub(super) application: Application,
    submissions: (Producer, SubmissionQueue),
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
        let mut state = ClientState::new(&config, &segment, &pool);
        let ops = state.ops.of_ring(0);
        state.schedule.due.push(0);
        let endpoint = Endpoint::new(&mut state, HANDLE, (side == 0).then(Header::default));
        // SAFETY: the pool lives as long as the thread.
        let application = Application::new(side, &segment, unsafe { pool.span(POOL) });
        let queue = || segment.ring(0).submissions;
        let (producer, queue) = (Producer::new(queue()), Consumer::new(queue()));
        let submissions = (producer, SubmissionQueue { queue, ops, left: 0 });
        Self { endpoint, state, application, submissions, segment }
    }

    pub(super) fn pool(&self) -> Span {
        self.application.pool
    }

    pub(super) fn has_ended(&self) -> bool {
        self.endpoint.state() == State::Ended
    }

    pub(in crate::fuzzing) fn sink(&mut self) -> Arrivals<'_> {
        Arrivals { endpoint: &mut self.endpoint, state: &mut self.state }
    }

    fn addressed(&self, entry: Sqe) -> Sqe {
        let is_reply = entry.opcode == Opcode::Reply;
        let operand = if is_reply { self.endpoint.session_number() } else { entry.operand };
        Sqe { user_data: entry.slot.into(), connection: HANDLE, operand, ..entry }
    }

    /// Has the endpoint take an entry from a real queue. Returns the operation's id.
    pub(super) fn submit(
        &mut self,
        entry: Sqe,
        header: &Header,
        wire: &mut End,
    ) -> Result<u64, Error> {
        self.submissions.0.push(self.addressed(entry).encode(), header);
        self.state.schedule.due.push(0);
        self.submissions.1.left = 1;
        let queue = &mut self.submissions.1;
        let first = queue.peek().expect("it was just pushed");
        match queue.submit_to(&mut self.state, &mut self.endpoint, wire, first) {
            Ok(()) => Ok(self.state.ops[entry.slot.into()].id),
            Err(Fault::Connection(error)) => Err(error),
            Err(Fault::Garbage | Fault::Reply { .. }) => panic!("{entry:?} was taken for garbage"),
        }
    }

    /// For an operation that needs no buffers.
    pub(super) fn bare_entry(&mut self, opcode: Opcode, argument: u64) -> Option<Sqe> {
        let slot = self.application.slots.take(SLOTS..2 * SLOTS)?;
        Some(Sqe { opcode, slot, argument, ..Sqe::default() })
    }

    fn start_receive(&mut self) -> Option<OpIndex> {
        let (opcode, slot) = (Opcode::Receive, self.bare_entry(Opcode::Receive, 0)?.slot);
        self.state.ops.start(slot.into(), opcode, 0, 0, slot.into(), 0).then_some(slot.into())
    }

    pub(super) fn toggle_receive(&mut self) {
        match self.state.receive.take() {
            Some(receive) => self.state.ops.fail(receive, ErrorKind::Cancelled),
            None => self.state.receive = self.start_receive(),
        }
        self.state.schedule.application_is_ready();
    }

    /// What a deadline, or a dropped region, does to an operation in any stage.
    pub(super) fn give_up(&mut self, index: OpIndex) -> Result<(), Error> {
        let op = &self.state.ops[index];
        self.state.schedule.due.push(0);
        match op.stage {
            Stage::Active if op.is_transfer() => {
                return self.endpoint.abort(&mut self.state, index, ErrorKind::TimedOut);
            }
            Stage::Settled => self.state.ops.report_settled(index),
            _ => _ = self.revoke(index),
        }
        Ok(())
    }

    /// Returns whether it is an exposure.
    pub(super) fn revoke(&mut self, index: OpIndex) -> bool {
        let exposure =
            self.state.ops.exposure(self.state.ops[index].id).filter(|_| !self.has_ended());
        exposure.inspect(|&exposure| self.endpoint.revoke(&mut self.state, exposure)).is_some()
    }

    pub(super) fn release(&mut self, page: u32) {
        assert!(self.state.release_buffer(page.into()), "a received buffer is not taken back");
    }

    /// Returns whether the session was due.
    pub(super) fn serve(&mut self, wire: &mut End) -> Result<bool, Error> {
        let due = self.state.schedule.due.pop().or_else(|| self.state.next_with_room());
        let turns = &mut self.state.schedule.bulk;
        turns.end_turn();
        turns.renew();
        let is_due = due.or_else(|| turns.next()).is_some();
        match (is_due, self.has_ended()) {
            (true, true) => _ = self.endpoint.deliver_rest(&mut self.state),
            (true, false) if self.endpoint.needs_advance(&mut self.state) => {
                self.endpoint.advance(&mut self.state, &mut FrameWriter::new(wire, 0))?;
            }
            _ => {}
        }
        Ok(is_due)
    }

    pub(super) fn reap(&mut self, truth: &mut Truth) -> bool {
        let found = self.application.reap(truth);
        self.state
            .ops
            .completions
            .events_reaped(0, std::mem::take(&mut self.application.slots.events) as u64);
        self.state.schedule.application_is_ready();
        found
    }

    /// The session has ended, and its link is gone.
    pub(super) fn audit(mut self, truth: &mut Truth) {
        if self.state.receive.is_some() {
            self.toggle_receive();
        }
        self.endpoint.destroy(&mut self.state);
        self.application.reap(truth);
        assert_eq!(self.application.slots.taken(), [0; 0], "operations outlived their session");
        for page in std::mem::take(&mut self.application.slots.buffers) {
            assert!(self.state.release_buffer(page.into()));
        }
        assert!(self.state.rx.is_all_home(&self.segment.geometry), "buffers or promises leaked");
        (0..self.application.planned).for_each(|slot| self.application.check_poison(slot));
    }
}
