//! Bytes on their way to a client, which may be slow to take them.

use crate::disk::Data;
use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::ops::Deref;
use std::rc::Rc;
use verbring::Buf;

/// Pool buffers that all clients' replies may hold: half the receive arena at worst.
const MAX_LOANS: usize = 16;
const CHUNKS_PER_WRITE: usize = 64;

pub(super) enum Chunk {
    Lent { data: Buf, _loan: Rc<()> },
    Owned(Vec<u8>),
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Lent { data, .. } => data,
            Self::Owned(data) => data,
        }
    }
}

/// Lets data go from the pool to the socket with no copy, but only so much of it: a client that
/// stops reading must not hold the buffers that other clients' reads need.
#[derive(Default)]
pub(super) struct Lender(Rc<()>);

impl Lender {
    pub(super) fn has_room(&self) -> bool {
        Rc::strong_count(&self.0) <= MAX_LOANS
    }

    pub(super) fn lend_or_copy(&self, data: Data) -> Chunk {
        match data {
            Data::Pool(data) if self.has_room() => Chunk::Lent { data, _loan: Rc::clone(&self.0) },
            data => Chunk::Owned(data.into()),
        }
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    chunks: VecDeque<Chunk>,
    /// How much of the first chunk has gone.
    sent: usize,
    /// What has yet to go.
    pub bytes: u64,
}

impl Outbox {
    pub(super) fn push(&mut self, chunk: Chunk) {
        if !chunk.is_empty() {
            self.bytes += chunk.len() as u64;
            self.chunks.push_back(chunk);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.chunks.len()
    }

    pub(super) fn write_some(&mut self, mut socket: impl Write) -> io::Result<()> {
        let chunks = self.chunks.iter().take(CHUNKS_PER_WRITE);
        let mut slices: Vec<_> = chunks.map(|chunk| IoSlice::new(chunk)).collect();
        slices[0].advance(self.sent);
        let written = socket.write_vectored(&slices)?;
        self.bytes -= written as u64;
        self.sent += written;
        while let Some(len) = self.chunks.front().map(|it| it.len()).filter(|&len| len <= self.sent)
        {
            self.sent -= len;
            self.chunks.pop_front();
        }
        Ok(())
    }
}
