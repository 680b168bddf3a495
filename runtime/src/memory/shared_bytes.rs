//! Copying to and from memory that other threads of this process may be using too.
//!
//! Everything goes through whole, aligned atomic words, so that it races neither with itself nor
//! with an application's own atomics. `Relaxed` throughout: a copy orders nothing.

use super::Span;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Whole words of memory, and a range of their bytes.
pub(crate) struct SharedBytes<'a> {
    words: &'a [AtomicU64],
    bytes: Range<usize>,
}

impl SharedBytes<'_> {
    /// # Safety
    ///
    /// The pages that `span` touches must stay mapped and writable, with no plain reference to
    /// them in use, for as long as the result lives.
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

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::IntoBytes;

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
