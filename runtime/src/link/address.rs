//! Addresses as people write them: `shm://name`, `rdma://host:port`, `tcp://host:port`, and
//! lists of those with commas between.

use super::setup::Target;
use crate::error::{Error, ErrorKind, Result};
use crate::info::Transport;
use crate::sys::socket_file::MAX_PATH;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};

const MAX_IN_LIST: usize = 16;
/// What is left of an abstract socket's name after our prefix, in round figures.
const MAX_NAME: usize = 90;

/// Whether what follows `shm://` is a file's path. `/name` alone is a name, as for `shm_open`.
pub(crate) fn is_path(text: &str) -> bool {
    text.strip_prefix('/').is_some_and(|rest| rest.contains('/'))
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Place {
    Known(Target),
    /// `host:port`, to be looked up.
    Host(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub transport: Transport,
    place: Place,
}

impl Address {
    pub(crate) fn new(transport: Transport, target: Target) -> Self {
        Self { transport, place: Place::Known(target) }
    }

    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>> {
        if text.split(',').count() > MAX_IN_LIST {
            let detail = format!("an address list has at most {MAX_IN_LIST} entries; name fewer");
            return Err(Error::new(ErrorKind::InvalidInput, detail));
        }
        let bad = |entry: &str, remedy: &str| {
            let shown: String = entry.chars().take(120).collect();
            Error::new(ErrorKind::InvalidInput, format_args!("bad address \"{shown}\"; {remedy}"))
        };
        let entries = text.split(',').map(str::trim);
        entries.map(|entry| Self::parse(entry).map_err(|remedy| bad(entry, remedy))).collect()
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        const FORMS: &str = "write shm://NAME, rdma://HOST:PORT or tcp://HOST:PORT";
        let (scheme, rest) = text.split_once("://").ok_or(FORMS)?;
        let most = if is_path(rest) { MAX_PATH } else { MAX_NAME };
        let transport = match scheme.to_ascii_lowercase().as_str() {
            "shm" if (1..=most).contains(&rest.len()) && !rest.contains(char::is_control) => {
                return Ok(Self::new(Transport::Shm, Target::Name(rest.into())));
            }
            "shm" => {
                return Err("give it a name of 1 to 90 printable bytes, or a path of up to 107");
            }
            "rdma" => Transport::Rdma,
            "tcp" => Transport::Tcp,
            _ => return Err(FORMS),
        };
        let rest = rest.trim_end_matches('/');
        if let Ok(socket) = rest.parse::<SocketAddr>() {
            return Ok(Self::new(transport, Target::Socket(socket)));
        }
        let has_port = |(_, port): &(&str, &str)| port.parse::<u16>().is_ok();
        let (host, _) =
            rest.rsplit_once(':').filter(has_port).ok_or("end it with a port, :0 to :65535")?;
        let is_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        if !(1..=253).contains(&host.len()) || !host.chars().all(is_name) {
            return Err(
                "name a host, an IPv4 address, or an IPv6 address in brackets, as in [::1]:7471",
            );
        }
        Ok(Self { transport, place: Place::Host(rest.into()) })
    }

    pub(crate) fn needs_lookup(&self) -> bool {
        matches!(self.place, Place::Host(_))
    }

    /// Blocks if it [needs a lookup](Self::needs_lookup).
    pub(crate) fn resolve(&self) -> Result<Vec<Target>> {
        match &self.place {
            Place::Known(target) => Ok(vec![target.clone()]),
            Place::Host(host) => match host.to_socket_addrs() {
                Ok(found) => Ok(found.map(Target::Socket).collect()),
                Err(cause) => {
                    let detail = format!("{cause}; check the name, or give an IP address");
                    Err(Error::new(ErrorKind::Unreachable, detail))
                }
            },
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Known(Target::Socket(socket)) => write!(out, "{}://{socket}", self.transport),
            Place::Known(Target::Name(text)) | Place::Host(text) => {
                write!(out, "{}://{text}", self.transport)
            }
        }
    }
}

#[cfg(test)]
mod tests;
