//! Users are told apart, and recognised, across user namespaces.

use crate::actor::Place;
use crate::stage::{Actor, assert_fails, in_each_mode, path, run, shm_path, small, user};
use std::fs;
use verbring::BulkPath;

const ALICE: u32 = 61_001;
const BOB: u32 = 61_002;
const AS_NOBODY: &str = "unshare --map-user 65534 --map-group 65534";
/// A namespace that maps nobody at all.
const UNMAPPED: &str = "unshare --user";
const HIDDEN: &[&str] = &["PermissionDenied", "user namespace"];

fn inside(id: u32, namespace: &str) -> String {
    format!("{} {namespace}", user(id))
}

/// A user namespace of several users, and the words that enter it as each.
fn container(map: &str) -> (Actor, impl Fn(u32) -> String + use<>) {
    let holder = Actor::plain("unshare --user");
    let id = holder.id();
    for file in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{id}/{file}"), map).unwrap();
    }
    (holder, move |user| format!("nsenter --user --target {id} --setuid {user} --setgid 0"))
}

pub fn strangers_who_show_as_nobody_are_refused() {
    for namespace in [AS_NOBODY, UNMAPPED] {
        let (alice, bob) = (inside(ALICE, namespace), inside(BOB, namespace));
        for (strict_server, strict_client) in [(true, false), (false, true), (false, false)] {
            let end = |wrapper, is_strict: bool| {
                Actor::attached(wrapper, &Place::Embedded, |config| {
                    config.shm_any_user = !is_strict
                })
            };
            let (mut server, mut client) = (end(&alice, strict_server), end(&bob, strict_client));
            for address in server.listen(&format!("shm://a,{}", shm_path("a"))).unwrap().split(',')
            {
                if strict_server || strict_client {
                    assert_fails(client.connect(address), HIDDEN);
                } else {
                    assert_eq!(client.connect(address).unwrap().bulk_path, BulkPath::Fragments);
                }
            }
            let maps = fs::read_to_string(format!("/proc/{}/maps", client.id())).unwrap();
            assert_eq!(maps.matches("verbring-pool").count(), 1, "it has the other's pool");
        }
    }
}

fn assert_recognised(one: &str, other: &str) {
    for (server, client) in [(one, other), (other, one)] {
        in_each_mode(server, |place| {
            let mut server = Actor::attached(server, place, |_| ());
            let address = server.listen(&format!("shm://{}", server.id())).unwrap();
            assert_eq!(
                Actor::plain(client).connect(&address).unwrap().bulk_path,
                BulkPath::SharedPool
            );
            if matches!(place, Place::Daemon(_)) {
                Actor::attached(client, place, |_| ()).connect(&address).unwrap();
            }
        });
    }
}

pub fn nobody_knows_itself() {
    assert_recognised(&inside(ALICE, AS_NOBODY), &inside(ALICE, UNMAPPED));
}

pub fn a_user_knows_its_rootless_container() {
    assert_recognised(&user(ALICE), &inside(ALICE, "unshare --map-root-user"));
    assert_recognised(&user(65_534), &inside(65_534, "unshare --map-user 7 --map-group 7"));
}

/// Alice runs the container, in which Bob has her number.
pub fn a_daemons_numbers_hold_only_in_its_namespace() {
    let (_holder, as_user) = container(&format!("0 {ALICE} 1\n{ALICE} {BOB} 1\n5 61003 1\n"));
    let (_daemon, daemon) = Actor::daemon(&as_user(0), Some(0));
    let mut bob = Actor::attached(&as_user(ALICE), &daemon, |_| ());
    let mut servers =
        [user(ALICE), as_user(5), as_user(ALICE)].map(|wrapper| Actor::plain(&wrapper));
    let [alices, neighbours, bobs] =
        servers.each_mut().map(|server| server.listen(&format!("shm://{}", server.id())).unwrap());
    assert_fails(bob.connect(&alices), HIDDEN);
    assert_fails(bob.connect(&neighbours), &["another user"]);
    bob.connect(&bobs).unwrap();
}

pub fn a_daemon_admits_nobody_whom_it_cannot_name() {
    let alice = inside(ALICE, "unshare --map-user 65534 --map-group 9");
    assert_fails(
        Actor::new(&alice).be_daemon(Some(65_534), &[], false),
        &["user namespace", "--group"],
    );
    let (_daemon, daemon) = Actor::daemon(&alice, Some(9));
    let member = format!("setpriv --reuid {BOB} --regid {BOB} --groups {ALICE}");
    for stranger in [user(BOB), inside(BOB, AS_NOBODY), member] {
        assert_fails(Actor::new(&stranger).attach(&daemon, small(|_| ())), HIDDEN);
    }
}

pub fn a_daemon_lends_no_rights_to_files() {
    run(&format!("mkdir -m 700 '{}'", path("roots").display()));
    let (_daemon, daemon) = Actor::daemon("", Some(ALICE));
    let mut server = Actor::attached("", &daemon, |config| config.shm_any_user = true);
    let address = server.listen(&shm_path("roots/server")).unwrap();
    let mut alice = Actor::attached(&user(ALICE), &daemon, |config| config.shm_any_user = true);
    assert_fails(alice.connect(&address), &["PermissionDenied", "use a name"]);
    assert_fails(alice.listen(&shm_path("roots/new")), &["PermissionDenied", "use a name"]);
    assert!(!path("roots/new").exists());
}
