//! Making data and tags agree again after a write that did not finish.

use super::objects::Objects;
use super::tags::Tags;
use crate::block::{BLOCK, BLOCKS, SALVAGED, Sum, Tag, UNKNOWN, UNWRITTEN};
use crate::protocol::{Header, Verb};
use std::io;

/// Gives its new tag to each block that a write has reached. The others keep data and tag.
pub(super) fn finish_write(
    objects: &Objects,
    tags: &Tags,
    header: &Header,
    sums: &[Sum],
) -> io::Result<()> {
    let (old, version) = (tags.get(header.blocks())?, header.version());
    let is_older = |tag: &Option<Tag>| tag.is_some_and(|tag| tag.version < version);
    if !old.iter().any(is_older) {
        return Ok(());
    }
    let found = objects.sums(header.blocks())?;
    for (nth, block) in header.blocks().enumerate() {
        if is_older(&old[nth]) && found[nth] == sums[nth] {
            tags.put(block, [Tag { version, sum: sums[nth], lacks_data: false }])?;
        }
    }
    Ok(())
}

/// After a power cut, takes an object's blocks as they are, in a version that loses to any other.
pub(super) fn salvage(objects: &Objects, tags: &Tags, object: u64) -> io::Result<()> {
    let blocks = object * BLOCKS as u64..(object + 1) * BLOCKS as u64;
    let (stored, found) = (tags.get(blocks.clone())?, objects.sums(blocks.clone())?);
    for ((block, tag), sum) in blocks.zip(stored).zip(found) {
        match tag.filter(|tag| tag.sum != sum && !tag.lacks_data) {
            None => {}
            Some(Tag { version: UNWRITTEN, .. }) => objects
                .change(&Header::new(Verb::Punch, block * BLOCK..(block + 1) * BLOCK), &[])?,
            Some(tag) if sum == UNKNOWN => tags.put(block, [Tag { lacks_data: true, ..tag }])?,
            Some(_) => tags.put(block, [Tag { version: SALVAGED, sum, lacks_data: false }])?,
        }
    }
    Ok(())
}
