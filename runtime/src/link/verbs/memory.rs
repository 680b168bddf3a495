//! Registering a client's own memory, so that large messages need no copy.

use super::device::{Capabilities, Domain, Provider, Region, Rights};
use crate::config::{Bulk, Config, RelaxedOrdering};
use crate::memory::{MAX_MEMORIES, Mapping, MemoryId, POOL};
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

/// How the data path names one registered mapping.
#[derive(Clone, Copy)]
pub(super) struct MemoryKeys {
    /// What windows are bound to.
    pub region: Region,
    pub source_key: u32,
    /// `None` if the device may not write it.
    pub sink_key: Option<u32>,
    pub takes_windows: bool,
}

/// Beside a region's keys.
const IS_SINK: u8 = 1;
const TAKES_WINDOWS: u8 = 2;

/// Written by the control thread, and read by the reactor without a lock. An entry that is set changes
/// only while no operation uses its memory.
pub(super) struct Keys {
    /// A region, or 0, its two local keys, and what it allows.
    entries: [(AtomicUsize, AtomicU64, AtomicU8); MAX_MEMORIES],
    pool_key: OnceLock<u32>,
}

impl Keys {
    #[inline]
    pub(super) fn get(&self, memory: MemoryId) -> Option<MemoryKeys> {
        let (region, keys, allows) = self.entries.get(usize::from(memory))?;
        // Acquire: the keys were written before the region.
        let region = Region(region.load(Ordering::Acquire));
        // Relaxed: ordered by the load above.
        let (keys, allows) = (keys.load(Ordering::Relaxed), allows.load(Ordering::Relaxed));
        (region.0 != 0).then_some(MemoryKeys {
            region,
            source_key: keys as u32,
            sink_key: (allows & IS_SINK != 0).then_some((keys >> 32) as u32),
            takes_windows: allows & TAKES_WINDOWS != 0,
        })
    }

    /// The key that reads the whole pool, where the client has asked for one.
    #[inline]
    pub(super) fn pool_key(&self) -> Option<u32> {
        self.pool_key.get().copied()
    }

    fn set(&self, memory: MemoryId, to: MemoryKeys) {
        let (region, keys, allows) = &self.entries[usize::from(memory)];
        let is_sink = if to.sink_key.is_some() { IS_SINK } else { 0 };
        // Relaxed: published by the store below.
        allows.store(is_sink | if to.takes_windows { TAKES_WINDOWS } else { 0 }, Ordering::Relaxed);
        keys.store(
            u64::from(to.sink_key.unwrap_or(0)) << 32 | u64::from(to.source_key),
            Ordering::Relaxed,
        );
        // Release: whoever sees the region sees its keys.
        region.store(to.region.0, Ordering::Release);
    }
}

/// One client's mappings in one protection domain.
pub(super) struct Memories {
    pub keys: Arc<Keys>,
    domain: Domain,
    bulk: Bulk,
    relaxed_ordering: RelaxedOrdering,
    iwarp: bool,
    has_windows: bool,
    /// With the bytes that they lock.
    regions: BTreeMap<MemoryId, (Vec<Region>, usize)>,
    /// What is left of a memlock limit for the link buffers, without which there are no more connections.
    for_links: usize,
    /// Whether the memlock limit has refused the pool.
    pub pool_awaits_room: bool,
}

impl Memories {
    pub(super) fn new(
        domain: Domain,
        config: &Config,
        device: &Capabilities,
        for_links: usize,
    ) -> Self {
        let entries = std::array::from_fn(|_| Default::default());
        Self {
            keys: Arc::new(Keys { entries, pool_key: OnceLock::new() }),
            domain,
            bulk: config.bulk,
            relaxed_ordering: config.relaxed_ordering,
            iwarp: device.iwarp,
            has_windows: device.max_windows > 0,
            regions: BTreeMap::new(),
            for_links,
            pool_awaits_room: false,
        }
    }

    /// An iWARP READ shows the peer a key that writes its sink, so it is for trusted fabrics.
    /// Without READs, memory is registered only to be sent from.
    pub(super) fn allow_rdma(&self) -> bool {
        self.bulk == Bulk::PoolKey || self.bulk == Bulk::Auto && !self.iwarp
    }

    pub(super) fn moves_pool_by_rdma(&self) -> bool {
        self.allow_rdma() && self.keys.get(POOL).is_some()
    }

    pub(super) fn moves_any_by_rdma(&self) -> bool {
        self.allow_rdma() && !self.regions.is_empty()
    }

    /// For memory whose bytes are looked at only after a completion, which orders them all.
    pub(super) fn sink_rights(&self) -> Rights {
        let relaxed_ordering = self.relaxed_ordering != RelaxedOrdering::Off;
        Rights { local_write: true, relaxed_ordering, ..Rights::default() }
    }

    pub(super) fn locked_bytes(&self) -> usize {
        self.regions.values().map(|(_, bytes)| bytes).sum()
    }

    /// What the memlock limit has to be for this memory too.
    pub(super) fn need_with(&self, memory: &Mapping) -> usize {
        let times =
            if self.iwarp && self.allow_rdma() && !memory.backing.is_read_only { 2 } else { 1 };
        self.for_links + self.locked_bytes() + times * memory.len()
    }

    pub(super) fn add(
        &mut self,
        provider: &mut dyn Provider,
        id: MemoryId,
        memory: &Arc<Mapping>,
    ) -> io::Result<()> {
        if self.bulk == Bulk::Fragments || !memory.backing.can_be_pinned() {
            return Ok(());
        }
        let is_over = |limit| self.need_with(memory) as u64 > limit;
        // A dmabuf's pages are its exporter's to pin.
        if memory.dmabuf().is_none() && provider.memlock_limit().is_some_and(is_over) {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let remote_read = self.bulk == Bulk::PoolKey && id == POOL;
        let is_sink = !memory.backing.is_read_only;
        let as_sink = if is_sink { self.sink_rights() } else { Rights::default() };
        // The kernel pins memory for writing if windows may be bound to it, and allows none on a dmabuf.
        let bind_windows =
            self.has_windows && self.allow_rdma() && is_sink && memory.dmabuf().is_none();
        // A peer's WRITEs come through windows, and no completion on this side orders them.
        let is_strict = bind_windows && self.relaxed_ordering == RelaxedOrdering::Auto;
        let relaxed_ordering = as_sink.relaxed_ordering && !is_strict;
        let rights = Rights { remote_read, bind_windows, relaxed_ordering, ..as_sink };
        let main = provider.register(self.domain, memory, rights)?;
        let second = if self.iwarp && self.allow_rdma() && is_sink {
            // A region of its own, so that the key which is offered cannot write.
            let sink =
                provider.register(self.domain, memory, Rights { remote_write: true, ..as_sink });
            Some(sink.inspect_err(|_| provider.deregister(main.region))?)
        } else if is_strict && id == POOL && provider.memlock_limit().is_none() {
            // So that READs land relaxed all the same. A limit would be charged for it again.
            provider.register(self.domain, memory, as_sink).ok()
        } else {
            None
        };
        let regions = Vec::from_iter([main].iter().chain(&second).map(|it| it.region));
        let locked = if memory.dmabuf().is_some() { 0 } else { regions.len() * memory.len() };
        let sink = second.unwrap_or(main);
        if remote_read {
            _ = self.keys.pool_key.set(main.remote_key);
        }
        self.regions.insert(id, (regions, locked));
        self.keys.set(
            id,
            MemoryKeys {
                region: main.region,
                source_key: main.local_key,
                sink_key: is_sink.then_some(sink.local_key),
                takes_windows: bind_windows,
            },
        );
        Ok(())
    }

    /// For a new connection: whatever took the locked memory may have gone. Returns whether it had. Open
    /// connections have told their peers to offer nothing, so no transfer of theirs changes its way.
    pub(super) fn retry_pool(&mut self, provider: &mut dyn Provider, pool: &Arc<Mapping>) -> bool {
        if !self.pool_awaits_room {
            return false;
        }
        let added = self.add(provider, POOL, pool);
        self.pool_awaits_room = added.as_ref().is_err_and(is_memlock);
        added.is_ok()
    }

    pub(super) fn remove(&mut self, provider: &mut dyn Provider, id: MemoryId) {
        let Some((regions, _)) = self.regions.remove(&id) else { return };
        self.keys.set(
            id,
            MemoryKeys { region: Region(0), source_key: 0, sink_key: None, takes_windows: false },
        );
        regions.into_iter().for_each(|region| provider.deregister(region));
    }

    pub(super) fn remove_all(&mut self, provider: &mut dyn Provider) {
        while let Some(&id) = self.regions.keys().next() {
            self.remove(provider, id);
        }
    }
}

/// Says why `need` bytes could not be registered, and what to do about it.
pub(super) fn explain(provider: &dyn Provider, need: usize, cause: &io::Error) -> String {
    let need = need.div_ceil(1024);
    match provider.memlock_limit().filter(|_| is_memlock(cause)) {
        Some(limit) => format!(
            "{need} KiB must be locked for this client, but the memlock limit is {} KiB for the whole process; \
             raise it with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or Docker's \
             --ulimit memlock=-1",
            limit / 1024
        ),
        None => format!("the device would not register {need} KiB ({cause}); see `dmesg`"),
    }
}

/// A limit of 0 gives `EPERM`.
pub(super) fn is_memlock(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))
}
