//! What carries frames. Each link has a slow half, which sets connections up on the control
//! thread, and a fast half, which the reactor drives.

pub(crate) mod setup;
pub(crate) mod verbs;
