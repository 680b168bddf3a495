//! Things that go away while work is in flight.

use crate::order::{REGION_LEN, Verb, region_bytes};
use crate::peer::{Line, Peer, role};
use crate::support::{Expect, KIB, MOMENT, Net, PATIENCE, SMALL};
use std::any::Any;
use std::sync::mpsc;
use verbring::{Client, ContextConfig, ErrorKind, Event, Mode, Op, Outcome, Rights, Ring, Runtime};

pub fn a_region_is_revoked_under_load(net: &Net) {
    let (peer, end) = (Peer::server(net, |_| ()), net.end_with(|config| config.send_bytes *= 2));
    let line = Line::open(&end, &peer.address);
    let bytes = region_bytes(0, REGION_LEN / 2);
    for revoke_after in 0..12 {
        let region = line.region();
        let access = |nth: usize| match nth % 2 {
            0 => (true, end.submit(Op::read(line.to, region, 0, end.alloc(bytes.len)))),
            _ => (false, end.submit(Op::write(line.to, region, 0, end.buf(bytes)))),
        };
        let mut accesses: Vec<_> = (0..revoke_after / 2).map(access).collect();
        let revoke = line.call(Verb::Revoke, 0, 0);
        accesses.extend((revoke_after..revoke_after + 5).map(access));
        end.finish(revoke).reply(0);
        end.refuses(Op::read(line.to, region, 0, end.alloc(8)), ErrorKind::UnknownRegion);
        for (is_read, ticket) in accesses {
            let done = end.finish(ticket);
            match &done.result {
                Ok(_) if is_read => bytes.check(&done.destination_buf()),
                Ok(_) => {}
                Err(error) => assert_eq!(error.kind(), ErrorKind::UnknownRegion, "{error}"),
            }
        }
        // The peer's every report checks that the revoked buffer is as it left it.
        line.echo(0, 0);
    }
    peer.finish();
}

pub fn either_side_is_dropped_under_load(net: &Net) {
    let drop_client = |mut peer: Peer| {
        assert!(peer.command(b'd').is_none());
        peer.finish();
    };
    let mut server = Peer::server(net, |_| ());
    drop_client(Peer::loader(net, &server.address, |_| ()));
    server.settle();
    let mut client = Peer::loader(net, &server.address, |_| ());
    drop_client(server);
    client.until("the server is missed", |report| report.lost + report.closed == 1);
    client.finish();
}

#[track_caller]
fn next(ring: &mut Ring) -> verbring::Completion {
    ring.wait_for(PATIENCE).expect("an operation completes")
}

fn connect(ring: &mut Ring, peer: &Peer) -> verbring::Connection {
    ring.submit(Op::connect(&peer.address)).unwrap();
    next(ring).connected().connection
}

pub fn handles_are_dropped_in_every_order(net: &Net) {
    let mut peer = Peer::server(net, |_| ());
    for mut order in 0..24 {
        let runtime = Runtime::start(ContextConfig::default()).unwrap();
        let client = runtime.attach(net.setup.config()).unwrap();
        let mut ring = client.ring().unwrap();
        let (to, echo) = (connect(&mut ring, &peer), Verb::Echo.of(100 * KIB, order));
        let call = |ring: &mut Ring| {
            let body = ring.pool().copy(&echo.bytes().to_vec()).unwrap();
            ring.submit(Op::call(to).header(&echo.header()).body(body)).unwrap();
        };
        call(&mut ring);
        let received = next(&mut ring).body.unwrap();
        ring.submit(Op::expose(to, client.pool().alloc(SMALL).unwrap(), Rights::ALL)).unwrap();
        let region = next(&mut ring).exposed();
        (0..4).for_each(|_| call(&mut ring));
        let mut handles: Vec<Box<dyn Any>> =
            vec![Box::new(runtime), Box::new(client), Box::new(ring), Box::new(region)];
        while !handles.is_empty() {
            let count = handles.len();
            drop(handles.remove(order % count));
            order /= count;
            echo.bytes().check(&received);
        }
    }
    peer.settle();
    peer.finish();
}

/// A connection is cut with a full queue, and a peer that returns nothing.
pub fn each_flushed_error_names_its_operation(net: &Net) {
    let (mut peer, end) = (Peer::server(net, |_| ()), net.end());
    let line = Line::open(&end, &peer.address);
    let size = |nth: usize| [SMALL, 30 * KIB, 100][nth % 3];
    peer.freeze();
    let calls: Vec<_> = (0..64).map(|nth| line.call(Verb::Echo, size(nth), nth)).collect();
    end.refuses(Op::call(line.to), ErrorKind::RingFull);
    end.fails(Op::close(line.to).timeout(MOMENT), ErrorKind::TimedOut);
    let mut outcomes = Vec::new();
    for (nth, call) in calls.into_iter().enumerate() {
        let done = end.finish(call);
        let error = done.result.as_ref().unwrap_err();
        assert_eq!((error.kind(), done.connection), (ErrorKind::Closed, line.to));
        outcomes.push(error.outcome());
        if error.outcome() == Outcome::NotSent || !done.sent.is_empty() {
            Verb::Echo.of(size(nth), nth).bytes().check(&done.sent_buf());
        }
    }
    outcomes.dedup();
    assert_eq!(outcomes, [Outcome::Unknown, Outcome::NotSent]);
    peer.thaw();
    peer.settle();
}

pub fn a_clean_close_logs_no_error(net: &Net) {
    let mut server = Peer::server(net, |_| ());
    for _ in 0..3 {
        Peer::loader(net, &server.address, |_| ()).finish();
    }
    let report = server.settle();
    assert_eq!((report.closed, report.lost, report.warnings), (3, 0, 0));
    let mut client = Peer::loader(net, &server.address, |_| ());
    server.finish();
    let report = client.until("the server is missed", |report| report.lost + report.closed == 1);
    assert_eq!((report.lost, report.warnings), (0, 0));
    client.finish();
}

/// The application's log is the one way to run its code on the reactor's thread.
/// Returns what hears of each panic.
fn panic_in_the_log(is_meant: fn(&str) -> bool) -> mpsc::Receiver<()> {
    let (tell, panicked) = mpsc::channel();
    let panics = move || -> std::io::Sink {
        if std::thread::current().name().is_some_and(is_meant) {
            _ = tell.send(());
            panic!("as the test intends");
        }
        std::io::sink()
    };
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(panics).init();
    panicked
}

pub fn a_pump_that_panics_fails_its_callers(net: &Net) {
    let killed = Peer::server(net, |_| ());
    let client = Client::attach(Mode::Embedded, role(&net.setup).config).unwrap();
    let ring = verbring::blocking::SharedRing::new(&client).unwrap();
    ring.connect(&killed.address).unwrap();
    let mut batch = ring.batch();
    batch.push(Op::receive()).unwrap();
    ring.run(Op::nop()).unwrap().done();
    let panicked = panic_in_the_log(|thread| thread == "verbring-pump");
    killed.kill();
    panicked.recv_timeout(PATIENCE).unwrap();
    batch.wait().remove(0).failed(ErrorKind::Detached, Outcome::Unknown);
}

pub fn a_control_thread_that_panics_detaches_its_clients(net: &Net) {
    let (runtime, setup) = (Runtime::start(ContextConfig::default()).unwrap(), net.setup);
    let attach = |secret| {
        let mut config = role(&setup).config;
        config.secret = crate::support::secret(secret);
        runtime.attach(config).unwrap().ring().unwrap()
    };
    let (mut listener, mut stranger) = (attach("ours"), attach("theirs"));
    listener.submit(Op::listen(&setup.any_address(setup.host()))).unwrap();
    let Ok(Event::Listening(address)) = next(&mut listener).result else { panic!("no listen") };
    panic_in_the_log(|thread| thread == "verbring-ctl");
    stranger.submit(Op::connect(&address)).unwrap();
    next(&mut listener).failed(ErrorKind::Detached, Outcome::Unknown);
    let mut later = attach("ours");
    later.submit(Op::connect(&address)).unwrap();
    next(&mut later).failed(ErrorKind::Detached, Outcome::Unknown);
}

pub fn a_reactor_that_panics_fails_its_operations(net: &Net) {
    let [mut spared, killed] = [(); 2].map(|()| Peer::server(net, |_| ()));
    let mut ring = Client::attach(Mode::Thread, role(&net.setup).config).unwrap().ring().unwrap();
    let [to, _] = [&spared, &killed].map(|peer| connect(&mut ring, peer));
    ring.submit(Op::call(to).header(&Verb::Hold.header())).unwrap();
    ring.submit(Op::call(to).header(&Verb::Echo.header())).unwrap();
    assert!(matches!(next(&mut ring).result, Ok(Event::Reply(0))));
    panic_in_the_log(|thread| thread.ends_with(|last: char| last.is_ascii_digit()));
    killed.kill();
    ring.wait().unwrap().failed(ErrorKind::Detached, Outcome::Unknown);
    assert_eq!(ring.submit(Op::nop()).unwrap_err().error.kind(), ErrorKind::Detached);
    spared.settle();
}
