//! Tasks that crowd a shared ring or a server all get their turn, in virtual time.

use crate::servers::{Count, Host, MILLISECOND, SECOND, Serving, call_many, echo};
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use verbring::nonblocking::SharedRing;
use verbring::sim::{Fault, World, WorldHandle};
use verbring::{
    Call, Completion, Config, Connection, ErrorKind, Event, MAX_REPLICAS, Op, Part, Reply, Result,
    Rights,
};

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

/// Serves reads from a slow disk, each into buffers of these lengths.
async fn serve_reads(
    server: &Host,
    concurrency: usize,
    parts: &'static [usize],
    disk: Duration,
) -> Serving {
    let ring = server.ring.clone();
    let read = move |_| {
        let ring = ring.clone();
        async move {
            let mut body = Vec::new();
            for &len in parts {
                if body.len() < 2 {
                    sleep(disk / parts.len().min(2) as u32).await;
                }
                body.push(Part::from(ring.alloc_reply(len).await?));
            }
            Ok(Reply::new(b"", body))
        }
    };
    server.serve(concurrency, read).await
}

/// A caller that freezes with so many calls under way.
async fn freeze_caller(
    world: &WorldHandle,
    server: &Host,
    calls: usize,
) -> (Host, JoinSet<Result<()>>) {
    let host = Host::new(world);
    let channel = host.channel_to(server);
    channel.connect().await.unwrap();
    let calls = call_many(&channel, calls);
    sleep(5 * MILLISECOND).await;
    world.with(|world| world.inject(host.ip, Fault::Freeze)).unwrap();
    sleep(300 * MILLISECOND).await;
    (host, calls)
}

#[test]
fn replies_to_silent_callers_leave_buffers_slots_and_handlers_for_the_others() {
    const SPLIT: &[usize] = &[BLOCK / 16, BLOCK / 16 * 15];
    const TAILED: &[usize] = &[BLOCK / 2 - BLOCK / 16, BLOCK / 16];
    let cases = [
        (1000, &[BLOCK][..]),
        (8, &[BLOCK]),
        (1, &[BLOCK]),
        (1000, SPLIT),
        (1, TAILED),
        (1000, &[8192; 32]),
    ];
    for ((concurrency, parts), ring_depth) in
        cases.into_iter().flat_map(|it| [(it, 4096), (it, 32)])
    {
        World::new(1).block_on(async |world| {
            let server = Host::with(&world, |it| it.ring_depth = ring_depth);
            let _serving = serve_reads(&server, concurrency, parts, 10 * MILLISECOND).await;
            let mut silent = vec![freeze_caller(&world, &server, 40).await];
            // The first page or two of each request are beyond its share, and the arena is small.
            if parts.len() <= 2 {
                silent.push(freeze_caller(&world, &server, 40).await);
            }
            let reads = call_many(&Host::new(&world).channel_to(&server), 40);
            let outcomes = timeout(SECOND * 3 / 2, reads.join_all()).await;
            assert_eq!(outcomes, Ok(vec![Ok(()); 40]), "{concurrency} at once, in {parts:?}");
            for (host, calls) in silent {
                world.with(|world| world.inject(host.ip, Fault::Thaw)).unwrap();
                assert_eq!(timeout(SECOND, calls.join_all()).await.unwrap(), vec![Ok(()); 40]);
            }
            sleep(MILLISECOND).await;
            assert_eq!(server.ring.pool().in_use(), 0);
        });
    }
}

#[test]
fn handlers_that_hold_their_callers_whole_share_get_their_second_buffers() {
    for disk in [20 * MILLISECOND, 2200 * MILLISECOND] {
        World::new(1).block_on(async |world| {
            let server = Host::with(&world, |it| it.ring_depth = 16);
            let _serving = serve_reads(&server, 1000, &[BLOCK / 2, BLOCK / 16], disk).await;
            let reads = call_many(&Host::new(&world).channel_to(&server), 100);
            assert_eq!(timeout(45 * disk, reads.join_all()).await, Ok(vec![Ok(()); 100]));
        });
    }
}

#[test]
fn handlers_that_hold_their_callers_whole_share_may_wait_for_one_that_has_none() {
    World::new(1).block_on(async |world| {
        let (server, all) = (Host::new(&world), std::sync::Arc::new(tokio::sync::Barrier::new(12)));
        let ring = server.ring.clone();
        let read = move |_| {
            let (ring, all) = (ring.clone(), all.clone());
            async move {
                let body = ring.alloc_reply(BLOCK).await?;
                all.wait().await;
                Ok(Reply::new(b"", body))
            }
        };
        let _serving = server.serve(1000, read).await;
        let reads = call_many(&Host::new(&world).channel_to(&server), 12);
        assert_eq!(timeout(2 * SECOND, reads.join_all()).await.unwrap(), vec![Ok(()); 12]);
    });
}

#[test]
fn handlers_that_hold_their_callers_whole_share_may_wait_for_its_next_call() {
    World::new(1).block_on(async |world| {
        let (server, commits) = (Host::new(&world), Count::default());
        let ring = server.ring.clone();
        let handler = move |call: Call| {
            let (ring, commits) = (ring.clone(), commits.clone());
            async move {
                if !call.header.is_empty() {
                    commits.add();
                    return Ok(Reply::default());
                }
                let body = ring.alloc_reply(BLOCK).await?;
                commits.reach(1).await;
                Ok(Reply::new(b"", body))
            }
        };
        let _serving = server.serve(16, handler).await;
        let channel = Host::new(&world).channel_to(&server);
        let reads = call_many(&channel, 8);
        sleep(100 * MILLISECOND).await;
        timeout(SECOND, channel.call(b"commit", None)).await.expect("it starts").unwrap();
        assert_eq!(timeout(SECOND, reads.join_all()).await.unwrap(), vec![Ok(()); 8]);
    });
}

#[test]
fn handlers_whose_first_buffers_fill_the_arena_do_not_wait_for_ever() {
    for (callers, calls) in [(32, 1), (16, 2)] {
        World::new(1).block_on(async |world| {
            let server = Host::with(&world, |it| it.max_connections = 33);
            let _serving = serve_reads(&server, 1000, &[BLOCK / 2; 2], SECOND).await;
            let hosts = Vec::from_iter((0..callers).map(|_| Host::new(&world)));
            let reads = hosts.iter().map(|it| call_many(&it.channel_to(&server), calls));
            let all = JoinSet::from_iter(reads.map(JoinSet::join_all)).join_all();
            let outcomes = timeout(15 * SECOND, all).await.expect("they end").concat();
            assert!(outcomes.iter().any(Result::is_err), "the arena was meant to fill");
            hosts[0].channel_to(&server).with_timeout(2 * SECOND).call(b"", None).await.unwrap();
        });
    }
}

#[test]
fn nor_do_handlers_whose_first_buffers_are_in_no_share() {
    World::new(1).block_on(async |world| {
        let server = Host::with(&world, |it| (it.send_bytes, it.max_message) = (BLOCK, BLOCK / 4));
        let _serving = serve_reads(&server, 1000, &[8192, BLOCK / 16], SECOND).await;
        let reads = call_many(&Host::new(&world).channel_to(&server), 100);
        let outcomes = timeout(100 * SECOND, reads.join_all()).await.expect("they end");
        assert!(outcomes.iter().any(Result::is_err), "the arena was meant to fill");
    });
}

#[test]
fn the_stream_of_a_fan_out_ends_at_its_quorum_and_lets_late_calls_go_on() {
    World::new(1).block_on(async |world| {
        let [caller, quick, slow] = [(); 3].map(|()| Host::new(&world));
        let (_serving, bound) = (quick.serve(1, echo).await, slow.bind().await);
        let ring = &caller.ring;
        let to = [ring.connect(&quick.address).await, ring.connect(&slow.address).await];
        let (to, body) = (to.map(Result::unwrap), ring.alloc(BLOCK).await.unwrap());
        let mut stream = ring.stream(Op::fan_out(&to, 1).body(body).user_data(7)).unwrap();
        for more in [true, false] {
            let next = stream.next().await.unwrap();
            assert_eq!((next.user_data, next.more, next.result.is_ok()), (7, more, true));
        }
        assert!(timeout(SECOND, stream.next()).await.expect("it has ended").is_none());
        drop(stream);
        sleep(SECOND).await;
        let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
        let note = move |call: Call| {
            tell.send(call.body.map(|body| body.len())).unwrap();
            async { Ok(Reply::default()) }
        };
        let _serving = tokio::spawn(bound.run(note, pending::<()>()));
        assert_eq!(timeout(SECOND, told.recv()).await.expect("it arrives"), Some(Some(BLOCK)));
    });
}

#[test]
fn further_buffers_wait_for_as_long_as_room_comes_back() {
    for first in [100, BLOCK / 16] {
        World::new(1).block_on(async |world| {
            let server = Host::with(&world, |it| it.max_connections = 20);
            let ring = server.ring.clone();
            let read = move |_| {
                let ring = ring.clone();
                async move {
                    let sums = Part::from(ring.alloc_reply(first).await?);
                    let data = Part::from(ring.alloc_reply(BLOCK - first).await?);
                    sleep(4 * SECOND).await;
                    Ok(Reply::new(b"", vec![sums, data]))
                }
            };
            let _serving = server.serve(1000, read).await;
            let hosts = [(); 20].map(|()| Host::new(&world));
            let reads = hosts.iter().map(|it| call_many(&it.channel_to(&server), 4));
            let all = JoinSet::from_iter(reads.map(JoinSet::join_all)).join_all();
            assert_eq!(timeout(100 * SECOND, all).await.unwrap().concat(), vec![Ok(()); 80]);
        });
    }
}

#[test]
fn a_disk_that_pauses_fails_no_read_that_waits_for_its_callers_share() {
    World::new(1).block_on(async |world| {
        let (server, resumes) = (Host::new(&world), tokio::time::Instant::now() + 30 * SECOND);
        let ring = server.ring.clone();
        let read = move |_| {
            let ring = ring.clone();
            async move {
                let body = ring.alloc_reply(BLOCK).await?;
                tokio::time::sleep_until(resumes).await;
                Ok(Reply::new(b"", body))
            }
        };
        let _serving = server.serve(1000, read).await;
        let reads = call_many(&Host::new(&world).channel_to(&server), 100);
        assert_eq!(timeout(35 * SECOND, reads.join_all()).await.unwrap(), vec![Ok(()); 100]);
    });
}

#[test]
fn a_small_reply_passes_the_large_ones_that_its_caller_has_no_room_for() {
    World::new(1).block_on(async |world| {
        let server = Host::new(&world);
        let ring = server.ring.clone();
        let read = move |call: Call| {
            let (ring, len) = (ring.clone(), if call.header.is_empty() { BLOCK } else { 100 });
            async move { Ok(Reply::new(b"", ring.alloc_reply(len).await?)) }
        };
        let _serving = server.serve(1000, read).await;
        let channel = Host::new(&world).channel_to(&server);
        let _held = JoinSet::from_iter(
            std::iter::repeat_n(channel.clone(), 40)
                .map(|it| async move { it.call(b"", None).await }),
        );
        sleep(100 * MILLISECOND).await;
        timeout(10 * MILLISECOND, channel.call(b"small", None)).await.expect("it passes").unwrap();
    });
}

#[test]
fn an_allocation_that_waits_for_its_callers_share_times_out_and_can_be_cancelled() {
    World::new(1).block_on(async |world| {
        let (server, ends) = (Host::new(&world), [Count::default(), Count::default()]);
        let (ring, counts) = (server.ring.clone(), ends.clone());
        let read = move |_| {
            let (ring, counts) = (ring.clone(), counts.clone());
            async move {
                sleep(10 * MILLISECOND).await;
                for (count, kind) in counts.iter().zip([ErrorKind::TimedOut, ErrorKind::Cancelled])
                {
                    let done = ring
                        .run(Op::alloc_reply(BLOCK).timeout(SECOND * 3 / 2).user_data(7))
                        .await?;
                    let Err(error) = done.result else { return Ok(Reply::new(b"", done.body)) };
                    assert_eq!(error.kind(), kind);
                    count.add();
                }
                Ok(Reply::default())
            }
        };
        let _serving = server.serve(1000, read).await;
        let _silent = freeze_caller(&world, &server, 11).await;
        sleep(SECOND).await;
        assert_eq!(ends[0].get(), 0);
        sleep(SECOND / 2).await;
        assert_eq!(ends[0].get(), 3);
        assert_eq!(server.ring.stats().await.unwrap().reactors[0].clients[0].timeouts, 3);
        server.ring.run(Op::cancel(7)).await.unwrap();
        timeout(MILLISECOND * 10, ends[1].reach(3)).await.unwrap();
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
    for fans_out in [false, true] {
        World::new(1).block_on(async |world| {
            let (server, caller) = (Host::new(&world), Host::with(&world, |it| it.ring_depth = 64));
            let slow = async |call: Call| {
                sleep((10 + u32::from(call.header[0]) % 7) * MILLISECOND).await;
                Ok(Reply::default())
            };
            let _serving = server.serve(1000, slow).await;
            let (to, mut tasks) =
                (caller.ring.connect(&server.address).await.unwrap(), JoinSet::new());
            for (nth, ring) in (0..200).zip(std::iter::repeat(caller.ring.clone())) {
                tasks.spawn(async move {
                    let (header, replicas) = ([nth], [to; 2]);
                    let op = || if fans_out { Op::fan_out(&replicas, 2) } else { Op::call(to) };
                    while ring.run(op().header(&header).within_level(0)).await.is_ok() {}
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
}

#[test]
fn channels_that_connect_on_a_full_ring_leave_forwarded_calls_their_slots() {
    World::new(1).block_on(async |world| {
        let tune = |it: &mut Config| (it.ring_depth, it.max_connections) = (64, 80);
        let [node, replica, silent] = [(); 3].map(|()| Host::with(&world, tune));
        let (_serving, _bound) = (replica.serve(1000, echo).await, silent.bind().await);
        let (to, blocked) = (node.ring.connect(&replica.address).await, node.channel_to(&silent));
        blocked.connect().await.unwrap();
        let _blockers = call_many(&blocked, 100);
        sleep(SECOND).await;
        let channels = [(); 70].map(|()| node.channel_to(&replica));
        for channel in &channels {
            timeout(SECOND, channel.connect()).await.expect("it has a slot").unwrap();
        }
        let replicas = [to.unwrap(); MAX_REPLICAS];
        let forwarded = node.ring.run(Op::fan_out(&replicas, MAX_REPLICAS).within_level(0));
        timeout(SECOND, forwarded).await.expect("its reserve is free").unwrap();
    });
}

#[test]
fn exposures_leave_slots_for_the_calls_that_name_them() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::with(&world, |it| it.ring_depth = 16));
        let _serving = server.serve(100, echo).await;
        let to = caller.ring.connect(&server.address).await.unwrap();
        let lend = |ring: SharedRing| async move {
            let expose = Op::expose(to, ring.pool().alloc(8).unwrap(), Rights::READ);
            let Ok(Event::Exposed(region)) = ring.run(expose).await.unwrap().result else {
                panic!("it was not exposed")
            };
            ring.run(Op::call(to)).await.unwrap().result.unwrap();
            ring.run(Op::revoke(region)).await.unwrap().result.unwrap();
        };
        let tasks = JoinSet::from_iter(std::iter::repeat_n(caller.ring.clone(), 40).map(lend));
        timeout(SECOND, tasks.join_all()).await.expect("the calls have slots");
    });
}

#[test]
fn more_channels_than_the_ring_holds_leave_slots_for_the_calls_of_the_others() {
    World::new(1).block_on(async |world| {
        let tune = |it: &mut Config| (it.ring_depth, it.max_connections) = (64, 400);
        let [server, caller] = [(); 2].map(|()| Host::with(&world, tune));
        let _serving = server.serve(100, echo).await;
        let channels = [(); 330].map(|()| caller.channel_to(&server).with_timeout(2 * SECOND));
        let mut failed = 0;
        for channel in &channels {
            failed += usize::from(channel.connect().await.is_err());
        }
        for _ in 0..20 {
            channels[0].call(b"", None).await.unwrap();
            sleep(100 * MILLISECOND).await;
        }
        let expose =
            Op::expose(Connection::LOCAL, caller.ring.pool().alloc(8).unwrap(), Rights::READ);
        timeout(SECOND, caller.ring.run(expose.within_level(0)))
            .await
            .expect("it has a slot")
            .unwrap();
        let stalled =
            caller.ring.stats().await.unwrap().reactors.remove(0).clients.remove(0).stalled;
        assert!(failed == 14 && stalled[0].remedy.contains("ring_depth"), "{failed}, {stalled:?}");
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

#[test]
fn allocations_leave_reserved_slots_for_the_replies_that_free_their_memory() {
    World::new(1).block_on(async |world| {
        let server = Host::with(&world, |it| it.ring_depth = 1024);
        let (reader, silent, ring) = (Host::new(&world), Host::new(&world), server.ring.clone());
        let read = move |_| {
            let ring = ring.clone();
            async move { Ok(Reply::new(b"", ring.alloc_reply(BLOCK).await?)) }
        };
        let (_serving, _bound) = (server.serve(1000, read).await, silent.bind().await);
        let (reads, blocked) = (reader.channel_to(&server), server.channel_to(&silent));
        reads.connect().await.and(blocked.connect().await).unwrap();
        let _blockers = call_many(&blocked, 1024);
        sleep(10 * MILLISECOND).await;
        let outcomes = timeout(SECOND, call_many(&reads, 900).join_all()).await;
        assert_eq!(outcomes.expect("nothing is stuck"), vec![Ok(()); 900]);
    });
}

#[test]
fn a_reply_that_passes_an_allocation_may_use_the_pages_that_this_cannot() {
    World::new(1).block_on(async |world| {
        let ring = Host::new(&world).ring;
        let (mut held, zones) = (Vec::new(), 3);
        while let Ok(buf) = timeout(MILLISECOND, ring.alloc(BLOCK)).await {
            held.push(buf);
        }
        let waiter = ring.clone();
        let _waiter = JoinSet::from_iter([async move { waiter.alloc(BLOCK).await }]);
        sleep(MILLISECOND).await;
        for _ in 0..1 + zones {
            held.push(timeout(SECOND, ring.alloc_reply(BLOCK)).await.expect("there is room"));
        }
    });
}

#[test]
fn calls_that_wait_for_a_dead_server_hold_up_no_others_and_end_on_time() {
    World::new(1).block_on(async |world| {
        let (server, dead) = (Host::new(&world), Host::new(&world));
        let caller = Host::with(&world, |it| it.ring_depth = 64);
        let _serving = server.serve(1, echo).await;
        let waiting = call_many(&caller.channel_to(&dead).with_timeout(2 * SECOND), 500);
        sleep(100 * MILLISECOND).await;
        caller.channel_to(&server).with_timeout(100 * MILLISECOND).call(b"", None).await.unwrap();
        let outcomes = timeout(2 * SECOND, waiting.join_all()).await.unwrap();
        assert!(outcomes.into_iter().all(|it| it.unwrap_err().kind() == ErrorKind::TimedOut));
        let stats = &caller.ring.stats().await.unwrap().reactors[0].clients[0];
        assert_eq!((stats.stalls, stats.timeouts), (0, 500));
    });
}

#[test]
fn operations_that_time_out_without_a_slot_are_counted_and_end_their_stall() {
    World::new(1).block_on(async |world| {
        let (deaf, caller) = (Host::new(&world), Host::with(&world, |it| it.ring_depth = 1));
        let (_bound, channel) = (deaf.bind().await, caller.channel_to(&deaf));
        channel.connect().await.unwrap();
        let _holder = call_many(&channel, 1);
        sleep(MILLISECOND).await;
        let _sleeper = call_many(&caller.channel_to(&caller).with_timeout(9 * SECOND), 1);
        call_many(&channel.with_timeout(2 * SECOND), 3).join_all().await;
        sleep(SECOND).await;
        let stats = &caller.ring.stats().await.unwrap().reactors[0].clients[0];
        assert_eq!((stats.timeouts, stats.stalls, &stats.stalled[..]), (3, 1, &[][..]));
    });
}

#[test]
fn a_full_server_runs_forwarded_requests_side_by_side() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::new(&world));
        let itself = server.channel_to(&server);
        let handler = move |call: Call| {
            let itself = itself.clone();
            async move {
                match call.header.is_empty() {
                    true => drop(itself.call(b"forwarded", None).await?),
                    false => sleep(10 * MILLISECOND).await,
                }
                Ok(Reply::default())
            }
        };
        let _serving = server.serve(16, handler).await;
        // One at a time, they take 4 s.
        let outcomes =
            timeout(2 * SECOND, call_many(&caller.channel_to(&server), 400).join_all()).await;
        assert_eq!(outcomes.expect("several run at once"), vec![Ok(()); 400]);
    });
}

#[test]
fn cancelling_all_on_a_connection_reaches_a_fan_out_that_waits_for_slots() {
    World::new(1).block_on(async |world| {
        let caller = Host::with(&world, |it| it.ring_depth = 4);
        let (silent, replica) = (Host::new(&world), Host::new(&world));
        let (_bound, _serving) = (silent.bind().await, replica.serve(1, echo).await);
        let (blocked, ring) = (caller.channel_to(&silent), caller.ring.clone());
        let to = [blocked.connect().await.unwrap(), ring.connect(&replica.address).await.unwrap()];
        let _blockers = call_many(&blocked, 4);
        sleep(MILLISECOND).await;
        let fan_out = tokio::spawn(async move {
            let mut failures = Vec::new();
            let note = |it: Completion| {
                failures.extend(it.result.err().map(|error| (it.connection, error.kind())))
            };
            ring.run_each(Op::fan_out(&to, 2), note).await.map(|_| failures).unwrap()
        });
        sleep(MILLISECOND).await;
        let cancelled = caller.ring.run(Op::cancel_all_on(to[0])).await.unwrap();
        assert!(matches!(cancelled.result, Ok(Event::Value(5))), "{cancelled:?}");
        let failures = timeout(SECOND, fan_out).await.expect("it ends").unwrap();
        assert_eq!(failures, [(to[0], ErrorKind::Cancelled)]);
    });
}
