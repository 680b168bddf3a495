//! The daemon's socket, spoken by hand from the manual and not through the library.

use crate::support::DEADLINE;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde_json::Value;
use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

const SPACE: usize = rustix::cmsg_space!(ScmRights(253));

pub fn frame(versions: [u16; 2], body: &str) -> Vec<u8> {
    let ([oldest, newest], len) = (versions.map(u16::to_le_bytes), body.len() as u32);
    [b"verbrngd", &oldest[..], &newest, &len.to_le_bytes(), body.as_bytes()].concat()
}

pub struct Raw(pub UnixStream);

pub struct Message {
    pub prefix: [u8; 16],
    pub text: String,
    pub fds: Vec<OwnedFd>,
}

impl Message {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn assert_error(&self, kind: verbring::ErrorKind, words: &str) {
        assert!(self.json()["error"]["code"] == kind as u8, "{}", self.text);
        assert!(self.text.contains(words), "{}", self.text);
    }
}

impl Raw {
    pub fn connect(socket: &Path) -> Self {
        Self(UnixStream::connect(socket).unwrap())
    }

    pub fn send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(fds)));
        let sent = sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
        assert_eq!(sent, Ok(bytes.len()));
    }

    pub fn receive(&self) -> Message {
        self.0.set_read_timeout(Some(DEADLINE)).unwrap();
        let (mut prefix, mut space) = ([0; 16], [MaybeUninit::uninit(); SPACE]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
        let got = recvmsg(&self.0, &mut [IoSliceMut::new(&mut prefix)], &mut control, flags);
        assert_eq!(got.unwrap().bytes, 16);
        let fds = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(fds) => fds.collect(),
            _ => Vec::new(),
        });
        let mut body = vec![0; u32::from_le_bytes(*prefix.last_chunk().unwrap()) as usize];
        (&self.0).read_exact(&mut body).unwrap();
        Message { prefix, text: String::from_utf8(body).unwrap(), fds: fds.collect() }
    }

    pub fn ask(&self, body: &str, fds: &[BorrowedFd<'_>]) -> Message {
        self.send(&frame([2, 2], body), fds);
        self.receive()
    }

    pub fn attach(&self, config: &verbring::Config) -> Message {
        self.ask(&serde_json::json!({ "attach": { "config": config } }).to_string(), &[])
    }
}
