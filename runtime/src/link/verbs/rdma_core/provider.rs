//! The slow calls, one rdma-core function or two each.

use super::address::{addresses_of, as_sockaddr};
use super::{RdmaCore, RdmaQueues, check, errno_of, interfaces, prepare_fd, quirks, waker};
use crate::link::verbs::device::*;
use crate::memory::Mapping;
use rustix::net::SocketAddrAny;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::ffi::{CStr, c_int};
use std::io::{self, Result};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::null_mut;
use std::sync::Arc;
use verbring_sys::*;

/// The kernel lowers it to `net.rdma_ucm.max_backlog`.
const BACKLOG: c_int = c_int::MAX;
const RESOLVE_MILLISECONDS: c_int = 5000;

/// For ever: keepalives bound the wait.
const RNR_RETRIES: u8 = 7;

/// The kernel waives the memlock limit for CAP_IPC_LOCK, but only in the first user namespace.
fn may_lock_any_amount() -> bool {
    const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && std::fs::metadata("/proc/self/ns/user").is_ok_and(|it| it.ino() == FIRST_USER_NAMESPACE)
}

/// # Safety
///
/// The context must be open.
unsafe fn name_of(library: &Library, context: *mut ibv_context) -> String {
    // SAFETY: the name lives as long as the context.
    let name = unsafe { CStr::from_ptr((library.ibv_get_device_name)((*context).device)) };
    name.to_string_lossy().into_owned()
}

impl RdmaCore {
    fn handshake(
        &self,
        step: unsafe extern "C" fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int,
        endpoint: Endpoint,
        proposal: &Proposal,
    ) -> Result<()> {
        let mut terms = rdma_conn_param {
            private_data: proposal.private_data.as_ptr().cast(),
            private_data_len: proposal.private_data.len() as u8,
            responder_resources: proposal.reads.incoming,
            initiator_depth: proposal.reads.outgoing,
            retry_count: proposal.retries,
            rnr_retry_count: RNR_RETRIES,
            ..Default::default()
        };
        // SAFETY: a live id; the private data is copied during the call.
        check(unsafe { step(self.id(endpoint), &mut terms) })
    }
}

impl RdmaCore {
    fn keep_region(&mut self, raw: *mut ibv_mr, memory: &Arc<Mapping>) -> Result<Registration> {
        let region = Region(self.keep(raw).inspect_err(|_| memory.withhold_again())?);
        self.registered.insert(region, Arc::clone(memory));
        // SAFETY: just made.
        Ok(unsafe { Registration { region, local_key: (*raw).lkey, remote_key: (*raw).rkey } })
    }
}

impl Provider for RdmaCore {
    fn fd(&self) -> Option<Arc<OwnedFd>> {
        Some(Arc::clone(&self.ready))
    }

    fn waker(&self) -> Box<dyn Fn() + Send + Sync> {
        waker(&self.wake)
    }

    fn data_path(&self) -> DataPath {
        DataPath::RdmaCore(RdmaQueues(self.library))
    }

    fn next_event(&mut self) -> Option<Event> {
        let event = self.next_cm_event().or_else(|| self.next_async_event());
        let change = || self.changes.as_ref().is_some_and(interfaces::have_changed);
        event.or_else(|| change().then_some(Event::AddressesChanged)).or_else(|| {
            // Another provider may have filled the inbox just before the wake-up was taken.
            rustix::io::read(&self.wake, &mut [0; 8]).ok().and_then(|_| self.next_async_event())
        })
    }

    fn memlock_limit(&self) -> Option<u64> {
        getrlimit(Resource::Memlock).current.filter(|_| !may_lock_any_amount())
    }

    fn locate(&mut self, mut address: SocketAddr) -> Location {
        if let Err(cause) = self.watch_interfaces() {
            tracing::warn!(
                "the rdma listener on {address} cannot follow its address ({cause}); allow \
                 AF_NETLINK sockets"
            );
        }
        address.set_port(0);
        let port = self.bind(address).ok().and_then(|probe| {
            // SAFETY: a live id, which keeps its context open if it has one.
            let port = unsafe {
                let id = &*self.id(probe);
                (!id.verbs.is_null()).then(|| (name_of(self.library, id.verbs), id.port_num))
            };
            self.destroy_endpoint(probe);
            port
        });
        Location { interfaces: interfaces::holding(address.ip()), port }
    }

    fn listen(&mut self, address: SocketAddr, class: Option<u8>) -> Result<(Endpoint, SocketAddr)> {
        // rdma_cm would take the port on every device, for a listener that nobody can reach.
        if address.ip().is_loopback() && !interfaces::loopback_has_device() {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        let endpoint = self.bind(address)?;
        let id = self.id(endpoint);
        let classed =
            class.map_or(Ok(()), |class| self.set_byte_option(endpoint, RDMA_OPTION_ID_TOS, class));
        // SAFETY: a live id.
        let listening =
            classed.and_then(|()| check(unsafe { (self.library.rdma_listen)(id, BACKLOG) }));
        listening.inspect_err(|_| self.destroy_endpoint(endpoint))?;
        // SAFETY: it is still alive.
        let [bound, _] = unsafe { addresses_of(id) };
        Ok((endpoint, bound.unwrap_or(address)))
    }

    fn resolve_address(&mut self, from: Option<IpAddr>, to: SocketAddr) -> Result<Endpoint> {
        let from = from.map(|ip| SocketAddrAny::from(SocketAddr::new(ip, 0)));
        let (resolve, to) = (self.library.rdma_resolve_addr, to.into());
        let from = from.as_ref().map_or(null_mut(), as_sockaddr);
        self.new_endpoint(|id| {
            // SAFETY: a new id and valid addresses.
            check(unsafe { resolve(id, from, as_sockaddr(&to), RESOLVE_MILLISECONDS) })
        })
    }

    fn resolve_route(&mut self, endpoint: Endpoint, type_of_service: Option<u8>) -> Result<()> {
        if let Some(class) = type_of_service {
            self.set_byte_option(endpoint, RDMA_OPTION_ID_TOS, class)?;
        }
        // SAFETY: a live id.
        check(unsafe { (self.library.rdma_resolve_route)(self.id(endpoint), RESOLVE_MILLISECONDS) })
    }

    fn device(&mut self, endpoint: Endpoint) -> Result<(Device, Capabilities)> {
        let (library, id) = (self.library, self.id(endpoint));
        let (mut limits, mut port) = (ibv_device_attr::default(), ibv_port_attr::default());
        // SAFETY: a live id keeps its context open. The port's attributes start zeroed, since
        // the library fills in only those of its oldest layout.
        let (context, name, iwarp, has_windows) = unsafe {
            let context = (*id).verbs;
            if context.is_null() {
                return Err(io::Error::from_raw_os_error(libc::ENODEV));
            }
            errno_of((library.ibv_query_device)(context, &mut limits))?;
            errno_of((library.ibv_query_port)(context, (*id).port_num, (&raw mut port).cast()))?;
            let iwarp = (*(*context).device).transport_type == IBV_TRANSPORT_IWARP;
            (context, name_of(library, context), iwarp, (*context).ops.alloc_mw.is_some())
        };
        let type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let quirks = quirks::of(&limits, self.release);
        let has_windows =
            has_windows && limits.device_cap_flags & type_2 != 0 && !quirks.has_broken_binds;
        let has_srq = quirks::has_sound_srq(&limits);
        let count = |limit: c_int| limit.max(0) as u32;
        let depth = |limit: c_int| limit.clamp(0, u8::MAX.into()) as u8;
        let capabilities = Capabilities {
            name,
            iwarp,
            max_message: port.max_msg_sz,
            max_queue: count(limits.max_qp_wr),
            max_cq_entries: count(limits.max_cqe),
            max_srq_entries: if has_srq { count(limits.max_srq_wr) } else { 0 },
            max_windows: if has_windows { count(limits.max_mw) } else { 0 },
            max_elements: count(limits.max_sge),
            quirks,
            reads: ReadDepths {
                outgoing: depth(limits.max_qp_init_rd_atom),
                incoming: depth(limits.max_qp_rd_atom),
            },
        };
        Ok((Device(context as usize), capabilities))
    }

    fn mtus(&mut self, endpoint: Endpoint) -> Option<Mtus> {
        let mut port = ibv_port_attr::default();
        // SAFETY: a live id, which keeps its context and its paths. The attributes start zeroed.
        let path = unsafe {
            let id = &*self.id(endpoint);
            let is_iwarp = (*id.verbs.as_ref()?.device).transport_type == IBV_TRANSPORT_IWARP;
            let path = id.route.path_rec.as_ref().filter(|_| !is_iwarp)?;
            errno_of((self.library.ibv_query_port)(id.verbs, id.port_num, (&raw mut port).cast()))
                .ok()?;
            path.mtu
        };
        let bytes = |mtu| (IBV_MTU_256..=IBV_MTU_4096).contains(&mtu).then(|| 128 << mtu);
        Some(Mtus { path: bytes(path.into())?, port: bytes(port.active_mtu)? })
    }

    fn connect(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Result<()> {
        self.handshake(self.library.rdma_connect, endpoint, proposal)
    }

    fn accept(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Result<()> {
        self.handshake(self.library.rdma_accept, endpoint, proposal)
    }

    fn reject(&mut self, endpoint: Endpoint, private_data: &[u8]) {
        let (start, len) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: a live id; the private data is copied during the call.
        unsafe { (self.library.rdma_reject)(self.id(endpoint), start, len) };
    }

    fn notify_established(&mut self, endpoint: Endpoint) {
        // SAFETY: a live id. The call fails harmlessly if the connection is established already.
        unsafe { (self.library.rdma_notify)(self.id(endpoint), IBV_EVENT_COMM_EST) };
    }

    fn disconnect(&mut self, endpoint: Endpoint) {
        let id = self.id(endpoint);
        // SAFETY: a live id, with the device that the call looks at.
        unsafe {
            if !(*id).verbs.is_null() {
                (self.library.rdma_disconnect)(id);
            }
        }
    }

    fn destroy_endpoint(&mut self, endpoint: Endpoint) {
        self.destroy(endpoint.0, self.library.rdma_destroy_id);
    }

    fn create_domain(&mut self, device: Device) -> Result<Domain> {
        let context = self.hold_device(device)?;
        // SAFETY: an open context.
        let domain = self.keep(unsafe { (self.library.ibv_alloc_pd)(context) });
        domain.map(Domain).inspect_err(|_| self.release_device(device))
    }

    fn destroy_domain(&mut self, domain: Domain) {
        // SAFETY: a live domain.
        let context = unsafe { (*self.live::<ibv_pd>(domain.0)).context };
        self.destroy(domain.0, self.library.ibv_dealloc_pd);
        self.release_device(Device(context as usize));
    }

    fn register(
        &mut self,
        domain: Domain,
        memory: &Arc<Mapping>,
        rights: Rights,
    ) -> Result<Registration> {
        let flags = [
            (rights.local_write, IBV_ACCESS_LOCAL_WRITE),
            (rights.remote_read, IBV_ACCESS_REMOTE_READ),
            (rights.remote_write, IBV_ACCESS_REMOTE_WRITE),
            (rights.bind_windows, IBV_ACCESS_MW_BIND),
        ];
        let flags: u32 = flags.iter().filter(|flag| flag.0).map(|flag| flag.1).sum();
        let (domain, start) = (self.live(domain.0), memory.as_ptr().cast());
        if let Some(dmabuf) = memory.dmabuf() {
            let register = self
                .library
                .ibv_reg_dmabuf_mr
                .ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
            // SAFETY: a live domain, and an open fd. The device knows it by the mapping's addresses.
            let raw = unsafe {
                register(domain, 0, memory.len(), start as u64, dmabuf.as_raw_fd(), flags as c_int)
            };
            return self.keep_region(raw, memory);
        }
        // SAFETY: a live domain, and a mapping that is kept until it is deregistered.
        let raw = unsafe {
            let relaxed =
                self.library.ibv_reg_mr_iova2.filter(|_| rights.relaxed_ordering).map(|register| {
                    register(
                        domain,
                        start,
                        memory.len(),
                        start as u64,
                        flags | IBV_ACCESS_RELAXED_ORDERING,
                    )
                });
            // Drivers are meant to ignore the flag if they lack the feature, but need not.
            relaxed.filter(|raw| !raw.is_null()).unwrap_or_else(|| {
                (self.library.ibv_reg_mr)(domain, start, memory.len(), flags as c_int)
            })
        };
        self.keep_region(raw, memory)
    }

    fn deregister(&mut self, region: Region) {
        self.destroy(region.0, self.library.ibv_dereg_mr);
        if let Some(memory) = self.registered.remove(&region) {
            memory.withhold_again();
        }
    }

    fn create_window(&mut self, domain: Domain) -> Result<(Window, u32)> {
        let domain = self.live::<ibv_pd>(domain.0);
        // SAFETY: a live domain, and a window only if it was just made.
        unsafe {
            let create = (*(*domain).context).ops.alloc_mw;
            let create = create.ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
            let window = create(domain, IBV_MW_TYPE_2);
            Ok((Window(self.keep(window)?), (*window).rkey))
        }
    }

    fn destroy_window(&mut self, window: Window) {
        // SAFETY: a live window.
        if let Some(destroy) = unsafe { (*(*self.live::<ibv_mw>(window.0)).context).ops.dealloc_mw }
        {
            self.destroy(window.0, destroy);
        }
    }

    fn create_channel(&mut self, device: Device) -> Result<(Channel, Option<RawFd>)> {
        // SAFETY: an open context.
        let raw = unsafe { (self.library.ibv_create_comp_channel)(self.context(device)) };
        let channel = Channel(self.keep(raw)?);
        // SAFETY: just made, with an fd of its own.
        let fd = prepare_fd(unsafe { BorrowedFd::borrow_raw((*raw).fd) });
        Ok((channel, Some(fd.inspect_err(|_| self.destroy_channel(channel))?)))
    }

    fn destroy_channel(&mut self, channel: Channel) {
        // SAFETY: a live channel.
        let fd = unsafe { (*self.live::<ibv_comp_channel>(channel.0)).fd };
        // It stays open behind a CQ that could not be destroyed, and a removed device's is readable for ever.
        if !self.try_destroy(channel.0, self.library.ibv_destroy_comp_channel) {
            // SAFETY: the channel is forgotten, so nothing else uses or closes its fd.
            unsafe { libc::close(fd) };
        }
    }

    fn create_cq(&mut self, device: Device, channel: Channel, entries: u32) -> Result<Cq> {
        let (context, channel) = (self.context(device), self.live::<ibv_comp_channel>(channel.0));
        // SAFETY: an open context and a live channel, whose fd spreads clients over the vectors.
        let cq = unsafe {
            let vector = (*channel).fd % (*context).num_comp_vectors.max(1);
            (self.library.ibv_create_cq)(context, entries as c_int, null_mut(), channel, vector)
        };
        self.keep(cq).map(Cq)
    }

    fn destroy_cq(&mut self, cq: Cq) {
        self.destroy(cq.0, self.library.ibv_destroy_cq);
    }

    fn create_srq(&mut self, domain: Domain, entries: u32) -> Result<Srq> {
        let attr = ibv_srq_attr { max_wr: entries, max_sge: 1, srq_limit: 0 };
        let mut wish = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: a live domain.
        self.keep(unsafe { (self.library.ibv_create_srq)(self.live(domain.0), &mut wish) }).map(Srq)
    }

    fn destroy_srq(&mut self, srq: Srq) {
        self.destroy(srq.0, self.library.ibv_destroy_srq);
    }

    fn create_qp(&mut self, endpoint: Endpoint, request: &QpRequest) -> Result<NewQp> {
        // iWARP, and kernels before 5.1, have no such setting.
        _ = self.set_byte_option(endpoint, RDMA_OPTION_ID_ACK_TIMEOUT, request.ack_timeout);
        let (id, cq) = (self.id(endpoint), self.live(request.cq.0));
        let mut wish = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            srq: request.srq.map_or(null_mut(), |srq| self.live(srq.0)),
            cap: ibv_qp_cap {
                max_send_wr: request.send_depth,
                max_recv_wr: request.receive_depth,
                max_send_sge: request.elements,
                max_recv_sge: request.srq.is_none().into(),
                max_inline_data: request.inline,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: live objects. Made this way, librdmacm moves the queue pair through its states
        // and negotiates ECE for it.
        unsafe {
            check((self.library.rdma_create_qp)(id, self.live(request.domain.0), &mut wish))?;
            let qp = Qp(self.keep((*id).qp)?);
            Ok(NewQp { qp, number: (*(*id).qp).qp_num, inline: wish.cap.max_inline_data })
        }
    }

    fn ece(&mut self, qp: Qp) -> Option<u32> {
        let mut agreed = ibv_ece::default();
        // SAFETY: a live queue pair.
        let status = unsafe { self.library.ibv_query_ece?(self.live(qp.0), &mut agreed) };
        (status == 0 && agreed.options != 0).then_some(agreed.options)
    }

    fn stop_qp(&mut self, qp: Qp) {
        let mut wish = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        // SAFETY: a live queue pair.
        unsafe { (self.library.ibv_modify_qp)(self.live(qp.0), &mut wish, IBV_QP_STATE as c_int) };
    }

    fn destroy_qp(&mut self, endpoint: Endpoint) {
        let id = self.id(endpoint);
        // SAFETY: a live id, whose queue pair is forgotten here.
        unsafe {
            if self.objects.remove(&((*id).qp as usize)).is_some() {
                (self.library.rdma_destroy_qp)(id);
            }
        }
    }
}
