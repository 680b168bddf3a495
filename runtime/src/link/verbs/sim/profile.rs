//! The kinds of device that are simulated.

use crate::link::verbs::device::{Capabilities, Quirks, ReadDepths};

/// What a simulated device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// Like mlx5: shared receive queues, memory windows, dmabufs, ECE and 16 READs in flight.
    Mlx5,
    /// iWARP: shared receive queues and dmabufs, but no windows. The dialler must send first, and a READ's
    /// sink must be remotely writable. It reaches only other iWARP devices.
    Iwarp,
    /// No shared receive queues or windows, 48 inline bytes, one READ in flight, messages of at
    /// most 64 KiB, and short queues.
    Minimal,
    /// iWARP, with cxgb4's habits: a READ that is not signalled may still be under way when later
    /// requests complete, posts to a shared receive queue are put off while it has completions
    /// to poll, and a CQ must not be polled while one of its queue pairs is destroyed.
    Cxgb4,
    /// RoCE without windows, with the habits of hns: over 32 inline bytes are corrupted,
    /// and a poll fails while a queue pair of its CQ is destroyed.
    Hns,
    /// Like Soft-RoCE, where a bind or READ must not follow a packet that may yet be resent.
    SoftRoce,
    /// RoCE with windows and the habits of bnxt_re: inline bytes are corrupted, no shared receive queue
    /// works, and a CQ must not be polled while one of its queue pairs is destroyed.
    Bnxt,
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = &[
        Self::Mlx5,
        Self::Iwarp,
        Self::Minimal,
        Self::Cxgb4,
        Self::Hns,
        Self::SoftRoce,
        Self::Bnxt,
    ];

    pub(super) fn capabilities(self, index: usize) -> Capabilities {
        let (name, max_message, max_queue, max_cq_entries, max_srq_entries, max_windows, reads) =
            match self {
                Self::Mlx5 => ("mlx5", 1 << 30, 32_768, (1 << 22) - 1, 32_767, 1 << 22, 16),
                Self::Iwarp => ("iwarp", 1 << 30, 4096, 1 << 20, 8192, 0, 8),
                Self::Minimal => ("minimal", 64 << 10, 128, 4096, 0, 0, 1),
                Self::Cxgb4 => ("cxgb4", 1 << 30, 8192, 1 << 16, 8192, 0, 8),
                Self::Hns => ("hns", 1 << 30, 32_768, 1 << 22, 32_767, 0, 16),
                Self::Bnxt => ("bnxt", 1 << 30, 32_768, 1 << 20, 0, 1 << 18, 16),
                Self::SoftRoce => ("rxe", 1 << 23, 1 << 20, 32_767, 1 << 20, 1 << 20, 16),
            };
        Capabilities {
            name: format!("sim_{name}_{index}"),
            iwarp: matches!(self, Self::Iwarp | Self::Cxgb4),
            max_message,
            max_queue,
            max_cq_entries,
            max_srq_entries,
            max_windows,
            max_elements: if matches!(self, Self::Mlx5 | Self::Hns | Self::SoftRoce) {
                30
            } else {
                2
            },
            quirks: Quirks {
                needs_fence: self == Self::SoftRoce,
                needs_gate: matches!(self, Self::Cxgb4 | Self::Hns | Self::Bnxt),
                sound_inline: match self {
                    Self::Hns => Some(32),
                    Self::Bnxt => Some(0),
                    _ => None,
                },
                ..Quirks::default()
            },
            reads: ReadDepths { outgoing: reads, incoming: reads },
        }
    }

    pub(super) fn max_inline(self) -> u32 {
        match self {
            Self::Mlx5 => 828,
            Self::Iwarp | Self::Cxgb4 | Self::Bnxt => 96,
            Self::Hns => 1024,
            Self::Minimal => 48,
            Self::SoftRoce => 512,
        }
    }

    pub(super) fn takes_dmabuf(self) -> bool {
        matches!(self, Self::Mlx5 | Self::Iwarp)
    }

    /// The options that it brings to enhanced connection establishment.
    pub(super) fn ece(self) -> Option<u32> {
        (self == Self::Mlx5).then_some(0x3000_0002)
    }
}
