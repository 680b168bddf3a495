use crate::{MODES, PATIENCE, Peer, address, config, shallow_config};
use std::cell::Cell;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;
use verbring::blocking::{Channel, Server, SharedRing};
use verbring::{
    Call, Client, Connection, ContextConfig, ErrorKind, Event, Flush, HandlerResult, HeapBuf, Mode,
    Op, Outcome, Reply, Rights, Runtime,
};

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

fn attach(mode: &Mode) -> SharedRing {
    SharedRing::new(&Client::attach(mode.clone(), config()).unwrap()).unwrap()
}

fn echo(call: Call) -> HandlerResult {
    Ok(Reply::new(&call.header, call.body))
}

#[test]
fn a_batch_is_under_way_all_at_once_and_ends_in_its_own_order() {
    for mode in MODES {
        let ring = SharedRing::new(&Client::attach(mode, shallow_config()).unwrap()).unwrap();
        let mut peer = Peer::listen();
        let address = peer.address.clone();
        thread::spawn(move || {
            while let [Some(first), Some(second)] = [(); 2].map(|()| peer.request()) {
                [second, first].into_iter().for_each(|request| peer.echo(request));
            }
        });
        let (connection, mut batch) = (ring.connect(&address).unwrap(), ring.batch());
        (0..100).for_each(|nth| batch.push(Op::call(connection).header(&[nth])).unwrap());
        batch.push(Op::call(connection).header(&[0; 5000])).unwrap_err();
        assert!(batch.wait().iter().map(|reply| reply.header[0]).eq(0..100));
        assert!(ring.batch().wait().is_empty());
    }
}

#[test]
fn a_flush_waits_for_the_writes_that_wait_for_slots() {
    const WRITES: u8 = 200;
    for mode in MODES {
        let ring = SharedRing::new(&Client::attach(mode, shallow_config()).unwrap()).unwrap();
        let expose = Op::expose(Connection::LOCAL, ring.pool().copy(&[0]).unwrap(), Rights::ALL);
        let Ok(Event::Exposed(region)) = ring.run(expose).unwrap().result else { panic!() };
        let (to, handle, mut batch) = (Connection::LOCAL, region.handle(), ring.batch());
        for nth in 1..=WRITES {
            batch.push(Op::write(to, handle, 0, vec![nth])).unwrap();
        }
        // A deeper level has slots of its own.
        let flush = Op::flush(to, handle, 0, 1, Flush::Visible).within_level(2);
        ring.run(flush).unwrap().result.unwrap();
        let mut last = [0];
        region.read_at(0, &mut last).unwrap();
        assert_eq!(last, [WRITES]);
    }
}

#[test]
fn a_placing_call_is_refused_where_nobody_would_see_its_offer() {
    let ring = attach(&Mode::Embedded);
    let call = Op::call(ring.connect(&Peer::spawn_echo()).unwrap()).placing();
    let refused = ring.run(call).unwrap_err();
    assert!(refused.error.to_string().contains("run_each"), "{refused}");
}

#[test]
fn a_reply_that_asks_for_placing_fails_its_call() {
    let mut peer = Peer::listen();
    let (address, ring) = (peer.address.clone(), SharedRing::new(peer.ring.client()).unwrap());
    let caller = thread::spawn(move || {
        let ring = attach(&Mode::Thread);
        ring.call(ring.connect(&address).unwrap(), b"", None).map(drop).unwrap_err()
    });
    let reply = Op::reply(peer.request().unwrap().0).placing();
    assert!(ring.run(reply).unwrap().result.is_err());
    assert!(peer.request().is_none() && caller.join().is_ok());
}

/// Uses its ring when it is dropped.
struct Busybody(SharedRing, mpsc::Sender<()>, [u8; 1]);

impl AsRef<[u8]> for Busybody {
    fn as_ref(&self) -> &[u8] {
        &self.2
    }
}

impl Drop for Busybody {
    fn drop(&mut self) {
        self.0.batch().push(Op::nop()).unwrap();
        self.1.send(()).unwrap();
    }
}

#[test]
fn the_owner_of_a_body_may_use_the_ring_as_it_is_dropped() {
    for mode in MODES {
        let (ring, (dropped, drops)) = (attach(&mode), mpsc::channel());
        let connection = ring.connect(&Peer::spawn_echo()).unwrap();
        let body = HeapBuf::read_only(Busybody(ring.clone(), dropped, [0]));
        let abandoner = ring.clone();
        thread::spawn(move || abandoner.batch().push(Op::call(connection).body(body)).unwrap());
        drops.recv_timeout(PATIENCE).unwrap();
        ring.call(connection, b"", None).unwrap();
    }
}

#[test]
fn the_owner_of_a_body_may_panic_as_it_is_dropped() {
    struct Bomb(mpsc::Sender<()>);
    impl AsRef<[u8]> for Bomb {
        fn as_ref(&self) -> &[u8] {
            b"x"
        }
    }
    impl Drop for Bomb {
        fn drop(&mut self) {
            self.0.send(()).unwrap();
            panic!("as the test intends");
        }
    }
    for mode in MODES {
        let (ring, (dropped, drops)) = (attach(&mode), mpsc::channel());
        let handler = move |_| Ok(Reply::new(b"", HeapBuf::read_only(Bomb(dropped.clone()))));
        let server = Server::start(&ring, &address(), 1, handler).unwrap();
        let channel = Channel::new(&attach(&mode), server.addresses()).with_timeout(PATIENCE);
        for _ in 0..3 {
            channel.call(b"", None).unwrap();
            drops.recv_timeout(PATIENCE).unwrap();
        }
    }
}

#[test]
fn a_server_keeps_its_threads_when_the_text_of_an_error_panics() {
    #[derive(Debug)]
    struct Unspeakable;
    impl std::error::Error for Unspeakable {}
    impl std::fmt::Display for Unspeakable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("as the test intends")
        }
    }
    let ring = attach(&Mode::Thread);
    let handler = |call: Call| if call.header.is_empty() { Err(Unspeakable)? } else { echo(call) };
    let server = Server::start(&ring, &address(), 1, handler).unwrap();
    let channel = Channel::new(&ring, server.addresses()).with_timeout(PATIENCE);
    (0..9)
        .for_each(|_| assert_eq!(channel.call(b"", None).unwrap_err().kind(), ErrorKind::Rejected));
    channel.call(b"echo", None).unwrap();
}

#[test]
fn a_handler_can_shut_its_own_server_down() {
    let own = std::sync::Arc::new(std::sync::Mutex::new(None::<Server>));
    let taken = own.clone();
    let handler = move |call| {
        taken.lock().unwrap().take().unwrap().shutdown(PATIENCE)?;
        echo(call)
    };
    let server = Server::start(&attach(&Mode::Thread), &address(), 1, handler).unwrap();
    let caller = attach(&Mode::Thread);
    let to = caller.connect(server.addresses()).unwrap();
    *own.lock().unwrap() = Some(server);
    assert_eq!(&*caller.call(to, b"stop", None).unwrap().header, b"stop");
    let end = caller.run(Op::receive_from(to)).unwrap().result;
    assert!(matches!(end, Ok(Event::Disconnected(_)) | Err(_)), "{end:?}");
}

#[test]
fn a_thread_can_call_while_it_ends() {
    struct Parting(SharedRing, mpsc::Sender<bool>);
    impl Drop for Parting {
        fn drop(&mut self) {
            self.1.send(self.0.run(Op::nop()).unwrap().result.is_ok()).unwrap();
        }
    }
    thread_local!(static PARTING: Cell<Option<Parting>> = const { Cell::new(None) });
    let (ring, (said, heard)) = (attach(&Mode::Thread), mpsc::channel());
    thread::spawn(move || {
        // What a thread makes first, it drops last.
        PARTING.set(Some(Parting(ring.clone(), said)));
        ring.run(Op::nop()).unwrap();
    });
    assert_eq!(heard.recv_timeout(PATIENCE), Ok(true));
}

#[test]
fn a_connect_that_reconnects_returns_and_outlives_its_server() {
    for mode in MODES {
        let (ring, serving, address) = (attach(&mode), attach(&mode), address());
        let first = Server::start(&serving, &address, 1, echo).unwrap();
        let connected = ring.run(Op::connect(&address).reconnect()).unwrap();
        assert!(matches!(connected.result, Ok(Event::Connected)) && connected.more);
        ring.call(connected.connection, b"", None).unwrap();
        first.shutdown(PATIENCE).unwrap();
        let _second = Server::start(&serving, &address, 1, echo).unwrap();
        while let Err(error) = ring.call(connected.connection, b"", None) {
            assert_eq!(error.outcome(), Outcome::NotSent);
            assert_ne!(error.kind(), ErrorKind::UnknownConnection);
        }
        ring.run(Op::close(connected.connection)).unwrap().result.unwrap();
        assert_eq!(ring.client().stats().unwrap().reactors[0].clients[0].in_flight, 0);
    }
}

#[test]
fn a_server_runs_its_threads_at_once_forwards_to_itself_and_outlives_panics() {
    for mode in MODES {
        let (ring, address, all) = (attach(&mode), address(), Barrier::new(4));
        let (own, channel) =
            (Channel::new(&ring, &address), Channel::new(&attach(&mode), &address));
        let handler = move |call: Call| {
            assert_ne!(&*call.header, b"panic");
            assert!(call.time_left().is_some_and(|left| left <= PATIENCE));
            match call.level() {
                0 => _ = all.wait(),
                4 => return echo(call),
                _ => {}
            }
            Ok(Reply::new(&own.call(&call.header, None)?.header, None))
        };
        let server = Server::start(&ring, &address, 4, handler).unwrap();
        let channel = channel.with_timeout(PATIENCE);
        let error = channel.call(b"panic", None).unwrap_err();
        assert!(error.to_string().ends_with("the handler panicked"), "{error}");
        thread::scope(|scope| {
            for (worker, channel) in (0..WORKERS).zip(std::iter::repeat(channel)) {
                scope.spawn(move || {
                    assert_eq!(*channel.call(&[worker], None).unwrap().header, [worker])
                });
            }
        });
        server.shutdown(PATIENCE).unwrap();
        let none = Server::start(&ring, &address, 0, echo).err().unwrap();
        assert_eq!(none.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_shutdown_that_runs_out_of_time_cancels_its_handlers_and_waits_for_them() {
    // With no time at all, it has not even stopped listening.
    [0, 20].map(Duration::from_millis).into_iter().for_each(run_out_of_time);
}

fn run_out_of_time(timeout: Duration) {
    let (ring, (arrived, arrivals)) = (attach(&Mode::Thread), mpsc::channel());
    let stubborn = move |call: Call| {
        arrived.send("started")?;
        while !call.is_cancelled() {
            thread::sleep(Duration::from_millis(1));
        }
        arrived.send("ended")?;
        echo(call)
    };
    let server = Server::start(&ring, &address(), 1, stubborn).unwrap();
    let channel = Channel::new(&attach(&Mode::Thread), server.addresses());
    let caller = thread::spawn(move || channel.call(b"", None).unwrap_err());
    assert_eq!(arrivals.recv_timeout(PATIENCE), Ok("started"));
    let error = server.shutdown(timeout).unwrap_err();
    assert_eq!((error.kind(), arrivals.try_recv()), (ErrorKind::TimedOut, Ok("ended")));
    assert_eq!(caller.join().unwrap().outcome(), Outcome::Unknown);
}

#[test]
fn a_sleeping_ring_hears_every_wake_up_from_another_thread() {
    for mode in MODES {
        let mut ring = Client::attach(mode, config()).unwrap().ring().unwrap();
        ring.submit(Op::wakeups()).unwrap();
        let (waker, (asks, asked)) = (ring.waker(), mpsc::channel());
        thread::spawn(move || asked.iter().for_each(|()| waker.wake()));
        for _ in 0..3000 {
            asks.send(()).unwrap();
            // A wait that runs out still finds the completion.
            let start = std::time::Instant::now();
            assert!(ring.wait_for(PATIENCE).unwrap().more && start.elapsed() < PATIENCE);
        }
    }
}
