//! Bodies as `Bytes`.

use crate::{Peer, config};
use verbring::blocking::SharedRing;
use verbring::{Bytes, Client, Mode};

#[test]
fn any_part_of_a_buffer_goes_back_with_no_copy_and_keeps_it_alive() {
    let client = Client::attach(Mode::Embedded, config()).unwrap();
    let (pool, mut random) = (client.pool(), fastrand::Rng::with_seed(1));
    let mut held: Vec<(Bytes, Vec<u8>)> = Vec::new();
    for _ in 0..2000 {
        let (bytes, expected) = match held.len() {
            len @ 1.. if len > 20 || random.bool() => held.swap_remove(random.usize(..len)),
            _ => {
                let mut expected = vec![0; random.usize(1..20_000)];
                random.fill(&mut expected);
                (pool.copy(&expected).unwrap().into(), expected)
            }
        };
        assert_eq!(bytes, expected);
        for _ in 0..random.usize(..3) {
            let start = random.usize(..bytes.len());
            let range = start..random.usize(start + 1..=bytes.len());
            let shared = pool.share(&bytes.slice(range.clone())).unwrap();
            assert_eq!(shared.as_ptr_range(), bytes[range.clone()].as_ptr_range());
            held.push((shared.into(), expected[range].to_vec()));
        }
    }
    held.clear();
    assert_eq!(pool.in_use(), 0);
}

#[test]
fn a_received_body_is_sent_on_as_it_is_and_all_others_are_copied() {
    let ring = SharedRing::new(&Client::attach(Mode::Embedded, config()).unwrap()).unwrap();
    let connection = ring.connect(&Peer::spawn_echo()).unwrap();
    let echo = |bytes: &Bytes| {
        let body = ring.pool().share(bytes).unwrap();
        let is_copy = body.as_ptr() != bytes.as_ptr();
        (
            is_copy,
            ring.call(connection, b"", body).unwrap().body.map(Bytes::from).unwrap_or_default(),
        )
    };
    let other = Client::attach(Mode::Embedded, config()).unwrap();
    let lent = Bytes::from(ring.pool().copy(b"first").unwrap());
    let unlisted = Bytes::from_owner(Unlisted(ring.pool().copy(b"unlisted").unwrap()));
    for bytes in [vec![9; 30_000].into(), other.pool().copy(b"foreign").unwrap().into(), unlisted] {
        let (is_copy, received) = echo(&bytes);
        assert_eq!((is_copy, &received), (true, &bytes));
        assert_eq!(echo(&received.slice(2..)), (false, bytes.slice(2..)));
    }
    assert!(echo(&Bytes::new()).1.is_empty());
    drop((ring, other));
    assert_eq!(lent, "first");
}

/// It lies in the pool, after a buffer that the pool knows to be a `Bytes`.
struct Unlisted(verbring::Buf);

impl AsRef<[u8]> for Unlisted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
