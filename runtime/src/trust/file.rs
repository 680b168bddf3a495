//! Reading credentials as people save them. No error here quotes what it read.

use crate::error::{Error, ErrorKind, Result};
use rustix::process::geteuid;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use zeroize::Zeroizing;

/// Who may read a file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Readers {
    Anyone,
    Owner,
}

pub(super) fn invalid(detail: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, detail)
}

/// The file's text, of at most `most` bytes. The caller names the file in an error.
pub(super) fn read(path: &Path, readers: Readers, most: usize) -> Result<Zeroizing<String>> {
    let unreadable = |cause: io::Error| match cause.kind() {
        io::ErrorKind::PermissionDenied => Error::system("read it", cause),
        _ => invalid(format_args!("cannot read it: {cause}; check the path")),
    };
    let file = File::open(path).map_err(unreadable)?;
    if readers == Readers::Owner {
        check_private(&file.metadata().map_err(unreadable)?)?;
    }
    // With room for all of it, so that growing leaves no copy behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(most + 1));
    file.take(most as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > most {
        return Err(invalid(format_args!("it has over {} KiB; check the path", most >> 10)));
    }
    Ok(decode(&bytes))
}

/// A group may read another user's file, since that is how root hands one to a service.
fn check_private(file: &Metadata) -> Result<()> {
    let forbidden = if file.uid() == geteuid().as_raw() { 0o066 } else { 0o026 };
    if file.mode() & forbidden == 0 || !(file.is_file() || file.file_type().is_fifo()) {
        return Ok(());
    }
    let detail = format!(
        "others can read or change it (mode {:03o}); run `chmod 600` on it",
        file.mode() & 0o777
    );
    Err(Error::new(ErrorKind::PermissionDenied, detail))
}

/// UTF-8, or the UTF-16 that PowerShell's `>` writes, without any byte order mark.
pub(super) fn decode(bytes: &[u8]) -> Zeroizing<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = Zeroizing::new(Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit)));
        String::from_utf16_lossy(&units)
    };
    Zeroizing::new(match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    })
}
