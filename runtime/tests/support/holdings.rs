//! What the whole process holds.

use super::PATIENCE;
use std::time::{Duration, Instant};
use std::{fs, thread};

#[derive(Debug, PartialEq)]
pub struct Holdings {
    pub fds: usize,
    threads: usize,
    shared_mappings: usize,
}

impl Holdings {
    pub fn now() -> Self {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared_mappings = maps.matches("/memfd:").count();
        Self {
            fds: count("/proc/self/fd") - kept_by_librdmacm(),
            threads: count("/proc/self/task"),
            shared_mappings,
        }
    }

    /// Threads take a moment to leave the kernel's list after they are joined.
    #[track_caller]
    pub fn await_return(&self) {
        let started = Instant::now();
        let is_back = |now: Self| {
            now.threads <= self.threads && Self { threads: self.threads, ..now } == *self
        };
        while !is_back(Self::now()) {
            assert!(started.elapsed() < PATIENCE, "{self:?} became {:?}", Self::now());
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// It opens a device once, with its event fd, and keeps both for the life of the process.
fn kept_by_librdmacm() -> usize {
    let fds = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let names: Vec<_> = fds.filter_map(|fd| fs::read_link(fd.path()).ok()).collect();
    let is_open = |part: &&str| names.iter().any(|name| name.to_string_lossy().contains(part));
    ["infiniband/uverbs", "infinibandevent"].into_iter().filter(is_open).count()
}
