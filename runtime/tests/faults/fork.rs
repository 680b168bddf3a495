//! A forked child shares its parent's sockets and verbs objects, and must do them no harm.

use crate::guest::noticed_within;
use crate::peer::{Line, Peer, default_timers};
use crate::support::{Expect, Net};
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use std::time::Instant;
use verbring::ErrorKind;

pub fn forking_and_executing_disturb_nothing(net: &Net) {
    let mut server = Peer::server(net, |_| ());
    let mut client = Peer::loader(net, &server.address, |_| ());
    for _ in 0..3 {
        for peer in [&mut server, &mut client] {
            peer.command(b'f').expect("the node survives its fork");
        }
        let report = client.progress(30);
        assert_eq!((report.failures, report.lost + report.closed), (0, 0));
    }
    // The listener is still there, too.
    Line::open(&net.end(), &server.address).close();
    [client, server].into_iter().for_each(Peer::finish);
}

/// The kernel says nothing while the child has the fds, so this falls to the keepalive.
pub fn a_surviving_child_does_not_hide_a_death(net: &Net) {
    set_child_subreaper(Some(getpid())).unwrap();
    let (mut peer, end) = (Peer::server(net, default_timers), net.end_with(default_timers));
    let ended = Line::open(&end, &peer.address).await_end();
    peer.command(b'o').expect("the node survives its fork");
    let killed = Instant::now();
    peer.kill();
    assert_eq!(end.finish(ended).disconnected().kind(), ErrorKind::PeerLost);
    noticed_within(5, killed);
    // That closes the orphan's input, and what it holds is gone once it is reaped.
    drop(peer);
    wait(WaitOptions::empty()).expect("the orphan is this process's child");
}
