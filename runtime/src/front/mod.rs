//! Front ends that share one ring among many threads or tasks. They sit on the application API.
//! Channels and servers are written once, as futures, which the threads' front end blocks on.

mod batching;
pub mod blocking;
mod channel;
mod dispatcher;
#[cfg(feature = "nonblocking")]
pub mod nonblocking;
mod operations;
mod reply_shares;
mod scope;
mod server;

pub use server::{Call, HandlerResult, Reply};
