//! Heap buffers that show a late access. One that is dropped is not freed, but overwritten and kept.

use super::Bytes;
use std::sync::{Arc, Mutex};
use verbring::HeapBuf;

const POISON: u8 = 0xdd;

#[derive(Default)]
struct Books {
    lent: usize,
    dropped: Vec<Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct Heap(Arc<Mutex<Books>>);

struct Watched(Vec<u8>, Heap);

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fill(POISON);
        let mut books = self.1.0.lock().unwrap();
        books.lent -= 1;
        books.dropped.push(std::mem::take(&mut self.0));
    }
}

impl Heap {
    fn watch(&self, bytes: Bytes) -> Watched {
        self.0.lock().unwrap().lent += 1;
        Watched(bytes.to_vec(), self.clone())
    }

    pub fn buf(&self, bytes: Bytes) -> HeapBuf {
        HeapBuf::new(self.watch(bytes))
    }

    pub fn read_only(&self, bytes: Bytes) -> HeapBuf {
        HeapBuf::read_only(self.watch(bytes))
    }

    /// How many have not been dropped.
    pub fn lent(&self) -> usize {
        self.0.lock().unwrap().lent
    }

    /// A late read shows at its receiver, and a late write here.
    #[track_caller]
    pub fn audit(&self) {
        let dropped = std::mem::take(&mut self.0.lock().unwrap().dropped);
        let poison = vec![POISON; dropped.iter().map(Vec::len).max().unwrap_or(0)];
        assert!(
            dropped.iter().all(|bytes| poison.starts_with(bytes)),
            "a byte landed in freed memory"
        );
    }
}
