//! Containers, users, limits, CPUs, forks and name servers.
//!
//! Each test runs in network and mount namespaces of its own, and gives orders to [`actor`]s.
//! Those that make cgroups run only in the guest, through scripts/checks/hosts-guest.

mod actor;
mod cgroups;
mod containers;
mod cpus;
mod forks;
mod limits;
mod names;
mod stage;
mod users;

use libtest_mimic::{Arguments, Completion, Trial};
use std::env;
use std::process::{Command, ExitCode};

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Nothing,
    /// To become other users.
    Root,
    /// And Linux 6.5.
    PeerPidfd,
    /// And user and time namespaces, in which no other test's reactors are seen.
    TwoCpus,
    Guest,
}

macro_rules! tests {
    ($($needs:ident: $($module:ident::$name:ident),+;)*) => {
        const TESTS: &[(&str, Needs, fn())] = &[$($((
            concat!(stringify!($module), "::", stringify!($name)),
            Needs::$needs,
            $module::$name,
        ),)+)*];
    };
}

tests! {
    Nothing:
        containers::a_directory_is_enough_for_shm, containers::a_path_is_taken_only_if_it_is_stale,
        containers::refusals_name_the_namespace,
        forks::every_call_in_a_child_fails_or_does_nothing, forks::a_child_holds_no_address,
        forks::dropping_closes_none_of_the_childs_files, forks::closed_streams_lead_nowhere,
        limits::each_rlimit_is_an_error_that_names_it, limits::no_size_of_address_space_kills,
        limits::a_pool_that_the_peer_cannot_map_is_not_called_shared,
        limits::the_daemon_stops_working_for_the_dead,
        limits::fds_that_find_no_room_are_blamed_on_the_limit,
        names::listeners_answer_only_where_they_were_told, names::a_listener_follows_its_address,
        names::a_link_local_listener_ends_with_its_interface,
        names::a_slow_name_delays_only_what_needs_it, names::a_names_second_address_is_a_fallback,
        names::routes_that_forbid_and_dials_that_meet_themselves_are_failures_that_may_pass;
    Root:
        limits::a_want_of_threads_is_an_error, limits::fds_in_flight_are_blamed_on_the_limit,
        limits::a_daemon_blames_its_fds_in_flight_on_the_limit,
        users::strangers_who_show_as_nobody_are_refused, users::a_user_knows_its_rootless_container,
        users::a_daemons_numbers_hold_only_in_its_namespace,
        users::a_daemon_admits_nobody_whom_it_cannot_name, users::a_daemon_lends_no_rights_to_files;
    PeerPidfd: users::nobody_knows_itself;
    TwoCpus:
        containers::deadlines_hold_across_time_namespaces,
        cpus::threads_stay_inside_taskset, cpus::a_threads_own_pin_is_not_inherited,
        cpus::default_reactors_avoid_each_other, cpus::reactors_can_be_unpinned,
        cpus::a_lost_pin_shows_and_is_taken_again;
    Guest:
        cgroups::a_pool_too_many_is_refused, cgroups::a_connection_too_many_is_refused,
        cgroups::a_restarted_client_has_the_room_of_its_old_pool,
        cgroups::a_pool_that_is_touched_counts_once,
        cgroups::a_sparse_file_on_tmpfs_that_would_not_fit_is_refused,
        cgroups::holes_count_and_caches_do_not, cgroups::a_pin_outlasts_a_change_of_cpuset;
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn has_peer_pidfd() -> bool {
    let system = rustix::system::uname();
    let numbers =
        system.release().to_str().unwrap().split(['.', '-']).map_while(|n| n.parse::<u32>().ok());
    numbers.ge([6, 5])
}

fn unshare(needs: Needs) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "--kill-child"]);
    command.args((!is_root() || needs == Needs::TwoCpus).then_some("--map-root-user"));
    command.args((needs == Needs::TwoCpus).then_some("--time"));
    command
}

fn obstacle(needs: Needs) -> Option<&'static str> {
    match needs {
        Needs::Root | Needs::PeerPidfd if !is_root() => Some("needs root"),
        Needs::PeerPidfd if !has_peer_pidfd() => Some("needs Linux 6.5"),
        Needs::TwoCpus if verbring::allowed_cpus().len() < 2 => Some("needs two CPUs"),
        Needs::Guest if env::var_os("VERBRING_TEST_IN_GUEST").is_none() => {
            Some("needs a guest: run scripts/checks/hosts-guest")
        }
        _ if !unshare(needs).arg("true").output().is_ok_and(|ran| ran.status.success()) => {
            Some("needs the right to make namespaces")
        }
        _ => None,
    }
}

fn trial(&(name, needs, _): &'static (&str, Needs, fn())) -> Trial {
    Trial::ignorable_test(name, move || {
        if let Some(reason) = obstacle(needs) {
            return match env::var_os("CI").is_some() && needs != Needs::Guest {
                true => Err(format!("CI is set, so a skip is a failure: it {reason}").into()),
                false => Ok(Completion::ignored_with(reason)),
            };
        }
        let played = unshare(needs).arg(env::current_exe()?).args(["--play", name]).output()?;
        match played.status.success() {
            true => Ok(Completion::Completed),
            false => {
                Err(format!("{}\n{}", played.status, String::from_utf8_lossy(&played.stderr))
                    .into())
            }
        }
    })
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--act"] => actor::obey(),
        ["--play", name] => stage::play(TESTS.iter().find(|test| test.0 == name).unwrap().2),
        _ => {
            let trials = TESTS.iter().map(trial).collect();
            return libtest_mimic::run(&Arguments::from_args(), trials).exit_code();
        }
    }
    ExitCode::SUCCESS
}
