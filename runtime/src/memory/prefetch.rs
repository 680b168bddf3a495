//! Fetching cache lines ahead of time.

const LINE: usize = 64;

/// Stores leave a core in order, so one that waits for a line in another core's cache holds up
/// all those behind it. Any address will do: this is only a hint.
#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    _ = address;
}

/// Takes `len` bytes into this core's cache, to be written. A CPU drops the prefetches that find its
/// miss buffers full, so they go in bursts, and twice.
#[inline(never)]
pub(crate) fn warm(start: *const u8, len: usize) {
    const BURST: usize = 16 * LINE;
    for _ in 0..2 {
        for from in (0..len).step_by(BURST) {
            let lines = (from..len.min(from + BURST)).step_by(LINE);
            lines.for_each(|at| prefetch_for_write(start.wrapping_add(at)));
            std::hint::spin_loop();
        }
    }
}

/// Starts fetching a line that is about to be read. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_for_read(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    _ = address;
}
