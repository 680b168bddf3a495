//! Settling an object: deciding what its blocks hold where the gateway does not know, for good,
//! and bringing its replicas into line.
//!
//! A failed write may be on some replicas only, and the highest version among those that answer
//! wins. Unless all then agree, the winners are *stamped* with a new version, which outranks
//! whatever a missing replica brings back or a slow network still holds. Only then are they read.

use super::nodes::Nodes;
use super::repair::{self, Fetched, Flaws};
use super::vote::{Vote, majority, vote};
use super::{Data, Shared, join};
use crate::block::{
    self, BLOCK, BLOCKS, INHERITED, LOST, RawTag, SALVAGED, Sum, Tag, UNKNOWN, UNWRITTEN, ZEROS,
};
use crate::protocol::{Fault, Header, MAX_DATA, Verb};
use crate::record::{OBJECT, State};
use futures::future::join_all;
use std::ops::Range;
use zerocopy::FromBytes;

pub(super) struct Settled {
    pub sums: Vec<Sum>,
    /// Whether every replica took part, so that waiting will not make more of `sums` known.
    pub is_final: bool,
    /// The peers that are still answering.
    pub answered: Vec<usize>,
    /// How many copies of blocks were written.
    pub mended: u64,
}

/// One replica's tags. `None` stands for a damaged one.
struct Table {
    peer: usize,
    state: State,
    tags: Vec<Option<Tag>>,
    /// Whether some are damaged only in that they could not be read.
    has_gaps: bool,
}

pub(super) fn extent(object: u64) -> Range<u64> {
    object * OBJECT..(object + 1) * OBJECT
}

/// The parts of an object that one call can carry, as bytes of the disk and as its blocks.
pub(super) fn parts(object: u64) -> impl Iterator<Item = (Range<u64>, Range<usize>)> {
    extent(object).step_by(MAX_DATA as usize).map(|start| {
        let first = (start % OBJECT / BLOCK) as usize;
        (start..start + MAX_DATA, first..first + (MAX_DATA / BLOCK) as usize)
    })
}

/// The caller has the whole object locked.
pub(super) async fn settle(Shared { nodes, known, .. }: &Shared, object: u64) -> Settled {
    let before = known.borrow().get(&extent(object));
    let asked = nodes.replicas(object).into_iter().map(|peer| table(nodes, peer, object));
    let mut tables: Vec<Table> = join_all(asked).await.into_iter().flatten().collect();
    let mut sums = decide(nodes, &tables, &before);
    let (mut mended, mut all_mended, mut all_answered) = (0, true, tables.len() == nodes.copies());
    // Whether a later try could mend more.
    let mut may_improve = false;
    let had_power_cut = nodes.roster.borrow().peers.iter().any(|peer| peer.may_have_lost(object));
    for (range, blocks) in parts(object) {
        let part = Part { nodes, tables: &tables, range, first: blocks.start };
        let (before, sums) = (&before[blocks.clone()], &mut sums[blocks.clone()]);
        let (flaws, source) = loop {
            let (flaws, source) = part.gather(sums).await;
            if !part.reconsider(before, sums, &source) {
                break (flaws, source);
            }
            all_answered &= source.answered.len() == nodes.copies();
        };
        let range = part.range;
        let is_lost = |at: &usize| !source.is_good[*at] && flaws.iter().any(|(_, bad)| bad[*at]);
        // Judged now, since a stamp gives every tag the checksum.
        for (at, block) in (range.start / BLOCK..range.end / BLOCK).enumerate() {
            let is_tagged = |it: &Table| {
                sums[at] == LOST
                    || it.tags[blocks.start + at].is_some_and(|tag| tag.sum == sums[at])
            };
            let has_all = tables.len() == nodes.copies();
            if source.is_good[at] || (has_all && sums[at] != UNKNOWN && !is_lost(&at)) {
                known.borrow_mut().vanished.remove(&block);
            } else if is_lost(&at) && (had_power_cut || has_all) && !tables.iter().any(is_tagged) {
                known.borrow_mut().vanished.insert(block);
            }
        }
        if let lost @ 1.. = (0..sums.len()).filter(is_lost).count() {
            match source.answered.len() == nodes.copies() && !source.has_gaps {
                true => {
                    tracing::error!("{lost} block(s) in the bytes {range:?}: {}", Fault::Damaged)
                }
                false => may_improve = true,
            }
        }
        for flaws in flaws.iter().filter(|flaws| count(flaws) > 0) {
            let done = repair::mend(nodes, flaws, &range, sums, &source).await;
            // It would cost a timeout for each part, while all who need the object wait.
            if done == Err(Fault::Unavailable) {
                tables.retain(|table| table.peer != flaws.0);
                all_answered = false;
            }
            may_improve |= done.is_err();
            let done = done.unwrap_or(0);
            (mended, all_mended) = (mended + done, all_mended && done == count(flaws));
        }
    }

    let is_weak = |tag: &Tag| tag.version != UNWRITTEN && tag.version <= SALVAGED;
    let could_change = !all_answered
        || known.borrow().abandoned.contains(&object)
        || tables.iter().any(|table| table.tags.iter().flatten().any(is_weak));
    let lacks_versions = lacks_versions(&tables, &sums);
    let needs_stamp = !all_mended || lacks_versions || (sums != before && could_change);
    if !all_mended {
        // A stamp is in no intent log, so only the record can show a backup from before it.
        nodes.roster.borrow_mut().record.revision += 1;
    }
    let stamped = if needs_stamp { stamp(nodes, object, &tables, &sums).await } else { Ok(0) };
    let is_stored = stamped.is_ok();
    all_mended &= !lacks_versions || stamped == Ok(nodes.copies());
    // A block with no good copy must not keep a node rebuilding for ever, once every tag says what it lacks.
    let blocks = extent(object).start / BLOCK..extent(object).end / BLOCK;
    let has_vanished = known.borrow().vanished.range(blocks).next().is_some();
    let is_hopeless = !may_improve && !has_vanished && stamped == Ok(nodes.copies());

    let mut known = known.borrow_mut();
    if !is_stored {
        sums = before;
    } else if !sums.contains(&UNKNOWN) {
        known.abandoned.remove(&object);
    }
    known.note_settled(object, &sums);
    let is_decided = |at: usize| sums[at] != UNKNOWN || (is_stored && is_disputed(&tables, at));
    if all_answered && (all_mended || is_hopeless) && (0..BLOCKS).all(is_decided) {
        known.ragged.remove(&object);
    } else {
        known.ragged.insert(object);
    }
    let answered = tables.iter().map(|table| table.peer).collect();
    Settled { sums, is_final: all_answered && is_stored, answered, mended }
}

async fn table(nodes: &Nodes, peer: usize, object: u64) -> Option<Table> {
    let (header, state) =
        (nodes.header(Verb::Tags, extent(object)), nodes.roster.borrow().state(peer));
    let reply = nodes.call(peer, header, None, nodes.patience()).await.ok()??;
    let raw = <[RawTag; BLOCKS]>::ref_from_bytes(&reply).ok()?;
    let tags = header.blocks().zip(raw).map(|(block, raw)| raw.decode(block)).collect();
    Some(Table { peer, state, tags, has_gaps: raw.iter().any(RawTag::is_unreadable) })
}

/// Fills in as much of what is unknown as the tags can be trusted to say.
fn decide(nodes: &Nodes, tables: &[Table], known: &[Sum]) -> Vec<Sum> {
    let (mut sums, copies) = (known.to_vec(), nodes.copies());
    let roster = nodes.roster.borrow();
    // A tag that could not be read may be the newest.
    let has_all = tables.len() == copies && !tables.iter().any(|table| table.has_gaps);
    for (at, sum) in sums.iter_mut().enumerate().filter(|(_, sum)| **sum == UNKNOWN) {
        let states: Vec<State> =
            tables.iter().filter(|it| it.tags[at].is_some()).map(|it| it.state).collect();
        // Nothing can tell any more, and waiting would keep the others rebuilding for ever.
        if has_all && !states.is_empty() && states.iter().all(|&it| it == State::Rebuilding) {
            *sum = LOST;
        } else if has_all || roster.can_decide(&states) {
            let are_all = has_all || states.len() == copies || roster.trusts_survivors;
            *sum = vote(&votes(tables, at), copies, are_all);
        }
    }
    sums
}

/// Whether a node that is catching up has a block right already, such as zeros, but in an old version.
/// A backup of another node would outrank that.
fn lacks_versions(tables: &[Table], sums: &[Sum]) -> bool {
    let newest = |at: usize| tables.iter().filter_map(|it| Some(it.tags[at]?.version)).max();
    let is_old = |(at, tag): (usize, &Option<Tag>)| {
        tag.is_some_and(|tag| tag.sum == sums[at] && Some(tag.version) < newest(at))
    };
    tables
        .iter()
        .filter(|table| table.state != State::Current)
        .any(|table| table.tags.iter().enumerate().any(is_old))
}

/// For a block that is unknown: whether that is because its migrated copies differ, which no sweep will mend.
/// A copy that was never written is not one: its node would decide alone once it is current.
fn is_disputed(tables: &[Table], at: usize) -> bool {
    let is_inherited = |table: &Table| table.tags[at].is_some_and(|tag| tag.version == INHERITED);
    tables.iter().all(|table| table.state != State::Rebuilding && is_inherited(table))
}

fn votes(tables: &[Table], at: usize) -> Vec<Vote> {
    let cast = |table: &Table| {
        Some(Vote { tag: table.tags[at]?, is_rebuilding: table.state == State::Rebuilding })
    };
    tables.iter().filter_map(cast).collect()
}

fn count((_, is_bad): &Flaws) -> u64 {
    is_bad.iter().filter(|&&bad| bad).count() as u64
}

/// As much of an object as one call can carry.
struct Part<'a> {
    nodes: &'a Nodes,
    tables: &'a [Table],
    range: Range<u64>,
    /// The index of its first block in the tables.
    first: usize,
}

impl Part<'_> {
    /// What each replica lacks by its tags, and the data to give it.
    async fn gather(&self, sums: &[Sum]) -> (Vec<Flaws>, Fetched) {
        let lacks = |(tag, &sum): (&Option<Tag>, &Sum)| {
            sum != UNKNOWN && tag.is_none_or(|tag| tag.sum != sum || tag.lacks_data)
        };
        let flaws_of =
            |it: &Table| (it.peer, it.tags[self.first..].iter().zip(sums).map(lacks).collect());
        let mut flaws: Vec<Flaws> = self.tables.iter().map(flaws_of).collect();
        flaws.sort_by_cached_key(count);

        let needs_bytes = |at: usize| sums[at] != *ZEROS && flaws.iter().any(|(_, bad)| bad[at]);
        let mut peers: Vec<usize> = flaws.iter().map(|(peer, _)| *peer).collect();
        if !(0..sums.len()).any(needs_bytes) {
            peers.clear();
        }
        let mut source =
            repair::fetch(self.nodes, &peers, &self.range, sums, repair::Goal::Keep).await;
        source.data = Data::Heap(source.data.into());
        source.is_good.iter_mut().zip(sums).for_each(|(good, &sum)| *good |= sum == *ZEROS);
        (flaws, source)
    }

    /// A failed write whose data cannot be had must not displace old data that can. Returns
    /// whether a decision was taken back.
    fn reconsider(&self, before: &[Sum], sums: &mut [Sum], source: &Fetched) -> bool {
        let (copies, mut has_changed) = (self.nodes.copies(), false);
        for (at, sum) in sums.iter_mut().enumerate() {
            let differs = |it: &Table| it.tags[self.first + at].is_some_and(|tag| tag.sum != *sum);
            let is_fresh = before[at] == UNKNOWN && *sum != UNKNOWN;
            if is_fresh && !source.is_good[at] && self.tables.iter().any(differs) {
                let instead = match source.answered.len() == copies {
                    true => majority(&votes(self.tables, self.first + at), copies).unwrap_or(*sum),
                    false => UNKNOWN,
                };
                has_changed |= std::mem::replace(sum, instead) != instead;
            }
        }
        has_changed
    }
}

/// Returns how many replicas have stored it.
async fn stamp(nodes: &Nodes, object: u64, tables: &[Table], sums: &[Sum]) -> Result<usize, Fault> {
    let peers: Vec<usize> = tables.iter().map(|table| table.peer).collect();
    let is_enough = |count| match nodes.roster.borrow().is_enough_replicas(count) {
        true => Ok(()),
        false => Err(Fault::Unavailable),
    };
    is_enough(peers.len())?;
    let body = nodes.copy(&block::to_bytes(sums)).await?;
    let header = Header { durable: true, ..nodes.next_write(Verb::Stamp, extent(object), sums) };
    let results = nodes.fan_out(&peers, header, body.into(), nodes.timeout).await;
    let stamped: Vec<usize> =
        peers.iter().zip(results).filter(|(_, it)| it.is_ok()).map(|(&peer, _)| peer).collect();
    is_enough(stamped.len())?;
    nodes.roster.borrow_mut().leave_behind(object, &stamped);
    join::publish(nodes).await.map(|()| stamped.len())
}
