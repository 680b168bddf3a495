//! Whatever a client writes or does to its memory costs nobody but itself.

use crate::load::{Bystander, Echo};
use crate::support::*;
use crate::vandal::{NOP, Vandal};
use rustix::fs::{FallocateFlags, SealFlags, fallocate, fcntl_add_seals};
use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;
use verbring::Op;

const USUAL_SEEDS: u64 = 40;

/// `DAEMON_SEEDS` makes the runs longer or shorter.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("DAEMON_SEEDS").map_or(USUAL_SEEDS, |count| count.parse().unwrap())
}

/// A vandal with work under way, unless it has been detached already.
fn busy_vandal(daemon: &Daemon, seed: u64, batches: usize) -> Vandal {
    let mut vandal = Vandal::attach(&daemon.socket, seed);
    for _ in 0..batches {
        vandal.write_plausibly();
        if !vandal.catch_up() || !vandal.has_slots() {
            break;
        }
    }
    vandal
}

#[test]
fn plausible_entries_harm_nobody_else() {
    let daemon = Daemon::start("");
    let (bystander, mut kinds) = (Bystander::start(&daemon), BTreeSet::new());
    // Of the 12 kinds of completion, a short run may miss some rare ones.
    let least = if seeds().end < USUAL_SEEDS { 8 } else { 12 };
    // How far a seed gets depends on how soon its connections come up, so coverage ends the run.
    let mut seed = 0;
    while seeds().contains(&seed) || kinds.len() < least {
        assert!(seed < 10 * seeds().end, "the entries reach only {kinds:?}");
        println!("seed {seed}");
        kinds.extend(busy_vandal(&daemon, seed, 150).kinds.into_keys());
        seed += 1;
    }
    bystander.finish(&daemon);
}

#[test]
fn overwriting_the_whole_mapping_costs_the_attachment() {
    let daemon = Daemon::start("");
    let bystander = Bystander::start(&daemon);
    for seed in seeds() {
        let mut vandal = busy_vandal(&daemon, seed, 20);
        let mut noise = vec![0; 65_537];
        vandal.random.fill(&mut noise);
        for file in [&vandal.pool, &vandal.control] {
            let len = file.metadata().unwrap().len() as usize;
            file.write_all_at(&noise.repeat(len / 65_536 + 1)[..len], 0).unwrap();
        }
        vandal.ring();
        while vandal.await_bell() {}
    }
    bystander.finish(&daemon);
}

/// Zeros hide every queue and the reactor's sleep; ones and noise name queues that do not exist.
#[test]
fn scribbling_on_the_hints_loses_nobody_a_message() {
    let daemon = Daemon::start("--idle sleep");
    let mut vandal = Vandal::attach(&daemon.socket, 0);
    let mut echo = Echo::start(&daemon.socket, &fresh_address());
    let mut noise = vec![0; vandal.hints.metadata().unwrap().len() as usize];
    vandal.random.fill(&mut noise);
    for page in [vec![0; 4096], vec![0xff; noise.len()], noise] {
        std::thread::scope(|scope| {
            let honest = scope.spawn(|| {
                // Long enough for the reactor to stop polling its queues.
                std::thread::sleep(Duration::from_millis(20));
                (0..2).for_each(|_| echo.round());
            });
            while !honest.is_finished() {
                vandal.hints.write_all_at(&page, 0).unwrap();
            }
        });
    }
    assert!(vandal.catch_up());
}

#[test]
fn a_daemon_that_sleeps_with_no_timer_is_woken_whatever_the_hints_say() {
    let daemon = Daemon::start("");
    let vandal = Vandal::attach(&daemon.socket, 0);
    let mut ring = daemon.attach(small()).unwrap().ring().unwrap();
    for _ in 0..2 {
        daemon.await_standstill();
        vandal.hints.write_all_at(&[0; 4096], 0).unwrap();
        ring.submit(Op::nop()).unwrap();
        next(&mut ring).result.unwrap();
    }
}

#[test]
fn memfds_cannot_shrink_and_holes_in_them_do_no_harm() {
    let daemon = Daemon::start("");
    let bystander = Bystander::start(&daemon);
    for seed in 0..5 {
        let mut vandal = busy_vandal(&daemon, seed, 20);
        for file in [&vandal.pool, &vandal.control, &vandal.hints] {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            assert!(file.set_len(0).is_err() && file.set_len(1 << 40).is_err());
            assert!(File::create(path).is_err(), "opening it afresh truncates it");
            assert!(fcntl_add_seals(file, SealFlags::FUTURE_WRITE).is_err());
            fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1 << 30)
                .unwrap();
        }
        vandal.write_plausibly();
        vandal.ring();
        bystander.await_progress();
    }
    bystander.finish(&daemon);
}

#[test]
fn connects_that_are_given_up_at_once_leave_nothing_behind() {
    let daemon = Daemon::start("");
    let (bystander, nobody) = (Bystander::start(&daemon), fresh_address());
    let mut ring = daemon.attach(small()).unwrap().ring().unwrap();
    for _ in 0..1000 {
        (0..8).for_each(|_| ring.push(Op::connect(&nobody).user_data(1)).unwrap());
        ring.submit(Op::cancel(1)).unwrap();
        let failures = (0..9).filter(|_| next(&mut ring).result.is_err()).count();
        assert_eq!(failures, 8);
    }
    drop(ring);
    bystander.finish(&daemon);
}

#[test]
fn half_an_entry_is_never_taken() {
    let daemon = Daemon::start("");
    let bystander = Bystander::start(&daemon);
    let mut vandal = Vandal::attach(&daemon.socket, 0);
    assert!(vandal.catch_up());
    vandal.write_entry(&[NOP << 16, 7, 7, 7]);
    vandal.ring();
    bystander.await_progress();
    let stats = vandal.raw.ask(r#"{"stats":{}}"#, &[]).json();
    assert_eq!(stats["stats"]["reactors"][0]["clients"][0]["submitted"], 1);
    drop(vandal);
    bystander.finish(&daemon);
}
