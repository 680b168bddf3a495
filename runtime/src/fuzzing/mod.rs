//! Harnesses that read any bytes as a scenario, and panic if a promise is broken.
//!
//! `scripts/fuzz` feeds them from libFuzzer, and the tests below from a fixed seed.

mod dice;
mod entries;
mod frames;
mod handshakes;
mod secrets;
mod slots;
mod stream;

/// Plays one input.
pub type Harness = fn(&[u8]);

/// Each harness, by the name that `scripts/fuzz` knows it by.
pub const TARGETS: [(&str, Harness); 5] = [
    ("frames", frames::run),
    ("handshakes", handshakes::run),
    ("secrets", secrets::run),
    ("stream", stream::run),
    ("entries", entries::run),
];

#[cfg(test)]
mod tests {
    fn holds(name: &str, seeds: u64) {
        let (_, harness) = super::TARGETS.into_iter().find(|target| target.0 == name).unwrap();
        for seed in 0..seeds {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut input = vec![0; random.usize(..1024)];
            random.fill(&mut input);
            let outcome = std::panic::catch_unwind(|| harness(&input));
            assert!(outcome.is_ok(), "{name} fails with seed {seed}");
        }
    }

    #[test]
    fn any_frames_leave_a_session_sound() {
        holds("frames", 500);
    }

    #[test]
    fn any_handshake_is_refused_or_within_limits() {
        holds("handshakes", 1000);
    }

    #[test]
    fn any_change_to_a_proof_or_what_it_covers_is_refused() {
        holds("secrets", 2000);
    }

    #[test]
    fn any_cutting_of_a_stream_gives_its_frames() {
        holds("stream", 200);
    }

    #[test]
    fn any_entries_leave_a_reactor_sound() {
        holds("entries", 300);
    }
}
