//! Setting up the links that begin as a stream socket: shm and tcp.
//!
//! After any TLS, and any proofs of a secret, the dialler sends a 16-byte greeting, and the listener
//! answers with one that carries its verdict. Any fds go with those two.

mod connector;
pub(crate) mod exchange;
mod greeting;
mod handshake;
mod stream;

pub(crate) use connector::SocketConnector;
pub(crate) use greeting::{ActsFor, Greeting};
pub(crate) use stream::Stream;

use super::data::LinkHandle;
use super::setup::{ClientParams, Route, Target};
use crate::error::{Error, ErrorKind, Result};
use crate::info::{ConnectionInfo, Transport};
use crate::sys::ParentFd;
use crate::sys::interfaces::ScopeWatch;
use crate::sys::socket_file::SocketFile;
use rustix::io::Errno;
use rustix::net;
use std::os::fd::{AsFd, BorrowedFd};

const BACKLOG: i32 = 4096;

/// A socket whose other end has greeted, and has proved all that was asked of it.
pub(crate) struct Greeted {
    pub stream: Stream,
    pub acts_for: ActsFor,
    /// The fds that came with the greeting.
    pub fds: Vec<ParentFd>,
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

/// Sends the dialler's greeting, with these fds.
pub(crate) type Greet<'a> = &'a mut dyn FnMut(ActsFor, &[BorrowedFd<'_>]) -> Result<()>;

/// What differs between the links.
pub(crate) trait SocketLink: Send {
    const TRANSPORT: Transport;

    /// What a dialler keeps between its greeting and the answer.
    type Dialled: Send;

    /// Returns what was bound, too.
    fn listen(&self, target: &Target) -> Result<(Listening, Target)>;

    /// Starts to connect, without waiting.
    fn connect(&self, target: &Target, route: Route) -> Result<ParentFd>;

    /// Names the other end, for the log.
    fn describe(&self, socket: BorrowedFd<'_>) -> Option<String>;

    /// Whether the listener may be told anything at all.
    fn vet(&self, _socket: BorrowedFd<'_>, _client: &ClientParams) -> Result<()> {
        Ok(())
    }

    /// Makes what the dialler's greeting carries, and greets.
    fn open(
        &mut self,
        socket: BorrowedFd<'_>,
        client: &ClientParams,
        route: Route,
        greet: Greet<'_>,
    ) -> Result<Self::Dialled>;

    /// That of the dialler's [`Route`].
    fn affinity(_greeting: ActsFor) -> u8 {
        0
    }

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

/// For a connect to another host, where errors that would otherwise be the user's come from routes and filters.
pub(crate) fn connect_error(cause: Errno) -> Error {
    use Errno as E;
    if ![E::ACCESS, E::PERM, E::INVAL, E::HOSTDOWN, E::NETDOWN, E::NONET].contains(&cause) {
        return Error::system("connect", cause);
    }
    let detail = format!("cannot connect: {cause}; check the route, the link and any firewall");
    Error::new(ErrorKind::Unreachable, detail)
}
