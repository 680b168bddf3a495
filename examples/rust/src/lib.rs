//! The programs are in `src/bin`. This library only runs the manual's snippets as tests.

#[cfg(doctest)]
#[doc = include_str!("../../../docs/embedding.md")]
struct Embedding;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/getting-started.md")]
struct GettingStarted;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/daemon.md")]
struct Daemon;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/own-memory.md")]
struct OwnMemory;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/flow-control.md")]
struct FlowControl;
