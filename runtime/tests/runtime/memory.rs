//! The budget is fixed at start-up, and nothing grows afterwards.

use crate::echo::{Echo, config};
use crate::process::{heap_bytes, resident_bytes};
use crate::support::{
    Bytes, Expect, Holdings, KIB, Link, MAX_MESSAGE, MIB, Net, PAGE, Place, Setup, Side,
};
use std::iter::from_fn;
use std::thread;
use verbring::{Bulk, Client, Config, Context, ContextConfig, ErrorKind, Mode, Op, Rights};

tests! {
    a_slice_may_have_two_gibibytes_and_no_more,
    too_large_and_exhausted_are_different_errors,
    smallest_pool_has_room_for_a_message_while_it_listens,
    replies_have_room_when_requests_have_none,
    threads_share_a_pool_without_overlap,
    footprint_is_what_a_client_takes,
    small_client_takes_only_the_pages_that_it_uses,
    budget_bounds_the_clients_of_a_context,
    huge_pages_fall_back_visibly,
    mutual_flood_at_the_smallest_pool_ends_with_flat_memory,
    connections_leave_nothing_behind,
    clients_leave_nothing_behind,
}

fn embedded(config: Config) -> Client {
    Client::attach(Mode::Embedded, config).unwrap()
}

fn too_large_and_exhausted_are_different_errors() {
    let mut config = config();
    (config.max_message, config.send_bytes) = (MIB, 3 * MIB);
    let client = embedded(config);
    let (pool, limit) = (client.pool(), 2 * MIB);
    for len in [limit + 1, usize::MAX] {
        assert_eq!(pool.alloc(len).unwrap_err().kind(), ErrorKind::TooLarge);
    }
    for len in [0, 1, PAGE - 1, PAGE, PAGE + 1, limit - 1, limit] {
        let buf = pool.alloc(len).unwrap();
        assert_eq!((buf.len(), buf.as_ptr().addr() % PAGE), (len, 0));
        assert_eq!(pool.alloc(limit).unwrap_err().kind(), ErrorKind::Exhausted);
    }
    assert_eq!(&pool.copy(b"bytes").unwrap()[..], b"bytes");
    assert_eq!(pool.in_use(), 0);
}

fn small_client_takes_only_the_pages_that_it_uses() {
    let (before, config) = (resident_bytes(), Config::small());
    let [client, server] = [(); 2].map(|()| Client::attach(Mode::Thread, config.clone()).unwrap());
    let mut echo = Echo::new(Link::Shm, &client, &server, crate::echo::BLOCKING);
    echo.call(64);
    let taken = resident_bytes().saturating_sub(before);
    assert!(taken < 8 * MIB, "two small clients took {taken} bytes");
    assert_eq!(config.max_message, Config::default().max_message);
    echo.call(config.max_message);
}

fn smallest_pool_has_room_for_a_message_while_it_listens() {
    Net::run(Setup::new(Link::Shm, Place::Embedded), |net| {
        let end = net.end_with(|config| (config.max_message, config.send_bytes) = (MIB, 2 * MIB));
        end.listen();
        end.alloc(MIB);
    });
}

fn replies_have_room_when_requests_have_none() {
    let client = embedded(config());
    let requests: Vec<_> = from_fn(|| client.pool().alloc(PAGE).ok()).collect();
    assert!(requests.len() * PAGE >= client.config().send_bytes - MAX_MESSAGE);
    client.pool().alloc_reply(MAX_MESSAGE).unwrap();
}

fn threads_share_a_pool_without_overlap() {
    let client = embedded(config());
    let churn = |seed: usize| {
        let mut held = std::collections::VecDeque::new();
        for nth in 0..2000 {
            let bytes =
                Bytes::new([1, 3 * PAGE, 70 * PAGE, 33 * PAGE][(nth + seed) % 4], seed + nth);
            if let Ok(mut buf) = client.pool().alloc(bytes.len) {
                bytes.fill(&mut buf);
                held.push_back((bytes, buf));
            }
            if held.len() > 3 {
                let (bytes, buf) = held.pop_front().unwrap();
                bytes.check(&buf);
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || churn(seed)))));
    assert_eq!(client.pool().in_use(), 0);
}

fn footprint_is_what_a_client_takes() {
    let (config, before) = (Config::default(), resident_bytes());
    let client = embedded(config.clone());
    let taken = resident_bytes() - before;
    assert!(taken >= config.send_bytes + config.receive_bytes, "{taken} bytes are resident");
    assert!(taken <= config.footprint() + 2 * MIB, "{taken} of {}", config.footprint());
    drop(client);
}

fn budget_bounds_the_clients_of_a_context() {
    let mut settings = ContextConfig::default();
    settings.memory = Some(2 * config().footprint());
    let mut context = Context::new(settings.clone()).unwrap();
    let (first, _second) = (context.attach(config()).unwrap(), context.attach(config()).unwrap());
    assert_eq!(context.attach(config()).err().unwrap().kind(), ErrorKind::LimitReached);
    drop(first);
    (0..5).for_each(|_| drop(context.attach(config()).unwrap()));
    (settings.memory, settings.unpinned) = (Some(config().footprint()), true);
    let runtime = verbring::Runtime::start(settings).unwrap();
    (0..5).for_each(|_| drop(runtime.attach(config()).unwrap()));
}

fn huge_pages_fall_back_visibly() {
    let count = |name: &str| {
        let info = std::fs::read_to_string("/proc/meminfo").unwrap();
        let line = info.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("0");
        line.trim().parse::<usize>().unwrap()
    };
    let mut config = config();
    config.huge_pages = true;
    let free = count("HugePages_Free:");
    let mut echo = Echo::attach(Link::Shm, &Mode::Embedded, &config);
    assert_eq!(echo.client.pool().has_huge_pages(), count("HugePages_Free:") < free);
    echo.call(MAX_MESSAGE);
}

/// Each side calls with all that it can allocate, and answers as room allows.
fn flood(sides: [&Side<'_>; 2], calls: usize) {
    let bytes = Bytes::new(MAX_MESSAGE, 0);
    let bodies = sides.map(|side| side.buf(bytes).share());
    let call =
        |nth: usize| sides[nth % 2].submit(sides[nth % 2].call().body(bodies[nth % 2].clone()));
    let mut open: Vec<_> = (0..2 * calls).map(|nth| (sides[nth % 2], call(nth))).collect();
    let mut unanswered = [None, None];
    sides[0].net.until("the flood has drained", || {
        for (side, waiting) in sides.into_iter().zip(&mut unanswered) {
            // The request's own buffer is held until there is room for the reply.
            *waiting = waiting.take().or_else(|| side.try_next(side.inbox));
            if let (Some(arrived), Ok(mut reply)) =
                (&waiting, side.client.pool().alloc_reply(bytes.len))
            {
                reply.copy_from_slice(arrived.body.as_ref().unwrap());
                open.push((side, side.submit(Op::reply(arrived.request()).body(reply))));
                *waiting = None;
            }
        }
        open.retain(|&(side, ticket)| match side.try_next(ticket) {
            Some(reply) if reply.body.is_some() => reply.carrying(bytes).more,
            Some(replied) => replied.done().more,
            None => true,
        });
        open.is_empty()
    });
}

fn each_path(test: fn(&Net)) {
    let shm = Setup::new(Link::Shm, Place::Embedded);
    for setup in [shm, Setup { bulk: Bulk::Fragments, ..shm }, Setup { link: Link::Tcp, ..shm }] {
        Net::run(setup, test);
    }
}

fn mutual_flood_at_the_smallest_pool_ends_with_flat_memory() {
    each_path(|net| {
        let (a, b) = net.pair_with(|config| {
            (config.send_bytes, config.receive_bytes) = (2 * MAX_MESSAGE, 2 * MAX_MESSAGE);
            config.small_buffers = 2;
        });
        flood([&a, &b], 4);
        let before = resident_bytes();
        (0..3).for_each(|_| flood([&a, &b], 30));
        let grown = resident_bytes().saturating_sub(before);
        assert!(grown < MAX_MESSAGE / 2, "resident memory grew by {grown} bytes");
    });
}

fn connections_leave_nothing_behind() {
    each_path(|net| {
        let (a, b) = net.pair();
        let listener = b.listen();
        let cycle = |nth: usize| {
            let (dialled, accepted) = a.connect(&b, &listener);
            let (a, b) = (a.on(dialled), b.on(accepted));
            a.exchange(&b, 20 * KIB, 20 * KIB);
            let _region = b.expose(&a, Bytes::new(8, 0), Rights::ALL);
            if nth.is_multiple_of(2) {
                a.run(Op::close(dialled)).done();
            } else {
                let call = a.submit(a.call().body(a.alloc(20 * KIB)));
                b.receive().request();
                a.fails(Op::close(dialled).timeout(std::time::Duration::ZERO), ErrorKind::TimedOut);
                a.finish(call);
            }
            b.receive().disconnected();
        };
        let fds = Holdings::now().fds;
        let heap_after = |cycles| {
            (0..cycles).for_each(cycle);
            net.until("the fds are closed", || Holdings::now().fds <= fds);
            heap_bytes()
        };
        let (before, _) = (heap_after(40), heap_after(400));
        // The control thread frees a link's buffers a moment after it closes the fd.
        net.until("the heap is as it was", || heap_bytes() < before + 400 * 8);
    });
}

fn clients_leave_nothing_behind() {
    let come_and_go = || {
        for (link, mode) in [(Link::Shm, Mode::Thread), (Link::Tcp, Mode::Embedded)] {
            let mut echo = Echo::attach(link, &mode, &config());
            echo.call(20 * KIB);
            let body = echo.client.pool().alloc(20 * KIB).unwrap();
            echo.client.submit(Op::call(echo.connection).body(body)).unwrap();
        }
    };
    let holdings = Holdings::now();
    let heap_after = |cycles| {
        (0..cycles).for_each(|_| come_and_go());
        holdings.await_return();
        heap_bytes()
    };
    let (before, after) = (heap_after(1), heap_after(20));
    assert!(after < before + KIB, "the heap grew from {before} to {after} bytes");
}

fn a_slice_may_have_two_gibibytes_and_no_more() {
    let client = verbring::Client::attach(verbring::Mode::Embedded, verbring::Config::small());
    let (mut ring, file) = (client.unwrap().ring().unwrap(), tempfile::tempfile().unwrap());
    file.set_len(3 << 30).unwrap();
    ring.submit(Op::add_file(std::os::fd::AsFd::as_fd(&file))).unwrap();
    let Ok(verbring::Event::MemoryAdded(memory)) = ring.wait().unwrap().result else { panic!() };
    assert_eq!(memory.slice(1, (2 << 30) + 1).unwrap_err().kind(), ErrorKind::TooLarge);
    let (slice, rights) = (memory.slice(1 << 30, 2 << 30).unwrap(), verbring::Rights::READ);
    ring.submit(Op::expose_memory(verbring::Connection::LOCAL, slice, rights)).unwrap();
    let Ok(verbring::Event::Exposed(region)) = ring.wait().unwrap().result else { panic!() };
    assert_eq!(region.size(), 2 << 30);
}
