//! A reactor that polls while the control thread is inside `ibv_destroy_qp`. A `World` cannot
//! show that, since it runs the two in turns.

use super::rig::Rig;
use crate::config::Config;
use crate::link::verbs::sim::{Fabric, Profile, Verbs};
use crate::link::verbs::{connector_over, lock};
use crate::wire::MAX_FRAME;
use std::sync::{Arc, Mutex, mpsc};

#[test]
fn a_poll_during_the_end_of_one_connection_spares_the_others() {
    for &profile in Profile::ALL {
        let fabric = Arc::new(Mutex::new(Fabric::new(None)));
        let addresses = [0, 1].map(|host| {
            lock(&fabric).add_host();
            lock(&fabric).add_device(host, profile)
        });
        let connectors = [0, 1].map(|host| connector_over(Box::new(Verbs::open(&fabric, host))));
        let config = Config { shared_receive_queue: false, ..Config::default() };
        let (mut rig, devices) =
            (Rig::over(connectors, addresses[1], &config), Arc::clone(&fabric));
        rig.pass_time = Box::new(move |now| lock(&devices).run_until(now));
        rig.connect(2).unwrap();

        // Up to where the reactor has asked for the queue pair to be destroyed.
        rig.server.close(0);
        rig.server.turn(0);
        let (mut nic, mut links) = (rig.server.nic.take(), std::mem::take(&mut rig.server.links));
        let (sender, receiver) = mpsc::channel();
        lock(&fabric).during_next_destroy = Some(Box::new(move || {
            nic.as_mut().unwrap().poll(&mut links);
            sender.send((nic, links)).unwrap();
        }));
        rig.server.turn(0);
        (rig.server.nic, rig.server.links) = receiver.try_recv().expect("the pair was destroyed");

        rig.until(|rig| rig.server.link(0).closed);
        assert_eq!(lock(&fabric).take_broken_rule(), None, "{profile:?}");
        rig.flood(1, &[80, MAX_FRAME]);
    }
}
