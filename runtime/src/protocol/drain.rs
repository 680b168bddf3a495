//! Stopping in good order. The side that closes asks its peer to start no more, and the peer says
//! when all that it had started has ended. Only a caller knows that exactly, whatever was
//! cancelled or answered twice.

use super::frame::FrameKind;
use super::rx_pool::RxPool;
use super::writer::FrameWriter;
use crate::layout::Opcode;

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
        if id <= Self::Calls as u64 { Self::Calls } else { Self::Everything }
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
    told: Scope,
}

impl Drain {
    pub(super) fn has_work(&self) -> bool {
        self.asked < self.wanted || self.told < self.demanded
    }

    /// `ended` is what this side has none of under way.
    pub(super) fn send(&mut self, ended: Scope, rx: &mut RxPool, out: &mut FrameWriter<'_>) {
        let news = [
            (FrameKind::Drain, &mut self.asked, self.wanted),
            (FrameKind::Drained, &mut self.told, ended.min(self.demanded)),
        ];
        for (kind, said, scope) in news {
            if *said < scope && out.send(rx, kind, scope as u64, &[]) {
                *said = scope;
            }
        }
    }
}
