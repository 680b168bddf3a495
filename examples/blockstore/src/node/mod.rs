//! A storage node. One thread runs verbring and never touches a file; workers do, straight to and
//! from the pool's buffers.

mod files;
mod migrate;
mod objects;
mod recover;
mod replica;
mod reply_room;
mod reserve;
mod sectors;
mod store;
mod tags;
mod unflushed;
mod workers;

use crate::block::BLOCK;
use crate::events::{EventLoop, WAKE};
use crate::protocol::{Fault, HELLO, Header, MAX_DATA, Verb};
use anyhow::{Context, Result};
use replica::Replica;
use reply_room::ReplyRoom;
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use store::Store;
use verbring::{Buf, Client, Completion, Config, Connection, Event, Mode, Op};
use verbring::{Request, Ring, Secret};
use workers::{Answer, Job, Workers};
use zerocopy::{IntoBytes, TryFromBytes};

const RING_DEPTH: usize = 1024;
/// Unanswered calls past which more are refused. Gateways limit the calls that they wait for, so
/// only storage that hangs while they give up and try again gets this far.
const MAX_BACKLOG: usize = 16_384;
/// Completions taken before the workers' answers get their turn, and the bytes of their bodies, which are summed here.
const BATCH: usize = 256;
const BATCH_BYTES: usize = 256 << 10;
/// How long the drain gets after a stop signal. Calls that it turns back are sent again later.
const STOP_TIME: Duration = Duration::from_secs(2);

/// The `user_data` of the operations whose failure or end matters.
const SERVING: u64 = 1;
const STOPPING: u64 = 2;
/// That of an answer is this, plus the room that its job had.
const ANSWERING: u64 = 3;

/// Serves `dir` until SIGINT or SIGTERM; `ready` is told the addresses once they are up. A gateway
/// must know one of the `secrets`, if there are any.
pub fn serve(
    listen: &str,
    dir: &Path,
    max_connections: usize,
    secrets: [Option<Secret>; 2],
    ready: impl FnOnce(&str),
) -> Result<()> {
    let store = Store::open(dir).with_context(|| format!("cannot use the directory {dir:?}"))?;
    let store = Arc::new(Mutex::new(store));
    let mut ring = Client::attach(Mode::Embedded, config(max_connections, secrets))?.ring()?;
    let mut events = EventLoop::new(ring.as_fd())?;
    let workers = Workers::start(Arc::clone(&store), mio::Waker::new(events.registry(), WAKE)?)?;
    ring.submit(Op::listen(listen).user_data(SERVING))?;
    if let Event::Listening(addresses) = ring.wait()?.result? {
        ready(&addresses);
    }
    ring.submit(Op::receive().user_data(SERVING))?;

    let room = ReplyRoom::new(ring.client().config().send_bytes);
    let mut node = Node { ring, workers, gateways: HashMap::new(), room, backlog: 0 };
    let mut stopping = false;
    loop {
        let mut bytes = 0;
        for _ in 0..BATCH {
            let Some(completion) = (bytes < BATCH_BYTES).then(|| node.ring.complete()).flatten()
            else {
                break;
            };
            bytes += completion.body.as_ref().map_or(0, |body| body.len());
            match (completion.user_data, &completion.result) {
                (STOPPING, _) => return store.lock().expect("no worker panics").close(),
                (SERVING, Err(error)) if !completion.more && !stopping => Err(error.clone())?,
                (answer @ ANSWERING.., _) => {
                    node.room.give_back(completion.connection, (answer - ANSWERING) as usize)
                }
                _ => node.handle(completion)?,
            }
        }
        node.send_answers()?;
        node.feed_starved()?;
        let timeout = if node.ring.arm() { None } else { Some(Duration::ZERO) };
        if events.wait(timeout)? && !std::mem::replace(&mut stopping, true) {
            node.ring.submit(Op::shutdown().timeout(STOP_TIME).user_data(STOPPING))?;
        }
    }
}

fn config(max_connections: usize, secrets: [Option<Secret>; 2]) -> Config {
    let mut config = Config::default();
    [config.secret, config.second_secret] = secrets;
    config.name = "blockstore node".into();
    config.max_message = MAX_DATA as usize;
    (config.max_rings, config.ring_depth) = (1, RING_DEPTH);
    (config.send_bytes, config.receive_bytes) = (24 << 20, 24 << 20);
    (config.max_connections, config.small_buffers) = (max_connections, 1024);
    // A node calls nobody.
    config.forwarding = false;
    config
}

struct Claim {
    replica: Arc<Replica>,
    _count: Arc<()>,
}

struct Node {
    ring: Ring,
    workers: Workers,
    /// Each connection, and the disk that it has claimed.
    gateways: HashMap<Connection, Option<Claim>>,
    room: ReplyRoom,
    /// Calls taken and not yet answered.
    backlog: usize,
}

impl Node {
    fn handle(&mut self, completion: Completion) -> Result<()> {
        let Completion { connection, header, body, .. } = completion;
        match completion.result {
            Ok(Event::Incoming) => {
                let verdict = if *header == *HELLO { Op::accept } else { Op::reject };
                if let Err(refused) = self.ring.push(verdict(connection).header(HELLO)) {
                    tracing::warn!("cannot answer a gateway's connect: {refused}");
                }
            }
            Ok(Event::Connected) => drop(self.gateways.entry(connection).or_default()),
            Ok(Event::Disconnected(_)) => drop(self.gateways.remove(&connection)),
            Ok(Event::Request(request)) => {
                self.backlog += 1;
                if let Err(fault) = self.take_call(request, &header, body) {
                    self.answer(Answer { request, result: Err(fault), claimed: None, room: 0 })?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn take_call(
        &mut self,
        request: Request,
        header: &[u8],
        body: Option<Buf>,
    ) -> Result<(), Fault> {
        let header = Header::try_read_from_bytes(header).map_err(|_| Fault::Invalid)?;
        let claim = self.gateways.entry(request.connection()).or_default();
        let replica = claim.as_ref().map(|claim| Arc::clone(&claim.replica));
        let (offset, len) = (header.offset.get(), u64::from(header.len.get()));
        if !(offset | len).is_multiple_of(BLOCK) || header.verb.cut(offset, len) != len {
            return Err(Fault::Invalid);
        }
        // Here the body is still in this core's cache. A worker would take far longer to sum it.
        let sums = replica::sums_of(&header, body.as_deref().unwrap_or_default());
        let job = Job { request, header, replica, body, sums, reply: None, room: 0 };
        match header.verb {
            Verb::Control => self.room.push(job),
            _ if self.backlog > MAX_BACKLOG => return Err(Fault::Unavailable),
            Verb::Read | Verb::Tags | Verb::List => self.room.push(job),
            _ => self.workers.give(job),
        }
        Ok(())
    }

    fn feed_starved(&mut self) -> Result<()> {
        while let Some(job) = self.room.next(self.ring.pool())? {
            self.workers.give(job);
        }
        Ok(())
    }

    fn send_answers(&mut self) -> Result<()> {
        while let Some(answer) = self.workers.next_answer() {
            self.answer(answer)?;
        }
        Ok(())
    }

    /// A full ring refuses no reply, so answers need no queue of their own.
    fn answer(&mut self, Answer { request, result, claimed, room }: Answer) -> Result<()> {
        self.backlog -= 1;
        if let Some(replica) = claimed {
            let claim = Claim { _count: Arc::clone(&replica.gateways), replica };
            self.gateways.entry(request.connection()).and_modify(|disk| *disk = Some(claim));
        }
        let answer = match result {
            Ok(body) => Op::reply(request).body(body),
            Err(ref fault) => Op::fail(request).header(fault.as_bytes()),
        };
        Ok(self.ring.push(answer.user_data(ANSWERING + room as u64))?)
    }
}
