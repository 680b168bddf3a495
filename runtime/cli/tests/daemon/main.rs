//! The daemon as a process of its own, with clients that behave and clients that do not.

mod command;
mod deaths;
mod garbage;
mod handshake;
mod load;
mod outputs;
mod quotas;
mod raw;
mod supervisors;
mod support;
mod users;
mod vandal;
