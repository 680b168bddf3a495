//! A reactor on virtual time with one client, whose rings a fuzz harness writes by hand.

use super::admission::{Admission, Attacher, Budget, RemoteClient};
use crate::config::{Config, Idle};
use crate::control::Plane;
use crate::error::Result;
use crate::reactor::Reactor;
use crate::stats::ClientStats;
use crate::sys::Clock;

pub(crate) struct Bare {
    reactor: Reactor,
    plane: Plane,
}

impl Bare {
    pub(crate) fn new(clock: Clock, config: Config) -> Result<(Self, Admission)> {
        let plane = Plane::new(clock.clone(), None)?;
        let reactor = Reactor::new(Idle::Adaptive, plane.control(), 0, None, clock)?;
        // A remote client's entries cannot name addresses.
        let remote =
            RemoteClient { user: rustix::process::geteuid().as_raw(), is_there: &|| Ok(()) };
        let admission = Attacher::new(&reactor, Budget::new(None)).admit(config, Some(remote))?;
        Ok((Self { reactor, plane }, admission))
    }

    /// Returns whether the reactor had work.
    pub(crate) fn turn(&mut self) -> bool {
        self.plane.step();
        self.reactor.read_mail() | self.reactor.poll(None, 1)
    }

    /// `None` once the client is detached.
    pub(crate) fn client(&self) -> Option<ClientStats> {
        self.reactor.stats(None).clients.pop()
    }
}
