//! Unix sockets that have a path.

use super::ParentFd;
use crate::error::{Error, ErrorKind, Result};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) const MAX_PATH: usize = 107;
const BACKLOG: i32 = 4096;

/// A socket that does not block, and the address to bind or connect it to.
pub(crate) fn socket_for(path: &Path) -> Result<(ParentFd, SocketAddrUnix)> {
    let fits = (1..=MAX_PATH).contains(&path.as_os_str().len());
    let address = SocketAddrUnix::new(path).ok().filter(|_| fits).ok_or_else(|| {
        let detail =
            format!("a socket's path has 1 to {MAX_PATH} bytes and no NUL; choose another");
        Error::new(ErrorKind::InvalidInput, detail)
    })?;
    Ok((new_socket(AddressFamily::UNIX)?, address))
}

/// A stream socket that does not block.
pub(crate) fn new_socket(family: AddressFamily) -> Result<ParentFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    ParentFd::open(|| net::socket_with(family, SocketType::STREAM, flags, None))
        .map_err(|cause| Error::system("make a socket", cause))
}

/// A listening socket's file, which is removed when this is dropped. Drop it before the socket, or
/// a successor may take the file for stale and replace it in between.
pub(crate) struct SocketFile {
    path: PathBuf,
    identity: Option<(u64, u64)>,
}

impl SocketFile {
    /// A stale socket is replaced. A live one, or any other file, never is.
    pub(crate) fn listen(path: &Path, mode: u32) -> Result<(Self, ParentFd)> {
        let (socket, address) = socket_for(path)?;
        let failed = |cause| Error::system("listen", cause);
        let path = std::path::absolute(path).map_err(failed)?;
        let _turn = path.parent().and_then(take_turn);
        remove_stale(&path, &address)?;
        net::bind(&socket, &address).map_err(|cause| match cause {
            Errno::NOENT | Errno::NOTDIR => Error::new(
                ErrorKind::InvalidInput,
                "its directory does not exist in this mount namespace; make it first",
            ),
            Errno::ROFS => Error::new(
                ErrorKind::PermissionDenied,
                "its directory is read-only in this mount namespace; mount it writable",
            ),
            _ => failed(cause.into()),
        })?;
        let file = Self { identity: identity(&path), path };
        fs::set_permissions(&file.path, Permissions::from_mode(mode)).map_err(failed)?;
        net::listen(&socket, BACKLOG).map_err(|cause| failed(cause.into()))?;
        Ok((file, socket))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If someone removed the file, the path may be another listener's by now.
        if identity(&self.path) == self.identity {
            _ = fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path).ok().map(|status| (status.dev(), status.ino()))
}

/// Keeps two listeners that start at once from taking each other's socket for stale. Anyone can
/// lock a directory, so a lock that is not let go within two seconds is ignored.
fn take_turn(directory: &Path) -> Option<ParentFd> {
    let directory = ParentFd::open(|| File::open(directory).map(Into::into)).ok()?;
    for _ in 0..100 {
        match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => std::thread::sleep(Duration::from_millis(20)),
            _ => break,
        }
    }
    Some(directory)
}

fn remove_stale(path: &Path, address: &SocketAddrUnix) -> Result<()> {
    let Ok(status) = fs::symlink_metadata(path) else { return Ok(()) };
    let taken = |detail| Err(Error::new(ErrorKind::AddressInUse, detail));
    if !status.file_type().is_socket() {
        return taken("this exists and is not a socket; move it, or choose another path");
    }
    match net::connect(new_socket(AddressFamily::UNIX)?, address) {
        Err(Errno::CONNREFUSED) => {
            fs::remove_file(path).map_err(|cause| Error::system("remove a stale socket", cause))
        }
        _ => taken("this socket is in use; stop its listener, or choose another path"),
    }
}
