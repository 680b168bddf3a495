use super::stop::Stop;
use crate::control::ControlEvent;
use crate::reactor::Mail;
use crate::testing::Contended;
use crate::{Config, ContextConfig, ErrorKind, Idle, Op, Outcome, Runtime};
use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::{Arc, Notify};
use std::time::Duration;

struct Sleeper {
    stop: Stop<Contended>,
    doorbell: Notify,
    /// `Relaxed`, so that only the stop orders it.
    work: AtomicU64,
}

fn sleeper() -> Arc<Sleeper> {
    let (stop, work) = (Stop(0.into()), AtomicU64::new(0));
    Arc::new(Sleeper { stop, doorbell: Notify::new(), work })
}

fn stop_from_a_thread(sleeper: &Arc<Sleeper>) -> loom::thread::JoinHandle<()> {
    let sleeper = Arc::clone(sleeper);
    loom::thread::spawn(move || {
        sleeper.work.store(1, Relaxed);
        sleeper.stop.request(|| sleeper.doorbell.notify());
    })
}

/// A lost stop shows as a deadlock.
#[test]
fn every_stop_ends_a_sleeping_run_and_publishes_what_came_before() {
    loom::model(|| {
        let sleeper = sleeper();
        for _ in 0..2 {
            sleeper.work.store(0, Relaxed);
            let stopper = stop_from_a_thread(&sleeper);
            sleeper.stop.run(|| sleeper.doorbell.wait());
            assert_eq!(sleeper.work.load(Relaxed), 1);
            stopper.join().unwrap();
        }
    });
}

#[test]
fn panic_on_a_reactor_fails_its_operations_and_wakes_its_waiters() {
    let runtime = Runtime::start(ContextConfig::default()).unwrap();
    let (send_bytes, receive_bytes) = (16 << 10, 16 << 10);
    let small = Config { max_message: 8 << 10, send_bytes, receive_bytes, ..Config::default() };
    let config = Config { idle: Idle::Sleep, small_buffers: 2, max_connections: 1, ..small };
    let clients = [(); 2].map(|()| runtime.attach(config.clone()).unwrap());
    let waiters = clients.each_ref().map(|client| {
        let mut ring = client.ring().unwrap();
        ring.submit(Op::receive()).unwrap();
        std::thread::spawn(move || ring.wait_for(Duration::from_secs(60)))
    });

    // An event for a connection that does not exist stands in for a bug.
    let client = runtime.stats().unwrap().reactors[0].clients[0].id;
    let event = ControlEvent::Dialled { key: 999, result: Err(ErrorKind::Refused.into()) };
    runtime.quietest().inbox.send(Mail::Control(client, event));

    for waiter in waiters {
        let error = waiter.join().unwrap().expect("the waiter is woken").result.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Detached, Outcome::Unknown));
    }
    let late = runtime.attach(config).and_then(|client| client.ring());
    assert_eq!(late.err().unwrap().kind(), ErrorKind::Detached);
    assert!(runtime.shutdown(Duration::ZERO).unwrap_err().to_string().contains("panicked"));
}
