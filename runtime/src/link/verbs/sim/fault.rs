//! What can be made to go wrong.

use super::fabric::{Fabric, Failure, Host, MAX_MTU, Owner, Verdict};
use super::profile::Profile;
use crate::link::verbs::device::{Cq, Endpoint, Event, Qp, Srq, Status};
use crate::sys::nanos;
use std::net::IpAddr;
use std::time::Duration;

/// Something that happens to a simulated host, or to the one of its devices that is named.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The device's cable is pulled. A queue pair that has to send gives up after
    /// [`RETRY_BUDGET`](super::RETRY_BUDGET).
    LinkDown,
    /// The cable is put back.
    LinkUp,
    /// The host's context is no longer polled, as after SIGSTOP. Its devices go on.
    Freeze,
    /// It is polled again.
    Thaw,
    /// The host's process dies, and its kernel tells the peers. Its clients are detached, and the
    /// host gets a fresh context.
    Kill,
    /// As `Kill`, but nobody is told, and the host's links are down until `Heal`.
    PowerOff,
    /// The device is removed, as by `rdma link delete`.
    RemoveDevice,
    /// It comes back, as a new device with the old address.
    RestoreDevice,
    /// The device trades addresses with the one of its host that has this address. Listeners
    /// stay bound to their old devices. `Heal` does not undo it.
    SwapAddresses(IpAddr),
    /// The device drops packets with more bytes than this. It starts at 4,096, and a connection
    /// uses its dialler's.
    Mtu(u32),
    /// The device's cable carries this many bytes a second, of both directions together. At first
    /// bytes take no time.
    Bandwidth(u64),
    /// The host's process has `MLX5_SINGLE_THREADED=1` set from now on. Making a queue pair on
    /// that device, which takes a second thread, breaks a rule.
    SingleThreaded,
    /// The host takes so many of the next connection requests for stale connections.
    StaleConnections(u32),
    /// One of the device's queue pairs, chosen by the seed, has a fatal error.
    BreakQueuePair,
    /// So has one of its completion queues, and every queue pair that uses it.
    BreakCompletionQueue,
    /// So has one of its shared receive queues, and every queue pair that uses it.
    BreakSharedReceiveQueue,
    /// One of the device's queue pairs that have work under way, chosen by the seed, ends its
    /// oldest request with this `ibv_wc_status`, which is not 0. A dying peer can cause 9, 10 or 11.
    FailRequest(u32),
    /// After so many more of the host's READs, one succeeds without its data and its queue pair fails, as on
    /// Soft-RoCE when packets are reordered.
    FalseRead(u32),
    /// One call of the host fails. For a post, work requests are counted rather than calls, so
    /// that a chain fails part-way.
    Fail {
        /// Which kind.
        call: DeviceCall,
        /// How many succeed first.
        after: u32,
    },
    /// What becomes of the work of the host's failed queue pairs from now on.
    Flushes(Flushes),
    /// The host's send completions come at least this long after their requests are over.
    LateCompletions(Duration),
    /// The most bytes that the host's process may register from now on.
    Memlock(u64),
    /// The host's next connect or accept carries this private data instead of its own.
    ReplaceHandshake(Vec<u8>),
    /// The host's next SEND carries these bytes instead of its own.
    ReplaceSend(Vec<u8>),
    /// Undoes all that lasts: the host runs, with every device present and every link up.
    Heal,
}

/// What becomes of the outstanding work of a queue pair that has failed or was stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flushes {
    /// It is flushed, and destroying the queue pair removes what was not polled, as on mlx5.
    #[default]
    Purged,
    /// It is flushed, and completions outlive their queue pair, as on Soft-RoCE.
    Kept,
    /// Neither flushes nor the "last WQE reached" event ever come.
    Withheld,
}

macro_rules! calls {
    ($($name:ident, $errno:ident, $verb:literal;)*) => {
        /// A call that [`Fault::Fail`] can make fail.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum DeviceCall {
            $(#[doc = concat!("`", $verb, "`, with `", stringify!($errno), "`.")] $name,)*
        }

        impl DeviceCall {
            /// Every call.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            fn errno(self) -> i32 {
                match self { $(Self::$name => libc::$errno,)* }
            }
        }
    };
}

calls! {
    Listen, EIO, "rdma_listen";
    ResolveAddress, EHOSTUNREACH, "rdma_resolve_addr";
    ResolveRoute, ETIMEDOUT, "rdma_resolve_route";
    QueryDevice, EIO, "ibv_query_device";
    CreateDomain, ENOMEM, "ibv_alloc_pd";
    Register, EFAULT, "ibv_reg_mr";
    CreateChannel, EMFILE, "ibv_create_comp_channel";
    CreateCq, ENOMEM, "ibv_create_cq";
    CreateSrq, ENOMEM, "ibv_create_srq";
    CreateQp, ENOMEM, "rdma_create_qp";
    CreateWindow, ENOMEM, "ibv_alloc_mw";
    Connect, EIO, "rdma_connect";
    Accept, EIO, "rdma_accept";
    PostSend, EIO, "ibv_post_send";
    PostReceive, EIO, "ibv_post_recv";
    Poll, EIO, "ibv_poll_cq";
}

impl Host {
    pub(super) fn attempt(&mut self, call: DeviceCall) -> Verdict {
        let Some(at) = self.doomed.iter().position(|&(doomed, _)| doomed == call) else {
            return Ok(());
        };
        if let Some(left) = self.doomed[at].1.checked_sub(1) {
            self.doomed[at].1 = left;
            return Ok(());
        }
        self.doomed.remove(at);
        self.activity.failed_device_calls += 1;
        Err(Failure::Errno(call.errno()))
    }
}

impl Fabric {
    /// Does the devices' part of a fault; contexts are the caller's.
    pub(crate) fn inject(&mut self, address: IpAddr, fault: Fault) {
        let port = self.port_at(address).expect("the address is that of a simulated device");
        let verdict = self.suffer(port, fault);
        _ = self.judge(verdict);
    }

    fn suffer(&mut self, port: usize, fault: Fault) -> Verdict {
        let (index, device) = (self.ports[port].host, self.ports[port].device);
        let host = &mut self.hosts[index];
        let is_here = |owner: Owner| Some(owner.device) == device;
        match fault {
            Fault::Freeze | Fault::Thaw => {}
            Fault::LinkDown => self.ports[port].link_up = false,
            Fault::LinkUp => self.ports[port].link_up = true,
            Fault::Kill => self.kill(index, true)?,
            Fault::PowerOff => {
                host.ports.iter().for_each(|&port| self.ports[port].link_up = false);
                self.kill(index, false)?;
            }
            Fault::RemoveDevice => self.remove_device(port)?,
            Fault::RestoreDevice => self.plug_in(port),
            Fault::SwapAddresses(address) => self.swap_addresses(port, address),
            Fault::SingleThreaded => {
                let port = &mut self.ports[port];
                port.capabilities.quirks.is_single_threaded = port.profile == Profile::Mlx5;
            }
            Fault::Mtu(bytes) => self.ports[port].mtu = bytes,
            Fault::Bandwidth(rate) => self.ports[port].bandwidth = Some(rate.max(1)),
            Fault::StaleConnections(count) => host.stale_connections = count,
            Fault::BreakQueuePair => {
                if let Some(qp) = self.pick(self.qps.select(|qp| is_here(qp.owner))) {
                    self.tell(self.qps.get(qp)?.owner.process, Event::QpFailed(Qp(qp)));
                    self.stop_qp(Qp(qp))?;
                }
            }
            Fault::BreakCompletionQueue => {
                if let Some(cq) = self.pick(self.cqs.select(|cq| is_here(cq.owner))) {
                    self.break_cq(Cq(cq))?;
                }
            }
            Fault::BreakSharedReceiveQueue => {
                if let Some(srq) = self.pick(self.srqs.select(|srq| is_here(srq.owner))) {
                    self.break_srq(Srq(srq))?;
                }
            }
            Fault::FailRequest(status) => {
                assert_ne!(Status(status), Status::SUCCESS, "0 is the status of success");
                let busy = self.qps.select(|qp| is_here(qp.owner) && qp.completed < qp.sends.len());
                if let Some(qp) = self.pick(busy) {
                    self.fail_qp(Qp(qp), Status(status))?;
                }
            }
            Fault::FalseRead(after) => host.false_read = Some(after),
            Fault::Fail { call, after } => host.doomed.push((call, after)),
            Fault::Flushes(flushes) => host.flushes = flushes,
            Fault::LateCompletions(lag) => host.completion_lag = nanos(lag),
            Fault::Memlock(limit) => host.memlock = Some(limit),
            Fault::ReplaceHandshake(bytes) => host.false_handshake = Some(bytes),
            Fault::ReplaceSend(bytes) => host.false_send = Some(bytes),
            Fault::Heal => {
                let ports = host.ports.clone();
                *host = Host { ports: ports.clone(), activity: host.activity, ..Host::default() };
                for port in ports {
                    (self.ports[port].link_up, self.ports[port].mtu) = (true, MAX_MTU);
                    (self.ports[port].bandwidth, self.ports[port].free_at) = (None, 0);
                    self.ports[port].capabilities.quirks.is_single_threaded = false;
                    self.plug_in(port);
                }
            }
        }
        Ok(())
    }

    fn pick(&mut self, handles: Vec<usize>) -> Option<usize> {
        (!handles.is_empty()).then(|| handles[self.dice.below(handles.len() as u64) as usize])
    }

    /// The objects stay, cut off, so that their owner can still be dropped.
    fn kill(&mut self, host: usize, tells_peers: bool) -> Verdict {
        for endpoint in self.endpoints.select(|it| self.processes[it.process].host == host) {
            self.hang_up(Endpoint(endpoint), tells_peers)?;
        }
        self.processes.iter_mut().filter(|it| it.host == host).for_each(|it| it.killed = true);
        Ok(())
    }

    fn swap_addresses(&mut self, port: usize, address: IpAddr) {
        let host = self.ports[port].host;
        let other = self.port_at(address).filter(|&other| self.ports[other].host == host);
        let other = other.expect("both addresses are of one host");
        self.ports[other].address = std::mem::replace(&mut self.ports[port].address, address);
        for process in self.processes.iter_mut().filter(|process| process.host == host) {
            process.events.push_back(Event::AddressesChanged);
        }
    }

    fn remove_device(&mut self, port: usize) -> Verdict {
        let Some(device) = self.ports[port].device.take() else { return Ok(()) };
        for endpoint in self.endpoints.select(|it| it.device == Some(device)) {
            let (process, endpoint) = (self.endpoints.get(endpoint)?.process, Endpoint(endpoint));
            self.hang_up(endpoint, false)?;
            self.tell(process, Event::DeviceRemoved(endpoint));
        }
        for process in 0..self.processes.len() {
            if self.domains.any(|&owner| owner == Owner { process, device }) {
                self.tell(process, Event::DeviceFailed(device));
            }
        }
        Ok(())
    }
}
