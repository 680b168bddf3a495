//! Clients that die or freeze, and a daemon that does.

use crate::load::{Bystander, Echo};
use crate::support::*;
use rustix::process::Signal;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::thread;
use std::time::Duration;
use verbring::{Client, DaemonConfig, ErrorKind, Event, Mode, Op, Ring};

/// Goes through all that a client does, and then keeps calling.
fn live(socket: &Path, transport: &str) -> ! {
    println!("started");
    let mut ring = attach(socket, small()).unwrap().ring().unwrap();
    println!("attached");
    run(&mut ring, Op::add_memory(sealed_memfd(4096).as_fd())).unwrap();
    let address = if transport == "shm" { fresh_address() } else { "tcp://127.0.0.1:0".into() };
    let mut echo = Echo::on(ring, &address);
    println!("calling");
    loop {
        echo.round();
        echo.ring.client().stats().unwrap();
    }
}

/// Leaves a child with a copy of every fd, until the test closes its standard input.
fn fork_a_survivor() {
    // SAFETY: the child makes only system calls.
    unsafe {
        // Unlike `fork`, a bare `clone` runs no handler that would take the sockets away.
        if libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) == 0 {
            libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
    println!("forked");
}

#[test]
fn a_thousand_kills_leave_nothing_behind() {
    if let Some((socket, transport)) = role() {
        live(&socket, &transport);
    }
    let daemon = Daemon::start("");
    let (bystander, mut random) = (Bystander::start(&daemon), fastrand::Rng::with_seed(1));
    for round in 0..1000 {
        let mut victim = Process::again(&daemon.socket, ["shm", "tcp"][round % 2]);
        victim.await_line(["started", "attached", "calling"][round % 3]);
        thread::sleep(Duration::from_micros(random.u64(..3000)));
        victim.signal(Signal::KILL);
        assert_eq!(victim.child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
    bystander.finish(&daemon);
}

#[test]
fn frozen_clients_hold_nobody_up_and_go_on_when_thawed() {
    if let Some((socket, transport)) = role() {
        live(&socket, &transport);
    }
    let daemon = Daemon::start("");
    let bystander = Bystander::start(&daemon);
    for transport in ["shm", "tcp"] {
        let mut victim = Process::again(&daemon.socket, transport);
        victim.await_line("calling");
        let process = Some(victim.child.id());
        let submitted =
            || daemon.clients().iter().find(|one| one.process == process).unwrap().submitted;
        for _ in 0..5 {
            victim.signal(Signal::STOP);
            bystander.await_progress();
            assert_works(&daemon.attach(small()).unwrap());
            let frozen_at = submitted();
            victim.signal(Signal::CONT);
            wait_for(submitted, |&now| now > frozen_at + 8);
        }
        victim.signal(Signal::STOP);
    }
    bystander.finish(&daemon);
}

#[test]
fn a_client_that_stops_reading_completions_loses_none() {
    const MESSAGES: u64 = 1000;
    let daemon = Daemon::start("");
    let (bystander, address) = (Bystander::start(&daemon), fresh_address());
    let mut deaf = Echo::start(&daemon.socket, &address).ring;
    let mut sender = daemon.attach(small()).unwrap().ring().unwrap();
    sender.submit(Op::connect(&address)).unwrap();
    let incoming = next(&mut deaf).connection;
    run(&mut deaf, Op::accept(incoming)).unwrap();
    let connection = next(&mut sender).connection;
    let flood = thread::spawn(move || {
        for nth in 0..MESSAGES {
            run(&mut sender, Op::send(connection).header(&nth.to_le_bytes())).unwrap();
        }
        sender
    });
    let is_backed_up = |client: &verbring::ClientStats| {
        client.connections.iter().any(|one| one.handle == incoming.to_bits() && one.parked > 0)
    };
    wait_for(|| daemon.clients(), |clients| clients.iter().any(is_backed_up));
    bystander.await_progress();
    (0..MESSAGES).for_each(|nth| assert_eq!(*next(&mut deaf).header, nth.to_le_bytes()));
    drop((flood.join().unwrap(), deaf));
    bystander.finish(&daemon);
}

#[test]
fn a_forked_child_does_not_hide_a_clients_death() {
    if let Some((socket, address)) = role() {
        let _echo = Echo::start(&socket, &address);
        fork_a_survivor();
        loop {
            thread::park();
        }
    }
    let daemon = Daemon::start("");
    let (bystander, address) = (Bystander::start(&daemon), fresh_address());
    let mut parent = Process::again(&daemon.socket, &address);
    parent.await_line("forked");
    let mut to_survivor = parent.child.stdin.take().unwrap();
    drop(parent);
    bystander.finish(&daemon);
    Echo::start(&daemon.socket, &address).round();
    to_survivor.write_all(b".").expect("the child lived throughout");
}

/// Kills a daemon under a ring that only polls and one that sleeps, and attaches to the next.
fn assert_death_is_noticed(socket: &Path, kill: impl FnOnce()) {
    let listening = || {
        let mut ring = attach(socket, small()).unwrap().ring().unwrap();
        ring.submit(Op::receive()).unwrap();
        assert!(matches!(run(&mut ring, Op::listen(&fresh_address())), Ok(Event::Listening(_))));
        ring
    };
    let (mut polling, mut sleeping) = (listening(), listening());
    let assert_detached = |ring: &mut Ring, take: fn(&mut Ring) -> verbring::Completion| {
        (0..2).for_each(|_| assert_refused(take(ring).result, ErrorKind::Detached, "attach again"));
        assert!(ring.complete().is_none() && ring.in_flight() == 0);
        assert_refused(run(ring, Op::nop()), ErrorKind::Detached, "attach again");
    };
    assert!(sleeping.arm());
    kill();
    assert_detached(&mut polling, |ring| wait_for(|| ring.complete(), Option::is_some).unwrap());
    let mut fd = [rustix::event::PollFd::new(&sleeping, rustix::event::PollFlags::IN)];
    assert_eq!(rustix::event::poll(&mut fd, Some(&DEADLINE.try_into().unwrap())), Ok(1));
    assert_detached(&mut sleeping, next);
}

#[test]
fn the_daemons_death_fails_every_operation_and_clients_attach_again() {
    let mut daemon = Daemon::start("");
    assert_death_is_noticed(&daemon.socket, || daemon.process.signal(Signal::KILL));
    daemon.process.end();
    assert_refused(daemon.attach(small()), ErrorKind::Refused, "no daemon");
    let _heir = Daemon::start_at(&daemon.socket, "");
    Echo::start(&daemon.socket, &fresh_address()).round();
}

#[test]
fn a_forked_child_does_not_hide_the_daemons_death() {
    if let Some((socket, _)) = role() {
        let _daemon = verbring::Daemon::start(DaemonConfig::new(socket)).unwrap();
        println!("listening");
        std::io::stdin().read_exact(&mut [0]).unwrap();
        fork_a_survivor();
        loop {
            thread::park();
        }
    }
    let (_directory, socket) = fresh_socket();
    let mut daemon = Process::again(&socket, "");
    daemon.await_line("listening");
    let mut input = daemon.child.stdin.take().unwrap();
    assert_death_is_noticed(&socket, || {
        input.write_all(b".").unwrap();
        daemon.await_line("forked");
        drop(daemon);
    });
    input.write_all(b".").expect("the child lived throughout");
}

#[test]
fn sigterm_lets_calls_finish_both_ways() {
    let mut daemon = Daemon::start("--drain 2min");
    let mut server = Client::attach(Mode::Thread, small()).unwrap().ring().unwrap();
    let (mut ring, address) = (daemon.attach(small()).unwrap().ring().unwrap(), fresh_address());
    run(&mut ring, Op::listen(&address)).unwrap();
    server.submit(Op::connect(&address)).unwrap();
    let connection = next(&mut ring).connection;
    run(&mut ring, Op::accept(connection)).unwrap();
    let dialled = next(&mut server).connection;
    server.submit(Op::call(dialled)).unwrap();
    let Ok(Event::Request(delivered)) = run(&mut ring, Op::receive()) else { panic!("no request") };
    ring.submit(Op::call(connection)).unwrap();
    let Ok(Event::Request(request)) = run(&mut server, Op::receive()) else { panic!("no request") };
    daemon.process.signal(Signal::TERM);
    // The listen is the first to end.
    assert_refused(next(&mut ring).result, ErrorKind::Cancelled, "");
    assert_refused(daemon.attach(small()), ErrorKind::Detached, "stopping");
    server.submit(Op::reply(request).header(b"late")).unwrap();
    let reply = next(&mut ring);
    assert!(reply.result.is_ok() && *reply.header == *b"late", "{reply:?}");
    run(&mut ring, Op::reply(delivered)).unwrap();
    assert!(
        std::iter::repeat_with(|| next(&mut server).result.unwrap())
            .any(|it| matches!(it, Event::Reply(0)))
    );
    assert!(daemon.process.end().success() && !daemon.socket.exists());
}

#[test]
fn an_owner_of_pool_bytes_outlives_the_daemons_use_of_them() {
    struct Owner(verbring::Buf, std::sync::mpsc::Sender<()>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.send(()).unwrap();
        }
    }
    let (daemon, (drops, dropped)) = (Daemon::start(""), std::sync::mpsc::channel());
    let mut echo = Echo::start(&daemon.socket, &fresh_address());
    let owner = Owner(echo.ring.pool().alloc(MAX_MESSAGE).unwrap(), drops);
    daemon.process.signal(Signal::STOP);
    daemon.await_standstill();
    echo.ring.submit(Op::call(echo.caller).body(verbring::HeapBuf::read_only(owner))).unwrap();
    let leaving = thread::spawn(move || drop(echo));
    assert!(dropped.recv_timeout(Duration::from_millis(200)).is_err());
    daemon.process.signal(Signal::CONT);
    dropped.recv_timeout(DEADLINE).unwrap();
    leaving.join().unwrap();
}
