//! libFuzzer around `verbring::fuzzing::stream`.

#![no_main]

use verbring::fuzzing::{play, stream};

libfuzzer_sys::fuzz_target!(|input: &[u8]| play(stream::run, input));
