//! Sleepers are woken with no timer to rescue them, and spinners share a core.

use crate::echo::{BLOCKING, Echo, POLLING, config};
use crate::support::{Expect, Link, MOMENT, PATIENCE};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, clock_gettime};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};
use verbring::{
    Client, Connection, Context, ContextConfig, ErrorKind, Idle, Mode, Op, Part, Rights, Ring,
    allowed_cpus, pin_to_cpu,
};

tests! {
    calls_pass_with_pauses_around_the_sleep_threshold,
    dropped_buffer_wakes_a_reactor_that_waits_for_room,
    allocation_behind_a_dropped_ring_wakes_its_own,
    region_of_a_dropped_ring_wakes_the_allocation_behind_it,
    waiting_on_nothing_fails,
    sleeper_keeps_its_timer_when_another_ring_polls,
    busy_context_hears_of_its_sockets_after_an_attach,
    loop_that_polls_only_when_it_cannot_arm_hears_of_timers_and_sockets,
    context_that_is_armed_has_left_nothing_in_its_sockets,
    idle_reactor_sleeps,
    four_spinners_share_one_core,
}

/// Sleeping would overshoot the moments that matter.
fn dawdle(time: Duration) {
    let started = Instant::now();
    while started.elapsed() < time {}
}

/// Makes calls to a server on a thread of its own, with a pause before each call and each reply.
fn call_across_threads(echo: &mut Echo, calls: u32, pause: fn(u32) -> Duration) {
    let Echo { client, server, connection, .. } = echo;
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut answered = 0;
            while answered < calls {
                let completion = server.wait().unwrap();
                if completion.more {
                    dawdle(pause(answered * 7));
                    server.submit(Op::reply(completion.request())).unwrap();
                } else {
                    completion.done();
                    answered += 1;
                }
            }
        });
        for call in 0..calls {
            dawdle(pause(call));
            client.submit(Op::call(*connection)).unwrap();
            client.wait().unwrap().reply(0);
        }
    });
}

fn calls_pass_with_pauses_around_the_sleep_threshold() {
    // The default policy sleeps after at most 4 ms, and the other at once.
    let around_threshold: fn(u32) -> Duration =
        |nth| Duration::from_micros(3940 + u64::from(nth % 150));
    let brief: fn(u32) -> Duration = |nth| Duration::from_nanos(u64::from(nth % 199) * 100);
    for (idle, calls, pause) in
        [(Idle::Adaptive, 150, around_threshold), (Idle::Sleep, 3000, brief)]
    {
        for (link, mode) in [Link::Shm, Link::Tcp]
            .into_iter()
            .flat_map(|link| [(link, Mode::Thread), (link, Mode::Embedded)])
        {
            let mut config = config();
            config.idle = idle;
            call_across_threads(&mut Echo::attach(link, &mode, &config), calls, pause);
        }
    }
}

fn dropped_buffer_wakes_a_reactor_that_waits_for_room() {
    let mut config = config();
    config.receive_bytes = 2 * config.max_message;
    let mut echo = Echo::attach(Link::Shm, &Mode::Thread, &config);
    let body = echo.client.pool().alloc(config.max_message).unwrap().share();
    for _ in 0..2 {
        echo.client.submit(Op::send(echo.connection).body(body.clone())).unwrap();
    }
    let held = echo.at_server().message();
    assert!(echo.server.wait_for(MOMENT).is_none());
    thread::spawn(|| drop(held));
    echo.at_server().message();
}

/// The reactor may take the two rings' entries in either order, while the application sleeps.
fn allocation_behind_a_dropped_ring_wakes_its_own() {
    for takes_abandon_first in [false, true] {
        let mut context = Context::new(Default::default()).unwrap();
        let client = context.attach(config()).unwrap();
        let (mut ring, mut dropped) = (client.ring().unwrap(), client.ring().unwrap());
        let held = Vec::from_iter(std::iter::from_fn(|| client.pool().alloc(4096).ok()));
        let all = Op::alloc(4096 * held.len());
        dropped.submit(Op::alloc(1)).unwrap();
        drop((dropped, held));
        assert!(ring.arm());
        while takes_abandon_first && context.poll() {}
        ring.submit(all).unwrap();
        while context.poll() {}
        wakes_and_allocates(&mut ring, &mut context);
    }
}

/// The dropped ring has nothing to cancel: only the region keeps its slot.
fn region_of_a_dropped_ring_wakes_the_allocation_behind_it() {
    let mut context = Context::new(Default::default()).unwrap();
    let client = context.attach(config()).unwrap();
    let (mut ring, mut dropped) = (client.ring().unwrap(), client.ring().unwrap());
    let mut held = Vec::from_iter(std::iter::from_fn(|| client.pool().alloc(4096).ok()));
    let all = Op::alloc(4096 * held.len());
    dropped.submit(Op::expose(Connection::LOCAL, held.remove(0), Rights::ALL)).unwrap();
    while context.poll() {}
    let region = dropped.complete().unwrap();
    drop((dropped, held));
    ring.submit(all).unwrap();
    while context.poll() {}
    assert!(ring.arm());
    drop(region);
    while context.poll() {}
    wakes_and_allocates(&mut ring, &mut context);
}

fn wakes_and_allocates(ring: &mut Ring, context: &mut Context) {
    let mut fds = [PollFd::from_borrowed_fd(ring.as_fd(), PollFlags::IN)];
    assert_eq!(poll(&mut fds, Some(&Default::default())), Ok(1), "the ring sleeps on");
    assert!(ring.complete().is_none());
    while context.poll() {}
    ring.complete().unwrap().done();
}

fn waiting_on_nothing_fails() {
    let mut ring = Client::attach(Mode::Thread, config()).unwrap().ring().unwrap();
    assert_eq!(ring.wait().unwrap_err().kind(), ErrorKind::InvalidInput);
    let started = Instant::now();
    assert!(ring.wait_for(MOMENT).is_none());
    assert!(started.elapsed() >= MOMENT);
}

fn sleeper_keeps_its_timer_when_another_ring_polls() {
    let client = Client::attach(Mode::Embedded, config()).unwrap();
    let [mut sleeper, mut poller] = [(); 2].map(|()| client.ring().unwrap());
    // A deadline that is cancelled still makes the timer fire, with nothing to do.
    sleeper.submit(Op::receive().user_data(1).timeout(10 * MOMENT)).unwrap();
    sleeper.submit(Op::cancel(1)).unwrap();
    (0..2).for_each(|_| drop(sleeper.wait().unwrap()));
    sleeper.submit(Op::receive().timeout(30 * MOMENT)).unwrap();
    while !sleeper.arm() {}
    thread::sleep(15 * MOMENT);
    assert!(poller.complete().is_none());
    let mut fd = [PollFd::new(&sleeper, PollFlags::IN)];
    assert_eq!(poll(&mut fd, Some(&PATIENCE.try_into().unwrap())), Ok(1));
    assert_eq!(sleeper.wait().unwrap().result.unwrap_err().kind(), ErrorKind::TimedOut);
}

/// What the process spends on `work`: unlike the time that passes, other programs do not add to it.
fn processor_time(work: impl FnOnce()) -> Duration {
    let spent = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let before = spent();
    work();
    spent() - before
}

fn busy_context_hears_of_its_sockets_after_an_attach() {
    let mut busy = ContextConfig::default();
    busy.idle = Idle::Busy;
    let mut context = Context::new(busy).unwrap();
    let (server, client) = (context.attach(config()), Client::attach(Mode::Thread, config()));
    let mut echo = thread::scope(|scope| {
        let dial =
            scope.spawn(|| Echo::new(Link::Tcp, &client.unwrap(), &server.unwrap(), BLOCKING));
        while !dial.is_finished() {
            context.poll();
        }
        dial.join().unwrap()
    });
    // Until it leaves its sockets to the control thread, whose word then comes just before the attach.
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(250) {
        context.poll();
    }
    echo.on_client(Op::send(echo.connection)).done();
    thread::sleep(MOMENT);
    let _second = context.attach(config()).unwrap();
    while echo.server.complete().is_none() {
        assert!(started.elapsed() < PATIENCE, "the message is never read");
        context.poll();
    }
}

fn loop_that_polls_only_when_it_cannot_arm_hears_of_timers_and_sockets() {
    let next = |ring: &mut Ring| {
        for _ in 0..1000 {
            if !ring.arm() {
                let Some(completion) = ring.complete() else { continue };
                return completion;
            }
            let mut fds = [PollFd::from_borrowed_fd(ring.as_fd(), PollFlags::IN)];
            assert_eq!(poll(&mut fds, Some(&PATIENCE.try_into().unwrap())), Ok(1));
        }
        panic!("it spins");
    };
    let attach = |mode| Client::attach(mode, config()).unwrap();
    let (client, server) = (attach(Mode::Thread), attach(Mode::Embedded));
    let mut echo = Echo::new(Link::Tcp, &client, &server, POLLING);
    echo.server.submit(Op::receive_from(echo.accepted).timeout(MOMENT)).unwrap();
    assert_eq!(next(&mut echo.server).result.unwrap_err().kind(), ErrorKind::TimedOut);
    while !echo.server.arm() {}
    echo.client.submit(Op::send(echo.connection)).unwrap();
    next(&mut echo.server).message();
}

/// An edge-triggered loop would not hear of it again.
fn context_that_is_armed_has_left_nothing_in_its_sockets() {
    const PARTS: usize = 32;
    let mut contexts = [(); 2].map(|()| Context::new(Default::default()).unwrap());
    let [client, server] = contexts.each_mut().map(|it| it.attach(config()).unwrap());
    let mut echo = thread::scope(|scope| {
        let dial = scope.spawn(|| Echo::new(Link::Tcp, &client, &server, BLOCKING));
        while !dial.is_finished() {
            contexts.iter_mut().for_each(|it| _ = it.poll());
        }
        dial.join().unwrap()
    });
    let ([ours, theirs], started, mut readable) = (&mut contexts, Instant::now(), 0);
    for _ in 0..50 {
        let parts =
            Vec::from_iter((0..PARTS).map(|_| Part::from(client.pool().alloc(4096).unwrap())));
        echo.client.submit(Op::call(echo.connection).destination(parts)).unwrap();
        while echo.client.complete().is_none() {
            while theirs.poll() {}
            if let Some(call) = echo.server.complete().filter(|it| it.more) {
                let body = server.pool().alloc(4096 * PARTS).unwrap();
                echo.server.submit(Op::reply(call.request()).body(body)).unwrap();
            }
            while !ours.arm() {
                ours.poll();
            }
            let mut fds = [PollFd::from_borrowed_fd(ours.as_fd(), PollFlags::IN)];
            readable += poll(&mut fds, Some(&Default::default())).unwrap() as u128;
        }
    }
    // Its timer fires four times a second.
    assert!(readable <= 5 + started.elapsed().as_millis() / 250, "{readable} times");
}

fn idle_reactor_sleeps() {
    for link in [Link::Shm, Link::Tcp] {
        let mut echo = Echo::attach(link, &Mode::Thread, &config());
        echo.call(64);
        let spent = processor_time(|| assert!(echo.server.wait_for(10 * MOMENT).is_none()));
        assert!(spent < MOMENT, "{spent:?} were spent on nothing");
        assert!(echo.server.client().stats().unwrap().reactors[0].sleeps > 0);
    }
}

fn four_spinners_share_one_core() {
    const CALLS: u32 = 2000;
    let pinned = thread::spawn(|| {
        let mut config = config();
        let cpu = allowed_cpus()[0];
        config.cpu = Some(cpu);
        let mut echo = Echo::attach(Link::Shm, &Mode::Thread, &config);
        pin_to_cpu(cpu).unwrap();
        processor_time(|| call_across_threads(&mut echo, CALLS, |_| Duration::ZERO)) / CALLS
    });
    // A call changes threads six times: if each spun out its slice, or even its quiet spell, a
    // call would burn several milliseconds.
    let each = pinned.join().unwrap();
    assert!(each < Duration::from_millis(1), "each call burnt {each:?}");
}
