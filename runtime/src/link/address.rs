//! Addresses as people write them: `shm://name`, `shm:///a/path`, `rdma://host:port`,
//! `tcp://host:port`, and lists of those with commas between. The last two may end in `+standby`
//! and `+from=IP`.

use super::setup::Target;
use crate::error::{Error, ErrorKind, Result};
use crate::info::{MAX_PATHS, Transport};
use crate::sys::interfaces::index_of;
use crate::sys::socket_file::MAX_PATH;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};

const MAX_IN_LIST: usize = 16;
/// What is left of an abstract socket's name after our prefix, in round figures.
const MAX_NAME: usize = 90;

/// Whether what follows `shm://` is a file's path. `/name` alone is a name, as for `shm_open`.
pub(crate) fn is_path(text: &str) -> bool {
    text.strip_prefix('/').is_some_and(|rest| rest.contains('/'))
}

/// What a host name stands for; the ports mean nothing.
pub(crate) type Found = Result<Vec<SocketAddr>>;

/// Blocks. It also reads the short forms of IPv4 addresses that `ping` does, such as `127.1`.
pub(crate) fn look_up(name: &str) -> Found {
    (name, 0).to_socket_addrs().map(Iterator::collect).map_err(|cause| {
        let detail = format!("{cause}; check the name, or give an IP address");
        Error::new(ErrorKind::Unreachable, detail)
    })
}

/// Whether only this host could reach a listener on these addresses: each is shm, or tcp on
/// loopback. It looks names up, and so may block.
pub fn stays_on_host(addresses: &str) -> Result<bool> {
    let is_local = |target: &Target| match target {
        Target::Name(_) => true,
        Target::Socket(socket) => socket.ip().is_loopback(),
    };
    for address in Address::parse_list(addresses)? {
        // rdma_cm takes a loopback address for a wildcard.
        if address.transport == Transport::Rdma {
            return Ok(false);
        }
        let found = address.host().map_or(Ok(Vec::new()), look_up);
        let targets = found.and_then(|found| address.targets(&found));
        if !targets.map_err(|error| error.about(&address))?.iter().all(is_local) {
            return Ok(false);
        }
    }
    Ok(true)
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Place {
    Known(Target),
    /// With the name of its interface, whose number may change.
    Scoped(SocketAddrV6, String),
    Host(String, u16),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub transport: Transport,
    /// Where it stood in the list as that was written.
    pub rank: usize,
    place: Place,
    pub is_standby: bool,
    /// The local address to dial it from.
    pub source: Option<IpAddr>,
}

/// What a list is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Listen,
    Connect,
    AllPaths,
}

impl Address {
    pub(crate) fn new(transport: Transport, target: Target) -> Self {
        Self { transport, rank: 0, place: Place::Known(target), is_standby: false, source: None }
    }

    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>> {
        let text = text.trim_end();
        let entries = text.strip_suffix(',').unwrap_or(text).split(',').map(str::trim);
        if entries.clone().count() > MAX_IN_LIST {
            let detail = format!("an address list has at most {MAX_IN_LIST} entries; name fewer");
            return Err(Error::new(ErrorKind::InvalidInput, detail));
        }
        let bad = |entry: &str, remedy: &str| {
            let shown: String = entry.chars().take(120).collect();
            Error::new(ErrorKind::InvalidInput, format_args!("bad address \"{shown}\"; {remedy}"))
        };
        let parse = |(rank, entry)| Self::parse(rank, entry).map_err(|remedy| bad(entry, remedy));
        entries.enumerate().map(parse).collect()
    }

    /// As [`Self::parse_list`], and refuses what makes no sense for the purpose.
    pub(crate) fn parse_for(purpose: Purpose, text: &str) -> Result<Vec<Self>> {
        let list = Self::parse_list(text)?;
        let invalid = |detail: &str| Error::new(ErrorKind::InvalidInput, detail);
        if purpose == Purpose::AllPaths && list.len() > MAX_PATHS {
            let count = list.len();
            return Err(invalid(&format!(
                "{count} paths are over the limit of {MAX_PATHS}; name fewer"
            )));
        }
        for address in &list {
            let detail = match purpose {
                Purpose::Listen if address.is_standby || address.source.is_some() => {
                    "`+standby` and `+from` are for the side that connects; leave them out"
                }
                Purpose::Connect if address.is_standby => {
                    "only a connect with all paths has standbys; ask for that, or leave `+standby` out"
                }
                Purpose::AllPaths if address.transport == Transport::Shm => {
                    "only rdma and tcp addresses can be paths; leave this one out"
                }
                _ => continue,
            };
            return Err(invalid(detail).about(address));
        }
        Ok(list)
    }

    fn parse(rank: usize, entry: &str) -> Result<Self, &'static str> {
        const OPTIONS: &str = "end it with nothing but +standby and +from=IP";
        // A name on shm may have a plus in it.
        let is_shm = entry.get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("shm:"));
        let mut parts = entry.splitn(if is_shm { 1 } else { usize::MAX }, '+').map(str::trim);
        let (transport, place) = parse(parts.next().unwrap_or_default())?;
        let mut address = Self { transport, rank, place, is_standby: false, source: None };
        for option in parts.map(str::to_ascii_lowercase) {
            match option.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
                None if option == "standby" => address.is_standby = true,
                Some(("from", ip)) if address.source.is_none() => {
                    let ip = ip.strip_prefix('[').and_then(|ip| ip.strip_suffix(']')).unwrap_or(ip);
                    address.source = Some(without_prefix_length(ip, 128).parse().or(Err(OPTIONS))?);
                }
                _ => return Err(OPTIONS),
            }
        }
        Ok(address)
    }

    /// The name that has to be [looked up](look_up), if any.
    pub(crate) fn host(&self) -> Option<&str> {
        if let Place::Host(name, _) = &self.place { Some(name) } else { None }
    }

    pub(crate) fn is_path(&self) -> bool {
        matches!(&self.place, Place::Known(Target::Name(name)) if is_path(name))
    }

    /// `found` is what its [host](Self::host) stands for.
    pub(crate) fn targets(&self, found: &[SocketAddr]) -> Result<Vec<Target>> {
        match &self.place {
            Place::Known(Target::Socket(socket)) => Ok(vec![target(*socket, socket.port())]),
            Place::Known(name) => Ok(vec![name.clone()]),
            Place::Scoped(socket, interface) => {
                let scoped = SocketAddrV6::new(*socket.ip(), 0, 0, index_of(interface)?);
                Ok(vec![target(scoped.into(), socket.port())])
            }
            Place::Host(_, port) => {
                let mut targets = Vec::new();
                for one in found.iter().map(|&socket| target(socket, *port)) {
                    targets.extend((!targets.contains(&one)).then_some(one));
                }
                Ok(targets)
            }
        }
    }
}

/// `::ffff:192.0.2.1` is an IPv4 address, and needs an IPv4 socket.
fn target(mut socket: SocketAddr, port: u16) -> Target {
    socket.set_ip(socket.ip().to_canonical());
    socket.set_port(port);
    Target::Socket(socket)
}

fn parse(text: &str) -> Result<(Transport, Place), &'static str> {
    const FORMS: &str = "write shm://NAME, rdma://HOST:PORT or tcp://HOST:PORT";
    let (scheme, rest) = text.split_once("://").ok_or(FORMS)?;
    let most = if is_path(rest) { MAX_PATH } else { MAX_NAME };
    let transport = match scheme.to_ascii_lowercase().as_str() {
        "shm" if (1..=most).contains(&rest.len()) && !rest.contains(char::is_control) => {
            return Ok((Transport::Shm, Place::Known(Target::Name(rest.into()))));
        }
        "shm" => return Err("give it a name of 1 to 90 printable bytes, or a path of up to 107"),
        "rdma" => Transport::Rdma,
        "tcp" => Transport::Tcp,
        _ => return Err(FORMS),
    };
    let parts = rest.trim_end_matches('/').rsplit_once(':');
    let (host, port) = parts
        .and_then(|(host, port)| Some((host, port.parse().ok()?)))
        .ok_or("end it with a port, :0 to :65535")?;
    let place = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inside) => parse_ipv6(inside, port),
        None => parse_ipv4_or_name(host, port),
    };
    let remedy = "name a host, an IPv4 address, or an IPv6 address in brackets, as in [::1]:7471";
    Ok((transport, place.ok_or(remedy)?))
}

/// `ip address` prints the network's size after each address.
fn without_prefix_length(text: &str, most: u8) -> &str {
    let is_length = |(_, bits): &(&str, &str)| bits.parse().is_ok_and(|bits: u8| bits <= most);
    text.rsplit_once('/').filter(is_length).map_or(text, |(address, _)| address)
}

fn parse_ipv4_or_name(host: &str, port: u16) -> Option<Place> {
    if let Ok(address) = without_prefix_length(host, 32).parse::<Ipv4Addr>() {
        return Some(Place::Known(Target::Socket((address, port).into())));
    }
    let is_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
    ((1..=254).contains(&host.len()) && host.chars().all(is_name))
        .then(|| Place::Host(host.into(), port))
}

fn parse_ipv6(host: &str, port: u16) -> Option<Place> {
    let (address, zone) = without_prefix_length(host, 128).split_once('%').unzip();
    let address = without_prefix_length(address.unwrap_or(host), 128).parse().ok()?;
    let zone = zone.unwrap_or("0");
    if let Ok(index) = zone.parse() {
        return Some(Place::Known(Target::Socket(
            SocketAddrV6::new(address, port, 0, index).into(),
        )));
    }
    (!zone.is_empty() && zone.chars().all(|letter| letter.is_ascii_graphic()))
        .then(|| Place::Scoped(SocketAddrV6::new(address, port, 0, 0), zone.into()))
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}://", self.transport)?;
        match &self.place {
            Place::Known(Target::Socket(socket)) => write!(out, "{socket}"),
            Place::Known(Target::Name(name)) => write!(out, "{name}"),
            Place::Scoped(socket, zone) => {
                write!(out, "[{}%{zone}]:{}", socket.ip(), socket.port())
            }
            Place::Host(name, port) => write!(out, "{name}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests;
