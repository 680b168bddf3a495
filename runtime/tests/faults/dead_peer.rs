//! On the default timers, a killed peer is noticed within 1 s and a frozen one within 5 s.

use crate::guest::noticed_within;
use crate::order::{COUNTER, REGION_LEN, Verb, region_bytes};
use crate::peer::{Line, Peer, default_timers};
use crate::support::{End, Expect, KIB, MAX_MESSAGE, MIB, MOMENT, Net, SMALL, Ticket};
use std::time::{Duration, Instant};
use verbring::{Config, ErrorKind, Op, Outcome, Rights};

#[derive(Clone, Copy, PartialEq)]
enum Death {
    Killed,
    Frozen,
}

macro_rules! both_deaths {
    ($($scenario:ident: $killed:ident, $frozen:ident;)*) => {$(
        pub fn $killed(net: &Net) {
            $scenario(&Scene::new(net, Death::Killed));
        }

        pub fn $frozen(net: &Net) {
            $scenario(&Scene::new(net, Death::Frozen));
        }
    )*};
}

both_deaths! {
    idle: killed_idle, frozen_idle;
    busy: killed_busy, frozen_busy;
    exhausted: killed_exhausted, frozen_exhausted;
    in_each_phase: killed_in_each_phase, frozen_in_each_phase;
}

struct Scene<'a> {
    end: End<'a>,
    peer: Peer,
    death: Death,
}

impl<'a> Scene<'a> {
    fn new(net: &'a Net, death: Death) -> Self {
        let end = net.end_with(|config| {
            default_timers(config);
            (config.send_bytes, config.ring_depth, config.max_connections) = (10 * MIB, 256, 12);
        });
        Self { end, peer: Peer::server(net, default_timers), death }
    }

    fn line(&self) -> Line<'_> {
        Line::open(&self.end, &self.peer.address)
    }

    /// `since` is when the peer was frozen, if it is already. Each of `ends` awaits the end of a
    /// connection.
    #[track_caller]
    fn strike(&self, since: Option<Instant>, ends: &[Ticket]) {
        let (struck, limit) = match self.death {
            Death::Killed => (Instant::now(), 1),
            Death::Frozen => (since.unwrap_or_else(Instant::now), 5),
        };
        if self.death == Death::Killed {
            self.peer.kill()
        } else {
            self.peer.freeze()
        }
        for &ticket in ends {
            let done = self.end.finish(ticket);
            let error = done.disconnected();
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        }
        noticed_within(limit, struck);
    }

    #[track_caller]
    fn lost(&self, ticket: Ticket) -> Outcome {
        let error = self.end.finish(ticket).result.expect_err("the operation fails");
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        error.outcome()
    }

    fn outlast_keepalive(&self, end: Ticket) {
        self.end.net.pass(Config::default().keepalive + Duration::from_secs(1));
        assert!(!self.end.has(end), "a living peer was given up");
    }
}

fn idle(scene: &Scene) {
    let line = scene.line();
    let end = line.await_end();
    if scene.death == Death::Frozen {
        scene.outlast_keepalive(end);
    }
    scene.strike(None, &[end]);
    assert_eq!(scene.end.run(Op::call(line.to)).result.unwrap_err().outcome(), Outcome::NotSent);
}

fn busy(scene: &Scene) {
    let line = scene.line();
    let (end, size) = (line.await_end(), |nth: usize| [64, SMALL + 1, 300 * KIB][nth % 3]);
    let calls: Vec<_> = (0..36).map(|nth| line.call(Verb::Echo, size(nth), nth)).collect();
    let held = line.call(Verb::Hold, 64, 0);
    scene.end.net.until_completed(|| scene.end.has(calls[2]));
    // From here on the reactor has them all.
    scene.end.run(Op::nop()).done();
    scene.strike(None, &[end]);
    scene.lost(held);
    for (nth, call) in calls.into_iter().enumerate() {
        let done = scene.end.finish(call);
        match &done.result {
            Ok(_) => drop(done.carrying(Verb::Echo.of(size(nth), nth).bytes())),
            Err(error) => assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}"),
        }
    }
}

/// The peer's arena and credits, and this side's pool, are all used up.
fn exhausted(scene: &Scene) {
    let line = scene.line();
    let end = line.await_end();
    let sizes = [MAX_MESSAGE; 3].into_iter().chain([SMALL; 150]);
    let calls: Vec<_> = sizes.map(|len| line.call(Verb::Hold, len, len)).collect();
    let _all_the_rest = scene.end.refill(0);
    scene.outlast_keepalive(end);
    assert_ne!(scene.end.connection_stats(line.to).queued, 0, "the calls were meant to stall");
    scene.strike(None, &[end]);
    let outcomes: Vec<_> = calls.into_iter().map(|call| scene.lost(call)).collect();
    assert_eq!([outcomes[0], outcomes[152]], [Outcome::Unknown, Outcome::NotSent]);
}

/// One connection is in each phase when the peer dies.
fn in_each_phase(scene: &Scene) {
    let end = &scene.end;
    let lines = [(); 7].map(|()| scene.line());
    let [awaiting, announced, fetching, writing, adding, revoking, closing] = &lines;
    let ends = [awaiting, announced, fetching, writing, adding, revoking].map(Line::await_end);
    let mut doomed = vec![awaiting.call(Verb::Hold, 64, 0), closing.call(Verb::Hold, 64, 0)];
    let regions = [writing.region(), adding.region()];
    let exposed = end.run(Op::expose(revoking.to, end.alloc(SMALL), Rights::ALL)).exposed();
    let half_fetched = fetching.call(Verb::Fetch, MAX_MESSAGE, 1);

    let since = Instant::now();
    scene.peer.freeze();
    doomed.push(announced.call(Verb::Echo, MAX_MESSAGE, 2));
    doomed.push(end.submit(Op::fetch_add(adding.to, regions[1], COUNTER as u64, 1)));
    doomed.push(end.submit(Op::close(closing.to)));
    // A NIC does this one for a frozen process.
    let write =
        end.submit(Op::write(writing.to, regions[0], 0, end.buf(region_bytes(0, REGION_LEN))));
    let revoke = end.submit(Op::revoke(exposed));
    let connect = end.submit(Op::connect(&scene.peer.address).timeout(Duration::from_secs(4)));
    // From here on the reactor has them.
    end.run(Op::nop()).done();
    end.net.pass(MOMENT);

    scene.strike(Some(since), &ends);
    doomed.into_iter().for_each(|ticket| _ = scene.lost(ticket));
    for done in [half_fetched, write].map(|ticket| end.finish(ticket)) {
        assert!(done.result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::PeerLost));
    }
    assert!(end.finish(revoke).done().body.is_some(), "the region's buffer comes back");
    assert_eq!(end.finish(connect).result.unwrap_err().outcome(), Outcome::NotSent);
}

pub fn a_server_outlives_clients_killed_in_mid_transfer(net: &Net) {
    let (mut server, end) = (Peer::server(net, |_| ()), net.end());
    for round in 1..=3 {
        let client = Peer::loader(net, &server.address, |_| ());
        // Frozen first, so that the server is left with transfers both ways.
        if round == 2 {
            client.freeze();
            net.pass(MOMENT);
        }
        client.kill();
        server.until("the death is noticed", |report| report.lost + report.closed == round);
        server.settle();
    }
    let line = Line::open(&end, &server.address);
    line.echo(MAX_MESSAGE, 1);
    line.close();
    server.settle();
    server.finish();
}
