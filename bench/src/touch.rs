//! The least that an application does with a payload: its sender writes all of it, and its receiver
//! reads all of it. `compare/ucx-load.c` does the same, a cache line at a time.

use crate::case::WORD;
use std::hint::black_box;

const LANES: usize = 8;
const LINE: usize = LANES * WORD;

/// Writes words that count up from `seed`.
#[inline(always)]
pub(crate) fn write(payload: &mut [u8], seed: u64) {
    let mut words: [u64; LANES] = std::array::from_fn(|lane| seed.wrapping_add(lane as u64));
    let (lines, rest) = payload.as_chunks_mut::<LINE>();
    for line in lines {
        for (bytes, word) in line.as_chunks_mut().0.iter_mut().zip(&mut words) {
            *bytes = word.to_ne_bytes();
            *word = word.wrapping_add(LANES as u64);
        }
    }
    if !rest.is_empty() {
        rest.fill(seed as u8);
    }
}

/// Returns a sum, which is worked out even if nobody uses it.
#[inline(always)]
pub(crate) fn read(payload: &[u8]) -> u64 {
    let mut sums = [0u64; LANES];
    let (lines, rest) = payload.as_chunks::<LINE>();
    for line in lines {
        for (bytes, sum) in line.as_chunks().0.iter().zip(&mut sums) {
            *sum = sum.wrapping_add(u64::from_ne_bytes(*bytes));
        }
    }
    let (words, bytes) = rest.as_chunks();
    let sum = sums.into_iter().fold(0, u64::wrapping_add);
    let sum = words.iter().fold(sum, |sum, &word| sum.wrapping_add(u64::from_ne_bytes(word)));
    black_box(bytes.iter().fold(sum, |sum, &byte| sum.wrapping_add(byte.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_written_and_read() {
        for len in 0..3 * LINE {
            let [mut payload, mut other] = [0, 0xff].map(|stale| vec![stale; len]);
            write(&mut payload, 77);
            write(&mut other, 77);
            assert_eq!(payload, other);
            for at in 0..len {
                other[at] ^= 1;
                assert_ne!(read(&payload), read(&other), "byte {at} of {len}");
                other[at] ^= 1;
            }
        }
    }
}
