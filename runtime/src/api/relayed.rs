//! The parts of a body that arrived as replies, and so hold room in the receive arena that is in no peer's share.

use super::buf::{Buf, SharedBuf};
use super::buffers::{Buffers, Part};
use super::pool::Pool;
use std::slice;

impl Pool {
    #[inline]
    fn received_reply<'a>(&self, part: &'a Part) -> Option<&'a [u8]> {
        let (origin, bytes): (_, &[u8]) = match part {
            Part::Buf(buf @ Buf { block, .. }) => (block.origin(), buf),
            Part::Shared(shared @ SharedBuf { block, .. }) => (block.origin(), shared),
            Part::Heap(heap) => (self.find(heap)?.block.origin(), heap),
            Part::Memory(_) => return None,
        };
        origin.is_reply_in_arena().then_some(bytes)
    }

    #[inline]
    pub(crate) fn received_reply_bytes(&self, body: &Buffers) -> usize {
        body.parts().iter().filter_map(|part| self.received_reply(part)).map(<[u8]>::len).sum()
    }

    /// Replaces them with copies on the heap.
    pub(crate) fn copy_out_replies(&self, body: &mut Buffers) {
        let parts = match body {
            Buffers::None => &mut [],
            Buffers::One(part) => slice::from_mut(part),
            Buffers::List(parts) => &mut parts[..],
        };
        for part in parts {
            if let Some(copy) = self.received_reply(part).map(<[u8]>::to_vec) {
                *part = copy.into();
            }
        }
    }
}
