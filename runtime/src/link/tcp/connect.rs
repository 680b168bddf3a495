//! Opening tcp sockets.

use super::{FOOTPRINT, TLS_FOOTPRINT, TcpLink, TlsLink};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::{BulkPath, ConnectionInfo, Transport};
use crate::link::data::LinkHandle;
use crate::link::setup::{ClientParams, Refusal, Route, Target};
use crate::link::socket::{ActsFor, Greet, Greeted, Listening, SocketLink, Stream, connect_error};
use crate::sys::ParentFd;
use crate::sys::interfaces::ScopeWatch;
use crate::sys::limits::{Claim, check_heap};
use crate::sys::socket_file::new_socket;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub(crate) struct Tcp;

fn link_local(address: SocketAddr) -> Option<SocketAddrV6> {
    let SocketAddr::V6(address) = address else { return None };
    address.ip().is_unicast_link_local().then_some(address)
}

fn socket_for(target: &Target) -> Result<(ParentFd, SocketAddr)> {
    let Target::Socket(address) = *target else { return Err(ErrorKind::InvalidInput.into()) };
    if link_local(address).is_some_and(|address| address.scope_id() == 0) {
        let detail = "a link-local address needs its interface; write it as in [fe80::1%eth0]:7471";
        return Err(Error::new(ErrorKind::InvalidInput, detail));
    }
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok((new_socket(family)?, address))
}

fn claim_room(stream: &Stream) -> Result<Claim> {
    let bytes = if stream.tls.is_some() { TLS_FOOTPRINT } else { FOOTPRINT };
    check_heap(bytes).and_then(|()| Claim::new(bytes))
}

fn link(stream: Stream, room: Claim, config: &Config) -> Result<(LinkHandle, ConnectionInfo)> {
    let Stream { socket, tls } = stream;
    let tune = || -> Result<SocketAddr, Errno> {
        let peer = SocketAddr::try_from(net::getpeername(&socket)?.ok_or(Errno::NOTCONN)?)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        match config.type_of_service {
            Some(class) if peer.is_ipv4() => sockopt::set_ip_tos(&socket, class)?,
            Some(class) => sockopt::set_ipv6_tclass(&socket, class.into())?,
            None => {}
        }
        Ok(peer)
    };
    let peer = tune().map_err(|cause| Error::system("set the socket up", cause))?;
    let info = ConnectionInfo::new(Transport::Tcp, format!("tcp://{peer}"), BulkPath::Fragments);
    let plain = TcpLink::new(socket, room, tls.is_some());
    let Some(session) = tls else { return Ok((LinkHandle::Own(Box::new(plain)), info)) };
    let info = ConnectionInfo { tls: true, identity: session.identity()?, ..info };
    Ok((LinkHandle::Own(Box::new(TlsLink::new(plain, session))), info))
}

impl SocketLink for Tcp {
    const TRANSPORT: Transport = Transport::Tcp;

    type Dialled = ();

    fn listen(&self, target: &Target) -> Result<(Listening, Target)> {
        let (socket, address) = socket_for(target)?;
        // Before binding, so that no change goes unseen.
        let scope = link_local(address).map(ScopeWatch::new).transpose()?;
        let bind = || -> Result<SocketAddr, Errno> {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            if address.is_ipv6() {
                // Otherwise `[::]` would listen on IPv4 addresses, which nobody named.
                sockopt::set_ipv6_v6only(&socket, true)?;
            }
            net::bind(&socket, &address)?;
            net::getsockname(&socket)?.try_into()
        };
        let bound = bind().map_err(|cause| Error::system("bind", cause))?;
        let mut listening = Listening::start(socket)?;
        listening.scope = scope;
        Ok((listening, Target::Socket(bound)))
    }

    fn connect(&self, target: &Target, route: Route) -> Result<ParentFd> {
        let (socket, address) = socket_for(target)?;
        if let Some(source) = route.source {
            let mut local = SocketAddr::new(source.to_canonical(), 0);
            if let (SocketAddr::V6(local), SocketAddr::V6(remote)) = (&mut local, address) {
                local.set_scope_id(remote.scope_id());
            }
            net::bind(&socket, &local).map_err(|cause| {
                Error::system(
                    format_args!("connect from {source} (`source_address`, or `+from`)"),
                    cause,
                )
            })?;
        }
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(Errno::ADDRNOTAVAIL) => {
                let detail = "this host has no address or free port to connect from; check its \
                              interfaces, and `net.ipv4.ip_local_port_range`";
                Err(Error::new(ErrorKind::Unreachable, detail))
            }
            Err(cause) => Err(connect_error(cause)),
        }
    }

    fn describe(&self, socket: BorrowedFd<'_>) -> Option<String> {
        Some(format!("tcp://{}", SocketAddr::try_from(net::getpeername(socket).ok()??).ok()?))
    }

    /// A dial to a port of this host that nobody has may be given that very port, and answer itself.
    fn vet(&self, socket: BorrowedFd<'_>, _: &ClientParams) -> Result<()> {
        if net::getsockname(socket).is_ok_and(|own| net::getpeername(socket) == Ok(Some(own))) {
            // TIME_WAIT would keep the server from its port.
            _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            return Err(ErrorKind::Refused.into());
        }
        Ok(())
    }

    fn open(
        &mut self,
        _: BorrowedFd<'_>,
        _: &ClientParams,
        route: Route,
        greet: Greet<'_>,
    ) -> Result<()> {
        // There is no user to name, so the affinity takes that place.
        greet(ActsFor::HostUser(route.affinity.into()), &[])
    }

    fn affinity(greeting: ActsFor) -> u8 {
        if let ActsFor::HostUser(affinity) = greeting { affinity as u8 } else { 0 }
    }

    fn finish(
        &mut self,
        peer: Greeted,
        (): (),
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)> {
        let room = claim_room(&peer.stream)?;
        link(peer.stream, room, &client.config)
    }

    fn accept(
        &mut self,
        Greeted { mut stream, .. }: Greeted,
        client: &ClientParams,
    ) -> Result<(LinkHandle, ConnectionInfo)> {
        let room = claim_room(&stream).inspect_err(|_| stream.refuse(Refusal::Memory))?;
        stream.welcome(ActsFor::UNUSED, &[])?;
        link(stream, room, &client.config)
    }
}
