//! Front ends that share one ring among many threads or tasks. They sit on the application API.

pub mod blocking;
mod dispatcher;
#[cfg(feature = "tokio")]
pub mod tokio;
