//! Stopping in good order. The side that closes asks its peer to start no more, and the peer says
//! when all that it had started has ended. Only a caller knows that exactly, whatever was
//! cancelled or answered twice.

use super::frame::FrameKind;
use super::rx_pool::RxPool;
use super::writer::FrameWriter;
use crate::layout::Opcode;

/// For how many nanoseconds a peer that says nothing of a drain is taken to have calls under way. One that
/// is frozen must not keep a shutdown from the other connections.
const PATIENCE: u64 = 250_000_000;

/// What a side is to start no more of. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    #[default]
    Nothing,
    Calls,
    /// All but replies.
    Everything,
}

impl Scope {
    pub(super) fn from_id(id: u64) -> Self {
        [Self::Nothing, Self::Calls, Self::Everything][id.min(2) as usize]
    }

    pub(super) fn covers(self, opcode: Opcode) -> bool {
        self >= if opcode == Opcode::Call { Self::Calls } else { Self::Everything }
    }
}

#[derive(Default)]
pub(super) struct Drain {
    /// What this side wants of its peer, has asked of it, and has had confirmed.
    pub wanted: Scope,
    asked: Scope,
    pub confirmed: Scope,
    /// What the peer has asked of this side, and has been told is over.
    pub demanded: Scope,
    told: Option<Scope>,
    /// Whether the peer has answered at all, and for how long it has not.
    has_heard: bool,
    waited: Option<u64>,
}

impl Drain {
    pub(super) fn has_to_ask(&self) -> bool {
        self.asked < self.wanted
    }

    pub(super) fn on_drained(&mut self, scope: Scope) {
        (self.confirmed, self.has_heard) = (self.confirmed.max(scope), true);
    }

    /// Whether to wait until the peer says that its calls have ended.
    pub(super) fn heeds_peer(&self) -> bool {
        self.wanted != Scope::Nothing && (self.has_heard || self.waited < Some(PATIENCE))
    }

    /// Returns whether the wait for the peer's first answer has just ended.
    pub(super) fn tick(&mut self, elapsed: u64) -> bool {
        let was_heeding = self.heeds_peer();
        if was_heeding {
            // The first tick's time is mostly from before the drain.
            self.waited = Some(self.waited.map_or(0, |waited| waited + elapsed));
        }
        was_heeding && !self.heeds_peer()
    }

    /// `ended` is what this side has none of under way. The first answer goes at once, even if that is
    /// nothing.
    pub(super) fn send(&mut self, ended: Scope, rx: &mut RxPool, out: &mut FrameWriter<'_>) {
        if self.has_to_ask() && out.send(rx, FrameKind::Drain, self.wanted as u64, &[]) {
            self.asked = self.wanted;
        }
        let news = Some(ended.min(self.demanded)).filter(|_| self.demanded != Scope::Nothing);
        if let Some(scope) = news.filter(|_| self.told < news)
            && out.send(rx, FrameKind::Drained, scope as u64, &[])
        {
            self.told = news;
        }
    }
}
