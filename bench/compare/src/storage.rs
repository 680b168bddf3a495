//! The storage load, as verbring-bench and `ucx-load.c` are each asked for it.

use crate::Result;
use crate::figures::Figures;
use crate::subject::{Setting, output};
use std::fmt;
use std::process::Command;
use verbring_bench::units;

/// The bytes of header on every call and reply.
const HEADER: usize = 48;

/// Which way a block of this many bytes goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Small,
    Write(usize),
    Read(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Load {
    pub link: &'static str,
    pub kind: Kind,
    pub connections: usize,
    pub is_random: bool,
    /// Calls in flight over all connections.
    pub depth: usize,
}

impl Load {
    pub fn shm(kind: Kind, connections: usize, depth: usize) -> Self {
        Self { link: "shm", kind, connections, is_random: false, depth }
    }

    /// Of the request and of the reply.
    fn bodies(&self) -> (usize, usize) {
        match self.kind {
            Kind::Small => (0, 0),
            Kind::Write(size) => (size, 0),
            Kind::Read(size) => (0, size),
        }
    }

    fn order(&self) -> &'static str {
        if self.is_random { "random" } else { "turn" }
    }

    /// Such as `shm-write-4k-c64-q1`.
    pub fn name(&self) -> String {
        let short = |size: usize| match size % 1024 {
            0 => format!("{}k", size / 1024),
            _ => size.to_string(),
        };
        let kind = match self.kind {
            Kind::Small => "small".to_owned(),
            Kind::Write(size) => format!("write-{}", short(size)),
            Kind::Read(size) => format!("read-{}", short(size)),
        };
        let order = if self.is_random { "-random" } else { "" };
        format!("{}-{kind}-c{}-q{}{order}", self.link, self.connections, self.depth)
    }

    /// For `verbring-bench run`, but for the idle policy.
    pub fn bench_options(&self) -> String {
        let (Self { link, connections, depth, .. }, (request, reply)) = (self, self.bodies());
        format!(
            "--mode embedded --transport {link} --header {HEADER} --timeout 20s -s {request} \
             --reply-size {reply} --connections {connections} --order {} -q {depth}",
            self.order()
        )
    }

    pub fn ucx_transports(&self) -> &'static str {
        if self.link == "shm" { "sm" } else { self.link }
    }

    /// For `ucx-load`, but for the CPUs and times.
    pub fn ucx_arguments(&self) -> String {
        let (request, reply) = self.bodies();
        format!("{} {} {} {HEADER} {request} {reply}", self.connections, self.order(), self.depth)
    }

    pub fn run_on_ucx(&self, setting: &Setting) -> Result<Figures> {
        let mut command = Command::new(setting.bench.with_file_name("ucx-load"));
        crate::peers::confine_ucx(&mut command, self.ucx_transports(), "lo");
        command.args(self.ucx_arguments().split(' ')).args(setting.cpus.map(|cpu| cpu.to_string()));
        command.args([setting.warmup(), setting.time].map(|time| time.as_secs_f64().to_string()));
        let printed = output(&mut command, setting.deadline())?;
        // UCX logs to standard output too.
        let figures = printed.lines().find(|line| line.starts_with('{'));
        Ok(serde_json::from_str(figures.ok_or("it printed no figures")?)?)
    }
}

impl fmt::Display for Load {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Small => write!(out, "{} call, header only", self.link),
            Kind::Write(size) => write!(out, "{} write, {}", self.link, units::bytes(size as f64)),
            Kind::Read(size) => write!(out, "{} read, {}", self.link, units::bytes(size as f64)),
        }?;
        if self.connections > 1 {
            let order = if self.is_random { "at random" } else { "in turn" };
            write!(out, ", {} connections {order}", self.connections)?;
        }
        if self.depth > 1 {
            write!(out, ", depth {}", self.depth)?;
        }
        Ok(())
    }
}
