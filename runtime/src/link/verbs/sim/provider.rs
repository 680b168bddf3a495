//! The device interface, over a fabric that all hosts share.

use super::fabric::{Fabric, Owner, Process, Verdict};
use super::fault::DeviceCall;
use crate::link::verbs::device::{
    Capabilities, Channel, Completion, Cq, DataPath, Device, Domain, Endpoint, Event, Location,
    MAX_BATCH, Mtus, NewQp, Proposal, Provider, Qp, QpRequest, Queues, Receive, ReceiveQueue,
    Region, Registration, Rights, Srq, Window, Work,
};
use crate::memory::{HeapBuf, Mapping, PAGE, Placement};
use crate::sys::lock;
use std::collections::VecDeque;
use std::io::Result;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

/// One process's view of its host's simulated devices.
#[derive(Clone)]
pub(crate) struct Verbs {
    fabric: Arc<Mutex<Fabric>>,
    process: usize,
}

impl Verbs {
    pub(crate) fn open(fabric: &Arc<Mutex<Fabric>>, host: usize) -> Self {
        let processes = &mut lock(fabric).processes;
        processes.push(Process { host, events: VecDeque::new(), killed: false });
        Self { fabric: Arc::clone(fabric), process: processes.len() - 1 }
    }

    /// Never inlined, so that a profiler can tell the device's instructions from its caller's.
    #[inline(never)]
    fn on_device<T>(&self, call: impl FnOnce(&mut Fabric) -> Verdict<T>) -> Result<T> {
        let mut fabric = lock(&self.fabric);
        let verdict = call(&mut fabric);
        fabric.judge(verdict)
    }

    /// For a call whose failure its caller never learns of.
    fn silently<T>(&self, call: impl FnOnce(&mut Fabric) -> Verdict<T>) {
        _ = self.on_device(call);
    }

    fn owning(&self, device: Device) -> Owner {
        Owner { process: self.process, device }
    }
}

/// Bytes that are aligned for frames.
struct Words(Vec<u64>);

impl AsMut<[u8]> for Words {
    fn as_mut(&mut self) -> &mut [u8] {
        zerocopy::IntoBytes::as_mut_bytes(&mut self.0[..])
    }
}

impl Provider for Verbs {
    /// From the heap, since making and freeing a memfd's pages would be a third of a short run.
    fn allocate(&self, len: usize, _: Placement) -> crate::error::Result<Mapping> {
        Ok(Mapping::lent(HeapBuf::new(Words(vec![0; len.next_multiple_of(PAGE) / 8]))))
    }

    fn fd(&self) -> Option<Arc<OwnedFd>> {
        None
    }

    fn waker(&self) -> Box<dyn Fn() + Send + Sync> {
        Box::new(|| {})
    }

    fn data_path(&self) -> DataPath {
        DataPath::Simulated(Arc::new(self.clone()))
    }

    fn next_event(&mut self) -> Option<Event> {
        self.on_device(|fabric| fabric.next_event(self.process)).ok()?
    }

    fn memlock_limit(&self) -> Option<u64> {
        lock(&self.fabric).host_mut(self.process).memlock
    }

    fn locate(&mut self, address: SocketAddr) -> Location {
        lock(&self.fabric).locate(self.process, address.ip())
    }

    fn listen(
        &mut self,
        address: SocketAddr,
        _class: Option<u8>,
    ) -> Result<(Endpoint, SocketAddr)> {
        self.on_device(|fabric| fabric.listen(self.process, address))
    }

    fn resolve_address(&mut self, from: Option<IpAddr>, to: SocketAddr) -> Result<Endpoint> {
        self.on_device(|fabric| fabric.resolve_address(self.process, from, to))
    }

    fn resolve_route(&mut self, endpoint: Endpoint, _type_of_service: Option<u8>) -> Result<()> {
        self.on_device(|fabric| fabric.resolve_route(endpoint))
    }

    fn device(&mut self, endpoint: Endpoint) -> Result<(Device, Capabilities)> {
        self.on_device(|fabric| {
            let owner = fabric.owner_of(endpoint)?;
            fabric.attempt(owner, DeviceCall::QueryDevice)?;
            Ok((owner.device, fabric.port(owner.device).capabilities.clone()))
        })
    }

    fn mtus(&mut self, endpoint: Endpoint) -> Option<Mtus> {
        self.on_device(|fabric| fabric.mtus(endpoint)).ok()?
    }

    fn connect(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Result<()> {
        self.on_device(|fabric| fabric.connect(endpoint, proposal))
    }

    fn accept(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Result<()> {
        self.on_device(|fabric| fabric.accept(endpoint, proposal))
    }

    fn reject(&mut self, endpoint: Endpoint, private_data: &[u8]) {
        self.silently(|fabric| fabric.reject(endpoint, private_data));
    }

    fn notify_established(&mut self, endpoint: Endpoint) {
        self.silently(|fabric| fabric.establish(endpoint));
    }

    fn disconnect(&mut self, endpoint: Endpoint) {
        self.silently(|fabric| fabric.disconnect(endpoint));
    }

    fn destroy_endpoint(&mut self, endpoint: Endpoint) {
        self.silently(|fabric| fabric.destroy_endpoint(endpoint));
    }

    fn create_domain(&mut self, device: Device) -> Result<Domain> {
        self.on_device(|fabric| fabric.create_domain(self.owning(device)))
    }

    fn destroy_domain(&mut self, domain: Domain) {
        self.silently(|fabric| fabric.destroy_domain(domain));
    }

    fn register(
        &mut self,
        domain: Domain,
        memory: &Arc<Mapping>,
        rights: Rights,
    ) -> Result<Registration> {
        self.on_device(|fabric| fabric.register(domain, memory, rights))
    }

    fn deregister(&mut self, region: Region) {
        self.silently(|fabric| fabric.deregister(region));
    }

    fn create_window(&mut self, domain: Domain) -> Result<(Window, u32)> {
        self.on_device(|fabric| fabric.create_window(domain))
    }

    fn destroy_window(&mut self, window: Window) {
        self.silently(|fabric| fabric.windows.remove(window.0));
    }

    fn create_channel(&mut self, device: Device) -> Result<(Channel, Option<RawFd>)> {
        self.on_device(|fabric| Ok((fabric.create_channel(self.owning(device))?, None)))
    }

    fn destroy_channel(&mut self, channel: Channel) {
        self.silently(|fabric| fabric.destroy_channel(channel));
    }

    fn create_cq(&mut self, device: Device, channel: Channel, entries: u32) -> Result<Cq> {
        self.on_device(|fabric| fabric.create_cq(self.owning(device), channel, entries))
    }

    fn destroy_cq(&mut self, cq: Cq) {
        self.silently(|fabric| fabric.destroy_cq(cq));
    }

    fn create_srq(&mut self, domain: Domain, entries: u32) -> Result<Srq> {
        self.on_device(|fabric| fabric.create_srq(domain, entries))
    }

    fn destroy_srq(&mut self, srq: Srq) {
        self.silently(|fabric| fabric.destroy_srq(srq));
    }

    fn create_qp(&mut self, endpoint: Endpoint, request: &QpRequest) -> Result<NewQp> {
        self.on_device(|fabric| fabric.create_qp(endpoint, request))
    }

    fn ece(&mut self, qp: Qp) -> Option<u32> {
        self.on_device(|fabric| Ok(fabric.qps.get(qp.0)?.ece)).ok()?
    }

    fn stop_qp(&mut self, qp: Qp) {
        self.silently(|fabric| fabric.stop_qp(qp));
    }

    fn destroy_qp(&mut self, endpoint: Endpoint) {
        self.silently(|fabric| fabric.begin_destroy_qp(endpoint));
        #[cfg(test)]
        {
            let meanwhile = lock(&self.fabric).during_next_destroy.take();
            if let Some(work) = meanwhile {
                work();
            }
        }
        self.silently(|fabric| fabric.destroy_qp(endpoint));
    }
}

impl Queues for Verbs {
    unsafe fn post_send(&self, qp: Qp, chain: &[Work]) -> Result<()> {
        // SAFETY: the caller vouches for the memory that it posts.
        self.on_device(|fabric| unsafe { fabric.post_send(qp, chain) })
    }

    unsafe fn post_receive(&self, queue: ReceiveQueue, chain: &[Receive]) -> Result<()> {
        self.on_device(|fabric| fabric.post_receive(queue, chain))
    }

    unsafe fn poll(&self, cq: Cq, into: &mut [Completion; MAX_BATCH]) -> Result<usize> {
        self.on_device(|fabric| fabric.poll(cq, into))
    }

    unsafe fn arm(&self, cq: Cq) -> Result<()> {
        self.on_device(|fabric| fabric.check_alive(fabric.cqs.get(cq.0)?.owner))
    }

    unsafe fn clear(&self, channel: Channel) -> Result<()> {
        self.on_device(|fabric| fabric.check_alive(*fabric.channels.get(channel.0)?))
    }
}
