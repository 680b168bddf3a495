//! What it takes to connect, and to connect again.

use super::resources::{Env, Resources};
use crate::control::Request;
use crate::layout::Header;
use crate::link::address::Address;
use crate::protocol::ConnIndex;
use std::sync::Arc;

/// The waits before connecting again double from the first to the last, each cut by up to half
/// so that a server's clients do not all return at once.
const FIRST_BACK_OFF: u64 = 10_000_000;
const LAST_BACK_OFF: u64 = 1_000_000_000;

pub(super) struct Dial {
    /// Starting with the one to try first.
    addresses: Vec<Address>,
    pub header: Header,
    /// The control plane's name for the present attempt. Its low bits are the connection's index.
    pub key: u64,
    /// Attempts since it was last open.
    pub failures: u32,
}

impl Dial {
    pub(super) fn new(addresses: Vec<Address>, header: Header) -> Self {
        Self { addresses, header, key: 0, failures: 0 }
    }

    pub(super) fn start(&mut self, res: &mut Resources, env: &Env, conn: ConnIndex) {
        self.key = res.state.next_serial() << 16 | u64::from(conn);
        res.member.count_dial();
        let (member, addresses) = (Arc::clone(&res.member), self.addresses.clone());
        env.control.send(Request::Dial { member, key: self.key, addresses });
    }

    pub(super) fn cancel(&self, res: &Resources, env: &Env) {
        env.control.send(Request::CancelDial { member: res.member.params.id, key: self.key });
    }

    /// Should the address at `place` be lost, the next attempt starts with the one after it.
    pub(super) fn succeeded(&mut self, place: usize) {
        self.addresses.rotate_left(place + 1);
    }

    /// Returns when to try again.
    pub(super) fn back_off(&mut self, res: &mut Resources, env: &Env) -> u64 {
        let scatter = res.state.next_serial().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        // A simulation has to replay, and serial numbers start at random.
        let scatter = if env.clock.virtual_time.is_some() { 0 } else { scatter };
        let wait = (FIRST_BACK_OFF << self.failures.min(16)).min(LAST_BACK_OFF);
        self.failures += 1;
        env.clock.now() + wait - scatter % (wait / 2)
    }
}
