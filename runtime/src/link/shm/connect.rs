//! Meeting over an abstract Unix socket, which leaves no file behind, and passing the memfds.
//!
//! The dialler sends the lanes. Either side adds its pool, sealed against writing, if the other
//! is a process of the same user.

use super::{FOOTPRINT, ShmLink};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::{BulkPath, ConnectionInfo, Transport};
use crate::link::setup::{NewLink, Refusal, Target, Tenant};
use crate::link::socket::{Greeted, SocketLink, greet, new_socket};
use crate::memory::{MAX_ADDED, Mapping, Placement};
use crate::sys::unix::Peer;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};
use rustix::process::geteuid;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

#[derive(Default)]
pub(crate) struct Shm {
    /// Peers' pools by device and inode, so that many connections to one share a mapping.
    pools: Vec<((u64, u64), Weak<Mapping>)>,
}

fn socket_address(target: &Target) -> Result<SocketAddrUnix> {
    let Target::Name(name) = target else { return Err(ErrorKind::InvalidInput.into()) };
    SocketAddrUnix::new_abstract_name(format!("verbring/shm/{name}").as_bytes())
        .map_err(|cause| Error::system("name the socket", cause))
}

fn pool_for<'a>(peer: &Peer, tenant: &'a Tenant) -> Option<BorrowedFd<'a>> {
    tenant.readable_pool.as_ref().filter(|_| peer.user == geteuid().as_raw()).map(AsFd::as_fd)
}

/// A daemon says which user it acts for, and is believed if it is root or this process's user.
fn admit(peer: &Greeted, tenant: &Tenant) -> Result<Peer> {
    let process = Peer::of(peer.socket.as_fd())?;
    let user = if process.is_trusted() { peer.user } else { process.user };
    if user == tenant.user || tenant.config.shm_any_user {
        Ok(process)
    } else {
        Err(Refusal::error(Refusal::User as u8))
    }
}

impl Shm {
    /// Without it, the peer's large messages come as fragments.
    fn map_pool(&mut self, fd: &OwnedFd) -> Option<Arc<Mapping>> {
        let status = rustix::fs::fstat(fd).ok()?;
        let identity = (status.st_dev, status.st_ino);
        self.pools.retain(|(_, pool)| pool.strong_count() > 0);
        if let Some(pool) = self
            .pools
            .iter()
            .find(|(known, _)| *known == identity)
            .and_then(|(_, pool)| pool.upgrade())
        {
            return Some(pool);
        }
        let pool = Arc::new(Mapping::open(fd, MAX_ADDED, false).ok()?);
        // A real pool is resident already; faulting in a sparse file would allocate it.
        if status.st_blocks as usize * 512 >= pool.len() {
            pool.populate().ok()?;
        }
        self.pools.push((identity, Arc::downgrade(&pool)));
        Some(pool)
    }

    fn link(
        &mut self,
        peer: Greeted,
        process: Peer,
        lanes: Mapping,
        has_dialled: bool,
        tenant: &Tenant,
    ) -> (NewLink, ConnectionInfo) {
        let peer_pool =
            peer.fds.get(usize::from(!has_dialled)).filter(|_| process.user == geteuid().as_raw());
        let peer_pool = peer_pool.and_then(|fd| self.map_pool(fd));
        let pool_start = pool_for(&process, tenant).map(|_| tenant.pool.as_ptr().addr());
        let path = if pool_start.is_some() { BulkPath::SharedPool } else { BulkPath::Fragments };
        let link = ShmLink::new(lanes, has_dialled, peer.socket.into(), pool_start, peer_pool);
        let name = format!("pid {}", process.process.unwrap_or(0));
        (NewLink::Shm(Box::new(link)), ConnectionInfo::new(Transport::Shm, name, path))
    }
}

impl SocketLink for Shm {
    type Dialled = Mapping;

    fn bind(&self, target: &Target) -> Result<(OwnedFd, Target)> {
        let socket = new_socket(AddressFamily::UNIX)?;
        net::bind(&socket, &socket_address(target)?)
            .map_err(|cause| Error::system("bind", cause))?;
        Ok((socket, target.clone()))
    }

    fn connect(&self, target: &Target, _: &Config) -> Result<OwnedFd> {
        let socket = new_socket(AddressFamily::UNIX)?;
        match net::connect(&socket, &socket_address(target)?) {
            Ok(()) => Ok(socket),
            Err(Errno::AGAIN) => {
                Err(Error::new(ErrorKind::LimitReached, "the server's backlog is full; try again"))
            }
            Err(cause) => Err(Error::system("connect", cause)),
        }
    }

    fn open(&mut self, socket: BorrowedFd<'_>, tenant: &Tenant) -> Result<Mapping> {
        let place = Placement { huge_pages: false, numa_node: tenant.numa_node };
        // New pages are most of what a connection costs to set up, so each side makes half.
        let (lanes, fd) = Mapping::create_in_part("verbring-shm", FOOTPRINT, FOOTPRINT / 2, place)?;
        Mapping::seal(fd.as_fd(), false)?;
        let fds: Vec<_> =
            [fd.as_fd()].into_iter().chain(pool_for(&Peer::of(socket)?, tenant)).collect();
        greet(socket, None, tenant.user, &fds).map(|()| lanes)
    }

    fn finish(
        &mut self,
        peer: Greeted,
        lanes: Mapping,
        tenant: &Tenant,
    ) -> Result<(NewLink, ConnectionInfo)> {
        let process = admit(&peer, tenant)?;
        lanes.populate().map_err(|cause| Error::system("fault in shared memory", cause))?;
        Ok(self.link(peer, process, lanes, true, tenant))
    }

    fn accept(&mut self, peer: Greeted, tenant: &Tenant) -> Result<(NewLink, ConnectionInfo)> {
        let refuse = |why: Refusal| _ = greet(&peer.socket, Some(why), 0, &[]);
        let process = admit(&peer, tenant).inspect_err(|_| refuse(Refusal::User))?;
        // A hole punched in huge pages could not be filled again, and would raise SIGBUS.
        let lanes = peer.fds.first().and_then(|fd| Mapping::open(fd, FOOTPRINT, true).ok());
        let lanes = lanes.filter(|lanes| {
            lanes.len() == FOOTPRINT && !lanes.has_huge_pages() && lanes.populate().is_ok()
        });
        let lanes = lanes.ok_or(ErrorKind::Protocol).inspect_err(|_| refuse(Refusal::Failed))?;
        greet(&peer.socket, None, tenant.user, pool_for(&process, tenant).as_slice())?;
        Ok(self.link(peer, process, lanes, false, tenant))
    }
}
