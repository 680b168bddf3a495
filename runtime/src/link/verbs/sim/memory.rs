//! Protection domains, regions, windows, and the checks on every key.

use super::fabric::{Fabric, Failure, Owner, Verdict};
use super::fault::DeviceCall;
use crate::link::verbs::device::{Domain, Local, Qp, Region, Registration, Rights, Window};
use crate::memory::{Mapping, Span};
use crate::wire::{Access, Remote};
use std::sync::Arc;

/// A key is a handle, this bit, and eight bits that tell one use of the handle from the next.
const WINDOW_KEY: u32 = 1 << 8;
const HANDLE_SHIFT: u32 = 9;

pub(super) struct RegionState {
    pub owner: Owner,
    pub memory: Arc<Mapping>,
    domain: Domain,
    pub rights: Rights,
    /// The remote key differs in its lowest bit.
    local_key: u32,
}

pub(super) struct WindowState {
    pub owner: Owner,
    pub binding: Option<Binding>,
    domain: Domain,
}

#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub qp: Qp,
    pub region: Region,
    pub range: Remote,
    pub access: Access,
}

impl RegionState {
    /// The span is good for as long as the fabric stays locked.
    fn span(&self, address: u64, len: u32) -> Verdict<Span> {
        // SAFETY: the region holds the mapping, and callers use the span before they unlock.
        let all = unsafe { self.memory.span(Span::PRIVATE) };
        let offset = address.wrapping_sub(all.as_ptr() as u64) as usize;
        let outside = || Failure::Broken(format!("{len} bytes reach outside their region"));
        all.get(offset, len as usize).ok_or_else(outside)
    }
}

fn handle_of(key: u32) -> usize {
    (key >> HANDLE_SHIFT) as usize
}

impl Fabric {
    pub(super) fn create_domain(&mut self, owner: Owner) -> Verdict<Domain> {
        self.attempt(owner, DeviceCall::CreateDomain)?;
        Ok(Domain(self.domains.insert(owner)))
    }

    pub(super) fn destroy_domain(&mut self, domain: Domain) -> Verdict {
        let is_used = self.regions.any(|region| region.domain == domain)
            || self.windows.any(|window| window.domain == domain)
            || self.srqs.any(|srq| srq.domain == domain)
            || self.qps.any(|qp| qp.shape.domain == domain);
        rule!(!is_used, "a protection domain was destroyed while in use");
        self.domains.remove(domain.0).map(drop)
    }

    pub(super) fn register(
        &mut self,
        domain: Domain,
        memory: &Arc<Mapping>,
        rights: Rights,
    ) -> Verdict<Registration> {
        let owner = *self.domains.get(domain.0)?;
        rule!(rights.local_write || !rights.remote_write, "remote write needs local write");
        let pins_for_writing = rights.local_write || rights.bind_windows;
        rule!(memory.backing.can_be_pinned(), "a file on a disk was pinned");
        rule!(
            !(memory.backing.is_read_only && pins_for_writing),
            "read-only memory was pinned for writing"
        );
        if memory.dmabuf().is_some() {
            rule!(!rights.bind_windows, "a dmabuf was registered for windows");
            if !self.port(owner.device).profile.takes_dmabuf() {
                return Err(Failure::Errno(libc::EOPNOTSUPP));
            }
        }
        self.attempt(owner, DeviceCall::Register)?;
        if let Some(limit) = self.host_mut(owner.process).memlock {
            let own = self.regions.values().filter(|it| it.owner.process == owner.process);
            let locked: usize = own.map(|region| region.memory.len()).sum();
            if (locked + memory.len()) as u64 > limit {
                return Err(Failure::Errno(libc::ENOMEM));
            }
        }
        let memory = Arc::clone(memory);
        let handle =
            self.regions.insert(RegionState { owner, memory, domain, rights, local_key: 0 });
        let local_key = (handle as u32) << HANDLE_SHIFT | self.dice.below(256) as u32;
        self.regions.get_mut(handle)?.local_key = local_key;
        Ok(Registration { region: Region(handle), local_key, remote_key: local_key ^ 1 })
    }

    pub(super) fn deregister(&mut self, region: Region) -> Verdict {
        let is_bound = self.windows.any(|it| it.binding.is_some_and(|to| to.region == region));
        rule!(!is_bound, "a region was deregistered while a window was bound to it");
        self.regions.remove(region.0).map(drop)
    }

    pub(super) fn create_window(&mut self, domain: Domain) -> Verdict<(Window, u32)> {
        let owner = *self.domains.get(domain.0)?;
        if self.port(owner.device).capabilities.max_windows == 0 {
            return Err(Failure::Errno(libc::EOPNOTSUPP));
        }
        self.attempt(owner, DeviceCall::CreateWindow)?;
        let handle = self.windows.insert(WindowState { owner, domain, binding: None });
        let key = (handle as u32) << HANDLE_SHIFT | WINDOW_KEY | self.dice.below(256) as u32;
        Ok((Window(handle), key))
    }

    pub(super) fn bind(&mut self, window: Window, binding: Binding) -> Verdict {
        let Binding { qp, region, range, access } = binding;
        let (domain, region) = (self.qps.get(qp.0)?.shape.domain, self.regions.get(region.0)?);
        let is_own_key = range.key & WINDOW_KEY != 0 && handle_of(range.key) == window.0;
        let window = self.windows.get_mut(window.0)?;
        rule!(is_own_key, "a bind changed more than the low 8 bits of its window's key");
        rule!(window.domain == domain && region.domain == domain, "a bind crossed domains");
        rule!(window.binding.is_none(), "a window was bound again before it was invalidated");
        rule!(region.rights.bind_windows, "a window was bound to a region that forbids it");
        rule!(region.rights.local_write || !access.write, "a writable window needs local write");
        region.span(range.address, range.len)?;
        window.binding = Some(binding);
        Ok(())
    }

    pub(super) fn invalidate(&mut self, qp: Qp, key: u32) -> Verdict {
        self.binding(qp, key)?;
        self.windows.get_mut(handle_of(key))?.binding = None;
        Ok(())
    }

    fn binding(&self, qp: Qp, key: u32) -> Verdict<Binding> {
        let binding = self.windows.get(handle_of(key)).ok().and_then(|window| window.binding);
        binding.filter(|it| it.qp == qp && it.range.key == key).ok_or_else(|| {
            Failure::Broken(format!("no window is open to this queue pair under key {key:#x}"))
        })
    }

    fn region_under(&self, domain: Domain, local_key: u32) -> Verdict<&RegionState> {
        let region = self.regions.get(handle_of(local_key)).ok();
        region.filter(|it| it.local_key == local_key && it.domain == domain).ok_or_else(|| {
            Failure::Broken("a request named a key that its protection domain lacks".into())
        })
    }

    /// Notes that the device has written `len` bytes under a key that was checked.
    pub(super) fn count_landing(&mut self, key: u32, len: usize) -> Verdict {
        let window =
            (key & WINDOW_KEY != 0).then(|| self.windows.get(handle_of(key))).transpose()?;
        let binding = window.and_then(|window| window.binding);
        let region = self.regions.get(binding.map_or(handle_of(key), |it| it.region.0))?;
        let relaxed = if region.rights.relaxed_ordering { len as u64 } else { 0 };
        self.host_mut(region.owner.process).activity.relaxed_bytes += relaxed;
        Ok(())
    }

    /// Memory that a request of this side names, which must grant `needs`.
    pub(super) fn local(&self, domain: Domain, local: Local, needs: Rights) -> Verdict<Span> {
        let region = self.region_under(domain, local.key)?;
        let has = region.rights;
        rule!(has.local_write || !needs.local_write, "a sink is not locally writable");
        rule!(has.remote_write || !needs.remote_write, "an iWARP sink is not remotely writable");
        region.span(local.address, local.len)
    }

    /// Memory that the peer of `qp` names.
    pub(super) fn remote(&self, qp: Qp, remote: Remote, writes: bool) -> Verdict<Span> {
        let Remote { address, key, len } = remote;
        let (region, is_allowed) = if key & WINDOW_KEY == 0 {
            let region = self.region_under(self.qps.get(qp.0)?.shape.domain, key ^ 1)?;
            (region, if writes { region.rights.remote_write } else { region.rights.remote_read })
        } else {
            let Binding { region, range, access, .. } = self.binding(qp, key)?;
            let end = address.checked_sub(range.address).and_then(|at| at.checked_add(len.into()));
            rule!(end.is_some_and(|end| end <= range.len.into()), "an access left its window");
            (self.regions.get(region.0)?, if writes { access.write } else { access.read })
        };
        rule!(
            is_allowed,
            "a key does not allow a remote {}",
            if writes { "WRITE" } else { "READ" }
        );
        region.span(address, len)
    }
}
