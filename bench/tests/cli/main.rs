//! The bench as its users meet it: real processes, over shm and loopback tcp.

mod bad_input;
mod cases;
mod corruption;
mod faults;
mod outputs;
mod security;
mod storage;
mod support;
