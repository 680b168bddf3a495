//! Memory that an application has mapped, or has as a file.

use super::{Bytes, End};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use tempfile::NamedTempFile;
use verbring::{Event, HeapBuf, Memory, Op};

/// In the folder that every user can write, and that outlasts a reboot.
pub fn file_on_disk(bytes: Bytes) -> NamedTempFile {
    let mut file = NamedTempFile::new_in("/var/tmp").unwrap();
    file.write_all(&bytes.to_vec()).unwrap();
    file
}

pub fn anonymous(bytes: Bytes) -> HeapBuf {
    let mut pages = memmap2::MmapMut::map_anon(bytes.len).unwrap();
    bytes.fill(&mut pages);
    HeapBuf::new(pages)
}

pub fn mapped(file: &File) -> HeapBuf {
    // SAFETY: nothing else changes the file while the test uses its bytes.
    HeapBuf::new(unsafe { memmap2::MmapMut::map_mut(file) }.unwrap())
}

impl End<'_> {
    #[track_caller]
    pub fn add(&self, addition: Op<'_>) -> Memory {
        match self.run(addition).result {
            Ok(Event::MemoryAdded(memory)) => memory,
            other => panic!("not added: {other:?}"),
        }
    }

    #[track_caller]
    pub fn add_file(&self, file: &impl AsFd) -> Memory {
        self.add(Op::add_file(file.as_fd()))
    }
}
