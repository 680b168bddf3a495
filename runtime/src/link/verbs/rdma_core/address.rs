//! Socket addresses as rdma_cm takes and gives them.

use rustix::net::SocketAddrAny;
use std::net::SocketAddr;
use verbring_sys::rdma_cm_id;

/// For a parameter that C declares mutable, and only reads.
pub(super) fn as_sockaddr(address: &SocketAddrAny) -> *mut libc::sockaddr {
    address.as_ptr().cast_mut().cast()
}

/// The local and the remote address of an id; `None` for one that is not set, or not IP.
///
/// # Safety
///
/// The id must be alive.
pub(super) unsafe fn addresses_of(id: *mut rdma_cm_id) -> [Option<SocketAddr>; 2] {
    // SAFETY: each union holds a whole `sockaddr_storage`, zeroed when the id was made.
    unsafe {
        let route = &raw const (*id).route.addr;
        let ends = [
            &raw const (*route).__bindgen_anon_1.src_storage,
            &raw const (*route).__bindgen_anon_2.dst_storage,
        ];
        let len = size_of::<libc::sockaddr_in6>() as libc::socklen_t;
        ends.map(|end| SocketAddrAny::read(end.cast(), len).try_into().ok())
    }
}
