//! An io_uring-like shared-memory queue runtime over RDMA verbs, shared memory and TCP.
#![allow(dead_code)]

mod config;
mod error;
mod info;
mod link;
mod memory;
mod wire;

pub use config::{Bulk, Config, ContextConfig, Idle};
pub use error::{Error, ErrorKind, Outcome, Result};
pub use info::{BulkPath, ConnectionInfo, Transport};
