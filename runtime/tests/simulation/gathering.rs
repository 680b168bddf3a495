//! Large messages that travel in frames, and are sent from where they lie.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MOMENT, SMALL, Side};
use crate::{SECOND, on};
use verbring::sim::{Fault, Profile};
use verbring::{Bulk, BulkPath, ErrorKind, Part};

const WITHOUT_WINDOWS: [Profile; 4] =
    [Profile::Iwarp, Profile::Minimal, Profile::Cxgb4, Profile::Hns];

/// The bytes that each side copied and gathered for a call and a reply of `len` bytes.
fn cost(a: &Side<'_>, b: &Side<'_>, len: usize) -> [(usize, usize); 2] {
    let before = [a.activity(), b.activity()];
    a.exchange(b, len, len);
    [(a.activity(), before[0]), (b.activity(), before[1])].map(|(now, before)| {
        let copied = now.copied_bytes - before.copied_bytes;
        (copied as usize, (now.gathered_bytes - before.gathered_bytes) as usize)
    })
}

#[test]
fn without_windows_the_sender_copies_nothing_and_the_peer_gets_no_key() {
    for profile in WITHOUT_WINDOWS {
        on(profile, |net| {
            let (a, b) = net.pair();
            assert_eq!(a.info(a.connection).bulk_path, BulkPath::Fragments);
            for len in [MAX_MESSAGE, 3 * SMALL + 1003, SMALL + 1] {
                for (copied, gathered) in cost(&a, &b, len) {
                    // All but what is left of a word. The rest is heads and control frames.
                    assert_eq!(gathered, len & !7);
                    assert!(copied < 512 + len / 100, "{copied} of {len} bytes were copied");
                }
            }
            for side in [&a, &b] {
                assert_eq!((side.objects().remote_keys, side.activity().reads), (0, 0));
            }
        });
    }
}

#[test]
fn the_counters_see_copies_and_keys_where_there_are_some() {
    on(Profile::Hns, |net| {
        let end = |bulk| net.end_with(|config| config.bulk = bulk);
        let (a, b) = Side::join(end(Bulk::Fragments), end(Bulk::PoolKey));
        let [(copied, none), (_, gathered)] = cost(&a, &b, MAX_MESSAGE);
        assert!(copied > MAX_MESSAGE && (none, gathered) == (0, MAX_MESSAGE));
        assert_eq!([a.objects().remote_keys, b.objects().remote_keys], [0, 1]);
    });
}

#[test]
fn a_list_of_more_parts_than_can_be_offered_is_gathered_too() {
    on(Profile::Mlx5, |net| {
        let (a, b) = net.pair();
        let whole = a.buf(Bytes::new(20 * 3003, 1));
        let part = |bytes: &[u8]| {
            let mut part = a.alloc(bytes.len());
            part.copy_from_slice(bytes);
            Part::from(part)
        };
        let send = a.submit(a.send().body(whole.chunks(3003).map(part).collect::<Vec<_>>()));
        b.receive().message().carrying(Bytes::new(20 * 3003, 1));
        a.finish(send).done();
        assert_eq!(a.activity().gathered_bytes, 20 * 3000);
    });
}

#[test]
fn a_buffer_comes_back_only_once_its_sends_are_over() {
    on(Profile::Minimal, |net| {
        let (a, b) = net.pair();
        a.inject(Fault::LateCompletions(SECOND / 10));
        let bytes = Bytes::new(40 * KIB, 1);
        let send = a.submit(a.send().body(a.buf(bytes)));
        b.receive().message().carrying(bytes);
        let buf = a.finish(send).done().sent_buf();
        assert!(!net.world().can_reach(&buf));

        // A deadline is kept all the same, and the buffer is held back.
        let send = a.submit(a.send().body(buf).timeout(MOMENT));
        let late = a.finish(send);
        assert!(late.result.unwrap_err().kind() == ErrorKind::TimedOut && late.sent.is_empty());
        assert_ne!(a.client.pool().in_use(), 0);
    });
}
