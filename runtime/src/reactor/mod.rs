//! The reactor: it drains the rings, drives the protocol and owns the links.

mod admission;
mod attachment;
#[cfg(any(test, fuzzing))]
mod bare;
mod context;
mod embedded;
mod event_loop;
mod hot;
mod runtime;
mod stop;
mod usage;

pub(crate) use admission::{Admission, Port};
#[cfg(any(test, fuzzing))]
pub(crate) use bare::Bare;
pub use context::{Context, ContextHandle};
pub use runtime::Runtime;

#[cfg(test)]
mod tests;
