//! Cutting, freezing and restoring paths in a run that is otherwise calm, so that no connection may
//! be lost and no operation may fail for it.

use super::Run;
use super::peer::Task;
use std::net::IpAddr;
use std::time::Duration;
use verbring::sim::{Fault, Flushes};
use verbring::{PathInfo, PathState};

/// What a connection counts as at most, towards `max_connections`.
pub const PLACES: usize = 4;

/// The connects of one peer in a calm run, few enough for every path to have a place.
pub const MOST_CONNECTS: usize = 2;

impl Run {
    pub fn vex_paths(&mut self, at: usize) {
        if let Some(device) = self.broken_device.take() {
            self.trace(at, format_args!("mends {device}"));
            self.world.inject(device, Fault::LinkUp).unwrap();
            self.world.inject(device, Fault::RestoreDevice).unwrap();
            // A path whose queue pair has just broken still shows as up.
            self.pass(Duration::from_millis(1));
            self.await_paths();
        } else if self.are_all_paths_up() {
            self.break_device(at);
        }
    }

    /// Every path that was lost has to come back.
    pub fn await_paths(&mut self) {
        self.until("every path was up", |run| {
            // A look costs far more than a tick.
            (0..16).for_each(|_| _ = run.tick());
            run.paths().all(|it| it.state == PathState::Up)
        });
    }

    fn paths(&self) -> impl Iterator<Item = PathInfo> {
        let reactors = self.hosts.iter().flat_map(|host| self.world.stats(host[0]).reactors);
        let connections = reactors.flat_map(|it| it.clients).flat_map(|it| it.connections);
        connections.flat_map(|it| it.info.paths)
    }

    /// A connection that is being made has only one.
    fn are_all_paths_up(&self) -> bool {
        let is_connecting = self.peers.iter().any(|peer| {
            peer.open.values().any(|pending| match pending.task {
                Task::Connect { .. } => !peer.up.contains(&pending.connection),
                task => matches!(task, Task::Accept),
            })
        });
        !is_connecting && self.paths().all(|path| path.state == PathState::Up)
    }

    /// Strikes a moment after a burst of work, so that it is caught in any phase.
    fn break_device(&mut self, at: usize) {
        for _ in 0..self.rng.usize(..8) {
            self.send_anything(at);
            self.use_region(at);
        }
        (0..self.rng.usize(..60)).for_each(|_| _ = self.tick());
        let host = self.rng.usize(..self.hosts.len());
        let device: IpAddr = *self.rng.choice(&self.hosts[host]).unwrap();
        let flushes = [Flushes::Purged, Flushes::Kept, Flushes::Withheld][self.rng.usize(..3)];
        if self.one_in(3) {
            let rate = 1 << self.rng.u32(28..33);
            self.world.inject(device, Fault::Bandwidth(rate)).unwrap();
        }
        let fault = match self.rng.u8(..8) {
            // A cable that is put back soon enough only freezes the path.
            0..=3 => Fault::LinkDown,
            4 => Fault::RemoveDevice,
            5 => Fault::BreakCompletionQueue,
            6 => Fault::FailRequest(self.rng.u32(9..=11)),
            _ => Fault::BreakQueuePair,
        };
        self.trace(host, format_args!("(its host) at {device}: {fault:?}, {flushes:?}"));
        self.world.inject(device, Fault::Flushes(flushes)).unwrap();
        self.world.inject(device, fault).unwrap();
        (self.broken_device, self.paths_broken) = (Some(device), self.paths_broken + 1);
    }
}
