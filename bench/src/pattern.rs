//! The bytes of `--verify`. Each block of a payload is a stamp, then a run of noise; both depend
//! on the seed and on the block's place, so stale and misplaced bytes show. Copying the noise
//! rather than computing it keeps a check as fast as `memcmp`.

use crate::case::WORD;
use std::sync::LazyLock;

const BLOCK: usize = 4096;
/// The places in the noise where a run may start.
const STARTS: usize = 1 << 16;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..((STARTS + BLOCK) / WORD) as u64).flat_map(|word| scramble(word).to_le_bytes()).collect()
});

/// SplitMix64: neighbouring numbers get unrelated seeds.
pub(crate) fn scramble(number: u64) -> u64 {
    let mut bits = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// The first block's stamp is the seed itself.
fn stamps(seed: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(seed), |&stamp| Some(scramble(stamp)))
}

fn noise(stamp: u64, len: usize) -> &'static [u8] {
    &NOISE[stamp as usize % STARTS..][..len]
}

pub(crate) fn fill(payload: &mut [u8], seed: u64) {
    for (block, stamp) in payload.chunks_mut(BLOCK).zip(stamps(seed)) {
        let (head, rest) = block.split_at_mut(block.len().min(WORD));
        head.copy_from_slice(&stamp.to_le_bytes()[..head.len()]);
        rest.copy_from_slice(noise(stamp, rest.len()));
    }
}

pub(crate) fn matches(payload: &[u8], len: usize, seed: u64) -> bool {
    let is_right = |(block, stamp): (&[u8], u64)| {
        let (head, rest) = block.split_at(block.len().min(WORD));
        stamp.to_le_bytes().starts_with(head) && rest == noise(stamp, rest.len())
    };
    payload.len() == len && payload.chunks(BLOCK).zip(stamps(seed)).all(is_right)
}

/// As much of its seed as a payload holds.
pub(crate) fn seed_of(payload: &[u8]) -> u64 {
    payload.iter().take(WORD).rev().fold(0, |seed, &byte| seed << 8 | u64::from(byte))
}

/// Calls may overtake each other, so the server takes a request's seed on trust. Its reply
/// depends on all of that seed, which is how the caller learns of a wrong one.
pub(crate) fn reply_seed(request: &[u8]) -> u64 {
    !seed_of(request)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_wrong_byte_shows(seed: u64, len in 1..3 * BLOCK, at: usize, flip in 1..=255u8) {
            let mut payload = vec![0; len];
            fill(&mut payload, seed);
            prop_assert!(matches(&payload, len, seed) && matches(&payload, len, seed_of(&payload)));
            prop_assert!(!matches(&payload[..len - 1], len, seed));
            payload[at % len] ^= flip;
            prop_assert!(!matches(&payload, len, seed));
        }

        #[test]
        fn stale_and_misplaced_runs_show(number in 0..u64::MAX, at in 0..BLOCK - 64) {
            let [mut stale, mut misplaced] = [[0; 2 * BLOCK]; 2];
            fill(&mut stale, scramble(number + 1));
            fill(&mut misplaced, scramble(number));
            let mut mixed = misplaced;
            mixed[at..at + 64].copy_from_slice(&stale[at..at + 64]);
            misplaced.copy_within(at..at + 64, BLOCK + at);
            prop_assert!(!matches(&mixed, 2 * BLOCK, scramble(number)));
            prop_assert!(!matches(&misplaced, 2 * BLOCK, scramble(number)));
        }
    }
}
