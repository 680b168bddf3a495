//! The real commands, as processes. `scripts/tools` runs QEMU's tools and fio against them.

mod client;
mod cluster;
mod damage;
mod faults;
mod golden;
mod model;
mod nbd;
mod opening;
mod secrets;
mod settling;
mod stale;
mod storage;

const MIB: u64 = 1 << 20;
const BLOCK: u64 = verbring_blockstore::block::BLOCK;
const OBJECT: u64 = verbring_blockstore::record::OBJECT;

/// Bytes that depend on the seed.
fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
