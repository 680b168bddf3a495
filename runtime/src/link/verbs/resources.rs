//! The verbs objects of one client on one device. The control thread makes and destroys them;
//! the client's [`Nic`](super::Nic) only uses them.

use super::QpIndex;
use super::budget::{BUFFER, FLOOR, Plan, REFILL, Stock};
use super::credits::Credits;
use super::device::*;
use super::greeting::Greeting;
use super::mailbox::{Block, Mailbox, Notice, Request};
use super::memory::{Memories, explain, is_memlock};
use super::queue_pair::{Buffer, QueuePair, WorkId};
use crate::error::{Error, ErrorKind, Result};
use crate::info::BulkPath;
use crate::link::setup::ClientParams;
use crate::memory::{Mapping, POOL, Placement, Span};
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;

pub(super) const BYTES_A_BUFFER: usize = size_of::<Local>();

/// With the connector's and the provider's records, in B-trees that may be half empty.
pub(super) const BYTES_A_QP: usize =
    size_of::<QpEntry>() + 2 * (super::control::BYTES_A_CONNECTION + 48);

/// The inline sizes to ask for. Larger ones make every slot of a send queue larger.
const INLINE_STEPS: [u32; 6] = [220, 128, 96, 48, 16, 0];

const MAX_READS: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ResourcesId {
    pub client: u64,
    pub nic: u16,
}

struct QpEntry {
    occupant: Option<Endpoint>,
    generation: u8,
    /// Its receive buffers, if it does not use the SRQ.
    own: Range<u32>,
}

pub(super) struct DeviceResources {
    pub device: Device,
    pub capabilities: Capabilities,
    pub mailbox: Arc<Mailbox>,
    /// Whether there is a notice that the reactor has not been woken for.
    pub needs_attention: bool,
    /// It takes no new connections; new resources do, if the device comes back.
    pub failed: bool,
    /// Its `Nic` has been asked to let go of it.
    pub retired: bool,
    pub memories: Memories,
    pub channel: (Channel, Option<RawFd>),
    pub srq: Option<Srq>,
    pub plan: Plan,
    domain: Domain,
    numa_node: Option<u32>,
    ack_timeout: u8,
    /// Each with the first QP index that it does not serve.
    cqs: Vec<(Cq, usize)>,
    stock: Stock,
    blocks: Vec<(Region, Arc<Mapping>)>,
    receive_buffers: Vec<Local>,
    windows: BTreeSet<Window>,
    has_run_out_of_windows: bool,
    qp_indexes: Vec<QpEntry>,
    inline_step: usize,
}

impl DeviceResources {
    /// Registers the first link buffers, and none of the client's memory: where the memlock limit
    /// is short, they must come first.
    pub(super) fn new(
        provider: &mut dyn Provider,
        device: Device,
        capabilities: Capabilities,
        client: &ClientParams,
    ) -> Result<Self> {
        if capabilities.quirks.is_single_threaded {
            let detail = "MLX5_SINGLE_THREADED=1 lets only one thread use the NIC, and verbring \
                          needs two; unset it";
            return Err(Error::new(ErrorKind::Unavailable, detail));
        }
        let plan = Plan::new(&client.config, &capabilities).ok_or_else(|| {
            let detail = format_args!(
                "the queues of {} are too small; use another device",
                capabilities.name
            );
            Error::new(ErrorKind::Unavailable, detail)
        })?;
        let domain = provider
            .create_domain(device)
            .map_err(|cause| Error::system("create a protection domain", cause))?;
        let channel = provider.create_channel(device).map_err(|cause| {
            provider.destroy_domain(domain);
            Error::system("create a completion channel", cause)
        })?;
        let mut resources = Self {
            device,
            mailbox: Arc::new(Mailbox::new(provider.waker())),
            needs_attention: false,
            failed: false,
            retired: false,
            memories: Memories::new(domain, &client.config, &capabilities, plan.locked_bytes()),
            capabilities,
            channel,
            srq: None,
            plan,
            domain,
            numa_node: client.numa_node,
            ack_timeout: client.config.ack_timeout,
            cqs: Vec::new(),
            stock: Stock::default(),
            blocks: Vec::new(),
            receive_buffers: Vec::new(),
            windows: BTreeSet::new(),
            has_run_out_of_windows: false,
            qp_indexes: Vec::new(),
            inline_step: 0,
        };
        match resources.furnish(provider) {
            Ok(()) => Ok(resources),
            Err(error) => {
                resources.destroy(provider);
                Err(error)
            }
        }
    }

    fn furnish(&mut self, provider: &mut dyn Provider) -> Result<()> {
        if self.plan.srq_entries > 0 {
            let srq = provider.create_srq(self.domain, self.plan.srq_entries as u32);
            self.srq =
                Some(srq.map_err(|cause| queue_error(provider, "a shared receive queue", cause))?);
        }
        self.grow(provider)?;
        self.cq_for(provider, 0).map(drop)
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.mailbox.notify(notice);
        self.needs_attention = true;
    }

    pub(super) fn has_cq(&self, cq: Cq) -> bool {
        self.cqs.iter().any(|ours| ours.0 == cq)
    }

    pub(super) fn uses_srq(&self, qp_index: QpIndex) -> bool {
        usize::from(qp_index) < self.plan.shared_qps
    }

    pub(super) fn occupant(&self, qp_index: QpIndex) -> Option<Endpoint> {
        self.qp_indexes[usize::from(qp_index)].occupant
    }

    fn first_free_index(&self) -> usize {
        self.qp_indexes.iter().take_while(|qp_index| qp_index.occupant.is_some()).count()
    }

    pub(super) fn note_vacated(&mut self) {
        for qp_index in self.mailbox.take_vacated() {
            self.qp_indexes[usize::from(qp_index)].occupant = None;
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.first_free_index() == self.plan.qp_indexes
    }

    pub(super) fn reads(&self) -> ReadDepths {
        let ReadDepths { outgoing, incoming } = self.capabilities.reads;
        ReadDepths { outgoing: outgoing.min(MAX_READS), incoming: incoming.min(MAX_READS) }
    }

    /// How the pool can be offered to a peer that takes offers.
    pub(super) fn bulk_path(&self) -> BulkPath {
        match (self.memories.keys.get(POOL), self.memories.keys.pool_key()) {
            (_, Some(_)) => BulkPath::PoolKey,
            (Some(_), None) if !self.windows.is_empty() => BulkPath::Window,
            _ => BulkPath::Fragments,
        }
    }

    /// Gives the endpoint a queue pair with its receives posted, and tells the `Nic`.
    pub(super) fn place_qp(
        &mut self,
        provider: &mut dyn Provider,
        endpoint: Endpoint,
        dials: bool,
    ) -> Result<(QpIndex, Qp, Greeting)> {
        self.note_vacated();
        let at = self.first_free_index();
        if at == self.plan.qp_indexes {
            let detail = "too many rdma connections are open or closing; raise `max_connections`";
            return Err(Error::new(ErrorKind::LimitReached, detail));
        }
        if at == self.qp_indexes.len() {
            self.grow(provider)?;
        }
        let (qp_index, own) = (at as QpIndex, self.qp_indexes[at].own.clone());
        let uses_srq = self.uses_srq(qp_index);
        let qp = self.create_qp(provider, endpoint, qp_index)?;
        let window = if uses_srq { FLOOR - 1 } else { own.len() - 1 } as u16;
        // On iWARP the dialler must send first, so its first packet brings the credits.
        let credits = if dials && self.capabilities.iwarp { 0 } else { window };
        let generation = self.qp_indexes[at].generation.wrapping_add(1);
        self.qp_indexes[at].generation = generation;
        let pair = QueuePair::new(
            qp,
            qp_index,
            generation,
            self.plan.send_depth,
            uses_srq,
            Credits::new(window, credits, uses_srq),
        );
        self.post(provider, ReceiveQueue::Own(qp.qp), own, |slot| {
            pair.work_id(WorkId::OWN_RECEIVE, slot)
        })
        .inspect_err(|_| self.mailbox.gate.shut_for(|| provider.destroy_qp(endpoint)))?;
        self.qp_indexes[at].occupant = Some(endpoint);
        self.notify(Notice::Placed(Box::new(pair)));
        let greeting = Greeting {
            affinity: 0,
            credits,
            lends: uses_srq,
            takes_offers: self.memories.moves_pool_by_rdma() && self.reads().outgoing > 0,
            reads_answered: self.reads().incoming,
            max_transfer: self.capabilities.max_message,
        };
        Ok((qp_index, qp.qp, greeting))
    }

    fn create_qp(
        &mut self,
        provider: &mut dyn Provider,
        endpoint: Endpoint,
        qp_index: QpIndex,
    ) -> Result<NewQp> {
        let mut request = QpRequest {
            domain: self.domain,
            cq: self.cq_for(provider, qp_index)?,
            srq: self.srq.filter(|_| self.uses_srq(qp_index)),
            send_depth: self.plan.send_depth as u32,
            receive_depth: self.qp_indexes[usize::from(qp_index)].own.len() as u32,
            ack_timeout: self.ack_timeout,
            elements: self.capabilities.max_elements.min(2),
            inline: 0,
        };
        let most_inline = self.capabilities.quirks.sound_inline.unwrap_or(u32::MAX);
        let (mut step, mut lacked_memory) = (self.inline_step, false);
        loop {
            request.inline = INLINE_STEPS[step].min(most_inline);
            match provider.create_qp(endpoint, &request) {
                Ok(qp) => {
                    // A want of memory says nothing of what the next queue pair can have.
                    self.inline_step = if lacked_memory { self.inline_step } else { step };
                    return Ok(NewQp { inline: qp.inline.min(most_inline), ..qp });
                }
                Err(cause) if request.inline == 0 => {
                    return Err(queue_error(provider, "a queue pair", cause));
                }
                Err(cause) => {
                    (step, lacked_memory) = (step + 1, lacked_memory || is_memlock(&cause))
                }
            }
        }
    }

    fn cq_for(&mut self, provider: &mut dyn Provider, qp_index: QpIndex) -> Result<Cq> {
        if let Some(&(cq, _)) = self.cqs.iter().find(|cq| usize::from(qp_index) < cq.1) {
            return Ok(cq);
        }
        let [generous, frugal] = [false, true].map(|it| self.plan.cq_from(qp_index, it));
        let mut create = |size: (usize, usize)| {
            provider.create_cq(self.device, self.channel.0, size.1 as u32).map(|cq| (cq, size))
        };
        let made = match create(generous) {
            Err(cause) if is_memlock(&cause) && frugal != generous => create(frugal),
            made => made,
        };
        let (cq, (qp_indexes, entries)) =
            made.map_err(|cause| queue_error(provider, "a completion queue", cause))?;
        self.cqs.push((cq, usize::from(qp_index) + qp_indexes));
        self.notify(Notice::Cq { cq, entries });
        Ok(cq)
    }

    /// Adds QP indexes: several and generously if the memlock limit allows, else one with the least.
    fn grow(&mut self, provider: &mut dyn Provider) -> Result<()> {
        let plan = self.plan;
        let stock = plan.generous(self.stock, provider.memlock_limit().is_some());
        let generous = self.add_block(provider, stock, |qp_index| plan.own_depth(qp_index));
        if generous.is_err() && !self.failed {
            self.add_block(provider, plan.frugal(self.stock), |_| FLOOR)?;
        } else {
            generous?;
        }
        self.add_windows(provider);
        Ok(())
    }

    fn add_block(
        &mut self,
        provider: &mut dyn Provider,
        stock: Stock,
        own_depth: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let (qp_indexes, lendable) =
            (self.stock.qp_indexes..stock.qp_indexes, stock.lendable - self.stock.lendable);
        let is_shared = |qp_index: &usize| *qp_index < self.plan.shared_qps;
        let slack = if self.blocks.is_empty() && self.srq.is_some() { REFILL } else { 0 };
        let shared = slack + lendable + FLOOR * qp_indexes.clone().filter(is_shared).count();
        let own: Vec<_> = qp_indexes
            .map(|qp_index| if is_shared(&qp_index) { 0 } else { own_depth(qp_index) as u32 })
            .collect();
        let receives = shared + own.iter().sum::<u32>() as usize;
        let mut receive = self
            .register_buffers(provider, receives + stock.send_buffers - self.stock.send_buffers)?;
        let send = receive.split_off(receives);

        let first = self.receive_buffers.len() as u32;
        let mut next = first + shared as u32;
        self.qp_indexes.reserve_exact(own.len());
        for depth in own {
            self.qp_indexes.push(QpEntry {
                occupant: None,
                generation: 0,
                own: next..next + depth,
            });
            next += depth;
        }
        self.receive_buffers.reserve_exact(receives);
        self.receive_buffers.extend(receive.iter().map(|buffer| buffer.local()));
        self.stock = stock;
        self.notify(Notice::Buffers(Block {
            send,
            send_floors: stock.send_floors,
            receive,
            shared,
            lendable,
        }));
        let Some(srq) = self.srq else { return Ok(()) };
        let id = |slot| WorkId::shared(WorkId::FIRST_SHARED_RECEIVE, slot);
        let posted =
            self.post(provider, ReceiveQueue::Shared(srq), first..first + shared as u32, id);
        posted.inspect_err(|_| {
            // Credits would count on buffers that are not there.
            self.failed = true;
            self.mailbox.request(Request::GiveUp);
        })
    }

    fn register_buffers(
        &mut self,
        provider: &mut dyn Provider,
        count: usize,
    ) -> Result<Vec<Buffer>> {
        let place = Placement { huge_pages: false, numa_node: self.numa_node };
        let memory = Arc::new(provider.allocate(count * BUFFER, place)?);
        let rights = self.memories.sink_rights();
        let registration = provider.register(self.domain, &memory, rights).map_err(|cause| {
            let blocks: usize = self.blocks.iter().map(|block| block.1.len()).sum();
            let need = memory.len() + blocks + self.memories.locked_bytes();
            let kind = if is_memlock(&cause) { ErrorKind::LimitReached } else { ErrorKind::System };
            Error::new(kind, explain(provider, need, &cause))
                .about("cannot register rdma's link buffers")
        })?;
        // SAFETY: the block is kept until the resources are destroyed, which is after their `Nic`.
        let all = unsafe { memory.span(Span::PRIVATE) };
        self.blocks.push((registration.region, memory));
        let buffer =
            |at| Buffer { span: all.cut(at * BUFFER, BUFFER), key: registration.local_key };
        Ok((0..count).map(buffer).collect())
    }

    fn post(
        &self,
        provider: &dyn Provider,
        queue: ReceiveQueue,
        slots: Range<u32>,
        id: impl Fn(u32) -> u64,
    ) -> Result<()> {
        let receive = |slot| Receive { id: id(slot), into: self.receive_buffers[slot as usize] };
        let (receives, path): (Vec<_>, _) = (slots.map(receive).collect(), provider.data_path());
        // SAFETY: the queue is alive, and nobody else uses these buffers until they complete.
        let posted = receives
            .chunks(MAX_BATCH)
            .try_for_each(|chain| unsafe { path.post_receive(queue, chain) });
        posted.map_err(|cause| Error::system("post receive buffers", cause))
    }

    /// Tops the windows up. With too few, some large messages travel as fragments. Returns why the device made
    /// no more, if it refused.
    pub(super) fn add_windows(&mut self, provider: &mut dyn Provider) -> Option<io::Error> {
        if self.failed || !self.memories.moves_any_by_rdma() {
            return None;
        }
        let mut made = Vec::new();
        let outcome = (self.windows.len()..self.stock.windows)
            .try_for_each(|_| provider.create_window(self.domain).map(|it| made.push(it)));
        if !made.is_empty() {
            self.windows.extend(made.iter().map(|window| window.0));
            self.notify(Notice::Windows(made));
        }
        outcome.err()
    }

    /// For regions that have found too few.
    pub(super) fn grow_windows(&mut self, provider: &mut dyn Provider) {
        let before = self.windows.len();
        self.stock.windows = self.plan.more_windows(before).max(self.stock.windows);
        let refusal = self.add_windows(provider);
        if self.windows.len() == before {
            if !self.failed && !std::mem::replace(&mut self.has_run_out_of_windows, true) {
                let why = refusal.map_or("that is the limit".into(), |cause| cause.to_string());
                tracing::warn!(
                    device = self.capabilities.name,
                    "there are no more than {before} memory windows ({why}), so further regions are \
                     copied; expose fewer"
                );
            }
            self.notify(Notice::NoMoreWindows);
        }
    }

    pub(super) fn destroy_windows(&mut self, provider: &mut dyn Provider, windows: Vec<Window>) {
        for window in windows.into_iter().filter(|window| self.windows.remove(window)) {
            provider.destroy_window(window);
        }
    }

    /// After the queue pairs that have been up.
    pub(super) fn release_memories(&mut self, provider: &mut dyn Provider) {
        std::mem::take(&mut self.windows).into_iter().for_each(|it| provider.destroy_window(it));
        self.memories.remove_all(provider);
    }

    /// After its queue pairs.
    pub(super) fn destroy(mut self, provider: &mut dyn Provider) {
        self.release_memories(provider);
        self.blocks.iter().for_each(|block| provider.deregister(block.0));
        if let Some(srq) = self.srq {
            provider.destroy_srq(srq);
        }
        self.cqs.iter().for_each(|cq| provider.destroy_cq(cq.0));
        provider.destroy_channel(self.channel.0);
        provider.destroy_domain(self.domain);
    }
}

/// Most drivers lock their queues, and so charge them to the memlock limit too.
fn queue_error(provider: &dyn Provider, what: &str, cause: io::Error) -> Error {
    match provider.memlock_limit().filter(|_| is_memlock(&cause)) {
        Some(limit) => Error::new(
            ErrorKind::LimitReached,
            format_args!(
                "cannot create {what}: the memlock limit of {} KiB is used up; raise it with `ulimit -l unlimited`",
                limit / 1024
            ),
        ),
        None => Error::system(format_args!("create {what}"), cause),
    }
}
