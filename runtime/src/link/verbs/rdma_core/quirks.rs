//! What is known to be wrong with particular devices and their libraries.

use crate::link::verbs::device::Quirks;
use verbring_sys::ibv_device_attr;

const ALIBABA: u32 = 0x1ded;
const BROADCOM: u32 = 0x14e4;
const CHELSIO: u32 = 0x1425;
const HUAWEI: u32 = 0x19e5;
const MELLANOX: u32 = 0x02c9;
const SOFT_ROCE: u32 = 0xff_ffff;

/// Connect-IB. The parts before it are mlx4's.
const FIRST_MLX5_PART: u32 = 0x1011;

pub(super) fn of(device: &ibv_device_attr) -> Quirks {
    let vendor = device.vendor_id;
    let is_mlx5 = vendor == MELLANOX && device.vendor_part_id >= FIRST_MLX5_PART;
    Quirks {
        needs_fence: vendor == SOFT_ROCE,
        seven_retries_never_end: vendor == SOFT_ROCE,
        needs_gate: matches!(vendor, ALIBABA | BROADCOM | CHELSIO | HUAWEI),
        sound_inline: match vendor {
            // rdma-core 39 to 45 copies longer data past the end of its ring.
            HUAWEI => Some(32),
            // rdma-core 47 to 56 garbles the requests that it pushes, which are the inline ones.
            BROADCOM => Some(0),
            _ => None,
        },
        is_single_threaded: is_mlx5
            && std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1"),
    }
}

/// bnxt_re's library, in rdma-core 44, follows a null pointer when it flushes a queue pair that
/// has an SRQ.
pub(super) fn has_sound_srq(device: &ibv_device_attr) -> bool {
    device.max_srq > 0 && device.vendor_id != BROADCOM
}
