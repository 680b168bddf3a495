//! A session's handshake, keepalive, close and end.

use super::{Session, State};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Header;
use crate::protocol::frame::{Frame, FrameKind, Terms, violation};
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::{OpIndex, Stage};
use crate::wire::Wire;
use std::mem::take;

/// Times here add up the ticks that the reactor was awake for, so that one that was itself
/// paused does not blame its peers.
#[derive(Default)]
pub(super) struct Liveness {
    pub has_heard: bool,
    pub has_spoken: bool,
    /// A ping, or the return of spare credits, is due.
    pub has_chores: bool,
    silence: u64,
    own_silence: u64,
    /// For how long pieces were asked for and none landed, and the bytes landed before that.
    stall: u64,
    landed: u64,
    messages_sent: u64,
    /// For how long no message was sent.
    lull: u64,
}

impl Session {
    pub(super) fn send_handshake(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) {
        let Some(handshake) = self.handshake else { return };
        if self.state != State::Ended
            && self.send_frame(ledger, wire, handshake, &ledger.terms.encode())
        {
            self.handshake = None;
            match handshake.0 {
                // The time that this side took to decide was not the peer's silence.
                FrameKind::Accept => (self.state, self.liveness.silence) = (State::Open, 0),
                FrameKind::Reject => self.state = State::Parting,
                _ => {}
            }
        }
    }

    /// The application's answer to an `Incoming` connection.
    pub(crate) fn decide(&mut self, accepts: bool, header: Header) {
        self.handshake =
            Some((if accepts { FrameKind::Accept } else { FrameKind::Reject }, 0, header));
    }

    #[inline(never)]
    pub(super) fn arrive_outside_session(&mut self, frame: &Frame) -> Result<()> {
        let has_greeted = self.handshake.is_none();
        match (self.state, frame.kind) {
            (State::AwaitingHello, FrameKind::Hello) => match self.agree(frame) {
                Ok(()) => self.state = State::Incoming,
                // The reject carries this side's versions, from which the peer learns why.
                Err(error) if error.kind() == ErrorKind::VersionMismatch => {
                    self.decide(false, Header::default())
                }
                Err(error) => return Err(error),
            },
            (State::Greeting, FrameKind::Accept) if has_greeted => {
                self.agree(frame)?;
                self.state = State::Open;
            }
            (State::Greeting, FrameKind::Reject) => {
                self.agree(frame)?;
                return Err(ErrorKind::Rejected.into());
            }
            (_, FrameKind::Goodbye) => return Err(ErrorKind::Closed.into()),
            (State::Parting | State::Ended, _) => {}
            _ => return Err(violation("a frame out of turn")),
        }
        Ok(())
    }

    fn agree(&mut self, frame: &Frame) -> Result<()> {
        let peer = Terms::parse(frame)?;
        self.terms = Terms {
            max_message: self.terms.max_message.min(peer.max_message),
            keepalive: peer.keepalive,
            max_regions: self.terms.max_regions.min(peer.max_regions),
        };
        self.greeting = frame.header;
        Ok(())
    }

    /// The peer's reactor spoke to the link. That must not prolong a handshake.
    pub(crate) fn hear_from_link(&mut self) {
        self.liveness.has_heard |= matches!(self.state, State::Open | State::Closing);
    }

    /// Whether the next tick would give the peer up for its silence.
    pub(crate) fn is_overdue(&self, elapsed: u64) -> bool {
        !self.liveness.has_heard && self.silence_after(elapsed) > self.terms.keepalive
    }

    /// One tick alone never condemns a peer: this host may have been paused, and the peer with it.
    fn silence_after(&self, elapsed: u64) -> u64 {
        let is_open = matches!(self.state, State::Open | State::Closing);
        self.liveness.silence + if is_open { elapsed.min(self.terms.keepalive) } else { elapsed }
    }

    /// `elapsed` is the time since the last tick. Returns whether there is something to send.
    pub(crate) fn tick(&mut self, ledger: &Ledger, elapsed: u64) -> Result<bool> {
        let (silence, live) = (self.silence_after(elapsed), &mut self.liveness);
        let since = |time: u64, is_reset: bool| if is_reset { 0 } else { time + elapsed };
        let has_heard = take(&mut live.has_heard) && self.state != State::Parting;
        live.silence = if has_heard { 0 } else { silence };
        if !matches!(self.state, State::Open | State::Closing) {
            let detail = "the handshake timed out; see that the server accepts, or raise `handshake_timeout`";
            let is_late = live.silence > ledger.handshake_timeout;
            return if is_late { Err(Error::new(ErrorKind::TimedOut, detail)) } else { Ok(false) };
        }
        if live.silence > self.terms.keepalive {
            return Err(ErrorKind::PeerLost.into());
        }
        let landed = self.traffic.fragment_bytes;
        live.stall = since(live.stall, self.asked.is_empty() || live.landed != landed);
        if live.stall > ledger.grace {
            return Err(Error::new(
                ErrorKind::PeerLost,
                "the peer stopped sending a message; connect again",
            ));
        }
        live.lull = since(live.lull, live.messages_sent != self.traffic.messages_sent);
        (live.landed, live.messages_sent) = (landed, self.traffic.messages_sent);
        live.own_silence = since(live.own_silence, take(&mut live.has_spoken));
        let patience = ledger.terms.keepalive / 4;
        live.has_chores |=
            live.own_silence >= patience || (live.lull >= patience && self.credits > 1);
        self.is_calm &= !live.has_chores;
        Ok(live.has_chores)
    }

    /// Credits that go unused go back, so that idle connections hold no more than their own.
    pub(super) fn do_chores(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) {
        if !self.liveness.has_chores {
            return;
        }
        let is_idle = self.liveness.messages_sent == self.traffic.messages_sent;
        let spare = if is_idle { self.credits.saturating_sub(1) } else { 0 };
        let kind = if spare == 0 { FrameKind::Ping } else { FrameKind::ReturnCredit };
        if self.send_words(ledger, wire, kind, spare.into(), &[]) {
            self.credits -= spare;
            self.liveness.has_chores = false;
        }
    }

    pub(crate) fn close(&mut self) {
        if self.state == State::Open {
            (self.state, self.is_calm) = (State::Closing, false);
        }
    }

    pub(super) fn part_if_finished(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) {
        let is_finished = self.queues.iter().all(|queue| queue.len == 0)
            && self.calls + self.unanswered[0] + self.unanswered[1] + self.writing_bytes == 0
            && self.notes.is_empty();
        if self.state == State::Closing && is_finished {
            self.say_goodbye(ledger, wire);
        }
    }

    /// Best effort, for a connection that is about to be cut.
    pub(crate) fn say_goodbye(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) {
        if matches!(self.state, State::Open | State::Closing)
            && self.send_words(ledger, wire, FrameKind::Goodbye, 0, &[])
        {
            (self.state, self.is_calm, self.liveness.silence) = (State::Parting, false, 0);
        }
    }

    /// Fails every transfer. What had arrived whole can still be delivered.
    ///
    /// Until a call with `link_is_gone`, buffers that the link could touch stay held.
    pub(crate) fn end(&mut self, ledger: &mut Ledger, why: ErrorKind, link_is_gone: bool) {
        (self.state, self.is_calm) = (State::Ended, false);
        ledger.board.set_session(self.handle, 0);
        let is_ours = |ledger: &Ledger, index: OpIndex| {
            let op = &ledger.ops[index];
            op.stage != Stage::Free && op.connection == self.handle && op.is_transfer()
        };
        let ours: Vec<OpIndex> = ledger.ops.all().filter(|&index| is_ours(ledger, index)).collect();
        self.drop_arriving(ledger, why, link_is_gone);
        for index in ours {
            // From here on nothing is sent, so these cannot fail.
            if link_is_gone {
                self.let_go(ledger, index);
            }
            if ledger.ops[index].stage == Stage::Active {
                _ = self.abort(ledger, index, why);
            }
        }
    }

    fn drop_arriving(&mut self, ledger: &mut Ledger, why: ErrorKind, link_is_gone: bool) {
        let lists = [self.pulling, self.unplaced[0], self.unplaced[1]];
        let arriving: Vec<u32> =
            lists.iter().flat_map(|list| list.iter(&ledger.inbox.stage)).collect();
        // One-way messages arrive in order or not at all, so those behind a lost one go too.
        let is_lost =
            |&index: &u32| ledger.inbox[index].is_one_way() && !ledger.inbox[index].is_whole();
        let behind = self.parked.iter(&ledger.inbox.order).skip_while(|index| !is_lost(index));
        let is_stranded =
            |&index: &u32| ledger.inbox[index].is_one_way() && ledger.inbox[index].is_whole();
        let stranded: Vec<u32> = behind.filter(is_stranded).collect();
        for index in arriving.into_iter().chain(stranded) {
            let inbound = &mut ledger.inbox[index];
            inbound.reading = if link_is_gone { 0 } else { inbound.reading };
            _ = match inbound.dropped {
                Some(_) if link_is_gone => self.retire(ledger, index),
                _ => self.drop_inbound(ledger, index, why),
            };
        }
    }

    /// Ends every hold on an operation's buffers.
    fn let_go(&mut self, ledger: &mut Ledger, index: OpIndex) {
        self.dequeue(ledger, index);
        let op = &mut ledger.ops[index];
        (op.lent, op.offer_count) = (false, 0);
        if op.holds != 0 {
            op.holds = 1;
            ledger.ops.unhold(index);
        }
    }

    /// Gives back all that is left, delivered or not. The link is gone.
    pub(crate) fn dissolve(mut self, ledger: &mut Ledger) {
        while let Some(index) = self.parked.front() {
            _ = self.drop_inbound(ledger, index, ErrorKind::Closed);
        }
        ledger.room.close(self.seat, &mut ledger.due);
    }
}
