//! A server that passes its replicas' replies on, to callers that take them slowly, in virtual time.

use crate::servers::{Host, MILLISECOND, SECOND, Serving};
use std::future::pending;
use std::pin::Pin;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use verbring::nonblocking::Channel;
use verbring::sim::{Fault, World, WorldHandle};
use verbring::{Buf, Buffers, Bytes, Call, Config, HandlerResult, Part, Reply, Result};

/// The receive arena's shared part holds 15.
const BLOCK: usize = 256 << 10;

type Wrap = fn(Buf) -> Buffers;

const AS_IT_IS: Wrap = Buffers::from;
const AS_BYTES: Wrap = |buf| Bytes::from(buf).into();
const IN_HALVES: Wrap = |buf| {
    let (half, whole) = (buf.len() / 2, buf.share());
    let halves = [0..half, half..whole.len()].map(|it| Part::from(whole.slice(it).unwrap()));
    Vec::from(halves).into()
};

struct Gateway {
    host: Host,
    serving: Serving,
    replica: Host,
    _reading: Serving,
}

type Handling = Pin<Box<dyn Future<Output = HandlerResult> + Send>>;

fn pass_on(channel: Channel, wrap: Wrap) -> impl Fn(Call) -> Handling {
    move |call| {
        let channel = channel.clone();
        Box::pin(async move {
            let block = channel.call(&call.header, None).await?.body.expect("it has a block");
            Ok(Reply::new(&call.header, wrap(block)))
        })
    }
}

/// A header is a length, and the byte to fill the block with.
async fn gateway(world: &WorldHandle, concurrency: usize, wrap: Wrap) -> Gateway {
    let (replica, host) = (Host::new(world), Host::with(world, |it| it.max_connections = 32));
    let (ring, channel) = (replica.ring.clone(), host.channel_to(&replica));
    let read = move |call: Call| {
        let ring = ring.clone();
        async move {
            sleep(10 * MILLISECOND).await;
            let len = usize::from_le_bytes(call.header[..8].try_into()?);
            let mut block = ring.alloc_reply(len).await?;
            block.fill(call.header[8]);
            Ok(Reply::new(b"", block))
        }
    };
    let _reading = replica.serve(1000, read).await;
    Gateway {
        serving: host.serve(concurrency, pass_on(channel, wrap)).await,
        host,
        replica,
        _reading,
    }
}

async fn read(channel: Channel, len: usize, byte: u8) -> Result<Buf> {
    let header = [&len.to_le_bytes()[..], &[byte]].concat();
    let reply = channel.call(&header, None).await?;
    assert!(*reply.header == *header && **reply.body.as_ref().unwrap() == *vec![byte; len]);
    Ok(reply.body.unwrap())
}

fn read_many(channel: &Channel, count: usize, len: usize) -> JoinSet<Result<()>> {
    let read = |nth| read(channel.clone(), len, nth as u8);
    (0..count).map(read).map(async |read| read.await.map(drop)).collect()
}

async fn freeze_reader(
    world: &WorldHandle,
    gateway: &Gateway,
    count: usize,
    len: usize,
) -> (Host, JoinSet<Result<()>>) {
    let host = Host::new(world);
    let channel = host.channel_to(&gateway.host);
    channel.connect().await.unwrap();
    let reads = read_many(&channel, count, len);
    sleep(5 * MILLISECOND).await;
    world.with(|world| world.inject(host.ip, Fault::Freeze)).unwrap();
    (host, reads)
}

async fn thaw(world: &WorldHandle, (host, reads): (Host, JoinSet<Result<()>>)) -> Vec<Result<()>> {
    world.with(|world| world.inject(host.ip, Fault::Thaw)).unwrap();
    timeout(5 * SECOND, reads.join_all()).await.expect("they end")
}

/// Of reads and large writes in turn, for that long.
async fn slowest_call(channel: &Channel, during: Duration) -> Duration {
    let (end, mut slowest) = (Instant::now() + during, Duration::ZERO);
    while Instant::now() < end {
        let start = Instant::now();
        read(channel.clone(), BLOCK, 7).await.unwrap();
        let header = [&16_384_usize.to_le_bytes()[..], &[0]].concat();
        channel.call(&header, vec![0; BLOCK]).await.unwrap();
        slowest = slowest.max(start.elapsed());
    }
    slowest
}

#[test]
fn silent_callers_leave_room_for_the_replies_of_others_and_lose_none_of_their_own() {
    let cases = [
        (1000, AS_IT_IS, 1, 40, BLOCK),
        (1000, AS_BYTES, 1, 40, BLOCK),
        (1000, IN_HALVES, 1, 40, BLOCK),
        (1000, AS_IT_IS, 20, 2, BLOCK),
        (1000, AS_IT_IS, 3, 100, BLOCK / 8),
        (4, AS_IT_IS, 2, 300, BLOCK),
    ];
    for (nth, (concurrency, wrap, callers, count, len)) in cases.into_iter().enumerate() {
        World::new(1).block_on(async |world| {
            let gateway = gateway(&world, concurrency, wrap).await;
            let mut silent = Vec::new();
            for _ in 0..callers {
                silent.push(freeze_reader(&world, &gateway, count, len).await);
            }
            let others = Host::new(&world).channel_to(&gateway.host);
            let slowest = timeout(3 * SECOND, slowest_call(&others, SECOND * 3 / 2)).await;
            assert!(slowest.is_ok_and(|it| it < SECOND / 2), "case {nth}");
            for caller in silent {
                assert_eq!(thaw(&world, caller).await, vec![Ok(()); count], "case {nth}");
            }
        });
    }
}

#[test]
fn so_does_a_caller_that_keeps_its_replies() {
    World::new(1).block_on(async |world| {
        let gateway = gateway(&world, 1000, AS_IT_IS).await;
        let channel = Host::new(&world).channel_to(&gateway.host);
        let keep = async |read| (read.await, sleep(2 * SECOND).await).0;
        let reads = (0..60).map(|nth| keep(Box::pin(read(channel.clone(), BLOCK, nth))));
        let reads = JoinSet::from_iter(reads.map(async |it| it.await.map(drop::<Buf>)));
        let others = Host::new(&world).channel_to(&gateway.host);
        assert!(slowest_call(&others, 3 * SECOND).await < SECOND / 4);
        assert_eq!(reads.join_all().await, vec![Ok(()); 60]);
    });
}

#[test]
fn replies_beyond_the_heaps_limit_wait_for_their_caller() {
    World::new(1).block_on(async |world| {
        let gateway = gateway(&world, 1000, AS_IT_IS).await;
        let silent = freeze_reader(&world, &gateway, 200, BLOCK).await;
        sleep(2 * SECOND).await;
        let stats = gateway.host.ring.stats().await.unwrap();
        assert_eq!(stats.reactors[0].clients[0].receive_in_use, 16 * BLOCK as u64);
        assert_eq!(thaw(&world, silent).await, vec![Ok(()); 200]);
    });
}

#[test]
fn a_slice_counts_as_all_that_it_keeps() {
    World::new(1).block_on(async |world| {
        let first_page = |buf: Buf| buf.share().slice(0..3 * 4096).unwrap().into();
        let gateway = gateway(&world, 1000, first_page).await;
        let _silent = freeze_reader(&world, &gateway, 40, BLOCK).await;
        sleep(SECOND / 2).await;
        let header = [&BLOCK.to_le_bytes()[..], &[0]].concat();
        let others = Host::new(&world).channel_to(&gateway.host).with_timeout(SECOND / 4);
        others.call(&header, None).await.unwrap();
    });
}

#[test]
fn a_cached_block_counts_once_however_many_callers_have_it() {
    World::new(1).block_on(async |world| {
        let (origin, cache) = (gateway(&world, 1000, AS_IT_IS).await, Host::new(&world));
        let block = read(cache.channel_to(&origin.host), BLOCK, 0).await.unwrap().share();
        let _serving = cache
            .serve(1000, move |_| std::future::ready(Ok(Reply::new(b"", block.clone()))))
            .await;
        let host = Host::new(&world);
        let channel = host.channel_to(&cache);
        channel.connect().await.unwrap();
        let keep = async |channel: Channel| (channel.call(b"", None).await, pending::<()>().await);
        let _kept = JoinSet::from_iter(std::iter::repeat_n(channel, 50).map(keep));
        sleep(SECOND / 2).await;
        // All that the caller has no room for are on their way, beside the server's own three.
        let stats = cache.ring.stats().await.unwrap();
        assert_eq!(stats.reactors[0].clients[0].in_flight, 50 - 16 + 3);
    });
}

#[test]
fn a_caller_that_keeps_its_replies_until_a_later_call_is_answered_gets_that_answer() {
    for concurrency in [1, 4, 32, 1000] {
        World::new(1).block_on(async |world| {
            let gateway = gateway(&world, concurrency, AS_IT_IS).await;
            let channel = Host::new(&world).channel_to(&gateway.host);
            let check = async |channel: Channel| {
                let _kept = read(channel.clone(), BLOCK, 0).await?;
                read(channel, 100, 0).await.map(drop)
            };
            let reads = JoinSet::from_iter(std::iter::repeat_n(channel, 40).map(check));
            let outcomes = timeout(5 * SECOND, reads.join_all()).await;
            assert_eq!(outcomes, Ok(vec![Ok(()); 40]), "{concurrency} at once");
        });
    }
}

#[test]
fn gateways_that_read_through_each_other_finish_with_full_heaps() {
    World::new(1).block_on(async |world| {
        let origins =
            [gateway(&world, 1000, AS_IT_IS).await, gateway(&world, 1000, AS_IT_IS).await];
        let small = |it: &mut Config| it.receive_bytes = 3 * BLOCK;
        let hosts = [(); 2].map(|()| Host::with(&world, small));
        let mut servers = Vec::new();
        for (host, origin) in hosts.iter().zip(&origins) {
            servers
                .push(host.serve(1000, pass_on(host.channel_to(&origin.replica), AS_IT_IS)).await);
        }
        let reads = [(0, 1), (1, 0)].map(|(from, to)| {
            let channel = hosts[from].channel_to(&hosts[to]);
            let pause = Instant::now() + SECOND;
            let slowly = |nth| {
                let read = read(channel.clone(), BLOCK, nth);
                async move { (read.await, sleep_until(pause).await).0.map(drop) }
            };
            JoinSet::from_iter((0..80).map(slowly))
        });
        for reads in reads {
            assert_eq!(timeout(8 * SECOND, reads.join_all()).await, Ok(vec![Ok(()); 80]));
        }
    });
}

#[test]
fn a_drain_sends_the_replies_that_wait() {
    World::new(1).block_on(async |world| {
        let gateway = gateway(&world, 1000, AS_IT_IS).await;
        let silent = freeze_reader(&world, &gateway, 40, BLOCK).await;
        sleep(SECOND / 2).await;
        let stopped = tokio::spawn(gateway.serving.stop());
        sleep(SECOND / 2).await;
        assert_eq!(thaw(&world, silent).await, vec![Ok(()); 40]);
        assert_eq!(stopped.await.unwrap(), Ok(()));
    });
}
