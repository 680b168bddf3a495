//! Which users may talk over shm.
//!
//! The kernel names the process at the other end. If that is a daemon, its greeting names the user
//! that it acts for, by a number that means something only in the daemon's user namespace.

use crate::error::{Error, Result};
use crate::link::setup::{ClientParams, Refusal};
use crate::link::socket::ActsFor;
use crate::sys::users::{Peer, has_hosts_users};
use rustix::process::geteuid;

pub(super) fn acts_for(client: &ClientParams) -> ActsFor {
    match client.user {
        user if user == geteuid().as_raw() => ActsFor::Itself(user),
        user if has_hosts_users() => ActsFor::HostUser(user),
        user => ActsFor::NamespaceUser(user),
    }
}

/// A daemon is believed if it is root or this process's user.
pub(super) fn admit(process: &Peer, claim: ActsFor, client: &ClientParams) -> Result<(), Refusal> {
    let user = match claim {
        _ if !process.is_trusted() => process.user,
        ActsFor::Itself(_) => process.user,
        ActsFor::HostUser(user) => has_hosts_users().then_some(user),
        ActsFor::NamespaceUser(user) => process.numbers_users_alike().then_some(user),
    };
    match user {
        _ if client.config.shm_any_user => Ok(()),
        Some(user) if user == client.user => Ok(()),
        Some(_) => Err(Refusal::User),
        None => Err(Refusal::UnknownUser),
    }
}

/// Before its greeting, so that a stranger is given no hints. A daemon has yet to say whom it acts
/// for.
pub(super) fn may_greet(process: &Peer, client: &ClientParams) -> Result<(), Error> {
    if process.is_trusted() {
        return Ok(());
    }
    Ok(admit(process, ActsFor::UNUSED, client)?)
}
