//! Host names are looked up on a thread of their own, since that can block for many seconds.

use super::mail::{Inbox, Request};
use crate::error::Result;
use crate::link::address::Address;
use crate::link::setup::Ticket;
use crate::sys::spawn;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

/// The thread starts with the first name, and ends after this is dropped.
#[derive(Default)]
pub(super) struct Lookups(Option<Sender<(Ticket, Vec<Address>)>>);

impl Lookups {
    /// Sends `Resolved` to `requests`.
    pub(super) fn start(
        &mut self,
        ticket: Ticket,
        addresses: &[Address],
        requests: &Arc<Inbox<Request>>,
    ) -> Result<()> {
        let resolved = |ticket: Ticket, list: &[Address]| {
            Request::Resolved(ticket, list.iter().map(Address::resolve).collect())
        };
        if !addresses.iter().any(Address::needs_lookup) {
            requests.send(resolved(ticket, addresses));
            return Ok(());
        }
        if self.0.is_none() {
            let (sender, queue) = channel::<(Ticket, Vec<Address>)>();
            let requests = Arc::downgrade(requests);
            let work = move || {
                for (ticket, list) in queue {
                    let answer = resolved(ticket, &list);
                    let Some(requests) = requests.upgrade() else { break };
                    requests.send(answer);
                }
            };
            spawn("verbring-names", work)?;
            self.0 = Some(sender);
        }
        self.0.iter().for_each(|sender| _ = sender.send((ticket, addresses.to_vec())));
        Ok(())
    }
}
