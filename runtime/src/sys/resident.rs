//! Claimed memory that has been touched since. The cgroup shows it, so its claim would count it twice.

use super::inheritance::between_forks;
use super::lock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The pages that one call asks about.
const STEP: usize = 4096;

/// Addresses, and how many of their bytes are claimed.
type Areas = BTreeMap<u64, (Range<usize>, usize)>;

static AREAS: Mutex<Areas> = Mutex::new(BTreeMap::new());
/// `Relaxed`: it only has to give different numbers.
static NEXT: AtomicU64 = AtomicU64::new(0);

/// Memory that [`claimed_and_resident`] looks at while this lives.
#[derive(Debug)]
pub(super) struct ClaimedArea(u64);

impl ClaimedArea {
    pub(super) fn new(addresses: Range<usize>, claimed: usize) -> Self {
        let key = NEXT.fetch_add(1, Relaxed);
        with_areas(|areas| areas.insert(key, (addresses, claimed)));
        Self(key)
    }
}

impl Drop for ClaimedArea {
    fn drop(&mut self) {
        with_areas(|areas| {
            areas.remove(&self.0);
            // An emptied tree keeps its root, which a leak checker would report.
            if areas.is_empty() {
                *areas = Areas::new();
            }
        });
    }
}

/// Between forks, so that no child finds the lock taken.
fn with_areas<T>(work: impl FnOnce(&mut Areas) -> T) -> T {
    between_forks(|| work(&mut lock(&AREAS)))
}

/// In bytes, for the whole process.
pub(super) fn claimed_and_resident() -> usize {
    let areas = with_areas(|areas| Vec::from_iter(areas.values().cloned()));
    areas.into_iter().map(|(addresses, claimed)| claimed.saturating_sub(holes(addresses))).sum()
}

/// The bytes of the pages that are not resident. Any that were unmapped meanwhile count too.
fn holes(addresses: Range<usize>) -> usize {
    let page = rustix::param::page_size();
    let holes_from = |start: usize| {
        let (count, mut flags) = ((addresses.end - start).div_ceil(page).min(STEP), [0; STEP]);
        let start = std::ptr::without_provenance_mut(start);
        // SAFETY: the kernel writes at most one flag for each page, and touches none of the pages.
        unsafe { libc::mincore(start, count * page, flags.as_mut_ptr()) };
        flags[..count].iter().filter(|&flag| flag & 1 == 0).count() * page
    };
    (addresses.start / page * page..addresses.end).step_by(STEP * page).map(holes_from).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_are_the_pages_that_nobody_has_touched() {
        let (len, touched) = (40 << 20, 12 << 20..20 << 20);
        let mut pages = memmap2::MmapMut::map_anon(len).unwrap();
        // Huge pages would make the neighbours resident too. A kernel that has none refuses.
        _ = pages.advise(memmap2::Advice::NoHugePage);
        let addresses = pages.as_ptr().addr()..pages.as_ptr().addr() + len;
        assert_eq!(holes(addresses.clone()), len);
        pages[touched.clone()].fill(1);
        assert_eq!(holes(addresses), len - touched.len());
    }
}
