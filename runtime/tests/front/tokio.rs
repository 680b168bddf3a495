use crate::{MODES, PATIENCE, Peer, address, config, shallow_config};
use std::future::{pending, ready};
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, yield_now};
use verbring::tokio::{Channel, Requests, Server, SharedRing};
use verbring::{
    Call, Client, Config, Connection, Daemon, DaemonConfig, ErrorKind, Event, Idle, LONGEST_HEADER,
    Mode, Op, Outcome, Reply, Stats,
};

/// With no timers at all.
pub fn runtime(threads: usize) -> Runtime {
    match threads {
        1 => Builder::new_current_thread().enable_io().build(),
        _ => Builder::new_multi_thread().worker_threads(threads).enable_io().build(),
    }
    .unwrap()
}

/// Runs a test on another thread, so that a stall fails it and wakes nothing.
fn run<F: Future<Output = ()>>(threads: usize, test: impl FnOnce() -> F + Send + 'static) {
    let (done, finished) = mpsc::channel();
    thread::spawn(move || {
        runtime(threads).block_on(async { test().await });
        done.send(())
    });
    finished.recv_timeout(3 * PATIENCE).expect("the test stalled or panicked");
}

fn attach(mode: &Mode, config: Config) -> SharedRing {
    SharedRing::new(&Client::attach(mode.clone(), config).unwrap()).unwrap()
}

async fn echo(ring: SharedRing, mut requests: Requests) {
    while let Some(asked) = requests.next().await {
        if let Ok(Event::Request(request)) = asked.result {
            ring.run(Op::reply(request).header(&asked.header).body(asked.body)).await.unwrap();
        }
    }
}

/// Mostly none, often about as long as a reply takes, and seldom enough for everything to sleep.
fn pause(random: &mut fastrand::Rng) {
    match random.u32(..1024) {
        0 => thread::sleep(Duration::from_micros(random.u64(600..1000))),
        1..256 => {
            let end = Instant::now() + Duration::from_nanos(random.u64(..40_000));
            while Instant::now() < end {}
        }
        _ => {}
    }
}

/// A burst starts only once the last is answered, so that no later call can rescue an earlier one.
async fn call_in_bursts(ring: &SharedRing, connection: Connection, calls: u32) {
    let (mut random, mut numbers) = (fastrand::Rng::with_seed(calls.into()), 0..calls);
    while !numbers.is_empty() {
        let (mut burst, most) = (JoinSet::new(), 1 << random.u32(..7));
        for number in numbers.by_ref().take(random.usize(1..=most)) {
            let (ring, header) = (ring.clone(), number.to_le_bytes());
            burst.spawn(async move {
                assert_eq!(*ring.call(connection, &header, None).await.unwrap().header, header);
            });
        }
        pause(&mut random);
        burst.join_all().await;
        pause(&mut random);
    }
}

#[test]
#[ignore = "needs half a minute of two cores; scripts/checks/wakeups runs it"]
fn a_million_calls_with_random_pauses_never_stall() {
    for (mode, threads, idle) in [
        (Mode::Embedded, 1, Idle::Sleep),
        (Mode::Embedded, 2, Idle::Adaptive),
        (Mode::Thread, 1, Idle::Adaptive),
        (Mode::Thread, 2, Idle::Sleep),
    ] {
        run(threads, async move || {
            let mut config = config();
            config.idle = idle;
            let ring = attach(&mode, config);
            let connection = ring.connect(&Peer::spawn_echo()).await.unwrap();
            call_in_bursts(&ring, connection, 250_000).await;
        });
    }
}

#[test]
fn a_client_serves_itself_through_a_ring_that_its_calls_fill() {
    for (mode, threads) in MODES.into_iter().flat_map(|mode| [(mode.clone(), 1), (mode, 2)]) {
        run(threads, async move || {
            let ring = attach(&mode, shallow_config());
            let requests = ring.serve(&address()).await.unwrap();
            let second = ring.serve(&address()).await.err().expect("the receive is taken");
            assert!(second.to_string().contains("a client of its own"), "{second}");
            let address = requests.addresses().to_owned();
            tokio::spawn(echo(ring.clone(), requests));
            call_in_bursts(&ring, ring.connect(&address).await.unwrap(), 3000).await;
        });
    }
}

#[test]
fn a_call_that_waited_for_a_serve_is_refused_if_that_is_never_read() {
    run(1, async || {
        let mut narrow = config();
        narrow.ring_depth = 1;
        let (server, caller) = (attach(&Mode::Embedded, narrow), attach(&Mode::Thread, config()));
        let first = server.serve(&address()).await.unwrap();
        let to = caller.connect(first.addresses()).await.unwrap();
        drop(first);
        let call = tokio::spawn(async move { caller.call(to, b"", None).await });
        let parked = |stats: Stats| stats.reactors[0].clients[0].connections[0].parked;
        while parked(server.stats().await.unwrap()) == 0 {
            yield_now().await;
        }
        drop(server.serve(&address()).await.unwrap());
        assert_eq!(call.await.unwrap().unwrap_err().outcome(), Outcome::NotSent);
    });
}

#[test]
fn under_a_daemon_replies_from_the_heap_wait_for_the_send_arena() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("daemon.sock");
    let _daemon = Daemon::start(DaemonConfig::new(&socket)).unwrap();
    run(2, async || {
        let (ring, caller) =
            (attach(&Mode::Daemon(socket), config()), attach(&Mode::Thread, config()));
        let server = Server::bind(&ring, &address()).await.unwrap();
        let channels = [(); 6].map(|()| Channel::new(&caller, server.addresses()));
        let len = |nth: u8| if nth.is_multiple_of(4) { 100 } else { 1 << 20 };
        let read =
            move |call: Call| ready(Ok(Reply::new(b"", vec![call.header[0]; len(call.header[0])])));
        tokio::spawn(server.run(read, pending::<()>()));
        let read = |(nth, channel): (u8, Channel)| async move {
            let reply = channel.call(&[nth], None).await.unwrap();
            assert!(*reply.body.unwrap() == *vec![nth; len(nth)]);
        };
        JoinSet::from_iter((0..120).zip(channels.into_iter().cycle()).map(read)).join_all().await;
        assert_eq!(caller.stats().await.unwrap().reactors[0].clients[0].failed, 0);
    });
}

#[test]
fn calls_go_through_a_daemon_and_fail_when_it_stops() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("daemon.sock");
    let daemon = Daemon::start(DaemonConfig::new(&socket)).unwrap();
    run(2, async || {
        let ring = attach(&Mode::Daemon(socket), config());
        let connection = ring.connect(&Peer::spawn_echo()).await.unwrap();
        call_in_bursts(&ring, connection, 500).await;
        let mut receive = ring.stream(Op::receive()).unwrap();
        drop(daemon);
        while receive.next().await.is_some() {}
        let error = ring.call(connection, b"", None).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Detached);
    });
}

#[test]
fn dropping_a_future_cancels_it_and_its_buffer_goes_home() {
    for mode in MODES {
        run(1, async move || {
            let (ring, server) = (attach(&mode, shallow_config()), attach(&mode, config()));
            let mut requests = server.serve(&address()).await.unwrap();
            let (caller, address) = (ring.clone(), requests.addresses().to_owned());
            let calls = tokio::spawn(async move {
                let connection = caller.connect(&address).await.unwrap();
                let mut calls = JoinSet::new();
                // Four are sent, and the rest wait for room.
                for _ in 0..10 {
                    let (caller, body) = (caller.clone(), caller.pool().alloc(50_000).unwrap());
                    calls.spawn(async move { caller.call(connection, b"", body).await });
                }
                (connection, calls)
            });
            let Ok(Event::Request(first)) = requests.next().await.unwrap().result else { panic!() };
            let (connection, mut calls) = calls.await.unwrap();
            calls.shutdown().await;
            while !server.client().is_cancelled(first) {
                yield_now().await;
            }
            tokio::spawn(echo(server, requests));
            while ring.pool().in_use() > 0 {
                yield_now().await;
            }
            call_in_bursts(&ring, connection, 100).await;
        });
    }
}

#[test]
fn a_connection_that_nobody_waits_for_is_closed() {
    run(1, async || {
        let (ring, server) = (attach(&Mode::Embedded, config()), attach(&Mode::Embedded, config()));
        let mut requests = server.serve(&address()).await.unwrap();
        let address = requests.addresses().to_owned();
        let ended = tokio::spawn(async move { requests.next().await.unwrap().result });
        {
            let connect = pin!(ring.connect(&address));
            assert!(connect.poll(&mut Context::from_waker(Waker::noop())).is_pending());
            while ring.client().stats().unwrap().reactors[0].clients[0].connections.is_empty() {
                yield_now().await;
            }
        }
        assert!(matches!(ended.await.unwrap(), Ok(Event::Disconnected(_))));
    });
}

#[test]
fn a_stream_ends_with_its_operation_and_frees_its_address_when_dropped() {
    run(1, async || {
        let (ring, address) = (attach(&Mode::Embedded, config()), address());
        let first = ring.serve(&address).await.unwrap();
        let mut second = ring.stream(Op::listen(&address)).unwrap();
        assert_eq!(
            second.next().await.unwrap().result.unwrap_err().kind(),
            ErrorKind::AddressInUse
        );
        assert!(second.next().await.is_none());
        drop(first);
        while ring.serve(&address).await.is_err() {}
    });
}

#[test]
fn a_stopped_runtime_fails_what_waits_elsewhere() {
    let client = Client::attach(Mode::Thread, config()).unwrap();
    assert_eq!(SharedRing::new(&client).err().unwrap().kind(), ErrorKind::InvalidInput);
    let first = runtime(1);
    let ring = first.block_on(async { SharedRing::new(&client).unwrap() });
    let mut receive = pin!(ring.run(Op::receive()));
    assert!(receive.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(first);
    let error = runtime(1).block_on(receive).unwrap().result.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Detached, Outcome::Unknown));
    let send = Op::send(Connection::NONE).body(client.pool().alloc(9).unwrap());
    assert_eq!(runtime(1).block_on(ring.run(send)).unwrap_err().sent.len(), 9);
}

#[test]
fn a_stream_that_outlives_its_runtime_ends_with_an_error() {
    run(1, || async {
        let ring = attach(&Mode::Thread, config());
        let make =
            || runtime(1).block_on(async { ring.stream(Op::receive().user_data(7)).unwrap() });
        let mut stream = thread::scope(|scope| scope.spawn(make).join().unwrap());
        let last = stream.next().await.unwrap();
        assert_eq!((last.user_data, last.result.unwrap_err().kind()), (7, ErrorKind::Detached));
        assert!(stream.next().await.is_none());
    });
}

#[test]
fn a_task_that_tries_a_refused_operation_again_and_again_lets_others_run() {
    run(1, || async {
        let (server, client) = (attach(&Mode::Thread, config()), attach(&Mode::Thread, config()));
        let requests = server.serve(&address()).await.unwrap();
        let channel = Channel::new(&client, requests.addresses());
        let (connection, header) = (channel.connect().await.unwrap(), [0; LONGEST_HEADER + 1]);
        for way in 0..4 {
            let other = tokio::spawn(async {});
            let op = || Op::call(connection).header(&header);
            while !other.is_finished() {
                assert!(match way {
                    0 => channel.with_timeout(Duration::ZERO).call(b"", None).await.is_err(),
                    1 => client.call(connection, &header, None).await.is_err(),
                    2 => client.run(op()).await.is_err(),
                    _ => client.run_each(op(), drop).await.is_err(),
                });
            }
        }
    });
}

#[test]
fn a_timeout_runs_while_its_operation_waits_for_a_slot() {
    run(1, || async {
        for mode in &MODES {
            let (server, client) = (attach(mode, config()), attach(mode, shallow_config()));
            let requests = server.serve(&address()).await.unwrap();
            let connection = client.connect(requests.addresses()).await.unwrap();
            let mut blockers = JoinSet::new();
            for client in std::iter::repeat_n(client.clone(), 4) {
                blockers.spawn(async move { client.call(connection, b"", None).await });
            }
            yield_now().await;
            let op = Op::call(connection).body(client.pool().alloc(7).unwrap());
            let late = client.run(op.timeout(Duration::from_millis(30))).await.unwrap();
            let error = late.result.unwrap_err();
            assert_eq!((error.kind(), error.outcome()), (ErrorKind::TimedOut, Outcome::NotSent));
            assert_eq!((late.sent.len(), blockers.try_join_next().is_none()), (7, true));

            let pages = verbring::HeapBuf::new(memmap2::MmapMut::map_anon(4096).unwrap());
            let late = client.run(Op::add_mapping(pages).timeout(Duration::from_millis(1)));
            let late = late.await.unwrap();
            assert_eq!(
                (late.result.unwrap_err().kind(), late.sent.len()),
                (ErrorKind::TimedOut, 4096)
            );
        }
    });
}

#[test]
fn a_chain_of_bare_calls_passes_a_ring_that_its_first_hop_fills() {
    run(2, || async {
        for mode in &MODES {
            let ring = attach(mode, shallow_config());
            let mut requests = ring.serve(&address()).await.unwrap();
            let (connection, server) =
                (ring.connect(requests.addresses()).await.unwrap(), ring.clone());
            tokio::spawn(async move {
                while let Some(Ok(Event::Request(request))) =
                    requests.next().await.map(|it| it.result)
                {
                    let server = server.clone();
                    tokio::spawn(async move {
                        if request.level() < 4 {
                            server
                                .run(Op::call(connection).within(request))
                                .await
                                .unwrap()
                                .result
                                .unwrap();
                        }
                        server.run(Op::reply(request)).await.unwrap();
                    });
                }
            });
            let mut calls = JoinSet::new();
            for ring in std::iter::repeat_n(ring, 300) {
                calls.spawn(async move { ring.call(connection, b"", None).await.is_ok() });
            }
            assert_eq!(calls.join_all().await, [true; 300]);
        }
    });
}

#[test]
fn a_server_that_reads_nothing_still_accepts() {
    run(1, || async {
        let (server, client) = (attach(&Mode::Thread, config()), attach(&Mode::Thread, config()));
        let requests = server.serve(&address()).await.unwrap();
        let first = client.connect(requests.addresses()).await.unwrap();
        for _ in 0..256 {
            client.run(Op::send(first).receipt()).await.unwrap().result.unwrap();
        }
        assert_ne!(client.connect(requests.addresses()).await.unwrap(), first);
    });
}

#[test]
fn replies_of_every_header_length_come_whole_with_their_buffers() {
    run(1, async || {
        let mut config = config();
        config.max_header = LONGEST_HEADER;
        let [ring, server] = [(); 2].map(|()| attach(&Mode::Embedded, config.clone()));
        let requests = server.serve(&address()).await.unwrap();
        let channel = Channel::new(&ring, requests.addresses());
        tokio::spawn(echo(server, requests));
        let connection = channel.connect().await.unwrap();
        // Long and short in turn, so that each finds the other's bytes in the record.
        for len in (0..=LONGEST_HEADER / 2).flat_map(|len| [len, LONGEST_HEADER - len]) {
            let header: Vec<u8> = (0..len).map(|at| (at * 7 + len) as u8).collect();
            let body = || ring.pool().copy(&[len as u8; 700]).unwrap();
            let replies =
                [channel.call(&header, body()).await, ring.call(connection, &header, body()).await];
            for reply in replies.map(Result::unwrap) {
                assert!(matches!(reply.result, Ok(Event::Reply(700))) && !reply.more);
                assert_eq!((&*reply.header, reply.connection), (&header[..], connection));
                assert_eq!(*reply.body.unwrap(), [len as u8; 700]);
                assert_eq!(*reply.sent.into_buf().unwrap(), [len as u8; 700]);
            }
        }
        assert_eq!(ring.pool().in_use(), 0);
    });
}

#[test]
fn a_call_that_is_dropped_before_it_is_sent_drops_its_body() {
    run(1, async || {
        let ring = attach(&Mode::Embedded, config());
        let nobody = Channel::new(&ring, &address());
        for polls in 0..3 {
            let mut call = Box::pin(nobody.call(b"", ring.pool().alloc(50_000).unwrap()));
            for _ in 0..polls {
                assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            }
            assert!(ring.pool().in_use() >= 50_000);
            drop(call);
            assert!(ring.pool().in_use() < 50_000, "after {polls} polls");
        }
    });
}

#[test]
fn a_ring_that_falls_asleep_keeps_no_waker_of_a_call_that_has_ended() {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    run(1, async || {
        let [ring, server] = [(); 2].map(|()| attach(&Mode::Embedded, config()));
        let requests = server.serve(&address()).await.unwrap();
        let connection = ring.connect(requests.addresses()).await.unwrap();
        tokio::spawn(echo(server, requests));
        let task = Arc::new(Task);
        let waker = Waker::from(Arc::clone(&task));
        let mut calls = [(); 3].map(|()| Box::pin(ring.call(connection, b"", None)));
        let mut poll = |nth: usize| calls[nth].as_mut().poll(&mut Context::from_waker(&waker));
        assert!((0..3).all(|nth| poll(nth).is_pending()));
        for nth in 0..3 {
            while poll(nth).is_pending() {
                yield_now().await;
            }
        }
        drop(waker);
        // The pump may have gone to sleep before the reply was taken.
        ring.run(Op::nop()).await.unwrap();
        while Arc::strong_count(&task) > 1 {
            yield_now().await;
        }
    });
}

#[test]
fn a_waker_that_a_call_left_behind_may_use_the_ring_as_it_is_dropped() {
    /// As the task of an executor whose wakers own their futures.
    struct Task(SharedRing);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    impl Drop for Task {
        fn drop(&mut self) {
            _ = pin!(self.0.run(Op::nop())).poll(&mut Context::from_waker(Waker::noop()));
        }
    }
    run(1, async || {
        let [ring, server] = [(); 2].map(|()| attach(&Mode::Embedded, config()));
        let requests = server.serve(&address()).await.unwrap();
        let connection = ring.connect(requests.addresses()).await.unwrap();
        tokio::spawn(echo(server, requests));
        let task = Arc::new(Task(ring.clone()));
        let (watched, waker) = (Arc::downgrade(&task), Waker::from(task));
        let mut call = pin!(ring.call(connection, b"", None));
        while call.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            yield_now().await;
        }
        drop(waker);
        ring.call(connection, b"", None).await.unwrap();
        assert_eq!(watched.strong_count(), 0);
    });
}
