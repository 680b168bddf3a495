//! A client's resources on the devices, and the memory that is registered with them.

use super::connector::Controller;
use super::{Control, cm_error};
use crate::config::Bulk;
use crate::error::{Error, ErrorKind, Result};
use crate::info::BulkPath;
use crate::link::setup::{ClientParams, Setup};
use crate::link::verbs::device::{Endpoint, Provider};
use crate::link::verbs::memory::{explain, is_memlock};
use crate::link::verbs::nic::{Nic, Parts};
use crate::link::verbs::resources::{DeviceResources, ResourcesId};
use crate::memory::{Mapping, MemoryId, POOL};
use crate::sys::{Throttle, monotonic};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

pub(super) struct ClientDevices {
    nics: u16,
    added: BTreeMap<MemoryId, Arc<Mapping>>,
    copies: Throttle,
}

impl Default for ClientDevices {
    fn default() -> Self {
        Self { nics: 0, added: BTreeMap::new(), copies: Throttle::new("memories will be copied") }
    }
}

impl ClientDevices {
    fn warn_of_copies(&mut self, device: &str, why: impl Display) {
        let line =
            format_args!("large messages over {device} will be copied, which is slower: {why}");
        self.copies.warn(monotonic(), line);
    }

    /// Memory that cannot be registered still works, through the link buffers. Returns whether it could be.
    fn register(
        &mut self,
        provider: &mut dyn Provider,
        resources: &mut DeviceResources,
        id: MemoryId,
        memory: &Arc<Mapping>,
    ) -> bool {
        let Err(cause) = resources.memories.add(provider, id, memory) else { return true };
        let is_limited = is_memlock(&cause) && provider.memlock_limit().is_some();
        let need = if is_limited { resources.memories.need_with(memory) } else { memory.len() };
        let mut why = explain(provider, need, &cause);
        if is_limited && provider.memlock_limit().is_some_and(|limit| limit > memory.len() as u64) {
            why += ", or lower `max_connections`";
        }
        self.warn_of_copies(&resources.capabilities.name, why);
        resources.memories.pool_awaits_room |= id == POOL && is_memlock(&cause);
        false
    }
}

impl Control {
    /// The client's resources on the endpoint's device, made and announced on first use.
    pub(super) fn resources_for(
        &mut self,
        endpoint: Endpoint,
        client: &ClientParams,
    ) -> Result<ResourcesId> {
        let provider = &mut *self.provider;
        let (device, capabilities) =
            provider.device(endpoint).map_err(|cause| cm_error("query the RDMA device", cause))?;
        let usable = |(id, resources): &(&ResourcesId, &mut DeviceResources)| {
            id.client == client.id && resources.device == device && !resources.failed
        };
        if let Some((&id, resources)) = self.resources.iter_mut().find(usable) {
            if resources.memories.retry_pool(provider, &client.pool) {
                tracing::info!("the pool is now registered with {}", resources.capabilities.name);
            }
            // The device may have refused some last time.
            resources.add_windows(provider);
            return Ok(id);
        }
        let state = self.clients.entry(client.id).or_default();
        let id = ResourcesId { client: client.id, nic: state.nics };
        let worn_out =
            || Error::new(ErrorKind::LimitReached, "RDMA devices failed too often; attach again");
        let nics = state.nics.checked_add(1).ok_or_else(worn_out)?;
        let mut resources = DeviceResources::new(provider, device, capabilities, client)?;
        state.nics = nics;

        let has_pool = state.register(provider, &mut resources, POOL, &client.pool);
        for (id, memory) in state.added.clone() {
            state.register(provider, &mut resources, id, &memory);
        }
        resources.add_windows(provider);
        let name = &resources.capabilities.name;
        if has_pool
            && resources.bulk_path() == BulkPath::Fragments
            && client.config.bulk == Bulk::Auto
        {
            let lack = if resources.capabilities.iwarp {
                "an iWARP READ opens the pool to the peer"
            } else if resources.capabilities.quirks.has_broken_binds {
                "its memory windows are unsafe before rdma-core 41, or 39.2"
            } else {
                "it has no memory windows"
            };
            state.warn_of_copies(
                name,
                format_args!("{lack}, so the receiver copies them; on a trusted fabric, set `bulk` to `PoolKey`"),
            );
        }
        if resources.srq.is_none() && client.config.shared_receive_queue {
            tracing::info!(
                "{name} has no usable shared receive queue, so each connection gets its own"
            );
        }

        let nic = Nic::new(Parts {
            id,
            owner: Box::new(Controller::new(&self.this)),
            mailbox: Arc::clone(&resources.mailbox),
            path: provider.data_path(),
            channel: resources.channel,
            srq: resources.srq,
            keys: Arc::clone(&resources.memories.keys),
            qp_indexes: resources.plan.qp_indexes,
        });
        let device = nic.into_device(resources.capabilities.quirks.needs_gate);
        self.resources.insert(id, resources);
        self.events.push(Setup::Device { client: client.id, device });
        Ok(id)
    }

    pub(super) fn is_full(&mut self, client: u64) -> bool {
        let own = self.resources.iter_mut().filter(|(id, _)| id.client == client);
        own.map(|(_, resources)| resources).any(|resources| {
            resources.note_vacated();
            resources.is_full()
        })
    }

    pub(crate) fn add_memory(&mut self, client: u64, id: MemoryId, memory: &Arc<Mapping>) {
        let state = self.clients.entry(client).or_default();
        state.added.insert(id, Arc::clone(memory));
        for (_, resources) in self
            .resources
            .iter_mut()
            .filter(|(id, resources)| id.client == client && !resources.failed)
        {
            state.register(&mut *self.provider, resources, id, memory);
            resources.add_windows(&mut *self.provider);
        }
    }

    pub(crate) fn remove_memory(&mut self, client: u64, id: MemoryId) {
        for (_, resources) in self.resources.iter_mut().filter(|(id, _)| id.client == client) {
            resources.memories.remove(&mut *self.provider, id);
        }
        self.clients.entry(client).and_modify(|state| _ = state.added.remove(&id));
    }

    /// Its dials have been given up.
    pub(crate) fn remove_client(&mut self, client: u64) {
        self.clients.remove(&client);
        self.destroy_released();
    }
}
