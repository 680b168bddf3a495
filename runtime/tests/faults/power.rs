//! The guest's side of `scripts/checks/flush-guest`.

use crate::support::{Expect, Net};
use crate::{guest, setup_for};
use std::fs::{self, File};
use std::path::Path;
use verbring::{Flush, Op, Rights};

/// Writes the file `source` to each of the others, flushes them, and cuts the power.
pub fn lose_power(folder: &Path) {
    assert!(guest::is_guest(), "this is not a guest");
    let source = fs::read(folder.join("source")).unwrap();
    let files = ["rdma", "shm", "tcp"].map(|link| (link, link, Flush::Persistent));
    for (name, link, how) in files.into_iter().chain([("visible", "rdma", Flush::Visible)]) {
        Net::run(setup_for(link), |net| {
            let (a, b) = net.pair();
            let memory = b
                .add_file(&File::options().read(true).write(true).open(folder.join(name)).unwrap());
            let all = memory.slice(0, memory.size()).unwrap();
            let region = b.announce(&a, Op::expose_memory(b.connection, all, Rights::WRITE));
            let write = a.push(Op::write(
                a.connection,
                region.handle(),
                0,
                a.client.pool().copy(&source).unwrap(),
            ));
            a.run(Op::flush(a.connection, region.handle(), 0, source.len() as u64, how)).done();
            a.finish(write).done();
            assert!(fs::read(folder.join(name)).unwrap() == source, "the write is not visible");
            if how == Flush::Visible {
                // SAFETY: it takes no pointer. Unlike the `poweroff` command, it syncs nothing.
                unsafe { libc::reboot(libc::RB_POWER_OFF) };
            }
        });
    }
}
