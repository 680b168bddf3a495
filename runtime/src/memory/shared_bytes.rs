//! Copying to and from memory that other threads of this process may be using too.
//!
//! Everything goes through whole, aligned atomic words, so that it races neither with itself nor
//! with an application's own atomics. `Relaxed` throughout: a copy orders nothing.

use super::{Span, Words};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes that go by way of the stack at a time.
const STEP: usize = 512;

/// Whole words of memory, and a range of their bytes.
pub(crate) struct SharedBytes<'a> {
    words: &'a [AtomicU64],
    bytes: Range<usize>,
}

impl SharedBytes<'_> {
    /// # Safety
    ///
    /// The pages that `span` touches must stay mapped, with no plain reference to them in use, for
    /// as long as the result lives. They must be writable if it is written.
    pub(crate) unsafe fn over(span: Span) -> Self {
        let skipped = span.as_ptr().addr() % 8;
        let bytes = skipped..skipped + span.len();
        let first = span.as_ptr().wrapping_sub(skipped).cast();
        // SAFETY: aligned, and no word crosses out of the pages that the caller vouches for.
        let words = unsafe { std::slice::from_raw_parts(first, bytes.end.div_ceil(8)) };
        Self { words, bytes }
    }

    /// The bytes before the first whole word, and the whole words.
    fn split(&self) -> (usize, &[AtomicU64]) {
        let head = (self.bytes.start.wrapping_neg() % 8).min(self.bytes.len());
        let first = self.bytes.start.div_ceil(8);
        (head, &self.words[first..first + (self.bytes.len() - head) / 8])
    }

    /// `into` is as long as the range.
    pub(crate) fn read(&self, into: &mut [u8]) {
        let (head, words) = self.split();
        let (head, rest) = into.split_at_mut(head);
        let (middle, tail) = rest.as_chunks_mut();
        middle.iter_mut().zip(words).for_each(|(to, word)| *to = word.load(Relaxed).to_ne_bytes());
        for (at, part) in [(self.bytes.start, head), (self.bytes.end - tail.len(), tail)] {
            if !part.is_empty() {
                let word = self.words[at / 8].load(Relaxed).to_ne_bytes();
                part.copy_from_slice(&word[at % 8..][..part.len()]);
            }
        }
    }

    /// `from` is as long as the range. Its neighbours keep what others write to them meanwhile.
    pub(crate) fn write(&self, from: &[u8]) {
        let (head, words) = self.split();
        let (head, rest) = from.split_at(head);
        let (middle, tail) = rest.as_chunks();
        for (bytes, word) in middle.iter().zip(words) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        for (at, part) in [(self.bytes.start, head), (self.bytes.end - tail.len(), tail)] {
            if !part.is_empty() {
                self.words[at / 8].update(Relaxed, Relaxed, |word| {
                    let mut word = word.to_ne_bytes();
                    word[at % 8..][..part.len()].copy_from_slice(part);
                    u64::from_ne_bytes(word)
                });
            }
        }
    }
}

/// [`Span::copy_from`] for spans of one length, of which at least one is contended.
#[inline(never)]
pub(super) fn copy(from: Span, into: Span) {
    if into.as_ptr().addr().wrapping_sub(from.as_ptr().addr()) < from.len() {
        // The target starts inside the source, so the end goes first.
        for offset in (0..into.len()).step_by(STEP).rev() {
            copy_by_way_of_stack(from.skip(offset).take(STEP), into.skip(offset).take(STEP));
        }
        return;
    }
    let head = (into.as_ptr().addr().wrapping_neg() % 8).min(into.len());
    copy_by_way_of_stack(from.take(head), into.take(head));
    let (from, into) = (from.skip(head), into.skip(head));
    let whole = if from.as_ptr().addr().is_multiple_of(8) { into.len() & !7 } else { 0 };
    if whole != 0 {
        let [from, into] = [from, into].map(|span| Words::over(span.take(whole)));
        into.iter().zip(&*from).for_each(|(to, word)| to.store(word.load(Relaxed), Relaxed));
    }
    copy_by_way_of_stack(from.skip(whole), into.skip(whole));
}

/// For bytes that are not whole words on both sides.
fn copy_by_way_of_stack(from: Span, into: Span) {
    for offset in (0..into.len()).step_by(STEP) {
        let [from, into] = [from, into].map(|span| span.skip(offset).take(STEP));
        let bytes = &mut [0; STEP][..into.len()];
        // SAFETY: a contended span lies in a mapping, of which no reference is lent out while the
        // span is in use. The source is only read.
        let shared = |span: Span| span.is_contended().then(|| unsafe { SharedBytes::over(span) });
        match shared(from) {
            Some(from) => from.read(bytes),
            None => from.read(0, bytes),
        }
        match shared(into) {
            Some(into) => into.write(bytes),
            None => into.write(0, bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::IntoBytes;

    #[test]
    fn contended_spans_are_copied_at_every_alignment() {
        let memory = crate::memory::Mapping::create("test", 8192, Default::default()).unwrap().0;
        // SAFETY: the mapping outlives the span.
        let all = unsafe { memory.span(Span::PRIVATE) };
        let source: Vec<u8> = (0..2048_u32).map(|at| (at * 7 + at / 256) as u8).collect();
        all.write(0, &source);
        let places = (0..8).flat_map(|from| (0..8).map(move |into| (from, into)));
        for (from, into) in places {
            for (len, sides) in [(0, 1), (3, 2), (8, 3), (21, 1), (1500, 2), (1027, 3)] {
                let mark =
                    |span: Span, side| if sides & side != 0 { span.contended() } else { span };
                let (mut expected, mut found) = ([9; 2048], [0; 2048]);
                all.write(4096, &expected);
                mark(all.skip(4096 + into), 1).copy_from(mark(all.cut(from, len), 2));
                all.read(4096, &mut found);
                expected[into..][..len].copy_from_slice(&source[from..][..len]);
                assert!(found == expected, "{len} bytes from {from} to {into}");
            }
        }
    }

    #[test]
    fn spans_that_overlap_are_copied_in_either_direction() {
        let memory = crate::memory::Mapping::create("test", 4096, Default::default()).unwrap().0;
        // SAFETY: the mapping outlives the span.
        let all = unsafe { memory.span(Span::PRIVATE) };
        for (from, into) in [(0, 8), (8, 0), (1, 600), (600, 1), (5, 6)] {
            let mut expected: Vec<u8> = (0..4096_u32).map(|at| (at + at / 256) as u8).collect();
            all.write(0, &expected);
            all.skip(into).contended().copy_from(all.cut(from, 3001));
            expected.copy_within(from..from + 3001, into);
            let mut found = [0; 4096];
            all.read(0, &mut found);
            assert!(found[..] == expected, "from {from} to {into}");
        }
    }

    #[test]
    fn every_range_is_copied_and_its_neighbours_are_kept() {
        let ranges = (0..=32_usize).flat_map(|start| (start..=32).map(move |end| start..end));
        for range in ranges {
            let (mut words, mut expected) = ([u64::MAX; 4], [u8::MAX; 32]);
            let (source, mut back) = (Vec::from_iter(0..range.len() as u8), vec![9; range.len()]);
            // SAFETY: the words outlive the span, and are not borrowed meanwhile.
            let memory = unsafe {
                let all = Span::new(words.as_mut_ptr().cast(), 32, Span::PRIVATE);
                SharedBytes::over(all.cut(range.start, range.len()))
            };
            memory.write(&source);
            memory.read(&mut back);
            expected[range].copy_from_slice(&source);
            assert_eq!((words.as_bytes(), back), (&expected[..], source));
        }
    }
}
