//! The guest's side of `scripts/checks/flush-guest`.

use crate::support::{Expect, Net, Side};
use crate::{guest, setup_for};
use std::fs::{self, File};
use std::path::Path;
use verbring::{Flush, Op, Region, Rights};

/// Writes the file `source` to each of the others, flushes them, and cuts the power.
pub fn lose_power(folder: &Path) {
    assert!(guest::is_guest(), "this is not a guest");
    let source = fs::read(folder.join("source")).unwrap();
    let run = |link, case: &dyn Fn(&Net)| Net::run(setup_for(link), case);
    run("rdma", &|rdma| {
        run("shm", &|shm| {
            run("tcp", &|tcp| {
                let written = [("visible", rdma), ("rdma", rdma), ("shm", shm), ("tcp", tcp)].map(
                    |(name, net)| {
                        let (a, b) = net.pair();
                        let memory = b.add_file(
                            &File::options()
                                .read(true)
                                .write(true)
                                .open(folder.join(name))
                                .unwrap(),
                        );
                        let all = memory.slice(0, memory.size()).unwrap();
                        let region =
                            b.announce(&a, Op::expose_memory(b.connection, all, Rights::WRITE));
                        (a, region)
                    },
                );
                let flush = |(a, region): &(Side<'_>, Region), how| {
                    let body = a.client.pool().copy(&source).unwrap();
                    a.push(Op::write(a.connection, region.handle(), 0, body));
                    a.submit(Op::flush(a.connection, region.handle(), 0, source.len() as u64, how))
                };
                let [visible, persistent @ ..] = &written;
                visible.0.finish(flush(visible, Flush::Visible)).done();
                assert!(
                    fs::read(folder.join("visible")).unwrap() == source,
                    "the write is not visible"
                );
                // All at once and last, so that a flush which answers before it is durable has no time left.
                for (file, flush) in persistent
                    .iter()
                    .zip(persistent.each_ref().map(|it| flush(it, Flush::Persistent)))
                {
                    file.0.finish(flush).done();
                }
                // SAFETY: it takes no pointer. Unlike the `poweroff` command, it syncs nothing.
                unsafe { libc::reboot(libc::RB_POWER_OFF) };
            })
        })
    });
}
