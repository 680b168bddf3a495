//! What passes between the reactors and the control plane.

use super::persister::Job;
use crate::error::{Error, ErrorKind, Result};
use crate::info::{ConnectionInfo, Transport};
use crate::link::address::{Address, Found};
use crate::link::data::{Device, LinkHandle};
use crate::link::setup::ClientParams;
use crate::memory::{MAX_MEMORIES, Mapping, MemoryId};
use crate::sys::{NEVER, Waker, lock};
use crate::trust::Tls;
use rustix::process::geteuid;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// Connects of one client that were given up and that the control plane has yet to hear of.
const MAX_STALE_DIALS: usize = 4096;
/// A stalled member of a group may recover with no peer left to decide on, so it is tried again after this.
const PASSED_OVER_FOR: u64 = 60_000_000_000;

/// A queue whose owner learns of mail from a flag if it spins, or from an fd if it sleeps.
pub(crate) struct Inbox<T> {
    /// `None` once closed.
    mail: Mutex<Option<Vec<T>>>,
    /// `Relaxed`: the lock orders the mail, and the flag is lowered before taking it.
    flag: AtomicBool,
    pub waker: Waker,
}

impl<T> Inbox<T> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            mail: Mutex::new(Some(Vec::new())),
            flag: AtomicBool::new(false),
            waker: Waker::new()?,
        })
    }

    /// Mail for an owner that is gone is dropped, outside the lock.
    pub(crate) fn send(&self, item: T) {
        let (mut item, mut is_first) = (Some(item), false);
        if let Some(mail) = &mut *lock(&self.mail) {
            is_first = mail.is_empty();
            mail.extend(item.take());
        }
        self.raise_flag();
        // The owner takes all its mail after it clears the waker, so one wake-up serves a batch.
        if is_first {
            self.waker.wake();
        }
    }

    pub(crate) fn raise_flag(&self) {
        self.flag.store(true, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn is_flagged(&self) -> bool {
        self.flag.load(Relaxed)
    }

    pub(crate) fn take(&self) -> Vec<T> {
        self.flag.store(false, Relaxed);
        lock(&self.mail).as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(crate) fn close(&self) {
        let unread = lock(&self.mail).take();
        drop(unread);
    }
}

/// A client, as its reactor and the control plane both know it.
pub(crate) struct Member {
    pub params: Arc<ClientParams>,
    /// Connections that may still be made. `Relaxed`: it guards no data.
    connections_left: AtomicUsize,
    /// Dials that the control plane has yet to take up. `Relaxed`, likewise.
    queued_dials: AtomicUsize,
    /// Memory that the client has offered and not yet added, by id.
    offered: Mutex<[Option<Offered>; MAX_MEMORIES]>,
    /// When its application was found to leave a peer waiting, unless it has decided on one since.
    /// `Relaxed`: it guards no data.
    stalled_at: AtomicU64,
    /// See [`Request::Pulse`].
    pub pulse: Arc<AtomicBool>,
    /// Its thread for flushes, once it has had one.
    pub(super) persister: OnceLock<Sender<Job>>,
    tell: Box<dyn Fn(ControlEvent) + Send + Sync>,
}

impl Member {
    pub(crate) fn new(
        params: ClientParams,
        tell: impl Fn(ControlEvent) + Send + Sync + 'static,
    ) -> Self {
        Self {
            connections_left: AtomicUsize::new(params.config.max_connections),
            queued_dials: AtomicUsize::new(0),
            params: Arc::new(params),
            offered: Mutex::new([const { None }; MAX_MEMORIES]),
            stalled_at: AtomicU64::new(NEVER),
            pulse: Arc::default(),
            persister: OnceLock::new(),
            tell: Box::new(tell),
        }
    }

    /// A daemon would reach, make and remove the file with its own rights, and not its client's.
    pub(super) fn may_use(&self, address: &Address) -> Result<()> {
        if address.is_path() && ![0, geteuid().as_raw()].contains(&self.params.user) {
            let detail = "the daemon takes paths only from root and its own user; use a name";
            return Err(Error::new(ErrorKind::PermissionDenied, detail));
        }
        Ok(())
    }

    /// With TLS, a list that names another link is wrong as a whole: to pass such an entry over
    /// would hide that, and to use it would settle for less. `has_files` checks for the part to play.
    pub(super) fn check_tls(
        &self,
        addresses: &[Address],
        has_files: fn(&Tls) -> Result<()>,
    ) -> Result<()> {
        let Some(tls) = &self.params.config.tls else { return Ok(()) };
        let Some(other) = addresses.iter().find(|it| it.transport != Transport::Tcp) else {
            return has_files(tls);
        };
        let detail = "only tcp carries TLS; leave this address out, or use a secret without TLS";
        Err(Error::new(ErrorKind::InvalidInput, detail).about(other))
    }

    /// No link of this member's comes up without a proof of its secret.
    pub(super) fn note_secret(&self, linked: &mut Linked) {
        linked.info.secret = self.params.config.secret.is_some();
    }

    pub(super) fn tell(&self, event: ControlEvent) {
        (self.tell)(event);
    }

    /// A connect that is cancelled is uncounted at once, so `connections_left` alone would let a client
    /// queue work for the control plane without bound.
    pub(crate) fn may_dial(&self) -> bool {
        self.queued_dials.load(Relaxed) < self.params.config.max_connections + MAX_STALE_DIALS
    }

    pub(crate) fn count_dial(&self) {
        self.queued_dials.fetch_add(1, Relaxed);
    }

    pub(super) fn take_up_dial(&self) {
        self.queued_dials.fetch_sub(1, Relaxed);
    }

    pub(crate) fn add_connection(&self) -> bool {
        self.connections_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    pub(crate) fn set_stalled(&self, at: Option<u64>) {
        self.stalled_at.store(at.unwrap_or(NEVER), Relaxed);
    }

    pub(super) fn is_stalled(&self, now: u64) -> bool {
        now.checked_sub(self.stalled_at.load(Relaxed)).is_some_and(|since| since < PASSED_OVER_FOR)
    }

    pub(super) fn has_connections(&self) -> bool {
        self.connections_left.load(Relaxed) < self.params.config.max_connections
    }

    pub(crate) fn remove_connection(&self) {
        self.connections_left.fetch_add(1, Relaxed);
    }

    /// An id out of range is ignored, and then adding it fails.
    pub(crate) fn offer_memory(&self, id: MemoryId, memory: Offered) {
        if let Some(place) = lock(&self.offered).get_mut(usize::from(id)) {
            *place = Some(memory);
        }
    }

    pub(crate) fn take_offered(&self, id: MemoryId) -> Option<Arc<Mapping>> {
        match lock(&self.offered).get_mut(usize::from(id))?.take()? {
            Offered::Held(memory) => Some(memory),
            Offered::Borrowed(memory) => memory.upgrade(),
        }
    }
}

/// Memory that waits for its `AddMemory`.
pub(crate) enum Offered {
    /// The daemon's own mapping of a client's fd.
    Held(Arc<Mapping>),
    /// It stays with its operation, which may end before the reactor has seen it.
    Borrowed(Weak<Mapping>),
}

/// What a dial is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    /// The only link of its connection.
    Alone,
    /// The first of several paths. The others are as good, so one that is slow to answer is left until last.
    Opening,
    /// A further path, with the affinity of the client that has the session.
    Joining(u8),
}

/// For the control plane. A `key` is the reactor's own name for the dial, listener or operation.
pub(crate) enum Request {
    /// How to flag the next reactor, in the order of their numbers.
    AddReactor(Box<dyn Fn() + Send>),
    AddMember(Arc<Member>),
    /// Raises the member's flag several times in each `keepalive`, while it has connections. That
    /// spares the rings of an embedded reactor a look at the clock for every completion.
    Pulse(Arc<Member>),
    /// With all that the reactor had of it, to be dropped first, and its claims on memory, to be dropped last.
    RemoveMember {
        id: u64,
        remains: Box<dyn Send>,
        claims: Box<dyn Send>,
    },
    Dial {
        member: Arc<Member>,
        key: u64,
        addresses: Vec<Address>,
        manner: Manner,
    },
    CancelDial {
        member: u64,
        key: u64,
    },
    /// `group` is the text by which listeners are shared.
    Listen {
        member: Arc<Member>,
        key: u64,
        addresses: Vec<Address>,
        group: Option<String>,
    },
    Unlisten {
        member: Arc<Member>,
        key: u64,
    },
    AddMemory {
        member: Arc<Member>,
        key: u64,
        id: MemoryId,
    },
    RemoveMemory {
        member: Arc<Member>,
        key: u64,
        id: MemoryId,
        memory: Option<Arc<Mapping>>,
    },
    Persist(Job),
    Dispose(Box<dyn Send>),
    Resolved(String, Found),
    Stop,
}

/// A link that is up.
pub(crate) struct Linked {
    pub link: LinkHandle,
    pub info: ConnectionInfo,
}

/// For a client's reactor.
pub(crate) enum ControlEvent {
    /// With the place, in the list that was given, of the address that worked.
    Dialled {
        key: u64,
        result: Result<(Linked, usize)>,
    },
    Listening {
        key: u64,
        addresses: String,
    },
    /// The member has counted it.
    Accepted {
        key: u64,
        linked: Linked,
    },
    /// The last news of a listener, whether it failed or was stopped.
    Unlistened {
        key: u64,
        error: Option<Error>,
    },
    Device(Box<dyn Device>),
    /// The client's NICs need polling.
    Attention,
    /// The control plane has, and the client is to be detached.
    Panicked,
    MemoryAdded {
        key: u64,
        memory: Option<Arc<Mapping>>,
    },
    MemoryRemoved {
        key: u64,
    },
    Persisted {
        key: u64,
        is_persisted: bool,
    },
}
