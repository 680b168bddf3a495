//! What a reply's body holds of the pool that is in no peer's share: above all, the parts that arrived as replies.

use super::buf::{Buf, SharedBuf};
use super::buffers::{Buffers, Part};
use super::describe::extent;
use super::pool::Pool;
use super::pool_inner::Block;
use std::slice;

/// A received buffer, all of which any part of it keeps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pinned {
    pub page: u32,
    pub len: usize,
    /// That of a reply which passes it on.
    pub level: u8,
}

impl Pool {
    #[inline]
    fn pinned_by<'a>(&self, part: &'a Part) -> Option<(Pinned, &'a [u8])> {
        let pinned = |block: &Block| {
            let (page, origin) = (block.page, block.origin());
            let make = || Pinned { page, len: block.span().len(), level: origin.level_as(true) };
            origin.is_reply_in_arena().then(make)
        };
        match part {
            Part::Buf(buf @ Buf { block, .. }) => Some((pinned(block)?, buf)),
            Part::Shared(shared @ SharedBuf { block, .. }) => Some((pinned(block)?, shared)),
            Part::Heap(heap) => Some((pinned(&self.find(heap)?.block)?, heap)),
            Part::Memory(_) => None,
        }
    }

    /// Whether submitting it takes a buffer of the send arena, since a daemon cannot reach it.
    #[inline]
    pub(crate) fn must_copy(&self, body: &Buffers) -> bool {
        self.copies_heap() && body.parts().iter().any(|it| extent(&self.0.pool, it).is_none())
    }

    /// Each buffer once.
    #[inline]
    pub(crate) fn received_replies(&self, body: &Buffers) -> Vec<Pinned> {
        let mut all =
            Vec::from_iter(body.parts().iter().filter_map(|it| Some(self.pinned_by(it)?.0)));
        all.sort_unstable();
        all.dedup();
        all
    }

    pub(crate) fn replace_received_replies(
        &self,
        body: &mut Buffers,
        copy: impl Fn(&[u8]) -> Part,
    ) {
        let parts = match body {
            Buffers::None => &mut [],
            Buffers::One(part) => slice::from_mut(part),
            Buffers::List(parts) => &mut parts[..],
        };
        for part in parts {
            if let Some((_, bytes)) = self.pinned_by(part) {
                *part = copy(bytes);
            }
        }
    }
}
