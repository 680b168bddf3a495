//! Runs the harness that `VERBRING_FUZZ` names.

#![no_main]

use std::sync::LazyLock;
use verbring::fuzzing::{Harness, TARGETS};

static HARNESS: LazyLock<Harness> = LazyLock::new(|| {
    let wanted = std::env::var("VERBRING_FUZZ").unwrap_or_default();
    let target = TARGETS.iter().find(|(name, _)| *name == wanted);
    target.expect("VERBRING_FUZZ names a target; use scripts/fuzz").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| HARNESS(input));
