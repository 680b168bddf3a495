//! The verbs [`Connector`]: a lock around [`Control`], which a dropped `Nic` also takes.

use super::Control;
use crate::config::Config;
use crate::error::Result;
use crate::link::setup::{ClientParams, Connector, Refusal, Route, Setup, Target, Ticket};
use crate::link::verbs::device::{Provider, Window};
use crate::link::verbs::lock;
use crate::link::verbs::nic::Owner;
use crate::link::verbs::rdma_core::RdmaCore;
use crate::link::verbs::resources::ResourcesId;
use crate::memory::{Mapping, MemoryId};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

/// Opens rdma-core. The error says what to install or load.
pub(crate) fn connector() -> Result<Box<dyn Connector>> {
    Ok(connector_over(Box::new(RdmaCore::open()?)))
}

/// The verbs link over any provider.
pub(crate) fn connector_over(provider: Box<dyn Provider>) -> Box<dyn Connector> {
    let (fd, wake) = (provider.fd(), provider.waker());
    let control = Arc::new_cyclic(|this| Mutex::new(Control::new(provider, this.clone())));
    Box::new(VerbsConnector {
        controller: Controller::new(&Arc::downgrade(&control)),
        fd,
        wake,
        events: Vec::new(),
    })
}

/// Keeps the [`Control`], and with it every verbs object and mapping, alive.
pub(super) struct Controller {
    control: Arc<Mutex<Control>>,
    process: u32,
}

impl Controller {
    /// Only for a control that is alive.
    pub(super) fn new(control: &Weak<Mutex<Control>>) -> Self {
        Self {
            control: control.upgrade().expect("the control is in use"),
            process: std::process::id(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Control> {
        lock(&self.control)
    }
}

impl Owner for Controller {
    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    fn release(&self, id: ResourcesId, bound: Vec<Window>) {
        self.lock().release(id, bound);
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if !self.is_ours() {
            std::mem::forget(Arc::clone(&self.control));
        }
    }
}

struct VerbsConnector {
    controller: Controller,
    fd: Option<Arc<OwnedFd>>,
    wake: Box<dyn Fn() + Send + Sync>,
    /// Kept outside the lock, since it may hold a `Nic`, whose drop takes the lock.
    events: Vec<Setup>,
}

impl VerbsConnector {
    fn locked<T>(&mut self, work: impl FnOnce(&mut Control) -> T) -> T {
        let mut control = self.controller.lock();
        let result = work(&mut control);
        control.take_events(&mut self.events);
        result
    }

    /// For calls that may leave events or a deadline for the next poll.
    fn then_poll<T>(&mut self, work: impl FnOnce(&mut Control) -> T) -> T {
        let result = self.locked(work);
        (self.wake)();
        result
    }
}

impl Connector for VerbsConnector {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd)
    }

    fn listen(&mut self, ticket: Ticket, target: &Target, config: &Config) -> Result<Target> {
        self.locked(|control| control.listen(ticket, target, config))
    }

    fn dial(
        &mut self,
        ticket: Ticket,
        target: &Target,
        _: Option<&str>,
        route: Route,
        client: &Arc<ClientParams>,
    ) -> Result<()> {
        self.locked(|control| control.dial(ticket, target, route, client))
    }

    fn accept(&mut self, conn_request: Ticket, client: &Arc<ClientParams>) -> Result<()> {
        self.then_poll(|control| control.accept(conn_request, client))
    }

    fn refuse(&mut self, conn_request: Ticket, why: Refusal) {
        self.then_poll(|control| control.forget(conn_request, why));
    }

    fn forget(&mut self, ticket: Ticket) {
        self.then_poll(|control| control.forget(ticket, Refusal::Failed));
    }

    fn poll(&mut self, now: u64, events: &mut Vec<Setup>) -> Option<u64> {
        let again = self.locked(|control| control.poll(now));
        events.append(&mut self.events);
        again
    }

    fn add_memory(&mut self, client: &Arc<ClientParams>, id: MemoryId, memory: &Arc<Mapping>) {
        self.locked(|control| control.add_memory(client.id, id, memory));
    }

    fn remove_memory(&mut self, client: u64, id: MemoryId) {
        self.locked(|control| control.remove_memory(client, id));
    }

    fn remove_client(&mut self, client: u64) {
        self.then_poll(|control| control.remove_client(client));
    }
}

impl Drop for VerbsConnector {
    fn drop(&mut self) {
        if self.controller.is_ours() {
            self.controller.lock().stop_admitting();
        }
    }
}
