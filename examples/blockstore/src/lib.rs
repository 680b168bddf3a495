//! A replicated virtual disk on verbring's public API.
//!
//! It is an example: it has no membership or rebalancing, and one gateway to a disk.
//!
//! ```text
//! QEMU, fio ── NBD ──► nbd ──► disk ══ verbring ══► node ──► object files
//!                     └─ gateway ─┘
//! ```
//!
//! Read [`block`] and [`protocol`] first, then [`disk`], [`node`] and [`nbd`].

pub mod block;
pub mod disk;
mod events;
pub mod nbd;
pub mod node;
mod progress;
pub mod protocol;
pub mod record;
