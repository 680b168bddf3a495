//! What it takes to connect, and to connect again.

use super::resources::{Env, Resources};
use crate::control::{Manner, Request};
use crate::error::{Error, ErrorKind};
use crate::layout::Header;
use crate::link::address::Address;
use crate::protocol::ConnIndex;
use crate::sys::NEVER;
use std::sync::Arc;

/// The waits before connecting again double from the first to the last, each cut by up to half
/// so that a server's clients do not all return at once.
const FIRST_BACK_OFF: u64 = 10_000_000;
const LAST_BACK_OFF: u64 = 1_000_000_000;
/// A session that ends sooner counts as a failure, or a server that only hangs up would get no rest.
const SHORT_SESSION: u64 = 100_000_000;

pub(super) struct Dial {
    /// Starting with the one to try first.
    addresses: Vec<Address>,
    pub header: Header,
    pub manner: Manner,
    /// The control plane's name for the present attempt. Its low bits are the connection's index.
    pub key: u64,
    /// Attempts since it was last open.
    failures: u32,
    /// Whether the last attempt got as far as a link.
    has_linked: bool,
    /// When its session began, and the failures before that.
    opened: Option<(u64, u32)>,
    /// Until it first opens: the connect's own deadline, and why the last attempt failed.
    pub deadline: Option<u64>,
    last_failure: Option<Error>,
    /// Whether the application has been told that it can drop the address.
    pub has_released: bool,
}

impl Dial {
    pub(super) fn new(addresses: Vec<Address>, header: Header, manner: Manner) -> Self {
        Self {
            addresses,
            header,
            manner,
            key: 0,
            failures: 0,
            has_linked: false,
            opened: None,
            deadline: None,
            last_failure: None,
            has_released: false,
        }
    }

    pub(super) fn start(&mut self, res: &mut Resources, env: &Env, conn: ConnIndex) {
        self.key = res.state.next_serial() << 16 | u64::from(conn);
        res.member.count_dial();
        let (member, addresses) = (Arc::clone(&res.member), self.addresses.clone());
        env.control.send(Request::Dial { member, key: self.key, addresses, manner: self.manner });
    }

    pub(super) fn cancel(&self, res: &Resources, env: &Env) {
        env.control.send(Request::CancelDial { member: res.member.params.id, key: self.key });
    }

    /// In the order that they were written.
    pub(super) fn addresses(&self) -> Vec<Address> {
        let mut addresses = self.addresses.clone();
        addresses.sort_by_key(|address| address.rank);
        addresses
    }

    /// The rank of the address that last [succeeded](Self::succeeded).
    pub(super) fn reached(&self) -> usize {
        self.addresses.last().map_or(0, |address| address.rank)
    }

    /// Should the address at `place` be lost, the next attempt starts with the one after it.
    pub(super) fn succeeded(&mut self, place: usize) {
        self.addresses.rotate_left(place + 1);
        self.has_linked = true;
    }

    pub(super) fn note_failure(&mut self, error: Error, deadline: Option<u64>) {
        (self.last_failure, self.deadline) = (Some(error), deadline);
    }

    pub(super) fn note_success(&mut self) {
        (self.failures, self.deadline, self.last_failure) = (0, None, None);
    }

    /// As [`Self::note_success`], for a connection. A path has its own penalty for a short life.
    pub(super) fn note_session(&mut self, now: u64) {
        self.opened = Some((now, self.failures));
        self.note_success();
    }

    pub(super) fn timeout(&self) -> Error {
        self.last_failure.as_ref().map_or(ErrorKind::TimedOut.into(), |last| {
            Error::new(ErrorKind::TimedOut, format_args!("no connection by the deadline: {last}"))
        })
    }

    /// Returns when to try again, or else to give up.
    pub(super) fn back_off(&mut self, res: &mut Resources, env: &Env) -> u64 {
        let scatter = res.state.next_serial().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        // A simulation has to replay, and serial numbers start at random.
        let scatter = if env.clock.virtual_time.is_some() { 0 } else { scatter };
        let now = env.clock.now();
        if let Some((_, failures)) = self.opened.take().filter(|it| now < it.0 + SHORT_SESSION) {
            self.failures = failures;
        }
        if !std::mem::take(&mut self.has_linked) {
            // No address has answered, so none is better than those that the application put first.
            self.addresses.sort_by_key(|address| address.rank);
        }
        let wait = (FIRST_BACK_OFF << self.failures.min(16)).min(LAST_BACK_OFF);
        self.failures += 1;
        (now + wait - scatter % (wait / 2)).min(self.deadline.unwrap_or(NEVER))
    }
}
