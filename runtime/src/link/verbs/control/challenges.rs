//! Proving a secret with rdma_cm's two messages.
//!
//! A proof is fresh only if it covers a nonce of the side that checks it, and the request comes
//! first. So a listener rejects a first request with a challenge, and the dialler connects again.
//! The listener thus makes no queue pair, and keeps nothing, for a peer that has proved nothing.
//!
//! A second round trip would double the cost of connecting, so one challenge serves a dialler's
//! further connections too. The listener then remembers the nonces that were used with it.

use super::Ends;
use crate::error::{Error, Result};
use crate::link::setup::{Refusal, Ticket};
use crate::link::verbs::greeting::{Challenge, Credential, Reply};
use crate::trust::{Nonce, Secret, nonce};
use std::collections::{BTreeMap, BTreeSet};

/// A challenge is given out for this long, and good for as long again.
const ISSUED_FOR: u64 = 30_000_000_000;
/// Or until this many have been admitted with it, which bounds what is remembered.
const MAX_USES: usize = 16_384;
/// How long a dialler goes on using one.
const REUSED_FOR: u64 = 10_000_000_000;

struct Issued {
    challenge: Challenge,
    since: u64,
    used: BTreeSet<Nonce>,
}

/// The listeners' side.
#[derive(Default)]
pub(super) struct Challenger {
    /// The present challenge, and the one before it.
    issued: [Option<Issued>; 2],
}

pub(super) enum Verdict {
    /// With how to prove the secret in turn, if there is one.
    Admit(Option<Reply>),
    /// The dialler had no challenge, or one that is out of date.
    Challenge(Challenge),
    Refuse(Refusal, Option<Challenge>),
}

impl Challenger {
    /// `request` is a valid greeting.
    pub(super) fn judge(
        &mut self,
        secrets: &[Secret],
        request: &[u8],
        now: u64,
    ) -> Result<Verdict> {
        let credential = match (Credential::decode(request)?, secrets) {
            (Credential::None, []) => return Ok(Verdict::Admit(None)),
            (Credential::None, _) => return Ok(Verdict::Refuse(Refusal::SecretNeeded, None)),
            (_, []) => return Ok(Verdict::Refuse(Refusal::NoSecret, None)),
            (credential, _) => credential,
        };
        let present = self.present(now)?;
        let Credential::Proof { tag, nonce } = credential else {
            return Ok(Verdict::Challenge(present));
        };
        let is_good = |it: &Issued| now < it.since + 2 * ISSUED_FOR && it.used.len() < MAX_USES;
        let named = self.issued.iter_mut().flatten().filter(|it| it.challenge.tag() == tag);
        let mut verdict = Verdict::Challenge(present);
        for issued in named.filter(|it| is_good(it)) {
            match secrets.iter().find_map(|secret| issued.challenge.check(secret, request)) {
                Some(reply) if issued.used.insert(nonce) => return Ok(Verdict::Admit(Some(reply))),
                // With the challenge, since an honest dialler's old one may share its tag.
                _ => verdict = Verdict::Refuse(Refusal::WrongSecret, Some(issued.challenge)),
            }
        }
        Ok(verdict)
    }

    fn present(&mut self, now: u64) -> Result<Challenge> {
        let is_fresh = |it: &&Issued| now < it.since + ISSUED_FOR && it.used.len() < MAX_USES;
        if let Some(issued) = self.issued[0].as_ref().filter(is_fresh) {
            return Ok(issued.challenge);
        }
        let challenge = Challenge(nonce()?);
        self.issued[1] =
            self.issued[0].replace(Issued { challenge, since: now, used: BTreeSet::new() });
        Ok(challenge)
    }
}

enum Known {
    /// That dial has gone to fetch one.
    Asked(Ticket),
    Until(u64, Challenge),
}

/// The diallers' side: each listener's challenge.
#[derive(Default)]
pub(super) struct Challenges(BTreeMap<Ends, Known>);

/// What a dial does about its listener's challenge.
pub(super) enum Course {
    Answer(Challenge),
    Ask,
    /// Another dial is asking.
    Wait,
}

impl Challenges {
    /// `is_under_way` says whether a dial has yet to end.
    pub(super) fn course(
        &mut self,
        ends: Ends,
        ticket: Ticket,
        now: u64,
        is_under_way: impl Fn(Ticket) -> bool,
    ) -> Course {
        let holds = |known: &Known| match *known {
            Known::Asked(asker) => asker != ticket && is_under_way(asker),
            Known::Until(until, _) => now < until,
        };
        match self.0.get(&ends).filter(|known| holds(known)) {
            Some(Known::Asked(_)) => Course::Wait,
            Some(&Known::Until(_, challenge)) => Course::Answer(challenge),
            None => {
                self.0.retain(|_, known| holds(known));
                self.0.insert(ends, Known::Asked(ticket));
                Course::Ask
            }
        }
    }

    pub(super) fn learn(&mut self, ends: Ends, challenge: Challenge, now: u64) {
        self.0.insert(ends, Known::Until(now + REUSED_FOR, challenge));
    }
}

pub(super) fn never_settled() -> Error {
    let detail = "the listener's challenge keeps changing; check that one server has the address";
    Error::new(crate::ErrorKind::Unreachable, detail)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::verbs::greeting::Greeting;

    fn is_admitted(listener: &mut Challenger, challenge: Challenge, nth: usize, now: u64) -> bool {
        let secrets = [Secret::new("s".repeat(32)).unwrap()];
        let request =
            challenge.answer(&secrets[0], Greeting::default(), (nth as u128).to_le_bytes());
        matches!(listener.judge(&secrets, &request.0, now), Ok(Verdict::Admit(Some(_))))
    }

    #[test]
    fn a_challenge_outlasts_its_successors_start_but_never_the_record_of_its_uses() {
        let mut listener = Challenger::default();
        let first = listener.present(0).unwrap();
        assert!(is_admitted(&mut listener, first, 0, 0));
        let second = listener.present(ISSUED_FOR).unwrap();
        assert!(second != first && !is_admitted(&mut listener, first, 0, ISSUED_FOR));
        assert!(is_admitted(&mut listener, first, 1, 2 * ISSUED_FOR - 1));
        assert!(!is_admitted(&mut listener, first, 2, 2 * ISSUED_FOR));

        let now = 9 * ISSUED_FOR;
        let last = listener.present(now).unwrap();
        assert!((0..MAX_USES).all(|nth| is_admitted(&mut listener, last, nth, now)));
        assert!(!is_admitted(&mut listener, last, MAX_USES, now));
        let next = listener.present(now).unwrap();
        assert!(is_admitted(&mut listener, next, 0, now));
    }
}
