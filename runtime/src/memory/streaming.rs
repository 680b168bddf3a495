//! Copying bytes that another core, or a NIC, is the next to read.

use super::Span;

/// From here on a copy would leave this core's own cache anyway.
#[cfg(target_arch = "x86_64")]
const LEAST: usize = 512 << 10;

/// As [`Span::copy_from`]. An ordinary store first takes its line back from whoever read it last, which
/// across dies costs more than the copy; a non-temporal one does not.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_for_peer(source: Span, target: Span) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    let target = target.cut(0, source.len());
    if source.len() < LEAST || source.is_contended() || target.is_contended() {
        return target.copy_from(source);
    }
    let start = target.as_ptr().addr().wrapping_neg() % LINE;
    let end = start + (source.len() - start) / LINE * LINE;
    target.copy_from(source.take(start));
    target.skip(end).copy_from(source.skip(end));
    let [from, to] = [source, target].map(|span| span.skip(start).as_ptr().cast::<__m128i>());
    // SAFETY: both spans are mapped up to `end`, and `to` is aligned. The fence puts these stores
    // before any later access, as ordinary ones are.
    unsafe {
        for nth in 0..(end - start) / size_of::<__m128i>() {
            _mm_stream_si128(to.add(nth), _mm_loadu_si128(from.add(nth)));
        }
        _mm_sfence();
    }
}

/// As [`Span::copy_from`].
#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn copy_for_peer(source: Span, target: Span) {
    target.copy_from(source);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_copies_just_its_bytes() {
        let span = |bytes: &mut [u8]| {
            // SAFETY: used only for the copy, during which nothing else touches the bytes.
            unsafe { Span::new(bytes.as_mut_ptr(), bytes.len(), Span::PRIVATE) }
        };
        let mut source = Vec::from_iter((0..600_000_u32).map(|nth| (nth % 251) as u8 + 1));
        for shift in 0..=64 {
            let (source, mut target) =
                (&mut source[shift % 17..590_000 + 3 * shift], vec![0; 600_000]);
            copy_for_peer(span(source), span(&mut target[shift..]));
            let (before, rest) = target.split_at(shift);
            let (copy, after) = rest.split_at(source.len());
            assert!(copy == source && before.iter().chain(after).all(|&byte| byte == 0));
        }
    }
}
