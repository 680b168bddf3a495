//! A strict simulated NIC. It enforces what real devices require and Soft-RoCE forgives, and takes
//! every liberty that the verbs allow, in virtual time and from a seed.

/// Records a broken rule, and fails the call, unless `$holds`.
macro_rules! rule {
    ($holds:expr, $($text:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(super::fabric::Failure::Broken(format!($($text)*)));
        }
    };
}

mod connect;
mod fabric;
mod fault;
mod memory;
mod post;
mod profile;
mod provider;
mod queues;
mod table;
#[cfg(test)]
mod tests;
mod transport;
mod usage;

pub(crate) use fabric::Fabric;
pub use fault::{DeviceCall, Fault, Flushes};
pub use profile::Profile;
pub(crate) use provider::Verbs;
pub use transport::RETRY_BUDGET;
pub use usage::{Activity, Objects};
