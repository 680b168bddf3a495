//! One client's connection. It never blocks: whatever is short, be it the client's own allowance,
//! the disk's window or the pool, the session stops reading, and the socket pushes back.

use super::Export;
use super::command::{Command, Errno, MAX_PAYLOAD, REQUEST_LEN};
use super::handshake::{Handshake, Next};
use super::outbox::{Chunk, Outbox};
use crate::block;
use crate::disk::{Disk, Piece};
use crate::protocol::{Fault, Verb};
use mio::net::UnixStream;
use mio::{Interest, Registry, Token};
use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader, Read};
use std::time::Instant;
use verbring::{Buf, ErrorKind};

/// A client's allowance: no more is read from it while this many requests and chunks of replies
/// are outstanding, or `MAX_PAYLOAD` bytes of replies.
const MAX_OUTSTANDING: usize = 512;
/// Steps before other clients and the reactor get their turn.
const STEPS: usize = 256;
/// Takes a batch of small requests in one system call; long payloads bypass it.
const READ_AHEAD: usize = 32 << 10;

/// Whose piece it is.
#[derive(Clone, Copy)]
pub(super) struct Tag {
    pub session: Token,
    pub writes: bool,
    request: u64,
    offset: u64,
}

enum Phase {
    Handshake(Handshake),
    /// Between requests.
    Idle,
    /// Handing the newest request to the disk, piece by piece. Its range shrinks as they go.
    Cutting,
    /// Only replies are left.
    Closing,
}

struct Request {
    command: Command,
    /// Its pieces at the disk, and one more while it is being cut.
    unfinished: usize,
    /// Whether any piece has gone there.
    has_begun: bool,
    /// A read's length, and its pieces by offset. A simple reply cannot report an error once it
    /// has begun, so all are gathered first.
    read_len: u64,
    data: BTreeMap<u64, Chunk>,
}

pub(super) struct Session<'a> {
    pub token: Token,
    export: &'a Export,
    input: Input,
    writable: bool,
    interest: Interest,
    outbox: Outbox,
    phase: Phase,
    winds_down: bool,
    pub hung_up_at: Option<Instant>,
    /// Its pieces at the disk that write.
    pub writes: usize,
    /// Whether its requests wait until the disk has been given a dead client's.
    pub is_held_back: bool,
    /// The header or option that is being read.
    message: Vec<u8>,
    /// The piece of a write that is being read.
    payload: Option<Buf>,
    /// By our own numbers, since a client may use a cookie twice.
    requests: HashMap<u64, Request>,
    newest: u64,
    /// The sum of the requests' `read_len`.
    reading: u64,
}

impl<'a> Session<'a> {
    pub(super) fn new(token: Token, stream: UnixStream, export: &'a Export) -> Self {
        let (handshake, greeting) = Handshake::new();
        let mut outbox = Outbox::default();
        outbox.push(Chunk::Owned(greeting));
        let stream = BufReader::with_capacity(READ_AHEAD, stream);
        Self {
            token,
            export,
            input: Input { stream, readable: true, filled: 0 },
            writable: true,
            interest: Interest::READABLE,
            outbox,
            phase: Phase::Handshake(handshake),
            winds_down: false,
            hung_up_at: None,
            writes: 0,
            is_held_back: false,
            message: Vec::new(),
            payload: None,
            requests: HashMap::new(),
            newest: 0,
            reading: 0,
        }
    }

    pub(super) fn notice(&mut self, event: &mio::event::Event) {
        self.input.readable |= event.is_readable() || event.is_read_closed();
        self.writable |= event.is_writable() || event.is_write_closed();
        // Not one that has only shut its sending side: it could leave its replies unread for ever.
        if event.is_read_closed() && event.is_write_closed() {
            self.hung_up_at.get_or_insert_with(Instant::now);
        }
    }

    /// Whether its client is gone, and the disk has yet to be given all that it sent.
    pub(super) fn has_left_requests(&self) -> bool {
        self.hung_up_at.is_some() && !matches!(self.phase, Phase::Closing)
    }

    pub(super) fn has_left_writes(&self) -> bool {
        self.hung_up_at.is_some() && self.writes != 0
    }

    /// Refuses further requests and options.
    pub(super) fn wind_down(&mut self) {
        self.winds_down = true;
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Closing) && self.requests.is_empty() && self.outbox.len() == 0
    }

    /// Returns whether there is more to do at once. An error ends the session.
    pub(super) fn advance(
        &mut self,
        disk: &mut Disk<Tag>,
        registry: &Registry,
    ) -> io::Result<bool> {
        for _ in 0..STEPS {
            if !(self.receive(disk)? | self.send()?) {
                self.watch(registry)?;
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn finish_piece(&mut self, tag: Tag, result: Result<Option<Chunk>, Fault>) {
        let request = self.requests.get_mut(&tag.request).expect("a request outlives its pieces");
        match result {
            Ok(data) => request.data.extend(data.map(|data| (tag.offset, data))),
            Err(fault) => request.command.error = request.command.error.or(Some(fault.into())),
        }
        request.unfinished -= 1;
        self.writes -= usize::from(tag.writes);
        if request.unfinished == 0
            && let Some(Request { command, read_len, data, .. }) =
                self.requests.remove(&tag.request)
        {
            self.reading -= read_len;
            self.outbox.push(Chunk::Owned(command.reply_header()));
            if command.error.is_none() {
                data.into_values().for_each(|chunk| self.outbox.push(chunk));
            }
        }
    }

    /// Asks about room in the socket only while there is none, or every reply that the client
    /// takes would wake the loop.
    fn watch(&mut self, registry: &Registry) -> io::Result<()> {
        let wanted = if self.writable {
            Interest::READABLE
        } else {
            Interest::READABLE | Interest::WRITABLE
        };
        if std::mem::replace(&mut self.interest, wanted) != wanted {
            registry.reregister(self.input.stream.get_mut(), self.token, wanted)?;
        }
        Ok(())
    }

    /// Like the other steps, returns whether it got anywhere.
    fn send(&mut self) -> io::Result<bool> {
        if !self.writable || self.outbox.len() == 0 {
            return Ok(false);
        }
        match self.outbox.write_some(self.input.stream.get_ref()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.writable = false,
            Ok(()) => {}
            // The client has gone, but what it sent before is still carried out.
            Err(_) => self.outbox = Outbox::default(),
        }
        Ok(self.writable)
    }

    fn receive(&mut self, disk: &mut Disk<Tag>) -> io::Result<bool> {
        let is_over_allowance = self.requests.len() + self.outbox.len() >= MAX_OUTSTANDING
            || self.reading + self.outbox.bytes >= MAX_PAYLOAD.into();
        let len = match &self.phase {
            Phase::Cutting => return self.cut_piece(disk),
            Phase::Closing => return Ok(false),
            // What the client has sent so far is refused first.
            Phase::Idle if self.winds_down && !self.input.readable && self.input.filled == 0 => {
                self.phase = Phase::Closing;
                return Ok(true);
            }
            _ if is_over_allowance => return Ok(false),
            Phase::Handshake(handshake) => handshake.needs(),
            Phase::Idle => REQUEST_LEN,
        };
        self.message.resize(len, 0);
        if !self.input.fill(&mut self.message)? {
            return Ok(false);
        }
        if let Phase::Handshake(handshake) = &mut self.phase {
            let mut answer = Vec::new();
            match handshake.feed(&self.message, self.export, self.winds_down, &mut answer)? {
                Next::Negotiate => {}
                Next::Transmit => self.phase = Phase::Idle,
                Next::Close => self.phase = Phase::Closing,
            }
            self.outbox.push(Chunk::Owned(answer));
        } else if let Some(command) = Command::parse(&self.message, self.export.size)? {
            self.begin(command);
        } else {
            self.phase = Phase::Closing;
        }
        Ok(true)
    }

    fn begin(&mut self, mut command: Command) {
        if self.winds_down {
            command.error = Some(Errno::Shutdown);
        }
        let reads = command.verb == Verb::Read;
        let read_len = if reads { command.range.end - command.range.start } else { 0 };
        self.reading += read_len;
        self.newest += 1;
        let request =
            Request { command, unfinished: 1, has_begun: false, read_len, data: BTreeMap::new() };
        self.requests.insert(self.newest, request);
        self.phase = Phase::Cutting;
    }

    fn cut_piece(&mut self, disk: &mut Disk<Tag>) -> io::Result<bool> {
        let request = self.requests.get_mut(&self.newest).expect("it is being cut");
        let Command { verb, durable, ref mut range, error, .. } = request.command;
        let (offset, len) = (range.start, verb.cut(range.start, range.end - range.start));
        let tag = Tag { session: self.token, writes: false, request: self.newest, offset };
        // Once a request has failed the rest of it is skipped, but a payload must still be read.
        // A trim goes on to free what it can.
        let goes_on = error.is_none()
            || (verb == Verb::Punch && matches!(error, Some(Errno::NoSpace)) && request.has_begun);
        let submits = goes_on && (len > 0 || verb == Verb::Flush);
        if submits && (self.is_held_back || !disk.has_room(verb)) {
            return Ok(false);
        }
        if verb == Verb::Write && len > 0 {
            let blocks = block::around(offset, len);
            let payload = match &mut self.payload {
                Some(payload) => payload,
                None => match disk.pool().alloc((blocks.end - blocks.start) as usize) {
                    Err(error) if error.kind() == ErrorKind::Exhausted => return Ok(false),
                    allocated => self.payload.insert(allocated.map_err(io::Error::other)?),
                },
            };
            if !self.input.fill(&mut payload[(offset - blocks.start) as usize..][..len as usize])? {
                return Ok(false);
            }
        }
        let data = self.payload.take();
        if submits {
            (request.unfinished, request.has_begun) = (request.unfinished + 1, true);
            self.writes += usize::from(verb.writes());
            disk.submit(
                Tag { writes: verb.writes(), ..tag },
                Piece { verb, offset, len, data, durable },
            );
        }
        range.start += len;
        if range.is_empty() || (!submits && verb != Verb::Write) {
            self.phase = Phase::Idle;
            self.finish_piece(tag, Ok(None));
        }
        Ok(true)
    }
}

struct Input {
    stream: BufReader<UnixStream>,
    /// Set by an event, and cleared once the socket has run dry.
    readable: bool,
    /// How much `fill` has read into its current target.
    filled: usize,
}

impl Input {
    /// Returns whether `target` is full; until it is, call again with the same one.
    fn fill(&mut self, target: &mut [u8]) -> io::Result<bool> {
        while self.filled < target.len() && self.readable {
            match self.stream.read(&mut target[self.filled..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.readable = false,
                count => self.filled += count?,
            }
        }
        let is_full = self.filled == target.len();
        if is_full {
            self.filled = 0;
        }
        Ok(is_full)
    }
}
