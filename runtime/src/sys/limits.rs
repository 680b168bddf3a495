//! Limits that the kernel enforces by killing, or by failing an allocation, which aborts. Each is
//! checked beforehand, so that it is an error instead.

use super::cgroup::memory_limit;
use super::monotonic;
use super::resident::{ClaimedArea, claimed_and_resident};
use crate::error::{Error, ErrorKind, Result};
use rustix::process::{Resource, getrlimit};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const MIB: usize = 1 << 20;
/// What is left for small allocations, stacks and the kernel's own needs.
const MARGIN: usize = 6 * MIB;
/// Reading a cgroup costs about as much as a connection does, so small claims share one reading:
/// up to this many bytes, for this many nanoseconds.
const MAX_ALLOWANCE: usize = 2 * MIB;
const ALLOWANCE_LASTS: u64 = 1_000_000_000;
pub(crate) const SHRINK_POOL: &str = "lower `max_message`, `send_bytes`, `receive_bytes` or \
                                     `max_connections`, or turn `forwarding` off";

// `Relaxed`: they guard no data.
static CLAIMED: AtomicUsize = AtomicUsize::new(0);
static ALLOWANCE: AtomicUsize = AtomicUsize::new(0);
static ALLOWANCE_ENDS: AtomicU64 = AtomicU64::new(0);

/// Room in the cgroup for memory that may be touched, and that the cgroup does not show yet.
#[derive(Debug, Default)]
pub(crate) struct Claim {
    bytes: usize,
    areas: Vec<ClaimedArea>,
}

impl Claim {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::default());
        }
        let is_allowed = monotonic() < ALLOWANCE_ENDS.load(Relaxed)
            && ALLOWANCE.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok();
        if is_allowed {
            _ = CLAIMED.fetch_add(bytes, Relaxed)
        } else {
            claim_in_cgroup(bytes)?
        }
        Ok(Self { bytes, areas: Vec::new() })
    }

    /// Says where all of the bytes lie, or `len` of them, so that those which get touched count only once.
    pub(crate) fn lies_in(&mut self, start: *const u8, len: usize) {
        if self.bytes != 0 {
            self.areas
                .push(ClaimedArea::new(start.addr()..start.addr() + len, self.bytes.min(len)));
        }
    }

    /// The cgroup shows these now. Fails if others have taken the room for the rest meanwhile.
    pub(crate) fn touched(&mut self, bytes: usize) -> Result<()> {
        self.bytes -= bytes;
        CLAIMED.fetch_sub(bytes, Relaxed);
        if self.bytes == 0 { Ok(()) } else { claim_in_cgroup(0) }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.bytes, Relaxed);
    }
}

fn claim_in_cgroup(bytes: usize) -> Result<()> {
    // Finding what is resident takes a call for each area, so it is left until it matters.
    claim_beside(bytes, 0).or_else(|_| claim_beside(bytes, claimed_and_resident()))
}

/// `resident` bytes of the standing claims show in the cgroup.
fn claim_beside(bytes: usize, resident: usize) -> Result<()> {
    // A fuzzer would read it for nearly every input.
    let cgroup = if cfg!(fuzzing) { None } else { memory_limit() };
    let room = cgroup.as_ref().map_or(usize::MAX, |cgroup| cgroup.room);
    // Page tables and the index of a memfd's pages are charged too.
    let cost = |bytes: usize| bytes + bytes / 128;
    let room = room.saturating_add(cost(resident)).saturating_sub(MARGIN);
    let claim = |claimed: usize| Some(claimed + bytes).filter(|&all| cost(all) <= room);
    match (CLAIMED.fetch_update(Relaxed, Relaxed, claim), cgroup) {
        (Err(claimed), Some(cgroup)) => {
            ALLOWANCE.store(0, Relaxed);
            let detail = format!(
                "{} MiB more are needed, and the cgroup's memory limit of {} MiB leaves {}; raise \
                 {}, or {SHRINK_POOL}",
                cost(bytes).div_ceil(MIB).max(1),
                cgroup.limit / MIB,
                room.saturating_sub(cost(claimed)) / MIB,
                cgroup.file.display(),
            );
            Err(Error::new(ErrorKind::LimitReached, detail))
        }
        (Ok(claimed) | Err(claimed), _) => {
            ALLOWANCE.store((room - cost(claimed + bytes)).min(MAX_ALLOWANCE), Relaxed);
            ALLOWANCE_ENDS.store(monotonic() + ALLOWANCE_LASTS, Relaxed);
            Ok(())
        }
    }
}

/// A memfd is a file, and growing one past the limit raises SIGXFSZ.
pub(crate) fn check_file_size(len: usize) -> Result<()> {
    check_rlimit(Resource::Fsize, "file size (`ulimit -f`), which binds shared memory too,", || len)
}

/// Before mapping `len` bytes of a memfd.
pub(crate) fn check_address_space(len: usize) -> Result<()> {
    check_rlimit(Resource::As, "address space (`ulimit -v`)", || in_use(0) + len + MARGIN)
}

/// Before allocating `len` bytes on the heap, or for a stack.
pub(crate) fn check_heap(len: usize) -> Result<()> {
    check_address_space(len)?;
    check_rlimit(Resource::Data, "data (`ulimit -d`)", || in_use(5) + len + MARGIN)
}

fn check_rlimit(resource: Resource, what: &str, needed: impl FnOnce() -> usize) -> Result<()> {
    let Some(limit) = getrlimit(resource).current else { return Ok(()) };
    let needed = needed() as u64;
    if needed <= limit {
        return Ok(());
    }
    let (needed, limit) = (needed.div_ceil(1024), limit / 1024);
    let detail = format!(
        "{needed} KiB are needed, and the limit on {what} is {limit}; raise it, or {SHRINK_POOL}"
    );
    Err(Error::new(ErrorKind::LimitReached, detail))
}

/// A field of `statm`, in bytes.
fn in_use(field: usize) -> usize {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = statm.split(' ').nth(field).and_then(|pages| pages.parse().ok());
    pages.unwrap_or(0) * rustix::param::page_size()
}
