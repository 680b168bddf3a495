//! Tokio's channel: in virtual time, and then under real threads.

use crate::servers::{Count, Host, MILLISECOND, SECOND, call_many, echo, gated};
use crate::{MODES, PATIENCE, address, config};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use verbring::nonblocking::{Channel, Server, SharedRing};
use verbring::sim::{Fault, World};
use verbring::{Bytes, Call, Client, ErrorKind, Event, Op, Outcome, Reply};

async fn connections(host: &Host) -> usize {
    sleep(100 * MILLISECOND).await;
    host.ring.stats().await.unwrap().reactors[0].clients[0].connections.len()
}

#[test]
fn it_connects_once_it_is_used_and_closes_with_its_last_clone() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let (_serving, channel) = (server.serve(8, echo).await, caller.channel_to(&server));
        assert_eq!(connections(&server).await, 0);
        assert_eq!(call_many(&channel, 50).join_all().await, vec![Ok(()); 50]);
        assert_eq!(connections(&server).await, 1);
        channel.close().await.unwrap();
        assert_eq!(connections(&server).await, 0);
        channel.call(b"", None).await.unwrap();
        drop(channel);
        assert_eq!(connections(&server).await, 0);

        // One that is still dialling stops.
        _ = caller.channel_to(&caller).with_timeout(SECOND).connect().await.unwrap_err();
        assert_eq!(connections(&caller).await, 0);
        assert_eq!(caller.ring.stats().await.unwrap().reactors[0].clients[0].in_flight, 0);
    });
}

#[test]
fn each_call_waits_until_its_own_deadline_and_then_hears_the_cause() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let channel = caller.channel_to(&server);
        let patient = call_many(&channel.with_timeout(60 * SECOND), 3);
        for (timeout, waits) in [(Some(50 * MILLISECOND), 50 * MILLISECOND), (None, 10 * SECOND)] {
            let (started, body) = (Instant::now(), caller.ring.alloc(9).await.unwrap());
            let error = channel.with_timeout(timeout).call(b"", body).await.unwrap_err();
            assert!((waits..waits + 5 * MILLISECOND).contains(&started.elapsed()));
            assert_eq!((error.kind(), error.outcome()), (ErrorKind::TimedOut, Outcome::NotSent));
            let line = error.to_string();
            assert!(
                line.contains(&server.address) && line.contains("nobody is listening"),
                "{line}"
            );
        }
        let _serving = server.serve(8, echo).await;
        assert_eq!(patient.join_all().await, vec![Ok(()); 3]);
        assert_eq!(caller.ring.pool().in_use(), 0);
    });
}

#[test]
fn what_waiting_will_not_mend_fails_at_once_and_is_tried_again() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let started = Instant::now();
        for error in call_many(&Channel::new(&caller.ring, "udp://x"), 3).join_all().await {
            assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let mut listen = server.ring.stream(Op::listen(&server.address)).unwrap();
        listen.next().await.unwrap().result.unwrap();
        let channel = caller.channel_to(&server);
        for (decide, kind) in
            [(Op::reject as fn(_) -> _, Some(ErrorKind::Rejected)), (Op::accept, None)]
        {
            let answer =
                async { server.ring.run(decide(listen.next().await.unwrap().connection)).await };
            let (connected, _) = tokio::join!(channel.connect(), answer);
            assert_eq!(connected.err().map(|error| error.kind()), kind);
        }
        assert!(started.elapsed() < SECOND);
    });
}

#[test]
fn restarts_under_load_lose_no_call_and_repeat_none() {
    for seed in 0..8 {
        World::new(seed).block_on(async |world| {
            let [server, caller] = [(); 2].map(|()| Host::new(&world));
            let (channel, mut callers) = (caller.channel_to(&server), JoinSet::new());
            for task in 0..16_u8 {
                let channel = channel.clone();
                callers.spawn(async move {
                    for nth in 0..40_u8 {
                        let sent = Bytes::from(vec![nth; 1 << task]);
                        let body = channel.ring().share(&sent).await.unwrap();
                        let reply = channel.call(&[task, nth], body).await.unwrap();
                        assert_eq!(Bytes::from(reply.body.unwrap()), sent);
                    }
                });
            }
            let (served, count) = (Arc::new(Mutex::new(Vec::new())), Count::default());
            for restart in 1..=8 {
                let (served, counted) = (Arc::clone(&served), count.clone());
                let handler = move |call: Call| {
                    served.lock().unwrap().push(call.header.to_vec());
                    let pause = sleep(MILLISECOND * (counted.add() % 3) as u32);
                    async { (pause.await, echo(call).await).1 }
                };
                let serving = server.serve(4, handler).await;
                count.reach(80 * restart).await;
                serving.stop().await.unwrap();
            }
            callers.join_all().await;
            assert_eq!(served.lock().unwrap().len(), 16 * 40);
        });
    }
}

#[test]
fn a_call_that_may_have_arrived_is_not_sent_again() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let (started, channel) = (Count::default(), caller.channel_to(&server));
        let count = started.clone();
        let handler = move |call: Call| {
            let pause = sleep(if count.add() == 1 { 30 * SECOND } else { MILLISECOND });
            async { (pause.await, echo(call).await).1 }
        };
        let (_serving, first) = (server.serve(8, handler).await, call_many(&channel, 1));
        started.reach(1).await;
        world.with(|world| world.inject(server.ip, Fault::LinkDown)).unwrap();
        assert_eq!(first.join_all().await[0].as_ref().unwrap_err().outcome(), Outcome::Unknown);
        let second = call_many(&channel.with_timeout(60 * SECOND), 1);
        sleep(SECOND).await;
        world.with(|world| world.inject(server.ip, Fault::LinkUp)).unwrap();
        assert_eq!((second.join_all().await, started.get()), (vec![Ok(())], 2));
    });
}

#[test]
fn allocations_wait_for_room_without_holding_other_tasks_up() {
    World::new(1).block_on(async |world| {
        let ring = Host::new(&world).ring;
        let hoard = Vec::from_iter(std::iter::from_fn(|| ring.pool().alloc(1 << 18).ok()));
        let (waiter, bytes) = (ring.clone(), Bytes::from(vec![7; 5000]));
        let copy = tokio::spawn(async move { waiter.share(&bytes).await });
        sleep(SECOND / 2).await;
        assert!(!copy.is_finished() && ring.alloc_reply(5000).await.is_ok());
        drop(hoard);
        assert_eq!(*copy.await.unwrap().unwrap(), [7; 5000]);
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn real_servers_restart_under_load_on_every_mode() {
    for mode in MODES {
        let attach = || SharedRing::new(&Client::attach(mode.clone(), config()).unwrap()).unwrap();
        let (ring, address, served) = (attach(), address(), Count::default());
        let (channel, mut callers) = (Channel::new(&attach(), &address), JoinSet::new());
        for channel in std::iter::repeat_n(channel.clone(), 32) {
            callers.spawn(async move {
                for nth in 0..200_u8 {
                    assert_eq!(*channel.call(&[nth], None).await.unwrap().header, [nth]);
                }
            });
        }
        for restart in 1..=8 {
            let count = served.clone();
            let server = Server::bind(&ring, &address).await.unwrap().concurrency(8);
            let run =
                server.run(move |call| (count.add(), echo(call)).1, served.reach(800 * restart));
            timeout(PATIENCE, run).await.unwrap().unwrap();
        }
        timeout(PATIENCE, callers.join_all()).await.unwrap();
        assert_eq!(served.get(), 32 * 200);
        assert!(channel.ring().stats().await.unwrap().reactors[0].clients[0].submitted >= 32 * 200);
    }
}

#[test]
fn a_server_that_closes_each_connection_at_once_is_dialled_ever_less_often() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::new(&world));
        let (mut listen, dials) =
            (server.ring.stream(Op::listen(&server.address)).unwrap(), Count::default());
        let (ring, count) = (server.ring.clone(), dials.clone());
        tokio::spawn(async move {
            while let Some(event) = listen.next().await {
                if matches!(event.result, Ok(Event::Incoming)) {
                    count.add();
                    ring.run(Op::accept(event.connection)).await.unwrap();
                    ring.run(Op::close(event.connection)).await.unwrap();
                }
            }
        });
        let channel = caller.channel_to(&server);
        _ = channel.connect().await;
        sleep(10 * SECOND).await;
        assert!((10..30).contains(&dials.get()), "{} dials", dials.get());
    });
}

#[test]
fn the_longest_timeout_waits_longer_for_a_server_than_none() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::new(&world));
        let calls = call_many(&caller.channel_to(&server).with_timeout(Duration::MAX), 1);
        sleep(15 * SECOND).await;
        let _serving = server.serve(1, echo).await;
        assert_eq!(calls.join_all().await, [Ok(())]);
    });
}

#[test]
fn a_call_that_is_turned_back_late_still_waits_for_the_next_server() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::new(&world));
        let (deaf, calls) = (server.bind().await, call_many(&caller.channel_to(&server), 1));
        sleep(15 * SECOND).await;
        drop(deaf);
        sleep(SECOND).await;
        let _serving = server.serve(1, echo).await;
        assert_eq!(calls.join_all().await, [Ok(())]);
    });
}

#[test]
fn a_channel_that_is_closed_while_it_dials_stops_dialling() {
    World::new(1).block_on(async |world| {
        let (server, caller) = (Host::new(&world), Host::new(&world));
        let channel = caller.channel_to(&server);
        channel.with_timeout(MILLISECOND).connect().await.unwrap_err();
        channel.close().await.unwrap();
        let _serving = server.serve(1, echo).await;
        sleep(2 * SECOND).await;
        assert_eq!(connections(&server).await, 0);
    });
}

#[test]
fn a_slow_call_on_a_draining_server_keeps_no_other_from_its_successor() {
    World::new(1).block_on(async |world| {
        let [old, new, caller] = [(); 3].map(|()| Host::new(&world));
        let [(draining, started, old_gate), (_serving, _, new_gate)] =
            [gated(&old, 8).await, gated(&new, 8).await];
        let channel = Channel::new(&caller.ring, &format!("{},{}", old.address, new.address));
        let (handle, slow) = (channel.connect().await.unwrap(), call_many(&channel, 1));
        started.reach(1).await;
        let drained = tokio::spawn(draining.stop());
        sleep(100 * MILLISECOND).await;
        new_gate.add_permits(20);
        let quick = call_many(&channel.with_timeout(100 * MILLISECOND), 20);
        assert_eq!((quick.join_all().await, connections(&new).await), (vec![Ok(()); 20], 1));

        // This one outlasts the drain by more than `grace`.
        let diverted = call_many(&channel, 1);
        sleep(100 * MILLISECOND).await;
        old_gate.add_permits(1);
        assert_eq!((slow.join_all().await, drained.await.unwrap()), (vec![Ok(())], Ok(())));
        sleep(30 * SECOND).await;
        new_gate.add_permits(1);
        assert_eq!(diverted.join_all().await, [Ok(())]);
        assert_eq!((channel.connect().await, connections(&new).await), (Ok(handle), 1));
    });
}

#[test]
fn a_close_fails_neither_another_close_nor_a_later_call() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let ((_serving, started, gate), channel) =
            (gated(&server, 8).await, caller.channel_to(&server));
        let mut tasks = call_many(&channel, 1);
        started.reach(1).await;
        for channel in [channel.clone(), channel.clone()] {
            tasks.spawn(async move { channel.close().await });
        }
        sleep(100 * MILLISECOND).await;
        let later = call_many(&channel, 1);
        sleep(100 * MILLISECOND).await;
        assert!(tasks.try_join_next().is_none());
        gate.add_permits(2);
        assert_eq!(
            (tasks.join_all().await, later.join_all().await),
            (vec![Ok(()); 3], vec![Ok(())])
        );
    });
}

#[test]
fn a_handler_can_send_after_its_callers_deadline() {
    World::new(1).block_on(async |world| {
        let [caller, middle, last] = [(); 3].map(|()| Host::new(&world));
        let ((_last, told, _), next) = (gated(&last, 8).await, middle.channel_to(&last));
        let commit = move |_| {
            let next = next.clone();
            async move {
                sleep(SECOND).await;
                next.send(b"committed", None).await?;
                Ok(verbring::Reply::default())
            }
        };
        let _middle = middle.serve(8, commit).await;
        caller.channel_to(&middle).with_timeout(SECOND / 2).call(b"", None).await.unwrap_err();
        timeout(5 * SECOND, told.reach(1)).await.unwrap();
    });
}

#[test]
fn a_reply_that_is_dropped_before_its_first_poll_ends_its_call() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let mut requests = server.ring.serve(&server.address).await.unwrap();
        let calls = call_many(&caller.channel_to(&server), 2);
        let mut next_reply = async || match requests.next().await.unwrap().result {
            Ok(Event::Request(request)) => Op::reply(request),
            other => panic!("{other:?}"),
        };
        drop(server.ring.run(next_reply().await));
        drop(server.ring.run_each(next_reply().await, drop));
        timeout(5 * SECOND, calls.join_all()).await.unwrap();
    });
}

#[test]
fn a_call_that_is_past_its_deadline_from_the_start_counts_as_a_timeout() {
    World::new(1).block_on(async |world| {
        let [caller, middle, last] = [(); 3].map(|()| Host::new(&world));
        let (_last, next) = (last.serve(8, echo).await, middle.channel_to(&last));
        next.connect().await.unwrap();
        let late = move |_| {
            let next = next.clone();
            async move {
                sleep(SECOND).await;
                next.call(b"", None).await?;
                Ok(verbring::Reply::default())
            }
        };
        let _middle = middle.serve(8, late).await;
        caller.channel_to(&middle).with_timeout(SECOND / 2).call(b"", None).await.unwrap_err();
        sleep(SECOND).await;
        assert_eq!(middle.ring.stats().await.unwrap().reactors[0].clients[0].timeouts, 1);
    });
}

#[test]
fn a_close_takes_in_the_calls_that_went_round_a_draining_server() {
    World::new(1).block_on(async |world| {
        let [old, new, caller] = [(); 3].map(|()| Host::new(&world));
        let [(draining, started, gate), (_serving, diverted, _)] =
            [gated(&old, 8).await, gated(&new, 8).await];
        let channel = Channel::new(&caller.ring, &format!("{},{}", old.address, new.address));
        let _slow = call_many(&channel, 1);
        started.reach(1).await;
        tokio::spawn(draining.stop());
        sleep(100 * MILLISECOND).await;
        let stuck = call_many(&channel, 1);
        diverted.reach(1).await;
        gate.add_permits(1);
        sleep(SECOND).await;
        let closed = channel.with_timeout(SECOND).close().await;
        assert_eq!(
            (closed.unwrap_err().kind(), connections(&caller).await),
            (ErrorKind::TimedOut, 0)
        );
        stuck.join_all().await[0].as_ref().unwrap_err();
    });
}

/// Keeps eight under way, and polls the newest first.
async fn send_in_a_pipeline(channel: Channel, count: u32) {
    let send = async |nth: u32| channel.send(&nth.to_be_bytes(), None).await.unwrap();
    let mut under_way: Vec<Pin<Box<dyn Future<Output = ()> + Send>>> = Vec::new();
    let mut numbers = 0..count;
    poll_fn(|task| {
        under_way.retain_mut(|send| send.as_mut().poll(task).is_pending());
        while let Some(nth) = (under_way.len() < 8).then(|| numbers.next()).flatten() {
            let mut send = Box::pin(send(nth));
            assert!(send.as_mut().poll(task).is_pending());
            under_way.insert(0, send);
        }
        if under_way.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

#[test]
fn a_tasks_messages_keep_their_order_across_restarts() {
    for seed in 0..8 {
        World::new(seed).block_on(async |world| {
            let [server, caller] = [(); 2].map(|()| Host::new(&world));
            let (channel, (heard, mut hearing)) = (caller.channel_to(&server), unbounded_channel());
            let sending = tokio::spawn(send_in_a_pipeline(channel, 2000));
            let mut numbers = Vec::new();
            while numbers.len() < 2000 {
                let heard = heard.clone();
                let handler = move |call: Call| {
                    _ = heard.send(u32::from_be_bytes(call.header[..].try_into().unwrap()));
                    async { Ok(Reply::default()) }
                };
                let serving = server.serve(1, handler).await;
                hearing.recv_many(&mut numbers, 1).await;
                serving.stop().await.unwrap();
                numbers.extend(std::iter::from_fn(|| hearing.try_recv().ok()));
            }
            sending.await.unwrap();
            assert_eq!(numbers, Vec::from_iter(0..2000), "seed {seed}");
        });
    }
}

#[test]
fn a_close_that_is_dropped_goes_on_and_cuts_no_call() {
    World::new(1).block_on(async |world| {
        let [server, caller] = [(); 2].map(|()| Host::new(&world));
        let ((_serving, started, gate), channel) =
            (gated(&server, 8).await, caller.channel_to(&server));
        let calls = call_many(&channel, 3);
        started.reach(3).await;
        timeout(SECOND, channel.close()).await.unwrap_err();
        sleep(SECOND).await;
        gate.add_permits(3);
        assert_eq!(calls.join_all().await, vec![Ok(()); 3]);
        assert_eq!(connections(&server).await, 0);
    });
}
