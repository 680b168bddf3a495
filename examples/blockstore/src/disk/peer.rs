//! What the gateway knows of the node at one address.

use crate::protocol::{Fault, Report};
use std::collections::{BTreeMap, BTreeSet};
use verbring::Connection;

#[derive(Debug, Default)]
pub(super) enum Standing {
    #[default]
    Down,
    /// Yet to be asked what it has.
    Connected,
    /// It has said, and has not been given a place.
    Surveyed(Report),
    /// It has a place, and is about to be claimed.
    Joining {
        is_empty: bool,
    },
    Up,
}

/// Where a node may have lost writes.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Forgotten {
    Objects(BTreeSet<u64>),
    /// Until this gateway's first flush, an earlier one may have left writes anywhere.
    Anywhere,
}

#[derive(Default)]
pub(super) struct Peer {
    pub address: String,
    pub connection: Option<Connection>,
    pub standing: Standing,
    /// Rises whenever the node may have become another, so that late answers are not misread.
    pub session: u64,
    /// The last of the roster's rounds in which it has stored the record, failed to, or had no need.
    pub round: u64,
    /// The place that it has, or last had.
    pub place: Option<usize>,
    /// Why it is not up, if more is known than that.
    pub complaint: Option<String>,
    /// Whether the address is one that no node can have.
    pub is_misnamed: bool,
    /// Whether its last connect failed over the secret.
    pub is_denied: bool,
    /// Whether its last call failed. Reads try such a node last.
    pub is_troubled: bool,
    pub boot: String,
    /// How many writes it has acknowledged, and how many of those a flush has covered.
    pub written: u64,
    pub flushed: u64,
    /// The objects that it has unflushed writes to, each with `written` as of its last.
    pub unflushed: BTreeMap<u64, u64>,
    /// Its host restarted with writes that were not flushed, and it has not been repaired since.
    pub forgotten: Option<Forgotten>,
}

impl Peer {
    pub(super) fn is_up(&self) -> bool {
        matches!(self.standing, Standing::Up)
    }

    pub(super) fn report(&self) -> Option<&Report> {
        if let Standing::Surveyed(report) = &self.standing { Some(report) } else { None }
    }

    pub(super) fn begin_session(&mut self, standing: Standing) {
        (self.standing, self.session) = (standing, self.session + 1);
    }

    /// Logs each new trouble once.
    pub(super) fn complain(&mut self, why: impl ToString) {
        let why = why.to_string();
        if self.complaint.as_ref() != Some(&why) {
            tracing::warn!("node {:?}: {why}", self.address);
            self.complaint = Some(why);
        }
    }

    /// Takes note of how a call went.
    pub(super) fn observe(&mut self, fault: Option<Fault>) {
        self.is_troubled = fault.is_some();
        if let Some(fault) = fault {
            self.complain(fault);
        }
        if fault == Some(Fault::Lost) && self.is_up() {
            self.begin_session(Standing::Connected);
        }
    }

    pub(super) fn may_have_lost(&self, object: u64) -> bool {
        match &self.forgotten {
            Some(Forgotten::Objects(objects)) => objects.contains(&object),
            forgotten => forgotten.is_some(),
        }
    }

    /// The objects that it may have lost writes to, if those are known and it is up.
    pub(super) fn to_restore(&self) -> Option<&BTreeSet<u64>> {
        match &self.forgotten {
            Some(Forgotten::Objects(objects)) if self.is_up() => Some(objects),
            _ => None,
        }
    }

    pub(super) fn note_write(&mut self, object: u64) {
        self.written += 1;
        self.unflushed.insert(object, self.written);
    }

    /// A flush has covered its first `written` writes.
    pub(super) fn note_flush(&mut self, written: u64) {
        self.flushed = written.max(self.flushed);
        self.unflushed.retain(|_, last| *last > written);
    }

    pub(super) fn note_boot(&mut self, boot: &str) {
        if boot != self.boot && self.written > self.flushed {
            tracing::warn!("node {:?} rebooted with unflushed writes", self.address);
            let objects = self.unflushed.keys().copied();
            self.forgotten = Some(match self.forgotten.take() {
                Some(Forgotten::Objects(earlier)) => {
                    Forgotten::Objects(objects.chain(earlier).collect())
                }
                None if self.flushed != 0 => Forgotten::Objects(objects.collect()),
                _ => Forgotten::Anywhere,
            });
        }
        self.boot = boot.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reboot_with_unflushed_writes_forgets_them() {
        let later = || Some(Forgotten::Objects([8].into()));
        let cases = [
            ("old", 0, None),
            ("new", 2, None),
            ("new", 1, later()),
            ("new", 0, Some(Forgotten::Anywhere)),
        ];
        for (boot, flushed, forgotten) in cases {
            let mut peer = Peer { boot: "old".into(), ..Peer::default() };
            [7, 8].into_iter().for_each(|object| peer.note_write(object));
            peer.note_flush(flushed);
            peer.note_boot(boot);
            assert_eq!(peer.forgotten, forgotten);
        }
    }
}
