//! An shm peer can write the page by which a reactor finds its work.

use crate::peer::{Line, Peer};
use crate::support::{MOMENT, Net};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{TryRecvError, channel};

/// The page that the node passes to each of its peers.
fn hints_of(node: &Peer) -> File {
    let fds =
        fs::read_dir(format!("/proc/{}/fd", node.pid())).unwrap().map(|fd| fd.unwrap().path());
    let is_hints =
        |fd: &_| fs::read_link(fd).is_ok_and(|to| to.to_string_lossy().contains("verbring-hints"));
    File::options().write(true).open({ fds }.find(is_hints).unwrap()).unwrap()
}

/// Zeros hide every queue and the reactor's sleep; ones name queues that do not exist.
pub fn a_peer_that_scribbles_on_them_loses_nobody_a_message(net: &Net) {
    let (mut server, end) = (Peer::server(net, |_| ()), net.end());
    let (lines, hints) = ([(); 3].map(|()| Line::open(&end, &server.address)), hints_of(&server));
    for byte in [0, 0xff] {
        let (scribbling, stop) = channel::<()>();
        let (hints, page) = (hints.try_clone().unwrap(), vec![byte; 4096]);
        let scribbler = std::thread::spawn(move || {
            while stop.try_recv() == Err(TryRecvError::Empty) {
                hints.write_all_at(&page, 0).unwrap();
            }
        });
        for (line, len) in lines.iter().zip([64, 4096, 100_000]) {
            net.pass(MOMENT);
            line.echo(len, 0);
        }
        drop(scribbling);
        scribbler.join().unwrap();
    }
    lines.into_iter().for_each(Line::close);
    server.settle();
}
