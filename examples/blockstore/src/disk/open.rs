//! Opening a disk: survey the nodes, create the disk if it is new, and claim it.

use super::peer::Peer;
use super::{CONNECT, Options};
use crate::protocol::{Control, Fault, HELLO, Header, Report, Step, Verb};
use crate::record::{Layout, Record, check_name, random_id};
use anyhow::{Context, Result, bail, ensure};
use std::time::Duration;
use verbring::{Buf, Completion, Connection, Event, MAX_REPLICAS, Op, Pool, Ring};
use zerocopy::IntoBytes;

const MAX_SIZE: u64 = 1 << 50;
/// For each step at each node, which may have to sync files and list every object.
const PATIENCE: Duration = Duration::from_secs(30);

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { size, copies, timeout, .. } = *self;
        let nodes = self.nodes.len();
        check_name(&self.name)?;
        ensure!((1..=MAX_SIZE).contains(&size), "a disk cannot have {size} bytes; ask for 1 to 1P");
        ensure!(nodes <= MAX_REPLICAS, "{nodes} nodes are too many; name at most {MAX_REPLICAS}");
        ensure!(
            (1..=nodes).contains(&copies),
            "cannot keep {copies} copies on {nodes} node(s); set --copies between 1 and {nodes}"
        );
        let allowed = Duration::from_millis(10)..=Duration::from_secs(86_400);
        ensure!(allowed.contains(&timeout), "the timeout is {timeout:?}; set it from 10ms to 1day");
        Ok(())
    }
}

/// Returns the record that was claimed, and the nodes in its order.
pub(super) fn open(ring: &mut Ring, options: &Options) -> Result<(Record, Vec<Peer>)> {
    let mut opening = Opening { ring, options };
    let mut surveyed = Vec::new();
    for address in &options.nodes {
        let survey = opening.connect(address).and_then(|connection| {
            let report = opening.ask(connection, Step::Survey)?;
            Ok((Peer::new(address.clone(), connection, &report), report.record))
        });
        surveyed.push(survey.with_context(|| format!("node {address:?}"))?);
    }
    surveyed.sort_by_key(|(peer, _)| peer.id);
    let (peers, records): (Vec<_>, Vec<_>) = surveyed.into_iter().unzip();
    if let Some([one, other]) = peers.windows(2).find(|pair| pair[0].id == pair[1].id) {
        bail!("{:?} and {:?} are the same node; name each once", one.address, other.address);
    }

    let newest = records.iter().flatten().max_by_key(|record| record.epoch);
    let (layout, epoch) = match newest.filter(|record| record.epoch > 0) {
        Some(Record { layout, epoch }) => {
            check_existing(layout, options, &peers, &records)?;
            (layout.clone(), *epoch)
        }
        // No node has an epoch until all have the record, so a creation that was cut short is
        // never mistaken for a disk that lost a node.
        None => {
            ensure!(options.create, "no node has it; check the name and the nodes' directories");
            let nodes = peers.iter().map(|peer| peer.id).collect();
            let Options { size, copies, .. } = *options;
            let layout = Layout { size, copies, nodes, seed: random_id() };
            opening.ask_all(&peers, || Step::Create(layout.clone()))?;
            tracing::info!("no node had a disk named {}, so it was created", options.name);
            (layout, 0)
        }
    };
    // The random stride keeps two gateways that start at once from sharing an epoch.
    let epoch = epoch.checked_add(1 + random_id() % (1 << 24)).context("its epoch is damaged")?;
    let record = Record { layout, epoch };
    opening.ask_all(&peers, || Step::Claim(record.clone()))?;
    Ok((record, peers))
}

fn check_existing(
    layout: &Layout,
    options: &Options,
    peers: &[Peer],
    records: &[Option<Record>],
) -> Result<()> {
    let Layout { size, copies, nodes, .. } = layout;
    ensure!(*size == options.size, "it has {size} bytes, not {}; pass --size {size}", options.size);
    ensure!(
        *copies == options.copies,
        "it has {copies} copies, not {}; pass --copies {copies}",
        options.copies
    );
    for (peer, record) in peers.iter().zip(records) {
        ensure!(
            nodes.contains(&peer.id) && record.as_ref().is_some_and(|it| it.layout == *layout),
            "node {:?} does not hold it: its directory has been emptied, or it is not one of the \
             disk's nodes; put the directory back, or correct --nodes",
            peer.address
        );
    }
    let (stored, named) = (nodes.len(), peers.len());
    ensure!(stored == named, "it lives on {stored} nodes, not {named}; name them all in --nodes");
    Ok(())
}

struct Opening<'a> {
    ring: &'a mut Ring,
    options: &'a Options,
}

impl Opening<'_> {
    fn connect(&mut self, address: &str) -> Result<Connection> {
        let connect = Op::connect(address).header(HELLO).reconnect().user_data(CONNECT);
        Ok(self.run(connect)?.connection)
    }

    fn ask(&mut self, connection: Connection, step: Step) -> Result<Report> {
        let body = encode(self.ring.pool(), &self.options.name, step)?;
        let header = Header::new(Verb::Control);
        Ok(decode(&self.run(Op::call(connection).header(header.as_bytes()).body(body))?)?)
    }

    fn ask_all(&mut self, peers: &[Peer], step: impl Fn() -> Step) -> Result<()> {
        for Peer { connection, address, .. } in peers {
            self.ask(*connection, step()).with_context(|| format!("node {address:?}"))?;
        }
        Ok(())
    }

    fn run(&mut self, op: Op<'_>) -> Result<Completion> {
        self.ring.submit(op.timeout(PATIENCE))?;
        let completion = self.ring.wait()?;
        match &completion.result {
            Err(error) => Err(error.clone().into()),
            Ok(Event::Disconnected(why)) => bail!("this or an earlier node went away: {why}"),
            Ok(_) => Ok(completion),
        }
    }
}

/// The body of a control call. It draws on the reserve, so that a node can rejoin while writes
/// fill the pool.
pub(super) fn encode(pool: &Pool, disk: &str, step: Step) -> verbring::Result<Buf> {
    let json = serde_json::to_vec(&Control { disk: disk.into(), step }).expect("plain data");
    let mut body = pool.alloc_reply(json.len())?;
    body.copy_from_slice(&json);
    Ok(body)
}

pub(super) fn decode(reply: &Completion) -> Result<Report, Fault> {
    Fault::check(&reply.header)?;
    serde_json::from_slice(reply.body.as_deref().unwrap_or_default()).map_err(|_| Fault::Invalid)
}
