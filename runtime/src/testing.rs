//! What the unit tests share.

use crate::memory::Word;
use loom::sync::atomic::{AtomicU64, Ordering};
use proptest::test_runner::{Config, RngSeed};

/// Property tests are the same on every run; `PROPTEST_RNG_SEED` and `PROPTEST_CASES` vary them.
pub(crate) fn seeded(cases: u32) -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// A word that several threads write, for loom. loom lets a plain store come between the two
/// halves of a swap, which the memory model forbids; here stores are swaps too, so it cannot.
pub(crate) struct Contended(AtomicU64);

impl From<u64> for Contended {
    fn from(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }
}

impl Word for Contended {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.swap(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, order)
    }

    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.0.fetch_or(bits, order)
    }

    fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
        self.0.fetch_and(bits, order)
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}
