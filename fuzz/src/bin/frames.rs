//! libFuzzer around `verbring::fuzzing::frames`.

#![no_main]

use verbring::fuzzing::{frames, play};

libfuzzer_sys::fuzz_target!(|input: &[u8]| play(frames::run, input));
