//! The slow half of a link: listening, dialling and the link's own handshake.
//!
//! The protocol's handshake comes afterwards, as the first frames, and the dialler sends first.

use super::shm::ShmLink;
use super::tcp::TcpLink;
use super::verbs::{Nic, QueuePairId};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::ConnectionInfo;
use crate::memory::{Mapping, MemoryId};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

/// Names a listener, a dial or a knock. The control thread picks numbers below [`KNOCKS`].
pub(crate) type Ticket = u64;

/// A connector numbers its knocks upwards from here.
pub(crate) const KNOCKS: Ticket = 1 << 63;

/// The client that a connection is being set up for.
pub(crate) struct Tenant {
    /// Unique within one control thread.
    pub id: u64,
    pub config: Config,
    /// The user that the client runs as.
    pub user: u32,
    pub pool: Arc<Mapping>,
    /// The pool, sealed against writing, if shm peers of the same user may read it.
    pub readable_pool: Option<OwnedFd>,
    /// The node of the client's reactor, where its link buffers belong.
    pub numa_node: Option<u32>,
}

/// One place to dial or listen on, with any host name already looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Name(String),
    Socket(SocketAddr),
}

/// Why a listener turned a knock away. The numbers travel in the links' handshakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Refusal {
    Full = 1,
    Version = 2,
    User = 3,
    Failed = 4,
}

impl Refusal {
    /// The error that the dialler reports for a refusal's number.
    pub(crate) fn error(code: u8) -> Error {
        let (kind, detail) = match code {
            1 => (ErrorKind::LimitReached, "the server is full; raise its `max_connections`"),
            2 => return ErrorKind::VersionMismatch.into(),
            3 => (
                ErrorKind::PermissionDenied,
                "the other side is another user; set `shm_any_user` at both ends",
            ),
            _ => (ErrorKind::System, "the server could not set the connection up; see its log"),
        };
        Error::new(kind, detail)
    }
}

/// A link that is ready for frames. Dropping it closes it, except that a queue pair belongs to
/// its [`Nic`], and has to be adopted and closed there.
pub(crate) enum NewLink {
    Shm(Box<ShmLink>),
    Tcp(Box<TcpLink>),
    Verbs(QueuePairId),
}

/// News from a [`Connector`].
pub(crate) enum Setup {
    /// Someone with a valid link handshake waits for `accept` or `refuse`.
    Knock { listener: Ticket, knock: Ticket },
    /// A dial or an accepted knock has succeeded.
    Up { ticket: Ticket, link: NewLink, info: ConnectionInfo },
    /// A dial, a knock or a listener has failed, and is forgotten.
    Failed { ticket: Ticket, error: Error },
    /// A tenant's first use of a device; it comes before any `Up` on that device.
    Nic { tenant: u64, nic: Box<Nic> },
    /// A tenant's NICs have news that only polling them again will find.
    Attention { tenant: u64 },
}

/// Sets up one kind of link. Only the control thread calls it. It reads no clock: the caller
/// bounds every dial and knock with [`Self::forget`].
pub(crate) trait Connector: Send {
    /// Readable when [`Self::poll`] has work. A simulated connector has none.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Starts listening, and returns what was bound (port 0 picks a free port).
    fn listen(&mut self, ticket: Ticket, target: &Target) -> Result<Target>;

    /// Starts connecting; `Up` or `Failed` follows.
    fn dial(&mut self, ticket: Ticket, target: &Target, tenant: &Arc<Tenant>) -> Result<()>;

    /// Gives a knock to `tenant`; `Up` or `Failed` follows. On an error the knock is refused.
    fn accept(&mut self, knock: Ticket, tenant: &Arc<Tenant>) -> Result<()>;

    fn refuse(&mut self, knock: Ticket, why: Refusal);

    /// Drops a listener, a dial or a knock without further news. An unknown ticket is ignored.
    fn forget(&mut self, ticket: Ticket);

    /// Does the work that is ready, without waiting. `now` is in nanoseconds and never goes back.
    /// Returns when it must be called again even if the fd stays quiet.
    fn poll(&mut self, now: u64, news: &mut Vec<Setup>) -> Option<u64>;

    /// Makes added memory usable by the tenant's present and future links, where it can.
    fn add_memory(&mut self, _tenant: &Arc<Tenant>, _id: MemoryId, _memory: &Arc<Mapping>) {}

    /// Undoes `add_memory`. No operation uses the memory any more, and the id may be used again.
    fn remove_memory(&mut self, _tenant: u64, _id: MemoryId) {}

    /// The tenant's reactor has dropped all its links and NICs.
    fn remove_tenant(&mut self, _tenant: u64) {}
}
