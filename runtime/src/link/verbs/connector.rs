//! The verbs [`Connector`]: a lock around [`Control`], which a dropped `Nic` also takes.

use super::control::Control;
use super::device::Provider;
use super::lock;
use crate::error::Result;
use crate::link::setup::{Connector, Refusal, Setup, Target, Tenant, Ticket};
use crate::memory::{Mapping, MemoryId};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

/// The verbs link over any provider.
pub(crate) fn connector_over(provider: Box<dyn Provider>) -> Box<dyn Connector> {
    let (fd, wake) = (provider.fd(), provider.waker());
    let control = Arc::new_cyclic(|this| Mutex::new(Control::new(provider, this.clone())));
    Box::new(VerbsConnector {
        controller: Controller::new(&Arc::downgrade(&control)),
        fd,
        wake,
        news: Vec::new(),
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

    /// False in a forked child, which shares the parent's verbs objects and must leave them be.
    pub(super) fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Control> {
        lock(&self.control)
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
    news: Vec<Setup>,
}

impl VerbsConnector {
    fn locked<T>(&mut self, work: impl FnOnce(&mut Control) -> T) -> T {
        let mut control = self.controller.lock();
        let result = work(&mut control);
        control.take_news(&mut self.news);
        result
    }

    /// For calls that may leave news or a deadline for the next poll.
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

    fn listen(&mut self, ticket: Ticket, target: &Target) -> Result<Target> {
        self.locked(|control| control.listen(ticket, target))
    }

    fn dial(&mut self, ticket: Ticket, target: &Target, tenant: &Arc<Tenant>) -> Result<()> {
        self.locked(|control| control.dial(ticket, target, tenant))
    }

    fn accept(&mut self, knock: Ticket, tenant: &Arc<Tenant>) -> Result<()> {
        self.then_poll(|control| control.accept(knock, tenant))
    }

    fn refuse(&mut self, knock: Ticket, why: Refusal) {
        self.then_poll(|control| control.forget(knock, why));
    }

    fn forget(&mut self, ticket: Ticket) {
        self.then_poll(|control| control.forget(ticket, Refusal::Failed));
    }

    fn poll(&mut self, now: u64, news: &mut Vec<Setup>) -> Option<u64> {
        let again = self.locked(|control| control.poll(now));
        news.append(&mut self.news);
        again
    }

    fn add_memory(&mut self, tenant: &Arc<Tenant>, id: MemoryId, memory: &Arc<Mapping>) {
        self.locked(|control| control.add_memory(tenant.id, id, memory));
    }

    fn remove_memory(&mut self, tenant: u64, id: MemoryId) {
        self.locked(|control| control.remove_memory(tenant, id));
    }

    fn remove_tenant(&mut self, tenant: u64) {
        self.then_poll(|control| control.remove_tenant(tenant));
    }
}

impl Drop for VerbsConnector {
    fn drop(&mut self) {
        if self.controller.is_ours() {
            self.controller.lock().stop_admitting();
        }
    }
}
