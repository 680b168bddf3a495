//! Opening a disk: find it on the nodes that answer, or create it, and claim it.

use super::nodes::Nodes;
use super::peer::{Peer, Standing};
use super::{Options, SECTOR, join};
use crate::protocol::{Report, Step};
use crate::record::{Held, Layout, MAX_SIZE, Record, check_name, random_id};
use anyhow::{Context, Result, bail, ensure};
use std::time::{Duration, Instant, SystemTime};
use verbring::MAX_REPLICAS;

const DEFAULT_COPIES: usize = 3;
/// How long a gateway that could start waits for the remaining nodes.
const GRACE: Duration = Duration::from_secs(1);
/// How long it waits for those that it needs, however short its timeout.
const PATIENCE: Duration = Duration::from_secs(5);

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        let (nodes, timeout) = (self.nodes.len(), self.timeout);
        check_name(&self.name)?;
        if let Some(size) = self.size.filter(|size| !(1..=MAX_SIZE).contains(size)) {
            bail!("a disk cannot have {size} bytes; ask for 1 to 1P");
        }
        ensure!(nodes != 0, "--nodes is empty; give one address for each node");
        ensure!(nodes <= MAX_REPLICAS, "{nodes} nodes are too many; name at most {MAX_REPLICAS}");
        self.copies.map_or(Ok(()), |copies| check_copies(copies, nodes))?;
        let allowed = Duration::from_millis(10)..=Duration::from_secs(86_400);
        ensure!(allowed.contains(&timeout), "the timeout is {timeout:?}; set it from 10ms to 1day");
        Ok(())
    }
}

fn check_copies(copies: usize, nodes: usize) -> Result<()> {
    ensure!(
        (1..=nodes).contains(&copies),
        "cannot keep {copies} copies on {nodes} node(s); set --copies between 1 and {nodes}"
    );
    Ok(())
}

/// Returns whether the disk is new. One that is not opened `to_serve` is scrubbed, which needs every node.
pub(super) async fn open(nodes: &Nodes, options: &Options, to_serve: bool) -> Result<bool> {
    let all_answer = || nodes.roster.borrow().peers.iter().all(|peer| peer.report().is_some());
    let found = || find(&nodes.roster.borrow().peers, options);
    let is_misnamed = || nodes.roster.borrow().peers.iter().any(|peer| peer.is_misnamed);
    let all_deny = || nodes.roster.borrow().peers.iter().all(|peer| peer.is_denied);
    let has_heard_all = || all_answer() || is_misnamed() || all_deny();
    let (start, grace) = (Instant::now(), if to_serve { GRACE } else { PATIENCE });
    if !nodes.calls.until(Some(start + grace), has_heard_all).await && found().is_err() {
        let silent = absent(&nodes.roster.borrow().peers, |peer| peer.report().is_some());
        tracing::info!("waiting for more nodes ({silent})");
        let deadline = start + options.timeout.max(PATIENCE);
        nodes.calls.until(Some(deadline), || has_heard_all() || found().is_ok()).await;
    }
    ensure!(!is_misnamed(), "{}", absent(&nodes.roster.borrow().peers, |it| !it.is_misnamed));
    ensure!(!all_deny(), "{}", absent(&nodes.roster.borrow().peers, |_| false));

    let found = found()?;
    let is_new = found.is_none();
    let mut record = match found {
        Some(record) => record,
        None => create(nodes, options).await?,
    };
    // The nodes cannot tell a dead gateway from one that is paused, or has yet to dial them again.
    ensure!(
        options.take_over || !record.is_served,
        "its last gateway has not stopped cleanly, and may still serve it; send that one SIGUSR1 to \
         scrub the disk, or pass --take-over if it is dead"
    );
    record.is_served = to_serve;
    // The clock outranks a gateway that only the missing nodes have heard of, and the random part
    // keeps two that start at once from sharing an epoch.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let epoch = record.epoch.max(now).checked_add(1 + random_id() % (1 << 16));
    (record.epoch, record.revision) = (epoch.context("its epoch is damaged")?, 0);
    nodes.roster.borrow_mut().record = record;
    nodes.roster.borrow_mut().place_surveyed();
    let claimed = join::checkpoint(nodes).await;

    let peers = &mut nodes.roster.borrow_mut().peers;
    ensure!(claimed.is_ok(), "too few nodes can serve it ({})", absent(peers, Peer::is_up));
    for peer in peers.iter_mut().filter(|peer| !peer.is_up() && peer.complaint.is_none()) {
        peer.complain("it does not answer; writes that need it will wait for it");
    }
    Ok(is_new)
}

/// The disk's newest record, or `None` if it is to be created.
fn find(peers: &[Peer], options: &Options) -> Result<Option<Record>> {
    let reports: Vec<(&Peer, &Report)> =
        peers.iter().filter_map(|peer| Some((peer, peer.report()?))).collect();
    for (nth, (one, report)) in reports.iter().enumerate() {
        if let Some((other, _)) = reports[..nth].iter().find(|(_, it)| it.node == report.node) {
            bail!("{:?} and {:?} are the same node; name each once", other.address, one.address);
        }
        ensure!(
            options.take_over || !report.in_use,
            "a gateway is serving it; stop that one first, or send it SIGUSR1 to scrub the disk"
        );
    }
    let all_answer = reports.len() == peers.len();
    let silent = || absent(peers, |peer| peer.report().is_some());

    // No node has an epoch until all have the record, so a creation that was cut short is never
    // mistaken for a disk that lost a node.
    let records = || reports.iter().filter_map(|(_, it)| it.held.as_ref()).map(|it| &it.record);
    let support = |record: &Record| records().filter(|it| it.layout == record.layout).count();
    let newest = records().filter(|it| it.epoch > 0).max_by_key(|it| (support(it), it.age()));
    let Some(newest) = newest else {
        ensure!(all_answer, "no node that answers has it, and others do not ({})", silent());
        ensure!(
            options.create,
            "no node has it; check the name and that the nodes' directories are mounted, or make \
             a new disk with `nbd --create`"
        );
        return Ok(None);
    };
    check_layout(&newest.layout, options)?;

    let is_current = |held: &Held| {
        held.record.layout == newest.layout
            && held.record.age() >= newest.members[held.place].stored
    };
    let has_it = |report: &Report| report.has_tags && report.held.as_ref().is_some_and(is_current);
    let holders = reports.iter().filter(|(_, report)| has_it(report)).count();
    ensure!(holders > 0, "no node that answers has its tags; put the nodes' directories back");
    ensure!(
        2 * holders > peers.len() || all_answer || options.trust_survivors,
        "only {holders} of its {} nodes can vouch for it, and may be out of date ({}); start the \
         others, or pass --trust-survivors if they are lost for good",
        peers.len(),
        silent()
    );
    Ok(Some(newest.clone()))
}

fn check_layout(Layout { size, copies, nodes, .. }: &Layout, options: &Options) -> Result<()> {
    if let Some(asked) =
        options.size.filter(|asked| ![*size, size.next_multiple_of(SECTOR)].contains(asked))
    {
        bail!("it has {size} bytes, not {asked}; pass --size {size}");
    }
    if let Some(asked) = options.copies.filter(|asked| asked != copies) {
        bail!("it has {copies} copies, not {asked}; pass --copies {copies}");
    }
    let (stored, named) = (nodes.len(), options.nodes.len());
    ensure!(
        stored == named,
        "it lives on {stored} nodes, not {named}; give --nodes one address for each, up or not"
    );
    Ok(())
}

async fn create(nodes: &Nodes, options: &Options) -> Result<Record> {
    let size = options.size.context("a new disk needs a size; pass --size")?;
    let copies = options.copies.unwrap_or(DEFAULT_COPIES);
    check_copies(copies, options.nodes.len())?;
    let ids: Vec<u64> =
        nodes.roster.borrow().peers.iter().filter_map(|peer| Some(peer.report()?.node)).collect();
    let mut layout = Layout { size, copies, nodes: ids.clone(), seed: random_id() };
    layout.nodes.sort_unstable();
    let record = Record::new(layout, 0);
    for (peer, id) in ids.iter().enumerate() {
        let place = record.layout.nodes.partition_point(|other| other < id);
        let created = nodes.control(peer, Step::Create(Held { record: record.clone(), place }));
        let report = created.await.with_context(|| format!("node {:?}", options.nodes[peer]))?;
        nodes.roster.borrow_mut().peers[peer].standing = Standing::Surveyed(report);
    }
    tracing::info!("created the disk {}", options.name);
    Ok(record)
}

/// Names the nodes that are not present, each with what is known of the cause.
fn absent(peers: &[Peer], is_present: impl Fn(&Peer) -> bool) -> String {
    let describe = |peer: &Peer| {
        format!("{:?}: {}", peer.address, peer.complaint.as_deref().unwrap_or("no answer"))
    };
    peers.iter().filter(|peer| !is_present(peer)).map(describe).collect::<Vec<_>>().join("; ")
}
