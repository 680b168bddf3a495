//! Lets an entry pass a completion's header on, although the ring advances before it submits.
//! Completions are shown in one place, so every reply of a batch would else carry the last header.

use crate::op::vr_op;
use verbring::Header;

pub(crate) struct KeptHeaders {
    /// One for each entry.
    copies: Box<[Header]>,
    /// The entries before this one have been looked at, so a batch takes linear time.
    checked: usize,
}

impl KeptHeaders {
    pub(crate) fn new(entries: usize) -> Self {
        Self { copies: vec![Header::default(); entries].into(), checked: 0 }
    }

    /// Gives a copy of `shown` to each entry that points into it and was prepared since the last
    /// call.
    #[inline(never)]
    pub(crate) fn keep(&mut self, shown: &Header, handed_out: &mut [vr_op]) {
        for (index, entry) in handed_out.iter_mut().enumerate().skip(self.checked) {
            let offset = entry.header.addr().wrapping_sub(shown.as_ptr().addr());
            if offset < shown.len() {
                self.copies[index] = *shown;
                entry.header = self.copies[index][offset..].as_ptr().cast();
            }
            // One that is handed out may be prepared for a later completion.
            self.checked += usize::from(index == self.checked && !entry.is_spare());
        }
    }

    /// For when the entries have been submitted.
    #[inline(always)]
    pub(crate) fn reset(&mut self) {
        self.checked = 0;
    }
}
