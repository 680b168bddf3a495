//! What carries frames. Each link has a slow half, which sets connections up on the control
//! thread, and a fast half, which the reactor drives.

pub(crate) mod address;
pub(crate) mod data;
pub(crate) mod setup;
pub(crate) mod shm;
pub(crate) mod socket;
pub(crate) mod tcp;
pub(crate) mod verbs;
