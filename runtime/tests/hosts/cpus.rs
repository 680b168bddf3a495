//! Where the library's threads run.

use crate::actor::{Order, Place};
use crate::stage::{Actor, assert_fails, run, small, until};
use verbring::allowed_cpus;

/// Two CPUs, and the words that confine a command to them.
fn two() -> (usize, usize, String) {
    let [first, second, ..] = allowed_cpus()[..] else { panic!("there is one CPU") };
    (first, second, format!("taskset -c {first},{second}"))
}

fn is_several(cpus: &str) -> bool {
    cpus.contains([',', '-'])
}

pub fn threads_stay_inside_taskset() {
    let (first, second, _) = two();
    let wrapper = format!("taskset -c {first}");
    let (daemon, place) = Actor::daemon(&wrapper, None);
    let clients = [Place::Thread, Place::Embedded, place]
        .map(|place| Actor::attached(&wrapper, &place, |_| ()));
    for (_, name, cpus) in clients.iter().chain([&daemon]).flat_map(Actor::threads) {
        assert_eq!(cpus, first.to_string(), "{name}");
    }
    let outside = small(|config| config.cpu = Some(second));
    assert_fails(Actor::new(&wrapper).attach(&Place::Thread, outside), &["affinity"]);
}

pub fn a_threads_own_pin_is_not_inherited() {
    let (first, second, both) = two();
    for named in [None, Some(first)] {
        let mut actor = Actor::new(&both);
        actor.ask::<()>(Order::Pin(second)).unwrap();
        actor.attach(&Place::Thread, small(|config| config.cpu = named)).unwrap();
        assert_eq!(actor.pins(), [Some(first)]);
        let control = || actor.threads().into_iter().find(|thread| thread.1 == "verbring-ctl");
        until(control, |thread| thread.as_ref().is_some_and(|thread| is_several(&thread.2)));
    }
}

pub fn default_reactors_avoid_each_other() {
    let (first, second, both) = two();
    let mut named = Actor::attached(&both, &Place::Thread, |config| config.cpu = Some(second));
    let (mut contained, _) =
        Actor::daemon(&format!("{both} unshare --map-root-user --net --mount"), None);
    let mut third = Actor::plain(&both);
    assert_eq!(
        [named.pins(), contained.pins(), third.pins()],
        [[Some(second)], [Some(first)], [None]]
    );
    drop(named);
    assert_eq!(Actor::plain(&both).pins(), [Some(second)]);
}

pub fn reactors_can_be_unpinned() {
    let (first, second, both) = two();
    let mut client = Actor::attached(&both, &Place::Thread, |config| config.unpinned = true);
    let mut daemon = Actor::new(&both);
    daemon.be_daemon(None, &[first, second], true).unwrap();
    assert_eq!((client.pins(), daemon.pins()), (vec![None], vec![None, None]));
    let threads = [client.threads(), daemon.threads()].concat();
    assert!(threads.iter().all(|(_, _, cpus)| is_several(cpus)), "{threads:?}");
}

/// Waits, with traffic and without asking for statistics, until the reactor of `cpu` is there.
pub fn await_pin(host: &Actor, client: &mut Actor, cpu: usize) {
    let look = || {
        // Nobody listens, but the reactor has to run.
        client.connect("shm://nobody").unwrap_err();
        host.threads().into_iter().find(|thread| thread.1 == format!("verbring-{cpu}")).unwrap().2
    };
    until(look, |cpus| *cpus == cpu.to_string());
}

pub fn a_lost_pin_shows_and_is_taken_again() {
    let (first, second, both) = two();
    let mut daemon = Actor::new(&both);
    let place = daemon.be_daemon(None, &[second], false).unwrap();
    let (mut client, id) = (Actor::attached("", &place, |_| ()), daemon.id());
    // Once it answers, the control thread has set its own affinity.
    await_pin(&daemon, &mut client, second);
    run(&format!("taskset --all-tasks -c -p {first} {id}"));
    assert_eq!(daemon.pins(), [None]);
    assert!(daemon.threads().iter().all(|thread| thread.2 == first.to_string()));
    run(&format!("taskset --all-tasks -c -p {first},{second} {id}"));
    await_pin(&daemon, &mut client, second);
    assert_eq!(daemon.pins(), [Some(second)]);

    // The reactor notices by itself, too.
    let reactor = daemon.threads().into_iter().find(|thread| !is_several(&thread.2)).unwrap().0;
    run(&format!("taskset -c -p {first} {reactor}"));
    await_pin(&daemon, &mut client, second);
}
