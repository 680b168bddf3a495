//! Faults, and applications that misbehave within their rights.

use super::Run;
use super::peer::{Habits, Pending, RINGS, Task};
use std::time::Duration;
use verbring::Op;
use verbring::sim::{DeviceCall, Fault, Flushes};

impl Run {
    pub fn change_habit(&mut self, at: usize) {
        let peer = &mut self.peers[at];
        match self.rng.u8(..14) {
            0 => peer.habits.reaps = false,
            1 => peer.habits.answers = false,
            2 => peer.habits.releases = false,
            3 => {
                peer.habits.receives = false;
                let receive = peer.receive;
                receive.and_then(|id| self.submit(at, Op::cancel(id), Pending::new(Task::Local)));
            }
            4 if !self.is_calm => {
                let listener = peer.listener;
                listener.and_then(|id| self.submit(at, Op::cancel(id), Pending::new(Task::Local)));
            }
            5 => self.replace_ring(at),
            6 => {
                let lag = self.duration_up_to(Duration::from_micros(500));
                self.inject(self.peers[at].host, Fault::LateCompletions(lag));
            }
            _ => peer.habits = Habits::GOOD,
        }
    }

    /// Drops a ring with whatever is under way on it.
    fn replace_ring(&mut self, at: usize) {
        self.trace(at, format_args!("drops its last ring"));
        let peer = &mut self.peers[at];
        peer.rings.pop();
        peer.open.retain(|_, pending| pending.ring != RINGS - 1);
        let ring = self.new_ring(&self.peers[at].client.clone());
        self.peers[at].rings.push(ring);
    }

    pub fn strike(&mut self, at: usize) {
        let fault = match self.rng.u8(..32) {
            0 | 1 => Fault::LinkDown,
            2 | 3 => Fault::Freeze,
            4 => Fault::Kill,
            5 => Fault::PowerOff,
            6 => Fault::RemoveDevice,
            7 => Fault::BreakQueuePair,
            8 => Fault::BreakCompletionQueue,
            9 => Fault::BreakSharedReceiveQueue,
            10 | 11 => Fault::Fail { call: DeviceCall::PostSend, after: self.rng.u32(..20) },
            12..=15 => {
                let call = *self.rng.choice(DeviceCall::ALL).unwrap();
                Fault::Fail { call, after: self.rng.u32(..3) }
            }
            16 | 17 => Fault::Flushes(Flushes::Withheld),
            18 | 19 => Fault::Flushes(Flushes::Kept),
            20 => Fault::Memlock(1 << self.rng.u32(16..23)),
            21 => return self.restart(at),
            22 => Fault::FailRequest(self.rng.u32(9..=11)),
            _ => return (0..self.hosts.len()).for_each(|host| self.mend(host)),
        };
        self.inject(self.peers[at].host, fault);
    }

    /// Ends what stops traffic altogether, and leaves the subtler faults.
    fn mend(&mut self, host: usize) {
        for device in self.hosts[host].clone() {
            self.world.inject(device, Fault::LinkUp).unwrap();
            self.world.inject(device, Fault::RestoreDevice).unwrap();
        }
        self.inject(host, Fault::Thaw);
    }

    pub fn inject(&mut self, host: usize, fault: Fault) {
        let device = *self.rng.choice(&self.hosts[host]).unwrap();
        self.trace(host, format_args!("(its host) at {device}: {fault:?}"));
        self.world.inject(device, fault.clone()).unwrap();
        for at in 0..self.peers.len() {
            let peer = &mut self.peers[at];
            match fault {
                _ if peer.host != host => {}
                Fault::Freeze => peer.awake_since = None,
                Fault::Thaw | Fault::Heal => _ = peer.awake_since.get_or_insert(self.world.now()),
                Fault::Kill | Fault::PowerOff => {
                    (peer.awake_since, peer.is_killed) = (Some(self.world.now()), true);
                    self.reap(at);
                    let open = &self.peers[at].open;
                    assert!(open.is_empty(), "these outlived their reactor: {open:?}");
                    self.restart(at);
                }
                _ => {}
            }
        }
    }

    /// The application exits without a word, and starts again.
    fn restart(&mut self, at: usize) {
        self.trace(at, format_args!("exits"));
        self.reap(at);
        let mut fresh = self.new_peer(self.peers[at].host);
        fresh.awake_since = self.peers[at].awake_since;
        let held = std::mem::replace(&mut self.peers[at], fresh).held;
        held.iter().for_each(|(buf, bytes)| bytes.check(buf));
        for exposure in self.exposures.values_mut().filter(|exposure| exposure.owner == at) {
            exposure.region = None;
        }
    }
}
