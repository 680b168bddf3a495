//! What every link must do in every mode, written once on the public API.
//!
//! A test's name is its setup and then its case, so `cargo test --test conformance -- tcp/thread`
//! and `… -- deadlines::` each pick a slice. `VERBRING_TEST_RDMA` names an IP address of a real
//! device; docs/contributing.md has the other settings.

/// Lists a file's cases. `if` leaves a case out of the setups in which it means nothing.
macro_rules! cases {
    ($($case:ident $(if $applies:expr)?,)*) => {
        pub const CASES: &[crate::Case] = &[$(crate::Case {
            path: concat!(module_path!(), "::", stringify!($case)),
            run: $case,
            conditions: &[$($applies)?],
        },)*];
    };
}

mod addresses;
mod answers;
mod buffers;
mod connections;
mod deadlines;
mod drain;
mod fairness;
mod fan_out;
mod flush;
mod forwarding;
mod headers;
mod messages;
mod own_memory;
mod placement;
mod pushes;
mod regions;
mod rings;
mod room;
mod secrets;
#[path = "../support/mod.rs"]
mod support;

use libtest_mimic::{Arguments, Completion, Trial};
use std::process::ExitCode;
use support::{Link, Net, Place, Setup};
use verbring::Bulk;
use verbring::sim::Profile;

struct Case {
    path: &'static str,
    run: fn(&Net),
    conditions: &'static [fn(&Setup) -> bool],
}

const CASES: [&[Case]; 19] = [
    messages::CASES,
    buffers::CASES,
    regions::CASES,
    fan_out::CASES,
    connections::CASES,
    addresses::CASES,
    rings::CASES,
    deadlines::CASES,
    forwarding::CASES,
    room::CASES,
    fairness::CASES,
    answers::CASES,
    drain::CASES,
    headers::CASES,
    own_memory::CASES,
    placement::CASES,
    pushes::CASES,
    flush::CASES,
    secrets::CASES,
];

fn host_setups() -> Vec<Setup> {
    let mut setups = Vec::new();
    for place in [Place::Thread, Place::Embedded] {
        let shm = Setup::new(Link::Shm, place);
        setups.extend([shm, Setup { bulk: Bulk::Fragments, ..shm }, Setup::new(Link::Tcp, place)]);
    }
    setups.extend([Link::Shm, Link::Tcp].map(|link| Setup::new(link, Place::Daemon)));
    setups.push(Setup::new(Link::Shm, Place::Context));
    setups.push(Setup { all_paths: true, ..Setup::new(Link::Tcp, Place::Thread) });
    if cfg!(feature = "tls") {
        setups.push(Setup { tls: true, ..Setup::new(Link::Tcp, Place::Thread) });
    }
    setups
}

/// Each bulk path, with and without a shared receive queue; the two places take turns, so that
/// each meets every path and both kinds of queue.
fn verbs_setups(link: Link, [one, other]: [Place; 2]) -> Vec<Setup> {
    let mut places = [one, other, other, one].into_iter().cycle();
    let mut setups: Vec<Setup> = Vec::new();
    for bulk in [Bulk::Auto, Bulk::PoolKey, Bulk::Fragments] {
        for shared_receive_queue in [true, false] {
            let setup =
                Setup { bulk, shared_receive_queue, ..Setup::new(link, places.next().unwrap()) };
            // A device that lacks a feature makes some of them the same.
            let traits = |setup: &Setup| (setup.bulk_path(), setup.has_shared_receive_queue());
            if setups.iter().all(|earlier| traits(earlier) != traits(&setup)) {
                setups.push(setup);
            }
        }
    }
    setups
}

fn trial(setup: Setup, case: &'static Case) -> Option<Trial> {
    let name = case.path.trim_start_matches("conformance::");
    case.conditions.iter().all(|holds| holds(&setup)).then(|| {
        Trial::test(format!("{setup}::{name}"), move || {
            Net::run(setup, case.run);
            Ok(())
        })
    })
}

fn trials(setup: Setup) -> impl Iterator<Item = Trial> {
    CASES.into_iter().flatten().filter_map(move |case| trial(setup, case))
}

/// An emulator takes most of a second for a case. With `VERBRING_TEST_SAMPLE` set, each case runs
/// in one setup, which the number varies, and only the case that asserts the path runs in all.
fn sample(setups: &[Setup]) -> Vec<Trial> {
    let Ok(shift) = std::env::var("VERBRING_TEST_SAMPLE") else {
        return setups.iter().copied().flat_map(trials).collect();
    };
    let shift: usize = shift.parse().expect("VERBRING_TEST_SAMPLE is a number");
    let mut chosen = Vec::new();
    for (nth, case) in CASES.into_iter().flatten().enumerate() {
        let mut all: Vec<_> = setups.iter().filter_map(|&setup| trial(setup, case)).collect();
        if case.path.ends_with("reported_bulk_path_is_used") || all.is_empty() {
            chosen.append(&mut all);
        } else {
            chosen.push(all.swap_remove((nth + shift) % all.len()));
        }
    }
    chosen
}

fn main() -> ExitCode {
    support::serve_if_asked();
    let simulated = [Profile::Mlx5, Profile::Iwarp, Profile::Minimal]
        .map(|profile| verbs_setups(Link::Sim(profile), [Place::Context, Place::Embedded]));
    let paths = [(Profile::Mlx5, Place::Context), (Profile::Minimal, Place::Embedded)]
        .map(|(profile, place)| Setup { all_paths: true, ..Setup::new(Link::Sim(profile), place) });
    let fenced = Setup::new(Link::Sim(Profile::SoftRoce), Place::Context);
    let setups = [host_setups(), simulated.concat(), paths.into(), vec![fenced]].concat();
    let mut all: Vec<_> = setups.into_iter().flat_map(trials).collect();
    if !cfg!(feature = "tls") {
        let lack = || Ok(Completion::ignored_with("needs `--features tls`"));
        all.push(Trial::ignorable_test("tls-tcp/", lack));
    }
    match std::env::var("VERBRING_TEST_RDMA") {
        Ok(host) => {
            let Ok(host) = host.parse() else {
                eprintln!("VERBRING_TEST_RDMA is {host:?}; set it to an IP address of the device");
                return ExitCode::FAILURE;
            };
            let mut setups = verbs_setups(Link::Rdma(host), [Place::Thread, Place::Embedded]);
            setups.push(Setup::new(Link::Rdma(host), Place::Daemon));
            setups.push(Setup { all_paths: true, ..Setup::new(Link::Rdma(host), Place::Thread) });
            all.extend(sample(&setups));
        }
        Err(_) => all.push(Trial::ignorable_test("rdma/", || {
            Ok(Completion::ignored_with("needs a device: set VERBRING_TEST_RDMA to its IP address"))
        })),
    }
    libtest_mimic::run(&Arguments::from_args(), all).exit_code()
}
