//! What is known to be wrong with particular devices and their libraries.

use crate::link::verbs::device::Quirks;
use verbring_sys::{Library, ibv_device_attr};

const ALIBABA: u32 = 0x1ded;
const BROADCOM: u32 = 0x14e4;
const CHELSIO: u32 = 0x1425;
const HUAWEI: u32 = 0x19e5;
const MELLANOX: u32 = 0x02c9;
const SOFT_ROCE: u32 = 0xff_ffff;

/// Connect-IB. The parts before it are mlx4's.
const FIRST_MLX5_PART: u32 = 0x1011;

/// A release of rdma-core, as major and minor number.
pub(super) type Release = (u32, u32);

/// libibverbs is installed as `libibverbs.so.1.14.39.2`, for one.
pub(super) fn release_of(library: &Library) -> Option<Release> {
    let path = library.path()?;
    let mut numbers =
        path.file_name()?.to_str()?.strip_prefix("libibverbs.so.1.")?.split('.').skip(1);
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// mlx5's library wrote the last part of a bind past the end of its send queue, until 41 and these.
fn overruns_on_bind((major, minor): Release) -> bool {
    const MENDED: [Release; 9] =
        [(28, 8), (33, 7), (34, 6), (35, 5), (36, 5), (37, 4), (38, 3), (39, 2), (40, 1)];
    major < 41 && !MENDED.iter().any(|mended| mended.0 == major && mended.1 <= minor)
}

pub(super) fn of(device: &ibv_device_attr, release: Option<Release>) -> Quirks {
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
        has_broken_binds: is_mlx5 && release.is_some_and(overruns_on_bind),
        is_single_threaded: is_mlx5
            && std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1"),
    }
}

/// bnxt_re's library, in rdma-core 44, follows a null pointer when it flushes a queue pair that
/// has an SRQ.
pub(super) fn has_sound_srq(device: &ibv_device_attr) -> bool {
    device.max_srq > 0 && device.vendor_id != BROADCOM
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mlx5_binds_nothing_under_a_library_that_overruns() {
        let (vendor_id, vendor_part_id) = (MELLANOX, 0x101b);
        let device = ibv_device_attr { vendor_id, vendor_part_id, ..Default::default() };
        let is_broken = |release| of(&device, Some(release)).has_broken_binds;
        assert_eq!([(28, 0), (32, 6), (39, 0), (39, 1)].map(is_broken), [true; 4]);
        assert_eq!([(28, 8), (39, 2), (41, 0), (50, 0)].map(is_broken), [false; 4]);
    }

    #[test]
    fn the_installed_release_is_found() {
        let Ok(library) = Library::open() else { return eprintln!("skipped: needs rdma-core") };
        assert!(release_of(&library).is_some_and(|(major, _)| major >= 28), "{:?}", library.path());
    }
}
