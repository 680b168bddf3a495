//! The other end of every case.

mod peer;
mod regions;

use crate::case::Operation;
use crate::hello::{GREETING, Hello, payload};
use crate::pattern;
use peer::Peers;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use verbring::{
    Client, Completion, Connection, ErrorKind, Event, MAX_HEADER, Op, Request, Result, Ring,
    SharedBuf,
};
use zerocopy::IntoBytes;

/// The `user_data` of the listen and the receive, whose end is the server's.
const VITAL: u64 = 1;
const SHUTDOWN: u64 = 2;
/// How soon a signal is noticed.
const NAP: Duration = Duration::from_millis(100);
/// How soon work that found no room is tried again, if no completion comes first.
const RETRY: Duration = Duration::from_millis(1);
const SHUTDOWN_TIME: Duration = Duration::from_secs(1);

/// Something to submit, in a form that can wait for room.
enum Task {
    Accept(Connection),
    Reject(Connection, &'static str),
    /// A reply of this many bytes that nobody looks at.
    Blank(Request, usize),
    /// A reply of this many bytes from this seed.
    Patterned(Request, usize, u64),
    Answer(Request, Vec<u8>),
}

/// Serves any number of benches at once, on one ring.
pub struct Server {
    ring: Ring,
    peers: Peers,
    /// What every large blank reply is sent from.
    blank: Option<SharedBuf>,
    backlog: VecDeque<Task>,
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
        let server = Self { ring, peers: Peers::default(), blank: None, backlog: VecDeque::new() };
        Ok((server, addresses))
    }

    /// Serves until `stop` is raised, then closes in good order.
    pub(crate) fn run(mut self, stop: &AtomicBool) -> Result<()> {
        let completion = &mut Completion::default();
        // Relaxed: the flag guards no data.
        while !stop.load(Relaxed) {
            let nap = if self.backlog.is_empty() { NAP } else { RETRY };
            if self.ring.wait_into(completion, nap) {
                self.handle(completion)?;
            }
            self.retry();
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
        self.retry();
        Ok(())
    }

    #[inline(always)]
    fn handle(&mut self, completion: &Completion) -> Result<()> {
        match completion.result {
            Ok(Event::Done) if completion.user_data != VITAL => {}
            Ok(Event::Request(request)) => self.reply(request, payload(completion)),
            Ok(Event::Message) => {
                if let Some(peer) = self.peers.get(completion.connection) {
                    peer.count_message(payload(completion));
                }
            }
            _ => return self.handle_rare(completion),
        }
        Ok(())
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
        let blank_len = self.blank.as_ref().map_or(MAX_HEADER, |blank| blank.len());
        if hello.verify == 0 && reply_size > blank_len {
            let Ok(mut blank) = self.ring.pool().alloc(reply_size) else {
                return Task::Reject(connection, "it has no room; try when other clients are done");
            };
            blank.fill(0);
            self.blank = Some(blank.share());
        }
        self.peers.add(connection, hello, op);
        Task::Accept(connection)
    }

    fn forget(&mut self, connection: Connection) {
        self.peers.remove(connection);
        if self.peers.is_empty() {
            self.blank = None;
        }
    }

    #[inline(always)]
    fn reply(&mut self, request: Request, payload: &[u8]) {
        let Some(peer) = self.peers.get(request.connection()) else { return };
        let is_alone = peer.hello.depth == 1;
        match peer.op {
            Operation::Call if peer.hello.verify == 0 => {
                let len = peer.blank_reply_len(payload.len());
                if is_no_room(self.push_blank(request, len)) {
                    self.backlog.push_back(Task::Blank(request, len));
                }
            }
            _ => {
                let task = peer.answer(self.ring.client(), request, payload);
                self.perform(task);
            }
        }
        // Otherwise replies gather until the ring is found empty.
        if is_alone {
            self.ring.flush();
        }
    }

    #[inline(always)]
    fn push_blank(&mut self, request: Request, len: usize) -> Result<()> {
        if let Some(header) = [0; MAX_HEADER].get(..len) {
            return Ok(self.ring.push(Op::reply(request).header(header))?);
        }
        let body = self.blank.as_ref().and_then(|blank| blank.slice(0..len));
        let body = body.ok_or(ErrorKind::UnknownConnection)?;
        Ok(self.ring.push(Op::reply(request).body(body))?)
    }

    #[inline(never)]
    fn perform(&mut self, task: Task) {
        if is_no_room(self.push(&task)) {
            self.backlog.push_back(task);
        }
    }

    #[inline(always)]
    fn retry(&mut self) {
        while let Some(task) = self.backlog.pop_front() {
            if is_no_room(self.push(&task)) {
                return self.backlog.push_front(task);
            }
        }
    }

    #[inline(never)]
    fn push(&mut self, task: &Task) -> Result<()> {
        let mut header = [0; MAX_HEADER];
        let op = match *task {
            Task::Blank(request, len) => return self.push_blank(request, len),
            Task::Accept(connection) => Op::accept(connection).header(&GREETING),
            Task::Reject(connection, why) => Op::reject(connection).header(why.as_bytes()),
            Task::Answer(request, ref answer) => Op::reply(request).header(answer.as_bytes()),
            Task::Patterned(request, len @ ..=MAX_HEADER, seed) => {
                pattern::fill(&mut header[..len], seed);
                Op::reply(request).header(&header[..len])
            }
            Task::Patterned(request, len, seed) => {
                let mut body = self.ring.pool().alloc_reply(len)?;
                pattern::fill(&mut body, seed);
                Op::reply(request).body(body)
            }
        };
        Ok(self.ring.push(op)?)
    }
}

/// Any other refusal means that the peer or the reactor is gone, which a completion will tell.
#[inline(always)]
fn is_no_room(pushed: Result<()>) -> bool {
    pushed.is_err_and(|error| crate::load::is_back_pressure(&error))
}
