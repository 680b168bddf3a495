//! Where an application keeps its payloads, as `--body` says.

use crate::cannot;
use crate::case::BodyKind;
use memmap2::MmapMut;
use std::time::Duration;
use verbring::{Buffers, Client, Completion, ErrorKind, Event, HeapBuf, Memory, Op, Part, Result};

const PAGE: usize = 4096;
/// Removing memory waits for its last use, which a hung peer may draw out.
const REMOVAL_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Store {
    client: Client,
    /// Buffers that came back, of the heap and of added memory.
    spare: [Vec<HeapBuf>; 2],
    /// Each is twice as large as the one before. With the bytes of the last that are lent out.
    added: (Vec<Memory>, usize),
    /// The bytes that replies under way have taken.
    pub in_replies: usize,
}

impl Store {
    pub(crate) fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            spare: Default::default(),
            added: Default::default(),
            in_replies: 0,
        }
    }

    /// `len` bytes that `write` has filled.
    pub(crate) fn body(
        &mut self,
        kind: BodyKind,
        len: usize,
        is_reply: bool,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<Buffers> {
        if matches!(kind, BodyKind::Heap | BodyKind::Added) {
            let mut own = self.own(kind, len)?;
            own.bytes_mut().map(write);
            return Ok(own.into());
        }
        let pool = self.client.pool();
        let mut buf = if is_reply { pool.alloc_reply(len) } else { pool.alloc(len) }?;
        if kind == BodyKind::Pool {
            write(&mut buf);
        } else {
            let mut own = self.own(kind, len)?;
            own.bytes_mut().map(write);
            buf.copy_from_slice(&own);
            self.recycle(kind, own.into());
        }
        Ok(buf.into())
    }

    /// Room for `len` bytes that are to arrive.
    pub(crate) fn room(&mut self, kind: BodyKind, len: usize) -> Result<Buffers> {
        self.body(if kind == BodyKind::Copied { BodyKind::Pool } else { kind }, len, false, |_| ())
    }

    /// Has `read` look at bytes that arrived, once they are where the application keeps them.
    pub(crate) fn read<T>(
        &mut self,
        kind: BodyKind,
        arrived: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> T {
        if kind != BodyKind::Copied {
            return read(arrived);
        }
        let mut own = self.own(kind, arrived.len()).expect("the heap has room");
        if let Some(bytes) = own.bytes_mut() {
            bytes.copy_from_slice(arrived);
        }
        let found = read(&own);
        self.recycle(kind, own.into());
        found
    }

    pub(crate) fn recycle(&mut self, kind: BodyKind, buffers: Buffers) {
        self.spare[usize::from(kind == BodyKind::Added)].extend(buffers.into_heap());
    }

    /// The last that came back goes first, as from the pool, since it is still in the cache.
    fn own(&mut self, kind: BodyKind, len: usize) -> Result<HeapBuf> {
        let spare = &mut self.spare[usize::from(kind == BodyKind::Added)];
        match spare.iter().rposition(|buf| buf.len() == len) {
            Some(at) => Ok(spare.swap_remove(at)),
            None if kind == BodyKind::Added && len != 0 => self.lease(len),
            None => Ok(vec![0_u8; len].into()),
        }
    }

    fn lease(&mut self, len: usize) -> Result<HeapBuf> {
        let ((memories, used), room) = (&mut self.added, len.next_multiple_of(PAGE));
        let last_size = memories.last().map_or(0, Memory::size);
        if *used + room > last_size {
            let size = 2 * last_size.max(room);
            let pages =
                MmapMut::map_anon(size).map_err(cannot(format_args!("map {size} bytes")))?;
            let mut ring = self.client.ring()?;
            ring.submit(Op::add_mapping(HeapBuf::new(pages)))?;
            let Event::MemoryAdded(memory) = ring.wait()?.result? else {
                return Err(ErrorKind::Protocol.into());
            };
            memories.push(memory);
            *used = 0;
        }
        *used += room;
        memories[memories.len() - 1].buf(*used - room, len)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let Some(mut ring) = self.added.0.first().and_then(|_| self.client.ring().ok()) else {
            return;
        };
        for memory in &self.added.0 {
            if ring.submit(Op::remove_memory(memory).timeout(REMOVAL_TIME)).is_ok() {
                _ = ring.wait();
            }
        }
    }
}

/// The bytes of a destination that is one buffer.
pub(crate) fn placed(completion: &Completion) -> Option<&[u8]> {
    match completion.destination.parts() {
        [Part::Buf(buf)] => Some(buf),
        [Part::Heap(own)] => Some(own),
        _ => None,
    }
}
