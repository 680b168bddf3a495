//! Noticing that a peer is dead or stuck, and showing that this side is not.

use super::handshake::{Handshake, State};
use super::state::Limits;
use crate::error::{Error, ErrorKind, Result};
use std::mem::replace;

/// What the rest of the endpoint has been doing, as of a tick.
pub(super) struct Activity {
    pub has_heard: bool,
    pub has_spoken: bool,
    pub requests_sent: u64,
    pub has_spare_credit: bool,
    pub awaits_fragments: bool,
    pub fragment_bytes: u64,
}

/// Times here add up the ticks that the reactor was awake for, so that one that was itself
/// paused does not blame its peers.
#[derive(Default)]
pub(super) struct Keepalive {
    /// A ping, or the return of spare credits, is due.
    pub is_due: bool,
    silence: u64,
    own_silence: u64,
    /// For how long it has been greeting, or parting.
    pub unopen: u64,
    pub has_said_goodbye: bool,
    /// For how long fragments were asked for and none landed, and the bytes landed before that.
    stall: u64,
    fragment_bytes: u64,
    /// For how long no request was sent, and how many were before that.
    lull: u64,
    pub requests_sent: u64,
}

impl Keepalive {
    pub(super) fn note_goodbye(&mut self) {
        (self.silence, self.unopen, self.has_said_goodbye) = (0, 0, true);
    }

    /// Whether the next tick would give the peer up for its silence.
    pub(super) fn is_overdue(&self, handshake: &Handshake, elapsed: u64) -> bool {
        self.silence_after(handshake, elapsed) > handshake.agreed.keepalive
    }

    /// One tick alone never condemns a peer: this host may have been paused, and the peer with it.
    fn silence_after(&self, handshake: &Handshake, elapsed: u64) -> u64 {
        let has_greeted = handshake.state.carries_messages() || self.has_said_goodbye;
        if has_greeted { self.silence + elapsed.min(handshake.agreed.keepalive) } else { 0 }
    }

    /// `elapsed` is the time since the last tick.
    pub(super) fn tick(
        &mut self,
        handshake: &Handshake,
        limits: &Limits,
        activity: Activity,
        elapsed: u64,
    ) -> Result<()> {
        self.silence = if activity.has_heard { 0 } else { self.silence_after(handshake, elapsed) };
        if self.silence > handshake.agreed.keepalive {
            return Err(ErrorKind::PeerLost.into());
        }
        if !handshake.state.carries_messages() {
            let has_advanced = activity.has_heard && handshake.state != State::Parting;
            self.unopen = if has_advanced { 0 } else { self.unopen + elapsed };
            return self.check_unopen(limits);
        }
        self.unopen = 0;
        let since = |time: u64, is_reset: bool| if is_reset { 0 } else { time + elapsed };
        let has_changed = |count: &mut u64, now: u64| replace(count, now) != now;
        let has_landed = has_changed(&mut self.fragment_bytes, activity.fragment_bytes);
        self.stall = since(self.stall, has_landed || !activity.awaits_fragments);
        if self.stall > limits.grace.max(handshake.agreed.keepalive) {
            let detail = "the peer stopped sending a message; connect again, or raise `grace`";
            return Err(Error::new(ErrorKind::PeerLost, detail));
        }
        self.lull = since(self.lull, has_changed(&mut self.requests_sent, activity.requests_sent));
        self.own_silence = since(self.own_silence, activity.has_spoken);
        let patience = limits.params.keepalive / 4;
        self.is_due |=
            self.own_silence >= patience || (self.lull >= patience && activity.has_spare_credit);
        Ok(())
    }

    fn check_unopen(&self, limits: &Limits) -> Result<()> {
        let (most, detail) = match self.has_said_goodbye {
            // A goodbye has to outlast the failover of its path, which takes under half of `grace`.
            true => (
                limits.handshake_timeout.max(limits.grace / 2),
                "the peer is alive but did not hang up after the close; see that it polls its reactor",
            ),
            false => (
                limits.handshake_timeout,
                "the handshake timed out; see that the server accepts, or raise `handshake_timeout`",
            ),
        };
        if self.unopen > most { Err(Error::new(ErrorKind::TimedOut, detail)) } else { Ok(()) }
    }
}
