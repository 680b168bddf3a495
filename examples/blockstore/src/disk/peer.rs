//! What the gateway knows of one node.

use crate::protocol::{Fault, Report};
use verbring::Connection;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Up,
    /// Disconnected, or no longer fit to serve the disk.
    Down,
    /// Connected again, and yet to be asked whether it still has the disk.
    Returned,
    Rejoining,
}

pub(super) struct Peer {
    pub address: String,
    pub connection: Connection,
    pub id: u64,
    pub boot: String,
    pub standing: Standing,
    /// How its last call failed, if it did. Reads try such a node last.
    pub trouble: Option<Fault>,
    /// How many writes it has acknowledged, and how many of those a flush has covered.
    pub written: u64,
    pub flushed: u64,
    /// Its host restarted with writes that were not flushed; no later flush can vouch for them.
    pub forgot_writes: bool,
}

impl Peer {
    pub(super) fn new(address: String, connection: Connection, report: &Report) -> Self {
        Self {
            address,
            connection,
            id: report.node,
            boot: report.boot.clone(),
            standing: Standing::Up,
            trouble: None,
            // The last gateway may have left writes unflushed.
            written: 1,
            flushed: 0,
            forgot_writes: false,
        }
    }

    /// Takes note of how a call went, and logs each new trouble once.
    pub(super) fn observe(&mut self, result: Result<(), Fault>) {
        if let Err(fault) = result
            && self.trouble != Some(fault)
        {
            tracing::warn!("node {:?}: {fault}", self.address);
        }
        self.trouble = result.err();
        if let Err(Fault::Lost | Fault::Superseded) = result {
            self.standing = Standing::Down;
        }
    }

    pub(super) fn rejoined(&mut self, report: Result<Report, Fault>) {
        // Another node of the same disk may have taken over the address.
        let report =
            report.and_then(|it| if it.node == self.id { Ok(it) } else { Err(Fault::Lost) });
        (self.standing, self.trouble) = (Standing::Down, None);
        match report {
            Ok(Report { boot, .. }) => {
                tracing::info!("node {:?} is back", self.address);
                if boot != self.boot && self.written > self.flushed {
                    tracing::error!("node {:?} rebooted with unflushed writes", self.address);
                    self.forgot_writes = true;
                }
                (self.standing, self.boot) = (Standing::Up, boot);
            }
            Err(fault) => self.observe(Err(fault)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reboot_with_unflushed_writes_forgets_them() {
        let report = |boot: &str| Report { node: 1, boot: boot.into(), record: None };
        for (boot, flushed, forgets) in [("old", 0, false), ("new", 1, false), ("new", 0, true)] {
            let peer = Peer::new(String::new(), Connection::NONE, &report("old"));
            let mut peer = Peer { flushed, ..peer };
            peer.rejoined(Ok(report(boot)));
            assert_eq!((peer.standing, peer.forgot_writes), (Standing::Up, forgets));
        }
    }
}
