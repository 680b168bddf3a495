//! One path of a session: its stage, its two directions of bulk, and whether it is alive.

use super::frame::{self, Kind};
use super::join::Handshake;
use super::requester::Requester;
use super::responder::Responder;
use crate::error::Error;
use crate::info::PathCounters;
use crate::wire::Wire;
use std::mem::take;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It has no link.
    Down,
    Joining,
    Up,
    /// It is given up, but its link may still touch memory.
    Fencing,
}

pub(super) struct Path {
    pub stage: Stage,
    pub is_standby: bool,
    /// Which of its links this is. Both sides know a link by this number.
    pub attempt: u32,
    pub handshake: Handshake,
    /// Of the next of the protocol's frames to come on it.
    pub position: Option<u64>,
    pub requester: Requester,
    pub responder: Responder,
    /// Why it was given up, until the reactor has heard.
    pub failure: Option<Error>,
    /// The attempt that was given up, until the peer has heard.
    pub untold: Option<u32>,
    /// These two, since the last tick.
    pub has_heard: bool,
    pub has_spoken: bool,
    /// A `Ping` or a `Pong`.
    pub owed: Option<Kind>,
    pub silence: u64,
    /// For how long it has had slices that an idle path would soon have brought.
    pub lag: u64,
    /// The rate of receiving here is the last that the peer was told.
    pub counters: PathCounters,
}

impl Path {
    pub(super) const HEAP: usize = size_of::<Self>() + Requester::HEAP + Responder::HEAP;

    pub(super) fn new(number: usize, is_standby: bool, offers: usize) -> Self {
        Self {
            stage: Stage::Down,
            is_standby,
            attempt: 0,
            handshake: Handshake::default(),
            position: None,
            requester: Requester::new(),
            responder: Responder::new(number, offers),
            failure: None,
            untold: None,
            has_heard: false,
            has_spoken: false,
            owed: None,
            silence: 0,
            lag: 0,
            counters: PathCounters::default(),
        }
    }

    pub(super) fn start(&mut self, handshake: Handshake) {
        self.stage = if handshake.is_done() { Stage::Up } else { Stage::Joining };
        (self.handshake, self.position, self.owed, self.silence) = (handshake, None, None, 0);
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Joining | Stage::Up)
    }

    pub(super) fn give_up(&mut self, why: Error) {
        if self.is_live() {
            (self.stage, self.failure, self.untold) =
                (Stage::Fencing, Some(why), Some(self.attempt));
        }
    }

    /// Returns for how long it has been silent. `blame` is the part of the tick that counts.
    pub(super) fn tick(&mut self, blame: u64) -> u64 {
        let (has_heard, has_spoken) = (take(&mut self.has_heard), take(&mut self.has_spoken));
        if self.stage != Stage::Up {
            self.silence += blame;
            return self.silence;
        }
        if !(has_heard && has_spoken) {
            self.owed = Some(Kind::Ping);
        } else if self.counters.receive_rate != self.requester.meter.bytes_per_second() {
            self.owed = Some(Kind::Pong);
        }
        self.silence = if has_heard { 0 } else { self.silence + blame };
        self.silence
    }

    /// Either frame acknowledges what was `delivered`.
    pub(super) fn keep_alive(&mut self, link: &mut dyn Wire, delivered: u64) {
        let Some(kind) = self.owed else { return };
        let rate = self.requester.meter.bytes_per_second();
        if frame::send(link, kind, delivered, &[rate]) {
            (self.owed, self.has_spoken, self.counters.receive_rate) = (None, true, rate);
        }
    }
}
