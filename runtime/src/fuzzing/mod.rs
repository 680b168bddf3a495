//! Harnesses that read any bytes as a scenario, and panic if a promise is broken.
//!
//! `scripts/fuzz` feeds them from libFuzzer, and the tests from the corpus and from fixed seeds.

mod dice;
pub mod entries;
pub mod frames;
pub mod handshakes;
pub mod paths;
pub mod secrets;
mod slots;
pub mod stream;
#[cfg(test)]
mod tests;

/// Plays one of a fuzzer's inputs, in the shared memory of earlier ones unless
/// `VERBRING_FUZZ_FRESH` is set. Only fresh memory faults when it is touched after its unmapping.
#[cfg(fuzzing)]
pub fn play(harness: fn(&[u8]), input: &[u8]) {
    use std::sync::LazyLock;
    static IS_FRESH: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("VERBRING_FUZZ_FRESH").is_some());
    if !*IS_FRESH {
        crate::memory::recycled::start_input();
    }
    harness(input);
}
