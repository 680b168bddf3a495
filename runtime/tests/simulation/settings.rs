//! The settings that reach the NIC: relaxed ordering, the ACK timeout and the retry count.

use crate::on;
use crate::support::{Bytes, Expect, KIB, MIB, Side};
use std::time::Duration;
use verbring::sim::{Fault, Profile, RETRY_BUDGET};
use verbring::{ErrorKind, Op, RelaxedOrdering, Rights};

const LARGE: usize = 100 * KIB;

/// Whether a small message, a large one and a peer's write land with relaxed ordering.
fn lands_relaxed(
    profile: Profile,
    setting: RelaxedOrdering,
    limit: Option<usize>,
    expected: [bool; 3],
) {
    on(profile, |net| {
        let owner = net.end_with(|config| config.relaxed_ordering = setting);
        limit.inspect(|&limit| owner.inject(Fault::Memlock(limit as u64)));
        let (a, b) = Side::join(net.end(), owner);
        let region = b.expose(&a, Bytes::new(LARGE, 0), Rights::WRITE);
        let write = Op::write(a.connection, region.handle(), 0, a.alloc(LARGE));
        let is_relaxed = |len: usize, work: Box<dyn FnOnce() + '_>| {
            let before = b.activity().relaxed_bytes;
            work();
            b.activity().relaxed_bytes - before >= len as u64
        };
        let found = [
            is_relaxed(KIB, Box::new(|| a.exchange(&b, KIB, 0))),
            is_relaxed(LARGE, Box::new(|| a.exchange(&b, LARGE, 0))),
            is_relaxed(LARGE, Box::new(|| drop(a.run(write).done()))),
        ];
        assert_eq!(found, expected, "{setting:?} with a limit of {limit:?}");
    });
}

#[test]
fn by_default_only_what_a_completion_announces_lands_relaxed() {
    lands_relaxed(Profile::Mlx5, RelaxedOrdering::default(), None, [true, true, false]);
    // Without windows a write comes in frames.
    lands_relaxed(Profile::Hns, RelaxedOrdering::default(), None, [true; 3]);
    // The pool is never charged to a limit twice for it.
    lands_relaxed(Profile::Mlx5, RelaxedOrdering::default(), Some(64 * MIB), [true, false, false]);
}

#[test]
fn relaxed_ordering_can_be_all_on_or_all_off() {
    lands_relaxed(Profile::Mlx5, RelaxedOrdering::On, Some(64 * MIB), [true; 3]);
    lands_relaxed(Profile::Mlx5, RelaxedOrdering::Off, None, [false; 3]);
    lands_relaxed(Profile::Hns, RelaxedOrdering::Off, None, [false; 3]);
}

#[test]
fn each_side_keeps_its_own_ack_timeout_and_the_diallers_retry_count() {
    on(Profile::Mlx5, |net| {
        let end = |ack_timeout, retry_count| {
            net.end_with(|config| {
                config.ack_timeout = ack_timeout;
                config.retry_count = retry_count;
            })
        };
        let (a, b) = Side::join(end(15, 1), end(19, 7));
        a.inject(Fault::LinkDown);
        let started = net.now();
        [&a, &b].iter().for_each(|side| _ = side.submit(side.call()));
        let two_tries = RETRY_BUDGET * 2 / 7;
        for (side, budget) in [(&a, two_tries / 4), (&b, two_tries * 4)] {
            assert_eq!(side.await_loss().kind(), ErrorKind::PeerLost);
            let taken = net.now() - started;
            assert!((budget..budget + Duration::from_millis(20)).contains(&taken), "{taken:?}");
        }
    });
}
