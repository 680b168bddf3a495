//! The application's side of the daemon's socket.

use super::channel::Channel;
use super::credentials::{Credentials, without_credentials};
use super::message::{Answer, MAX_ANSWER, Request};
use super::{about, spawn};
use crate::api::{Attached, Client, Host, Withdrawal};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Geometry, Segment};
use crate::memory::{FdKind, Hints, MAX_ADDED, Mapping, MemoryId};
use crate::stats::Stats;
use crate::sys::socket_file::socket_for;
use crate::sys::{Clock, Doorbell, ParentFd, lock, monotonic};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long the daemon gets for an answer.
const PATIENCE: Duration = Duration::from_secs(15);
/// And a second more for each such share of a pool, which it has to fault in.
const BYTES_A_SECOND: usize = 16 << 20;

fn connect(path: &Path) -> Result<Channel> {
    let (socket, address) = socket_for(path)?;
    let (kind, detail) = match net::connect(&socket, &address) {
        Ok(()) => return Ok(Channel::new(socket, "daemon")),
        Err(Errno::NOENT | Errno::NOTDIR) => (
            ErrorKind::Refused,
            "no daemon has a socket there, in this mount namespace; start `verbring daemon`, or \
             check the path",
        ),
        Err(Errno::CONNREFUSED) => (
            ErrorKind::Refused,
            "no daemon listens there; start `verbring daemon`, or check the path",
        ),
        Err(Errno::ACCESS) => (
            ErrorKind::PermissionDenied,
            "this user may not reach the daemon; run as its user, or start it with `--group`",
        ),
        Err(Errno::AGAIN) => (ErrorKind::LimitReached, "the daemon's backlog is full; try again"),
        Err(cause) => return Err(Error::system("reach the daemon", cause)),
    };
    Err(Error::new(kind, detail))
}

fn ask(
    channel: &Channel,
    request: &Request,
    fds: &[BorrowedFd<'_>],
    patience: Duration,
) -> Result<(Answer, Vec<ParentFd>)> {
    let deadline = Some(Instant::now() + patience);
    match channel.send(request, fds, deadline) {
        // A refusal may have come without waiting for the request.
        Err(error) if error.kind() != ErrorKind::Detached => return Err(error),
        _ => {}
    }
    // After a failure, a late answer would be taken for the next request's.
    let (answer, fds): (Answer, _) =
        channel.receive(MAX_ANSWER, deadline).inspect_err(|error| channel.give_up(error))?;
    Ok((answer.into_result()?, fds?))
}

fn ask_for_stats(channel: &Channel) -> Result<Stats> {
    match ask(channel, &Request::Stats {}, &[], PATIENCE)? {
        (Answer::Stats(stats), _) => Ok(stats),
        _ => Err(ErrorKind::Protocol.into()),
    }
}

pub(super) fn stats(socket: &Path) -> Result<Stats> {
    ask_for_stats(&connect(socket)?)
}

pub(crate) fn attach(socket: &Path, config: Config) -> Result<Client> {
    config.check()?;
    let join = || {
        let channel = Arc::new(connect(socket)?);
        let attached = ask_to_attach(&channel, config)?;
        let watcher = Some(watch(Arc::clone(&channel), &attached)?);
        Client::new(attached, Box::new(Remote { channel, turn: Mutex::default(), watcher }))
    };
    join().map_err(|error| about(socket, error))
}

fn ask_to_attach(channel: &Channel, config: Config) -> Result<Attached> {
    let wants_huge_pages = config.huge_pages;
    let patience = PATIENCE + Duration::from_secs((config.footprint() / BYTES_A_SECOND) as u64);
    let credentials = Credentials::of(&config);
    let request = Request::Attach { config: without_credentials(config.clone()), credentials };
    let asked_at = monotonic();
    let (Answer::Attached { config: granted, now }, fds) = ask(channel, &request, &[], patience)?
    else {
        return Err(ErrorKind::Protocol.into());
    };
    let clock = Clock::beside(now, asked_at);
    let Config { secret, second_secret, tls, .. } = config;
    let config = Config { secret, second_secret, tls, ..*granted };
    config.check()?;
    if fds.len() != 3 + config.max_rings {
        return Err(ErrorKind::Protocol.into());
    }
    let map = |fd: &ParentFd, prefaults: bool| -> Result<Mapping> {
        let mapping = Mapping::open(fd, MAX_ADDED, true)?;
        if prefaults {
            mapping.populate().map_err(|cause| Error::system("fault in shared memory", cause))?;
        }
        Ok(mapping)
    };
    let geometry = Geometry::new(&config);
    let segment = Segment::open(map(&fds[0], true)?, geometry)?;
    let pool = Arc::new(map(&fds[1], config.prefaults())?);
    if pool.len() < geometry.pool_len() {
        return Err(ErrorKind::Protocol.into());
    }
    if wants_huge_pages && !pool.has_huge_pages() {
        tracing::warn!("the pool is in ordinary pages; see the daemon's `--trust-huge-pages`");
    }
    let hints = Hints::over(Arc::new(Hints::map(&fds[2])?))?;
    let doorbells = fds.into_iter().skip(3).map(Doorbell::from).collect();
    Ok(Attached {
        config,
        segment,
        pool,
        hints,
        doorbells,
        clock,
        pulse: Arc::default(),
        retained: None,
    })
}

/// A dead daemon cannot say that it has stopped, and a ring that only polls makes no system call
/// that would find out. So a thread sleeps until then, and says it in the daemon's place.
fn watch(channel: Arc<Channel>, attached: &Attached) -> Result<JoinHandle<()>> {
    let copy = |doorbell: &Doorbell| doorbell.as_fd().try_clone_to_owned().map(Doorbell::from);
    let doorbells: io::Result<Vec<_>> = attached.doorbells.iter().map(copy).collect();
    let doorbells = doorbells.map_err(|cause| Error::system("copy an fd", cause))?;
    let segment = attached.segment.clone();
    spawn("verbring-watch", move || {
        _ = channel.wait(PollFlags::empty(), None);
        segment.set_stopped();
        doorbells.iter().for_each(Doorbell::hang_up);
    })
}

struct Remote {
    channel: Arc<Channel>,
    /// Held from a request to its answer.
    turn: Mutex<()>,
    watcher: Option<JoinHandle<()>>,
}

impl Host for Remote {
    fn offer_memory(
        &self,
        id: MemoryId,
        fd: Option<(BorrowedFd<'_>, FdKind)>,
        _: &Arc<Mapping>,
    ) -> Result<bool> {
        let Some((fd, kind)) = fd else { return Ok(false) };
        let _turn = lock(&self.turn);
        let (answer, _) = ask(&self.channel, &Request::OfferMemory { id, kind }, &[fd], PATIENCE)?;
        Ok(!matches!(answer, Answer::Declined {}))
    }

    /// It has no answer, and so need not wait for its turn.
    fn withdrawal(&self, id: MemoryId) -> Option<Withdrawal> {
        let channel = Arc::downgrade(&self.channel);
        Some(Box::new(move || {
            let Some(channel) = channel.upgrade() else { return };
            let deadline = Some(Instant::now() + PATIENCE);
            if let Err(error) = channel.send(&Request::WithdrawMemory { id }, &[], deadline) {
                channel.give_up(&error);
            }
        }))
    }

    fn stats(&self) -> Result<Stats> {
        let _turn = lock(&self.turn);
        ask_for_stats(&self.channel)
    }

    /// The daemon closes the channel once its reactor has dropped the client.
    fn await_release(&self) -> bool {
        let outcome = self.channel.wait(PollFlags::empty(), Some(Instant::now() + PATIENCE));
        outcome.is_err_and(|error| error.kind() == ErrorKind::Detached)
            && !self.channel.was_given_up()
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.channel.cut(Shutdown::Both);
        _ = self.watcher.take().map(JoinHandle::join);
    }
}
