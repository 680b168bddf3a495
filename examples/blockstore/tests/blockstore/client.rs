//! A blocking NBD client that shares no code with the server, and can misbehave.

use crate::cluster::PATIENCE;
use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISC: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const WRITE_ZEROES: u16 = 6;
pub const FUA: u16 = 1;
pub const NO_HOLE: u16 = 2;
pub const EIO: u32 = 5;
pub const EINVAL: u32 = 22;
pub const ENOSPC: u32 = 28;

/// The data, or the error number.
pub type Reply = Result<Vec<u8>, u32>;

pub struct Nbd {
    socket: UnixStream,
    /// The length of each outstanding request's reply, by cookie.
    expected: HashMap<u64, u64>,
    last_cookie: u64,
}

impl Nbd {
    pub fn greet(path: &Path, flags: u32) -> Self {
        let socket = UnixStream::connect(path).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        let mut nbd = Self { socket, expected: HashMap::new(), last_cookie: 0 };
        assert_eq!(nbd.take(18), b"NBDMAGICIHAVEOPT\0\x03");
        nbd.put(&flags.to_be_bytes());
        nbd
    }

    pub fn open(path: &Path) -> Self {
        let mut nbd = Self::greet(path, 3);
        nbd.send_option(1, b"");
        nbd.take(10);
        nbd
    }

    pub fn put(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    pub fn take(&mut self, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn number(&mut self, len: u64) -> u64 {
        self.take(len).iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    pub fn is_closed(&mut self) -> bool {
        matches!(self.socket.read(&mut [0]), Ok(0))
    }

    pub fn send_option(&mut self, option: u32, data: &[u8]) {
        let words = [option, data.len() as u32].map(u32::to_be_bytes);
        self.put(&[b"IHAVEOPT", words.as_flattened(), data].concat());
    }

    /// The type and data of each reply, up to the final one.
    pub fn option(&mut self, option: u32, data: &[u8]) -> Vec<(u64, Vec<u8>)> {
        self.send_option(option, data);
        let mut replies = Vec::new();
        while replies.last().is_none_or(|(kind, _)| matches!(kind, 2 | 3)) {
            assert_eq!((self.number(8), self.number(4)), (0x3e889045565a9, option.into()));
            let (kind, len) = (self.number(4), self.number(4));
            replies.push((kind, self.take(len)));
        }
        replies
    }

    /// Sends a request's header, and returns its cookie.
    pub fn send(&mut self, kind: u16, flags: u16, offset: u64, len: u64) -> u64 {
        self.last_cookie += 1;
        let mut request = vec![0x25, 0x60, 0x95, 0x13];
        request.extend([flags, kind].map(u16::to_be_bytes).as_flattened());
        request.extend([self.last_cookie, offset].map(u64::to_be_bytes).as_flattened());
        request.extend((len as u32).to_be_bytes());
        self.put(&request);
        self.expected.insert(self.last_cookie, if kind == READ { len } else { 0 });
        self.last_cookie
    }

    pub fn send_write(&mut self, flags: u16, offset: u64, data: &[u8]) -> u64 {
        let cookie = self.send(WRITE, flags, offset, data.len() as u64);
        self.put(data);
        cookie
    }

    pub fn receive(&mut self) -> (u64, Reply) {
        assert_eq!(self.number(4), 0x6744_6698);
        let (error, cookie) = (self.number(4) as u32, self.number(8));
        let len = self.expected.remove(&cookie).expect("one reply to each request");
        (cookie, if error == 0 { Ok(self.take(len)) } else { Err(error) })
    }

    /// The next reply, which must be to the last request.
    pub fn answer(&mut self) -> Reply {
        let (cookie, reply) = self.receive();
        assert_eq!(cookie, self.last_cookie);
        reply
    }

    pub fn call(&mut self, kind: u16, flags: u16, offset: u64, len: u64) -> Result<(), u32> {
        self.send(kind, flags, offset, len);
        self.answer().map(drop)
    }

    pub fn read(&mut self, offset: u64, len: u64) -> Reply {
        self.send(READ, 0, offset, len);
        self.answer()
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), u32> {
        self.send_write(0, offset, data);
        self.answer().map(drop)
    }

    pub fn flush(&mut self) -> Result<(), u32> {
        self.call(FLUSH, 0, 0, 0)
    }

    #[track_caller]
    pub fn assert_holds(&mut self, offset: u64, data: &[u8]) {
        let found = self.read(offset, data.len() as u64).expect("the read failed");
        assert!(found == data, "wrong data in the {} bytes at {offset}", data.len());
    }
}
