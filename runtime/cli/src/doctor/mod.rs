//! `verbring doctor`. It changes nothing, and talks only to itself.

mod devices;
mod host;
mod limits;
mod loopback;
mod namespaces;

use crate::print;
use crate::show::plain;
use std::fmt::{self, Display};
use std::fs;
use std::path::Path;
use verbring::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Ok,
    /// It works, but slower or without RDMA.
    Warn,
    /// Something that is there does not work.
    Fail,
}

#[derive(Debug)]
struct Finding {
    verdict: Verdict,
    topic: &'static str,
    text: String,
    /// The command that mends it.
    remedy: Option<String>,
}

impl Finding {
    fn ok(topic: &'static str, text: impl Display) -> Self {
        Self { verdict: Verdict::Ok, topic, text: text.to_string(), remedy: None }
    }

    fn warn(topic: &'static str, text: impl Display, remedy: impl Display) -> Self {
        Self { verdict: Verdict::Warn, remedy: Some(remedy.to_string()), ..Self::ok(topic, text) }
    }

    fn fail(topic: &'static str, text: impl Display, remedy: impl Display) -> Self {
        Self { verdict: Verdict::Fail, ..Self::warn(topic, text, remedy) }
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        writeln!(out, "{verdict:4}  {:10}  {}", self.topic, plain(&self.text))?;
        // A command is pasted as it stands, and systemd's cgroups have backslashes in their names.
        let command = |remedy: &str| Vec::from_iter(remedy.split('\\').map(plain)).join("\\");
        self.remedy.iter().try_for_each(|remedy| writeln!(out, "{:18}$ {}", "", command(remedy)))
    }
}

/// A small file's text; empty if it cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// The names in a directory, in order.
fn list(path: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_by(|one, other| (one.len(), one).cmp(&(other.len(), other)));
    names
}

pub(crate) fn run() -> Result<()> {
    let root = Path::new("/");
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let addresses = interfaces.iter().filter(|interface| !interface.is_link_local());
    let addresses: Vec<_> = addresses.map(|one| (one.name.as_str(), one.ip())).collect();
    let survey = devices::survey(root, &addresses);
    let calls = loopback::calls(&survey.addresses);
    let findings = [devices::libraries()].into_iter().chain(survey.findings);
    let names: Vec<_> = addresses.iter().map(|&(name, _)| name).collect();
    let findings = findings.chain(limits::findings(root)).chain(namespaces::findings(root, &names));
    let mut failures = 0;
    for finding in findings.chain(host::findings(root)).chain(calls) {
        failures += usize::from(finding.verdict == Verdict::Fail);
        print(&finding.to_string())?;
    }
    match failures {
        0 => Ok(()),
        _ => Err(Error::new(
            ErrorKind::Unavailable,
            format_args!("{failures} of the checks failed; run the command under each"),
        )),
    }
}
