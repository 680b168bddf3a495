//! What flow control promises on default settings, and of the time that things take.

use crate::echo::{BLOCKING, Echo, config};
use crate::support::{Expect, Link, MIB, MOMENT, PATIENCE};
use std::time::{Duration, Instant};
use std::{io, thread};
use verbring::blocking::SharedRing;
use verbring::{Client, Config, Context, ContextConfig, ErrorKind, Mode, Op, Request, Runtime};

tests! {
    defaults_carry_4096_calls_in_a_pool_of_192_mib,
    slow_embedded_consumer_stays_connected,
    asking_for_a_completion_drives_nothing,
    runtime_shutdown_lets_a_delivered_call_finish,
    stats_work_on_the_thread_that_drives_the_context,
    stall_is_logged_once,
    call_that_fails_after_its_quorum_is_logged,
    dropped_ring_fails_the_calls_whose_replies_had_no_slot,
    any_number_of_replies_can_run_out_of_time_together,
    refusals_wait_for_a_caller_that_is_not_reading,
    forwarded_message_passes_one_that_gets_no_slot,
}

fn defaults_carry_4096_calls_in_a_pool_of_192_mib() {
    for link in [Link::Shm, Link::Tcp] {
        let [client, server] =
            [(); 2].map(|()| Client::attach(Mode::Thread, Config::default()).unwrap());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let pool = maps.lines().find(|line| line.contains("verbring-pool")).unwrap();
        let mut ends = pool.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        assert_eq!(ends.next().unwrap().abs_diff(ends.next().unwrap()), 192 * MIB);

        let mut echo = Echo::new(link, &client, &server, BLOCKING);
        let body = client.pool().copy(b"block").unwrap().share();
        for _ in 0..4096 {
            echo.client.push(Op::call(echo.connection).body(body.clone())).unwrap();
        }
        echo.client.flush();
        let held: Vec<_> = (0..4096).map(|_| echo.at_server()).collect();
        for asked in held {
            echo.server.submit(Op::reply(asked.request()).body(asked.body)).unwrap();
        }
        let replies: Vec<_> = (0..4096).map(|_| echo.at_client().reply(5)).collect();
        assert!(replies.iter().all(|reply| reply.body.as_deref() == Some(b"block")));
    }
}

fn asking_for_a_completion_drives_nothing() {
    let mut ring = Client::attach(Mode::Embedded, config()).unwrap().ring().unwrap();
    ring.push(Op::nop()).unwrap();
    assert!(!ring.has_completion());
    ring.flush();
    assert!(ring.has_completion());
    ring.complete().unwrap().done();
    assert!(!ring.has_completion());
}

fn slow_embedded_consumer_stays_connected() {
    let (mut slow, count) = (config(), 20);
    slow.keepalive = Duration::from_secs(2);
    let server = Client::attach(Mode::Embedded, slow).unwrap();
    // On the same thread, so that a pause of that is one of both.
    let client = Client::attach(Mode::Embedded, config()).unwrap();
    let mut ring = server.ring().unwrap();
    let mut echo = Echo::new(Link::Shm, &client, &server, crate::echo::POLLING);
    // So many completions wait that the ring is never found empty.
    (0..count).for_each(|_| ring.submit(Op::nop()).unwrap());
    for _ in 0..count {
        ring.wait().unwrap().done();
        assert!(echo.client.complete().is_none());
        thread::sleep(Duration::from_millis(160));
    }
    echo.client.submit(Op::send(echo.connection)).unwrap();
    echo.at_client().done();
}

fn runtime_shutdown_lets_a_delivered_call_finish() {
    let runtime = Runtime::start(ContextConfig::default()).unwrap();
    let client = Client::attach(Mode::Thread, config()).unwrap();
    let mut echo = Echo::new(Link::Tcp, &client, &runtime.attach(config()).unwrap(), BLOCKING);
    echo.client.submit(Op::call(echo.connection)).unwrap();
    let request = echo.at_server().request();
    let shutdown = thread::spawn(|| runtime.shutdown(PATIENCE));
    thread::sleep(MOMENT);
    assert!(!shutdown.is_finished());
    echo.server.submit(Op::reply(request)).unwrap();
    echo.at_client().reply(0);
    shutdown.join().unwrap().unwrap();
}

fn stats_work_on_the_thread_that_drives_the_context() {
    let mut context = Context::new(ContextConfig::default()).unwrap();
    let [client, _other] = [(); 2].map(|()| context.attach(config()).unwrap());
    let mut ring = client.ring().unwrap();
    let submitted = || {
        Vec::from_iter(client.stats().unwrap().reactors[0].clients.iter().map(|it| it.submitted))
    };
    assert_eq!(submitted(), [0]);
    ring.submit(Op::nop()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            context.poll();
            assert_eq!(submitted(), [1]);
        });
    });
}

/// What this thread logs meanwhile.
fn log_of(work: impl FnOnce()) -> String {
    let (reader, writer) = io::pipe().unwrap();
    let log = tracing_subscriber::fmt().with_writer(std::sync::Arc::new(writer)).finish();
    tracing::subscriber::with_default(log, work);
    io::read_to_string(reader).unwrap()
}

fn call_that_fails_after_its_quorum_is_logged() {
    let mut echo = Echo::attach(Link::Shm, &Mode::Thread, &config());
    let log = log_of(|| {
        echo.client.submit(Op::fan_out(&[echo.connection; 3], 1)).unwrap();
        let [first, second, third] = [(); 3].map(|()| echo.at_server().request());
        for answer in [Op::reply(first), Op::reply(second), Op::fail(third)] {
            echo.on_server(answer).done();
        }
        while echo.client.in_flight() != 0 {
            echo.client.wait_for(MOMENT);
        }
    });
    assert_eq!(log.matches("that replica may lack it").count(), 1, "{log}");
}

fn stall_is_logged_once() {
    let log = log_of(|| {
        let mut ring = Client::attach(Mode::Embedded, config()).unwrap().ring().unwrap();
        let _held: Vec<_> = std::iter::from_fn(|| ring.pool().alloc(4096).ok()).collect();
        ring.submit(Op::alloc(1)).unwrap();
        let started = Instant::now();
        let waited = |ring: &verbring::Ring| {
            let client = ring.client().stats().unwrap().reactors.remove(0).clients.remove(0);
            client.stalled.first().map_or(0, |stall| stall.waited_ns)
        };
        while waited(&ring) < 1_500_000_000 {
            assert!(started.elapsed() < PATIENCE);
            assert!(ring.wait_for(MOMENT).is_none());
        }
    });
    assert_eq!(log.matches("stalled: allocations wait for room (1)").count(), 1, "{log}");
    assert!(log.contains("`send_bytes`"), "{log}");
}

/// A server that has far more calls in its hands than its ring has slots.
fn swamped(calls: usize, caller: Mode) -> (Echo, Vec<Request>) {
    let [client, server] = [(calls, caller), (3, Mode::Thread)].map(|(depth, mode)| {
        let mut config = config();
        config.ring_depth = depth;
        Client::attach(mode, config).unwrap()
    });
    let mut echo = Echo::new(Link::Shm, &client, &server, crate::echo::POLLING);
    (0..calls).for_each(|_| echo.client.submit(Op::call(echo.connection)).unwrap());
    let requests = (0..calls).map(|_| echo.at_server().request()).collect();
    (echo, requests)
}

fn dropped_ring_fails_the_calls_whose_replies_had_no_slot() {
    let (mut echo, requests) = swamped(2000, Mode::Thread);
    requests.iter().for_each(|&request| echo.server.submit(Op::reply(request)).unwrap());
    drop(echo.server);
    let kinds = requests.iter().map(|_| echo.client.wait_for(PATIENCE).unwrap().result.err());
    let failures: Vec<_> = kinds.flatten().map(|error| error.kind()).collect();
    assert!(failures.len() > 1000 && failures.iter().all(|&kind| kind == ErrorKind::Cancelled));
}

fn any_number_of_replies_can_run_out_of_time_together() {
    let (mut echo, requests) = swamped(4000, Mode::Thread);
    let reply = |&request| Op::reply(request).timeout(Duration::from_millis(300));
    requests.iter().for_each(|request| echo.server.submit(reply(request)).unwrap());
    thread::sleep(Duration::from_millis(300));
    let reap = || requests.iter().filter(|_| echo.server.wait().unwrap().result.is_err()).count();
    let failed = thread::scope(|scope| {
        thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, reap).unwrap().join()
    });
    let unanswered = requests.iter().filter(|_| echo.at_client().result.is_err()).count();
    assert_eq!(unanswered, failed.unwrap());
    assert!(unanswered > 3000, "{unanswered}");
}

fn refusals_wait_for_a_caller_that_is_not_reading() {
    let (mut echo, requests) = swamped(20_000, Mode::Embedded);
    for &request in &requests {
        echo.server.submit(Op::reply(request).header(&[0; 65])).unwrap_err();
    }
    assert!(echo.server.wait_for(Duration::from_millis(500)).is_none());
    for _ in requests {
        let failed = crate::echo::POLLING(&mut echo.client, &mut echo.server);
        assert_eq!(failed.result.unwrap_err().kind(), ErrorKind::TooLarge);
    }
}

fn forwarded_message_passes_one_that_gets_no_slot() {
    let mut narrow = config();
    narrow.ring_depth = 4;
    let mut echo = Echo::attach(Link::Shm, &Mode::Thread, &narrow);
    let (shared, to) = (&SharedRing::new(echo.client.client()).unwrap(), echo.connection);
    let run = move |op| assert!(shared.run(op).unwrap().result.is_ok());
    thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(move || run(Op::call(to))));
        let held = [(); 4].map(|()| echo.at_server().request());
        scope.spawn(move || run(Op::send(to).header(b"fresh")));
        thread::sleep(MOMENT);
        run(Op::send(to).header(b"passed on").within_level(0).timeout(PATIENCE));
        assert_eq!(&*echo.at_server().message().header, b"passed on");
        held.into_iter().for_each(|request| echo.server.submit(Op::reply(request)).unwrap());
    });
}
