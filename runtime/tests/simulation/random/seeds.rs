//! Which seeds are run.

use super::{run, run_with_paths};
use std::env;
use std::panic::{UnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

fn check(seed: u64) {
    checked(seed, || run(seed, false));
}

/// Says how to replay the seed if it fails.
fn checked<T>(seed: u64, run: impl FnOnce() -> T + UnwindSafe) -> T {
    catch_unwind(run)
        .unwrap_or_else(|_| panic!("seed {seed} failed; replay it with: just replay {seed}"))
}

/// Returns how many faults the connections outlived.
fn check_paths(seed: u64) -> usize {
    checked(seed, || run_with_paths(seed, false).1)
}

#[test]
fn seeds_0_to_59_keep_the_promises_while_paths_are_cut_frozen_and_restored() {
    let faults: usize = (0..60).map(check_paths).sum();
    assert!(faults >= 100, "only {faults} faults were outlived");
}

#[test]
fn seeds_0_to_99_keep_the_promises() {
    (0..100).for_each(check);
}

#[test]
fn seeds_100_to_199_keep_the_promises() {
    (100..200).for_each(check);
}

#[test]
fn an_offer_stays_open_when_its_destination_is_removed_first() {
    run(2_000_318, false);
}

#[test]
fn a_message_that_was_passed_in_a_jam_may_be_lost_with_its_connection() {
    run(4_002_590, false);
}

#[test]
fn a_receive_that_comes_after_a_close_has_dropped_a_message_gets_no_later_one() {
    run_with_paths(7_101_733, false);
}

#[test]
fn a_seed_replays_exactly() {
    let digests =
        |seeds: std::ops::Range<u64>| seeds.map(|seed| run(seed, false)).collect::<Vec<_>>();
    let first = digests(1000..1005);
    assert_eq!(first, digests(1000..1005));
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
    assert!((1000..1003).all(|seed| run_with_paths(seed, false) == run_with_paths(seed, false)));
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}; set it to a whole number")))
}

#[test]
#[ignore = "needs a time limit or a count; `just simulate` runs it"]
fn as_many_as_asked() {
    let first = setting("SIMULATE_FROM").unwrap_or_else(|| fastrand::u32(..).into());
    let count = setting("SIMULATE_SEEDS").unwrap_or(u64::MAX);
    let limit = setting("SIMULATE_SECONDS").map_or(Duration::MAX, Duration::from_secs);
    assert!(count < u64::MAX || limit < Duration::MAX, "set SIMULATE_SEEDS or SIMULATE_SECONDS");
    let started = Instant::now();
    let seeds = (first..first.saturating_add(count)).take_while(|_| started.elapsed() < limit);
    let scenarios = [check, |seed| _ = check_paths(seed), crate::forwarding::check];
    let passed = seeds.map(|seed| scenarios[seed as usize % scenarios.len()](seed)).count();
    println!("{passed} seeds from {first} on passed in {:.0?}", started.elapsed());
}

#[test]
#[ignore = "needs a seed; `just replay` runs it"]
fn replay() {
    let seed = setting("SIMULATE_FROM").expect("SIMULATE_FROM is the seed");
    crate::forwarding::check(seed);
    run(seed, true);
    eprintln!("The same seed, over several paths:");
    run_with_paths(seed, true);
}
