//! libFuzzer around `verbring::fuzzing::entries`.

#![no_main]

use verbring::fuzzing::{entries, play};

libfuzzer_sys::fuzz_target!(|input: &[u8]| play(entries::run, input));
