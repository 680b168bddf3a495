//! Bytes that show when they were moved, cut or mixed up.

use std::sync::LazyLock;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const PAGE: usize = 4 * KIB;
/// The largest body that travels in a frame.
pub const SMALL: usize = 8 * KIB;

/// A prime, so that no shift by pages or pieces lands on equal bytes.
const PERIOD: usize = 65_521;

/// Two periods. Slices of it are copied and compared whole, which is quick in an emulator too.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 1_u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..PERIOD).map(|_| next()).collect::<Vec<_>>().repeat(2)
});

/// A run of bytes that follows from its seed.
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    pub len: usize,
    start: usize,
}

impl Bytes {
    pub fn new(len: usize, seed: usize) -> Self {
        Self { len, start: seed % PERIOD * 257 % PERIOD }
    }

    pub fn cut(self, offset: usize, len: usize) -> Self {
        Self { len, start: (self.start + offset) % PERIOD }
    }

    pub fn fill(self, into: &mut [u8]) {
        assert_eq!(into.len(), self.len);
        for chunk in into.chunks_mut(PERIOD) {
            chunk.copy_from_slice(&NOISE[self.start..][..chunk.len()]);
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.fill(&mut bytes);
        bytes
    }

    #[track_caller]
    pub fn check(self, found: &[u8]) {
        assert_eq!(found.len(), self.len, "the length differs");
        let expected = &NOISE[self.start..];
        for (nth, chunk) in found.chunks(PERIOD).enumerate() {
            if chunk != &expected[..chunk.len()] {
                let same = chunk.iter().zip(expected).take_while(|(a, b)| a == b).count();
                panic!("byte {} of {} is wrong", nth * PERIOD + same, self.len);
            }
        }
    }
}
