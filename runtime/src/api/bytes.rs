//! Buffers of the pool as [`Bytes`], and back, with no copy.

use super::buf::{Buf, SharedBuf};
use super::pool::Pool;
use super::pool_inner::Block;
use crate::error::Result;
use crate::memory::PAGE;
use crate::sys::lock;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Mutex;

/// The blocks that `Bytes` own, by their first pages, each with how many owners. A `Bytes` does not
/// give its owner back, so that has to be found from its address.
#[derive(Default)]
pub(super) struct Lent(Mutex<BTreeMap<u32, (Block, usize)>>);

struct Owner(SharedBuf);

impl Owner {
    /// `None` in a forked child, which may find the lock taken for good.
    fn lent(&self) -> Option<&Lent> {
        let pool = &self.0.block.pool;
        pool.fork_guard.is_parent().then_some(&pool.lent)
    }
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(mut blocks) = self.lent().map(|lent| lock(&lent.0)) else { return };
        let page = self.0.block.page;
        let (_, owners) = blocks.get_mut(&page).expect("it was entered");
        *owners -= 1;
        if *owners == 0 {
            blocks.remove(&page);
        }
    }
}

/// The buffer goes home with the last clone or slice.
impl From<SharedBuf> for Bytes {
    fn from(shared: SharedBuf) -> Self {
        let owner = Owner(shared);
        if let Some(Lent(blocks)) = owner.lent() {
            let block = &owner.0.block;
            lock(blocks).entry(block.page).or_insert_with(|| (block.clone(), 0)).1 += 1;
        }
        Self::from_owner(owner)
    }
}

impl From<Buf> for Bytes {
    fn from(buf: Buf) -> Self {
        buf.share().into()
    }
}

impl Pool {
    /// A body with these bytes. That takes no copy if they are all or part of a `Bytes` that was made
    /// from a buffer of this client's, sent or received. Any others are [copied](Self::copy).
    ///
    /// ```
    /// use verbring::{Bytes, Client, Config, Mode};
    ///
    /// let client = Client::attach(Mode::Embedded, Config::small())?;
    /// let bytes = Bytes::from(client.pool().copy(b"key=value")?).slice(4..);
    /// assert_eq!(client.pool().share(&bytes)?.as_ptr(), bytes.as_ptr());
    /// # Ok::<(), verbring::Error>(())
    /// ```
    pub fn share(&self, bytes: &Bytes) -> Result<SharedBuf> {
        self.find(bytes).map_or_else(|| self.copy(bytes).map(Buf::share), Ok)
    }

    /// The buffer that `bytes` lie in, if it is one of this pool's that a `Bytes` owns.
    pub(crate) fn find(&self, bytes: &[u8]) -> Option<SharedBuf> {
        let pool = &self.0.pool;
        let offset = bytes.as_ptr().addr().checked_sub(pool.mapping.as_ptr().addr())?;
        if offset >= pool.mapping.len() || !pool.fork_guard.is_parent() {
            return None;
        }
        let blocks = lock(&pool.lent.0);
        let (_, (block, _)) = blocks.range(..=(offset / PAGE) as u32).next_back()?;
        let (start, len) = (offset - block.offset(), bytes.len());
        let shared = || SharedBuf { block: block.clone(), start: start as u32, len: len as u32 };
        (start + len <= block.span().len()).then(shared)
    }
}
