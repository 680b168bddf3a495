//! Network interfaces, as link-local IPv6 addresses need them.

use super::ParentFd;
use crate::error::{Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, netdevice};
use std::ffi::CString;
use std::net::SocketAddrV6;
use std::os::fd::{AsFd, BorrowedFd};

pub(crate) fn index_of(interface: &str) -> Result<u32> {
    // SAFETY: the call only reads the string.
    let index = CString::new(interface).map(|name| unsafe { libc::if_nametoindex(name.as_ptr()) });
    index.ok().filter(|&index| index != 0).ok_or_else(|| {
        let detail = format!("this network namespace has no interface {interface}; see `ip link`");
        Error::new(ErrorKind::Unreachable, detail)
    })
}

/// A socket follows any other address from one interface to the next, but one that is bound to a
/// link-local address is bound to the interface too. This is readable when either may have changed.
pub(crate) struct ScopeWatch {
    changes: ParentFd,
    address: SocketAddrV6,
}

impl ScopeWatch {
    pub(crate) fn new(address: SocketAddrV6) -> Result<Self> {
        let failed = |cause| Error::system("watch the address's interface", cause);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None);
        let changes = ParentFd::open(open).map_err(failed)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV6_IFADDR;
        net::bind(&changes, &SocketAddrNetlink::new(0, groups as u32)).map_err(failed)?;
        Ok(Self { changes, address })
    }

    /// An address that is merely absent, as while its link is down, may come back.
    pub(crate) fn check(&self) -> Result<()> {
        // What the notices say does not matter, nor whether some were lost.
        while net::recv(&self.changes, &mut [0_u8; 1], RecvFlags::empty()).is_ok() {}
        let (index, holders) = (self.address.scope_id(), self.holders());
        let is_gone = netdevice::index_to_name(&self.changes, index) == Err(Errno::NODEV);
        if holders.contains(&index) || (holders.is_empty() && !is_gone) {
            return Ok(());
        }
        let what =
            if is_gone { "has lost its interface" } else { "has moved to another interface" };
        let detail = format!("{} {what}; listen again", self.address);
        Err(Error::new(ErrorKind::Unreachable, detail))
    }

    /// The interfaces that have the address.
    fn holders(&self) -> Vec<u32> {
        let table = std::fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
        let start = format!("{:032x} ", self.address.ip().to_bits());
        let rows = table.lines().filter_map(|row| row.strip_prefix(&start)?.split(' ').next());
        rows.filter_map(|index| u32::from_str_radix(index, 16).ok()).collect()
    }
}

impl AsFd for ScopeWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}
