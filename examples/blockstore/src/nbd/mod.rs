//! The gateway: an NBD server on a Unix socket, with verbring embedded in its one event loop.
//!
//! It follows `doc/proto.md` of the NBD project: fixed newstyle negotiation, and simple replies.

mod command;
mod handshake;
mod outbox;
mod session;

use crate::disk::{Disk, Options};
use crate::events::EventLoop;
use anyhow::{Context, Result, bail};
use mio::net::UnixListener;
use mio::{Interest, Registry, Token};
use outbox::Lender;
use session::{Session, Tag};
use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind::{AddrInUse, ConnectionRefused, WouldBlock};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

const MAX_CLIENTS: usize = 64;
const LISTENER: Token = Token(0);
const SCRUB: Token = Token(1);
/// A signal this soon after the first is the same one, sent to the process and to its group.
const ECHO: Duration = Duration::from_millis(250);

struct Stop {
    asked_at: Instant,
    deadline: Instant,
}

/// What clients are told of the disk.
struct Export {
    name: String,
    size: u64,
}

/// Serves a disk until SIGINT or SIGTERM, and scrubs it on SIGUSR1; `ready` is told the path once
/// clients can connect.
pub fn serve(options: &Options, path: &Path, ready: impl FnOnce(&str)) -> Result<()> {
    options.check()?;
    // The socket comes first, so that starting a gateway twice does not depose the first.
    let mut socket = Socket::bind(path).with_context(|| format!("cannot listen on {path:?}"))?;
    let (mut scrubs, handler) = mio::net::UnixStream::pair()?;
    signal_hook::low_level::pipe::register(signal_hook::consts::SIGUSR1, handler)?;
    let disk = Disk::open(options)?;
    let export = &Export { name: options.name.clone(), size: disk.size() };
    let mut events = EventLoop::new(disk.as_fd())?;
    events.registry().register(&mut socket.listener, LISTENER, Interest::READABLE)?;
    events.registry().register(&mut scrubs, SCRUB, Interest::READABLE)?;
    ready(&path.to_string_lossy().escape_debug().to_string());

    let (sessions, left_writes, lender) = Default::default();
    let mut gateway = Gateway {
        export,
        timeout: options.timeout,
        disk,
        sessions,
        left_writes,
        lender,
        last_token: SCRUB,
    };
    let mut stop: Option<Stop> = None;
    loop {
        let mut sleep = gateway.turn(events.registry());
        if let Some(stop) = &stop {
            let left = stop.deadline.saturating_duration_since(Instant::now());
            if (gateway.sessions.is_empty() && gateway.left_writes.is_empty()) || left.is_zero() {
                gateway.disk.close();
                return Ok(());
            }
            sleep = Some(sleep.map_or(left, |sleep| sleep.min(left)));
        }
        if events.wait(sleep)? {
            let now = Instant::now();
            match &mut stop {
                None => {
                    tracing::info!(
                        "stopping once the requests under way have ended; signal again to stop now"
                    );
                    stop = Some(Stop { asked_at: now, deadline: now + options.timeout });
                }
                // Closing the disk would wait for a node that hangs.
                Some(stop) if stop.asked_at + ECHO <= now => return Ok(()),
                Some(_) => {}
            }
            gateway.sessions.iter_mut().for_each(Session::wind_down);
        }
        for event in &events.events {
            if event.token() == LISTENER && stop.is_none() {
                gateway.accept(&socket.listener, &events).context("cannot accept a client")?;
            } else if event.token() == SCRUB {
                while scrubs.read(&mut [0; 64]).is_ok_and(|count| count > 0) {}
                gateway.disk.start_scrub();
            } else if let Some(session) = gateway.session(event.token()) {
                session.notice(event);
            }
        }
    }
}

struct Gateway<'a> {
    export: &'a Export,
    timeout: Duration,
    disk: Disk<Tag>,
    sessions: VecDeque<Session<'a>>,
    /// How many writes each session that has ended still has at the disk.
    left_writes: BTreeMap<Token, usize>,
    lender: Lender,
    last_token: Token,
}

impl<'a> Gateway<'a> {
    /// Does what can be done now, and returns how long the loop may sleep.
    fn turn(&mut self, registry: &Registry) -> Option<Duration> {
        self.disk.keep_reads(!self.lender.has_room());
        while let Some((tag, result)) = self.disk.complete() {
            let result = result.map(|data| data.map(|data| self.lender.lend_or_copy(data)));
            if let Some(session) = self.session(tag.session) {
                session.finish_piece(tag, result);
            } else if let Some(left) = self.left_writes.get_mut(&tag.session) {
                *left -= usize::from(tag.writes);
            }
        }
        self.left_writes.retain(|_, left| *left != 0);
        // Sessions that wait for the disk or its pool try again on every turn, each in turn first.
        self.sessions.rotate_left(self.sessions.len().min(1));
        let mut is_busy = false;
        let first = |test: fn(&Session<'a>) -> bool| {
            self.sessions.iter().filter(|it| test(it)).map(|it| it.token).min()
        };
        let first_gone = first(Session::has_left_requests);
        let writers =
            first(Session::has_left_writes).into_iter().chain(self.left_writes.keys().copied());
        let first_writer = writers.min();
        self.sessions.retain_mut(|session| {
            session.is_held_back = first_gone.is_some_and(|gone| gone < session.token);
            self.disk.order_reads(first_writer.is_some_and(|gone| gone < session.token));
            // Or else each windowful of what it has left would cost its successors a timeout.
            let has_more = match session.hung_up_at {
                Some(at) if session.has_left_requests() && at.elapsed() >= self.timeout => {
                    Err(io::ErrorKind::TimedOut.into())
                }
                _ => session.advance(&mut self.disk, registry),
            };
            if let Err(error) = &has_more
                && error.kind() == io::ErrorKind::InvalidData
            {
                tracing::warn!("dropped an NBD client: {error}");
            }
            let stays = has_more.is_ok() && !session.is_over();
            if !stays && session.writes != 0 {
                self.left_writes.insert(session.token, session.writes);
            }
            // One that leaves may free a buffer that another waits for.
            is_busy |= !stays || has_more.is_ok_and(|has_more| has_more);
            is_busy |= first_gone == Some(session.token) && !session.has_left_requests();
            stays
        });
        if is_busy { Some(Duration::ZERO) } else { self.disk.arm() }
    }

    fn accept(&mut self, listener: &UnixListener, events: &EventLoop) -> io::Result<()> {
        loop {
            let mut stream = match listener.accept() {
                Err(error) if error.kind() == WouldBlock => return Ok(()),
                accepted => accepted?.0,
            };
            if self.sessions.len() == MAX_CLIENTS {
                tracing::warn!("turned an NBD client away: {MAX_CLIENTS} are connected already");
                continue;
            }
            self.last_token.0 += 1;
            events.registry().register(&mut stream, self.last_token, Interest::READABLE)?;
            self.sessions.push_back(Session::new(self.last_token, stream, self.export));
        }
    }

    fn session(&mut self, token: Token) -> Option<&mut Session<'a>> {
        self.sessions.iter_mut().find(|session| session.token == token)
    }
}

/// A listening socket that takes its file with it.
struct Socket<'a> {
    listener: UnixListener,
    path: &'a Path,
    file: (u64, u64),
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

impl<'a> Socket<'a> {
    /// Replaces a socket that a killed gateway left behind, and nothing else.
    fn bind(path: &'a Path) -> Result<Self> {
        let listener = match UnixListener::bind(path) {
            Err(error) if error.kind() == AddrInUse => {
                let is_socket = fs::symlink_metadata(path)?.file_type().is_socket();
                let is_dead = |error: io::Error| error.kind() == ConnectionRefused;
                if !(is_socket && mio::net::UnixStream::connect(path).is_err_and(is_dead)) {
                    bail!("it is in use; stop its server, or choose another path");
                }
                fs::remove_file(path)?;
                UnixListener::bind(path)?
            }
            bound => bound?,
        };
        Ok(Self { listener, path, file: identity(path)? })
    }
}

impl Drop for Socket<'_> {
    fn drop(&mut self) {
        // A successor may have put its own there.
        if identity(self.path).is_ok_and(|file| file == self.file) {
            let _ = fs::remove_file(self.path);
        }
    }
}

/// The error for a client that breaks the protocol, which costs it the connection.
fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}
