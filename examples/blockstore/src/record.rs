//! What describes a disk, and which nodes hold each of its objects. Both are stored formats.

use crate::block::Version;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::hash::{BuildHasher, RandomState};

/// A disk is cut into objects of this many bytes.
pub const OBJECT: u64 = 4 << 20;

/// The largest disk.
pub const MAX_SIZE: u64 = 1 << 50;

const MAX_NAME: usize = 128;

/// What never changes about a disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// In bytes.
    pub size: u64,
    /// How many nodes hold each object.
    pub copies: usize,
    /// The ids of the nodes that it was created on, in ascending order. An index into this is a
    /// *place*, which a node that replaces another takes over.
    pub nodes: Vec<u64>,
    /// Makes each disk spread over the nodes in its own way.
    pub seed: u64,
}

/// What every node of a disk stores about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The same on every node.
    #[serde(flatten)]
    pub layout: Layout,
    /// That of the last gateway to claim the disk; 0 while the disk is being created.
    pub epoch: u64,
    /// Rises with each change that the gateway makes.
    pub revision: u64,
    /// Whether that gateway serves it, or did until it died.
    #[serde(default)]
    pub is_served: bool,
    /// By place.
    pub members: Vec<Member>,
}

/// How far the node in one place can be believed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// What it may have missed.
    pub state: State,
    /// The age of a record that it has stored. With an older one, it has been put back in time.
    pub stored: (u64, u64),
    /// Of a write that it has acknowledged. If it knows of none as new, it has been put back in time too.
    #[serde(default)]
    pub written: Version,
}

/// What a node may have missed, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Nothing.
    #[default]
    Current,
    /// How failed writes were settled, or writes that were lost with its power or a restore. It never decides alone.
    Behind,
    /// Anything: it was emptied, replaced or restored from a backup.
    Rebuilding,
}

/// One node's copy of the record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    /// As the node was last told.
    #[serde(flatten)]
    pub record: Record,
    /// The node's own.
    pub place: usize,
}

impl Record {
    /// The record of a disk on which nothing has gone wrong.
    pub fn new(layout: Layout, epoch: u64) -> Self {
        let members = vec![Member::default(); layout.nodes.len()];
        Self { layout, epoch, revision: 0, is_served: false, members }
    }

    /// Of two records, the newer has the higher.
    pub fn age(&self) -> (u64, u64) {
        (self.epoch, self.revision)
    }
}

impl Held {
    /// Whether its numbers are within their limits.
    pub(crate) fn is_sound(&self) -> bool {
        let Record { layout: Layout { size, copies, nodes, .. }, members, .. } = &self.record;
        (1..=MAX_SIZE).contains(size)
            && (1..=nodes.len()).contains(copies)
            && members.len() == nodes.len()
            && self.place < nodes.len()
    }
}

impl Layout {
    /// The places in `nodes` of an object's replicas, best first. This is rendezvous hashing, the
    /// consistent hashing that needs no ring: an object lives on the nodes that score highest.
    pub fn replicas(&self, object: u64) -> Vec<usize> {
        let key = mix(self.seed ^ object);
        let mut places: Vec<usize> = (0..self.nodes.len()).collect();
        places.sort_by_key(|&place| std::cmp::Reverse(mix(key ^ self.nodes[place])));
        places.truncate(self.copies);
        places
    }
}

/// The finaliser of SplitMix64.
fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// A random number that survives JSON readers that keep numbers as doubles.
pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one(()) >> 11
}

/// A name becomes a folder on every node, so it must be one plain path component.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    ensure!(
        (1..=MAX_NAME).contains(&name.len())
            && name.bytes().all(is_plain)
            && !name.starts_with('.'),
        "{name:?} cannot name a disk; use 1 to {MAX_NAME} ASCII letters, digits, '.', '_' and \
         '-', and do not start with '.'"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_spread_evenly_and_a_further_node_only_takes_its_share() {
        let four = Layout { size: 0, copies: 2, nodes: vec![1, 2, 3, 4], seed: 7 };
        let five = Layout { nodes: vec![1, 2, 3, 4, 5], ..four.clone() };
        let mut held = [0; 5];
        for object in 0..10_000 {
            let before = four.replicas(object);
            for place in five.replicas(object) {
                assert!(place == 4 || before.contains(&place));
                held[place] += 1;
            }
        }
        assert!(held.iter().all(|count| (3800..4200).contains(count)), "{held:?}");
    }
}
