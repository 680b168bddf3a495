//! Who is at the other end of a Unix socket.
//!
//! The kernel shows ids as this process's user namespace numbers them, and shows every id that the
//! namespace does not map as one and the same *overflow* id, which is also that of `nobody`.

use super::unix::{peer_pidfd_exactly, socket_option};
use crate::error::{Error, Result};
use rustix::process::geteuid;
use std::fmt::Display;
use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The kernel's limit for one process.
const MAX_GROUPS: usize = 65_536;
const DEFAULT_OVERFLOW: u32 = 65_534;

/// The other end of a socket, as of when it connected or listened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    /// `None` if this user namespace cannot tell it from other users.
    pub user: Option<u32>,
    group: u32,
    /// `None` if it lies outside this process's PID namespace.
    pub process: Option<u32>,
}

impl Peer {
    /// rustix's `socket_peercred` cannot hold the process id 0 that another namespace shows.
    pub(crate) fn of(socket: BorrowedFd<'_>) -> Result<Self> {
        let mut words = [0; 3];
        socket_option(socket, libc::SO_PEERCRED, &mut words)
            .map_err(|cause| Error::system("identify the peer", cause))?;
        let [process, user, group] = words;
        let is_known = !is_ambiguous("uid", user) || may_signal(socket);
        Ok(Self {
            user: is_known.then_some(user),
            group,
            process: (process != 0).then_some(process),
        })
    }

    pub(crate) fn is_own_user(&self) -> bool {
        self.user == Some(geteuid().as_raw())
    }

    /// Whether it is root or this process's user, either of whom could do as they like with it.
    pub(crate) fn is_trusted(&self) -> bool {
        self.user == Some(0) || self.is_own_user()
    }

    /// By its primary group, or a supplementary one. `group` is not [ambiguous](is_ambiguous).
    pub(crate) fn is_member(&self, socket: BorrowedFd<'_>, group: u32) -> bool {
        let is_supplementary = || {
            let mut groups = vec![0; MAX_GROUPS];
            let count = socket_option(socket, libc::SO_PEERGROUPS, &mut groups).unwrap_or(0);
            groups[..count].contains(&group)
        };
        self.group == group || is_supplementary()
    }

    /// Whether it is seen to be in a user namespace that maps users as this one does.
    pub(crate) fn numbers_users_alike(&self) -> bool {
        let ours = id_map("self", "uid");
        self.process.is_some_and(|process| !ours.is_empty() && id_map(process, "uid") == ours)
    }
}

/// Whether this process numbers users as the host does.
pub(crate) fn has_hosts_users() -> bool {
    maps_all("uid")
}

/// Whether `id` may stand for any user or group that this namespace does not map.
pub(crate) fn is_ambiguous(kind: &str, id: u32) -> bool {
    let overflow = fs::read_to_string(format!("/proc/sys/kernel/overflow{kind}"));
    let overflow = overflow.ok().and_then(|text| text.trim().parse().ok());
    id == overflow.unwrap_or(DEFAULT_OVERFLOW) && !maps_all(kind)
}

fn maps_all(kind: &str) -> bool {
    // A kernel without user namespaces has no map.
    let has_no_map = || {
        fs::exists("/proc/self").is_ok_and(|is_there| is_there)
            && !fs::exists("/proc/self/uid_map").unwrap_or(true)
    };
    id_map("self", kind).split_whitespace().eq(["0", "0", "4294967295"]) || has_no_map()
}

fn id_map(process: impl Display, kind: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/{kind}_map")).unwrap_or_default()
}

/// The kernel compares real ids for this: it allows a signal only to the same user, or from the
/// root of the peer's own namespace. Either way, the id that is shown is really the peer's.
fn may_signal(socket: BorrowedFd<'_>) -> bool {
    peer_pidfd_exactly(socket).is_some_and(|pidfd| {
        let no_details = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: signal 0 is checked and never sent, and the call touches no memory of ours.
        unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), 0, no_details, 0) == 0
        }
    })
}
