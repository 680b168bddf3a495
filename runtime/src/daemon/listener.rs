//! The daemon's socket, and who is let in by it.

use super::channel::Channel;
use super::message::{Answer, encode};
use super::visit::{self, PeerProcess};
use super::{DaemonConfig, House};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::socket_file::SocketFile;
use crate::sys::users::{Peer, is_ambiguous};
use crate::sys::{ParentFd, Throttle, monotonic, start_thread, unix, wait_readable};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The pause before trying again for an fd, which cannot be waited for.
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Listener {
    _file: SocketFile,
    socket: ParentFd,
}

impl Listener {
    pub(super) fn bind(config: &DaemonConfig) -> Result<Self> {
        if let Some(group) = config.group.filter(|&group| is_ambiguous("gid", group)) {
            let detail = format!(
                "this user namespace shows every group from outside as {group}; choose another `--group`"
            );
            return Err(Error::new(ErrorKind::InvalidInput, detail));
        }
        // With a group, credentials alone decide: the daemon's user need not be a member.
        let mode = if config.group.is_some() { 0o666 } else { 0o600 };
        SocketFile::listen(&config.socket, mode).map(|(_file, socket)| Self { _file, socket })
    }

    /// Gives each visitor a thread, so that none waits for another, until the daemon stops.
    pub(super) fn serve(self, house: &House) {
        let mut failures = Throttle::new("accepts failed");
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
                    Err(cause) => {
                        let error = Error::system("accept", cause);
                        failures
                            .warn(monotonic(), format_args!("clients are kept waiting: {error}"));
                        wait_readable(house.stop.as_fd(), Some(PAUSE));
                    }
                }
            }
        });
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
    // Shared, since dropping it cuts the channel, and a refusal has to go out first.
    let visit = Arc::new((channel, place));
    let its_own = Arc::clone(&visit);
    let serve = move || visit::serve(house, &its_own.0, peer, &its_own.1);
    if let Err(error) = start_thread("verbring-visit", |thread| thread.spawn_scoped(scope, serve)) {
        tracing::warn!(%error, "refused a client");
        _ = visit.0.send(&Answer::from(error.about("the daemon")), &[], Some(Instant::now()));
    }
}

fn admit(socket: &ParentFd, group: Option<u32>) -> Result<PeerProcess> {
    let peer = Peer::of(socket.as_fd())?;
    let is_member = group.is_some_and(|group| peer.is_member(socket.as_fd(), group));
    let detail = match (peer.user, group) {
        (Some(user), _) if peer.is_trusted() || is_member => {
            return Ok(PeerProcess { user, process: peer.process, is_trusted: peer.is_trusted() });
        }
        // Even a member: the daemon could not keep it apart from other such users.
        (None, _) => "the daemon's user namespace cannot tell this user from others; map the user \
                      there, to any id but nobody's"
            .into(),
        (Some(user), Some(group)) => {
            format!("the daemon does not admit user {user}; join group {group}")
        }
        (Some(user), None) => {
            format!("the daemon does not admit user {user}; start it with `--group`")
        }
    };
    Err(Error::new(ErrorKind::PermissionDenied, detail))
}
