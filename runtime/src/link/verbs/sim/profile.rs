//! The kinds of device that are simulated.

use crate::link::verbs::device::{Capabilities, ReadDepths};

/// What a simulated device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// Like mlx5: shared receive queues, memory windows, ECE and 16 READs in flight.
    Mlx5,
    /// iWARP: shared receive queues, but no windows. The dialler must send first, and a READ's
    /// sink must be remotely writable. It reaches only other iWARP devices.
    Iwarp,
    /// No shared receive queues or windows, 48 inline bytes, one READ in flight, messages of at
    /// most 64 KiB, and short queues.
    Minimal,
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = &[Self::Mlx5, Self::Iwarp, Self::Minimal];

    pub(super) fn capabilities(self, index: usize) -> Capabilities {
        let (name, max_message, max_queue, max_cq_entries, max_srq_entries, max_windows, reads) =
            match self {
                Self::Mlx5 => ("mlx5", 1 << 30, 32_768, (1 << 22) - 1, 32_767, 1 << 22, 16),
                Self::Iwarp => ("iwarp", 1 << 30, 4096, 1 << 20, 8192, 0, 8),
                Self::Minimal => ("minimal", 64 << 10, 128, 4096, 0, 0, 1),
            };
        Capabilities {
            name: format!("sim_{name}_{index}"),
            iwarp: self == Self::Iwarp,
            max_message,
            max_queue,
            max_cq_entries,
            max_srq_entries,
            max_windows,
            needs_fence: false,
            reads: ReadDepths { outgoing: reads, incoming: reads },
        }
    }

    pub(super) fn max_inline(self) -> u32 {
        match self {
            Self::Mlx5 => 828,
            Self::Iwarp => 96,
            Self::Minimal => 48,
        }
    }

    /// The options that it brings to enhanced connection establishment.
    pub(super) fn ece(self) -> Option<u32> {
        (self == Self::Mlx5).then_some(0x3000_0002)
    }
}
