//! Listeners: whom they let in, and keeping them on the device that has their address.
//!
//! rdma_cm ties a listener to one device and interface, and says nothing when the address leaves.

use super::{Control, cm_error, socket_address};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::link::setup::{Policy, Refusal, Setup, Target, Ticket};
use crate::link::verbs::device::{Endpoint, Location};
use crate::trust::Secret;
use std::net::{IpAddr, SocketAddr};

/// Nanoseconds from a change to the second look at the addresses. Each pause is twice the last.
const FIRST_PAUSE: u64 = 50_000_000;

/// The nanoseconds that devices get to catch up with a change.
const SETTLING: u64 = 3_000_000_000;

pub(super) struct Listener {
    pub ticket: Ticket,
    /// A peer must prove one of them, if there are any.
    pub secrets: Vec<Secret>,
    address: SocketAddr,
    /// Its type of service.
    class: Option<u8>,
    /// Where it was bound, unless that is every device.
    location: Option<Location>,
    /// Since when its address has been on an interface without a device.
    stranded_since: Option<u64>,
}

impl Listener {
    /// rdma_cm takes a loopback address for a wildcard, and may give `[::]` requests for IPv4.
    pub(super) fn answers_on(&self, local: IpAddr) -> bool {
        let named = self.address.ip();
        named == local || (named.is_unspecified() && named.is_ipv4() == local.is_ipv4())
    }

    /// Has the next look bind it anew, even if it seems to be in place.
    pub(super) fn displace(&mut self) {
        if let Some(location) = &mut self.location {
            location.port = None;
        }
    }
}

/// The looks at the listeners' addresses that follow a change.
#[derive(Default)]
pub(super) struct Recheck {
    due: u64,
    pause: u64,
}

impl Control {
    pub(crate) fn listen(
        &mut self,
        ticket: Ticket,
        target: &Target,
        config: &Config,
    ) -> Result<Target> {
        let address = socket_address(target)?;
        let has_one_device = !address.ip().is_unspecified() && !address.ip().is_loopback();
        // First, so that a move in between is taken for a later one.
        let location = has_one_device.then(|| self.provider.locate(address));
        let secrets = Policy::of(config).secrets;
        self.bind(ticket, address, config.type_of_service, secrets, location).map(Target::Socket)
    }

    fn bind(
        &mut self,
        ticket: Ticket,
        address: SocketAddr,
        class: Option<u8>,
        secrets: Vec<Secret>,
        location: Option<Location>,
    ) -> Result<SocketAddr> {
        let (endpoint, address) =
            self.provider.listen(address, class).map_err(|cause| cm_error("listen", cause))?;
        self.tickets.insert(ticket, endpoint);
        self.listeners.insert(
            endpoint,
            Listener { ticket, secrets, address, class, location, stranded_since: None },
        );
        Ok(address)
    }

    /// Takes a look if one is due, and returns when the next is.
    pub(super) fn follow_addresses(&mut self, now: u64) -> Option<u64> {
        let &Recheck { due, pause } = self.recheck.as_ref()?;
        if now < due {
            return Some(due);
        }
        for endpoint in self.listeners.keys().copied().collect::<Vec<_>>() {
            let ticket = self.listeners[&endpoint].ticket;
            if let Err(error) = self.follow(endpoint, now) {
                self.forget(ticket, Refusal::Failed);
                self.events.push(Setup::Failed { ticket, error });
            }
        }
        let pause = (2 * pause).max(FIRST_PAUSE);
        let is_waiting = self.listeners.values().any(|listener| listener.stranded_since.is_some());
        let goes_on = is_waiting || (pause < SETTLING && !self.listeners.is_empty());
        self.recheck = goes_on.then_some(Recheck { due: now + pause, pause });
        goes_on.then_some(now + pause)
    }

    fn follow(&mut self, endpoint: Endpoint, now: u64) -> Result<()> {
        let listener = self.listeners.get_mut(&endpoint).expect("it was just listed");
        let Listener { ticket, address, class, location: Some(ref old), .. } = *listener else {
            return Ok(());
        };
        let new = self.provider.locate(address);
        let stranded_since = listener.stranded_since.take().unwrap_or(now);
        if new.port.is_some() && new != *old {
            let secrets = listener.secrets.clone();
            self.forget(ticket, Refusal::Failed);
            tracing::info!(%address, ?new, "an rdma listener follows its address");
            let bound = self.bind(ticket, address, class, secrets, Some(new));
            return bound.map(drop).map_err(|error| error.about(format_args!("{address} moved")));
        }
        // As on tcp, it waits for an address that is away, or whose interface is down.
        if new.interfaces.is_empty() || new.interfaces == old.interfaces {
            return Ok(());
        }
        listener.stranded_since = Some(stranded_since);
        if now - stranded_since < SETTLING {
            return Ok(());
        }
        let detail = format!(
            "{} moved to {}, where no RDMA device serves it; move it back, then listen again",
            address.ip(),
            new.interfaces.join(" and ")
        );
        Err(Error::new(ErrorKind::Unreachable, detail))
    }
}
