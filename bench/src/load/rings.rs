//! The rings that a case's operations go through.

use verbring::Ring;

pub(super) trait Rings {
    /// Where the next operation starts.
    fn next(&mut self) -> &mut Ring;

    /// Where the next completion is awaited.
    fn oldest(&mut self) -> &mut Ring;

    /// An operation was pushed to [`Self::next`].
    fn started(&mut self) {}

    /// A completion was taken from [`Self::oldest`].
    fn ended(&mut self) {}
}

impl Rings for &mut Ring {
    #[inline(always)]
    fn next(&mut self) -> &mut Ring {
        self
    }

    #[inline(always)]
    fn oldest(&mut self) -> &mut Ring {
        self
    }
}

/// Operations take the rings in turn, and are reaped in the same order.
pub(super) struct InTurn<'a> {
    rings: Vec<&'a mut Ring>,
    next: usize,
    oldest: usize,
}

impl<'a> InTurn<'a> {
    pub(super) fn new(first: &'a mut Ring, others: &'a mut [Ring]) -> Self {
        Self { rings: [first].into_iter().chain(others).collect(), next: 0, oldest: 0 }
    }

    #[inline(always)]
    fn after(&self, index: usize) -> usize {
        if index + 1 < self.rings.len() { index + 1 } else { 0 }
    }
}

impl Rings for InTurn<'_> {
    #[inline(always)]
    fn next(&mut self) -> &mut Ring {
        self.rings[self.next]
    }

    #[inline(always)]
    fn oldest(&mut self) -> &mut Ring {
        self.rings[self.oldest]
    }

    /// Flushes, since nothing else would until this ring's turn to be reaped.
    #[inline(always)]
    fn started(&mut self) {
        self.next().flush();
        self.next = self.after(self.next);
    }

    #[inline(always)]
    fn ended(&mut self) {
        self.oldest = self.after(self.oldest);
    }
}
