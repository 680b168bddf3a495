//! Setting up the links that begin as a stream socket: shm and tcp.
//!
//! The dialler sends a 16-byte greeting, and the listener answers with one that carries its
//! verdict. Any fds go with them.

use super::data::LinkHandle;
use super::setup::{ClientParams, Connector, MAX_CONN_REQUESTS, Refusal, Setup, Target, Ticket};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::ConnectionInfo;
use crate::sys::interfaces::ScopeWatch;
use crate::sys::socket_file::SocketFile;
use crate::sys::{ParentFd, Poller, unix};
use crate::wire::{VERSION, check_version};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketFlags, sockopt};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// Sockets that have connected and not yet greeted. Further ones wait in the kernel's backlog.
const MAX_STRANGERS: usize = 256;
/// How long they get to greet: ordinarily, and while others wait behind them.
const PATIENCE: u64 = 10_000_000_000;
const CROWDED_PATIENCE: u64 = 1_000_000_000;
/// How long listeners rest when they are crowded, or out of fds.
const REST: u64 = 10_000_000;
/// Sockets accepted in one step. A shm stranger brings up to three more fds with its greeting.
const ACCEPT_BATCH: usize = 16;
const BACKLOG: i32 = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The user that a side speaks for, and who numbers it so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ActsFor {
    HostUser(u32),
    /// The process's own user, whom the kernel names.
    Itself(u32),
    NamespaceUser(u32),
}

impl ActsFor {
    /// On tcp, and in a refusal.
    pub(crate) const NOBODY: Self = Self::HostUser(0);
}

/// A magic, the oldest and newest versions spoken, a `Refusal` or 0, and an [`ActsFor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Greeting([u8; 16]);

impl Greeting {
    const MAGIC: &[u8; 8] = b"verbring";

    pub(crate) fn new(refusal: u8, acts_for: ActsFor) -> Self {
        let (kind, user) = match acts_for {
            ActsFor::HostUser(user) => (0, user),
            ActsFor::Itself(user) => (1, user),
            ActsFor::NamespaceUser(user) => (2, user),
        };
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(Self::MAGIC);
        bytes[8..12].copy_from_slice(&[VERSION, VERSION, refusal, kind]);
        bytes[12..].copy_from_slice(&user.to_le_bytes());
        Self(bytes)
    }

    pub(crate) fn parse(bytes: [u8; 16]) -> Result<ActsFor> {
        let [.., oldest, newest, refusal, kind, a, b, c, d] = bytes;
        if !bytes.starts_with(Self::MAGIC) {
            let detail = "something other than verbring answers there; check the port";
            return Err(Error::new(ErrorKind::Protocol, detail));
        }
        check_version("peer", oldest.into(), newest.into())?;
        let user = u32::from_le_bytes([a, b, c, d]);
        match (refusal, kind) {
            (0, 0) => Ok(ActsFor::HostUser(user)),
            (0, 1) => Ok(ActsFor::Itself(user)),
            (0, _) => Ok(ActsFor::NamespaceUser(user)),
            _ => Err(Refusal::error(refusal)),
        }
    }
}

/// A socket whose other end has greeted.
pub(crate) struct Greeted {
    pub socket: ParentFd,
    pub acts_for: ActsFor,
    /// The fds that came with the greeting.
    pub fds: Vec<OwnedFd>,
}

/// A socket that listens.
pub(crate) struct Listening {
    /// Dropped first.
    _file: Option<SocketFile>,
    socket: ParentFd,
    pub(super) scope: Option<ScopeWatch>,
}

impl Listening {
    /// `socket` is bound.
    pub(super) fn start(socket: ParentFd) -> Result<Self> {
        net::listen(&socket, BACKLOG).map_err(|cause| Error::system("listen", cause))?;
        Ok(Self { _file: None, socket, scope: None })
    }

    pub(super) fn at_path((file, socket): (SocketFile, ParentFd)) -> Self {
        Self { _file: Some(file), socket, scope: None }
    }
}

impl AsFd for Listening {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// What differs between the links.
pub(crate) trait SocketLink: Send {
    /// What a dialler keeps between its greeting and the answer.
    type Dialled: Send;

    /// Returns what was bound, too.
    fn listen(&self, target: &Target) -> Result<(Listening, Target)>;

    /// Starts to connect, without waiting.
    fn connect(&self, target: &Target, config: &Config) -> Result<ParentFd>;

    /// Sends the dialler's greeting, with [`greet`].
    fn open(&mut self, socket: BorrowedFd<'_>, client: &ClientParams) -> Result<Self::Dialled>;

    fn finish(
        &mut self,
        peer: Greeted,
        dialled: Self::Dialled,
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)>;

    /// Sends the listener's greeting, whether it accepts or not.
    fn accept(
        &mut self,
        peer: Greeted,
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)>;
}

/// A new socket always has room for this.
pub(super) fn greet(
    socket: impl AsFd,
    refusal: Option<Refusal>,
    acts_for: ActsFor,
    fds: &[BorrowedFd<'_>],
) -> Result<()> {
    let greeting = Greeting::new(refusal.map_or(0, |refusal| refusal as u8), acts_for);
    unix::send(socket, &greeting.0, fds)
        .map(drop)
        .map_err(|cause| Error::system("greet the peer", cause))
}

enum Role<D> {
    Connecting(Arc<ClientParams>),
    Dialled(Arc<ClientParams>, D),
    Stranger { listener: Ticket, since: u64 },
}

struct Handshake<D> {
    socket: ParentFd,
    role: Role<D>,
    heard: Vec<u8>,
    fds: Vec<OwnedFd>,
}

impl<D> Handshake<D> {
    /// Reads what there is of the other side's greeting, and not a byte more.
    fn hear(&mut self) -> Result<Option<ActsFor>> {
        let mut bytes = [0; 16];
        match unix::receive(&self.socket, &mut bytes[self.heard.len()..]) {
            Ok((0, _)) => {
                return Err(Error::new(
                    ErrorKind::Refused,
                    "the listener hung up; check the address",
                ));
            }
            Ok((len, fds)) => {
                self.heard.extend(&bytes[self.heard.len()..][..len]);
                self.fds.extend(fds);
                self.fds.truncate(3);
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) => return Err(Error::system("hear from the peer", cause)),
        }
        self.heard[..].try_into().ok().map(Greeting::parse).transpose()
    }
}

pub(crate) struct SocketConnector<L: SocketLink> {
    link: L,
    poller: Poller,
    listeners: BTreeMap<Ticket, Listening>,
    /// Strangers' tickets come last, oldest first.
    handshakes: BTreeMap<Ticket, Handshake<L::Dialled>>,
    conn_requests: BTreeMap<Ticket, Greeted>,
    accepted: Vec<Setup>,
    next_conn_request: Ticket,
    resting_until: Option<u64>,
}

impl<L: SocketLink> SocketConnector<L> {
    pub(crate) fn new(link: L) -> Result<Self> {
        Ok(Self {
            link,
            poller: Poller::new()?,
            listeners: BTreeMap::new(),
            handshakes: BTreeMap::new(),
            conn_requests: BTreeMap::new(),
            accepted: Vec::new(),
            next_conn_request: MAX_CONN_REQUESTS,
            resting_until: None,
        })
    }

    fn track(&mut self, ticket: Ticket, socket: ParentFd, role: Role<L::Dialled>) -> Result<()> {
        let flags =
            if matches!(role, Role::Connecting(_)) { EventFlags::OUT } else { EventFlags::IN };
        self.poller.watch(&socket, ticket, flags)?;
        self.handshakes
            .insert(ticket, Handshake { socket, role, heard: Vec::new(), fds: Vec::new() });
        Ok(())
    }

    fn is_crowded(&self) -> bool {
        self.handshakes.range(MAX_CONN_REQUESTS..).count() >= MAX_STRANGERS
    }

    fn let_in(&mut self, listener: Ticket, now: u64) {
        for _ in 0..ACCEPT_BATCH {
            let accept = || net::accept_with(&self.listeners[&listener], FLAGS);
            match (!self.is_crowded()).then(|| ParentFd::open(accept)) {
                Some(Ok(socket)) => {
                    self.next_conn_request += 1;
                    _ = self.track(
                        self.next_conn_request,
                        socket,
                        Role::Stranger { listener, since: now },
                    );
                }
                Some(Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED)) => return,
                _ => {
                    self.listeners.values().for_each(|listener| self.poller.remove(listener));
                    self.resting_until = Some(now + REST);
                    return;
                }
            }
        }
    }

    fn advance(
        &mut self,
        ticket: Ticket,
        mut handshake: Handshake<L::Dialled>,
    ) -> Result<Option<Setup>> {
        if let Role::Connecting(client) = handshake.role {
            let connected = sockopt::socket_error(&handshake.socket).flatten();
            let opened = connected.map_err(|cause| Error::system("connect", cause));
            let opened = opened.and_then(|()| self.link.open(handshake.socket.as_fd(), &client));
            let dialled = opened.inspect_err(|_| self.poller.remove(&handshake.socket))?;
            return self
                .track(ticket, handshake.socket, Role::Dialled(client, dialled))
                .map(|()| None);
        }
        let Some(heard) = handshake.hear().transpose() else {
            self.handshakes.insert(ticket, handshake);
            return Ok(None);
        };
        let Handshake { socket, role, fds, .. } = handshake;
        self.poller.remove(&socket);
        Ok(match (role, heard) {
            (Role::Dialled(client, dialled), heard) => {
                let (link, info) = self.link.finish(
                    Greeted { socket, acts_for: heard?, fds },
                    dialled,
                    &client,
                )?;
                Some(Setup::Up { ticket, link, info })
            }
            (Role::Stranger { listener, .. }, Ok(acts_for)) => {
                self.conn_requests.insert(ticket, Greeted { socket, acts_for, fds });
                Some(Setup::ConnRequest { listener, conn_request: ticket })
            }
            (_, heard) => {
                if let Some(error) =
                    heard.err().filter(|error| error.kind() == ErrorKind::VersionMismatch)
                {
                    tracing::info!(%error, "turned a peer away");
                    _ = greet(&socket, Some(Refusal::Version), ActsFor::NOBODY, &[]);
                }
                None
            }
        })
    }

    /// Returns when the next stranger's time is up.
    fn turn_away_silent(&mut self, now: u64) -> Option<u64> {
        loop {
            let (&ticket, oldest) = self.handshakes.range(MAX_CONN_REQUESTS..).next()?;
            let Role::Stranger { since, .. } = oldest.role else { return None };
            let due = since + if self.is_crowded() { CROWDED_PATIENCE } else { PATIENCE };
            if due > now {
                return Some(due);
            }
            self.forget(ticket);
        }
    }
}

impl<L: SocketLink> Connector for SocketConnector<L> {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn listen(&mut self, ticket: Ticket, target: &Target, _: Option<u8>) -> Result<Target> {
        let (socket, bound) = self.link.listen(target)?;
        self.poller.add(&socket, ticket)?;
        socket.scope.iter().try_for_each(|scope| self.poller.add(scope, ticket))?;
        self.listeners.insert(ticket, socket);
        Ok(bound)
    }

    fn dial(&mut self, ticket: Ticket, target: &Target, client: &Arc<ClientParams>) -> Result<()> {
        let socket = self.link.connect(target, &client.config)?;
        // Greet at once if possible: a crowded listener does not wait for a long batch of dials.
        let role = match net::getpeername(&socket) {
            Ok(_) => Role::Dialled(Arc::clone(client), self.link.open(socket.as_fd(), client)?),
            Err(_) => Role::Connecting(Arc::clone(client)),
        };
        self.track(ticket, socket, role)
    }

    fn accept(&mut self, conn_request: Ticket, client: &Arc<ClientParams>) -> Result<()> {
        let peer = self.conn_requests.remove(&conn_request).ok_or(ErrorKind::UnknownConnection)?;
        let (link, info) = self.link.accept(peer, client)?;
        self.accepted.push(Setup::Up { ticket: conn_request, link, info });
        Ok(())
    }

    fn refuse(&mut self, conn_request: Ticket, why: Refusal) {
        if let Some(peer) = self.conn_requests.remove(&conn_request) {
            _ = greet(&peer.socket, Some(why), ActsFor::NOBODY, &[]);
        }
    }

    fn forget(&mut self, ticket: Ticket) {
        self.conn_requests.remove(&ticket);
        let handshake = self.handshakes.remove(&ticket).map(|handshake| handshake.socket);
        let listener = || self.listeners.remove(&ticket).map(|listener| listener.socket);
        if let Some(socket) = handshake.or_else(listener) {
            self.poller.remove(&socket);
            // The child of a bare `clone` may have the socket too.
            _ = net::shutdown(&socket, Shutdown::Both);
        }
    }

    fn poll(&mut self, now: u64, events: &mut Vec<Setup>) -> Option<u64> {
        events.append(&mut self.accepted);
        if self.resting_until.take_if(|until| *until <= now).is_some() {
            self.listeners
                .iter()
                .for_each(|(&ticket, listener)| _ = self.poller.add(listener, ticket));
        }
        for ticket in self.poller.wait(Some(Duration::ZERO)) {
            if let Some(handshake) = self.handshakes.remove(&ticket) {
                let outcome = self.advance(ticket, handshake);
                events
                    .extend(outcome.unwrap_or_else(|error| Some(Setup::Failed { ticket, error })));
            } else if let Some(listener) = self.listeners.get(&ticket) {
                if let Some(Err(error)) = listener.scope.as_ref().map(ScopeWatch::check) {
                    self.forget(ticket);
                    events.push(Setup::Failed { ticket, error });
                } else {
                    self.let_in(ticket, now);
                }
            }
        }
        self.turn_away_silent(now).into_iter().chain(self.resting_until).min()
    }
}
