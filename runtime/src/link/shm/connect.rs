//! Meeting over an abstract Unix socket, which leaves no file behind, and passing the memfds.
//!
//! The dialler sends the rings. Each side sends its reactor's hints, and adds its pool, sealed
//! against writing, if the other is a process of the same user.

use super::{FOOTPRINT, PeerParts, ShmLink};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::{BulkPath, ConnectionInfo, Transport};
use crate::link::data::LinkHandle;
use crate::link::setup::{ClientParams, Refusal, Target};
use crate::link::socket::{Greeted, SocketLink, greet, new_socket};
use crate::memory::{Hints, MAX_ADDED, Mapping, Placement};
use crate::sys::ParentFd;
use crate::sys::unix::Peer;
use rustix::fs::{Stat, fstat};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};
use rustix::process::geteuid;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

#[derive(Default)]
pub(crate) struct Shm {
    pools: Mapped,
    hints: Mapped,
}

/// Peers' memfds by device and inode, so that many connections to one peer share a mapping.
#[derive(Default)]
struct Mapped(Vec<((u64, u64), Weak<Mapping>)>);

impl Mapped {
    fn get(
        &mut self,
        fd: &OwnedFd,
        map: impl FnOnce(&Stat) -> Option<Mapping>,
    ) -> Option<Arc<Mapping>> {
        let status = fstat(fd).ok()?;
        let identity = (status.st_dev, status.st_ino);
        self.0.retain(|(_, mapping)| mapping.strong_count() > 0);
        let known = self.0.iter().find(|(known, _)| *known == identity);
        known.and_then(|(_, mapping)| mapping.upgrade()).or_else(|| {
            let mapping = Arc::new(map(&status)?);
            self.0.push((identity, Arc::downgrade(&mapping)));
            Some(mapping)
        })
    }
}

fn socket_address(target: &Target) -> Result<SocketAddrUnix> {
    let Target::Name(name) = target else { return Err(ErrorKind::InvalidInput.into()) };
    SocketAddrUnix::new_abstract_name(format!("verbring/shm/{name}").as_bytes())
        .map_err(|cause| Error::system("name the socket", cause))
}

fn pool_for<'a>(peer: &Peer, client: &'a ClientParams) -> Option<BorrowedFd<'a>> {
    client.readable_pool.as_ref().filter(|_| peer.user == geteuid().as_raw()).map(AsFd::as_fd)
}

/// A daemon says which user it acts for, and is believed if it is root or this process's user.
fn admit(peer: &Greeted, client: &ClientParams) -> Result<Peer> {
    let process = Peer::of(peer.socket.as_fd())?;
    admit_as(&process, peer.user, client).map(|()| process)
}

fn admit_as(process: &Peer, claimed: u32, client: &ClientParams) -> Result<()> {
    let user = if process.is_trusted() { claimed } else { process.user };
    let is_allowed = user == client.user || client.config.shm_any_user;
    if is_allowed { Ok(()) } else { Err(Refusal::error(Refusal::User as u8)) }
}

/// What this side sends with its greeting, after any rings.
fn fds_for<'a>(
    peer: &Peer,
    client: &'a ClientParams,
) -> impl Iterator<Item = BorrowedFd<'a>> + use<'a> {
    [client.hints.share()].into_iter().chain(pool_for(peer, client))
}

fn map_pool(fd: &OwnedFd, status: &Stat) -> Option<Mapping> {
    let pool = Mapping::open(fd, MAX_ADDED, false).ok()?;
    // A real pool is resident already; faulting in a sparse file would allocate it.
    if status.st_blocks as usize * 512 >= pool.len() {
        pool.populate().ok()?;
    }
    Some(pool)
}

impl Shm {
    fn map_hints(&mut self, fd: Option<&OwnedFd>) -> Option<Hints> {
        let fd = fd?;
        Hints::over(self.hints.get(fd, |_| Hints::map(fd).ok())?).ok()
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
        let pool = pool.filter(|_| process.user == geteuid().as_raw());
        let pool = pool.and_then(|fd| self.pools.get(fd, |status| map_pool(fd, status)));
        let pool_start = pool_for(&process, client).map(|_| client.pool.as_ptr().addr());
        let path = if pool_start.is_some() { BulkPath::SharedPool } else { BulkPath::Fragments };
        let peer = PeerParts { doorbell: peer.socket.into(), hints, pool };
        let link = ShmLink::new(rings, has_dialled, pool_start, peer);
        let name = format!("pid {}", process.process.unwrap_or(0));
        (LinkHandle::Own(Box::new(link)), ConnectionInfo::new(Transport::Shm, name, path))
    }
}

impl SocketLink for Shm {
    type Dialled = Mapping;

    fn bind(&self, target: &Target) -> Result<(ParentFd, Target)> {
        let socket = new_socket(AddressFamily::UNIX)?;
        net::bind(&socket, &socket_address(target)?)
            .map_err(|cause| Error::system("bind", cause))?;
        Ok((socket, target.clone()))
    }

    fn connect(&self, target: &Target, _: &Config) -> Result<ParentFd> {
        let socket = new_socket(AddressFamily::UNIX)?;
        match net::connect(&socket, &socket_address(target)?) {
            Ok(()) => Ok(socket),
            Err(Errno::AGAIN) => {
                Err(Error::new(ErrorKind::LimitReached, "the server's backlog is full; try again"))
            }
            Err(cause) => Err(Error::system("connect", cause)),
        }
    }

    fn open(&mut self, socket: BorrowedFd<'_>, client: &ClientParams) -> Result<Mapping> {
        // A stranger is not given the hints. A daemon has yet to say whom it acts for.
        let process = Peer::of(socket)?;
        admit_as(&process, client.user, client)?;
        let place = Placement { huge_pages: false, numa_node: client.numa_node };
        // New pages are most of what a connection costs to set up, so each side makes half.
        let (rings, fd) = Mapping::create_in_part("verbring-shm", FOOTPRINT, FOOTPRINT / 2, place)?;
        Mapping::seal(fd.as_fd(), false)?;
        let fds: Vec<_> = [fd.as_fd()].into_iter().chain(fds_for(&process, client)).collect();
        greet(socket, None, client.user, &fds).map(|()| rings)
    }

    fn finish(
        &mut self,
        peer: Greeted,
        rings: Mapping,
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)> {
        let process = admit(&peer, client)?;
        rings.populate().map_err(|cause| Error::system("fault in shared memory", cause))?;
        let hints = self.map_hints(peer.fds.first()).ok_or(ErrorKind::Protocol)?;
        Ok(self.link(peer, process, (rings, hints), true, client))
    }

    fn accept(
        &mut self,
        peer: Greeted,
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)> {
        let refuse = |why: Refusal| _ = greet(&peer.socket, Some(why), 0, &[]);
        let process = admit(&peer, client).inspect_err(|_| refuse(Refusal::User))?;
        // A hole punched in huge pages could not be filled again, and would raise SIGBUS.
        let rings = peer.fds.first().and_then(|fd| Mapping::open(fd, FOOTPRINT, true).ok());
        let rings = rings.filter(|rings| {
            rings.len() == FOOTPRINT && !rings.has_huge_pages() && rings.populate().is_ok()
        });
        let shared = rings.zip(self.map_hints(peer.fds.get(1)));
        let shared = shared.ok_or(ErrorKind::Protocol).inspect_err(|_| refuse(Refusal::Failed))?;
        greet(&peer.socket, None, client.user, &fds_for(&process, client).collect::<Vec<_>>())?;
        Ok(self.link(peer, process, shared, false, client))
    }
}
