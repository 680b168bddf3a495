//! Real processes that are killed, frozen, cut off and lied to.
//!
//! Each scenario is written once for every link, and runs in a process of its own so that it can
//! count its fds, threads and mappings. `VERBRING_TEST_RDMA` names an IP address of a real device.
//! `cargo test --test faults -- --soak 10m` runs the soak.

mod dead_peer;
mod early_exit;
mod flap;
mod fork;
mod guest;
mod hints;
mod limits;
mod node;
mod order;
mod peer;
mod power;
mod soak;
mod stalls;
#[path = "../support/mod.rs"]
mod support;

use libtest_mimic::{Arguments, Completion, Trial};
use std::env;
use std::process::{Command, ExitCode};
use support::{Holdings, Link, Net, PATIENCE, Place, Setup};

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    AnyLink,
    Shm,
    Tcp,
    /// A guest whose device may be destroyed.
    Guest,
    /// Two guests, cabled together.
    Cable,
}

type Scenario = (&'static str, Needs, fn(&Net));

macro_rules! scenarios {
    ($($needs:ident: $($module:ident::$name:ident),+;)*) => {
        const SCENARIOS: &[Scenario] = &[$($((
            concat!(stringify!($module), "::", stringify!($name)),
            Needs::$needs,
            $module::$name,
        ),)+)*];
    };
}

scenarios! {
    AnyLink:
        dead_peer::killed_idle, dead_peer::killed_busy, dead_peer::killed_exhausted,
        dead_peer::killed_in_each_phase, dead_peer::frozen_idle, dead_peer::frozen_busy,
        dead_peer::frozen_exhausted, dead_peer::frozen_in_each_phase,
        dead_peer::a_server_outlives_clients_killed_in_mid_transfer,
        stalls::a_thawed_peer_lets_go_of_old_buffers, stalls::a_thawed_peer_never_sees_reused_buffers,
        stalls::a_peer_that_was_given_up_never_sees_reused_buffers,
        stalls::a_frozen_neighbour_holds_nobody_up, stalls::paused_reactors_blame_nobody,
        stalls::a_paused_reactor_spares_a_quick_peer,
        early_exit::a_region_is_revoked_under_load, early_exit::either_side_is_dropped_under_load,
        early_exit::handles_are_dropped_in_every_order, early_exit::each_flushed_error_names_its_operation,
        early_exit::a_clean_close_logs_no_error, early_exit::a_reactor_that_panics_fails_its_operations,
        early_exit::a_pump_that_panics_fails_its_callers, early_exit::a_control_thread_that_panics_detaches_its_clients,
        flap::servers_return_in_another_order,
        fork::forking_and_executing_disturb_nothing, fork::a_surviving_child_does_not_hide_a_death,
        limits::one_connection_too_many_is_refused;
    Shm: hints::a_peer_that_scribbles_on_them_loses_nobody_a_message;
    Tcp:
        flap::a_short_stall_costs_nothing, flap::a_long_stall_or_a_cut_fails_over,
        limits::a_peer_that_never_lets_go_is_cut, limits::each_excess_costs_the_connection,
        limits::unfinished_handshakes_are_bounded, soak::a_few_seconds;
    Guest: guest::the_device_is_removed_under_load;
    Cable: guest::packets_are_lost_then_the_link_then_the_peer;
}

fn link_named(name: &str) -> Option<Link> {
    match name {
        "shm" => Some(Link::Shm),
        "tcp" => Some(Link::Tcp),
        _ => env::var("VERBRING_TEST_RDMA").ok().map(|host| {
            Link::Rdma(host.parse().expect("VERBRING_TEST_RDMA is an IP address of the device"))
        }),
    }
}

fn setup_for(link: &str) -> Setup {
    Setup::new(link_named(link).expect("VERBRING_TEST_RDMA is set"), Place::Thread)
}

/// Ends the process, and so its peers, if it is still there after `seconds`.
fn bound_exit(seconds: u64) {
    // SAFETY: it only starts a timer, whose signal nothing handles.
    unsafe { libc::alarm(seconds.try_into().unwrap_or(u32::MAX)) };
}

fn play(link: &str, name: &str) {
    let (_, needs, scenario) = SCENARIOS.iter().find(|scenario| scenario.0 == name).unwrap();
    // The guest's own limit bounds that one.
    if *needs != Needs::Cable {
        bound_exit(4 * PATIENCE.as_secs());
    }
    let before = Holdings::now();
    Net::run(setup_for(link), scenario);
    before.await_return();
}

fn trial(link: &'static str, name: &'static str, needs: Needs) -> Trial {
    Trial::ignorable_test(format!("{link}/{name}"), move || {
        if link_named(link).is_none() {
            return Ok(Completion::ignored_with("needs a device: set VERBRING_TEST_RDMA"));
        }
        if matches!(needs, Needs::Guest | Needs::Cable) && !guest::is_guest() {
            return Ok(Completion::ignored_with("needs a guest: run scripts/faults-guest"));
        }
        let played = Command::new(env::current_exe()?).args(["--play", link, name]).output()?;
        let said = String::from_utf8_lossy(&played.stderr);
        match played.status.success() {
            true => Ok(Completion::Completed),
            false => Err(format!("{}\n{said}", played.status).into()),
        }
    })
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--node", role] => node::run(&serde_json::from_str(role).unwrap()),
        ["--play", link, name] => play(link, name),
        ["--far-end"] => guest::serve_far_end(setup_for("rdma")),
        ["--lose-power", folder] => power::lose_power(folder.as_ref()),
        ["--soak", duration] => return soak::command(duration),
        _ => {
            let trials = SCENARIOS.iter().flat_map(|&(name, needs, _)| {
                let links: &[&str] = match needs {
                    Needs::AnyLink => &["shm", "tcp", "rdma"],
                    Needs::Shm => &["shm"],
                    Needs::Tcp => &["tcp"],
                    Needs::Guest | Needs::Cable => &["rdma"],
                };
                links.iter().map(move |link| trial(link, name, needs))
            });
            let mut settings = Arguments::from_args();
            // They spend their time asleep, waiting for timers.
            settings.test_threads.get_or_insert(4);
            return libtest_mimic::run(&settings, trials.collect()).exit_code();
        }
    }
    ExitCode::SUCCESS
}
