//! How large everything is: the link's constants, what a device cuts them to, and their sum.

use super::QpIndex;
use super::credits::Header;
use super::device::Capabilities;
use super::{nic, receive, resources, send, windows};
use crate::config::Config;
use crate::memory::PAGE;
use crate::wire::MAX_FRAME;

/// A send or receive buffer, and so the longest packet; whole cache lines.
pub(super) const BUFFER: usize = (size_of::<Header>() + MAX_FRAME).next_multiple_of(64);

/// The receive buffers that every connection has: one for frames, one for a credit update.
pub(super) const FLOOR: usize = 2;

/// Receive buffers beyond the floors, for all connections together.
const LENDABLE: usize = 256;

/// SRQ buffers that back no credit, so that refills can wait for a batch.
pub(super) const REFILL: usize = 8;

/// Send buffers beyond the floors, for all connections together.
pub(super) const SEND_BUFFERS: usize = 128;

/// The most windows that are made as connections come, and with those that regions ask for.
const WINDOWS: usize = 1024;
const MAX_WINDOWS: usize = 16_384;
/// The windows that are added at a time for regions. Each is a command to the device.
const WINDOWS_A_STEP: usize = 128;

/// The deepest send queue. A power of two, since the send queue is a ring.
pub(super) const SEND_DEPTH: usize = 64;

/// QP indexes beyond `max_connections`, for handshakes that were given up and are being torn down.
const SPARE_QPS: usize = 32;

/// QP indexes whose buffers are registered in one step, if the memlock limit allows.
const QPS_A_BLOCK: usize = 8;

/// The link's sizes for one client on one device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub qp_indexes: usize,
    /// The QP indexes below this use the SRQ; the rest have queues of their own.
    pub shared_qps: usize,
    pub srq_entries: usize,
    pub send_depth: usize,
    lendable: usize,
    max_own_depth: usize,
    max_cq_entries: usize,
    max_windows: usize,
}

/// The buffers and windows that exist, or should.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stock {
    pub qp_indexes: usize,
    pub send_buffers: usize,
    /// Those of them that are kept for queue pairs that hold none.
    pub send_floors: usize,
    pub lendable: usize,
    pub windows: usize,
}

impl Plan {
    /// `None` if the device's queues are too small for one connection.
    pub(super) fn new(config: &Config, device: &Capabilities) -> Option<Self> {
        let qp_indexes = config.max_connections + SPARE_QPS;
        let max_cq_entries = device.max_cq_entries as usize;
        // One CQ must hold a queue pair's two queues, or its send queue and all of the SRQ.
        let max_queue = (device.max_queue as usize).min(max_cq_entries / 2);
        let max_srq = (device.max_srq_entries as usize).min(max_cq_entries / 2);
        // iWARP ends a connection that finds no receive. cxgb4 may put off posts to an SRQ, and on
        // any device a peer that overspends could empty it for the others.
        let shares = config.shared_receive_queue && max_srq >= 2 * REFILL && !device.iwarp;
        let lendable = if shares { LENDABLE.min(max_srq / 4) } else { 0 };
        let shared_qps =
            if shares { qp_indexes.min((max_srq - REFILL - lendable) / FLOOR) } else { 0 };
        (max_queue >= FLOOR && device.max_message as usize >= BUFFER).then_some(Self {
            qp_indexes,
            shared_qps,
            srq_entries: if shares { REFILL + lendable + FLOOR * shared_qps } else { 0 },
            send_depth: SEND_DEPTH.min(max_queue),
            lendable,
            max_own_depth: if shares { FLOOR } else { max_queue },
            max_cq_entries,
            max_windows: most_windows(config).min(device.max_windows as usize / 2),
        })
    }

    /// The receive buffers of a QP index without the SRQ. Posted buffers cannot be taken back and
    /// lent, so the lowest QP indexes, which are given out first, have the lendable ones for good.
    pub(super) fn own_depth(&self, qp_index: usize) -> usize {
        let extra = match qp_index {
            0..8 => 15,
            8..52 => 3,
            _ => 0,
        };
        (FLOOR + extra).min(self.max_own_depth)
    }

    /// The QP indexes and the entries of the CQ that starts at `first`. Each CQ costs every poll a
    /// little, and its memory counts against memlock, so they start small, and grow quickly
    /// unless one `is_frugal`.
    pub(super) fn cq_from(&self, first: QpIndex, is_frugal: bool) -> (usize, usize) {
        let first = usize::from(first);
        let most = if is_frugal { 32 } else { (8 * first).max(32) };
        let mut entries = if first < self.shared_qps { self.srq_entries } else { 0 };
        let fitting = (first..self.qp_indexes).take(most).take_while(|&qp_index| {
            let receives = if qp_index < self.shared_qps { 0 } else { self.own_depth(qp_index) };
            let more = entries + self.send_depth + receives;
            let fits = more <= self.max_cq_entries;
            entries = if fits { more } else { entries };
            fits
        });
        (fitting.count(), entries)
    }

    /// What to have after `now` once another QP index is needed. If memlock `is_limited`, it goes
    /// to more connections rather than to floors for all.
    pub(super) fn generous(&self, now: Stock, is_limited: bool) -> Stock {
        // The spare QP indexes are seldom needed, so they are never made in passing.
        let usual = self.qp_indexes - SPARE_QPS;
        let most =
            if now.qp_indexes < usual { usual.next_multiple_of(QPS_A_BLOCK) } else { usize::MAX };
        let qp_indexes =
            (now.qp_indexes + QPS_A_BLOCK.max(now.qp_indexes / 8)).min(most).min(self.qp_indexes);
        let send_floors = if is_limited { qp_indexes.min(SEND_BUFFERS / 2) } else { qp_indexes };
        let most_buffers = SEND_BUFFERS + if is_limited { 0 } else { qp_indexes };
        Stock {
            qp_indexes,
            send_buffers: most_buffers.min(48 + 2 * qp_indexes).max(now.send_buffers),
            send_floors,
            lendable: self.lendable.min(64 + 4 * qp_indexes),
            windows: self.max_windows.min(WINDOWS).min(96 + 4 * qp_indexes).max(now.windows),
        }
    }

    /// What the link buffers come to at `max_connections`, under a memlock limit.
    pub(super) fn locked_bytes(&self) -> usize {
        let (mut stock, mut blocks) = (Stock::default(), 0);
        while stock.qp_indexes < self.qp_indexes - SPARE_QPS {
            (stock, blocks) = (self.generous(stock, true), blocks + 1);
        }
        let depth = |it| if it < self.shared_qps { FLOOR } else { self.own_depth(it) };
        let floors: usize = (0..stock.qp_indexes).map(depth).sum();
        (REFILL + floors + stock.lendable + stock.send_buffers) * BUFFER + blocks * PAGE
    }

    pub(super) fn more_windows(&self, now: usize) -> usize {
        self.max_windows.min(now + WINDOWS_A_STEP)
    }

    /// The least that makes room for another QP index.
    pub(super) fn frugal(&self, now: Stock) -> Stock {
        Stock { qp_indexes: now.qp_indexes + 1, send_buffers: now.send_buffers.max(8), ..now }
    }
}

/// Regions may have half.
fn most_windows(config: &Config) -> usize {
    (2 * config.max_connections * config.max_regions).clamp(WINDOWS, MAX_WINDOWS)
}

/// The most memory that the verbs link takes for a client on one device. The queues inside the
/// device's own driver are not counted.
pub(crate) fn footprint(config: &Config) -> usize {
    let qp_indexes = config.max_connections + SPARE_QPS;
    let receive_buffers = FLOOR * qp_indexes + LENDABLE + REFILL;
    let rounding = PAGE * qp_indexes.div_ceil(QPS_A_BLOCK);
    receive_buffers * (BUFFER + receive::BYTES_A_BUFFER + resources::BYTES_A_BUFFER)
        + (SEND_BUFFERS + qp_indexes) * (BUFFER + send::BYTES_A_BUFFER)
        + rounding
        + most_windows(config) * windows::BYTES_A_WINDOW
        + qp_indexes * (nic::BYTES_A_QP + resources::BYTES_A_QP)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::verbs::device::{Quirks, ReadDepths};
    use proptest::prelude::*;

    #[test]
    fn a_connection_adds_at_most_27_kib() {
        let with = |max_connections| footprint(&Config { max_connections, ..Config::default() });
        let each = (with(1256) - with(256)) / 1000;
        assert!((FLOOR * BUFFER..=27 << 10).contains(&each), "{each} bytes");
    }

    proptest! {
        #[test]
        fn every_qp_fits_a_cq_and_the_footprint(
            max_connections in 1..3000_usize,
            max_queue in 2..200_u32,
            max_cq_entries in prop_oneof![4..600_u32, 600..100_000_u32],
            max_srq_entries in prop_oneof![0..40_u32, 40..10_000_u32],
        ) {
            let device = Capabilities {
                name: String::new(),
                iwarp: false,
                max_message: 1 << 20,
                max_queue,
                max_cq_entries,
                max_srq_entries,
                max_windows: 0,
                max_elements: 1,
                quirks: Quirks::default(),
                reads: ReadDepths::default(),
            };
            let config = Config { max_connections, ..Config::default() };
            let plan = Plan::new(&config, &device).unwrap();
            prop_assert!(plan.srq_entries <= max_srq_entries as usize);
            let own: usize = (plan.shared_qps..plan.qp_indexes).map(|qp_index| plan.own_depth(qp_index)).sum();
            prop_assert!(plan.srq_entries + own <= FLOOR * plan.qp_indexes + LENDABLE + REFILL);
            let mut first = 0;
            while first < plan.qp_indexes {
                let (qp_indexes, entries) = plan.cq_from(first as QpIndex, false);
                prop_assert!(qp_indexes > 0 && entries <= max_cq_entries as usize);
                first += qp_indexes;
            }
        }
    }
}
