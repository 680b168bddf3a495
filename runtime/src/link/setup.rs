//! The slow half of a link: listening, dialling and the link's own handshake.
//!
//! The protocol's handshake comes afterwards, as the first frames, and the dialler sends first.

use super::data::{Device, LinkHandle};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::ConnectionInfo;
use crate::memory::{Mapping, MemoryId};
use crate::sys::ParentFd;
use crate::trust::{Secret, Tls};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Names a listener, a dial or a connection request. The control thread picks numbers below [`FIRST_CONN_REQUEST`].
pub(crate) type Ticket = u64;

/// A connector numbers its connection requests upwards from here.
pub(crate) const FIRST_CONN_REQUEST: Ticket = 1 << 63;

/// The client that a connection is being set up for.
pub(crate) struct ClientParams {
    /// Unique within one control thread.
    pub id: u64,
    pub config: Config,
    /// The user that the client runs as.
    pub user: u32,
    pub pool: Arc<Mapping>,
    /// The pool, sealed against writing, if shm peers of the same user may read it.
    pub readable_pool: Option<ParentFd>,
    /// The hints of the client's reactor, which every shm peer is given.
    pub hints: Arc<SharedHints>,
    /// The node of the client's reactor, where its link buffers belong.
    pub numa_node: Option<u32>,
}

impl ClientParams {
    /// Never 0. A further path of a connection names it, and so reaches that client of a group.
    pub(crate) fn affinity(&self) -> u8 {
        affinity_of(self.id)
    }
}

pub(crate) fn affinity_of(client: u64) -> u8 {
    (client % 255) as u8 + 1
}

/// How to dial a target.
#[derive(Clone, Copy, Default)]
pub(crate) struct Route {
    /// The local address.
    pub source: Option<IpAddr>,
    /// That of the listener's client to reach, or 0 for any.
    pub affinity: u8,
}

/// The memfd of a reactor's hints, and whether anyone else was ever given it.
pub(crate) struct SharedHints {
    fd: ParentFd,
    /// `Relaxed`: the mail that brings the reactor its new client or link comes after this.
    is_shared: AtomicBool,
}

impl SharedHints {
    pub(crate) fn new(fd: ParentFd) -> Self {
        Self { fd, is_shared: AtomicBool::new(false) }
    }

    pub(crate) fn share(&self) -> BorrowedFd<'_> {
        self.is_shared.store(true, Relaxed);
        self.fd.as_fd()
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }
}

/// What a listener asks of its peers.
#[derive(Clone, PartialEq)]
pub(crate) struct Policy {
    /// A peer must prove one of them, if there are any.
    pub secrets: Vec<Secret>,
    pub tls: Option<Tls>,
}

impl Policy {
    pub(crate) fn of(config: &Config) -> Self {
        let secrets = config.secret.iter().chain(&config.second_secret).cloned().collect();
        Self { secrets, tls: config.tls.clone() }
    }
}

/// One place to dial or listen on, with any host name already looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Name(String),
    Socket(SocketAddr),
}

/// Why a listener turned a connection request away. The numbers travel in the links' handshakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Refusal {
    Full = 1,
    Version = 2,
    User = 3,
    Failed = 4,
    UnknownUser = 5,
    Memory = 6,
    SecretNeeded = 7,
    NoSecret = 8,
    WrongSecret = 9,
    TlsNeeded = 10,
    NoTls = 11,
    Identity = 12,
    Files = 13,
}

impl Refusal {
    /// For a failure of the listener's own. A limit may pass, so the dialler has to know it for one.
    pub(crate) fn for_error(error: &Error) -> Self {
        if error.kind() == ErrorKind::LimitReached { Self::Memory } else { Self::Failed }
    }

    /// The error that the dialler reports for a refusal's number.
    pub(crate) fn error(code: u8) -> Error {
        const DENIED: ErrorKind = ErrorKind::PermissionDenied;
        let (kind, detail) = match code {
            1 => (ErrorKind::LimitReached, "the server is full; raise its `max_connections`"),
            2 => return ErrorKind::VersionMismatch.into(),
            3 => (
                ErrorKind::PermissionDenied,
                "the other side is another user; set `shm_any_user` at both ends",
            ),
            5 => (
                ErrorKind::PermissionDenied,
                "a user namespace hides one side's user from the other; map that user in both, to \
                 any id but nobody's, or set `shm_any_user` at both ends",
            ),
            6 => (
                ErrorKind::LimitReached,
                "the server is at a limit on memory or another resource; its log names it",
            ),
            7 => (DENIED, "the listener wants a secret; give this side the same one"),
            8 => (DENIED, "the listener has no secret to prove; give it the same one"),
            9 => (DENIED, "the listener's secret is not this side's; give both the same one"),
            10 => (DENIED, "the listener wants TLS; give this side its CA"),
            11 => (DENIED, "the listener does not speak TLS; give it a certificate and key"),
            12 => (
                DENIED,
                "the listener finds no name of up to 255 bytes in this side's certificate; reissue it",
            ),
            13 => (ErrorKind::LimitReached, "the server is out of fds; raise its `ulimit -n`"),
            _ => (ErrorKind::System, "the server could not set the connection up; see its log"),
        };
        Error::new(kind, detail)
    }

    /// The same, as the listener logs it.
    pub(crate) fn complaint(self) -> Error {
        let detail = match self {
            Self::SecretNeeded => "it has no secret; give it this listener's",
            Self::NoSecret => "it wants a secret, and this listener has none; give both the same",
            Self::WrongSecret => {
                "its secret is wrong, or its proof stale; give both the same secret"
            }
            Self::TlsNeeded => "it does not speak TLS; give it this listener's CA",
            Self::NoTls => "it wants TLS; give this listener a certificate and key",
            _ => return self.into(),
        };
        Error::new(ErrorKind::PermissionDenied, detail)
    }
}

impl From<Refusal> for Error {
    fn from(why: Refusal) -> Self {
        Refusal::error(why as u8)
    }
}

/// News from a [`Connector`].
pub(crate) enum Setup {
    /// Someone with a valid link handshake, who meets the [`Policy`], waits for `accept` or `refuse`.
    ConnRequest { listener: Ticket, conn_request: Ticket, affinity: u8 },
    /// A listener has turned someone away, who never became a connection request.
    Denied { peer: Option<String>, error: Error },
    /// A dial or an accepted connection request has succeeded.
    Up { ticket: Ticket, link: LinkHandle, info: ConnectionInfo },
    /// A dial, a connection request or a listener has failed, and is forgotten.
    Failed { ticket: Ticket, error: Error },
    /// A client's first use of a device; it comes before any `Up` on that device.
    Device { client: u64, device: Box<dyn Device> },
    /// A client's NICs have news that only polling them again will find.
    Attention { client: u64 },
}

/// Sets up one kind of link. Only the control thread calls it. It reads no clock: the caller
/// bounds every dial and connection request with [`Self::forget`].
pub(crate) trait Connector: Send {
    /// Readable when [`Self::poll`] has work. A simulated connector has none.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Starts listening, and returns what was bound (port 0 picks a free port). `config` gives the
    /// [`Policy`], and the type of service for a link that cannot set it on each connection.
    fn listen(&mut self, ticket: Ticket, target: &Target, config: &Config) -> Result<Target>;

    /// Starts connecting; `Up` or `Failed` follows. `host` is the name that `target` was found by.
    fn dial(
        &mut self,
        ticket: Ticket,
        target: &Target,
        host: Option<&str>,
        route: Route,
        client: &Arc<ClientParams>,
    ) -> Result<()>;

    /// Gives a connection request to `client`; `Up` or `Failed` follows. On an error the connection request is refused.
    fn accept(&mut self, conn_request: Ticket, client: &Arc<ClientParams>) -> Result<()>;

    fn refuse(&mut self, conn_request: Ticket, why: Refusal);

    /// Drops a listener, a dial or a connection request without further news. An unknown ticket is ignored.
    fn forget(&mut self, ticket: Ticket);

    /// Does the work that is ready, without waiting. `now` is in nanoseconds and never goes back.
    /// Returns when it must be called again even if the fd stays quiet.
    fn poll(&mut self, now: u64, events: &mut Vec<Setup>) -> Option<u64>;

    /// Makes added memory usable by the client's present and future links, where it can.
    fn add_memory(&mut self, _client: &Arc<ClientParams>, _id: MemoryId, _memory: &Arc<Mapping>) {}

    /// Undoes `add_memory`. No operation uses the memory any more, and the id may be used again.
    fn remove_memory(&mut self, _client: u64, _id: MemoryId) {}

    /// The client's reactor has dropped all its links and NICs.
    fn remove_client(&mut self, _client: u64) {}
}
