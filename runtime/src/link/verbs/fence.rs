//! Working around Soft-RoCE's retransmission, which is wrong in four ways.
//!
//! - It runs every request behind a lost packet again, and a second bind fails the queue pair.
//! - A repeated acknowledgement amid a READ's responses completes it, as a success, without its data.
//! - So do reordered responses. Either way, the queue pair fails right after that completion.
//! - On Linux 6.12, it refuses to repeat a READ that a WRITE of no bytes has followed.
//!
//! So on that device a bind or READ is never posted behind a packet that may yet be resent, and
//! every request is signalled, so that no marker is needed to find out. `IBV_SEND_FENCE` would not
//! do: it waits only for READs. And a READ counts only once a later request has succeeded too.

use super::VerbsWire;
use super::credits::Packet;
use super::queue_pair::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fence {
    Down,
    /// Nothing is posted until all that was has completed.
    Closed,
    /// Until the next flush, nothing may get in front of what it was closed for.
    Ajar,
}

impl VerbsWire<'_> {
    /// Whether a bind, or else a READ, may be posted now. If not, the link has no room until it may.
    pub(super) fn passes_fence(&mut self, is_bind: bool) -> bool {
        let is_in_the_way = |entry: Entry| match entry {
            Entry::Bind | Entry::Invalidate { .. } => false,
            Entry::Read { .. } => is_bind,
            Entry::Nothing | Entry::Buffer(_) | Entry::Gather { .. } | Entry::Write { .. } => true,
        };
        let passes =
            !self.pair.terms.needs_fence || !self.pair.send_queue.iter().any(is_in_the_way);
        if !passes {
            self.seal(Packet::Frames);
            self.pair.fence = Fence::Closed;
        }
        passes
    }

    /// Whether a packet or WRITE has to wait for the next poll.
    pub(super) fn gives_way(&mut self) -> bool {
        let is_ajar = self.pair.fence == Fence::Ajar;
        if is_ajar {
            self.sender.enqueue(self.pair);
        }
        is_ajar
    }
}
