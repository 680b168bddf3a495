//! Tasks that crowd a shared ring or a server all get their turn, in virtual time.

use crate::servers::{Count, Host, MILLISECOND, SECOND};
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use verbring::sim::World;
use verbring::{Call, Op, Reply};

const BLOCK: usize = 256 << 10;

#[test]
fn allocations_that_wait_leave_slots_for_the_calls_and_replies_that_free_their_memory() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::with(&world, |it| it.ring_depth = 16));
        let ring = server.ring.clone();
        let read = move |_| {
            let ring = ring.clone();
            async move { Ok(Reply::new(b"", ring.alloc_reply(BLOCK).await?)) }
        };
        let (_serving, reader) = (server.serve(1000, read).await, Host::new(&world));
        let (writes, reads) = (caller.channel_to(&server), reader.channel_to(&server));
        let mut tasks = JoinSet::new();
        for _ in 0..300 {
            let (ring, writes, reads) = (caller.ring.clone(), writes.clone(), reads.clone());
            tasks.spawn(async move { writes.call(b"", ring.alloc(BLOCK).await?).await.map(drop) });
            tasks.spawn(async move { reads.call(b"", None).await.map(drop) });
        }
        let outcomes = timeout(10 * SECOND, tasks.join_all()).await.expect("nothing is stuck");
        outcomes.into_iter().for_each(Result::unwrap);
    });
}

#[test]
fn deeper_allocations_do_not_keep_the_arena_to_themselves() {
    let reply: fn(usize) -> Op<'static> = Op::alloc_reply;
    let forwarded = |len| Op::alloc(len).within_level(0);
    for (alloc, len) in [(reply, BLOCK), (reply, 16 << 10), (forwarded, BLOCK)] {
        World::new(1).block_on(async |world| {
            let (ring, mut tasks) =
                (Host::with(&world, |it| it.ring_depth = 16_384).ring, JoinSet::new());
            for (nth, ring) in std::iter::repeat_n(ring.clone(), (8 << 20) / len).enumerate() {
                tasks.spawn(async move {
                    loop {
                        let _held = ring.run(alloc(len)).await;
                        sleep((20 + nth as u32 % 23) * MILLISECOND).await;
                    }
                });
            }
            sleep(100 * MILLISECOND).await;
            timeout(SECOND, ring.alloc(BLOCK)).await.expect("it gets its turn").unwrap();
        });
    }
}

#[test]
fn forwarded_calls_do_not_keep_the_slots_to_themselves() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::with(&world, |it| it.ring_depth = 64));
        let slow = async |call: Call| {
            sleep((10 + u32::from(call.header[0]) % 7) * MILLISECOND).await;
            Ok(Reply::default())
        };
        let _serving = server.serve(1000, slow).await;
        let (to, mut tasks) = (caller.ring.connect(&server.address).await.unwrap(), JoinSet::new());
        for (nth, ring) in (0..200).zip(std::iter::repeat(caller.ring.clone())) {
            tasks.spawn(async move {
                while ring.run(Op::call(to).header(&[nth]).within_level(0)).await.is_ok() {}
            });
        }
        sleep(100 * MILLISECOND).await;
        let calls = JoinSet::from_iter(
            std::iter::repeat_n(caller.ring, 20)
                .map(|ring| async move { ring.call(to, &[0], None).await.is_ok() }),
        );
        assert_eq!(
            timeout(SECOND, calls.join_all()).await.expect("they get their turn"),
            [true; 20]
        );
    });
}

#[test]
fn a_server_that_is_slower_than_its_pump_holds_its_senders_back() {
    World::new(1).block_on(async |world| {
        let (server, caller, handled) = (Host::new(&world), Host::new(&world), Count::default());
        let count = handled.clone();
        let handler = move |_| std::future::ready(Ok((count.add(), Reply::default()).1));
        let mut serving = pin!(server.bind().await.run(handler, pending::<()>()));
        let (channel, mut senders) = (caller.channel_to(&server), JoinSet::new());
        for channel in std::iter::repeat_n(channel, 100) {
            senders.spawn(async move {
                for _ in 0..500 {
                    channel.send(b"", None).await.unwrap();
                }
            });
        }
        while handled.get() < 50_000 {
            assert!(poll_fn(|task| Poll::Ready(serving.as_mut().poll(task))).await.is_pending());
            sleep(MILLISECOND).await;
            let stats = server.ring.stats().await.unwrap();
            let connection = stats.reactors[0].clients[0].connections.first();
            let received = connection.map_or(0, |it| it.traffic.messages_received) as usize;
            assert!(received < handled.get() + 30_000, "{received} have come");
        }
    });
}
