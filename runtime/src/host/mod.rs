//! Who runs a reactor (its owner, a pinned thread, or its one client's rings), and attaching
//! clients to it. This is the one place that knows both the API and the reactor.

mod admission;
#[cfg(any(test, fuzzing))]
mod bare;
mod context;
mod embedded;
mod runtime;
mod stop;

pub(crate) use admission::{Admission, Port, RemoteClient};
#[cfg(any(test, fuzzing))]
pub(crate) use bare::Bare;
pub use context::{Context, ContextHandle};
pub use runtime::Runtime;

#[cfg(test)]
mod tests;
