//! Host names are looked up on a thread of their own, since that can block for many seconds.

use super::mail::{Inbox, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::link::address::Address;
use crate::link::setup::Ticket;
use crate::sys::spawn;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

/// Look-ups that were given up wait their turn too, so the queue needs a bound of its own.
const MAX_WAITING: usize = 16_384;

/// The thread starts with the first name, and ends after this is dropped.
#[derive(Default)]
pub(super) struct Lookups(Option<SyncSender<(Ticket, Vec<Address>)>>);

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
            let (sender, queue) = sync_channel::<(Ticket, Vec<Address>)>(MAX_WAITING);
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
        let queue = |sender: &SyncSender<_>| sender.try_send((ticket, addresses.to_vec()));
        self.0.iter().try_for_each(queue).map_err(|_| {
            Error::new(ErrorKind::Exhausted, "too many names wait to be looked up; try again")
        })
    }
}
