use crate::{MODES, PATIENCE, Peer, config, shallow_config};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;
use verbring::blocking::SharedRing;
use verbring::{Client, ContextConfig, ErrorKind, Event, Op, Outcome, Runtime};

const WORKERS: u8 = 64;

#[test]
fn workers_share_a_connection_and_wait_for_a_full_ring() {
    for mode in MODES {
        let ring = SharedRing::new(&Client::attach(mode, shallow_config()).unwrap()).unwrap();
        let connection = ring.connect(&Peer::spawn_echo()).unwrap();
        thread::scope(|scope| {
            for worker in 0..WORKERS {
                let ring = ring.clone();
                scope.spawn(move || {
                    for call in 0..50 {
                        let body = ring.pool().copy(&[call, worker]).unwrap();
                        let reply = ring.call(connection, &[worker, call], body).unwrap();
                        assert_eq!(*reply.header, [worker, call]);
                        assert_eq!(*reply.body.unwrap(), [call, worker]);
                    }
                });
            }
        });
        assert_eq!(ring.pool().in_use(), 0);
    }
}

fn thread_cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap()
}

#[test]
fn waiting_workers_use_no_cpu() {
    const HELD: Duration = Duration::from_secs(1);
    for mode in MODES {
        let mut peer = Peer::listen();
        let address = peer.address.clone();
        thread::spawn(move || {
            let requests: Vec<_> = (0..WORKERS).map(|_| peer.request().unwrap()).collect();
            thread::sleep(HELD);
            requests.into_iter().for_each(|request| peer.echo(request));
            peer.echo_until_disconnected();
        });
        // The default idle policy, under which a wait on a plain ring spins for a while.
        let mut config = config();
        config.idle = Default::default();
        let ring = SharedRing::new(&Client::attach(mode, config).unwrap()).unwrap();
        let connection = ring.connect(&address).unwrap();
        let used: Duration = thread::scope(|scope| {
            let work = || {
                let before = thread_cpu_time();
                ring.call(connection, b"", None).unwrap();
                thread_cpu_time() - before
            };
            let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
            workers.into_iter().map(|worker| worker.join().unwrap()).sum()
        });
        // This is what making the calls costs; spinning would take at least all of `HELD`.
        assert!(used < HELD / 10, "{WORKERS} workers used {used:?}");
    }
}

#[test]
fn a_fan_out_shows_each_reply() {
    let ring =
        SharedRing::new(&Client::attach(MODES[1].clone(), shallow_config()).unwrap()).unwrap();
    let replicas = [(); 3].map(|()| ring.connect(&Peer::spawn_echo()).unwrap());
    let mut replied = Vec::new();
    let last = ring.run_each(Op::fan_out(&replicas, 3), |reply| replied.push(reply.connection));
    assert!(matches!(last.unwrap().result, Ok(Event::Quorum(_))));
    assert!(replied.len() == 3 && replicas.iter().all(|replica| replied.contains(replica)));

    let never_fits = ring.run(Op::fan_out(&[replicas[0]; 4], 1)).unwrap_err();
    assert_eq!(never_fits.error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_stopped_reactor_frees_every_worker() {
    let runtime = Runtime::start(ContextConfig::default()).unwrap();
    let ring = SharedRing::new(&runtime.attach(shallow_config()).unwrap()).unwrap();
    let (mut peer, (arrived, arrivals)) = (Peer::listen(), mpsc::channel());
    let address = peer.address.clone();
    thread::spawn(move || std::iter::from_fn(|| peer.request()).for_each(|_| _ = arrived.send(())));
    let connection = ring.connect(&address).unwrap();
    let errors: Vec<_> = thread::scope(|scope| {
        let call = || ring.call(connection, b"", None).unwrap_err();
        let workers: Vec<_> = (0..16).map(|_| scope.spawn(call)).collect();
        (0..4).for_each(|_| arrivals.recv_timeout(PATIENCE).unwrap());
        drop(runtime);
        workers.into_iter().map(|worker| worker.join().unwrap()).collect()
    });
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Detached), "{errors:?}");
    assert!(errors.iter().filter(|error| error.outcome() == Outcome::Unknown).count() >= 4);
}
