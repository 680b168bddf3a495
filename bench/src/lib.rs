//! The insides of `verbring-bench`, shared with the comparison in `bench/compare`.
//!
//! This is no stable API: the command line and its output are.

#![doc(hidden)]

mod case;
mod child;
mod cli;
mod commands;
mod hello;
mod load;
mod output;
mod pattern;
mod placement;
mod rig;
mod security;
mod serve;
mod store;
mod touch;
mod tuning;

pub use case::{BodyKind, Case, Length, Operation, Order};
pub use child::Child;
pub use cli::{Run, main};
pub use load::{Clock, Latencies, Session, Watch};
pub use output::Percentiles;
pub use rig::Rig;
pub use serve::Server;
pub use verbring_cli::units;

use verbring::{Error, ErrorKind};

/// Something that the user asked for and cannot have. The text is made safe to print.
pub fn invalid(detail: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, detail)
}

/// For `map_err`: `doing` reads as in "cannot {doing}".
pub fn cannot<E: std::fmt::Display>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |cause| Error::new(ErrorKind::System, format_args!("cannot {doing}: {cause}"))
}
