//! When tasks' operations leave. The tasks that one turn of the pump has woken are likely to submit
//! again, and their operations cost far less together.

/// A batch leaves in parts of this many, so that the peer works meanwhile.
const FLUSH_EVERY: usize = 16;

/// What has happened since the pump's last turn.
#[derive(Default)]
pub(super) struct Batching {
    /// The completions that were dealt out, and those of them that nobody has taken yet.
    dealt: usize,
    untaken: usize,
    /// How many had been taken when the pump last stood back.
    seen_taken: usize,
    submitted: usize,
    has_woken_pump: bool,
}

impl Batching {
    /// Returns whether the pump should take a turn. It stands back if Tokio has run it amid a batch
    /// whose tasks are still coming.
    pub(super) fn start_turn(&mut self) -> bool {
        let taken = self.dealt - self.untaken;
        if !self.has_woken_pump && self.untaken != 0 && taken > self.seen_taken {
            self.seen_taken = taken;
            return false;
        }
        *self = Self::default();
        true
    }

    #[inline(always)]
    pub(super) fn note_dealt(&mut self) {
        (self.dealt, self.untaken) = (self.dealt + 1, self.untaken + 1);
    }

    #[inline(always)]
    pub(super) fn note_taken(&mut self) {
        self.untaken = self.untaken.saturating_sub(1);
    }

    /// Returns whether to flush now, as an operation that is alone does.
    #[inline(always)]
    pub(super) fn note_submitted(&mut self) -> bool {
        self.submitted += 1;
        self.submitted + self.untaken == 1 || self.submitted.is_multiple_of(FLUSH_EVERY)
    }

    /// Tokio runs first the task that was woken last, so only the last of a batch wakes the pump. That
    /// has only yielded, and comes back in any case.
    #[inline(always)]
    pub(super) fn should_wake_pump(&mut self) -> bool {
        let is_followed = self.untaken != 0 && self.submitted + self.untaken <= self.dealt;
        !is_followed && !std::mem::replace(&mut self.has_woken_pump, true)
    }
}
