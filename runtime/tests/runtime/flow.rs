//! What flow control promises on default settings, and of the time that things take.

use crate::echo::{BLOCKING, Echo, config};
use crate::support::{Expect, Link, MIB, MOMENT, PATIENCE};
use std::time::{Duration, Instant};
use std::{io, thread};
use verbring::{Client, Config, Context, ContextConfig, Mode, Op, Runtime};

tests! {
    defaults_carry_4096_calls_in_a_pool_of_192_mib,
    slow_embedded_consumer_stays_connected,
    runtime_shutdown_lets_a_delivered_call_finish,
    stats_work_on_the_thread_that_drives_the_context,
    stall_is_logged_once,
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

fn slow_embedded_consumer_stays_connected() {
    let (mut slow, count) = (config(), 20);
    slow.keepalive = Duration::from_secs(2);
    let server = Client::attach(Mode::Embedded, slow).unwrap();
    let client = Client::attach(Mode::Thread, config()).unwrap();
    let mut ring = server.ring().unwrap();
    let mut echo = Echo::new(Link::Shm, &client, &server, crate::echo::POLLING);
    // So many completions wait that the ring is never found empty.
    (0..count).for_each(|_| ring.submit(Op::nop()).unwrap());
    for _ in 0..count {
        ring.wait().unwrap().done();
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

fn stall_is_logged_once() {
    let (mut reader, writer) = io::pipe().unwrap();
    let log = tracing_subscriber::fmt().with_writer(std::sync::Arc::new(writer)).finish();
    tracing::subscriber::with_default(log, || {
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
    let log = io::read_to_string(&mut reader).unwrap();
    assert_eq!(log.matches("stalled: allocations wait for room (1)").count(), 1, "{log}");
    assert!(log.contains("`send_bytes`"), "{log}");
}
