//! The verbs link on the strict simulated NIC: known ways to fail, one by one, and at random.

#[path = "../support/mod.rs"]
mod support;

mod added;
mod addresses;
mod bulk_turns;
mod devices;
mod forwarding;
mod gathering;
mod paths;
mod peers;
mod queues;
mod quirks;
mod random;
mod setting_up;
mod settings;
mod slow_links;
mod teardown;

use std::time::Duration;
use support::{Bytes, Expect, Link, Net, Place, Setup, Side, Ticket};
use verbring::sim::{Profile, World};
use verbring::{Error, Event};

const SECOND: Duration = Duration::from_secs(1);

/// Runs a case with two seeds, on hosts of that profile.
fn on(profile: Profile, case: impl Fn(&Net)) {
    for seed in 0..2 {
        println!("{profile:?}, seed {seed}");
        Net::run(Setup::new(Link::Sim(profile), Place::Context), |net| {
            *net.world() = World::new(seed);
            case(net);
        });
    }
}

/// Every kind of device. The others differ from these only in what `quirks` tests.
fn on_every_profile(case: impl Fn(&Net)) {
    [Profile::Mlx5, Profile::Iwarp, Profile::Minimal].into_iter().for_each(|it| on(it, &case));
}

impl Side<'_> {
    /// Starts `count` calls, of which the n-th carries `Bytes::new(len, n)`.
    fn start_calls(&self, count: usize, len: usize) -> Vec<Ticket> {
        let call = |nth: usize| {
            self.submit(self.call().header(&nth.to_le_bytes()).body(self.buf(Bytes::new(len, nth))))
        };
        (0..count).map(call).collect()
    }

    /// Answers calls of [`Self::start_calls`] with the same bytes.
    fn echo(&self, count: usize, len: usize) {
        for _ in 0..count {
            let call = self.receive();
            let nth = usize::from_le_bytes(*call.header.first_chunk().unwrap());
            let bytes = Bytes::new(len, nth);
            self.answer(call.carrying(bytes).request(), bytes);
        }
    }

    fn check_echoes(&self, calls: Vec<Ticket>, len: usize) {
        for (nth, call) in calls.into_iter().enumerate() {
            self.finish(call).reply(len).carrying(Bytes::new(len, nth));
        }
    }

    /// Skips what had arrived, and returns why the connection ended.
    fn await_loss(&self) -> Error {
        loop {
            if let Ok(Event::Disconnected(why)) = self.receive().result {
                return why;
            }
        }
    }
}
