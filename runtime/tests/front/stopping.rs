//! A server loses nothing when what it stands on stops: its client, reactor or Tokio runtime.

use crate::servers::{Count, Host, MILLISECOND, SECOND, call_many, echo, gated};
use crate::tokio::runtime;
use crate::{PATIENCE, address, config};
use std::future::pending;
use std::sync::{Arc, Barrier, RwLock, mpsc};
use std::thread;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use verbring::sim::World;
use verbring::{
    Client, Connection, ContextConfig, ErrorKind, Event, HandlerResult, Mode, Op, Outcome, Reply,
    Runtime, blocking, nonblocking,
};

const MOMENT: Duration = Duration::from_millis(50);

fn dial(address: &str) -> (blocking::SharedRing, Connection) {
    let ring = blocking::SharedRing::new(&Client::attach(Mode::Thread, config()).unwrap()).unwrap();
    let connection = ring.connect(address).unwrap();
    (ring, connection)
}

#[test]
fn messages_that_were_received_outlive_the_reactor() {
    let reactor = Runtime::start(ContextConfig::default()).unwrap();
    let ring = blocking::SharedRing::new(&reactor.attach(config()).unwrap()).unwrap();
    let (handled, gate) = (Count::default(), Arc::new(RwLock::new(())));
    let (count, passage, closed) = (handled.clone(), Arc::clone(&gate), gate.write().unwrap());
    let handler = move |_| Ok((drop(passage.read()), count.add(), Reply::default()).2);
    let server = blocking::Server::start(&ring, &address(), 1, handler).unwrap();
    let (sender, to) = dial(server.addresses());
    for _ in 0..1000 {
        sender.run(Op::send(to).receipt()).unwrap().result.unwrap();
    }
    reactor.shutdown(PATIENCE).unwrap();
    thread::sleep(MOMENT);
    drop(closed);
    _ = server.wait();
    assert_eq!(handled.get(), 1000);
}

#[test]
fn a_drain_that_outlives_the_reactor_keeps_its_deadline_and_counts_what_is_left() {
    let (reactor, mut config) = (Runtime::start(ContextConfig::default()).unwrap(), config());
    config.grace = 10 * MOMENT;
    let (client, tokio) = (reactor.attach(config).unwrap(), runtime(2));
    let server = tokio.block_on(async {
        let ring = nonblocking::SharedRing::new(&client).unwrap();
        nonblocking::Server::bind(&ring, &address()).await.unwrap()
    });
    let (sender, to) = dial(server.addresses());
    let serving = tokio.spawn(server.run(|_| pending::<HandlerResult>(), pending::<()>()));
    for _ in 0..3 {
        sender.run(Op::send(to).receipt()).unwrap().result.unwrap();
    }
    _ = reactor.shutdown(PATIENCE);
    let error = tokio.block_on(serving).unwrap().unwrap_err();
    assert!(error.to_string().contains("3 requests unfinished"), "{error}");
}

#[test]
fn a_shutdown_of_the_client_waits_for_a_server_that_has_paused() {
    World::new(1).block_on(async |world| {
        let (server, sender) = (Host::new(&world), Host::new(&world));
        let ((serving, started, gate), channel) =
            (gated(&server, 1).await, sender.channel_to(&server));
        let mut sent = 0;
        while timeout(100 * MILLISECOND, channel.send(b"", None)).await.is_ok() {
            sent += 1;
        }
        server.ring.run(Op::shutdown()).await.unwrap().result.unwrap();
        gate.add_permits(sent);
        sleep(SECOND).await;
        assert_eq!((serving.stop().await, started.get()), (Ok(()), sent));
    });
}

#[test]
fn calls_end_when_the_runtime_of_the_ring_stops_before_their_handlers() {
    let client = Client::attach(Mode::Thread, config()).unwrap();
    let (of_ring, of_handlers, (started, starts)) = (runtime(2), runtime(2), mpsc::channel());
    let server = of_ring.block_on(async {
        let ring = nonblocking::SharedRing::new(&client).unwrap();
        nonblocking::Server::bind(&ring, &address()).await.unwrap()
    });
    let (caller, to) = dial(server.addresses());
    let handler = move |_| (started.send(()), pending::<HandlerResult>()).1;
    of_handlers.spawn(server.run(handler, pending::<()>()));
    let call = thread::spawn(move || caller.run(Op::call(to).timeout(PATIENCE)).unwrap());
    starts.recv_timeout(PATIENCE).unwrap();
    drop((of_ring, of_handlers));
    assert_eq!(call.join().unwrap().result.unwrap_err().kind(), ErrorKind::Rejected);
}

#[test]
fn a_reply_that_is_run_once_the_runtime_of_its_ring_has_stopped_fails_its_call() {
    let (client, of_ring) = (Client::attach(Mode::Thread, config()).unwrap(), runtime(2));
    let ring = of_ring.block_on(async { nonblocking::SharedRing::new(&client).unwrap() });
    let mut requests = of_ring.block_on(ring.serve(&address())).unwrap();
    let (caller, to) = dial(requests.addresses());
    let call = thread::spawn(move || caller.run(Op::call(to).timeout(PATIENCE)).unwrap());
    let Ok(Event::Request(request)) = of_ring.block_on(requests.next()).unwrap().result else {
        panic!("no request")
    };
    drop(of_ring);
    let refused = runtime(2).block_on(ring.run(Op::reply(request))).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::Detached);
    assert_eq!(call.join().unwrap().result.unwrap_err().kind(), ErrorKind::Rejected);
}

#[test]
fn a_receive_replaces_that_of_a_server_that_has_just_been_dropped() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = Client::attach(Mode::Embedded, config()).unwrap();
        let ring = nonblocking::SharedRing::new(&client).unwrap();
        let server = nonblocking::Server::bind(&ring, &address()).await.unwrap();
        timeout(MOMENT, server.run(echo, pending::<()>())).await.unwrap_err();
        let mut receive = ring.stream(Op::receive()).unwrap();
        timeout(MOMENT, receive.next()).await.expect_err("it goes on");
    });
}

#[test]
fn a_call_that_comes_to_a_receive_whose_events_are_skipped_is_not_sent() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::new(&world));
        let (_bound, ring) = (server.bind().await, server.ring.clone());
        tokio::spawn(async move { ring.run(Op::receive()).await });
        let to = caller.ring.connect(&server.address).await.unwrap();
        let outcome = timeout(SECOND, caller.ring.call(to, b"", None)).await.expect("it ends");
        assert_eq!(outcome.unwrap_err().outcome(), Outcome::NotSent);
    });
}

#[test]
fn a_server_that_outlives_the_runtime_of_its_ring_closes_its_connections() {
    let client = Client::attach(Mode::Thread, config()).unwrap();
    let of_ring = runtime(2);
    let server = of_ring.block_on(async {
        let ring = nonblocking::SharedRing::new(&client).unwrap();
        nonblocking::Server::bind(&ring, &address()).await.unwrap()
    });
    let ((caller, to), of_handlers) = (dial(server.addresses()), runtime(2));
    let serving = of_handlers.spawn(server.run(echo, pending::<()>()));
    caller.call(to, b"", None).unwrap();
    drop(of_ring);
    of_handlers.block_on(serving).unwrap().unwrap_err();
    let error = caller.run(Op::call(to).timeout(PATIENCE)).unwrap().result.unwrap_err();
    assert_ne!(error.kind(), ErrorKind::TimedOut);
}

#[test]
fn a_drain_on_a_full_ring_takes_its_own_time_and_not_the_grace() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::with(&world, |it| it.ring_depth = 1), Host::new(&world));
        let slow = async |_| Ok((sleep(20 * SECOND).await, Reply::default()).1);
        let bound = server.bind().await.drain_timeout(60 * SECOND);
        let serving = tokio::spawn(bound.run(slow, sleep(SECOND)));
        let (_deaf, blocked) = (caller.bind().await, server.channel_to(&caller));
        blocked.connect().await.unwrap();
        let (_backlog, calls) = (call_many(&blocked, 3), call_many(&caller.channel_to(&server), 1));
        assert_eq!((calls.join_all().await, serving.await.unwrap()), (vec![Ok(())], Ok(())));
    });
}

#[test]
fn the_closes_of_many_busy_peers_leave_slots_for_replies_and_cancels() {
    for is_answered in [true, false] {
        World::new(1).block_on(async |world| {
            let server = Host::with(&world, |it| (it.ring_depth, it.max_connections) = (1, 512));
            let caller = Host::with(&world, |it| (it.ring_depth, it.max_connections) = (2048, 512));
            let time = if is_answered { 2 * SECOND } else { 1000 * SECOND };
            let slow = move |_| async move { Ok((sleep(time).await, Reply::default()).1) };
            let bound = server.bind().await.drain_timeout(2 * SECOND);
            let serving = tokio::spawn(bound.run(slow, sleep(SECOND)));
            let channels = [(); 480].map(|()| caller.channel_to(&server));
            let calls = channels.each_ref().map(|channel| call_many(channel, 1));
            sleep(SECOND + SECOND / 2).await;
            let late = channels.map(|channel| call_many(&channel.with_timeout(SECOND), 1));
            let drained = timeout(4 * SECOND, serving).await.expect("it ends on time").unwrap();
            assert_eq!(drained.is_ok(), is_answered);
            for call in calls {
                let outcome = timeout(SECOND, call.join_all()).await.expect("it is cut");
                assert_eq!(outcome[0].is_ok(), is_answered);
            }
            for call in late {
                assert_eq!(
                    call.join_all().await.remove(0).unwrap_err().outcome(),
                    Outcome::NotSent
                );
            }
        });
    }
}

#[test]
fn a_server_leaves_its_ring_all_of_its_depth() {
    World::new(1).block_on(async |world| {
        let host = Host::with(&world, |it| it.ring_depth = 1);
        let _serving = host.serve(1, echo).await;
        sleep(MILLISECOND).await;
        timeout(SECOND, host.ring.run(Op::nop())).await.expect("it has a slot").unwrap();
    });
}

#[test]
fn a_handler_can_dial_during_a_shutdown_of_its_client() {
    for (is_dialling_already, comes_up) in [(false, true), (true, true), (true, false)] {
        World::new(1).block_on(async |world| {
            let [caller, gateway, replica] = [(); 3].map(|()| Host::new(&world));
            let (onward, started) = (gateway.channel_to(&replica), Count::default());
            let count = started.clone();
            let forward = move |_| {
                let (onward, _) = (onward.clone(), count.add());
                async move {
                    sleep(if is_dialling_already { Duration::ZERO } else { SECOND }).await;
                    Ok(onward
                        .with_timeout(30 * SECOND)
                        .call(b"", None)
                        .await
                        .map(|_| Reply::default())?)
                }
            };
            let _serving = gateway.serve(1, forward).await;
            let calls = call_many(&caller.channel_to(&gateway), 1);
            started.reach(1).await;
            let late = async {
                sleep(if comes_up { 100 * MILLISECOND } else { 60 * SECOND }).await;
                replica.serve(1, echo).await
            };
            let (shutdown, _replica) = tokio::join!(gateway.ring.run(Op::shutdown()), late);
            shutdown.unwrap().result.unwrap();
            let outcome = calls.join_all().await.remove(0).map_err(|it| it.kind());
            assert_eq!(outcome, if comes_up { Ok(()) } else { Err(ErrorKind::Rejected) });
        });
    }
}

#[test]
fn a_clean_shutdown_of_its_runtime_is_no_failure_of_a_server() {
    let reactor = Runtime::start(ContextConfig::default()).unwrap();
    let ring = blocking::SharedRing::new(&reactor.attach(config()).unwrap()).unwrap();
    let (started, has_started) = mpsc::channel();
    let handler = move |_| Ok((started.send(()), thread::sleep(MOMENT), Reply::default()).2);
    let server = blocking::Server::start(&ring, &address(), 1, handler).unwrap();
    let (caller, to) = dial(server.addresses());
    let call = thread::spawn(move || caller.call(to, b"", None).map(drop));
    has_started.recv().unwrap();
    assert_eq!(
        [reactor.shutdown(PATIENCE), server.wait(), call.join().unwrap()],
        [Ok(()), Ok(()), Ok(())]
    );
}

#[test]
fn a_server_with_no_peers_ends_well_with_its_runtime() {
    let reactor = Runtime::start(ContextConfig::default()).unwrap();
    let ring = blocking::SharedRing::new(&reactor.attach(config()).unwrap()).unwrap();
    let server = blocking::Server::start(&ring, &address(), 1, |_| Ok(Reply::default())).unwrap();
    assert_eq!([reactor.shutdown(PATIENCE), server.wait()], [Ok(()), Ok(())]);
}

#[test]
fn a_shutdown_of_its_runtime_that_cuts_a_call_is_a_failure_of_a_server() {
    let reactor = Runtime::start(ContextConfig::default()).unwrap();
    let ring = blocking::SharedRing::new(&reactor.attach(config()).unwrap()).unwrap();
    let meeting = Arc::new(Barrier::new(2));
    let theirs = Arc::clone(&meeting);
    let handler = move |_| Ok((theirs.wait(), theirs.wait(), Reply::default()).2);
    let server = blocking::Server::start(&ring, &address(), 1, handler).unwrap();
    let (caller, to) = dial(server.addresses());
    let call = thread::spawn(move || caller.call(to, b"", None).is_err());
    meeting.wait();
    reactor.shutdown(MOMENT).unwrap_err();
    meeting.wait();
    assert_eq!(
        (server.wait().unwrap_err().kind(), call.join().unwrap()),
        (ErrorKind::Detached, true)
    );
}

#[test]
fn an_answer_needs_no_task() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let mut requests = server.ring.serve(&server.address).await.unwrap();
        let calls = call_many(&caller.channel_to(&server), 1);
        let Ok(Event::Request(request)) = requests.next().await.unwrap().result else {
            panic!("no request")
        };
        assert_eq!(
            server.ring.answer(Op::nop()).unwrap_err().error.kind(),
            ErrorKind::InvalidInput
        );
        server.ring.answer(Op::reply(request)).unwrap();
        assert_eq!(calls.join_all().await, [Ok(())]);
    });
}
