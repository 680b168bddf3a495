//! Reading the memory limit of this process's cgroup, version 1 or 2.

use std::fs;
use std::path::{Path, PathBuf};

/// Version 1 writes "no limit" as a huge number.
const UNLIMITED: usize = 1 << 62;

/// A cgroup's limit on memory; see [`memory_limit`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryLimit {
    /// The limit, in bytes.
    pub limit: usize,
    /// The bytes that are unused, or hold only caches that the kernel can drop.
    pub room: usize,
    /// The file that sets it.
    pub file: PathBuf,
}

struct Version {
    limit: &'static str,
    usage: &'static str,
    /// In `memory.stat`.
    caches: &'static [&'static str],
}

const V1: Version = Version {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    caches: &["total_active_file", "total_inactive_file"],
};
const V2: Version = Version {
    limit: "memory.max",
    usage: "memory.current",
    caches: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// Of this process's cgroup and the ancestors that it can see, the limit that leaves the least
/// room. `None` if there is no limit.
pub fn memory_limit() -> Option<MemoryLimit> {
    tightest(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn tightest(cgroups: &str, mounts: &str) -> Option<MemoryLimit> {
    let limits = mounts.lines().filter_map(|mount| place_under(mount, cgroups));
    let limits = limits.flat_map(|(version, top, own)| {
        own.ancestors().filter_map(|level| version.read(&top.join(level))).collect::<Vec<_>>()
    });
    limits.min_by_key(|limit| limit.room)
}

/// For a mount that has the memory controller: where it is, and this process's cgroup below that.
fn place_under(mount: &str, cgroups: &str) -> Option<(Version, PathBuf, PathBuf)> {
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let (place, system) = mount.split_once(" - ")?;
    let (version, is_v1) = match system.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => (V2, false),
        ["cgroup", _, options] if has_memory(options) => (V1, true),
        _ => return None,
    };
    let mut paths = place.split(' ').skip(3).map(unescape);
    let (root, top) = (paths.next()?, paths.next()?);
    let mut entries = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, own) =
        entries.find(|(list, _)| if is_v1 { has_memory(list) } else { list.is_empty() })?;
    Some((version, top, Path::new(own).strip_prefix(root).ok()?.into()))
}

/// systemd's names often have backslashes.
fn unescape(field: &str) -> PathBuf {
    field.replace(r"\040", " ").replace(r"\134", r"\").into()
}

impl Version {
    fn read(&self, cgroup: &Path) -> Option<MemoryLimit> {
        let number = |name| read(cgroup.join(name)).trim().parse::<usize>().ok();
        let limit = number(self.limit).filter(|&limit| limit < UNLIMITED)?;
        let stat = read(cgroup.join("memory.stat"));
        let counts = stat.lines().filter_map(|line| line.split_once(' '));
        let caches = counts.filter(|(name, _)| self.caches.contains(name));
        let caches: usize = caches.filter_map(|(_, bytes)| bytes.parse::<usize>().ok()).sum();
        let used = number(self.usage)?.saturating_sub(caches);
        Some(MemoryLimit { limit, room: limit.saturating_sub(used), file: cgroup.join(self.limit) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let top = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = top.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        top
    }

    #[test]
    fn the_fullest_ancestor_counts_and_its_caches_do_not() {
        let top = tree(&[
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "file 500\nshmem 350\ninactive_file 100\nactive_file 50\n"),
            ("pod/app/memory.max", "600\n"),
            ("pod/app/memory.current", "100\n"),
            ("pod/app/worker/memory.max", "max\n"),
        ]);
        let mounts = format!("30 20 0:26 / {} rw shared:4 - cgroup2 none rw", top.path().display());
        let file = top.path().join("pod/memory.max");
        let expected = MemoryLimit { limit: 1000, room: 250, file };
        assert_eq!(tightest("0::/pod/app/worker\n", &mounts), Some(expected));
        assert_eq!(tightest("0::/other\n", &mounts), None);
    }

    #[test]
    fn a_container_on_version_1_has_its_cgroup_mounted_as_the_top() {
        let top = tree(&[
            ("memory.limit_in_bytes", "1000\n"),
            ("memory.usage_in_bytes", "700\n"),
            ("memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"),
            ("job/memory.limit_in_bytes", "9223372036854771712\n"),
        ]);
        let place = top.path().display();
        let mounts = format!(r"31 20 0:27 /a\134x2db {place} ro - cgroup cgroup rw,memory");
        let found = tightest("5:cpuset:/\n4:memory:/a\\x2db/job\n0::/\n", &mounts).unwrap();
        assert_eq!((found.limit, found.room), (1000, 500));
    }
}
