//! libFuzzer around `verbring::fuzzing::handshakes`.

#![no_main]

use verbring::fuzzing::{handshakes, play};

libfuzzer_sys::fuzz_target!(|input: &[u8]| play(handshakes::run, input));
