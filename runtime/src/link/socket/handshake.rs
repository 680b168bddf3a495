//! One socket, from its connect or accept to its greeting: TLS, then the [`Exchange`].

use super::exchange::{Exchange, LONGEST, Step};
use super::stream::{Stream, say};
use super::{ActsFor, Greeted, Greeting, SocketLink};
use crate::error::{Error, ErrorKind, Result};
use crate::link::setup::{ClientParams, Policy, Refusal, Route};
use crate::sys::ParentFd;
use crate::trust::{Nonce, nonce};
use rustix::event::epoll::EventFlags;
use rustix::net::sockopt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

pub(super) enum Side<D> {
    /// With what it made for its greeting, once it has sent that.
    Dialler(Arc<ClientParams>, Option<D>),
    Listener(Arc<Policy>),
}

enum Phase {
    Connecting,
    /// A peer without TLS shows by its first byte, and is told so in words that it knows.
    AwaitingTls,
    Securing,
    Exchanging(Exchange),
}

pub(super) struct Handshake<D> {
    pub stream: Stream,
    side: Side<D>,
    route: Route,
    phase: Phase,
    fds: Vec<ParentFd>,
}

impl<D> Handshake<D> {
    pub(super) fn dial(stream: Stream, client: Arc<ClientParams>, route: Route) -> Self {
        Self {
            stream,
            side: Side::Dialler(client, None),
            route,
            phase: Phase::Connecting,
            fds: Vec::new(),
        }
    }

    pub(super) fn accept<L: SocketLink>(stream: Stream, policy: Arc<Policy>) -> Self {
        let phase = match stream.tls {
            Some(_) => Phase::AwaitingTls,
            None => Phase::Exchanging(Exchange::listen(&policy.secrets, L::TRANSPORT, None)),
        };
        Self {
            stream,
            side: Side::Listener(policy),
            route: Route::default(),
            phase,
            fds: Vec::new(),
        }
    }

    pub(super) fn claimed(&self) -> Option<Nonce> {
        if let Phase::Exchanging(exchange) = &self.phase { exchange.claimed() } else { None }
    }

    /// Sends what is waiting, and returns what to watch the socket for.
    pub(super) fn flush(&mut self) -> EventFlags {
        match self.phase {
            Phase::Connecting => EventFlags::OUT,
            _ if self.stream.flush() => EventFlags::IN | EventFlags::OUT,
            _ => EventFlags::IN,
        }
    }

    pub(super) fn finish(self, acts_for: ActsFor) -> (Greeted, Side<D>) {
        (Greeted { stream: self.stream, acts_for, fds: self.fds }, self.side)
    }

    /// Does what the socket is ready for. Returns whom the peer acts for, once it has greeted.
    /// `is_claimed` says whether another socket has made a claim with that nonce.
    pub(super) fn advance<L: SocketLink<Dialled = D>>(
        &mut self,
        link: &mut L,
        is_claimed: impl Fn(Nonce) -> bool,
    ) -> Result<Option<ActsFor>> {
        loop {
            match (&mut self.phase, &self.side) {
                (Phase::Connecting, Side::Dialler(client, _)) => {
                    let connected = sockopt::socket_error(&self.stream.socket).flatten();
                    connected.map_err(super::connect_error)?;
                    link.vet(self.stream.socket.as_fd(), client)?;
                    match self.stream.tls {
                        Some(_) => self.phase = Phase::AwaitingTls,
                        None => self.begin(link, None)?,
                    }
                    return Ok(None);
                }
                (Phase::Connecting | Phase::AwaitingTls, side) => match self.stream.peek()? {
                    None => return Ok(None),
                    Some(first) if first == Greeting::MAGIC[0] => {
                        let listens = matches!(side, Side::Listener(_));
                        self.phase = Phase::Exchanging(Exchange::without_tls(listens));
                        self.stream.tls = None;
                    }
                    Some(_) => self.phase = Phase::Securing,
                },
                (Phase::Securing, side) => {
                    let Some(binding) = self.stream.secure()? else { return Ok(None) };
                    if let Some(Err(error)) = self.stream.tls.as_ref().map(|tls| tls.identity()) {
                        if matches!(side, Side::Listener(_)) {
                            self.stream.refuse(Refusal::Identity);
                        }
                        return Err(error);
                    }
                    self.begin(link, Some(binding))?;
                }
                (Phase::Exchanging(exchange), _) => {
                    let mut bytes = [0; LONGEST];
                    let len = self.stream.hear(&mut bytes[..exchange.wanted()], &mut self.fds)?;
                    match exchange.hear(&bytes[..len]) {
                        Ok(Step::Wait) => {}
                        Ok(Step::Done(acts_for)) => return Ok(Some(acts_for)),
                        Ok(Step::Greet) => self.greet(link)?,
                        // Copies of one overheard claim must not fill the places of honest peers.
                        Ok(Step::Challenge) if exchange.claimed().is_some_and(&is_claimed) => {
                            return Err(self.refuse(Refusal::WrongSecret));
                        }
                        Ok(Step::Challenge) => {
                            self.fds.clear();
                            self.stream.say(&exchange.challenge(nonce()?), &[])?;
                        }
                        Ok(Step::Refuse(why)) => return Err(self.refuse(why)),
                        Err(error) => {
                            let listens = matches!(self.side, Side::Listener(_));
                            if listens && error.kind() == ErrorKind::VersionMismatch {
                                self.stream.refuse(Refusal::Version);
                            }
                            return Err(error);
                        }
                    }
                    // The socket stays readable while it has more, but TLS may have taken that.
                    if len == 0 || self.stream.tls.is_none() {
                        return Ok(None);
                    }
                }
            }
        }
    }

    fn refuse(&mut self, why: Refusal) -> Error {
        self.stream.refuse(why);
        why.complaint()
    }

    fn begin<L: SocketLink<Dialled = D>>(
        &mut self,
        link: &mut L,
        binding: Option<[u8; 32]>,
    ) -> Result<()> {
        match &self.side {
            Side::Listener(policy) => {
                let exchange = Exchange::listen(&policy.secrets, L::TRANSPORT, binding);
                self.phase = Phase::Exchanging(exchange);
                Ok(())
            }
            Side::Dialler(client, _) if let Some(secret) = &client.config.secret => {
                let (exchange, claim) = Exchange::claim(secret, L::TRANSPORT, binding, nonce()?);
                self.phase = Phase::Exchanging(exchange);
                self.stream.say(&claim, &[])
            }
            Side::Dialler(..) => {
                self.phase = Phase::Exchanging(Exchange::dial(L::TRANSPORT));
                self.greet(link)
            }
        }
    }

    fn greet<L: SocketLink<Dialled = D>>(&mut self, link: &mut L) -> Result<()> {
        let (Side::Dialler(client, dialled), Phase::Exchanging(exchange)) =
            (&mut self.side, &mut self.phase)
        else {
            return Err(ErrorKind::Protocol.into());
        };
        self.fds.clear();
        let (socket, tls) = (self.stream.socket.as_fd(), &mut self.stream.tls);
        let mut greet = |acts_for, fds: &[BorrowedFd<'_>]| {
            say(socket, tls.as_deref_mut(), &exchange.greeting(acts_for), fds)
        };
        *dialled = Some(link.open(socket, client, self.route, &mut greet)?);
        Ok(())
    }
}
