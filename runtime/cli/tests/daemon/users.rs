//! Admission by credentials. scripts/checks/daemon runs these.

use crate::load::Echo;
use crate::support::*;
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;
use verbring::ErrorKind::PermissionDenied;

const GROUP: u32 = 61_000;

/// Runs `work` on a thread that is another user, whose own group is the first of `groups`.
fn as_user<T: Send>(user: u32, groups: &[u32], work: impl FnOnce() -> T + Send) -> T {
    let (user, groups): (_, Vec<_>) =
        (Uid::from_raw(user), groups.iter().copied().map(Gid::from_raw).collect());
    let switch = || {
        set_thread_groups(&groups[1..]).unwrap();
        set_thread_res_gid(groups[0], groups[0], groups[0]).unwrap();
        set_thread_res_uid(user, user, user).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(switch).join().unwrap())
}

fn reachable(flags: &str) -> Daemon {
    let daemon = Daemon::start(flags);
    set_permissions(daemon.socket.parent().unwrap(), Permissions::from_mode(0o755)).unwrap();
    daemon
}

#[test]
#[ignore = "needs root"]
fn without_a_group_no_other_user_gets_in() {
    let daemon = reachable("");
    for mode in [0o600, 0o666] {
        set_permissions(&daemon.socket, Permissions::from_mode(mode)).unwrap();
        let attempt = as_user(61_001, &[GROUP], || daemon.attach(small()));
        assert_refused(attempt, PermissionDenied, "--group");
    }
}

#[test]
#[ignore = "needs root"]
fn a_groups_members_get_in_and_see_only_their_own() {
    let daemon = reachable(&format!("--group {GROUP}"));
    let members = [(61_001, &[GROUP][..]), (61_002, &[5, 6, GROUP])];
    let _clients = members.map(|(user, groups)| {
        as_user(user, groups, || Echo::start(&daemon.socket, &fresh_address()))
    });
    let users = || daemon.clients().iter().map(|client| client.user).collect::<Vec<_>>();
    assert_eq!(users(), [61_001, 61_002]);
    assert_eq!(as_user(61_002, &[GROUP], users), [61_002]);
    as_user(61_003, &[5, 6], || {
        assert_refused(daemon.attach(small()), PermissionDenied, "join group 61000");
        assert_refused(verbring::Daemon::stats_at(&daemon.socket), PermissionDenied, "join group");
    });
}
