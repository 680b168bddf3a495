//! libFuzzer around `verbring::fuzzing::paths`.

#![no_main]

use verbring::fuzzing::{paths, play};

libfuzzer_sys::fuzz_target!(|input: &[u8]| play(paths::run, input));
