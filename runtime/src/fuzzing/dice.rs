//! Choices, read from the fuzzer's input.

use crate::memory::Span;
use std::sync::LazyLock;

/// Bytes in which any shift shows.
pub(super) static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let scramble = |at: u64| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..512 << 10).map(scramble).collect()
});

/// Once the input has run out, every choice is the first.
pub(super) struct Dice<'a>(pub &'a [u8]);

impl<'a> Dice<'a> {
    pub(super) fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn bytes(&mut self, most: usize) -> &'a [u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap_or_default()
    }

    pub(super) fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// `bound` is at most 256.
    pub(super) fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound.max(1)
    }

    pub(super) fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub(super) fn pick<T: Copy + Default>(&mut self, among: &[T]) -> T {
        among.iter().rev().nth(self.below(among.len())).copied().unwrap_or_default()
    }

    pub(super) fn take<T>(&mut self, among: &mut Vec<T>) -> Option<T> {
        (!among.is_empty()).then(|| among.remove(self.below(among.len())))
    }

    /// Mostly a number that has a meaning, or one beside a limit.
    pub(super) fn word(&mut self, known: &[u64]) -> u64 {
        match self.below(8) {
            0 | 1 => self.byte().into(),
            2..=4 => self.pick(known),
            5 => self.pick(known).wrapping_add_signed((self.byte() as i8).into()),
            6 => (1_u64 << self.below(64)).wrapping_sub(self.below(3) as u64),
            _ => self.bytes(8).iter().fold(u64::MAX, |word, &byte| word << 8 | u64::from(byte)),
        }
    }
}

/// Lends the words to `visit` as a link lends a frame.
pub(super) fn as_span<T>(words: &mut [u64], visit: impl FnOnce(Span) -> T) -> T {
    // SAFETY: the words are borrowed for the whole call, and no visitor keeps the span.
    visit(unsafe { Span::new(words.as_mut_ptr().cast(), size_of_val(words), Span::PRIVATE) })
}

/// Shows `look` the bytes where they are, since a copy would cost more than most checks.
pub(super) fn inspect<T>(span: Span, look: impl FnOnce(&[u8]) -> T) -> T {
    // SAFETY: the span is mapped, a harness has one thread, and no `look` writes through a span.
    look(unsafe { std::slice::from_raw_parts(span.as_ptr(), span.len()) })
}

pub(super) fn starts(span: Span, expected: &[u8]) -> bool {
    inspect(span, |bytes| expected.starts_with(bytes))
}
