//! A stop is never lost, and ends one run; shutdown is what drains.

use crate::echo::{BLOCKING, Echo, config};
use crate::support::{Expect, Link, MOMENT, PATIENCE};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use verbring::blocking::{Server, SharedRing};
use verbring::{
    Context, ContextConfig, ContextHandle, ErrorKind, Idle, Op, Outcome, Reply, Runtime,
};

tests! {
    million_stops_are_never_lost,
    stop_ends_one_run_and_wake_ends_none,
    a_stopped_loop_holds_up_no_stats_and_no_servers_shutdown,
    shutdown_drains_what_is_under_way,
    shutdown_cuts_at_its_deadline,
    dropped_runtime_wakes_its_waiters,
}

fn context(idle: Idle) -> Context {
    let mut config = ContextConfig::default();
    config.idle = idle;
    Context::new(config).unwrap()
}

/// Runs the loop on another thread, and calls `stop` with that thread once for each run, at moments all around the run's start.
fn race(context: &mut Context, runs: u32, stop: impl Fn(libc::pthread_t)) {
    let (ended, runner) = (AtomicU32::new(0), OnceLock::new());
    let dawdle = |spins: u32| (0..spins).for_each(|_| std::hint::spin_loop());
    let stopper = thread::current();
    thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: it has no preconditions.
            runner.get_or_init(|| unsafe { libc::pthread_self() });
            for run in 0..runs {
                dawdle(run % 61);
                context.run_loop();
                ended.store(run + 1, SeqCst);
                stopper.unpark();
            }
        });
        for run in 0..runs {
            dawdle(run % 127);
            stop(*runner.wait());
            // Spinning keeps the two close together; parking gives way on a shared core.
            for spins in 0.. {
                match ended.load(SeqCst) - run {
                    0 if spins > 500 => thread::park(),
                    0 => {}
                    1 => break,
                    _ => panic!("a run ended without a stop"),
                }
            }
        }
    });
}

fn million_stops_are_never_lost() {
    static HANDLE: OnceLock<ContextHandle> = OnceLock::new();
    extern "C" fn on_signal(_: libc::c_int) {
        HANDLE.get().unwrap().stop_loop();
    }

    for (idle, runs) in [(Idle::Sleep, 850_000), (Idle::Adaptive, 50_000), (Idle::Busy, 200)] {
        let mut context = context(idle);
        let handle = context.handle();
        race(&mut context, runs, |_| handle.stop_loop());
    }

    let mut context = context(Idle::Sleep);
    HANDLE.get_or_init(|| context.handle());
    // SAFETY: the handler only calls what is documented as safe in one.
    unsafe { libc::signal(libc::SIGUSR1, on_signal as *const () as libc::sighandler_t) };
    // SAFETY: the thread lives until its last run has been stopped.
    race(&mut context, 100_000, |runner| unsafe {
        libc::pthread_kill(runner, libc::SIGUSR1);
    });
}

fn stop_ends_one_run_and_wake_ends_none() {
    let mut context = context(Idle::Adaptive);
    let (handle, client) = (context.handle(), context.attach(config()).unwrap());
    let mut ring = client.ring().unwrap();
    for _ in 0..3 {
        context.stop_loop();
        handle.stop_loop();
        context.run_loop();
        thread::scope(|scope| {
            let run = scope.spawn(|| context.run_loop());
            handle.wake();
            thread::sleep(MOMENT);
            ring.submit(Op::nop()).unwrap();
            let completion = ring.wait_for(PATIENCE);
            let had_ended = run.is_finished();
            handle.stop_loop();
            assert!(completion.is_some() && !had_ended, "the run ended without a stop of its own");
        });
    }
}

fn a_stopped_loop_holds_up_no_stats_and_no_servers_shutdown() {
    let mut context = context(Idle::Sleep);
    let (client, handle) = (context.attach(config()).unwrap(), context.handle());
    let ring = SharedRing::new(&client).unwrap();
    let server = thread::scope(|scope| {
        scope.spawn(|| context.run_loop());
        let server = Server::start(&ring, "tcp://127.0.0.1:0", 1, |_| Ok(Reply::default()));
        handle.stop_loop();
        server.unwrap()
    });
    assert_eq!(client.stats().unwrap().reactors[0].clients.len(), 1);
    assert_eq!(server.shutdown(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
}

/// A call that waits for its reply, from a client of the returned runtime.
fn call_under_way() -> (Runtime, Echo, verbring::Request) {
    let runtime = Runtime::start(ContextConfig::default()).unwrap();
    let server = verbring::Client::attach(verbring::Mode::Thread, config()).unwrap();
    let mut echo = Echo::new(Link::Shm, &runtime.attach(config()).unwrap(), &server, BLOCKING);
    echo.client.submit(Op::call(echo.connection)).unwrap();
    let request = echo.at_server().request();
    (runtime, echo, request)
}

fn shutdown_drains_what_is_under_way() {
    let (runtime, mut echo, request) = call_under_way();
    let shutdown = thread::spawn(|| runtime.shutdown(PATIENCE));
    thread::sleep(MOMENT);
    assert!(!shutdown.is_finished());
    echo.on_server(Op::reply(request)).done();
    echo.at_client().reply(0);
    shutdown.join().unwrap().unwrap();
    assert_eq!(echo.at_server().disconnected().kind(), ErrorKind::Closed);
    assert_eq!(echo.client.submit(Op::nop()).unwrap_err().error.kind(), ErrorKind::Detached);
}

fn shutdown_cuts_at_its_deadline() {
    let (runtime, mut echo, _) = call_under_way();
    assert_eq!(runtime.shutdown(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    echo.at_client().cut_short();
    echo.at_server().disconnected();
}

fn dropped_runtime_wakes_its_waiters() {
    let (runtime, mut echo, _) = call_under_way();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| echo.at_client());
        thread::sleep(MOMENT);
        drop(runtime);
        waiter.join().unwrap().failed(ErrorKind::Detached, Outcome::Unknown);
    });
    assert_eq!(echo.client.wait().unwrap_err().kind(), ErrorKind::Detached);
    echo.at_server().disconnected();
}
