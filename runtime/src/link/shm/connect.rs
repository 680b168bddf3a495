//! The handshake, which passes the memfds.
//!
//! The dialler sends the rings. Each side sends its reactor's hints, and adds its pool, sealed
//! against writing, if the other is a process of the same user.

use super::users::{acts_for, admit, may_greet};
use super::{FOOTPRINT, PeerParts, ShmLink, rendezvous};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::{BulkPath, ConnectionInfo, Transport};
use crate::link::data::LinkHandle;
use crate::link::setup::{ClientParams, Refusal, Route, Target};
use crate::link::socket::{Greet, Greeted, Listening, SocketLink};
use crate::memory::{Hints, MAX_ADDED, Mapping, PAGE, Placement};
use crate::sys::ParentFd;
use crate::sys::limits::{Claim, check_address_space};
use crate::sys::users::Peer;
use rustix::fs::{Stat, fstat};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

#[derive(Default)]
pub(crate) struct Shm {
    pools: Mapped,
    hints: Mapped,
    logged: Vec<&'static str>,
}

/// Peers' memfds by device and inode, so that many connections to one peer share a mapping.
#[derive(Default)]
struct Mapped(Vec<((u64, u64), Weak<Mapping>)>);

impl Mapped {
    fn get(
        &mut self,
        fd: &ParentFd,
        map: impl FnOnce(&Stat) -> Result<Mapping>,
    ) -> Result<Arc<Mapping>> {
        let status = fstat(fd).map_err(|cause| Error::system("look at shared memory", cause))?;
        let identity = (status.st_dev, status.st_ino);
        self.0.retain(|(_, mapping)| mapping.strong_count() > 0);
        let known = self.0.iter().find(|(known, _)| *known == identity);
        if let Some(mapping) = known.and_then(|(_, mapping)| mapping.upgrade()) {
            return Ok(mapping);
        }
        let mapping = Arc::new(map(&status)?);
        self.0.push((identity, Arc::downgrade(&mapping)));
        Ok(mapping)
    }
}

fn pool_for<'a>(peer: &Peer, client: &'a ClientParams) -> Option<BorrowedFd<'a>> {
    client.readable_pool.as_ref().filter(|_| peer.is_own_user()).map(AsFd::as_fd)
}

/// What this side sends with its greeting, after any rings.
fn fds_for<'a>(
    peer: &Peer,
    client: &'a ClientParams,
) -> impl Iterator<Item = BorrowedFd<'a>> + use<'a> {
    [client.hints.share()].into_iter().chain(pool_for(peer, client))
}

fn map_pool(fd: &ParentFd, status: &Stat, config: &Config) -> Result<Mapping> {
    let pool = Mapping::open(fd, MAX_ADDED, false)?;
    // Faulting in a sparse file would allocate it.
    if config.prefaults() && status.st_blocks as usize * 512 >= pool.len() {
        // This side's page tables are charged to its cgroup.
        let _room = Claim::new(pool.len() / (PAGE / 8))?;
        populate(&pool)?;
    }
    Ok(pool)
}

fn map_rings(fd: Option<&ParentFd>) -> Result<Mapping> {
    let rings = Mapping::open(fd.ok_or(ErrorKind::Protocol)?, FOOTPRINT, true)?;
    // A hole punched in huge pages could not be filled again, and would raise SIGBUS.
    if rings.len() != FOOTPRINT || rings.has_huge_pages() {
        return Err(ErrorKind::Protocol.into());
    }
    populate(&rings).map(|()| rings)
}

fn populate(mapping: &Mapping) -> Result<()> {
    mapping.populate().map_err(|cause| Error::system("fault in shared memory", cause))
}

/// Memory that the peer sent can fail to map for a limit of this side's. All else is the peer's fault.
fn blame(error: Error) -> Error {
    if error.kind() == ErrorKind::LimitReached { error } else { ErrorKind::Protocol.into() }
}

impl Shm {
    fn log_once(&mut self, fallback: &'static str) {
        if !self.logged.contains(&fallback) {
            self.logged.push(fallback);
            tracing::warn!("{fallback}");
        }
    }

    fn map_hints(&mut self, fd: Option<&ParentFd>) -> Result<Hints> {
        let fd = fd.ok_or(ErrorKind::Protocol)?;
        Hints::over(self.hints.get(fd, |_| Hints::map(fd))?)
    }

    fn link(
        &mut self,
        peer: Greeted,
        process: Peer,
        (rings, hints): (Mapping, Hints),
        has_dialled: bool,
        client: &ClientParams,
    ) -> (LinkHandle, ConnectionInfo) {
        // Without the peer's pool, its bodies come in frames.
        let pool = peer.fds.get(1 + usize::from(!has_dialled));
        let offered = pool.filter(|_| process.is_own_user());
        let pool =
            offered.and_then(|fd| self.pools.get(fd, |it| map_pool(fd, it, &client.config)).ok());
        if offered.is_some() && pool.is_none() {
            self.log_once("an shm peer's pool cannot be mapped, so its large messages come as fragments; check `ulimit -v` and the memory limit");
        } else if client.readable_pool.is_some() && !process.is_own_user() {
            self.log_once("an shm peer is another user, so large messages go as fragments");
        }
        let pool_start = pool_for(&process, client).map(|_| client.pool.as_ptr().addr());
        let path = if pool_start.is_some() { BulkPath::SharedPool } else { BulkPath::Fragments };
        let peer = PeerParts { doorbell: peer.stream.socket.into(), hints, pool };
        let link = ShmLink::new(rings, has_dialled, pool_start, peer);
        let name = process.process.map(|process| format!("pid {process}"));
        let name = name.unwrap_or_else(|| "pid 0 (in another PID namespace)".into());
        (LinkHandle::Own(Box::new(link)), ConnectionInfo::new(Transport::Shm, name, path))
    }
}

impl SocketLink for Shm {
    const TRANSPORT: Transport = Transport::Shm;

    type Dialled = Mapping;

    fn listen(&self, target: &Target) -> Result<(Listening, Target)> {
        Ok((rendezvous::listen(target)?, target.clone()))
    }

    fn connect(&self, target: &Target, _: Route) -> Result<ParentFd> {
        rendezvous::connect(target)
    }

    fn describe(&self, socket: BorrowedFd<'_>) -> Option<String> {
        Some(format!("shm pid {}", Peer::of(socket).ok()?.process?))
    }

    fn vet(&self, socket: BorrowedFd<'_>, client: &ClientParams) -> Result<()> {
        may_greet(&Peer::of(socket)?, client)
    }

    fn open(
        &mut self,
        socket: BorrowedFd<'_>,
        client: &ClientParams,
        _: Route,
        greet: Greet<'_>,
    ) -> Result<Mapping> {
        let process = Peer::of(socket)?;
        let place = Placement { huge_pages: false, numa_node: client.numa_node };
        // New pages are most of what a connection costs to set up, so each side makes half.
        let (rings, fd) = Mapping::allocate("verbring-shm", FOOTPRINT, place)?;
        rings.commit(0..FOOTPRINT / 2, &|| Ok(()))?;
        Mapping::seal(fd.as_fd(), false)?;
        let fds: Vec<_> = [fd.as_fd()].into_iter().chain(fds_for(&process, client)).collect();
        greet(acts_for(client), &fds).map(|()| rings)
    }

    fn finish(
        &mut self,
        peer: Greeted,
        rings: Mapping,
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)> {
        let process = Peer::of(peer.stream.socket.as_fd())?;
        admit(&process, peer.acts_for, client)?;
        populate(&rings)?;
        let hints = self.map_hints(peer.fds.first()).map_err(blame)?;
        Ok(self.link(peer, process, (rings, hints), true, client))
    }

    fn accept(
        &mut self,
        mut peer: Greeted,
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)> {
        let process = Peer::of(peer.stream.socket.as_fd())?;
        let mut refuse = |why: Refusal| peer.stream.refuse(why);
        admit(&process, peer.acts_for, client).inspect_err(|&why| refuse(why))?;
        let room = check_address_space(FOOTPRINT).and_then(|()| Claim::new(FOOTPRINT));
        let _room = room.inspect_err(|_| refuse(Refusal::Memory))?;
        let shared = map_rings(peer.fds.first())
            .and_then(|rings| Ok((rings, self.map_hints(peer.fds.get(1))?)));
        let shared =
            shared.map_err(blame).inspect_err(|error| refuse(Refusal::for_error(error)))?;
        peer.stream.welcome(acts_for(client), &fds_for(&process, client).collect::<Vec<_>>())?;
        Ok(self.link(peer, process, shared, false, client))
    }
}
