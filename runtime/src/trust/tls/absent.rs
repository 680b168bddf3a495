//! Without the `tls` feature neither type has a value, so nothing else has to ask for the feature.

use super::{Pem, TlsFiles};
use crate::error::{Error, ErrorKind, Result};
use std::os::fd::BorrowedFd;

pub(super) enum Engine {}

fn not_built() -> Error {
    let detail = "this build of verbring has no TLS; build it with `--features tls`";
    Error::new(ErrorKind::Unavailable, detail)
}

impl Engine {
    pub(super) fn check_built() -> Result<()> {
        Err(not_built())
    }

    pub(super) fn new(_: &Pem, _: &TlsFiles) -> Result<Self> {
        Err(not_built())
    }

    pub(super) fn dial(&self, _: &str) -> Result<Session> {
        match *self {}
    }

    pub(super) fn accept(&self) -> Result<Session> {
        match *self {}
    }
}

pub(crate) enum Session {}

impl Session {
    pub(crate) fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub(crate) fn has_unsent(&self) -> bool {
        match *self {}
    }

    pub(crate) fn send(&mut self, _: BorrowedFd<'_>) {
        match *self {}
    }

    pub(crate) fn encrypt(&mut self, _: &[u8]) -> usize {
        match *self {}
    }

    pub(crate) fn decrypt(&mut self, _: &mut &[u8]) -> Result<()> {
        match *self {}
    }

    pub(crate) fn plaintext(&mut self) -> Result<&[u8]> {
        match *self {}
    }

    pub(crate) fn consume(&mut self, _: usize) {
        match *self {}
    }

    pub(crate) fn binding(&self) -> Result<[u8; 32]> {
        match *self {}
    }

    pub(crate) fn identity(&self) -> Result<String> {
        match *self {}
    }

    pub(crate) fn close(&mut self, _: BorrowedFd<'_>) {
        match *self {}
    }
}
