//! The host's network interfaces, of whose changes rdma_cm says next to nothing.

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use std::ffi::CStr;
use std::io::Result;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::ptr::null_mut;

/// A socket that is readable once an interface or an address has changed.
pub(super) fn subscribe() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
    Ok(socket)
}

/// Empties the socket, and returns whether it had news, or has lost some. What the news is does
/// not matter, since the caller looks for itself.
pub(super) fn have_changed(socket: &OwnedFd) -> bool {
    let next = || net::recv(socket, &mut [0; 1], RecvFlags::empty());
    std::iter::repeat_with(next).take_while(|it| matches!(it, Ok(_) | Err(Errno::NOBUFS))).count()
        > 0
}

/// The names of the interfaces that have `address`.
pub(super) fn holding(address: IpAddr) -> Vec<String> {
    let (mut first, mut names) = (null_mut(), Vec::new());
    // SAFETY: the list is valid until it is freed, and an address is as long as its family says.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return names;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let raw = entry.ifa_addr;
            let found = match raw.as_ref().map(|raw| raw.sa_family.into()) {
                Some(libc::AF_INET) => {
                    IpAddr::from((*raw.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes())
                }
                Some(libc::AF_INET6) => {
                    (*raw.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()
                }
                _ => continue,
            };
            if found == address {
                names.push(CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
            }
        }
        libc::freeifaddrs(first);
    }
    names
}

/// Whether a software device was put on `lo`.
pub(super) fn loopback_has_device() -> bool {
    let is_on_lo = |device: &Path| {
        std::fs::read(device.join("ports/1/gid_attrs/ndevs/0")).is_ok_and(|name| name == b"lo\n")
    };
    let devices = std::fs::read_dir("/sys/class/infiniband");
    devices.is_ok_and(|all| all.flatten().any(|device| is_on_lo(&device.path())))
}
