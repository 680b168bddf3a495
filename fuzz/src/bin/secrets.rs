//! libFuzzer around `verbring::fuzzing::secrets`.

#![no_main]

use verbring::fuzzing::{play, secrets};

libfuzzer_sys::fuzz_target!(|input: &[u8]| play(secrets::run, input));
