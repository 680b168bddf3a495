//! Many peers at once.

use crate::echo::{self, Echo};
use crate::support::{Bytes, Expect, Link, Net, PATIENCE, Place, Setup, Side, unique_name};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};
use verbring::{Completion, Config, Connection, Event, Mode, Op, Rights, Ring};

tests! {
    fetch_add_from_everywhere_loses_no_count,
    connect_storm_leaves_an_old_connection_served,
    keepalives_of_many_connections_leave_over_many_polls,
    one_poll_takes_back_all_the_buffers_that_were_dropped,
    embedded_server_takes_a_flood_from_its_links_a_part_at_a_time,
    reply_behind_a_flood_is_read_before_its_call_times_out,
}

fn fetch_add_from_everywhere_loses_no_count() {
    const BATCH: u64 = 20;
    const ROUNDS: u64 = 100;
    Net::run(Setup::new(Link::Shm, Place::Thread), |net| {
        let owner = Side::new(net.end(), Connection::LOCAL);
        let region = owner.expose(&owner, Bytes::new(8, 0), Rights::ATOMIC);
        let (mut adders, mut regions) =
            (vec![(owner.end.clone(), Connection::LOCAL, region.handle())], vec![]);
        for address in [format!("shm://{}", unique_name()), "tcp://127.0.0.1:0".into()] {
            let peer = net.end();
            let (dialled, accepted) =
                peer.connect(&owner, &owner.listen_with(Op::listen(&address)));
            let peer = Side::new(peer, dialled);
            let again = owner
                .on(accepted)
                .announce(&peer, Op::expose_again(accepted, &region, Rights::ATOMIC));
            adders.push((peer.end, dialled, again.handle()));
            regions.push(again);
        }

        let (word, is_over) = (region.atomic(0).unwrap(), AtomicBool::new(false));
        word.store(0, SeqCst);
        let mut seen = std::collections::HashSet::new();
        let own_adds = thread::scope(|scope| {
            let owner_thread = scope.spawn(|| {
                let mut adds = 0;
                while !is_over.load(SeqCst) && adds < 1 << 26 {
                    word.fetch_add(1, SeqCst);
                    adds += 1;
                }
                adds
            });
            for _ in 0..ROUNDS {
                let batch = adders.iter().cycle().take(3 * BATCH as usize);
                let adds: Vec<_> = batch
                    .map(|(end, connection, handle)| {
                        (end, end.submit(Op::fetch_add(*connection, *handle, 0, 1)))
                    })
                    .collect();
                seen.extend(adds.into_iter().map(|(end, add)| end.finish(add).value()));
            }
            is_over.store(true, SeqCst);
            owner_thread.join().unwrap()
        });
        assert_eq!(seen.len() as u64, 3 * BATCH * ROUNDS, "two adds saw the same word");
        assert_eq!(word.load(SeqCst), own_adds + 3 * BATCH * ROUNDS);
    });
}

fn fd_table_size() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("FDSize:")).unwrap().trim().parse().unwrap()
}

fn connect_storm_leaves_an_old_connection_served() {
    const STORM: usize = 500;
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    for link in [Link::Shm, Link::Tcp] {
        Net::run(Setup::new(link, Place::Thread), |net| {
            let roomy = |config: &mut verbring::Config| {
                (config.max_connections, config.ring_depth) = (STORM + 1, 2 * STORM)
            };
            let (old, server) = Side::join(net.end(), net.end_with(roomy));
            let (crowd, doorman) = (net.end_with(roomy), server.sibling());
            let listener = doorman.listen();
            let own = server.start_receive(Op::receive_from(server.connection));
            let for_old = Side { inbox: own, ..server.on(server.connection) };

            let fd_table = fd_table_size();
            assert!(fd_table > STORM, "the fd table is sized at start-up, but has {fd_table}");
            let connects: Vec<_> =
                (0..STORM).map(|_| crowd.push(Op::connect(&listener.address))).collect();
            let (kept, abandoned): (Vec<_>, Vec<_>) =
                connects.chunks(2).map(|two| (two[0], two[1])).unzip();
            let mut to_abandon = abandoned.iter();
            // The old connection is served all through, and while every newcomer waits.
            while to_abandon.len() > 0 {
                to_abandon.by_ref().take(10).for_each(|&connect| drop(crowd.cancel(connect)));
                old.ping(&for_old);
            }
            net.until_completed(|| {
                while let Some(knock) = doorman.try_next(listener.ticket) {
                    doorman.submit(Op::accept(knock.incoming().connection));
                }
                kept.iter().all(|&connect| crowd.has(connect))
            });
            kept.iter().for_each(|&connect| drop(crowd.finish(connect).connected()));
            old.ping(&for_old);
            net.until("the abandoned are forgotten", || {
                server.stats().connections.len() == 1 + kept.len()
            });
        });
    }
}

/// Embedded rings for a client and a server, and `N` connections by the handles that each has for them.
fn joined_on_shm<const N: usize>(config: &Config) -> (Ring, Ring, [[Connection; 2]; N]) {
    let mut echo = Echo::attach(Link::Shm, &Mode::Embedded, config);
    let address = format!("shm://{}", unique_name());
    assert!(matches!(echo.on_server(Op::listen(&address)).result, Ok(Event::Listening(_))));
    let links = [(); N].map(|()| {
        echo.client.submit(Op::connect(&address)).unwrap();
        let accepted = echo.at_server().incoming().connection;
        echo.on_server(Op::accept(accepted)).connected();
        [echo.at_client().connected().connection, accepted]
    });
    (echo.client, echo.server, links)
}

fn reply_behind_a_flood_is_read_before_its_call_times_out() {
    const LINKS: usize = 16;
    const FLOOD: usize = 24 * LINKS;
    let mut config = echo::config();
    (config.max_connections, config.ring_depth) = (LINKS + 2, 2 * FLOOD);
    (config.small_buffers, config.credits) = (256 * LINKS, 128);
    let (mut client, mut server, [busy @ .., [_, callee]]) =
        joined_on_shm::<{ LINKS + 1 }>(&config);
    let flood = |client: &mut Ring| {
        (0..FLOOD).for_each(|nth| client.push(Op::send(busy[nth * LINKS / FLOOD][0])).unwrap());
        client.flush();
    };
    // Takes a flood's messages, and keeps the call's completion if that comes among them.
    let take = |client: &mut Ring, server: &mut Ring, call: &mut Option<Completion>| {
        let mut left = FLOOD;
        while left != 0 || client.in_flight() != 1 {
            client.complete().map(|it| it.done());
            match server.complete() {
                Some(next) if next.user_data == 1 => *call = Some(next),
                next => left -= next.iter().count(),
            }
        }
    };
    client.submit(Op::receive()).unwrap();
    // Several rounds, since a sweep would find the reply too.
    let (mut rounds, mut timeout) = (4, Duration::from_millis(40));
    while rounds != 0 {
        let started = Instant::now();
        server.submit(Op::call(callee).timeout(timeout).user_data(1)).unwrap();
        let request = client.wait().unwrap().request();
        // This earns the flood its credits, and leaves the callee's link to its hint.
        let mut call = None;
        for _ in 0..3 {
            thread::sleep(timeout / 8);
            flood(&mut client);
            take(&mut client, &mut server, &mut call);
        }
        call = call.or_else(|| server.complete());
        assert!(client.complete().is_none());
        client.submit(Op::reply(request)).unwrap();
        flood(&mut client);
        let is_timely = started.elapsed() < timeout;
        thread::sleep(timeout);
        take(&mut client, &mut server, &mut call);
        let call = call.unwrap_or_else(|| server.wait().unwrap());
        // A machine that is too slow for this timeout gets a longer one.
        if is_timely {
            call.reply(0);
        }
        (rounds, timeout) = if is_timely { (rounds - 1, timeout) } else { (rounds, 2 * timeout) };
    }
}

/// A body by reference is done once the server's reactor has taken it. Now and then housekeeping takes all.
fn embedded_server_takes_a_flood_from_its_links_a_part_at_a_time() {
    const LINKS: usize = 16;
    const FLOOD: usize = 32 * LINKS;
    let mut config = echo::config();
    (config.max_connections, config.ring_depth) = (LINKS + 1, FLOOD);
    (config.small_buffers, config.credits) = (8 * FLOOD, 128);
    let (mut client, mut server, links) = joined_on_shm::<LINKS>(&config);
    let mut ahead = Vec::from_iter((0..40).map(|_| {
        for nth in 0..FLOOD {
            let body = client.pool().alloc(1024).unwrap();
            client.push(Op::send(links[nth % LINKS][0]).body(body)).unwrap();
        }
        client.flush();
        let mut received = std::iter::from_fn(|| server.complete()).take(100).count();
        let ahead = std::iter::from_fn(|| client.complete()).count() - received;
        while received < FLOOD || client.in_flight() != 0 {
            received += server.complete().map(|it| it.message()).iter().count();
            client.complete().map(|it| it.done());
        }
        ahead
    }));
    ahead.sort();
    assert!((1..=256).contains(&ahead[20]), "{ahead:?}");
}

fn keepalives_of_many_connections_leave_over_many_polls() {
    const LINKS: usize = 200;
    let mut config = echo::config();
    config.max_connections = LINKS;
    let peer = verbring::Client::attach(Mode::Thread, config.clone()).unwrap();
    let peer = verbring::blocking::SharedRing::new(&peer).unwrap();
    let address = format!("shm://{}", unique_name());
    let _server =
        verbring::blocking::Server::start(&peer, &address, 1, |_| Ok(Default::default())).unwrap();
    config.keepalive = Config::default().keepalive;
    let mut context = verbring::Context::new(Default::default()).unwrap();
    let mut ring = context.attach(config).unwrap().ring().unwrap();
    for _ in 0..LINKS {
        ring.submit(Op::connect(&address)).unwrap();
        std::iter::repeat_with(|| (context.poll(), ring.complete()).1)
            .flatten()
            .next()
            .unwrap()
            .connected();
    }
    while context.poll() {}
    let (end, mut run) = (Instant::now() + PATIENCE, 0);
    while run < LINKS / 10 {
        run = if context.poll() { run + 1 } else { 0 };
        assert!(Instant::now() < end, "they leave in a few polls");
    }
}

fn one_poll_takes_back_all_the_buffers_that_were_dropped() {
    const HELD: usize = 3000;
    let mut config = echo::config();
    config.small_buffers = 5 * HELD;
    let mut echo = Echo::attach(Link::Shm, &Mode::Embedded, &config);
    let held = Vec::from_iter((0..HELD).map(|_| {
        let body = echo.client.pool().alloc(1).unwrap();
        echo.on_client(Op::send(echo.connection).body(body)).done();
        echo.at_server().body
    }));
    let in_use = || echo.server.client().stats().unwrap().reactors[0].clients[0].receive_in_use;
    assert_eq!(in_use(), (HELD << 13) as u64);
    drop(held);
    assert_eq!(in_use(), 0);
}
