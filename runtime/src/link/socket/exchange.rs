//! The messages of a socket's handshake, with no I/O. With a secret there are four:
//!
//! ```text
//! dialler   claim      nonce, proof  ──►
//! listener                           ◄──  challenge  nonce, proof
//! dialler   greeting   proof, fds    ──►
//! listener                           ◄──  greeting   fds
//! ```
//!
//! Each proof covers all that came before it. So either side has a proof over a nonce of its own
//! before it sends an fd, and a stranger is never shown one to guess the secret from.

use super::{ActsFor, Greeting};
use crate::error::{Error, ErrorKind, Result};
use crate::info::Transport;
use crate::link::setup::Refusal;
use crate::trust::{Nonce, Proof, Role, Secret};

const GREETING: usize = size_of::<Greeting>();
const PROOF: usize = size_of::<Proof>();
/// A claim or a challenge.
pub(crate) const LONGEST: usize = GREETING + size_of::<Nonce>() + PROOF;

/// How a TLS handshake record starts.
const CLIENT_HELLO: [u8; 2] = [22, 3];

enum Awaited {
    /// By a listener with these secrets.
    Claim(Vec<Secret>),
    /// By a listener, with a proof of the secret that was claimed, if it has any.
    Greeting(Option<Secret>),
    Challenge(Secret),
    /// By a dialler, whose greeting proves this secret.
    Answer(Option<Secret>),
    /// From a peer that was to speak TLS, and does not.
    Plaintext {
        listens: bool,
    },
}

/// What to do about what was heard.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Wait,
    /// The listener is to send [`Exchange::challenge`].
    Challenge,
    /// The dialler is to send [`Exchange::greeting`].
    Greet,
    /// The listener is to say so and hang up.
    Refuse(Refusal),
    Done(ActsFor),
}

pub(crate) struct Exchange {
    awaited: Awaited,
    /// The link, any binding to TLS, and every message so far.
    transcript: Vec<u8>,
    /// Where the message that is being heard starts.
    start: usize,
    claim: Option<Nonce>,
}

impl Exchange {
    fn new(awaited: Awaited, transport: Transport, binding: Option<[u8; 32]>) -> Self {
        let mut transcript = Vec::with_capacity(4 * LONGEST);
        transcript.push(transport as u8);
        transcript.extend(binding.unwrap_or_default());
        Self { awaited, start: transcript.len(), transcript, claim: None }
    }

    pub(crate) fn listen(secrets: &[Secret], link: Transport, binding: Option<[u8; 32]>) -> Self {
        let awaited = match secrets {
            [] => Awaited::Greeting(None),
            _ => Awaited::Claim(secrets.into()),
        };
        Self::new(awaited, link, binding)
    }

    /// For a dialler with no secret, which greets at once.
    pub(crate) fn dial(link: Transport) -> Self {
        Self::new(Awaited::Answer(None), link, None)
    }

    /// Returns the claim to send, too.
    pub(crate) fn claim(
        secret: &Secret,
        link: Transport,
        binding: Option<[u8; 32]>,
        nonce: Nonce,
    ) -> (Self, Vec<u8>) {
        let mut exchange = Self::new(Awaited::Challenge(secret.clone()), link, binding);
        let claim = exchange.offer(secret, Role::Claim, nonce);
        (exchange, claim)
    }

    /// It can only fail, and finds out what to say.
    pub(crate) fn without_tls(listens: bool) -> Self {
        Self::new(Awaited::Plaintext { listens }, Transport::Tcp, None)
    }

    /// The nonce of the claim that this listener found good.
    pub(crate) fn claimed(&self) -> Option<Nonce> {
        self.claim
    }

    fn offer(&mut self, secret: &Secret, role: Role, nonce: Nonce) -> Vec<u8> {
        self.transcript.extend(Greeting::new(Greeting::PROVING, ActsFor::UNUSED).0);
        self.transcript.extend(nonce);
        self.seal(Some((secret, role)))
    }

    /// Ends the message that is being made, and returns it.
    fn seal(&mut self, proof: Option<(&Secret, Role)>) -> Vec<u8> {
        let proof = proof.map(|(secret, role)| secret.prove(role, &self.transcript));
        self.transcript.extend(proof.iter().flatten());
        let start = std::mem::replace(&mut self.start, self.transcript.len());
        self.transcript[start..].into()
    }

    fn secret(&self) -> Option<Secret> {
        match &self.awaited {
            Awaited::Greeting(secret) | Awaited::Answer(secret) => secret.clone(),
            _ => None,
        }
    }

    pub(crate) fn challenge(&mut self, nonce: Nonce) -> Vec<u8> {
        let secret = self.secret().expect("a claim was heard");
        self.offer(&secret, Role::Listener, nonce)
    }

    pub(crate) fn greeting(&mut self, acts_for: ActsFor) -> Vec<u8> {
        self.transcript.extend(Greeting::new(0, acts_for).0);
        self.seal(self.secret().as_ref().map(|secret| (secret, Role::Dialler)))
    }

    /// The most bytes that belong to the message that is awaited.
    pub(crate) fn wanted(&self) -> usize {
        let len = match self.awaited {
            Awaited::Claim(_) | Awaited::Challenge(_) => LONGEST,
            Awaited::Greeting(Some(_)) => GREETING + PROOF,
            _ => GREETING,
        };
        self.start + len - self.transcript.len()
    }

    fn is_proved(&self, secret: &Secret, role: Role) -> bool {
        let (covered, proof) = self.transcript.split_at(self.transcript.len() - PROOF);
        secret.verify(role, covered, proof)
    }

    /// Takes at most what is [wanted](Self::wanted). After an error, `Refuse` or `Done`, it is over.
    pub(crate) fn hear(&mut self, bytes: &[u8]) -> Result<Step> {
        self.transcript.extend(bytes);
        let Some(&head) = self.transcript[self.start..].first_chunk() else {
            return Ok(Step::Wait);
        };
        let step = match self.awaited {
            Awaited::Challenge(_) | Awaited::Answer(_) | Awaited::Plaintext { listens: false } => {
                self.hear_listener(Greeting(head))?
            }
            _ => self.hear_dialler(Greeting(head))?,
        };
        if step != Step::Wait {
            self.start = self.transcript.len();
        }
        Ok(step)
    }

    fn hear_listener(&mut self, head: Greeting) -> Result<Step> {
        let unproved = || Error::from(Refusal::WrongSecret);
        match (&self.awaited, head.status()?) {
            (Awaited::Challenge(_), Greeting::PROVING) if self.wanted() > 0 => Ok(Step::Wait),
            (Awaited::Challenge(secret), Greeting::PROVING) => {
                self.is_proved(secret, Role::Listener).then_some(()).ok_or_else(unproved)?;
                self.awaited = Awaited::Answer(Some(secret.clone()));
                Ok(Step::Greet)
            }
            (Awaited::Answer(_), _) => head.parse().map(Step::Done),
            (Awaited::Challenge(_), _) => head.parse().and(Err(Refusal::NoSecret.into())),
            _ => head.parse().and(Err(Refusal::NoTls.into())),
        }
    }

    fn hear_dialler(&mut self, head: Greeting) -> Result<Step> {
        if head.0.starts_with(&CLIENT_HELLO) {
            return Ok(Step::Refuse(Refusal::NoTls));
        }
        Ok(match (&self.awaited, head.status()?) {
            (Awaited::Plaintext { .. }, _) => Step::Refuse(Refusal::TlsNeeded),
            (Awaited::Greeting(None), Greeting::PROVING) => Step::Refuse(Refusal::NoSecret),
            (Awaited::Greeting(None), _) => Step::Done(head.parse()?),
            (Awaited::Claim(_), 0) => Step::Refuse(Refusal::SecretNeeded),
            (Awaited::Claim(_), Greeting::PROVING) | (Awaited::Greeting(_), 0)
                if self.wanted() > 0 =>
            {
                Step::Wait
            }
            (Awaited::Claim(secrets), Greeting::PROVING) => {
                let secret = secrets.iter().find(|secret| self.is_proved(secret, Role::Claim));
                let Some(secret) = secret else { return Ok(Step::Refuse(Refusal::WrongSecret)) };
                self.claim = self.transcript[self.start + GREETING..].first_chunk().copied();
                self.awaited = Awaited::Greeting(Some(secret.clone()));
                Step::Challenge
            }
            (Awaited::Greeting(Some(secret)), 0) if self.is_proved(secret, Role::Dialler) => {
                Step::Done(head.parse()?)
            }
            (Awaited::Greeting(_), _) => Step::Refuse(Refusal::WrongSecret),
            _ => return Err(ErrorKind::Protocol.into()),
        })
    }
}
