//! Tokio's server, in virtual time.

use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;
use verbring::nonblocking::{Channel, Server, SharedRing};
use verbring::sim::{Fault, Profile, World, WorldHandle};
use verbring::{Call, Config, ErrorKind, HandlerResult, Op, Outcome, Reply, Result};

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Host {
    pub ip: IpAddr,
    pub ring: SharedRing,
    pub address: String,
}

impl Host {
    pub fn new(world: &WorldHandle) -> Self {
        Self::with(world, |_| ())
    }

    pub fn with(world: &WorldHandle, tune: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::default();
        (config.max_message, config.send_bytes, config.receive_bytes) = (1 << 18, 4 << 20, 4 << 20);
        (config.max_connections, config.small_buffers, config.max_rings) = (8, 256, 2);
        tune(&mut config);
        let ip = world.with(|world| world.add_host(Profile::Mlx5)).unwrap();
        let client = world.with(|world| world.attach(ip, config)).unwrap();
        Self { ip, ring: SharedRing::new(&client).unwrap(), address: format!("rdma://{ip}:7000") }
    }

    pub fn channel_to(&self, server: &Self) -> Channel {
        Channel::new(&self.ring, &server.address)
    }

    pub async fn bind(&self) -> Server {
        Server::bind(&self.ring, &self.address).await.unwrap()
    }

    pub async fn serve<F: Future<Output = HandlerResult> + Send + 'static>(
        &self,
        concurrency: usize,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Serving {
        let (stop, stopped) = oneshot::channel();
        let server = self.bind().await.concurrency(concurrency).drain_timeout(5 * SECOND);
        Serving { stop, task: tokio::spawn(server.run(handler, stopped)) }
    }
}

pub struct Serving {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<()>>,
}

impl Serving {
    pub async fn stop(self) -> Result<()> {
        drop(self.stop);
        self.task.await.unwrap()
    }
}

/// `Relaxed`: it is only counted.
#[derive(Clone, Default)]
pub struct Count(Arc<AtomicUsize>);

impl Count {
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, Relaxed) + 1
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub async fn reach(&self, count: usize) {
        while self.get() < count {
            sleep(MILLISECOND).await;
        }
    }
}

pub async fn echo(call: Call) -> HandlerResult {
    Ok(Reply::new(&call.header, call.body))
}

pub fn call_many(channel: &Channel, count: usize) -> JoinSet<Result<()>> {
    let call = |channel: Channel| async move { channel.call(b"", None).await.map(drop) };
    std::iter::repeat_n(channel.clone(), count).map(call).collect()
}

/// Its handlers count themselves, and wait for a permit each.
pub async fn gated(host: &Host, concurrency: usize) -> (Serving, Count, Arc<Semaphore>) {
    let (started, gate) = (Count::default(), Arc::new(Semaphore::new(0)));
    let (count, permits) = (started.clone(), Arc::clone(&gate));
    let handler = move |_| {
        let (_, permits) = (count.add(), Arc::clone(&permits));
        async move {
            permits.acquire().await?.forget();
            Ok(Reply::default())
        }
    };
    (host.serve(concurrency, handler).await, started, gate)
}

#[test]
fn a_server_at_its_limit_starts_no_more_and_still_accepts() {
    World::new(1).block_on(async |world| {
        let [server, busy, late] = [(); 3].map(|()| Host::new(&world));
        let (serving, started, gate) = gated(&server, 3).await;
        let calls = call_many(&busy.channel_to(&server), 1000);
        sleep(100 * MILLISECOND).await;
        late.channel_to(&server).with_timeout(10 * MILLISECOND).connect().await.unwrap();
        assert_eq!(started.get(), 3);
        gate.add_permits(2);
        sleep(100 * MILLISECOND).await;
        assert_eq!(started.get(), 5);
        gate.add_permits(998);
        assert_eq!(calls.join_all().await, vec![Ok(()); 1000]);
        serving.stop().await.unwrap();
    });
}

#[test]
fn a_handler_that_fails_fails_only_its_call() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::with(&world, |it| it.max_message = 8192), Host::new(&world));
        let ring = server.ring.clone();
        let handler = move |call: Call| {
            assert_ne!(&*call.header, b"panic at once");
            let ring = ring.clone();
            async move {
                match &*call.header {
                    b"error" => Err(format!("\u{1b}[2J no{}", "é".repeat(99)).into()),
                    b"panic" => panic!("a secret"),
                    b"long header" => Ok(Reply::new(&[0; 5000], None)),
                    b"long body" => Ok(Reply::new(b"", ring.alloc_reply(9000).await?)),
                    _ => echo(call).await,
                }
            }
        };
        let (serving, channel) = (server.serve(1, handler).await, caller.channel_to(&server));
        for (header, kind, text) in [
            ("error", ErrorKind::Rejected, "the server failed the call: \\u{1b}[2J noéé"),
            ("panic", ErrorKind::Rejected, "the server failed the call: the handler panicked"),
            ("panic at once", ErrorKind::Rejected, "the handler panicked"),
            ("long header", ErrorKind::TooLarge, "the server's reply failed"),
            ("long body", ErrorKind::TooLarge, "the server's reply failed"),
        ] {
            channel.send(header.as_bytes(), None).await.unwrap();
            let error = channel.call(header.as_bytes(), None).await.unwrap_err();
            assert_eq!((error.kind(), error.outcome()), (kind, Outcome::Unknown));
            assert!(
                error.to_string().contains(text) && !error.to_string().contains('\u{fffd}'),
                "{error}"
            );
            assert_eq!(&*channel.call(b"fine", None).await.unwrap().header, b"fine");
        }
        serving.stop().await.unwrap();
    });
}

#[test]
fn a_handlers_calls_have_its_deadline_and_the_next_level() {
    World::new(1).block_on(async |world| {
        let [caller, middle, last] = [(); 3].map(|()| Host::new(&world));
        let (seen, mut sights) = mpsc::unbounded_channel();
        let note = move |call: Call| {
            _ = seen
                .send((call.level(), call.time_left().map(|left| left.as_millis().div_ceil(100))));
            echo(call)
        };
        let _last = last.serve(8, note).await;
        let (next, ring) = (middle.channel_to(&last), middle.ring.clone());
        let pass_on = move |call: Call| {
            let (next, ring) = (next.clone(), ring.clone());
            async move {
                sleep(350 * MILLISECOND).await;
                next.call(b"", None).await?;
                next.with_timeout(150 * MILLISECOND).call(b"", None).await?;
                ring.run(Op::call(next.connect().await?)).await?.result?;
                ring.stream(Op::call(next.connect().await?))?.next().await.unwrap().result?;
                let elsewhere = |next: Channel| async move { next.call(b"", None).await };
                tokio::spawn(call.within(elsewhere(next.clone()))).await??;
                tokio::spawn(elsewhere(next)).await??;
                Ok(Reply::default())
            }
        };
        let _middle = middle.serve(8, pass_on).await;
        for (timeout, left) in [(Some(SECOND), Some(7)), (None, None)] {
            caller.channel_to(&middle).with_timeout(timeout).call(b"", None).await.unwrap();
            let sights = Vec::from_iter(std::iter::from_fn(|| sights.try_recv().ok()));
            assert_eq!(
                sights,
                [(1, left), (1, Some(2)), (1, left), (1, left), (1, left), (0, None)]
            );
        }
    });
}

#[test]
fn every_handler_learns_of_a_cancel_a_timeout_and_a_lost_caller() {
    const CALLS: usize = 600;
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let (started, cancelled) = (Count::default(), Count::default());
        let counts = (started.clone(), cancelled.clone());
        let handler = move |call: Call| {
            let (started, cancelled) = counts.clone();
            async move {
                assert!(!call.is_cancelled());
                started.add();
                call.cancelled().await;
                assert!(call.is_cancelled());
                cancelled.add();
                Ok(Reply::default())
            }
        };
        let (serving, channel) =
            (server.serve(2 * CALLS, handler).await, caller.channel_to(&server));
        let (mut dropped, _kept) = (call_many(&channel, CALLS), call_many(&channel, 7));
        started.reach(CALLS + 7).await;
        dropped.shutdown().await;
        sleep(SECOND).await;
        assert_eq!(cancelled.get(), CALLS);

        call_many(&channel.with_timeout(SECOND), CALLS).join_all().await;
        sleep(SECOND).await;
        assert_eq!(cancelled.get(), 2 * CALLS);

        world.with(|world| world.inject(caller.ip, Fault::Kill)).unwrap();
        cancelled.reach(2 * CALLS + 7).await;
        serving.stop().await.unwrap();
    });
}

#[test]
fn a_call_that_was_given_up_while_it_waited_gets_no_handler() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let ((serving, started, gate), channel) =
            (gated(&server, 1).await, caller.channel_to(&server));
        let first = call_many(&channel, 1);
        started.reach(1).await;
        let mut dropped = call_many(&channel, 5);
        call_many(&channel.with_timeout(SECOND), 100).join_all().await;
        dropped.shutdown().await;
        sleep(10 * MILLISECOND).await;
        gate.add_permits(1000);
        assert_eq!(first.join_all().await, [Ok(())]);
        serving.stop().await.unwrap();
        assert_eq!(started.get(), 1);
    });
}

/// Each call goes back and forth between two servers, of which each has one handler.
async fn ring_of_two(world: &WorldHandle) -> ([Host; 2], [Serving; 2]) {
    let hosts = [(); 2].map(|()| Host::new(world));
    let start = async |own: &Host, other: &Host| {
        let next = own.channel_to(other);
        let bounce = move |call: Call| {
            let next = next.clone();
            async move {
                if call.level() < 4 {
                    next.call(b"", None).await?;
                }
                Ok(Reply::default())
            }
        };
        own.serve(1, bounce).await
    };
    let servers = [start(&hosts[0], &hosts[1]).await, start(&hosts[1], &hosts[0]).await];
    (hosts, servers)
}

#[test]
fn servers_that_forward_to_each_other_pass_their_limits() {
    World::new(1).block_on(async |world| {
        let ((hosts, _servers), caller) = (ring_of_two(&world).await, Host::new(&world));
        for calls in hosts.each_ref().map(|host| call_many(&caller.channel_to(host), 300)) {
            assert_eq!(calls.join_all().await, vec![Ok(()); 300]);
        }
    });
}

#[test]
fn a_flood_waits_outside_and_is_turned_away_only_if_nothing_moves() {
    const CALLS: usize = 20_000;
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::with(&world, |it| it.ring_depth = 32_768));
        let ((serving, _, gate), channel) = (gated(&server, 1).await, caller.channel_to(&server));
        let calls = call_many(&channel, CALLS);
        for _ in 0..6 {
            sleep(SECOND / 2).await;
            gate.add_permits(1);
        }
        let stats = server.ring.stats().await.unwrap();
        let received = stats.reactors[0].clients[0].connections[0].traffic.messages_received;
        assert!((16_384..17_000).contains(&received), "{received}");
        gate.add_permits(CALLS - 6);
        assert!(calls.join_all().await.iter().all(Result::is_ok));

        let mut calls = call_many(&channel, CALLS);
        let error = calls.join_next().await.unwrap().unwrap().unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Rejected, Outcome::NotSent));
        sleep(5 * SECOND).await;
        gate.add_permits(CALLS);
        let served = calls.join_all().await.iter().filter(|it| it.is_ok()).count();
        assert!((11_000..12_000).contains(&served), "{served}");
        serving.stop().await.unwrap();
    });
}

#[test]
fn a_drain_finishes_what_was_received_and_leaves_other_connections_open() {
    World::new(1).block_on(async |world| {
        let [server, caller, other] = [(); 3].map(|()| Host::new(&world));
        let (_other, outgoing) = (other.serve(1, echo).await, server.channel_to(&other));
        let (before, (serving, started, gate)) =
            (outgoing.connect().await, gated(&server, 2).await);
        let channel = caller.channel_to(&server);
        let (connection, calls) = (channel.connect().await.unwrap(), call_many(&channel, 20));
        for _ in 0..30 {
            channel.send(b"", None).await.unwrap();
        }
        sleep(10 * MILLISECOND).await;
        let stopping = tokio::spawn(serving.stop());
        sleep(SECOND).await;
        let error = caller.ring.call(connection, b"", None).await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Closed, Outcome::NotSent));
        gate.add_permits(49);
        assert_eq!(calls.join_all().await, vec![Ok(()); 20]);
        sleep(SECOND).await;
        assert!(!stopping.is_finished());
        gate.add_permits(1);
        assert_eq!((stopping.await.unwrap(), started.get()), (Ok(()), 50));
        server.ring.call(before.unwrap(), b"", None).await.unwrap();
    });
}

#[test]
fn a_server_that_cannot_drain_or_is_dropped_still_ends_every_call() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let channel = caller.channel_to(&server);
        let (serving, started, _gate) = gated(&server, 2).await;
        let calls = call_many(&channel, 5);
        started.reach(2).await;
        let error = serving.stop().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(
            error.to_string().contains("in 5s, and cut its connections with 5 requests"),
            "{error}"
        );
        let outcomes = calls.join_all().await.into_iter().map(|it| it.unwrap_err().outcome());
        assert_eq!(outcomes.filter(|&it| it == Outcome::NotSent).count(), 3);

        let (serving, started, _gate) = gated(&server, 2).await;
        let calls = call_many(&channel, 5);
        started.reach(2).await;
        sleep(10 * MILLISECOND).await;
        serving.task.abort();
        let outcomes = calls.join_all().await.into_iter().map(|it| it.unwrap_err().outcome());
        assert_eq!(outcomes.filter(|&it| it == Outcome::NotSent).count(), 3);
    });
}

#[test]
fn a_server_does_not_run_beside_one_that_is_still_draining() {
    World::new(1).block_on(async |world| {
        let (host, sender) = (Host::new(&world), Host::new(&world));
        let (first, started, gate) = gated(&host, 1).await;
        sender.channel_to(&host).send(b"", None).await.unwrap();
        started.reach(1).await;
        let draining = tokio::spawn(first.stop());
        sleep(SECOND).await;
        let second = host.bind().await.run(echo, sleep(SECOND)).await;
        assert!(second.unwrap_err().to_string().contains("a client of its own"));
        gate.add_permits(1);
        draining.await.unwrap().unwrap();
    });
}

#[test]
fn a_server_says_why_it_cannot_run() {
    World::new(1).block_on(async |world| {
        let host = Host::new(&world);
        let error = host.bind().await.concurrency(0).run(echo, pending::<()>()).await.unwrap_err();
        assert!(error.to_string().contains("concurrency is 0"), "{error}");
        sleep(10 * MILLISECOND).await;
        let first = host.serve(1, echo).await;
        let taken = Server::bind(&host.ring, &host.address).await.err().unwrap();
        assert_eq!(taken.kind(), ErrorKind::AddressInUse);
        let second = Server::bind(&host.ring, &format!("rdma://{}:0", host.ip)).await.unwrap();
        let error = second.run(echo, pending::<()>()).await.unwrap_err();
        assert!(error.to_string().contains("a client of its own"), "{error}");
        world.with(|world| world.inject(host.ip, Fault::Kill)).unwrap();
        assert_eq!(first.task.await.unwrap().unwrap_err().kind(), ErrorKind::Detached);
    });
}
