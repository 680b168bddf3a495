//! From format 1, which had the same objects and no tags.
//!
//! No object is changed, and the record is replaced last, so a migration that is killed starts
//! again. Each node tags what it has; the gateway then compares the copies.

use super::files::{read_json, write_json};
use super::objects::Objects;
use super::store::RECORD;
use super::tags::Tags;
use crate::block::{BLOCKS, INHERITED, Tag, UNKNOWN};
use crate::progress::Progress;
use crate::record::{Held, Layout, OBJECT, Record, State};
use serde::Deserialize;
use std::io;
use std::path::Path;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OldRecord {
    size: u64,
    copies: usize,
    nodes: Vec<u64>,
    seed: u64,
    epoch: u64,
}

/// Does nothing unless the folder has a format 1 record that names this node.
pub(super) fn migrate(folder: &Path, node: u64, direct: bool) -> io::Result<()> {
    use io::ErrorKind::{InvalidData, NotADirectory};
    let old = match read_json(&folder.join(RECORD)) {
        Err(error) if matches!(error.kind(), InvalidData | NotADirectory) => None,
        old => old?,
    };
    let Some(OldRecord { size, copies, nodes, seed, epoch }) = old else { return Ok(()) };
    let Some(place) = nodes.iter().position(|&id| id == node) else { return Ok(()) };
    let mut held = Held { record: Record::new(Layout { size, copies, nodes, seed }, epoch), place };
    if !held.is_sound() {
        return Ok(());
    }

    // Until the copies have been compared, any may be the wrong one.
    held.record.members[place].state = State::Behind;
    let objects = Objects::new(folder, direct);
    let mut list = objects.list()?;
    list.retain(|object| object * OBJECT < size);
    let progress = Progress::start(format!("migrating {folder:?} to format 2"), list.len());
    Tags::create(folder, size, |tags| {
        for object in list {
            let first = object * BLOCKS as u64;
            // The tags are about to be durable, and must not describe bytes that are not.
            objects.sync(object)?;
            let sums = objects.sums(first..first + BLOCKS as u64)?;
            if sums.contains(&UNKNOWN) {
                let why = "cannot be read; try again, or empty the node if others have copies";
                return Err(io::Error::other(format!("the object {object:08x} {why}")));
            }
            let tag = |sum| Tag { version: INHERITED, sum, lacks_data: false };
            tags.put(first, sums.into_iter().map(tag))?;
            progress.advance();
        }
        Ok(())
    })?;
    write_json(folder, RECORD, &held)
}
