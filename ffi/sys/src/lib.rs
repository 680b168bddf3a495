//! The part of rdma-core that verbring uses.
//!
//! The libraries are opened at run time by [`Library::open`], so a build needs no RDMA headers and
//! a binary also runs on hosts without RDMA. What C defines inline (posting, polling, arming and
//! memory windows) is called through [`ibv_context::ops`].

mod library;

/// Written by `scripts/bindings`.
#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod generated {
    pub mod prototypes;
    pub mod types;
}

pub use generated::types::*;
pub use library::{Library, OpenError};
