//! The headers of records that have to wait, with no more room for each than `max_header` asks for.

use crate::layout::{Header, HeaderView};
use crate::memory::Span;
use crate::wire::{LONGEST_HEADER, MAX_HEADER};

pub(crate) struct Headers {
    /// For each record, a length and then the header.
    words: Box<[u64]>,
    stride: usize,
}

impl Headers {
    pub(super) fn bytes_each(max_header: usize) -> usize {
        8 + max_header.next_multiple_of(8)
    }

    pub(super) fn new(records: usize, max_header: usize) -> Self {
        let stride = Self::bytes_each(max_header) / 8;
        Self { words: vec![0; records * stride].into(), stride }
    }

    #[inline(never)]
    pub(super) fn set(&mut self, index: u32, header: HeaderView<'_>) {
        let record = &mut self.words[index as usize * self.stride..][..self.stride];
        record[0] = header.len() as u64;
        let words = &mut record[1..];
        // A short header is read back whole, and must end in zeros.
        words[..MAX_HEADER / 8].fill(0);
        // SAFETY: the span ends with this call, during which the words are not borrowed.
        header.copy_to(unsafe {
            Span::new(words.as_mut_ptr().cast(), size_of_val(words), Span::PRIVATE)
        });
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: u32) -> Header {
        let record = &self.words[index as usize * self.stride..][..self.stride];
        let (len, words) = (record[0] as usize, &record[1..]);
        if len <= MAX_HEADER {
            return Header::short_of(len, *words.first_chunk().expect("all have room for that"));
        }
        // SAFETY: the span ends with this call, and is only read.
        let span = unsafe {
            Span::new(words.as_ptr().cast_mut().cast(), size_of_val(words), Span::PRIVATE)
        };
        HeaderView::of(span, len, LONGEST_HEADER).expect("it was stored").to_header()
    }
}
