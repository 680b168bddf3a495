//! libverbring. The documentation of each item here becomes `include/verbring.h`, and the rules
//! that every caller must keep are at the top of that file.
#![allow(non_camel_case_types, reason = "types have the names that C knows them by")]

mod buf;
mod channel;
mod client;
mod completion;
mod config;
mod context;
mod cqe_slot;
mod error;
mod foreign;
mod handle;
mod kept_headers;
mod log;
mod op;
mod paths;
mod prepare;
mod prometheus;
mod region;
mod ring;
mod security;
mod server;
mod shared_ring;
mod signalled;
mod small;
mod table;
mod waker;
mod wrap;
