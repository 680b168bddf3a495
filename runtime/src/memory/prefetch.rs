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

/// Starts taking `len` bytes into this core's cache, to be written. It may touch up to 192 more.
#[inline]
pub(crate) fn warm(start: *const u8, len: usize) {
    for from in (0..len).step_by(4 * LINE) {
        (0..4).for_each(|line| prefetch_for_write(start.wrapping_add(from + line * LINE)));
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
