//! A test bed on the public API. One thread steps every client, so that the same case runs on real
//! links in real time and on the simulated NIC in virtual time.

#![allow(dead_code, unused_imports, reason = "each test program uses a part of it")]

mod bytes;
mod credentials;
mod daemon;
mod end;
mod files;
mod ground;
mod heap;
mod holdings;
mod net;
mod outcomes;
mod relay;
mod setup;
mod side;
mod simulated;

pub use bytes::{Bytes, KIB, MIB, PAGE, SMALL};
#[cfg(feature = "tls")]
pub use credentials::Authority;
pub use credentials::{secret, secret_text};
pub use daemon::{DaemonProcess, serve_if_asked};
pub use end::{End, Failure, Listener, Ticket};
pub use files::{anonymous, file_on_disk, mapped};
pub use heap::Heap;
pub use holdings::Holdings;
pub use net::{MOMENT, Net, PATIENCE};
pub use outcomes::Expect;
pub use relay::Relay;
pub use setup::{Link, MAX_MESSAGE, Place, Setup, unique_name};
pub use side::Side;
