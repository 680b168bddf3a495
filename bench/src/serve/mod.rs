//! The other end of every case.

mod peer;
mod regions;
mod reply;

use crate::case::{BodyKind, needs_body};
use crate::hello::{GREETING, Hello};
use crate::store::Store;
use peer::Peers;
use reply::Reply;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use verbring::{
    Client, Completion, Connection, ErrorKind, Event, Header, Offer, Op, Request, Result, Ring,
    SharedBuf,
};

/// The `user_data` of the listen and the receive, whose end is the server's.
const VITAL: u64 = 1;
const SHUTDOWN: u64 = 2;
/// Of the operations whose buffers go back to the store, as the heap's and as added memory's.
const FROM_HEAP: u64 = 3;
const FROM_ADDED: u64 = 4;
/// Above either, a reply has its length.
const LEN_SHIFT: u32 = 8;
/// How soon a signal is noticed.
const NAP: Duration = Duration::from_millis(100);
/// How soon work that found no room is tried again, if no completion comes first.
const RETRY: Duration = Duration::from_millis(1);
const SHUTDOWN_TIME: Duration = Duration::from_secs(1);

fn recycled_as(kind: BodyKind) -> u64 {
    if kind == BodyKind::Added { FROM_ADDED } else { FROM_HEAP }
}

/// Something to submit, in a form that can wait for room.
enum Task {
    Accept(Connection),
    ReceiveOffers(Connection),
    Place(Offer, BodyKind),
    Reject(Connection, &'static str),
    /// With the request's header.
    Reply(Reply, Box<Header>),
    Answer(Request, Vec<u8>),
}

/// Serves any number of benches at once, on one ring.
pub struct Server {
    ring: Ring,
    peers: Peers,
    /// What every large blank reply is sent from.
    blank: Option<SharedBuf>,
    store: Store,
    backlog: VecDeque<Task>,
    /// Replies since the last flush of ours.
    unflushed: usize,
    /// Replies that are held back, and until when; the earliest first.
    delayed: VecDeque<(Instant, Task)>,
}

impl Server {
    /// Returns the addresses too, with their ports filled in.
    pub fn listen(client: &Client, addresses: &str) -> Result<(Self, String)> {
        let mut ring = client.ring()?;
        ring.submit(Op::receive().user_data(VITAL))?;
        ring.submit(Op::listen(addresses).user_data(VITAL))?;
        let Event::Listening(addresses) = ring.wait()?.result? else {
            return Err(ErrorKind::Protocol.into());
        };
        let (backlog, delayed) = Default::default();
        let (peers, store) = (Peers::default(), Store::new(client));
        let server = Self { ring, peers, store, blank: None, backlog, delayed, unflushed: 0 };
        Ok((server, addresses))
    }

    /// Serves until `stop` is raised, then closes in good order.
    pub(crate) fn run(mut self, stop: &AtomicBool) -> Result<()> {
        let completion = &mut Completion::default();
        // Relaxed: the flag guards no data.
        while !stop.load(Relaxed) {
            let nap = if self.backlog.is_empty() { NAP } else { RETRY };
            // A timed wait would run over by more than a short delay lasts.
            let has_one = match self.delayed.is_empty() {
                true => self.ring.wait_into(completion, nap),
                false => self.ring.complete_into(completion),
            };
            if has_one {
                self.handle(completion)?;
            }
            self.catch_up();
        }
        self.ring.submit(Op::shutdown().timeout(SHUTDOWN_TIME).user_data(SHUTDOWN))?;
        while self.ring.wait_for(2 * SHUTDOWN_TIME).is_some_and(|end| end.user_data != SHUTDOWN) {}
        Ok(())
    }

    /// Serves what is there now, for a loop that has other work too.
    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        let completion = &mut Completion::default();
        while self.ring.complete_into(completion) {
            self.handle(completion)?;
        }
        self.catch_up();
        Ok(())
    }

    #[inline(always)]
    fn handle(&mut self, completion: &mut Completion) -> Result<()> {
        match completion.result {
            Ok(Event::Done) if completion.user_data == 0 => return Ok(()),
            Ok(Event::Request(request)) => self.reply(request, completion),
            Ok(Event::Message) => {
                if let Some(peer) = self.peers.get(completion.connection) {
                    peer.count_message(completion, &mut self.store);
                }
            }
            _ => self.handle_rare(completion)?,
        }
        if completion.user_data >= FROM_HEAP {
            self.recycle(completion);
        }
        Ok(())
    }

    #[inline(never)]
    fn recycle(&mut self, completion: &mut Completion) {
        let (from, len) =
            (completion.user_data % (1 << LEN_SHIFT), completion.user_data >> LEN_SHIFT);
        let kind = if from == FROM_ADDED { BodyKind::Added } else { BodyKind::Heap };
        // The store may be a new one by now.
        self.store.in_replies = self.store.in_replies.saturating_sub(len as usize);
        for buffers in [&mut completion.sent, &mut completion.destination] {
            self.store.recycle(kind, std::mem::take(buffers));
        }
    }

    #[cold]
    fn handle_rare(&mut self, completion: &Completion) -> Result<()> {
        let connection = completion.connection;
        match &completion.result {
            ended if completion.user_data == VITAL && !completion.more => {
                return Err(ended.as_ref().err().cloned().unwrap_or(ErrorKind::Closed.into()));
            }
            Ok(Event::Incoming) => {
                let task = self.admit(connection, &completion.header);
                self.perform(task);
            }
            &Ok(Event::Offer(offer)) => {
                let kind = self.peers.get(connection).map_or(BodyKind::Pool, |peer| peer.body());
                // One-way messages are placed in order.
                self.backlog.push_back(Task::Place(offer, kind));
            }
            Ok(Event::Disconnected(_)) => self.forget(connection),
            // A failed accept has no `Disconnected`; a failed reply is its caller's to report.
            Err(_) if self.ring.client().connection_info(connection).is_err() => {
                self.forget(connection);
            }
            _ => {}
        }
        Ok(())
    }

    fn admit(&mut self, connection: Connection, header: &[u8]) -> Task {
        let Some((hello, op)) = Hello::read(header) else {
            return Task::Reject(connection, "it wants a verbring-bench of its own version");
        };
        let reply_size = hello.reply_size.get() as usize;
        if reply_size > self.ring.client().config().max_message {
            return Task::Reject(connection, "the reply is over its limit; lower --reply-size");
        }
        let blank_len = self.blank.as_ref().map_or(0, |blank| blank.len());
        let is_blank = hello.untouched != 0 && needs_body(reply_size, hello.header.get().into());
        if is_blank && reply_size > blank_len {
            let Ok(mut blank) = self.ring.pool().alloc(reply_size) else {
                return Task::Reject(connection, "it has no room; try when other clients are done");
            };
            blank.fill(0);
            self.blank = Some(blank.share());
        }
        self.peers.add(connection, hello, op);
        if hello.place != 0 {
            self.perform(Task::ReceiveOffers(connection));
        }
        Task::Accept(connection)
    }

    fn forget(&mut self, connection: Connection) {
        self.peers.remove(connection);
        if self.peers.is_empty() {
            (self.blank, self.store) = (None, Store::new(self.ring.client()));
        }
    }

    #[inline(always)]
    fn reply(&mut self, request: Request, arrival: &Completion) {
        let Some(plan) = self.peers.plan(request.connection()) else { return self.answer(request) };
        let reply = plan.reply(request, arrival, &mut self.store);
        if let Some(delay) = plan.delay {
            return self.hold(Task::Reply(reply, arrival.header.into()), delay);
        }
        if is_no_room(reply.push(
            &mut self.ring,
            &arrival.header,
            self.blank.as_ref(),
            &mut self.store,
        )) {
            self.backlog.push_back(Task::Reply(reply, arrival.header.into()));
        }
        // Otherwise replies gather until the ring is found empty.
        self.unflushed += 1;
        if self.unflushed >= plan.batch {
            self.unflushed = 0;
            self.ring.flush();
        }
    }

    #[cold]
    fn answer(&mut self, request: Request) {
        let Some(peer) = self.peers.get(request.connection()) else { return };
        let answer = peer.answer(self.ring.client(), request.connection());
        self.perform(Task::Answer(request, answer));
    }

    #[inline(never)]
    fn hold(&mut self, task: Task, delay: Duration) {
        let due = Instant::now() + delay;
        let place = self.delayed.partition_point(|other| other.0 <= due);
        self.delayed.insert(place, (due, task));
    }

    #[inline(never)]
    fn release_due(&mut self) {
        let now = Instant::now();
        while let Some((_, task)) = self.delayed.pop_front_if(|first| first.0 <= now) {
            self.perform(task);
        }
        self.ring.flush();
    }

    #[inline(never)]
    fn perform(&mut self, task: Task) {
        if is_no_room(self.push(&task)) {
            self.backlog.push_back(task);
        }
    }

    #[inline(always)]
    fn catch_up(&mut self) {
        if !self.delayed.is_empty() {
            self.release_due();
        }
        while let Some(task) = self.backlog.pop_front() {
            if is_no_room(self.push(&task)) {
                return self.backlog.push_front(task);
            }
        }
    }

    #[inline(never)]
    fn push(&mut self, task: &Task) -> Result<()> {
        let op = match *task {
            Task::ReceiveOffers(connection) => Op::receive_from(connection).placing(),
            Task::Place(offer, kind) => match self.store.room(kind, offer.size()) {
                Err(error) if !crate::load::is_back_pressure(&error) => Op::decline(offer),
                room => Op::place(offer, room?).user_data(recycled_as(kind)),
            },
            Task::Reply(reply, ref header) => {
                return reply.push(&mut self.ring, header, self.blank.as_ref(), &mut self.store);
            }
            Task::Accept(connection) => Op::accept(connection).header(&GREETING),
            Task::Reject(connection, why) => Op::reject(connection).header(why.as_bytes()),
            Task::Answer(request, ref answer) => Op::reply(request).header(answer),
        };
        Ok(self.ring.push(op)?)
    }
}

/// Any other refusal means that the peer or the reactor is gone, which a completion will tell.
#[inline(always)]
fn is_no_room(pushed: Result<()>) -> bool {
    pushed.is_err_and(|error| crate::load::is_back_pressure(&error))
}
