//! Getting blocks from whichever copies are good, and putting them on those that are not.
//!
//! The caller has locked the range, which is whole blocks and at most one call long.

use super::Data;
use super::nodes::Nodes;
use crate::block::{self, BLOCK, Sum, UNKNOWN, ZEROS};
use crate::protocol::{Fault, Verb};
use std::ops::Range;

const STRIDE: usize = BLOCK as usize;

/// A peer, and for each block of a range whether its copy is bad.
pub(super) type Flaws = (usize, Vec<bool>);

pub(super) struct Fetched {
    pub data: Data,
    /// For each block, whether `data` has it right.
    pub is_good: Vec<bool>,
    pub flaws: Vec<Flaws>,
    /// The peers that gave their bytes, or said that their storage cannot.
    pub answered: Vec<usize>,
    /// Whether any said so, perhaps for a reason that passes.
    pub has_gaps: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    /// Good blocks, wherever is quickest.
    Read,
    /// Good blocks that will be kept for a while, and so should hold no room of the pool.
    Keep,
    /// Every copy's flaws.
    Scrub,
}

/// Asks the peers in turn until every block is good, or for a scrub asks them all.
pub(super) async fn fetch(
    nodes: &Nodes,
    peers: &[usize],
    range: &Range<u64>,
    sums: &[Sum],
    goal: Goal,
) -> Fetched {
    let (len, thorough) = (sums.len() * STRIDE, goal == Goal::Scrub);
    let (mut data, mut is_good) = (Vec::new(), vec![false; sums.len()]);
    let (mut flaws, mut answered, mut has_gaps) = (Vec::new(), Vec::new(), false);
    for (nth, &peer) in peers.iter().enumerate() {
        let timeout = if nth + 1 == peers.len() { nodes.timeout } else { nodes.patience() };
        let reply = match nodes.read(peer, range, goal == Goal::Keep && nth == 0, timeout).await {
            Ok(Some(reply)) => Some(reply),
            // To write a sector that cannot be read is the way to mend it.
            Err(Fault::Storage) => None,
            _ => continue,
        };
        answered.push(peer);
        has_gaps |= reply.is_none();
        let found = reply.as_deref().map_or(vec![UNKNOWN; sums.len()], block::sums);
        if nth == 0
            && !thorough
            && found == sums
            && let Some(reply) = reply
        {
            is_good.fill(true);
            return Fetched { data: reply, is_good, flaws, answered, has_gaps };
        }
        // Copied out, since a task that held one reply while it awaited the next could starve it.
        data.resize(len, 0);
        for (at, bytes) in reply.as_deref().unwrap_or_default().chunks(STRIDE).enumerate() {
            if found[at] == sums[at] && !std::mem::replace(&mut is_good[at], true) {
                data[at * STRIDE..][..STRIDE].copy_from_slice(bytes);
            }
        }
        let is_bad: Vec<bool> =
            sums.iter().zip(found).map(|(&sum, found)| sum != UNKNOWN && sum != found).collect();
        if is_bad.contains(&true) {
            flaws.push((peer, is_bad));
        }
        if !thorough && sums.iter().zip(&is_good).all(|(&sum, &good)| good || sum == UNKNOWN) {
            break;
        }
    }
    Fetched { data: Data::Heap(data), is_good, flaws, answered, has_gaps }
}

/// Writes those of a peer's bad blocks that are good in `source`, and returns how many they were.
pub(super) async fn mend(
    nodes: &Nodes,
    (peer, is_bad): &Flaws,
    range: &Range<u64>,
    sums: &[Sum],
    source: &Fetched,
) -> Result<u64, Fault> {
    let verb = |at: usize| {
        let verb = if sums[at] == *ZEROS { Verb::Punch } else { Verb::Write };
        (is_bad[at] && source.is_good[at]).then_some(verb)
    };
    let (blocks, mut mended) = (Vec::from_iter(0..sums.len()), 0);
    for run in blocks.chunk_by(|&one, &next| verb(one) == verb(next)) {
        let Some(verb) = verb(run[0]) else { continue };
        let (from, to) = (run[0], run[0] + run.len());
        let body = match verb {
            Verb::Write => Some(nodes.copy(&source.data[from * STRIDE..to * STRIDE]).await?),
            _ => None,
        };
        let part = range.start + from as u64 * BLOCK..range.start + to as u64 * BLOCK;
        let header = nodes.next_write(verb, part, &sums[from..to]);
        nodes.call(*peer, header, body, nodes.patience()).await?;
        mended += run.len() as u64;
    }
    Ok(mended)
}

/// Mends every copy that `fetched` found bad. Returns how many blocks, and whether none failed.
pub(super) async fn mend_found(
    nodes: &Nodes,
    range: &Range<u64>,
    sums: &[Sum],
    fetched: &Fetched,
) -> (u64, bool) {
    let (mut blocks, mut all_went_well) = (0, true);
    for flaws in &fetched.flaws {
        let mended = mend(nodes, flaws, range, sums, fetched).await;
        let address = &nodes.roster.borrow().peers[flaws.0].address;
        match mended {
            Ok(0) => {}
            Ok(count) => tracing::warn!("node {address:?}: repaired {count} block(s) in {range:?}"),
            Err(fault) => tracing::warn!("node {address:?}: cannot repair {range:?}: {fault}"),
        }
        (blocks, all_went_well) = (blocks + mended.unwrap_or(0), all_went_well && mended.is_ok());
    }
    (blocks, all_went_well)
}
