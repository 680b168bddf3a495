//! Each harness plays its corpus, which has an input a line in hexadecimal, and then random bytes.

use super::{entries, frames, handshakes, paths, secrets, stream};
use std::panic::catch_unwind;

fn unhex(line: &str) -> Vec<u8> {
    let byte = |at: usize| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
    (0..line.len()).step_by(2).map(byte).collect()
}

fn holds(harness: fn(&[u8]), corpus: &str, seeds: u64) {
    assert!(!corpus.is_empty(), "the corpus is empty; make one with `scripts/fuzz --keep`");
    for (line, number) in corpus.lines().zip(1..) {
        let input = unhex(line);
        assert!(catch_unwind(|| harness(&input)).is_ok(), "line {number} of the corpus fails");
    }
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut input = vec![0; random.usize(..1024)];
        random.fill(&mut input);
        assert!(catch_unwind(|| harness(&input)).is_ok(), "seed {seed} fails");
    }
}

#[test]
fn any_frames_leave_a_session_sound() {
    holds(frames::run, include_str!("corpus/frames.hex"), 500);
}

#[test]
fn any_handshake_is_refused_or_within_limits() {
    holds(handshakes::run, include_str!("corpus/handshakes.hex"), 3000);
}

#[test]
fn any_change_to_a_proof_or_what_it_covers_is_refused() {
    holds(secrets::run, include_str!("corpus/secrets.hex"), 6000);
}

#[test]
fn any_cutting_of_a_stream_gives_its_frames() {
    holds(stream::run, include_str!("corpus/stream.hex"), 200);
}

#[test]
fn any_cuts_and_joins_of_paths_deliver_each_frame_once() {
    holds(paths::run, include_str!("corpus/paths.hex"), 500);
}

#[test]
fn any_entries_leave_a_reactor_sound() {
    holds(entries::run, include_str!("corpus/entries.hex"), 300);
}

/// On a NIC with room for one frame, a small send is offered for a lane, the bind takes that room,
/// and then a credit comes.
#[test]
fn a_send_that_was_offered_and_then_goes_in_its_frame_completes() {
    frames::run(&unhex("022c00ffff3c3cff3cffff3c3c3c3c3c3c3c3c3c3c3c3cb400b4b4"));
}
