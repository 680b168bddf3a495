//! A client's shares of the devices, and the memory that is registered with them.

use super::{Control, Phase, cm_error};
use crate::config::Bulk;
use crate::error::{Error, ErrorKind, Result};
use crate::info::BulkPath;
use crate::link::setup::{Refusal, Setup, Tenant};
use crate::link::verbs::connector::Controller;
use crate::link::verbs::device::{Endpoint, Provider};
use crate::link::verbs::memory::explain;
use crate::link::verbs::nic::{Nic, Parts};
use crate::link::verbs::share::{Share, ShareId};
use crate::memory::{Mapping, MemoryId, POOL};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct TenantState {
    nics: u16,
    added: BTreeMap<MemoryId, Arc<Mapping>>,
    warned: bool,
}

impl TenantState {
    fn warn_of_copies(&mut self, device: &str, why: impl Display) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!("large messages over {device} will be copied, which is slower: {why}");
        }
    }

    /// Memory that cannot be registered still works, through the link buffers.
    fn register(
        &mut self,
        provider: &mut dyn Provider,
        share: &mut Share,
        id: MemoryId,
        memory: &Arc<Mapping>,
    ) {
        if let Err(cause) = share.memories.add(provider, id, memory) {
            self.warn_of_copies(&share.capabilities.name, explain(provider, memory.len(), &cause));
        }
    }
}

impl Control {
    /// The tenant's share of the endpoint's device, made and announced on first use.
    pub(super) fn share_for(&mut self, endpoint: Endpoint, tenant: &Tenant) -> Result<ShareId> {
        let provider = &mut *self.provider;
        let (device, capabilities) =
            provider.device(endpoint).map_err(|cause| cm_error("query the RDMA device", cause))?;
        let usable = |(id, share): &(&ShareId, &Share)| {
            id.tenant == tenant.id && share.device == device && !share.failed
        };
        if let Some((&id, _)) = self.shares.iter().find(usable) {
            return Ok(id);
        }
        let state = self.tenants.entry(tenant.id).or_default();
        let id = ShareId { tenant: tenant.id, nic: state.nics };
        let worn_out =
            || Error::new(ErrorKind::LimitReached, "RDMA devices failed too often; attach again");
        let nics = state.nics.checked_add(1).ok_or_else(worn_out)?;
        let mut share = Share::new(provider, device, capabilities, tenant)?;
        state.nics = nics;

        state.register(provider, &mut share, POOL, &tenant.pool);
        for (id, memory) in state.added.clone() {
            state.register(provider, &mut share, id, &memory);
        }
        share.add_windows(provider);
        let name = &share.capabilities.name;
        if share.bulk_path() == BulkPath::Fragments && tenant.config.bulk == Bulk::Auto {
            let lack = if share.capabilities.iwarp {
                "an iWARP READ opens the pool to the peer"
            } else {
                "it has no memory windows"
            };
            state.warn_of_copies(
                name,
                format_args!("{lack}; on a trusted fabric, set `bulk` to `PoolKey`"),
            );
        }
        if share.srq.is_none() && tenant.config.shared_receive_queue {
            tracing::info!("{name} has no shared receive queue, so each connection gets its own");
        }

        let nic = Box::new(Nic::new(Parts {
            id,
            controller: Controller::new(&self.this),
            mailbox: Arc::clone(&share.mailbox),
            path: provider.data_path(),
            channel: share.channel,
            srq: share.srq,
            keys: Arc::clone(&share.memories.keys),
            seats: share.plan.seats,
        }));
        self.shares.insert(id, share);
        self.news.push(Setup::Nic { tenant: tenant.id, nic });
        Ok(id)
    }

    pub(super) fn is_full(&self, tenant: u64) -> bool {
        self.shares.iter().any(|(id, share)| id.tenant == tenant && share.is_full())
    }

    pub(crate) fn add_memory(&mut self, tenant: u64, id: MemoryId, memory: &Arc<Mapping>) {
        let state = self.tenants.entry(tenant).or_default();
        state.added.insert(id, Arc::clone(memory));
        for (_, share) in
            self.shares.iter_mut().filter(|(id, share)| id.tenant == tenant && !share.failed)
        {
            state.register(&mut *self.provider, share, id, memory);
        }
    }

    pub(crate) fn remove_memory(&mut self, tenant: u64, id: MemoryId) {
        for (_, share) in self.shares.iter_mut().filter(|(id, _)| id.tenant == tenant) {
            share.memories.remove(&mut *self.provider, id);
        }
        self.tenants.entry(tenant).and_modify(|state| _ = state.added.remove(&id));
    }

    pub(crate) fn remove_tenant(&mut self, tenant: u64) {
        let dials = self.connections.values().filter_map(|connection| match &connection.phase {
            Phase::Resolving(dialler) if dialler.id == tenant => connection.ticket,
            _ => None,
        });
        for ticket in dials.collect::<Vec<_>>() {
            self.forget(ticket, Refusal::Failed);
        }
        self.tenants.remove(&tenant);
        self.destroy_released();
    }
}
