//! A [`Nic`] as the link of its selected queue pair, which shares its buffers with the others.

use super::Nic;
use crate::error::Result;
use crate::link::data::{Link, Signal};
use crate::link::verbs::VerbsWire;
use crate::link::verbs::mailbox::Request;
use crate::link::verbs::windows::Supply;
use crate::memory::{MemoryId, Run, Span};
use crate::wire::{Access, Head, Progress, Remote, Wire};

impl Nic {
    #[inline]
    fn wire(&mut self) -> VerbsWire<'_> {
        self.wire_at(self.selected)
    }
}

impl Link for Nic {
    fn signal(&self) -> Signal {
        Signal::Device
    }

    fn adopt(&mut self, connection: u32, _: Option<u32>) {
        self.adopt_qp(self.selected, connection);
    }

    /// Posts what was queued, as one chain. Room and failure come as events.
    fn flush(&mut self) -> bool {
        self.wire().flush();
        false
    }

    fn close(&mut self) -> Progress {
        self.close_qp(self.selected);
        Progress::Pending
    }

    fn abort(&mut self) -> Progress {
        self.abort_qp(self.selected);
        Progress::Pending
    }
}

impl Wire for Nic {
    fn reserve(&mut self, len: usize) -> Option<Run> {
        self.wire().reserve(len)
    }

    fn commit(&mut self, len: usize) {
        self.wire().commit(len);
    }

    fn lend_body(&mut self, head: Head, body: Span, tag: u64) -> Option<usize> {
        self.wire().lend_body(head, body, tag)
    }

    fn offer(&mut self, span: Span, access: Access) -> Option<Remote> {
        self.wire().offer(span, access)
    }

    fn offer_region(&mut self, span: Span, access: Access) -> Option<Remote> {
        self.wire().offer_region(span, access)
    }

    fn will_offer_region(&mut self) -> bool {
        let awaits_windows = self.wire().will_offer_region();
        if awaits_windows && self.sender.windows.supply == Supply::Open {
            self.sender.windows.supply = Supply::Asked;
            self.mailbox.request(Request::MoreWindows);
        }
        awaits_windows
    }

    fn withdraw(&mut self, offer: Remote, tag: u64) -> Progress {
        self.wire().withdraw(offer, tag)
    }

    fn can_read_into(&mut self, memory: MemoryId) -> bool {
        self.wire().can_read_into(memory)
    }

    fn can_write_from(&mut self, memory: MemoryId) -> bool {
        self.wire().can_write_from(memory)
    }

    fn max_piece(&mut self) -> usize {
        self.wire().max_piece()
    }

    fn read(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        self.wire().read(from, into, tag)
    }

    fn write(&mut self, from: Span, into: Remote, tag: u64) -> Result<Progress> {
        self.wire().write(from, into, tag)
    }
}
