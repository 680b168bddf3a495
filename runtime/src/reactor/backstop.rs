//! The timers that visit a reactor's queues whether or not it was told of work.

/// Their `period`. They would hide a lost wake-up, so the tests for those turn them off.
pub(super) fn period(period: u64) -> u64 {
    #[cfg(feature = "sim")]
    {
        use std::sync::LazyLock;
        static IS_OFF: LazyLock<bool> =
            LazyLock::new(|| std::env::var_os("VERBRING_TEST_NO_TIMERS").is_some());
        if *IS_OFF {
            return 3_600_000_000_000;
        }
    }
    period
}
