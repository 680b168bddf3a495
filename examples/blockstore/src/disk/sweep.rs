//! Walking over every object that was ever written. By tags alone, that rebuilds a node; by data
//! too, it is a scrub.

use super::locks::Access;
use super::settle::{extent, parts, settle};
use super::{Shared, io, join, repair};
use crate::block::{self, UNKNOWN};
use crate::progress::Progress;
use crate::protocol::{Fault, Verb};
use crate::record::{OBJECT, State};
use futures::future::join_all;
use futures::{StreamExt, stream};
use std::fmt;
use std::time::{Duration, Instant};

/// Objects under way at once.
const WIDTH: usize = 4;
/// Before objects that could not be put right, such as on a full node, are tried again.
const PAUSE: Duration = Duration::from_secs(30);
/// The same, for those that a flush is waiting for.
const RETRY: Duration = Duration::from_secs(1);

/// What a scrub found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// Objects that were looked at.
    pub objects: u64,
    /// Copies of blocks that were repaired.
    pub repaired: u64,
    /// Blocks with no good copy.
    pub lost: u64,
    /// Objects of which some copy could not be checked or repaired.
    pub unfinished: u64,
    /// Nodes that could not list their objects.
    pub missing_nodes: usize,
}

impl Findings {
    /// Whether every copy of every block is now known to be good.
    pub fn is_clean(&self) -> bool {
        (self.lost, self.unfinished, self.missing_nodes) == (0, 0, 0)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { objects, repaired, lost, unfinished, missing_nodes } = self;
        write!(out, "{objects} objects, {repaired} blocks repaired, {lost} blocks lost")?;
        if *unfinished > 0 || *missing_nodes > 0 {
            write!(out, ", {unfinished} objects unfinished, {missing_nodes} nodes missing")?;
        }
        Ok(())
    }
}

/// Sweeps at the start and whenever a node has come up, and scrubs when it is asked to.
pub(super) async fn tend(disk: &Shared) {
    let nodes = &disk.nodes;
    loop {
        let joins = nodes.roster.borrow().joins;
        let scrubs = disk.wants_scrub.replace(false);
        let findings = sweep(disk, scrubs).await;
        if scrubs {
            tracing::info!("scrubbed: {findings}");
        }
        let is_due = || nodes.roster.borrow().joins != joins || disk.wants_scrub.get();
        while !nodes.calls.until(Some(Instant::now() + PAUSE), is_due).await {
            if !nodes.roster.borrow().all_are_up() {
                continue;
            }
            if findings.missing_nodes > 0 {
                break;
            }
            let ragged = disk.known.borrow().ragged.iter().copied().collect();
            visit_all(disk, ragged, false, None).await;
            conclude(disk, joins).await;
        }
    }
}

/// Repairs the writes that a node lost with its power. Flushes wait for that, and could not for a sweep.
pub(super) async fn restore_forgotten(disk: &Shared) {
    let nodes = &disk.nodes;
    let next = || nodes.roster.borrow().peers.iter().position(|peer| peer.to_restore().is_some());
    loop {
        nodes.calls.until(None, || next().is_some()).await;
        let Some(peer) = next() else { continue };
        let (session, objects) = {
            let peer = &nodes.roster.borrow().peers[peer];
            (peer.session, Vec::from_iter(peer.to_restore().into_iter().flatten().copied()))
        };
        visit_all(disk, objects.clone(), false, None).await;
        let is_whole = !objects.iter().any(|object| disk.known.borrow().ragged.contains(object));
        if is_whole
            && io::flush(nodes, Instant::now() + nodes.timeout).await.is_ok()
            && nodes.roster.borrow().peers[peer].session == session
        {
            nodes.roster.borrow_mut().peers[peer].forgotten = None;
            nodes.calls.notify();
        } else {
            nodes.calls.until(Some(Instant::now() + RETRY), || false).await;
        }
    }
}

pub(super) async fn sweep(disk: &Shared, scrubs: bool) -> Findings {
    let nodes = &disk.nodes;
    let (up, count, joins, rebuilt) = {
        let roster = nodes.roster.borrow();
        let is_rebuilding = |&peer: &usize| roster.state(peer) == State::Rebuilding;
        let address = |peer: usize| format!("{:?}", roster.peers[peer].address);
        let rebuilt: Vec<_> = roster.up().into_iter().filter(is_rebuilding).map(address).collect();
        (roster.up(), roster.peers.len(), roster.joins, rebuilt.join(", "))
    };
    let lists = join_all(up.into_iter().map(|peer| list(disk, peer))).await;
    let missing_nodes = count - lists.iter().flatten().count();
    disk.known.borrow_mut().has_listed_all |= missing_nodes == 0;

    let objects: Vec<u64> = disk.known.borrow().written.iter().copied().collect();
    let what = match (scrubs, rebuilt.is_empty()) {
        (true, _) => "scrubbing".into(),
        (false, true) => "comparing the copies".into(),
        (false, false) => format!("rebuilding {rebuilt}"),
    };
    let progress = (!objects.is_empty()).then(|| Progress::start(what, objects.len()));
    let findings = visit_all(disk, objects, scrubs, progress).await;
    if missing_nodes == 0 {
        conclude(disk, joins).await;
    }
    Findings { missing_nodes, ..findings }
}

/// Adds what a node has to the objects that are known to be written.
async fn list(Shared { nodes, known, .. }: &Shared, peer: usize) -> Result<(), Fault> {
    let (mut from, end) = (0, nodes.roster.borrow().record.layout.size.div_ceil(OBJECT));
    while from < end {
        let header = nodes.header(Verb::List, from * OBJECT..from * OBJECT);
        let reply = nodes.call(peer, header, None, nodes.timeout).await?;
        let objects = block::to_words(reply.as_deref().unwrap_or_default());
        if !objects.iter().all(|object| (from..end).contains(object)) {
            return Err(Fault::Invalid);
        }
        from = objects.last().map_or(end, |last| last + 1);
        known.borrow_mut().written.extend(objects);
    }
    Ok(())
}

async fn visit_all(
    disk: &Shared,
    objects: Vec<u64>,
    scrubs: bool,
    progress: Option<Progress>,
) -> Findings {
    let visits = stream::iter(objects).map(|object| visit(disk, object, scrubs));
    let (mut visits, mut all) = (visits.buffer_unordered(WIDTH), Findings::default());
    while let Some(one) = visits.next().await {
        all.objects += 1;
        all.repaired += one.repaired;
        all.lost += one.lost;
        all.unfinished += one.unfinished;
        if let Some(progress) = &progress {
            progress.advance();
        }
    }
    all
}

async fn visit(disk: &Shared, object: u64, scrubs: bool) -> Findings {
    let nodes = &disk.nodes;
    // Settling it would never wait, and a long run of those would keep the gateway from reconnecting.
    if nodes.replicas(object).is_empty() {
        disk.known.borrow_mut().ragged.insert(object);
        return Findings { unfinished: 1, ..Findings::default() };
    }
    let _lock = disk.access.lock(extent(object), Access::Exclusive).await;
    let settled = settle(disk, object).await;
    let (mut repaired, mut lost, mut is_finished) = (settled.mended, 0, settled.is_final);
    let mut peers = settled.answered.clone();
    for (range, blocks) in parts(object) {
        let sums = &settled.sums[blocks];
        if settled.is_final && sums.contains(&UNKNOWN) {
            tracing::error!(
                "in the bytes {range:?}, copies differ with no majority, or their tags are all \
                 damaged; those blocks give EIO until they are written again"
            );
        }
        if scrubs {
            let fetched = repair::fetch(nodes, &peers, &range, sums, repair::Goal::Scrub).await;
            // One that hangs would cost a timeout for each part, while all who need the object wait.
            peers.clone_from(&fetched.answered);
            let (mended, all_mended) = repair::mend_found(nodes, &range, sums, &fetched).await;
            let bad = fetched.is_good.iter().filter(|&&good| !good).count() as u64;
            let is_final =
                settled.is_final && fetched.answered.len() == nodes.copies() && !fetched.has_gaps;
            if is_final && bad > 0 {
                tracing::error!("{bad} block(s) in the bytes {range:?}: {}", Fault::Damaged);
                lost += bad;
            }
            (repaired, is_finished) = (repaired + mended, is_finished && is_final && all_mended);
        }
    }
    Findings { repaired, lost, unfinished: u64::from(!is_finished), ..Findings::default() }
}

/// Once a sweep has left every object right on every node, no node is behind any more.
async fn conclude(Shared { nodes, known, .. }: &Shared, joins: u64) {
    let is_whole = || {
        let roster = nodes.roster.borrow();
        roster.joins == joins && roster.all_are_up() && known.borrow().ragged.is_empty()
    };
    let is_wanted = {
        let roster = nodes.roster.borrow();
        roster.peers.iter().any(|peer| peer.forgotten.is_some())
            || roster.record.members.iter().any(|member| member.state != State::Current)
    };
    let deadline = Instant::now() + nodes.timeout;
    if !(is_wanted && is_whole() && io::flush(nodes, deadline).await.is_ok() && is_whole()) {
        return;
    }
    {
        let roster = &mut *nodes.roster.borrow_mut();
        roster.peers.iter_mut().for_each(|peer| peer.forgotten = None);
        roster.record.members.iter_mut().for_each(|member| member.state = State::Current);
    }
    nodes.calls.notify();
    if join::checkpoint(nodes).await.is_ok() {
        tracing::info!("every node is up to date");
    }
}
