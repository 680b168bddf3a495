//! A server that passes its replicas' replies on, to callers that take them slowly, in virtual time.

use crate::servers::{Host, MILLISECOND, SECOND, Serving};
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use verbring::nonblocking::Channel;
use verbring::sim::{Fault, World, WorldHandle};
use verbring::{Buf, Buffers, Bytes, Call, ErrorKind, Outcome, Part, Reply, Result};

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
    _replica: Serving,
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
    let pass_on = move |call: Call| {
        let channel = channel.clone();
        async move {
            let block = channel.call(&call.header, None).await?.body.expect("it has a block");
            Ok(Reply::new(&call.header, wrap(block)))
        }
    };
    let _replica = replica.serve(1000, read).await;
    Gateway { serving: host.serve(concurrency, pass_on).await, host, _replica }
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
            let slowest = timeout(2 * SECOND, slowest_call(&others, SECOND / 2)).await;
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
fn replies_beyond_the_heaps_limit_fail_only_if_others_have_work() {
    for has_others in [false, true] {
        World::new(1).block_on(async |world| {
            let gateway = gateway(&world, 1000, AS_IT_IS).await;
            let silent = freeze_reader(&world, &gateway, 200, BLOCK).await;
            if has_others {
                let others = Host::new(&world).channel_to(&gateway.host);
                assert!(slowest_call(&others, 3 * SECOND).await < SECOND * 3 / 2);
            } else {
                sleep(3 * SECOND).await;
            }
            let outcomes = thaw(&world, silent).await;
            let errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
            let expected = (ErrorKind::Rejected, Outcome::Unknown);
            assert!(errors.iter().all(|it| (it.kind(), it.outcome()) == expected), "{errors:?}");
            // Seven are on their way, and 64 on the heap.
            assert!(errors.len() <= 200 - 71 && errors.is_empty() != has_others);
        });
    }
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
