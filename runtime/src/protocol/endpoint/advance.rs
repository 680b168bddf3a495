//! An endpoint's turn to send and deliver what has had to wait.

use super::Endpoint;
use crate::error::Result;
use crate::excess::Measure;
use crate::layout::Opcode;
use crate::protocol::backlog;
use crate::protocol::drain::Scope;
use crate::protocol::frame::FrameKind;
use crate::protocol::handshake::State;
use crate::protocol::ops::Stage;
use crate::protocol::outbox::Queue;
use crate::protocol::regions::{Exposures, Lack};
use crate::protocol::state::ClientState;
use crate::protocol::writer::FrameWriter;

impl Endpoint {
    #[inline]
    pub(crate) fn needs_advance(&self, state: &mut ClientState) -> bool {
        self.is_pending || state.rx.credits_are_due(self.session().index()) || state.rx.contended
    }

    /// Delivers, fetches and sends what can be, most urgent first. The work is bounded; if some is
    /// left that waits for nothing, the connection is made due again.
    #[inline(never)]
    pub(crate) fn advance(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
    ) -> Result<()> {
        let session = self.session();
        // A call that has had to wait tells its server what is left of its time.
        state.start_deadlines();
        while let Some(index) = self.sender.outbox.front(Queue::WITHDRAWALS) {
            self.sender.withdraw(&mut state.ops, out, index);
        }
        if !self.state().carries_messages() {
            self.handshake.send(state.limits.params, &mut state.rx, out);
            return Ok(());
        }
        state.rx.share_out(session.index());
        if self.drain.wanted != Scope::Nothing {
            self.turn_away_for_drain(state)?;
        }
        self.send_jam(state, out);
        let is_ending = self.state() != State::Open || self.drain.wanted != Scope::Nothing;
        // Or else the messages and writes would take all the room again.
        if std::mem::take(&mut self.sender.has_filled_link) {
            // By turns, since READs can be in the way of a message's bind, too.
            if self.sender.has_passed_fetch {
                let before = self.receiver.fetcher.in_flight;
                self.transfers(state).fetch(out)?;
                self.sender.has_passed_fetch = self.receiver.fetcher.in_flight == before;
            }
            self.deliver_and_ack(state, out, is_ending)?;
            if is_ending {
                self.send_drain(state, out);
            }
        }
        if self.sender.outbox.has_queued() {
            self.send_queued(state, out)?;
        }
        self.transfers(state).fetch(out)?;
        self.deliver_and_ack(state, out, is_ending)?;
        while self.sender.fragments.serve(state, out, session, &self.exposures)?
            && self.sender.outbox.has_queued()
        {
            self.send_queued(state, out)?;
            self.sender.ask_for_credit(state, out);
        }
        if is_ending {
            self.continue_drain(state, out);
        }
        if self.sender.outbox.has_any(Queue::WITHDRAWALS.bit()) {
            state.schedule.due.push(session.index());
        }
        self.is_pending = self.has_work();
        Ok(())
    }

    #[inline]
    fn has_work(&self) -> bool {
        self.state() != State::Open
            || self.sender.outbox.has_queued()
            || self.lender.is_asked()
            || self.receiver.has_work()
            || self.initiator.revoked != 0
            || self.keepalive.is_due
            || self.drain.has_to_ask()
            || self.receiver.delivery.jam != self.told_jam
            || !self.sender.fragments.is_empty()
    }

    #[cold]
    fn turn_away_for_drain(&mut self, state: &mut ClientState) -> Result<()> {
        // If both sides are closing, each may be waiting for the other to take its last messages.
        let is_mutual = self.state() == State::Closing && self.drain.demanded != Scope::Nothing;
        let is_deaf = (self.drain.wanted == Scope::Everything || (is_mutual && !self.is_serving()))
            && !self.receiver.delivery.has_receive(state)
            && state.subscriptions.server(&state.ops).is_none();
        self.transfers(state).turn_away(is_deaf)
    }

    #[inline]
    fn send_jam(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        let jam = self.receiver.delivery.jam;
        let id = jam.map_or(0, |level| u64::from(level) + 1);
        if jam != self.told_jam && out.send(&mut state.rx, FrameKind::Jam, id, &[]) {
            self.told_jam = jam;
        }
    }

    /// Delivers the peer's messages, and sends the short frames that it waits for.
    fn deliver_and_ack(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        is_ending: bool,
    ) -> Result<()> {
        self.receiver.deliver(state)?;
        if is_ending {
            self.receiver.acks.hasten();
        }
        self.receiver.acks.send(state, out, self.sender.messages);
        self.initiator.confirm_revokes(state, &self.receiver, out);
        self.send_credits(state, out);
        Ok(())
    }

    /// Whether all of this side's requests have ended.
    fn is_quiet(&self) -> bool {
        !self.sender.has_requests() && self.initiator.in_flight == 0
    }

    /// This side's requests may need the peer's help, so the peer is asked to stop all else only
    /// once they have ended.
    #[cold]
    fn continue_drain(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        let may_close = self.state() == State::Closing && self.is_quiet();
        if may_close && !self.is_serving() && self.drain.wanted != Scope::Everything {
            self.drain.wanted = Scope::Everything;
            state.schedule.due.push(self.session().index());
        }
        self.send_drain(state, out);
        let has_finished = self.sender.is_idle() && !self.receiver.has_work();
        if may_close && has_finished && self.drain.confirmed == Scope::Everything {
            self.say_goodbye(state, out);
        }
    }

    #[cold]
    fn send_drain(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        let ended = match self.sender.outbox.calls {
            _ if self.is_quiet() => Scope::Everything,
            0 => Scope::Calls,
            _ => Scope::Nothing,
        };
        self.drain.send(ended, &mut state.rx, out);
    }

    /// Revokes and cancels pass the grants that await memory windows, since their `grace` is running.
    #[cold]
    fn send_control(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        let (sender, mut passed) = (&mut self.sender, 0);
        while passed < sender.outbox.count(Queue::CONTROL.bit())
            && let Some(index) = sender.outbox.front(Queue::CONTROL)
        {
            if state.ops[index].opcode != Opcode::Expose {
                if sender.send_cancel(state, out, index) { continue } else { break }
            }
            let is_grant = state.ops[index].stage == Stage::Active;
            let limit = self.handshake.agreed.max_regions;
            let announced = if is_grant && passed != 0 {
                Err(Lack::Place)
            } else if state.ops.detail(index).operand != 0
                || self.exposures.insert(state, index, limit)
            {
                Exposures::announce(state, out, index)
            } else if self.exposures.is_revoking(&state.ops) {
                Err(Lack::Place)
            } else {
                sender.outbox.remove(&mut state.ops, index);
                let kind = state.ops.exceed(index, Measure::Regions, 1, limit);
                state.ops.fail(index, kind);
                continue;
            };
            match announced {
                Ok(()) => {
                    sender.outbox.remove(&mut state.ops, index);
                    is_grant.then(|| state.ops.report_exposed(index));
                }
                Err(Lack::Place) => {
                    sender.outbox.move_to(&mut state.ops, index, Queue::CONTROL);
                    passed += 1;
                }
                Err(Lack::Room) => break,
            }
        }
    }

    fn send_queued(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) -> Result<()> {
        if self.sender.outbox.has_any(Queue::CONTROL.bit()) {
            self.send_control(state, out);
        }
        let (sender, receiver) = (&mut self.sender, &mut self.receiver);
        let before = (sender.messages, self.initiator.in_flight);
        backlog::send(sender, state, out, &self.handshake.agreed)?;
        sender.has_filled_link |= self.initiator.start(state, &mut sender.outbox, receiver, out)?;
        sender.has_passed_fetch |= before != (sender.messages, self.initiator.in_flight);
        let conn = receiver.delivery.session.index();
        while sender.outbox.has_any(Queue::FLUSHES.bit())
            && let Some(flush) = state.ops.next_flush(conn)
        {
            sender.outbox.move_to(&mut state.ops, flush, Queue::REMOTE);
            state.schedule.due.push(conn);
        }
        Ok(())
    }

    fn send_credits(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        let is_backed_up = self.receiver.delivery.is_backed_up(&state.inbound);
        self.lender.send(state, out, self.session().index(), is_backed_up);
        self.watchdog.has_refused_credit |= self.lender.is_refusing();
        self.sender.ask_for_credit(state, out);
        if self.keepalive.is_due {
            // Or else the peer would report a stall for as long as it has no credit to give.
            if self.sender.asks_in_vain() && out.send(&mut state.rx, FrameKind::WantCredit, 0, &[])
            {
                self.sender.has_asked_for_credit = false;
            }
            // Credits that go unused go back, so that idle connections hold no more than their own.
            let is_idle = self.keepalive.requests_sent == self.requests_sent();
            let spare = if is_idle { self.sender.credits.saturating_sub(1) } else { 0 };
            let kind = if spare == 0 { FrameKind::Ping } else { FrameKind::ReturnCredit };
            if out.send(&mut state.rx, kind, spare, &[]) {
                (self.sender.credits, self.keepalive.is_due) = (self.sender.credits - spare, false);
            }
        }
    }
}
