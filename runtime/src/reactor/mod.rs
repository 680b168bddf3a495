//! The reactor: it drains the rings, drives the protocol and owns the links.
//!
//! A `Reactor` asks its `PollSet` which queues have work, and hands each to its `ClientCtx`. That
//! takes entries from a `SubmissionQueue` to a `Connection`, and frames from its link back.
//! A connection with several links has `Paths` in the place of one.

mod added_memory;
mod backstop;
mod bulk_line;
mod client;
mod commands;
mod connection;
mod connections;
mod device_set;
mod dial;
mod event_loop;
mod listeners;
mod path;
mod paths;
mod persistence;
mod poll_set;
mod resources;
mod submissions;
mod usage;
mod waits;
mod watched_link;

pub(crate) use client::ClientCtx;
pub(crate) use event_loop::{Mail, Reactor};
#[cfg(any(test, fuzzing))]
pub(crate) use submissions::{Fault, SubmissionQueue};
