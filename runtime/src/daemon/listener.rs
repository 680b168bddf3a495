//! The daemon's socket file, and who is let in by it.

use super::channel::Channel;
use super::message::{Answer, encode};
use super::{DaemonConfig, House, visit};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::unix::{self, Peer};
use crate::sys::{ParentFd, wait_readable};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, Scope};
use std::time::Duration;

const MAX_PATH: usize = 107;
const BACKLOG: i32 = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The pause before trying again for an fd or a lock that cannot be waited for.
const PAUSE: Duration = Duration::from_millis(20);

/// A socket that does not block, and the address to bind or connect it to.
pub(super) fn socket_for(path: &Path) -> Result<(ParentFd, SocketAddrUnix)> {
    let fits = (1..=MAX_PATH).contains(&path.as_os_str().len());
    let address = SocketAddrUnix::new(path).ok().filter(|_| fits).ok_or_else(|| {
        let detail =
            format!("a socket's path has 1 to {MAX_PATH} bytes and no NUL; choose another");
        Error::new(ErrorKind::InvalidInput, detail)
    })?;
    let socket =
        ParentFd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None));
    Ok((socket.map_err(|cause| Error::system("make a socket", cause))?, address))
}

pub(super) struct Listener {
    socket: ParentFd,
    path: PathBuf,
    identity: Option<(u64, u64)>,
}

impl Listener {
    pub(super) fn bind(config: &DaemonConfig) -> Result<Self> {
        let (socket, address) = socket_for(&config.socket)?;
        let failed = |cause| Error::system("listen", cause);
        let path = std::path::absolute(&config.socket).map_err(failed)?;
        let _turn = path.parent().and_then(take_turn);
        remove_stale(&config.socket)?;
        net::bind(&socket, &address).map_err(|cause| match cause {
            Errno::NOENT | Errno::NOTDIR => {
                Error::new(ErrorKind::InvalidInput, "its directory does not exist; make it first")
            }
            _ => failed(cause.into()),
        })?;
        let listener = Self { socket, identity: identity(&path), path };
        // With a group, credentials alone decide: the daemon's user need not be a member.
        let mode = if config.group.is_some() { 0o666 } else { 0o600 };
        fs::set_permissions(&listener.path, Permissions::from_mode(mode)).map_err(failed)?;
        net::listen(&listener.socket, BACKLOG).map_err(|cause| failed(cause.into()))?;
        Ok(listener)
    }

    /// Gives each visitor a thread, so that none waits for another, until the daemon stops.
    pub(super) fn serve(self, house: &House) {
        thread::scope(|scope| {
            loop {
                let mut fds = [self.socket.as_fd(), house.stop.as_fd()]
                    .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
                if poll(&mut fds, None).is_ok() && !fds[1].revents().is_empty() {
                    break house.client_table.cut_all();
                }
                match ParentFd::open(|| net::accept_with(&self.socket, FLAGS)) {
                    Ok(socket) => welcome(socket, house, scope),
                    Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                    Err(_) => wait_readable(house.stop.as_fd(), Some(PAUSE)),
                }
            }
        });
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // If someone removed the file, the path may be another daemon's by now.
        if identity(&self.path) == self.identity {
            _ = fs::remove_file(&self.path);
        }
    }
}

fn welcome<'scope>(socket: ParentFd, house: &'scope House, scope: &'scope Scope<'scope, '_>) {
    let peer = match admit(&socket, house.config.group) {
        Ok(peer) => peer,
        Err(error) => {
            _ = unix::send(&socket, &encode(&Answer::from(error)), &[]);
            return;
        }
    };
    let channel = Arc::new(Channel::new(socket, "client"));
    let place = house.client_table.enter(Arc::clone(&channel));
    let thread = thread::Builder::new().name("verbring-visit".into());
    let serve = move || visit::serve(house, &channel, peer, &place);
    if let Err(cause) = thread.spawn_scoped(scope, serve) {
        tracing::warn!(%cause, "turned a client away for want of a thread; raise `ulimit -u`");
    }
}

fn admit(socket: &ParentFd, group: Option<u32>) -> Result<Peer> {
    let peer = Peer::of(socket.as_fd())?;
    let is_member =
        |group| peer.group == group || unix::peer_groups(socket.as_fd()).contains(&group);
    if peer.is_trusted() || group.is_some_and(is_member) {
        return Ok(peer);
    }
    let remedy = match group {
        Some(group) => format!("join group {group}"),
        None => "start it with `--group`".into(),
    };
    let detail = format!("the daemon does not admit user {}; {remedy}", peer.user);
    Err(Error::new(ErrorKind::PermissionDenied, detail))
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path).ok().map(|status| (status.dev(), status.ino()))
}

/// Keeps two daemons that start at once from taking each other's socket for stale. Anyone can
/// lock a directory, so a lock that is not let go within two seconds is ignored.
fn take_turn(directory: &Path) -> Option<File> {
    let directory = File::open(directory).ok()?;
    for _ in 0..100 {
        match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => thread::sleep(PAUSE),
            _ => break,
        }
    }
    Some(directory)
}

fn remove_stale(path: &Path) -> Result<()> {
    let Ok(status) = fs::symlink_metadata(path) else { return Ok(()) };
    let taken = |detail| Err(Error::new(ErrorKind::AddressInUse, detail));
    if !status.file_type().is_socket() {
        return taken("this exists and is not a socket; move it, or choose another path");
    }
    let (probe, address) = socket_for(path)?;
    match net::connect(&probe, &address) {
        Err(Errno::CONNREFUSED) => {
            fs::remove_file(path).map_err(|cause| Error::system("remove a stale socket", cause))
        }
        _ => taken("this socket is in use; stop its daemon, or choose another path"),
    }
}
