//! Nodes coming and going: connect, survey, give a place, claim.

use super::nodes::Nodes;
use super::peer::Standing;
use crate::protocol::{Fault, HELLO, Step};
use crate::record::Held;
use futures::StreamExt;
use std::time::{Duration, Instant};
use verbring::{ErrorKind, Event, Op};

/// Before a node that has refused is asked again.
const PAUSE: Duration = Duration::from_secs(1);

/// Keeps a connection to one node. With `reconnect`, it does not have to be up yet.
pub(super) async fn dial(nodes: &Nodes, peer: usize) {
    let address = nodes.roster.borrow().peers[peer].address.clone();
    let note = |event: verbring::Result<Event>, connection| {
        let peer = &mut nodes.roster.borrow_mut().peers[peer];
        if let Ok(Event::Disconnected(why)) | Err(why) = event {
            peer.is_misnamed = why.kind() == ErrorKind::InvalidInput;
            peer.is_denied = why.kind() == ErrorKind::PermissionDenied;
            match why.kind() {
                ErrorKind::Rejected => {
                    peer.complain("it runs another version; upgrade all together")
                }
                _ => peer.complain(why),
            }
            peer.connection = None;
            peer.begin_session(Standing::Down);
        } else {
            (peer.connection, peer.is_denied) = (connection, false);
            peer.begin_session(Standing::Connected);
        }
        nodes.calls.notify();
    };
    loop {
        match nodes.calls.start(Op::connect(&address).header(HELLO).reconnect()).await {
            Err(error) => note(Err(error), None),
            Ok(mut events) => {
                while let Some(event) = events.next().await {
                    note(event.result, Some(event.connection));
                }
            }
        }
        nodes.calls.until(Some(Instant::now() + PAUSE), || false).await;
    }
}

/// Asks one node what it has, whenever that may have changed.
pub(super) async fn survey(nodes: &Nodes, peer: usize) {
    let session = || nodes.roster.borrow().peers[peer].session;
    let is_due = || matches!(nodes.roster.borrow().peers[peer].standing, Standing::Connected);
    loop {
        nodes.calls.until(None, is_due).await;
        let asked = session();
        if let Ok(report) = nodes.control(peer, Step::Survey).await
            && session() == asked
        {
            let roster = &mut *nodes.roster.borrow_mut();
            roster.peers[peer].standing = Standing::Surveyed(report);
            roster.surveys += 1;
        }
        nodes.calls.notify();
        nodes.calls.until(Some(Instant::now() + PAUSE), || session() != asked).await;
    }
}

/// Takes in the nodes that answer after the disk has been opened.
pub(super) async fn admit(nodes: &Nodes) {
    loop {
        let seen = nodes.roster.borrow().surveys;
        nodes.roster.borrow_mut().place_surveyed();
        begin_round(nodes);
        nodes.calls.until(None, || nodes.roster.borrow().surveys != seen).await;
    }
}

/// Sends one node the record in each round, if it lacks it. A node that hangs thus holds up no other.
pub(super) async fn inform(nodes: &Nodes, peer: usize) {
    let latest = || nodes.roster.borrow().round;
    loop {
        nodes.calls.until(None, || nodes.roster.borrow().peers[peer].round != latest()).await;
        let round = latest();
        claim(nodes, peer).await;
        nodes.roster.borrow_mut().peers[peer].round = round;
        nodes.calls.notify();
    }
}

/// Has the record say what each node has stored by now, so that any earlier backup shows as one.
pub(super) async fn checkpoint(nodes: &Nodes) -> Result<(), Fault> {
    for _ in 0..2 {
        nodes.roster.borrow_mut().record.revision += 1;
        let (round, age) = (begin_round(nodes), nodes.roster.borrow().record.age());
        nodes.calls.until(None, || nodes.roster.borrow().has_finished(round)).await;
        if !nodes.roster.borrow().is_stored(age, round) {
            return Err(Fault::Unavailable);
        }
    }
    Ok(())
}

/// Succeeds as soon as the next gateway is sure to find the record as it is now.
pub(super) async fn publish(nodes: &Nodes) -> Result<(), Fault> {
    let (round, age) = (begin_round(nodes), nodes.roster.borrow().record.age());
    let is_stored = || nodes.roster.borrow().is_stored(age, round);
    nodes.calls.until(None, || is_stored() || nodes.roster.borrow().has_finished(round)).await;
    if is_stored() { Ok(()) } else { Err(Fault::Unavailable) }
}

fn begin_round(nodes: &Nodes) -> u64 {
    nodes.roster.borrow_mut().round += 1;
    nodes.calls.notify();
    nodes.roster.borrow().round
}

async fn claim(nodes: &Nodes, index: usize) {
    let (step, session, place, age) = {
        let roster = nodes.roster.borrow();
        let (peer, record) = (&roster.peers[index], &roster.record);
        let Some(place) = peer.place else { return };
        let step = match peer.standing {
            Standing::Joining { is_empty: true } => Step::Adopt,
            Standing::Joining { is_empty: false } => Step::Claim,
            Standing::Up if record.members[place].stored < record.age() => Step::Claim,
            _ => return,
        };
        (step(Held { record: record.clone(), place }), peer.session, place, record.age())
    };
    let claimed = nodes.control(index, step).await;
    let roster = &mut *nodes.roster.borrow_mut();
    let peer = &mut roster.peers[index];
    if peer.session != session {
        return;
    }
    if claimed.is_ok() {
        roster.record.members[place].stored = age;
    }
    if !peer.is_up() {
        peer.standing = if claimed.is_ok() { Standing::Up } else { Standing::Connected };
        if claimed.is_ok() {
            if peer.complaint.take().is_some() {
                tracing::info!("node {:?} is back", peer.address);
            }
            // An earlier gateway or process may have left writes unflushed.
            peer.written += 1;
            roster.joins += 1;
        }
    }
}
