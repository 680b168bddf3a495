//! Reading round the sectors that a medium has lost.

use crate::block::{BLOCK, UNREADABLE};
use rustix::io::Errno;
use std::io;
use std::path::Path;

/// With O_DIRECT a medium error comes as ENODATA, and a protection error as EILSEQ.
pub(super) fn is_bad_sector(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::NODATA | Errno::ILSEQ))
}

/// Has `read` fill `into`, and if that meets a bad sector, each 4 KiB of the file on its own. Returns which of
/// those, counted from the first, cannot be read; they fail their checksums.
pub(super) fn read_by_pages(
    place: &Path,
    offset: u64,
    into: &mut [u8],
    read: impl Fn(u64, &mut [u8]) -> io::Result<()>,
) -> io::Result<Vec<usize>> {
    let (mut unreadable, mut at) = (Vec::new(), offset);
    match read(offset, into) {
        Err(error) if is_bad_sector(&error) => {}
        done => return done.map(|()| unreadable),
    }
    let (first, rest) = into.split_at_mut(into.len().min((BLOCK - offset % BLOCK) as usize));
    for (nth, page) in [first].into_iter().chain(rest.chunks_mut(BLOCK as usize)).enumerate() {
        match read(at, page) {
            Err(error) if is_bad_sector(&error) => {
                tracing::error!("{place:?}: cannot read byte {at}: {error}");
                page.fill(UNREADABLE);
                unreadable.push(nth);
            }
            done => done?,
        }
        at += page.len() as u64;
    }
    Ok(unreadable)
}
