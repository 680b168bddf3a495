//! After the faults: everything ends, everything works again, and nothing is left over.

use super::paths::PLACES;
use super::peer::{Habits, Peer, Pending, Task};
use super::{Mood, Run};
use std::time::Duration;
use verbring::sim::{Fault, Objects, RETRY_BUDGET};
use verbring::{Connection, Op};

/// Far longer than any timer of a run, and than the back-off between reconnects.
const PATIENCE: Duration = Duration::from_secs(30);

impl Run {
    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let end = self.world.now() + PATIENCE;
        while !holds(self) {
            if self.world.now() > end {
                for (at, peer) in self.peers.iter().enumerate() {
                    eprintln!("peer {at} has {:?} to answer, and awaits:", peer.requests);
                    peer.open.iter().for_each(|(id, pending)| eprintln!("  {id}: {pending:?}"));
                    eprintln!("{:?}", self.world.stats(self.hosts[peer.host][0]));
                }
                self.ledger.missing().inspect(|id| eprintln!("message {id} has not arrived"));
                panic!("it never came about that {what}");
            }
            self.tick();
        }
    }

    #[track_caller]
    fn drain(&mut self) {
        self.until("every operation ended", |run| {
            run.peers.iter().all(|peer| {
                let is_done = peer.open.values().all(Pending::is_multishot);
                is_done
                    && peer.requests.is_empty()
                    && peer.offers.is_empty()
                    && peer.held.is_empty()
            })
        });
    }

    pub fn heal(&mut self) {
        self.mood = Mood::Healing;
        (0..self.hosts.len()).for_each(|host| self.inject(host, Fault::Heal));
        self.peers.iter_mut().for_each(|peer| peer.habits = Habits::GOOD);
        // A region takes a slot, and room that replies may be waiting for.
        self.until("every region was given up", |run| {
            for exposure in run.exposures.values_mut().filter(|it| it.region.is_some()) {
                exposure.audit();
                exposure.region = None;
            }
            let mut open = run.peers.iter().flat_map(|peer| peer.open.values());
            !open.any(|pending| matches!(pending.task, Task::Expose))
        });
        self.drain();
        self.exposures.values_mut().for_each(|exposure| exposure.region = None);
        if self.is_calm && self.has_paths {
            self.await_paths();
        }
        if !self.is_calm {
            // Whatever the faults have doomed has to show itself by then.
            let keepalives = self.peers.iter().map(|peer| peer.client.config().keepalive);
            self.pass(keepalives.max().unwrap() * 3 / 2 + RETRY_BUDGET);
            self.drain();
            for Peer { up, client, .. } in self.peers.iter_mut().filter(|peer| peer.was_deaf) {
                up.retain(|&connection| client.connection_info(connection).is_ok());
            }
        }
    }

    pub fn demand_progress(&mut self) {
        self.prove_connections();
        self.close_all(false);
        let peers = self.peers.len();
        let places = if self.has_paths { PLACES } else { 1 };
        if self.peers.iter().all(|peer| peer.client.config().max_connections / places > peers) {
            self.until("every reconnecting connection was up", |run| {
                (0..peers).all(|at| {
                    run.reconnecting(at).is_none_or(|(_, it)| run.peers[at].up.contains(&it))
                })
            });
            self.drain();
            self.prove_connections();
        }
        self.close_all(true);
        for at in 0..peers {
            self.mood = Mood::Demanding;
            self.dial(at, (at + 1) % peers, false).expect("the ring is empty");
            self.drain();
            self.prove_connections();
            self.close_all(true);
        }
    }

    /// Sends the largest call, reply and message over every connection that is up, both ways at
    /// once.
    fn prove_connections(&mut self) {
        self.mood = Mood::Demanding;
        for at in 0..self.peers.len() {
            for connection in self.peers[at].up.clone() {
                let len = self.limit(at, connection);
                self.until("a call could be made", |run| run.call(at, connection, len).is_some());
                self.until("a message fit", |run| run.send(at, connection, len, None).is_some());
            }
        }
        self.drain();
        self.until("every message arrived", |run| run.ledger.missing().is_none());
        self.mood = Mood::Healing;
    }

    /// Closes from the dialling side, and waits until the other side has heard.
    fn close_all(&mut self, reconnecting_too: bool) {
        self.until("the connections were closed", |run| {
            let mut is_done = true;
            for at in 0..run.peers.len() {
                let peer = &run.peers[at];
                let is_due = |it: &&Connection| reconnecting_too || !peer.routes[it].reconnects;
                let due: Vec<_> = peer.up.iter().filter(is_due).copied().collect();
                let dialled = due.iter().copied().find(|it| peer.routes[it].is_dialler);
                let reconnecting = run.reconnecting(at).filter(|_| reconnecting_too);
                is_done &= due.is_empty() && reconnecting.is_none();
                let is_closing =
                    peer.open.values().any(|it| matches!(it.task, Task::Close | Task::Local));
                match (dialled, reconnecting) {
                    _ if is_closing => {}
                    (Some(connection), _) => run.close(at, connection),
                    (_, Some((id, _))) => {
                        _ = run.submit(at, Op::cancel(id), Pending::new(Task::Local))
                    }
                    _ => {}
                }
            }
            is_done
        });
        self.drain();
        if reconnecting_too {
            self.until("no queue pair or window was left", |run| {
                run.hosts.iter().all(|host| run.world.objects(host[0]).queue_pairs == 0)
            });
            // A connection counts until its reactor has heard of that. One step may skip a reactor
            // that has work, but two idle ones in a row cannot.
            self.until("the reactors were idle", |run| !run.tick() && !run.tick());
        }
    }

    pub fn wind_up(&mut self) {
        for at in 0..self.peers.len() {
            self.peers[at].habits = Habits { listens: false, receives: false, ..Habits::GOOD };
            self.submit(at, Op::shutdown(), Pending::new(Task::Shutdown)).expect("there is a slot");
        }
        self.until("the pools and reactors were as at the start", |run| {
            run.peers.iter().all(|peer| {
                let stats = run.world.stats(run.hosts[peer.host][0]);
                let mut clients = stats.reactors.iter().flat_map(|reactor| &reactor.clients);
                clients.all(|it| it.in_flight + it.receive_in_use == 0 && it.connections.is_empty())
                    && peer.open.is_empty()
                    && peer.client.pool().in_use() == 0
            })
        });
        self.exposures.values().for_each(|exposure| exposure.audit());
        self.peers.clear();
        self.until("every device object was destroyed", |run| {
            run.hosts.iter().all(|host| run.world.objects(host[0]) == Objects::default())
        });
        self.until("every heap buffer was dropped", |run| run.heap.lent() == 0);
        self.heap.audit();
    }
}
