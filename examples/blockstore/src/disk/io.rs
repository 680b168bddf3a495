//! Reads, writes and flushes.

use super::locks::Access;
use super::nodes::Nodes;
use super::settle::{extent, settle};
use super::{Data, Piece, Shared, repair};
use crate::block::{self, BLOCK, UNKNOWN, ZEROS};
use crate::protocol::{Fault, Header, Verb};
use crate::record::OBJECT;
use futures::future::join_all;
use std::ops::Range;
use std::time::Instant;
use verbring::{Buf, Buffers, Op, SharedBuf};

/// A read that `is_ordered` waits for earlier writes.
pub(super) async fn run(
    disk: &Shared,
    piece: Piece,
    is_ordered: bool,
) -> Result<Option<Data>, Fault> {
    // Some pieces make no call, and so would not find out.
    if disk.nodes.is_deposed() {
        return Err(Fault::Superseded);
    }
    let deadline = Instant::now() + disk.nodes.timeout;
    match piece.verb {
        Verb::Read => {
            let range = block::around(piece.offset, piece.len);
            let mut deadline = deadline;
            if is_ordered {
                disk.order.lock(range.clone(), Access::Shared).await;
                // Those writes may have used up all of it.
                deadline = Instant::now() + disk.nodes.timeout;
            }
            let data =
                disk.nodes.persist(deadline, async || read(disk, &range, deadline).await).await?;
            let wanted = &data[(piece.offset - range.start) as usize..][..piece.len as usize];
            Ok(Some(if wanted.len() == data.len() { data } else { Data::Heap(wanted.into()) }))
        }
        Verb::Flush => {
            let nodes = &disk.nodes;
            let is_repaired =
                || nodes.roster.borrow().peers.iter().all(|it| it.forgotten.is_none());
            if !nodes.calls.until(Some(deadline), || !nodes.roster.borrow().may_miss_writes()).await
            {
                return Err(Fault::Unavailable);
            }
            flush(nodes, deadline).await?;
            let is_safe = nodes.calls.until(Some(deadline), is_repaired).await;
            if is_safe { Ok(None) } else { Err(Fault::Storage) }
        }
        _ => write(disk, piece, deadline).await.map(|()| None),
    }
}

async fn read(disk: &Shared, range: &Range<u64>, deadline: Instant) -> Result<Data, Fault> {
    let (nodes, object) = (&disk.nodes, range.start / OBJECT);
    let known = || Some(disk.known.borrow().get(range)).filter(|sums| !sums.contains(&UNKNOWN));
    let failure = |is_final: bool| {
        if !is_final {
            return if nodes.is_deposed() { Fault::Superseded } else { Fault::Unavailable };
        }
        tracing::error!("cannot read the bytes {range:?}: {}", Fault::Damaged);
        Fault::Damaged
    };
    let since = Instant::now();
    let (_lock, sums) = loop {
        let lock = disk.access.lock(range.clone(), Access::Shared).await;
        if let Some(sums) = known() {
            break (lock, sums);
        }
        drop(lock);
        let _lock = disk.access.lock(extent(object), Access::Exclusive).await;
        if known().is_none() {
            // Those before it may each have spent a timeout on settling this object. If they were only
            // writes, the replicas that answer have yet to be asked.
            if deadline <= Instant::now() && disk.known.borrow().has_failed_since(object, since) {
                return Err(failure(false));
            }
            let settled = settle(disk, object).await;
            known().ok_or_else(|| failure(settled.is_final))?;
        }
    };
    let goal = if disk.reads_are_kept.get() { repair::Goal::Keep } else { repair::Goal::Read };
    let fetched = repair::fetch(nodes, &nodes.replicas(object), range, &sums, goal).await;
    repair::mend_found(nodes, range, &sums, &fetched).await;
    if fetched.is_good.contains(&false) {
        let is_final = fetched.answered.len() == nodes.copies();
        return Err(if is_final && fetched.has_gaps { Fault::Storage } else { failure(is_final) });
    }
    Ok(fetched.data)
}

async fn write(disk: &Shared, mut piece: Piece, deadline: Instant) -> Result<(), Fault> {
    let range = block::around(piece.offset, piece.len);
    let _turn = disk.order.lock(range.clone(), Access::Exclusive).await;
    if piece.verb == Verb::Punch && disk.known.borrow().is_unwritten(range.start / OBJECT) {
        return Ok(());
    }
    let mut data = piece.data.take();
    if piece.len < range.end - range.start {
        data = Some(fill_blocks(disk, &piece, data, deadline).await?);
        piece.verb = Verb::Write;
    }
    let zeros = || vec![*ZEROS; (piece.len / BLOCK) as usize];
    let sums = data.as_deref().map_or_else(zeros, block::sums);
    let data = data.map(Buf::share);
    let attempt = async || send(disk, &piece, &sums, data.clone(), deadline).await;
    match disk.nodes.persist(deadline, attempt).await {
        Err(Fault::NoSpace)
            if piece.verb == Verb::Punch && settles_as_zeros(disk, &range).await =>
        {
            if piece.durable { flush(&disk.nodes, deadline).await } else { Ok(()) }
        }
        done => done,
    }
}

/// A full node has no room for the tags of a trim where it has refused every write, and needs none.
async fn settles_as_zeros(disk: &Shared, range: &Range<u64>) -> bool {
    let object = range.start / OBJECT;
    let _lock = disk.access.lock(extent(object), Access::Exclusive).await;
    settle(disk, object).await;
    // Any may have carried it out, and failed only to sync it.
    for peer in disk.nodes.replicas(object) {
        disk.nodes.roster.borrow_mut().peers[peer].note_write(object);
    }
    let known = disk.known.borrow();
    !known.ragged.contains(&object) && known.get(range).iter().all(|&sum| sum == *ZEROS)
}

/// Completes the first and the last block of a write with what the disk has there.
async fn fill_blocks(
    disk: &Shared,
    &Piece { offset, len, .. }: &Piece,
    data: Option<Buf>,
    deadline: Instant,
) -> Result<Buf, Fault> {
    let (nodes, range) = (&disk.nodes, block::around(offset, len));
    let mut data = match data {
        Some(data) => data,
        None => {
            let zeros = nodes.calls.run(Op::alloc(BLOCK as usize).timeout(nodes.timeout)).await;
            let mut zeros = zeros.ok().and_then(|it| it.body).ok_or(Fault::Unavailable)?;
            zeros.fill(0);
            zeros
        }
    };
    // What lies past the disk's end is not read, or its last block could never be written whole.
    let end = range.end.min(nodes.roster.borrow().record.layout.size);
    data[(end - range.start) as usize..].fill(0);
    for edge in [range.start..offset, offset + len..end] {
        let count = edge.end - edge.start;
        if count > 0 {
            let block = block::around(edge.start, count);
            let old = nodes.persist(deadline, async || read(disk, &block, deadline).await).await?;
            let old = &old[(edge.start - block.start) as usize..][..count as usize];
            data[(edge.start - range.start) as usize..][..old.len()].copy_from_slice(old);
        }
    }
    Ok(data)
}

/// One attempt to put a write on every replica.
async fn send(
    Shared { nodes, known, access, .. }: &Shared,
    piece: &Piece,
    sums: &[block::Sum],
    data: Option<SharedBuf>,
    deadline: Instant,
) -> Result<(), Fault> {
    let (range, object) = (block::around(piece.offset, piece.len), piece.offset / OBJECT);
    let _lock = access.lock(range.clone(), Access::Exclusive).await;
    let (peers, left) =
        (nodes.replicas(object), deadline.saturating_duration_since(Instant::now()));
    // A write that cannot reach every replica goes to none, and so needs no settling.
    if peers.len() < nodes.copies() || left.is_zero() {
        return Err(Fault::Unavailable);
    }
    let header =
        Header { durable: piece.durable, ..nodes.next_write(piece.verb, range.clone(), sums) };
    let body = data.map_or(Buffers::None, Buffers::from);
    known.borrow_mut().expect_write(object);
    let results = nodes.fan_out(&peers, header, body, left).await;

    let mut known = known.borrow_mut();
    let Some(fault) = results.iter().find_map(|result| result.err()) else {
        known.set(&range, sums);
        return Ok(());
    };
    known.set(&range, &vec![UNKNOWN; sums.len()]);
    known.ragged.insert(object);
    if results.contains(&Err(Fault::Unavailable)) {
        known.abandoned.insert(object);
    }
    Err(fault)
}

/// Makes durable what the nodes have acknowledged so far.
pub(super) async fn flush(nodes: &Nodes, deadline: Instant) -> Result<(), Fault> {
    let written: Vec<u64> = nodes.roster.borrow().peers.iter().map(|peer| peer.written).collect();
    let flush_one = async |peer: usize, written: u64| {
        if nodes.roster.borrow().peers[peer].flushed < written {
            let left = deadline.saturating_duration_since(Instant::now());
            nodes.call(peer, nodes.header(Verb::Flush, 0..0), None, left).await?;
            nodes.roster.borrow_mut().peers[peer].note_flush(written);
        }
        Ok(())
    };
    let flush_one = &flush_one;
    let flushes = written.into_iter().enumerate().map(|(peer, written)| {
        nodes.persist(deadline, async move || flush_one(peer, written).await)
    });
    join_all(flushes).await.into_iter().collect()
}
