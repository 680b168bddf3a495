//! Where shm peers meet. A name is an abstract Unix socket, which leaves no file behind and belongs
//! to a network namespace. A path is a socket file, for containers that share only a directory.

use crate::error::{Error, ErrorKind, Result};
use crate::link::address::is_path;
use crate::link::setup::Target;
use crate::link::socket::Listening;
use crate::sys::ParentFd;
use crate::sys::socket_file::{SocketFile, new_socket, socket_for};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};
use std::path::Path;

fn name_of(target: &Target) -> Result<&str> {
    let Target::Name(name) = target else { return Err(ErrorKind::InvalidInput.into()) };
    Ok(name)
}

fn socket_named(name: &str) -> Result<(ParentFd, SocketAddrUnix)> {
    let address = SocketAddrUnix::new_abstract_name(format!("verbring/shm/{name}").as_bytes());
    let address = address.map_err(|cause| Error::system("name the socket", cause))?;
    Ok((new_socket(AddressFamily::UNIX)?, address))
}

pub(super) fn listen(target: &Target) -> Result<Listening> {
    let name = name_of(target)?;
    if is_path(name) {
        // As with a name, credentials decide who gets in.
        return SocketFile::listen(Path::new(name), 0o666).map(Listening::at_path);
    }
    let (socket, address) = socket_named(name)?;
    net::bind(&socket, &address).map_err(|cause| Error::system("bind", cause))?;
    Listening::start(socket)
}

pub(super) fn connect(target: &Target) -> Result<ParentFd> {
    let name = name_of(target)?;
    let (socket, address) =
        if is_path(name) { socket_for(Path::new(name)) } else { socket_named(name) }?;
    let (kind, detail) = match net::connect(&socket, &address) {
        Ok(()) => return Ok(socket),
        Err(Errno::AGAIN) => (ErrorKind::LimitReached, "the server's backlog is full; try again"),
        Err(Errno::CONNREFUSED) if !is_path(name) => (
            ErrorKind::Refused,
            "nobody is listening there, in this network namespace; start the server, or use a path",
        ),
        Err(Errno::NOENT | Errno::NOTDIR) => (
            ErrorKind::Refused,
            "no such socket in this mount namespace; start the server, or share its directory",
        ),
        Err(cause) => return Err(Error::system("connect", cause)),
    };
    Err(Error::new(kind, detail))
}
