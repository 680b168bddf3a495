//! A replicated virtual disk on verbring's public API.
//!
//! It is an example: it has no membership, rebalancing or repair, and one gateway to a disk.
//!
//! ```text
//! QEMU, fio ── NBD ──► nbd ──► disk ══ verbring ══► node ──► object files
//!                     └─ gateway ─┘
//! ```
//!
//! Read [`protocol`] first, then [`disk`], [`node`] and [`nbd`].

pub mod disk;
mod events;
pub mod nbd;
pub mod node;
pub mod protocol;
pub mod record;
